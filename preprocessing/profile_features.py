"""The spectral features that a profile compares. All but `level_db` are invariant to the gain."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from humscope.core.config import MAX_FREQUENCY_HZ
from humscope.preprocessing.bandwidth import BAND_WIDTH_HZ, find_cutoff_hz
from humscope.preprocessing.dsp import (
    HANN_MEAN_SQUARE,
    build_mel_bank,
    compute_frame_power,
    compute_median,
    compute_running_mean,
    compute_running_median,
    pad_reflect,
    pool_bins,
    to_db,
)
from humscope.preprocessing.frame_statistics import compute_frame_statistics_db

SAMPLE_RATE = 16_000
MIN_FREQUENCY_HZ = 50.0
#: Coarse frames last 64 ms and have bins of 15.6 Hz. Fine frames last 256 ms and have bins of 3.9 Hz.
COARSE_N_FFT, FINE_N_FFT = 1024, 4096

_POWER_EPSILON = 1e-30

# The constants below are empirical, tuned on the sets of benchmarks/profile_accuracy.py other than MIMII's id 04.
_BAND_COUNT = 64
_COARSE_HOP = 256
_BACKGROUND_FRAMES = 15  # 0.24 s on each side of a frame.
_TRANSIENT_FRAME_FRACTION = 1 / 30
_TRANSIENT_FLOOR_FRACTION = 0.02  # Of the background power, for bands that have no transients.
_FLOOR_BINS = 11
_BLOCK_FRAMES = 9  # 1.2 s of fine frames.
_RESONANCE_SMOOTHING_BINS = 21
_RESONANCE_FLOOR_FRACTION = 0.3  # Of the mean spectrum.
SATURATION_DB = 2  # The scale of the tanh that compresses peaks and dips.
_NOISE_FLUX_DB = 1.0  # The flux of stationary noise in the widest band. An empty band has less.
_RECORDER_NOISE_FLOOR = 1e-6  # 60 dB below the mean density, the spectrum is the recorder's and not the machine's.
_CODEC_NOISE_FLOOR = 1e-4  # 40 dB below the mean density, lossy codecs add transients of their own.

# Detection of a low-pass cutoff. Empirical; benchmarks/profile_robustness.py measures it.
# Each cutoff needs a baseline of its own, so they are few.
_CUTOFFS_HZ = (3000.0, 3400.0, 4000.0, 4500.0, 5000.0, 5500.0, 6000.0, 6500.0)
_FLAT_PASSBAND_FRACTION = 0.9  # Of the cutoff. A filter attenuates by several dB above it.
_LOW_BAND_HZ = (200.0, 3000.0)
_STOPBAND_START_RATIO, _MAX_STOPBAND_START_HZ = 1.25, 7100
_MIN_STOPBAND_LOSS = 10.0  # 10 dB, from the healthy audio's stopband to the window's.

# A telephone channel also has a high-pass filter, of second order or more, at 300 Hz.
#: The band that such a channel leaves flat. The upper value is the highest limit of a channel sampled at 8 kHz.
TELEPHONE_BAND_HZ = (400.0, 4000.0)
_BASS_BAND_HZ, _BASS_REFERENCE_BAND_HZ = (50.0, 120.0), (300.0, 600.0)
_MIN_BASS_LOSS = 30.0  # 15 dB. A filter of second order attenuates the bass band by 22 dB.
_HIGH_PASS_TRANSITION_HZ = 50.0


@dataclass(frozen=True)
class WindowSpectra:
    """The power spectral densities of one window, from 0 Hz to the Nyquist frequency.

    Attributes:
        coarse_frames: Shape (frames, coarse bins).
        fine: The mean over time, shape (fine bins,).
        geometric: The geometric mean over time, which a brief sound hardly raises.
        sustained: The density that each fine bin reaches for a quarter of the window. A brief chirp does not raise it.
    """

    coarse_frames: np.ndarray
    fine: np.ndarray
    geometric: np.ndarray
    sustained: np.ndarray


@dataclass(frozen=True)
class SpectralFeatures:
    """The features of one window. Spectra are in dB relative to the window's mean density.

    Attributes:
        level_db: The power of the analyzed band, in dBFS.
        stationary_db: The mean log-mel spectrum, shape (bands,).
        transients_db: The power by which the most impulsive frames exceed their background, shape (bands,).
        fine_db: The mean spectrum, shape (fine bins,).
        log_spectrum_db: The mean of the frames in dB, shape (fine bins,).
        floor_db: `fine_db` without its peaks.
        sustained_floor_db: The sustained spectrum without its peaks, shape (fine bins,).
        peaks_db: The sustained spectrum relative to `sustained_floor_db`.
        fine_structure: The peaks and dips of `fine_db`, compressed to -1..1 so that one loud tone cannot dominate.
        resonance: The same for the most impulsive frames, shape (coarse bins,): the resonances that impacts excite.
        spectral_flux_db: The frame-to-frame level change, shape (bands,). Scraping and rattling raise it.
        frame_statistics_db: `compute_frame_statistics_db`, shape (2, coarse bins). Only the fault classifier reads it.
    """

    level_db: float
    stationary_db: np.ndarray
    transients_db: np.ndarray
    fine_db: np.ndarray
    log_spectrum_db: np.ndarray
    floor_db: np.ndarray
    sustained_floor_db: np.ndarray
    peaks_db: np.ndarray
    fine_structure: np.ndarray
    resonance: np.ndarray
    spectral_flux_db: np.ndarray
    frame_statistics_db: np.ndarray


def compute_power_density(samples: np.ndarray, *, n_fft: int, hop: int) -> np.ndarray:
    """Return the one-sided power per Hz of each complete Hann frame, shape (frames, n_fft // 2 + 1).

    Args:
        samples: Shape (samples,), at `SAMPLE_RATE`.
        n_fft: The frame length in samples.
        hop: The frame step in samples.
    """
    power = compute_frame_power(sliding_window_view(samples, n_fft)[::hop])
    power *= 2 / (HANN_MEAN_SQUARE * n_fft * SAMPLE_RATE)
    return power


def compute_fine_frames(samples: np.ndarray) -> np.ndarray:
    """Return `compute_power_density` of half-overlapping fine frames."""
    return compute_power_density(samples, n_fft=FINE_N_FFT, hop=FINE_N_FFT // 2)


def compute_spectra(samples: np.ndarray) -> WindowSpectra:
    """Return the spectra of one window of at least `FINE_N_FFT` mono samples at `SAMPLE_RATE`."""
    fine_frames = compute_fine_frames(samples)
    blocks = np.array_split(fine_frames, max(len(fine_frames) // _BLOCK_FRAMES, 1))
    sustained = np.sort(np.stack([block.mean(axis=0) for block in blocks]), axis=0)[-max(len(blocks) // 4, 1)]
    coarse_frames = compute_power_density(samples, n_fft=COARSE_N_FFT, hop=_COARSE_HOP)
    geometric = np.exp(np.log(fine_frames + _POWER_EPSILON).mean(axis=0))
    return WindowSpectra(coarse_frames, fine_frames.mean(axis=0), geometric, sustained)


def get_bin_range(low_hz: float, high_hz: float, n_fft: int) -> slice:
    """Return the bins of an `n_fft`-point FFT from `low_hz` to `high_hz`, inclusive."""
    return slice(round(low_hz * n_fft / SAMPLE_RATE), int(high_hz * n_fft / SAMPLE_RATE) + 1)


def compute_bin_frequencies_hz(max_frequency_hz: float, n_fft: int = FINE_N_FFT) -> np.ndarray:
    """Return the frequencies of the fine bins of `SpectralFeatures`, or with `COARSE_N_FFT` of its coarse bins."""
    return np.fft.rfftfreq(n_fft, 1 / SAMPLE_RATE)[get_bin_range(MIN_FREQUENCY_HZ, max_frequency_hz, n_fft)]


def compute_max_frequency_hz(source_rate: float) -> float:
    """Return the highest usable frequency of audio that was resampled from `source_rate`."""
    return min(MAX_FREQUENCY_HZ, MAX_FREQUENCY_HZ * source_rate / SAMPLE_RATE)


def compute_stopband_ratios(fine: np.ndarray) -> np.ndarray:
    """Return the density above each common codec cutoff relative to that of the low band, shape (cutoffs,).

    Args:
        fine: `WindowSpectra.fine`.
    """
    low_band = max(float(compute_median(fine[get_bin_range(*_LOW_BAND_HZ, FINE_N_FFT)])), _POWER_EPSILON)
    return np.array([compute_median(fine[_get_stopband(cutoff_hz)]) / low_band for cutoff_hz in _CUTOFFS_HZ])


def detect_cutoff_hz(fine: np.ndarray, get_healthy_stopband_ratios: Callable[[], np.ndarray]) -> float:
    """Return the frequency at which a codec or resampler low-passed the audio, or `MAX_FREQUENCY_HZ` if none did.

    Args:
        fine: `WindowSpectra.fine`.
        get_healthy_stopband_ratios: Returns `compute_stopband_ratios` of the healthy audio. The stopband must be
            far below them, or the steep edge is the machine's own or that of a new band of noise.
    """
    band_bins = round(BAND_WIDTH_HZ * FINE_N_FFT / SAMPLE_RATE)
    cutoff_hz = round_cutoff_hz(find_cutoff_hz(to_db(pool_bins(fine, band_bins), _POWER_EPSILON)) or MAX_FREQUENCY_HZ)
    if cutoff_hz == MAX_FREQUENCY_HZ:
        return cutoff_hz
    lost_stopbands = _MIN_STOPBAND_LOSS * compute_stopband_ratios(fine) < get_healthy_stopband_ratios()
    return cutoff_hz if lost_stopbands[_CUTOFFS_HZ.index(cutoff_hz)] else MAX_FREQUENCY_HZ


def round_cutoff_hz(cutoff_hz: float) -> float:
    """Return the highest frequency at which to compare audio that a filter cut off at `cutoff_hz`.

    Below the band of a telephone there is no limit, because such an edge is more often the machine's own.
    """
    if not _CUTOFFS_HZ[0] <= cutoff_hz < MAX_FREQUENCY_HZ:
        return MAX_FREQUENCY_HZ
    return max((hz for hz in _CUTOFFS_HZ if hz <= _FLAT_PASSBAND_FRACTION * cutoff_hz), default=_CUTOFFS_HZ[0])


def compute_bass_ratio(fine: np.ndarray) -> float:
    """Return the density that a telephone channel removes, relative to that just above it, in `WindowSpectra.fine`."""
    bass, reference = (
        float(compute_median(fine[get_bin_range(*band_hz, FINE_N_FFT)]))
        for band_hz in (_BASS_BAND_HZ, _BASS_REFERENCE_BAND_HZ)
    )
    return bass / max(reference, _POWER_EPSILON)


def has_lost_bass(fine: np.ndarray, healthy_bass_ratio: float) -> bool:
    """Return whether `WindowSpectra.fine` has far less bass than the healthy audio."""
    return _MIN_BASS_LOSS * compute_bass_ratio(fine) < healthy_bass_ratio


def remove_bass(samples: np.ndarray) -> np.ndarray:
    """Return `samples`, at `SAMPLE_RATE`, as float32 without the frequencies below `TELEPHONE_BAND_HZ`."""
    frequencies_hz = np.fft.rfftfreq(len(samples), 1 / SAMPLE_RATE)
    gains = np.clip((frequencies_hz - TELEPHONE_BAND_HZ[0]) / _HIGH_PASS_TRANSITION_HZ, 0, 1)
    return np.fft.irfft(np.fft.rfft(samples) * gains, len(samples)).astype(np.float32)


def _get_stopband(cutoff_hz: float) -> slice:
    return get_bin_range(min(_STOPBAND_START_RATIO * cutoff_hz, _MAX_STOPBAND_START_HZ), MAX_FREQUENCY_HZ, FINE_N_FFT)


@cache
def build_band_filters(max_frequency_hz: float) -> np.ndarray:
    """Return the mel filters that end below `max_frequency_hz`, shape (coarse bins, bands). Each sums to 1."""
    filters = build_mel_bank(SAMPLE_RATE, COARSE_N_FFT, _BAND_COUNT, MIN_FREQUENCY_HZ, MAX_FREQUENCY_HZ)
    bin_count = get_bin_range(MIN_FREQUENCY_HZ, max_frequency_hz, COARSE_N_FFT).stop
    filters = filters[:bin_count, ~filters[bin_count:].any(axis=0)]
    return filters / filters.sum(axis=0)


def compute_band_centers_hz(max_frequency_hz: float) -> np.ndarray:
    """Return the centroid of each filter of `build_band_filters`, shape (bands,)."""
    filters = build_band_filters(max_frequency_hz)
    return np.arange(len(filters)) @ filters * SAMPLE_RATE / COARSE_N_FFT


def extract_features(spectra: WindowSpectra, *, max_frequency_hz: float) -> SpectralFeatures:
    """Return the features of a window's band from `MIN_FREQUENCY_HZ` to `max_frequency_hz`."""
    filters = build_band_filters(max_frequency_hz)
    frames = spectra.coarse_frames[:, get_bin_range(MIN_FREQUENCY_HZ, max_frequency_hz, COARSE_N_FFT)]
    spectrum = frames.mean(axis=0)
    mean_density = max(float(spectrum.mean()), _POWER_EPSILON)
    band_power = spectra.coarse_frames[:, : len(filters)] @ filters / mean_density + _CODEC_NOISE_FLOOR
    band_power_db = to_db(band_power)
    transient_frames, transient_power = _find_transients(band_power)
    resonance = np.maximum(frames[transient_frames].mean(axis=0) - spectrum, 0) + _RESONANCE_FLOOR_FRACTION * spectrum
    resonance_db = to_db(resonance / mean_density + _CODEC_NOISE_FLOOR)
    resonance_floor_db = compute_running_mean(resonance_db, _RESONANCE_SMOOTHING_BINS)
    fine_bins = get_bin_range(MIN_FREQUENCY_HZ, max_frequency_hz, FINE_N_FFT)
    fine_db = to_db(spectra.fine[fine_bins] / mean_density + _RECORDER_NOISE_FLOOR)
    sustained_db = to_db(spectra.sustained[fine_bins] / mean_density + _RECORDER_NOISE_FLOOR)
    floor_db = compute_running_median(fine_db, _FLOOR_BINS)
    sustained_floor_db = compute_running_mean(compute_running_median(sustained_db, _FLOOR_BINS), _FLOOR_BINS)
    return SpectralFeatures(
        level_db=float(10 * np.log10(mean_density * (max_frequency_hz - MIN_FREQUENCY_HZ))),
        stationary_db=band_power_db.mean(axis=0),
        transients_db=to_db(transient_power),
        fine_db=fine_db,
        log_spectrum_db=to_db(spectra.geometric[fine_bins] / mean_density + _RECORDER_NOISE_FLOOR),
        floor_db=compute_running_mean(floor_db, _FLOOR_BINS),
        sustained_floor_db=sustained_floor_db,
        peaks_db=sustained_db - sustained_floor_db,
        fine_structure=np.tanh((fine_db - floor_db) / SATURATION_DB),
        resonance=np.tanh((resonance_db - resonance_floor_db) / SATURATION_DB),
        spectral_flux_db=2 * to_db(np.abs(np.diff(band_power_db[::2], axis=0)).mean(axis=0), _NOISE_FLUX_DB),
        frame_statistics_db=compute_frame_statistics_db(frames / mean_density),
    )


def _find_transients(band_power: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the most impulsive frames, and their mean power above the background in each band."""
    frame_count = len(band_power)
    means = compute_running_mean(pad_reflect(band_power, _BACKGROUND_FRAMES), _BACKGROUND_FRAMES)
    # The louder side is the background, so that the onset of a continuous noise is not a transient.
    background = np.maximum(means[:frame_count], means[-frame_count:])
    impulsiveness = np.square(np.log(np.maximum(band_power / background, 1))).mean(axis=1)
    indices = np.argsort(impulsiveness)[-int(np.ceil(frame_count * _TRANSIENT_FRAME_FRACTION)) :]
    # Subtracting the background makes the feature independent of the ambient noise level.
    excess = np.maximum(band_power[indices] - background[indices], 0)
    return indices, excess.mean(axis=0) + _TRANSIENT_FLOOR_FRACTION * background.mean(axis=0)
