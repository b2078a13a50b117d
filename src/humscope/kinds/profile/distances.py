"""The differences between a window and its nearest healthy windows, and the spreads that scale them."""

import math
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import numpy as np

from humscope.preprocessing.dsp import (
    compute_median,
    compute_running_max,
    compute_running_mean,
    compute_running_median,
    to_db,
)
from humscope.preprocessing.profile_features import (
    COARSE_N_FFT,
    FINE_N_FFT,
    MIN_FREQUENCY_HZ,
    SAMPLE_RATE,
    SpectralFeatures,
    build_band_filters,
)

EPSILON = 1e-9
#: `compute_peak_ratio` of stationary noise is about 5.5: the highest of 2,000 normal values, over their median size.
MAX_NOISE_PEAK_RATIO = 7.5
#: A room multiplies the ripple of the log spectrum by 1.9 to 4.5, and a fault or a door slam by under 1.6.
_MIN_ROOM_RIPPLE_RATIO = 1.75
_RIPPLE_LAG_BINS = 4  # The main lobes of bins this far apart do not overlap.
_MODE_CACHE_SIZE = 16

# Constants that state no derivation are empirical, tuned on the sets of benchmarks/profile_accuracy.py and
# benchmarks/profile_field.py.

# Speed invariance. Load, voltage and temperature change a healthy motor's speed by about 2%.
_SPEED_TOLERANCE = 0.02
_SPEED_COUNT = 41  # Steps of 0.1%. The count is odd, so that the middle one is the nominal speed.
_OFF_SPEED_DISCOUNT = 0.7  # The maximum over many speeds is biased upward by chance matches.
PEAK_TOLERANCE_BINS = 3  # One bin on each side.

# Neighbor selection.
_MIN_NEIGHBOR_COUNT, _MAX_NEIGHBOR_COUNT = 9, 24
_MAX_NEIGHBOR_DISTANCE_RATIO = 2.0  # Relative to the nearest neighbor.
_MIN_SIMILARITY_FRACTION, _TOP_SIMILARITY_COUNT = 0.6, 3  # A fraction of the mean of the highest similarities.

# The inverse-variance weights of a template are regularized by a fraction of the median variance, and a constant.
_VARIANCE_REGULARIZATION, _MIN_VARIANCE = 0.25, 1e-3

# In stationary noise, the relative standard deviation of a band's power is sqrt(c * sum(filter weights ** 2)), at
# most 1. Adjacent bins of a Hann frame are correlated, which gives c = 1 + 2 * (2/3)**2 + 2 * (1/6)**2, about 2.
_HANN_VARIANCE_INFLATION = 2
_NOISE_TRANSIENT_SIGMAS = 0.5

# Band spreads and distances.
_POOLED_SPREAD_WEIGHT = 3  # The mean over all healthy windows counts as this many neighbors.
_SPREAD_OFFSET_DB = 0.1  # Keeps the logarithm of a spread finite.
_SPREAD_SMOOTHING_BANDS = 3
_OUTLIER_FILTER_BANDS = 5  # A chirp or a beep fills one or two bands, which a median of five removes.
_SQUARED_DISTANCE_OFFSET = 0.25  # Flattens the logarithm for deviations under half of the spread.

# A tone's spread is half of the highest new peak of the held-out healthy windows within about 250 Hz. That maximum
# is computed at every tenth bin, for speed.
_MIN_TONE_SPREAD_DB = 3.0
_TONE_STRIDE_BINS, _TONE_NEIGHBORHOOD_STRIDES, _TONE_SMOOTHING_BINS = 10, 13, 61

# Broadband peaks lie on a logarithmic axis of 24 steps per octave. Six octaves from 150 Hz cover the analyzed band.
_BROADBAND_START_HZ, _STEPS_PER_OCTAVE, _BROADBAND_OCTAVES = 150, 24, 6
_NARROW_FILTER_STEPS = 7  # This median removes peaks of under 4 steps, which is 1/6 octave.
_WIDE_FILTER_STEPS = _STEPS_PER_OCTAVE + 1  # This morphological opening retains only peaks wider than an octave.
_MIN_BROADBAND_SPREAD_DB, _BROADBAND_SMOOTHING_STEPS = 1.5, 13

