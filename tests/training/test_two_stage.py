import csv
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import keras
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import humscope
from humscope.api import library
from humscope.core.errors import DataError, ModelError
from humscope.evaluation.statistics import fit_temperature
from humscope.kinds.two_stage import build_head_inputs, build_network, to_logits
from humscope.preprocessing.fingerprint import compute_fingerprint
from humscope.preprocessing.mel_images import read_png, render_directory
from humscope.preprocessing.simulator import RATE, simulate
from humscope.preprocessing.writing import write_wav
from humscope.storage.model_store import read_meta, replace_directory, write_meta
from humscope.training import heads, two_stage
from humscope.training.fitting import ClassifierFitter
from humscope.training.pretrained import load_weights
from humscope.training.record import RECORD_FILES
from humscope.training.sampling import AugmentationType
from humscope.training.trainers import train_directory

PROJECT_DIRECTORY = Path(__file__).parents[2]
SIMULATOR_ARGUMENTS = {
    "Faulty/worn bearing": ("spin", "bearing"),
    "Faulty/Quietschen": ("wash", "squeal"),
    "Healthy/spin": ("spin", None),
    "Healthy/wash": ("wash", None),
    "Healthy/background": ("room", None),
}


def write_dataset(directory, indices):
    for class_index, (name, arguments) in enumerate(SIMULATOR_ARGUMENTS.items()):
        for index in indices:
            samples = simulate(*arguments, duration_s=2.5, seed=10 * class_index + index)
            write_wav(directory / name / f"{index}.wav", samples, RATE)
    return directory


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("project") / "data", range(6))


@pytest.fixture(scope="module")
def run_script(data_directory):
    """Run one of the project's scripts as if `data_directory` were in the checkout."""

    def run_project_script(script, *arguments):
        with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(SystemExit) as exit_info:
            for module in ("core.paths", "training.script"):
                monkeypatch.setattr(f"humscope.{module}.get_project_directory", lambda: data_directory.parent)
            monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
            runpy.run_path(PROJECT_DIRECTORY / script, run_name="__main__")
        assert not exit_info.value.code

    return run_project_script


@pytest.fixture(scope="module")
def script_model_directory(data_directory, run_script):
    directory = data_directory.parent / "saved_models"
    run_script("preprocessing/render_spectrograms.py")
    run_script("training/train_normal.py")
    with pytest.raises(ModelError, match=r"train_stage1\.py and training/train_abnormal\.py"):
        humscope.load(directory)
    run_script("training/train_stage1.py")
    run_script("training/train_abnormal.py")
    return directory


@pytest.fixture(scope="module")
def split_run(tmp_path_factory):
    """A washer model of a data set with train/ and test/ directories, and the clips that each network was fitted to."""
    root = tmp_path_factory.mktemp("split")
    write_dataset(root / "data/train", range(8))
    write_dataset(root / "data/test", [9])
    fit_examples = ClassifierFitter.fit_examples
    with (
        patch.object(two_stage, "generate_examples", wraps=two_stage.generate_examples) as generate_spy,
        patch.object(ClassifierFitter, "fit_examples", autospec=True, side_effect=fit_examples) as fit_spy,
    ):
        model = humscope.train(root / "data", root / "model", epochs=2, washer=True, top_hz=6000)
    clips, fitted_clips = generate_spy.call_args.args[0], {}
    for fitter, mask, *_ in (call.args for call in fit_spy.call_args_list):
        fitted_clips.setdefault(fitter._name, set()).update(clips[i] for i in fitter._examples.clip_indices[mask])
    return SimpleNamespace(root=root, clips=clips, examples=fitter._examples, fitted_clips=fitted_clips, model=model)


def test_scripts_chain_into_a_model_of_custom_classes(script_model_directory):
    model = humscope.load(script_model_directory)
    results = {
        name: model.check(simulate(*arguments, seed=99), RATE) for name, arguments in SIMULATOR_ARGUMENTS.items()
    }
    background = results.pop("Healthy/background")
    assert (background.verdict, background.cause) == ("cannot_judge", "no_machine")
    assert [f"{result.stage1_class}/{result.stage2_class}" for result in results.values()] == list(results)
    assert model.check(np.random.default_rng(0).normal(0, 0.1, 3 * RATE), RATE).verdict == "cannot_judge"
    assert "consecutive" in read_meta(script_model_directory)["figures"]["stage1"]["split"]


