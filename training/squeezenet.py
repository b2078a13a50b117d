"""Training of a SqueezeNet model: the network, its temperature and the gate."""

import logging
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import override

import keras
import msgspec
import numpy as np

from humscope.core.clip import Clip
from humscope.core.config import Variant
from humscope.core.errors import Advice, DataError
from humscope.core.formatting import format_count
from humscope.evaluation.predictions import compute_fingerprints
from humscope.evaluation.statistics import compute_proportion, fit_temperature
from humscope.kinds.gate import GateRecord, ThresholdsRecord
from humscope.kinds.network import NETWORK_FILES, run_in_batches, save_network
from humscope.kinds.probabilities import compute_softmax
from humscope.kinds.squeezenet import (
    NETWORK_NAME,
    SqueezeNetArchitecture,
    SqueezeNetMeta,
    SqueezeNetModel,
    build_network,
    compute_fault_probability,
    pool_logits,
)
from humscope.storage.model_store import create_meta, read_meta, replace_directory, validate_meta, write_meta
from humscope.training.config import SqueezeNetSettings
from humscope.training.fine_tuning import copy_weights, load_source_model
from humscope.training.fitting import EpochLogger, describe_validation_split, reset_keras, split_for_calibration
from humscope.training.gate import train_gate
from humscope.training.record import RECORD_FILES, TrainingRecord
from humscope.training.squeezenet_data import LabeledWindows, TrainingData, prepare_training_data

logger = logging.getLogger(__name__)

#: The probabilities of a fault between which the verdict is "cannot_judge". Not tuned; symmetric about 0.5.
_THRESHOLDS: ThresholdsRecord = {"abnormal_above": 0.7, "normal_below": 0.3}
#: The epochs of the second phase, relative to the best epoch of the first. Not tuned.
_SECOND_PHASE_EPOCH_FRACTION = 0.25
#: These two only bound memory.
_PREDICTION_BATCH_SIZE, _MAX_STATISTICS_WINDOWS = 256, 10_000


@dataclass(frozen=True)
class FitResult:
    """The record of the first phase of training, which excludes the validation clips.

    Attributes:
        curves: loss, accuracy, val_loss and val_accuracy, by epoch.
        best_epoch: The one-based epoch with the highest validation accuracy.
        snapshots: The weights at epoch 0, at a middle epoch and at the last epoch.
    """

    curves: dict[str, list[float]]
    best_epoch: int
    snapshots: dict[int, list[np.ndarray]]


def train_squeezenet(clips: Sequence[Clip], directory: Path, settings: SqueezeNetSettings, *, force: bool) -> None:
    """Train a SqueezeNet on the labelled `clips`, and save the model in `directory`."""
    source = load_source_model(settings.init, SqueezeNetModel) if settings.init else None
    data = prepare_training_data(clips, seed=settings.seed)
    if source:
        if source.texture != data.texture_settings:
            raise DataError(
                f"reads audio at {source.sample_rate} Hz, but these clips are read at "
                f"{data.texture_settings.sample_rate} Hz. Use clips of its sample rate, or train without --init.",
                path=source.directory,
            )
        settings = replace(settings, variant=source.meta["architecture"]["variant"])
    train_variant(data, directory, settings, force=force, source=source)


