"""Classifies taught faults by the direction of the change from the baseline, which does not depend on severity."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from humscope.core.clip import sample_evenly
from humscope.kinds.probabilities import compute_softmax, to_class_probabilities
from humscope.kinds.profile.baseline import CalibratedBaseline, extract_segment_features
from humscope.kinds.profile.distances import EPSILON, normalize_vectors
from humscope.kinds.profile.liftering import LifteredBaseline
from humscope.kinds.profile.metrics import WindowDeviation
from humscope.kinds.profile.segments import Segment
from humscope.preprocessing.dsp import compute_running_max, pool_bins

#: The key in `Result.probabilities` for a fault that resembles no taught one.
UNKNOWN_FAULT_LABEL = "something else"

_MAX_HEALTHY_WINDOW_COUNT = 60  # Bounds the time to fit a classifier.

# The constants below are empirical, tuned on the sets of benchmarks/profile_naming.py.
_FINE_STRUCTURE_WEIGHT, _SPECTRUM_WEIGHT, _TRANSIENTS_WEIGHT, _TONES_WEIGHT = 0.82, 0.46, 0.04, 0.13
_MIN_FINE_STRUCTURE_SPREAD, _MIN_SPECTRUM_SPREAD_DB, _MIN_RMS_NORM = 0.2, 0.5, 1e-3
_POOLED_BIN_COUNT = 4
# The prior covariance of the spectrum: its correlated fraction, and the decay of the correlation across the full band.
_CORRELATED_FRACTION, _CORRELATION_DECAY = 0.8, 20
# Few features carry transients and tones, so only their parts beyond this many spreads count.
_TRANSIENTS_DEAD_ZONE, _TONES_DEAD_ZONE = 2, 1
_TONE_TOLERANCE_BINS = 9
# All faults of one machine are somewhat similar, so a label requires a margin plus a part of the runner-up's cosine.
# In noise even the clips of one fault are dissimilar, so the margin is a fraction of their cosine, within limits.
# Each tuple is that fraction, those limits and the runner-up's weight. The liftered change lowers all cosines.
_SPECTRAL_MARGIN, _LIFTERED_MARGIN = (0.5, 0.12, 0.24, 0.5), (0.4, 0.09, 0.17, 0.6)
_MIN_RUNNER_UP_FRACTION = 0.5  # Of the within-class cosine. It applies where no other fault is close.
_SINGLE_SEGMENT_COSINE = 0.6  # The within-class cosine of a fault that has only one segment.
_SOFTMAX_TEMPERATURE = 0.03
# A change with this cosine to a fault's mean, and this fraction of its magnitude, is abnormal at any score.
_MATCH_COSINE, _MATCH_MAGNITUDE = 0.6, 0.6


@dataclass(frozen=True)
class FaultPrediction:
    """The best-matching fault, or None for an unknown one, and the uncalibrated probability of each."""

    label: str | None
    probabilities: dict[str, float]


class FaultClassifier:
    """A nearest-centroid classifier of change vectors, whose parts are scaled by their variation when healthy."""

    def __init__(self, baseline: CalibratedBaseline, fault_segments: Sequence[Segment]) -> None:
        segment_counts = Counter(str(segment.fault) for segment in fault_segments)
        self._faults = list(segment_counts)
        self._baseline = baseline
        healthy_deviations = sample_evenly(baseline.held_out_deviations, _MAX_HEALTHY_WINDOW_COUNT)
        healthy_windows = [deviation.features for deviation in healthy_deviations]
        # For some faults the liftered change is mostly noise, which only a measured within-class cosine allows for.
        self._liftered_baseline = LifteredBaseline(healthy_windows) if min(segment_counts.values()) > 1 else None
        fine_structures = np.stack([deviation.difference.fine_structure for deviation in healthy_deviations])
        self._fine_structure_scale = _compute_feature_scale(fine_structures, _MIN_FINE_STRUCTURE_SPREAD)
        healthy_norm = _compute_rms_norm(fine_structures * self._fine_structure_scale)
        self._fine_structure_scale *= _FINE_STRUCTURE_WEIGHT / healthy_norm
        spectra_db = np.stack([_separate_gain(deviation)[0] for deviation in healthy_deviations])
        spectrum_scale = _compute_feature_scale(spectra_db, _MIN_SPECTRUM_SPREAD_DB)
        self._whitener = spectrum_scale[:, None] * _build_prior_whitener(spectra_db.shape[1])
        self._whitener *= _SPECTRUM_WEIGHT / _compute_rms_norm(spectra_db @ self._whitener)

        windows, indices = extract_segment_features(fault_segments, baseline.window_s, baseline.max_frequency_hz)
        changes = np.stack([self.compute_change_vector(baseline.compare_window(window)) for window in windows])
        directions = normalize_vectors(changes)
        labels = np.array([fault_segments[index].fault for index in indices])
        masks = [labels == fault for fault in self._faults]
        spectral_length = len(self._compute_spectral_change(healthy_deviations[0]))
        self._mean_changes = np.stack([changes[mask, :spectral_length].mean(axis=0) for mask in masks])
        self._mean_directions = np.stack([directions[mask].mean(axis=0) for mask in masks])
        self._within_class_cosines = [_compute_within_class_cosine(directions[mask], indices[mask]) for mask in masks]

    def compute_change_vector(self, deviation: WindowDeviation) -> np.ndarray:
        """Return a window's gain-invariant change from the baseline, shape (features,).

        The spectral change comes first. If every fault has at least two segments, the liftered change follows,
        multiplied by the norm of the spectral change.
        """
        spectral_change = self._compute_spectral_change(deviation)
        if self._liftered_baseline is None:
            return spectral_change
        liftered_change = self._liftered_baseline.compute_change(deviation.features)
        return np.concatenate([spectral_change, np.linalg.norm(spectral_change) * liftered_change])

    def predict_fault(self, change: np.ndarray) -> FaultPrediction:
        """Classify a change vector by its mean cosine with each fault's windows, whatever the number of those."""
        cosines = self._mean_directions @ normalize_vectors(change)
        best_index = int(cosines.argmax())
        within_class_cosine = self._within_class_cosines[best_index]
        runner_up = np.delete(cosines, best_index).max(initial=max(_MIN_RUNNER_UP_FRACTION * within_class_cosine, 0))
        fraction, low, high, runner_up_weight = _LIFTERED_MARGIN if self._liftered_baseline else _SPECTRAL_MARGIN
        cutoff = np.clip(fraction * within_class_cosine, low, high) + runner_up_weight * runner_up
        probabilities = compute_softmax(np.append(cosines, cutoff), _SOFTMAX_TEMPERATURE)
        label = self._faults[best_index] if cosines[best_index] > cutoff else None
        return FaultPrediction(label, to_class_probabilities([*self._faults, UNKNOWN_FAULT_LABEL], probabilities))

    def compute_similarity(self, change: np.ndarray) -> float:
        """Return a change vector's similarity to the closest fault. Above 1 it is that fault, at any anomaly score."""
        change = change[: self._mean_changes.shape[1]]  # The liftered change has no magnitude of its own.
        magnitudes = self._mean_changes @ change / np.maximum(np.square(self._mean_changes).sum(axis=1), EPSILON)
        cosines = normalize_vectors(self._mean_changes) @ normalize_vectors(change)
        return float(np.minimum(cosines / _MATCH_COSINE, magnitudes / _MATCH_MAGNITUDE).max())

    def _compute_spectral_change(self, deviation: WindowDeviation) -> np.ndarray:
        difference = deviation.difference
        spectrum_db, gain_db = _separate_gain(deviation)
        transients = (difference.transients_db - gain_db) / self._baseline.compute_spread_db("transients", difference)
        tones = np.maximum(difference.new_peaks_db / self._baseline.tone_spread_db - _TONES_DEAD_ZONE, 0)
        return np.concatenate(
            [
                difference.fine_structure * self._fine_structure_scale,
                _compress_components(spectrum_db @ self._whitener),
                _TRANSIENTS_WEIGHT * (transients - np.clip(transients, -_TRANSIENTS_DEAD_ZONE, _TRANSIENTS_DEAD_ZONE)),
                _TONES_WEIGHT * compute_running_max(tones, _TONE_TOLERANCE_BINS),
            ]
        )


