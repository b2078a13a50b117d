"""Opens a file with PyAV, selects its audio track, and decodes all of its parts into one timeline."""

import os
import signal
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count, islice
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np

from humscope.core.errors import AudioError
from humscope.preprocessing.chunks import MAX_DURATION_S, AudioChunk, check_duration, check_layout, get_frame_samples
from humscope.preprocessing.file_parts import FilePart, PartReader, find_parts, has_mp3_length_frame
from humscope.preprocessing.packets import TrackDecoder, get_declared_duration_s

_CONTAINER_OPTIONS = {
    # No playlist formats: a file must never make FFmpeg open another file or a URL.
    "format_whitelist": "wav,w64,flac,wv,mp3,ogg,mov,matroska,aac,ac3,eac3,aiff,au,caf,asf,amr,avi,mpegts,mpeg,flv",
    # Probing 16-bit PCM for an embedded codec would take 20 times as long as reading a short clip.
    "max_probe_packets": "1",
    "fflags": "+fastseek",
}
#: The duration of a larger file is checked before the search for its parts, which may read all of it.
_MAX_UNCHECKED_BYTES = 2**25
_BLANK_TAIL_BYTES = 4096
_LOSS_CHUNK_SAMPLES = 2**16
#: A seek ends at the preceding index entry, which Matroska writes at least every 30 s.
_MAX_PACKETS_AFTER_SEEK = 2000
#: Among those packets, one has at most this multiple of the mean bit rate.
_MAX_BIT_RATE_RATIO = 4
_FORMATS_DECLARING_SAMPLE_COUNT = frozenset({"flac", "wv"})
#: SIGINT is deferred for this many frames at a time, which amortizes the replacement of its handler.
_UNINTERRUPTED_FRAME_COUNT = 16
_DAMAGED_DETAIL = "not audio, or damaged or incomplete."


class FileDecoder:
    """One pass over the default audio track of a file, or else over the first that can be decoded.

    Attributes:
        unreadable_s: The duration of the damaged audio so far.
        missing_s: The duration by which the parts so far are truncated. No chunk stands for it.
        track_count: The number of audio tracks.
        track_number: The track in use, counted from 1.
        is_lossy: Whether its codec is lossy.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.unreadable_s = self.missing_s = 0.0
        self.track_count = self.track_number = 0
        self.is_lossy = False

    def decode_chunks(self) -> Iterator[AudioChunk]:
        """Yield one chunk per codec frame, and zeros for the duration of damaged audio.

        The samples have the codec's dtype, because `to_float32` is much faster on a block than on its frames.

        Raises:
            AudioError: If the file is missing or unreadable, has no audio that can be decoded, or exceeds a limit.
        """
        layout, loss_s = None, 0.0
        with _open_file(self._path) as (file, size_bytes):
            for item in _iterate_uninterrupted(self._decode_parts(file, size_bytes)):
                if isinstance(item, float):
                    loss_s += item
                    continue
                if layout != (frame_layout := (item.layout.nb_channels, item.sample_rate)):
                    layout = frame_layout
                    check_layout(self._path, channels=layout[0], rate=layout[1])
                if loss_s:
                    yield from self._generate_loss(loss_s, *layout)
                    loss_s = 0.0
                yield get_frame_samples(item), layout[1]
        if layout:
            yield from self._generate_loss(loss_s, *layout)

    def _generate_loss(self, loss_s: float, channel_count: int, rate: int) -> Iterator[AudioChunk]:
        self.unreadable_s += loss_s
        check_duration(self._path, self.unreadable_s)
        for remaining_count in range(round(loss_s * rate), 0, -_LOSS_CHUNK_SAMPLES):
            yield np.zeros((channel_count, min(remaining_count, _LOSS_CHUNK_SAMPLES)), np.float32), rate

    def _decode_parts(self, file: BinaryIO, size_bytes: int) -> Iterator[av.AudioFrame | float]:
        """Yield as `TrackDecoder` does. A part that cannot be opened is a loss, at the bit rate of the others."""
        if size_bytes > _MAX_UNCHECKED_BYTES:
            self._check_declared_duration(file, FilePart(0, size_bytes))
        decoded_s, decoded_bytes, failed_bytes = 0.0, 0, 0
        first_error: Exception | None = None
        for part in find_parts(file, size_bytes):
            try:
                decoded_s += yield from self._decode_part(file, part)
                decoded_bytes += part.size_bytes
            except (av.FFmpegError, _NoTrackError) as error:
                first_error = first_error or error
                failed_bytes += part.size_bytes
            if failed_bytes and decoded_s:
                yield failed_bytes * decoded_s / decoded_bytes
                failed_bytes = 0
        if first_error and not decoded_s:
            raise first_error

    def _decode_part(self, file: BinaryIO, part: FilePart) -> Generator[av.AudioFrame | float, None, float]:
        """Decode the first track that has an intact frame, and return its duration in seconds."""
        reader = PartReader(file, part)
        reader.seek(-_BLANK_TAIL_BYTES, os.SEEK_END)
        has_blank_tail = not any(reader.read())
        for rank in count():
            with _open_part(file, part) as container:
                tracks = _rank_tracks(container, self._path)
                if rank == len(tracks):
                    break
                stream = tracks[rank]
                if rate := stream.codec_context.sample_rate:  # A transport stream may declare it only later.
                    check_layout(self._path, channels=stream.codec_context.channels, rate=rate)
                if get_declared_duration_s(container, stream) > MAX_DURATION_S:
                    self._check_declared_duration(file, part)
                decoder = TrackDecoder(container, stream, part.size_bytes, has_blank_tail=has_blank_tail)
                items, loss_s = decoder.decode_frames(), 0.0
                while isinstance(item := next(items, None), float):
                    loss_s += item
                if item is None:
                    continue
                self.is_lossy = not stream.codec_context.codec.lossless
                if len(container.streams.audio) > self.track_count:
                    self.track_count = len(container.streams.audio)
                    self.track_number = container.streams.audio.index(stream) + 1
                yield from chain([loss_s, item], items)
                if container.format.name in _FORMATS_DECLARING_SAMPLE_COUNT or has_mp3_length_frame(file, part):
                    self.missing_s += decoder.measure_missing_s()
                return decoder.elapsed_s
        raise _NoTrackError(_DAMAGED_DETAIL, path=self._path)

    def _check_declared_duration(self, file: BinaryIO, part: FilePart) -> None:
        """Refuse a part that declares more than `MAX_DURATION_S`, provided that it has a packet that late."""
        with suppress(av.FFmpegError, _NoTrackError), _open_part(file, part) as container:
            stream = _rank_tracks(container, self._path)[0]
            if stream.time_base and get_declared_duration_s(container, stream) > MAX_DURATION_S:
                start = stream.start_time or 0
                container.seek(start + int(MAX_DURATION_S / stream.time_base), stream=stream)
                for packet in islice(container.demux(stream), _MAX_PACKETS_AFTER_SEEK):
                    # An MP3's timestamps follow from its header, so the part must also be large enough.
                    max_duration = _MAX_BIT_RATE_RATIO * (packet.duration or 0) * part.size_bytes // max(packet.size, 1)
                    check_duration(self._path, float(min((packet.pts or 0) - start, max_duration) * stream.time_base))


class _NoTrackError(AudioError):
    """A part of a file has no audio track that can be decoded."""


def read_sample_rate(path: Path) -> int | None:
    """Return the sample rate in a file's header, or None if it is unreadable. Decoding the file reports the cause."""
    with (
        _defer_interrupt(),
        suppress(AudioError),
        _open_file(path) as (file, size_bytes),
        _open_part(file, FilePart(0, size_bytes)) as container,
    ):
        codec = _rank_tracks(container, path)[0].codec_context
        check_layout(path, channels=codec.channels, rate=codec.sample_rate)
        return int(codec.sample_rate)
    return None


