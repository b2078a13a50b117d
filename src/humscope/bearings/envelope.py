"""Envelope analysis: spectral whitening, selection of the most impulsive band, and that band's envelope spectrum."""

from dataclasses import dataclass

import numpy as np

from humscope.preprocessing.dsp import stream_windows, to_db

# Empirical; chosen with the recordings of benchmarks/bearings.py.
_WHITENING_WIDTH_HZ = 20.0
_WHITENING_REFERENCE_PERCENTILE = 90
_MIN_FLOOR_RATIO = 1e-5  # -50 dB: bands that a codec or a filter removed must not be amplified to the signal's level.
_MAX_WHITENED_POWER = 4  # 6 dB above the floor.
_MAX_BAND_DIVISIONS = 32
_KURTOSIS_SEGMENT_COUNT = 5
_ENVELOPE_CLIP_PERCENTILE = 99.5
_FLOOR_WIDTH_BINS = 64

_GAUSSIAN_POWER_MOMENT = 2  # E[p²] / E[p]² for the squared envelope p of Gaussian noise.


@dataclass(frozen=True)
class DemodulationBand:
    """A frequency band. Its spectral `kurtosis` is 0 for stationary noise, and grows with impulsiveness."""

    low_hz: float
    high_hz: float
    kurtosis: float


def compute_whitened_spectrum(samples: np.ndarray, *, rate: int) -> np.ndarray:
    """Flatten the spectrum and suppress its stationary tones, because two tones beat like an amplitude modulation.

    Args:
        samples: Shape (samples,), of even length.
        rate: The sample rate in Hz.

    Returns:
        The complex one-sided spectrum, shape (samples // 2 + 1,).
    """
    spectrum = np.fft.rfft(samples)
    power = np.abs(spectrum) ** 2
    floor = _estimate_floor(power, max(round(_WHITENING_WIDTH_HZ * len(samples) / rate), _FLOOR_WIDTH_BINS))
    floor = np.maximum(floor, _MIN_FLOOR_RATIO * np.percentile(floor, _WHITENING_REFERENCE_PERCENTILE))
    return spectrum / np.sqrt(np.maximum(floor, power / _MAX_WHITENED_POWER) + 1e-30)


def find_most_impulsive_band(spectrum: np.ndarray, *, rate: int, min_width_hz: float) -> DemodulationBand:
    """Return the maximum of a kurtogram over the full band, its halves, its quarters and so on, with 50% overlap.

    Args:
        spectrum: From `compute_whitened_spectrum`.
        rate: The sample rate in Hz.
        min_width_hz: The width below which bands are not subdivided.
    """
    bands = []
    divisions = 1
    while divisions == 1 or (rate / 2 / divisions >= min_width_hz and divisions <= _MAX_BAND_DIVISIONS):
        width_hz = rate / 2 / divisions
        for low_hz in np.arange(2 * divisions - 1) * width_hz / 2:
            power = _compute_squared_envelope(spectrum, rate, low_hz, low_hz + width_hz, oversampling=1)
            # Use the median over segments, so that a single transient cannot select the band.
            segments = np.array_split(power, _KURTOSIS_SEGMENT_COUNT)
            moment = np.median([np.mean(segment**2) / (segment.mean() ** 2 + 1e-60) for segment in segments])
            kurtosis = float(moment) - _GAUSSIAN_POWER_MOMENT
            bands.append(DemodulationBand(float(low_hz), float(low_hz + width_hz), kurtosis))
        divisions *= 2
    return max(bands, key=lambda band: band.kurtosis)


def compute_envelope_spectrum(
    spectrum: np.ndarray, band: DemodulationBand, *, rate: int, resolution_hz: float, max_frequency_hz: float
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the spectrum of a band's envelope by Welch's method.

    Args:
        spectrum: From `compute_whitened_spectrum`.
        band: The band to demodulate.
        rate: The sample rate in Hz.
        resolution_hz: The reciprocal of the frame duration. Zero padding puts the bins half as far apart.
        max_frequency_hz: The highest modulation frequency to return.

    Returns:
        Frequencies in Hz, and levels in dB above the local noise floor, both of shape (bins,).
    """
    power = _compute_squared_envelope(spectrum, rate, band.low_hz, band.high_hz, oversampling=2)
    envelope = np.sqrt(np.minimum(power, np.percentile(power, _ENVELOPE_CLIP_PERCENTILE)))
    envelope_rate = len(envelope) * rate / (2 * (len(spectrum) - 1))
    length = min(round(envelope_rate / resolution_hz), len(envelope))
    frames = np.concatenate([batch for _, batch in stream_windows([envelope], length=length, hop=length // 3)])
    windowed = (frames - frames.mean(axis=1, keepdims=True)) * np.hanning(length)
    mean_power = (np.abs(np.fft.rfft(windowed, 2 * length)) ** 2).mean(axis=0)
    frequencies_hz = np.fft.rfftfreq(2 * length, 1 / envelope_rate)
    is_in_range = frequencies_hz <= min(max_frequency_hz, band.high_hz - band.low_hz)
    mean_power = mean_power[is_in_range]
    return frequencies_hz[is_in_range], to_db(mean_power / (_estimate_floor(mean_power, _FLOOR_WIDTH_BINS) + 1e-60))


def _estimate_floor(power: np.ndarray, width: int) -> np.ndarray:
    """Interpolate linearly between the medians of half-overlapping windows of `width` bins."""
    batches = list(stream_windows([power], length=width, hop=width // 2))
    centers = np.concatenate([starts for starts, _ in batches]) + width / 2
    medians = np.concatenate([np.median(windows, axis=1) for _, windows in batches])
    return np.interp(np.arange(len(power)), centers, medians)


def _compute_squared_envelope(
    spectrum: np.ndarray, rate: int, low_hz: float, high_hz: float, *, oversampling: int
) -> np.ndarray:
    """Shift the band to baseband, and return its squared magnitude over time."""
    start, stop = (round(edge_hz / (rate / 2) * (len(spectrum) - 1)) for edge_hz in (low_hz, high_hz))
    return np.abs(np.fft.ifft(spectrum[start:stop], oversampling * 2 ** int(np.ceil(np.log2(stop - start))))) ** 2
