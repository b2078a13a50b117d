"""Training and evaluation in a subprocess, which can be cancelled and keeps TensorFlow out of the server."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from humscope.api.library import get_model_directory, get_unused_directory
from humscope.core.clip import Role
from humscope.core.console import LOG_FORMAT_VARIABLE, LogEvent, Progress, require_extra
from humscope.core.errors import DataError, UsageError
from humscope.core.filesystem import unpack_zip
from humscope.training.config import NetworkKind

type JobState = Literal["running", "done", "failed", "cancelled"]

_MAX_UNPACKED_BYTES = 8_000_000_000
_MAX_EVENTS = 300
_MAX_WARNINGS = 20
_SIGNAL_TIMEOUT_S = 3.0


def decode_log_event(line: str) -> LogEvent:
    """Return the event that `line` encodes. Any other line, such as a traceback's, becomes an "info" event."""
    try:
        # Unlike msgspec's parser, `json` accepts the lone surrogates of an undecodable file name.
        return msgspec.convert(json.loads(line), LogEvent)
    except (ValueError, msgspec.ValidationError):
        return LogEvent("info", line.rstrip())


class CommandProcess:
    """A humscope command, started on construction. Models are saved atomically, so it is safe to cancel.

    Args:
        arguments: The command line, without the program.
        on_exit: Called from another thread after the process has exited.

    Attributes:
        progress: The latest progress that has a total.
        warnings: The first warnings.
    """

    def __init__(self, arguments: Sequence[str], *, on_exit: Callable[[], object] = lambda: None) -> None:
        self.progress: Progress | None = None
        self.warnings: list[LogEvent] = []
        self._events: deque[LogEvent] = deque(maxlen=_MAX_EVENTS)
        self._error: LogEvent | None = None
        self._on_exit = on_exit
        self._was_cancelled = False
        self._process = subprocess.Popen(
            # With -P, a subdirectory of the working directory cannot shadow a package.
            [sys.executable, "-P", "-m", "humscope", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            env=os.environ | {LOG_FORMAT_VARIABLE: "json", "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"},
            start_new_session=True,  # A signal to the process group then reaches its workers too.
        )
        self._reader = threading.Thread(target=self._read_events, daemon=True)
        self._reader.start()

    @property
    def state(self) -> JobState:
        if self._reader.is_alive():
            return "running"
        if self._process.returncode == 0:
            return "done"
        return "cancelled" if self._was_cancelled else "failed"

    @property
    def events(self) -> list[LogEvent]:
        """The most recent output, oldest first."""
        return list(self._events)

    @property
    def error(self) -> LogEvent:
        """The cause of the state "failed"."""
        exit_code = self._process.returncode
        return self._error or LogEvent("error", f"It stopped unexpectedly (status {exit_code}); see its messages.")

    def wait_for_exit(self, timeout_s: float | None = None) -> JobState:
        """Block until the process has exited or `timeout_s` has passed, and return the state."""
        self._reader.join(timeout_s)
        return self.state

    def cancel_command(self) -> None:
        """Send SIGINT, so that the command cleans up, and then SIGKILL if it is still running."""
        if self.state != "running":
            return
        self._was_cancelled = True
        if sys.platform == "win32":
            self._process.terminate()
        else:
            for signal_number in (signal.SIGINT, signal.SIGKILL):
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal_number)
                if self.wait_for_exit(_SIGNAL_TIMEOUT_S) != "running":
                    break
        self.wait_for_exit(_SIGNAL_TIMEOUT_S)

    def _read_events(self) -> None:
        assert self._process.stdout
        with self._process:
            for event in map(decode_log_event, self._process.stdout):
                self._events.append(event)
                if event.progress and event.progress.total:
                    self.progress = event.progress
                if event.level == "error":
                    self._error = event
                elif event.level == "warning" and len(self.warnings) < _MAX_WARNINGS:
                    self.warnings.append(event)
        self._on_exit()


