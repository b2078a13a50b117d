"""The verdict on a recording, for every kind of model: a scan statistic over the evidence of its windows."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from humscope.core.formatting import format_time_range
from humscope.core.results import Cause, Omission, Result, Severity, Verdict, WindowEvidence, WindowScore
from humscope.kinds.evidence import (
    DEFAULT_FALSE_ALARMS,
    WARNING_LEVEL,
    ScoreScale,
    StopFilter,
    compute_evidence,
    compute_outlier_factor,
    to_level_arrays,
)

# Tuned on the development machines of benchmarks/decision_scenarios.py. For windows of 10 s and 2% false alarms, the
# limit is 1.1 at 2 minutes, 2.4 at an hour and 7.5 at 48 hours.
_LIMIT_GROWTH = 0.42
#: Keeps higher false-alarm rates on simulated scores with the tails of Student's t.
_OUTLIER_LIMIT_GROWTH = 0.4
#: A gap or a stop can cut a click, so that a healthy valve's windows exceed the threshold this much more often.
_INCOMPLETE_OUTLIER_RATIO = 6
#: A run can start and end anywhere, so it needs more than one event that its overlapping windows all see.
_MIN_RUN_LIMIT = 2.0
#: The maximum of n scores with the tails of Student's t(3) grows as the cube root of n. From about 30 windows on, runs
#: take a part of the false-alarm rate, so the limit of one window is this multiple of the square root. Simulated.
_OUTLIER_PEAK_GROWTH = 0.57
#: The sum over the windows that overlap one unusual healthy clip. Tuned on benchmarks/profile_robustness.py.
_OUTLIER_RUN_EVIDENCE = 2.25
#: The end of a run counts as this many windows, so that the ends share half of the false-alarm rate.
_WINDOWS_PER_STOP = 2
#: The evidence of a window without a verdict, toward "cannot_judge". It must last over one window to add up.
_INCONCLUSIVE_EVIDENCE = 1.1
#: Twice as far from usual as the threshold is.
_CRITICAL_LEVEL = 2.0
#: Resolves the level of a recording to about a millionth of the range of its windows' levels.
_BISECTION_STEPS = 22
#: A shorter omission is rounding, or the edge of a window.
MIN_OMISSION_S = 1.0
#: The reason gives no times for an abnormal interval that covers this fraction of the analyzed audio.
_MIN_WHOLE_FRACTION = 0.9

#: The reason for a recording that is abnormal only in a transient, and too short to show whether that recurs.
_TRANSIENT_REASON = (
    "A brief loud sound stands out, and the rest is normal; a minute or more of audio shows whether it recurs."
)
_DROPOUT_REASON = "Dropouts leave too little continuous sound to judge; check the recorder, and record again."


@dataclass(frozen=True)
class Decision:
    """The outcome of `decide_verdict`.

    Attributes:
        result: Has all that follows from the levels. The kind adds its reason, label and findings.
        windows: Those that the verdict rests on, in order of time. Empty if the machine never ran.
        doubt_reason: The reason for the cause "uncertain", unless the kind has its own.
    """

    result: Result
    windows: list[WindowEvidence]
    doubt_reason: str | None = None

    @property
    def peak_window(self) -> WindowEvidence:
        """The most abnormal of `windows`."""
        return max(self.windows, key=attrgetter("sustained_level"))


class _TimeGrid:
    """The time axis, cut at the start and the end of every window."""

    def __init__(self, windows: list[WindowEvidence]) -> None:
        spans_s = np.array([(window.start_s, window.end_s) for window in windows])
        edges_s = np.unique(spans_s)
        self._steps_s = np.diff(edges_s)
        self._indices = np.searchsorted(edges_s, spans_s.T)

    def integrate_mean(self, values: np.ndarray | None = None) -> np.ndarray:
        """Return each window's integral over time of the mean of `values` among the windows that cover that time.

        Without `values`, the integrand is the reciprocal of their count, which divides every overlap equally.
        """
        sums = 1 if values is None else self._sum_by_step(values)
        totals = np.cumsum(np.append(0, self._steps_s * sums / np.maximum(self._sum_by_step(), 1)))
        return totals[self._indices[1]] - totals[self._indices[0]]

    def _sum_by_step(self, values: np.ndarray | None = None) -> np.ndarray:
        opened, closed = (np.bincount(row, values, minlength=len(self._steps_s) + 1) for row in self._indices)
        return np.cumsum(opened - closed)[:-1]


class _Scan:
    """Tests whether any one window, or any run of windows, holds more evidence than chance gives in this duration."""

    def __init__(self, windows: list[WindowEvidence], scale: ScoreScale, stop_times_s: list[float]) -> None:
        durations_s = np.array([window.end_s - window.start_s for window in windows])
        self.window_s = float(np.median(durations_s))
        self._completeness = np.minimum(durations_s / self.window_s, 1)
        self._grid, self._durations_s = _TimeGrid(windows), durations_s
        self._weights = np.minimum(self._grid.integrate_mean() / self.window_s, 1)
        is_incomplete = [window.has_gaps or window.is_partial for window in windows]
        incomplete_fraction = float(np.average(is_incomplete, weights=self._weights))
        self._false_alarms = scale.false_alarms * (1 + (_INCOMPLETE_OUTLIER_RATIO - 1) * incomplete_fraction)
        window_count = max(float(self._weights.sum()), 1)
        log_count = math.log(window_count)
        # Chance makes this many consecutive windows exceed the default threshold.
        chance_run_length = log_count / -math.log(DEFAULT_FALSE_ALARMS)
        allowance = _OUTLIER_LIMIT_GROWTH * (compute_outlier_factor(self._false_alarms) - 1) * log_count
        self._limit = 1 + _LIMIT_GROWTH * chance_run_length**3 + allowance
        ends_s = np.array([window.end_s for window in windows])
        next_stop_times_s = np.append(stop_times_s, np.inf)[np.searchsorted(stop_times_s, ends_s)]
        self._precedes_stop = next_stop_times_s - ends_s < self.window_s / 2
        # A machine that fails often trips. Few windows precede a stop, so chance gives them smaller outliers.
        counts = np.where(self._precedes_stop, min(_WINDOWS_PER_STOP * len(stop_times_s), window_count), window_count)
        peak_limits = np.maximum(np.cbrt(counts), _OUTLIER_PEAK_GROWTH * np.sqrt(counts))
        self._outlier_peak_limits = 1 + scale.outlier_spread * (peak_limits - 1) + allowance
        run_limit = max(min(_OUTLIER_RUN_EVIDENCE, math.sqrt(window_count)) + allowance, self._limit)
        # A recording that is above the threshold throughout must exceed both run limits, however short it is.
        self._run_limit = min(max(self._limit, _MIN_RUN_LIMIT), window_count)
        self._outlier_run_limit = min(run_limit, window_count)
        self._levels, self._sustained_levels, self._is_inconclusive = to_level_arrays(windows)

    def find_fault(self, shift: float = 0.0, *, count_inconclusive: bool = False) -> slice | None:
        """Return the windows that show a fault with the threshold raised by `shift`, or None."""
        evidence = self._compute_evidence(shift, self._is_inconclusive & (not count_inconclusive))
        return self._find_excess(evidence, shift) if self._exceeds_outliers(evidence, shift) else None

    def find_suspected_fault(self) -> slice | None:
        """Return the windows that `find_fault` would if healthy recordings had no outliers, or None."""
        return self._find_excess(self._compute_evidence(0, self._is_inconclusive))

    def find_doubt(self) -> slice | None:
        """Return a run of mostly inconclusive windows that is long enough to hide a fault, or None."""
        return self._find_excess(np.where(self._is_inconclusive, _INCONCLUSIVE_EVIDENCE, -1.0))

    def compute_level(self, *, count_inconclusive: bool) -> float:
        """Return the level of the recording: the highest threshold at which it would be abnormal."""
        if len(self._levels) == 1:
            return float(self._levels[0] if count_inconclusive else self._sustained_levels[0])
        is_abnormal = self.find_fault(count_inconclusive=count_inconclusive) is not None
        low, high = (0.0, self._levels.max()) if is_abnormal else (self._sustained_levels.min() - 2, 0.0)
        for _ in range(_BISECTION_STEPS):
            shift = (low + high) / 2
            has_fault = self.find_fault(shift, count_inconclusive=count_inconclusive) is not None
            low, high = (shift, high) if has_fault else (low, shift)
        return 1 + float(high)

    def _compute_evidence(self, shift: float, is_ignored: np.ndarray) -> np.ndarray:
        return compute_evidence(self._levels - shift, self._sustained_levels - shift, is_ignored, self._false_alarms)

    def _exceeds_outliers(self, evidence: np.ndarray, shift: float) -> bool:
        """Return whether a window is stronger, or a run longer, than the largest outlier of a healthy recording."""
        if np.any((evidence > 1) & (self._sustained_levels - shift > self._outlier_peak_limits)):
            return True
        # A window counts only as much as its stronger neighbor, or else one outlier would be a run.
        padded_evidence = np.pad(evidence, 1)
        max_evidence = np.maximum(padded_evidence[:-2], padded_evidence[2:]).clip(min=1)
        return self._find_run(np.minimum(evidence, max_evidence), self._outlier_run_limit) is not None

    def _find_run(self, evidence: np.ndarray, limit: float) -> slice | None:
        totals = np.cumsum(np.append(0, evidence * self._weights))
        sums = totals - np.minimum.accumulate(totals)
        stop = int(sums.argmax())
        return slice(int(totals[:stop].argmin()), stop) if sums[stop] > limit else None

    def _find_excess(self, evidence: np.ndarray, shift: float = 0.0) -> slice | None:
        if run := self._find_run(evidence, self._run_limit):
            return run
        # An outlier often depends on the alignment of one window, whereas a fault also raises those that overlap it.
        deficits = self._grid.integrate_mean(np.clip(1 + shift - self._sustained_levels, 0, 1)) / self._durations_s
        deficits[self._precedes_stop] = 0  # All windows that overlap these are earlier, and can predate the fault.
        # The score of a short window has more outliers.
        evidence = 1 + (evidence - 1) * self._completeness - deficits
        peak_index = int(evidence.argmax())
        return slice(peak_index, peak_index + 1) if evidence[peak_index] > self._limit else None


def decide_verdict(evidence: Iterable[WindowEvidence], scale: ScoreScale) -> Decision | None:
    """Return the decision on a recording, or None if `evidence` is empty.

    Args:
        evidence: Of all its windows, which may overlap.
        scale: Converts their levels to the model's scores.
    """
    all_windows = sorted(evidence, key=attrgetter("start_s", "end_s"))
    if not all_windows:
        return None
    result = Result(verdict="cannot_judge", cause="no_machine", reason="", evidence=tuple(all_windows))
    windows, suspect_windows = _select_running_windows(all_windows)
    timeline = [
        _to_window_score(window.start_s, window.end_s, window.level, scale) for window in windows or all_windows
    ]
    result = replace(result, threshold=scale.threshold, timeline=timeline)
    if not windows:
        return Decision(replace(result, score=max(window.score for window in timeline)), [])
    scan = _Scan(windows, scale, _list_stop_times_s(all_windows, windows))
    decision = _select_verdict(windows, scan, result)
    result = decision.result
    level = scan.compute_level(count_inconclusive=result.verdict == "cannot_judge")
    result = replace(
        result,
        score=scale.to_score(level),
        severity=_grade_severity(result.verdict, level),
        analyzed_s=_measure_duration_s(windows),
        abnormal_intervals=[]
        if result.cause == "unfamiliar"
        else _find_intervals(suspect_windows, scan.window_s, scale),
        omissions=list(_list_omissions(all_windows, windows, has_verdict=result.cause is None)),
    )
    return replace(decision, result=result)


def apportion_durations_s(windows: list[WindowEvidence]) -> np.ndarray:
    """Return the time that each of the overlapping `windows` stands for, shape (windows,)."""
    return _TimeGrid(windows).integrate_mean()


def format_interval_remarks(result: Result) -> list[str]:
    """Return the clause that locates the abnormal intervals of `result`, unless the verdict speaks for them."""
    intervals = result.abnormal_intervals
    if not intervals or result.verdict == "cannot_judge":
        return []
    strongest = max(intervals, key=attrgetter("score"))
    time_range = format_time_range(strongest.start_s, strongest.end_s)
    if result.verdict == "normal":
        if len(intervals) == 1:
            return [f"a passing sound {time_range} was too brief to count"]
        return [f"{len(intervals)} passing sounds, the strongest {time_range}, were too brief to count"]
    if len(intervals) > 1:
        return [f"{len(intervals)} intervals are abnormal, the strongest {time_range}"]
    is_whole = strongest.end_s - strongest.start_s >= _MIN_WHOLE_FRACTION * result.analyzed_s
    return [] if is_whole or time_range in result.reason else [f"the abnormal interval is {time_range}"]


def _select_running_windows(windows: list[WindowEvidence]) -> tuple[list[WindowEvidence], list[WindowEvidence]]:
    """Return the windows outside stops, and the same with those of a stop that resemble the machine."""
    # A recording can begin with a stop, so the level of its normal windows is the initial running level.
    normal_windows = (window for window in windows if window.level <= 1 and not window.cause)
    levels_dbfs = [window.level_dbfs for window in normal_windows if window.level_dbfs is not None]
    stop_filter = StopFilter(float(np.median(levels_dbfs)) if levels_dbfs else -math.inf)
    running_flags = (window.cause != "no_machine" for window in stop_filter.resolve_windows(windows))
    pairs = list(zip(windows, running_flags, strict=True))
    return (
        [window for window, is_running in pairs if is_running],
        [window for window, is_running in pairs if is_running or (window.is_recognized and not window.cause)],
    )


def _list_stop_times_s(all_windows: list[WindowEvidence], running_windows: list[WindowEvidence]) -> list[float]:
    """Return the end of each run after which the machine is off for at least half a window."""
    min_stop_s = max(window.end_s - window.start_s for window in all_windows) / 2
    ends_s = np.maximum.accumulate([window.end_s for window in running_windows])
    next_starts_s = [window.start_s for window in running_windows[1:]] + [max(window.end_s for window in all_windows)]
    return ends_s[next_starts_s - ends_s >= min_stop_s].tolist()


def _select_verdict(windows: list[WindowEvidence], scan: _Scan, result: Result) -> Decision:
    if indices := scan.find_fault():
        abnormal_windows = [window for window in windows[indices] if window.level > 1 and not window.cause]
        return Decision(replace(result, verdict="abnormal", cause=None), abnormal_windows)
    normal_windows = [window for window in windows if window.level <= 1 and not window.cause]
    indices = scan.find_doubt() or (None if normal_windows else slice(None))
    if indices is None and (suspected_indices := scan.find_suspected_fault()):
        suspected_windows = [window for window in windows[suspected_indices] if window.level > 1 and not window.cause]
        time_range = format_time_range(suspected_windows[0].start_s, max(window.end_s for window in suspected_windows))
        reason = (
            f"The sound {time_range} stands out, but no more than a healthy machine's does now and then; listen to it, "
            "and record again to see whether it recurs."
        )
        return Decision(replace(result, cause="uncertain"), suspected_windows, reason)
    if indices is None:
        return Decision(replace(result, verdict="normal", cause=None), normal_windows)
    cause_counts = Counter[Cause](window.cause for window in windows[indices] if window.cause)
    if not cause_counts:
        return Decision(replace(result, cause="uncertain"), windows, _TRANSIENT_REASON)
    cause = cause_counts.most_common(1)[0][0]
    inconclusive_windows = [window for window in windows[indices] if window.cause == cause]
    has_dropouts = cause == "uncertain" and any(window.has_gaps and window.level > 1 for window in inconclusive_windows)
    return Decision(replace(result, cause=cause), inconclusive_windows, _DROPOUT_REASON if has_dropouts else None)


def _grade_severity(verdict: Verdict, level: float) -> Severity | None:
    if verdict == "normal":
        return "warning" if level > WARNING_LEVEL else "ok"
    if verdict == "abnormal":
        return "critical" if level > _CRITICAL_LEVEL else "alarm"
    return None


def _find_intervals(windows: list[WindowEvidence], window_s: float, scale: ScoreScale) -> list[WindowScore]:
    """Merge the windows above the threshold. Where a normal window overlaps an end, the change lies further in."""
    spans: list[tuple[float, float, float]] = []
    for window in (window for window in windows if window.level > 1):
        if spans and window.start_s <= spans[-1][1] + window_s / 2:
            spans[-1] = (spans[-1][0], max(spans[-1][1], window.end_s), max(spans[-1][2], window.level))
        else:
            spans.append((window.start_s, window.end_s, window.level))
    normal_spans_s = np.reshape([(window.start_s, window.end_s) for window in windows if window.level <= 1], (-1, 2))
    starts_s, ends_s = np.sort(normal_spans_s, axis=0).T
    intervals = []
    for start_s, end_s, level in spans:
        margin_s = min(window_s, end_s - start_s) / 4
        inner_times_s = (start_s + margin_s, end_s - margin_s)
        is_start_normal, is_end_normal = starts_s.searchsorted(inner_times_s) > ends_s.searchsorted(
            inner_times_s, "right"
        )
        intervals.append(
            _to_window_score(start_s + margin_s * is_start_normal, end_s - margin_s * is_end_normal, level, scale)
        )
    return intervals


def _list_omissions(
    all_windows: list[WindowEvidence], running_windows: list[WindowEvidence], *, has_verdict: bool
) -> Iterator[Omission]:
    running_s = _measure_duration_s(running_windows)
    if (stopped_s := _measure_duration_s(all_windows) - running_s) >= MIN_OMISSION_S:
        yield Omission("stopped", f"the machine seemed to be stopped for {stopped_s:.0f} s", round(stopped_s, 3))
    inconclusive_s = running_s - _measure_duration_s(window for window in running_windows if not window.cause)
    if has_verdict and inconclusive_s >= MIN_OMISSION_S:
        yield Omission("inconclusive", f"{inconclusive_s:.0f} s could not be judged", round(inconclusive_s, 3))


def _measure_duration_s(windows: Iterable[WindowEvidence]) -> float:
    """Return the time that `windows`, in order of their starts, cover together."""
    duration_s = covered_until_s = 0.0
    for window in windows:
        duration_s += max(window.end_s - max(window.start_s, covered_until_s), 0)
        covered_until_s = max(covered_until_s, window.end_s)
    return duration_s


def _to_window_score(start_s: float, end_s: float, level: float, scale: ScoreScale) -> WindowScore:
    return WindowScore(round(float(start_s), 3), round(float(end_s), 3), scale.to_score(level))
