import numpy as np
import pytest
import soxr
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

import humscope
from helpers.audio import RATE, encode_audio, simulate_states
from humscope.core.filesystem import find_files
from humscope.preprocessing.audio import Recording

MACHINE = simulate_states("ok")


def limit_bandwidth(samples, intermediate_rate, rate=48_000):
    resampled = soxr.resample(soxr.resample(samples, RATE, intermediate_rate), intermediate_rate, rate)
    return np.round(resampled * 32768).astype(np.int16)


def measure_bandwidth_hz(source, rate=None):
    recording = Recording(source, source_rate=rate)
    recording.read()
    return recording.bandwidth_hz, recording.source_rate / 2


@given(st.integers(6_800, 14_000), st.sampled_from([16_000, 44_100, 96_000]))
def test_bandwidth_is_that_of_the_lowest_rate_in_the_chain(intermediate_rate, rate):
    bandwidth_hz, _ = measure_bandwidth_hz(limit_bandwidth(MACHINE[: 2 * RATE], intermediate_rate, rate), rate)
    assert bandwidth_hz == pytest.approx(intermediate_rate / 2, rel=0.06)


@given(st.floats(0, 24), st.floats(100, 2000))
def test_little_treble_is_not_a_cutoff(slope_db_per_octave, corner_hz):
    octaves = np.log2(np.maximum(np.fft.rfftfreq(2 * RATE, 1 / RATE) / corner_hz, 1))
    noise = np.random.default_rng(0).standard_normal(2 * RATE)
    samples = np.fft.irfft(np.fft.rfft(0.1 * noise) * 10 ** (-slope_db_per_octave * octaves / 20))
    assert measure_bandwidth_hz(samples, RATE) == (RATE / 2, RATE / 2)


@pytest.mark.parametrize("name", ["compressor", "washers", "washer-cycle", "mimii", "drone", "bearings"])
def test_real_machines_have_their_full_bandwidth(recordings_directory, name):
    for path in list(find_files([recordings_directory / name]))[1::5]:
        bandwidth_hz, nyquist_hz = measure_bandwidth_hz(path)
        assert bandwidth_hz == nyquist_hz, path


@pytest.mark.parametrize(("codec", "rate"), [("pcm_mulaw", 8_000), ("pcm_s16le", 11_025), ("pcm_s16le", 12_000)])
@pytest.mark.parametrize(("state", "verdict"), [("ok", "normal"), ("fault", "abnormal")])
def test_a_profile_compares_only_the_band_with_content(pump_directory, tmp_path, codec, rate, state, verdict):
    (path := tmp_path / "narrow.wav").write_bytes(encode_audio(simulate_states(state), "wav", codec, rate=rate))
    result = humscope.load(pump_directory).check(Recording(path, rate=48_000).read(), 48_000)
    assert (result.verdict, "could be compared" in result.reason) == (verdict, True)


@pytest.mark.parametrize("order", [2, 6])
@pytest.mark.parametrize(("state", "verdict"), [("ok", "normal"), ("fault", "abnormal")])
def test_a_profile_ignores_the_bass_that_a_telephone_channel_removes(pump_directory, order, state, verdict):
    samples = signal.sosfilt(signal.butter(order, 300, "highpass", fs=RATE, output="sos"), simulate_states(state))
    assert humscope.load(pump_directory).check(limit_bandwidth(samples, 8_000), 48_000).verdict == verdict


def test_a_profile_of_band_limited_audio_accepts_the_full_band():
    clips = [limit_bandwidth(simulate_states("ok", seed=seed), 8_000) for seed in range(9)]
    profile = humscope.learn(clips, sample_rate=48_000)
    assert [profile.check(simulate_states(state), RATE).verdict for state in ("ok", "fault")] == ["normal", "abnormal"]
