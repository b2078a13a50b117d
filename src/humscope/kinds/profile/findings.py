"""Describes a window's deviation from a profile as findings, and as a spectrum within the healthy range."""

from collections.abc import Sequence
from typing import Literal, assert_never

import numpy as np

from humscope.core.formatting import format_hz, format_hz_range
from humscope.core.results import Finding, FindingKind, HealthyRange
from humscope.kinds.findings.search import append_size, describe_excess, round_finding, search_spectrogram
from humscope.kinds.findings.spectrum import Baseline, Excerpt, FineSpectrogram
from humscope.kinds.profile.baseline import CalibratedBaseline
from humscope.kinds.profile.distances import PEAK_TOLERANCE_BINS, compute_broadband_edges
from humscope.kinds.profile.metrics import MetricName, WindowDeviation
from humscope.preprocessing.dsp import (
    compute_median,
    compute_running_max,
    compute_running_mean,
    find_runs,
    pool_bins,
    to_db,
)
from humscope.preprocessing.profile_features import (
    COARSE_N_FFT,
    MIN_FREQUENCY_HZ,
    SATURATION_DB,
    compute_band_centers_hz,
    compute_bin_frequencies_hz,
)

_METRICS_BY_FINDING_KIND: dict[FindingKind, tuple[MetricName, ...]] = {
    "tone": ("tone",),
    "broadband": ("broadband_peak", "stationary"),
    "knocking": ("transients", "spectral_flux", "broadband_peak"),
}
_TONE_HALF_WIDTH_HZ, _RESONANCE_HALF_WIDTH_HZ = 4, 16  # One fine bin, and one coarse bin.
_MAX_TANH = 0.999  # Keeps the inverse finite.
_PLOT_POOLED_BINS, _PLOT_MARGIN_DB = 4, 1.5

# The constants below are empirical; benchmarks/profile_findings.py measures the resulting findings.
# Background noise has new tones and bands too, so a search result must be confirmed by a metric's deviation.
_MIN_CONFIRMING_DEVIATION = 1.5
_MASKING_SIZE_DB = 10.0
_BACKGROUND_TONE_BINS = 257  # A passing tone of the healthy audio may recur 500 Hz higher or lower.
_BACKGROUND_TONE_MARGIN_DB = 3.0
_MAX_TONE_WIDTH_HZ = 120  # The search also finds a tone that wavers as a band of noise.
_MIN_DRAWN_EXCESS_DB = 1.0  # A smaller one would round to 0 dB.
_GAIN_TOLERANCE_DB, _GAIN_FREQUENCY_COUNT = 3.0, 200
_NEW_TRANSIENT_SPREADS, _MIN_NEW_TRANSIENT_DB = 1.5, 3
_BAND_LIMIT_MARGIN_DB = 1
_TRANSIENT_DOMINANCE_DB = 2  # A change is of the transients if theirs exceeds the stationary one by this much.
_DEVIATION_SMOOTHING_BANDS = 3


def describe_deviation(
    baseline: CalibratedBaseline,
    deviation: WindowDeviation,
    samples: np.ndarray,
    excerpt: Excerpt,
    *,
    metrics: Sequence[MetricName],
) -> list[Finding]:
    """Return at least one finding for an abnormal window, the primary one first.

    Args:
        deviation: The window compared with `baseline`.
        samples: The audio around the window, shape (samples,).
        excerpt: The position of `samples` in the recording, with the window as its focus.
        metrics: The metrics that make the window abnormal, by descending deviation; at least one.
    """

    def get_evidence(finding: Finding) -> float:
        return max(deviation.deviations[metric] for metric in _METRICS_BY_FINDING_KIND[finding.kind])

    spectrogram = FineSpectrogram(samples, excerpt, max_frequency_hz=baseline.max_frequency_hz)
    healthy_range = build_healthy_range(baseline, deviation)
    candidates = [
        finding
        for finding in search_spectrogram(spectrogram, _build_search_baseline(baseline, deviation, healthy_range))
        if "tone" in metrics or not _is_background_tone(finding, baseline, deviation)
    ]
    confirmed = [finding for finding in candidates if get_evidence(finding) >= _MIN_CONFIRMING_DEVIATION]
    confirmed.sort(key=get_evidence, reverse=True)
    describer = _MetricDescriber(baseline, deviation, healthy_range, excerpt.anomaly_span_s)
    by_metric = {metric: round_finding(describer.describe_metric(metric)) for metric in metrics}
    if not confirmed:
        return [*by_metric.values(), *candidates]
    # A loud new component masks the machine and shifts all relative levels, so the other metrics are redundant.
    if confirmed[0].size_db >= _MASKING_SIZE_DB or get_evidence(confirmed[0]) >= deviation.deviations[metrics[0]]:
        return confirmed + [finding for metric, finding in by_metric.items() if metric == "level"]
    return [finding for metric, finding in by_metric.items() if finding.size_db < 0 or metric == "level"] + confirmed


