import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from humscope.bearings.diagnosis import DEFAULT_SLIP, diagnose_bearing
from humscope.bearings.geometry import Bearing
from humscope.core.errors import UsageError
from humscope.core.filesystem import find_files
from humscope.preprocessing.simulator import generate_impacts, simulate
from humscope.preprocessing.writing import write_wav

RATE = 16_000
DIMENSIONS = {"balls": 9, "ball_diameter": 0.3126, "pitch_diameter": 1.537}
#: The 6205 drive-end bearing of the Case Western Reserve data set.
BEARING = Bearing(rpm=1797, **DIMENSIONS)
CLI_OPTIONS = ["--rpm", 1797, "--balls", 9, "--ball-diameter", 0.3126, "--pitch-diameter", 1.537]


def simulate_impacts(rate_hz, duration_s=6, resonance_hz=4000, seed=0):
    """Return periodic impacts in white noise, at an SNR of 0 dB."""
    rng = np.random.default_rng(seed)
    samples = generate_impacts(
        duration_s * RATE, RATE, rng, impact_rate_hz=rate_hz, resonance_hz=resonance_hz, decay_s=0.0008
    )
    return 0.02 * (samples + rng.standard_normal(len(samples)))


def diagnose_samples(samples, bearing=BEARING, slip=DEFAULT_SLIP):
    return diagnose_bearing(samples, bearing, sample_rate=RATE, slip=slip)


def test_fault_frequencies_match_the_published_orders_of_a_6205():
    orders = {part: rate_hz / BEARING.shaft_hz for part, rate_hz in BEARING.fault_rates_hz.items()}
    assert orders == pytest.approx({"inner_race": 5.4152, "outer_race": 3.5848, "cage": 0.39828, "ball": 4.7135}, 1e-3)


@given(part=st.sampled_from(list(BEARING.fault_rates_hz)), slip=st.floats(-0.015, 0.015), seed=st.integers(0, 99))
def test_each_part_is_identified_despite_slip(part, slip, seed):
    rate_hz = BEARING.fault_rates_hz[part] * (1 + slip)
    result = diagnose_samples(simulate_impacts(rate_hz, seed=seed))
    assert result.fault == part
    assert result.parts[part].found_hz == pytest.approx(rate_hz, rel=0.005)


@pytest.mark.parametrize("resonance_hz", [2200, 6100])
def test_the_band_contains_the_resonance_despite_a_transient(resonance_hz):
    samples = simulate_impacts(107.4, resonance_hz=resonance_hz)
    samples[RATE] = 0.9
    result = diagnose_samples(samples)
    assert result.band.low_hz < resonance_hz < result.band.high_hz <= result.band.low_hz + RATE / 4
    assert result.fault == "outer_race"


@given(seed=st.integers(0, 999), rpm=st.floats(400, 4000))
def test_white_noise_gives_no_fault(seed, rpm):
    noise = np.random.default_rng(seed).normal(0, 0.1, 3 * RATE)
    result = diagnose_samples(noise, Bearing(rpm=rpm, **DIMENSIONS))
    assert (result.fault, result.cause) == ("none", None)


def test_a_rate_outside_the_slip_gives_no_fault():
    assert diagnose_samples(simulate_impacts(107.4 * 1.04)).fault == "none"
    assert diagnose_samples(simulate_impacts(107.4 * 1.04), slip=0.05).fault == "outer_race"


@pytest.mark.parametrize(
    ("bearing", "rate_hz", "source"),
    [
        (Bearing(rpm=1500, balls=8, ball_diameter=6.75, pitch_diameter=28.5), 75, "3 times the shaft"),
        (Bearing(rpm=2010, **DIMENSIONS), 120, "mains"),
        (BEARING, 107.4 / 5, "slower beat"),
    ],
)
def test_harmonics_of_other_sources_give_no_fault(bearing, rate_hz, source):
    result = diagnose_samples(simulate_impacts(rate_hz), bearing)
    assert result.fault == "none"
    assert source in result.parts["outer_race"].mistaken_for


