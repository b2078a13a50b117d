"""The rule that raises and clears alarms from a sequence of readings. Durations are of audio, not of the clock."""

from typing import Literal, NamedTuple

from humscope.core.results import Result, WindowEvidence
from humscope.kinds.decision import apportion_durations_s
from humscope.kinds.evidence import WARNING_LEVEL, StopFilter, compute_evidence, to_level_arrays
from humscope.storage.events import AlarmKind

# Unless a comment derives it, each constant is tuned on the development machines of benchmarks/decision_scenarios.py.

#: Lower than for a file: a stream has unlimited chances of a false alarm.
_MAX_EVIDENCE = 2.0
#: A faint fault stays near the threshold. After an abnormal window, one above `WARNING_LEVEL` counts half.
_WARNING_EVIDENCE = 0.5
#: A window below this level counts fully toward clearing an alarm, and one up to the threshold at a lower rate.
_LOW_LEVEL = 0.6
_SLOW_CLEAR_FACTOR = 5
#: An intermittent fault clears only after this multiple of its longest pause, so that it raises one alarm.
_PAUSE_FACTOR = 2
#: The duration of two readings, after which a machine counts as idle or as running again.
_RUN_STATE_DEBOUNCE_S = 20
#: The relative tolerance of durations, because a recorder's 10 s files seldom last exactly 10 s.
_DURATION_TOLERANCE = 0.02


class AlarmTransition(NamedTuple):
    """A change of the rule's state. `kind` is None for "idle"."""

    event: Literal["alarm", "clear", "idle"]
    kind: AlarmKind | None = None


class _FaultAccumulator:
    """A cumulative sum (CUSUM) of the evidence of a fault in seconds, and the normal time since the last of it."""

    def __init__(self, *, persist_s: float, clear_s: float) -> None:
        self._persist_s, self._clear_s = persist_s, clear_s
        self._evidence_s = self._abnormal_s = self._recovered_s = 0.0
        self._pause_s = self._longest_pause_s = 0.0
        self._has_cleared_recently = self._has_sustained_window = False

    @property
    def has_evidence(self) -> bool:
        """Whether abnormal audio still counts toward an alarm."""
        return self._evidence_s > 0

    def add_window(self, window: WindowEvidence, evidence: float, duration_s: float, *, is_alarm_open: bool) -> None:
        """Add a window of the running machine, its `compute_evidence`, and the time that it stands for."""
        level = window.sustained_level
        if level > 1:
            if is_alarm_open:  # Bounded, or each outlier of the recovered machine would prolong the alarm further.
                self._longest_pause_s = max(self._longest_pause_s, min(self._pause_s, self._clear_s))
            elif self._evidence_s or self._has_cleared_recently:
                self._longest_pause_s = max(self._longest_pause_s, self._pause_s)
            self._pause_s = self._recovered_s = 0.0
            self._has_cleared_recently = False
        else:
            self._pause_s += duration_s
            self._recovered_s += duration_s if level < _LOW_LEVEL else duration_s / _SLOW_CLEAR_FACTOR
            self._has_cleared_recently &= self._pause_s < _SLOW_CLEAR_FACTOR * self._clear_s
        if is_alarm_open:
            return
        self._has_sustained_window |= level > 1
        if self._has_sustained_window and WARNING_LEVEL < window.level <= 1:
            evidence = _WARNING_EVIDENCE
        self._evidence_s = max(self._evidence_s + min(evidence, _MAX_EVIDENCE) * duration_s, 0)
        self._abnormal_s += min(max(evidence, 0), 1) * duration_s
        if not self._evidence_s:
            self._abnormal_s = self._longest_pause_s = 0.0
            self._has_sustained_window = False

    def has_persistent_fault(self) -> bool:
        """Return whether the abnormal audio lasts `persist_s`, and outweighs the normal audio in between by as much."""
        return _is_at_least(min(self._evidence_s, self._abnormal_s), self._persist_s)

    def has_recovered(self) -> bool:
        """Return whether the machine has been normal for long enough to clear an alarm."""
        hold_s = min(_PAUSE_FACTOR * self._longest_pause_s, _SLOW_CLEAR_FACTOR * self._clear_s)
        return _is_at_least(self._recovered_s, max(self._clear_s, hold_s))

    def start_alarm(self) -> None:
        """Discard the evidence: only later windows may clear the alarm or raise another."""
        self._evidence_s = self._abnormal_s = self._recovered_s = 0.0
        self._has_sustained_window = False

    def end_alarm(self) -> None:
        """Let a relapse count the time since the last abnormal window as a pause of the same fault."""
        self._longest_pause_s, self._has_cleared_recently = 0.0, True


