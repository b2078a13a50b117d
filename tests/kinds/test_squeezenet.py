"""The SqueezeNet kind, tested on the models of one short run of `humscope compare`."""

import csv
import json
import subprocess
import sys

import numpy as np
import pytest
import soxr

import humscope
from helpers.audio import RATE
from humscope.cli.main import main
from humscope.core.errors import Advice
from humscope.kinds.squeezenet import NETWORK_NAME
from humscope.preprocessing.fingerprint import compute_fingerprint
from humscope.preprocessing.simulator import simulate
from humscope.preprocessing.texture_features import compute_band_centers_hz, compute_textures
from humscope.preprocessing.writing import write_wav

SIMULATOR_ARGUMENTS = {"healthy": ("spin", None), "faulty squeal": ("spin", "squeal"), "background": ("room", None)}
WHITE_NOISE = 0.1 * np.random.default_rng(0).standard_normal(3 * RATE)


def simulate_class(class_name, seed=100, duration_s=4):
    return simulate(*SIMULATOR_ARGUMENTS[class_name], duration_s=duration_s, rate=RATE, seed=seed)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    for class_index, class_name in enumerate(SIMULATOR_ARGUMENTS):
        for clip_index in range(7):
            samples = simulate_class(class_name, seed=10 * class_index + clip_index, duration_s=2)
            write_wav(directory / class_name / f"{clip_index}.wav", samples, RATE)
    return directory


