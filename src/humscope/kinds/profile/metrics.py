"""The calibration of a profile's distances, their fusion into one score, and the threshold on that score."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import numpy as np

from humscope.core.errors import UsageError
from humscope.kinds.profile.distances import FeatureDifference
from humscope.preprocessing.dsp import compute_median
from humscope.preprocessing.profile_features import SpectralFeatures

type BandMetricName = Literal["transients", "spectral_flux", "stationary"]
type MetricName = BandMetricName | Literal["fine_structure", "resonance", "tone", "broadband_peak", "level"]

MIN_FALSE_ALARMS, MAX_FALSE_ALARMS = 0.0001, 0.5

# For a normal distribution: sigma divided by the mean absolute deviation, and the variance of the median divided by
# that of the mean.
_SIGMA_PER_MEAN_DEVIATION = math.sqrt(math.pi / 2)
_MEDIAN_VARIANCE_RATIO = math.pi / 2

# The constants below, and those of `_METRICS`, are empirical: tuned on the sets of benchmarks/profile_accuracy.py and
# benchmarks/profile_field.py.
_PRIOR_GROUP_COUNT = 6  # A few groups estimate a spread poorly, so it is shrunk toward a prior of this weight.
_MAX_DEGREES_OF_FREEDOM = 12  # The distances have heavier tails than a normal distribution at any sample size.
_FALSE_ALARM_FRACTION = 0.3  # The fraction of the false alarms that a metric without an offset may cause.
_WINSORIZING_SPREADS = 4
_MAX_UPPER_DEVIATION_RATIO = 1.5
#: The additive metrics alone give a score of their norm less this, whatever the weight of the spectrum's pattern.
_ADDITIVE_HANDICAP = 3.1
#: Bounds the effect of one disturbed clip on the sensitivity of a profile.
_MAX_CONFORMAL_SCALE = 1.5


@dataclass(frozen=True)
class DistanceMetric:
    """The calibration constants of one distance, which are the same for every machine.

    Attributes:
        prior_spread: The typical standard deviation of healthy distances.
        min_center: The floor of their median, since a minute of audio varies less than a month does.
        offset: Subtracted from the deviation, for metrics that background noise disturbs more often than faults do.
        weight: Multiplies the deviation.
        is_additive: Whether it belongs to the metrics that a fault tends to raise together, whose evidence adds up.
    """

    name: MetricName
    prior_spread: float
    min_center: float
    offset: float
    weight: float = 1.0
    is_additive: bool = False


_METRICS = (
    DistanceMetric("transients", 0.22, -0.1, offset=0.3, is_additive=True),
    DistanceMetric("fine_structure", 0.1, 0.45, offset=0.0, is_additive=True),
    DistanceMetric("resonance", 0.1, 0.3, offset=0.0, weight=0.7, is_additive=True),
    DistanceMetric("spectral_flux", 0.25, 0.1, offset=0.8, weight=0.65, is_additive=True),
    DistanceMetric("stationary", 0.4, 0.1, offset=1.3),
    DistanceMetric("tone", 0.8, 1.0, offset=0.3),
    DistanceMetric("broadband_peak", 0.9, 1.5, offset=1.3),
    DistanceMetric("level", 1.0, 0.5, offset=0.8),
)


@dataclass(frozen=True)
class WindowDeviation:
    """One window compared with the baseline. Deviations and scores are in standard deviations.

    Attributes:
        deviations: Each metric's calibrated distance.
        level_drop_db: How far the window's level is below that of the quietest healthy window.
        pattern_deviation: The distance of its mean log spectrum from the nearest healthy ones.
        pattern_weight: The weight of that in the score, from 0 to 1.
        min_score: The score that a gross change gives, whatever the calibration.
        scale: Divides the score, so that the held-out healthy windows keep the false-alarm rate.
    """

    features: SpectralFeatures
    difference: FeatureDifference
    deviations: dict[MetricName, float]
    level_drop_db: float
    pattern_deviation: float = 0.0
    pattern_weight: float = 0.0
    min_score: float = -math.inf
    scale: float = 1.0

    def select_deviations(self, *, fixed_microphone: bool) -> dict[MetricName, float]:
        """Return the deviations that count. That of the level counts only with `fixed_microphone`."""
        return {name: value for name, value in self.deviations.items() if fixed_microphone or name != "level"}

    def compute_score(self, *, fixed_microphone: bool) -> float:
        """Return the weighted mean of the pattern's deviation and the largest other one.

        The additive metrics count as one, by the Euclidean norm of their positive deviations.
        """
        additive_norm = math.hypot(*(max(self.deviations[metric.name], 0) for metric in _METRICS if metric.is_additive))
        largest = max(*self.select_deviations(fixed_microphone=False).values(), additive_norm or -math.inf)
        fused = (1 - self.pattern_weight) * largest + self.pattern_weight * self.pattern_deviation
        score = max(max(fused, additive_norm - _ADDITIVE_HANDICAP) / self.scale, self.min_score)
        return max(score, self.deviations["level"]) if fixed_microphone else score


def fit_calibration(held_out_distances: np.ndarray, group_count: int) -> np.ndarray:
    """Return the center and the spread of each metric, shape (2, metrics), from distances (windows, metrics)."""
    prior_spread = np.array([metric.prior_spread for metric in _METRICS])
    center = compute_median(held_out_distances)
    residuals = np.abs(held_out_distances - center)
    # Winsorize, so that one outlying clip does not reduce the sensitivity of the profile.
    residuals = np.minimum(residuals, _WINSORIZING_SPREADS * np.maximum(prior_spread, compute_median(residuals)))
    # Overlapping clips give abnormally low distances, which say nothing about the upper tail.
    upper_deviation = 2 * (residuals * (held_out_distances > center)).mean(axis=0)
    mean_deviation = np.minimum(residuals.mean(axis=0), _MAX_UPPER_DEVIATION_RATIO * upper_deviation)
    sample_spread = _SIGMA_PER_MEAN_DEVIATION * mean_deviation
    weighted_variance = group_count * sample_spread**2 + _PRIOR_GROUP_COUNT * prior_spread**2
    spread = np.sqrt(weighted_variance / (group_count + _PRIOR_GROUP_COUNT))
    return np.stack([np.maximum(center, [metric.min_center for metric in _METRICS]), spread])


def compute_deviations(distances: np.ndarray, calibration: np.ndarray) -> dict[MetricName, float]:
    """Standardize `distances`, shape (metrics,), with `fit_calibration`, and apply each metric's weight and offset."""
    z_scores = ((distances - calibration[0]) / calibration[1]).tolist()
    return {
        metric.name: metric.weight * z_score - metric.offset for metric, z_score in zip(_METRICS, z_scores, strict=True)
    }


