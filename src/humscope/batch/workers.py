"""Distribution of files over a pool of workers, and the pool of local processes."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection
from typing import Protocol

from humscope.batch.job import BatchJob
from humscope.batch.listing import InputFile
from humscope.core.parallel import block_worker_interrupts
from humscope.core.results import CheckFailure, CheckOutcome

# Empirical. A task ends at either limit: small files share the overhead of one task, and large files get their own.
_MAX_CHUNK_FILES = 16
_MAX_CHUNK_BYTES = 2_000_000
#: Empirical. Outcomes are yielded in order, so without a queue one long file would leave the other workers idle.
_QUEUED_CHUNKS_PER_WORKER = 8

type _LocalTask = Future[list[CheckOutcome]] | None


class WorkerPool[Task](Protocol):
    """Workers that run `BatchJob.check_files`."""

    worker_count: int

    def submit_files(self, files: Sequence[str]) -> Task:
        """Start to check `files`."""

    def wait_for_outcomes(self, task: Task) -> list[CheckOutcome] | None:
        """Return one outcome per file of `task`, or None if a worker died."""

    def restart_workers(self) -> None:
        """Recover from the death of a worker. The caller then submits the unfinished tasks again."""


def check_on_pool[Task](
    pool: WorkerPool[Task], job: BatchJob, inputs: Iterable[InputFile]
) -> Iterator[tuple[InputFile, CheckOutcome]]:
    """Yield each of `inputs` with its outcome, in order.

    If a worker dies, the files of the oldest task are retried one by one. A file that kills its worker again gets a
    `CheckFailure`.
    """

    def submit_chunk(chunk: list[InputFile]) -> tuple[list[InputFile], Task]:
        return chunk, pool.submit_files([input_file.file for input_file in chunk])

    def retry_file(file: str) -> CheckOutcome:
        if outcomes := pool.wait_for_outcomes(pool.submit_files([file])):
            return outcomes[0]
        pool.restart_workers()
        return CheckFailure(file, "the process that read it crashed or was killed.", job.model_ref)

    chunks = _split_into_chunks(inputs)
    queue: deque[tuple[list[InputFile], Task]] = deque()
    while True:
        while len(queue) < _QUEUED_CHUNKS_PER_WORKER * pool.worker_count and (chunk := next(chunks, None)):
            queue.append(submit_chunk(chunk))
        if not queue:
            return
        chunk, task = queue.popleft()
        if (outcomes := pool.wait_for_outcomes(task)) is None:
            pool.restart_workers()
            outcomes = [retry_file(input_file.file) for input_file in chunk]
            queue = deque(submit_chunk(queued_chunk) for queued_chunk, _ in queue)
        yield from zip(chunk, outcomes, strict=True)


def _split_into_chunks(inputs: Iterable[InputFile]) -> Iterator[list[InputFile]]:
    chunk: list[InputFile] = []
    for input_file in inputs:
        chunk.append(input_file)
        if len(chunk) == _MAX_CHUNK_FILES or sum(member.size_bytes for member in chunk) >= _MAX_CHUNK_BYTES:
            yield chunk
            chunk = []
    if chunk:
        yield chunk


class LocalPool:
    """A `WorkerPool` of local processes, which exit when their parent does, even if it is killed."""

    def __init__(self, job: BatchJob, worker_count: int) -> None:
        self.worker_count = worker_count
        self._job = job
        self._start_workers()

    def submit_files(self, files: Sequence[str]) -> _LocalTask:
        try:
            with block_worker_interrupts():  # The executor starts its processes on demand.
                return self._executor.submit(self._job.check_files, files)
        except BrokenProcessPool:
            return None

    def wait_for_outcomes(self, task: _LocalTask) -> list[CheckOutcome] | None:
        try:
            return task.result() if task else None
        except BrokenProcessPool:
            return None

    def restart_workers(self) -> None:
        self.close()
        self._start_workers()

    def close(self) -> None:
        """Stop the workers without waiting for their tasks."""
        self._shutdown_writer.close()
        self._executor.shutdown(cancel_futures=True)
        self._shutdown_reader.close()

    def _start_workers(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._shutdown_reader, self._shutdown_writer = context.Pipe(duplex=False)
        self._executor = ProcessPoolExecutor(self.worker_count, context, _initialize_worker, (self._shutdown_reader,))


def _initialize_worker(shutdown_pipe: Connection) -> None:
    from threadpoolctl import threadpool_limits

    def exit_on_shutdown() -> None:
        try:
            shutdown_pipe.poll(None)  # Returns when the parent closes its end or dies.
        finally:
            os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threadpool_limits(1)
    threading.Thread(target=exit_on_shutdown, daemon=True).start()
