"""A model's predictions on labelled clips, and the detection of test clips that it trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Self

from humscope.core.clip import Clip, Role, get_machine_name
from humscope.core.errors import AudioError
from humscope.core.parallel import map_on_all_cores
from humscope.core.results import Result, Verdict
from humscope.kinds.base import Model
from humscope.preprocessing.fingerprint import compute_fingerprint, match_fingerprints

MACHINE_ROLES: tuple[Role, ...] = ("healthy", "faulty")
_VERDICTS_BY_ROLE: dict[Role, Verdict] = {"healthy": "normal", "faulty": "abnormal", "background": "cannot_judge"}


@dataclass(frozen=True)
class Prediction:
    """A clip and a model's result for it."""

    clip: Clip
    result: Result

    @classmethod
    def from_result(cls, clip: Clip, result: Result) -> Self:
        """Return the prediction without the timeline and the findings, which no metric reads."""
        return cls(clip, replace(result, timeline=[], evidence=(), findings=[]))

    @property
    def expected(self) -> Verdict | None:
        """The correct verdict, or None for an unlabelled clip."""
        return _VERDICTS_BY_ROLE[self.clip.role] if self.clip.role else None

    @property
    def is_running(self) -> bool:
        """Whether the clip is labelled as a running machine, healthy or faulty."""
        return self.clip.role in MACHINE_ROLES

    @property
    def is_correct(self) -> bool:
        """Whether the verdict is the expected one."""
        return self.result.verdict == self.expected

    @property
    def is_judged(self) -> bool:
        """Whether the verdict is `normal` or `abnormal`."""
        return self.result.verdict != "cannot_judge"

    @property
    def margin(self) -> float | None:
        """The score minus the threshold, which can be pooled over the models of several folds or machines."""
        return None if self.result.score is None else self.result.score - (self.result.threshold or 0.0)


def predict_clips(model: Model, clips: Sequence[Clip]) -> list[Prediction | AudioError]:
    """Check `clips` in parallel, and return each one's prediction or, if it is unreadable, its error."""

    def predict_clip(clip: Clip) -> Prediction | AudioError:
        try:
            return Prediction.from_result(clip, model.check(clip.path))
        except AudioError as error:
            return error

    return list(map_on_all_cores(predict_clip, clips, "Checking", threads=True))


def get_groups(predictions: Sequence[Prediction]) -> list[str | None]:
    """Return each clip's sampling unit for intervals: its group, or else its machine if there are several."""
    clips = [prediction.clip for prediction in predictions]
    has_several_machines = len(set(map(get_machine_name, clips))) > 1
    return [clip.group or (get_machine_name(clip) if has_several_machines else None) for clip in clips]


def compute_fingerprints(clips: Sequence[Clip]) -> list[str]:
    """Return each clip's fingerprint, for `meta["training_clips"]`. That of an image or an unreadable file is ""."""
    return list(map_on_all_cores(_compute_clip_fingerprint, clips, "Fingerprinting", threads=True))


def find_training_clips(model: Model, clips: Sequence[Clip]) -> set[Path] | None:
    """Return the paths of the `clips` that `model` trained on, under any name or codec. None if it has no record."""
    training_fingerprints = list(filter(None, model.meta.get("training_clips", ())))
    if not training_fingerprints:
        return None
    matches = match_fingerprints(compute_fingerprints(clips), training_fingerprints)
    return {clip.path for clip in compress(clips, matches)}


def _compute_clip_fingerprint(clip: Clip) -> str:
    try:
        return compute_fingerprint(clip.path)
    except AudioError:
        return ""
