"""The JSON schema of the monitor's events, which `watch --json` prints, the history stores and alerts carry."""

from typing import Literal, NotRequired, TypedDict

from humscope.core.results import Cause, FindingKind, Severity, Verdict

type EventType = Literal["reading", "alarm", "clear", "idle", "source_lost"]
type AlarmKind = Literal["fault", "stopped"]
type MonitorState = Literal["ok", "alarm", "idle", "cannot_judge", "source_lost"]


class FindingRecord(TypedDict):
    """The JSON form of a `Finding`."""

    kind: FindingKind
    low_hz: float
    high_hz: float
    size_db: float
    start_s: float
    end_s: float
    text: str
    rate_hz: float | None
    hints: list[str]


class ModelRecord(TypedDict):
    """The JSON form of a `ModelRef`."""

    name: str
    id: str
    revision: int


class MonitorStatus(TypedDict):
    """The state of a machine, and the kinds of its open alarms in alphabetical order."""

    state: MonitorState
    alarms: list[AlarmKind]


class EventPayload(TypedDict):
    """The `Result` fields of the event's reading; for a fault alarm, of the recent reading with the highest score.

    Attributes:
        file: None for a microphone or a stream. Absent from "source_lost", like `duration_s`.
        kind: Only in "alarm", "clear" and "idle", where it is None.
        findings: Only in a fault alarm.
    """

    verdict: Verdict
    severity: Severity | None
    cause: Cause | None
    reason: str
    score: float | None
    threshold: float | None
    label: str | None
    level_dbfs: float | None
    level_change_db: float | None
    file: NotRequired[str | None]
    duration_s: NotRequired[float]
    kind: NotRequired[AlarmKind | None]
    findings: NotRequired[list[FindingRecord]]


class MonitorEvent(MonitorStatus, EventPayload):
    """One event of one machine.

    Attributes:
        offset_s: The duration of the audio processed since the monitor started.
        time: ISO 8601, in UTC.
        name: The machine's name.
        replay: Whether the source is a single file.
        id: The id of the history entry. Absent until the event is stored.
        sound: The path of an alarm's audio, or None if it was not saved. Absent from other events and from alerts.
    """

    event: EventType
    offset_s: float
    time: str
    name: str
    model: ModelRecord
    replay: bool
    id: NotRequired[int]
    sound: NotRequired[str | None]
