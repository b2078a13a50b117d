"""A bearing diagnosis as HTML: a fragment for the web UI, or a self-contained report."""

from pathlib import Path

from humscope.bearings.diagnosis import HARMONIC_COUNT, MIN_CLEARANCE_DB, BearingResult, format_part_name
from humscope.bearings.geometry import Bearing, Part
from humscope.core.formatting import format_hz
from humscope.report.charts import (
    AMBER,
    BLUE,
    DASHED,
    GRAY,
    GREEN,
    RED,
    VIOLET,
    Chart,
    LegendEntry,
    build_chart,
    compute_ticks,
    create_axes,
)
from humscope.report.html import render_template, write_html
from humscope.report.summary import Summary

_COLORS_BY_PART: dict[Part, str] = {"outer_race": RED, "inner_race": VIOLET, "ball": AMBER, "cage": GREEN}
_NEXT_STEP = "Check the lubrication, record again in a few days to see whether it grows, and plan a new bearing."
#: The space between the highest peak and the top of the chart.
_HEADROOM_DB = 3


def render_bearing_html(result: BearingResult, bearing: Bearing) -> str:
    """Return the diagnosis of `bearing` as an HTML fragment. It needs the styles of evidence.css."""
    return render_template("bearing.html", **_build_context(result, bearing))


def write_bearing_report(path: Path, result: BearingResult, bearing: Bearing) -> Path:
    """Write the diagnosis of `bearing` as a self-contained HTML file, and return `path`.

    Raises:
        StorageError: If `path` cannot be written.
    """
    write_html(path, "bearing_report.html", **_build_context(result, bearing))
    return path


def _build_context(result: BearingResult, bearing: Bearing) -> dict[str, object]:
    if result.fault != "none":
        summary = Summary("abnormal", result.headline, result.reason, _NEXT_STEP)
    else:  # Finding no fault does not show that the bearing is healthy, so the status is never "normal".
        summary = Summary("cannot_judge" if result.cause else "neutral", result.headline, result.reason, None)
    part_names = {part: format_part_name(part) for part in result.parts}
    chart = _build_envelope_chart(result)
    return {"summary": summary, "result": result, "bearing": bearing, "chart": chart, "part_names": part_names}


def _build_envelope_chart(result: BearingResult) -> Chart | None:
    if result.band is None:
        return None
    limits_hz = 0, result.frequencies_hz[-1]
    limits_db = 0, max(result.envelope_db.max() + _HEADROOM_DB, 2 * MIN_CLEARANCE_DB)
    axes = create_axes(limits_hz, limits_db)
    legend = [LegendEntry("line", BLUE, "Above the noise")]
    for part, comb in result.parts.items():
        is_faulty, color = part == result.fault, _COLORS_BY_PART[part]
        fundamental_hz = comb.found_hz if is_faulty else comb.expected_hz
        style = {"linewidth": 6, "alpha": 0.35} if is_faulty else {"linewidth": 0.9, "linestyle": DASHED}
        axes.vlines(
            [order * fundamental_hz for order in range(1, HARMONIC_COUNT + 1)], *limits_db, color=color, **style
        )
        text = f"{format_part_name(part).capitalize()} {comb.expected_hz:.1f} Hz"
        legend.append(LegendEntry("area" if is_faulty else "dashes", color, text))
    axes.axhline(MIN_CLEARANCE_DB, color=GRAY, linewidth=0.8)
    axes.plot(result.frequencies_hz, result.envelope_db, color=BLUE, linewidth=0.9)
    note = (
        f"Of the most impulsive band, {format_hz(result.band.low_hz)} to {format_hz(result.band.high_hz)}. Each part's "
        f"rate is drawn with its harmonics; the rate and a harmonic must pass {MIN_CLEARANCE_DB:g} dB for a "
        "fault to be named."
    )
    x_ticks = compute_ticks(limits_hz, format_hz, max_intervals=4)
    y_ticks = compute_ticks(limits_db, "{:g} dB".format, max_intervals=4)
    return build_chart(axes, "Envelope spectrum", x_ticks, y_ticks, legend=legend, note=note)
