"""The history's SQLite file: connection, schema migrations and error translation."""

import json
import re
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from humscope.core.errors import StorageError
from humscope.core.filesystem import PRIVATE_FILE_MODE, wrap_storage_errors

_BUSY_TIMEOUT_S = 30
_BUSY_POLL_INTERVAL_S = 0.01
_PRIMARY_RESULT_CODE_MASK = 0xFF

_FORMAT_1_SCHEMA = (
    # AUTOINCREMENT never reuses an id, and recipients deduplicate alerts by id.
    """CREATE TABLE entries (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        event TEXT NOT NULL, time REAL NOT NULL, model_id TEXT NOT NULL, revision INTEGER NOT NULL, machine TEXT,
        verdict TEXT, score REAL, threshold REAL, level_dbfs REAL, label TEXT, note TEXT, details TEXT NOT NULL
    )""",
    "CREATE INDEX entries_by_model ON entries (model_id, time)",
    "CREATE INDEX entries_by_event ON entries (event, model_id, time)",
    """CREATE TABLE outbox (
        receiver TEXT NOT NULL, entry_id INTEGER NOT NULL REFERENCES entries ON DELETE CASCADE,
        PRIMARY KEY (entry_id, receiver)
    )""",
    "CREATE TABLE folder_positions (machine TEXT, folder BLOB, arrived_ns INTEGER, PRIMARY KEY (machine, folder))",
)
_FORMAT_1_NOTE = re.compile(r"(?P<name>.*?)(?: \(revision (?P<revision>\d+)\))?", re.DOTALL)
_FORMAT_2_COLUMNS = (
    "batch_index INTEGER",
    "has_feedback INTEGER NOT NULL DEFAULT 0",
    "feedback_fault TEXT",  # NULL with `has_feedback` is a false alarm.
    "feedback_revision INTEGER",
)


def _create_format_1(connection: sqlite3.Connection) -> None:
    for statement in _FORMAT_1_SCHEMA:
        connection.execute(statement)


def _migrate_to_format_2(connection: sqlite3.Connection) -> None:
    """Copy the feedback from `note`, and the batch index from `details`, into columns."""
    for column in _FORMAT_2_COLUMNS:
        connection.execute(f"ALTER TABLE entries ADD COLUMN {column}")
    for entry_id, note in connection.execute("SELECT id, note FROM entries WHERE note != ''").fetchall():
        match = _FORMAT_1_NOTE.fullmatch(note)
        assert match, "the pattern matches any text"
        fault = None if match["name"] == "false alarm" else match["name"]
        connection.execute(
            "UPDATE entries SET has_feedback = 1, feedback_fault = ?, feedback_revision = ? WHERE id = ?",
            (fault, match["revision"] and int(match["revision"]), entry_id),
        )
    # Parsed in Python, because SQLite before 3.42 rejects the NaN and Infinity that `json.dumps` can write.
    checks = connection.execute("SELECT id, details FROM entries WHERE event = 'check'")
    batch_indexes = [(json.loads(details).get("place_in_batch"), entry_id) for entry_id, details in checks]
    connection.executemany("UPDATE entries SET batch_index = ? WHERE id = ?", batch_indexes)


#: The function at index N converts format N into format N + 1. An empty file has format 0.
_MIGRATIONS = (_create_format_1, _migrate_to_format_2)
FORMAT_VERSION = len(_MIGRATIONS)


class Database:
    """A thread-safe connection, which creates or migrates the file. Other processes may hold their own.

    The constructor and every method raise `StorageError` if the file is unwritable, corrupt or of a newer format.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        with wrap_storage_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                path.touch(PRIVATE_FILE_MODE)  # SQLite gives its journal the same mode.
        with self._wrap_sqlite_errors():
            self._connection = sqlite3.connect(
                path, timeout=_BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False
            )
            try:
                self._connection.execute("PRAGMA foreign_keys = ON")
                self._migrate_schema()
            except BaseException:
                self._connection.close()
                raise

    def fetch_rows(self, sql: str, *parameters: object) -> list[tuple]:
        """Return all rows of the query `sql`, with `parameters` bound to its placeholders."""
        with self._lock, self._wrap_sqlite_errors():
            return self._connection.execute(sql, parameters).fetchall()

    @contextmanager
    def begin_transaction(self, *, durable: bool = True) -> Iterator[sqlite3.Connection]:
        """Yield the connection within a write transaction, which commits if the block succeeds.

        Args:
            durable: Sync the disk, so that the commit survives a power failure. Every commit survives SIGKILL.
        """
        with self._lock, self._wrap_sqlite_errors():
            self._connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            with self._connection:
                self._connection.execute("BEGIN IMMEDIATE")
                yield self._connection

    def close(self) -> None:
        """Close the connection, after any statement in progress."""
        with self._lock:
            self._connection.close()

    def _migrate_schema(self) -> None:
        if self._read_version() == FORMAT_VERSION:
            return
        self._enable_write_ahead_log()
        with self.begin_transaction() as connection:
            # Read the version again under the write lock: another process may have migrated the file meanwhile.
            for apply_migration in _MIGRATIONS[self._read_version() :]:
                apply_migration(connection)
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def _read_version(self) -> int:
        (version,) = self._connection.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise StorageError(
                f"written by a newer humscope (format {version}; this one reads up to {FORMAT_VERSION}). "
                "Upgrade humscope to open it.",
                path=self.path,
            )
        return version

    def _enable_write_ahead_log(self) -> None:
        """Let the web UI read while a monitor writes. It polls, because this statement ignores the busy timeout."""
        deadline = time.monotonic() + _BUSY_TIMEOUT_S
        while True:
            try:
                self._connection.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(_BUSY_POLL_INTERVAL_S)

    @contextmanager
    def _wrap_sqlite_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            match getattr(error, "sqlite_errorcode", 0) & _PRIMARY_RESULT_CODE_MASK:
                case sqlite3.SQLITE_FULL | sqlite3.SQLITE_IOERR:
                    detail = "the disk is full or failing. Free some space; stored data is intact"
                case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_NOTADB:
                    detail = "the history is damaged. Restore it from a copy, or move it away to start a new one"
                case sqlite3.SQLITE_CANTOPEN | sqlite3.SQLITE_READONLY:
                    detail = "could not be written. Check that its directory is not read-only, or set HUMSCOPE_HOME"
                case _:
                    detail = "the history could not be used"
            raise StorageError(f"{detail} ({error}).", path=self.path) from error
