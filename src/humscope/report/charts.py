"""Responsive charts: Matplotlib draws the data, and HTML holds all text.

A chart is therefore legible at any width, on a dark background and in print.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from humscope.report.html import encode_figure

# Each color is legible on white and on near-black.
BLUE, RED, GREEN, AMBER, VIOLET, GRAY = "#2f81f7", "#e5484d", "#2ea36b", "#d9930d", "#a371f7", "#8b949e"
DASHED = (0, (4, 3))
_FIGURE_SIZE_INCHES = (5.6, 1.9)
_DPI = 190
_PADDING_FRACTION = 0.1

#: The lower and upper end of an axis, in data units.
type Limits = tuple[float, float]
#: (x, y) in data units.
type Point = tuple[float, float]
#: (position, text) pairs.
type Ticks = Sequence[tuple[float, str]]


class LegendEntry(NamedTuple):
    """One entry of a chart's legend. evidence.css has a class for each `shape`."""

    shape: Literal["line", "dashes", "area", "dot"]
    color: str
    text: str


@dataclass(frozen=True)
class Marker:
    """A labelled rectangle, or a dot if `label` is empty. Lengths are in percent of the chart, from its lower left."""

    left: float
    bottom: float
    width: float
    height: float
    label: str
    tooltip: str
    color: str


@dataclass(frozen=True)
class Chart:
    """The input of the macro `render_chart` in evidence.html.

    Attributes:
        image: The plotted data, as a data URL.
        x_ticks: Positions in percent of the width.
        y_ticks: Positions in percent of the height.
        is_raster: Whether an image such as a spectrogram covers the axes, in which case there are no grid lines.
    """

    title: str
    image: str
    x_ticks: Ticks
    y_ticks: Ticks
    legend: Sequence[LegendEntry]
    note: str | None
    markers: Sequence[Marker]
    is_raster: bool


def create_axes(x_limits: Limits, y_limits: Limits, *, log_x: bool = False) -> Axes:
    """Return axes without decorations that fill a transparent figure. `log_x` makes the x axis logarithmic."""
    axes = Figure(figsize=_FIGURE_SIZE_INCHES, facecolor="none").add_axes((0, 0, 1, 1))
    if log_x:
        axes.set_xscale("log")
    axes.set(xlim=x_limits, ylim=y_limits)
    axes.set_axis_off()
    return axes


def build_chart(
    axes: Axes,
    title: str,
    x_ticks: Ticks,
    y_ticks: Ticks,
    *,
    legend: Sequence[LegendEntry] = (),
    note: str | None = None,
    markers: Sequence[Marker] = (),
) -> Chart:
    """Render the data of `axes`, and return it with its text.

    Args:
        axes: From `create_axes`.
        x_ticks: Positions in data units. Those outside the limits of `axes` are dropped.
        y_ticks: As `x_ticks`.
        note: Text that follows the legend.
    """
    (left, _), (bottom, _) = axes.get_xlim(), axes.get_ylim()
    is_raster = bool(axes.images)
    assert isinstance(axes.figure, Figure)
    return Chart(
        title,
        encode_figure(axes.figure, dpi=_DPI, image_format="jpeg" if is_raster else "png"),
        _select_visible_ticks((_to_percent(axes, (x, bottom))[0], text) for x, text in x_ticks),
        _select_visible_ticks((_to_percent(axes, (left, y))[1], text) for y, text in y_ticks),
        legend,
        note,
        markers,
        is_raster,
    )


def build_marker(
    axes: Axes, lower_left: Point, upper_right: Point, *, label: str = "", tooltip: str, color: str
) -> Marker:
    """Return a marker, clipped to `axes`.

    Args:
        lower_left: In data units.
        upper_right: In data units; equal to `lower_left` for a dot.
        label: The text of a rectangle; empty for a dot.
    """
    corners = [_to_percent(axes, lower_left), _to_percent(axes, upper_right)]
    (left, bottom), (right, top) = np.clip(corners, 0, 100).tolist()
    return Marker(left, bottom, round(right - left, 2), round(top - bottom, 2), label, tooltip, color)


def compute_ticks(
    limits: Limits, format_value: Callable[[float], str] = "{:g}".format, *, max_intervals: int = 5
) -> Ticks:
    """Return ticks at multiples of 1, 2 or 5 times a power of ten that divide `limits` into at most `max_intervals`."""
    values = MaxNLocator(max_intervals, steps=[1, 2, 5, 10]).tick_values(*limits)
    # Rounding removes floating-point error, and adding 0.0 turns -0.0 into 0.0.
    return [(float(value), format_value(round(float(value), 9) + 0.0)) for value in values]


def compute_limits(*sequences: Iterable[float]) -> Limits:
    """Return padded limits that contain every value of `sequences`, ignoring NaN."""
    values = np.concatenate([np.fromiter(sequence, float) for sequence in sequences])
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    padding = _PADDING_FRACTION * (high - low) or 1.0
    return low - padding, high + padding


def _to_percent(axes: Axes, point: Point) -> tuple[float, float]:
    x_fraction, y_fraction = (axes.transScale + axes.transLimits).transform(point)
    return round(100 * float(x_fraction), 2), round(100 * float(y_fraction), 2)


def _select_visible_ticks(ticks: Iterable[tuple[float, str]]) -> Ticks:
    return [(percent, text) for percent, text in ticks if 0 <= percent <= 100]
