"""Identifies the damaged part of a bearing from the harmonics of its fault frequency in the envelope spectrum."""

from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Literal

import numpy as np

from humscope.bearings.envelope import (
    DemodulationBand,
    compute_envelope_spectrum,
    compute_whitened_spectrum,
    find_most_impulsive_band,
)
from humscope.bearings.geometry import Bearing, Part
from humscope.core.errors import UsageError
from humscope.core.results import Cause
from humscope.preprocessing.audio import AudioInput, Recording
from humscope.preprocessing.quality import find_quality_problem

type BearingFault = Part | Literal["none"]

# Empirical; chosen with the Case Western Reserve files and the healthy machines of benchmarks/bearings.py.
DEFAULT_SLIP = 0.02
MAX_SLIP = 0.05
HARMONIC_COUNT = 3
#: The clearance above the noise floor that a part needs to be reported.
MIN_CLEARANCE_DB = 10.0
_MIN_MARGIN_DB = 4.0  # Over the runner-up.
_MIN_REVOLUTIONS, _TARGET_REVOLUTIONS, _REVOLUTIONS_PER_FRAME = 15, 300, 40
_MIN_DURATION_S = 0.5
_ANALYSIS_DURATION_RANGE_S = (20.0, 120.0)
_CANDIDATE_COUNT = 201
_MAINS_TOLERANCE = 0.002
_MAX_SUBHARMONIC_DIVISOR = 12
_MIN_SUBHARMONIC_BINS = 4  # The half-width of the Hann window's main lobe, at twofold zero padding.
_MAX_SUBHARMONIC_DEFICIT_DB = 8

_MAINS_HZ = (50.0, 60.0, 100.0, 120.0)


@dataclass(frozen=True)
class Comb:
    """The strongest harmonic series within the slip of one part's fault frequency. The field names are JSON keys.

    Attributes:
        expected_hz: The fault frequency that the geometry predicts.
        found_hz: The fundamental of the series.
        harmonics_db: The level of each harmonic above the noise floor, fundamental first.
        clearance_db: The lower of the fundamental's level and the strongest overtone's.
        mistaken_for: A description of another source that explains the series, if any.
    """

    expected_hz: float
    found_hz: float
    harmonics_db: list[float]
    clearance_db: float
    mistaken_for: str | None = None


@dataclass(frozen=True, kw_only=True)
class BearingResult:
    """The diagnosis of one recording.

    Attributes:
        analysed_s: The duration that was analyzed, from the start of the recording.
        fault: The damaged part. "none" does not mean healthy, and means nothing if `cause` is set.
        cause: Why the recording could not be analyzed. If set, `band`, `parts` and the arrays are empty.
        band: The band that was demodulated.
        frequencies_hz: The frequencies of the envelope spectrum, shape (bins,).
        envelope_db: Its levels above the local noise floor, shape (bins,).
    """

    file: str | None
    analysed_s: float
    fault: BearingFault = "none"
    cause: Cause | None = None
    reason: str
    shaft_hz: float
    band: DemodulationBand | None = None
    parts: dict[Part, Comb] = field(default_factory=dict)
    frequencies_hz: np.ndarray = field(default_factory=lambda: np.empty(0), repr=False)
    envelope_db: np.ndarray = field(default_factory=lambda: np.empty(0), repr=False)

    @property
    def headline(self) -> str:
        """The outcome as a title, such as "Inner race fault"."""
        if self.cause:
            return "Cannot judge"
        return "No fault stands clear" if self.fault == "none" else f"{format_part_name(self.fault).capitalize()} fault"

    def to_dict(self) -> dict[str, object]:
        """Return the fields as JSON values, without the envelope spectrum."""
        return {name: value for name, value in asdict(self).items() if not isinstance(value, np.ndarray)}


