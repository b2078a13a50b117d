"""The revisions of a profile: adding and removing audio, and the warnings about added audio."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Self

import numpy as np

from humscope.core.clip import infer_role
from humscope.core.errors import Advice, DataError, UsageError
from humscope.core.formatting import format_hz, format_list
from humscope.kinds.base import ChangeAction, ModelChange
from humscope.kinds.profile.classifier import UNKNOWN_FAULT_LABEL
from humscope.kinds.profile.detector import RECOMMENDED_HEALTHY_S, ProfileDetector
from humscope.kinds.profile.segments import MAX_SEGMENTS, Segment

_MAX_FAULT_COUNT = 50
_MAX_FAULT_NAME_LENGTH = 100

# The limits of the warnings. Heuristic; they affect no verdict.
_WARN_BELOW_HEALTHY_S = 60.0
_WARN_BELOW_FAULT_SEGMENTS = 3
_WARN_LEVEL_DROP_DB, _RUNNING_LEVEL_QUANTILE = 20.0, 0.75


@dataclass(frozen=True)
class ProfileRevision:
    """An immutable state of a profile. A change returns a new one, so a change that fails has no effect.

    Attributes:
        changes: The log of all revisions up to this one, oldest first.
    """

    number: int
    detector: ProfileDetector
    changes: list[ModelChange]

    def list_undoable_changes(self) -> list[ModelChange]:
        """Return the additions that are still in effect, oldest first."""
        return [
            change for change in self.changes if change["action"] in ("add_healthy", "teach") and not change["undone"]
        ]

    def add_segments(self, segments: Sequence[Segment], fault: str | None) -> Self:
        """Return the next revision, which includes `segments` of `fault`, or healthy ones if that is None.

        Raises:
            DataError: If the profile would exceed `MAX_SEGMENTS`.
        """
        if (segment_count := len(self.detector.segments) + len(segments)) > MAX_SEGMENTS:
            raise DataError(
                f"The profile would have {segment_count} segments of audio; the limit is {MAX_SEGMENTS}. "
                "Learn a new profile, or undo changes."
            )
        number = self.number + 1
        all_segments = [*self.detector.segments, *(replace(segment, revision=number) for segment in segments)]
        duration_s = sum(segment.duration_s for segment in segments)
        change = create_change("add_healthy" if fault is None else "teach", number, duration_s, fault)
        return type(self)(number, ProfileDetector(all_segments, self.detector.false_alarms), [*self.changes, change])

    def undo_change(self, revision: int | None) -> Self:
        """Return the next revision, without the segments that `revision` added; by default, the latest addition.

        Raises:
            UsageError: If there is no such addition, or it is already undone.
        """
        candidates = [change for change in self.list_undoable_changes() if revision in (None, change["revision"])]
        if not candidates:
            raise UsageError(
                "There is nothing to undo." if revision is None else f"Revision {revision} cannot be undone."
            )
        target, number = candidates[-1], self.number + 1
        segments = [segment for segment in self.detector.segments if segment.revision != target["revision"]]
        changes: list[ModelChange] = [
            {**change, "undone": True} if change is target else change for change in self.changes
        ]
        changes.append(create_change("undo", number, -target["seconds"], target["fault"]))
        return type(self)(number, ProfileDetector(segments, self.detector.false_alarms), changes)


def create_change(action: ChangeAction, revision: int, duration_s: float, fault: str | None = None) -> ModelChange:
    """Return a log entry with the current time. `duration_s` is that of the added audio, and negative for an undo."""
    return {
        "revision": revision,
        "action": action,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "seconds": round(duration_s, 1),
        "fault": fault,
        "undone": False,
    }


def resolve_fault_name(name: str, known_faults: Sequence[str]) -> str:
    """Return `name` with normalized whitespace, or the one of `known_faults` that differs from it only in case.

    Raises:
        UsageError: If the name is invalid or reserved, or the profile has no room for another fault.
    """
    name = " ".join(name.split())
    if not 0 < len(name) <= _MAX_FAULT_NAME_LENGTH or not name.isprintable():
        raise UsageError(f"A fault name must have 1 to {_MAX_FAULT_NAME_LENGTH} printable characters; got {name!r}.")
    if name.casefold() == UNKNOWN_FAULT_LABEL or (name.isalpha() and infer_role(name) == "healthy"):
        raise UsageError(f'"{name}" cannot name a fault.', advice=Advice.ADD_HEALTHY)
    name = next((fault for fault in known_faults if fault.casefold() == name.casefold()), name)
    if len({name, *known_faults}) > _MAX_FAULT_COUNT:
        raise UsageError(f'"{name}" would exceed the limit of {_MAX_FAULT_COUNT} faults in one profile.')
    return name


def list_data_warnings(detector: ProfileDetector, added_segments: Sequence[Segment]) -> list[str]:
    """Return the warnings about `added_segments`, which share one label and are already part of `detector`."""
    generate_warnings = _generate_healthy_warnings if added_segments[0].fault is None else _generate_fault_warnings
    return list(generate_warnings(detector, added_segments))


def _generate_healthy_warnings(detector: ProfileDetector, added_segments: Sequence[Segment]) -> Iterator[str]:
    if detector.healthy_s < _WARN_BELOW_HEALTHY_S:
        yield (
            f"The profile has only {detector.healthy_s:.0f} s of healthy audio, so it will miss small faults. "
            f"About {RECOMMENDED_HEALTHY_S:.0f} s is recommended."
        )
    added_names = {segment.name for segment in added_segments}
    if outlier_names := [name for name in detector.find_outlier_names() if name in added_names]:
        yield (
            f"Unlike the rest of the healthy audio: {format_list(outlier_names)}. Such audio counts as healthy. If it "
            "is another operating mode, add more of it; if it is a fault or a disturbance, omit it."
        )
    running_level_db = np.quantile([group.level_db for group in detector.groups], _RUNNING_LEVEL_QUANTILE)
    min_level_db = running_level_db - _WARN_LEVEL_DROP_DB
    if quiet_names := [segment.name for segment in added_segments if segment.level_db < min_level_db]:
        yield (
            f"Over {_WARN_LEVEL_DROP_DB:.0f} dB quieter than the rest: {format_list(quiet_names)}. If the machine was "
            "stopped then, omit that audio, or a stopped machine will be reported as normal."
        )
    limit_hz = detector.max_frequency_hz
    narrow_names = dict.fromkeys(segment.name for segment in added_segments if segment.max_frequency_hz == limit_hz)
    if narrow_names and any(group.max_frequency_hz > limit_hz for group in detector.groups):
        yield f"The profile is limited to {format_hz(limit_hz)} by the bandwidth of {format_list(narrow_names)}."


def _generate_fault_warnings(detector: ProfileDetector, added_segments: Sequence[Segment]) -> Iterator[str]:
    fault = added_segments[0].fault
    if sum(segment.fault == fault for segment in detector.segments) < _WARN_BELOW_FAULT_SEGMENTS:
        yield f'"{fault}" has little audio. Teach it from about five clips, recorded at different times.'
    scores = [
        detector.compare_window(window, segment.max_frequency_hz)[1].compute_score(fixed_microphone=False)
        for segment in added_segments
        for window in segment.split_into_windows(detector.window_s)
    ]
    if np.median(scores) <= detector.threshold:
        yield f'"{fault}" scores within the healthy range, so only very similar audio will get its label.'
