"""The two-stage kind, tested on the bundled washer model."""

import subprocess
import sys
import tracemalloc
from itertools import product
from unittest.mock import Mock

import numpy as np
import pytest
import soxr

import humscope
from humscope.core.errors import Advice
from humscope.core.paths import get_bundled_directory
from humscope.kinds.gate import BACKGROUND, DISTANCE, MACHINE, RIPPLE, GatedScale
from humscope.kinds.network import LiteRunner
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.augmentation import mix_at_snr
from humscope.preprocessing.simulator import RATE, generate_band_noise, generate_tone, simulate
from humscope.preprocessing.writing import write_wav
from humscope.report.summary import summarize_outcome

STAGE1_NAMES = ("stage1", "second_opinion")


@pytest.fixture(scope="module")
def washer():
    return humscope.load()


def read_clips(recordings_directory, pattern):
    clips = [Recording(path, rate=RATE).read() for path in sorted((recordings_directory / "washers").glob(pattern))]
    assert clips
    return clips


def build_wash_cycle(recordings_directory, duration_min):
    """Return washing with pauses of background noise and silence, then 2 min of spinning, from held-out clips."""
    wash, spin = (np.concatenate(read_clips(recordings_directory, f"01*/01-{mode}*/0[123].flac")) for mode in (3, 2))
    background = 0.1 * np.concatenate(read_clips(recordings_directory, "01*/01-1*/1?.flac"))
    silence = np.zeros(40 * RATE, np.float32)
    washing = np.concatenate([np.tile(wash, 3), background[: 15 * RATE], np.tile(wash, 2), silence])
    return np.concatenate([np.resize(washing, (duration_min - 2) * 60 * RATE), np.resize(spin, 120 * RATE)])


def generate_noise(slope_db_per_octave):
    rng = np.random.default_rng(1)
    return 0.05 * generate_band_noise(
        5 * RATE, RATE, rng, low_hz=20, high_hz=RATE, slope_db_per_octave=slope_db_per_octave
    )


@pytest.mark.parametrize(
    ("class_number", "condition"), [("00-2", "Abnormal"), ("00-3", "Abnormal"), ("01-2", "Normal"), ("01-3", "Normal")]
)
def test_both_stages_classify_the_authors_recordings(recordings_directory, washer, class_number, condition):
    result = washer.check(recordings_directory / "originals" / f"washer_{class_number}_01.wav")
    assert (result.verdict, result.stage1_class) == (condition.lower(), f"{class_number[:2]} - {condition}")
    assert result.stage2_class.startswith(class_number)
    assert result.final_prediction == f"{condition} → {result.stage2_class}"
    assert result.stage2_confidence == max(result.stage2_probabilities.values())


def test_background_noise_gets_no_verdict(recordings_directory, washer):
    for samples in read_clips(recordings_directory, "*/*Background*/*.flac"):
        result = washer.check(samples, RATE)
        assert (result.verdict, result.label, result.stage2_class) == ("cannot_judge", None, None)


def test_a_healthy_hour_is_normal_and_one_faulty_minute_is_located(recordings_directory, washer):
    samples = build_wash_cycle(recordings_directory, 60)
    assert washer.check(samples, RATE).verdict == "normal"
    fault = np.concatenate(read_clips(recordings_directory, "00*/00-3*/0[123].flac"))
    samples[1800 * RATE : 1860 * RATE] = np.resize(fault, 60 * RATE)
    result = washer.check(samples, RATE)
    assert result.verdict == "abnormal"
    (interval,) = result.abnormal_intervals
    assert (interval.start_s, interval.end_s) == pytest.approx((1800, 1860), abs=5)


def test_a_fault_of_7_s_within_90_s_is_abnormal(recordings_directory, washer):
    healthy, fault = (np.concatenate(read_clips(recordings_directory, f"*/0{side}-3*/0[123].flac")) for side in (1, 0))
    samples = np.resize(healthy, 90 * RATE)
    samples[40 * RATE : 47 * RATE] = np.resize(fault, 7 * RATE)
    result = washer.check(samples, RATE)
    (interval,) = result.abnormal_intervals
    assert (result.verdict, result.stage2_class[:4]) == ("abnormal", "00-3")
    assert (interval.start_s, interval.end_s) == pytest.approx((40, 47), abs=3)


@pytest.mark.parametrize("saved_rate", [8000, 48_000])
@pytest.mark.parametrize(("side", "expected"), [("00", "abnormal"), ("01", "normal")])
def test_8_khz_audio_is_judged_and_its_missing_band_named(recordings_directory, washer, saved_rate, side, expected):
    for samples in read_clips(recordings_directory, f"*/{side}-[23]*/0[123].flac"):
        result = washer.check(soxr.resample(soxr.resample(samples, RATE, 8000), 8000, saved_rate) / 2, saved_rate)
        assert (result.verdict, result.omissions[0].kind) == (expected, "band")


def test_a_healthy_washer_that_was_recorded_at_8_khz_gets_verdicts(recordings_directory, washer):
    verdicts = [washer.check(path).verdict for path in sorted(recordings_directory.glob("washer-cycle/*.flac"))[::4]]
    assert "normal" in verdicts
    assert "abnormal" not in verdicts


def test_peak_memory_is_independent_of_the_duration(tmp_path, washer):
    def measure_peak_bytes(duration_min):
        path = write_wav(tmp_path / "long.wav", np.tile(simulate(duration_s=60), duration_min), RATE)
        tracemalloc.start()
        try:
            washer.check(path)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_bytes(12) < 1.2 * measure_peak_bytes(2)


