"""A worker pool on a Dask cluster. The workers receive the model, and read the recordings from a shared disk."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from distributed import Client, Future, KilledWorker, get_worker
from distributed.client import ClosedClientError, FutureCancelledError

from humscope.batch.job import BatchJob
from humscope.core.errors import HumscopeError, UsageError
from humscope.core.filesystem import walk_files, write_atomically
from humscope.core.results import CheckOutcome

logger = logging.getLogger(__name__)

#: For connecting, and for each wait on a task before testing whether the cluster still has workers.
_TIMEOUT_S = 10
#: Tasks are queued for at least this many workers, because more may join during the batch.
_MIN_WORKER_COUNT = 4


class ClusterPool:
    """A `WorkerPool` on a Dask cluster. The constructor blocks until the cluster has a worker.

    Args:
        address: The scheduler, as tcp://HOST:PORT.
        probe_path: An input path that exists locally, and so must exist on every worker.

    Raises:
        UsageError: If the scheduler is unreachable, or a worker has another release or cannot access `probe_path`.
    """

    def __init__(self, job: BatchJob, address: str, probe_path: Path | None) -> None:
        self._job = job
        self._address = address
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # It logs a traceback for a lost scheduler.
        try:
            self._client = Client(address, timeout=_TIMEOUT_S, set_as_default=False)
        except (OSError, ValueError) as error:
            raise UsageError("no Dask scheduler answers there. Expected tcp://HOST:8786.", path=address) from error
        try:
            self._wait_for_worker()
            self._verify_versions()
            if probe_path:
                self._verify_shared_path(job.working_directory / probe_path)
            self.worker_count = max(sum(self._client.nthreads().values()), _MIN_WORKER_COUNT)
            directory = job.model_directory
            model_files = {str(path.relative_to(directory)): path.read_bytes() for path in walk_files(directory)}
            # A task instead of `scatter`, so that the scheduler can recompute it if the worker that holds it dies.
            self._model_files: Future = self._client.submit(dict, model_files, pure=False)
        except BaseException:
            self.close()
            raise

    def submit_files(self, files: Sequence[str]) -> Future:
        with self._wrap_cluster_errors():
            return self._client.submit(_check_on_worker, self._job, self._model_files, tuple(files), pure=False)

    def wait_for_outcomes(self, task: Future) -> list[CheckOutcome] | None:
        with self._wrap_cluster_errors(), suppress(KilledWorker):
            while True:
                with suppress(TimeoutError):
                    return task.result(timeout=_TIMEOUT_S)
                self._wait_for_worker()
        return None

    def restart_workers(self) -> None:
        """Do nothing: Dask replaces its own workers."""

    def close(self) -> None:
        """Disconnect from the scheduler."""
        with suppress(OSError):
            self._client.close()

    @contextmanager
    def _wrap_cluster_errors(self) -> Iterator[None]:
        try:
            yield
        except (FutureCancelledError, ClosedClientError, OSError, ImportError) as error:
            raise HumscopeError(
                f"the cluster stopped working. With --out, the same command resumes the batch. Dask reports: {error}",
                path=self._address,
            ) from error

    def _wait_for_worker(self) -> None:
        """Log a warning first, because Dask waits without a message."""
        if not self._client.nthreads():
            logger.warning("Waiting for a worker to join %s.", self._address)
            self._client.wait_for_workers(1)

    def _verify_versions(self) -> None:
        """Reject workers of another release, which could return different results."""
        expected_version = version("humscope")
        for worker, response in self._client.run(version, "humscope", on_error="return").items():
            if response != expected_version:
                actual_version = response if isinstance(response, str) else "none"
                raise UsageError(f"Install humscope {expected_version} on worker {worker}; it has {actual_version}.")

    def _verify_shared_path(self, path: Path) -> None:
        for worker, exists in self._client.run(os.path.exists, str(path), on_error="ignore").items():
            if not exists:
                raise UsageError(
                    f"does not exist on the worker {worker}. Mount it at this path on every worker.", path=path
                )


def _check_on_worker(job: BatchJob, model_files: Mapping[str, bytes], files: Sequence[str]) -> list[CheckOutcome]:
    directory = Path(get_worker().local_directory) / f"humscope-{job.model_digest}"
    for name, content in model_files.items():
        if not (directory / name).exists():
            with write_atomically(directory / name) as temp_path:
                temp_path.write_bytes(content)
    return replace(job, model_directory=directory).check_files(files)
