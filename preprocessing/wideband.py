"""The spectrum from 4 Hz to 20 kHz, measured at the sample rate of the source before any resampling."""

from collections import deque
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from humscope.preprocessing.dsp import HANN_MEAN_SQUARE, compute_frame_power, to_db

#: Resolves a tone at 16 Hz. The frames do not overlap.
FRAME_S = 0.25
_BIN_WIDTH_HZ, _BIN_COUNT = 1 / FRAME_S, 5000
_BANDS_PER_OCTAVE = 48
#: The bands are single bins up to about 280 Hz. They are part of the stored format of a profile.
_EDGE_BINS = np.unique(np.round(_BIN_COUNT / 2 ** (np.arange(600) / _BANDS_PER_OCTAVE)).astype(int))
BAND_EDGES_HZ = (_EDGE_BINS - 0.5) * _BIN_WIDTH_HZ
BAND_WIDTHS_HZ = np.diff(BAND_EDGES_HZ)
BAND_CENTERS_HZ = BAND_EDGES_HZ[:-1] + BAND_WIDTHS_HZ / 2

#: Of the Nyquist frequency or a codec's cutoff, as 7.4 kHz is of 8 kHz. A filter attenuates what lies above.
PASSBAND_FRACTION = 0.925

#: A sound must last for 30% of a window, which a door slam or a bump of the microphone does not.
_SUSTAINED_QUANTILE = 0.7
#: Exceeds the lead of the reader over the window that is being scored: two blocks of 20 s, and two windows.
_HISTORY_S = 90
#: Above the highest octave of the passband. Ten times its density is not what a filter lets through.
_MIN_PEAK_DB = 10
#: Far below the density of 24-bit quantization noise. It only keeps logarithms and quotients finite.
DENSITY_FLOOR = 1e-20


@dataclass(frozen=True)
class WidebandSpectrogram:
    """The frames of one window. Bands above the Nyquist frequency have no power.

    Attributes:
        times_s: The centers of the frames, shape (frames,).
        power: The power of each band, shape (frames, bands).
        moments: The same with each bin weighted by its frequency in Hz.
    """

    times_s: np.ndarray
    power: np.ndarray
    moments: np.ndarray

    @cached_property
    def sustained_db(self) -> np.ndarray:
        """The density that each band reaches for 30% of the time, in dBFS per Hz, shape (bands,)."""
        power = np.sort(self.power, axis=0)[int(_SUSTAINED_QUANTILE * len(self.power))]
        return to_db(power / BAND_WIDTHS_HZ, DENSITY_FLOOR).astype(np.float32)

    def compute_centroid_hz(self, bands: slice) -> float:
        """Return the power-weighted mean frequency of `bands`, which must have some power."""
        return float(self.moments[:, bands].sum() / self.power[:, bands].sum())


class WidebandMeter:
    """Retains the frames of the latest 90 s of sound in a stream."""

    def __init__(self) -> None:
        self._frames: deque[tuple[float, np.ndarray, np.ndarray]] = deque(maxlen=round(_HISTORY_S / FRAME_S))

    def add_block(self, samples: np.ndarray, rate: int, start_s: float) -> None:
        """Add mono `samples` at `rate` Hz that begin at `start_s`. Frames of digital silence are skipped."""
        n_fft = round(FRAME_S * rate)
        frames = samples[: len(samples) // n_fft * n_fft].reshape(-1, n_fft)
        indices = np.flatnonzero(frames.any(axis=1))
        bin_power = compute_frame_power(frames)[indices, :_BIN_COUNT] * np.float32(2 / (HANN_MEAN_SQUARE * n_fft**2))
        bin_moments = bin_power * np.arange(bin_power.shape[1], dtype=np.float32) * np.float32(rate / n_fft)
        start_bins = _EDGE_BINS[bin_power.shape[1] > _EDGE_BINS]
        padding = (0, 0), (0, len(BAND_CENTERS_HZ) - len(start_bins))
        power, moments = (
            np.pad(np.add.reduceat(values, start_bins, 1), padding) for values in (bin_power, bin_moments)
        )
        self._frames.extend(zip((start_s + (indices + 0.5) * n_fft / rate).tolist(), power, moments, strict=True))

    def get_spectrogram(self, start_s: float, end_s: float) -> WidebandSpectrogram | None:
        """Return the retained frames whose centers lie from `start_s` to `end_s`, or None if there are none."""
        frames = [frame for frame in self._frames if start_s <= frame[0] <= end_s]
        return WidebandSpectrogram(*map(np.array, zip(*frames, strict=True))) if frames else None

    def compute_spectrum_db(self, start_s: float, end_s: float, max_frequency_hz: float) -> np.ndarray:
        """Return an interval's `sustained_db` up to `max_frequency_hz`, or up to the last peak above that.

        A loud tone can lie in the transition band of a filter, and can be mistaken for the edge of one.
        """
        spectrogram = self.get_spectrogram(start_s, end_s)
        spectrum_db = (
            spectrogram.sustained_db
            if spectrogram
            else to_db(np.zeros_like(BAND_CENTERS_HZ, np.float32), DENSITY_FLOOR)
        )
        band_count = count_bands(max_frequency_hz)
        floor_db = np.median(spectrum_db[count_bands(max_frequency_hz / 2) : band_count])
        peak_bands = np.flatnonzero(spectrum_db > floor_db + _MIN_PEAK_DB)
        return spectrum_db[: max(band_count, peak_bands.max(initial=0) + 1)]


def count_bands(max_frequency_hz: float) -> int:
    """Return the number of bands whose centers lie below `max_frequency_hz`."""
    return int(BAND_CENTERS_HZ.searchsorted(max_frequency_hz))