# A dominant tone has this fraction of the power within 27 Hz. A whistle as loud as the machine has half.
_TONE_BINS, _MIN_TONE_FRACTION, _MIN_TONE_PROMINENCE_DB = 7, 0.35, 6.0


@dataclass(frozen=True)
class FeatureDifference:
    """A window's `SpectralFeatures` minus the median of its healthy neighbors, before any scaling.

    Attributes:
        neighbors: The indices of those healthy windows.
        unexplained_transients_db: `transients_db` without the part that louder stationary noise explains.
        retained_fine_structure: The fraction of the healthy fine structure that is present.
        retained_resonance: The same for the resonances.
        new_peaks_db: The prominence beyond that of every healthy peak near each frequency, shape (fine bins,).
        broadband_peaks_db: New bands of noise, on the steps of `compute_broadband_edges`. Wider changes are
            excluded, because louder background noise and other microphones cause those.
    """

    neighbors: np.ndarray
    level_db: float
    stationary_db: np.ndarray
    transients_db: np.ndarray
    fine_db: np.ndarray
    fine_structure: np.ndarray
    spectral_flux_db: np.ndarray
    unexplained_transients_db: np.ndarray
    retained_fine_structure: float
    retained_resonance: float
    new_peaks_db: np.ndarray
    broadband_peaks_db: np.ndarray