def diagnose_bearing(
    source: AudioInput,
    bearing: Bearing,
    *,
    sample_rate: int | None = None,
    channel: int | None = None,
    slip: float = DEFAULT_SLIP,
) -> BearingResult:
    """Diagnose a bearing from the first 300 revolutions of a recording, but at least 20 s and at most 120 s of it.

    Args:
        source: A path or an array of samples: audio or vibration, recorded at a constant speed.
        bearing: The geometry and the shaft speed.
        sample_rate: The sample rate of an array, in Hz.
        channel: The index of the channel to analyze. By default the loudest.
        slip: The fraction by which the true fault frequencies may differ from those of `bearing`.

    Raises:
        UsageError: If `slip` is out of range, or an array has no `sample_rate`.
        AudioError: If `source` cannot be decoded.
    """
    if not 0 <= slip <= MAX_SLIP:
        raise UsageError(f"slip must be 0 to {MAX_SLIP:g}; got {slip:g}.")
    recording = Recording(source, source_rate=sample_rate, channel=channel)
    samples = recording.read(0, np.clip(_TARGET_REVOLUTIONS / bearing.shaft_hz, *_ANALYSIS_DURATION_RANGE_S))
    rate, shaft_hz = recording.rate, bearing.shaft_hz
    build_result = partial(
        BearingResult, file=recording.file, analysed_s=round(len(samples) / rate, 3), shaft_hz=round(shaft_hz, 3)
    )
    min_duration_s = round(max(_MIN_REVOLUTIONS / shaft_hz, _MIN_DURATION_S), 1)
    if problem := find_quality_problem(recording.stats, min_duration_s=min_duration_s):
        return build_result(cause=problem[0], reason=problem[1])
    bandwidth_hz = (HARMONIC_COUNT + 0.5) * max(bearing.fault_rates_hz.values())
    if bandwidth_hz > rate / 2:
        reason = f"This bearing needs a sample rate of at least {2 * bandwidth_hz:.0f} Hz; record again."
        return build_result(cause="narrow_band", reason=reason)

    spectrum = compute_whitened_spectrum(samples[: len(samples) // 2 * 2], rate=rate)
    band = find_most_impulsive_band(spectrum, rate=rate, min_width_hz=bandwidth_hz)
    frequencies_hz, envelope_db = compute_envelope_spectrum(
        spectrum, band, rate=rate, resolution_hz=shaft_hz / _REVOLUTIONS_PER_FRAME, max_frequency_hz=bandwidth_hz
    )
    combs = {
        part: _find_best_comb(frequencies_hz, envelope_db, expected_hz, slip, shaft_hz)
        for part, expected_hz in bearing.fault_rates_hz.items()
    }
    fault, reason = _select_fault(combs)
    return build_result(
        fault=fault,
        reason=reason,
        band=DemodulationBand(round(band.low_hz), round(band.high_hz), round(band.kurtosis, 2)),
        parts=combs,
        frequencies_hz=frequencies_hz,
        envelope_db=envelope_db,
    )


def format_part_name(part: str) -> str:
    """Return "outer race" for "outer_race"."""
    return part.replace("_", " ")


def _find_best_comb(
    frequencies_hz: np.ndarray, envelope_db: np.ndarray, expected_hz: float, slip: float, shaft_hz: float
) -> Comb:
    """Search all harmonics jointly: slip scales them by one factor, whereas unrelated peaks do not align."""
    candidates_hz = expected_hz * np.linspace(1 - slip, 1 + slip, _CANDIDATE_COUNT)
    harmonics_hz = np.outer(candidates_hz, np.arange(1, HARMONIC_COUNT + 1))
    candidates_db = _interpolate_parabolically(harmonics_hz / frequencies_hz[1], envelope_db)
    best_index = int(candidates_db.sum(axis=1).argmax())
    found_hz, harmonics_db = float(candidates_hz[best_index]), candidates_db[best_index]
    # Require the fundamental and an overtone: the first alone is a hum, and the second alone belongs to another part.
    clearance_db = float(min(harmonics_db[0], harmonics_db[1:].max()))
    other_source = None
    if clearance_db >= MIN_CLEARANCE_DB:
        other_source = _find_other_source(frequencies_hz, envelope_db, found_hz, expected_hz, shaft_hz, clearance_db)
    rounded_db = [round(float(level_db), 1) for level_db in harmonics_db]
    return Comb(round(expected_hz, 2), round(found_hz, 2), rounded_db, round(clearance_db, 1), other_source)


def _interpolate_parabolically(positions: np.ndarray, levels_db: np.ndarray) -> np.ndarray:
    """Return the level at fractional bin `positions`. Linear interpolation would put every maximum on a bin."""
    indices = np.clip(np.rint(positions).astype(int), 1, len(levels_db) - 2)
    offsets = np.clip(positions - indices, -1, 1)
    left_db, center_db, right_db = levels_db[indices - 1], levels_db[indices], levels_db[indices + 1]
    return center_db + offsets * (right_db - left_db) / 2 + offsets**2 * (right_db - 2 * center_db + left_db) / 2


def _find_other_source(
    frequencies_hz: np.ndarray,
    envelope_db: np.ndarray,
    found_hz: float,
    expected_hz: float,
    shaft_hz: float,
    clearance_db: float,
) -> str | None:
    """Describe a healthy source of the same harmonic series, such as blades, gears, pistons or the mains."""
    order = max(round(found_hz / shaft_hz), 1)
    if abs(found_hz - order * shaft_hz) <= abs(found_hz - expected_hz):
        return "the shaft's speed" if order == 1 else f"{order} times the shaft's speed"
    if any(abs(found_hz / mains_hz - 1) < _MAINS_TOLERANCE for mains_hz in _MAINS_HZ):
        return "the hum of the mains"
    threshold_db = max(clearance_db - _MAX_SUBHARMONIC_DEFICIT_DB, clearance_db / 2)
    for divisor in range(2, _MAX_SUBHARMONIC_DIVISOR + 1):
        subharmonic_hz = found_hz / divisor
        intermediate_hz = [multiple * subharmonic_hz for multiple in range(1, 2 * divisor) if multiple != divisor]
        intermediate_db = np.median(np.interp(intermediate_hz, frequencies_hz, envelope_db))
        if subharmonic_hz > _MIN_SUBHARMONIC_BINS * frequencies_hz[1] and intermediate_db > threshold_db:
            return f"a harmonic of a slower beat at {subharmonic_hz:.1f} Hz"
    return None


def _select_fault(combs: dict[Part, Comb]) -> tuple[BearingFault, str]:
    """Return the fault, and the reason for the user."""
    ranked_parts = sorted(combs, key=lambda part: -combs[part].clearance_db)
    candidates = [part for part in ranked_parts if not combs[part].mistaken_for]
    if not candidates or combs[candidates[0]].clearance_db < MIN_CLEARANCE_DB:
        if other_source := combs[ranked_parts[0]].mistaken_for:
            return "none", (
                f"There is a beat near the {format_part_name(ranked_parts[0])}'s rate, but it fits {other_source}, "
                "so no fault is named."
            )
        return "none", "No bearing rate stands clear of the noise; this does not prove that the bearing is sound."
    best, best_name = combs[candidates[0]], format_part_name(candidates[0])
    if len(candidates) > 1 and best.clearance_db - combs[candidates[1]].clearance_db < _MIN_MARGIN_DB:
        return "none", (
            f"The rates of both the {best_name} and the {format_part_name(candidates[1])} show, and neither stands "
            "clear; check the speed, and have the bearing inspected."
        )
    return candidates[0], (
        f"Impacts come {best.found_hz:.1f} times a second, the rate of the {best_name} "
        f"({best.expected_hz:.1f} Hz), {best.clearance_db:.0f} dB above the noise."
    )
