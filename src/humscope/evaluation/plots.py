"""The plots of the evaluation report, the SqueezeNet comparison and a model's training record."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from humscope.evaluation.schemas import ConfusionMatrix, ReliabilityBin, RocCurve, TsneMap, VariantMetrics

_SMALL_FIGURE_INCHES, _LARGE_FIGURE_INCHES = (4.6, 3.5), (5.5, 4.6)
_GUIDE_COLOR = "0.55"
# These limits keep a confusion matrix legible.
_BASE_COLUMN_COUNT, _INCHES_PER_EXTRA_COLUMN, _MAX_EXTRA_INCHES = 3, 0.3, 8.0
_MAX_ANNOTATED_COLUMNS = 16
_MAX_HORIZONTAL_LABEL_CHARACTERS, _MAX_SLANTED_LABELS, _LABEL_WIDTH_CHARACTERS = 30, 11, 32
_MIN_DARK_CELL_FRACTION = 0.55


def plot_confusion(confusion: ConfusionMatrix) -> Figure:
    """Plot a confusion matrix, in a figure that grows with the number of columns."""
    extra_column_count = max(len(confusion["columns"]) - _BASE_COLUMN_COUNT, 0)
    extra_inches = min(extra_column_count * _INCHES_PER_EXTRA_COLUMN, _MAX_EXTRA_INCHES)
    width, height = _SMALL_FIGURE_INCHES
    figure = Figure((width + extra_inches, height + extra_inches), layout="constrained")
    _draw_confusion(figure.add_subplot(), confusion)
    return figure


def plot_roc(curves: Mapping[str, RocCurve], size_inches: tuple[float, float] = _SMALL_FIGURE_INCHES) -> Figure:
    """Plot `curves`, with each one's name and AUC in the legend."""
    figure = Figure(size_inches, layout="constrained")
    axes = figure.add_subplot()
    lines = [axes.plot(curve["false_positive_rates"], curve["true_positive_rates"])[0] for curve in curves.values()]
    _draw_unit_square(axes, "False positive rate", "True positive rate")
    labels = [f"{name} (AUC {curve['auc']['value']:.3f})" for name, curve in curves.items()]
    for text in axes.legend(lines, labels, loc="lower right", fontsize=8).get_texts():
        text.set_parse_math(False)
    return figure


def plot_reliability(bins: Sequence[ReliabilityBin]) -> Figure:
    """Plot accuracy against confidence, and annotate each bin with its number of clips."""
    figure = Figure(_SMALL_FIGURE_INCHES, layout="constrained")
    axes = figure.add_subplot()
    axes.plot([entry["confidence"] for entry in bins], [entry["accuracy"] for entry in bins], "o-")
    for entry in bins:
        point, offset = (entry["confidence"], entry["accuracy"]), (0, -13 if entry["accuracy"] > 0.5 else 7)
        axes.annotate(str(entry["clips"]), point, offset, textcoords="offset points", ha="center", fontsize=8)
    _draw_unit_square(axes, "Confidence", "Accuracy")
    return figure


def plot_variant(variant: VariantMetrics, classes: Sequence[str]) -> dict[str, Figure]:
    """Return the plots of one SqueezeNet variant by name. `classes` are the names of its class indices."""
    confusion_figure = Figure((11, 4.6), layout="constrained")
    panels = {"Per clip": variant["per_clip"], "Per window": variant["per_window"]}
    for axes, (title, metrics) in zip(confusion_figure.subplots(1, 2), panels.items(), strict=True):
        _draw_confusion(axes, metrics["confusion"])
        axes.set_title(title)
    return {
        "confusion": confusion_figure,
        "roc": plot_roc(variant["roc"], _LARGE_FIGURE_INCHES),
        "training": _plot_training_curves(variant["curves"], variant["kept_epoch"]),
        "tsne": _plot_tsne_maps(variant["tsne"], classes),
    }


