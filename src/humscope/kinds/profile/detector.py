"""The fitted state of a profile: its threshold, baselines and fault classifiers."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from humscope.core.clip import sample_evenly
from humscope.core.errors import DataError
from humscope.kinds.profile.baseline import (
    MIN_GROUP_COUNT,
    BaselineFit,
    CalibratedBaseline,
    select_window_s,
    split_into_groups,
)
from humscope.kinds.profile.classifier import FaultClassifier
from humscope.kinds.profile.metrics import WindowDeviation, compute_threshold
from humscope.kinds.profile.segments import Segment
from humscope.preprocessing.profile_features import (
    SAMPLE_RATE,
    TELEPHONE_BAND_HZ,
    compute_bass_ratio,
    compute_fine_frames,
    compute_spectra,
    compute_stopband_ratios,
    detect_cutoff_hz,
    extract_features,
    has_lost_bass,
    remove_bass,
)
from humscope.preprocessing.segmentation import DURATION_TOLERANCE_S, compute_level_envelope_db

#: Five groups of 3 s, and the nine clips of 10 s on which benchmarks/profile_accuracy.py measures a profile.
MIN_HEALTHY_S, RECOMMENDED_HEALTHY_S = 15.0, 90.0
_BASELINE_CACHE_SIZE = 16
#: Bound the time to fit the baseline of another duration or bandwidth, at about that of nine clips of 10 s.
MAX_REPRESENTATIVE_GROUPS, _MAX_REPRESENTATIVE_WINDOWS = 48, 90
_MIN_BANDWIDTH_RATIO = 1.1  # That of 8 kHz audio to a telephone's.


class TelephoneBaseline(CalibratedBaseline):
    """The baseline for windows that have also lost the frequencies below `TELEPHONE_BAND_HZ`."""


class ProfileDetector:
    """Everything that is fitted on one set of segments. It is immutable, so threads can share it.

    A short or band-limited window is compared with healthy audio of the same duration and bandwidth, so a
    baseline is fitted and cached for each combination.

    Args:
        stored_fit: The `baseline.fit` of a detector with the same healthy segments.

    Attributes:
        groups: The healthy audio, in the units that calibration holds out.
        max_frequency_hz: The lowest bandwidth among the healthy segments.

    Raises:
        DataError: If `segments` hold too little healthy audio.
    """

    def __init__(self, segments: Sequence[Segment], false_alarms: float, stored_fit: BaselineFit | None = None) -> None:
        self.segments, self.false_alarms, self._stored_fit = tuple(segments), false_alarms, stored_fit
        healthy_segments = [segment for segment in segments if segment.fault is None]
        self._fault_segments = [segment for segment in segments if segment.fault is not None]
        self.healthy_s = sum(segment.duration_s for segment in healthy_segments)
        window_s = select_window_s(healthy_segments)
        if window_s is None or self.healthy_s < MIN_HEALTHY_S - MIN_GROUP_COUNT * DURATION_TOLERANCE_S:
            raise DataError(
                f"Too little healthy audio to learn from: {self.healthy_s:.0f} s. The minimum is "
                f"{MIN_HEALTHY_S:.0f} s, and {RECOMMENDED_HEALTHY_S:.0f} s is recommended."
            )
        self.window_s = window_s
        self.groups = split_into_groups(healthy_segments, window_s)
        self.max_frequency_hz = min(segment.max_frequency_hz for segment in healthy_segments)
        self.threshold = round(compute_threshold(false_alarms, len(self.groups)), 3)
        self._get_baseline = lru_cache(maxsize=_BASELINE_CACHE_SIZE)(self._fit_baseline)
        self._get_telephone_baseline = lru_cache(maxsize=_BASELINE_CACHE_SIZE)(self._fit_telephone_baseline)
        self.get_classifier = lru_cache(maxsize=_BASELINE_CACHE_SIZE)(self._fit_classifier)

    @cached_property
    def baseline(self) -> CalibratedBaseline:
        """The baseline of the profile's own window and bandwidth, which has all groups."""
        return CalibratedBaseline(
            self.groups,
            window_s=self.window_s,
            max_frequency_hz=self.max_frequency_hz,
            false_alarms=self.false_alarms,
            fit=self._stored_fit,
        )

    def compare_window(
        self, samples: np.ndarray, max_frequency_hz: float
    ) -> tuple[CalibratedBaseline, WindowDeviation]:
        """Return the baseline that matches a window's duration and bandwidth, and the window's deviation from it.

        Args:
            samples: At least 1 s of audio at `SAMPLE_RATE`, shape (samples,).
            max_frequency_hz: The highest frequency that the source's sample rate supports.
        """
        spectra = compute_spectra(samples)
        window_s = min(math.floor(len(samples) / SAMPLE_RATE + DURATION_TOLERANCE_S), self.window_s)
        cutoff_hz = detect_cutoff_hz(spectra.fine, lambda: self._min_stopband_ratios)
        # An edge next to the healthy audio's own is that of their common sample rate.
        is_own_edge = self.max_frequency_hz < _MIN_BANDWIDTH_RATIO * cutoff_hz
        limit_hz = max_frequency_hz if is_own_edge else min(max_frequency_hz, cutoff_hz)
        baseline: CalibratedBaseline
        if limit_hz <= TELEPHONE_BAND_HZ[1] < self.max_frequency_hz and has_lost_bass(
            spectra.fine, self._min_bass_ratio
        ):
            baseline, spectra = self._get_telephone_baseline(window_s, limit_hz), compute_spectra(remove_bass(samples))
        else:
            baseline = self._get_baseline(window_s, min(self.max_frequency_hz, limit_hz))
        return baseline, baseline.compare_window(extract_features(spectra, max_frequency_hz=baseline.max_frequency_hz))

    def find_outlier_names(self) -> list[str]:
        """Return the names of the healthy groups that score as abnormal when they are held out."""
        scores, group_indices = self.baseline.fit.held_out_scores, self.baseline.group_indices
        names = (
            group.name
            for index, group in enumerate(self.groups)
            if scores[group_indices == index].mean() > self.threshold
        )
        return list(dict.fromkeys(names))

    @cached_property
    def min_level_db(self) -> float:
        """The minimum of `compute_level_envelope_db` over the healthy audio."""
        return min(
            float(compute_level_envelope_db(group.pcm * np.float32(group.quantization_step), SAMPLE_RATE).min())
            for group in self._representative_groups
        )

    @cached_property
    def _representative_groups(self) -> list[Segment]:
        """The quietest group, then each time the one most unlike those selected, so that a rare mode is among them."""
        if len(self.groups) <= MAX_REPRESENTATIVE_GROUPS:
            return self.groups
        features = self.baseline.features
        vectors = np.column_stack([features.stationary_db, features.transients_db, features.fine_structure])
        # Outliers alone would calibrate too wide a range, so half of the groups are an even sample.
        indices = [int(features.level_db.argmin()), *sample_evenly(range(len(vectors)), MAX_REPRESENTATIVE_GROUPS // 2)]
        squared_norms = np.square(vectors).sum(axis=1)
        squared_distances = squared_norms[:, None] + squared_norms - 2 * vectors @ vectors.T
        while len(indices) < MAX_REPRESENTATIVE_GROUPS:
            indices.append(int(squared_distances[indices].min(axis=0).argmax()))
        return [self.groups[index] for index in np.unique(self.baseline.group_indices[indices])]

    @cached_property
    def _group_spectra(self) -> list[np.ndarray]:
        return [compute_fine_frames(group.pcm.astype(np.float32)).mean(axis=0) for group in self._representative_groups]

    @cached_property
    def _min_stopband_ratios(self) -> np.ndarray:
        return np.min([compute_stopband_ratios(spectrum) for spectrum in self._group_spectra], axis=0)

    @cached_property
    def _min_bass_ratio(self) -> float:
        return min(map(compute_bass_ratio, self._group_spectra))

    def _fit_telephone_baseline(self, window_s: int, max_frequency_hz: float) -> CalibratedBaseline:
        groups = _remove_segment_bass(self._representative_groups)
        return self._fit_derived_baseline(TelephoneBaseline, groups, window_s, max_frequency_hz)

    def _fit_baseline(self, window_s: int, max_frequency_hz: float) -> CalibratedBaseline:
        if (window_s, max_frequency_hz) == (self.window_s, self.max_frequency_hz):
            return self.baseline
        return self._fit_derived_baseline(CalibratedBaseline, self._representative_groups, window_s, max_frequency_hz)

    def _fit_derived_baseline(
        self, baseline_class: type[CalibratedBaseline], groups: list[Segment], window_s: int, max_frequency_hz: float
    ) -> CalibratedBaseline:
        return baseline_class(
            groups,
            window_s=window_s,
            max_frequency_hz=max_frequency_hz,
            false_alarms=self.false_alarms,
            max_window_count=_MAX_REPRESENTATIVE_WINDOWS,
        )

    def _fit_classifier(self, baseline: CalibratedBaseline) -> FaultClassifier | None:
        is_telephone = isinstance(baseline, TelephoneBaseline)
        segments = _remove_segment_bass(self._fault_segments) if is_telephone else self._fault_segments
        return FaultClassifier(baseline, segments) if segments else None


def _remove_segment_bass(segments: Sequence[Segment]) -> list[Segment]:
    """The samples are halved, because filtering can raise their peak above the range of int16."""
    return [
        replace(
            segment,
            pcm=np.round(remove_bass(segment.pcm) / 2).astype(np.int16),
            quantization_step=2 * segment.quantization_step,
        )
        for segment in segments
    ]
