"""The charts that explain a verdict, for an `Explanation` of any kind of model.

The constants of this module are display choices. They do not affect any result.
"""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes

from humscope.core.formatting import format_hz
from humscope.core.results import Explanation, Finding, HealthyRange, Influence, Result, Verdict, WindowScore
from humscope.report.charts import (
    AMBER,
    BLUE,
    DASHED,
    GRAY,
    GREEN,
    RED,
    Chart,
    LegendEntry,
    Limits,
    Marker,
    Ticks,
    build_chart,
    build_marker,
    compute_limits,
    compute_ticks,
    create_axes,
)
from humscope.report.summary import INTERVAL_NAMES, is_score_meaningful

#: Not in the spectrogram's color map, so that an edge of a rectangle is not mistaken for a tone.
_FINDING_COLOR = "#6ff3ff"
#: Keeps the edges of a rectangle from covering a tone.
_FINDING_MARGIN_BANDS = 2.5
#: The levels at the two ends of the color map, and the bounds on their difference.
_COLOR_PERCENTILES = (3, 99.9)
_MIN_COLOR_RANGE_DB, _MAX_COLOR_RANGE_DB = 20, 70
_MAX_SPECTRUM_RANGE_DB = 90
_MIN_SPECTRUM_HZ = 16
#: Widens the rectangle of a finding in a spectrum by this ratio on each side.
_FINDING_MARGIN_RATIO = 1.03
#: Twice the rounding error of a finding's size.
_SIZE_TOLERANCE_DB = 0.1
#: Timelines have a resolution of 1 ms, so a smaller gap between windows is a rounding error.
_MIN_GAP_S = 1e-3
#: With more windows, a bold line would cover the shading of the intervals.
_MAX_BOLD_WINDOWS = 100
_INTERVAL_COLORS: dict[Verdict, str] = {"abnormal": RED, "cannot_judge": AMBER, "normal": GRAY}
_INFLUENCE_RGB, _INFLUENCE_OPACITY = (1.0, 0.68, 0.1), 0.85
_INFLUENCE_COLUMN_COUNT = 400
_MEL_TICKS_HZ = (0, 500, 1000, 2000, 4000, 8000, 16_000)
_LOG_TICKS_HZ = (30, 100, 300, 1000, 3000, 10_000)
#: A time axis uses the largest of these units that it spans at least `_MIN_UNIT_COUNT` times.
_TIME_UNITS = ((3600, "h"), (60, "min"))
_MIN_UNIT_COUNT = 4


def build_evidence_charts(explanation: Explanation) -> list[Chart]:
    """Return the spectrogram, score, spectrum and influence charts, without those that have no data."""
    result = explanation.result
    if result.cause == "silent" or len(explanation.times_s) < 2:
        return []
    charts = [_build_spectrogram_chart(explanation)]
    if result.timeline and result.threshold is not None and is_score_meaningful(result.cause):
        charts.append(_build_score_chart(result, result.threshold))
    charts.append(_build_spectrum_chart(explanation))
    if explanation.influence:
        charts.append(_build_influence_chart(explanation, explanation.influence))
    return charts


def compute_score_steps(timeline: list[WindowScore]) -> tuple[np.ndarray, np.ndarray]:
    """Return the times in seconds and the scores of a step line, each of shape (3 * windows,).

    The windows may overlap and differ in length. Each time has the score of the window whose center is nearest, and
    a NaN breaks the line where there is no window.
    """
    windows = sorted(timeline, key=lambda window: window.start_s + window.end_s)
    starts_s, ends_s, scores = np.array([(window.start_s, window.end_s, window.score) for window in windows], float).T
    centers_s = (starts_s + ends_s) / 2
    boundaries_s = (centers_s[:-1] + centers_s[1:]) / 2
    starts_s, ends_s = np.minimum.accumulate(starts_s[::-1])[::-1], np.maximum.accumulate(ends_s)
    has_gap = starts_s[1:] > ends_s[:-1] + _MIN_GAP_S
    boundaries_s = boundaries_s.clip(starts_s[1:], ends_s[:-1])
    starts_s[1:], ends_s[:-1] = np.where(has_gap, [starts_s[1:], ends_s[:-1]], boundaries_s)
    last_scores = np.where(np.append(has_gap, True), np.nan, scores)
    return np.column_stack([starts_s, ends_s, ends_s]).ravel(), np.column_stack([scores, scores, last_scores]).ravel()


