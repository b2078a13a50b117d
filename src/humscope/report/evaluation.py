"""The HTML reports and summary tables of an evaluation and of a SqueezeNet comparison."""

import csv
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from matplotlib.figure import Figure

from humscope.core.filesystem import write_atomically
from humscope.evaluation.dcase import group_machines_by_type
from humscope.evaluation.plots import plot_confusion, plot_reliability, plot_roc, plot_variant
from humscope.evaluation.schemas import Comparison, DcaseMetrics, Estimate, Metrics, Proportion, StageMetrics
from humscope.report.html import encode_figure, write_html

REPORT_FILE = "report.html"
_DCASE_COLUMNS = {"auc": "AUC", "pauc": "pAUC", "mauc": "mAUC", "source_auc": "Source AUC", "target_auc": "Target AUC"}
_SUMMARY_HEADER = ["Variant", "Parameters", "Per window", "Likeliest class", "Per clip", "Precision", "Recall", "F1"]


class Headline(NamedTuple):
    """A main metric as text. `interval` is empty if the metric has none."""

    name: str
    value: str
    interval: str


class _StageSection(NamedTuple):
    title: str
    metrics: StageMetrics
    confusion_image: str
    reliability_image: str | None


class _DcaseRow(NamedTuple):
    name: str
    is_mean: bool
    #: One for each method; empty if the method has no result for this row.
    metrics: list[Mapping[str, object]]


def write_evaluation_report(path: Path, metrics: Metrics) -> None:
    """Write `metrics` and their plots to the self-contained HTML file `path`."""
    stages = {"Stage 1": metrics["stage1"], "Stage 2": metrics["stage2"], "Classes": metrics["classes"]}
    dcase_methods = [method for method in (metrics["dcase"], metrics["dcase_profiles"]) if method]
    dcase_average: Mapping[str, object] = dcase_methods[0]["average"] if dcase_methods else {}
    verdict, roc = metrics["verdict"], metrics["roc"]
    write_html(
        path,
        "evaluation.html",
        metrics=metrics,
        model_name=metrics["model"].get("name") or metrics["model"]["kind"],
        headlines=list_headline_metrics(metrics),
        stages=[_build_stage_section(title, stage) for title, stage in stages.items() if stage],
        dcase_columns={key: title for key, title in _DCASE_COLUMNS.items() if dcase_average.get(key) is not None},
        official_scores=[method["official_score"] for method in dcase_methods],
        dcase_rows=_list_dcase_rows(dcase_methods) if dcase_methods else [],
        verdict_image=_encode_plot(plot_confusion(verdict["confusion"])) if verdict else None,
        roc_image=_encode_plot(plot_roc({"Faulty against healthy": roc})) if roc else None,
    )


def list_headline_metrics(metrics: Metrics) -> list[Headline]:
    """Return the main metrics that apply to the evaluation."""
    verdict, overlap, roc, classes = metrics["verdict"], metrics["in_training"], metrics["roc"], metrics["classes"]
    unseen_rates = overlap["other_clips"] if overlap else None
    estimates: dict[str, Estimate | Proportion | None] = {
        "Verdict accuracy": verdict["accuracy"] if verdict else None,
        "Unseen-clip accuracy": unseen_rates["accuracy"] if unseen_rates else None,
        "Coverage": verdict["given_a_verdict"] if verdict else None,
        "False alarms": verdict["false_alarms"] if verdict else None,
        "Missed faults": verdict["missed_faults"] if verdict else None,
        "AUC": roc["auc"] if roc else None,
        "Hierarchical accuracy": metrics["hierarchical_accuracy"],
        "Class accuracy": classes["accuracy"] if classes else None,
        "Background rejected": metrics["background_refused"],
    }
    if dcase := metrics["dcase"]:
        values = {"Mean AUC per machine": dcase["average"]["auc"], "DCASE official score": dcase["official_score"]}
        estimates |= {name: Estimate(value=value, interval=None) for name, value in values.items() if value is not None}
    return [
        Headline(name, f"{estimate['value']:.1%}", " to ".join(f"{bound:.1%}" for bound in estimate["interval"] or ()))
        for name, estimate in estimates.items()
        if estimate
    ]


def build_summary_table(comparison: Comparison) -> list[list[str]]:
    """Return the header and a row for each variant. Precision, recall and F1 are macro averages, per clip."""
    rows = [_SUMMARY_HEADER]
    for name, variant in comparison["variants"].items():
        accuracies = variant["per_window"]["accuracy"], variant["likeliest_class"], variant["per_clip"]["accuracy"]
        scores = [(row["precision"], row["recall"], row["f1"]) for row in variant["per_clip"]["per_class"].values()]
        averages = (f"{fmean(column):.3f}" for column in zip(*scores, strict=True))
        rows.append([name, str(variant["trainable_parameters"]), *map(_format_proportion, accuracies), *averages])
    return rows


def write_variant_report(directory: Path, comparison: Comparison) -> None:
    """Write table.csv, plots/VARIANT-PLOT.png and the self-contained report.html into `directory`."""
    table = build_summary_table(comparison)
    with write_atomically(directory / "table.csv") as path, path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(table)
    images: dict[str, dict[str, str]] = {name: {} for name in comparison["variants"]}
    for name, variant in comparison["variants"].items():
        for plot_name, figure in plot_variant(variant, comparison["classes"]).items():
            with write_atomically(directory / "plots" / f"{name}-{plot_name}.png") as temp_path:
                figure.savefig(temp_path, dpi=110)
            images[name][plot_name] = encode_figure(figure)
    write_html(directory / REPORT_FILE, "variants.html", comparison=comparison, table=table, images=images)


def _build_stage_section(title: str, stage: StageMetrics) -> _StageSection:
    reliability_image = _encode_plot(plot_reliability(stage["reliability"])) if stage["reliability"] else None
    return _StageSection(title, stage, _encode_plot(plot_confusion(stage["confusion"])), reliability_image)


def _list_dcase_rows(methods: Sequence[DcaseMetrics]) -> list[_DcaseRow]:
    """List each type, after its machines if it has several, and then the average."""
    rows = []
    for machine_type, names in group_machines_by_type(methods[0]["machines"]).items():
        if is_mean := len(names) > 1:
            rows += [_DcaseRow(name, False, [method["machines"].get(name, {}) for method in methods]) for name in names]
        rows.append(_DcaseRow(machine_type, is_mean, [method["types"].get(machine_type, {}) for method in methods]))
    return [*rows, _DcaseRow("Average", True, [method["average"] for method in methods])]


def _encode_plot(figure: Figure) -> str:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The table beside the plot shows such class names.
        return encode_figure(figure, dpi=150)


def _format_proportion(proportion: Proportion) -> str:
    low, high = proportion["interval"]
    return f"{proportion['value']:.1%} ({100 * low:.0f}-{100 * high:.0f})"
