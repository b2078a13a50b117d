"""Changes to a library profile: learning it, adding audio, feedback on its verdicts, and undoing these."""

import logging
from collections.abc import Sequence
from itertools import batched, chain
from pathlib import Path

import numpy as np

from humscope.api import library
from humscope.api.checks import CheckedFile
from humscope.api.excerpts import read_spans
from humscope.core.errors import HumscopeError, ModelError, UsageError
from humscope.core.filesystem import wrap_storage_errors
from humscope.core.results import Result
from humscope.kinds.base import Model
from humscope.kinds.evidence import DEFAULT_FALSE_ALARMS
from humscope.kinds.profile.model import Profile, learn
from humscope.kinds.profile.segments import Sources
from humscope.kinds.windows import MIN_WINDOW_S
from humscope.preprocessing.audio import Recording
from humscope.report.summary import get_priority_key, is_whole_recording
from humscope.storage.history import Feedback, History, HistoryEntry

logger = logging.getLogger(__name__)

#: The number of a model's most recent abnormal checks whose audio is stored. It bounds the disk use.
MAX_STORED_CHECKS = 20
# These bound the audio that one feedback adds to a profile to six minutes.
_MAX_SPANS = 6
_MAX_SPAN_S = 60.0
_STOPPED_TEXT = "The machine is stopped in this audio, and learning that would hide faults."


def learn_machine(
    name: str, paths: Sequence[Path], *, false_alarms: float = DEFAULT_FALSE_ALARMS, fixed_microphone: bool = False
) -> Profile:
    """Learn a profile, and save it to the library.

    Args:
        name: The name of the new model.
        paths: Recordings of the healthy machine.
        false_alarms: The fraction of healthy recordings that may be called abnormal.
        fixed_microphone: Whether a change of level counts as evidence.

    Raises:
        UsageError: If `name` is invalid or in use.
        DataError: If the recordings hold too little usable audio.
    """
    directory = library.get_unused_directory(name)
    profile = learn(paths, false_alarms=false_alarms, fixed_microphone=fixed_microphone)
    profile.save(directory)
    return profile


def add_recordings(name: str, paths: Sequence[Path], *, fault: str | None = None) -> Profile:
    """Add recordings to a library profile, and return the saved profile.

    Args:
        name: The profile's name.
        paths: The recordings.
        fault: The name of the fault that they contain, or None if they are healthy.
    """
    with Profile.edit(library.get_library_model_directory(name)) as profile:
        _add_audio(profile, paths, fault)
    return profile


def undo_change(name: str, revision: int, history: History) -> None:
    """Undo the change `revision` of the profile `name`, and clear the feedback in `history` that caused it.

    Copies of a profile share a history, so feedback that another copy holds under this revision is retained.
    """
    with Profile.edit(library.get_library_model_directory(name)) as profile:
        profile.undo(revision)
    names = library.find_names_by_id(profile.id)
    for entry in history.list_entries(profile.id, events=["check", "alarm"], limit=None):
        feedback = entry.feedback
        if feedback and feedback.revision == revision and not any(_holds_feedback(copy, feedback) for copy in names):
            history.set_feedback(entry.id, None)


def give_feedback(name: str, history: History, entry_id: int, audio_path: Path, *, fault: str | None = None) -> None:
    """Teach a profile the flagged audio of a check or an alarm, and record the feedback on the entry.

    Args:
        name: The model that the user checked with or is viewing. It may have been renamed since.
        history: The log that holds the entry.
        entry_id: The check or the alarm.
        audio_path: The audio that was scored.
        fault: The name of the fault, or None for a false alarm.

    Raises:
        UsageError: If the entry or the model no longer exists, the entry already has feedback, or the machine was
            stopped.
    """
    name = library.resolve_current_name(name, _require_entry(history, entry_id).model_id)
    with Profile.edit(library.get_library_model_directory(name)) as profile:
        entry = _require_entry(history, entry_id)  # Read again under the lock, which another user may have held.
        if entry.feedback:
            raise UsageError("This entry already has feedback. Undo that first.")
        if entry.details.kind == "stopped":
            raise UsageError(_STOPPED_TEXT)
        revision = _add_audio(profile, _select_flagged_audio(profile, audio_path, fault), fault)
    history.set_feedback(entry_id, Feedback(profile.list_undoable_changes()[-1]["fault"], revision))


def withdraw_feedback(name: str, history: History, entry_id: int) -> None:
    """Undo `give_feedback`, which describes the arguments. An entry without feedback is left unchanged.

    Raises:
        UsageError: If the entry or the model no longer exists, or the model has not learned from this feedback.
    """
    entry = _require_entry(history, entry_id)
    if entry.feedback is None or entry.feedback.revision is None:
        return
    name, revision = library.resolve_current_name(name, entry.model_id), entry.feedback.revision
    if not _holds_feedback(name, entry.feedback):  # The same revision of another copy is an unrelated change.
        raise UsageError(f'Revision {revision} of "{name}" does not hold this feedback, so it cannot be undone here.')
    undo_change(name, revision, history)
    history.set_feedback(entry_id, None)  # `undo_change` retains it if another copy holds equal feedback.


def is_false_alarm(entry: HistoryEntry) -> bool:
    """Return whether the user has marked `entry` as a false alarm."""
    return entry.feedback is not None and entry.feedback.fault is None