def _build_spectrogram_chart(explanation: Explanation) -> Chart:
    result, bands_hz = explanation.result, explanation.frequencies_hz
    span_s = (0, result.duration_s)
    axes = _draw_spectrogram(explanation, span_s, "magma")
    markers = []
    for number, finding in enumerate(result.findings, start=1):
        low, high = _to_band_positions(bands_hz, [finding.low_hz, finding.high_hz])
        corners = (finding.start_s, low - _FINDING_MARGIN_BANDS), (finding.end_s, high + _FINDING_MARGIN_BANDS)
        markers.append(build_marker(axes, *corners, label=str(number), tooltip=finding.text, color=_FINDING_COLOR))
    note = "Brighter is louder." + (" The numbered boxes are the findings." if markers else "")
    ticks = _compute_time_ticks(*span_s), _compute_band_ticks(bands_hz)
    return build_chart(axes, "Spectrogram", *ticks, note=note, markers=markers)


def _build_score_chart(result: Result, threshold: float) -> Chart:
    times_s, scores = compute_score_steps(result.timeline)
    limits = compute_limits(scores, [threshold, min(threshold, 0)])
    axes = create_axes((0, result.duration_s), limits)
    axes.axhline(threshold, color=RED, linewidth=1.1, linestyle=DASHED, zorder=3)
    axes.plot(times_s, scores, color=BLUE, linewidth=1.7 if len(result.timeline) <= _MAX_BOLD_WINDOWS else 1.1)
    legend = [LegendEntry("line", BLUE, "Score (higher is more abnormal)"), LegendEntry("dashes", RED, "Threshold")]
    if result.abnormal_intervals:
        spans_s = [(interval.start_s, interval.end_s - interval.start_s) for interval in result.abnormal_intervals]
        color = _INTERVAL_COLORS[result.verdict]
        # The outline keeps an interval visible that is narrower than a pixel.
        axes.broken_barh(spans_s, (limits[0], limits[1] - limits[0]), color=color, alpha=0.25, linewidth=0.5)
        legend.append(LegendEntry("area", color, INTERVAL_NAMES[result.verdict].capitalize()))
    has_outliers = result.verdict == "normal" and result.abnormal_intervals
    note = "Single windows may pass the threshold; the verdict weighs them together." if has_outliers else None
    ticks = _compute_time_ticks(0, result.duration_s), compute_ticks(limits)
    return build_chart(axes, "Score over time", *ticks, legend=legend, note=note)


def _build_spectrum_chart(explanation: Explanation) -> Chart:
    healthy = explanation.healthy_range
    bands_hz, measured_db = explanation.frequencies_hz, explanation.spectrum_db
    if healthy:
        bands_hz, measured_db = healthy.frequencies_hz, healthy.measured_db
    low_db, high_db = compute_limits(measured_db, *([healthy.low_db, healthy.high_db] if healthy else []))
    limits = max(low_db, high_db - _MAX_SPECTRUM_RANGE_DB), high_db
    axes = create_axes((max(bands_hz[0], _MIN_SPECTRUM_HZ), bands_hz[-1]), limits, log_x=True)
    legend, markers, note = [LegendEntry("line", BLUE, "This recording")], [], None
    if healthy:
        is_above, is_below = measured_db > healthy.high_db, measured_db < healthy.low_db
        axes.fill_between(bands_hz, healthy.low_db, healthy.high_db, color=GREEN, alpha=0.3, linewidth=0)
        axes.fill_between(bands_hz, healthy.high_db, measured_db, is_above, interpolate=True, color=RED, alpha=0.6)
        axes.fill_between(bands_hz, healthy.low_db, measured_db, is_below, interpolate=True, color=AMBER, alpha=0.6)
        legend += [
            LegendEntry("area", GREEN, "Healthy range"),
            LegendEntry("area", RED, "Louder than healthy"),
            LegendEntry("area", AMBER, "Quieter"),
        ]
        markers = list(_generate_excess_markers(axes, healthy, explanation.result.findings))
        note = "The window with the highest score, against the healthy sound at the same gain."
        if markers:
            note += " A numbered box is as high as its finding's size."
        if len(markers) < len(explanation.result.findings):
            note += " A finding without a box is of a change that this spectrum does not show."
    axes.plot(bands_hz, measured_db, color=BLUE, linewidth=1.3)
    title = "Spectrum against the healthy range" if healthy else "Spectrum"
    x_ticks = [(tick_hz, format_hz(tick_hz)) for tick_hz in _LOG_TICKS_HZ]
    return build_chart(
        axes, title, x_ticks, compute_ticks(limits, "{:g} dB".format), legend=legend, note=note, markers=markers
    )


