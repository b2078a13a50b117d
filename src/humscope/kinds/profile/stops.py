"""Tells a machine that has stopped from one that a fault, or a lower gain, has made quieter."""

import math

import numpy as np

from humscope.kinds.profile.baseline import CalibratedBaseline
from humscope.kinds.profile.distances import compute_shape_distance_db, normalize_vectors
from humscope.kinds.profile.metrics import WindowDeviation
from humscope.preprocessing.dsp import compute_running_mean
from humscope.preprocessing.profile_features import SATURATION_DB

# A window is as quiet as a stop at this level below the quietest healthy window. Empirical.
#: Even if it resembles the machine, because an identical one nearby would.
ALWAYS_STOPPED_DB = 25.0
_QUIET_IF_ABNORMAL_DB = 13.0  # A faulty machine that is recorded at 10 dB less gain must not reach it.
QUIET_AT_FIXED_GAIN_DB = 6.0
_QUIET_IF_NOISE_DB = 4.0  # Abnormal, with neither the machine's fine structure nor transients.
_MAX_NOISE_FINE_STRUCTURE = 0.3
_MAX_NOISE_TRANSIENTS_DB = -4.0  # Relative to the stationary spectrum. Pure noise has about -6 dB.
#: The level drop from the healthy neighbors that the loss of 40% of the power gives.
QUIET_WITHOUT_HUM_DB = 2.2
#: The rise in the level of the other bands that counts as a new sound.
_MAX_RISE_WITHOUT_HUM_DB = 3.0

# Chosen over the valve, the slider, the compressor, the motors and MIMII's ids 00 and 02: 1% of the clips of factories,
# rooms, rain and other machines then resemble a machine, and three quarters of its own faulty clips do.
_DETAIL_BINS, _TREND_BINS = 5, 41  # Spectral detail is 20 to 160 Hz wide.
_MIN_RESONANCE_BIN = 30  # About 500 Hz. The noise of any room has its transients below that.
_RESONANCE_WEIGHT, _SHAPE_WEIGHT_PER_DB = 0.7, 0.02
_MIN_SIMILARITY = 0.16
_MAX_SHAPE_DIFFERENCE_DB = 4.5
_MIN_RETAINED_FINE_STRUCTURE = 0.6  # Suffices alone: a loud fault changes the shape, and leaves the machine's tones.
_FULL_BAND_BINS = 1882  # Over fewer bins, a chance correlation is larger.


def is_as_quiet_as_a_stop(deviation: WindowDeviation, *, is_abnormal: bool, fixed_microphone: bool) -> bool:
    """Return whether the level of a window is too low for the running machine. `is_abnormal` disregards the level."""
    features = deviation.features
    has_transients = (features.transients_db - features.stationary_db).mean() > _MAX_NOISE_TRANSIENTS_DB
    if not is_abnormal:
        limit_db = ALWAYS_STOPPED_DB
    elif deviation.difference.retained_fine_structure < _MAX_NOISE_FINE_STRUCTURE and not has_transients:
        limit_db = _QUIET_IF_NOISE_DB
    else:
        limit_db = QUIET_AT_FIXED_GAIN_DB if fixed_microphone else _QUIET_IF_ABNORMAL_DB
    return deviation.level_drop_db >= limit_db


def is_at_stop_level(deviation: WindowDeviation, stop_gap_db: float | None) -> bool:
    """Return whether a window is nearer to the learned pauses, `stop_gap_db` down, than to the running machine."""
    return stop_gap_db is not None and deviation.level_drop_db >= stop_gap_db / 2


def has_only_lost_hum(baseline: CalibratedBaseline, deviation: WindowDeviation, threshold: float) -> bool:
    """Return whether a window lacks a hum that dominates all healthy ones, and has no abnormal sound instead."""
    difference = deviation.difference
    if difference.level_db > -QUIET_WITHOUT_HUM_DB or not baseline.hum.is_missing_from(deviation.features.fine_db):
        return False
    # The bands are relative to the window's power, so the loss of the hum alone raises all others.
    rise_db = difference.level_db + max(np.median(difference.stationary_db), np.median(difference.transients_db))
    has_new_peak = max(deviation.deviations["tone"], deviation.deviations["broadband_peak"]) > threshold
    is_abnormal = deviation.compute_score(fixed_microphone=False) > threshold
    return not is_abnormal or (rise_db < _MAX_RISE_WITHOUT_HUM_DB and not has_new_peak)


def is_like_the_machine(baseline: CalibratedBaseline, deviation: WindowDeviation) -> bool:
    """Return whether a window has the spectral shape and detail of the machine, much of which a fault leaves intact."""
    if deviation.difference.retained_fine_structure >= _MIN_RETAINED_FINE_STRUCTURE:
        return True
    if compute_shape_distance_db(deviation.difference.stationary_db) > _MAX_SHAPE_DIFFERENCE_DB:
        return False
    healthy, window, neighbors = baseline.features, deviation.features, deviation.difference.neighbors
    healthy_detail = np.mean([_extract_detail(fine_db) for fine_db in healthy.fine_db[neighbors]], axis=0)
    detail_similarity = _compute_correlation(healthy_detail, _extract_detail(window.fine_db))
    resonance_similarity = _compute_correlation(
        healthy.resonance[neighbors, _MIN_RESONANCE_BIN:].mean(axis=0), window.resonance[_MIN_RESONANCE_BIN:]
    )
    similarity = (
        math.sqrt(len(window.fine_db) / _FULL_BAND_BINS) * detail_similarity
        + _RESONANCE_WEIGHT * resonance_similarity
        - _SHAPE_WEIGHT_PER_DB * compute_shape_distance_db(healthy.stationary_db - window.stationary_db)
    )
    return similarity >= _MIN_SIMILARITY


def _extract_detail(fine_db: np.ndarray) -> np.ndarray:
    detail_db = compute_running_mean(fine_db, _DETAIL_BINS) - compute_running_mean(fine_db, _TREND_BINS)
    return np.tanh(detail_db / SATURATION_DB)


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float(normalize_vectors(first - first.mean()) @ normalize_vectors(second - second.mean()))
