"""A machine whose sound is mostly one hum, in a room whose noise continues when it stops."""

import numpy as np
import pytest
from scipy.signal import butter, sosfilt

import humscope
from helpers.audio import RATE

DURATION_S = 5


def simulate_room(seed):
    """Noise with the steady tones of other equipment, which keep the fine structure when the machine stops."""
    times_s = np.arange(DURATION_S * RATE) / RATE
    tones = sum(np.sin(2 * np.pi * frequency_hz * times_s) for frequency_hz in np.geomspace(500, 7000, 40))
    return 0.01 * np.random.default_rng(seed).standard_normal(len(times_s)) + 0.001 * tones


def simulate_machine(seed, speed=1.0, hum_gain=1.0):
    hum = np.sin(2 * np.pi * 100 * speed * np.arange(DURATION_S * RATE) / RATE)
    return simulate_room(seed) + 0.02 * hum_gain * hum


@pytest.fixture(scope="module")
def hum_profile():
    return humscope.learn([simulate_machine(seed) for seed in range(9)], sample_rate=RATE)


def test_room_without_the_hum_is_a_stop(hum_profile):
    result = hum_profile.check(simulate_room(20), RATE)
    assert result.cause == "no_machine"
    assert "seems to be stopped" in result.reason


@pytest.mark.parametrize("speed", [0.99, 1.0, 1.01])
def test_attenuated_recording_is_normal(hum_profile, speed):
    assert hum_profile.check(0.4 * simulate_machine(20, speed), RATE).verdict == "normal"


@pytest.mark.parametrize("hum_gain", [0.6, 0.3, 0.15])
def test_weaker_hum_is_no_stop(hum_profile, hum_gain):
    assert hum_profile.check(simulate_machine(20, hum_gain=hum_gain), RATE).cause is None


def test_taught_fault_that_removes_the_hum_keeps_its_label():
    profile = humscope.learn([simulate_machine(seed) for seed in range(9)], sample_rate=RATE)
    profile.teach("belt", [simulate_room(seed) for seed in range(10, 15)], sample_rate=RATE)
    assert profile.check(simulate_room(20), RATE).label == "belt"


def test_microphone_without_bass_is_no_stop(hum_profile):
    high_pass = butter(2, 200, "highpass", fs=RATE, output="sos")
    assert hum_profile.check(sosfilt(high_pass, simulate_machine(20)), RATE).cause != "no_machine"


def test_fault_without_the_hum_stays_abnormal(hum_profile):
    squeal = 0.005 * np.sin(2 * np.pi * 3111 * np.arange(DURATION_S * RATE) / RATE)
    assert hum_profile.check(simulate_room(20) + squeal, RATE).verdict == "abnormal"


def test_knocks_without_the_hum_stay_abnormal(hum_profile):
    is_knock = np.arange(DURATION_S * RATE) % (RATE // 2) < RATE // 100
    knocks = 0.04 * is_knock * np.random.default_rng(0).standard_normal(len(is_knock))
    assert hum_profile.check(simulate_room(20) + knocks, RATE).verdict == "abnormal"
