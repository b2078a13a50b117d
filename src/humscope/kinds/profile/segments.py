"""Reads recordings into the segments of up to 10 s that a profile stores, each healthy or a taught fault."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np

from humscope.core.clip import Role, infer_role, sample_evenly
from humscope.core.console import track_progress
from humscope.core.errors import DataError, UsageError
from humscope.core.filesystem import list_recordings
from humscope.core.formatting import format_list
from humscope.preprocessing.audio import AudioInput, Recording
from humscope.preprocessing.duplicates import LANDMARK_FRAME_S, AudioSignature, compute_landmarks, find_links
from humscope.preprocessing.fingerprint import compute_fingerprint
from humscope.preprocessing.profile_features import SAMPLE_RATE, compute_max_frequency_hz, round_cutoff_hz
from humscope.preprocessing.quality import find_quality_problem, is_audible, power_to_dbfs
from humscope.preprocessing.segmentation import stream_audio_windows
from humscope.preprocessing.wideband import PASSBAND_FRACTION, WidebandMeter

#: The longest segment has the length of a MIMII or DCASE clip.
MIN_SEGMENT_S, MAX_SEGMENT_S = 1.0, 10
#: The limits for one call and for one profile. They bound the file size (320 kB a segment) and the load time.
MAX_BATCH_SEGMENTS, MAX_SEGMENTS = 120, 600
#: Segments that share less than this fraction of their audio still calibrate each other.
_MAX_SHARED_FRACTION = 0.2
#: A copy through Opus at 24 kbit/s has over 0.9. Two simulated operating modes in the same noise have 0.75.
_MIN_COPY_CORRELATION = 0.85
#: One segment limits the band of the whole profile, and a measured cutoff of 7.6 kHz can read as low as 6.9 kHz.
_MAX_LIMITING_CUTOFF_HZ = 6700.0
_MAX_SOURCES_WITHOUT_PROGRESS = 100
_MAX_WARNINGS_IN_ERROR = 5

#: A file, a directory, an array, or an (array, sample rate) pair.
type SingleSource = AudioInput | tuple[np.ndarray, int]
type Sources = SingleSource | Iterable[SingleSource]


@dataclass(frozen=True, eq=False)
class Segment:
    """A contiguous part of one recording.

    Attributes:
        pcm: Peak-normalized int16 samples at `SAMPLE_RATE`, shape (samples,).
        quantization_step: The source amplitude of one PCM step.
        name: The file name, and the offset unless it is 0.
        max_frequency_hz: The highest frequency that the source's sample rate, resampling and codec preserve.
        fault: None for healthy audio.
        revision: The revision that added it.
        fingerprint: Set on a recording's first segment, so that an evaluation can recognize a training clip.
        source_spectrum_db: `WidebandMeter.compute_spectrum_db` of the source, over the band that it holds.
        source: The path of the recording, or the name of an array. It is not stored.
    """

    pcm: np.ndarray
    quantization_step: float
    name: str
    max_frequency_hz: float
    fault: str | None = None
    revision: int = 1
    fingerprint: str = ""
    source_spectrum_db: np.ndarray | None = None
    source: str = ""

    @property
    def duration_s(self) -> float:
        return len(self.pcm) / SAMPLE_RATE

    @cached_property
    def level_db(self) -> float:
        """The level of the source, in dBFS."""
        return power_to_dbfs(float(self.pcm.var(dtype=np.float32)) * self.quantization_step**2)

    @cached_property
    def digest(self) -> str:
        """A hash of `pcm`, which identifies duplicates and names the stored array."""
        return hashlib.sha256(self.pcm.tobytes()).hexdigest()[:24]

    @cached_property
    def wideband_db(self) -> np.ndarray:
        """`source_spectrum_db` or, for a segment that was stored without it, the part of it that `pcm` holds."""
        if self.source_spectrum_db is not None:
            return self.source_spectrum_db
        meter = WidebandMeter()
        meter.add_block(self.pcm * np.float32(self.quantization_step), SAMPLE_RATE, 0)
        return meter.compute_spectrum_db(0, self.duration_s, self.max_frequency_hz)

    def split_into_windows(self, window_s: int) -> list[np.ndarray]:
        """Return consecutive windows as float32 at the source's gain. The last one overlaps its predecessor."""
        samples = self.pcm * np.float32(self.quantization_step)
        return [window.samples for window in stream_audio_windows([samples], SAMPLE_RATE, window_s=window_s)]


@dataclass(frozen=True)
class SegmentBatch:
    """The new segments of one call. `channel` is that of the first usable multi-channel recording, if any."""

    segments: list[Segment]
    warnings: list[str]
    channel: int | None


