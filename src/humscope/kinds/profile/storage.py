"""The stored form of a profile: its segments and settings."""

import io
import zipfile
import zlib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from tokenize import TokenError
from typing import Annotated, NotRequired, TypedDict

import msgspec
import numpy as np

from humscope.core.config import MAX_FREQUENCY_HZ
from humscope.core.errors import ModelError
from humscope.kinds.base import ModelChange
from humscope.kinds.profile.metrics import MAX_FALSE_ALARMS, MIN_FALSE_ALARMS
from humscope.kinds.profile.segments import MAX_SEGMENT_S, MAX_SEGMENTS, MIN_SEGMENT_S, Segment
from humscope.preprocessing.profile_features import SAMPLE_RATE
from humscope.preprocessing.wideband import BAND_CENTERS_HZ, count_bands
from humscope.storage.model_store import (
    PROFILE_AUDIO_FILE,
    ModelMeta,
    acquire_model_lock,
    build_corruption_error,
    read_meta,
    validate_meta,
    wrap_read_errors,
)

_MAX_MEMBER_BYTES = 4 * MAX_SEGMENT_S * SAMPLE_RATE  # Twice the int16 samples of the longest segment.
#: Follows a segment's digest in the name of its wideband spectrum, which is optional.
_SPECTRUM_SUFFIX = "-spectrum"
#: The magic string, the version and the 16-bit length of the header.
_NPY_PREFIX_BYTES = 10
# What `zipfile` raises for invalid bytes. RuntimeError is for an encrypted member or an unsupported zip feature.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)
# What NumPy raises for an invalid .npy file.
_NPY_ERRORS = (ValueError, TokenError, OverflowError)


class SegmentRecord(TypedDict):
    """The fields of a `Segment` in label_meta.json: `step` is `quantization_step`, `top_hz` is `max_frequency_hz`."""

    digest: str
    name: str
    fault: str | None
    revision: int
    step: Annotated[float, msgspec.Meta(gt=0, lt=1e6)]
    top_hz: Annotated[float, msgspec.Meta(ge=1000, le=MAX_FREQUENCY_HZ)]
    fingerprint: str


class ProfileFrontEnd(TypedDict):
    """The sample rate in Hz, the window length, and the highest analyzed frequency."""

    sample_rate: int
    window_s: int
    top_hz: float


class ProfileSettings(ModelMeta):
    """The keys that a profile has before its first save."""

    false_alarms: Annotated[float, msgspec.Meta(ge=MIN_FALSE_ALARMS, le=MAX_FALSE_ALARMS)]
    fixed_microphone: bool | int | None  # Format 1 allows any of these, and its truth value counts.
    channel: int | None
    changes: list[ModelChange]
    stop_gap_db: NotRequired[Annotated[float, msgspec.Meta(gt=0)] | None]


class ProfileMeta(ProfileSettings):
    """The schema of a profile's label_meta.json. The optional keys are informative: loading derives them again."""

    classes: NotRequired[list[str]]
    front_end: NotRequired[ProfileFrontEnd]
    threshold: NotRequired[float]
    takes: Annotated[list[SegmentRecord], msgspec.Meta(max_length=MAX_SEGMENTS)]


def write_segments(directory: Path, segments: Sequence[Segment]) -> list[SegmentRecord]:
    """Write the audio of `segments` to `directory`, and return their records for label_meta.json."""
    arrays = {segment.digest: segment.pcm for segment in segments}
    arrays |= {segment.digest + _SPECTRUM_SUFFIX: segment.wideband_db for segment in segments}
    np.savez(directory / PROFILE_AUDIO_FILE, allow_pickle=False, **arrays)
    return [
        {
            "digest": segment.digest,
            "name": segment.name,
            "fault": segment.fault,
            "revision": segment.revision,
            "step": segment.quantization_step,
            "top_hz": segment.max_frequency_hz,
            "fingerprint": segment.fingerprint,
        }
        for segment in segments
    ]


