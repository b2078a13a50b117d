"""Fitting and calibration of one head of a two-stage model."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import keras
import msgspec
import numpy as np

from humscope.core.clip import Clip, Role
from humscope.core.config import Backbone
from humscope.evaluation.statistics import fit_temperature
from humscope.kinds.two_stage import SECOND_OPINION, Head, HeadCalibration, HeadMetrics, build_network, to_logits
from humscope.training.config import TwoStageSettings
from humscope.training.fine_tuning import copy_weights
from humscope.training.fitting import ClassifierFitter, describe_validation_split, reset_keras, split_for_calibration
from humscope.training.pretrained import load_weights
from humscope.training.record import TrainingRecord
from humscope.training.sampling import STAGE1_TYPES, STAGE2_TYPES, AugmentationType, Examples, SamplingConfig

logger = logging.getLogger(__name__)

_CALIBRATION_TYPES = frozenset({AugmentationType.PLAIN, AugmentationType.AUGMENTED})
_UNUSED_LABEL = -1
#: Images take more memory than descriptors.
_BATCH_SIZES: dict[Backbone, int] = {"compact": 256, "cnn": 64}
_DEFAULT_BATCH_SIZE = 32
#: A held-out group may be the only recording of its fault, and a second phase takes only seconds with these.
_TWO_PHASE_BACKBONES = ("compact", "cnn")
#: A student learns from every nth example of audio that is no machine of the data set. Empirical.
_OTHER_AUDIO_STRIDE = 3


@dataclass(frozen=True)
class TrainingSet:
    """The clips of a run, their split and their examples."""

    clips: Sequence[Clip]
    train: list[Clip]
    validation: list[Clip]
    config: SamplingConfig
    examples: Examples

    def build_mask(self, clips: Collection[Clip]) -> np.ndarray:
        """Return the mask (examples,) of the examples of `clips`."""
        selected = set(clips)
        return np.array([clip in selected for clip in self.clips])[self.examples.clip_indices]


@dataclass(frozen=True)
class HeadSpec:
    """What is to be fitted.

    Attributes:
        name: That of the network in the model.
        parent: The Stage-1 class that routes to the head, or None for Stage 1.
        roles: The role of each class, in the order of the outputs.
        initial_weights: A head to fine-tune, or a file of ImageNet weights.
    """

    name: str
    parent: str | None
    roles: dict[str, Role]
    backbone: Backbone
    initial_weights: Head | Path | None


@dataclass(frozen=True)
class FittedHead:
    """A network and its calibration.

    Attributes:
        calibration_size: The number of samples that its temperature was fitted to.
        phase_probabilities: Of the second opinion: its outputs (examples, 2) for all examples, after each phase.
    """

    network: keras.Model
    calibration: HeadCalibration
    calibration_size: int = 0
    phase_probabilities: list[np.ndarray] = field(default_factory=list)


def fit_head(
    spec: HeadSpec, data: TrainingSet, settings: TwoStageSettings, record: TrainingRecord, teacher: FittedHead | None
) -> FittedHead:
    """Fit one head, measure it on the validation clips, and fit its temperature.

    Args:
        teacher: The second opinion of the same `data`, whose outputs replace the labels. They also exist for audio
            without a label, on which the head would otherwise be confident for no reason.
    """
    reset_keras(settings.seed)
    network = build_network(spec.backbone, len(spec.roles))
    split_description = describe_validation_split((data.train, data.validation))
    calibration: HeadCalibration = {
        "classes": list(spec.roles),
        "roles": spec.roles,
        "backbone": spec.backbone,
        "temperature": 1.0,
        "figures": {"held_out_clips": 0, "held_out_accuracy": None, "split": split_description},
        "front_end": msgspec.to_builtins(data.config.front_end),
        "parent": spec.parent,
    }
    if len(spec.roles) == 1:
        logger.info("%s has one class, and needs no training.", spec.name)
        return FittedHead(network, calibration)
    trainer = _HeadTrainer(spec, network, data, settings, record, teacher)
    trainer.fit_phase(data.train, data.validation)
    logits, expected = trainer.predict_clips(trainer.measured_clips)
    calibration["figures"] |= trainer.report_accuracy(logits, expected)
    if spec.backbone in _TWO_PHASE_BACKBONES:
        final_clips, calibration_clips = split_for_calibration(data.clips, data.train, trainer.measured_clips)
        trainer.fit_phase(final_clips, calibration_clips)
        if teacher:  # A fit to the labels would sharpen the student's outputs, and undo its even odds on background.
            calibration["temperature"] = teacher.calibration["temperature"]
            return FittedHead(network, calibration, teacher.calibration_size)
        # Augmented windows, because these few clean clips alone leave the head underconfident in noise.
        logits, expected = trainer.predict_examples(trainer.select_examples(calibration_clips, _CALIBRATION_TYPES))
    calibration["temperature"] = fit_temperature(logits, expected)
    return FittedHead(network, calibration, len(expected), trainer.phase_probabilities)


class _HeadTrainer:
    """Selects the examples and the targets of one head. The arguments are those of `fit_head`."""

    def __init__(
        self,
        spec: HeadSpec,
        network: keras.Model,
        data: TrainingSet,
        settings: TwoStageSettings,
        record: TrainingRecord,
        teacher: FittedHead | None,
    ) -> None:
        self._spec, self._data, self._epochs, self._record = spec, data, settings.epochs, record
        self._teacher_probabilities = iter(teacher.phase_probabilities) if teacher else None
        self.phase_probabilities: list[np.ndarray] = []
        clip_labels = np.array([_get_label(clip, spec.parent, spec.roles) for clip in data.clips])
        self._labels = clip_labels[data.examples.clip_indices]
        self._fitter = ClassifierFitter(
            network,
            spec.name,
            spec.backbone,
            data.examples,
            record=record,
            seed=settings.seed,
            batch_size=settings.batch_size or _BATCH_SIZES.get(spec.backbone, _DEFAULT_BATCH_SIZE),
            use_focal_loss=settings.loss == "focal" and spec.parent is not None,
        )
        # A check rules out the background classes, so only machine classes are measured, and only if there are several.
        self._is_machine_class = np.array([role != "background" for role in spec.roles.values()])
        has_choice = self._is_machine_class.sum() > 1
        self.measured_clips = [clip for clip in data.validation if clip.role != "background" and has_choice]
        if isinstance(source := spec.initial_weights, Head):
            has_same_classes = spec.parent is None or source.classes == list(spec.roles)
            copy_weights(source.network.to_keras(), network, has_same_classes=has_same_classes)
        else:
            if source:
                load_weights(network, source)
            self._fitter.adapt_standardizer(data.build_mask(data.train))

    def select_examples(self, clips: Collection[Clip], types: Collection[AugmentationType]) -> np.ndarray:
        """Return the mask (examples,) of the labelled examples of `clips` that are of one of `types`."""
        return (self._labels != _UNUSED_LABEL) & self._data.examples.has_type(types) & self._data.build_mask(clips)

    def fit_phase(self, train_clips: Collection[Clip], validation_clips: Collection[Clip]) -> None:
        """Train on `train_clips`, and log each epoch's metrics on `validation_clips`."""
        spec, examples = self._spec, self._data.examples
        mask = self.select_examples(train_clips, STAGE2_TYPES if spec.parent else STAGE1_TYPES)
        validation_mask = self.select_examples(validation_clips, {AugmentationType.PLAIN})
        targets = np.eye(len(spec.roles), dtype=np.float32)[self._labels]
        if self._teacher_probabilities:
            targets[~validation_mask] = next(self._teacher_probabilities)[~validation_mask]
            is_background = self._data.build_mask([clip for clip in train_clips if clip.role == "background"])
            targets[is_background] = 1 / len(spec.roles)  # A room is evidence of nothing.
            is_sampled = is_background | (np.arange(len(mask)) % _OTHER_AUDIO_STRIDE == 0)
            is_recorded = examples.types != AugmentationType.NON_MACHINE
            mask |= is_sampled & is_recorded & self._data.build_mask(train_clips)
        self._fitter.fit_examples(mask, targets, self._epochs, validation_mask)
        if spec.name == SECOND_OPINION:
            self.phase_probabilities.append(self._fitter.predict_probabilities(np.ones_like(mask)))

    def predict_examples(self, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the logits (selected examples, machine classes), and the expected column of each row."""
        probabilities = self._fitter.predict_probabilities(mask) if mask.any() else np.empty((0, len(self._spec.roles)))
        columns = np.cumsum(self._is_machine_class) - 1
        return to_logits(probabilities)[:, self._is_machine_class], columns[self._labels[mask]]

    def predict_clips(self, clips: Collection[Clip]) -> tuple[np.ndarray, np.ndarray]:
        """Return `predict_examples` with one row for each of `clips` that has a label: the mean of its windows."""
        mask, examples = self.select_examples(clips, {AugmentationType.PLAIN}), self._data.examples
        logits, expected = self.predict_examples(mask)
        if not mask.any():
            return logits, expected
        clip_logits = np.stack([rows.mean(axis=0) for rows in examples.split_by_clip(logits, mask)])
        return clip_logits, np.array([rows[0] for rows in examples.split_by_clip(expected, mask)])

    def report_accuracy(self, logits: np.ndarray, expected: np.ndarray) -> HeadMetrics:
        """Log and record the result of `predict_clips`."""
        if not len(expected):
            return {"held_out_clips": 0, "held_out_accuracy": None}
        name, predicted = self._spec.name, logits.argmax(axis=1)
        accuracy = round(float(np.mean(predicted == expected)), 4)
        machine_classes = [label for label, role in self._spec.roles.items() if role != "background"]
        self._record.add_predictions(name, machine_classes, expected.tolist(), predicted.tolist())
        logger.info("%s: accuracy %.1f%% on %d held-out clips.", name, 100 * accuracy, len(expected))
        return {"held_out_clips": len(expected), "held_out_accuracy": accuracy}


def _get_label(clip: Clip, parent: str | None, roles: Mapping[str, Role]) -> int:
    """Return the clip's class index in the head below `parent`, or in Stage 1, which has no background class."""
    if parent is None:
        return list(roles.values()).index(clip.role) if clip.role in ("healthy", "faulty") else _UNUSED_LABEL
    is_member = clip.parent == parent and roles.get(clip.label) == clip.role
    return list(roles).index(clip.label) if is_member else _UNUSED_LABEL
