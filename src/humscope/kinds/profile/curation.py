"""Divides the segments of a new profile into the running machine and its pauses, and excludes a few faulty clips.

Audio that is added to an existing profile is not curated, so adding an excluded clip overrides the selection.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from humscope.core.formatting import format_list
from humscope.kinds.evidence import DEFAULT_FALSE_ALARMS
from humscope.kinds.profile.baseline import MIN_GROUP_COUNT, CalibratedBaseline
from humscope.kinds.profile.detector import MIN_HEALTHY_S, ProfileDetector
from humscope.kinds.profile.distances import EPSILON
from humscope.kinds.profile.metrics import MetricName, WindowDeviation, compute_threshold
from humscope.kinds.profile.segments import Segment, format_segment_names
from humscope.kinds.profile.stops import ALWAYS_STOPPED_DB, is_as_quiet_as_a_stop, is_like_the_machine
from humscope.preprocessing.quality import power_to_dbfs

#: The largest fractions of the duration that are excluded.
MAX_PAUSE_FRACTION, MAX_OUTLIER_FRACTION = 0.9, 0.2

# Empirical; tuned on the sets of benchmarks/profile_curation.py.
#: Between the loudest pause and the quietest running segment. One phase of a washer's cycle can leave such a gap.
_MIN_PAUSE_GAP_DB = 10.0
#: Suffices for several pauses. The speeds of a motor leave smaller gaps.
_MIN_REPEATED_PAUSE_GAP_DB = 6.0
#: Required if the louder segments are few, or the minority, because they may then be one more operating mode.
_MIN_WIDE_PAUSE_GAP_DB = 15.0
#: More clips than this are taken for an operating mode.
_MAX_OUTLIER_COUNT = 2
#: A fault changes these. A disturbance, or another speed, mostly adds a tone or a band of noise.
_FAULT_METRICS: tuple[MetricName, ...] = ("transients", "fine_structure", "resonance", "spectral_flux")
#: An outlier widens the calibration, so it reaches only about this level until it is excluded.
_MIN_CANDIDATE_LEVEL = 0.7
#: The second limit applies where the transients of the other clips vary, as with several patterns of a valve.
_MIN_OUTLIER_LEVEL, _MIN_GROSS_OUTLIER_LEVEL = 1.0, 2.0
#: Above the 1.1 of a healthy clip of the slider, whose exclusion made half of the other clips abnormal.
_MAX_MARGINAL_LEVEL = 1.25
#: The limits of `_compute_diversity` for one operating mode.
_MAX_TRANSIENT_DIVERSITY, _MAX_STATIONARY_DIVERSITY = 1.7, 2.5
#: A similar background gives a faulty clip a `_compute_match_ratio` of up to about 4.
_MIN_STATIONARY_MATCH_RATIO = 5.0

_MAX_LISTED_NAMES = 12
_PAUSE_TEXT = "Set aside, because the machine seems to be stopped: {}. If that is a quiet operating mode,"
_OUTLIER_TEXT = "Set aside, because it is unlike the rest and would hide faults: {}. Listen to it. If it is healthy,"
_OVERRIDE_TEXT = "add it to the profile as healthy sound."


@dataclass(frozen=True)
class Curation:
    """The detector of the retained segments, and a warning for each reason that excluded others.

    Attributes:
        stop_gap_db: How far the median pause lies below the quietest running segment, or None without pauses.
    """

    detector: ProfileDetector
    stop_gap_db: float | None
    warnings: list[str]


def curate_segments(segments: Sequence[Segment], false_alarms: float) -> Curation:
    """Exclude pauses and outliers from healthy `segments`, up to `MAX_PAUSE_FRACTION` and `MAX_OUTLIER_FRACTION`.

    Raises:
        DataError: If `segments` hold too little audio.
    """
    detector = ProfileDetector(segments, false_alarms)
    running_detector = _exclude_pauses(detector, _compute_min_retained_s(detector, MAX_PAUSE_FRACTION)) or detector
    min_retained_s = _compute_min_retained_s(running_detector, MAX_OUTLIER_FRACTION)
    curated_detector = _exclude_outliers(running_detector, min_retained_s) or running_detector
    pauses = [segment for segment in segments if segment not in running_detector.segments]
    outliers = [segment for segment in running_detector.segments if segment not in curated_detector.segments]
    warnings = [
        f"{template.format(format_list(format_segment_names(excluded, segments), _MAX_LISTED_NAMES))} {_OVERRIDE_TEXT}"
        for template, excluded in ((_PAUSE_TEXT, pauses), (_OUTLIER_TEXT, outliers))
        if excluded
    ]
    running_level_db = min(segment.level_db for segment in running_detector.segments)
    gaps_db = [running_level_db - _compute_quieter_half_level_db(segment) for segment in pauses]
    return Curation(curated_detector, round(float(np.median(gaps_db)), 1) if pauses else None, warnings)


def _compute_min_retained_s(detector: ProfileDetector, max_excluded_fraction: float) -> float:
    return max((1 - max_excluded_fraction) * detector.healthy_s, MIN_HEALTHY_S)


def _fit_without(
    detector: ProfileDetector, excluded: Sequence[Segment], min_retained_s: float
) -> ProfileDetector | None:
    """Return the detector of the other segments, or None if they are too short."""
    retained = [segment for segment in detector.segments if segment not in excluded]
    if sum(segment.duration_s for segment in retained) < min_retained_s - EPSILON:
        return None
    return ProfileDetector(retained, detector.false_alarms)


def _compare_segment(detector: ProfileDetector, segment: Segment) -> list[tuple[CalibratedBaseline, WindowDeviation]]:
    windows = segment.split_into_windows(detector.window_s)
    return [detector.compare_window(window, segment.max_frequency_hz) for window in windows]


def _exclude_pauses(detector: ProfileDetector, min_retained_s: float) -> ProfileDetector | None:
    """Return the detector without the segments below the widest gap in level, if they are unlike the machine."""
    # The quieter half identifies a segment in which the machine starts or stops, whose level lies within the gap.
    half_levels_db = {segment: _compute_quieter_half_level_db(segment) for segment in detector.segments}
    segments = sorted(half_levels_db, key=half_levels_db.__getitem__)
    running_levels_db = np.minimum.accumulate([segment.level_db for segment in reversed(segments)])[::-1]
    gaps_db = running_levels_db[1:] - [half_levels_db[segment] for segment in segments[:-1]]
    if not len(gaps_db):
        return None
    count = int(gaps_db.argmax()) + 1
    min_gap_db = _MIN_REPEATED_PAUSE_GAP_DB if count > 1 else _MIN_PAUSE_GAP_DB
    if gaps_db.max() < min_gap_db:
        return None
    if len(segments) - count < max(count, MIN_GROUP_COUNT) and gaps_db.max() < _MIN_WIDE_PAUSE_GAP_DB:
        return None
    stopped = [segment for segment in segments[:count] if segment.level_db < running_levels_db[count] - min_gap_db]
    if not stopped or not (running_detector := _fit_without(detector, segments[:count], min_retained_s)):
        return None
    are_stops = [
        _is_stop(baseline, deviation, running_detector.threshold)
        or (len(stopped) > 1 and not is_like_the_machine(baseline, deviation))
        for segment in stopped
        for baseline, deviation in _compare_segment(running_detector, segment)
    ]
    return running_detector if np.mean(are_stops) >= 0.5 else None


def _compute_quieter_half_level_db(segment: Segment) -> float:
    variance = min(float(half.var(dtype=np.float32)) for half in np.array_split(segment.pcm, 2))
    return power_to_dbfs(variance * segment.quantization_step**2)


def _is_stop(baseline: CalibratedBaseline, deviation: WindowDeviation, threshold: float) -> bool:
    is_abnormal = deviation.compute_score(fixed_microphone=False) > threshold
    return is_as_quiet_as_a_stop(deviation, is_abnormal=is_abnormal, fixed_microphone=False) and (
        deviation.level_drop_db >= ALWAYS_STOPPED_DB or not is_like_the_machine(baseline, deviation)
    )


def _exclude_outliers(detector: ProfileDetector, min_retained_s: float) -> ProfileDetector | None:
    """Return the detector without the few clips that it would report as faulty, if the other clips are alike."""
    if len(detector.segments) <= MIN_GROUP_COUNT:
        return None
    clips = _group_into_clips(detector.segments)
    levels = _compute_held_out_levels(detector, clips)
    order = np.argsort(-levels)
    if levels[order[_MAX_OUTLIER_COUNT]] > _MIN_OUTLIER_LEVEL:
        return None
    candidates = [clips[index] for index in order[:_MAX_OUTLIER_COUNT] if levels[index] > _MIN_CANDIDATE_LEVEL]
    while candidates:
        curated_detector = _fit_without(detector, [segment for clip in candidates for segment in clip], min_retained_s)
        if curated_detector is None or len(curated_detector.segments) < MIN_GROUP_COUNT:
            candidates.pop()
            continue
        min_level = _select_min_outlier_level(curated_detector.baseline)
        outliers = [clip for clip in candidates if _is_outlier(curated_detector, clip, min_level)]
        if outliers == candidates:
            return curated_detector
        candidates = outliers
    return None


def _select_min_outlier_level(baseline: CalibratedBaseline) -> float:
    """Return infinity for a machine with several operating modes, where an outlier is most likely one more."""
    if _compute_diversity(baseline.features.stationary_db) > _MAX_STATIONARY_DIVERSITY:
        return math.inf
    has_patterns = _compute_diversity(baseline.features.transients_db) > _MAX_TRANSIENT_DIVERSITY
    return _MIN_GROSS_OUTLIER_LEVEL if has_patterns else _MIN_OUTLIER_LEVEL


def _compute_diversity(spectra_db: np.ndarray) -> float:
    """Return the mean distance between spectra, shape (windows, bands), over the mean distance to the nearest."""
    distances_db = np.array([np.abs(spectra_db - spectrum_db).mean(axis=1) for spectrum_db in spectra_db])
    np.fill_diagonal(distances_db, np.nan)
    return float(np.nanmean(distances_db) / (np.nanmin(distances_db, axis=1).mean() + EPSILON))


def _group_into_clips(segments: Sequence[Segment]) -> list[list[Segment]]:
    """Return the segments of each recording or, if the recordings are too few to compare, each segment alone."""
    segments_by_source = defaultdict(list)
    for segment in segments:
        segments_by_source[segment.source].append(segment)
    if len(segments_by_source) > MIN_GROUP_COUNT:
        return list(segments_by_source.values())
    return [[segment] for segment in segments]


def _compute_held_out_levels(detector: ProfileDetector, clips: Sequence[Sequence[Segment]]) -> np.ndarray:
    """Return each clip's mean fault level, without its nearest clip, which may have the same fault; shape (clips,)."""
    baseline, features = detector.baseline, detector.baseline.features
    clip_indices_by_segment = {segment: index for index, clip in enumerate(clips) for segment in clip}
    clip_indices = np.array([clip_indices_by_segment[group] for group in detector.groups])[baseline.group_indices]
    levels = []
    for index, clip_index in enumerate(clip_indices):
        window, is_other = features.get_window(index), clip_indices != clip_index
        distances = np.abs(features.transients_db - window.transients_db).mean(axis=1)
        nearest_clip_index = clip_indices[np.where(is_other, distances, np.inf).argmin()]
        fold = np.flatnonzero(is_other & (clip_indices != nearest_clip_index))
        difference = features.compute_difference(window, fold, baseline.peak_envelope_db)
        levels.append(_compute_fault_level(detector, baseline.calibrate_difference(window, difference)))
    return np.bincount(clip_indices, levels) / np.bincount(clip_indices)


