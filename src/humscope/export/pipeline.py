"""Writes an export: a model directory that also holds the LiteRT files, test vectors and settings for a device."""

import json
import shutil
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import numpy as np

from humscope.core.clip import sample_evenly
from humscope.core.console import require_extra, suppress_native_log
from humscope.core.errors import UsageError
from humscope.core.filesystem import StrPath, build_no_recordings_error, compute_sha256, find_files
from humscope.core.formatting import format_list
from humscope.core.paths import META_FILE
from humscope.export.records import ExportHeader, ExportReport, FrontEndManifest
from humscope.kinds.ata_mstf.scoring import MACHINES_FILE
from humscope.kinds.base import Model, load
from humscope.kinds.network import NETWORK_FILES
from humscope.preprocessing.simulator import simulate
from humscope.preprocessing.writing import INT16_FULL_SCALE, write_wav
from humscope.storage.model_store import check_can_save, replace_directory, write_meta

EXAMPLE_FILE = "example.py"
_REPORT_FILE = "export.json"
_EXPORT_FORMAT_VERSION = 1

#: Bounds the time of the verification, which checks every clip once per candidate file.
_MAX_CLIPS = 500
#: Longer than the `min_duration_s` of every kind.
_SIMULATED_AUDIO_S = 3


def export_model(
    model: StrPath | None, output_directory: StrPath, clips: Sequence[StrPath] = (), *, force: bool = False
) -> ExportReport:
    """Export the networks of a model, and return the content of export.json.

    Args:
        model: As for `load`.
        output_directory: A new or empty directory, or with `force` an earlier export.
        clips: Recordings, or directories of them. An int8 file is written only if they verify it.
        force: Allow replacing an earlier export. A trained model is never replaced.

    Raises:
        UsageError: If the model has no network, or `output_directory` must not be replaced.
        DataError: If `clips` is not empty and holds no recordings.
        MissingExtraError: If TensorFlow is not installed.
    """
    source_model, output_directory = load(model), Path(output_directory).expanduser()
    if not source_model.networks:
        raise UsageError(
            f"a {source_model.kind} has no network to export. Copy its directory to the device, where a plain "
            "install of humscope runs it.",
            path=model,
        )
    source_directory = source_model.directory
    assert source_directory is not None
    is_trained_model = (output_directory / META_FILE).exists() and not (output_directory / _REPORT_FILE).exists()
    if is_trained_model or output_directory.resolve() == source_directory.resolve():
        raise UsageError(
            "holds a model that an export must not replace. Choose a new or empty directory.", path=output_directory
        )
    check_can_save(output_directory, force=force)
    paths = sample_evenly(list(dict.fromkeys(find_files(clips))), _MAX_CLIPS)
    if clips and not paths:
        raise build_no_recordings_error(format_list(clips))
    require_extra("train", "Exporting")
    with suppress_native_log():
        from humscope.export.conversion import convert_model

    # Simulated, so that the export holds none of the user's audio, and rounded to the 16 bits of its WAV file.
    sample_rate = source_model.sample_rate
    samples = np.round(simulate(duration_s=_SIMULATED_AUDIO_S, rate=sample_rate) * INT16_FULL_SCALE) / INT16_FULL_SCALE
    conversion = convert_model(source_model, paths, source_model.open(samples, sample_rate))
    header: ExportHeader = {
        "format_version": _EXPORT_FORMAT_VERSION,
        "kind": source_model.kind,
        "id": source_model.id,
        "revision": source_model.revision,
    }
    report: ExportReport = {**header, **conversion.report}
    front_ends = source_model.get_front_ends()
    manifest: FrontEndManifest = {
        **header,
        "networks": {name: {"front_end": front_ends[name], **shapes} for name, shapes in conversion.shapes.items()},
    }
    with replace_directory(output_directory, force=force, owned=(*NETWORK_FILES, MACHINES_FILE)) as staging:
        for file_name, flatbuffer in conversion.flatbuffers.items():
            (staging / file_name).write_bytes(flatbuffer)
        _copy_model(source_model, source_directory, staging)
        write_wav(staging / "simulated.wav", samples, sample_rate)
        np.savez_compressed(staging / "expected.npz", allow_pickle=False, **conversion.test_vectors)
        (staging / EXAMPLE_FILE).write_bytes((resources.files("humscope.export") / EXAMPLE_FILE).read_bytes())
        for file_name, record in ((_REPORT_FILE, report), ("front_end.json", manifest)):
            (staging / file_name).write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    return report


def _copy_model(model: Model, source: Path, destination: Path) -> None:
    """Copy the weights, arrays and model card, and write metadata that matches the .tflite files in `destination`."""
    for path in [*(source / f"{name}.h5" for name in model.networks), *source.glob("*.npz"), *source.glob("*.md")]:
        shutil.copyfile(path, destination / path.name)
    for name, network in model.networks.items():  # Each record is a part of `model.meta`, not a copy.
        network.record["tflite_sha256"] = compute_sha256(destination / f"{name}.tflite")
    write_meta(destination, model.meta)
