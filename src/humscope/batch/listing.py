"""The recordings of one batch, held in a temporary SQLite database so that memory does not grow with their number."""

import hashlib
import logging
import os
import pickle
import re
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from humscope.core.errors import StorageError
from humscope.core.filesystem import build_no_recordings_error, find_files
from humscope.core.results import Result

logger = logging.getLogger(__name__)

# In hexadecimal digits. Both digests are stored in the resume keys of tables, so their lengths must not change.
_PATH_DIGEST_LENGTH, _STAT_DIGEST_LENGTH = 20, 8
#: The stat digest of a file that does not exist.
MISSING_STAT_DIGEST = "0" * _STAT_DIGEST_LENGTH
_NUMBER = re.compile(r"[0-9]+")
#: Numbers in paths are padded to the width of a 64-bit integer, so that byte order is natural order.
_NUMBER_WIDTH = 20
_SCHEMA = """
    PRAGMA cache_size = -512; -- KiB
    CREATE TABLE inputs (
        argument_index INTEGER, sort_key BLOB, file BLOB, size_bytes INTEGER, path_digest TEXT UNIQUE,
        stat_digest TEXT, resumed_result BLOB
    )
"""


class InputFile(NamedTuple):
    """One recording of a batch.

    Attributes:
        path_digest: The digest of its path relative to the table; empty if the batch has no table.
        stat_digest: The digest of its size and modification time.
    """

    file: str
    size_bytes: int
    path_digest: str
    stat_digest: str


def compute_digest(text: str, *, length: int) -> str:
    """Return the first `length` hexadecimal digits of the SHA-256 digest of `text`."""
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:length]


class InputListing:
    """The files of a batch, each either pending or resumed from a table. Close it after use.

    Args:
        paths: Recordings, or directories of them.
        table_path: If set, each file is listed once, by its path relative to the table, so that the recordings and
            the table can be moved together.
        on_skipped: As for `find_files`.

    Raises:
        DataError: If `paths` hold no recordings.
        StorageError: If the temporary directory is full.
    """

    def __init__(
        self, paths: Iterable[Path], table_path: Path | None = None, on_skipped: Callable[[Path], None] | None = None
    ) -> None:
        self._on_skipped = on_skipped
        self._table_directory = table_path.absolute().parent if table_path else None
        self._database = sqlite3.connect("")  # An empty name selects a temporary file.
        self._database.executescript(_SCHEMA)
        if empty_paths := [path for index, path in enumerate(paths) if not self._insert_files(index, path)]:
            error = build_no_recordings_error(", ".join(map(str, empty_paths)))
            if not self.count_pending():
                self.close()
                raise error
            logger.warning(error)

    def close(self) -> None:
        """Delete the temporary database."""
        self._database.close()

    def count_pending(self) -> int:
        """Return the number of files that have no resumed result."""
        return self._database.execute("SELECT count(*) FROM inputs WHERE resumed_result IS NULL").fetchone()[0]

    def count_pending_bytes(self) -> int:
        """Return the total size of the files that have no resumed result."""
        sql = "SELECT CAST(total(size_bytes) AS INTEGER) FROM inputs WHERE resumed_result IS NULL"
        return self._database.execute(sql).fetchone()[0]

    def iterate_pending(self) -> Iterator[InputFile]:
        """Yield the files that have no resumed result: in the order of `paths`, and then in natural order."""
        with _wrap_temporary_file_errors():
            for file, size_bytes, path_digest, stat_digest in self._database.execute(
                "SELECT file, size_bytes, path_digest, stat_digest FROM inputs WHERE resumed_result IS NULL"
                " ORDER BY argument_index, sort_key, file"
            ):
                yield InputFile(os.fsdecode(file), size_bytes, path_digest or "", stat_digest)

    def get_stat_digest(self, path_digest: str) -> str | None:
        """Return the `stat_digest` of a file, or None if the file is not in this batch."""
        row = self._database.execute("SELECT stat_digest FROM inputs WHERE path_digest = ?", (path_digest,)).fetchone()
        return row and row[0]

    def set_resumed_result(self, path_digest: str, result: Result) -> None:
        """Record the result that a table holds for a file, which is then no longer pending."""
        with _wrap_temporary_file_errors():
            sql = "UPDATE inputs SET resumed_result = ? WHERE path_digest = ?"
            self._database.execute(sql, (pickle.dumps(result), path_digest))

    def iterate_resumed_results(self) -> Iterator[Result]:
        """Yield the resumed results, each with the `file` that this batch lists it under."""
        sql = "SELECT file, resumed_result FROM inputs WHERE resumed_result IS NOT NULL"
        for file, pickled_result in self._database.execute(sql):
            yield replace(pickle.loads(pickled_result), file=os.fsdecode(file))

    def _insert_files(self, argument_index: int, path: Path) -> bool:
        """Insert the recordings under `path`, and return whether it has any."""
        has_files = False
        with _wrap_temporary_file_errors():
            for file in find_files([path], ordered=False, on_skipped=self._on_skipped):
                has_files = True
                sql = "INSERT OR IGNORE INTO inputs VALUES (?, ?, ?, ?, ?, ?, NULL)"
                self._database.execute(sql, (argument_index, *self._build_row(file)))
        return has_files

    def _build_row(self, path: Path) -> tuple[bytes, bytes, int, str | None, str]:
        size_bytes, modified_ns, is_missing = 0, 0, False
        try:
            status = path.stat()
            size_bytes, modified_ns = status.st_size, status.st_mtime_ns
        except OSError as error:  # Decoding the file reports the cause.
            is_missing = isinstance(error, FileNotFoundError)
        path_digest = None
        if self._table_directory:
            try:
                stored_path = os.path.relpath(path, self._table_directory)
            except ValueError:  # On Windows, the file is on another drive.
                stored_path = str(path.absolute())
            path_digest = compute_digest(stored_path, length=_PATH_DIGEST_LENGTH)
        # The separator sorts before every other character, so that the files of a directory stay together.
        sort_key = _NUMBER.sub(lambda match: match[0].zfill(_NUMBER_WIDTH), str(path).casefold()).replace(os.sep, "\1")
        stat_digest = compute_digest(f"{size_bytes} {modified_ns}", length=_STAT_DIGEST_LENGTH)
        stat_digest = MISSING_STAT_DIGEST if is_missing else stat_digest
        return os.fsencode(sort_key), os.fsencode(path), size_bytes, path_digest, stat_digest


@contextmanager
def _wrap_temporary_file_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise StorageError(f"The list of recordings does not fit in the temporary directory ({error}).") from error