@dataclass(frozen=True)
class DatasetSource:
    """A data set that the user has supplied.

    Attributes:
        path: A directory, or a zip of one.
        roles: The roles of the classes whose names do not imply one.
    """

    path: Path
    roles: Mapping[str, Role] = field(default_factory=dict)

    @contextmanager
    def open_directory(self) -> Iterator[Path]:
        """Yield the data set's root directory. A zip is unpacked for the duration of the block.

        Raises:
            DataError: If `path` does not exist, or is an empty or invalid zip.
        """
        if self.path.is_dir():
            yield self.path.absolute()
            return
        if not self.path.is_file():
            raise DataError("no such directory.", path=self.path)
        with tempfile.TemporaryDirectory(prefix="humscope-data-") as temp_directory:
            root = Path(temp_directory, self.path.stem.strip(". ") or "data")
            if not unpack_zip(self.path, root, max_bytes=_MAX_UNPACKED_BYTES):
                raise DataError("the zip is empty.", path=self.path.name)
            first, *others = root.iterdir()
            is_wrapper = not others and first.is_dir() and any(path.is_dir() for path in first.iterdir())
            yield first if is_wrapper else root


@dataclass(frozen=True)
class DatasetJob:
    """A training or an evaluation.

    Attributes:
        data_directory: The data set's root. An unpacked zip is deleted when the process exits.
        model_name: The library model that a training creates.
        report_path: The report that an evaluation writes.
    """

    title: str
    process: CommandProcess
    data_directory: Path
    model_name: str | None
    report_path: Path | None

    @property
    def state(self) -> JobState:
        """The process's state, except that an evaluation which wrote its report is "done".

        An unreadable file makes an evaluation exit with 1, although the report is complete and lists that file.
        """
        state = self.process.state
        return "done" if state == "failed" and self.report_path and self.report_path.is_file() else state


class JobManager:
    """Runs one job at a time.

    Attributes:
        latest_job: Shared by all users, since a job outlives the browser session that started it.
    """

    def __init__(self) -> None:
        self.latest_job: DatasetJob | None = None
        self._lock = threading.Lock()
        self._report_directory = tempfile.TemporaryDirectory(prefix="humscope-evaluation-")

    def start_training(
        self, dataset: DatasetSource, name: str, *, kind: NetworkKind, epochs: int | None = None
    ) -> DatasetJob:
        """Start `humscope train`.

        Args:
            dataset: The labelled recordings.
            name: The name of the new library model.
            kind: The network's architecture.
            epochs: None selects the architecture's default.

        Raises:
            UsageError: If a job is running, or `name` is invalid or in use.
            DataError: If `dataset` cannot be opened.
            MissingExtraError: If the "train" extra is not installed.
        """
        require_extra("train", "Training")
        directory = get_unused_directory(name)
        arguments = ["train", f"--out={directory}", f"--arch={kind}", *([f"--epochs={epochs}"] if epochs else [])]
        if kind == "ata-mstf":
            arguments.append("--preset=small")  # The paper's size needs a GPU and several hours.
        return self._start_job(f"Training {directory.name}", arguments, dataset, model_name=directory.name)

    def start_evaluation(self, dataset: DatasetSource, name: str) -> DatasetJob:
        """Start `humscope evaluate` for the model `name`.

        Raises:
            UsageError: If a job is running, or no model has this name.
            DataError: If `dataset` cannot be opened.
        """
        output_directory = Path(self._report_directory.name, uuid.uuid4().hex)
        arguments = ["evaluate", f"--model={get_model_directory(name)}", f"--out={output_directory}"]
        return self._start_job(f"Evaluating {name}", arguments, dataset, report_path=output_directory / "report.html")

    def cancel_job(self) -> None:
        """Cancel the running job, if there is one."""
        if self.latest_job:
            self.latest_job.process.cancel_command()

    def close(self) -> None:
        """Cancel the running job, and delete the evaluation reports."""
        self.cancel_job()
        self._report_directory.cleanup()

    def _start_job(
        self,
        title: str,
        arguments: list[str],
        dataset: DatasetSource,
        *,
        model_name: str | None = None,
        report_path: Path | None = None,
    ) -> DatasetJob:
        with self._lock, ExitStack() as stack:
            if self.latest_job and self.latest_job.state == "running":
                raise UsageError(f"{self.latest_job.title} is still running. Wait for it, or cancel it.")
            directory = stack.enter_context(dataset.open_directory())
            role_options = [f"--{role}={class_name}" for class_name, role in dataset.roles.items()]
            process = CommandProcess([*arguments, *role_options, str(directory)], on_exit=stack.pop_all().close)
            self.latest_job = DatasetJob(title, process, directory, model_name, report_path)
            return self.latest_job
