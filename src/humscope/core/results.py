"""The result of checking one recording, and the arrays that explain it. Common to every kind of model."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np

from humscope.core.errors import Advice, format_message

type Verdict = Literal["normal", "abnormal", "cannot_judge"]
type Cause = Literal[
    "unreadable", "silent", "too_short", "clipped", "narrow_band", "no_machine", "unfamiliar", "uncertain"
]
type Severity = Literal["ok", "warning", "alarm", "critical"]
type FindingKind = Literal["tone", "knocking", "broadband"]
type OmissionKind = Literal["unreadable", "silence", "fragments", "track", "channel", "band", "stopped", "inconclusive"]

#: With these causes the audio is not of the machine, so a score says nothing about its health.
UNRECOGNIZED_CAUSES: tuple[Cause, ...] = ("unfamiliar", "no_machine")


@dataclass(frozen=True)
class ModelRef:
    """Identifies a model. `id` survives renaming, and `revision` increases with every change."""

    name: str
    id: str
    revision: int


@dataclass(frozen=True)
class WindowScore:
    """The anomaly score of the audio from `start_s` to `end_s`."""

    start_s: float
    end_s: float
    score: float


@dataclass(frozen=True, slots=True)
class WindowEvidence:
    """What a model says about one window, on the scale that the decision layer uses for every kind.

    Attributes:
        level: The score, scaled so that 0 is usual for a healthy machine and 1 is the threshold.
        steady_level: The level without a loud transient, if that is lower.
        cause: Why the window alone would get no verdict. "no_machine" marks a stop.
        is_partial: Whether it is a part of a window in which the machine starts or stops.
        has_gaps: Whether digital silence was removed from within it.
        is_quiet: Whether it is as far below the level of the healthy machine as a stop is.
        level_dbfs: Its sound level, by which it can be quiet relative to earlier windows. None if it is not.
        is_recognized: Whether it resembles the machine, and not a background. It matters if the window is quiet.
    """

    start_s: float
    end_s: float
    level: float = 0.0
    steady_level: float = math.inf
    cause: Cause | None = None
    is_partial: bool = False
    has_gaps: bool = False
    is_quiet: bool = False
    level_dbfs: float | None = None
    is_recognized: bool = True

    @property
    def sustained_level(self) -> float:
        """The level that does not depend on a transient."""
        return min(self.level, self.steady_level)


@dataclass(frozen=True)
class Omission:
    """A part of the input that the verdict does not cover.

    Attributes:
        text: A clause for the user, in lower case and without a full stop. `Result.reason` includes it.
        duration_s: The total duration that was left out; None for a track, a channel or a band.
    """

    kind: OmissionKind
    text: str
    duration_s: float | None = None


@dataclass(frozen=True)
class Finding:
    """An anomaly located in frequency and time.

    Attributes:
        size_db: Its level relative to the baseline; negative for a component that is missing. Where a profile's
            `text` says "above normal" or "below normal", it is the excess of `HealthyRange.measure_excess`.
        text: A description for the user.
        rate_hz: The repetition rate of knocking; None for the other kinds.
        hints: Parts to inspect. They are not a diagnosis.
    """

    kind: FindingKind
    low_hz: float
    high_hz: float
    size_db: float
    start_s: float
    end_s: float
    text: str
    rate_hz: float | None = None
    hints: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Result:
    """The verdict on one recording. A higher `score` is more abnormal. docs/api.md describes every field."""

    file: str | None = None
    duration_s: float = 0.0
    verdict: Verdict
    cause: Cause | None = None
    reason: str
    score: float | None = None
    threshold: float | None = None
    label: str | None = None
    probabilities: dict[str, float] | None = None
    level_dbfs: float | None = None
    level_change_db: float | None = None
    model: ModelRef | None = None
    findings: list[Finding] = field(default_factory=list)
    stage1_class: str | None = None
    stage1_confidence: float | None = None
    stage1_probabilities: dict[str, float] | None = None
    stage2_class: str | None = None
    stage2_confidence: float | None = None
    stage2_probabilities: dict[str, float] | None = None
    final_prediction: str | None = None
    severity: Severity | None = None
    analyzed_s: float = 0.0
    abnormal_intervals: list[WindowScore] = field(default_factory=list)
    omissions: list[Omission] = field(default_factory=list)
    timeline: list[WindowScore] = field(default_factory=list, repr=False)
    #: The input of the decision, which the monitor accumulates across results. Not serialized.
    evidence: tuple[WindowEvidence, ...] = field(default=(), repr=False, compare=False)
    #: Set by `replace_reason`: the texts and `Advice` codes that `reason` was joined from. Not serialized.
    reason_parts: tuple[str, ...] = field(default=(), repr=False, compare=False)

    def replace_reason(self, *parts: str) -> Self:
        """Return a copy whose `reason` is the concatenation of `parts`, of which some may be `Advice` codes."""
        return replace(self, reason="".join(parts), reason_parts=parts)

    def append_remarks(self, *clauses: str | tuple[str, ...]) -> Self:
        """Return a copy whose `reason` has `clauses` before its full stop. A tuple holds the parts of one clause."""
        if not clauses:
            return self
        *parts, last_part = self.reason_parts or (self.reason,)
        parts.append(last_part.removesuffix("."))
        for clause in clauses:
            parts += ["; ", clause] if isinstance(clause, str) else ["; ", *clause]
        return self.replace_reason(*parts, ".")

    def format_reason(self, advice_texts: Mapping[Advice, str]) -> str:
        """Return `reason` with each `Advice` code rendered by `advice_texts`."""
        return (
            "".join(advice_texts[part] if isinstance(part, Advice) else part for part in self.reason_parts)
            or self.reason
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the documented fields as JSON values."""
        record = asdict(replace(self, evidence=()))
        del record["evidence"], record["reason_parts"]
        return record