def read_profile(directory: Path, meta: ModelMeta) -> tuple[ProfileMeta, list[Segment]]:
    """Return the validated metadata of the profile in `directory`, and the segments that it lists.

    Args:
        meta: The result of `read_meta(directory)`. It is read again if it does not match the audio, because another
            process may have saved the profile in between.

    Raises:
        ModelError: If the metadata or the audio is missing or corrupt.
    """
    profile_meta = validate_meta(directory, meta, ProfileMeta)
    try:
        return profile_meta, _read_audio(directory, profile_meta["takes"])
    except ModelError:
        with acquire_model_lock(directory):
            profile_meta = validate_meta(directory, read_meta(directory), ProfileMeta)
            return profile_meta, _read_audio(directory, profile_meta["takes"])


def _read_audio(directory: Path, records: Sequence[SegmentRecord]) -> list[Segment]:
    with wrap_read_errors(directory):
        try:
            archive = zipfile.ZipFile(directory / PROFILE_AUDIO_FILE)
        except _ZIP_ERRORS as error:
            raise build_corruption_error(directory, f"{PROFILE_AUDIO_FILE}: {error}") from error
        with archive:
            return [
                Segment(
                    pcm=_read_pcm(directory, archive, record),
                    quantization_step=record["step"],
                    name=record["name"],
                    max_frequency_hz=record["top_hz"],
                    fault=record["fault"],
                    revision=record["revision"],
                    fingerprint=record["fingerprint"],
                    source_spectrum_db=_read_spectrum(directory, archive, record),
                )
                for record in records
            ]


def _read_pcm(directory: Path, archive: zipfile.ZipFile, record: SegmentRecord) -> np.ndarray:
    pcm = _read_array(directory, archive, record)
    if pcm is None:
        raise _build_segment_error(directory, record, f"the array {record['digest']} is missing")
    if pcm.dtype != np.int16 or pcm.ndim != 1 or len(pcm) < MIN_SEGMENT_S * SAMPLE_RATE:
        defect = f"expected {MIN_SEGMENT_S:g} s or more of 1-D int16 PCM, got {pcm.dtype} with shape {pcm.shape}"
        raise _build_segment_error(directory, record, defect)
    return pcm


def _read_spectrum(directory: Path, archive: zipfile.ZipFile, record: SegmentRecord) -> np.ndarray | None:
    spectrum_db = _read_array(directory, archive, record, _SPECTRUM_SUFFIX)
    if spectrum_db is None:
        return None
    min_length, max_length = count_bands(record["top_hz"]), len(BAND_CENTERS_HZ)
    has_valid_shape = spectrum_db.ndim == 1 and min_length <= len(spectrum_db) <= max_length
    if spectrum_db.dtype != np.float32 or not has_valid_shape or not np.isfinite(spectrum_db).all():
        actual = f"{spectrum_db.dtype} with shape {spectrum_db.shape}"
        defect = f"expected a spectrum of {min_length} to {max_length} finite float32 values, got {actual}"
        raise _build_segment_error(directory, record, defect)
    return spectrum_db


def _read_array(
    directory: Path, archive: zipfile.ZipFile, record: SegmentRecord, suffix: str = ""
) -> np.ndarray | None:
    member = archive.NameToInfo.get(f"{record['digest']}{suffix}.npy")
    if member is None:
        return None
    if member.file_size > _MAX_MEMBER_BYTES:
        defect = f"expected at most {_MAX_MEMBER_BYTES:,} bytes, got {member.file_size:,}"
        raise _build_segment_error(directory, record, defect)
    try:
        with archive.open(member) as file:
            content = file.read(_MAX_MEMBER_BYTES)  # Verifies the CRC, before NumPy parses the header.
        header_size = _NPY_PREFIX_BYTES + int.from_bytes(content[_NPY_PREFIX_BYTES - 2 : _NPY_PREFIX_BYTES], "little")
        shape, _, dtype = _parse_npy_header(content[:header_size])
        return np.frombuffer(content, dtype, offset=header_size).reshape(shape)
    except (*_ZIP_ERRORS, *_NPY_ERRORS) as error:
        raise _build_segment_error(directory, record, error) from error


@lru_cache
def _parse_npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Most segments have the same header. Parsing each, and copying its array, makes loading a third slower."""
    file = io.BytesIO(header)
    np.lib.format.read_magic(file)
    return np.lib.format.read_array_header_1_0(file)


def _build_segment_error(directory: Path, record: SegmentRecord, defect: object) -> ModelError:
    return build_corruption_error(directory, f"{PROFILE_AUDIO_FILE}, segment {record['name']!r}: {defect}")
