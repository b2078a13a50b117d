"""Sound below 50 Hz and above the highest frequency of a profile's features."""

import json

import numpy as np
import pytest
import soxr

import humscope
from helpers.audio import RATE
from humscope.core.errors import ModelError
from humscope.preprocessing.wideband import BAND_WIDTHS_HZ, WidebandMeter
from humscope.preprocessing.writing import write_wav
from humscope.storage.model_store import PROFILE_AUDIO_FILE, read_meta

WIDE_RATE = 48_000


def add_noise(samples, low_hz, high_hz, power_db, seed=0):
    frequencies_hz = np.fft.rfftfreq(len(samples), 1 / WIDE_RATE)
    spectrum = np.fft.rfft(np.random.default_rng(seed).standard_normal(len(samples)))
    noise = np.fft.irfft(spectrum * (frequencies_hz >= low_hz) * (frequencies_hz <= high_hz))
    return samples + noise / noise.std() * samples.std() * 10 ** (power_db / 20)


def add_tone(samples, frequency_hz, power_db, span_s=(0, np.inf)):
    times_s = np.arange(len(samples)) / WIDE_RATE
    tone = np.sin(2 * np.pi * frequency_hz * times_s) * (times_s >= span_s[0]) * (times_s < span_s[1])
    return samples + tone * samples.std() * 2**0.5 * 10 ** (power_db / 20)


@pytest.fixture(scope="module")
def simulate_wide_clip(simulate_clip):
    """Return 10 s of a washer at `WIDE_RATE`, with faint hiss up to 22 kHz."""
    return lambda seed: add_noise(soxr.resample(simulate_clip(seed), RATE, WIDE_RATE), 7500, 22_000, -25, seed) / 4


@pytest.fixture(scope="module")
def wide_profile(simulate_wide_clip):
    return humscope.learn([simulate_wide_clip(seed) for seed in range(9)], sample_rate=WIDE_RATE)


@pytest.mark.parametrize("rate", [8000, 22_050, 96_000])
def test_meter_measures_the_power_of_a_tone_and_retains_only_the_latest_frames(rate):
    meter, tone = WidebandMeter(), np.sin(2 * np.pi * 3001 * np.arange(20 * rate) / rate).astype(np.float32)
    for start_s in range(0, 120, 20):
        meter.add_block(tone, rate, start_s)
    spectrogram = meter.get_spectrogram(100, 110)
    assert 10 ** (spectrogram.sustained_db / 10) @ BAND_WIDTHS_HZ == pytest.approx(0.5, rel=0.01)
    assert spectrogram.compute_centroid_hz(slice(None)) == pytest.approx(3001, abs=0.5)
    assert meter.get_spectrogram(0, 10) is None


@pytest.mark.parametrize(("frequency_hz", "power_db"), [(25, 10), (7700, 0), (9000, 10), (12_000, -15), (19_000, 0)])
def test_new_tone_in_a_learned_band_is_abnormal(wide_profile, simulate_wide_clip, frequency_hz, power_db):
    result = wide_profile.check(add_tone(simulate_wide_clip(20), frequency_hz, power_db, (3, 8)), WIDE_RATE)
    (finding,) = (finding for finding in result.findings if finding.low_hz < frequency_hz < finding.high_hz)
    assert (result.verdict, finding.kind, finding.text in result.reason) == ("abnormal", "tone", True)
    assert (finding.low_hz + finding.high_hz) / 2 == pytest.approx(frequency_hz, abs=1)
    assert (finding.start_s, finding.end_s) == pytest.approx((3, 8), abs=0.3)


def test_new_noise_in_a_learned_band_is_abnormal(wide_profile, simulate_wide_clip):
    (finding,) = wide_profile.check(add_noise(simulate_wide_clip(20), 11_000, 14_000, -5), WIDE_RATE).findings
    assert finding.kind == "broadband"
    assert (finding.low_hz, finding.high_hz) == pytest.approx((11_000, 14_000), rel=0.02)


@pytest.mark.parametrize(("gain", "rate"), [(1, WIDE_RATE), (0.4, WIDE_RATE), (4, 44_100), (1, 96_000), (1, RATE)])
def test_healthy_audio_is_normal_at_any_gain_and_rate(wide_profile, trained_profile, simulate_wide_clip, gain, rate):
    samples = gain * soxr.resample(simulate_wide_clip(20), WIDE_RATE, rate)
    for profile in (wide_profile, trained_profile):
        result = profile.check(samples, rate)
        assert (result.verdict, result.omissions) == ("normal", [])


def test_learned_tone_is_normal_at_another_speed(simulate_wide_clip):
    clips = [add_tone(simulate_wide_clip(seed), 12_000, 0) for seed in range(5)]
    profile = humscope.learn(clips, sample_rate=WIDE_RATE)
    assert profile.check(add_tone(simulate_wide_clip(20), 12_700, 0), WIDE_RATE).verdict == "normal"


def test_healthy_tone_next_to_the_nyquist_frequency_is_learned(simulate_wide_clip):
    *clips, clip = (soxr.resample(add_tone(simulate_wide_clip(seed), 7550, 5), WIDE_RATE, RATE) for seed in range(6))
    assert humscope.learn(clips, sample_rate=RATE).check(clip, RATE).verdict == "normal"