def plot_history(curves_by_network: Mapping[str, Mapping[str, Sequence[float]]]) -> Figure:
    """Plot a column for each network, from its phase, loss, accuracy, val_loss and val_accuracy by epoch."""
    width, height = _SMALL_FIGURE_INCHES[0], _LARGE_FIGURE_INCHES[1]
    figure = Figure((width * len(curves_by_network), height), layout="constrained")
    columns = figure.subplots(2, len(curves_by_network), sharex="col", squeeze=False).T
    for column, (name, curves) in zip(columns, curves_by_network.items(), strict=True):
        first_phase_epochs = list(curves["phase"]).count(1)
        has_second_phase = first_phase_epochs < len(curves["phase"])
        _draw_training_curves(
            column, curves, {"Start of phase 2": first_phase_epochs + 0.5} if has_second_phase else {}
        )
        column[0].set_title(name, parse_math=False)
    return figure


def _plot_training_curves(curves: Mapping[str, Sequence[float]], best_epoch: int) -> Figure:
    figure = Figure(_LARGE_FIGURE_INCHES, layout="constrained")
    _draw_training_curves(figure.subplots(2, sharex=True), curves, {"Best epoch": best_epoch})
    return figure


def _draw_training_curves(
    column: Iterable[Axes], curves: Mapping[str, Sequence[float]], epochs_by_marker: Mapping[str, float]
) -> None:
    for axes, name in zip(column, ("accuracy", "loss"), strict=True):
        for label, values in (("Training", curves[name]), ("Validation", curves[f"val_{name}"])):
            if not np.isnan(values).all():
                axes.plot(range(1, len(values) + 1), values, ".-", markersize=2, label=label)
        for label, epoch in epochs_by_marker.items():
            axes.axvline(epoch, color=_GUIDE_COLOR, linestyle=":", label=label)
        axes.set_ylabel(f"Window {name}")
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(fontsize=8)


def _plot_tsne_maps(maps: Sequence[TsneMap], classes: Sequence[str]) -> Figure:
    figure = Figure((11, 3.6), layout="constrained")
    colormap = colormaps["tab10"] if len(classes) <= 10 else colormaps["turbo"].resampled(len(classes))
    colors = colormap(np.arange(len(classes)))
    for axes, tsne_map in zip(figure.subplots(1, len(maps)), maps, strict=True):
        axes.scatter(*np.transpose(tsne_map["points"]), c=colors[tsne_map["labels"]], s=7, linewidths=0)
        axes.set(xticks=[], yticks=[])
        axes.set_title(tsne_map["title"], fontsize=10)
    handles = [Line2D([], [], color=color, marker="o", linestyle="") for color in colors]
    legend = figure.legend(handles, classes, loc="outside lower center", ncols=4, fontsize=8, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _draw_confusion(axes: Axes, confusion: ConfusionMatrix) -> None:
    """Color each cell by its fraction of the row."""
    counts, rows, columns = np.asarray(confusion["counts"]), confusion["rows"], confusion["columns"]
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    axes.set_yticks(range(len(rows)), list(map(_wrap_label, rows)), parse_math=False, fontsize=8)
    axes.set_xticks(range(len(columns)), list(map(_wrap_label, columns)), parse_math=False, fontsize=8)
    if sum(map(len, columns)) > _MAX_HORIZONTAL_LABEL_CHARACTERS:
        axes.tick_params(axis="x", rotation=40 if len(columns) <= _MAX_SLANTED_LABELS else 90)
        for label in axes.get_xticklabels():
            label.set(horizontalalignment="right", verticalalignment="center", rotation_mode="anchor")
    axes.set(xlabel="Predicted class", ylabel="True class")
    if len(columns) <= _MAX_ANNOTATED_COLUMNS:
        for (row, column), count in np.ndenumerate(counts):
            color = "white" if fractions[row, column] > _MIN_DARK_CELL_FRACTION else "black" if count else "0.65"
            axes.text(column, row, str(count), ha="center", va="center", color=color, fontsize=9)


def _draw_unit_square(axes: Axes, x_label: str, y_label: str) -> None:
    axes.plot([0, 1], [0, 1], ":", color=_GUIDE_COLOR, zorder=0)
    axes.set(xlim=(-0.03, 1.04), ylim=(-0.03, 1.04), xlabel=x_label, ylabel=y_label)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)


def _wrap_label(class_name: str) -> str:
    return "\n".join(textwrap.fill(part, _LABEL_WIDTH_CHARACTERS, max_lines=2) for part in class_name.split("/", 1))
