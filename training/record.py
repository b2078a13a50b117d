"""The record of a training run that a model directory keeps: each epoch's metrics, and the held-out predictions."""

import csv
import logging
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from humscope.core.console import Progress
from humscope.core.errors import DataError
from humscope.core.formatting import escape_cell
from humscope.evaluation.plots import plot_confusion, plot_history
from humscope.evaluation.schemas import ConfusionMatrix
from humscope.evaluation.statistics import compute_class_metrics

logger = logging.getLogger(__name__)

HISTORY_FILE, _CURVES_FILE, _LOG_DIRECTORY = "history.csv", "curves.png", "tensorboard"
_METRICS = ("loss", "accuracy", "val_loss", "val_accuracy")
_COLUMNS = ("network", "phase", "epoch", *_METRICS, "duration_s")

#: A row of history.csv. A metric that was not measured is empty.
type EpochRow = dict[str, str]


def list_record_patterns(network_names: Iterable[str]) -> tuple[str, ...]:
    """Return the glob patterns of the files that `TrainingRecord` writes for `network_names`, and of no others."""
    templates = ("confusion-{}.csv", "confusion-{}.png", f"{_LOG_DIRECTORY}/{{}}/events.out.tfevents.*")
    return HISTORY_FILE, _CURVES_FILE, *(template.format(name) for name in network_names for template in templates)


#: The record of any kind of model, which a new model in the same directory replaces.
RECORD_FILES = list_record_patterns(
    ("stage1", "second_opinion", "abnormal", "normal", "gate", "squeezenet", "ata_mstf")
)


@dataclass
class TrainingRecord:
    """Logs the epochs of a model's networks, and writes them to its directory.

    Attributes:
        tensorboard: Whether `write_files` adds TensorBoard logs.
    """

    tensorboard: bool = False
    rows: list[EpochRow] = field(default_factory=list)
    _confusions: dict[str, ConfusionMatrix] = field(default_factory=dict)

    def add_epoch(
        self, name: str, phase: int, epoch: int, epochs: int, metrics: Mapping[str, float], duration_s: float
    ) -> None:
        """Log one finished epoch, with a `Progress` event.

        Args:
            name: The name of the network.
            phase: 2 if training has continued on some of the clips that phase 1 held out.
            epoch: From 1 to `epochs`.

        Raises:
            DataError: If the loss in `metrics` is not finite.
        """
        if not math.isfinite(loss := metrics.get("loss", 0.0)):
            raise DataError(f"Training {name} diverged: the loss is {loss} in epoch {epoch}. Nothing was saved.")
        step = name if phase == 1 else f"{name}, phase {phase}"
        summary = ", ".join(f"{metric} {float(value):.3g}" for metric, value in metrics.items())
        extra = {"progress": Progress(step, epoch, epochs, "epoch")}
        logger.info("%s: epoch %d of %d: %s (%.0f s)", step, epoch, epochs, summary, duration_s, extra=extra)
        values = (f"{float(metrics[metric]):.5g}" if metric in metrics else "" for metric in _METRICS)
        self.rows.append(dict(zip(_COLUMNS, (name, str(phase), str(epoch), *values, f"{duration_s:.2f}"), strict=True)))

    def add_predictions(
        self, name: str, classes: Sequence[str], expected: Sequence[int], predicted: Sequence[int]
    ) -> None:
        """Store the confusion matrix of the network `name`, from the indices into `classes` of its held-out clips."""
        true_labels, predicted_labels = ([classes[index] for index in indices] for indices in (expected, predicted))
        self._confusions[name] = compute_class_metrics(true_labels, predicted_labels, classes)["confusion"]

    def write_files(
        self, directory: Path, *, previous_directory: Path | None = None, replaced: Collection[str] = ()
    ) -> None:
        """Write the record to `directory`, with the history in `previous_directory` of networks not `replaced`."""
        previous_rows = _read_history(previous_directory) if previous_directory else []
        rows = [row for row in previous_rows if row["network"] not in replaced] + self.rows
        _write_table(directory / HISTORY_FILE, [_COLUMNS, *(list(row.values()) for row in rows)])
        if rows:
            plot_history(_group_curves(rows)).savefig(directory / _CURVES_FILE)
        for name, confusion in self._confusions.items():
            body = zip(map(escape_cell, confusion["rows"]), confusion["counts"], strict=True)
            header = ["true class", *map(escape_cell, confusion["columns"])]
            _write_table(directory / f"confusion-{name}.csv", [header, *([label, *counts] for label, counts in body)])
            plot_confusion(confusion).savefig(directory / f"confusion-{name}.png", dpi=150)
        if self.tensorboard:
            for name, curves in _group_curves(self.rows).items():
                _write_tensorboard_log(directory / _LOG_DIRECTORY / name, curves)


def _read_history(directory: Path) -> list[EpochRow]:
    """Return the stored rows, or none if the file is missing or was edited into another form."""
    try:
        with (directory / HISTORY_FILE).open(encoding="utf-8-sig", newline="") as file:
            rows = [{column: row[column] for column in _COLUMNS} for row in csv.DictReader(file)]
        _group_curves(rows)
    except (OSError, KeyError, TypeError, ValueError, csv.Error):
        return []
    return rows


def _group_curves(rows: Sequence[EpochRow]) -> dict[str, dict[str, list[float]]]:
    """Return, by network, the phase and each metric of every epoch. A missing metric is NaN."""
    return {
        name: {
            column: [float(row[column] or math.nan) for row in rows if row["network"] == name]
            for column in ("phase", *_METRICS)
        }
        for name in dict.fromkeys(row["network"] for row in rows)
    }


def _write_table(path: Path, rows: Sequence[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows(rows)


def _write_tensorboard_log(directory: Path, curves: Mapping[str, Sequence[float]]) -> None:
    from tensorboard.summary import Writer

    writer = Writer(str(directory))
    for metric in _METRICS:
        for step, value in enumerate(curves[metric], start=1):
            if not math.isnan(value):
                writer.add_scalar(metric, value, step)
    writer.close()
