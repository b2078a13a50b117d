"""A model directory that is truncated, edited or of a newer format is rejected with an error that names the cause."""

import copy
import io
import json
import zipfile
from contextlib import suppress
from functools import reduce
from operator import getitem

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import humscope
from helpers import stored_samples
from helpers.processes import read_files, run_with_limits
from humscope.core.errors import HumscopeError, ModelError
from humscope.core.filesystem import compute_sha256
from humscope.core.paths import META_FILE
from humscope.storage.model_store import FORMAT_VERSION

CLIP = stored_samples.CLIPS[1]
DELETE = object()
VALUE_OF_EACH_TYPE = (None, True, 1, 0.5, "text", [1], {"key": 1})


@pytest.fixture(params=stored_samples.KINDS)
def model_directory(request, tmp_path, monkeypatch, home_directory):
    monkeypatch.chdir(stored_samples.unpack_sample("clips", tmp_path).parent)
    return stored_samples.unpack_sample(request.param, tmp_path)


def corrupt_bytes(data):
    middle = len(data) // 2
    flipped = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
    return {"empty": b"", "truncated": data[:middle], "bit flipped": flipped}


def read_meta_without_checksum(directory):
    meta = json.loads((directory / META_FILE).read_text())
    del meta["checksum"]
    return meta


def write_edited_meta(directory, meta, key_path, value):
    """Write a copy of `meta` in which the item at `key_path` is `value`, or is removed if `value` is DELETE."""
    edited_meta = copy.deepcopy(meta)
    parent = reduce(getitem, key_path[:-1], edited_meta)
    if value is DELETE:
        del parent[key_path[-1]]
    else:
        parent[key_path[-1]] = value
    (directory / META_FILE).write_text(json.dumps(edited_meta))


def list_edits(node, parent_path=()):
    """Yield (key path, value) to delete or retype every key, and the first item of every list, at any depth."""
    children = node.items() if isinstance(node, dict) else enumerate(node[:1] if isinstance(node, list) else ())
    for key, child in children:
        key_path = (*parent_path, key)
        yield from ((key_path, value) for value in (DELETE, *VALUE_OF_EACH_TYPE) if type(value) is not type(child))
        yield from list_edits(child, key_path)


def test_a_corrupt_or_missing_file_is_rejected(run_cli, model_directory):
    assert run_cli("check", CLIP, "--model", model_directory)[0] == 0
    source_paths = [path for path in model_directory.iterdir() if path.suffix != ".tflite"]  # Those are rebuilt.
    for path in source_paths:
        data = path.read_bytes()
        for corruption, corrupt_data in corrupt_bytes(data).items():
            path.write_bytes(corrupt_data)
            status, output, errors = run_cli("check", CLIP, "--model", model_directory)
            assert (status, output, len(errors.splitlines())) == (1, "", 1), (path.name, corruption)
            assert str(model_directory) in errors and "Restore it" in errors, (path.name, corruption)
        path.unlink()
        status, output, errors = run_cli("check", CLIP, "--model", model_directory)
        assert (bool(status), output, path.name in errors) == (True, "", True), errors
        path.write_bytes(data)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"threshold": 1e9}, "was edited"),
        ({"format_version": FORMAT_VERSION + 1}, "saved by a newer humscope"),
        ({"format_version": "new"}, "was edited"),
    ],
)
def test_an_edited_or_newer_model_is_rejected_and_not_modified(run_cli, model_directory, changes, message):
    meta_path = model_directory / META_FILE
    meta_path.write_text(json.dumps(json.loads(meta_path.read_text()) | changes))
    original_files = read_files(model_directory)
    status, output, errors = run_cli("check", CLIP, "--model", model_directory)
    assert (status, output, message in errors) == (1, "", True), errors
    assert run_cli("teach", CLIP, "--model", model_directory, "--fault", "squeal")[0] == 1
    assert read_files(model_directory) == original_files


def test_a_deleted_or_retyped_key_is_harmless_or_raises_a_humscope_error(model_directory):
    meta = read_meta_without_checksum(model_directory)

    @settings(max_examples=200)
    @given(st.sampled_from(list(list_edits(meta))))
    def check_edited_model(edit):
        write_edited_meta(model_directory, meta, *edit)
        with suppress(HumscopeError):
            model = humscope.load(model_directory)
            json.dumps(model.check(CLIP, machine=next(iter(model.machines), None)).to_dict(), allow_nan=False)

    check_edited_model()


