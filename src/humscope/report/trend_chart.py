"""The chart of a machine's scores and alarms over days or months."""

from collections.abc import Sequence
from datetime import datetime

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, num2date

from humscope.core.formatting import format_local_time
from humscope.report.charts import (
    AMBER,
    BLUE,
    DASHED,
    GREEN,
    RED,
    Chart,
    LegendEntry,
    Marker,
    Ticks,
    build_chart,
    build_marker,
    compute_limits,
    compute_ticks,
    create_axes,
)
from humscope.storage.history import History, TrendPoint

# Display choices: more dots or date labels would overlap, and the time axis needs a width even for a single check.
_MAX_DOT_COUNT = 120
_MAX_DATE_TICK_COUNT = 6
_MIN_SPAN_S = 180
_VERDICT_NAMES_BY_COLOR = {GREEN: "Normal", RED: "Abnormal", AMBER: "Cannot judge"}


def build_trend_chart(
    history: History, model_id: str, *, since: float = 0.0, machine: str | None = None
) -> Chart | None:
    """Return the chart of a model's checks, monitor readings and alarms, or None if no entry has a score.

    Args:
        since: The earliest time to include, in Unix seconds.
        machine: Include only the entries with this machine name.
    """
    points = [point for point in history.get_trend(model_id, since=since, machine=machine) if point.score is not None]
    if not points:
        return None
    alarms = history.list_entries(model_id, events=["alarm"], machine=machine)
    alarm_times = [alarm.time for alarm in alarms if alarm.time >= since]
    times, mean_scores, min_scores, max_scores, thresholds = np.array(
        [(point.time, point.score, point.lowest, point.highest, point.threshold) for point in points], float
    ).T
    span = compute_limits(times, alarm_times, times.mean() + np.array([-0.5, 0.5]) * _MIN_SPAN_S)
    limits = compute_limits(min_scores, max_scores, thresholds, [min(thresholds.min(), 0)])
    axes = create_axes(span, limits)
    edges = [span[0], *(times[1:] + times[:-1]) / 2, span[1]]
    axes.stairs(thresholds, edges, baseline=None, color=RED, linewidth=1.1, linestyle=DASHED)
    axes.fill_between(times, min_scores, max_scores, color=BLUE, alpha=0.2, linewidth=0)
    axes.plot(times, mean_scores, color=BLUE, linewidth=1.4)
    axes.vlines(alarm_times, *limits, color=AMBER, linewidth=1.6)
    dots = [_build_dot(axes, point) for point in points] if len(points) <= _MAX_DOT_COUNT else []
    legend = _build_legend(dots, has_alarms=bool(alarm_times))
    return build_chart(axes, "Trend", _compute_date_ticks(*span), compute_ticks(limits), legend=legend, markers=dots)


def _build_dot(axes: Axes, point: TrendPoint) -> Marker:
    # The mean of many checks could place an abnormal dot below the threshold.
    score = point.highest if point.abnormal else point.score
    assert score is not None
    color = RED if point.abnormal else AMBER if point.cannot_judge else GREEN
    tooltip = f"{format_local_time(point.time)}: score {score:.2f}, revision {point.revision}"
    return build_marker(axes, (point.time, score), (point.time, score), tooltip=tooltip, color=color)


def _build_legend(dots: Sequence[Marker], *, has_alarms: bool) -> list[LegendEntry]:
    dot_colors = {dot.color for dot in dots}
    legend = [LegendEntry("line", BLUE, "Score"), LegendEntry("dashes", RED, "Threshold")]
    legend += [LegendEntry("dot", *entry) for entry in _VERDICT_NAMES_BY_COLOR.items() if entry[0] in dot_colors]
    return [*legend, LegendEntry("line", AMBER, "Alarm")] if has_alarms else legend


def _compute_date_ticks(start_time: float, end_time: float) -> Ticks:
    """Return ticks in the system's time zone, by passing Matplotlib naive local times, which it treats as UTC."""
    days = (end_time - start_time) / 86_400
    date_format = "%H:%M" if days < 0.5 else "%a %H:%M" if days < 3 else "%d %b" if days < 150 else "%b %Y"
    values = AutoDateLocator(minticks=3, maxticks=13).tick_values(*map(datetime.fromtimestamp, (start_time, end_time)))
    dates = [num2date(value).replace(tzinfo=None) for value in values]
    return [(date.timestamp(), date.strftime(date_format)) for date in dates[:: len(dates) // _MAX_DATE_TICK_COUNT + 1]]
