"""Tracks one machine's state, and derives the events that each reading or source failure causes."""

from collections import deque
from dataclasses import asdict, replace
from typing import NamedTuple, cast

from humscope.core.results import Result
from humscope.monitor.alarms import AlarmRule, AlarmTransition
from humscope.monitor.config import MachineSettings
from humscope.storage.events import EventPayload, EventType, FindingRecord, MonitorState, MonitorStatus

#: The number of abnormal readings that raise an alarm by default. The alarm reports the one with the highest score.
_REPORTED_READINGS = 4
_REASONS_BY_TRANSITION = {
    AlarmTransition("clear", "fault"): "The machine sounds normal again.",
    AlarmTransition("alarm", "stopped"): "The machine has stopped, and it must be running.",
    AlarmTransition("clear", "stopped"): "The machine no longer counts as stopped.",
    AlarmTransition("idle"): "The machine is not running.",
}
_UNRECOGNIZED_REASON = "The machine has not been recognized since the monitor started, and it must be running."


class PendingEvent(NamedTuple):
    """An event to publish. With `should_alert`, it is also delivered to the alert sinks."""

    event_type: EventType
    payload: EventPayload
    should_alert: bool = True


class StateTracker:
    """Combines the alarm rule with the state of the source. It does no I/O.

    Attributes:
        rule: The alarm state.
        is_source_lost: Whether the source has failed or been silent since the last usable reading.
    """

    def __init__(self, settings: MachineSettings) -> None:
        self.rule = AlarmRule(persist_s=settings.persist_s, clear_s=settings.clear_s, must_run=settings.must_run)
        self.is_source_lost = False
        self._persist_s = settings.persist_s
        self._abnormal_results: deque[Result] = deque(maxlen=_REPORTED_READINGS)
        self._unscored_s = 0.0

    def get_status(self) -> MonitorStatus:
        """Return the current state and the open alarms."""
        return {"state": self._get_state(), "alarms": sorted(self.rule.open_alarms)}

    def mark_source_lost(self, reason: str) -> list[PendingEvent]:
        """Return a "source_lost" event with `reason`, or no event if the source is already lost."""
        if self.is_source_lost:
            return []
        self.is_source_lost = True
        return [PendingEvent("source_lost", _to_payload(Result(verdict="cannot_judge", reason=reason)))]

    def add_reading(
        self, result: Result, *, file: str | None, source_name: str, false_alarms: float
    ) -> list[PendingEvent]:
        """Advance the state by one reading, and return its events in order.

        Args:
            file: The file that the audio came from, if any.
            source_name: Names the source if `result` is silent, which counts as a lost source.
            false_alarms: As for `AlarmRule.add_reading`.
        """
        payload: EventPayload = {**_to_payload(result), "file": file, "duration_s": result.duration_s}
        if result.cause == "silent":
            reason = f"{source_name}: delivers only silence. Check the microphone and its cable."
            return [*self.mark_source_lost(reason), PendingEvent("reading", payload, should_alert=False)]
        was_suspended, was_unscored = self.is_source_lost or self.rule.is_idle, self._is_persistently_unscored()
        self.is_source_lost = False
        if not self.rule.has_pending_evidence:
            self._abnormal_results.clear()
        transitions = self.rule.add_reading(result, false_alarms)
        self._unscored_s = self._unscored_s + result.duration_s if self.rule.last_state == "inconclusive" else 0.0
        if any(window.level > 1 and not window.cause for window in result.evidence):
            self._abnormal_results.append(result)
        has_resumed = was_suspended and not self.rule.is_idle
        should_alert = has_resumed or was_unscored != self._is_persistently_unscored()
        events = [PendingEvent(change.event, self._describe_transition(change, payload)) for change in transitions]
        return [PendingEvent("reading", payload, should_alert), *events]

    def _get_state(self) -> MonitorState:
        if self.is_source_lost:
            return "source_lost"
        if self.rule.open_alarms:
            return "alarm"
        if self.rule.is_idle:
            return "idle"
        return "ok" if self.rule.last_state == "running" else "cannot_judge"

    def _is_persistently_unscored(self) -> bool:
        """A change of this is an alert: a fault that is loud enough to clip the microphone raises no alarm."""
        return self._unscored_s >= self._persist_s

    def _describe_transition(self, transition: AlarmTransition, reading: EventPayload) -> EventPayload:
        if transition == AlarmTransition("alarm", "stopped") and self.rule.last_state == "inconclusive":
            return {**reading, "kind": transition.kind, "reason": _UNRECOGNIZED_REASON}
        if transition != AlarmTransition("alarm", "fault"):
            return {**reading, "kind": transition.kind, "reason": _REASONS_BY_TRANSITION[transition]}
        peak_result = max(self._abnormal_results, key=lambda result: (result.verdict == "abnormal", result.score or 0))
        if peak_result.verdict != "abnormal":
            reason = "Brief changes keep recurring."
            peak_result = replace(peak_result, verdict="abnormal", severity="alarm", cause=None, reason=reason)
        findings = [cast(FindingRecord, asdict(finding)) for finding in peak_result.findings]
        return {**reading, **_to_payload(peak_result), "kind": transition.kind, "findings": findings}


def _to_payload(result: Result) -> EventPayload:
    return {
        "verdict": result.verdict,
        "severity": result.severity,
        "cause": result.cause,
        "reason": result.reason,
        "score": result.score,
        "threshold": result.threshold,
        "label": result.label,
        "level_dbfs": result.level_dbfs,
        "level_change_db": result.level_change_db,
    }
