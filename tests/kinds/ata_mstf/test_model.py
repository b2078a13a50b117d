"""The ata-mstf kind, tested on a network trained for ten steps on two virtual CPUs, and on a deterministic stub."""

import json
import shutil
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest

import humscope
from helpers import stored_samples
from helpers.audio import RATE
from humscope.core.errors import Advice, ModelError, UsageError
from humscope.kinds.ata_mstf.encoder import NETWORK_NAME
from humscope.kinds.network import LiteRunner
from humscope.preprocessing import simulator
from humscope.preprocessing.writing import write_wav

TRAINED_MACHINES = ["fan/id_00", "pump/id_00", "pump/id_02"]
SPEEDS_HZ = {"fan/id_00": 110, "pump/id_00": 310, "pump/id_02": 730, "drill/id_07": 510}
CLIPS_PER_MACHINE = 4
GAINS = [0.01, 0.03, 8]
TWO_CPU_PROGRAM = """
import sys
import tensorflow as tf
tf.config.experimental.enable_op_determinism()
tf.config.threading.set_intra_op_parallelism_threads(1)
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_visible_devices([], "GPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
from humscope.cli.main import main
main(sys.argv[1:])
"""


def simulate_machine(machine, seed, duration_s=4):
    return 0.03 * simulator.generate_motor_audio(
        duration_s * RATE, RATE, np.random.default_rng(seed), speed_hz=SPEEDS_HZ[machine]
    )


def write_training_clips(directory, machine, clip_count):
    machine_type, machine_id = machine.split("/")
    for index in range(clip_count):
        path = directory / machine_type / "train" / f"normal_{machine_id}_{index:08}.wav"
        write_wav(path, simulate_machine(machine, index), RATE)
    return directory


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """A DCASE 2020 layout. The fan's anomalous test clip is the audio of a pump."""
    directory = tmp_path_factory.mktemp("ata") / "data"
    for machine in TRAINED_MACHINES:
        write_training_clips(directory, machine, CLIPS_PER_MACHINE)
    write_wav(directory / "fan/test/normal_id_00_00000000.wav", simulate_machine("fan/id_00", 50), RATE)
    write_wav(directory / "fan/test/anomaly_id_00_00000000.wav", simulate_machine("pump/id_02", 51), RATE)
    return directory


