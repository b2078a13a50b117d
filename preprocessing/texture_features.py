"""The front end of the SqueezeNet: a 32×32 gammatone spectrogram of the intrinsic mode functions (IMFs) of a window.

The emd package finds and pads the extrema. The sifting loop is implemented here, with the same result as
`emd.sift.sift`, which spends half its time on logging, repeated extrema searches and splines beyond the window.
"""

import logging
import logging.config
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import override

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from humscope.core.clip import sample_evenly
from humscope.preprocessing.dsp import stream_windows
from humscope.preprocessing.quality import is_audible

# The paper's window length and image size.
TEXTURE_WINDOW_SAMPLES = 1024
TEXTURE_SIZE = 32
#: The gammatone frame length and hop, in samples. They give a window exactly 32 frames, so it needs no resizing.
FRAME_SAMPLES, HOP_SAMPLES = 256, 24
#: One extra band is computed and dropped, because resampling attenuates the top of the spectrum.
BAND_COUNT = TEXTURE_SIZE + 1
_N_FFT = 2 * FRAME_SAMPLES
_FLOOR_DB, _LEVELS_PER_DB = -60.0, 3.0  # A uint8 then spans -60 to +25 dB around the texture's mean.
_MAX_CANDIDATES_PER_WINDOW = 16  # Bounds the memory of `sample_windows`.

# emd's default stopping criteria. Its `energy_thresh` of 50 is in units of 20 log10 of the energy.
_CONVERGED_ENERGY_RATIO = 0.1
_MIN_RESIDUAL_ENERGY_RATIO = 10 ** (-50 / 20)
_MAX_SIFT_ITERATIONS = 1000
# Not in emd. Across digital silence its splines can overshoot to thousands of times the window's peak.
_MAX_RESIDUAL_PEAK_RATIO = 10


@dataclass(frozen=True)
class TextureSettings:
    """The settings of the texture. The field names are stored in label_meta.json.

    Attributes:
        sample_rate: In Hz.
        imfs: The number of IMFs to sum.
        low_hz: The center of the lowest gammatone band.
        windows_per_clip: Bounds the work for a recording of any duration.
    """

    sample_rate: int
    imfs: int = 6
    low_hz: float = 100.0
    windows_per_clip: int = 32


def compute_textures(blocks: Iterable[np.ndarray], settings: TextureSettings) -> tuple[np.ndarray, np.ndarray]:
    """Compute the textures of evenly spaced audible windows of a recording.

    Args:
        blocks: Consecutive arrays of shape (samples,), at `settings.sample_rate`.
        settings: Sets the filter bank and the number of windows.

    Returns:
        The start of each window in samples, shape (n,), and uint8 textures, shape (n, 32 bands, 32 frames).
    """
    starts, windows = sample_windows(blocks, limit=settings.windows_per_clip)
    return starts, _quantize_magnitudes(compute_imf_spectrograms(windows, settings))


