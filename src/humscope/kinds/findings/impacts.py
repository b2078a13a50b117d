"""Detects knocking: periodic impacts at about 0.5 to 35 Hz."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from humscope.core.formatting import format_hz_range, format_time_range
from humscope.core.results import Finding
from humscope.kinds.findings.spectrum import (
    SHORT_HOP,
    SHORT_N_FFT,
    Baseline,
    FineSpectrogram,
    density_to_db,
    find_band_extent,
)
from humscope.preprocessing.dsp import compute_frame_power, compute_running_max, compute_running_mean
from humscope.preprocessing.profile_features import SAMPLE_RATE
from humscope.preprocessing.wideband import DENSITY_FLOOR

_HOP_S = SHORT_HOP / SAMPLE_RATE
_OCTAVE_EDGES_HZ = (60, 250, 500, 1000, 2000, 4000, 8000)

# An onset must exceed three standard deviations of the envelope's random rises. The deviation is estimated from the
# lower quartile of their absolute values, which dense impacts bias less than the median. For a normal distribution,
# the median of the absolute values (MAD) is 0.674 sigma and their lower quartile is 0.319 sigma.
_ONSET_SIGMAS = 3
_SIGMA_PER_MAD = 1.48  # 1 / 0.674
_QUARTILE_PER_MAD = 0.47  # 0.319 / 0.674

# The constants below are empirical; benchmarks/profile_findings.py measures the resulting rates, bands and times.
_BACKGROUND_QUANTILE, _BACKGROUND_STRIDE = 0.3, 4
_ENVELOPE_SMOOTHING_FRAMES = 3
_PRE_ONSET_FRAMES, _PRE_ONSET_DELAY_FRAMES = 5, 6  # The level of 20 ms, centered 24 ms before the frame.
_ONSET_THRESHOLD_RANGE_DB = (5.0, 12)
_ONSET_NEIGHBORHOOD_FRAMES = 11  # Only the largest rise within this many frames is an onset.
_MIN_IMPACT_COUNT = 5
_MAX_PERIOD_S = 2.1
_PERIOD_TOLERANCE_FRACTION, _MIN_PERIOD_TOLERANCE_FRAMES = 0.06, 1.5
_MIN_BEAT_COVERAGE, _MIN_ONSET_COVERAGE = 0.8, 0.7  # The fractions of the beats and onsets that a train must include.
_MAX_MATCH_PROBABILITY, _SIGNIFICANCE_LEVEL = 0.6, 0.05
_MIN_NEW_BAND_FRACTION = 0.3
_MAX_BAND_N_FFT = 1024
_SPECTRUM_SMOOTHING_BINS, _RISE_SMOOTHING_BINS = 3, 5
_MIN_SEED_RISE_FRACTION = 0.6  # Of the largest rise.


@dataclass(frozen=True)
class _ImpactTrain:
    """Periodic impacts in one octave band. `sample_indices` has shape (impacts,)."""

    sample_indices: np.ndarray
    period_s: float
    total_rise_db: float


def find_knocking(spectrogram: FineSpectrogram, baseline: Baseline) -> Finding | None:
    """Return the strongest train of periodic impacts in a band where `baseline` has none, if there is one."""
    frequencies_hz = spectrogram.frequencies_hz
    for train in sorted(_find_impact_trains(spectrogram), key=lambda train: -train.total_rise_db):
        low_hz, high_hz, size_db = _measure_spectral_band(spectrogram, train.sample_indices)
        is_in_band = (frequencies_hz >= low_hz) & (frequencies_hz <= high_hz)
        if baseline.has_new_transients[is_in_band].mean() >= _MIN_NEW_BAND_FRACTION:
            first_s, last_s = train.sample_indices[[0, -1]] / SAMPLE_RATE
            start_s, end_s = spectrogram.to_recording_times(first_s, last_s, margin_s=2 * train.period_s)
            rate_hz = 1 / train.period_s
            text = (
                f"knocking {rate_hz:.1f} times a second {format_time_range(start_s, end_s)}, "
                f"{format_hz_range(low_hz, high_hz)}, {size_db:.0f} dB above the sound between the knocks"
            )
            return Finding("knocking", low_hz, high_hz, size_db, start_s, end_s, text, rate_hz)
    return None


def _find_impact_trains(spectrogram: FineSpectrogram) -> list[_ImpactTrain]:
    """Return at most one train for each octave band."""
    density = spectrogram.short_frame_density
    frequencies_hz = np.fft.rfftfreq(SHORT_N_FFT, 1 / SAMPLE_RATE)
    whitened = density / (np.quantile(density[::_BACKGROUND_STRIDE], _BACKGROUND_QUANTILE, axis=0) + DENSITY_FLOOR)
    trains = []
    for low_hz, high_hz in pairwise(_OCTAVE_EDGES_HZ):
        is_in_band = (frequencies_hz >= low_hz) & (frequencies_hz < min(high_hz, spectrogram.frequencies_hz[-1]))
        if is_in_band.any():
            envelope = compute_running_mean(whitened[:, is_in_band].mean(axis=1), _ENVELOPE_SMOOTHING_FRAMES)
            onsets, rises_db = _detect_onsets(envelope)
            indices, period_frames = _find_periodic_onsets(onsets)
            if len(indices):
                sample_indices = onsets[indices] * SHORT_HOP + SHORT_N_FFT // 2
                trains.append(_ImpactTrain(sample_indices, period_frames * _HOP_S, rises_db[indices].sum()))
    return trains


def _detect_onsets(envelope: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the frames at which `envelope` rises sharply, which a decaying resonance never does, and the dB rises."""
    smoothed = compute_running_mean(envelope, _PRE_ONSET_FRAMES)
    preceding = np.pad(smoothed, (_PRE_ONSET_DELAY_FRAMES, 0), mode="edge")[: len(envelope)]
    rise_db = density_to_db(envelope) - density_to_db(preceding)
    noise_limit_db = _ONSET_SIGMAS * _SIGMA_PER_MAD * np.quantile(np.abs(rise_db), 0.25) / _QUARTILE_PER_MAD
    is_local_maximum = rise_db == compute_running_max(rise_db, _ONSET_NEIGHBORHOOD_FRAMES)
    onsets = np.flatnonzero((rise_db >= np.clip(noise_limit_db, *_ONSET_THRESHOLD_RANGE_DB)) & is_local_maximum)
    # A plateau of equal maxima is a single onset.
    onsets = onsets[np.diff(onsets, prepend=-_ONSET_NEIGHBORHOOD_FRAMES) > _ONSET_NEIGHBORHOOD_FRAMES // 2]
    # Onsets under half as strong as the strongest impacts are background noise.
    if len(onsets) >= _MIN_IMPACT_COUNT:
        onsets = onsets[rise_db[onsets] >= np.sort(rise_db[onsets])[-_MIN_IMPACT_COUNT] / 2]
    return onsets, rise_db[onsets]


def _find_periodic_onsets(onsets: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the indices of the longest significant periodic subset of `onsets`, if any, and its period in frames."""
    best_indices, best_period = np.empty(0, int), 0.0
    if len(onsets) < _MIN_IMPACT_COUNT:
        return best_indices, best_period
    gaps = np.diff(onsets)
    for period in np.unique(np.quantile(gaps, [0.25, 0.5, 0.75], method="nearest")):
        tolerance = _compute_period_tolerance(period)
        indices = _find_longest_chain(onsets, float(np.mean(gaps[np.abs(gaps - period) <= tolerance])))
        count = len(indices)
        beats = np.cumsum(np.round(np.diff(onsets[indices], prepend=onsets[indices[0]]) / period))
        covers_beats = count >= _MIN_BEAT_COVERAGE * (beats[-1] + 1)
        covers_onsets = count >= _MIN_ONSET_COVERAGE * (indices[-1] - indices[0] + 1)
        # A random onset extends a chain if it lies within the tolerance on either side of either of two beats.
        match_probability = min(len(onsets) / (onsets[-1] - onsets[0]) * 4 * tolerance, _MAX_MATCH_PROBABILITY)
        is_significant = len(onsets) * match_probability ** (count - 2) < _SIGNIFICANCE_LEVEL
        if count >= max(_MIN_IMPACT_COUNT, len(best_indices) + 1) and covers_beats and covers_onsets and is_significant:
            best_indices, best_period = indices, float(np.polyfit(beats, onsets[indices], 1)[0])
    return (best_indices, best_period) if best_period * _HOP_S <= _MAX_PERIOD_S else (best_indices[:0], 0.0)


def _compute_period_tolerance(period_frames: float) -> float:
    return max(_PERIOD_TOLERANCE_FRACTION * period_frames, _MIN_PERIOD_TOLERANCE_FRAMES)


def _find_longest_chain(onsets: np.ndarray, period_frames: float) -> np.ndarray:
    """Return the indices of the longest sequence of onsets one period apart, or two where an impact was missed."""
    predecessors = np.full(len(onsets), -1)
    for beat_count in (2, 1):
        expected = onsets - beat_count * period_frames
        nearest = np.searchsorted((onsets[1:] + onsets[:-1]) / 2, expected)
        is_match = np.abs(onsets[nearest] - expected) <= _compute_period_tolerance(period_frames)
        predecessors = np.where(is_match, nearest, predecessors)
    lengths = np.ones(len(onsets), int)
    for index in np.flatnonzero(predecessors >= 0):
        lengths[index] += lengths[predecessors[index]]
    chain = [int(lengths.argmax())]
    while predecessors[chain[-1]] >= 0:
        chain.append(predecessors[chain[-1]])
    return np.array(chain[::-1])


def _measure_spectral_band(spectrogram: FineSpectrogram, sample_indices: np.ndarray) -> tuple[float, float, float]:
    """Return (low_hz, high_hz, rise_db) from the frames on the impacts against the frames just before them."""
    n_fft = int(np.clip(2 ** np.floor(np.log2(np.diff(sample_indices).min() / 2)), SHORT_N_FFT, _MAX_BAND_N_FFT))
    frames = sliding_window_view(np.pad(spectrogram.samples, n_fft), n_fft)
    frequencies_hz = np.fft.rfftfreq(n_fft, 1 / SAMPLE_RATE)
    is_analyzed = (frequencies_hz >= spectrogram.frequencies_hz[0]) & (frequencies_hz <= spectrogram.frequencies_hz[-1])

    def compute_spectrum_db(frame_starts: np.ndarray) -> np.ndarray:
        power = compute_running_mean(compute_frame_power(frames[frame_starts]).T, _SPECTRUM_SMOOTHING_BINS)
        return density_to_db(power).mean(axis=1)[is_analyzed]

    impact_db = compute_spectrum_db(sample_indices + n_fft // 2)
    background_db = compute_spectrum_db(np.maximum(sample_indices - SHORT_N_FFT // 2, 0))
    rise_db = compute_running_mean(np.maximum(impact_db - background_db, 0), _RISE_SMOOTHING_BINS)
    seed_bin = int(np.argmax(np.where(rise_db >= _MIN_SEED_RISE_FRACTION * rise_db.max(), impact_db, -np.inf)))
    bins = find_band_extent(seed_bin, impact_db, rise_db)
    band_hz, half_bin_hz = frequencies_hz[is_analyzed], SAMPLE_RATE / n_fft / 2
    return band_hz[bins.start] - half_bin_hz, band_hz[bins.stop - 1] + half_bin_hz, float(np.median(rise_db[bins]))