class BaselineFeatures:
    """The `SpectralFeatures` of the healthy windows.

    Args:
        arrays: Each of its fields, stacked to shape (windows, ...). The attributes are the same arrays.
    """

    def __init__(self, arrays: dict[str, np.ndarray], max_frequency_hz: float) -> None:
        self._arrays = arrays
        self.level_db = arrays["level_db"]
        self.stationary_db = arrays["stationary_db"]
        self.transients_db = arrays["transients_db"]
        self.fine_db = arrays["fine_db"]
        self.log_spectrum_db = arrays["log_spectrum_db"]
        self.floor_db = arrays["floor_db"]
        self.sustained_floor_db = arrays["sustained_floor_db"]
        self.peaks_db = arrays["peaks_db"]
        self.fine_structure = arrays["fine_structure"]
        self.resonance = arrays["resonance"]
        self.spectral_flux_db = arrays["spectral_flux_db"]
        self._signatures = _compute_signature(self.fine_structure, self.resonance)
        self._get_mode = lru_cache(maxsize=_MODE_CACHE_SIZE)(partial(_OperatingMode, self))
        # Stationary noise has random transients too, and stronger ones in a band that averages few bins.
        relative_variance = _HANN_VARIANCE_INFLATION * np.square(build_band_filters(max_frequency_hz)).sum(axis=0)
        self._noise_transient_ratio = _NOISE_TRANSIENT_SIGMAS * np.minimum(np.sqrt(relative_variance), 1)

    def get_window(self, index: int) -> SpectralFeatures:
        """Return the features of one healthy window."""
        return SpectralFeatures(**{name: array[index] for name, array in self._arrays.items()})

    def has_room_ripple(self, window: SpectralFeatures, neighbors: np.ndarray) -> bool:
        """Return whether reverberation made the spectrum of `window` rougher than those of its healthy `neighbors`."""
        # The mean in dB disregards a brief loud sound, whose few frames would make the mean power as rough.
        ripple_db, healthy_ripple_db = (
            np.median(np.abs(spectra_db[..., _RIPPLE_LAG_BINS:] - spectra_db[..., :-_RIPPLE_LAG_BINS]))
            for spectra_db in (window.log_spectrum_db, self.log_spectrum_db[neighbors])
        )
        return bool(ripple_db > _MIN_ROOM_RIPPLE_RATIO * healthy_ripple_db)

    def compute_dominant_tone_excess_db(self, window: SpectralFeatures) -> float:
        """Return how far a tone with much of the power of `window` exceeds every healthy window there, or else 0."""
        power = _TONE_BINS * compute_running_mean(10 ** (window.fine_db / 10), _TONE_BINS)
        peak = int(power.argmax())
        near_peak = slice(max(peak - _TONE_BINS // 2, 0), peak + _TONE_BINS // 2 + 1)
        if power[peak] < _MIN_TONE_FRACTION * len(power) or window.peaks_db[near_peak].max() < _MIN_TONE_PROMINENCE_DB:
            return 0.0
        tolerance = math.ceil(_SPEED_TOLERANCE * (peak + MIN_FREQUENCY_HZ * FINE_N_FFT / SAMPLE_RATE)) + _TONE_BINS // 2
        healthy_db = self.fine_db[:, max(peak - tolerance, 0) : peak + tolerance + 1].max()
        return max(float(window.fine_db[near_peak].max() - healthy_db), 0.0)

    def compute_peak_envelope_db(self, indices: np.ndarray) -> np.ndarray:
        """Return the highest peak of the windows `indices` at any tolerated speed, shape (fine bins,)."""
        highest_db = compute_running_max(self.peaks_db[indices].max(axis=0), PEAK_TOLERANCE_BINS)
        return highest_db[_compute_speed_shifted_bins(len(highest_db), FINE_N_FFT)].max(axis=0)

    def compute_difference(
        self, window: SpectralFeatures, indices: np.ndarray, peak_envelope_db: np.ndarray
    ) -> FeatureDifference:
        """Compare `window` with the healthy windows of its operating mode.

        Args:
            indices: The healthy windows that are eligible as neighbors.
            peak_envelope_db: `compute_peak_envelope_db(indices)`.
        """
        neighbors = self._select_neighbors(window, indices)
        mode = self._get_mode(frozenset(neighbors.tolist()))
        extra_noise = np.maximum(10 ** (window.stationary_db / 10) - 10 ** (mode.stationary_db / 10), 0)
        max_explained_db = to_db(10 ** (mode.transients_db / 10) + self._noise_transient_ratio * extra_noise)
        explained_db = np.clip(window.transients_db, mode.transients_db, max_explained_db)
        audibility = 10 ** (-np.maximum(window.floor_db - mode.floor_db, 0) / 10)
        return FeatureDifference(
            neighbors=neighbors,
            level_db=window.level_db - mode.level_db,
            stationary_db=window.stationary_db - mode.stationary_db,
            transients_db=window.transients_db - mode.transients_db,
            fine_db=window.fine_db - mode.fine_db,
            fine_structure=window.fine_structure - mode.fine_structure.median,
            spectral_flux_db=window.spectral_flux_db - mode.spectral_flux_db,
            unexplained_transients_db=window.transients_db - explained_db,
            retained_fine_structure=mode.fine_structure.compute_retained_fraction(window.fine_structure, audibility),
            retained_resonance=mode.resonance.compute_retained_fraction(window.resonance, 1.0),
            new_peaks_db=np.maximum(window.peaks_db - peak_envelope_db, 0),
            broadband_peaks_db=extract_broadband_peaks_db(window.sustained_floor_db - mode.sustained_floor_db),
        )

    def _select_neighbors(self, window: SpectralFeatures, indices: np.ndarray) -> np.ndarray:
        """Return the windows about as near as the nearest: those of one mode, or all of a single-mode machine."""
        distances = np.abs(self.transients_db[indices] - window.transients_db).mean(axis=1)
        nearest = np.argsort(distances)[:_MAX_NEIGHBOR_COUNT]
        candidates = indices[nearest[distances[nearest] <= _MAX_NEIGHBOR_DISTANCE_RATIO * distances[nearest[0]]]]
        # Noise can mask the difference between two modes in the bands, but not in the fine structure and resonances.
        similarities = self._signatures[candidates] @ _compute_signature(window.fine_structure, window.resonance)
        order = np.argsort(-similarities)
        min_similarity = _MIN_SIMILARITY_FRACTION * similarities[order[:_TOP_SIMILARITY_COUNT]].mean()
        return candidates[order[: max(int(np.count_nonzero(similarities >= min_similarity)), _MIN_NEIGHBOR_COUNT)]]


class _SpectralTemplate:
    """The peaks and dips that the rows of `patterns`, shape (windows, bins), have in common."""

    def __init__(self, patterns: np.ndarray, n_fft: int) -> None:
        self.median = compute_median(patterns)
        variance = np.square(np.abs(patterns - self.median).mean(axis=0))
        self._weights = self.median / (variance + _VARIANCE_REGULARIZATION * compute_median(variance) + _MIN_VARIANCE)
        self._speed_shifted_bins = _compute_speed_shifted_bins(len(self.median), n_fft)

    def compute_retained_fraction(self, pattern: np.ndarray, audibility: np.ndarray | float) -> float:
        """Regress `pattern` on the template. New peaks cannot lower the result, and masked bins weigh less."""
        weights = self._weights * audibility
        matches = pattern.take(self._speed_shifted_bins) @ weights
        best_match = max(matches[_SPEED_COUNT // 2], _OFF_SPEED_DISCOUNT * matches.max())
        return float(best_match / max((self.median * audibility) @ weights, EPSILON))


class _OperatingMode:
    """The median features of a set of healthy windows."""

    def __init__(self, features: BaselineFeatures, indices: frozenset[int]) -> None:
        rows = sorted(indices)
        self.level_db = float(compute_median(features.level_db[rows]))
        self.stationary_db = compute_median(features.stationary_db[rows])
        self.transients_db = compute_median(features.transients_db[rows])
        self.fine_db = compute_median(features.fine_db[rows])
        self.spectral_flux_db = compute_median(features.spectral_flux_db[rows])
        self.floor_db = compute_median(features.floor_db[rows])
        self.sustained_floor_db = compute_median(features.sustained_floor_db[rows])
        self.fine_structure = _SpectralTemplate(features.fine_structure[rows], FINE_N_FFT)
        self.resonance = _SpectralTemplate(features.resonance[rows], COARSE_N_FFT)


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale `vectors` to unit length along the last axis. A zero vector stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), EPSILON)


def compute_peak_ratio(ripple_db: np.ndarray) -> np.ndarray:
    """Return the highest peak of a spectrum less its floor, shape (..., bins), in units of its median ripple."""
    return ripple_db.max(axis=-1) / np.maximum(np.median(np.abs(ripple_db), axis=-1), EPSILON)


def compute_shape_distance_db(differences_db: np.ndarray) -> float:
    """Return the smallest mean deviation from a constant among `differences_db`, of shape (..., bands)."""
    return float(np.abs(differences_db - np.median(differences_db, axis=-1, keepdims=True)).mean(axis=-1).min())


def compute_band_spread_db(
    healthy_differences_db: np.ndarray, indices: np.ndarray, neighbors: np.ndarray, min_spread_db: float
) -> np.ndarray:
    """Return the neighbors' mean absolute difference, shrunk toward that of all windows, shape (bands,).

    Args:
        healthy_differences_db: The differences of the held-out healthy windows, shape (windows, bands).
        indices: The rows that may be used.
        neighbors: The rows of the same operating mode.
        min_spread_db: The floor, which is added in quadrature.
    """
    pooled_db = np.abs(healthy_differences_db[indices]).mean(axis=0)
    total_db = np.abs(healthy_differences_db[neighbors]).sum(axis=0) + _POOLED_SPREAD_WEIGHT * pooled_db
    log_spread = np.log(total_db / (len(neighbors) + _POOLED_SPREAD_WEIGHT) + _SPREAD_OFFSET_DB)
    return np.hypot(np.exp(compute_running_mean(log_spread, _SPREAD_SMOOTHING_BANDS)), min_spread_db)


def compute_band_distance(difference_db: np.ndarray, spread_db: np.ndarray) -> float:
    """Return the log RMS of `difference_db / spread_db`, both (bands,). Its healthy values are about normal."""
    deviations = compute_running_median(difference_db / spread_db, _OUTLIER_FILTER_BANDS)
    return float(np.log(np.square(deviations).mean() + _SQUARED_DISTANCE_OFFSET) / 2)


def compute_tone_spread_db(new_peaks_db: np.ndarray) -> np.ndarray:
    """Return the scale of new tones, shape (fine bins,). It is larger where the healthy background had new tones too.

    Args:
        new_peaks_db: Of the held-out healthy windows, shape (windows, fine bins).
    """
    strided_db = compute_running_max(new_peaks_db.max(axis=0), _TONE_STRIDE_BINS + 1)[::_TONE_STRIDE_BINS]
    highest_db = compute_running_max(strided_db, _TONE_NEIGHBORHOOD_STRIDES).repeat(_TONE_STRIDE_BINS)
    variance = compute_running_mean(np.square(highest_db / 2), _TONE_SMOOTHING_BINS)[: new_peaks_db.shape[1]]
    return np.sqrt(variance + _MIN_TONE_SPREAD_DB**2)


def compute_broadband_spread_db(broadband_peaks_db: np.ndarray) -> np.ndarray:
    """Return the scale of new bands of noise, shape (steps,): half of the highest healthy one nearby.

    Args:
        broadband_peaks_db: Of the held-out healthy windows, shape (windows, steps).
    """
    highest_db = compute_running_mean(broadband_peaks_db.max(axis=0), _BROADBAND_SMOOTHING_STEPS)
    return np.hypot(highest_db / 2, _MIN_BROADBAND_SPREAD_DB)


@cache
def compute_broadband_edges(fine_bin_count: int) -> np.ndarray:
    """Return the fine bins that bound the steps of `FeatureDifference.broadband_peaks_db`, shape (steps + 1,)."""
    edges_hz = _BROADBAND_START_HZ * 2 ** (np.arange(_BROADBAND_OCTAVES * _STEPS_PER_OCTAVE) / _STEPS_PER_OCTAVE)
    edges = np.unique(np.round((edges_hz - MIN_FREQUENCY_HZ) * FINE_N_FFT / SAMPLE_RATE).astype(int))
    return edges[edges < fine_bin_count]


def extract_broadband_peaks_db(difference_db: np.ndarray) -> np.ndarray:
    """Keep the peaks of a fine spectrum that are 1/6 to 1 octave wide."""
    edges = compute_broadband_edges(len(difference_db))
    steps_db = compute_running_median(np.add.reduceat(difference_db, edges)[:-1] / np.diff(edges), _NARROW_FILTER_STEPS)
    return steps_db - compute_running_max(-compute_running_max(-steps_db, _WIDE_FILTER_STEPS), _WIDE_FILTER_STEPS)


def _compute_signature(fine_structure: np.ndarray, resonance: np.ndarray) -> np.ndarray:
    return np.concatenate([normalize_vectors(fine_structure), normalize_vectors(resonance)], axis=-1)


@cache
def _compute_speed_shifted_bins(bin_count: int, n_fft: int) -> np.ndarray:
    """Return the index to which each bin moves at each tolerated speed, shape (speeds, bins)."""
    first_bin = round(MIN_FREQUENCY_HZ * n_fft / SAMPLE_RATE)
    speeds = np.linspace(1 - _SPEED_TOLERANCE, 1 + _SPEED_TOLERANCE, _SPEED_COUNT)
    shifted_bins = np.round(np.outer(speeds, np.arange(bin_count) + first_bin)).astype(int)
    return np.clip(shifted_bins - first_bin, 0, bin_count - 1)
