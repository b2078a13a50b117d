"""Log output, progress events and error handling of the command and the scripts."""

import io
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, override

from humscope.core.errors import Advice, HumscopeError, MissingExtraError

logger = logging.getLogger("humscope")

#: With the value "json", each line of standard error is one `LogEvent`.
LOG_FORMAT_VARIABLE = "HUMSCOPE_LOG_FORMAT"
_PROGRESS_INTERVAL_S = 5.0
_INTERRUPTED_EXIT_STATUS = 128 + signal.SIGINT
_PACKAGES_BY_EXTRA = {"train": ("keras",), "texture": ("emd", "gammatone"), "cluster": ("distributed",)}
_native_log_lock = threading.RLock()


@dataclass(frozen=True)
class Progress:
    """The progress of one step. Attach it to a log record with `extra={"progress": Progress(...)}`."""

    step: str
    completed: int
    total: int | None
    unit: Literal["item", "epoch"] = "item"


@dataclass(frozen=True)
class LogEvent:
    """A log record in JSON form.

    Attributes:
        message: The text, without `path` and `advice`.
        path: The path of a logged `HumscopeError`.
        advice: The name of the `Advice` of a logged `HumscopeError`, or of one among the record's arguments.
    """

    level: Literal["info", "warning", "error"]
    message: str
    path: str | None = None
    advice: str | None = None
    progress: Progress | None = None


class _TextFormatter(logging.Formatter):
    @override
    def format(self, record: logging.LogRecord) -> str:
        prefix = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        return prefix + super().format(record)


class _JsonFormatter(logging.Formatter):
    @override
    def format(self, record: logging.LogRecord) -> str:
        path = None
        if isinstance(record.msg, HumscopeError):
            message, path, advice = record.msg.detail, record.msg.path, record.msg.advice
        else:
            arguments = tuple(record.args or ())
            advice = next((value for value in arguments if isinstance(value, Advice)), None)
            without_advice = tuple("" if isinstance(value, Advice) else value for value in arguments)
            message = (record.msg % without_advice).rstrip() if advice else record.getMessage()
        event = LogEvent(
            "error" if record.levelno >= logging.ERROR else "warning" if record.levelno > logging.INFO else "info",
            message,
            None if path is None else os.fspath(path),
            advice.name if advice else None,
            getattr(record, "progress", None),
        )
        return json.dumps(asdict(event))


@contextmanager
def handle_console_errors() -> Iterator[None]:
    """Log to standard error, and turn an expected exception into a message and an exit code.

    Raises:
        SystemExit: For a `HumscopeError`, an `OSError`, a `MemoryError` or Ctrl-C.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # File names may be outside the terminal's encoding.
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonFormatter() if os.environ.get(LOG_FORMAT_VARIABLE) == "json" else _TextFormatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # TensorFlow's root handler would repeat every line.
    try:
        with _handle_interrupt():
            yield
    except HumscopeError as error:
        logger.error(error)
        sys.exit(error.exit_status)
    except OSError as error:
        logger.error(HumscopeError(f"{error.strerror}.", path=str(error.filename)) if error.filename else error)
        sys.exit(1)
    except MemoryError:
        logger.error("Out of memory. Saved data is intact. Try fewer or shorter recordings.")
        sys.exit(1)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
        logger.propagate = True


@contextmanager
def _handle_interrupt() -> Iterator[None]:
    """Record SIGINT in its handler, because libraries convert `KeyboardInterrupt` into their own exceptions."""
    was_interrupted = False

    def raise_interrupt(*_: object) -> None:
        nonlocal was_interrupted
        was_interrupted = True
        raise KeyboardInterrupt

    previous_handler = signal.signal(signal.SIGINT, raise_interrupt)
    if previous_handler == signal.SIG_IGN:  # A shell's background job keeps ignoring it.
        signal.signal(signal.SIGINT, previous_handler)
    try:
        yield
    except BaseException as error:
        if not was_interrupted or (isinstance(error, SystemExit) and not error.code):
            raise
        logger.info("Stopped. Saved data is intact.")
        sys.exit(_INTERRUPTED_EXIT_STATUS)
    finally:
        signal.signal(signal.SIGINT, previous_handler)


@contextmanager
def suppress_native_log() -> Iterator[None]:
    """Discard file descriptor 2, where LiteRT and TensorFlow write start-up messages that no setting disables."""
    with _native_log_lock, Path(os.devnull).open("w") as null_device:
        sys.stderr.flush()
        original_descriptor = os.dup(2)
        os.dup2(null_device.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original_descriptor, 2)
            os.close(original_descriptor)


def track_progress[Item](items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yield `items`, with a progress bar on a terminal and otherwise a `Progress` log record every 5 s.

    Args:
        description: The label of the step.
        total: The number of items, if known.
    """
    if sys.stderr.isatty():
        from rich import progress
        from rich.console import Console

        columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
        console = Console(stderr=True)
        with progress.Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
            yield from bar.track(items, total=total, description=description)
        return
    last_log_time = time.monotonic()
    for completed, item in enumerate(items, start=1):
        yield item
        if time.monotonic() - last_log_time >= _PROGRESS_INTERVAL_S:
            last_log_time = time.monotonic()
            extra = {"progress": Progress(description, completed, total)}
            logger.info("%s: %d%s", description, completed, f" of {total}" if total else "", extra=extra)


def require_extra(extra: Literal["train", "texture", "cluster"], purpose: str) -> None:
    """Check that an extra is installed. Call it before importing the extra's packages.

    Args:
        purpose: The subject of the error message, such as "Training".

    Raises:
        MissingExtraError: If a package of `extra` is missing.
    """
    if not all(find_spec(package) for package in _PACKAGES_BY_EXTRA[extra]):
        raise MissingExtraError(
            f'{purpose} needs the "{extra}" extra. In humscope\'s source directory, run: pip install ".[{extra}]"'
        )
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow reads it once, on import.
