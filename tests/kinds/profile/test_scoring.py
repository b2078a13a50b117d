"""The verdicts of a profile, and their robustness to the recording conditions."""

import json
import tracemalloc

import numpy as np
import pytest
import soxr
from hypothesis import given
from hypothesis import strategies as st

import humscope
from helpers.audio import RATE
from humscope.core.errors import Advice
from humscope.preprocessing.augmentation import apply_codec
from humscope.preprocessing.simulator import generate_band_noise, generate_tone

HEADROOM_GAIN = 0.25  # Allows 10 dB of amplification without clipping.


@pytest.fixture(scope="module")
def attenuated_profile(simulate_clip):
    return humscope.learn([HEADROOM_GAIN * simulate_clip(seed) for seed in range(9)], sample_rate=RATE)


@pytest.mark.parametrize("duration_s", [1, 3, 6.5, 10, 25])
def test_healthy_audio_is_normal_and_faults_are_abnormal_at_any_duration(trained_profile, simulate_clip, duration_s):
    faults = (None, "bearing", "unbalance", "squeal")
    results = [trained_profile.check(simulate_clip(20, fault, duration_s=duration_s), RATE) for fault in faults]
    assert [result.verdict for result in results] == ["normal", "abnormal", "abnormal", "abnormal"]
    for result in results:
        assert (result.score > result.threshold) == bool(result.findings) == (result.verdict == "abnormal")
        assert result.timeline[-1].end_s == pytest.approx(duration_s, abs=0.01)
        json.dumps(result.to_dict(), allow_nan=False)


@given(gain_db=st.floats(-12, 10), fault=st.sampled_from([None, "bearing", "unbalance"]))
def test_gain_is_reported_and_does_not_change_the_score(attenuated_profile, simulate_clip, gain_db, fault):
    samples = HEADROOM_GAIN * simulate_clip(21, fault, duration_s=3)
    original = attenuated_profile.check(samples, RATE)
    scaled = attenuated_profile.check(samples * 10 ** (gain_db / 20), RATE)
    assert (scaled.verdict, scaled.score) == (original.verdict, pytest.approx(original.score, abs=0.01))
    assert scaled.level_change_db - original.level_change_db == pytest.approx(gain_db, abs=0.11)


@pytest.mark.parametrize(("fault", "gain_db"), [(None, -30), ("bearing", -32), ("unbalance", -36)])
def test_large_attenuation_gets_no_verdict_and_is_not_called_a_stop(trained_profile, simulate_clip, fault, gain_db):
    samples = simulate_clip(21, fault, duration_s=3)
    original, scaled = trained_profile.check(samples, RATE), trained_profile.check(samples * 10 ** (gain_db / 20), RATE)
    assert (scaled.cause, scaled.score) == ("uncertain", None)
    assert "check the gain" in scaled.reason and "stopped" not in scaled.reason
    assert scaled.level_change_db - original.level_change_db == pytest.approx(gain_db, abs=0.11)


@pytest.mark.parametrize(
    ("fault", "gain_db"), [("bearing", -24), ("bearing", -30), ("unbalance", -24), ("unbalance", -34)]
)
def test_a_fault_keeps_its_score_down_to_the_level_of_a_stop(trained_profile, simulate_clip, fault, gain_db):
    samples = simulate_clip(21, fault, duration_s=3)
    original, scaled = trained_profile.check(samples, RATE), trained_profile.check(samples * 10 ** (gain_db / 20), RATE)
    assert (scaled.verdict, scaled.score) == ("abnormal", pytest.approx(original.score, abs=0.01))
    assert scaled.level_change_db - original.level_change_db == pytest.approx(gain_db, abs=0.11)


@given(fault=st.sampled_from(["bearing", "unbalance", "squeal"]), gain_db=st.floats(-22, -13))
def test_a_fault_that_is_far_quieter_than_the_machine_is_abnormal(trained_profile, simulate_clip, fault, gain_db):
    quiet_fault = simulate_clip(21, fault) * 10 ** (gain_db / 20)
    assert trained_profile.check(quiet_fault, RATE).verdict == "abnormal"
    assert trained_profile.check(np.concatenate([simulate_clip(20), quiet_fault]), RATE).verdict == "abnormal"


