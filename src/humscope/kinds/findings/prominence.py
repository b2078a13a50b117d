"""Describes the most prominent pulsation and band of audio that a classifier has called abnormal.

The limits are far below those of `find_anomalies`, so a healthy machine often has such a feature too.
"""

from collections.abc import Iterator

import numpy as np

from humscope.core.formatting import format_hz_range, format_time_range
from humscope.core.results import Finding
from humscope.kinds.findings.search import (
    append_size,
    build_generic_baseline,
    build_spectrogram,
    round_finding,
    search_spectrogram,
)
from humscope.kinds.findings.spectrum import (
    EDGE_DROP_DB,
    SHORT_HOP,
    SHORT_N_FFT,
    FineSpectrogram,
    density_to_db,
    find_enclosing_run,
)
from humscope.preprocessing.dsp import compute_running_mean, compute_running_median
from humscope.preprocessing.profile_features import SAMPLE_RATE

_FRAME_RATE_HZ = SAMPLE_RATE / SHORT_HOP
_HALF_OCTAVE_EDGES_HZ = 250 * 2 ** (np.arange(11) / 2)
#: Up to 1,800 rpm.
_RATE_RANGE_HZ = (3.0, 30.0)
#: With fewer, the start or the end of a run looks like a pulsation.
_MIN_PERIOD_COUNT = 10
#: Of a line's power to the median within `_RATE_NEIGHBORHOOD_HZ`. One line of noise has a chance of about 2 ** -20.
_MIN_LINE_RATIO, _RATE_NEIGHBORHOOD_HZ = 20.0, 16.0
_ZERO_PADDING_FACTOR = 4

# Empirical, on the faulty washers.
_TREND_FRAMES = 125  # 0.5 s.
#: A healthy motor hums below this frequency.
_MIN_BAND_HZ = 200.0
_STEPS_PER_OCTAVE, _SMOOTHING_STEPS, _ENVELOPE_DEGREE = 24, 5, 2
_MIN_DEPTH_DB, _MIN_BAND_EXCESS_DB = 3.0, 4.0


def describe_abnormal_audio(samples: np.ndarray, sample_rate: int, *, start_s: float = 0.0) -> list[Finding]:
    """Return what `find_anomalies` does with these arguments, or else `find_prominent_features`."""
    if (spectrogram := build_spectrogram(samples, sample_rate, start_s)) is None:
        return []
    return search_spectrogram(spectrogram, build_generic_baseline(spectrogram)) or find_prominent_features(spectrogram)


def find_prominent_features(spectrogram: FineSpectrogram) -> list[Finding]:
    """Return at most one pulsation, then at most one band."""
    return [round_finding(finding) for find in (_find_pulsation, _find_band) for finding in find(spectrogram)]


def _find_pulsation(spectrogram: FineSpectrogram) -> Iterator[Finding]:
    """Yield the most significant line in the modulation spectra of the half-octave bands."""
    edges_hz = np.unique(np.minimum(_HALF_OCTAVE_EDGES_HZ, spectrogram.frequencies_hz[-1]))
    edges = np.unique(np.round(edges_hz * SHORT_N_FFT / SAMPLE_RATE).astype(int))
    density = spectrogram.short_frame_density
    levels_db = density_to_db(np.add.reduceat(density, edges, axis=1)[:, :-1])
    trends_db = np.column_stack([compute_running_mean(band_db, _TREND_FRAMES) for band_db in levels_db.T])
    taper = np.hanning(len(levels_db))[:, np.newaxis]
    length = _ZERO_PADDING_FACTOR * len(levels_db)
    modulation = np.fft.rfft((levels_db - trends_db) * taper, length, axis=0)
    rates_hz = np.fft.rfftfreq(length, 1 / _FRAME_RATE_HZ)
    min_rate_hz = max(_RATE_RANGE_HZ[0], _MIN_PERIOD_COUNT * _FRAME_RATE_HZ / len(levels_db))
    is_searched = (rates_hz >= min_rate_hz) & (rates_hz <= _RATE_RANGE_HZ[1])
    rates_hz, power = rates_hz[is_searched], np.abs(modulation[is_searched]) ** 2
    neighborhood = round(_RATE_NEIGHBORHOOD_HZ * len(levels_db) / _FRAME_RATE_HZ) | 1
    floor = compute_running_median(power[::_ZERO_PADDING_FACTOR], neighborhood).repeat(_ZERO_PADDING_FACTOR, axis=0)
    ratios = power / np.maximum(floor[: len(power)], np.finfo(float).tiny)
    depths_db = 4 * np.sqrt(power) / taper.sum()  # From trough to peak.
    index, band = np.unravel_index(np.where(depths_db >= _MIN_DEPTH_DB, ratios, 0).argmax(), ratios.shape)
    if ratios[index, band] < _MIN_LINE_RATIO or (depth_db := depths_db[index, band]) < _MIN_DEPTH_DB:
        return
    rate_hz = float(rates_hz[index])
    if np.interp(rate_hz / 2, rates_hz, ratios.max(axis=1), left=0) >= _MIN_LINE_RATIO:
        rate_hz /= 2  # The strongest line is a second harmonic.
    bands = find_enclosing_run(ratios[index] >= ratios[index, band] / 4, int(band))
    low_hz, high_hz = edges[[bands.start, bands.stop]] * SAMPLE_RATE / SHORT_N_FFT
    span_s = spectrogram.to_recording_times(0, len(spectrogram.samples) / SAMPLE_RATE)
    text = (
        f"pulsing {rate_hz:.1f} times a second {format_hz_range(low_hz, high_hz)}, by {depth_db:.0f} dB, "
        f"{format_time_range(*span_s)}"
    )
    yield Finding("knocking", low_hz, high_hz, depth_db, *span_s, text, rate_hz)


def _find_band(spectrogram: FineSpectrogram) -> Iterator[Finding]:
    """Yield the band that rises most above a smooth curve through the spectrum, on a logarithmic frequency axis."""
    octaves = np.log2(spectrogram.frequencies_hz)
    steps = np.arange(np.log2(_MIN_BAND_HZ), octaves[-1], 1 / _STEPS_PER_OCTAVE)
    bins = np.append(np.searchsorted(octaves, steps), len(octaves))
    step_levels_db = np.add.reduceat(spectrogram.spectrum_db, bins[:-1]) / np.maximum(np.diff(bins), 1)
    levels_db = compute_running_mean(step_levels_db, _SMOOTHING_STEPS)
    envelope_db = np.polynomial.Polynomial.fit(steps, levels_db, _ENVELOPE_DEGREE)(steps)
    excess_db = levels_db - envelope_db
    excess_db[np.flatnonzero(excess_db <= 0)[-1] :] = 0  # A rise toward the top edge is an error of the curve.
    peak = int(excess_db.argmax())
    if excess_db[peak] < _MIN_BAND_EXCESS_DB:
        return
    run = find_enclosing_run(excess_db >= max(excess_db[peak] / 2, excess_db[peak] - EDGE_DROP_DB), peak)
    band = slice(bins[run.start], max(bins[run.stop], bins[run.start] + 1))
    _, start_s, end_s = spectrogram.find_active_frames(band, envelope_db[peak])
    low_hz, high_hz = spectrogram.get_edges_hz(band)
    finding = Finding(
        "broadband", low_hz, high_hz, excess_db[peak], start_s, end_s, f"noise {format_hz_range(low_hz, high_hz)}"
    )
    yield append_size(finding, f"{excess_db[peak]:.0f} dB above its surroundings")