@pytest.fixture(scope="module")
def training_log(data_directory):
    """The standard error of a run that writes the directory "model" beside `data_directory`."""
    arguments = ["train", "data", "--out", "./model", "--arch", "ata-mstf", "--preset", "small"]
    command = [sys.executable, "-c", TWO_CPU_PROGRAM, *arguments, "--epochs", "5", "--batch-size", "8"]
    process = subprocess.run(command, cwd=data_directory.parent, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stderr


@pytest.fixture(scope="module")
def trained_model(data_directory, training_log):
    return humscope.load(data_directory.parent / "model")


@pytest.fixture
def stub_model(tmp_path, monkeypatch):
    """The stored sample of two pumps, with every network replaced by a nearest-mean classifier of log-mel spectra.

    Ten training steps do not order the scores of unfamiliar audio reliably, and the stub does.
    """
    model = humscope.load(stored_samples.unpack_sample("ata-mstf", tmp_path))

    def compute_spectra(log_mels):
        return log_mels.mean(axis=1).reshape(len(log_mels), model.encoder.architecture.embedding_size, -1).mean(axis=2)

    def compute_class_spectrum(machine):
        _, log_mels = model.get_network_inputs(model.open(simulate_machine(machine, 0), RATE))[NETWORK_NAME]
        return compute_spectra(log_mels).mean(axis=0)

    class_spectra = np.stack([compute_class_spectrum(machine) for machine in model.machines])

    def compute_embeddings(spectra):
        deviations = spectra - class_spectra.mean(axis=0)
        return deviations / np.linalg.norm(deviations, axis=1, keepdims=True)

    def run_stub(runner, waveforms, log_mels):
        embeddings = compute_embeddings(compute_spectra(log_mels))
        return [embeddings, embeddings @ compute_embeddings(class_spectra).T]

    monkeypatch.setattr(LiteRunner, "__call__", run_stub)
    return model


def test_training_uses_both_devices_and_only_the_healthy_training_clips(training_log, trained_model):
    assert "Training on 2 CPUs" in training_log and "9 clips to train on, 3 held out" in training_log
    assert "expect 25%" in training_log
    assert trained_model.machines == TRAINED_MACHINES
    assert not trained_model.directory.with_name(".model.training").exists()


@pytest.mark.parametrize("machine", TRAINED_MACHINES)
def test_the_audio_of_another_machine_is_abnormal(trained_model, machine):
    results = {
        name: trained_model.check(simulate_machine(name, 99), RATE, machine=machine) for name in TRAINED_MACHINES
    }
    own_score = results.pop(machine).score
    assert all(result.verdict == "abnormal" and result.score > own_score for result in results.values())


def test_the_machine_is_selected_by_the_option_or_the_path(data_directory, trained_model, tmp_path):
    faulty_path = data_directory / "fan/test/anomaly_id_00_00000000.wav"
    assert trained_model.check(faulty_path).verdict == "abnormal"
    assert trained_model.check(faulty_path).score == trained_model.check(faulty_path, machine="Fan id_00").score
    assert "pump/id_02" in trained_model.check(faulty_path, machine="id_02").reason
    assert "pump/id_02" in trained_model.check(shutil.copy(faulty_path, tmp_path / "phone.wav")).reason
    with pytest.raises(UsageError, match=r"one of pump/id_00, pump/id_02; got .*humscope train --reuse"):
        trained_model.check(faulty_path, machine="pump")


def test_a_new_machine_gets_a_verdict_only_after_enrollment(stub_model, run_cli, tmp_path):
    healthy_path = write_wav(tmp_path / "drill/test/id_07_00000000.wav", simulate_machine("drill/id_07", 60), RATE)
    faulty_path = write_wav(tmp_path / "drill/test/id_07_00000001.wav", simulate_machine("fan/id_00", 61), RATE)
    unenrolled = stub_model.check(healthy_path)
    assert (unenrolled.verdict, unenrolled.cause) == ("cannot_judge", "unfamiliar") and unenrolled.score > 0
    assert unenrolled.reason_parts == ("This model has not heard drill/id_07; ", Advice.ENROLL_MACHINE, ".")

    directory = write_training_clips(tmp_path / "data", "drill/id_07", 19)
    assert (
        run_cli("train", directory, "--arch", "ata-mstf", "--reuse", stub_model.directory, "--out", "extended")[0] == 0
    )
    extended_model = humscope.load("extended")
    assert extended_model.machines == [*stub_model.machines, "drill/id_07"] and extended_model.id != stub_model.id
    healthy, faulty = extended_model.check(healthy_path), extended_model.check(faulty_path)
    assert (healthy.verdict, faulty.verdict) == ("normal", "abnormal")
    assert healthy.score < unenrolled.score / 2


def test_the_paper_threshold_and_the_distance_score_are_options(data_directory, trained_model, run_cli):
    arguments = ("train", data_directory, "--arch", "ata-mstf", "--reuse", trained_model.directory, "--out")
    assert run_cli(*arguments, "paper", "--paper-threshold")[0] == 0
    assert run_cli(*arguments, "distance", "--score", "distance")[0] == 0
    default, paper, distance = (
        model.check(simulate_machine("fan/id_00", 7), RATE, machine="fan")
        for model in (trained_model, humscope.load("paper"), humscope.load("distance"))
    )
    assert paper.threshold == 0.1 != default.threshold and paper.score == default.score != distance.score


def test_faults_are_located_and_digital_silence_is_no_evidence(trained_model, monkeypatch):
    def check_concatenation(*parts):
        return trained_model.check(np.concatenate(parts), RATE, machine="fan")

    healthy, silence = simulate_machine("fan/id_00", 1, 10), np.zeros(20 * RATE)
    brief_fault, sustained_fault = (simulate_machine("pump/id_02", 2, duration_s) for duration_s in (10, 60))
    # Three held-out clips calibrate only 25% false alarms, so the threshold is set just above this healthy clip.
    healthy_score = check_concatenation(healthy).score
    monkeypatch.setitem(trained_model.thresholds["probability"], "fan/id_00", 1.05 * healthy_score)
    gapped_result = check_concatenation(*[healthy] * 3, silence, *[healthy] * 3)
    assert (gapped_result.verdict, gapped_result.analyzed_s) == ("normal", pytest.approx(60, abs=0.2))
    repeat_scores = [window.score for window in check_concatenation(*[healthy] * 6).timeline if not window.start_s % 10]
    assert repeat_scores == pytest.approx([healthy_score] * 6, rel=1e-3)
    # The windows next to the silence are shorter and those after it are shifted, so only whole repeats keep the score.
    scores = {(window.start_s, window.end_s): window.score for window in gapped_result.timeline}
    assert [scores[start_s, start_s + 10] for start_s in (0, 10, 20, 70)] == pytest.approx(
        [healthy_score] * 4, rel=1e-3
    )
    assert all(end_s <= 30 or start_s >= 50 for start_s, end_s in scores)
    assert gapped_result.score <= healthy_score
    (interval,) = check_concatenation(*[healthy] * 4, brief_fault, *[healthy] * 4).abnormal_intervals
    assert (interval.start_s, interval.end_s) == pytest.approx((40, 50), abs=5)
    assert check_concatenation(*[healthy] * 7, sustained_fault, *[healthy] * 7).verdict == "abnormal"


def test_unusable_audio_gets_a_cause(stub_model):
    assert stub_model.check(simulate_machine("pump/id_00", 1, 1), RATE).cause == "too_short"
    assert stub_model.check(np.zeros(5 * RATE), RATE).cause == "silent"
    assert stub_model.check(simulate_machine("pump/id_00", 1)[::2], RATE // 2).cause == "narrow_band"


@pytest.mark.parametrize("gain", GAINS)
def test_an_extreme_gain_does_not_overflow_the_network(trained_model, gain):
    samples = simulate_machine("fan/id_00", 3)
    score = trained_model.check(gain * samples, RATE, machine="fan").score
    assert np.isfinite(score) and score > 0
    # Without a machine name the score is a distance. For a reference clip it is about 0, whatever the weights.
    reference_distance = min(
        trained_model.check(simulate_machine("fan/id_00", seed), RATE).score for seed in range(CLIPS_PER_MACHINE)
    )
    assert trained_model.check(gain * samples, RATE).score > reference_distance


@pytest.mark.parametrize("gain", GAINS)
def test_a_gain_change_raises_the_score(stub_model, gain):
    samples = simulate_machine("pump/id_00", 3)
    original_score = stub_model.check(samples, RATE, machine="id_00").score
    assert stub_model.check(gain * samples, RATE, machine="id_00").score > original_score


def test_the_influence_map_peaks_at_the_band_that_changed(trained_model, monkeypatch):
    """The score is replaced by a spectral distance, since that of the barely trained network is erratic here."""
    healthy_db = trained_model.references["fan/id_00"].spectrum_db

    def compute_spectral_distance(segment, machine):
        return np.abs(segment.spectrum_db - healthy_db).mean()

    monkeypatch.setattr(trained_model.encoder, "compute_probability_score", compute_spectral_distance)
    samples = simulate_machine("fan/id_00", 3)
    samples += 0.1 * simulator.generate_band_noise(
        len(samples), RATE, np.random.default_rng(0), low_hz=3000, high_hz=3300
    )
    influence = trained_model.explain(samples, RATE, machine="fan").influence
    assert influence.weights.shape == (len(influence.frequencies_hz), len(influence.times_s))
    assert 2500 < influence.frequencies_hz[influence.weights.mean(axis=1).argmax()] < 3900


def test_litert_uses_builtin_operators_only_and_matches_keras(trained_model):
    assert b"Flex" not in (trained_model.directory / "ata_mstf.tflite").read_bytes()
    network = trained_model.networks[NETWORK_NAME]
    inputs = trained_model.get_network_inputs(trained_model.open(simulate_machine("pump/id_00", 5), RATE))[NETWORK_NAME]
    for actual, expected in zip(network.run(*inputs), network.to_keras()(inputs), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_checking_does_not_import_tensorflow(data_directory, trained_model):
    program = "import sys, humscope; humscope.load(sys.argv[1]).explain(sys.argv[2]); assert 'keras' not in sys.modules"
    clip_path = data_directory / "fan/test/normal_id_00_00000000.wav"
    subprocess.run([sys.executable, "-c", program, trained_model.directory, clip_path], check=True)


def test_evaluate_writes_the_dcase_metrics_and_submission(data_directory, trained_model, run_cli, tmp_path):
    output_directory = tmp_path / "output"
    assert run_cli("evaluate", data_directory, "--model", trained_model.directory, "--out", output_directory)[0] == 0
    assert '"mauc": 1.0' in json.dumps(json.loads((output_directory / "metrics.json").read_text()))
    assert list(output_directory.rglob("anomaly_score_fan_id_00.csv"))


def test_a_modified_machines_file_is_rejected(stub_model):
    (stub_model.directory / "machines.npz").write_bytes(b"modified")
    with pytest.raises(ModelError, match=r"machines\.npz"):
        humscope.load(stub_model.directory)


@pytest.mark.parametrize(
    ("clip_counts", "options", "expected_status", "message"),
    [
        ([4], [], 1, "humscope learn"),
        ([4, 2], [], 1, "pump/id_00: each machine needs at least 3"),
        ([4, 4], ["--shuffle-groups", 3], 2, "must divide 128"),
        ([4, 4], ["--reuse", "washer", "--epochs", 1], 2, "does not apply with --reuse"),
    ],
)
def test_invalid_data_or_options_are_rejected(run_cli, tmp_path, clip_counts, options, expected_status, message):
    for machine, clip_count in zip(TRAINED_MACHINES, clip_counts, strict=False):
        write_training_clips(tmp_path / "data", machine, clip_count)
    status, _, errors = run_cli("train", tmp_path / "data", "--arch", "ata-mstf", "--out", tmp_path / "model", *options)
    assert status == expected_status and message in errors


def test_the_record_has_validation_metrics_and_a_confusion_matrix(trained_model):
    header, *rows = (line.split(",") for line in (trained_model.directory / "history.csv").read_text().splitlines())
    assert [row[header.index("epoch")] for row in rows if all(row)] == list("12345")
    assert (trained_model.directory / "confusion-ata_mstf.csv").read_text().startswith("true class,fan/id_00,")


def test_fine_tuning_on_other_machines_keeps_all_weights_but_the_class_centers(trained_model, tmp_path):
    for machine in ("fan/id_00", "drill/id_07"):
        write_training_clips(tmp_path / "data", machine, CLIPS_PER_MACHINE)
    with (
        patch("humscope.training.ata_mstf.fit_network", side_effect=InterruptedError) as fit_spy,
        pytest.raises(InterruptedError),
    ):
        humscope.train(tmp_path / "data", tmp_path / "model", "ata-mstf", init=trained_model.directory)
    network, loader, *_ = fit_spy.call_args.args
    is_equal = list(
        map(np.array_equal, network.get_weights(), trained_model.networks[NETWORK_NAME].to_keras().get_weights())
    )
    assert is_equal == [True] * (len(is_equal) - 1) + [False]
    assert loader.config.epochs == 40