def test_a_squeal_added_to_a_healthy_washer_is_never_normal_and_is_located(recordings_directory, washer):
    for samples in read_clips(recordings_directory, "01*/01-[23]*/0[123].flac"):
        squeal = generate_tone(len(samples), RATE, np.random.default_rng(0), frequency_hz=2600)
        result = washer.check(0.3 * mix_at_snr(samples, squeal, 0), RATE)
        assert (result.verdict, result.cause) in {("cannot_judge", "unfamiliar"), ("abnormal", None)}
        assert any(abs(finding.low_hz - 2600) < 130 and finding.hints for finding in result.findings)


def test_household_washers_with_an_added_buzz_are_rarely_normal(recordings_directory, washer):
    verdicts = []
    for samples, fundamental_hz in product(read_clips(recordings_directory, "../home-washers/*.flac"), (100, 120)):
        phase = 2 * np.pi * fundamental_hz * np.arange(len(samples)) / RATE
        buzz = sum(np.sin(order * phase) / order for order in range(1, 30))
        verdicts.append(washer.check(0.1 * mix_at_snr(samples, buzz, 0), RATE).verdict)
    assert verdicts.count("normal") <= 0.05 * len(verdicts)


@pytest.mark.parametrize(
    ("score", "background_probability", "cause"),
    [(0.8, 0.0, None), (0.8, 0.4, "uncertain"), (0.99, 0.3, None), (0.05, 0.4, None)],
)
def test_a_fault_needs_a_machine_that_is_likely_running(washer, score, background_probability, cause):
    outputs = np.zeros((1, RIPPLE + 1))
    outputs[0, [MACHINE, BACKGROUND, DISTANCE]] = 1 - background_probability, background_probability, -1
    meter = Mock(**{"compute_low_level_db.return_value": -30.0})
    scale = GatedScale(washer.gate, washer.meta["thresholds"])
    assert scale.build_evidence((0, 3), score, outputs, meter).cause == cause


@pytest.mark.parametrize("slope_db_per_octave", [0, -3, -6])
def test_broadband_noise_is_unfamiliar(washer, slope_db_per_octave):
    result = washer.check(generate_noise(slope_db_per_octave), RATE)
    assert (result.verdict, result.cause) == ("cannot_judge", "unfamiliar")


def test_the_unfamiliar_reason_carries_an_advice_code(washer):
    result = washer.check(generate_noise(0), RATE)
    assert result.reason.endswith("sounds right today, let `humscope learn` learn it.")
    assert result.format_reason({Advice.LEARN_UNFAMILIAR: "learn it"}).endswith("sounds right today, learn it.")


def test_6_khz_audio_is_narrow_band(washer):
    assert washer.check(simulate(rate=6000), 6000).cause == "narrow_band"


def test_8_khz_audio_is_narrow_band_for_a_model_that_was_not_trained_for_it():
    model = humscope.load()
    del model.meta["narrow_band"]
    assert model.check(simulate(rate=8000), 8000).cause == "narrow_band"


def test_use_runners_applies_within_its_block_only(washer):
    samples = simulate()
    original_result = washer.check(samples, RATE)
    with washer.use_runners(dict.fromkeys(STAGE1_NAMES, lambda inputs: [np.full((len(inputs), 2), 0.5)])):
        assert washer.check(samples, RATE).score == 0.5
    assert washer.check(samples, RATE) == original_result


def test_a_runner_can_be_assigned_as_the_example_of_an_export_does():
    model, samples = humscope.load(), simulate()
    original_score = model.check(samples, RATE).score
    for name in STAGE1_NAMES:
        runner = LiteRunner((get_bundled_directory() / f"{name}.tflite").read_bytes())
        vars(model)["networks"][name].run = lambda inputs, runner=runner: [runner(inputs)[0][:, ::-1]]
    assert model.check(samples, RATE).score == pytest.approx(1 - original_score, abs=1e-5)


def test_the_bundled_model_is_under_5_mb():
    assert sum(path.stat().st_size for path in get_bundled_directory().iterdir() if path.is_file()) < 5e6


def test_checking_imports_no_heavy_package(tmp_path):
    path = write_wav(tmp_path / "squeal.wav", simulate("spin", "squeal"), RATE)
    program = "import sys, humscope; humscope.load().check(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True, check=True).stdout
    assert "ai_edge_litert" in modules.split()
    assert not {"tensorflow", "keras", "librosa", "matplotlib", "sklearn"} & set(modules.split())


def test_everyday_sounds_get_findings_and_no_washer_hints(recordings_directory, washer):
    paths = sorted(recordings_directory.glob("everyday/*/*.flac"))[::4]
    findings = [finding for path in paths for finding in washer.check(path).findings]
    assert findings and not any(finding.hints for finding in findings)


@pytest.mark.parametrize(("pattern", "phase"), [("00*/00-2*/0[123].flac", "spin"), ("00*/00-3*/0[123].flac", "wash")])
def test_a_real_faulty_washer_gets_its_phase_a_finding_and_a_few_hints(recordings_directory, washer, pattern, phase):
    for samples in read_clips(recordings_directory, pattern):
        result = washer.check(samples, RATE)
        hints = [hint for finding in result.findings for hint in finding.hints]
        assert result.reason.startswith(f"This sounds like a faulty washer during the {phase}; ")
        assert result.findings[0].text in result.reason
        assert result.stage2_class.endswith("mode noise")
        assert 1 <= len(set(hints)) == len(hints) <= 6
        assert summarize_outcome(result).headline == f"Abnormal during the {phase}"