def find_latest_verdict(name: str, history: History) -> HistoryEntry | None:
    """Return the latest check, alarm or clearing of the model `name`; for a batch, its check of highest priority.

    The result is None if the model has no such entry or is corrupt.
    """
    model_id = library.read_model_id(library.get_model_directory(name))
    entries = history.list_entries(model_id, events=["check", "alarm", "clear"], limit=1) if model_id else []
    if entries and (batch_index := entries[0].batch_index):
        batch = history.list_entries(entries[0].model_id, events=["check"], limit=batch_index + 1)
        return min(batch, key=_get_entry_priority_key)
    return next(iter(entries), None)


def store_flagged_audio(history: History, model: Model, checks: Sequence[CheckedFile]) -> None:
    """Store the longest decisive interval of each abnormal check, and delete that of older checks.

    Alarm audio is not touched. A failure is only logged, since the verdicts are valid without the audio.

    Args:
        history: The log to which the checks were added.
        model: The model that scored them.
        checks: Highest priority first. The first `MAX_STORED_CHECKS` abnormal ones are stored.
    """
    flagged = [
        (check, _find_longest_spans(check.outcome, decisive_only=True)[:1])
        for check in checks
        if isinstance(check.outcome, Result) and check.outcome.verdict == "abnormal"
    ]
    if not flagged:
        return
    try:
        for check, spans_s in flagged[:MAX_STORED_CHECKS]:
            assert check.entry_id, f"{check.path} has no history entry"
            for samples, rate in _read_at_source_rate(model, check.path, spans_s):
                history.audio.write_samples(model.id, check.entry_id, samples, rate)
        entries = history.list_entries(model.id, events=["check"], limit=None)
        stored_paths = [path for entry in entries if (path := history.audio.get_path(model.id, entry.id)).is_file()]
        for path in stored_paths[MAX_STORED_CHECKS:]:
            with wrap_storage_errors(path):
                path.unlink(missing_ok=True)
    except HumscopeError as error:
        logger.warning("The audio of a check was not stored: %s", error)


def _add_audio(profile: Profile, sources: Sources, fault: str | None) -> int:
    return profile.add_healthy(sources) if fault is None else profile.teach(fault, sources)


def _holds_feedback(name: str, feedback: Feedback) -> bool:
    """Case is ignored, because format 1 of the history stored a fault's name as the user typed it."""
    try:
        changes = library.open_model(name).list_undoable_changes()
    except ModelError:
        return False
    faults = [(change["fault"] or "").casefold() for change in changes if change["revision"] == feedback.revision]
    return (feedback.fault or "").casefold() in faults


def _require_entry(history: History, entry_id: int) -> HistoryEntry:
    entry = history.get_entry(entry_id)
    if entry is None:
        raise UsageError(f"Entry {entry_id} is no longer in the history.")
    return entry


def _get_entry_priority_key(entry: HistoryEntry) -> tuple[bool, tuple[int, float]]:
    assert entry.verdict, f"check {entry.id} has no verdict"
    return is_false_alarm(entry), get_priority_key(Result(verdict=entry.verdict, score=entry.score, reason=""))


def _select_flagged_audio(profile: Profile, path: Path, fault: str | None) -> Sources:
    """Exclude stops and normal parts: the healthy hour around an abnormal minute must not be taught as a fault."""
    result = profile.check(path)
    spans_s = _find_longest_spans(result, decisive_only=fault is not None)
    stops_s = sorted((window.start_s, window.end_s) for window in result.evidence if window.cause == "no_machine")
    if stops_s and not spans_s:
        edges_s = [0.0, *chain.from_iterable(stops_s), result.duration_s]
        running_s = [span for span in batched(edges_s, 2, strict=True) if span[1] - span[0] >= MIN_WINDOW_S]
        if not running_s:
            raise UsageError(_STOPPED_TEXT)
        return _read_at_source_rate(profile, path, _limit_spans(running_s))
    if not spans_s or is_whole_recording(result, *spans_s[0]):
        return path
    return _read_at_source_rate(profile, path, spans_s)


def _find_longest_spans(result: Result, *, decisive_only: bool) -> list[tuple[float, float]]:
    """`decisive_only` drops the intervals below the recording's score, which a long one also has by chance."""
    intervals = result.abnormal_intervals
    if decisive_only and intervals and result.score is not None:
        min_score = min(result.score, max(interval.score for interval in intervals))
        intervals = [interval for interval in intervals if interval.score >= min_score]
    return _limit_spans([(interval.start_s, interval.end_s) for interval in intervals])


def _limit_spans(spans_s: Sequence[Sequence[float]]) -> list[tuple[float, float]]:
    longest = sorted(spans_s, key=lambda span: span[0] - span[1])[:_MAX_SPANS]
    return [(start_s, min(end_s, start_s + _MAX_SPAN_S)) for start_s, end_s in longest]


def _read_at_source_rate(model: Model, path: Path, spans_s: list[tuple[float, float]]) -> list[tuple[np.ndarray, int]]:
    """Return each span's samples at the file's own rate, from which a profile infers the bandwidth, and that rate."""
    recording = Recording(path, prefer_channel=model.channel)
    return [(samples, recording.rate) for samples in read_spans(recording, spans_s)]
