"""The frequencies, times and sizes of a profile's findings."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import humscope
from helpers.audio import RATE
from humscope.preprocessing.audio import Recording

TIME_S = np.arange(10 * RATE) / RATE
IS_ACTIVE = (TIME_S >= 3) & (TIME_S < 7)


def generate_band_noise(low_hz, high_hz):
    frequencies_hz = np.fft.rfftfreq(len(TIME_S), 1 / RATE)
    spectrum = np.fft.rfft(np.random.default_rng(0).standard_normal(len(TIME_S)))
    noise = np.fft.irfft(spectrum * (frequencies_hz >= low_hz) * (frequencies_hz <= high_hz))
    return noise / noise.std()


def assert_tone_is_found(profile, clip, frequency_hz):
    tone = np.sin(2 * np.pi * frequency_hz * TIME_S) * IS_ACTIVE
    finding = profile.check(clip + clip.std() * tone, RATE).findings[0]
    assert finding.kind == "tone"
    assert (finding.low_hz, finding.high_hz) == pytest.approx((frequency_hz, frequency_hz), rel=0.02)
    assert (finding.start_s, finding.end_s) == pytest.approx((3, 7), abs=0.3)


def assert_band_is_found(profile, clip, low_hz):
    noise = generate_band_noise(low_hz, 1.5 * low_hz) * IS_ACTIVE
    finding = profile.check(clip + clip.std() * noise, RATE).findings[0]
    assert finding.kind == "broadband"
    assert (finding.low_hz, finding.high_hz) == pytest.approx((low_hz, 1.5 * low_hz), rel=0.05)
    assert (finding.start_s, finding.end_s) == pytest.approx((3, 7), abs=0.3)


def assert_knocking_is_found(profile, clip, rate_hz):
    impacts = generate_band_noise(2000, 3000) * np.exp(-((TIME_S - 3) % (1 / rate_hz)) / 0.008) * IS_ACTIVE
    finding = profile.check(clip + 4 * clip.std() * impacts, RATE).findings[0]
    assert (finding.kind, finding.rate_hz) == ("knocking", pytest.approx(rate_hz, rel=0.02))
    assert (finding.low_hz, finding.high_hz) == pytest.approx((2000, 3000), rel=0.05)
    assert (finding.start_s, finding.end_s) == pytest.approx((3, 7), abs=0.1 + 1 / rate_hz)


@settings(max_examples=10)
@given(st.floats(1700, 7000), st.floats(700, 4500), st.floats(1.5, 20))
def test_added_components_are_located_in_frequency_and_time(trained_profile, simulate_clip, tone_hz, low_hz, rate_hz):
    assert_tone_is_found(trained_profile, simulate_clip(20), tone_hz)
    assert_band_is_found(trained_profile, simulate_clip(20), low_hz)
    assert_knocking_is_found(trained_profile, simulate_clip(20), rate_hz)


@pytest.mark.parametrize("machine", ["fan/id_02", "pump/id_02", "slider/id_02"])
def test_added_components_are_located_in_real_healthy_clips(recordings_directory, machine):
    test_path, *train_paths = sorted((recordings_directory / "mimii" / machine / "normal").iterdir())
    profile, clip = humscope.learn(train_paths), Recording(test_path, rate=RATE).read()
    assert_tone_is_found(profile, clip, 3100)
    assert_band_is_found(profile, clip, 2500)
    assert_knocking_is_found(profile, clip, 4.2)


def test_size_of_a_noise_band_equals_its_gain(trained_profile, simulate_clip):
    frequencies_hz = np.fft.rfftfreq(len(TIME_S), 1 / RATE)
    gains = np.where((frequencies_hz > 2000) & (frequencies_hz < 3000), 10 ** (14 / 20), 1)
    samples = np.fft.irfft(np.fft.rfft(simulate_clip(20)) * gains)
    finding = trained_profile.check(samples / 3, RATE).findings[0]
    assert finding.size_db == pytest.approx(14, abs=2)
    assert finding.text.startswith("noise between 2 kHz and 3 kHz")


def test_missing_impacts_give_a_finding_of_negative_size(simulate_clip):
    clicks = [generate_band_noise(3000, 6000) * np.exp(-((TIME_S + seed / 9) % 1) / 0.01) for seed in range(10)]
    profile = humscope.learn([simulate_clip(seed) + 0.1 * clicks[seed] for seed in range(9)], sample_rate=RATE)
    assert profile.check(simulate_clip(20) + 0.1 * clicks[9], RATE).verdict == "normal"
    finding = profile.check(simulate_clip(20), RATE).findings[0]
    assert (finding.kind, finding.size_db < -10) == ("knocking", True)
    assert (finding.low_hz, finding.high_hz) == pytest.approx((3000, 6000), rel=0.1)


def count_findings_that_match_the_chart(explanation):
    """Assert that each size "above normal" or "below normal" is the distance drawn in the chart of the spectrum."""
    healthy = explanation.healthy_range
    findings = [finding for finding in explanation.result.findings if re.search("(above|below) normal", finding.text)]
    for finding in findings:
        edges_hz = (healthy.frequencies_hz[1:] + healthy.frequencies_hz[:-1]) / 2
        first, last = edges_hz.searchsorted([finding.low_hz, finding.high_hz])
        above_db, below_db = healthy.measured_db - healthy.high_db, healthy.low_db - healthy.measured_db
        drawn_db = (above_db if "above normal" in finding.text else below_db)[first : last + 1].max()
        assert abs(finding.size_db) == pytest.approx(drawn_db, abs=0.1), finding.text
        assert drawn_db > 0.9 and f"{abs(finding.size_db):.0f} dB" in finding.text
    return len(findings)


@settings(max_examples=25, derandomize=True)
@given(st.booleans(), st.floats(700, 4500), st.floats(0, 15), st.floats(-10, 10), st.integers(0, 2))
def test_stated_size_is_the_drawn_excess(trained_profile, simulate_clip, is_tone, low_hz, power_db, gain_db, position):
    clips = [simulate_clip(seed) for seed in range(20, 21 + position)]
    sound = np.sin(2 * np.pi * 1.5 * low_hz * TIME_S) if is_tone else generate_band_noise(low_hz, 1.5 * low_hz)
    clips[position] = clips[position] + sound * (TIME_S > 2) * clips[position].std() * 10 ** (power_db / 20)
    explanation = trained_profile.explain(np.concatenate(clips) * 10 ** (gain_db / 20) / 8, RATE)
    assert count_findings_that_match_the_chart(explanation) > 0


def test_background_tones_of_a_real_valve_are_not_new_and_sizes_match_the_chart(recordings_directory):
    profile = humscope.learn(sorted(recordings_directory.glob("valve/*_normal_*"))[:20])
    explanations = [profile.explain(path) for path in sorted(recordings_directory.glob("valve/*_anomaly_*"))[::3]]
    assert sum(map(count_findings_that_match_the_chart, explanations)) > 0
    texts = [finding.text for explanation in explanations for finding in explanation.result.findings]
    assert not [text for text in texts if "new tone at 1.1" in text]


def test_passing_tone_like_those_of_the_healthy_audio_is_not_new(simulate_clip):
    def add_tone(seed, frequency_hz):
        return simulate_clip(seed) + simulate_clip(seed).std() / 5 * np.sin(2 * np.pi * frequency_hz * TIME_S)

    profile = humscope.learn([add_tone(seed, 1700 + 90 * seed) for seed in range(9)], sample_rate=RATE)
    impacts = generate_band_noise(4000, 6000) * np.exp(-(TIME_S % 0.25) / 0.008)
    result = profile.check(add_tone(20, 2015) + 4 * simulate_clip(20).std() * impacts, RATE)
    assert [finding.kind for finding in result.findings] == ["knocking"]
