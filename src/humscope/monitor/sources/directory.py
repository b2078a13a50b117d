"""The source that polls a recorder's directory, and reads the audio of each file once, even while it grows."""

import logging
import os
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple, override

from humscope.core.errors import AudioError
from humscope.core.filesystem import find_files, get_natural_sort_key
from humscope.monitor.sources.base import (
    BLOCK_S,
    MIN_TRAILING_BLOCK_S,
    AudioBlock,
    AudioSource,
    decode_file,
    split_into_blocks,
)
from humscope.preprocessing.chunks import AudioChunk
from humscope.storage.history import DirectoryCursors

logger = logging.getLogger(__name__)

_MIN_POLL_INTERVAL_S = 0.5
#: A file that is unchanged for this long is complete.
_SETTLE_S = 2.0
#: Short files that arrive at most this far apart are joined. A continuous recorder delivers one within `BLOCK_S`.
_MAX_JOIN_GAP_S = 15
#: The age up to which files are read on the first start, and completed files are tracked in memory.
_LOOKBACK_NS = 3600 * 10**9
#: A scan or a repeated decode is followed by a pause this many times as long, which limits each to 0.5% of a core.
_THROTTLE_FACTOR = 200
#: The number of leading samples that distinguish a file that has grown from a new recording under the same name.
_PREFIX_SAMPLES = 256


@dataclass
class _TrackedFile:
    size_bytes: int
    arrival_time_ns: int
    # These two are of `time.monotonic`.
    change_time: float
    next_read_time: float
    prefix: bytes = b""
    consumed_samples: int = 0
    is_complete: bool = False


class _PartialBlock(NamedTuple):
    """The audio of short files that does not fill a block yet.

    Attributes:
        arrival_time_ns: That of its first file.
        is_remainder: Whether it is only the end of a file whose start is in the previous block.
    """

    block: AudioBlock
    arrival_time_ns: int
    is_remainder: bool = False


