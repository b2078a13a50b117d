"""The wording, the sort order and the time spans of check outcomes, shared by the web UI and the reports."""

import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal

from humscope.core.formatting import format_duration, get_phase, strip_sort_prefix
from humscope.core.results import (
    UNRECOGNIZED_CAUSES,
    Cause,
    CheckFailure,
    CheckOutcome,
    Finding,
    Result,
    Verdict,
    WindowScore,
)

type Status = Verdict | Literal["error"]

#: In order of priority. A recording without a verdict may be faulty, so it precedes a normal one.
HEADLINES: dict[Status, str] = {
    "abnormal": "Abnormal",
    "cannot_judge": "Cannot judge",
    "error": "Could not be read",
    "normal": "Normal",
}
# "cannot_judge" has none, because its reason already states the next step.
_NEXT_STEPS: dict[Status, str] = {
    "abnormal": (
        "Record once more from the usual spot, to rule out a passing noise. If it is abnormal again, "
        "have the machine inspected."
    ),
    "error": "Save or record the sound again, and check the new file.",
    "normal": "Nothing for now. Check again at your usual interval, or if the machine starts to sound different.",
}
_PASSING_SOUND_NEXT_STEP = (
    "Nothing, if what stood out came from the surroundings. If it came from the machine, record for longer to see "
    "whether it recurs."
)
_WARNING_NEXT_STEP = (
    "Check again soon. An early fault scores like this, and so does one healthy recording in about ten."
)
#: What an element of `abnormal_intervals` is called. It shows a fault only if the verdict is abnormal.
INTERVAL_NAMES: dict[Verdict, str] = {
    "abnormal": "abnormal interval",
    "cannot_judge": "inconclusive interval",
    "normal": "passing sound",
}
MAX_LISTED_INTERVALS = 10
MAX_PLAYBACK_S = 10.0
#: Played before and after the anomaly, so that the listener can compare it with its context.
_PLAYBACK_MARGIN_S = 1
#: The last window may end this long before the recording does.
_END_TOLERANCE_S = 0.5


@dataclass(frozen=True)
class Summary:
    """The text of a verdict panel. `status` selects its color; "neutral" implies neither health nor a fault."""

    status: Status | Literal["neutral", "warning"]
    headline: str
    reason: str
    next_step: str | None


def get_status(outcome: CheckOutcome) -> Status:
    """Return the verdict of a `Result`, or "error" for a `CheckFailure`."""
    return "error" if isinstance(outcome, CheckFailure) else outcome.verdict


def summarize_outcome(outcome: CheckOutcome) -> Summary:
    """Return the text of the verdict panel. The headline names the class only if the verdict is normal or abnormal."""
    status = get_status(outcome)
    headline = HEADLINES[status]
    if isinstance(outcome, CheckFailure):
        return Summary(status, headline, outcome.error, _NEXT_STEPS[status])
    label = strip_sort_prefix(outcome.label or "")
    if status != "cannot_judge" and label.casefold() not in ("", status):
        headline += f" during the {phase}" if (phase := get_phase(label)) else f": {label}"
    if outcome.severity == "warning":
        return Summary("warning", headline, outcome.reason, _WARNING_NEXT_STEP)
    has_passing_sound = status == "normal" and outcome.abnormal_intervals
    next_step = _PASSING_SOUND_NEXT_STEP if has_passing_sound else _NEXT_STEPS.get(status)
    return Summary(status, headline, outcome.reason, next_step)


def count_statuses(counts: Mapping[str, int]) -> list[tuple[Status, str, int]]:
    """Return (status, headline, count) for each status with a nonzero count, in order of priority."""
    return [(status, headline, counts[status]) for status, headline in HEADLINES.items() if counts.get(status)]


def get_priority_key(outcome: CheckOutcome) -> tuple[int, float]:
    """Return a sort key that orders by the priority of the status, and then by descending score."""
    score = None if isinstance(outcome, CheckFailure) else outcome.score
    return list(HEADLINES).index(get_status(outcome)), math.inf if score is None else -score


def is_score_meaningful(cause: Cause | None) -> bool:
    """Return whether the score of a result with this `cause` may be shown."""
    return cause not in UNRECOGNIZED_CAUSES


def format_analyzed_duration(result: Result) -> str | None:
    """Return `analyzed_s` as text, or None if none or all of the recording was analyzed."""
    text = format_duration(result.analyzed_s)
    return text if result.analyzed_s and text != format_duration(result.duration_s) else None


def select_strongest_intervals(result: Result, limit: int = MAX_LISTED_INTERVALS) -> list[WindowScore]:
    """Return the `limit` abnormal intervals with the highest scores, in order of time."""
    return sorted(heapq.nlargest(limit, result.abnormal_intervals, key=attrgetter("score")), key=attrgetter("start_s"))


def is_whole_recording(result: Result, start_s: float, end_s: float) -> bool:
    """Return whether the span from `start_s` to `end_s` covers all of the recording of `result`."""
    return end_s - start_s >= result.duration_s - _END_TOLERANCE_S


def get_playback_span(result: Result, interval: WindowScore | None = None) -> tuple[float, float]:
    """Return (start_s, end_s) of at most 10 s around the first finding if it fits, or else the top-scoring window.

    Args:
        interval: Limits the span to this interval and a margin. The default is the whole recording.
    """
    min_s, max_s = 0.0, result.duration_s
    if interval:
        min_s, max_s = max(interval.start_s - _PLAYBACK_MARGIN_S, 0.0), min(interval.end_s + _PLAYBACK_MARGIN_S, max_s)
    candidates: list[Finding | WindowScore] = [
        *(finding for finding in result.findings[:1] if finding.end_s - finding.start_s <= MAX_PLAYBACK_S),
        *sorted(result.timeline, key=lambda window: -window.score),
    ]
    centers_s = ((candidate.start_s + candidate.end_s) / 2 for candidate in candidates)
    center_s = next((center_s for center_s in centers_s if min_s <= center_s <= max_s), min_s)
    start_s = max(min(center_s - MAX_PLAYBACK_S / 2, max_s - MAX_PLAYBACK_S), min_s)
    return start_s, min(start_s + MAX_PLAYBACK_S, max_s)
