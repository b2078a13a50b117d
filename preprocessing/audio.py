"""Audio input: turns a file or an array into a stream of mono blocks at a requested sample rate.

Every `AudioError` raised here has the file in `path` (None for an array), and a `detail` that does not repeat it.
"""

import copy
import math
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Self

import numpy as np
import soxr

from humscope.core.errors import AudioError, UsageError
from humscope.core.filesystem import StrPath
from humscope.core.results import Omission
from humscope.preprocessing.bandwidth import BandwidthEstimator
from humscope.preprocessing.channels import ChannelSelector
from humscope.preprocessing.chunks import AudioChunk, check_duration, check_layout, regroup_chunks, to_float32
from humscope.preprocessing.decoding import FileDecoder
from humscope.preprocessing.dsp import find_runs
from humscope.preprocessing.quality import AudioStats
from humscope.preprocessing.silence import find_sound, remove_dc_offset

type AudioInput = StrPath | np.ndarray
#: Receives each block before it is resampled: its mono samples, its sample rate in Hz, and its start in seconds.
type BlockObserver = Callable[[np.ndarray, int, float], None]
#: Mono samples, and a mask that is False in digital silence, or None if there is none.
type _MaskedBlock = tuple[np.ndarray, np.ndarray | None]

_MAX_AMPLITUDE = 2.0**31  # Float files hold at most unscaled 32-bit PCM.
_BLOCK_S = 20
#: Summed over the channels: 32 MiB, which holds `_BLOCK_S` of 8 channels at 48 kHz.
_MAX_BLOCK_SAMPLES = 2**23
#: The priming and the padding of a codec add up to 0.26 s, for AAC at 8 kHz.
_MIN_REPORTED_SILENCE_S = 0.3