def train_variant(
    data: TrainingData,
    directory: Path,
    settings: SqueezeNetSettings,
    *,
    force: bool,
    gate_directory: Path | None = None,
    source: SqueezeNetModel | None = None,
) -> FitResult:
    """Train the network in two phases, calibrate it, and save the model.

    The first phase selects the best epoch on the validation clips. The second continues from there on all but the
    calibration clips, so that a machine state which only the validation clips contain is learned too.

    Args:
        directory: The model directory.
        force: Allow replacing an existing model.
        gate_directory: A model of the same `data`, whose gate is copied instead of trained again.
        source: The model whose network is fine-tuned.
    """
    train_windows, validation_windows = data.get_windows(data.train), data.get_windows(data.validation)
    architecture = source.meta["architecture"] if source else _fit_architecture(settings.variant, train_windows)
    reset_keras(settings.seed)
    network = build_network(len(data.classes), **architecture)
    if source:
        copy_weights(source.networks[NETWORK_NAME].to_keras(), network, has_same_classes=source.classes == data.classes)
    training_record = TrainingRecord(settings.tensorboard)
    result = _fit_with_early_stopping(network, train_windows, validation_windows, settings, training_record)
    window_classes = predict_logits(network, validation_windows.textures).argmax(axis=1)
    window_accuracy = float(np.mean(window_classes == validation_windows.labels))
    clip_classes = _predict_clip_logits(network, data, data.validation).argmax(axis=1)
    is_correct = clip_classes == data.get_labels(data.validation)
    training_record.add_predictions(NETWORK_NAME, data.classes, data.get_labels(data.validation), clip_classes.tolist())

    final_clips, calibration_clips = split_for_calibration(data.clips, data.train, data.validation)
    final_settings = replace(settings, epochs=math.ceil(result.best_epoch * _SECOND_PHASE_EPOCH_FRACTION))
    calibration_windows = data.get_windows(calibration_clips) if calibration_clips else None
    callbacks = [EpochLogger(training_record, NETWORK_NAME, phase=2)]
    _fit_network(network, data.get_windows(final_clips), final_settings, callbacks, calibration_windows)
    calibration_logits = _predict_clip_logits(network, data, calibration_clips)

    fingerprints = compute_fingerprints(data.clips) + (source.meta.get("training_clips", []) if source else [])
    with replace_directory(directory, force=force, owned=(*NETWORK_FILES, *RECORD_FILES)) as staging:
        record = save_network(staging, NETWORK_NAME, network)
        if gate_directory:
            gate = _copy_gate(gate_directory, staging)
        else:
            train_set = set(data.train)
            held_out_clips = [clip for clip in data.clips if clip not in train_set]
            gate = train_gate(staging, data.train, held_out_clips, seed=settings.seed, record=training_record)
        training_record.write_files(staging)
        meta: SqueezeNetMeta = {
            **create_meta(SqueezeNetModel.kind),
            "classes": data.classes,
            "roles": {clip.full_label: clip.role for clip in data.clips if clip.role},
            "front_end": msgspec.to_builtins(data.texture_settings),
            "architecture": architecture,
            "temperature": fit_temperature(calibration_logits, data.get_labels(calibration_clips)),
            "thresholds": _THRESHOLDS,
            "training": settings.get_hyperparameters(),
            "figures": {
                "kept_epoch": result.best_epoch,
                "validation_window_accuracy": window_accuracy,
                "validation_clip_accuracy": compute_proportion(is_correct.tolist()),
                "split": describe_validation_split((data.train, data.validation)),
            },
            "training_clips": fingerprints,
            "networks": {NETWORK_NAME: record},
            "trainable_parameters": record["trainable_parameters"],
            "gate": gate,
        }
        write_meta(staging, meta)
    logger.info(
        "The best epoch is %d. Its accuracy on the %s that selected it is %.1f%% per window and %.1f%% per clip.",
        result.best_epoch,
        format_count(len(is_correct), "validation clip"),
        100 * window_accuracy,
        100 * is_correct.mean(),
    )
    _warn_if_mostly_uncertain(calibration_logits, meta)
    return result


def _warn_if_mostly_uncertain(logits: np.ndarray, meta: SqueezeNetMeta) -> None:
    """Log a warning if most held-out clips, whose `logits` have shape (clips, classes), would get no verdict."""
    roles = np.array([meta["roles"][name] for name in meta["classes"]])
    scores = compute_fault_probability(compute_softmax(logits, meta["temperature"]), roles)
    uncertain_count = np.count_nonzero(
        (scores >= _THRESHOLDS["normal_below"]) & (scores <= _THRESHOLDS["abnormal_above"])
    )
    if 2 * uncertain_count > len(scores):
        logger.warning(
            "The network cannot tell healthy from faulty in %d of %d held-out clips, so most checks will give no "
            "verdict. Train on more clips or for more epochs. %s",
            uncertain_count,
            len(scores),
            Advice.LEARN_PROFILE,
        )