def open_recordings(
    sources: Sources,
    *,
    sample_rate: int | None = None,
    channel: int | None = None,
    prefer_channel: int | None = None,
    role: Role = "healthy",
) -> Iterator[Recording]:
    """Yield a recording for each file and array of `sources`. Read each one before requesting the next.

    Args:
        sample_rate: The rate in Hz of the arrays that are not paired with one.
        channel: The channel to read from every source.
        prefer_channel: The channel of multi-channel sources if `channel` is None. By default, all of them use the
            one that the first of them selected.
        role: What the audio will be stored as.

    Raises:
        DataError: If a directory holds no recordings.
        UsageError: If the names within a directory indicate another role than `role`.
    """
    inputs: list[tuple[AudioInput, int | None]] = []
    for source in cast(Iterable[SingleSource], [sources] if _is_single_source(sources) else sources):
        if isinstance(source, str | os.PathLike):
            files = list_recordings(source)
            _validate_directory_roles(Path(source), files, role)
            inputs += [(file, None) for file in files]
        else:
            inputs.append(source if isinstance(source, tuple) else (source, sample_rate))
    needs_progress = len(inputs) > _MAX_SOURCES_WITHOUT_PROGRESS
    for audio, rate in track_progress(inputs, "Reading", len(inputs)) if needs_progress else inputs:
        recording = Recording(audio, rate=SAMPLE_RATE, source_rate=rate, channel=channel, prefer_channel=prefer_channel)
        yield recording
        if prefer_channel is None and recording.channels > 1:
            prefer_channel = recording.channel


def read_segments(
    recordings: Iterable[Recording], *, fault: str | None = None, existing_segments: Sequence[Segment] = ()
) -> SegmentBatch:
    """Return an even sample of at most `MAX_BATCH_SEGMENTS` segments of `recordings`, in bounded memory.

    Recordings that fail the quality check, and duplicate segments, are skipped with a warning.

    Args:
        fault: The fault in the recordings; None for healthy audio.
        existing_segments: Those that the profile already has.

    Raises:
        DataError: If no new segment remains, or one of them is already stored with another label.
    """
    warnings, channel = [], None
    segments_by_index: dict[int, Segment] = {}
    segment_count, stride = 0, 1
    for clip_number, recording in enumerate(recordings, start=1):
        name = Path(recording.file).name if recording.file else f"clip {clip_number}"
        first_index = segment_count
        for segment in _split_recording(recording, name, fault):
            if segment_count % stride == 0:
                segments_by_index[segment_count] = segment
            if len(segments_by_index) > 2 * MAX_BATCH_SEGMENTS:
                stride *= 2
                segments_by_index = {index: value for index, value in segments_by_index.items() if index % stride == 0}
            segment_count += 1
        if problem := find_quality_problem(recording.stats, min_duration_s=MIN_SEGMENT_S):
            warnings.append(f"{recording.file or name} was skipped. {problem[1]}")
            segments_by_index = {index: value for index, value in segments_by_index.items() if index < first_index}
            segment_count = first_index
        elif channel is None and recording.channels > 1 and recording.channel is not None:
            channel = int(recording.channel)
    segments = sample_evenly(list(segments_by_index.values()), MAX_BATCH_SEGMENTS)
    if segment_count > len(segments):
        warnings.append(
            f"The audio exceeds the limit for one call: {len(segments)} of its {segment_count:,} segments were "
            "selected, evenly spaced. Add a rare operating mode separately."
        )
    if duplicates := _find_duplicates(segments, existing_segments):
        segments = [segment for segment in segments if segment not in duplicates]
        warnings.append(f"Skipped as duplicates: {format_list([segment.name for segment in duplicates])}.")
    if copies := _find_copies(segments, [segment for segment in existing_segments if segment.fault == fault]):
        segments = [segment for segment in segments if segment not in copies]
        names = format_list([segment.name for segment in copies])
        warnings.append(f"Skipped, because other clips hold the same audio, in another format or cut: {names}.")
    if not segments:
        raise DataError(" ".join(["There is no new audio to learn from.", *warnings[:_MAX_WARNINGS_IN_ERROR]]))
    return SegmentBatch(segments, warnings, channel)


def format_segment_names(segments: Sequence[Segment], all_segments: Sequence[Segment]) -> list[str]:
    """Return the names of `segments`, each with its directory if another of `all_segments` has the same name."""
    name_counts = Counter(segment.name for segment in all_segments)
    return [
        segment.name if name_counts[segment.name] == 1 else str(Path(segment.source).parent / segment.name)
        for segment in segments
    ]


def _is_single_source(sources: Sources) -> bool:
    is_pair = isinstance(sources, tuple) and len(sources) == 2 and isinstance(sources[1], int | np.integer)
    return is_pair or isinstance(sources, str | os.PathLike | np.ndarray)