def build_healthy_range(baseline: CalibratedBaseline, deviation: WindowDeviation) -> HealthyRange:
    """Return a window's spectrum and the range of its healthy neighbors at the same gain, in dBFS per Hz."""
    neighbors = deviation.difference.neighbors
    healthy_db = _pool_bins_db(baseline.features.fine_db[neighbors if len(neighbors) > 1 else slice(None)])
    mean_density_db = _compute_mean_density_db(baseline, deviation)
    healthy_db += mean_density_db + _estimate_gain_db(baseline, deviation)
    return HealthyRange(
        frequencies_hz=pool_bins(compute_bin_frequencies_hz(baseline.max_frequency_hz), _PLOT_POOLED_BINS),
        measured_db=_pool_bins_db(deviation.features.fine_db) + mean_density_db,
        low_db=healthy_db.min(axis=0) - _PLOT_MARGIN_DB,
        high_db=healthy_db.max(axis=0) + _PLOT_MARGIN_DB,
    )


def _pool_bins_db(fine_db: np.ndarray) -> np.ndarray:
    return to_db(pool_bins(10 ** (fine_db / 10), _PLOT_POOLED_BINS))


def _compute_mean_density_db(baseline: CalibratedBaseline, deviation: WindowDeviation) -> float:
    """Return the offset from the window's relative spectra to dBFS per Hz."""
    return deviation.features.level_db - 10 * np.log10(baseline.max_frequency_hz - MIN_FREQUENCY_HZ)


def _estimate_gain_db(baseline: CalibratedBaseline, deviation: WindowDeviation) -> float:
    """Return the offset that aligns the healthy spectra with the window's, whose level a loud new component raises."""
    frequencies_hz = compute_bin_frequencies_hz(baseline.max_frequency_hz)
    log_spaced_hz = np.geomspace(2 * MIN_FREQUENCY_HZ, frequencies_hz[-1], _GAIN_FREQUENCY_COUNT)
    median_offset_db = float(np.median(np.interp(log_spaced_hz, frequencies_hz, deviation.difference.fine_db)))
    same_gain_db = -deviation.difference.level_db
    return same_gain_db if abs(median_offset_db - same_gain_db) <= _GAIN_TOLERANCE_DB else median_offset_db


def _is_background_tone(finding: Finding, baseline: CalibratedBaseline, deviation: WindowDeviation) -> bool:
    """Return whether the healthy audio has passing tones as strong as `finding` at similar frequencies."""
    if finding.kind == "knocking" or (finding.kind != "tone" and finding.high_hz - finding.low_hz > _MAX_TONE_WIDTH_HZ):
        return False
    usual_db = compute_median(baseline.features.fine_db)
    limit_db = compute_running_max(baseline.features.fine_db.max(axis=0) - usual_db, _BACKGROUND_TONE_BINS)
    excess_db = deviation.features.fine_db - usual_db - limit_db
    bins = compute_bin_frequencies_hz(baseline.max_frequency_hz).searchsorted([finding.low_hz, finding.high_hz])
    return bool(excess_db[slice(*bins)].max() <= _BACKGROUND_TONE_MARGIN_DB)


