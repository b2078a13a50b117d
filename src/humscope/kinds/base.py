"""The interface that every kind of model implements, and `load`, which opens a model of any kind."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self, TypedDict

import msgspec
import numpy as np

from humscope.core.clip import Clip
from humscope.core.errors import AudioError, ModelError
from humscope.core.filesystem import StrPath
from humscope.core.formatting import format_list
from humscope.core.paths import BUNDLED_NAME, META_FILE, get_bundled_directory, resolve_existing_model_path
from humscope.core.results import Cause, Explanation, HealthyRange, Influence, ModelRef, Omission, Result
from humscope.kinds.decision import MIN_OMISSION_S, format_interval_remarks
from humscope.kinds.evidence import DEFAULT_FALSE_ALARMS
from humscope.kinds.network import Network, Runner
from humscope.preprocessing.audio import AudioInput, Recording
from humscope.preprocessing.dsp import compute_overview
from humscope.preprocessing.quality import find_quality_problem
from humscope.storage.model_store import ModelMeta, build_corruption_error, read_meta, wrap_read_errors

# Constraints for the schemas of label_meta.json.
type PositiveInt = Annotated[int, msgspec.Meta(gt=0)]
type PositiveFloat = Annotated[float, msgspec.Meta(gt=0)]
type Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]
type ClassNames = Annotated[list[str], msgspec.Meta(min_length=1)]

type ChangeAction = Literal["learn", "add_healthy", "teach", "undo"]
#: By network name, one batch for each input of that network.
type NetworkInputs = dict[str, list[np.ndarray]]


class ModelChange(TypedDict):
    """One revision of a model that takes feedback, as stored in label_meta.json.

    `time` is ISO 8601. `seconds` is the duration of the audio that was added, and negative for an undo.
    """

    revision: int
    action: ChangeAction
    time: str
    seconds: float
    fault: str | None
    undone: bool


@dataclass(frozen=True)
class CheckOptions:
    """The options of `Model.check` that affect scoring. A kind ignores those that do not apply to it."""

    machine: str | None = None
    fixed_microphone: bool = False


class Model(ABC):
    """Turns a recording into a `Result`. An instance may be used from several threads.

    Attributes:
        kind: The value of "kind" in label_meta.json.
        supports_feedback: Whether the model describes one machine, and learns from added audio and from feedback.
        sample_rate: The rate in Hz that recordings are resampled to.
        min_duration_s: A shorter recording gets the cause "too_short".
        channel: The preferred channel of a multi-channel file, if the model has one.
        false_alarms: The fraction of healthy recordings that may be reported as abnormal.
        directory: The model directory, or None for an unsaved model.
        meta: Every key of label_meta.json but the checksum.
        networks: The networks by name. Empty for a kind without any.
    """

    kind: ClassVar[str]
    supports_feedback: ClassVar[bool] = False
    sample_rate: int
    min_duration_s: float = 1.0
    channel: int | None = None
    false_alarms: float = DEFAULT_FALSE_ALARMS

    def __init__(self, directory: Path | None, meta: ModelMeta) -> None:
        self.directory = directory
        self.meta = meta
        self.id = meta["id"]
        self.revision = meta["revision"]
        # It must stay an instance attribute: the example.py of an export may read it with `vars`.
        self.networks: dict[str, Network] = {}

    @classmethod
    def from_directory(cls, directory: Path, meta: ModelMeta) -> Self:
        """Open the model in `directory`. A kind overrides this to validate `meta` against its own schema.

        Raises:
            ModelError: If `meta` or a file of the model is invalid.
        """
        return cls(directory, meta)

    @property
    def ref(self) -> ModelRef:
        """The name, id and revision that results carry."""
        if self.directory is None:
            return ModelRef("unsaved", self.id, self.revision)
        name = BUNDLED_NAME if self.directory == get_bundled_directory() else self.directory.name
        return ModelRef(name, self.id, self.revision)

    @property
    def machines(self) -> list[str]:
        """The names that `check(machine=...)` accepts. Empty unless the model distinguishes machines."""
        return []

    @property
    def supports_fixed_microphone(self) -> bool:
        """Whether `check(fixed_microphone=True)` can change the result."""
        return False

    def check(
        self,
        source: AudioInput,
        sample_rate: int | None = None,
        *,
        channel: int | None = None,
        machine: str | None = None,
        fixed_microphone: bool = False,
    ) -> Result:
        """Return the verdict on one recording.

        Args:
            source: A path, or an array of shape (samples,), (samples, channels) or (channels, samples) that holds
                floats with full scale at 1, or integer PCM.
            sample_rate: The rate of an array, in Hz.
            channel: The channel to read from a multi-channel recording.
            machine: One of `machines`. By default it is inferred from the path, or else from the audio.
            fixed_microphone: Whether the microphone, its position and its gain are those of the healthy audio.

        Raises:
            AudioError: If the recording cannot be read.
            UsageError: If an argument is invalid.
        """
        recording = self.open(source, sample_rate, channel)
        return self._check_recording(recording, CheckOptions(machine, fixed_microphone))

    def explain(
        self,
        source: AudioInput,
        sample_rate: int | None = None,
        *,
        channel: int | None = None,
        machine: str | None = None,
        fixed_microphone: bool = False,
    ) -> Explanation:
        """Return the result of `check` with the arrays to plot it. The arguments and errors are those of `check`."""
        recording, options = self.open(source, sample_rate, channel), CheckOptions(machine, fixed_microphone)
        result = self._check_recording(recording, options)
        overview = compute_overview(recording)
        if result.score is None:
            return Explanation(result, *overview)
        healthy_range = self.compute_healthy_range(recording, result)
        return Explanation(result, *overview, healthy_range, self.compute_influence(recording, result, options))

    def embed(self, source: AudioInput, sample_rate: int | None = None, *, channel: int | None = None) -> np.ndarray:
        """Return a float32 vector for each window, shape (windows, features). The arguments are those of `check`.

        Raises:
            AudioError: If the recording cannot be read, is silent, or is shorter than a window.
            MissingExtraError: If the model is a classifier, and the "train" extra is not installed.
        """
        recording = self.open(source, sample_rate, channel)
        if not (batches := list(self.stream_embeddings(recording))):
            raise AudioError("is silent, or too short for an embedding.", path=recording.file)
        return np.concatenate(batches, dtype=np.float32)

    def open(self, source: AudioInput, sample_rate: int | None = None, channel: int | None = None) -> Recording:
        """Return `source` as a mono `Recording` at the model's sample rate. The arguments are those of `check`."""
        return Recording(
            source, rate=self.sample_rate, source_rate=sample_rate, channel=channel, prefer_channel=self.channel
        )

    @abstractmethod
    def score_recording(self, recording: Recording, options: CheckOptions) -> Result | None:
        """Score `recording`. An implementation must exhaust `stream_blocks()`, which computes the quality statistics.

        Returns:
            The result, based on `decision.decide_verdict`, or None if the audio does not fill one window. `check`
            adds the file, duration, level, model and omissions, and replaces the verdict if the audio fails a quality
            check.
        """

    @abstractmethod
    def stream_embeddings(self, recording: Recording) -> Iterator[np.ndarray]:
        """Yield the rows of `embed` in batches."""

    def build_cannot_judge_result(self, cause: Cause, reason: str) -> Result:
        """Return a result with the verdict "cannot_judge" and no score."""
        return Result(verdict="cannot_judge", cause=cause, reason=reason)

    def compute_healthy_range(self, recording: Recording, result: Result) -> HealthyRange | None:
        """Return the spectrum of `recording` with the machine's healthy range, or None if the kind has no baseline."""
        return None

    def compute_influence(self, recording: Recording, result: Result, options: CheckOptions) -> Influence | None:
        """Return a saliency map for `result`, which has a score, or None if the kind or the verdict has none."""
        return None

    def format_summary(self) -> str:
        """Return a short description of the model for the user."""
        return f"A trained {self.kind} network."

    def list_undoable_changes(self) -> list[ModelChange]:
        """Return the changes that can be undone, oldest first."""
        return []

    def enroll_machines(self, clips: Sequence[Clip]) -> Self:
        """Return a model that also knows the machines of the healthy `clips`; `self` if the kind has no machines."""
        return self

    def get_network_inputs(self, recording: Recording) -> NetworkInputs:
        """Return sample inputs for each of `networks`, computed from `recording`; empty if it is silent."""
        return {}

    def get_front_ends(self) -> dict[str, Mapping[str, object]]:
        """Return, for each of `networks`, the settings of the front end that computes its inputs."""
        return {}

    @contextmanager
    def use_runners(self, runners: Mapping[str, Runner]) -> Iterator[None]:
        """Run the named `networks` with `runners`, such as Keras or an int8 file, in all threads, within the block."""
        original_runners = {name: self.networks[name].run for name in runners}
        for name, runner in runners.items():
            self.networks[name].run = runner
        try:
            yield
        finally:
            for name, runner in original_runners.items():
                self.networks[name].run = runner

    def _check_recording(self, recording: Recording, options: CheckOptions) -> Result:
        result = self.score_recording(recording, options)
        if problem := find_quality_problem(recording.stats, min_duration_s=self.min_duration_s):
            result = self.build_cannot_judge_result(*problem)
        elif result is None:
            result = self.build_cannot_judge_result(
                "too_short", "The recording holds too little sound to judge; record the running machine for longer."
            )
        stats = recording.stats
        analyzed_s = min(result.analyzed_s, stats.duration_s - stats.silence_s)
        omissions = [*result.omissions, *recording.omissions]
        unscored_s = stats.duration_s - analyzed_s - sum(omission.duration_s or 0 for omission in omissions)
        if analyzed_s and unscored_s >= MIN_OMISSION_S:
            text = f"{unscored_s:.0f} s of audio between silences was too fragmented to score"
            omissions.append(Omission("fragments", text, round(unscored_s, 3)))
        result = replace(
            result,
            file=recording.file,
            duration_s=round(stats.duration_s, 3),
            analyzed_s=round(analyzed_s, 3),
            level_dbfs=round(stats.level_dbfs, 2),
            model=self.ref,
            omissions=omissions,
        )
        if result.score is None:
            return result
        return result.append_remarks(*format_interval_remarks(result), *(omission.text for omission in omissions))


