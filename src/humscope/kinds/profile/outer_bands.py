"""Finds new sound in the outer bands: below 50 Hz, and above the highest frequency of a profile's features.

Only a rise counts there, because sample rates, codecs and microphones remove these bands.
"""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass

import numpy as np

from humscope.core.formatting import format_hz, format_hz_range
from humscope.core.results import FindingKind, HealthyRange
from humscope.kinds.profile.segments import Segment
from humscope.preprocessing.dsp import compute_median, find_runs, to_db
from humscope.preprocessing.profile_features import MIN_FREQUENCY_HZ
from humscope.preprocessing.wideband import (
    BAND_CENTERS_HZ,
    BAND_EDGES_HZ,
    BAND_WIDTHS_HZ,
    DENSITY_FLOOR,
    FRAME_S,
    WidebandSpectrogram,
    count_bands,
)

#: From the lowest tone that a frame resolves, to the last band that mains hum at 50 Hz does not fill.
_LOW_BANDS = slice(count_bands(14), count_bands(46))
#: A healthy machine's tones may move by 10% with its speed. Shape (speeds, bands).
_SPEED_SHIFTED_BANDS = BAND_EDGES_HZ[1:-1].searchsorted(np.outer(np.geomspace(1 / 1.1, 1.1, 29), BAND_CENTERS_HZ))
#: An outer band's gain is measured next to it, to allow for another microphone: below this, or in the highest octave.
_MAX_LOW_GAIN_HZ = 300
_LOW_GAIN_BANDS = slice(count_bands(MIN_FREQUENCY_HZ), count_bands(_MAX_LOW_GAIN_HZ))
#: A tone exceeds the bands at this distance, which lie outside the main lobe of the window function, by this much.
_TONE_DISTANCE_BANDS, _MIN_TONE_PROMINENCE_DB = 3, 10.0

# Round values, not fitted. benchmarks/profile_outer_bands.py measures them on healthy clips and added tones.
#: The rise above all healthy segments at which a window reaches the threshold. A new sound extends to half of it.
_THRESHOLD_DB = 10.0
#: The least power of a fault, relative to the machine's. Weaker sound is as often the recorder's or the room's.
_MIN_TONE_POWER_DB, _MIN_NOISE_POWER_DB, _MIN_LOW_TONE_POWER_DB = -25.0, -15.0, -5.0
#: The power that prevents a verdict, for sound in a band that was not learned and for rumble, as from wind or handling.
_MIN_UNLEARNED_POWER_DB, _MIN_RUMBLE_POWER_DB = -3.0, 5.0
#: A band that was not learned is reported as omitted from this power.
_MIN_OMITTED_POWER_DB = -10.0


@dataclass(frozen=True)
class OuterSound:
    """A tone or a band of noise in one window that the healthy audio lacks.

    Attributes:
        excess_db: Its largest rise above the healthy range.
        power_db: Its power relative to the machine's.
        level: On the scale of `kinds.evidence`. Above 1 it makes the window abnormal or inconclusive.
        is_conclusive: False for rumble, and in a band that was not learned.
    """

    kind: FindingKind
    low_hz: float
    high_hz: float
    start_s: float
    end_s: float
    excess_db: float
    power_db: float
    level: float
    is_conclusive: bool

    def format_subject(self) -> str:
        """Return "tone at 9 kHz" or "noise between 9 kHz and 12 kHz"."""
        if self.kind == "tone":
            return f"tone at {format_hz((self.low_hz + self.high_hz) / 2)}"
        return f"noise {format_hz_range(self.low_hz, self.high_hz)}"