@dataclass(frozen=True)
class CheckFailure:
    """Replaces the `Result` of a file that could not be checked. `detail` is the cause, without the path."""

    file: str
    detail: str
    model: ModelRef | None = None

    @property
    def error(self) -> str:
        """The message, which names the file and the cause."""
        return format_message(self.detail, self.file)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that `humscope check --json` prints for the file."""
        return {"file": self.file, "verdict": None, "error": self.error, "model": self.model and asdict(self.model)}


type CheckOutcome = Result | CheckFailure


@dataclass(frozen=True)
class HealthyRange:
    """A recording's spectrum and the range of the healthy machine's. Every array has shape (bands,)."""

    frequencies_hz: np.ndarray
    measured_db: np.ndarray
    low_db: np.ndarray
    high_db: np.ndarray

    def measure_excess(self, low_hz: float, high_hz: float, *, is_rise: bool = True) -> tuple[float, float]:
        """Return the range's edge and the spectrum's distance from it, in dB, where a band leaves the range furthest.

        Args:
            low_hz: The band's lower limit. Each limit is rounded to the nearest of `frequencies_hz`.
            high_hz: Its upper limit.
            is_rise: Whether the edge is `high_db`. Otherwise it is `low_db`, and an excess is negative.
        """
        first, last = (np.abs(self.frequencies_hz - limit_hz).argmin() for limit_hz in (low_hz, high_hz))
        edge_db = (self.high_db if is_rise else self.low_db)[first : last + 1]
        excess_db = self.measured_db[first : last + 1] - edge_db
        index = excess_db.argmax() if is_rise else excess_db.argmin()
        return float(edge_db[index]), float(excess_db[index])


@dataclass(frozen=True)
class Influence:
    """A saliency map of a network's decision. `weights` has shape (bands, steps), 0 to 1, lowest band first."""

    frequencies_hz: np.ndarray
    times_s: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class Explanation:
    """A `Result` with the arrays to plot it.

    Attributes:
        frequencies_hz: Band centers, shape (bands,).
        times_s: Step centers, shape (steps,). The step count is bounded for any duration.
        spectrogram_db: Shape (bands, steps), lowest band first.
        spectrum_db: The mean over time, shape (bands,).
    """

    result: Result
    frequencies_hz: np.ndarray
    times_s: np.ndarray
    spectrogram_db: np.ndarray
    spectrum_db: np.ndarray
    healthy_range: HealthyRange | None = None
    influence: Influence | None = None