def _build_search_baseline(
    baseline: CalibratedBaseline, deviation: WindowDeviation, healthy_range: HealthyRange
) -> Baseline:
    difference, gain_db = deviation.difference, _estimate_gain_db(baseline, deviation)
    offset_db = _compute_mean_density_db(baseline, deviation) + gain_db
    neighbors_db = baseline.features.fine_db[difference.neighbors] + offset_db
    floor_db = compute_median(baseline.features.floor_db[difference.neighbors]) + offset_db
    spread_db = baseline.compute_spread_db("transients", difference)
    min_rise_db = np.maximum(_NEW_TRANSIENT_SPREADS * spread_db, _MIN_NEW_TRANSIENT_DB)
    is_new_by_band = difference.transients_db - gain_db > min_rise_db
    frequencies_hz = compute_bin_frequencies_hz(baseline.max_frequency_hz)
    band_centers_hz = compute_band_centers_hz(baseline.max_frequency_hz)
    return Baseline(
        tone_limit_db=floor_db + baseline.peak_envelope_db + baseline.tone_spread_db,
        band_floor_db=compute_median(neighbors_db),
        band_limit_db=neighbors_db.max(axis=0) + _BAND_LIMIT_MARGIN_DB,
        has_new_transients=np.interp(frequencies_hz, band_centers_hz, is_new_by_band) >= 0.5,
        healthy_range=healthy_range,
    )


