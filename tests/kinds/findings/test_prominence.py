"""The most prominent pulsation and band, on simulated audio."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.audio import RATE
from humscope.kinds.findings.prominence import find_prominent_features
from humscope.kinds.findings.search import build_spectrogram


def find_features(samples, start_s=0):
    return find_prominent_features(build_spectrogram(samples, RATE, start_s))


def generate_noise(seed, duration_s=3):
    return 0.02 * np.random.default_rng(seed).standard_normal(duration_s * RATE)


def generate_band(low_hz, high_hz):
    is_in_band = np.digitize(np.fft.rfftfreq(3 * RATE, 1 / RATE), (low_hz, high_hz)) == 1
    noise = np.fft.irfft(np.fft.rfft(generate_noise(1)) * is_in_band)
    return 0.02 * noise / noise.std()


@settings(max_examples=15)
@given(st.floats(4, 28), st.floats(0, 100))
def test_a_pulsation_has_its_rate_band_and_times(rate_hz, start_s):
    envelope = 1 + 0.5 * np.sin(2 * np.pi * rate_hz * np.arange(3 * RATE) / RATE)
    finding, *_ = find_features(generate_noise(0) + envelope * generate_band(2000, 4000), start_s)
    assert (finding.kind, finding.rate_hz) == ("knocking", pytest.approx(rate_hz, rel=0.02))
    assert 1400 <= finding.low_hz < finding.high_hz <= 5700
    assert (finding.start_s, finding.end_s) == pytest.approx((start_s, start_s + 3), abs=0.01)


@pytest.mark.parametrize("low_hz", [400, 1000, 3000])
def test_a_steady_band_has_its_edges(low_hz):
    (finding,) = find_features(generate_noise(0) + generate_band(low_hz, 1.3 * low_hz))
    assert finding.kind == "broadband"
    assert (finding.low_hz, finding.high_hz) == pytest.approx((low_hz, 1.3 * low_hz), rel=0.15)


@settings(max_examples=20)
@given(st.integers(0, 1000), st.integers(1, 7))
def test_white_noise_has_no_feature(seed, duration_s):
    assert find_features(generate_noise(seed, duration_s)) == []