@pytest.mark.parametrize(
    ("samples", "bearing", "cause"),
    [
        (np.zeros(3 * RATE), BEARING, "silent"),
        (simulate_impacts(107.4)[:3000], BEARING, "too_short"),
        (simulate_impacts(107.4), Bearing(rpm=60, **DIMENSIONS), "too_short"),
        (simulate_impacts(107.4), Bearing(rpm=50_000, **DIMENSIONS), "narrow_band"),
    ],
)
def test_unusable_audio_reports_the_cause(samples, bearing, cause):
    result = diagnose_samples(samples, bearing)
    assert (result.fault, result.cause, result.headline) == ("none", cause, "Cannot judge")


@pytest.mark.parametrize("silence_s", [20, 20.5, 45])
def test_audio_after_the_analyzed_interval_does_not_hide_silence(tmp_path, silence_s):
    samples = np.concatenate([np.zeros(round(silence_s * RATE)), np.random.default_rng(0).normal(0, 0.1, 10 * RATE)])
    for source in (samples, write_wav(tmp_path / "late.wav", samples, RATE)):
        result = diagnose_bearing(source, BEARING, sample_rate=RATE)
        assert (result.cause, result.analysed_s) == ("silent", 20)


def test_clipping_after_the_analyzed_interval_is_ignored():
    samples = simulate_impacts(107.4, duration_s=30)
    samples[20 * RATE :] = np.clip(100 * samples[20 * RATE :], -1, 1)
    result = diagnose_samples(samples)
    assert (result.fault, result.cause) == ("outer_race", None)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rpm": 0}, "speed"),
        ({"rpm": float("nan")}, "speed"),
        ({"balls": 1}, "number of balls"),
        ({"balls": 18}, "do not fit"),
        ({"pitch_diameter": 39.04}, "too small"),
        ({"ball_diameter": 7.94}, "smaller than the pitch"),
        ({"contact_angle_deg": 120}, "contact angle"),
    ],
)
def test_invalid_geometry_is_rejected(overrides, message):
    with pytest.raises(UsageError, match=message):
        Bearing(**{"rpm": 1797, **DIMENSIONS, **overrides})


def test_the_command_prints_json_and_writes_a_report(run_cli, tmp_path):
    path = write_wav(tmp_path / "<b>.wav", simulate_impacts(162.2), RATE)
    exit_code, output, _ = run_cli("bearing", path, *CLI_OPTIONS, "--json", "--report", tmp_path / "report.html")
    assert (exit_code, json.loads(output)["fault"]) == (0, "inner_race")
    report = (tmp_path / "report.html").read_text()
    assert "Inner race fault" in report
    assert "&lt;b&gt;.wav" in report


def test_the_command_prints_a_summary_and_sets_the_exit_code(run_cli, tmp_path):
    path = write_wav(tmp_path / "washer.wav", simulate(rate=RATE), RATE)
    assert "No fault stands clear" in run_cli("bearing", path, *CLI_OPTIONS)[1]
    assert run_cli("bearing", tmp_path / "missing.wav", *CLI_OPTIONS)[0] == 1
    assert run_cli("bearing", path, *CLI_OPTIONS, "--slip", 2)[0] == 2
    original_bytes = path.read_bytes()
    assert run_cli("bearing", path, *CLI_OPTIONS, "--report", path)[0] == 2
    assert path.read_bytes() == original_bytes


@pytest.mark.parametrize(
    ("name", "allowed_faults"),
    [
        ("IR007", {"inner_race"}),
        ("IR021", {"inner_race"}),
        ("OR007", {"outer_race"}),
        ("OR021", {"outer_race"}),
        ("B007", {"ball", "none"}),
        ("B021", {"ball", "none"}),
        ("Normal", {"none"}),
    ],
)
def test_real_bearings_get_no_wrong_fault(recordings_directory, name, allowed_faults):
    assert diagnose_bearing(recordings_directory / "bearings" / f"{name}_0.flac", BEARING).fault in allowed_faults


def test_real_healthy_machines_give_no_fault(recordings_directory):
    clips = list(find_files(sorted(recordings_directory.glob("mimii/*/*/normal"))))[::5]
    assert [diagnose_bearing(clip, BEARING).fault for clip in clips] == ["none"] * 24
