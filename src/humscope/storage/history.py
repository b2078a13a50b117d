"""The log of every model's checks and monitor events, shared by the CLI, the web UI and the monitor.

It also holds the progress of a monitor that must survive a restart: undelivered alerts and directory cursors.
"""

import json
import os
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from sqlite3 import Connection
from typing import Literal, Self

import msgspec

from humscope.core.paths import get_home_directory
from humscope.core.results import UNRECOGNIZED_CAUSES, Cause, Finding, ModelRef, Result, Severity, Verdict
from humscope.storage.audio_store import AudioStore
from humscope.storage.database import Database
from humscope.storage.events import AlarmKind, EventType, MonitorEvent

type EntryType = Literal["check"] | EventType

_TYPES_EXCEPT_READING: tuple[EntryType, ...] = ("check", "alarm", "clear", "idle", "source_lost")
_RESULT_COLUMNS = ("verdict", "score", "threshold", "level_dbfs", "label")
_SCALAR_COLUMNS = ("id", "event", "time", "model_id", "revision", "machine", *_RESULT_COLUMNS, "note", "batch_index")
# A monitor adds 8,640 readings a day. Thinning reduces those of more than a week ago to 144.
_FULL_RESOLUTION_S = 7 * 86_400
_THINNED_INTERVAL_S = 600
_ALERT_BATCH_SIZE = 100


class AlertOutbox:
    """The queue of undelivered alerts of each sink. `History.add_event` enqueues them in the event's transaction."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def list_pending(self, sink_key: str) -> list[MonitorEvent]:
        """Return the next batch of undelivered alerts of the sink `sink_key`, oldest first."""
        rows = self._database.fetch_rows(
            "SELECT id, details FROM entries WHERE id IN (SELECT entry_id FROM outbox WHERE receiver = ?)"
            " ORDER BY id LIMIT ?",
            sink_key,
            _ALERT_BATCH_SIZE,
        )
        return [json.loads(details) | {"id": entry_id} for entry_id, details in rows]

    def mark_delivered(self, sink_key: str, entry_id: int) -> None:
        """Remove the alert `entry_id` from the queue of the sink `sink_key`."""
        with self._database.begin_transaction(durable=False) as connection:
            connection.execute("DELETE FROM outbox WHERE receiver = ? AND entry_id = ?", (sink_key, entry_id))


class DirectoryCursors:
    """For each machine and watched directory, the arrival time of the last file that was processed completely."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def get_position(self, machine: str, directory: Path) -> int | None:
        """Return the arrival time in Unix nanoseconds, or None if `machine` has completed no file in `directory`."""
        sql = "SELECT arrived_ns FROM folder_positions WHERE machine = ? AND folder = ?"
        rows = self._database.fetch_rows(sql, machine, os.fsencode(directory))
        return rows[0][0] if rows else None

    def set_position(self, machine: str, directory: Path, arrival_time_ns: int) -> None:
        """Move a cursor.

        Args:
            machine: The name that the machine is monitored under.
            directory: The watched directory, as later calls of `get_position` will spell it.
            arrival_time_ns: The `st_ctime_ns` of the last completed file.
        """
        with self._database.begin_transaction(durable=False) as connection:
            sql = "INSERT OR REPLACE INTO folder_positions VALUES (?, ?, ?)"
            connection.execute(sql, (machine, os.fsencode(directory), arrival_time_ns))


@dataclass(frozen=True)
class Feedback:
    """The user's correction of a check or an alarm.

    Attributes:
        fault: The name of the fault, or None for a false alarm.
        revision: The profile revision that learned from it, or None if that is unknown.
    """

    fault: str | None
    revision: int | None


@dataclass(frozen=True)
class EntryDetails:
    """The fields of an entry's `Result` or `MonitorEvent` that have no column. Absent ones have their defaults."""

    reason: str = ""
    severity: Severity | None = None
    cause: Cause | None = None
    file: str | None = None
    duration_s: float | None = None
    level_change_db: float | None = None
    probabilities: dict[str, float] | None = None
    findings: list[Finding] = field(default_factory=list)
    kind: AlarmKind | None = None
    alarms: list[AlarmKind] = field(default_factory=list)
    replay: bool = False


@dataclass(frozen=True)
class HistoryEntry:
    """A stored check or monitor event.

    Attributes:
        time: In Unix seconds.
        revision: The revision of the model that scored the audio.
        machine: The name that the machine was monitored or checked under.
        note: The text from which `feedback` was migrated, in an entry of format 1.
        batch_index: The number of checks of the same batch that were stored before this one.
        details: Only `cause` and `severity` are set for a reading that was no alert.
    """

    id: int
    event: EntryType
    time: float
    model_id: str
    revision: int
    machine: str | None
    verdict: Verdict | None
    score: float | None
    threshold: float | None
    level_dbfs: float | None
    label: str | None
    note: str | None
    batch_index: int | None
    feedback: Feedback | None
    details: EntryDetails