@pytest.mark.parametrize(
    ("model_directory", "key_path", "value", "message"),
    [
        ("two-stage", ("kind",), "unknown", 'does not know the kind "unknown"'),
        ("two-stage", ("heads", "normal"), DELETE, "only half trained. Run training/train_normal.py"),
        ("two-stage", ("heads", "normal", "temperature"), 0, "> 0.0 - at .*temperature"),
        ("two-stage", ("heads", "normal", "backbone"), "resnet", "'resnet' - at .*backbone"),
        ("two-stage", ("heads", "normal", "roles", "spin"), DELETE, "normal.roles` lacks 'spin'"),
        ("two-stage", ("heads", "normal", "classes"), ["spin"], "class count is 1, but normal.tflite has 2 outputs"),
        ("two-stage", ("heads", "stage1", "classes"), ["Normal"], "expected 2 names at .*, got 1"),
        ("two-stage", ("thresholds",), DELETE, "lacks 'thresholds'"),
        ("two-stage", ("gate", "front_end", "power"), 2, "unknown 'power' in .*gate.front_end"),
        ("squeezenet", ("temperature",), 0, "> 0.0 - at .*temperature"),
        ("squeezenet", ("classes",), ["unknown"], "roles` lacks 'unknown'"),
        ("squeezenet", ("front_end",), {}, "missing required field `sample_rate`"),
        ("squeezenet", ("architecture", "band_means"), [0.0], "length >= 32 - at .*band_means"),
        ("ata-mstf", ("score",), "loudness", "'loudness' - at .*score"),
        ("ata-mstf", ("machines",), ["pump/id_00"], "machines` lacks 'pump/id_02'"),
        ("ata-mstf", ("thresholds", "distance"), {}, "distance` lacks 'pump/id_00'"),
    ],
    indirect=["model_directory"],
)
def test_an_invalid_value_is_named_in_the_error(model_directory, key_path, value, message):
    write_edited_meta(model_directory, read_meta_without_checksum(model_directory), key_path, value)
    with pytest.raises(ModelError, match=message):
        humscope.load(model_directory)


@pytest.mark.parametrize("model_directory", ["two-stage"], indirect=True)
def test_a_model_without_stage_1_is_half_trained_and_not_corrupt(model_directory):
    stage1_keys = ("gate", "front_end", "thresholds", "machine")
    meta = {key: value for key, value in read_meta_without_checksum(model_directory).items() if key not in stage1_keys}
    write_edited_meta(model_directory, meta, ("heads", "stage1"), DELETE)
    with pytest.raises(ModelError, match=r"only half trained\. Run training/train_stage1\.py with"):
        humscope.load(model_directory)


@pytest.mark.parametrize(
    ("model_directory", "file_name", "key_path"),
    [("two-stage", "gate.tflite", ("gate", "tflite_sha256")), ("ata-mstf", "machines.npz", ("machines_sha256",))],
    indirect=["model_directory"],
)
def test_an_invalid_file_with_a_matching_digest_is_rejected(model_directory, file_name, key_path):
    path = model_directory / file_name
    path.write_bytes(path.read_bytes()[:100])
    write_edited_meta(model_directory, read_meta_without_checksum(model_directory), key_path, compute_sha256(path))
    with pytest.raises(ModelError, match=f"damaged or was edited .{file_name}: "):
        humscope.load(model_directory)


@pytest.mark.parametrize("error_class", [TypeError, AttributeError, KeyError, ValueError])
def test_a_programming_error_is_not_reported_as_corruption(model_directory, monkeypatch, error_class):
    def raise_error(*arguments, **keywords):
        raise error_class("a bug in the constructor")

    monkeypatch.setattr(type(humscope.load(model_directory)), "__init__", raise_error)
    with pytest.raises(error_class, match="a bug in the constructor"):
        humscope.load(model_directory)


def test_profile_audio_that_declares_terabytes_is_rejected_within_the_memory_limit(work_directory):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<i2", "fortran_order": False, "shape": (10**12,)})
    with zipfile.ZipFile("pump/sounds.npz") as archive:
        member_names = archive.namelist()
    with zipfile.ZipFile("pump/sounds.npz", "w") as archive:
        for name in member_names:
            archive.writestr(name, header.getvalue())
    status, _, errors = run_with_limits("check", "data", "--model", "./pump")
    assert (status, "pump: the model is damaged or was edited" in errors) == (1, True), errors
