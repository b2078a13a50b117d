from dataclasses import replace
from unittest.mock import patch

import keras
import numpy as np
import pytest

import humscope
from humscope.core.clip import Clip
from humscope.core.errors import DataError
from humscope.evaluation.statistics import fit_temperature
from humscope.kinds.squeezenet import pool_logits
from humscope.preprocessing.simulator import simulate
from humscope.preprocessing.texture_features import TextureSettings
from humscope.preprocessing.writing import write_wav
from humscope.training import squeezenet_data
from humscope.training.config import SqueezeNetSettings
from humscope.training.datasets import read_dataset
from humscope.training.squeezenet import _warn_if_mostly_uncertain, train_variant
from humscope.training.squeezenet_data import load_textures, prepare_training_data

SETTINGS = TextureSettings(16_000)


@pytest.fixture
def computed_paths(monkeypatch, home_directory):
    """The files whose textures were not cached. They are computed in this process."""
    paths = []

    def map_serially(function, items, description):
        paths.extend(items)
        return map(function, items)

    monkeypatch.setattr(squeezenet_data, "map_on_all_cores", map_serially)
    return paths


def write_recording(path, seed=0, rate=16_000, duration_s=0.1, fault=None):
    return write_wav(path, simulate("spin", fault, duration_s=duration_s, rate=rate, seed=seed), rate)


def test_cache_is_keyed_by_content_and_settings(tmp_path, computed_paths):
    original, copy = write_recording(tmp_path / "a.wav"), write_recording(tmp_path / "b.wav")
    (expected,) = load_textures([original], SETTINGS)
    np.testing.assert_array_equal(load_textures([copy], SETTINGS)[0], expected)
    assert computed_paths == [original]
    assert not np.array_equal(load_textures([original], replace(SETTINGS, imfs=1))[0], expected)
    assert not np.array_equal(load_textures([write_recording(original, seed=1)], SETTINGS)[0], expected)


@pytest.mark.parametrize("size_bytes", [0, 40, 500])
def test_truncated_cache_entry_is_recomputed(tmp_path, computed_paths, home_directory, size_bytes):
    (expected,) = load_textures([write_recording(tmp_path / "a.wav")], SETTINGS)
    (entry,) = home_directory.rglob("*.npy")
    entry.write_bytes(entry.read_bytes()[:size_bytes])
    np.testing.assert_array_equal(load_textures([tmp_path / "a.wav"], SETTINGS)[0], expected)


@pytest.mark.parametrize(
    ("pattern", "faulty_condition"),
    [
        ("{machine}/id_00/{condition}/0000000{index}.wav", "abnormal"),
        ("{machine}/test/{condition}_id_00_0000000{index}.wav", "anomaly"),
    ],
)
def test_layout_classes_are_machine_type_by_condition(tmp_path, computed_paths, pattern, faulty_condition):
    for machine in ("fan", "pump"):
        for condition in ("normal", faulty_condition):
            for index in range(2):
                write_recording(tmp_path / "data" / pattern.format(machine=machine, condition=condition, index=index))
    data = prepare_training_data(read_dataset(tmp_path / "data"), seed=0)
    assert data.classes == ["fan abnormal", "fan normal", "pump abnormal", "pump normal"]


def test_groups_are_not_divided_and_the_lowest_sample_rate_is_used(tmp_path, computed_paths):
    clips = [
        Clip(write_recording(tmp_path / f"{role}{index}.wav", index, rate), role, role, group=f"{role} {index // 2}")
        for role, rate in (("healthy", 44_100), ("faulty", 12_000))
        for index in range(6)
    ]
    data = prepare_training_data(clips, seed=0)
    assert data.texture_settings.sample_rate == 12_000
    assert {clip.label for clip in data.validation} == {"healthy", "faulty"}
    assert not {clip.group for clip in data.train} & {clip.group for clip in data.validation}


@pytest.mark.parametrize(
    ("roles", "faulty_duration_s", "message"),
    [
        (["healthy"] * 2, 0.1, "two classes or more"),
        (["healthy", "faulty"], 0.1, "two clips or more"),
        (["healthy", "healthy", "faulty"], 0.02, "faulty: every clip is silent or too short"),
    ],
)
def test_insufficient_data_is_rejected_with_the_cause(tmp_path, computed_paths, roles, faulty_duration_s, message):
    durations_s = {"healthy": 0.1, "faulty": faulty_duration_s}
    clips = [
        Clip(write_recording(tmp_path / f"{index}.wav", index, duration_s=durations_s[role]), role, role)
        for index, role in enumerate(roles)
    ]
    with pytest.raises(DataError, match=message):
        prepare_training_data(clips, seed=0)


def test_temperature_is_fitted_to_the_saved_weights_on_unseen_clips(tmp_path, computed_paths):
    clips = [
        Clip(
            write_recording(tmp_path / f"{seed}.wav", seed, duration_s=2, fault=fault), role, role, group=f"{seed // 2}"
        )
        for role, fault, seeds in (("healthy", None, range(6)), ("faulty", "squeal", range(6, 12)))
        for seed in seeds
    ]
    data = prepare_training_data(clips, seed=0)
    with patch.object(keras.Model, "fit", autospec=True, side_effect=keras.Model.fit) as fit_spy:
        train_variant(data, tmp_path / "model", SqueezeNetSettings(epochs=3), force=False)
    fitted_windows = {window.tobytes() for call in fit_spy.call_args_list[:2] for window in call.args[1]}
    unseen_clips = [clip for clip in clips if data.textures[clip.path][0].tobytes() not in fitted_windows]
    assert [clip.role for clip in unseen_clips] == ["healthy", "faulty"]
    assert {clip.group for clip in clips if clip not in unseen_clips} == {clip.group for clip in clips}
    model = humscope.load(tmp_path / "model")
    logits = np.stack([pool_logits(model.compute_window_logits(data.textures[clip.path])) for clip in unseen_clips])
    assert model.temperature == fit_temperature(logits, data.get_labels(unseen_clips))


@pytest.mark.parametrize(("faulty_logits", "is_warned"), [([0.2, -0.1, 0.1], True), ([3, -3, 3], False)])
def test_a_network_that_is_mostly_uncertain_is_reported(caplog, faulty_logits, is_warned):
    meta = {"classes": ["ok", "worn"], "roles": {"ok": "healthy", "worn": "faulty"}, "temperature": 1.0}
    _warn_if_mostly_uncertain(np.column_stack([np.zeros(3), faulty_logits]), meta)
    assert ("cannot tell healthy from faulty in 3 of 3 held-out clips" in caplog.text) == is_warned