@pytest.mark.parametrize("gain_db", [-10, 10])
def test_level_counts_only_with_a_fixed_microphone(trained_profile, simulate_clip, gain_db):
    samples = simulate_clip(21) * 10 ** (gain_db / 20)
    default_result = trained_profile.check(samples, RATE)
    fixed_result = trained_profile.check(samples, RATE, fixed_microphone=True)
    assert (default_result.verdict, fixed_result.verdict) == ("normal", "abnormal")
    assert "than when learnt" in default_result.reason
    assert fixed_result.findings[0].size_db == pytest.approx(gain_db, abs=2.5)


@pytest.mark.parametrize("fault", [None, "squeal"])
def test_verdict_is_invariant_to_sample_rate_and_codec(trained_profile, simulate_clip, fault):
    clip = simulate_clip(22, fault)
    narrowband = soxr.resample(clip, RATE, 8000)
    sources = [
        (soxr.resample(clip, RATE, 44_100), 44_100),
        (narrowband, 8000),
        (soxr.resample(narrowband, 8000, 48_000), 48_000),
        (apply_codec(clip, RATE, codec="aac"), RATE),
    ]
    results = [trained_profile.check(*source) for source in sources]
    assert {result.verdict for result in results} == {"abnormal" if fault else "normal"}
    assert ["could be compared" in result.reason for result in results] == [False, True, True, False]


def test_insufficient_bandwidth_is_reported_as_narrow_band(trained_profile, simulate_clip):
    assert trained_profile.check(soxr.resample(simulate_clip(22), RATE, 4000), 4000).cause == "narrow_band"


def test_tone_above_the_band_of_a_low_frequency_machine_is_found():
    rng = np.random.default_rng(0)
    clips = [0.05 * generate_band_noise(3 * RATE, RATE, rng, low_hz=100, high_hz=1500) for _ in range(9)]
    profile = humscope.learn(clips[:8], sample_rate=RATE)
    assert profile.check(clips[8], RATE).verdict == "normal"
    result = profile.check(clips[8] + 0.005 * generate_tone(3 * RATE, RATE, rng, frequency_hz=6000, fm_depth=0), RATE)
    assert result.findings[0].low_hz == pytest.approx(6000, rel=0.01)


def test_edge_of_a_loud_noise_band_is_not_detected_as_a_codec_cutoff(trained_profile, simulate_clip):
    hiss = generate_band_noise(3 * RATE, RATE, np.random.default_rng(0), low_hz=2400, high_hz=4900)
    result = trained_profile.check(simulate_clip(20, duration_s=3) + 0.05 * hiss, RATE)
    assert (result.verdict, "could be compared" in result.reason) == ("abnormal", False)


def test_codec_noise_in_empty_bands_is_normal(simulate_clip):
    def simulate_narrowband_clip(seed):
        return soxr.resample(soxr.resample(simulate_clip(seed, duration_s=3), RATE, 8000), 8000, RATE)

    profile = humscope.learn([simulate_narrowband_clip(seed) for seed in range(8)], sample_rate=RATE)
    assert profile.check(apply_codec(simulate_narrowband_clip(20), RATE, codec="aac"), RATE).verdict == "normal"


def test_changed_frequency_response_is_a_warning_unless_the_microphone_is_fixed(trained_profile, simulate_clip):
    frequencies_hz = np.fft.rfftfreq(10 * RATE, 1 / RATE)
    response_db = np.interp(frequencies_hz, [500, 1500], [0, 7])
    samples = np.fft.irfft(np.fft.rfft(simulate_clip(23)) * 10 ** (response_db / 20))
    result = trained_profile.check(samples, RATE)
    assert (result.verdict, result.severity) == ("normal", "warning")
    assert "as with another microphone or position" in result.reason
    assert trained_profile.check(samples, RATE, fixed_microphone=True).verdict == "abnormal"

    quiet_result = trained_profile.check(samples / 3, RATE)
    remark = f"it is {-quiet_result.level_change_db:.0f} dB quieter than when learnt, which is not counted"
    assert quiet_result.reason.endswith(f"if neither has changed, check with --fixed-microphone; {remark}.")
    assert quiet_result.format_reason({Advice.FIX_MICROPHONE: "ADVICE"}).endswith(
        f"if neither has changed, ADVICE; {remark}."
    )


