"""Changes of speed, microphone and room, which are no faults, and gross changes that must never be normal."""

import numpy as np
import pytest
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import fftconvolve

import humscope
from helpers.audio import RATE
from humscope.core.filesystem import list_recordings
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.simulator import generate_band_noise

SPEED_CHANGES = st.floats(0.04, 0.1) | st.floats(-0.1, -0.04)


def change_speed(samples, change):
    return soxr.resample(samples, RATE * (1 + change), RATE)


def apply_response(samples, impulse_response):
    filtered = fftconvolve(samples, impulse_response)[: len(samples)]
    return filtered * samples.std() / filtered.std()


def generate_room_response(seed):
    """Return the direct sound, and a reverberation of the same energy that decays by 60 dB in 0.5 s."""
    reverberation = np.random.default_rng(seed).standard_normal(RATE // 2) * np.logspace(0, -3, RATE // 2)
    return np.concatenate([[np.linalg.norm(reverberation)], reverberation[1:]])


@settings(max_examples=8)
@given(change=SPEED_CHANGES)
def test_a_speed_change_is_reported_and_is_no_fault(trained_profile, simulate_clip, change):
    result = trained_profile.check(change_speed(simulate_clip(23, duration_s=11), change)[: 10 * RATE], RATE)
    assert result.verdict == "normal"
    if result.severity == "warning":
        direction = "faster" if change > 0 else "slower"
        assert any(f"ran {abs(change) + error:.0%} {direction}" in result.reason for error in (-0.01, 0, 0.01))


def test_a_large_speed_change_is_a_warning(trained_profile, simulate_clip):
    result = trained_profile.check(change_speed(simulate_clip(23, duration_s=11), 0.1), RATE)
    assert (result.verdict, result.severity) == ("normal", "warning")
    assert " faster than when learnt" in result.reason


@settings(max_examples=8)
@given(change=SPEED_CHANGES, fault=st.sampled_from(["bearing", "unbalance", "squeal"]))
def test_a_speed_change_does_not_hide_a_fault(trained_profile, simulate_clip, change, fault):
    assert trained_profile.check(change_speed(simulate_clip(23, fault), change), RATE).verdict == "abnormal"


@pytest.mark.parametrize("seed", range(3))
def test_a_room_is_a_warning_unless_the_microphone_is_fixed(trained_profile, simulate_clip, seed):
    samples = apply_response(simulate_clip(23), generate_room_response(seed))
    result = trained_profile.check(samples, RATE)
    assert (result.verdict, result.severity) == ("normal", "warning")
    assert "as with another room or position" in result.reason
    assert trained_profile.check(samples, RATE, fixed_microphone=True).verdict == "abnormal"


@pytest.mark.parametrize("fault", ["bearing", "squeal"])
def test_a_room_does_not_hide_a_strong_fault(trained_profile, simulate_clip, fault):
    samples = apply_response(simulate_clip(23, fault), generate_room_response(0))
    assert trained_profile.check(samples, RATE).verdict == "abnormal"


@pytest.mark.parametrize("seed", range(3))
def test_knocking_is_not_taken_for_another_microphone(trained_profile, simulate_clip, seed):
    clip, rng = simulate_clip(23), np.random.default_rng(seed)
    noise = generate_band_noise(len(clip), RATE, rng, low_hz=2000, high_hz=3000)
    knocks = 4 * clip.std() * noise / noise.std() * np.exp(-(np.arange(len(clip)) / RATE % 0.2) / 0.008)
    assert trained_profile.check((clip + knocks) / 2, RATE).verdict == "abnormal"


@settings(max_examples=8)
@given(start_s=st.floats(0, 9), gain=st.floats(8, 20))
def test_one_loud_impact_is_not_taken_for_a_room(trained_profile, simulate_clip, start_s, gain):
    samples = simulate_clip(23) / 20
    impact = np.random.default_rng(0).standard_normal(RATE) * np.logspace(0, -3, RATE)
    samples[int(start_s * RATE) :][:RATE] += gain * samples.std() * impact
    result = trained_profile.check(samples, RATE)
    assert result.verdict != "normal" and "another room" not in result.reason


@settings(max_examples=10)
@given(frequency_hz=st.floats(1000, 7000))
def test_a_whistle_as_loud_as_the_machine_is_abnormal(trained_profile, simulate_clip, frequency_hz):
    clip = simulate_clip(23)
    whistle = np.sqrt(2) * clip.std() * np.sin(2 * np.pi * frequency_hz * np.arange(len(clip)) / RATE)
    assert trained_profile.check((clip + whistle) / 2, RATE).verdict == "abnormal"


@pytest.mark.parametrize("machine", ["fan/id_00", "pump/id_00", "slider/id_02", "valve/id_02"])
def test_white_noise_is_not_normal_for_a_real_machine(recordings_directory, machine):
    paths = list_recordings(recordings_directory / "mimii" / machine / "normal")
    noise = Recording(paths[0], rate=RATE).read().std() * np.random.default_rng(0).standard_normal(10 * RATE)
    assert humscope.learn(paths).check(noise, RATE).verdict != "normal"


def test_at_most_a_tenth_of_real_machines_are_flagged_when_they_run_faster(recordings_directory):
    results = []
    for directory in recordings_directory.glob("mimii/*/*/normal"):
        paths = list_recordings(directory)
        profile = humscope.learn(paths[:8])
        results += (profile.check(change_speed(Recording(path, rate=RATE).read(), 0.06), RATE) for path in paths[8:])
    assert np.mean([result.verdict != "normal" for result in results]) <= 0.1
    assert np.mean(["ran 6% faster" in result.reason for result in results]) >= 0.75


def test_the_background_of_a_real_faulty_valve_is_not_taken_for_another_microphone(recordings_directory):
    healthy_paths = [sorted(recordings_directory.glob(f"valve/*_normal_*_pat_{pattern}*")) for pattern in ("00", "02")]
    profile = humscope.learn([path for paths in healthy_paths for path in paths[15:]])
    verdicts = [profile.check(path).verdict for path in recordings_directory.glob("valve/*_anomaly_*")]
    assert verdicts.count("abnormal") >= 0.95 * len(verdicts)
