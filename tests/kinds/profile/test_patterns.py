"""The sub-band nearest-neighbor distance, and the calibration of the fused score."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from humscope.kinds.profile.metrics import compute_conformal_scale
from humscope.kinds.profile.patterns import PatternBank, compute_pattern_weight

BIN_COUNT = 1600
MODES_DB = 3 * np.random.default_rng(0).standard_normal((3, BIN_COUNT))


def generate_spectra(count, seed):
    return MODES_DB[np.arange(count) % len(MODES_DB)] + np.random.default_rng(seed).standard_normal((count, BIN_COUNT))


@pytest.fixture(scope="module")
def compute_deviation():
    bank = PatternBank(generate_spectra(60, 1))
    divisors, _ = bank.fit_calibration(np.arange(60))
    return lambda spectrum_db: bank.compute_deviation(spectrum_db, divisors)


def test_every_learned_mode_is_near_and_a_new_pattern_is_far(compute_deviation):
    assert np.abs(list(map(compute_deviation, generate_spectra(30, 2)))).max() < 1
    assert compute_deviation(generate_spectra(1, 2)[0][::-1]) > 5


@given(gain_db=st.floats(-20, 20), tilt_db=st.floats(-6, 6))
def test_gain_and_a_gentle_tilt_hardly_change_the_deviation(compute_deviation, gain_db, tilt_db):
    spectrum_db = generate_spectra(1, 2)[0]
    changed_db = spectrum_db + gain_db + np.linspace(0, tilt_db, BIN_COUNT)
    assert compute_deviation(changed_db) == pytest.approx(compute_deviation(spectrum_db), abs=0.2)


def test_the_pattern_counts_only_with_many_groups_of_a_stationary_machine():
    assert compute_pattern_weight(9, -6) < 0.1
    assert compute_pattern_weight(200, -6) > 0.95
    assert compute_pattern_weight(200, 6) == 0


@pytest.mark.parametrize("false_alarms", [0.02, 0.05])
def test_the_conformal_scale_delivers_the_rate_where_the_prior_is_too_low(false_alarms):
    rng, threshold = np.random.default_rng(0), 1.5
    scales = [compute_conformal_scale(rng.standard_normal(199), false_alarms, threshold) for _ in range(200)]
    rate = np.mean([np.mean(rng.standard_normal(1000) / scale > threshold) for scale in scales])
    assert rate == pytest.approx(false_alarms, rel=0.15)


def test_the_conformal_scale_never_lowers_the_threshold_and_bounds_an_outlier():
    assert compute_conformal_scale(np.zeros(9), 0.02, 3.0) == 1
    assert compute_conformal_scale(np.array([0.0] * 8 + [100.0]), 0.02, 3.0) == 1.5