def _validate_directory_roles(directory: Path, files: Sequence[Path], role: Role) -> None:
    """Reject a complete data set, whose faults a profile would learn as healthy and never flag."""
    subdirectories = (file.parent.relative_to(directory) for file in files if directory in file.parent.parents)
    roles_by_subdirectory = {
        subdirectory: next(filter(None, map(infer_role, reversed(subdirectory.parts))), None)
        for subdirectory in dict.fromkeys(subdirectories)
    }
    expected_roles = {role} if role in roles_by_subdirectory.values() else {role, None}
    if conflicts := [path for path, path_role in roles_by_subdirectory.items() if path_role not in expected_roles]:
        raise UsageError(
            f"all of it would be learned as {role}, but the names of these subdirectories indicate otherwise: "
            f"{format_list(conflicts)}. Specify only the {role} subdirectories.",
            path=directory,
        )
    if {"healthy", "faulty"} <= {infer_role(file.stem) for file in files}:
        raise UsageError(
            f"all of it would be learned as {role}, but its file names indicate both healthy and faulty recordings. "
            f"Specify only the {role} files.",
            path=directory,
        )


def _split_recording(recording: Recording, name: str, fault: str | None) -> Iterator[Segment]:
    end_s, meter = 0.0, WidebandMeter()
    for window in stream_audio_windows(recording.stream_blocks(meter.add_block), SAMPLE_RATE, window_s=MAX_SEGMENT_S):
        # Trim the overlap: shared samples would leak across the leave-one-out calibration folds.
        overlap_s = max(end_s - window.start_s, 0)
        samples = window.samples[round(overlap_s * SAMPLE_RATE) :]
        offset_s, end_s = int(window.start_s + overlap_s) if end_s else 0, window.end_s
        if len(samples) >= MIN_SEGMENT_S * SAMPLE_RATE and is_audible(samples):
            quantization_step = float(np.abs(samples).max()) / np.iinfo(np.int16).max
            max_frequency_hz = _find_max_frequency_hz(recording)
            bandwidth_hz = max(PASSBAND_FRACTION * recording.bandwidth_hz, max_frequency_hz)
            yield Segment(
                pcm=np.round(samples / quantization_step).astype(np.int16),
                quantization_step=quantization_step,
                name=f"{name} at {offset_s // 60}:{offset_s % 60:02}" if offset_s else name,
                max_frequency_hz=max_frequency_hz,
                fault=fault,
                fingerprint="" if offset_s else compute_fingerprint(samples, SAMPLE_RATE),
                source_spectrum_db=meter.compute_spectrum_db(window.start_s + overlap_s, end_s, bandwidth_hz),
                source=str(recording.file or name),
            )


def _find_max_frequency_hz(recording: Recording) -> float:
    max_frequency_hz = compute_max_frequency_hz(recording.source_rate)
    if (bandwidth_hz := recording.bandwidth_hz) < min(recording.source_rate / 2, _MAX_LIMITING_CUTOFF_HZ):
        return min(round_cutoff_hz(bandwidth_hz), max_frequency_hz)
    return max_frequency_hz


def _find_duplicates(segments: Sequence[Segment], existing_segments: Sequence[Segment]) -> list[Segment]:
    """Return the repeated segments. A copy would match its held-out original, and make the threshold too strict."""
    segments_by_digest = {segment.digest: segment for segment in existing_segments}
    duplicates = []
    for segment in segments:
        original = segments_by_digest.setdefault(segment.digest, segment)
        if original.fault != segment.fault:
            label = "healthy" if original.fault is None else f'"{original.fault}"'
            raise DataError(
                f"the profile already has this audio as {label}. Omit it, or undo that change.", path=segment.name
            )
        if original is not segment:
            duplicates.append(segment)
    return duplicates


def _find_copies(segments: Sequence[Segment], existing_segments: Sequence[Segment]) -> list[Segment]:
    """Return the `segments` that share audio with an earlier one that is retained, for the reason of duplicates."""
    signatures = {segment: _compute_signature(segment) for segment in (*existing_segments, *segments)}
    while True:  # One pass links only enough pairs to connect a chain of overlapping cuts.
        retained, copy_indices = list(signatures), set()
        for link in sorted(find_links(list(signatures.values())), key=lambda link: max(link.first, link.second)):
            earlier, later = sorted((link.first, link.second))
            is_copy = link.shared_s > _MAX_SHARED_FRACTION * retained[later].duration_s
            is_copy &= link.power_correlation >= _MIN_COPY_CORRELATION
            if is_copy and later >= len(existing_segments) and earlier not in copy_indices:
                copy_indices.add(later)
        if not copy_indices:
            return [segment for segment in segments if segment not in signatures]
        for index in copy_indices:
            del signatures[retained[index]]


def _compute_signature(segment: Segment) -> AudioSignature[np.ndarray]:
    frame_count = round(segment.duration_s / LANDMARK_FRAME_S)
    landmarks = compute_landmarks(segment.pcm.astype(np.float32), SAMPLE_RATE, frame_count)
    return AudioSignature(segment.pcm, segment.duration_s, segment.digest.encode(), landmarks, SAMPLE_RATE)
