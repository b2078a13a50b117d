"""Signal processing in NumPy: windowing, spectrograms and running statistics.

The spectrograms equal librosa's and the running statistics equal SciPy's. Importing either would slow every check.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

if TYPE_CHECKING:  # The reader imports this module.
    from humscope.preprocessing.audio import Recording

type WindowFunction = Literal["hann", "hamming"]

#: The mean square of a Hann window, which relates the power of a windowed frame to that of the signal.
HANN_MEAN_SQUARE = 3 / 8
# Slaney's mel scale is linear up to 1 kHz, which is 15 mel, and logarithmic above.
_KNEE_HZ, _KNEE_MEL, _LOG_STEP = 1000.0, 15.0, np.log(6.4) / 27
_FFT_BATCH_SAMPLES = 2**16  # Batches that fit in the CPU cache are three times faster.

# The resolution of the overview. It affects only plots.
_OVERVIEW_MAX_STEPS = 1200
_OVERVIEW_N_FFT, _OVERVIEW_HOP, _OVERVIEW_N_MELS = 1024, 256, 128


def stream_windows(
    blocks: Iterable[np.ndarray], *, length: int, hop: int, cover_end: bool = True
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Split a stream into windows along its first axis. The windows do not depend on the block boundaries.

    Args:
        blocks: Consecutive arrays of shape (steps, ...).
        length: The window length in steps.
        hop: The distance between window starts in steps, at most `length`.
        cover_end: Cover any remainder with a last window that ends with the stream. A stream shorter than `length`
            then yields one short window.

    Yields:
        Batches of (start indices of shape (n,), windows of shape (n, length, ...)).
    """
    buffer: np.ndarray | None = None
    offset = next_start = 0
    for block in blocks:
        buffer = block if buffer is None else np.concatenate([buffer, block])
        starts = np.arange(next_start, offset + len(buffer) - length + 1, hop)
        if len(starts):
            windows = sliding_window_view(buffer[next_start - offset :], length, axis=0)[::hop]
            yield starts, np.moveaxis(windows, -1, 1)
            next_start = int(starts[-1]) + hop
        consumed_count = max(len(buffer) - length, 0)
        buffer, offset = buffer[consumed_count:], offset + consumed_count
    if cover_end and buffer is not None and len(buffer) and (next_start == 0 or offset > next_start - hop):
        yield np.array([offset]), buffer[np.newaxis]


def repeat_to_length(samples: np.ndarray, length: int) -> np.ndarray:
    """Tile `samples` along the first axis to `length`. Zero padding would itself score as an anomaly."""
    return samples[np.arange(length) % len(samples)]


def compute_mel_edges_hz(n_mels: int, low_hz: float, high_hz: float) -> np.ndarray:
    """Return the corner frequencies of a Slaney mel filter bank.

    Args:
        n_mels: The number of bands.
        low_hz: The lower edge of the first band.
        high_hz: The upper edge of the last band.

    Returns:
        Shape (n_mels + 2,). Band i spans [i] to [i + 2] and peaks at [i + 1].
    """
    low_mel, high_mel = (
        hz * _KNEE_MEL / _KNEE_HZ if hz < _KNEE_HZ else _KNEE_MEL + np.log(hz / _KNEE_HZ) / _LOG_STEP
        for hz in (low_hz, high_hz)
    )
    mels = np.linspace(low_mel, high_mel, n_mels + 2)
    return _KNEE_HZ * np.where(mels < _KNEE_MEL, mels / _KNEE_MEL, np.exp(_LOG_STEP * (mels - _KNEE_MEL)))


@cache
def build_mel_bank(rate: int, n_fft: int, n_mels: int, low_hz: float, high_hz: float) -> np.ndarray:
    """Return triangular filters of equal area. The array is cached, so callers must not modify it.

    Args:
        rate: The sample rate in Hz.
        n_fft: The FFT length in samples.
        n_mels: The number of bands.
        low_hz: The lower edge of the first band.
        high_hz: The upper edge of the last band.

    Returns:
        Float32 weights of shape (bins, n_mels), without the bins above `high_hz`.
    """
    edges = compute_mel_edges_hz(n_mels, low_hz, high_hz)
    bins_hz = np.fft.rfftfreq(n_fft, 1 / rate)
    triangles = [
        np.interp(bins_hz[bins_hz <= high_hz], edges[band : band + 3], [0, 2 / (edges[band + 2] - edges[band]), 0])
        for band in range(n_mels)
    ]
    return np.stack(triangles, axis=1).astype(np.float32)