class OuterBaseline:
    """The wideband spectra of the healthy `segments`, for a profile whose features end at `max_frequency_hz`.

    Attributes:
        learned_hz: The highest frequency that all healthy segments hold.
    """

    def __init__(self, segments: Sequence[Segment], max_frequency_hz: float) -> None:
        top = count_bands(max_frequency_hz)
        self._inner_bands = slice(_LOW_GAIN_BANDS.start, top)
        self._gain_bands = _LOW_GAIN_BANDS, slice(count_bands(max_frequency_hz / 2), top)
        spectra_db = [segment.wideband_db for segment in segments if segment.fault is None]
        spectra_db = [spectrum_db for spectrum_db in spectra_db if len(spectrum_db) >= top]
        learned_count = min(map(len, spectra_db), default=top)
        self.learned_hz = float(BAND_EDGES_HZ[learned_count]) if learned_count > top else max_frequency_hz
        self._high_bands, self._unlearned_bands = slice(top, learned_count), slice(learned_count, len(BAND_CENTERS_HZ))
        self._spectra_db = np.full((len(spectra_db), len(BAND_CENTERS_HZ)), -np.inf, np.float32)
        for row, spectrum_db in zip(self._spectra_db, spectra_db, strict=True):
            row[: len(spectrum_db)] = spectrum_db
        self._references_db = self._compute_references_db(self._spectra_db.T)

    def find_sounds(self, spectrogram: WidebandSpectrogram) -> list[OuterSound]:
        """Return the new sounds of a window, by descending level."""
        healthy_range = self._build_range(spectrogram)
        sounds = [
            sound
            for region in (_LOW_BANDS, self._high_bands, self._unlearned_bands)
            for sound in self._search_region(spectrogram, healthy_range, region)
        ]
        return sorted(sounds, key=lambda sound: -sound.level)

    def has_unlearned_sound(self, spectrogram: WidebandSpectrogram) -> bool:
        """Return whether a notable part of a window's power lies above `learned_hz`."""
        power = spectrogram.power[:, self._unlearned_bands].sum(axis=1).mean()
        return self._to_relative_db(spectrogram, power) > _MIN_OMITTED_POWER_DB

    def extend_range(
        self, inner: HealthyRange, spectrogram: WidebandSpectrogram, max_frequency_hz: float
    ) -> HealthyRange:
        """Return `inner` with the learned outer bands of the same window, up to `max_frequency_hz`."""
        high_bands = slice(self._high_bands.start, min(self._high_bands.stop, count_bands(max_frequency_hz)))
        pairs = zip(astuple(inner), astuple(self._build_range(spectrogram)), strict=True)
        return HealthyRange(*(np.concatenate([outer[_LOW_BANDS], array, outer[high_bands]]) for array, outer in pairs))

    def _compute_references_db(self, spectra_db: np.ndarray) -> np.ndarray:
        """Return the levels of the low and the high gain bands, shape (2, ...), of spectra of shape (bands, ...)."""
        return np.array([compute_median(spectra_db[bands]) for bands in self._gain_bands])

    def _build_range(self, spectrogram: WidebandSpectrogram) -> HealthyRange:
        """Return a window's spectrum and the range of the healthy ones at its gain, in dBFS per Hz."""
        references_db = self._compute_references_db(spectrogram.sustained_db)
        low_gains_db, high_gains_db = (references_db[:, np.newaxis] - self._references_db)[..., np.newaxis]
        healthy_db = self._spectra_db + np.where(BAND_CENTERS_HZ < _MAX_LOW_GAIN_HZ, low_gains_db, high_gains_db)
        high_db = healthy_db.max(axis=0)[_SPEED_SHIFTED_BANDS].max(axis=0)
        # Where nothing was learned, the machine's own noise may continue at the level of the highest inner octave.
        high_db[self._unlearned_bands] = np.maximum(high_db[self._unlearned_bands], references_db[-1])
        return HealthyRange(BAND_CENTERS_HZ, spectrogram.sustained_db, healthy_db.min(axis=0), high_db)

    def _to_relative_db(self, spectrogram: WidebandSpectrogram, power: float) -> float:
        machine_power = spectrogram.power[:, self._inner_bands].sum(axis=1).mean()
        return float(np.diff(to_db(np.array([machine_power, power]), DENSITY_FLOOR))[0])

    def _search_region(
        self, spectrogram: WidebandSpectrogram, healthy_range: HealthyRange, region: slice
    ) -> Iterator[OuterSound]:
        spectrum_db, high_db = healthy_range.measured_db, healthy_range.high_db
        rise_db = spectrum_db - high_db
        for run in find_runs(rise_db[region] > _THRESHOLD_DB / 2):
            bands = slice(region.start + run.start, region.start + run.stop)
            peak = bands.start + int(spectrum_db[bands].argmax())
            sides = [peak - _TONE_DISTANCE_BANDS, min(peak + _TONE_DISTANCE_BANDS, len(high_db) - 1)]
            is_tone = spectrum_db[peak] - spectrum_db[sides].max() >= _MIN_TONE_PROMINENCE_DB
            if region is _LOW_BANDS:  # A microphone with more bass raises a healthy tone and its surroundings alike.
                is_tone &= rise_db[peak] - rise_db[sides].max() >= _MIN_TONE_PROMINENCE_DB
            power = 10 ** (spectrum_db[bands] / 10) @ BAND_WIDTHS_HZ[bands]
            power_db = self._to_relative_db(spectrogram, power)
            low_hz, high_hz = BAND_EDGES_HZ[[bands.start, bands.stop]].tolist()
            if is_tone:
                center_hz = spectrogram.compute_centroid_hz(slice(peak - 1, peak + 2))
                low_hz, high_hz = center_hz - BAND_WIDTHS_HZ[peak] / 2, center_hz + BAND_WIDTHS_HZ[peak] / 2
                bands = slice(max(peak - 1, bands.start), min(peak + 2, bands.stop))
            excess_db = healthy_range.measure_excess(low_hz, high_hz)[1]
            if region is _LOW_BANDS:
                min_power_db, is_conclusive = _MIN_LOW_TONE_POWER_DB if is_tone else _MIN_RUMBLE_POWER_DB, is_tone
            elif region is self._high_bands:
                min_power_db, is_conclusive = _MIN_TONE_POWER_DB if is_tone else _MIN_NOISE_POWER_DB, True
            else:
                min_power_db, is_conclusive = _MIN_UNLEARNED_POWER_DB, False
            level = 1 + (power_db - min_power_db) / _THRESHOLD_DB
            if region is not self._unlearned_bands:
                level = min(level, excess_db / _THRESHOLD_DB)
            frame_power = spectrogram.power[:, bands].sum(axis=1)
            times_s = spectrogram.times_s[frame_power >= min(power, frame_power.max()) / 4]
            span_s = times_s[0] - FRAME_S / 2, times_s[-1] + FRAME_S / 2
            kind: FindingKind = "tone" if is_tone else "broadband"
            yield OuterSound(kind, low_hz, high_hz, *span_s, excess_db, power_db, level, bool(is_conclusive))
