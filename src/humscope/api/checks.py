"""Checks whose results are added to a machine's history."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

from humscope.batch.job import CheckKeywords, check_file
from humscope.core.errors import Advice
from humscope.core.parallel import map_on_all_cores
from humscope.core.results import CheckFailure, CheckOutcome, Result
from humscope.kinds.base import Model
from humscope.storage.history import History


@dataclass(frozen=True)
class CheckedFile:
    """The check of one file.

    Attributes:
        outcome: Its `file` is the name of `path`, with a number if an earlier file had the same: "a.wav (2)".
        entry_id: The id of its history entry, or None if it was not stored.
    """

    path: Path
    outcome: CheckOutcome
    entry_id: int | None


class HistoryRecorder:
    """Adds the results of one run to the history, for the CLI and the web UI.

    Args:
        history: If None, nothing is stored.
        options: The options that the files were checked with.
        as_batch: Store each result's index, so that the run's most severe verdict counts as the machine's latest.
    """

    def __init__(self, history: History | None, options: CheckKeywords, *, as_batch: bool) -> None:
        self._history, self._machine, self._as_batch = history, options.get("machine"), as_batch
        self._stored_count = 0

    def add_outcome(self, outcome: CheckOutcome) -> int | None:
        """Store a `Result`, and return the id of its entry. Return None if nothing was stored.

        Raises:
            StorageError: If the history cannot be written.
        """
        if self._history is None or isinstance(outcome, CheckFailure):
            return None
        batch_index = self._stored_count if self._as_batch else None
        self._stored_count += 1
        return self._history.add_check(outcome, machine=self._machine, batch_index=batch_index)


def check_files(
    model: Model,
    paths: Sequence[Path],
    *,
    history: History | None = None,
    advice_texts: Mapping[Advice, str] | None = None,
    **options: Unpack[CheckKeywords],
) -> Iterator[CheckedFile]:
    """Check `paths` on all cores, and yield them in order. An unreadable file yields a `CheckFailure`.

    Args:
        history: Receives the results, as one batch.
        advice_texts: The wording of each `Advice` code in a result's `reason`. The default is the CLI's.

    Raises:
        HumscopeError: If an option is invalid, the model is corrupt or the history cannot be written.
    """
    outcomes = map_on_all_cores(lambda path: check_file(model, path, **options), paths, "Checking", threads=True)
    recorder = HistoryRecorder(history, options, as_batch=True)
    name_counts: Counter[str] = Counter()
    for path, outcome in zip(paths, outcomes, strict=True):
        name_counts[path.name] += 1
        suffix = f" ({name_counts[path.name]})" if name_counts[path.name] > 1 else ""
        outcome = replace(outcome, file=path.name + suffix)
        if advice_texts and isinstance(outcome, Result):
            outcome = outcome.replace_reason(outcome.format_reason(advice_texts))
        yield CheckedFile(path, outcome, recorder.add_outcome(outcome))
