"""The healthy baseline of a profile, fitted by comparing each healthy window with those of the other groups."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from humscope.core.clip import sample_evenly
from humscope.kinds.profile.distances import (
    MAX_NOISE_PEAK_RATIO,
    BaselineFeatures,
    FeatureDifference,
    compute_band_distance,
    compute_band_spread_db,
    compute_broadband_spread_db,
    compute_peak_ratio,
    compute_tone_spread_db,
)
from humscope.kinds.profile.hum import DominantHum
from humscope.kinds.profile.metrics import (
    BandMetricName,
    WindowDeviation,
    compute_conformal_scale,
    compute_deviations,
    compute_threshold,
    fit_calibration,
)
from humscope.kinds.profile.patterns import PatternBank, compute_pattern_weight
from humscope.kinds.profile.segments import MAX_SEGMENT_S, Segment
from humscope.preprocessing.dsp import compute_median
from humscope.preprocessing.profile_features import FINE_N_FFT, SpectralFeatures, compute_spectra, extract_features
from humscope.preprocessing.quality import is_audible
from humscope.preprocessing.segmentation import DURATION_TOLERANCE_S

MIN_GROUP_COUNT = 5
_MAX_WINDOW_COUNT = 240  # Bounds the time to fit a baseline, which is quadratic in the number of windows.
_MAX_HELD_OUT_DEVIATIONS = 60

# Empirical; tuned on the sets of benchmarks/profile_accuracy.py and benchmarks/profile_field.py.
_MIN_BAND_SPREADS_DB: dict[BandMetricName, float] = {"transients": 0.7, "stationary": 0.7, "spectral_flux": 0.35}
# A noisy background widens every spread, so two gross changes are scored without one. A new tone that dominates the
# sound reaches the default threshold at 6 dB. So does plain noise in place of a machine that always had tones.
_DOMINANT_TONE_SCORE_PER_DB = 0.55
_PLAIN_NOISE_SCORE, _MIN_TONAL_PEAK_RATIO = 5.0, 1.25 * MAX_NOISE_PEAK_RATIO


@dataclass(frozen=True)
class BaselineFit:
    """Everything that is slow to compute from the healthy audio. Every field is an array, so that it can be stored.

    Attributes:
        features: Each field of `SpectralFeatures`, stacked to shape (windows, ...).
        group_indices: The group of each window, shape (windows,).
        band_differences_db: By band metric, each window's held-out difference, shape (windows, bands).
        calibration: The result of `fit_calibration`.
        held_out_scores: Each window's score against the other groups, shape (windows,).
    """

    features: dict[str, np.ndarray]
    group_indices: np.ndarray
    band_differences_db: dict[str, np.ndarray]
    tone_spread_db: np.ndarray
    broadband_spread_db: np.ndarray
    calibration: np.ndarray
    pattern_divisors: np.ndarray
    held_out_scores: np.ndarray


class CalibratedBaseline:
    """The healthy windows of one duration and one bandwidth.

    All spreads, and the calibration, come from comparing each window with the windows of the other groups only.

    Args:
        groups: The healthy audio.
        false_alarms: The fraction of healthy windows that may exceed the threshold.
        max_window_count: Limits the healthy windows, but every group gives at least one.
        fit: The `fit` of a baseline with the same arguments, which saves computing it.
    """

    def __init__(
        self,
        groups: Sequence[Segment],
        *,
        window_s: int,
        max_frequency_hz: float,
        false_alarms: float,
        max_window_count: int = _MAX_WINDOW_COUNT,
        fit: BaselineFit | None = None,
    ) -> None:
        self.window_s, self.max_frequency_hz = window_s, max_frequency_hz
        if fit:
            arrays, self.group_indices = fit.features, fit.group_indices
        else:
            windows, self.group_indices = extract_segment_features(groups, window_s, max_frequency_hz, max_window_count)
            names = (field.name for field in fields(SpectralFeatures))
            arrays = {name: np.array([getattr(window, name) for window in windows]) for name in names}
        self.features = BaselineFeatures(arrays, max_frequency_hz)
        self._all_indices = np.arange(len(self.group_indices))
        self.peak_envelope_db = self.features.compute_peak_envelope_db(self._all_indices)
        self._patterns = PatternBank(self.features.log_spectrum_db)
        impulsiveness_db = compute_median((self.features.transients_db - self.features.stationary_db).mean(axis=1))
        self._pattern_weight = compute_pattern_weight(len(groups), float(impulsiveness_db))
        self.fit = fit or self._compute_fit(arrays, len(groups))
        self.tone_spread_db, self.broadband_spread_db = self.fit.tone_spread_db, self.fit.broadband_spread_db
        # Audio that was added later is often a false alarm, which is no random sample of the healthy scores.
        revisions = np.array([group.revision for group in groups])[self.group_indices]
        sample_scores = self.fit.held_out_scores[revisions == revisions.min()]
        self._scale = compute_conformal_scale(sample_scores, false_alarms, compute_threshold(false_alarms, len(groups)))

    @cached_property
    def held_out_deviations(self) -> list[WindowDeviation]:
        """An even sample of the healthy windows, each compared with the other groups."""
        deviations = []
        for index in sample_evenly(range(len(self.group_indices)), _MAX_HELD_OUT_DEVIATIONS):
            window, fold = self.features.get_window(index), self._get_fold(index)
            difference = self.features.compute_difference(window, fold, self.features.compute_peak_envelope_db(fold))
            deviations.append(self.calibrate_difference(window, difference))
        return deviations

    @cached_property
    def hum(self) -> DominantHum:
        return DominantHum(self.features.fine_db)

    @cached_property
    def _is_tonal(self) -> bool:
        return bool(compute_peak_ratio(self.features.fine_db - self.features.floor_db).min() > _MIN_TONAL_PEAK_RATIO)

    def compare_window(self, window: SpectralFeatures) -> WindowDeviation:
        """Compare a window of this baseline's duration and bandwidth with all healthy windows."""
        difference = self.features.compute_difference(window, self._all_indices, self.peak_envelope_db)
        deviation = self.calibrate_difference(window, difference)
        tone_score = _DOMINANT_TONE_SCORE_PER_DB * self.features.compute_dominant_tone_excess_db(window) or -np.inf
        is_plain_noise = (
            compute_peak_ratio(window.fine_db - window.floor_db) < MAX_NOISE_PEAK_RATIO
            and self._is_tonal
            and not self.features.has_room_ripple(window, difference.neighbors)  # That ripple hides the tones too.
        )
        return replace(
            deviation,
            deviations=deviation.deviations | {"tone": max(deviation.deviations["tone"], tone_score)},
            pattern_deviation=self._patterns.compute_deviation(window.log_spectrum_db, self.fit.pattern_divisors),
            pattern_weight=self._pattern_weight,
            min_score=_PLAIN_NOISE_SCORE if is_plain_noise else tone_score,
            scale=self._scale,
        )

    def calibrate_difference(self, window: SpectralFeatures, difference: FeatureDifference) -> WindowDeviation:
        """Return the deviation in the metrics alone: without the pattern, the gross changes and the scale."""
        spreads_db = self.tone_spread_db, self.broadband_spread_db
        distances = _compute_distances(difference, self.fit.band_differences_db, self._all_indices, *spreads_db)
        level_drop_db = float(self.features.level_db.min()) - window.level_db
        return WindowDeviation(window, difference, compute_deviations(distances, self.fit.calibration), level_drop_db)

    def compute_spread_db(self, metric: BandMetricName, difference: FeatureDifference) -> np.ndarray:
        """Return the healthy variation of each band in the operating mode of `difference`, shape (bands,)."""
        return compute_band_spread_db(
            self.fit.band_differences_db[metric], self._all_indices, difference.neighbors, _MIN_BAND_SPREADS_DB[metric]
        )

    def _get_fold(self, index: int) -> np.ndarray:
        return np.flatnonzero(self.group_indices != self.group_indices[index])

    def _compute_fit(self, arrays: dict[str, np.ndarray], group_count: int) -> BaselineFit:
        windows = list(map(self.features.get_window, self._all_indices.tolist()))
        folds = list(map(self._get_fold, self._all_indices.tolist()))
        differences = [
            self.features.compute_difference(window, fold, self.features.compute_peak_envelope_db(fold))
            for window, fold in zip(windows, folds, strict=True)
        ]
        band_differences_db = {
            "transients": np.stack([difference.transients_db for difference in differences]),
            "stationary": np.stack([difference.stationary_db for difference in differences]),
            "spectral_flux": np.stack([difference.spectral_flux_db for difference in differences]),
        }
        new_peaks_db = np.stack([difference.new_peaks_db for difference in differences])
        broadband_peaks_db = np.stack([difference.broadband_peaks_db for difference in differences])
        distances = [
            _compute_distances(
                difference,
                band_differences_db,
                fold,
                compute_tone_spread_db(new_peaks_db[fold]),
                compute_broadband_spread_db(broadband_peaks_db[fold]),
            )
            for difference, fold in zip(differences, folds, strict=True)
        ]
        calibration = fit_calibration(np.stack(distances), group_count)
        pattern_divisors, patterns = self._patterns.fit_calibration(self.group_indices)
        deviations = (
            WindowDeviation(window, difference, compute_deviations(row, calibration), 0, pattern, self._pattern_weight)
            for window, difference, row, pattern in zip(windows, differences, distances, patterns, strict=True)
        )
        return BaselineFit(
            features=arrays,
            group_indices=self.group_indices,
            band_differences_db=band_differences_db,
            tone_spread_db=compute_tone_spread_db(new_peaks_db),
            broadband_spread_db=compute_broadband_spread_db(broadband_peaks_db),
            calibration=calibration,
            pattern_divisors=pattern_divisors,
            held_out_scores=np.array([deviation.compute_score(fixed_microphone=False) for deviation in deviations]),
        )


