"""Locates the audio that FFmpeg would miss in a file: after a stale length field, or in a second, appended file.

Each part is presented to FFmpeg as a well-formed file. Nothing is decoded here.
"""

import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import BinaryIO, Literal, override

#: Fewer bytes after the audio are padding or the remains of a tag. They hold at most 0.26 s of telephone audio.
_MIN_AUDIO_BYTES = 2048
#: The limit on the metadata before and after the audio. It leaves room for a cover image.
_MAX_METADATA_BYTES = 2**23
_MAX_CHUNK_COUNT = 1000
_SCAN_BYTES, _MAX_MATCH_BYTES = 2**20, 256
_ID3V1_BYTES, _ID3V2_HEADER_BYTES, _APE_FOOTER_BYTES = 128, 10, 32
_DS64_DATA_SIZE_OFFSET = 28
_AU_DATA_SIZE_OFFSET = 8

_CHUNK_ID = re.compile(rb"[\w ]{4}")
_TAG_ID = re.compile(rb"LIST|list|[iI][dD]3|TAG|APETAGEX|cue |bext|iXML|_PMX|smpl|JUNK|ANNO|NAME|COMT|MARK|info|free")
_ID3V2_HEADER = re.compile(rb"ID3[\2-\4]\0.[\0-\x7f]{4}", re.DOTALL)
_MPEG_FRAME, _ADTS_FRAME = re.compile(rb"\xff[\xe2-\xff]"), re.compile(rb"\xff[\xf0\xf1\xf8\xf9]")
_OGG_FIRST_PAGE = re.compile(rb"OggS\0\x02\0{8}")
#: The tag follows the frame's header and at most 34 bytes of checksum and side information.
_MP3_LENGTH_FRAME = re.compile(rb"\xff[\xe2-\xff].{2,36}(?:Xing|Info|VBRI)", re.DOTALL)
_FLV_HEADER = re.compile(rb"FLV\x01[\0-\x05]\0\0\0\x09\0{4}")
#: A block of version 4 with the sample index 0, a sample count other than 0, and the flag of the first channel.
_WAVPACK_FIRST_BLOCK = re.compile(
    rb"wvpk.{3}\0.\x04\0.{5}\0{4}(?!\0{4}).{5}[%b]" % re.escape(bytes(byte for byte in range(256) if byte & 8)),
    re.DOTALL,
)
#: Three sync bytes, in packets of 188 bytes or, from a camcorder, of 192.
_TRANSPORT_STREAM = re.compile(rb"G.{187}G.{187}G|.{4}G.{191}G.{191}G", re.DOTALL)
#: A packet that starts a program association table (0) or a program map table (2).
_TRANSPORT_TABLE = re.compile(
    rb"G[\x40-\x5f].[\x10-\x1f]\0(?P<table>[\0\2])\xb0(?P<length>.)(?P<program>..).\0\0", re.DOTALL
)


@dataclass(frozen=True)
class FilePart:
    """The bytes from `start` to `stop` of a file, preceded by `header` if the file's own is wrong."""

    start: int
    stop: int
    header: bytes = b""

    @property
    def size_bytes(self) -> int:
        return len(self.header) + self.stop - self.start


class PartReader(io.RawIOBase):
    """A read-only, seekable view of one part of the open `file`."""

    def __init__(self, file: BinaryIO, part: FilePart) -> None:
        self.name = file.name  # FFmpeg uses the suffix as a hint.
        self._file, self._part, self._position = file, part, 0

    @override
    def readable(self) -> bool:
        return True

    @override
    def seekable(self) -> bool:
        return True

    @override
    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = max(offset + (0, self._position, self._part.size_bytes)[whence], 0)
        return self._position

    @override
    def read(self, size: int = -1, /) -> bytes:
        part, remaining_bytes = self._part, max(self._part.size_bytes - self._position, 0)
        size = remaining_bytes if size < 0 else min(size, remaining_bytes)
        data = part.header[self._position : self._position + size]
        if len(data) < size:
            data += _read_at(self._file, part.start + self._position + len(data) - len(part.header), size - len(data))
        self._position += len(data)
        return data