class Recording:
    """One channel of a file or an array, decoded lazily and in constant memory.

    Args:
        source: A path, or an array of shape (samples,), (samples, channels) or (channels, samples).
        rate: The output sample rate in Hz. None keeps the source's first.
        source_rate: The sample rate of an array, in Hz.
        channel: The index of the channel to read, which must exist. By default the loudest is selected.
        prefer_channel: The index of a channel to read if it exists and is not dead.

    Attributes:
        file: The path, or None for an array.
        stats: The statistics of the audio that the last `stream_blocks` or `read` covered, before resampling.
        source_rate: The source's sample rate in Hz, or the lowest so far if it changes. Like `channels`, it is known
            once a block has been read.
        channels: The source's channel count.
        channel: The index of the channel that the last block came from.

    Raises:
        UsageError: If an array has an unsupported dtype or shape, or no `source_rate`.
    """

    def __init__(
        self,
        source: AudioInput,
        *,
        rate: int | None = None,
        source_rate: int | None = None,
        channel: int | None = None,
        prefer_channel: int | None = None,
    ) -> None:
        self._source = _to_path(source) if isinstance(source, str | os.PathLike) else _to_channels_first(source)
        self.file = str(self._source) if isinstance(self._source, Path) else None
        if self.file is None and not source_rate:
            raise UsageError(f"An array of samples needs its sample_rate; got {source_rate}.")
        self.source_rate = self._first_rate = source_rate or 0
        self._rate = rate
        self._requested_channel = channel
        self._preferred_channel = prefer_channel
        self.channels = 0
        self._reset_state()

    @property
    def rate(self) -> int:
        """The output sample rate in Hz."""
        return self._rate or self._first_rate

    @property
    def bandwidth_hz(self) -> float:
        """The cutoff of a resampler or a codec in the audio that was last read, or else the Nyquist frequency."""
        return self._bandwidth.find_cutoff_hz() or self.source_rate / 2

    @property
    def omissions(self) -> list[Omission]:
        """What the last complete read left out."""
        omissions = []
        if unreadable_s := round(self.stats.unreadable_s, 3):
            text = f"{_format_seconds(unreadable_s)} of damaged audio could not be read"
            omissions.append(Omission("unreadable", text, unreadable_s))
        if self._decoder and (missing_s := round(self._decoder.missing_s, 3)):
            text = f"{_format_seconds(missing_s)} of audio is missing because the file is truncated"
            omissions.append(Omission("unreadable", text, missing_s))
        if (silence_s := round(self.stats.silence_s - unreadable_s, 3)) >= _MIN_REPORTED_SILENCE_S:
            omissions.append(
                Omission("silence", f"{_format_seconds(silence_s)} of digital silence was left out", silence_s)
            )
        if self._decoder and self._decoder.track_count > 1:
            text = f"only audio track {self._decoder.track_number} of {self._decoder.track_count} was used"
            omissions.append(Omission("track", text))
        if channel_text := self._selector.describe_omission():
            omissions.append(Omission("channel", channel_text))
        return omissions

    def copy_with_rate(self, rate: int) -> Self:
        """Return an independent reader of the same source and channel, with the output sample rate `rate`."""
        duplicate = copy.copy(self)
        duplicate._rate = rate
        return duplicate

    def stream_blocks(self, observer: BlockObserver | None = None) -> Iterator[np.ndarray]:
        """Yield the recording from its start, as float32 blocks of about 20 s, each without its DC offset.

        The blocks keep the source's timeline. Digital silence and corrupt packets are exactly 0.

        Args:
            observer: Is called with the audio of each block at the source's sample rate, before the block is yielded.

        Raises:
            AudioError: If the source cannot be decoded, exceeds a limit or lacks the requested channel.
        """
        return self._stream_blocks(0.0, None, observer)

    def read(
        self, start_s: float = 0.0, end_s: float | None = None, observer: BlockObserver | None = None
    ) -> np.ndarray:
        """Return an interval of the recording. Afterwards `stats` describes that interval only.

        Args:
            start_s: The start in seconds.
            end_s: The end in seconds, or None for the end of the recording.
            observer: As for `stream_blocks`. It receives all blocks up to `end_s`.

        Returns:
            Float32 samples at `rate`, shape (samples,). Empty if the interval lies outside the recording.

        Raises:
            AudioError: As `stream_blocks` does.
        """
        parts, offset = [np.empty(0, np.float32)], 0
        for block in self._stream_blocks(start_s, end_s, observer):
            interval = _to_block_slice(start_s, end_s, self.rate, offset)
            if len(part := block[interval]):  # An empty view would keep its whole block in memory.
                parts.append(part)
            offset += len(block)
            if end_s is not None and interval.stop <= len(block):
                break
        return np.concatenate(parts)

    def _reset_state(self) -> None:
        self.stats = AudioStats()
        self.channel: int | None = None
        self._decoder = FileDecoder(self._source) if isinstance(self._source, Path) else None
        self._selector = ChannelSelector(self._requested_channel, self._preferred_channel, path=self.file)
        self._bandwidth = BandwidthEstimator()
        self._position_s = 0.0

    def _stream_blocks(
        self, stats_start_s: float, stats_end_s: float | None, observer: BlockObserver | None
    ) -> Iterator[np.ndarray]:
        self._reset_state()
        for (channel, source_rate), group in groupby(self._stream_selected_channel(), key=lambda item: item[1:]):
            self.channel = channel
            self._first_rate = self._first_rate or source_rate
            self.source_rate = min(self.source_rate or source_rate, source_rate)
            chunks = regroup_chunks(((samples, rate) for samples, _, rate in group), _BLOCK_S, exact=False)
            blocks = (self._measure_block(raw[0], rate, stats_start_s, stats_end_s, observer) for raw, rate in chunks)
            yield from _resample_blocks(blocks, source_rate, self.rate)
        if self._decoder:
            self.stats.unreadable_s = self._decoder.unreadable_s

    def _stream_selected_channel(self) -> Iterator[tuple[np.ndarray, int, int]]:
        """Yield (samples of shape (1, samples), channel index, sample rate in Hz)."""
        for block, rate in self._stream_source_blocks():
            if not -_MAX_AMPLITUDE <= block.min() <= block.max() <= _MAX_AMPLITUDE:
                raise AudioError(
                    "the audio holds non-finite or out-of-range samples, so it is damaged.", path=self.file
                )
            self.channels, channel = len(block), self._selector.select_channel(block, rate)
            # Indexing with a list copies. A view would keep every channel in memory.
            yield block if len(block) == 1 else block[[channel]], channel, rate

    def _stream_source_blocks(self) -> Iterator[AudioChunk]:
        if isinstance(self._source, np.ndarray):
            self.channels, sample_count = self._source.shape
            check_layout(None, channels=self.channels, rate=self.source_rate)
            block_length = min(round(_BLOCK_S * self.source_rate), _MAX_BLOCK_SAMPLES // max(self.channels, 1))
            for start in range(0, sample_count, block_length):
                yield to_float32(self._source[:, start : start + block_length]), self.source_rate
        elif self._decoder:
            chunks = self._decoder.decode_chunks()
            for block, rate in regroup_chunks(chunks, _BLOCK_S, exact=False, max_samples=_MAX_BLOCK_SAMPLES):
                yield to_float32(block), rate

    def _measure_block(
        self, raw: np.ndarray, rate: int, start_s: float, end_s: float | None, observer: BlockObserver | None
    ) -> _MaskedBlock:
        """Add the part of `raw` from `start_s` to `end_s` to `stats`, and return all of it without its DC offset."""
        is_sound = find_sound(raw, rate)
        centered = remove_dc_offset(raw, is_sound)
        interval = _to_block_slice(start_s, end_s, rate, round(self._position_s * rate))
        if sample_count := len(raw[interval]):
            sound = raw[interval] if is_sound is None else raw[interval][is_sound[interval]]
            # A part is centered again, or the offset of the excluded samples would count as signal.
            centered_sound = centered if len(sound) == len(raw) else remove_dc_offset(sound)
            is_lossy = self._decoder is not None and self._decoder.is_lossy
            self.stats.add_block(sound, centered_sound, rate, silent_count=sample_count - len(sound), is_lossy=is_lossy)
            self._bandwidth.add_block(centered_sound, rate)
        if observer:
            observer(centered, rate, self._position_s)
        self._position_s += len(raw) / rate
        check_duration(self.file, self._position_s)
        return centered, is_sound


def _resample_blocks(blocks: Iterable[_MaskedBlock], source_rate: int, rate: int) -> Iterator[np.ndarray]:
    """Yield `blocks` at `rate`, without the ringing that the filter adds to their digital silence."""
    if rate == source_rate:
        yield from (samples for samples, _ in blocks)
        return
    resampler, ratio = soxr.ResampleStream(source_rate, rate, 1), rate / source_rate
    gaps: list[tuple[int, int]] = []  # Start and stop in output samples. The output lags the input.
    input_count = output_count = 0
    for samples, is_sound in chain(blocks, [(np.empty(0, np.float32), None)]):
        if is_sound is not None:
            gaps += [
                (math.floor((input_count + run.start) * ratio), math.ceil((input_count + run.stop) * ratio))
                for run in find_runs(~is_sound)
            ]
        output = resampler.resample_chunk(samples, last=not len(samples))
        for start, stop in gaps:
            output[max(start - output_count, 0) : stop - output_count] = 0
        input_count, output_count = input_count + len(samples), output_count + len(output)
        gaps = [(start, stop) for start, stop in gaps if stop > output_count]
        yield output


def _format_seconds(duration_s: float) -> str:
    return f"{duration_s:.0f} s" if duration_s >= 10 else f"{duration_s:.2g} s"


def _to_block_slice(start_s: float, end_s: float | None, rate: int, offset: int) -> slice:
    """Return the part of an interval that lies in the block that starts at sample `offset`."""
    return slice(
        max(round(start_s * rate) - offset, 0), None if end_s is None else max(round(end_s * rate) - offset, 0)
    )


def _to_path(source: StrPath) -> Path:
    """Expand only a leading "~/", because a file name may start with a tilde."""
    path = Path(source)
    return path.expanduser() if path.parts[:1] == ("~",) else path


def _to_channels_first(source: np.ndarray) -> np.ndarray:
    if isinstance(source, tuple):
        raise UsageError("source must be a path or an array; got a tuple. Pass the rate as sample_rate.")
    samples = np.asarray(source)
    if samples.dtype.kind not in "fiu" or samples.ndim not in (1, 2):
        raise UsageError(f"Samples must be numbers in 1 or 2 dimensions; got {samples.dtype} {samples.shape}.")
    if samples.dtype.kind != "f" and samples.dtype.itemsize == 8:
        raise UsageError(f"Samples of dtype {samples.dtype} have no known full scale. Pass floats, int16 or int32.")
    samples = np.atleast_2d(samples)
    return samples.T if 0 < samples.shape[1] < samples.shape[0] else samples
