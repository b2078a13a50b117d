"""Chunks of multi-channel audio: their input limits, their conversion to float32, and their grouping into blocks."""

import sys
from collections.abc import Iterable, Iterator

import av
import numpy as np

from humscope.core.errors import AudioError
from humscope.core.filesystem import StrPath

#: (samples, sample rate in Hz). The samples are float32 with shape (channels, samples) and full scale at 1.
type AudioChunk = tuple[np.ndarray, int]

# Input limits. They bound the memory and the time that a corrupt header can demand.
MAX_CHANNELS = 32
MIN_SAMPLE_RATE = 4_000
MAX_SAMPLE_RATE = 384_000
MAX_DURATION_S = 48 * 3600


def check_layout(path: StrPath | None, *, channels: int, rate: float) -> None:
    """Check a channel count and a sample rate against the input limits.

    Args:
        path: The file or stream to name in the error, or None for an array.
        channels: The channel count.
        rate: The sample rate in Hz.

    Raises:
        AudioError: If either is out of range.
    """
    if channels > MAX_CHANNELS:
        raise AudioError(f"the audio has {channels} channels; the limit is {MAX_CHANNELS}.", path=path)
    if not MIN_SAMPLE_RATE <= rate <= MAX_SAMPLE_RATE:
        raise AudioError(
            f"the sample rate is {rate} Hz; it must be {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE} Hz.", path=path
        )


def check_duration(path: StrPath | None, duration_s: float) -> None:
    """Raise an `AudioError` about `path` if `duration_s` exceeds `MAX_DURATION_S`."""
    if duration_s > MAX_DURATION_S:
        raise AudioError(f"the audio is longer than the limit of {MAX_DURATION_S // 3600} hours. Split it.", path=path)


def convert_frame(frame: av.AudioFrame) -> AudioChunk:
    """Return PyAV's planar or interleaved `frame` as a chunk."""
    return to_float32(get_frame_samples(frame)), frame.sample_rate


def get_frame_samples(frame: av.AudioFrame) -> np.ndarray:
    """Return the samples of `frame` in the codec's dtype, shape (channels, samples)."""
    samples = frame.to_ndarray()
    return samples if frame.format.is_planar else samples.reshape(-1, frame.layout.nb_channels).T


def to_float32(samples: np.ndarray) -> np.ndarray:
    """Scale to a full scale of 1. Integers are PCM of their dtype's width."""
    if samples.dtype.kind == "f":
        with np.errstate(over="ignore"):  # The reader rejects the infinite samples.
            return samples.astype(np.float32, order="C", copy=False)
    half_range = 2.0 ** (8 * samples.dtype.itemsize - 1)
    scaled = np.multiply(samples, 1 / half_range, dtype=np.float32, order="C")
    return scaled - 1 if samples.dtype.kind == "u" else scaled


def regroup_chunks(
    chunks: Iterable[AudioChunk], block_s: float, *, exact: bool, max_samples: int = sys.maxsize
) -> Iterator[AudioChunk]:
    """Buffer `chunks` into blocks, and yield each block as soon as it is complete.

    The end of the input, or a change of the channel count, dtype or sample rate, ends a block early. None is empty.

    Args:
        chunks: Consecutive chunks of any length.
        block_s: The duration of a block in seconds.
        exact: Split chunks so that a block lasts exactly `block_s`. If False, a block ends with the chunk that
            reaches `block_s`.
        max_samples: Shortens the blocks that would hold more samples than this, summed over the channels.
    """
    pending: list[np.ndarray] = []
    pending_length = pending_rate = block_length = 0
    for samples, rate in chunks:
        if pending and (len(samples), samples.dtype, rate) != (len(pending[0]), pending[0].dtype, pending_rate):
            yield _drain_pending(pending), pending_rate
            pending_length = 0
        if not pending:
            pending_rate, block_length = rate, max(min(round(block_s * rate), max_samples // len(samples)), 1)
        while samples.shape[1]:
            split = block_length - pending_length if exact else samples.shape[1]
            pending.append(samples[:, :split])
            pending_length += pending[-1].shape[1]
            samples = samples[:, split:]
            if pending_length >= block_length:
                yield _drain_pending(pending), rate
                pending_length = 0
    if pending:
        yield _drain_pending(pending), pending_rate


def _drain_pending(pending: list[np.ndarray]) -> np.ndarray:
    """Join the chunks and empty the list, which releases them while the block is in use."""
    block = np.concatenate(pending, axis=1) if len(pending) > 1 else pending[0]
    pending.clear()
    return block
