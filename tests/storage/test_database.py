import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from helpers.processes import start_process, wait_for_exit
from helpers.stored_samples import STORED_DIRECTORY
from humscope.core.errors import StorageError
from humscope.storage.database import FORMAT_VERSION
from humscope.storage.history import EntryDetails, Feedback, History

FORMAT_1_COLUMNS = (
    "id, event, time, model_id, revision, machine, verdict, score, threshold, level_dbfs, label, note, details"
)
#: Reports that the imports are done, so that all processes open the file while the test holds its write lock.
OPEN_HISTORY_SCRIPT = """
from humscope.storage.history import History
print(flush=True)
with History() as history:
    print(history.get_entry(2).feedback)
"""


@pytest.fixture
def format_1_connection(home_directory):
    """A connection to the home directory's history, which holds rows that release 0.1.0 wrote."""
    home_directory.mkdir()
    with closing(sqlite3.connect(home_directory / "history.sqlite", autocommit=True)) as connection:
        connection.executescript((STORED_DIRECTORY / "history-format-1.sql").read_text(encoding="utf-8"))
        yield connection


def read_version(connection):
    return connection.execute("PRAGMA user_version").fetchone()[0]


def test_migration_moves_feedback_and_batch_index_into_columns(format_1_connection):
    with History() as history:
        entries = [history.get_entry(entry_id) for entry_id in range(1, 8)]
    assert [(entry.event, entry.batch_index, entry.feedback) for entry in entries] == [
        ("check", 0, None),
        ("check", 1, Feedback(None, 2)),
        ("check", 2, Feedback("worn bearing (revision 7)", 3)),
        ("check", None, None),
        ("reading", None, None),
        ("reading", None, None),
        ("alarm", None, Feedback("belt", 4)),
    ]
    check, reading, alarm = (entries[index].details for index in (1, 4, 6))
    assert (check.file, check.findings[0].kind) == ("squeal.wav", "tone")
    assert reading == EntryDetails()
    assert (alarm.kind, alarm.alarms, alarm.replay) == ("fault", ["fault"], True)


def test_migration_preserves_every_format_1_value(format_1_connection):
    query = f"SELECT {FORMAT_1_COLUMNS} FROM entries"
    expected_rows = format_1_connection.execute(query).fetchall()
    History().close()
    assert read_version(format_1_connection) == FORMAT_VERSION
    assert format_1_connection.execute(query).fetchall() == expected_rows


def test_removing_migrated_feedback_removes_its_note(format_1_connection):
    with History() as history:
        history.set_feedback(2, None)
        history.set_feedback(3, None)
        assert [(entry.note, entry.feedback) for entry in map(history.get_entry, (2, 3))] == [(None, None)] * 2


def test_failed_migration_rolls_back(format_1_connection):
    # The batch index is the last step, so the columns were added and the feedback copied before this fails.
    format_1_connection.execute(
        "CREATE TRIGGER fail AFTER UPDATE ON entries WHEN new.id = 4 BEGIN SELECT raise(ABORT, 'injected'); END"
    )
    expected_dump = list(format_1_connection.iterdump())
    with pytest.raises(StorageError, match="injected"):
        History()
    assert (read_version(format_1_connection), list(format_1_connection.iterdump())) == (1, expected_dump)


def test_concurrent_processes_migrate_once(format_1_connection):
    command = (sys.executable, "-c", OPEN_HISTORY_SCRIPT)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    format_1_connection.execute("BEGIN IMMEDIATE")
    with ExitStack() as stack:
        processes = [stack.enter_context(start_process(*command, **pipes)) for _ in range(2)]
        for process in processes:
            process.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):  # Both have now read version 1, and wait for the lock.
            processes[0].wait(0.5)
        format_1_connection.execute("COMMIT")
        assert [wait_for_exit(process)[:2] for process in processes] == [(0, f"{Feedback(None, 2)}\n")] * 2


def test_newer_format_is_rejected_and_unchanged(format_1_connection):
    format_1_connection.execute("PRAGMA user_version = 99")
    with pytest.raises(StorageError, match="newer humscope"):
        History()
    assert read_version(format_1_connection) == 99


def test_corrupt_file_is_rejected_and_unchanged(tmp_path):
    path = tmp_path / "history.sqlite"
    path.write_text("my notes " * 100)
    with pytest.raises(StorageError, match="damaged"):
        History(tmp_path)
    assert path.read_text() == "my notes " * 100
