"""Changes that are no fault: another speed of the machine, and another microphone or room."""

import math
from dataclasses import replace
from functools import cache
from typing import Literal

import numpy as np
import soxr

from humscope.kinds.profile.baseline import CalibratedBaseline
from humscope.kinds.profile.distances import (
    MAX_NOISE_PEAK_RATIO,
    compute_peak_ratio,
    extract_broadband_peaks_db,
    normalize_vectors,
)
from humscope.kinds.profile.metrics import MetricName, WindowDeviation
from humscope.preprocessing.dsp import compute_median, compute_running_mean, repeat_to_length
from humscope.preprocessing.profile_features import FINE_N_FFT, MIN_FREQUENCY_HZ, SAMPLE_RATE

type Acoustics = Literal["microphone", "room"]

# Empirical; tuned on MIMII, the valve, the drone and the motors, with half of the impulse responses of
# benchmarks/profile_field.py.
#: The metrics tolerate 2% themselves. Between those limits a speed is searched in steps of 0.1%.
_MIN_SPEED_CHANGE, _MAX_SPEED_CHANGE, _SPEED_STEP = 0.015, 0.125, 0.001
_DETAIL_BINS, _TREND_BINS = 3, 31
#: The correlation at another speed must exceed this, and this multiple of that at the learned speed.
_MIN_SPEED_CORRELATION, _MIN_SPEED_GAIN = 0.1, 1.2

#: A microphone changes the stationary spectrum by this much, and the transients in the same way.
_MIN_MICROPHONE_CHANGE_DB, _MIN_MICROPHONE_CORRELATION = 2.5, 0.55
#: A background also changes the spectrum. Under this multiple of the healthy variation, the correlation must be higher.
_MIN_UNUSUAL_CHANGE_RATIO, _MIN_USUAL_CHANGE_CORRELATION = 1.1, 0.8
#: The background is part of the stationary spectrum, so the response is known only to this fraction of itself.
_RESPONSE_TOLERANCE = 0.25
#: The ripple of a room saturates the peaks and dips. The fine structure is corrected by this power of the loss.
_FINE_STRUCTURE_EXPONENT = 0.5
#: A new band of noise looks like a resonance of the response, so only this fraction of one is disregarded.
_BROADBAND_DISCOUNTS: dict[Acoustics, float] = {"microphone": 0.2, "room": 0.5}
#: Reverberation smears the transients and boosts single tones, but leaves the resonances of the machine.
_ROOM_WEIGHTS: dict[MetricName, float] = {"transients": 0.4, "fine_structure": 0.9, "resonance": 1.4, "tone": 0.7}
#: A resonance of the room can raise one of the machine's tones by about 11 dB, which is twice the usual limit.
_DOMINANT_TONE_WEIGHT = 0.5
#: A response makes a tone louder but little more prominent, so a dominant tone must also be 9 dB more prominent.
_NEW_PEAK_SCORE_PER_DB = 0.35


def estimate_speed(baseline: CalibratedBaseline, deviation: WindowDeviation) -> float | None:
    """Return the factor by which a window's frequencies exceed the healthy ones, or None if there is none."""
    speeds, indices = _compute_speed_grid(len(deviation.features.fine_db))
    patterns = normalize_vectors(_extract_detail(deviation.features.fine_db)[indices])
    healthy_db = baseline.features.fine_db[deviation.difference.neighbors]
    # The mean over the healthy windows retains the machine's tones, and cancels those of the background.
    correlations = patterns @ normalize_vectors(_extract_detail(healthy_db.T).mean(axis=1))
    is_changed = np.abs(np.log(speeds)) > _MIN_SPEED_CHANGE
    best_index = int(np.where(is_changed, correlations, -1).argmax())
    min_correlation = max(_MIN_SPEED_CORRELATION, _MIN_SPEED_GAIN * correlations[~is_changed].max())
    return float(speeds[best_index]) if correlations[best_index] > min_correlation else None


def restore_speed(samples: np.ndarray, speed: float) -> np.ndarray:
    """Return as many samples as `samples` has, with every frequency divided by `speed`."""
    return repeat_to_length(soxr.resample(samples, SAMPLE_RATE, SAMPLE_RATE * speed), len(samples))


