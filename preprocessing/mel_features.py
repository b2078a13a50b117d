"""The front end of the two-stage model: normalized mel spectrograms, and their images and descriptors.

Rendering, training and checking all use it. A normalized spectrogram has shape (frames, bands), in dB relative to its
own peak, quantized to the 256 levels that a PNG can store.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from humscope.core.config import MAX_FREQUENCY_HZ
from humscope.preprocessing.dsp import (
    HANN_MEAN_SQUARE,
    compute_mel_edges_hz,
    stream_power,
    stream_windows,
    to_db,
    to_mel,
)
from humscope.preprocessing.quality import AUDIBLE_DBFS, QUIET_DBFS

#: The side of the paper's input image, in pixels.
IMAGE_SIZE = 224
#: The default `top_db` of librosa's `power_to_db`.
MAX_RANGE_DB = 80.0
_LEVEL_COUNT = 256
#: A frame below `QUIET_DBFS` is kept if it is within this range of the loudest, as in a recording at a low gain.
_QUIET_RANGE_DB = 40.0
_USABLE_NYQUIST_FRACTION = 0.925  # MAX_FREQUENCY_HZ at a sample rate of 16 kHz. Resampling attenuates the rest.
#: The band that a sample rate of 8 kHz preserves.
NARROW_BAND_HZ = _USABLE_NYQUIST_FRACTION * 4000
#: An extrapolated spectrum starts at the mean level of this many bands, and falls as a washer's does.
_EDGE_BAND_COUNT, _EXTRAPOLATED_SLOPE_DB = 6, -0.3

DESCRIPTOR_SIZE = 384
#: The number of leading descriptors that hold the fine structure: the exact tones, which identify one machine.
FINE_DESCRIPTOR_SIZE = 128

# The design of the descriptors. The values are empirical, and stored models depend on them.
_BANDS_PER_GROUP = 8
_LOW_BAND_COUNT = 32  # These bands keep their full resolution in the spectral shape.
_SMOOTHING_RADIUS_BANDS = 4
_FLUX_LAG_FRAMES = 4  # n_fft / hop_length, so the compared frames do not overlap.
_FRAMES_PER_GROUP = 8
_MODULATION_EDGES = np.array([0, 2, 4, 8, 14, 22, 32])  # In bins of 0.67 Hz.
_MIN_PERIODICITY_BIN = 5
_MAGNITUDE_OFFSET_DB = 0.1  # Keeps the logarithm of a zero magnitude finite.
_CORRELATION_EPSILON = 0.01
_DESCRIPTOR_BATCH_SIZE = 8  # This many spectrograms fit in the CPU cache.


@dataclass(frozen=True)
class FrontEnd:
    """The settings of the mel spectrogram. The field names are stored in label_meta.json and in PNGs.

    Attributes:
        sample_rate: In Hz. The defaults of this and the next three fields are the paper's.
        n_fft: The frame length in samples.
        hop_length: The distance between frames in samples.
        n_mels: The number of bands.
        top_hz: The upper edge of the last band.
        window_frames: The frames per window. The default lasts 1.56 s.
    """

    sample_rate: int = 22_050
    n_fft: int = 2048
    hop_length: int = 512
    n_mels: int = 128
    top_hz: float = MAX_FREQUENCY_HZ
    window_frames: int = 64

    @property
    def window_samples(self) -> int:
        """The number of samples that one window spans."""
        return (self.window_frames - 1) * self.hop_length + self.n_fft

    @property
    def edges_hz(self) -> np.ndarray:
        """The corner frequencies of the bands, shape (n_mels + 2,)."""
        return compute_mel_edges_hz(self.n_mels, 0, self.top_hz)

    def is_covered_by(self, source_rate: int) -> bool:
        """Return whether the Nyquist frequency of `source_rate` reaches `top_hz`."""
        return source_rate / 2 >= self.top_hz


def compute_common_max_frequency_hz(source_rates: Iterable[int]) -> float:
    """Return the highest frequency that all `source_rates` preserve, so that bandwidth cannot leak the class."""
    return min([MAX_FREQUENCY_HZ, *(_USABLE_NYQUIST_FRACTION * rate / 2 for rate in source_rates)])


def stream_mel(blocks: Iterable[np.ndarray], front_end: FrontEnd) -> Iterator[np.ndarray]:
    """Yield mel power of shape (frames, bands) for consecutive `blocks` of samples at `front_end.sample_rate`."""
    for power in stream_power(blocks, n_fft=front_end.n_fft, hop=front_end.hop_length):
        yield to_mel(power, rate=front_end.sample_rate, n_mels=front_end.n_mels, high_hz=front_end.top_hz)


def stream_mel_spectrograms(
    blocks: Iterable[np.ndarray], front_end: FrontEnd, *, overlap: bool = True, narrow_band: bool = False
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the normalized spectrogram of each window, after removing the silent frames.

    Args:
        blocks: Consecutive arrays of shape (samples,), at `front_end.sample_rate`.
        front_end: Sets the window length. Audio of under half a window yields nothing.
        overlap: Overlap the windows by half.
        narrow_band: Apply `extrapolate_high_bands`.

    Yields:
        Batches of (start and end in seconds, shape (n, 2); spectrograms, shape (n, frames, bands)).
    """
    length = front_end.window_frames
    frames = _stream_audible_frames(stream_mel(blocks, front_end), front_end)
    for _, windows in stream_windows(frames, length=length, hop=length // 2 if overlap else length):
        if windows.shape[1] >= length // 2:
            bounds = windows[:, [0, -1], 0].astype(np.int64) * front_end.hop_length + [0, front_end.n_fft]
            mel_db = fill_window(windows[..., 1:], length)
            mel_db = extrapolate_high_bands(mel_db, front_end) if narrow_band else mel_db
            yield bounds / front_end.sample_rate, normalize_mel_spectrograms(mel_db)


def _stream_audible_frames(mel_blocks: Iterable[np.ndarray], front_end: FrontEnd) -> Iterator[np.ndarray]:
    """Yield arrays of shape (frames, 1 + bands): each frame's index in the recording, then its bands in dB."""
    edges = front_end.edges_hz
    mean_square_weights = ((edges[2:] - edges[:-2]) / (HANN_MEAN_SQUARE * front_end.n_fft**2)).astype(np.float32)
    offset = 0
    for mel in mel_blocks:
        levels_dbfs = to_db(mel @ mean_square_weights, floor=1e-20)
        threshold_dbfs = np.clip(levels_dbfs.max() - _QUIET_RANGE_DB, AUDIBLE_DBFS, QUIET_DBFS)
        indices = np.flatnonzero(levels_dbfs >= threshold_dbfs)
        yield np.column_stack([(indices + offset).astype(np.float32), to_db(mel[indices], floor=1e-20)])
        offset += len(mel)


def fill_window(mel: np.ndarray, frame_count: int) -> np.ndarray:
    """Extend a short spectrogram by reflection. Time scaling would make the duration a cue to the class.

    Args:
        mel: Shape (..., frames, bands), with at most `frame_count` frames.
        frame_count: The number of frames of the result.
    """
    pad_count = frame_count - mel.shape[-2]
    return np.pad(mel, [(0, 0)] * (mel.ndim - 2) + [(0, pad_count), (0, 0)], mode="symmetric") if pad_count else mel


def extrapolate_high_bands(mel_db: np.ndarray, front_end: FrontEnd) -> np.ndarray:
    """Replace the bands above `NARROW_BAND_HZ` by a smooth spectrum that fluctuates as the bands below do.

    Empty bands would stretch the range of the image, and their edge would look like a tone.

    Args:
        mel_db: Shape (..., frames, bands), which the result shares.
    """
    kept_db = mel_db[..., : np.count_nonzero(front_end.edges_hz[2:] <= NARROW_BAND_HZ)]
    missing_count = mel_db.shape[-1] - kept_db.shape[-1]
    mirrored_db = kept_db[..., : -missing_count - 1 : -1]
    edge_level_db = kept_db[..., -_EDGE_BAND_COUNT:].mean(axis=(-2, -1), keepdims=True)
    spectrum_db = edge_level_db + _EXTRAPOLATED_SLOPE_DB * np.arange(missing_count, dtype=np.float32)
    return np.concatenate([kept_db, mirrored_db - mirrored_db.mean(axis=-2, keepdims=True) + spectrum_db], axis=-1)


def normalize_mel_spectrograms(mel_db: np.ndarray) -> np.ndarray:
    """Return `mel_db`, of shape (..., frames, bands), relative to each peak and quantized to 256 levels."""
    relative_db = np.maximum(mel_db - mel_db.max(axis=(-2, -1), keepdims=True), -MAX_RANGE_DB)
    return from_levels(to_levels(relative_db), compute_range_db(relative_db))


def compute_range_db(spectrograms: np.ndarray) -> np.ndarray:
    """Return the dynamic range of each normalized spectrogram, shape (..., 1, 1)."""
    return np.maximum(-spectrograms.min(axis=(-2, -1), keepdims=True), 1e-3)


def to_levels(spectrograms: np.ndarray) -> np.ndarray:
    """Convert normalized spectrograms to uint8. As in librosa's `specshow`, each spans the whole colormap."""
    return np.rint((1 + spectrograms / compute_range_db(spectrograms)) * (_LEVEL_COUNT - 1)).astype(np.uint8)


def from_levels(levels: np.ndarray, range_db: np.ndarray) -> np.ndarray:
    """Invert `to_levels`, given `levels` of shape (..., frames, bands) and `range_db` of shape (..., 1, 1)."""
    return (levels / np.float32(_LEVEL_COUNT - 1) - 1) * range_db.astype(np.float32)


def to_level_maps(spectrograms: np.ndarray) -> np.ndarray:
    """Convert normalized spectrograms to colormap indices of shape (..., bands, frames), lowest band at the bottom."""
    return np.swapaxes(to_levels(spectrograms), -2, -1)[..., ::-1, :]


def to_pixels(spectrograms: np.ndarray) -> np.ndarray:
    """Return `to_level_maps`, enlarged to shape (..., 224, 224)."""
    frame_count, band_count = spectrograms.shape[-2:]
    rows, columns = compute_resize_indices(IMAGE_SIZE, band_count), compute_resize_indices(IMAGE_SIZE, frame_count)
    return to_level_maps(spectrograms).take(rows, axis=-2).take(columns, axis=-1)


def to_images(spectrograms: np.ndarray) -> np.ndarray:
    """Convert normalized spectrograms to the paper's input: RGB from 0 to 1, shape (..., 224, 224, 3)."""
    return (load_colormap() / np.float32(255)).take(to_pixels(spectrograms), axis=0)


def compute_resize_indices(new_size: int, old_size: int) -> np.ndarray:
    """Return the source index of each element of a nearest-neighbor resize, shape (new_size,)."""
    return ((np.arange(new_size) + 0.5) * old_size / new_size).astype(int)


@cache
def load_colormap() -> np.ndarray:
    """Return Matplotlib's magma colormap as uint8 RGB, shape (256, 3)."""
    from matplotlib import colormaps

    return colormaps["magma"](np.arange(_LEVEL_COUNT), bytes=True)[:, :3]


def compute_descriptors(spectrograms: np.ndarray) -> np.ndarray:
    """Summarize spectrograms by statistics that do not depend on when an event occurs in the window.

    A network needs far fewer clips to learn from these than from pixels.

    Args:
        spectrograms: Normalized, shape (n, 64, 128).

    Returns:
        Float32, shape (n, DESCRIPTOR_SIZE).
    """
    starts = range(0, len(spectrograms), _DESCRIPTOR_BATCH_SIZE)
    batches = [_compute_descriptor_batch(spectrograms[start : start + _DESCRIPTOR_BATCH_SIZE]) for start in starts]
    return np.concatenate([np.empty((0, DESCRIPTOR_SIZE), np.float32), *batches])


def _compute_descriptor_batch(spectrograms: np.ndarray) -> np.ndarray:
    spectrum = _average_frames(spectrograms)
    fine_structure = _compute_fine_structure(spectrum)
    spectral_shape = spectrum - spectrum.mean(axis=1, keepdims=True)

    deviation = spectrograms - spectrum[:, np.newaxis]
    envelopes = _pool_bands(deviation)
    envelope_std = np.sqrt(_average_frames(envelopes**2))
    residual = deviation - np.repeat(envelopes, _BANDS_PER_GROUP, axis=2)
    slow_residual = _build_pooling_matrix(residual.shape[1], _FRAMES_PER_GROUP).T @ residual
    flux = np.abs(residual[:, _FLUX_LAG_FRAMES:] - residual[:, :-_FLUX_LAG_FRAMES])
    magnitudes_db = [
        _pool_bands(np.abs(fine_structure)),  # Tonality.
        envelope_std,
        envelopes.max(axis=1),
        -envelopes.min(axis=1),
        _pool_bands(_average_frames(flux)),  # High for noise, low for a stationary tone.
        _pool_bands(np.sqrt(_average_frames(slow_residual**2))),  # High for gliding tones, as in speech.
    ]

    window_function = np.hanning(spectrograms.shape[1]).astype(np.float32)[:, np.newaxis]
    modulation = np.abs(np.fft.rfft(envelopes * window_function, axis=1))[:, 1:]
    modulation_sums = np.add.reduceat(modulation, _MODULATION_EDGES[:-1], axis=1)
    modulation_means = modulation_sums / np.diff(_MODULATION_EDGES)[:, np.newaxis]
    fast_modulation = np.log1p(modulation[:, _MIN_PERIODICITY_BIN:])
    periodicity = fast_modulation.max(axis=1) - _average_frames(fast_modulation)

    early, late = (_compute_fine_structure(_average_frames(half)) for half in np.split(spectrograms, 2, axis=1))
    tone_persistence = 2 * _pool_bands(early * late) / (_pool_bands(early**2 + late**2) + _CORRELATION_EPSILON)
    loudness = _pool_bands(envelopes, envelopes.shape[2])
    loudness_std = np.sqrt(_average_frames(loudness**2))
    loudness_correlation = _average_frames(envelopes * loudness) / (envelope_std * loudness_std + _CORRELATION_EPSILON)

    features = [
        fine_structure,
        spectral_shape[:, :_LOW_BAND_COUNT],
        _pool_bands(spectral_shape, 4),
        np.log(np.concatenate(magnitudes_db, axis=1) + _MAGNITUDE_OFFSET_DB),
        *np.moveaxis(_pool_bands(np.log1p(modulation_means), 2), 1, 0),
        periodicity,
        tone_persistence,
        loudness_correlation,
    ]
    return np.concatenate(features, axis=1, dtype=np.float32)


def _compute_fine_structure(spectrum: np.ndarray) -> np.ndarray:
    """Return each band's level relative to the mean of its neighborhood."""
    return spectrum - spectrum @ _build_smoothing_matrix(spectrum.shape[1])


def _average_frames(values: np.ndarray) -> np.ndarray:
    """Reduce (n, frames, bands) to (n, bands). A matrix product is several times faster than `mean`."""
    return _build_pooling_matrix(values.shape[1], values.shape[1])[:, 0] @ values


def _pool_bands(values: np.ndarray, width: int = _BANDS_PER_GROUP) -> np.ndarray:
    """Average each group of `width` elements of the last axis."""
    size = values.shape[-1]
    return (values.reshape(-1, size) @ _build_pooling_matrix(size, width)).reshape(*values.shape[:-1], size // width)


@cache
def _build_pooling_matrix(size: int, width: int) -> np.ndarray:
    return np.repeat(np.eye(size // width, dtype=np.float32), width, axis=0) / width


@cache
def _build_smoothing_matrix(size: int) -> np.ndarray:
    is_neighbor = np.abs(np.subtract.outer(np.arange(size), np.arange(size))) <= _SMOOTHING_RADIUS_BANDS
    return (is_neighbor / is_neighbor.sum(axis=0)).astype(np.float32)