@contextmanager
def _defer_interrupt() -> Iterator[None]:
    """Handle SIGINT after the block, because PyAV discards a `KeyboardInterrupt` within a method of `PartReader`."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    pending_signals = []
    signal.signal(signal.SIGINT, lambda number, _: pending_signals.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pending_signals:
            handler(signal.SIGINT, None)


def _iterate_uninterrupted[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, and defer SIGINT while they are produced."""
    while True:
        with _defer_interrupt():
            batch = list(islice(items, _UNINTERRUPTED_FRAME_COUNT))
        if not batch:
            return
        yield from batch


@contextmanager
def _open_file(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    """Yield the file and its size in bytes, and convert the errors of the block to `AudioError`."""
    try:
        if path.is_dir():
            raise AudioError("a directory, where one recording is needed.", path=path)
        if not path.is_file():
            raise AudioError("not a file, or may not be opened." if path.exists() else "no such file.", path=path)
        if not (size_bytes := path.stat().st_size):
            raise AudioError("the file is empty.", path=path)
        with path.open("rb") as file:
            yield file, size_bytes
    except av.FFmpegError as error:
        raise AudioError(_DAMAGED_DETAIL, path=path) from error
    except OSError as error:
        raise AudioError(f"could not be read ({error.strerror}).", path=path) from error


def _open_part(file: BinaryIO, part: FilePart) -> av.container.InputContainer:
    """Pass a file object, because FFmpeg parses a name with a colon as a URL."""
    return av.open(PartReader(file, part), "r", container_options=_CONTAINER_OPTIONS)


def _rank_tracks(container: av.container.InputContainer, path: Path) -> list[av.AudioStream]:
    """Return the audio tracks that have a decoder, the default track first."""
    if not container.streams.audio:
        raise _NoTrackError("has no audio stream.", path=path)
    if not (tracks := [stream for stream in container.streams.audio if stream.codec_context is not None]):
        raise _NoTrackError("its codec is not supported. Save it as WAV or FLAC.", path=path)
    return sorted(tracks, key=lambda stream: not stream.disposition & av.stream.Disposition.default)