@pytest.fixture(scope="module")
def comparison_directory(data_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("comparison") / "output"
    variant_options = ["--variant", "self", "--variant", "CBAM"]
    with pytest.raises(SystemExit) as exit_info:
        main(["compare", str(data_directory), "--out", str(directory), "--epochs", "4", *variant_options])
    assert not exit_info.value.code
    return directory


@pytest.fixture(scope="module")
def model(comparison_directory):
    return humscope.load(comparison_directory / "models" / "self")


def test_the_verdict_and_the_score_follow_the_class_roles(model):
    healthy, faulty = (model.check(simulate_class(name), RATE) for name in ("healthy", "faulty squeal"))
    assert (healthy.verdict, healthy.label) == ("normal", "healthy")
    assert (faulty.verdict, faulty.label) == ("abnormal", "faulty squeal")
    assert healthy.score < healthy.threshold < faulty.score
    assert sum(faulty.probabilities.values()) == pytest.approx(1, abs=1e-4)
    json.dumps(faulty.to_dict(), allow_nan=False)


@pytest.mark.parametrize(
    ("samples", "sample_rate", "cause"),
    [
        (simulate_class("background"), RATE, "no_machine"),
        (WHITE_NOISE, RATE, "unfamiliar"),
        (np.zeros(3 * RATE), RATE, "silent"),
        (simulate_class("healthy")[:500], RATE, "too_short"),
        (soxr.resample(simulate_class("healthy"), RATE, 8000), 8000, "narrow_band"),
    ],
    ids=["background", "white noise", "silence", "short", "8 kHz"],
)
def test_unusable_audio_gets_a_cause_and_no_label(model, samples, sample_rate, cause):
    result = model.check(samples, sample_rate)
    assert (result.verdict, result.cause, result.label) == ("cannot_judge", cause, None)


def test_the_unfamiliar_reason_carries_an_advice_code(model):
    assert Advice.LEARN_UNFAMILIAR in model.check(WHITE_NOISE, RATE).reason_parts


def test_equal_healthy_and_faulty_logits_are_uncertain(model):
    logits = np.array([-9 if name == "background" else 0 for name in model.classes], float)
    with model.use_runners({NETWORK_NAME: lambda textures: [np.tile(logits, (len(textures), 1))]}):
        result = model.check(simulate_class("healthy"), RATE)
    assert (result.cause, result.label, result.score) == ("uncertain", None, 0.5)


def test_the_result_is_independent_of_gain_and_sample_rate(model):
    samples = simulate_class("faulty squeal")
    result = model.check(0.1 * soxr.resample(samples, RATE, 48_000), 48_000)
    assert result.label == "faulty squeal"
    assert result.score == pytest.approx(model.check(samples, RATE).score, abs=0.02)


def test_a_brief_fault_in_a_long_recording_is_abnormal_and_located(model):
    samples = simulate_class("healthy", duration_s=60)
    samples[31 * RATE : 39 * RATE] = simulate_class("faulty squeal", duration_s=8)
    result = model.check(samples, RATE)
    (interval,) = result.abnormal_intervals
    assert (result.verdict, result.label) == ("abnormal", "faulty squeal")
    assert (interval.start_s, interval.end_s) == pytest.approx((31, 39), abs=4)


def test_a_low_sample_rate_is_rejected_before_textures_are_computed(model, monkeypatch):
    monkeypatch.delattr("humscope.kinds.squeezenet.compute_textures")
    assert model.check(soxr.resample(simulate_class("healthy"), RATE, 8000), 8000).cause == "narrow_band"


def test_all_of_a_long_recording_is_scored(model):
    result = model.check(simulate_class("healthy", duration_s=60), RATE)
    assert (result.verdict, result.analyzed_s, result.abnormal_intervals) == ("normal", 60, [])


def test_the_influence_map_peaks_at_the_band_that_determines_the_logits(model):
    band_index = np.abs(compute_band_centers_hz(model.texture) - 2600).argmin()
    is_squeal = np.array(model.classes) == "faulty squeal"
    with model.use_runners(
        {NETWORK_NAME: lambda textures: [np.outer(textures[:, band_index].mean(axis=1), is_squeal)]}
    ):
        influence = model.explain(simulate_class("faulty squeal"), RATE).influence
    assert influence.weights.shape == (len(influence.frequencies_hz), len(influence.times_s))
    assert influence.frequencies_hz[influence.weights.mean(axis=1).argmax()] == pytest.approx(2600, rel=0.1)


@pytest.mark.parametrize("variant", ["self", "cbam"])
def test_litert_matches_keras(comparison_directory, variant):
    model = humscope.load(comparison_directory / "models" / variant)
    _, textures = compute_textures([simulate_class("healthy")], model.texture)
    expected_logits = model.networks[NETWORK_NAME].to_keras()(textures[..., np.newaxis].astype(np.float32))
    np.testing.assert_allclose(model.compute_window_logits(textures), expected_logits, atol=1e-3)


def test_checking_does_not_import_tensorflow(model, data_directory):
    program = (
        "import sys, humscope; print(humscope.load(sys.argv[1]).check(sys.argv[2]).verdict,"
        " {'tensorflow', 'keras'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", program, model.directory, data_directory / "healthy" / "0.wav"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (process.stdout, process.stderr) == ("normal set()\n", "")


def test_the_comparison_writes_its_table_plots_and_report(comparison_directory):
    with (comparison_directory / "table.csv").open() as file:
        rows = [(row["Variant"], row["Parameters"], row["F1"]) for row in csv.DictReader(file)]
    assert rows == [("self", "82139", "1.000"), ("cbam", "73809", "1.000")]
    plots = {f"{name}-{plot}.png" for name in ("self", "cbam") for plot in ("confusion", "roc", "training", "tsne")}
    assert {path.name for path in (comparison_directory / "plots").iterdir()} == plots
    assert (comparison_directory / "report.html").read_text().count("data:image/png") == len(plots)
    tsne_maps = json.loads((comparison_directory / "comparison.json").read_text())["variants"]["self"]["tsne"]
    stages = [tsne_map["title"].split(", ")[1] for tsne_map in tsne_maps]
    assert stages == ["epoch 0", "epoch 2", "epoch 4", "saved model"]


def test_the_test_clips_are_excluded_from_training(model, comparison_directory, data_directory):
    test_paths = json.loads((comparison_directory / "comparison.json").read_text())["test_clips"]
    test_fingerprints = set(map(compute_fingerprint, test_paths))
    training_fingerprints = set(model.meta["training_clips"])
    assert len(test_fingerprints) == 3
    assert not test_fingerprints & training_fingerprints
    assert training_fingerprints <= set(map(compute_fingerprint, data_directory.rglob("*.wav")))


@pytest.mark.parametrize(("variant", "message"), [("self", "--force"), ("global", "must be one of")])
def test_invalid_options_are_rejected_before_training(run_cli, data_directory, comparison_directory, variant, message):
    status, _, errors = run_cli("compare", data_directory, "--out", comparison_directory, "--variant", variant)
    assert status == 2
    assert message in errors


def test_fine_tuning_continues_from_the_source_and_leaves_a_record(comparison_directory, data_directory, tmp_path):
    source_directory = comparison_directory / "models" / "cbam"
    model = humscope.train(data_directory, tmp_path / "model", "squeezenet", init=source_directory, epochs=1)
    source_rows, rows = (
        list(csv.DictReader((directory / "history.csv").read_text().splitlines()))
        for directory in (source_directory, model.directory)
    )
    assert model.meta["architecture"] == humscope.load(source_directory).meta["architecture"]
    assert float(rows[0]["loss"]) < float(source_rows[0]["loss"]) / 2
    assert {row["network"] for row in rows} == {"squeezenet", "gate"}
    assert (model.directory / "confusion-squeezenet.csv").is_file()