def compute_conformal_scale(held_out_scores: np.ndarray, false_alarms: float, threshold: float) -> float:
    """Return the divisor of the scores that puts the conformal quantile of `held_out_scores` at `threshold`.

    It is at least 1: where the held-out scores are too few to show their tail, the prior's threshold stands.
    """
    rank = min(math.ceil((len(held_out_scores) + 1) * (1 - false_alarms)), len(held_out_scores))
    return float(np.clip(np.sort(held_out_scores)[rank - 1] / threshold, 1, _MAX_CONFORMAL_SCALE))


def validate_false_alarms(false_alarms: float) -> None:
    """Raise `UsageError` if the false-alarm rate is outside the supported range."""
    if not MIN_FALSE_ALARMS <= false_alarms <= MAX_FALSE_ALARMS:
        raise UsageError(
            f"false_alarms must be a fraction from {MIN_FALSE_ALARMS:g} to {MAX_FALSE_ALARMS:g}, "
            f"such as 0.02 for 2%; got {false_alarms:g}."
        )


def compute_threshold(false_alarms: float, group_count: int) -> float:
    """Return the prediction bound that a new healthy window's score exceeds at about the rate `false_alarms`."""
    degrees_of_freedom = min(group_count + _PRIOR_GROUP_COUNT - 1, _MAX_DEGREES_OF_FREEDOM)
    center_uncertainty = math.sqrt(1 + _MEDIAN_VARIANCE_RATIO / group_count)
    return approximate_t_quantile(1 - false_alarms * _FALSE_ALARM_FRACTION, degrees_of_freedom) * center_uncertainty


def approximate_t_quantile(probability: float, degrees_of_freedom: int) -> float:
    """Return a quantile of Student's t above the median, in a closed form that avoids importing SciPy.

    The error is under 1% for the arguments of `compute_threshold`: 10 to 12 degrees of freedom.
    """
    z_score = NormalDist().inv_cdf(probability)
    exponent = z_score**2 * (degrees_of_freedom - 1.5) / (degrees_of_freedom - 1) ** 2
    return math.sqrt(degrees_of_freedom * math.expm1(exponent))
