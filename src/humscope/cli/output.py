"""Terminal output of `check` and `watch`."""

import json
import logging
from collections import Counter
from collections.abc import Iterable
from datetime import datetime, timedelta

import typer

from humscope.batch.runner import BatchItem
from humscope.core.formatting import format_count, format_time_range
from humscope.core.results import CheckFailure, Finding, Result
from humscope.report.summary import (
    INTERVAL_NAMES,
    Status,
    format_analyzed_duration,
    is_score_meaningful,
    select_strongest_intervals,
)
from humscope.storage.events import MonitorEvent

logger = logging.getLogger(__name__)

_COLORS = {"normal": "green", "abnormal": "red", "alarm": "red", "clear": "green"}
_STATUS_NAMES: dict[Status, str] = {
    "normal": "normal",
    "abnormal": "abnormal",
    "cannot_judge": "cannot judge",
    "error": "unreadable",
}
_MAX_PRINTED_CLASSES = 3
_MAX_PRINTED_INTERVALS = 5
_MAX_PRINTED_WITH_TABLE = 10


class BatchPrinter:
    """Prints the new outcomes of a batch to standard output, and logs each failure.

    Args:
        as_json: Print every outcome as one line of JSON.
        has_table: The outcomes are also written to a table, so only the first ten results are printed as text.
    """

    def __init__(self, *, as_json: bool, has_table: bool) -> None:
        self._as_json, self._has_table = as_json, has_table
        self._result_count = 0

    def print_item(self, item: BatchItem) -> None:
        """Print the outcome of `item`, unless it is resumed."""
        outcome = item.outcome
        if item.is_resumed:
            return
        if isinstance(outcome, CheckFailure):
            logger.error("%s", _escape_unprintable(outcome.error))
        if self._as_json:
            print(json.dumps(outcome.to_dict()), flush=True)
        elif isinstance(outcome, Result):
            self._result_count += 1
            if not self._has_table or self._result_count <= _MAX_PRINTED_WITH_TABLE:
                typer.echo(format_result(outcome))
            elif self._result_count == _MAX_PRINTED_WITH_TABLE + 1:
                logger.info("The other results go to the table only.")


def format_result(result: Result) -> str:
    """Return the file and the verdict, then lines with the reason, findings, intervals, classes and measurements."""
    lines = [result.reason, *_format_findings(result.findings), *_format_intervals(result)]
    for stage, class_name, confidence in (
        ("stage1", result.stage1_class, result.stage1_confidence),
        ("stage2", result.stage2_class, result.stage2_confidence),
    ):
        if class_name is not None:
            lines.append(f"{stage}_class: {class_name}   {stage}_confidence: {confidence:.3f}")
    if result.final_prediction is not None:
        lines.append(f"final_prediction: {result.final_prediction}")
    elif result.probabilities:
        top_classes = sorted(result.probabilities.items(), key=lambda item: -item[1])[:_MAX_PRINTED_CLASSES]
        lines.append("Likeliest: " + ", ".join(f"{name} {probability:.0%}" for name, probability in top_classes))
    level_change = "" if result.level_change_db is None else f" ({result.level_change_db:+.1f} dB against healthy)"
    measurements = [
        _format_score(result.score, result.threshold) if is_score_meaningful(result.cause) else "",
        f"severity {result.severity}" if result.severity else "",
        f"{result.duration_s:.1f} s at {result.level_dbfs:.1f} dBFS{level_change}",
        f"{result.analyzed_s:.1f} s analysed" if format_analyzed_duration(result) else "",
        f"model {result.model.name}" if result.model else "",
    ]
    lines.append("; ".join(filter(None, measurements)))
    label = _escape_unprintable(f" ({result.label})") if result.label else ""
    return f"{_escape_unprintable(str(result.file))}: {_format_heading(result.verdict)}{label}\n  {_join_lines(lines)}"


def format_event(event: MonitorEvent) -> str:
    """Return a monitor's event as text, one line for a reading. A replay shows the file offset instead of the time."""
    if event["replay"]:
        timestamp = str(timedelta(seconds=round(event["offset_s"])))
    else:
        timestamp = f"{datetime.fromisoformat(event['time']).astimezone():%Y-%m-%d %H:%M:%S}"
    prefix, verdict = f"{timestamp} {_escape_unprintable(event['name'])}:", event["verdict"]
    if event["event"] == "reading":
        detail = event["reason"] if verdict == "cannot_judge" else _format_score(event["score"], event["threshold"])
        return f"{prefix} {_STATUS_NAMES[verdict]} ({_escape_unprintable(detail)})"
    lines = [event["reason"], *_format_findings(Finding(**record) for record in event.get("findings", ()))]
    if audio_path := event.get("sound"):
        lines.append(f"Sound: {audio_path}")
    return f"{prefix} {_format_heading(event['event'])}. {_join_lines(lines)}"


def format_status_counts(counts: Counter[Status]) -> str:
    """Return a sentence such as "3 files: 2 normal, 1 unreadable."."""
    details = ", ".join(f"{counts[status]} {name}" for status, name in _STATUS_NAMES.items() if counts[status])
    return f"{counts.total()} file{'s' * (counts.total() != 1)}: {details}."


def _format_heading(verdict_or_event: str) -> str:
    return typer.style(verdict_or_event.replace("_", " ").upper(), _COLORS.get(verdict_or_event, "yellow"), bold=True)


def _format_findings(findings: Iterable[Finding]) -> list[str]:
    lines = []
    for finding in findings:
        lines += [f"- {finding.text}", *(f"    Hint: {hint}" for hint in finding.hints)]
    return lines


def _format_intervals(result: Result) -> list[str]:
    count, intervals = len(result.abnormal_intervals), select_strongest_intervals(result, _MAX_PRINTED_INTERVALS)
    if count == 0 or (count == 1 and result.verdict != "cannot_judge"):  # The reason locates a single interval.
        return []
    selection = f", of which the strongest {len(intervals)}" if count > len(intervals) else ""
    return [
        f"{format_count(count, INTERVAL_NAMES[result.verdict])}{selection}:",
        *(f"  {format_time_range(item.start_s, item.end_s)}, score {item.score:.3g}" for item in intervals),
    ]


def _format_score(score: float | None, threshold: float | None) -> str:
    return "" if score is None or threshold is None else f"score {score:.3g}, threshold {threshold:.3g}"


def _join_lines(lines: Iterable[str]) -> str:
    return "\n  ".join(map(_escape_unprintable, lines))


def _escape_unprintable(text: str) -> str:
    """Escape the line breaks, terminal control codes and undecodable bytes that a file name may contain."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
