"""Exports of the bundled model, without and with verification clips, used as on a device."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import humscope
from humscope.core.paths import get_bundled_directory
from humscope.export.pipeline import export_model
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.mel_features import FrontEnd, compute_descriptors, stream_mel_spectrograms

NETWORK_NAMES = ("abnormal", "gate", "normal", "second_opinion", "stage1")


def run_example(directory, *arguments, blocked_modules=()):
    program = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({blocked_modules!r})); sys.argv.pop(0); "
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    command = [sys.executable, "-c", program, directory / "example.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    """An export without clips, from a copy of the model that lacks one .tflite file."""
    directory = tmp_path_factory.mktemp("export")
    model_directory = shutil.copytree(get_bundled_directory(), directory / "model")
    (model_directory / "gate.tflite").unlink()
    export_model(model_directory, directory / "output")
    return directory / "output"


def test_an_export_without_clips_has_float_files_only(export_directory):
    file_names = [f"{name}.tflite" for name in NETWORK_NAMES]
    file_reports = json.loads((export_directory / "export.json").read_text())["files"]
    assert sorted(path.name for path in export_directory.glob("*.tflite")) == file_names
    assert sorted(report["file"] for report in file_reports) == file_names
    for report in file_reports:
        flatbuffer = (export_directory / report["file"]).read_bytes()
        assert len(flatbuffer) == report["bytes"] and b"Flex" not in flatbuffer
        assert report["largest_difference"] < 1e-4 and report["ms_a_window"] > 0


def test_the_front_end_settings_reproduce_the_stored_inputs(export_directory):
    gate = json.loads((export_directory / "front_end.json").read_text())["networks"]["gate"]
    blocks = Recording(export_directory / "simulated.wav").stream_blocks()
    _, spectrograms = next(stream_mel_spectrograms(blocks, FrontEnd(**gate["front_end"])))
    expected_inputs = np.load(export_directory / "expected.npz")["gate.input0"]
    assert [list(expected_inputs.shape)] == gate["inputs"]
    np.testing.assert_allclose(compute_descriptors(spectrograms[:1]), expected_inputs, atol=1e-4)


def test_the_example_verifies_the_files_with_litert_alone(export_directory):
    process = run_example(export_directory, blocked_modules=("humscope", "keras", "tensorflow"))
    assert (process.returncode, process.stdout.splitlines()) == (0, [f"{name}.tflite ok" for name in NETWORK_NAMES])


def test_the_example_detects_a_substituted_file(export_directory, tmp_path):
    directory = shutil.copytree(export_directory, tmp_path / "copy")
    shutil.copyfile(directory / "abnormal.tflite", directory / "normal.tflite")
    process = run_example(directory)
    assert process.returncode == 1 and "normal.tflite WRONG" in process.stdout


def test_the_example_reproduces_the_result_without_tensorflow(export_directory, home_directory):
    clip_path = export_directory / "simulated.wav"
    result = humscope.load().check(clip_path)
    process = run_example(export_directory, clip_path, blocked_modules=("keras", "tensorflow"))
    assert process.stdout == f"{result.file}: {result.verdict}. {result.reason}\n", process.stderr


def test_an_invalid_export_is_rejected_and_writes_nothing(run_cli, export_directory, pump_directory, tmp_path):
    model_directory = export_directory.parent / "model"
    (tmp_path / "empty").mkdir()
    for arguments, expected_status, message in [
        ([pump_directory, "--out", tmp_path / "new"], 2, "a profile has no network"),
        (["--out", export_directory], 2, "--force"),
        (["--out", model_directory, "--force"], 2, "must not replace"),
        ([export_directory, "--out", export_directory, "--force"], 2, "must not replace"),
        (["--out", tmp_path, "--force"], 2, "holds other files"),
        (["--out", tmp_path / "new", "--clips", tmp_path / "empty"], 1, "holds no recordings"),
    ]:
        status, _, errors = run_cli("export", *arguments)
        assert status == expected_status and message in errors, arguments
    assert not (tmp_path / "new").exists() and not (model_directory / "export.json").exists()


def test_every_washer_network_passes_in_int8(run_cli, recordings_directory, tmp_path):
    output_directory, truncated_path = tmp_path / "output", tmp_path / "truncated.wav"
    truncated_path.write_bytes(b"RIFF")
    clip_options = ["--clips", recordings_directory / "washers", "--clips", truncated_path]
    status, table, errors = run_cli("export", "--out", output_directory, *clip_options)
    assert status == 1 and "truncated.wav" in errors and "stage1.int8.tflite" in table
    for name in NETWORK_NAMES:
        int8_bytes = (output_directory / f"{name}.int8.tflite").stat().st_size
        assert int8_bytes < (output_directory / f"{name}.tflite").stat().st_size / 2
    assert run_example(output_directory).returncode == 0