def test_speed_change_is_normal_only_within_the_tolerance(trained_profile, simulate_clip):
    assert trained_profile.check(simulate_clip(23), round(1.015 * RATE)).verdict == "normal"
    assert trained_profile.check(simulate_clip(23), round(1.15 * RATE)).verdict == "abnormal"


@pytest.mark.parametrize("background_gain", [1, 5])
def test_background_noise_is_reported_as_a_stopped_machine(trained_profile, simulate_clip, background_gain):
    result = trained_profile.check(background_gain * simulate_clip(24, mode="room", duration_s=4), RATE)
    assert (result.verdict, result.cause, result.score) == ("cannot_judge", "no_machine", None)
    assert result.level_change_db < -8


def test_quiet_background_with_tones_and_impacts_is_reported_as_a_stopped_machine(trained_profile, simulate_clip):
    background = simulate_clip(24, "unbalance", mode="wash")
    gain = simulate_clip(20).std() / background.std() / 10 ** (16 / 20)
    assert trained_profile.check(gain * background, RATE).cause == "no_machine"


def test_a_stop_is_left_out_and_named(trained_profile, simulate_clip):
    pause = simulate_clip(24, mode="room", duration_s=23)
    clips = [simulate_clip(20), simulate_clip(21)[: 4 * RATE], pause, simulate_clip(22), simulate_clip(23)]
    result = trained_profile.check(np.concatenate(clips), RATE)
    assert result.verdict == "normal"
    (omission,) = result.omissions
    assert (omission.kind, omission.duration_s) == ("stopped", pytest.approx(23, abs=2))
    assert omission.text in result.reason
    assert result.analyzed_s == pytest.approx(57 - omission.duration_s)
    # The stop lasts from 14 s to 37 s. The window from 5 s is normal as a whole, and so is not split.
    spans_s = [
        (window.start_s, window.end_s) for window in result.timeline if window.end_s > 10 and window.start_s < 40
    ]
    assert spans_s == [(5, 15), (10, 13.25), (37.75, 40), (37.75, 45)]


@pytest.mark.parametrize("duration_s", [5, 60])
def test_a_tone_in_a_long_recording_is_abnormal_and_located(trained_profile, simulate_clip, duration_s):
    samples = np.concatenate([simulate_clip(seed) for seed in range(20, 26)] * 4)
    assert trained_profile.check(samples, RATE).verdict == "normal"
    squeal = generate_tone(duration_s * RATE, RATE, np.random.default_rng(0), frequency_hz=3100, fm_depth=0)
    samples[123 * RATE :][: len(squeal)] += 0.003 * squeal
    finding = trained_profile.check(samples, RATE).findings[0]
    assert finding.kind == "tone"
    assert (finding.start_s, finding.end_s) == pytest.approx((123, 123 + duration_s), abs=8)


def test_peak_memory_is_independent_of_duration(trained_profile, simulate_clip):
    def measure_peak_bytes(repeat_count):
        samples = np.tile(simulate_clip(20), repeat_count)
        tracemalloc.start()
        trained_profile.check(samples, RATE)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(90) < 1.2 * measure_peak_bytes(30)


def test_each_operating_mode_is_compared_with_its_own_windows(simulate_clip):
    clips = [simulate_clip(seed, mode=mode) for mode in ("wash", "spin") for seed in range(5)]
    profile = humscope.learn(clips, sample_rate=RATE)
    assert profile.warnings == []
    for mode in ("wash", "spin"):
        assert profile.check(simulate_clip(20, mode=mode), RATE).verdict == "normal"
        assert profile.check(simulate_clip(20, "bearing", mode=mode), RATE).verdict == "abnormal"


def simulate_clicks(seed, resonance_seed):
    """Return clicks in noise. `resonance_seed` selects their resonances, and does not affect the mel spectrum."""
    rng, time_s = np.random.default_rng(seed), np.arange(3 * RATE) / RATE
    resonances_hz = np.arange(2000, 7000, 125) + np.random.default_rng(resonance_seed).uniform(0, 125, 40)
    elapsed_s = (time_s + rng.random()) % 0.5
    partials = np.sin(2 * np.pi * resonances_hz * elapsed_s[:, None] + resonances_hz)
    clicks = partials.sum(axis=1) * np.exp(-elapsed_s / 0.02)
    return 0.01 * (clicks + rng.standard_normal(len(time_s)))