@dataclass(frozen=True)
class TrendPoint:
    """The aggregate of `count` checks and readings. `time`, `score`, `threshold` and `level_dbfs` are means.

    Attributes:
        lowest: The minimum score. Like `score` and `highest`, it is None if no recognized audio was scored.
        highest: The maximum score.
        abnormal: The number of entries with this verdict; likewise `cannot_judge`.
        revision: The latest model revision among the entries.
    """

    time: float
    score: float | None
    lowest: float | None
    highest: float | None
    threshold: float | None
    level_dbfs: float | None
    count: int
    abnormal: int
    cannot_judge: int
    revision: int


class History:
    """The log in `directory`, by default the home directory. It is thread-safe, and a context manager.

    The constructor and every method raise `StorageError` if the database cannot be used.

    Attributes:
        audio: The audio files of the entries.
        outbox: The undelivered alerts.
        cursors: The monitor's positions in watched directories.
    """

    def __init__(self, directory: Path | None = None) -> None:
        self.directory = directory or get_home_directory()
        self._database = Database(self.directory / "history.sqlite")
        self.audio = AudioStore(self.directory / "alarms")
        self.outbox = AlertOutbox(self._database)
        self.cursors = DirectoryCursors(self._database)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the database."""
        self._database.close()

    def add_check(
        self,
        result: Result,
        *,
        machine: str | None = None,
        recorded_time: float | None = None,
        batch_index: int | None = None,
    ) -> int:
        """Store `result` without its timeline, under the model that it names, and return the entry's id.

        Args:
            machine: The machine that was checked, if the model covers several.
            recorded_time: In Unix seconds. The default is the current time.
            batch_index: The number of checks of the same batch that are already stored.

        Raises:
            ValueError: If `result.model` is None.
        """
        if result.model is None:
            raise ValueError(f"result.model must name a model; got None for the file {result.file!r}.")
        record = replace(result, timeline=[]).to_dict()
        del record["timeline"]
        with self._database.begin_transaction() as connection:
            return _insert_entry(connection, "check", result.model, machine, recorded_time, record, record, batch_index)

    def add_event(
        self, event: MonitorEvent, *, recorded_time: float | None = None, sink_keys: Collection[str] = ()
    ) -> int:
        """Store a monitor's event, and return the entry's id.

        Args:
            recorded_time: In Unix seconds. The default is the current time.
            sink_keys: The sinks for which the event is enqueued in `outbox`, in the same transaction.
        """
        is_reading = event["event"] == "reading"
        # Readings are too numerous to store in full, unless they must be delivered as alerts.
        summary = {"cause": event["cause"], "severity": event["severity"]}
        details: Mapping[str, object] = summary if is_reading and not sink_keys else event
        model = ModelRef(**event["model"])
        with self._database.begin_transaction(durable=not is_reading) as connection:
            entry_id = _insert_entry(connection, event["event"], model, event["name"], recorded_time, event, details)
            connection.executemany("INSERT INTO outbox VALUES (?, ?)", [(key, entry_id) for key in sink_keys])
        return entry_id

    def get_entry(self, entry_id: int) -> HistoryEntry | None:
        """Return the entry `entry_id`, or None if there is none."""
        return next(iter(self._select_entries("WHERE id = ?", entry_id)), None)

    def list_entries(
        self,
        model_id: str,
        *,
        events: Collection[EntryType] = _TYPES_EXCEPT_READING,
        machine: str | None = None,
        limit: int | None = 200,
    ) -> list[HistoryEntry]:
        """Return the entries of a model, newest first.

        Args:
            events: The types to include. The default is every type but "reading".
            machine: Include only this machine's entries.
            limit: The maximum number of entries, or None for all.
        """
        return self._select_entries(
            f"INDEXED BY entries_by_event WHERE event IN ({', '.join('?' * len(events))}) AND model_id = ?"
            " AND (? IS NULL OR machine = ?) ORDER BY id DESC LIMIT coalesce(?, -1)",
            *(*events, model_id, machine, machine, limit),
        )

    def get_trend(
        self, model_id: str, *, since: float = 0.0, machine: str | None = None, max_points: int = 500
    ) -> list[TrendPoint]:
        """Return the checks and readings of a model as points, oldest first.

        Args:
            since: The earliest time to include, in Unix seconds.
            machine: Include only this machine's entries.
            max_points: If there are more entries, they are aggregated into this many bins of equal duration.
        """
        selection = (
            "FROM entries INDEXED BY entries_by_model WHERE model_id = ?1 AND time >= ?2"
            " AND event IN ('check', 'reading') AND (?3 IS NULL OR machine = ?3)"
        )
        entry_count, first_time, last_time, newest_id = self._database.fetch_rows(
            f"SELECT count(*), min(time), max(time), max(id) {selection}", model_id, since, machine
        )[0]
        if not entry_count:
            return []
        bin_s = (last_time - first_time) / max_points or 1.0
        is_unrecognized = f"verdict IS 'cannot_judge' AND json_extract(details, '$.cause') IN {UNRECOGNIZED_CAUSES}"
        score = f"iif({is_unrecognized}, NULL, score)"
        # The bound on `id` excludes entries that were added between the two queries.
        rows = self._database.fetch_rows(
            f"SELECT avg(time), avg({score}), min({score}), max({score}), avg(threshold), avg(level_dbfs), count(*),"
            f" sum(verdict IS 'abnormal'), sum(verdict IS 'cannot_judge'), max(revision) {selection} AND id <= ?4"
            " GROUP BY iif(?5, id, min(CAST((time - ?6) / ?7 AS INTEGER), ?8 - 1)) ORDER BY 1",
            *(model_id, since, machine, newest_id, entry_count <= max_points, first_time, bin_s, max_points),
        )
        return [TrendPoint(*row) for row in rows]

    def list_monitored_names(self, model_id: str) -> list[str]:
        """Return the sorted names of the machines in a model's entries. Several machines can share one model."""
        sql = "SELECT DISTINCT machine FROM entries WHERE model_id = ? AND machine IS NOT NULL ORDER BY machine"
        return [name for (name,) in self._database.fetch_rows(sql, model_id)]

    def set_feedback(self, entry_id: int, feedback: Feedback | None) -> None:
        """Replace the feedback of the entry `entry_id`. None removes it."""
        values = (True, feedback.fault, feedback.revision) if feedback else (False, None, None)
        with self._database.begin_transaction() as connection:
            assignments = "note = NULL, has_feedback = ?, feedback_fault = ?, feedback_revision = ?"
            connection.execute(f"UPDATE entries SET {assignments} WHERE id = ?", (*values, entry_id))

    def delete_model_history(self, model_id: str) -> None:
        """Delete a model's entries, undelivered alerts and audio files."""
        with self._database.begin_transaction() as connection:
            connection.execute("DELETE FROM entries WHERE model_id = ?", (model_id,))
        self.audio.delete_model_audio(model_id)

    def thin_readings(self, *, now: float) -> None:
        """Reduce the readings of more than a week before `now` (Unix seconds) to one per machine and ten minutes."""
        selection = "FROM entries WHERE event = 'reading' AND time < ?1"
        with self._database.begin_transaction(durable=False) as connection:
            connection.execute(
                f"DELETE {selection} AND id NOT IN"
                f" (SELECT min(id) {selection} GROUP BY model_id, machine, CAST(time / ?2 AS INTEGER))",
                (now - _FULL_RESOLUTION_S, _THINNED_INTERVAL_S),
            )

    def _select_entries(self, clauses: str, *parameters: object) -> list[HistoryEntry]:
        columns = f"{', '.join(_SCALAR_COLUMNS)}, has_feedback, feedback_fault, feedback_revision, details"
        rows = self._database.fetch_rows(f"SELECT {columns} FROM entries {clauses}", *parameters)
        return [
            HistoryEntry(
                **dict(zip(_SCALAR_COLUMNS, scalars, strict=True)),
                feedback=Feedback(fault, revision) if has_feedback else None,
                details=msgspec.convert(json.loads(details), EntryDetails),
            )
            for *scalars, has_feedback, fault, revision, details in rows
        ]


def _insert_entry(
    connection: Connection,
    entry_type: EntryType,
    model: ModelRef,
    machine: str | None,
    recorded_time: float | None,
    record: Mapping[str, object],
    details: Mapping[str, object],
    batch_index: int | None = None,
) -> int:
    row = {
        "event": entry_type,
        "time": time.time() if recorded_time is None else recorded_time,
        "model_id": model.id,
        "revision": model.revision,
        "machine": machine,
        "batch_index": batch_index,
        "details": json.dumps(details),
        **{column: record[column] for column in _RESULT_COLUMNS},
    }
    sql = f"INSERT INTO entries ({', '.join(row)}) VALUES ({', '.join('?' * len(row))}) RETURNING id"
    return connection.execute(sql, tuple(row.values())).fetchall()[0][0]