def _is_outlier(detector: ProfileDetector, clip: Sequence[Segment], min_level: float) -> bool:
    """Return whether `clip` exceeds `min_level`, and shares no rare operating mode with a clip of `detector`."""
    levels, has_matches = [], []
    for baseline, deviation in (comparison for segment in clip for comparison in _compare_segment(detector, segment)):
        healthy, window = baseline.features, deviation.features
        has_matches.append(
            _compute_match_ratio(healthy.transients_db, window.transients_db) > _MAX_TRANSIENT_DIVERSITY
            or _compute_match_ratio(healthy.stationary_db, window.stationary_db) > _MIN_STATIONARY_MATCH_RATIO
        )
        # A marginal clip that differs mostly by new peaks may be the only one of another speed or surroundings.
        peak_deviation = max(deviation.deviations["tone"], deviation.deviations["broadband_peak"])
        level = _compute_fault_level(detector, deviation)
        is_faulty = level > min(_MAX_MARGINAL_LEVEL, peak_deviation / _compute_default_threshold(detector))
        levels.append(level if is_faulty else 0.0)
    return bool(np.mean(levels) > min_level and np.mean(has_matches) <= 0.5)


def _compute_match_ratio(spectra_db: np.ndarray, spectrum_db: np.ndarray) -> float:
    """Return the mean distance of `spectrum_db` from `spectra_db`, shape (windows, bands), over the smallest."""
    distances_db = np.abs(spectra_db - spectrum_db).mean(axis=1)
    return float(distances_db.mean() / (distances_db.min() + EPSILON))


def _compute_fault_level(detector: ProfileDetector, deviation: WindowDeviation) -> float:
    """Return the evidence of `_FAULT_METRICS` over the default threshold, so that `false_alarms` has no effect."""
    evidence = math.hypot(*(max(deviation.deviations[metric], 0) for metric in _FAULT_METRICS))
    return evidence / _compute_default_threshold(detector)


def _compute_default_threshold(detector: ProfileDetector) -> float:
    return compute_threshold(DEFAULT_FALSE_ALARMS, len(detector.groups))
