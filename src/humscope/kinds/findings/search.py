"""Searches audio for tones, knocking and bands of noise, against a healthy machine's spectrum or a generic one."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from humscope.core.formatting import format_hz, format_hz_range, format_time_range
from humscope.core.results import Finding, HealthyRange
from humscope.kinds.findings.impacts import find_knocking
from humscope.kinds.findings.spectrum import (
    BIN_WIDTH_HZ,
    EDGE_DROP_DB,
    Baseline,
    Excerpt,
    FineSpectrogram,
    density_to_db,
    find_band_extent,
    find_enclosing_run,
)
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.dsp import compute_running_max, compute_running_median
from humscope.preprocessing.profile_features import SAMPLE_RATE, compute_max_frequency_hz
from humscope.preprocessing.quality import is_audible

# The generic baseline: a low hum of any level, and noise that falls with frequency above 1 kHz. Empirical; the
# simulator's healthy machines give no findings against it, and its faults do.
_MIN_GENERIC_TONE_HZ = 500.0
_MIN_GENERIC_PROMINENCE_DB = 18.0
_MIN_TONE_POWER_DB = -12.0  # Relative to the total power.
_TONE_BANDWIDTH_HZ = 12
_ANCHOR_LOW_HZ, _ANCHOR_HZ, _ROLLOFF_START_HZ = 250.0, 600.0, 1000.0
_ROLLOFF_DB_PER_OCTAVE = -4.0
_MIN_GENERIC_BAND_RISE_DB = 10.0

# The searches. Empirical; benchmarks/profile_findings.py measures their accuracy.
_MAX_TONE_COUNT, _MAX_BAND_COUNT = 3, 2
_MIN_TONE_PROMINENCE_DB = 9.0
_MIN_BAND_RISE_DB, _MIN_BAND_WIDTH_HZ = 5.0, 80.0
_TONE_NEIGHBORHOOD_BINS = 31
_FLOOR_BINS = 41  # Of a running median, which unlike a mean does not move the edges of a band of noise.
_BAND_GUARD_BINS = 40  # On each side of a band, where no second band is searched for.
_KNOCKING_ARTIFACT_MARGIN_DB = 6
_MIN_EXCESS_DB = 3.0  # Twice the power of the healthy range's upper edge.


def find_anomalies(samples: np.ndarray, sample_rate: int, *, start_s: float = 0.0) -> list[Finding]:
    """Find prominent tones, knocking and high-frequency noise without healthy audio to compare with.

    Args:
        samples: The audio, shape (samples,).
        sample_rate: The rate of `samples` in Hz.
        start_s: The offset of `samples` in their recording, which is added to the findings' times.

    Returns:
        The findings, strongest first; none for silence or under 1 s of audio. A healthy machine can have some too.
    """
    spectrogram = build_spectrogram(samples, sample_rate, start_s)
    return search_spectrogram(spectrogram, build_generic_baseline(spectrogram)) if spectrogram else []


def build_spectrogram(samples: np.ndarray, sample_rate: int, start_s: float) -> FineSpectrogram | None:
    """Return the spectrogram of the arguments of `find_anomalies`, or None for silence or under 1 s of audio."""
    samples = Recording(samples, rate=SAMPLE_RATE, source_rate=sample_rate).read()
    if len(samples) < SAMPLE_RATE or not is_audible(samples):
        return None
    return FineSpectrogram(samples, Excerpt(start_s), max_frequency_hz=compute_max_frequency_hz(sample_rate))


def search_spectrogram(spectrogram: FineSpectrogram, baseline: Baseline) -> list[Finding]:
    """Return the tones, knocking and bands of noise that exceed `baseline`, strongest first."""
    knocking = find_knocking(spectrogram, baseline)
    findings = [knocking] if knocking else []
    for finding in (*_find_tones(spectrogram, baseline), *_find_noise_bands(spectrogram, baseline)):
        if knocking and _is_knocking_artifact(finding, knocking):
            continue
        if baseline.healthy_range is None:
            findings.append(append_size(finding, f"{finding.size_db:.0f} dB above its surroundings"))
        elif (measured := describe_excess(finding, baseline.healthy_range)).size_db >= _MIN_EXCESS_DB:
            findings.append(measured)
    return sorted(map(round_finding, findings), key=lambda finding: -finding.size_db)


def describe_excess(finding: Finding, healthy_range: HealthyRange) -> Finding:
    """Return a finding whose text is its subject with the size that the chart of `healthy_range` shows.

    The sign of `finding.size_db` selects the edge of the range. The result has the other sign if it lies within it.
    """
    finding, is_rise = round_finding(finding), finding.size_db >= 0
    size_db = round(healthy_range.measure_excess(finding.low_hz, finding.high_hz, is_rise=is_rise)[1], 1)
    return append_excess(replace(finding, size_db=size_db))


def append_excess(finding: Finding) -> Finding:
    """Return `append_size` of a finding whose `size_db` is its largest distance from the healthy range."""
    size_text = f"{abs(finding.size_db):.0f} dB {'above' if finding.size_db >= 0 else 'below'} normal"
    return append_size(finding, size_text if finding.kind == "tone" else f"up to {size_text}")


def append_size(finding: Finding, size_text: str) -> Finding:
    """Return a finding whose text is its subject with `size_text` and its times added."""
    return replace(finding, text=f"{finding.text}, {size_text}, {format_time_range(finding.start_s, finding.end_s)}")


def round_finding(finding: Finding) -> Finding:
    """Return `finding` with built-in floats, rounded to the precision of the measurement."""
    return replace(
        finding,
        low_hz=round(float(finding.low_hz), 1),
        high_hz=round(float(finding.high_hz), 1),
        size_db=round(float(finding.size_db), 1),
        start_s=round(float(finding.start_s), 2),
        end_s=round(float(finding.end_s), 2),
        rate_hz=finding.rate_hz and round(float(finding.rate_hz), 2),
    )


def _is_knocking_artifact(finding: Finding, knocking: Finding) -> bool:
    """Impacts raise the mean spectrum too, and the resonances that they excite resemble tones."""
    overlaps = finding.low_hz <= knocking.high_hz and finding.high_hz >= knocking.low_hz
    return overlaps and finding.size_db <= knocking.size_db + _KNOCKING_ARTIFACT_MARGIN_DB


def build_generic_baseline(spectrogram: FineSpectrogram) -> Baseline:
    """Return the limits for audio of a machine whose healthy spectrum is unknown."""
    frequencies_hz, spectrum_db = spectrogram.frequencies_hz, spectrogram.spectrum_db
    floor_db = compute_running_median(spectrum_db, _FLOOR_BINS)
    is_below_rolloff = frequencies_hz < _ROLLOFF_START_HZ
    anchor_db = np.median(floor_db[is_below_rolloff & (frequencies_hz >= _ANCHOR_LOW_HZ)])
    rolloff_db = anchor_db + _ROLLOFF_DB_PER_OCTAVE * np.log2(frequencies_hz / _ANCHOR_HZ)
    band_floor_db = np.where(is_below_rolloff, floor_db, rolloff_db)
    total_db = density_to_db(np.sum(10 ** (spectrum_db / 10)))
    min_tone_density_db = total_db + _MIN_TONE_POWER_DB - 10 * np.log10(_TONE_BANDWIDTH_HZ / BIN_WIDTH_HZ)
    tone_limit_db = np.maximum(floor_db + _MIN_GENERIC_PROMINENCE_DB, min_tone_density_db)
    return Baseline(
        tone_limit_db=np.where(frequencies_hz < _MIN_GENERIC_TONE_HZ, np.inf, tone_limit_db),
        band_floor_db=band_floor_db,
        band_limit_db=band_floor_db + _MIN_GENERIC_BAND_RISE_DB,
        has_new_transients=np.ones(len(frequencies_hz), bool),
    )


def _find_tones(spectrogram: FineSpectrogram, baseline: Baseline) -> Iterator[Finding]:
    """Yield the narrow peaks that exceed both the local floor and the baseline's limit. The text is the subject."""
    spectrum_db = spectrogram.spectrum_db
    floor_db = compute_running_median(spectrum_db, _FLOOR_BINS)
    excess_db = spectrum_db - np.maximum(floor_db + _MIN_TONE_PROMINENCE_DB, baseline.tone_limit_db)
    peaks = np.flatnonzero((excess_db > 0) & (spectrum_db == compute_running_max(spectrum_db, _TONE_NEIGHBORHOOD_BINS)))
    for peak in peaks[np.argsort(-excess_db[peaks])][:_MAX_TONE_COUNT]:
        bins = find_enclosing_run(spectrum_db >= spectrum_db[peak] - EDGE_DROP_DB, peak)
        is_active, start_s, end_s = spectrogram.find_active_frames(bins, floor_db[peak])
        rise_db = float(spectrogram.compute_mean_db(is_active)[peak] - floor_db[peak])
        subject = (
            f"{'new' if baseline.healthy_range else 'prominent'} tone at {format_hz(spectrogram.frequencies_hz[peak])}"
        )
        yield Finding("tone", *spectrogram.get_edges_hz(bins), rise_db, start_s, end_s, subject)