def detect_acoustics(baseline: CalibratedBaseline, deviation: WindowDeviation) -> Acoustics | None:
    """Return what a window was apparently recorded with or in, if that differs from the healthy audio."""
    window, difference = deviation.features, deviation.difference
    if baseline.features.has_room_ripple(window, difference.neighbors):
        return "room"
    if compute_peak_ratio(window.fine_db - window.floor_db) < MAX_NOISE_PEAK_RATIO:
        return None  # Plain noise is not the machine through any microphone.
    changes_db = np.stack([difference.stationary_db, difference.transients_db])
    stationary, transients = normalize_vectors(changes_db - changes_db.mean(axis=1, keepdims=True))
    # A filter changes both alike, whereas a fault changes the transients more.
    residual_db = (difference.transients_db - difference.stationary_db).std()
    change_db = difference.stationary_db.std()
    if change_db < max(_MIN_MICROPHONE_CHANGE_DB, residual_db):
        return None
    usual_change_db = compute_median(baseline.fit.band_differences_db["stationary"].std(axis=1))
    is_unusual = change_db > _MIN_UNUSUAL_CHANGE_RATIO * usual_change_db
    min_correlation = _MIN_MICROPHONE_CORRELATION if is_unusual else _MIN_USUAL_CHANGE_CORRELATION
    return "microphone" if stationary @ transients >= min_correlation else None


def compensate_acoustics(
    baseline: CalibratedBaseline, deviation: WindowDeviation, acoustics: Acoustics
) -> WindowDeviation:
    """Return `deviation` without what a frequency response explains. Its `difference` is unchanged."""
    healthy, window, difference = baseline.features, deviation.features, deviation.difference
    # The response is the change of the stationary spectrum. The transients may follow it in full or not at all.
    response_db, tolerance_db = difference.stationary_db, _RESPONSE_TOLERANCE * np.abs(difference.stationary_db)
    low_db, high_db = np.minimum(response_db, 0) - tolerance_db, np.maximum(response_db, 0) + tolerance_db
    residual_db = difference.transients_db - np.clip(difference.transients_db, low_db, high_db)
    unexplained_db = difference.unexplained_transients_db
    # A response raises every frame alike, so it shows in their mean in dB. An intermittent noise mostly does not.
    healthy_log_db = compute_median(healthy.log_spectrum_db[difference.neighbors])
    response_peaks_db = extract_broadband_peaks_db(window.log_spectrum_db - healthy_log_db)
    explained_peaks_db = _BROADBAND_DISCOUNTS[acoustics] * np.minimum(difference.broadband_peaks_db, response_peaks_db)
    compensated = replace(
        difference,
        stationary_db=np.zeros_like(response_db),
        unexplained_transients_db=np.clip(residual_db, np.minimum(unexplained_db, 0), np.maximum(unexplained_db, 0)),
        broadband_peaks_db=difference.broadband_peaks_db - explained_peaks_db,
    )
    if acoustics == "room":
        fine_slope = _compute_slope_ratio(window.fine_structure, healthy.fine_structure[difference.neighbors])
        resonance_slope = _compute_slope_ratio(window.resonance, healthy.resonance[difference.neighbors])
        compensated = replace(
            compensated,
            retained_fine_structure=difference.retained_fine_structure / fine_slope**_FINE_STRUCTURE_EXPONENT,
            retained_resonance=difference.retained_resonance / resonance_slope,
        )
    deviations = baseline.calibrate_difference(window, compensated).deviations
    if acoustics == "room":
        deviations |= {name: weight * deviations[name] for name, weight in _ROOM_WEIGHTS.items()}
    min_score = min(
        _DOMINANT_TONE_WEIGHT * deviation.min_score, _NEW_PEAK_SCORE_PER_DB * float(difference.new_peaks_db.max())
    )
    return replace(deviation, deviations=deviations, pattern_weight=0.0, min_score=min_score)


def _compute_slope_ratio(pattern: np.ndarray, healthy_patterns: np.ndarray) -> float:
    """Return the mean slope of the tanh that made `pattern`, relative to that of the healthy ones; at most 1."""
    return min(float((1 - pattern**2).mean() / compute_median((1 - healthy_patterns**2).mean(axis=1))), 1.0)


def _extract_detail(fine_db: np.ndarray) -> np.ndarray:
    """Return the compressed peaks along the first axis."""
    return np.tanh((compute_running_mean(fine_db, _DETAIL_BINS) - compute_running_mean(fine_db, _TREND_BINS)) / 2)


@cache
def _compute_speed_grid(bin_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the speeds, and the bin to which each bin moves at each, shape (speeds, bins)."""
    limit = math.log(1 + _MAX_SPEED_CHANGE)
    speeds = np.exp(np.arange(-limit, limit, _SPEED_STEP))
    first_bin = round(MIN_FREQUENCY_HZ * FINE_N_FFT / SAMPLE_RATE)
    bins = np.round(np.outer(speeds, np.arange(bin_count) + first_bin)).astype(int) - first_bin
    return speeds, np.clip(bins, 0, bin_count - 1)