def _generate_excess_markers(axes: Axes, healthy: HealthyRange, findings: list[Finding]) -> Iterator[Marker]:
    """Yield a rectangle from the healthy range to the spectrum, for each finding whose size is that distance."""
    for number, finding in enumerate(findings, start=1):
        edge_db, excess_db = healthy.measure_excess(finding.low_hz, finding.high_hz, is_rise=finding.size_db >= 0)
        if finding.kind != "knocking" and abs(excess_db - finding.size_db) <= _SIZE_TOLERANCE_DB:
            low_db, high_db = sorted((edge_db, edge_db + excess_db))
            corners = (
                (finding.low_hz / _FINDING_MARGIN_RATIO, low_db),
                (finding.high_hz * _FINDING_MARGIN_RATIO, high_db),
            )
            yield build_marker(axes, *corners, label=str(number), tooltip=finding.text, color=GRAY)


def _build_influence_chart(explanation: Explanation, influence: Influence) -> Chart:
    bands_hz, network_bands_hz, times_s = explanation.frequencies_hz, influence.frequencies_hz, influence.times_s
    half_step_s = (times_s[1] - times_s[0]) / 2 if len(times_s) > 1 else 0.5
    span_s = max(times_s[0] - half_step_s, 0), min(times_s[-1] + half_step_s, explanation.result.duration_s)
    axes = _draw_spectrogram(explanation, span_s, "gray", brightness=0.6)
    # Frequencies more than one band above the network's highest band have no influence.
    is_in_range = bands_hz <= 2 * network_bands_hz[-1] - network_bands_hz[-min(2, len(network_bands_hz))]
    columns = [np.interp(bands_hz, network_bands_hz, column) * is_in_range for column in influence.weights.T]
    column_times_s = np.linspace(*span_s, _INFLUENCE_COLUMN_COUNT)
    weights = np.array([np.interp(column_times_s, times_s, row) for row in np.transpose(columns)])
    rgba = np.dstack([np.broadcast_to(_INFLUENCE_RGB, (*weights.shape, 3)), _INFLUENCE_OPACITY * weights.clip(0, 1)])
    axes.imshow(rgba, origin="lower", aspect="auto", extent=(*span_s, 0, len(bands_hz)), interpolation="nearest")
    legend = [LegendEntry("area", AMBER, "Where the network's answer came from")]
    ticks = _compute_time_ticks(*span_s), _compute_band_ticks(bands_hz)
    return build_chart(axes, "What drove the decision", *ticks, legend=legend)


def _draw_spectrogram(explanation: Explanation, span_s: Limits, color_map: str, brightness: float = 1.0) -> Axes:
    """Return new axes with the spectrogram, on which each band is one unit high."""
    spectrogram_db = explanation.spectrogram_db
    low_db, high_db = np.percentile(spectrogram_db, _COLOR_PERCENTILES)
    low_db = max(low_db, high_db - _MAX_COLOR_RANGE_DB)
    axes = create_axes(span_s, (0, len(spectrogram_db)))
    axes.imshow(
        spectrogram_db,
        origin="lower",
        aspect="auto",
        extent=(0, explanation.result.duration_s, 0, len(spectrogram_db)),
        cmap=color_map,
        vmin=low_db,
        vmax=low_db + max(high_db - low_db, _MIN_COLOR_RANGE_DB) / brightness,
        interpolation="nearest",
        interpolation_stage="rgba",
    )
    return axes


def _to_band_positions(bands_hz: np.ndarray, frequencies_hz: list[float]) -> list[float]:
    return np.interp(frequencies_hz, [0, *bands_hz], [0, *(np.arange(len(bands_hz)) + 0.5)]).tolist()


def _compute_band_ticks(bands_hz: np.ndarray) -> Ticks:
    ticks_hz: list[float] = [tick_hz for tick_hz in _MEL_TICKS_HZ if tick_hz <= bands_hz[-1]]
    return list(zip(_to_band_positions(bands_hz, ticks_hz), map(format_hz, ticks_hz), strict=True))


def _compute_time_ticks(start_s: float, end_s: float) -> Ticks:
    unit_s, symbol = next((unit for unit in _TIME_UNITS if end_s - start_s >= _MIN_UNIT_COUNT * unit[0]), (1, "s"))
    ticks = compute_ticks((start_s / unit_s, end_s / unit_s), lambda value: f"{value:g} {symbol}")
    return [(value * unit_s, text) for value, text in ticks]
