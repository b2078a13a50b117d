"""Confounds: background noise, level, length or bandwidth that predicts the label without the machine's audio.

A fault also changes the audio, so a mere difference is not enough. A level must shift the entire spectrum, as gain or
distance does, and background noise must differ in most bands.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

import numpy as np

from humscope.core.clip import Clip
from humscope.evaluation.audit.measurement import Measurement, stack_common_bands
from humscope.evaluation.schemas import AuditFinding, ConfoundKind

_SIGNIFICANCE_LEVEL = 0.05
# The other limits are empirical: clean simulated sets stay below them, and the washer set's confounds exceed them.
_MIN_BALANCED_ACCURACY = 0.85
_MIN_SUBSET_CLIPS = 3
#: Of the median lengths or bandwidths.
_MIN_RATIO = 1.15
# A level confound is a gap of 3 dB that shifts the noise floor in 80% of the bands.
_MIN_LEVEL_GAP_DB, _MIN_SHIFTED_BAND_FRACTION = 3.0, 0.8
#: Clips whose peaks are all within this range are peak-normalized.
_MAX_NORMALIZED_PEAK_RANGE_DB = 0.2
#: Between the mean spectra of background clips, in any band.
_MIN_BACKGROUND_GAP_DB = 3.0
# Noise floors differ if 60% of at least six bands differ by 1.5 dB and by 0.8 standard deviations.
_MIN_DIFFERING_BAND_FRACTION, _MIN_BAND_COUNT = 0.6, 6
_MIN_NOISE_FLOOR_GAP_DB, _MIN_EFFECT_SIZE = 1.5, 0.8
#: Added to each band's standard deviation, so that a constant band does not dominate the distance.
_SCALE_FLOOR_DB = 0.5

_REMEDIES: dict[ConfoundKind, str] = {
    "background": "Record all classes at one location, or mix each location's background noise into every class.",
    "level": "Record every class at the same gain and distance, or vary both in all of them.",
    "length": "humscope scores fixed-length windows, but a model that resizes clips would learn this difference.",
    "bandwidth": "Use one device and format for every class, or resample all to the lowest rate.",
}
CONFOUND_KINDS = frozenset(_REMEDIES)


@dataclass(frozen=True)
class _Subset:
    name: str
    measurements: list[Measurement] = field(default_factory=list)


class _Separation(NamedTuple):
    balanced_accuracy: float
    detail: str


type _SubsetPair = tuple[_Subset, _Subset]
type _SeparationTest = Callable[[Sequence[Measurement], Sequence[Measurement]], _Separation | None]


def find_confounds(clips: Sequence[Clip], measurements: Sequence[Measurement]) -> list[AuditFinding]:
    """Return at most one finding per kind of confound, with the files of the first pair of subsets that it separates.

    Roles are compared before classes, and only within one machine type.

    Args:
        measurements: One for each of `clips`.
    """

    def pair_subsets(get_name: Callable[[Clip], str | None], *, background: bool = False) -> list[_SubsetPair]:
        subsets_by_type: dict[str | None, dict[str, _Subset]] = defaultdict(dict)
        for clip, measurement in zip(clips, measurements, strict=True):
            if (name := get_name(clip)) and (clip.role == "background") == background:
                subsets = subsets_by_type[clip.columns.get("machine_type")]
                subsets.setdefault(name, _Subset(name)).measurements.append(measurement)
        return [
            pair
            for subsets in subsets_by_type.values()
            for pair in combinations(subsets.values(), 2)
            if all(len(subset.measurements) >= _MIN_SUBSET_CLIPS for subset in pair)
        ]

    role_pairs = pair_subsets(lambda clip: clip.role and f"the {clip.role} clips")
    class_pairs = pair_subsets(lambda clip: f'"{clip.full_label}"' if clip.label else None)
    background_pairs = pair_subsets(lambda clip: f'"{clip.parent}"' if clip.parent else None, background=True)
    noise_floor_pairs = role_pairs or (class_pairs if len(class_pairs) == 1 else [])
    confounds = [
        _find_confound("background", _separate_by_spectrum, background_pairs)
        or _find_confound("background", _separate_by_noise_floor, noise_floor_pairs),
        _find_confound("level", _separate_by_level, role_pairs + class_pairs),
        _find_confound("length", _separate_by_length, role_pairs + class_pairs),
        _find_confound("bandwidth", _separate_by_bandwidth, role_pairs + class_pairs),
    ]
    return [confound for confound in confounds if confound]


def _find_confound(kind: ConfoundKind, separate: _SeparationTest, pairs: Sequence[_SubsetPair]) -> AuditFinding | None:
    for first, second in pairs:
        separation = separate(first.measurements, second.measurements)
        if separation and _is_significant(
            separation.balanced_accuracy, len(first.measurements), len(second.measurements), len(pairs)
        ):
            message = (
                f"The {kind} alone separates {first.name} from {second.name}, with {separation.balanced_accuracy:.0%} "
                f"accuracy ({separation.detail}). A model may learn this instead of the fault. {_REMEDIES[kind]}"
            )
            files = [measurement.signature.source for measurement in first.measurements + second.measurements]
            return AuditFinding(kind, message, files)
    return None


def _is_significant(accuracy: float, first_count: int, second_count: int, test_count: int) -> bool:
    """Apply the Kolmogorov-Smirnov tail bound, with a Bonferroni correction for `test_count` pairs."""
    p_value = 2 * np.exp(-2 * (2 * accuracy - 1) ** 2 * first_count * second_count / (first_count + second_count))
    return accuracy >= _MIN_BALANCED_ACCURACY and p_value * test_count <= _SIGNIFICANCE_LEVEL


def _separate_by_level(first: Sequence[Measurement], second: Sequence[Measurement]) -> _Separation | None:
    levels_dbfs = [[measurement.level_dbfs for measurement in subset] for subset in (first, second)]
    first_dbfs, second_dbfs = map(np.median, levels_dbfs)
    gap_db = first_dbfs - second_dbfs
    first_floors, second_floors = _stack_noise_floors(first, second)
    if abs(gap_db) < _MIN_LEVEL_GAP_DB or not first_floors.size:
        return None
    shifts_db = (np.median(first_floors, axis=0) - np.median(second_floors, axis=0)) * np.sign(gap_db)
    shifted_fraction = np.mean(shifts_db >= min(abs(gap_db) / 2, _MIN_LEVEL_GAP_DB))
    # Peak-normalized clips differ in level only by their crest factor, which is a property of the machine.
    peak_range_db = np.ptp([measurement.peak_dbfs for measurement in (*first, *second)])
    if peak_range_db < _MAX_NORMALIZED_PEAK_RANGE_DB or shifted_fraction < _MIN_SHIFTED_BAND_FRACTION:
        return None
    detail = f"about {first_dbfs:.0f} against {second_dbfs:.0f} dBFS"
    return _Separation(_compute_threshold_accuracy(*levels_dbfs), detail)


def _separate_by_length(first: Sequence[Measurement], second: Sequence[Measurement]) -> _Separation | None:
    durations_s = ([measurement.signature.duration_s for measurement in subset] for subset in (first, second))
    return _separate_by_ratio(*durations_s, unit="s")


def _separate_by_bandwidth(first: Sequence[Measurement], second: Sequence[Measurement]) -> _Separation | None:
    bandwidths_khz = ([measurement.bandwidth_hz / 1000 for measurement in subset] for subset in (first, second))
    return _separate_by_ratio(*bandwidths_khz, unit="kHz")


def _separate_by_ratio(first: Sequence[float], second: Sequence[float], *, unit: str) -> _Separation | None:
    medians = np.median(first), np.median(second)
    if max(medians) < _MIN_RATIO * min(medians):
        return None
    detail = f"about {medians[0]:.1f} against {medians[1]:.1f} {unit}"
    return _Separation(_compute_threshold_accuracy(first, second), detail)


def _separate_by_spectrum(first: Sequence[Measurement], second: Sequence[Measurement]) -> _Separation | None:
    spectra_db = stack_common_bands([measurement.spectrum_db for measurement in (*first, *second)])
    first_db, second_db = np.split(spectra_db, [len(first)])
    if not first_db.size or np.abs(first_db.mean(axis=0) - second_db.mean(axis=0)).max() < _MIN_BACKGROUND_GAP_DB:
        return None
    detail = "on the background clips, so the recording location predicts the label"
    return _Separation(_compute_nearest_mean_accuracy(first_db, second_db), detail)


def _separate_by_noise_floor(first: Sequence[Measurement], second: Sequence[Measurement]) -> _Separation | None:
    floors_db = _stack_noise_floors(first, second)
    if floors_db[0].shape[1] < _MIN_BAND_COUNT:
        return None
    # Remove each clip's gain. The median leaves the bands that a fault does not affect at zero.
    reference_db = np.median(floors_db[0], axis=0)
    first_db, second_db = (floors - np.median(floors - reference_db, axis=1, keepdims=True) for floors in floors_db)
    gaps_db = np.abs(first_db.mean(axis=0) - second_db.mean(axis=0))
    pooled_std_db = np.sqrt((first_db.var(axis=0) + second_db.var(axis=0)) / 2)
    is_different = gaps_db >= np.maximum(_MIN_NOISE_FLOOR_GAP_DB, _MIN_EFFECT_SIZE * pooled_std_db)
    if is_different.mean() < _MIN_DIFFERING_BAND_FRACTION:
        return None
    detail = "the noise floors differ in most bands, as with another location, microphone or machine"
    return _Separation(_compute_nearest_mean_accuracy(first_db, second_db), detail)


def _stack_noise_floors(first: Sequence[Measurement], second: Sequence[Measurement]) -> list[np.ndarray]:
    return np.split(stack_common_bands([measurement.noise_floor_db for measurement in (*first, *second)]), [len(first)])


def _compute_threshold_accuracy(first: Sequence[float], second: Sequence[float]) -> float:
    """Return the balanced accuracy of the best threshold."""
    thresholds = np.concatenate([first, second])
    cdfs = [np.searchsorted(np.sort(values), thresholds, side="right") / len(values) for values in (first, second)]
    return (1 + float(np.abs(cdfs[0] - cdfs[1]).max())) / 2


def _compute_nearest_mean_accuracy(first: np.ndarray, second: np.ndarray) -> float:
    """Return the leave-one-out balanced accuracy of a nearest-mean classifier, for two (clips, bands) arrays."""
    scale = np.sqrt(first.var(axis=0) + second.var(axis=0)) + _SCALE_FLOOR_DB
    recalls = []
    for own, other in ((first, second), (second, first)):
        own_distances = np.linalg.norm((own - own.mean(axis=0)) / scale, axis=1) * len(own) / (len(own) - 1)
        recalls.append(np.mean(own_distances < np.linalg.norm((own - other.mean(axis=0)) / scale, axis=1)))
    return float(np.mean(recalls))