def test_strong_sound_in_an_unlearned_band_prevents_a_verdict(trained_profile, simulate_wide_clip):
    result = trained_profile.check(add_tone(simulate_wide_clip(20), 12_000, 10), WIDE_RATE)
    assert (result.verdict, result.cause) == ("cannot_judge", "uncertain")
    assert "above 7.4 kHz" in result.reason and "tone at 12 kHz, 10 dB louder than the machine" in result.reason
    assert [omission.kind for omission in result.omissions] == ["band"]


def test_weaker_sound_in_an_unlearned_band_is_an_omission(trained_profile, simulate_wide_clip):
    result = trained_profile.check(add_tone(simulate_wide_clip(20), 12_000, -7), WIDE_RATE)
    assert (result.verdict, [omission.kind for omission in result.omissions]) == ("normal", ["band"])


def test_sound_in_an_unlearned_band_is_normal_once_it_is_added_as_healthy(simulate_clip, simulate_wide_clip):
    profile = humscope.learn([simulate_clip(seed) for seed in range(5)], sample_rate=RATE)
    profile.add_healthy(add_tone(simulate_wide_clip(6), 12_000, 5), sample_rate=WIDE_RATE)
    assert profile.check(add_tone(simulate_wide_clip(20), 12_000, 5), WIDE_RATE).verdict == "normal"


@pytest.mark.parametrize(("power_db", "expected_verdict"), [(0, "normal"), (12, "cannot_judge")])
def test_rumble_is_never_abnormal(wide_profile, simulate_wide_clip, power_db, expected_verdict):
    result = wide_profile.check(add_noise(simulate_wide_clip(20), 2, 24, power_db), WIDE_RATE)
    assert (result.verdict, "rumble" in result.reason) == (expected_verdict, expected_verdict != "normal")


def test_healthy_low_tone_is_not_new_through_a_microphone_with_more_bass(simulate_wide_clip):
    *clips, clip = (add_tone(add_noise(simulate_wide_clip(seed), 1, 45, -10, seed), 20, -3) for seed in range(6))
    gains = np.interp(np.fft.rfftfreq(len(clip), 1 / WIDE_RATE), [36, 45], [0.05, 1])
    profile = humscope.learn([np.fft.irfft(np.fft.rfft(clip) * gains) for clip in clips], sample_rate=WIDE_RATE)
    assert profile.check(clip, WIDE_RATE).verdict == "normal"


def test_brief_tone_is_normal(wide_profile, simulate_wide_clip):
    assert wide_profile.check(add_tone(simulate_wide_clip(20), 12_000, 10, (4, 5)), WIDE_RATE).verdict == "normal"


def test_tone_is_located_in_a_long_recording_with_a_gap(wide_profile, simulate_wide_clip):
    samples = np.concatenate([simulate_wide_clip(20 + index % 3) for index in range(20)])
    samples = add_tone(samples, 12_000, 0, (122, 164))
    samples[30 * WIDE_RATE : 45 * WIDE_RATE] = 0
    explanation = wide_profile.explain(samples, WIDE_RATE)
    (finding,) = explanation.result.findings
    assert (finding.start_s, finding.end_s) == pytest.approx((122, 164), abs=0.3)
    excess_db = explanation.healthy_range.measure_excess(finding.low_hz, finding.high_hz)[1]
    assert excess_db == pytest.approx(finding.size_db, abs=0.1)


def test_monitor_raises_an_alarm_for_a_tone_in_a_learned_band(run_cli, wide_directory, simulate_wide_clip, tmp_path):
    samples = np.concatenate([simulate_wide_clip(20 + index % 3) for index in range(8)])
    path = write_wav(tmp_path / "day.wav", add_tone(samples, 12_000, 0, (20, 80)), WIDE_RATE)
    events = map(json.loads, run_cli("watch", path, "--model", wide_directory, "--json")[1].splitlines())
    (alarm,) = (event for event in events if event["event"] == "alarm")
    assert "new tone at 12 kHz" in alarm["reason"]


@pytest.fixture
def wide_directory(simulate_wide_clip, tmp_path):
    return humscope.learn([simulate_wide_clip(seed) for seed in range(5)], sample_rate=WIDE_RATE).save(tmp_path / "m")


def test_stored_profile_is_narrower_without_its_spectra(wide_directory, simulate_wide_clip):
    high_clip, low_clip = (add_tone(simulate_wide_clip(20), frequency_hz, 10) for frequency_hz in (12_000, 25))
    assert humscope.load(wide_directory).check(high_clip, WIDE_RATE).verdict == "abnormal"
    with np.load(wide_directory / PROFILE_AUDIO_FILE) as arrays:
        audio = {record["digest"]: arrays[record["digest"]] for record in read_meta(wide_directory)["takes"]}
    np.savez(wide_directory / PROFILE_AUDIO_FILE, **audio)
    profile = humscope.load(wide_directory)
    assert [profile.check(clip, WIDE_RATE).verdict for clip in (high_clip, low_clip)] == ["cannot_judge", "abnormal"]


@pytest.mark.parametrize("spectrum", [np.zeros(3, np.float32), np.zeros(320), np.full(320, np.nan, np.float32)])
def test_invalid_stored_spectrum_is_reported(wide_directory, spectrum):
    with np.load(wide_directory / PROFILE_AUDIO_FILE) as stored_arrays:
        arrays = {key: spectrum if key.endswith("-spectrum") else array for key, array in stored_arrays.items()}
    np.savez(wide_directory / PROFILE_AUDIO_FILE, **arrays)
    with pytest.raises(ModelError, match="segment 'clip 1': expected a spectrum"):
        humscope.load(wide_directory)