def load(model: StrPath | None = None) -> Model:
    """Open a model of any kind.

    Args:
        model: A model directory, or a name in the user's library. The default is the bundled washer model.

    Raises:
        UsageError: If there is no such model.
        ModelError: If the model is corrupt, incomplete or of a newer format.
        MissingExtraError: If the model needs an extra that is not installed.
    """
    directory = get_bundled_directory() if model is None else resolve_existing_model_path(model)
    meta = read_meta(directory)
    model_class = _import_model_class(meta["kind"])
    if model_class is None:
        raise ModelError(f'this humscope does not know the kind "{meta["kind"]}". Upgrade it.', path=directory)
    with wrap_read_errors(directory):
        return model_class.from_directory(directory, meta)


def _import_model_class(kind: str) -> type[Model] | None:
    """Import one kind only, so that checking does not load the dependencies of the others."""
    match kind:
        case "two-stage":
            from humscope.kinds.two_stage import TwoStageModel

            return TwoStageModel
        case "profile":
            from humscope.kinds.profile.model import Profile

            return Profile
        case "squeezenet":
            from humscope.kinds.squeezenet import SqueezeNetModel

            return SqueezeNetModel
        case "ata-mstf":
            from humscope.kinds.ata_mstf.model import AtaMstfModel

            return AtaMstfModel
    return None


def require_keys(directory: Path, location: str, record: Collection[str], required_keys: Iterable[str]) -> None:
    """Check a constraint between two parts of label_meta.json, which a schema cannot express.

    Args:
        directory: The model directory, for the error message.
        location: The JSON path of `record`, such as "$.roles".
        record: A JSON object, or a list of names.
        required_keys: The keys that `record` must contain.

    Raises:
        ModelError: If a key is missing.
    """
    if missing_keys := [repr(key) for key in required_keys if key not in record]:
        raise build_corruption_error(directory, f"{META_FILE}: `{location}` lacks {format_list(missing_keys)}")


def reject_unknown_keys(directory: Path, location: str, record: Collection[str], schema: type) -> None:
    """Check that a settings record has only the keys of its schema. Ignoring a setting could change the results.

    Args:
        directory: The model directory, for the error message.
        location: The JSON path of `record`, such as "$.front_end".
        record: A JSON object.
        schema: The `TypedDict` of `record`.

    Raises:
        ModelError: If `record` has another key.
    """
    if unknown_keys := [repr(key) for key in record if key not in schema.__annotations__]:
        raise build_corruption_error(directory, f"{META_FILE}: unknown {format_list(unknown_keys)} in `{location}`")
