"""The status of a training or an evaluation, with the metrics of a newly trained model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from humscope.api.jobs import DatasetJob, JobState
from humscope.api.library import get_model_directory
from humscope.storage.model_store import read_meta
from humscope.ui.rendering import format_log_event, hide_server_directories, render_macro

_HEAD_LABELS = {"stage1": "Stage 1", "abnormal": "Stage 2, faults", "normal": "Stage 2, healthy modes"}
_LEVEL_PREFIXES = {"info": "", "warning": "Warning: ", "error": "Error: "}


@dataclass(frozen=True)
class TrainingSummary:
    """The metrics of label_meta.json as text.

    Attributes:
        rows: The formatted numbers by label.
        notes: The distinct text values, such as the description of the split.
    """

    rows: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def render_job_status(job: DatasetJob, state: JobState, trained_name: str | None) -> str:
    """Return the status panel's HTML.

    Args:
        job: The latest job.
        state: Its state, which the caller reads once so that all components agree.
        trained_name: The library model that the job has created, if any.
    """
    process, directory = job.process, job.data_directory
    metrics = read_meta(get_model_directory(trained_name)).get("figures", {}) if trained_name else {}
    return render_macro(
        "train.html",
        "render_job",
        title=job.title,
        state=state,
        progress=process.progress,
        log="\n".join(_LEVEL_PREFIXES[event.level] + format_log_event(event, directory) for event in process.events),
        warnings=[format_log_event(event, directory) for event in process.warnings],
        error=format_log_event(process.error, directory),
        trained_name=trained_name,
        metrics=summarize_training_metrics(metrics),
        report=read_job_report(job) if state == "done" else None,
    )


def read_job_report(job: DatasetJob) -> str | None:
    """Return the HTML report of a finished evaluation without the server's directories, and otherwise None."""
    if job.report_path is None or job.state != "done":
        return None
    return hide_server_directories(job.report_path.read_text(encoding="utf-8"), job.data_directory)


def summarize_training_metrics(metrics: Mapping[str, object]) -> TrainingSummary:
    """Format the nested `figures` record of label_meta.json, whose keys depend on the kind of model."""
    summary = TrainingSummary()
    for label, value in _flatten_metrics(metrics):
        if not isinstance(value, str):
            summary.rows[label[:1].upper() + label[1:]] = _format_metric(value, is_fraction="accuracy" in label)
        elif value not in summary.notes:
            summary.notes.append(value)
    return summary


def _flatten_metrics(metrics: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in metrics.items():
        label = prefix + _HEAD_LABELS.get(key, key.replace("held_out", "held-out").replace("_", " "))
        if isinstance(value, dict) and "interval" in value:
            yield from ((label, value["value"]), (f"{label}, 95% interval", value["interval"]))
        elif isinstance(value, dict):
            yield from _flatten_metrics(value, f"{label}: ")
        elif value is not None:
            yield label, value


def _format_metric(value: object, *, is_fraction: bool) -> str:
    if isinstance(value, list):
        return " to ".join(_format_metric(bound, is_fraction=is_fraction) for bound in value)
    if isinstance(value, float):
        return f"{value:.1%}" if is_fraction else f"{value:.3g}"
    return str(value)
