"""Finds the cutoff that a resampler or a codec left in audio, above which the spectrum says nothing of the machine."""

import numpy as np

from humscope.preprocessing.dsp import compute_frame_power, compute_running_median, to_db

#: The resolution of the spectra that `find_cutoff_hz` takes.
BAND_WIDTH_HZ = 62.5
_MAX_FRAMES_PER_BLOCK = 48
_SMOOTHING_BANDS = 5  # Removes tones, and their images in the stopband.
_POWER_FLOOR = 1e-30

# Empirical: they find the filters of soxr, FFmpeg, SciPy, Opus, GSM and MP3, and nothing in the benchmarks' machines.
_MIN_CUTOFF_HZ = 1500
#: A filter attenuates by this much within this frequency ratio, and nothing above recovers.
_MIN_ATTENUATION_DB, _TRANSITION_RATIO = 30.0, 1.3
#: The passband ends where the spectrum starts to fall faster than this.
_KNEE_DB_PER_OCTAVE = 50.0
#: Relative to the end of the passband. A resampler reaches it at about the Nyquist frequency of the lower rate.
_CUTOFF_ATTENUATION_DB = 10.0
#: Every anti-aliasing filter attenuates above this fraction of the Nyquist frequency.
_MAX_STOPBAND_FRACTION = 0.92


class BandwidthEstimator:
    """Accumulates the mean log spectrum of a sample of one recording's frames. A click hardly affects it."""

    def __init__(self) -> None:
        self._total_db: np.ndarray | None = None
        self._frame_count = 0

    def add_block(self, samples: np.ndarray, rate: int) -> None:
        """Add mono `samples` at `rate` Hz, without digital silence."""
        n_fft = round(rate / BAND_WIDTH_HZ)
        frames = samples[: len(samples) // n_fft * n_fft].reshape(-1, n_fft)
        frames = frames[:: len(frames) // _MAX_FRAMES_PER_BLOCK + 1]
        total_db = to_db(compute_frame_power(frames), _POWER_FLOOR).sum(axis=0, dtype=np.float64)
        if self._total_db is not None:  # The lengths differ if the sample rate has changed.
            total_db = total_db[: len(self._total_db)] + self._total_db[: len(total_db)]
        self._total_db, self._frame_count = total_db, self._frame_count + len(frames)

    def find_cutoff_hz(self) -> float | None:
        """Return `find_cutoff_hz` of the audio so far."""
        if self._total_db is None or not self._frame_count:
            return None
        return find_cutoff_hz(self._total_db / self._frame_count)


def find_cutoff_hz(spectrum_db: np.ndarray) -> float | None:
    """Return the cutoff of a steep low-pass filter, or None if there is none.

    Args:
        spectrum_db: Shape (bands,), from 0 Hz to the Nyquist frequency in steps of `BAND_WIDTH_HZ`.
    """
    levels_db = compute_running_median(spectrum_db, _SMOOTHING_BANDS)
    max_above_db = np.maximum.accumulate(levels_db[::-1])[::-1]
    last_band = int(_MAX_STOPBAND_FRACTION * len(levels_db))
    bands = np.arange(round(_MIN_CUTOFF_HZ / BAND_WIDTH_HZ), last_band)
    stop_bands = np.minimum(np.round(_TRANSITION_RATIO * bands).astype(int), last_band)
    for stop_band in stop_bands[levels_db[bands] - max_above_db[stop_bands] >= _MIN_ATTENUATION_DB]:
        # Above a loud band of noise, the spectrum only returns to the level below that band.
        floor_db = np.sort(levels_db[:stop_band])[stop_band // 4]
        if floor_db - max_above_db[stop_band] >= _MIN_ATTENUATION_DB:
            candidates = np.arange(stop_band // 2, stop_band)
            knee = candidates[np.argmax(levels_db[candidates] + _KNEE_DB_PER_OCTAVE * np.log2(candidates))]
            edge = knee + np.argmax(levels_db[knee:] < levels_db[knee] - _CUTOFF_ATTENUATION_DB)
            return float(edge * BAND_WIDTH_HZ)
    return None
