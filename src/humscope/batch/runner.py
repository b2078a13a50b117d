"""Runs a batch: lists the files, resumes the table, and checks the rest in this process or on a worker pool."""

import logging
import os
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from humscope.batch.checkpoint import open_checkpoint
from humscope.batch.job import BatchJob, CheckKeywords, check_file
from humscope.batch.listing import InputFile, InputListing
from humscope.core.console import require_extra, track_progress
from humscope.core.errors import DataError
from humscope.core.results import CheckOutcome
from humscope.kinds.base import Model
from humscope.report.tables import TableFormat

logger = logging.getLogger(__name__)

# Local workers take about 0.5 s to start, so a pool is used only if the remaining work is expected to take three times
# as long. The time per byte is measured, because a SqueezeNet's is over ten times a profile's.
_MIN_POOL_WORK_S = 1.5
#: Empirical. It limits the weight of the first file, which includes imports and other one-time costs.
_MIN_MEASUREMENT_S = 0.3
#: About 20 min of 16-bit audio at 16 kHz. Above it, a pool starts without a measurement.
_MIN_POOL_BYTES = 40_000_000


class BatchItem(NamedTuple):
    """The outcome of one file.

    If `is_resumed`, it was read from the table, and has no findings and no timeline. A CSV table holds the omissions
    only as part of `reason`.
    """

    outcome: CheckOutcome
    is_resumed: bool


def check_batch(
    model: Model,
    paths: Sequence[Path],
    options: CheckKeywords,
    *,
    table_path: Path | None = None,
    force: bool = False,
    scheduler: str | None = None,
    on_skipped: Callable[[Path], None] | None = None,
) -> Generator[BatchItem]:
    """Yield the resumed items, and then one item per remaining recording, in the order of `paths`.

    Close the generator to stop the workers and release the table.

    Args:
        model: A model that has a directory.
        paths: Recordings, or directories of them.
        table_path: A .csv, .json or .jsonl table to create or resume. Each row is written before its item is yielded.
        force: Replace an existing table instead of resuming it.
        scheduler: The address of a Dask scheduler. By default, the files are checked locally.
        on_skipped: Called with each file in the directories that is not a recording.

    Raises:
        DataError: If `paths` hold no recordings, or one is missing and `force` would discard a table.
        UsageError: If the table cannot be resumed, or the cluster cannot be used.
        StorageError: If the table cannot be written.
    """
    if table_path:
        TableFormat(table_path)  # Rejects an unknown suffix before the listing, which may take long.
        if force and table_path.exists() and (missing_path := next(filterfalse(os.path.exists, paths), None)):
            raise DataError(f"no such file or directory, so {table_path} was not replaced.", path=missing_path)
    if scheduler:
        require_extra("cluster", "--scheduler")
    job = BatchJob.from_model(model, options)
    with ExitStack() as stack:
        listing = stack.enter_context(closing(InputListing(paths, table_path, on_skipped)))
        total_count, append_row = listing.count_pending(), None
        if table_path:
            append_row = stack.enter_context(open_checkpoint(table_path, listing, job.digest, force=force))
        pending_count = listing.count_pending()
        if pending_count < total_count:
            logger.info("%s already holds %d of these %d files.", table_path, total_count - pending_count, total_count)
        for result in listing.iterate_resumed_results():
            if result.file and not Path(result.file).exists():
                logger.warning("%s no longer exists; %s keeps its verdict.", result.file, table_path)
            yield BatchItem(replace(result, model=job.model_ref), is_resumed=True)
        if not pending_count:
            return
        checks = _check_on_cluster(job, listing, scheduler, paths) if scheduler else _check_locally(model, job, listing)
        stack.enter_context(closing(checks))
        for input_file, outcome in track_progress(checks, "Checking", pending_count) if pending_count > 1 else checks:
            if append_row:
                append_row(input_file, outcome)
            yield BatchItem(outcome, is_resumed=False)


def _check_locally(model: Model, job: BatchJob, listing: InputListing) -> Generator[tuple[InputFile, CheckOutcome]]:
    """Check files in this process until the remaining work justifies a pool."""
    inputs, core_count = listing.iterate_pending(), os.process_cpu_count() or 1
    pending_bytes, checked_bytes, elapsed_s = listing.count_pending_bytes(), 0, 0.0
    for pending_count in range(listing.count_pending(), 0, -1):
        expected_work_s = elapsed_s * pending_bytes / max(checked_bytes, 1) if elapsed_s > _MIN_MEASUREMENT_S else 0
        worker_count = min(pending_count, core_count)
        if worker_count > 1 and (pending_bytes > _MIN_POOL_BYTES or expected_work_s > _MIN_POOL_WORK_S):
            from humscope.batch.workers import LocalPool, check_on_pool

            with closing(LocalPool(job, worker_count)) as pool:
                yield from check_on_pool(pool, job, inputs)
            return
        input_file, start_time = next(inputs), time.perf_counter()
        outcome = check_file(model, input_file.file, **job.options)
        elapsed_s += time.perf_counter() - start_time
        pending_bytes -= input_file.size_bytes
        checked_bytes += input_file.size_bytes
        yield input_file, outcome


def _check_on_cluster(
    job: BatchJob, listing: InputListing, address: str, paths: Sequence[Path]
) -> Generator[tuple[InputFile, CheckOutcome]]:
    from humscope.batch.cluster import ClusterPool
    from humscope.batch.workers import check_on_pool

    with closing(ClusterPool(job, address, next(filter(Path.exists, paths), None))) as pool:
        yield from check_on_pool(pool, job, listing.iterate_pending())
