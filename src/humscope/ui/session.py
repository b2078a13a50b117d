"""One user's latest check on the Check tab, and the downloads that are generated from it."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from humscope.api.checks import CheckedFile
from humscope.batch.job import CheckKeywords
from humscope.core.errors import UsageError
from humscope.core.results import Explanation
from humscope.kinds.base import Model
from humscope.report.check_report import MAX_EXPLAINED, write_check_report
from humscope.report.tables import write_label_track, write_table
from humscope.report.trend_chart import build_trend_chart
from humscope.storage.history import History
from humscope.ui.rendering import ADVICE_TEXTS
from humscope.ui.widgets import require_file


@dataclass(frozen=True)
class CheckSession:
    """The inputs and the results of one check of one or more recordings.

    Attributes:
        is_simulated: Whether it is an example, which is not added to the history.
        awaits_model: Whether the check starts as soon as the user selects a model.
        model: The revision that scored the recordings, so that later explanations match their verdicts.
        checks: Highest priority first.
        selected_index: The element of `checks` that is displayed.
    """

    paths: list[Path] = field(default_factory=list)
    options: CheckKeywords = field(default_factory=lambda: CheckKeywords())
    is_simulated: bool = False
    awaits_model: bool = False
    model: Model | None = None
    checks: list[CheckedFile] = field(default_factory=list)
    selected_index: int = 0
    _explanations: dict[Path, Explanation] = field(default_factory=dict)

    def require_model(self) -> Model:
        """Return `model`, or raise `UsageError` if nothing has been checked."""
        if self.model is None:
            raise UsageError("Check a recording first.")
        return self.model

    def explain_file(self, path: Path) -> Explanation:
        """Return the explanation of one of `paths`. It is cached, so that a report does not score the file again."""
        explanation = self._explanations.get(path)
        if explanation is None:
            explanation = self.require_model().explain(require_file(path), **self.options)
            result = explanation.result.replace_reason(explanation.result.format_reason(ADVICE_TEXTS))
            if len(self._explanations) >= MAX_EXPLAINED:
                self._explanations.clear()
            self._explanations[path] = explanation = replace(explanation, result=result)
        return explanation


@dataclass
class SessionState:
    """The mutable per-user state. A slow handler compares `current` with its own session to discard stale output."""

    current: CheckSession = field(default_factory=CheckSession)


def write_session_report(history: History, directory: Path, state: SessionState) -> Path:
    """Write the HTML report of the current session to `directory`, with the trend in `history`, and return its path."""
    session = state.current
    model = session.require_model()
    has_trend = model.supports_feedback and not session.is_simulated  # A network's history mixes machines.
    paths_by_name = {check.outcome.file: check.path for check in session.checks}
    return write_check_report(
        directory / f"{model.ref.name} report.html",
        (check.outcome for check in session.checks),
        lambda name: session.explain_file(paths_by_name[name]),
        trend=build_trend_chart(history, model.id) if has_trend else None,
    )


def write_session_table(suffix: str, directory: Path, state: SessionState) -> Path:
    """Write the current session's results to `directory` as ".csv" or ".json", and return the file's path."""
    session = state.current
    path = directory / f"{session.require_model().ref.name} results{suffix}"
    encoding = "utf-8-sig" if suffix == ".csv" else "utf-8"  # Excel needs the byte order mark to detect UTF-8.
    return write_table(path, (check.outcome for check in session.checks), encoding=encoding)


def write_session_labels(directory: Path, state: SessionState) -> Path:
    """Write the Audacity label track of the displayed check to `directory`, and return its path."""
    check = state.current.checks[state.current.selected_index]
    return write_label_track(directory / f"{check.path.stem} labels.txt", check.outcome)