class RecorderDirectory(AudioSource):
    """Reads the audio files under `directory` in order of arrival, and joins those that are shorter than a block.

    Args:
        machine_name: Identifies the position in `cursors`.
        cursors: Reading resumes after the last completed file, or else starts with the files of the last hour.
        timeout_s: The time without new audio after which the source is lost.
        stop: Ends `read_blocks` when set.
    """

    def __init__(
        self, directory: Path, *, machine_name: str, cursors: DirectoryCursors, timeout_s: float, stop: threading.Event
    ) -> None:
        self.name = str(directory)
        self._directory, self._machine_name, self._cursors = directory.absolute(), machine_name, cursors
        self._timeout_s, self._stop = timeout_s, stop
        self._position_ns = cursors.get_position(machine_name, self._directory) or time.time_ns() - _LOOKBACK_NS
        self._cutoff_ns = self._position_ns
        self._files: dict[Path, _TrackedFile] = {}
        self._partial: _PartialBlock | None = None
        self._last_audio_time = 0.0

    @override
    def read_blocks(self) -> Generator[AudioBlock]:
        try:
            yield from self._poll_directory()
        except AudioError:
            yield from self._flush_partial_block()
            raise

    def _poll_directory(self) -> Iterator[AudioBlock]:
        self._last_audio_time = time.monotonic()
        while not self._stop.is_set():
            start_cpu_s, scan_time = time.thread_time(), time.monotonic()
            self._scan_directory(scan_time)
            pause_s = max(_MIN_POLL_INTERVAL_S, _THROTTLE_FACTOR * (time.thread_time() - start_cpu_s))
            for path, file in self._list_incomplete_files():
                is_settled = scan_time - file.change_time >= _SETTLE_S
                if is_settled or scan_time >= file.next_read_time:
                    yield from self._read_new_blocks(path, file, is_settled)
            idle_s = time.monotonic() - self._last_audio_time
            if idle_s > _MAX_JOIN_GAP_S:
                yield from self._flush_partial_block()
            if idle_s > self._timeout_s and not self._has_pending_data():
                raise AudioError(f"no new audio for {self._timeout_s:g} s.", path=self.name)
            self._stop.wait(pause_s)

    def _scan_directory(self, scan_time: float) -> None:
        if not self._directory.is_dir():
            raise AudioError("the directory no longer exists.", path=self.name)
        files = {}
        for path in find_files([self._directory], ordered=False):
            with suppress(OSError):  # Recorders delete their old files.
                if file := self._track_file(path, path.stat(), scan_time):
                    files[path] = file
        self._files = files

    def _track_file(self, path: Path, status: os.stat_result, scan_time: float) -> _TrackedFile | None:
        """Return the updated state of a file, or None if it was completed before the cutoff."""
        arrival_time_ns = status.st_ctime_ns  # A copy preserves st_mtime, and a recorder's clock may be wrong.
        file = self._files.get(path)
        if arrival_time_ns <= self._cutoff_ns and (file is None or file.is_complete):
            return None
        file = file or _TrackedFile(status.st_size, arrival_time_ns, scan_time, next_read_time=scan_time + BLOCK_S)
        if (status.st_size, arrival_time_ns) != (file.size_bytes, file.arrival_time_ns):
            if status.st_size < file.size_bytes:
                file.consumed_samples = 0
            file.size_bytes, file.arrival_time_ns = status.st_size, arrival_time_ns
            file.change_time, file.is_complete = scan_time, False
        return file

    def _list_incomplete_files(self) -> list[tuple[Path, _TrackedFile]]:
        files = ((path, file) for path, file in self._files.items() if not file.is_complete)
        return sorted(files, key=lambda item: (item[1].arrival_time_ns, get_natural_sort_key(str(item[0]))))

    def _has_pending_data(self) -> bool:
        """A growing file shows that the recorder is running, even in a format that is unreadable until complete."""
        return any(not file.is_complete and file.size_bytes for file in self._files.values())

    def _read_new_blocks(self, path: Path, file: _TrackedFile, is_settled: bool) -> Iterator[AudioBlock]:
        """Yield the unread blocks of a file. A partial block waits until the file has settled."""
        try:
            for block in split_into_blocks(_decode_new_chunks(path, file), file=str(path)):
                is_remainder = file.consumed_samples and block.duration_s < MIN_TRAILING_BLOCK_S
                if block.duration_s == BLOCK_S or (is_settled and not is_remainder):
                    is_short_file = not file.consumed_samples and block.duration_s < BLOCK_S
                    if not (is_short_file and self._can_join_block(block, file.arrival_time_ns)):
                        yield from self._flush_partial_block()
                    file.consumed_samples += block.samples.shape[1]
                    yield from self._join_block(block, file.arrival_time_ns) if is_short_file else [block]
                    self._last_audio_time = time.monotonic()
        except AudioError as error:
            if is_settled:
                logger.warning("Skipped %s", error)
        if is_settled:
            file.is_complete = True
            self._position_ns = max(self._position_ns, file.arrival_time_ns)
            self._cutoff_ns = max(self._cutoff_ns, self._position_ns - _LOOKBACK_NS)
            self._store_position()

    def _can_join_block(self, block: AudioBlock, arrival_time_ns: int) -> bool:
        if self._partial is None or arrival_time_ns - self._position_ns > _MAX_JOIN_GAP_S * 10**9:
            return False
        return (len(block.samples), block.rate) == (len(self._partial.block.samples), self._partial.block.rate)

    def _join_block(self, block: AudioBlock, arrival_time_ns: int) -> Iterator[AudioBlock]:
        """Append a short file to the partial block, and yield that if it is full. It is named after its last file."""
        if self._partial is None:
            self._partial = _PartialBlock(block, arrival_time_ns)
            return
        chunks = [(self._partial.block.samples, block.rate), (block.samples, block.rate)]
        joined, *remainders = split_into_blocks(chunks, file=block.file)
        if joined.duration_s < BLOCK_S:
            self._partial = _PartialBlock(joined, self._partial.arrival_time_ns)
        else:
            self._partial = _PartialBlock(remainders[0], arrival_time_ns, is_remainder=True) if remainders else None
            yield joined

    def _flush_partial_block(self) -> Iterator[AudioBlock]:
        if partial := self._partial:
            self._partial = None
            if not partial.is_remainder or partial.block.duration_s >= MIN_TRAILING_BLOCK_S:
                yield partial.block
            self._store_position()

    def _store_position(self) -> None:
        """The cursor stays before the files of the partial block, so that a restart reads them again."""
        position_ns = min(self._position_ns, self._partial.arrival_time_ns - 1) if self._partial else self._position_ns
        self._cursors.set_position(self._machine_name, self._directory, position_ns)


def _decode_new_chunks(path: Path, file: _TrackedFile) -> Iterator[AudioChunk]:
    """Decode a file from its start, skip the consumed samples, and schedule the next read."""
    start_cpu_s, chunks = time.thread_time(), decode_file(path)
    file.next_read_time = time.monotonic() + BLOCK_S
    if (first_chunk := next(chunks, None)) is None:
        return
    if (prefix := first_chunk[0][:, :_PREFIX_SAMPLES].tobytes()) != file.prefix:
        file.prefix, file.consumed_samples = prefix, 0
    skip_count = file.consumed_samples
    for samples, rate in chain([first_chunk], chunks):
        if 0 < skip_count <= samples.shape[1]:
            file.next_read_time += _THROTTLE_FACTOR * (time.thread_time() - start_cpu_s)
        if skip_count < samples.shape[1]:
            yield samples[:, skip_count:], rate
        skip_count = max(skip_count - samples.shape[1], 0)