def sample_windows(blocks: Iterable[np.ndarray], *, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Select evenly spaced audible windows, in one pass and constant memory.

    Args:
        blocks: Consecutive arrays of shape (samples,).
        limit: The maximum number of windows.

    Returns:
        The start of each window in samples, shape (n,), and the windows, shape (n, 1024).
    """
    starts, windows = np.empty(0, np.int64), np.empty((0, TEXTURE_WINDOW_SAMPLES), np.float32)
    audible_count, stride = 0, 1
    for batch_starts, batch in stream_windows(
        blocks, length=TEXTURE_WINDOW_SAMPLES, hop=TEXTURE_WINDOW_SAMPLES // 2, cover_end=False
    ):
        audible_indices = np.flatnonzero(is_audible(batch))
        indices = audible_indices[-audible_count % stride :: stride]
        audible_count += len(audible_indices)
        starts, windows = np.concatenate([starts, batch_starts[indices]]), np.concatenate([windows, batch[indices]])
        while len(starts) > _MAX_CANDIDATES_PER_WINDOW * limit:
            starts, windows, stride = starts[::2], windows[::2], 2 * stride
    selected = sample_evenly(range(len(starts)), limit)
    return starts[selected], windows[selected]


def compute_imf_spectrograms(windows: np.ndarray, settings: TextureSettings) -> np.ndarray:
    """Compute the gammatone spectrogram of each window's IMF sum.

    The result equals gammatone's `fft_gtgram`, which would design its filters again for every window.

    Args:
        windows: Shape (n, 1024).
        settings: Sets the filter bank and the number of IMFs.

    Returns:
        Magnitudes of shape (n, 32 bands, 32 frames), lowest band first.
    """
    sums = np.array([sum_imfs(window, count=settings.imfs) for window in windows]).reshape(-1, TEXTURE_WINDOW_SAMPLES)
    weights, window_function = _build_filters(settings.sample_rate, settings.low_hz)
    # The padding falls under the zeros of the window function, so it affects no frame.
    padded = np.pad(sums, [(0, 0), (FRAME_SAMPLES // 2, FRAME_SAMPLES // 2)])
    frames = sliding_window_view(padded, _N_FFT, axis=1)[:, : TEXTURE_SIZE * HOP_SAMPLES : HOP_SAMPLES]
    return weights @ np.abs(np.fft.rfft(frames * window_function)).swapaxes(1, 2) / _N_FFT


def compute_band_centers_hz(settings: TextureSettings) -> np.ndarray:
    """Return the center frequency of each row of a texture, shape (32,), lowest first."""
    from gammatone.filters import centre_freqs

    return centre_freqs(settings.sample_rate, BAND_COUNT, settings.low_hz)[::-1][:TEXTURE_SIZE]


@cache
def _build_filters(rate: int, low_hz: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the gammatone weights, shape (32, bins), and the zero-padded window function."""
    from gammatone.fftweight import fft_weights, specgram_window

    weights, _ = fft_weights(_N_FFT, rate, BAND_COUNT, 1, low_hz, rate / 2, _N_FFT // 2 + 1)
    return weights[:TEXTURE_SIZE], specgram_window(_N_FFT, FRAME_SAMPLES)


def _quantize_magnitudes(magnitudes: np.ndarray) -> np.ndarray:
    """Convert to uint8 in dB relative to each texture's mean, which makes it independent of the recording gain."""
    tiny = np.finfo(np.float64).tiny
    relative = magnitudes / np.maximum(magnitudes.mean(axis=(1, 2), keepdims=True), tiny)
    relative_db = 20 * np.log10(np.maximum(relative, tiny))
    return np.clip(np.rint((relative_db - _FLOOR_DB) * _LEVELS_PER_DB), 0, 255).astype(np.uint8)


def sum_imfs(window: np.ndarray, *, count: int) -> np.ndarray:
    """Return the sum of a window's first IMFs, which is the window without its slow trend.

    Args:
        window: Shape (samples,). One that has no IMF, such as a ramp or a step, is returned unchanged.
        count: The maximum number of IMFs.

    Returns:
        Float64, shape (samples,).
    """
    signal = residual = window.astype(np.float64)
    for _ in range(count):
        imf = _extract_imf(residual)
        if imf is None or np.abs(residual - imf).max() > _MAX_RESIDUAL_PEAK_RATIO * np.abs(signal).max():
            break
        residual = residual - imf
        if residual @ residual < _MIN_RESIDUAL_ENERGY_RATIO * (signal @ signal):
            break
    return signal if residual is signal else signal - residual


def _extract_imf(signal: np.ndarray) -> np.ndarray | None:
    imf = signal
    for _ in range(_MAX_SIFT_ITERATIONS):
        mean = _compute_mean_envelope(imf)
        if mean is None:
            break
        imf = imf - mean
        if mean @ mean < _CONVERGED_ENERGY_RATIO * (imf @ imf):
            break
    return None if imf is signal else imf


def _compute_mean_envelope(signal: np.ndarray) -> np.ndarray | None:
    from scipy.interpolate import splev, splrep

    try:
        extrema = import_emd().sift.get_padded_extrema(signal, mode="both")
        if extrema[0] is None:
            return None
        lower, upper = splrep(*extrema[:2]), splrep(*extrema[2:])
    except ValueError:  # Plateaus hide extrema, and the remaining ones cannot always be padded.
        return None
    positions = np.arange(len(signal), dtype=np.float64)
    return (splev(positions, lower) + splev(positions, upper)) / 2


class _NullLogConfigurator(logging.config.DictConfigurator):
    @override
    def configure(self) -> None:
        pass


@cache
def import_emd() -> ModuleType:
    """Import emd, which takes seconds, and leave the process's logging configuration intact.

    On import emd calls `logging.config.dictConfig`, which would disable every existing logger and close every handler.
    """
    original_class, logging.config.dictConfigClass = logging.config.dictConfigClass, _NullLogConfigurator
    try:
        import emd
    finally:
        logging.config.dictConfigClass = original_class
    logging.getLogger("emd").setLevel(logging.ERROR)
    return emd