def test_modes_that_differ_only_in_resonances_are_distinguished():
    profile = humscope.learn([simulate_clicks(seed, seed % 2) for seed in range(20)], sample_rate=RATE)
    results = [profile.check(simulate_clicks(30, resonance_seed), RATE) for resonance_seed in range(3)]
    assert [result.verdict for result in results] == ["normal", "normal", "abnormal"]
    assert max(results[0].score, results[1].score) < 1
    assert any("rings at other pitches" in finding.text for finding in results[2].findings)


def test_amplitude_modulation_without_a_spectral_change_is_found(trained_profile, simulate_clip):
    frequencies_hz, time_s = np.fft.rfftfreq(10 * RATE, 1 / RATE), np.arange(10 * RATE) / RATE
    high_band = np.fft.irfft(np.fft.rfft(simulate_clip(20)) * (frequencies_hz > 3000))
    modulation = np.sin(2 * np.pi * np.cumsum(14 + 3 * np.sin(time_s * 5)) / RATE)
    result = trained_profile.check(simulate_clip(20) + 0.5 * modulation * high_band, RATE)
    finding = next(finding for finding in result.findings if "scraping" in finding.text)
    assert (finding.low_hz > 2700, finding.high_hz > 6000) == (True, True)


def test_real_valve_faults_are_detected_in_both_opening_patterns(recordings_directory):
    def list_paths_by_pattern(condition):
        return [
            sorted(recordings_directory.glob(f"valve/*_{condition}_*_pat_{pattern}.flac")) for pattern in ("00", "02")
        ]

    profile = humscope.learn([path for paths in list_paths_by_pattern("normal") for path in paths[:10]])
    for condition, expected_verdict in {"normal": "normal", "anomaly": "abnormal"}.items():
        test_paths = [path for paths in list_paths_by_pattern(condition) for path in paths[10:15]]
        assert {profile.check(path).verdict for path in test_paths} == {expected_verdict}


def test_faint_pump_faults_are_at_least_a_warning(recordings_directory):
    healthy_paths = sorted(recordings_directory.glob("mimii/pump/id_02/normal/*"))
    profile = humscope.learn(healthy_paths[:7])
    assert {profile.check(path).severity for path in healthy_paths[7:]} == {"ok"}
    results = [profile.check(path) for path in recordings_directory.glob("mimii/pump/id_02/abnormal/*")]
    assert {result.severity for result in results} == {"warning", "alarm"}
    assert not any(result.reason.startswith("Within") for result in results)


def test_attenuated_squeal_exceeds_the_healthy_range_only_at_its_frequency(trained_profile, simulate_clip):
    healthy_range = trained_profile.explain(simulate_clip(20, "squeal") / 3, RATE).healthy_range
    excess_db = healthy_range.measured_db - healthy_range.high_db
    assert healthy_range.frequencies_hz[excess_db.argmax()] == pytest.approx(2600, rel=0.02)
    assert np.mean((healthy_range.measured_db >= healthy_range.low_db) & (excess_db <= 0)) > 0.9


@given(st.sampled_from(["clicks", "sine", "steps", "half silent"]), st.floats(1, 4), st.integers(0, 9))
def test_synthetic_signal_is_never_normal_and_gives_a_finite_result(trained_profile, signal_type, duration_s, seed):
    indices, rng = np.arange(int(duration_s * RATE)), np.random.default_rng(seed)
    samples = {
        "clicks": 0.5 * (indices % (400 + 1000 * seed) == 0),
        "sine": 0.1 * np.sin(indices * (0.01 + seed / 4)),
        "steps": rng.standard_normal(len(indices)) * 0.1 ** (1 + indices // 3000 % 3),
        "half silent": 0.1 * rng.standard_normal(len(indices)) * (indices > len(indices) / 2),
    }[signal_type]
    result = trained_profile.check(samples, RATE)
    assert result.verdict != "normal"
    json.dumps(result.to_dict(), allow_nan=False)