@dataclass(frozen=True)
class _ChunkFormat:
    """A container that is a sequence of (id, size, content).

    Attributes:
        first_chunk_offset: The length of the file header.
        audio_prefix_bytes: The fields at the start of the audio chunk's content.
        size_includes_header: Whether a size counts the id and itself.
    """

    first_chunk_offset: int
    audio_id: bytes
    byte_order: Literal["little", "big"]
    id_bytes: int = 4
    size_bytes: int = 4
    alignment: int = 2
    audio_prefix_bytes: int = 0
    size_includes_header: bool = False

    def read_chunk(self, file: BinaryIO, offset: int) -> tuple[bytes, int, int]:
        """Return the id of the chunk at `offset`, and the start and the declared stop of its content."""
        header = _read_at(file, offset, self.id_bytes + self.size_bytes)
        start, size = offset + len(header), int.from_bytes(header[self.id_bytes :], self.byte_order)
        return header[:4], start, max((offset if self.size_includes_header else start) + size, start)

    def encode_size(self, content_bytes: int) -> bytes:
        """Return a size field. FFmpeg reads a WAV file to its end if the field is saturated."""
        size = content_bytes + (self.id_bytes + self.size_bytes) * self.size_includes_header
        return min(size, 256**self.size_bytes - 1).to_bytes(self.size_bytes, self.byte_order)


_WAV = _ChunkFormat(12, b"data", "little")
_FORMATS_BY_MAGIC = {
    b"RIFF": _WAV,
    b"RF64": _WAV,
    b"BW64": _WAV,
    b"RIFX": _ChunkFormat(12, b"data", "big"),
    b"FORM": _ChunkFormat(12, b"SSND", "big", audio_prefix_bytes=8),
    b"caff": _ChunkFormat(8, b"data", "big", size_bytes=8, alignment=1, audio_prefix_bytes=4),
    b"riff": _ChunkFormat(40, b"data", "little", id_bytes=16, size_bytes=8, alignment=8, size_includes_header=True),
}


def is_transport_stream(file: BinaryIO) -> bool:
    """Return whether `file` starts as an MPEG transport stream does."""
    return bool(_TRANSPORT_STREAM.match(_read_at(file, 0, _MIN_AUDIO_BYTES)))


def has_mp3_length_frame(file: BinaryIO, part: FilePart) -> bool:
    """Return whether `part` starts with an MP3 frame that declares its length. Otherwise FFmpeg estimates it."""
    tag_bytes = _measure_id3v2_tag(_read_at(file, part.start, _ID3V2_HEADER_BYTES))
    return bool(_MP3_LENGTH_FRAME.match(_read_at(file, part.start + tag_bytes, _MAX_MATCH_BYTES)))


def find_parts(file: BinaryIO, size_bytes: int) -> Iterator[FilePart]:
    """Yield the parts of `file` in order. A well-formed file, or one of another format, is a single part."""
    magic = _read_at(file, 0, 4)
    if magic in _FORMATS_BY_MAGIC:
        yield from _split_chunked_file(file, size_bytes)
        return
    if magic == b".snd" and _read_at(file, _AU_DATA_SIZE_OFFSET, 4) == bytes(4):
        header = _read_at(file, 0, _AU_DATA_SIZE_OFFSET) + b"\xff" * 4  # The value for an unknown size.
        yield FilePart(len(header), size_bytes, header)
        return
    starts: Iterator[int] = iter([])
    if magic == b"OggS":
        starts = _find_ogg_starts(file)
    elif pattern := {b"FLV\x01": _FLV_HEADER, b"wvpk": _WAVPACK_FIRST_BLOCK}.get(magic):
        starts = islice((offset for offset, _ in _scan_file(file, pattern)), 1, None)
    elif _read_at(file, 4, 4) == b"ftyp":
        starts = _find_mp4_starts(file, size_bytes)
    elif is_transport_stream(file):
        starts = _find_transport_stream_starts(file)
    elif magic.startswith(b"ID3") or _MPEG_FRAME.match(magic):
        starts, size_bytes = _find_mp3_starts(file), size_bytes - _measure_ape_tag(file, size_bytes)
    yield from (FilePart(start, stop) for start, stop in pairwise([0, *starts, size_bytes]))