def _compute_distances(
    difference: FeatureDifference,
    band_differences_db: dict[str, np.ndarray],
    indices: np.ndarray,
    tone_spread_db: np.ndarray,
    broadband_spread_db: np.ndarray,
) -> np.ndarray:
    """Return the distances in the order of the metrics. `indices` are the healthy windows that may be used."""

    def compute_distance(metric: BandMetricName, difference_db: np.ndarray) -> float:
        healthy_db, min_spread_db = band_differences_db[metric], _MIN_BAND_SPREADS_DB[metric]
        spread_db = compute_band_spread_db(healthy_db, indices, difference.neighbors, min_spread_db)
        return compute_band_distance(difference_db, spread_db)

    return np.array(
        [
            compute_distance("transients", difference.unexplained_transients_db),
            1 - difference.retained_fine_structure,
            1 - difference.retained_resonance,
            compute_distance("spectral_flux", difference.spectral_flux_db),
            compute_distance("stationary", difference.stationary_db),
            (difference.new_peaks_db / tone_spread_db).max(),
            (difference.broadband_peaks_db / broadband_spread_db).max(),
            abs(difference.level_db),
        ]
    )


def select_window_s(segments: Sequence[Segment]) -> int | None:
    """Return the longest window that fits `MIN_GROUP_COUNT` times and suits half of the audio, or None if none does."""
    durations_s = np.array([segment.duration_s for segment in segments])
    for window_s in range(MAX_SEGMENT_S, 0, -1):
        window_counts = (durations_s + DURATION_TOLERANCE_S) // window_s
        if window_counts.sum() >= MIN_GROUP_COUNT and durations_s[window_counts > 0].sum() >= durations_s.sum() / 2:
            return window_s
    return None