class AlarmRule:
    """The alarm state machine of one machine. Audio without a verdict neither raises nor clears a fault alarm.

    Args:
        persist_s: The duration of abnormal audio that raises a fault alarm.
        clear_s: The duration of normal audio that clears it.
        must_run: Whether `persist_s` without the machine raises a "stopped" alarm. Otherwise the machine becomes idle.
            Until the machine has run, unfamiliar audio counts too, because no level is known to compare it with.

    Attributes:
        open_alarms: The alarms that were raised and not yet cleared.
        is_idle: Whether the machine is not running, and need not be.
        last_state: What the last reading showed.
    """

    def __init__(self, *, persist_s: float, clear_s: float, must_run: bool) -> None:
        self.open_alarms: set[AlarmKind] = set()
        self.is_idle = False
        self.last_state: Literal["running", "stopped", "inconclusive"] = "inconclusive"
        self._persist_s, self._must_run = persist_s, must_run
        self._fault = _FaultAccumulator(persist_s=persist_s, clear_s=clear_s)
        self._stop_filter = StopFilter()
        self._stopped_s = self._running_s = 0.0
        self._has_run = False

    @property
    def has_pending_evidence(self) -> bool:
        """Whether earlier readings still count toward a fault alarm."""
        return self._fault.has_evidence

    def add_reading(self, result: Result, false_alarms: float) -> list[AlarmTransition]:
        """Advance the state by one reading, and return the transitions that it causes, in order.

        Args:
            false_alarms: That of the model which produced `result`.
        """
        all_windows = list(self._stop_filter.resolve_windows(result.evidence))
        causes = {window.cause for window in all_windows}
        if causes == {"no_machine"}:
            self.last_state = "stopped"
            return self._add_stopped_reading(result.duration_s)
        windows = [window for window in all_windows if window.cause is None]
        self.last_state = "running" if windows else "inconclusive"
        if not windows:
            is_missing = self._must_run and not self._has_run and "unfamiliar" in causes
            return self._add_stopped_reading(result.duration_s) if is_missing else []
        self._stopped_s, self.is_idle = 0.0, False
        self._running_s += result.duration_s
        is_running = self._running_s >= _RUN_STATE_DEBOUNCE_S
        self._has_run |= is_running
        transitions = self._clear_alarm("stopped") if is_running else []
        is_alarm_open = "fault" in self.open_alarms
        evidence = compute_evidence(*to_level_arrays(windows), false_alarms).tolist()
        for arguments in zip(windows, evidence, apportion_durations_s(windows).tolist(), strict=True):
            self._fault.add_window(*arguments, is_alarm_open=is_alarm_open)
        if is_alarm_open and self._fault.has_recovered():
            self._fault.end_alarm()
            return transitions + self._clear_alarm("fault")
        if not is_alarm_open and self._fault.has_persistent_fault():
            self._fault.start_alarm()
            return transitions + self._raise_alarm("fault")
        return transitions

    def _add_stopped_reading(self, duration_s: float) -> list[AlarmTransition]:
        self._running_s = 0.0
        self._stopped_s += duration_s
        if self._must_run:
            return self._raise_alarm("stopped") if _is_at_least(self._stopped_s, self._persist_s) else []
        if self.is_idle or not _is_at_least(self._stopped_s, min(_RUN_STATE_DEBOUNCE_S, self._persist_s)):
            return []
        self.is_idle = True
        return [*self._clear_alarm("stopped"), AlarmTransition("idle")]

    def _raise_alarm(self, kind: AlarmKind) -> list[AlarmTransition]:
        return [] if kind in self.open_alarms else self._toggle_alarm("alarm", kind)

    def _clear_alarm(self, kind: AlarmKind) -> list[AlarmTransition]:
        return self._toggle_alarm("clear", kind) if kind in self.open_alarms else []

    def _toggle_alarm(self, event: Literal["alarm", "clear"], kind: AlarmKind) -> list[AlarmTransition]:
        self.open_alarms ^= {kind}
        return [AlarmTransition(event, kind)]


def _is_at_least(duration_s: float, required_s: float) -> bool:
    return duration_s >= (1 - _DURATION_TOLERANCE) * required_s