def _split_chunked_file(file: BinaryIO, size_bytes: int) -> Iterator[FilePart]:
    start = 0
    while start < size_bytes:
        chunk_format = _FORMATS_BY_MAGIC[_read_at(file, start, 4)]
        if (bounds := _find_audio_chunk(file, chunk_format, start)) is None:
            yield FilePart(start, size_bytes)
            return
        audio_start, audio_stop = bounds
        metadata_stop = _skip_metadata(file, chunk_format, audio_stop, size_bytes)
        next_bytes = _read_at(file, metadata_stop, _MIN_AUDIO_BYTES) if metadata_stop < size_bytes else b""
        if next_bytes[:4] in _FORMATS_BY_MAGIC:
            yield FilePart(start, metadata_stop)
            start = metadata_stop
            continue
        has_more_audio = len(next_bytes) == _MIN_AUDIO_BYTES and not _TAG_ID.match(next_bytes)
        if audio_stop <= size_bytes and (metadata_stop > audio_stop or not has_more_audio):
            yield FilePart(start, size_bytes)
            if not has_more_audio:
                return
            body_start = metadata_stop
        else:
            body_start = audio_start
        body_stop = _find_trailing_metadata(file, chunk_format, body_start, size_bytes)
        header = _read_at(file, start, audio_start - start)
        yield FilePart(body_start, body_stop, _repair_header(header, chunk_format, body_stop - body_start))
        return


def _find_audio_chunk(file: BinaryIO, chunk_format: _ChunkFormat, file_start: int) -> tuple[int, int] | None:
    """Return the start and the declared stop of the audio, or None if it is not found."""
    offset = file_start + chunk_format.first_chunk_offset
    for _ in range(_MAX_CHUNK_COUNT):
        chunk_id, start, stop = chunk_format.read_chunk(file, offset)
        if chunk_id == chunk_format.audio_id:
            if _has_ds64_chunk(header := _read_at(file, file_start, _DS64_DATA_SIZE_OFFSET + 8)):
                stop = start + int.from_bytes(header[_DS64_DATA_SIZE_OFFSET:], "little")
            start += chunk_format.audio_prefix_bytes
            return start, max(start, stop)
        offset = stop + (start - stop) % chunk_format.alignment
        if not chunk_id or offset - file_start > _MAX_METADATA_BYTES:
            break
    return None


def _has_ds64_chunk(header: bytes) -> bool:
    """RF64 keeps its 64-bit sizes in this chunk."""
    return header[12:16] == b"ds64"


def _repair_header(header: bytes, chunk_format: _ChunkFormat, audio_bytes: int) -> bytes:
    """Return `header`, which ends where the audio starts, with the sizes for `audio_bytes` of audio."""
    repaired = bytearray(header)
    field_stop = len(header) - chunk_format.audio_prefix_bytes
    size_field = chunk_format.encode_size(chunk_format.audio_prefix_bytes + audio_bytes)
    repaired[field_stop - len(size_field) : field_stop] = size_field
    if _has_ds64_chunk(header):
        repaired[_DS64_DATA_SIZE_OFFSET : _DS64_DATA_SIZE_OFFSET + 8] = audio_bytes.to_bytes(8, "little")
    elif header.startswith(b"FORM"):
        repaired[4:8] = chunk_format.encode_size(len(header) - 8 + audio_bytes)
    return bytes(repaired)


def _skip_metadata(file: BinaryIO, chunk_format: _ChunkFormat, offset: int, size_bytes: int) -> int:
    """Return the end of the complete chunks and tags that start at `offset`, or just after its padding."""
    for _ in range(_MAX_CHUNK_COUNT):
        if offset >= size_bytes:
            break
        lookahead = _read_at(file, offset, chunk_format.alignment - 1)
        start = offset + len(lookahead) - len(lookahead.lstrip(b"\0"))
        head = _read_at(file, start, _ID3V2_HEADER_BYTES)
        if head[:4] in _FORMATS_BY_MAGIC:
            return start
        if head.startswith(b"APETAGEX") or (head.startswith(b"TAG") and start == size_bytes - _ID3V1_BYTES):
            return size_bytes
        if tag_bytes := _measure_id3v2_tag(head):
            stop = start + tag_bytes
        elif not _CHUNK_ID.match(head) or (stop := chunk_format.read_chunk(file, start)[2]) > size_bytes:
            break
        offset = stop
    return offset