def split_into_groups(segments: Sequence[Segment], window_s: int) -> list[Segment]:
    """Return the groups that are held out in turn: the segments, or their windows if the segments are too few."""
    if len(segments) >= MIN_GROUP_COUNT:
        return list(segments)
    return [
        Segment(pcm, segment.quantization_step, segment.name, segment.max_frequency_hz)
        for segment in segments
        for pcm in np.array_split(segment.pcm, max(int((segment.duration_s + DURATION_TOLERANCE_S) // window_s), 1))
    ]


def extract_segment_features(
    segments: Sequence[Segment], window_s: int, max_frequency_hz: float, max_window_count: int = _MAX_WINDOW_COUNT
) -> tuple[list[SpectralFeatures], np.ndarray]:
    """Return the features of an even sample of the segments' audible windows, and each window's segment index."""
    features, segment_indices = [], []
    for segment_index, segment in enumerate(segments):
        # A stored segment can hold digital silence, and what remains of a window can be too short for the features.
        windows = segment.split_into_windows(window_s)
        windows = [window for window in windows if len(window) >= FINE_N_FFT and is_audible(window)]
        windows = windows or [segment.pcm * np.float32(segment.quantization_step)]
        for window in sample_evenly(windows, max(max_window_count // len(segments), 1)):
            features.append(extract_features(compute_spectra(window), max_frequency_hz=max_frequency_hz))
            segment_indices.append(segment_index)
    return features, np.array(segment_indices)
