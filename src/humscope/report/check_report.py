"""The HTML report of a check, for one recording or a batch of any size."""

import heapq
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from humscope.core.errors import AudioError
from humscope.core.formatting import format_local_time
from humscope.core.results import CheckOutcome, Explanation, Result
from humscope.report.charts import Chart
from humscope.report.evidence_charts import build_evidence_charts
from humscope.report.html import render_template, write_html
from humscope.report.summary import Summary, count_statuses, get_priority_key, get_status, summarize_outcome

# These two limits bound the report's size and rendering time for any batch.
MAX_LISTED = 1000
MAX_EXPLAINED = 10


def write_check_report(
    path: Path, outcomes: Iterable[CheckOutcome], explain: Callable[[str], Explanation], *, trend: Chart | None = None
) -> Path:
    """Write a self-contained HTML report, and return `path`.

    The report counts all outcomes, lists the first `MAX_LISTED` by priority, and has charts for the first
    `MAX_EXPLAINED` results.

    Args:
        outcomes: Consumed once, in bounded memory.
        explain: Returns the `Explanation` for the `file` of a result. If it raises `AudioError`, the result has no
            charts.
        trend: The chart of the machine's history, if any.

    Raises:
        StorageError: If `path` cannot be written.
    """
    counts: Counter[str] = Counter()

    def count_outcomes() -> Iterator[CheckOutcome]:
        for outcome in outcomes:
            counts[get_status(outcome)] += 1
            # An hour's timeline is large, and `explain` computes it again for the charts.
            yield replace(outcome, timeline=[], evidence=()) if isinstance(outcome, Result) else outcome

    listed = heapq.nsmallest(MAX_LISTED, count_outcomes(), key=get_priority_key)
    detailed = [outcome for outcome in listed if isinstance(outcome, Result) or len(listed) == 1]
    write_html(
        path,
        "check_report.html",
        model=listed[0].model if listed else None,
        rows=[(outcome, summarize_outcome(outcome)) for outcome in listed],
        sections=[_build_section(outcome, explain) for outcome in detailed[:MAX_EXPLAINED]],
        counts=count_statuses(counts),
        total_count=counts.total(),
        creation_time=format_local_time(time.time()),
        trend=trend,
    )
    return path


def explanation_html(explanation: Explanation) -> str:
    """Return one recording's verdict and charts as an HTML fragment with its own styles, for a notebook."""
    result, charts = explanation.result, build_evidence_charts(explanation)
    return render_template("explanation.html", result=result, summary=summarize_outcome(result), charts=charts)


def _build_section(
    outcome: CheckOutcome, explain: Callable[[str], Explanation]
) -> tuple[CheckOutcome, Summary, list[Chart]]:
    charts: list[Chart] = []
    if isinstance(outcome, Result) and outcome.file:
        with suppress(AudioError):  # The file was moved or deleted after the check. Its verdict is still valid.
            explanation = explain(outcome.file)
            # A result that was resumed from a table has no findings, so the new result replaces it.
            outcome, charts = replace(explanation.result, file=outcome.file), build_evidence_charts(explanation)
    return outcome, summarize_outcome(outcome), charts
