"""The public interface of a profile: learning, checking, editing and saving."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self, override

import numpy as np

from humscope.core.clip import Role
from humscope.core.errors import Advice, DataError, ModelError, StorageError, UsageError
from humscope.core.filesystem import StrPath
from humscope.core.formatting import format_count, format_list
from humscope.core.paths import META_FILE, resolve_existing_model_path, resolve_model_path
from humscope.core.results import HealthyRange, Result
from humscope.kinds.base import CheckOptions, Model, ModelChange
from humscope.kinds.evidence import DEFAULT_FALSE_ALARMS
from humscope.kinds.profile.baseline import BaselineFit
from humscope.kinds.profile.clusters import list_cluster_warnings
from humscope.kinds.profile.curation import curate_segments
from humscope.kinds.profile.detector import MAX_REPRESENTATIVE_GROUPS, ProfileDetector
from humscope.kinds.profile.fit_cache import read_fit, write_fit
from humscope.kinds.profile.healthy_range import compute_healthy_range
from humscope.kinds.profile.metrics import validate_false_alarms
from humscope.kinds.profile.revisions import ProfileRevision, create_change, list_data_warnings, resolve_fault_name
from humscope.kinds.profile.scoring import RecordingScorer
from humscope.kinds.profile.segments import Segment, Sources, open_recordings, read_segments
from humscope.kinds.profile.storage import ProfileMeta, ProfileSettings, SegmentRecord, read_profile, write_segments
from humscope.kinds.windows import MIN_WINDOW_S
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.profile_features import SAMPLE_RATE, compute_spectra, extract_features
from humscope.preprocessing.segmentation import stream_audio_windows
from humscope.storage.model_store import (
    ModelMeta,
    acquire_model_lock,
    build_corruption_error,
    create_meta,
    read_meta,
    replace_directory,
    write_meta,
)

logger = logging.getLogger(__name__)


class Profile(Model):
    """The anomaly detector of one machine. Each change makes a new revision in memory, and `save` stores it.

    Attributes:
        fixed_microphone: Whether a change of level counts as evidence in every check.
        warnings: The warnings of the latest change.
    """

    kind = "profile"
    sample_rate = SAMPLE_RATE
    supports_feedback = True
    meta: ProfileSettings

    def __init__(
        self, directory: Path | None, meta: ProfileSettings, segments: Sequence[Segment], fit: BaselineFit | None = None
    ) -> None:
        super().__init__(directory, meta)
        self.false_alarms = meta["false_alarms"]
        self.fixed_microphone = bool(meta["fixed_microphone"])
        self.channel = meta["channel"]
        self.warnings: list[str] = []
        self._state = ProfileRevision(self.revision, ProfileDetector(segments, self.false_alarms, fit), meta["changes"])

    @classmethod
    @override
    def from_directory(cls, directory: Path, meta: ModelMeta) -> Self:
        profile_meta, segments = read_profile(directory, meta)
        fit = read_fit(directory, profile_meta["takes"])
        try:
            profile = cls(directory, profile_meta, segments, fit)
        except DataError as error:
            raise build_corruption_error(directory, f"{META_FILE}: `takes` lists too little healthy audio") from error
        if fit is None and len(profile._detector.groups) > MAX_REPRESENTATIVE_GROUPS:
            with suppress(StorageError):  # A read-only profile is fitted at each load.
                write_fit(directory, profile_meta["takes"], profile._detector.baseline.fit)
        return profile

    @classmethod
    @contextmanager
    def edit(cls, model: StrPath) -> Iterator[Self]:
        """Load a profile under its write lock, and save it if the block succeeds.

        Args:
            model: A directory, or a name in the library.

        Raises:
            UsageError: If `model` is missing or of another kind.
            ModelError: If it is corrupt.
        """
        directory = resolve_existing_model_path(model)
        if (kind := read_meta(directory)["kind"]) != cls.kind:
            raise UsageError(
                f"is a {kind} model. Only a profile can be taught.", path=directory, advice=Advice.LEARN_PROFILE
            )
        with acquire_model_lock(directory):
            profile = cls.from_directory(directory, read_meta(directory))
            yield profile
            profile.save()

    @property
    def changes(self) -> list[ModelChange]:
        """The log of all revisions, oldest first."""
        return self._state.changes

    @property
    def faults(self) -> list[str]:
        """The names of the taught faults, oldest first."""
        return list(dict.fromkeys(segment.fault for segment in self._detector.segments if segment.fault is not None))

    @property
    def healthy_s(self) -> float:
        """The total duration of the healthy audio."""
        return self._detector.healthy_s

    @property
    def threshold(self) -> float:
        """The score above which a recording is abnormal."""
        return self._detector.threshold

    @property
    def window_s(self) -> int:
        """The duration that is scored at once. Recordings of this length are checked with the highest sensitivity."""
        return self._detector.window_s

    @property
    def _detector(self) -> ProfileDetector:
        return self._state.detector

    @property
    @override
    def supports_fixed_microphone(self) -> bool:
        return not self.fixed_microphone

    @override
    def list_undoable_changes(self) -> list[ModelChange]:
        return self._state.list_undoable_changes()

    @override
    def format_summary(self) -> str:
        summary = (
            f"The profile has heard {self.healthy_s:.0f} s of healthy sound "
            f"and is set for {100 * self.false_alarms:g}% false alarms."
        )
        if faults := self.faults:
            summary += f" It knows {format_count(len(faults), 'fault')}: {format_list(faults)}."
        return summary

    @override
    def score_recording(self, recording: Recording, options: CheckOptions) -> Result | None:
        fixed_microphone = self.fixed_microphone or options.fixed_microphone
        return RecordingScorer(
            self._detector, recording, fixed_microphone=fixed_microphone, stop_gap_db=self.meta.get("stop_gap_db")
        ).score_recording()

    @override
    def compute_healthy_range(self, recording: Recording, result: Result) -> HealthyRange | None:
        return compute_healthy_range(self._detector, recording, result)

    @override
    def stream_embeddings(self, recording: Recording) -> Iterator[np.ndarray]:
        for window in stream_audio_windows(recording.stream_blocks(), SAMPLE_RATE, window_s=self.window_s):
            if window.duration_s >= MIN_WINDOW_S:
                spectra = compute_spectra(window.samples)
                features = extract_features(spectra, max_frequency_hz=self._detector.max_frequency_hz)
                yield np.hstack([features.stationary_db, features.transients_db, features.spectral_flux_db])[np.newaxis]

    def add_healthy(self, sources: Sources, *, sample_rate: int | None = None, channel: int | None = None) -> int:
        """Add healthy audio, and return the new revision.

        Args:
            sources: Files, directories, arrays or (array, sample rate) pairs.
            sample_rate: The rate in Hz of the arrays that are not paired with one.
            channel: The channel of multi-channel audio; the profile's own by default.

        Raises:
            AudioError: If a file cannot be read.
            DataError: If there is no usable new audio, some is stored with another label, or the profile is full.
            UsageError: If the names within a directory indicate a mix of healthy and faulty audio.
        """
        return self._add_audio(None, sources, sample_rate, channel)

    def teach(self, name: str, sources: Sources, *, sample_rate: int | None = None, channel: int | None = None) -> int:
        """Add about five clips of a fault, or more clips of a known one, and return the new revision.

        Args:
            name: The fault's label. It matches a known fault regardless of case.
            sources: As for `add_healthy`, like `sample_rate` and `channel`.

        Raises:
            HumscopeError: As `add_healthy` does, and a `UsageError` if `name` is invalid.
        """
        return self._add_audio(resolve_fault_name(name, self.faults), sources, sample_rate, channel)

    def undo(self, revision: int | None = None) -> int:
        """Remove the audio that `revision` added, by default the latest addition, and return the new revision.

        Raises:
            UsageError: If there is no such addition, or it is already undone.
        """
        self._state = self._state.undo_change(revision)
        self.revision, self.warnings = self._state.number, []
        return self.revision

    def save(self, model: StrPath | None = None, *, force: bool = False) -> Path:
        """Store the profile atomically, and return its directory.

        Saving a stored profile to another directory creates a separate model with a new id, since history and
        feedback are keyed by id. This object then refers to the new model.

        Args:
            model: A directory, or a name in the library; the profile's own directory by default.
            force: Replace another model that is stored there.

        Raises:
            UsageError: If the profile has no directory yet and `model` is None, or the destination is in use.
            ModelError: If the stored profile was changed after this one was loaded.
            StorageError: If the write fails.
        """
        directory = self.directory if model is None else resolve_model_path(model)
        if directory is None:
            raise UsageError("The profile was never saved, so `model` must be a name or a directory; got None.")
        is_modified = self.revision != self.meta["revision"]
        if model is None and not is_modified:
            return directory
        is_own_directory = self.directory is not None and directory.resolve() == self.directory.resolve()
        model_id = self.id if is_own_directory or self.directory is None else create_meta(self.kind)["id"]
        with replace_directory(directory, force=force or (is_own_directory and is_modified), owned=()) as staging:
            if is_own_directory and (directory / META_FILE).exists():
                self._check_write_conflict(directory, force=force)
            meta = self._build_meta(model_id, write_segments(staging, self._detector.segments))
            write_fit(staging, meta["takes"], self._detector.baseline.fit)
            write_meta(staging, meta)
        self.directory, self.meta, self.id = directory, meta, model_id
        return directory

    def _check_write_conflict(self, directory: Path, *, force: bool) -> None:
        """Reject overwriting another revision of this profile or, without `force`, a model that replaced it."""
        stored_meta = read_meta(directory)
        is_same_model = stored_meta["id"] == self.id
        if (is_same_model and stored_meta["revision"] != self.meta["revision"]) or not (is_same_model or force):
            raise ModelError(
                "was changed by someone else since it was loaded, and saving would lose that change. "
                "Load it again and repeat your change, or save under another name.",
                path=directory,
            )

    def _build_meta(self, model_id: str, records: list[SegmentRecord]) -> ProfileMeta:
        roles: dict[str, Role] = dict.fromkeys(self.faults, "faulty")
        return {
            **self.meta,
            "id": model_id,
            "revision": self.revision,
            "channel": self.channel,
            "changes": self.changes,
            "classes": ["healthy", *self.faults],
            "roles": {**roles, "healthy": "healthy"},
            "front_end": {
                "sample_rate": SAMPLE_RATE,
                "window_s": self.window_s,
                "top_hz": self._detector.max_frequency_hz,
            },
            "threshold": self.threshold,
            "training_clips": [record["fingerprint"] for record in records if record["fingerprint"]],
            "trainable_parameters": 0,
            "figures": {"healthy_s": round(self.healthy_s, 1)},
            "takes": records,
        }

    def _add_audio(self, fault: str | None, sources: Sources, sample_rate: int | None, channel: int | None) -> int:
        role: Role = "healthy" if fault is None else "faulty"
        recordings = open_recordings(
            sources, sample_rate=sample_rate, channel=channel, prefer_channel=self.channel, role=role
        )
        batch = read_segments(recordings, fault=fault, existing_segments=self._detector.segments)
        self._state = self._state.add_segments(batch.segments, fault)
        self.revision = self._state.number
        if self.channel is None:
            self.channel = batch.channel
        self._report_warnings(batch.warnings, batch.segments)
        return self.revision

    def _report_warnings(self, warnings: list[str], added_segments: Sequence[Segment]) -> None:
        self.warnings = warnings + list_data_warnings(self._detector, added_segments)
        for warning in self.warnings:
            logger.warning("%s", warning)


def learn(
    sources: Sources,
    *,
    false_alarms: float = DEFAULT_FALSE_ALARMS,
    channel: int | None = None,
    fixed_microphone: bool = False,
    sample_rate: int | None = None,
) -> Profile:
    """Return an unsaved profile of one machine, fitted on its healthy audio: at least 15 s, and about 90 s at best.

    Pauses give the level of a stop, and up to two clips that sound faulty are excluded. `Profile.warnings` names
    both, and `Profile.add_healthy` adds them as healthy regardless.

    Args:
        sources: Files, directories, arrays or (array, sample rate) pairs.
        false_alarms: The fraction of healthy recordings that may be reported as abnormal, from 0.0001 to 0.5.
        channel: The channel of multi-channel audio; by default, the loudest one of the first such source.
        fixed_microphone: The microphone and its gain never change, so a change of level counts as evidence.
        sample_rate: The rate in Hz of the arrays that are not paired with one.

    Raises:
        AudioError: If a file cannot be read.
        DataError: If there is too little usable audio.
        UsageError: If an argument is invalid, or the names within a directory indicate faulty audio.
    """
    validate_false_alarms(false_alarms)
    batch = read_segments(open_recordings(sources, sample_rate=sample_rate, channel=channel))
    curation = curate_segments(batch.segments, float(false_alarms))
    detector = curation.detector
    settings: ProfileSettings = {
        **create_meta(Profile.kind),
        "false_alarms": float(false_alarms),
        "fixed_microphone": bool(fixed_microphone),
        "channel": batch.channel,
        "changes": [create_change("learn", 1, detector.healthy_s)],
        "stop_gap_db": curation.stop_gap_db,
    }
    profile = Profile(None, settings, detector.segments, detector.baseline.fit)
    profile._report_warnings([*batch.warnings, *curation.warnings, *list_cluster_warnings(detector)], detector.segments)
    return profile
