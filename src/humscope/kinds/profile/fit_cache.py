"""The fitted baseline, stored beside a profile's audio. It is derived: a missing, stale or damaged file is ignored."""

import hashlib
import json
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from tokenize import TokenError

import numpy as np

from humscope.core.filesystem import write_atomically
from humscope.kinds.profile.baseline import BaselineFit
from humscope.kinds.profile.storage import SegmentRecord
from humscope.preprocessing.profile_features import SpectralFeatures
from humscope.storage.model_store import PROFILE_FIT_FILE

#: Increase it with every change to the features or their calibration.
ALGORITHM_VERSION = 1
#: Several times the size for the largest profile.
_MAX_BYTES = 2**28
_READ_ERRORS = (OSError, KeyError, ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error)


def write_fit(directory: Path, records: Sequence[SegmentRecord], fit: BaselineFit) -> None:
    """Store the `fit` of the healthy segments among `records` atomically.

    Raises:
        StorageError: If the file cannot be written.
    """
    arrays = {"key": np.array(_compute_key(records))}
    for name, value in vars(fit).items():
        arrays |= {f"{name}.{key}": array for key, array in value.items()} if isinstance(value, dict) else {name: value}
    with write_atomically(directory / PROFILE_FIT_FILE) as temp_path:
        np.savez(temp_path, allow_pickle=False, **arrays)


def read_fit(directory: Path, records: Sequence[SegmentRecord]) -> BaselineFit | None:
    """Return what `write_fit` stored for the same healthy segments and algorithm, or None."""
    try:
        with zipfile.ZipFile(directory / PROFILE_FIT_FILE) as container:
            if sum(member.file_size for member in container.infolist()) > _MAX_BYTES:
                return None
        with np.load(directory / PROFILE_FIT_FILE) as archive:
            if str(archive["key"]) != _compute_key(records):
                return None
            groups: dict[str, dict[str, np.ndarray]] = {"features": {}, "band_differences_db": {}}
            for name, _, key in (member.partition(".") for member in archive.files if "." in member):
                groups[name][key] = archive[f"{name}.{key}"]
            arrays = {field.name: archive[field.name] for field in fields(BaselineFit) if field.name not in groups}
    except _READ_ERRORS:
        return None
    return BaselineFit(features=groups["features"], band_differences_db=groups["band_differences_db"], **arrays)


def _compute_key(records: Sequence[SegmentRecord]) -> str:
    healthy = [(record["digest"], record["step"], record["top_hz"]) for record in records if record["fault"] is None]
    feature_names = [field.name for field in fields(SpectralFeatures)]
    return hashlib.sha256(json.dumps([ALGORITHM_VERSION, feature_names, healthy]).encode()).hexdigest()