def _fit_architecture(variant: Variant, windows: LabeledWindows) -> SqueezeNetArchitecture:
    sample = windows.textures[:: len(windows.labels) // _MAX_STATISTICS_WINDOWS + 1]
    return {
        "variant": variant,
        "band_means": sample.mean(axis=(0, 2, 3)).round(2).tolist(),
        "band_variances": np.maximum(sample.var(axis=(0, 2, 3)), 1).round(2).tolist(),
    }


def predict_logits(network: keras.Model, textures: np.ndarray) -> np.ndarray:
    """Return the logits (windows, classes) of `textures` (windows, 32, 32, 1)."""
    return run_in_batches(
        lambda rows: network(textures[rows].astype(np.float32)), len(textures), _PREDICTION_BATCH_SIZE
    )


def _predict_clip_logits(network: keras.Model, data: TrainingData, clips: Sequence[Clip]) -> np.ndarray:
    """Return the logits (clips, classes), pooled over each clip's windows as a check pools them."""
    if not clips:
        return np.empty((0, len(data.classes)))
    logits = predict_logits(network, data.get_windows(clips).textures)
    ends = np.cumsum([len(data.textures[clip.path]) for clip in clips])
    return np.stack(list(map(pool_logits, np.split(logits, ends[:-1]))))


def _fit_with_early_stopping(
    network: keras.Model,
    train: LabeledWindows,
    validation: LabeledWindows,
    settings: SqueezeNetSettings,
    record: TrainingRecord,
) -> FitResult:
    # The validation loss soon rises from overconfidence alone, which the temperature corrects, so accuracy decides.
    stopping = keras.callbacks.EarlyStopping("val_accuracy", patience=settings.patience, restore_best_weights=True)
    recorder = _SnapshotRecorder(network, middle_epoch=min(settings.epochs // 2, settings.patience))
    curves = _fit_network(network, train, settings, [EpochLogger(record, NETWORK_NAME), recorder, stopping], validation)
    return FitResult(curves, stopping.best_epoch + 1, recorder.snapshots)


def _fit_network(
    network: keras.Model,
    windows: LabeledWindows,
    settings: SqueezeNetSettings,
    callbacks: Sequence[keras.callbacks.Callback],
    validation: LabeledWindows | None = None,
) -> dict[str, list[float]]:
    steps_per_epoch = math.ceil(len(windows.labels) / settings.batch_size)
    # At a constant learning rate the last step's weights are noisy, so they are averaged over about half an epoch.
    ema_momentum = min(1 - 2 / max(steps_per_epoch, 2), 0.999)
    network.compile(
        keras.optimizers.Adam(settings.learning_rate, use_ema=True, ema_momentum=ema_momentum),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    class_sizes = np.bincount(windows.labels)
    history = network.fit(
        windows.textures,
        windows.labels,
        sample_weight=(class_sizes.mean() / class_sizes)[windows.labels],  # A rare fault weighs as much as any class.
        batch_size=settings.batch_size,
        epochs=settings.epochs,
        validation_data=validation and (validation.textures, validation.labels),
        validation_batch_size=_PREDICTION_BATCH_SIZE,
        callbacks=[keras.callbacks.SwapEMAWeights(swap_on_epoch=True), *callbacks],
        verbose=0,
    )
    return {name: [round(float(value), 5) for value in values] for name, values in history.history.items()}


class _SnapshotRecorder(keras.callbacks.Callback):
    """Keeps the weights at epoch 0, at `middle_epoch` and at the latest epoch."""

    def __init__(self, network: keras.Model, *, middle_epoch: int) -> None:
        super().__init__()
        self._network, self._middle_epoch = network, middle_epoch
        self.snapshots = {0: network.get_weights()}

    @override
    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        if epoch not in (0, self._middle_epoch):
            del self.snapshots[epoch]
        self.snapshots[epoch + 1] = self._network.get_weights()


def _copy_gate(source: Path, destination: Path) -> GateRecord:
    for path in source.glob("gate.*"):
        shutil.copyfile(path, destination / path.name)
    return validate_meta(source, read_meta(source), SqueezeNetMeta)["gate"]