def _find_noise_bands(spectrogram: FineSpectrogram, baseline: Baseline) -> Iterator[Finding]:
    """Yield the wide frequency ranges that exceed the baseline's limit, as hiss does. The text is the subject."""
    floor_db, level_db = _remove_tones(baseline.band_floor_db), _remove_tones(spectrogram.spectrum_db)
    limit_db = np.maximum(_remove_tones(baseline.band_limit_db), floor_db + _MIN_BAND_RISE_DB)
    excess_db = compute_running_median(level_db - limit_db, _FLOOR_BINS)
    is_reported = np.zeros(len(level_db), bool)
    for _ in range(_MAX_BAND_COUNT):
        seed_bin = int(np.argmax(np.where(excess_db > 0, level_db - floor_db, 0)))
        if excess_db[seed_bin] <= 0 or level_db[seed_bin] <= floor_db[seed_bin]:
            return
        initial_bins = find_band_extent(seed_bin, level_db, level_db - floor_db)
        is_active, start_s, end_s = spectrogram.find_active_frames(initial_bins, float(floor_db[initial_bins].mean()))
        active_db = _remove_tones(spectrogram.compute_mean_db(is_active))
        bins = find_band_extent(seed_bin, active_db, np.maximum(active_db - floor_db, 0))
        guard_start = max(min(initial_bins.start, bins.start, seed_bin) - _BAND_GUARD_BINS, 0)
        excess_db[guard_start : max(initial_bins.stop, bins.stop, seed_bin) + _BAND_GUARD_BINS] = 0
        low_hz, high_hz = spectrogram.get_edges_hz(bins)
        if high_hz - low_hz >= _MIN_BAND_WIDTH_HZ and not is_reported[bins].any():
            is_reported[bins] = True
            rise_db = float(np.median((active_db - floor_db)[bins]))
            subject = f"noise {format_hz_range(low_hz, high_hz)}"
            yield Finding("broadband", low_hz, high_hz, rise_db, start_s, end_s, subject)


def _remove_tones(spectrum_db: np.ndarray) -> np.ndarray:
    return compute_running_median(spectrum_db, _TONE_NEIGHBORHOOD_BINS)