def _find_trailing_metadata(file: BinaryIO, chunk_format: _ChunkFormat, start: int, size_bytes: int) -> int:
    """Return the offset after `start` from which only metadata follows, or `size_bytes`."""
    start = max(start, size_bytes - _MAX_METADATA_BYTES)
    for match in _TAG_ID.finditer(_read_at(file, start, _MAX_METADATA_BYTES)):
        offset = start + match.start()
        stop = _skip_metadata(file, chunk_format, offset, size_bytes)
        if stop > offset and 0 <= size_bytes - stop < chunk_format.alignment:
            return offset
    return size_bytes


def _measure_id3v2_tag(head: bytes) -> int:
    """Return the length in bytes of the ID3v2 tag that `head` starts, or 0."""
    if not _ID3V2_HEADER.match(head):
        return 0
    return _ID3V2_HEADER_BYTES + sum(byte << 7 * index for index, byte in enumerate(reversed(head[6:10])))


def _measure_ape_tag(file: BinaryIO, size_bytes: int) -> int:
    """Return the length in bytes of a trailing APE tag with whatever follows it, or 0."""
    tail = _read_at(file, max(size_bytes - _ID3V1_BYTES - _APE_FOOTER_BYTES, 0), _MAX_MATCH_BYTES)
    if (index := tail.rfind(b"APETAGEX")) < 0:
        return 0
    tag_bytes = len(tail) - index + int.from_bytes(tail[index + 12 : index + 16], "little")
    return tag_bytes if tag_bytes < size_bytes else 0


def _find_mp3_starts(file: BinaryIO) -> Iterator[int]:
    """Yield the offset of each ID3v2 tag that follows audio."""
    tag_stop = _measure_id3v2_tag(_read_at(file, 0, _ID3V2_HEADER_BYTES))
    if _ADTS_FRAME.match(_read_at(file, tag_stop, 2)):  # FFmpeg skips the tags within AAC itself.
        return
    for offset, match in _scan_file(file, _ID3V2_HEADER):
        if offset > tag_stop:
            yield offset
        tag_stop = max(tag_stop, offset + _measure_id3v2_tag(match[0]))


def _find_mp4_starts(file: BinaryIO, size_bytes: int) -> Iterator[int]:
    """Yield the offset of each further file type box at the top level."""
    offset = 0
    while offset < size_bytes and _CHUNK_ID.match(header := _read_at(file, offset, 16), 4):
        if offset and header[4:8] == b"ftyp":
            yield offset
        box_bytes = int.from_bytes(header[:4])
        # A size of 1 is followed by a 64-bit size, and a size of 0 extends to the end of the file.
        offset += (int.from_bytes(header[8:]) if box_bytes == 1 else box_bytes) or size_bytes


def _find_ogg_starts(file: BinaryIO) -> Iterator[int]:
    """Yield the offset of each link of a chain. The first pages of the tracks of one link are adjacent."""
    offsets = (offset for offset, _ in _scan_file(file, _OGG_FIRST_PAGE))
    return (offset for previous, offset in pairwise(offsets) if offset - previous > _MAX_MATCH_BYTES)


def _find_transport_stream_starts(file: BinaryIO) -> Iterator[int]:
    """Yield each offset at which a program's tracks or codecs change."""
    maps_by_program: dict[bytes, bytes] = {}
    association_offset = 0
    for offset, match in _scan_file(file, _TRANSPORT_TABLE):
        if match["table"] == b"\0":
            association_offset = offset
            continue
        program_map = match.string[match.end() : match.start("program") + match["length"][0] - 4]  # Without the CRC.
        if maps_by_program.setdefault(match["program"], program_map) != program_map and association_offset:
            yield association_offset
            maps_by_program, association_offset = {match["program"]: program_map}, 0


def _scan_file(file: BinaryIO, pattern: re.Pattern[bytes]) -> Iterator[tuple[int, re.Match[bytes]]]:
    """Yield each match with its offset, in constant memory."""
    offset = 0
    while data := _read_at(file, offset, _SCAN_BYTES + _MAX_MATCH_BYTES):
        yield from ((offset + match.start(), match) for match in pattern.finditer(data) if match.start() < _SCAN_BYTES)
        offset += _SCAN_BYTES


def _read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)
