"""Decodes the packets of one audio track, skips the damaged ones, and measures how much audio is missing."""

from collections.abc import Iterator

import av

from humscope.preprocessing.chunks import MAX_DURATION_S

#: The timestamps of these formats only count the frames that were found, so a loss shows in the byte offsets alone.
_FORMATS_WITHOUT_TIMESTAMPS = frozenset({"mp3", "aac", "ac3", "eac3", "amr"})
#: FFmpeg counts the trailing metadata of these formats as audio when it estimates their duration.
_FORMATS_WITH_ESTIMATED_DURATION = frozenset({"wav", "w64", "caf", "aiff"})
_FORMATS_STARTING_AT_ZERO = frozenset({"flac", "ogg"})
#: Their declared duration includes the timestamp of the first packet.
_FORMATS_DECLARING_END_TIME = frozenset({"ogg", "matroska,webm"})
#: The codec's setup data precedes the first packet, and is not a loss.
_MAX_HEADER_BYTES = 2**13
#: The fixed fields of an Ogg page and its longest segment table.
_MAX_PAGE_HEADER_BYTES = 27 + 255
#: A shorter loss at the end is a truncated frame, which lasts up to 0.13 s, or an inexact duration.
_MIN_TRAILING_LOSS_S = 0.2
#: A file that ends less than this before its declared duration lacks only its last frame or a codec's padding.
_MIN_MISSING_S = 0.5
#: The last intact packet and a part of the next, which may be larger.
_MAX_TRUNCATED_TAIL_PACKETS = 2.5
#: A shorter jump is a codec's padding or the jitter of timestamps, which is larger in a camera's video.
_MIN_LOSS_S, _MIN_VIDEO_LOSS_S = 0.1, 0.5
#: A jump is a loss only if the skipped bytes could hold this fraction of it. Otherwise two recordings were joined.
_MIN_SKIPPED_FRACTION = 0.25
#: The frames after a loss depend on the lost ones. MP3's bit reservoir spans 0.064 s at 64 kbit/s.
_RECOVERY_S = 0.07
_MIN_RATE_MEASUREMENT_S = 1.0
#: Below the lowest bit rate of AMR. It bounds the loss that a wrong header or timestamp can claim.
_MIN_BYTES_PER_S = 500
_MAX_DEMUX_ERRORS = 10_000  # A transport stream raises one for every 64 KiB of damage.