def compute_frame_power(frames: np.ndarray, window_function: WindowFunction = "hann") -> np.ndarray:
    """Return the power spectrum of each frame.

    Args:
        frames: Shape (..., frames, n_fft).
        window_function: Applied to each frame, in its periodic form.

    Returns:
        Shape (..., frames, n_fft // 2 + 1).
    """
    frame_count, n_fft = frames.shape[-2:]
    power = np.empty((*frames.shape[:-1], n_fft // 2 + 1), np.result_type(frames, np.float32))
    batch_size = max(_FFT_BATCH_SAMPLES // n_fft, 1)
    for start in range(0, frame_count, batch_size):
        batch = np.s_[..., start : start + batch_size, :]
        # NumPy stays in float32, at twice the speed, only with a normalized FFT. The scaled window undoes the factor.
        spectrum = np.fft.rfft(frames[batch] * _build_scaled_window(window_function, n_fft), norm="forward")
        np.add(spectrum.real**2, spectrum.imag**2, out=power[batch])
    return power


@cache
def _build_scaled_window(window_function: WindowFunction, length: int) -> np.ndarray:
    """Return the periodic window, multiplied by `length`."""
    build_symmetric = np.hanning if window_function == "hann" else np.hamming
    return (length * build_symmetric(length + 1)[:-1]).astype(np.float32)


def compute_power_spectrogram(
    samples: np.ndarray, *, n_fft: int, hop: int, window_function: WindowFunction = "hann"
) -> np.ndarray:
    """Return the power spectrogram, with centered frames and zero padding.

    Args:
        samples: Shape (..., samples).
        n_fft: The frame length in samples.
        hop: The distance between frames in samples.
        window_function: Applied to each frame.

    Returns:
        Shape (..., 1 + samples // hop, n_fft // 2 + 1).
    """
    padded = np.pad(samples, [(0, 0)] * (samples.ndim - 1) + [(n_fft // 2, n_fft // 2)])
    return compute_frame_power(sliding_window_view(padded, n_fft, axis=-1)[..., ::hop, :], window_function)


def stream_power(blocks: Iterable[np.ndarray], *, n_fft: int, hop: int) -> Iterator[np.ndarray]:
    """Yield the power spectrogram of a stream, from complete frames only: padding would add a click at each end.

    Args:
        blocks: Consecutive arrays of shape (samples,).
        n_fft: The frame length in samples.
        hop: The distance between frames in samples.

    Yields:
        Shape (frames, n_fft // 2 + 1).
    """
    for _, frames in stream_windows(blocks, length=n_fft, hop=hop, cover_end=False):
        yield compute_frame_power(frames)


def to_mel(power: np.ndarray, *, rate: int, n_mels: int, low_hz: float = 0.0, high_hz: float) -> np.ndarray:
    """Convert power spectra to mel band powers of shape (..., n_mels).

    Args:
        power: Shape (..., n_fft // 2 + 1).
        rate: The sample rate in Hz.
        n_mels: The number of bands.
        low_hz: The lower edge of the first band.
        high_hz: The upper edge of the last band.
    """
    bank = build_mel_bank(rate, 2 * (power.shape[-1] - 1), n_mels, low_hz, high_hz)
    return power[..., : len(bank)] @ bank


def to_db(power: np.ndarray, floor: float = 1e-10) -> np.ndarray:
    """Convert `power` to dB elementwise. Values below `floor`, a linear power, are raised to it."""
    return 10 * np.log10(np.maximum(power, floor))


def compute_overview(recording: "Recording") -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Compute a mel spectrogram of a complete recording for display, with a bounded number of steps.

    Args:
        recording: Its last read must have been complete, so that `stats` holds its duration.

    Returns:
        Band centers in Hz (bands,), step centers in s (steps,), the spectrogram in dB (bands, steps), and the mean
        spectrum in dB (bands,).
    """
    rate = recording.rate
    max_frequency_hz = min(rate, recording.source_rate) / 2
    frame_count = recording.stats.duration_s * rate / _OVERVIEW_HOP
    # Frames need not overlap once a step spans a whole FFT length.
    hop = _OVERVIEW_HOP if frame_count < _OVERVIEW_N_FFT // _OVERVIEW_HOP * _OVERVIEW_MAX_STEPS else _OVERVIEW_N_FFT
    frames_per_step = max(int(np.ceil(frame_count * _OVERVIEW_HOP / hop / _OVERVIEW_MAX_STEPS)), 1)
    mel_blocks = (
        to_mel(power, rate=rate, n_mels=_OVERVIEW_N_MELS, high_hz=max_frequency_hz)
        for power in stream_power(recording.stream_blocks(), n_fft=_OVERVIEW_N_FFT, hop=hop)
    )
    steps = [batch.mean(axis=1) for _, batch in stream_windows(mel_blocks, length=frames_per_step, hop=frames_per_step)]
    power = np.concatenate(steps or [np.zeros((1, _OVERVIEW_N_MELS))]).T
    times_s = ((np.arange(power.shape[1]) + 0.5) * frames_per_step * hop + (_OVERVIEW_N_FFT - hop) / 2) / rate
    centers_hz = compute_mel_edges_hz(_OVERVIEW_N_MELS, 0, max_frequency_hz)[1:-1]
    return centers_hz, times_s, to_db(power), to_db(power.mean(axis=1))


def compute_median(values: np.ndarray) -> np.ndarray:
    """Return the median along the first axis. For a few rows it is several times faster than `np.median`."""
    ordered = np.sort(values, axis=0)
    return (ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2


def compute_running_mean(values: np.ndarray, width: int) -> np.ndarray:
    """Return the centered moving average along the first axis, as float32.

    Args:
        values: Shape (steps,) or (steps, columns), which the result shares. Both ends are reflected.
        width: An odd number of steps.
    """
    if values.ndim > 1:  # A cumulative sum down columns is several times slower.
        return sliding_window_view(pad_reflect(values, width), len(values), axis=0).mean(axis=0, dtype=np.float32).T
    totals = np.cumsum(pad_reflect(values, width), axis=0, dtype=np.float64)
    totals[width:] = totals[width:] - totals[:-width]
    return (totals[width - 1 :] / width).astype(np.float32)


def compute_running_median(values: np.ndarray, width: int) -> np.ndarray:
    """Return the centered moving median along the first axis. The arguments are as for `compute_running_mean`."""
    return np.sort(sliding_window_view(pad_reflect(values, width), width, axis=0))[..., width // 2]


def compute_running_max(values: np.ndarray, width: int) -> np.ndarray:
    """Return the centered moving maximum along the first axis. The arguments are as for `compute_running_mean`."""
    maxima, covered_width = pad_reflect(values, width), 1
    while covered_width < width:
        shift = min(covered_width, width - covered_width)
        maxima, covered_width = np.maximum(maxima[shift:], maxima[:-shift]), covered_width + shift
    return maxima


def pad_reflect(values: np.ndarray, width: int) -> np.ndarray:
    """Return `values` with `width // 2` reflected steps added at each end of the first axis."""
    half = width // 2
    if half >= len(values):
        return np.pad(values, [(half, half)] + [(0, 0)] * (values.ndim - 1), mode="reflect")
    return np.concatenate([values[half:0:-1], values, values[-2 : -half - 2 : -1]])  # Much faster than `np.pad`.


def pool_bins(values: np.ndarray, width: int) -> np.ndarray:
    """Return the mean of each group of `width` elements of the last axis. An incomplete last group is dropped."""
    return values[..., : values.shape[-1] // width * width].reshape(*values.shape[:-1], -1, width).mean(axis=-1)


def find_runs(mask: np.ndarray) -> list[slice]:
    """Return the slices of consecutive True values in `mask`, of shape (n,)."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return [slice(int(start), int(stop)) for start, stop in edges.reshape(-1, 2)]
