"""The interface of audio sources, which yield one block per reading, and the replay of a file."""

from collections.abc import Generator, Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, Protocol, override

import numpy as np
import soxr

from humscope.core.errors import AudioError
from humscope.preprocessing.chunks import MAX_CHANNELS, AudioChunk, regroup_chunks, to_float32
from humscope.preprocessing.decoding import FileDecoder

BLOCK_S = 10
#: A shorter block at the end of a file, such as a codec's padding, gets no reading.
MIN_TRAILING_BLOCK_S = 2
#: A file with more samples than `MAX_CHANNELS` have at this rate is resampled to it, which bounds a block to 41 MB.
_REDUCED_RATE = 32_000
_RESAMPLED_CHUNK_S = 0.1  # Longer than the latency of the resampler, so that no chunk is empty.


class AudioBlock(NamedTuple):
    """The audio of one reading.

    Attributes:
        samples: float32 of shape (channels, samples).
        rate: The sample rate in Hz.
        file: The last file that it came from, or None for a microphone or a stream.
    """

    samples: np.ndarray
    rate: int
    file: str | None = None

    @property
    def duration_s(self) -> float:
        return self.samples.shape[1] / self.rate


class AudioSource(Protocol):
    """A source of audio. Its `name` holds no credentials, so it can be printed and stored."""

    name: str

    def read_blocks(self) -> Generator[AudioBlock]:
        """Open a new connection, and yield its audio. Closing the generator closes the connection.

        Raises:
            AudioError: If the source fails or times out. The message holds no credentials.
        """


class FileReplay(AudioSource):
    """A file, read as fast as it can be scored."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path

    @override
    def read_blocks(self) -> Generator[AudioBlock]:
        blocks = split_into_blocks(decode_file(self._path), file=self.name)
        if (first_block := next(blocks, None)) is None:
            raise AudioError("holds no audio to replay.", path=self._path)
        yield first_block
        yield from (block for block in blocks if block.duration_s >= MIN_TRAILING_BLOCK_S)


def decode_file(path: Path) -> Iterator[AudioChunk]:
    """Yield the chunks of a file, at a sample rate that bounds the size of a block.

    Raises:
        AudioError: As `FileDecoder.decode_chunks` does.
    """
    chunks = ((to_float32(samples), rate) for samples, rate in FileDecoder(path).decode_chunks())
    for (channel_count, rate), group in groupby(chunks, key=lambda chunk: (len(chunk[0]), chunk[1])):
        if channel_count * rate <= MAX_CHANNELS * _REDUCED_RATE:
            yield from group
            continue
        resampler = soxr.ResampleStream(rate, _REDUCED_RATE, channel_count)
        for samples, _ in regroup_chunks(group, _RESAMPLED_CHUNK_S, exact=True):
            yield resampler.resample_chunk(np.ascontiguousarray(samples.T)).T, _REDUCED_RATE
        yield resampler.resample_chunk(np.empty((0, channel_count), np.float32), last=True).T, _REDUCED_RATE


def split_into_blocks(chunks: Iterable[AudioChunk], *, file: str | None = None) -> Iterator[AudioBlock]:
    """Yield blocks of `BLOCK_S` from `file`. One is shorter where `chunks` end or change their channels or rate."""
    for samples, rate in regroup_chunks(chunks, BLOCK_S, exact=True):
        yield AudioBlock(samples, rate, file)