def test_retraining_a_head_is_repeatable_keeps_other_heads_and_backs_up_the_model(script_model_directory, run_script):
    before = humscope.load(script_model_directory)
    expected_weights = before.networks["normal"].to_keras().get_weights()
    run_script("training/train_normal.py")
    after = humscope.load(script_model_directory)
    for actual, expected in zip(after.networks["normal"].to_keras().get_weights(), expected_weights, strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert after.revision == before.revision + 1
    for name in ("stage1", "abnormal"):
        assert after.meta["heads"][name] == before.meta["heads"][name]
    (backup,) = (script_model_directory / "replaced").iterdir()
    assert humscope.load(backup).meta == before.meta


def test_retraining_stage1_keeps_machine_and_upper_frequency(split_run, run_script, tmp_path):
    directory = shutil.copytree(split_run.root / "model", tmp_path / "model")
    run_script("training/train_stage1.py", split_run.root / "data", "--out", directory, "--epochs", 1)
    model = humscope.load(directory)
    assert (model.revision, model.meta["machine"], model.front_end.top_hz) == (2, "washer", 6000)


@pytest.mark.parametrize(("arguments", "expected"), [([], "sequence"), (["--backbone", "compact"], "compact")])
def test_retraining_a_head_keeps_its_backbone_by_default(
    split_run, run_script, tmp_path, monkeypatch, arguments, expected
):
    directory = shutil.copytree(split_run.root / "model", tmp_path / "model")
    meta = read_meta(directory)
    meta["heads"]["abnormal"]["backbone"] = "sequence"
    write_meta(directory, meta)
    monkeypatch.setattr(heads, "build_network", build_spy := Mock(side_effect=SystemExit(0)))
    run_script("training/train_abnormal.py", split_run.root / "data", "--out", directory, *arguments)
    build_spy.assert_called_once_with(expected, 2)


def test_the_h5_of_a_default_head_convolves_the_rendered_image_and_agrees_with_checking(split_run, tmp_path):
    path = write_wav(tmp_path / "data/a/clip.wav", simulate("spin", "bearing", seed=99), RATE)
    render_directory(tmp_path / "data", tmp_path / "images", top_hz=6000)
    png_path = tmp_path / "images/a/clip.png"
    images = humscope.load_spectrograms(png_path)
    np.testing.assert_array_equal(images, humscope.load_spectrograms(path, top_hz=6000))
    for name in ("stage1", "abnormal", "normal"):
        network = keras.models.load_model(split_run.root / f"model/{name}.h5")
        assert any(isinstance(layer, keras.layers.Conv2D) for layer in network.layers)
        (expected,) = split_run.model.networks[name].run(build_head_inputs("cnn", read_png(png_path), None))
        np.testing.assert_allclose(network(images), expected, atol=0.03)


def test_another_stage1_backbone_removes_the_second_opinion(split_run, run_script, tmp_path):
    directory = shutil.copytree(split_run.root / "model", tmp_path / "model")
    assert list(directory.glob("*second_opinion*"))
    arguments = "--out", directory, "--epochs", 1, "--backbone", "compact"
    run_script("training/train_stage1.py", split_run.root / "data", *arguments)
    assert set(humscope.load(directory).networks) == {"stage1", "abnormal", "normal", "gate"}
    assert not list(directory.glob("*second_opinion*"))
    assert "second_opinion" not in (directory / "history.csv").read_text()


def test_test_directory_is_not_trained_on(split_run):
    expected = set(map(compute_fingerprint, (split_run.root / "data/train").rglob("*.wav")))
    assert set(split_run.model.meta["training_clips"]) == expected
    assert {clip.columns["split"] for clip in split_run.fitted_clips["gate"]} == {"train"}


@pytest.mark.parametrize(
    ("head_name", "roles"),
    [("second_opinion", {"healthy", "faulty"}), ("abnormal", {"faulty"}), ("normal", {"healthy"})],
)
def test_temperature_is_fitted_to_the_saved_weights_on_unseen_clips(split_run, head_name, roles):
    model, record = split_run.model, split_run.model.meta["heads"][head_name]
    classes = [name for name in record["classes"] if record["roles"][name] != "background"]
    columns = [record["classes"].index(name) for name in classes]
    clips = [clip for clip in split_run.clips if clip.role in roles and clip not in split_run.fitted_clips[head_name]]
    examples = split_run.examples
    mask = np.isin(examples.clip_indices, [split_run.clips.index(clip) for clip in clips])
    mask &= examples.has_type({AugmentationType.PLAIN, AugmentationType.AUGMENTED})
    source_clips = [split_run.clips[index] for index in examples.clip_indices[mask]]
    labels = [classes.index(clip.label if record["parent"] else clip.parent) for clip in source_clips]
    inputs = build_head_inputs(record["backbone"], examples.spectrograms[mask], examples.descriptors[mask])
    (probabilities,) = model.networks[head_name].run(inputs)
    assert set(labels) == {0, 1}
    assert record["temperature"] == fit_temperature(to_logits(probabilities)[:, columns], labels)


def test_a_cnn_stage1_has_the_temperature_of_its_teacher(split_run):
    assert split_run.model.heads["stage1"].temperature == split_run.model.heads["second_opinion"].temperature != 1


def test_stale_tflite_is_rebuilt_and_foreign_weights_are_rejected(script_model_directory, tmp_path, home_directory):
    directory, samples = shutil.copytree(script_model_directory, tmp_path / "copy"), simulate(seed=99)
    expected = humscope.load(directory).check(samples, RATE).score
    shutil.copy(directory / "normal.tflite", directory / "stage1.tflite")
    assert humscope.load(directory).check(samples, RATE).score == pytest.approx(expected, abs=1e-5)
    shutil.copy(directory / "normal.h5", directory / "stage1.h5")
    with pytest.raises(ModelError, match=r"stage1\.h5: .*train again"):
        humscope.load(directory)


def test_images_without_recordings_train_a_model_with_one_healthy_class(data_directory, tmp_path, caplog):
    copy = shutil.copytree(data_directory, tmp_path / "data", ignore=shutil.ignore_patterns("wash", "background"))
    render_directory(copy, tmp_path / "images", top_hz=6000)
    shutil.rmtree(copy)
    train_directory(tmp_path / "images", tmp_path / "model", loss="focal")
    assert "No source recording was found" in caplog.text
    model = humscope.load(tmp_path / "model")
    assert model.front_end.top_hz == 6000
    assert model.check(simulate("spin", "bearing", seed=99), RATE).label == "worn bearing"
    assert model.check(simulate("spin", seed=99), RATE).probabilities == {"spin": 1}
    assert model.meta["figures"]["normal"]["held_out_accuracy"] is None


@pytest.mark.parametrize(
    ("corrupt_dataset", "expected_text"),
    [
        (lambda directory: (directory / "Faulty/leak").mkdir(), "leak"),
        (lambda directory: (directory / "Healthy/spin/3.wav").write_text("not audio"), "3.wav"),
        (lambda directory: shutil.rmtree(directory / "Faulty"), "humscope learn"),
    ],
)
def test_invalid_data_is_reported_before_training(run_cli, data_directory, tmp_path, corrupt_dataset, expected_text):
    copy = shutil.copytree(data_directory, tmp_path / "data")
    corrupt_dataset(copy)
    exit_code, _, errors = run_cli("train", copy, "--out", tmp_path / "model")
    assert exit_code in (1, 2)
    assert expected_text in errors
    assert "epoch" not in errors
    assert not (tmp_path / "model").exists()


def test_missing_weights_file_is_reported_before_examples_are_generated(data_directory, tmp_path, monkeypatch):
    monkeypatch.delattr(two_stage, "generate_examples")
    with pytest.raises(DataError, match=r"missing\.safetensors: no such file"):
        train_directory(data_directory, tmp_path / "model", backbone="mobilenet", weights="missing.safetensors")


def test_paper_backbone_has_the_published_parameter_count():
    assert build_network("paper", 2).count_params() == 11_169_218


def test_weights_file_initializes_a_backbone_and_an_invalid_one_is_named(tmp_path):
    source, target = build_network("mobilenet", 2), build_network("mobilenet", 3)
    source.get_layer("body").save_weights(tmp_path / "body.weights.h5")
    load_weights(target, tmp_path / "body.weights.h5")
    np.testing.assert_array_equal(target.get_weights()[0], source.get_weights()[0])
    (tmp_path / "truncated.safetensors").write_bytes(b"bad")
    with pytest.raises(DataError, match=r"truncated\.safetensors: .*not weights of mobilenet"):
        load_weights(target, tmp_path / "truncated.safetensors")


def read_table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_the_record_has_each_epoch_and_the_held_out_confusion_matrix(split_run):
    directory = split_run.root / "model"
    rows = [row for row in read_table(directory / "history.csv") if row["network"] == "stage1"]
    assert [(row["phase"], row["epoch"]) for row in rows] == [("1", "1"), ("1", "2"), ("2", "1"), ("2", "2")]
    assert all(float(row["val_loss"]) > 0 and 0 <= float(row["val_accuracy"]) <= 1 for row in rows)
    confusion, figures = read_table(directory / "confusion-stage1.csv"), split_run.model.meta["figures"]["stage1"]
    correct_count = sum(int(row[row["true class"]]) for row in confusion)
    assert correct_count == round(figures["held_out_clips"] * figures["held_out_accuracy"]) > 0
    for name in ("curves.png", "confusion-stage1.png"):
        assert (directory / name).read_bytes().startswith(b"\x89PNG")
    assert not (directory / "tensorboard").exists()


def test_retraining_a_head_replaces_only_its_history_and_writes_tensorboard_logs(split_run, run_script, tmp_path):
    directory = shutil.copytree(split_run.root / "model", tmp_path / "model")
    before = read_table(directory / "history.csv")
    run_script(
        "training/train_abnormal.py", split_run.root / "data", "--out", directory, "--epochs", 1, "--tensorboard"
    )
    *kept_rows, first_row, second_row = read_table(directory / "history.csv")
    assert kept_rows == [row for row in before if row["network"] != "abnormal"]
    events = EventAccumulator(str(directory / "tensorboard/abnormal")).Reload().Tensors("loss")
    expected = [float(row["loss"]) for row in (first_row, second_row)]
    assert [float(make_ndarray(event.tensor_proto)) for event in events] == pytest.approx(expected)


def test_replacing_a_model_drops_its_record_and_keeps_files_of_similar_names(split_run, tmp_path):
    directory = shutil.copytree(split_run.root / "model", tmp_path / "model")
    user_paths = [directory / name for name in ("confusion-june.csv", "tensorboard/mine/events.out.tfevents.1")]
    stale_paths = [directory / name for name in ("confusion-squeezenet.png", "tensorboard/gate/events.out.tfevents.1")]
    for path in (*user_paths, *stale_paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    with replace_directory(directory, force=True, owned=RECORD_FILES):
        pass
    assert [path.exists() for path in (*user_paths, *stale_paths)] == [True, True, False, False]
    assert not (directory / "confusion-stage1.csv").exists()


def test_fine_tuning_starts_from_the_weights_and_settings_of_its_source(split_run, tmp_path):
    data = write_dataset(tmp_path / "data", range(20, 24))
    (data / "Faulty/Quietschen").rename(data / "Faulty/squeal")
    with patch.object(ClassifierFitter, "fit_examples"):
        model = humscope.train(data, tmp_path / "model", init=split_run.root / "model", seed=1)
    assert (model.meta["machine"], model.front_end.top_hz) == ("washer", 6000)
    assert set(split_run.model.meta["training_clips"]) < set(model.meta["training_clips"])
    for name, is_output_copied in (("stage1", True), ("second_opinion", True), ("normal", True), ("abnormal", False)):
        weights = (each.networks[name].to_keras().get_weights() for each in (model, split_run.model))
        assert (
            list(map(np.array_equal, *weights))
            == [True] * (12 if name != "second_opinion" else 4) + [is_output_copied] * 2
        )


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [
        (["--backbone", "paper"], "--backbone does not apply with --init"),
        (["--top-hz", "5000"], "reads the band up to 7400 Hz"),
        (["--arch", "squeezenet"], "--init needs a model of the kind squeezenet; got two-stage"),
    ],
)
def test_an_init_that_does_not_fit_is_refused(run_cli, data_directory, tmp_path, flags, expected_text):
    exit_code, _, errors = run_cli("train", data_directory, "--out", tmp_path / "model", "--init", "washer", *flags)
    assert exit_code in (1, 2)
    assert expected_text in errors
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("script", "flags", "expected_options", "expected_directory"),
    [
        ("train_stage1", ["--washer", "--loss", "focal"], {"washer": True, "loss": "focal", "only": "stage1"}, ""),
        ("train_squeezenet", ["--variant", "cbam"], {"arch": "squeezenet", "variant": "cbam"}, "squeezenet"),
        ("train_ata_mstf", ["--preset", "small"], {"arch": "ata-mstf", "preset": "small"}, "ata-mstf"),
    ],
)
def test_a_script_has_the_options_of_its_architecture_and_writes_under_saved_models(
    data_directory, run_script, script, flags, expected_options, expected_directory
):
    with patch("humscope.training.trainers.train_directory") as train_spy:
        run_script(f"training/{script}.py", *flags)
    assert train_spy.call_args.args[1] == data_directory.parent / "saved_models" / expected_directory
    assert expected_options.items() <= train_spy.call_args.kwargs.items()


def test_a_model_under_saved_models_is_listed_and_opens_by_name(split_run, tmp_path, monkeypatch, home_directory):
    directory = shutil.copytree(split_run.root / "model", tmp_path / "saved_models/second")
    monkeypatch.setattr("humscope.core.paths.get_project_directory", lambda: tmp_path)
    assert library.list_model_names() == ["second", "washer"]
    assert library.get_model_directory("second") == humscope.load("second").directory == directory


def test_a_model_of_the_washers_alone_calls_few_unheard_sounds_abnormal(recordings_directory, tmp_path):
    model = humscope.train(
        recordings_directory / "washers", tmp_path / "model", epochs=3, exclude=["* mode noise/0[123].*"]
    )
    for pattern in ("home-washers/*.flac", "everyday/*/*.flac"):
        assert np.mean([model.check(path).verdict == "abnormal" for path in recordings_directory.glob(pattern)]) <= 0.1
    for pattern, expected in (("00*", "abnormal"), ("01*", "normal")):
        paths = recordings_directory.glob(f"washers/{pattern}/* mode noise/0[123].flac")
        assert [model.check(path).verdict for path in paths] == [expected] * 6