class TrackDecoder:
    """One pass over the audio track `stream` of `container`, whose length is `size_bytes`.

    If `has_blank_tail`, the file ends in zeros, which are preallocated space and not a loss.

    Attributes:
        elapsed_s: The duration up to the last intact packet.
    """

    def __init__(
        self, container: av.container.InputContainer, stream: av.AudioStream, size_bytes: int, *, has_blank_tail: bool
    ) -> None:
        self._container, self._stream = container, stream
        self._size_bytes = size_bytes
        self._can_measure_tail = not has_blank_tail and container.format.name not in _FORMATS_WITH_ESTIMATED_DURATION
        self._has_timestamps = container.format.name not in _FORMATS_WITHOUT_TIMESTAMPS
        self._min_loss_s = _MIN_VIDEO_LOSS_S if container.streams.video and self._has_timestamps else _MIN_LOSS_S
        self._declared_s = get_declared_duration_s(container, stream)
        self.elapsed_s = self._total_loss_s = self._trailing_loss_s = 0.0
        self._expected_time_s = 0.0 if container.format.name in _FORMATS_STARTING_AT_ZERO else None
        self._first_offset: int | None = None
        self._last_offset, self._last_size_bytes = _MAX_HEADER_BYTES, 0
        # Every packet of an Ogg page has the page's offset, so the page's own bytes must not count as skipped.
        self._has_pages, self._page_bytes = container.format.name == "ogg", 0
        # The longest distance between two packets since the last loss. Ogg's timestamps jump only a page later.
        self._skipped_s = 0.0
        if stream.codec_context.name == "flac":  # Otherwise a damaged frame decodes to noise at full scale.
            stream.codec_context.options = {"err_detect": "crccheck+explode"}

    def decode_frames(self) -> Iterator[av.AudioFrame | float]:
        """Yield each intact frame, and the duration in seconds of each loss.

        The packets on either side of a loss are part of it, because they often decode to a burst of noise.
        """
        held_frames: list[av.AudioFrame] = []
        time_base_s = float(self._stream.time_base or 0)
        is_plain_pcm = self._container.format.name == "wav" and self._stream.codec_context.name.startswith("pcm_")
        failed_s, failed_count, recovery_end_s = 0.0, 0, 0.0
        for packet in self._demux_packets():
            packet_s = (packet.duration or 0) * time_base_s
            try:
                frames = self._stream.decode(packet)
            except av.FFmpegError:
                failed_s, failed_count = failed_s + packet_s, failed_count + 1
                continue
            if is_plain_pcm:  # It cannot be damaged, and its many short packets make the tests below costly.
                self.elapsed_s += packet_s
                yield from frames
                continue
            if not packet.size:  # It flushes the decoder.
                held_frames += frames
                continue
            duration_s = _sum_durations_s(frames)
            time_s = self._expected_time_s if packet.pts is None else packet.pts * time_base_s
            jump_s = 0.0 if time_s is None or self._expected_time_s is None else time_s - self._expected_time_s
            loss_s = max(self._measure_loss_s(jump_s, packet.pos, packet.size), failed_s)
            self.elapsed_s += loss_s
            self._total_loss_s += loss_s
            self._last_size_bytes = packet.size
            if loss_s or failed_count:
                recovery_end_s = self.elapsed_s + _RECOVERY_S
            if self.elapsed_s < recovery_end_s:
                yield _sum_durations_s(held_frames) + loss_s + duration_s
                held_frames, failed_s, failed_count = [], 0.0, 0
            else:
                yield from held_frames
                held_frames = frames
            self.elapsed_s += duration_s
            # A packet of priming samples decodes to less than its duration.
            self._expected_time_s = None if time_s is None else time_s + max(duration_s, packet_s)
        loss_s = self._measure_trailing_loss_s()
        if loss_s or failed_count > 1:  # One failure is the last packet of a truncated file.
            self._trailing_loss_s = max(loss_s, failed_s)
            yield _sum_durations_s(held_frames) + self._trailing_loss_s
        else:
            yield from held_frames

    def measure_missing_s(self) -> float:
        """Return the declared duration that `decode_frames` yielded neither as frames nor as a loss, or 0.

        A smaller difference than the losses is the error of their estimate. One over `MAX_DURATION_S` is corrupt.
        """
        missing_s = self._declared_s - self.elapsed_s - self._trailing_loss_s
        return missing_s if max(_MIN_MISSING_S, self._total_loss_s) < missing_s < MAX_DURATION_S else 0.0

    def _demux_packets(self) -> Iterator[av.Packet[av.AudioStream]]:
        """Resume after an error of the demuxer, which then searches for the next packet."""
        for _ in range(_MAX_DEMUX_ERRORS):
            try:
                yield from self._container.demux(self._stream)
            except av.FFmpegError:
                continue
            return

    def _measure_trailing_loss_s(self) -> float:
        """Return the duration that is missing at the end, or at an unknown time: AAC's byte offsets omit the damage."""
        remaining_s = self._declared_s - self.elapsed_s
        if self._container.format.name in _FORMATS_DECLARING_END_TIME:
            remaining_s = min(remaining_s, self._declared_s - (self._expected_time_s or 0))
        if remaining_s < _MIN_TRAILING_LOSS_S or not self._can_measure_tail:
            return 0.0
        # A WavPack block lasts seconds, so the last intact one and a truncated one would pass for a long loss.
        is_truncated = self._size_bytes - self._last_offset < _MAX_TRUNCATED_TAIL_PACKETS * self._last_size_bytes
        if is_truncated and self._container.format.name == "wv":
            return 0.0
        loss_s = self._measure_loss_s(remaining_s, self._size_bytes)
        return loss_s if loss_s >= _MIN_TRAILING_LOSS_S else 0.0

    def _measure_loss_s(self, jump_s: float, offset: int | None, size_bytes: int = 0) -> float:
        """Return the duration that is missing before the next intact packet.

        Args:
            jump_s: By how much its timestamp is later than expected.
            offset: Its position in bytes, if known.
            size_bytes: Its length.
        """
        skipped_s = 0.0
        if offset is not None:
            if self._first_offset is not None and self.elapsed_s >= _MIN_RATE_MEASUREMENT_S:
                seconds_per_byte = self.elapsed_s / max(self._last_offset - self._first_offset, 1)
            else:
                seconds_per_byte = self._declared_s / self._size_bytes
            if self._first_offset is None:
                self._first_offset = offset
            if self._has_timestamps or offset > self._first_offset:
                skipped_bytes = offset - self._last_offset - self._page_bytes
                skipped_s = skipped_bytes * min(seconds_per_byte, 1 / _MIN_BYTES_PER_S)
            if self._has_pages:
                self._page_bytes = size_bytes + (
                    self._page_bytes if offset == self._last_offset else _MAX_PAGE_HEADER_BYTES
                )
            # A FLAC packet includes the damaged bytes that follow it.
            self._last_offset = offset if self._has_timestamps else offset + size_bytes
        if not self._has_timestamps:
            return skipped_s if skipped_s > _MIN_LOSS_S else 0.0
        self._skipped_s = max(self._skipped_s, skipped_s)
        if not self._min_loss_s < jump_s < self._skipped_s / _MIN_SKIPPED_FRACTION:
            return 0.0
        self._skipped_s = 0.0
        return jump_s


def get_declared_duration_s(container: av.container.InputContainer, stream: av.AudioStream) -> float:
    """Return the duration of `stream` according to the header, which may be wrong, or 0 if it has none."""
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0.0


def _sum_durations_s(frames: list[av.AudioFrame]) -> float:
    return sum([frame.samples / frame.sample_rate for frame in frames])
