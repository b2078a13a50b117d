"""Files that a release stored still load, and reproduce the answers of that release."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

import humscope
from helpers import stored_samples
from helpers.stored_samples import CLIPS, FORMAT_1_DIRECTORY, FORMAT_2_DIRECTORY, KINDS, read_answers
from humscope.monitor.config import MachineSettings, WatchSettings, read_settings


@pytest.fixture(autouse=True)
def extract_clips(tmp_path, monkeypatch, home_directory):
    monkeypatch.chdir(tmp_path)
    stored_samples.unpack_sample("clips", tmp_path)


def to_format_1_entry(entry):
    """Drop the fields that format 2 added, and restore the columns that format 1 repeated in `details`."""
    details = {key: entry[key] for key in ("verdict", "score", "threshold", "level_dbfs")}
    fields = {key: value for key, value in entry.items() if key not in ("feedback", "batch_index")}
    return fields | {"details": details | {"reason": entry["details"]["reason"]}}


@pytest.mark.parametrize("kind", KINDS)
def test_model_reproduces_stored_answers(kind, tmp_path):
    model, expected_answers = humscope.load(stored_samples.unpack_sample(kind, tmp_path)), read_answers()[kind]
    assert expected_answers[0] != pytest.approx(expected_answers[1], abs=2e-3), "the sample must distinguish the clips"
    for clip, expected in zip(CLIPS, expected_answers, strict=True):
        assert stored_samples.compute_model_answer(model, clip) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_keras_weights_load_and_match_litert_outputs(kind, tmp_path):
    """Checking runs only the .tflite file, but exporting and rebuilding it need the .h5 file."""
    model = humscope.load(stored_samples.unpack_sample(kind, tmp_path))
    for name, batches in model.get_network_inputs(model.open(CLIPS[1])).items():
        network, inputs = model.networks[name], [np.asarray(batch[:1], np.float32) for batch in batches]
        outputs = network.to_keras()(inputs if len(inputs) > 1 else inputs[0])
        keras_outputs = outputs if isinstance(outputs, list) else [outputs]
        for keras_output, litert_output in zip(keras_outputs, network.run(*inputs), strict=True):
            np.testing.assert_allclose(keras_output, litert_output, rtol=1e-3, atol=1e-3)


def test_stored_profile_supports_teach_and_undo(run_cli, tmp_path):
    model_directory = stored_samples.unpack_sample("profile", tmp_path)
    assert run_cli("teach", CLIPS[1], "--model", model_directory, "--fault", "squeal")[0] == 0
    profile = humscope.load(model_directory)
    profile.undo(2)
    assert (profile.faults, profile.revision) == (["squeal"], 4)


def test_format_1_history_reproduces_stored_answers(tmp_path):
    answers = stored_samples.read_history_answers(stored_samples.unpack_sample("records", tmp_path))
    entries = answers["entries"]
    assert answers | {"entries": list(map(to_format_1_entry, entries))} == read_answers()["history"]
    assert [entry["feedback"] for entry in entries] == [None, {"fault": "squeal", "revision": None}, None]


def test_format_2_history_reproduces_stored_answers(tmp_path):
    answers = stored_samples.read_history_answers(stored_samples.unpack_sample("history", tmp_path, FORMAT_2_DIRECTORY))
    expected = read_answers(FORMAT_2_DIRECTORY)["history"]
    for entry in expected["entries"]:
        entry["details"]["severity"] = None  # An optional key, which the sample lacks.
    assert answers == expected


@pytest.mark.parametrize("name", ["results.csv", "results.json", "results.jsonl"])
def test_table_is_resumed_only_by_the_release_that_wrote_it(run_cli, tmp_path, monkeypatch, name):
    table = stored_samples.unpack_sample("records", tmp_path) / name
    command = ("check", "clips", "--model", stored_samples.unpack_sample("profile", tmp_path), "--out", table, "--json")
    original_bytes = table.read_bytes()
    monkeypatch.setattr("importlib.metadata.version", lambda _: "99.0")
    status, _, errors = run_cli(*command)
    assert (status, "release of humscope" in errors, table.read_bytes()) == (2, True, original_bytes)
    monkeypatch.setattr("importlib.metadata.version", lambda _: read_answers()["release"])
    status, output, errors = run_cli(*command)
    assert (status, Path(json.loads(output)["file"])) == (0, Path(CLIPS[1]))
    assert "2 files: 1 normal, 1 abnormal." in errors


def test_format_1_csv_gains_the_added_columns_and_retains_its_cells(run_cli, tmp_path, monkeypatch):
    table = stored_samples.unpack_sample("records", tmp_path) / "results.csv"
    (original_row,) = csv.DictReader(table.read_text().splitlines())
    monkeypatch.setattr("importlib.metadata.version", lambda _: read_answers()["release"])
    command = ("check", "clips", "--model", stored_samples.unpack_sample("profile", tmp_path), "--out", table)
    assert [run_cli(*command)[0] for _ in range(2)] == [0, 0]
    migrated_row, new_row = csv.DictReader(table.read_text().splitlines())
    added_columns = ("severity", "analyzed_s", "abnormal_interval_count", "abnormal_intervals")
    assert migrated_row == original_row | dict.fromkeys(added_columns, "")
    assert new_row["abnormal_interval_count"] == "1"


def test_settings_file_parses_to_the_same_values():
    pump = MachineSettings(source="rtsp://127.0.0.1/a", name="Pump", model="pump", must_run=True, persist_s=20)
    fan = MachineSettings(source="mic:USB", clear_s=90, lost_after_s=5, channel=1, machine="a", fixed_microphone=True)
    assert read_settings(FORMAT_1_DIRECTORY / "plant.toml") == WatchSettings(
        machines=(pump, fan),
        mqtt="mqtt://127.0.0.1",
        webhook="http://127.0.0.1/hook",
        discovery_prefix="house",
        sound_budget_mb=50,
    )


@pytest.mark.parametrize("kind", KINDS)
def test_embeddings_separate_the_clips_and_grow_with_the_duration(kind, tmp_path):
    model = humscope.load(stored_samples.unpack_sample(kind, tmp_path))
    first, second = (model.embed(clip) for clip in CLIPS[:2])
    assert (first.dtype, first.ndim, first.shape[1]) == (np.float32, 2, second.shape[1])
    assert first.shape[1] >= 8
    assert not np.allclose(first.mean(axis=0), second.mean(axis=0), atol=1e-3)
    samples = np.resize(model.open(CLIPS[0]).read(), 25 * model.sample_rate)
    assert len(model.embed(samples, model.sample_rate)) > len(first)
    with pytest.raises(humscope.HumscopeError, match="silent, or too short for an embedding"):
        model.embed(np.zeros_like(samples), model.sample_rate)
