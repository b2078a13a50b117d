"""The output table of a batch, which is appended to row by row and is also the checkpoint to resume from.

The last column of each row is its `_ResumeKey`.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from humscope.batch.listing import MISSING_STAT_DIGEST, InputFile, InputListing
from humscope.core.errors import StorageError, UsageError
from humscope.core.filesystem import acquire_writer_lock, wrap_storage_errors, write_atomically
from humscope.core.results import CheckOutcome, Result
from humscope.report.tables import TableFormat

logger = logging.getLogger(__name__)

_KEY_COLUMN = "resume_key"
_KEY_VERSION = "v1"
#: The fields of `Result` that the exit code and the report need. One that a row lacks has its default.
_RESUMED_FIELDS = (
    *("verdict", "cause", "label", "reason", "final_prediction"),
    *("score", "threshold", "duration_s", "level_dbfs", "level_change_db"),
    *("severity", "analyzed_s", "abnormal_intervals", "omissions"),
)

type AppendRow = Callable[[InputFile, CheckOutcome], None]


class _ResumeKey(NamedTuple):
    """Identifies the inputs of a row. It is stored as its fields joined by hyphens."""

    version: str
    job_digest: str
    path_digest: str
    stat_digest: str


@contextmanager
def open_checkpoint(path: Path, listing: InputListing, job_digest: str, *, force: bool) -> Iterator[AppendRow]:
    """Create or resume the table `path`, and yield a function that appends the row of one file.

    Args:
        listing: Receives the table's results for its unchanged and its missing files. The rows of its changed or
            unreadable files are deleted, and the rows of other files are retained.
        job_digest: `BatchJob.digest`. Every stored row must have the same.
        force: Discard an existing file instead of resuming it.

    Raises:
        UsageError: If the existing file cannot be resumed, or another process is writing it.
        StorageError: If the table cannot be written.
    """
    table, resolved_path = TableFormat(path, (_KEY_COLUMN,)), path.resolve()
    row_count = 0

    def append_text(text: str) -> None:
        with wrap_storage_errors(path), resolved_path.open("ab") as file:
            file.write(_encode_text(text))

    def append_row(input_file: InputFile, outcome: CheckOutcome) -> None:
        nonlocal row_count
        key = _ResumeKey(_KEY_VERSION, job_digest, input_file.path_digest, input_file.stat_digest)
        append_text(table.get_separator(row_count) + table.format_line(outcome, **{_KEY_COLUMN: "-".join(key)}))
        row_count += 1

    with acquire_writer_lock(resolved_path, "writing this table"):
        if resolved_path.exists():
            append_text("")  # Fails for a read-only table, before its replacement inherits that mode.
        with write_atomically(resolved_path) as temp_path, temp_path.open("wb") as file:
            file.write(_encode_text(table.header))
            if resolved_path.exists() and not force:
                for line in _resume_rows(path, table, listing, job_digest):
                    file.write(_encode_text(table.get_separator(row_count) + line))
                    row_count += 1
        try:
            yield append_row
        except StorageError:
            raise  # A footer would make a truncated row look complete.
        except BaseException:
            with suppress(StorageError):
                append_text(table.footer)
            raise
        append_text(table.footer)


def _resume_rows(path: Path, table: TableFormat, listing: InputListing, job_digest: str) -> Iterator[str]:
    """Yield the lines to retain, and pass the results that are still valid to `listing`."""
    other_count = 0
    for line, key, result in _read_rows(path, table):
        if key.version != _KEY_VERSION:
            raise _build_resume_error(path, "was written by a newer humscope")
        if key.job_digest != job_digest:
            cause = "holds results of another model, revision, set of options or release of humscope"
            raise _build_resume_error(path, cause)
        stat_digest = listing.get_stat_digest(key.path_digest)
        if stat_digest is None:
            other_count += 1
            yield line
        elif stat_digest in (key.stat_digest, MISSING_STAT_DIGEST) and result:
            listing.set_resumed_result(key.path_digest, result)
            yield line
    if other_count:
        logger.info("%s keeps its rows of %d other files.", path, other_count)


def _read_rows(path: Path, table: TableFormat) -> Iterator[tuple[str, _ResumeKey, Result | None]]:
    """Yield the line, key and result of each complete row. The result of an unreadable file is None."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        first_line = next(table.migrate_lines(iter([file.readline(len(table.header))])))
        if not table.header.startswith(first_line):
            raise _build_resume_error(path, "exists, and is not a table as `humscope check` wrote it")
        file.seek(0)
        for line_number, line in enumerate(map(table.strip_separator, table.migrate_lines(file)), start=1):
            is_truncated = not line.endswith("\n") and table.is_row_prefix(line)
            if is_truncated or line.strip(", \n") in ("", table.header.strip(), table.footer.strip()):
                continue
            try:
                key, result = _parse_cells(table.parse_line(line))
            except (ValueError, msgspec.ValidationError) as error:
                cause = f"cannot be resumed, since line {line_number} is not as `humscope check` wrote it"
                raise _build_resume_error(path, cause) from error
            yield line, key, result


def _parse_cells(cells: Mapping[str, object]) -> tuple[_ResumeKey, Result | None]:
    key_fields = str(cells.get(_KEY_COLUMN)).split("-")
    if len(key_fields) != len(_ResumeKey._fields):
        raise ValueError(f"{_KEY_COLUMN} must have {len(_ResumeKey._fields)} fields; got {key_fields}.")
    if cells.get("error"):
        return _ResumeKey(*key_fields), None
    fields = {name: cells[name] for name in _RESUMED_FIELDS if cells.get(name, "") != ""}
    return _ResumeKey(*key_fields), msgspec.convert(fields, Result, strict=False)  # Lax mode parses CSV's numbers.


def _build_resume_error(path: Path, cause: str) -> UsageError:
    return UsageError(f"{cause}. Choose another name, or add --force to replace it.", path=path)


def _encode_text(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")