class _MetricDescriber:
    """Describes the changes that the search cannot find, above all components that are missing.

    A change of the mean spectrum is measured from the healthy range, as its chart shows it. Any other change names its
    quantity, and is measured from the usual value.
    """

    def __init__(
        self,
        baseline: CalibratedBaseline,
        deviation: WindowDeviation,
        healthy_range: HealthyRange,
        span_s: tuple[float, float],
    ) -> None:
        self._baseline, self._healthy_range, self._span_s = baseline, healthy_range, span_s
        self._features, self._difference = deviation.features, deviation.difference
        self._frequencies_hz = compute_bin_frequencies_hz(baseline.max_frequency_hz)
        self._gain_db = _estimate_gain_db(baseline, deviation)

    def describe_metric(self, metric: MetricName) -> Finding:
        """Return the finding for the frequencies that contribute most to `metric`."""
        match metric:
            case "transients" | "stationary":
                return self._describe_band_levels(metric)
            case "spectral_flux":
                return self._describe_spectral_flux()
            case "resonance":
                return self._describe_resonance()
            case "fine_structure":
                return self._describe_fine_structure()
            case "tone":
                return self._describe_tone()
            case "broadband_peak":
                return self._describe_broadband_peak()
            case "level":
                band_hz = MIN_FREQUENCY_HZ, self._baseline.max_frequency_hz
                return self._build_finding(
                    "broadband", band_hz, self._difference.level_db, "the whole sound", "with a level"
                )
            case _:
                assert_never(metric)

    def _describe_band_levels(self, metric: Literal["transients", "stationary"]) -> Finding:
        # Relative to the total level, a new rumble would make all other bands appear weaker.
        stationary_db = self._difference.stationary_db - self._gain_db
        transients_db = self._difference.unexplained_transients_db - self._gain_db
        change_db = transients_db if metric == "transients" else stationary_db
        bands, band_hz = self._locate_bands(change_db / self._baseline.compute_spread_db(metric, self._difference))
        size_db = float(change_db[bands].mean())
        is_impulsive = abs(size_db) > abs(stationary_db[bands].mean()) + _TRANSIENT_DOMINANCE_DB
        subject = f"{'stronger' if size_db > 0 else 'weaker'} {'clicks or knocks' if is_impulsive else 'noise'}"
        kind: FindingKind = "knocking" if is_impulsive else "broadband"
        return self._build_finding(
            kind, band_hz, size_db, f"{subject} {format_hz_range(*band_hz)}", "with peaks" if is_impulsive else None
        )

    def _describe_spectral_flux(self) -> Finding:
        flux_db = self._difference.spectral_flux_db
        spread_db = self._baseline.compute_spread_db("spectral_flux", self._difference)
        bands, band_hz = self._locate_bands(flux_db / spread_db)
        size_db = float(flux_db[bands].mean())
        subject = "scraping or rattling" if size_db > 0 else "the usual rise and fall of the sound"
        return self._build_finding(
            "broadband", band_hz, size_db, f"{subject} {format_hz_range(*band_hz)}", "with level swings"
        )

    def _describe_resonance(self) -> Finding:
        healthy = compute_median(self._baseline.features.resonance[self._difference.neighbors])
        measured = self._features.resonance
        peak = int(np.argmax(np.minimum(healthy - compute_running_max(measured, PEAK_TOLERANCE_BINS), healthy)))
        peak_hz = compute_bin_frequencies_hz(self._baseline.max_frequency_hz, COARSE_N_FFT)[peak]
        prominences_db = SATURATION_DB * np.arctanh(np.clip([healthy[peak], measured[peak]], -_MAX_TANH, _MAX_TANH))
        subject = f"the machine rings at other pitches: its resonance at {format_hz(peak_hz)} has faded"
        size_db = float(np.diff(prominences_db)[0])
        return self._build_tone_finding(peak_hz, size_db, subject, "with a prominence", _RESONANCE_HALF_WIDTH_HZ)

    def _describe_fine_structure(self) -> Finding:
        healthy_db = compute_median(self._baseline.features.peaks_db[self._difference.neighbors])
        loss_db = healthy_db - compute_running_max(self._features.peaks_db, PEAK_TOLERANCE_BINS)
        peak = int(np.argmax(np.minimum(loss_db, healthy_db)))
        peak_hz = self._frequencies_hz[peak]
        subject = f"the machine's usual tones have faded or moved, such as the one at {format_hz(peak_hz)}"
        return self._build_tone_finding(peak_hz, -float(loss_db[peak]), subject, "with a prominence")

    def _describe_tone(self) -> Finding:
        peak = int(np.argmax(self._difference.new_peaks_db / self._baseline.tone_spread_db))
        peak_hz, size_db = self._frequencies_hz[peak], float(self._difference.fine_db[peak]) - self._gain_db
        return self._build_tone_finding(peak_hz, size_db, f"tone at {format_hz(peak_hz)}")

    def _describe_broadband_peak(self) -> Finding:
        peaks_db = self._difference.broadband_peaks_db
        steps = _find_dominant_run(peaks_db / self._baseline.broadband_spread_db)
        edges_hz = self._frequencies_hz[compute_broadband_edges(len(self._frequencies_hz))]
        band_hz = edges_hz[steps.start], edges_hz[steps.stop]
        size_db = float(peaks_db[steps].max())
        return self._build_finding("broadband", band_hz, size_db, f"noise {format_hz_range(*band_hz)}")

    def _locate_bands(self, deviations: np.ndarray) -> tuple[slice, tuple[float, float]]:
        """Return the dominant run of mel bands, and its outer edges in Hz."""
        bands, max_frequency_hz = _find_dominant_run(deviations), self._baseline.max_frequency_hz
        centers_hz = compute_band_centers_hz(max_frequency_hz)
        edges_hz = np.concatenate([[MIN_FREQUENCY_HZ], (centers_hz[1:] + centers_hz[:-1]) / 2, [max_frequency_hz]])
        return bands, (edges_hz[bands.start], edges_hz[bands.stop])

    def _build_tone_finding(
        self,
        peak_hz: float,
        size_db: float,
        subject: str,
        quantity: str | None = None,
        half_width_hz: float = _TONE_HALF_WIDTH_HZ,
    ) -> Finding:
        return self._build_finding(
            "tone", (peak_hz - half_width_hz, peak_hz + half_width_hz), size_db, subject, quantity
        )

    def _build_finding(
        self, kind: FindingKind, band_hz: tuple[float, float], size_db: float, subject: str, quantity: str | None = None
    ) -> Finding:
        """`size_db` is the change of `quantity` from its usual value. None stands for the mean spectrum."""
        finding = Finding(kind, *band_hz, size_db, *self._span_s, subject)
        size_text = f"{abs(size_db):.0f} dB {'higher' if size_db >= 0 else 'lower'} than usual"
        if quantity:
            return append_size(finding, f"{quantity} {size_text}")
        drawn = describe_excess(finding, self._healthy_range)
        if drawn.size_db * np.sign(size_db) >= _MIN_DRAWN_EXCESS_DB:
            return drawn
        return append_size(finding, f"with a steady level {size_text}")


def _find_dominant_run(deviations: np.ndarray) -> slice:
    """Return the run of one sign, beyond half of the peak magnitude, that has the largest sum of squares."""
    smoothed = compute_running_mean(deviations, _DEVIATION_SMOOTHING_BANDS)
    limit = np.abs(smoothed).max() / 2
    runs = [*find_runs(smoothed >= limit), *find_runs(smoothed <= -limit)]
    return max(runs, key=lambda run: np.square(smoothed[run]).sum())
