"""Parallel map over all cores."""

import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from humscope.core.console import track_progress


def map_on_all_cores[Item, Output](
    function: Callable[[Item], Output], items: Sequence[Item], description: str, *, threads: bool = False
) -> Iterator[Output]:
    """Yield `function(item)` for each of `items`, in order, and report the progress.

    Args:
        description: The label of the progress bar.
        threads: Use threads instead of processes, which take about 0.5 s to start. Threads suit decoding, FFTs and
            compression, which release the GIL.
    """
    if len(items) <= 1:
        yield from map(function, items)
        return
    from joblib import Parallel, delayed
    from threadpoolctl import threadpool_limits

    pool = Parallel(n_jobs=-1, prefer="threads" if threads else "processes", return_as="generator")
    with threadpool_limits(1, "blas"):  # BLAS threads would compete with the pool for the same cores.
        with nullcontext() if threads else block_worker_interrupts():
            outputs = pool(delayed(function)(item) for item in items)
        yield from track_progress(outputs, description, len(items))


@contextmanager
def block_worker_interrupts() -> Iterator[None]:
    """Mask SIGINT in the processes that the block starts, so that Ctrl-C prints no traceback for each worker."""
    if sys.platform == "win32":
        yield
        return
    from multiprocessing import resource_tracker

    resource_tracker.ensure_running()  # Starting it inside the block would unmask SIGINT.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
