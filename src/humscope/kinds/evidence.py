"""Converts the scores of any kind of model to evidence of a fault, which files and live streams both accumulate.

A level is a score on a common scale: 0 is usual for a healthy machine, and 1 is the threshold. The evidence of a
window above the threshold is its level, and that of any other window is negative. Audio that stays below the threshold
therefore never adds up to a fault, however long it lasts.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from humscope.core.results import WindowEvidence

DEFAULT_FALSE_ALARMS = 0.02

#: Faint faults score above this level, and under a tenth of healthy clips do.
WARNING_LEVEL = 0.75

# Tuned on the development machines of benchmarks/decision_scenarios.py.
#: What a window at level 0 subtracts. A fault during a third of the time outweighs it; 8% of outliers do not.
_NORMAL_WEIGHT = 0.4
#: What a window adds if only a transient raises it. Transients add up if they occur in most windows.
_TRANSIENT_EVIDENCE = 0.25
#: Bounds what one window can outweigh. A loud everyday sound reaches about this level.
_MAX_EVIDENCE = 3.0
#: Longer than the remainder of a window in which the machine stops, whose resemblance is the least reliable.
_MIN_LEAD_S = 8.0
#: A window is quiet this far below the running machine, whose level may fall by 1 dB with each window.
_QUIET_DB, _LEVEL_DECAY_DB = 8.0, 1.0
#: A whole window with a verdict must be quieter, because a fault can lower the level by 10 dB.
_QUIET_IF_CONCLUSIVE_DB = 13.0
#: Keeps the logarithm of a score finite.
_MIN_SCORE = 1e-12


@dataclass(frozen=True)
class ScoreScale:
    """The monotonic map between the scores of one model and levels.

    Attributes:
        usual_score: The score at level 0.
        threshold: The score at level 1.
        link: The function of the score in which the map is linear.
        false_alarms: The fraction of healthy windows that may exceed `threshold`.
        digits: The decimals of a reported score.
        outlier_spread: How far healthy outliers exceed the threshold, relative to those of Student's t(3).
    """

    usual_score: float
    threshold: float
    link: Literal["identity", "log", "logit"] = "identity"
    false_alarms: float = DEFAULT_FALSE_ALARMS
    digits: int = 6
    outlier_spread: float = 1.0

    def to_level(self, score: float) -> float:
        """Return the level of `score`."""
        usual, threshold = self._apply_link(self.usual_score), self._apply_link(self.threshold)
        return (self._apply_link(score) - usual) / (threshold - usual)

    def to_score(self, level: float) -> float:
        """Return the score at `level`, rounded to `digits`."""
        usual, threshold = self._apply_link(self.usual_score), self._apply_link(self.threshold)
        value = usual + level * (threshold - usual)
        if self.link != "identity":
            value = math.exp(value) if self.link == "log" else (1 + math.tanh(value / 2)) / 2
        return round(value, self.digits)

    def _apply_link(self, score: float) -> float:
        if self.link == "identity":
            return score
        denominator = max(1 - score, _MIN_SCORE) if self.link == "logit" else 1
        return math.log(max(score, _MIN_SCORE) / denominator)


class StopFilter:
    """Decides, in a stream of windows, whether a quiet one is a stop or a fault that has made the machine quieter.

    The background of a stop can resemble the machine by chance. A quiet window therefore counts only while the quiet
    audio that resembles the machine leads the rest by several seconds, since the machine last ran at its usual level.

    Args:
        running_level_dbfs: The level of the running machine, until the stream shows it.
    """

    def __init__(self, running_level_dbfs: float = -math.inf) -> None:
        self._running_level_dbfs = running_level_dbfs
        self._lead_s = _MIN_LEAD_S  # A recording of one window must be able to get a verdict.

    def resolve_windows(self, windows: Iterable[WindowEvidence]) -> Iterator[WindowEvidence]:
        """Yield the windows of the next recording or reading, in order of time, with the stops marked as such."""
        voted_until_s = 0.0
        for window in windows:
            level_dbfs = window.level_dbfs
            quiet_db = _QUIET_DB if window.cause or window.is_partial else _QUIET_IF_CONCLUSIVE_DB
            is_quiet = window.is_quiet or (level_dbfs is not None and level_dbfs < self._running_level_dbfs - quiet_db)
            if window.cause == "no_machine" or (is_quiet and (window.cause or window.level > 1)):
                is_machine = window.is_recognized and not window.cause
                if is_machine or not window.is_partial:  # A part can be too short to show a resemblance.
                    vote_s = max(window.end_s - max(window.start_s, voted_until_s), 0)
                    self._lead_s += vote_s if is_machine else -vote_s
                    voted_until_s = max(voted_until_s, window.end_s)
                yield window if is_machine and self._lead_s >= _MIN_LEAD_S else replace(window, cause="no_machine")
                continue
            self._lead_s = 0.0
            if level_dbfs is not None and window.cause is None:
                self._running_level_dbfs = max(level_dbfs, self._running_level_dbfs - _LEVEL_DECAY_DB)
            yield window


def compute_outlier_factor(false_alarms: float) -> float:
    """Return how much more evidence healthy outliers give than at the default rate, whose threshold is higher."""
    return math.sqrt(max(false_alarms / DEFAULT_FALSE_ALARMS, 1))


def compute_evidence(
    levels: np.ndarray, sustained_levels: np.ndarray, is_inconclusive: np.ndarray, false_alarms: float
) -> np.ndarray:
    """Return each window's evidence of a fault, in units of one window that just exceeds the threshold.

    Args:
        levels: `WindowEvidence.level` of the windows in which the machine ran, shape (windows,).
        sustained_levels: Their `sustained_level`.
        is_inconclusive: Which of them have a `cause`. They add no evidence.
        false_alarms: As in `ScoreScale`.
    """
    outlier_factor = compute_outlier_factor(false_alarms)
    evidence = np.where(levels > 1, _TRANSIENT_EVIDENCE, _NORMAL_WEIGHT * outlier_factor * np.maximum(levels - 1, -1))
    evidence = np.where(sustained_levels > 1, np.minimum(sustained_levels, _MAX_EVIDENCE * outlier_factor), evidence)
    return np.where(is_inconclusive, np.minimum(evidence, 0), evidence)


def to_level_arrays(windows: list[WindowEvidence]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the first three arguments of `compute_evidence`."""
    return (
        np.array([window.level for window in windows]),
        np.array([window.sustained_level for window in windows]),
        np.array([window.cause is not None for window in windows], bool),
    )