def _separate_gain(deviation: WindowDeviation) -> tuple[np.ndarray, float]:
    """Return the pooled spectral difference without its median, and that median in dB."""
    pooled_db = pool_bins(deviation.difference.fine_db, _POOLED_BIN_COUNT)
    gain_db = float(np.median(pooled_db))
    return pooled_db - gain_db, gain_db


def _compute_feature_scale(healthy_rows: np.ndarray, min_spread: float) -> np.ndarray:
    return 1 / np.sqrt(np.square(healthy_rows).mean(axis=0) + min_spread**2)


def _compute_rms_norm(rows: np.ndarray) -> float:
    return max(float(np.sqrt(np.square(rows).sum(axis=1).mean())), _MIN_RMS_NORM)


def _compress_components(change: np.ndarray) -> np.ndarray:
    """Limit the largest components and preserve the norm, so that many frequencies contribute."""
    return np.linalg.norm(change) * normalize_vectors(np.tanh(normalize_vectors(change) * np.sqrt(len(change))))


def _compute_within_class_cosine(directions: np.ndarray, segment_indices: np.ndarray) -> float:
    """Return the mean cosine between windows from different segments of one fault."""
    cosines = (directions @ directions.T)[segment_indices[:, None] != segment_indices]
    return float(cosines.mean()) if len(cosines) else _SINGLE_SEGMENT_COSINE


@cache
def _build_prior_whitener(feature_count: int) -> np.ndarray:
    """Return the whitening matrix of a prior covariance in which neighboring frequencies are correlated."""
    positions = np.linspace(0, 1, feature_count)
    correlation = np.exp(-_CORRELATION_DECAY * np.abs(positions[:, None] - positions))
    covariance = _CORRELATED_FRACTION * correlation + (1 - _CORRELATED_FRACTION) * np.eye(feature_count)
    return np.linalg.inv(np.linalg.cholesky(covariance)).T.astype(np.float32)
