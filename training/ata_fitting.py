"""Resumable optimization of ATA-MSTF-Net's weights, on all devices and in mixed precision on GPUs."""

import json
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import override

import keras
import numpy as np
import psutil
import tensorflow as tf
from keras import ops

from humscope.core.errors import Advice
from humscope.core.filesystem import write_atomically
from humscope.core.formatting import format_count
from humscope.kinds.ata_mstf.encoder import NETWORK_NAME
from humscope.kinds.network import run_in_batches
from humscope.models.ata_layers import NoisyArcMix
from humscope.training.ata_batches import Batch, BatchLoader
from humscope.training.config import AtaTrainingConfig
from humscope.training.fitting import EpochLogger
from humscope.training.record import TrainingRecord

logger = logging.getLogger(__name__)

#: The paper states neither value. These are the defaults of PyTorch's AdamW.
_WEIGHT_DECAY, _EPSILON = 0.01, 1e-8
#: The first NVIDIA compute capability with bfloat16.
_MIN_BFLOAT16_CAPABILITY = (8, 0)
#: How long steps are timed before the remaining time is estimated.
_MEASUREMENT_S = 2.0
#: The memory of a training step, over that of its layers' float32 outputs. The "paper" preset measures 1.2.
_STEP_MEMORY_RATIO = 1.5
_USABLE_MEMORY_FRACTION = 0.5
_MIN_BATCH_SIZE = 2
_SECONDS_BY_UNIT = {"days": 86_400, "hours": 3600, "minutes": 60}


def select_precision() -> str:
    """Return the Keras dtype policy. bfloat16 is preferred, since it cannot overflow; float16 needs loss scaling."""
    details = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    if not (capabilities := [gpu.get("compute_capability", (0, 0)) for gpu in details]):
        return "float32"
    return "mixed_bfloat16" if min(capabilities) >= _MIN_BFLOAT16_CAPABILITY else "mixed_float16"


@contextmanager
def use_all_devices() -> Iterator[None]:
    """Divide each batch among all GPUs, or else all CPUs. Build and fit the network inside the block."""
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    device_names = [device.name for device in devices]
    strategy = tf.distribute.MirroredStrategy(device_names) if len(devices) > 1 else tf.distribute.get_strategy()
    previous_policy, precision = keras.config.dtype_policy(), select_precision()
    keras.config.set_dtype_policy(precision)
    logger.info("Training on %s in %s.", format_count(len(devices), devices[0].device_type), precision)
    try:
        with strategy.scope():
            yield
    finally:
        keras.config.set_dtype_policy(previous_policy)


def limit_batch_size(network: keras.Model, batch_size: int) -> int:
    """Halve `batch_size` until a training step on the CPU fits in memory. The result does not depend on the load."""
    if tf.config.list_physical_devices("GPU"):
        return batch_size
    outputs = keras.tree.flatten([layer.output for layer in network.layers])
    example_bytes = _STEP_MEMORY_RATIO * 4 * sum(math.prod(output.shape[1:]) for output in outputs)
    max_batch_size = _USABLE_MEMORY_FRACTION * psutil.virtual_memory().total / example_bytes
    limited_size = batch_size
    while limited_size > max_batch_size and limited_size >= 2 * _MIN_BATCH_SIZE:
        limited_size //= 2
    if limited_size < batch_size:
        logger.info("Using batches of %d, because %d would not fit in memory.", limited_size, batch_size)
    return limited_size


def build_training_model(network: keras.Model, config: AtaTrainingConfig) -> keras.Model:
    """Return a compiled model that shares its weights with `network`, which thus holds no optimizer."""
    model = keras.Model(network.inputs, network.outputs[1])
    model.compile(
        keras.optimizers.AdamW(config.learning_rate, weight_decay=_WEIGHT_DECAY, epsilon=_EPSILON),
        NoisyArcMix(scale=config.architecture.arcface_scale, margin=config.architecture.arcface_margin),
        metrics=[keras.metrics.MeanMetricWrapper(_is_dominant_class, name="accuracy")],
    )
    model.optimizer.build(model.trainable_variables)
    return model


def _is_dominant_class(targets: keras.KerasTensor, cosines: keras.KerasTensor) -> keras.KerasTensor:
    """Return 1 for each example whose nearest class has the larger mixing weight. `targets` are as in `Batch`."""
    labels = ops.where(targets[:, 2] >= 0.5, targets[:, 0], targets[:, 1])
    return ops.cast(ops.equal(ops.cast(ops.argmax(cosines, axis=1), labels.dtype), labels), "float32")


def fit_network(
    network: keras.Model, loader: BatchLoader, checkpoint_path: Path, validation: Batch, record: TrainingRecord
) -> None:
    """Train `network`, resuming it and `record` from any `checkpoint_path`, and write that after each epoch."""
    config = loader.config
    model = build_training_model(network, config)
    completed_epochs = _restore_checkpoint(model, record, checkpoint_path) if checkpoint_path.is_file() else 0
    if completed_epochs:
        logger.info("Resuming after epoch %d of %d.", completed_epochs, config.epochs)
    if not (remaining_epochs := range(completed_epochs, config.epochs)):
        return
    model.fit(
        loader.iterate_batches(remaining_epochs),
        initial_epoch=completed_epochs,
        epochs=config.epochs,
        steps_per_epoch=loader.steps_per_epoch,
        shuffle=False,
        verbose=0,
        callbacks=[
            keras.callbacks.LearningRateScheduler(lambda epoch, _: config.compute_learning_rate(epoch)),
            _DurationEstimator(len(remaining_epochs) * loader.steps_per_epoch),
            _Validator(network, validation, config.batch_size),
            EpochLogger(record, NETWORK_NAME),
            _CheckpointWriter(checkpoint_path, record),
        ],
    )


def predict_cosines(network: keras.Model, batch: Batch, batch_size: int) -> np.ndarray:
    """Return shape (examples, classes). Keras's own prediction fails if the devices cannot share a batch equally."""
    inputs, targets = batch
    return run_in_batches(lambda rows: network([values[rows] for values in inputs])[1], len(targets), batch_size)


class _Validator(keras.callbacks.Callback):
    """Adds the validation metrics to the logs of each epoch."""

    def __init__(self, network: keras.Model, batch: Batch, batch_size: int) -> None:
        super().__init__()
        self._network, self._batch, self._batch_size = network, batch, batch_size

    @override
    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        assert logs is not None
        targets, cosines = self._batch[1], predict_cosines(self._network, self._batch, self._batch_size)
        logs["val_loss"] = float(ops.mean(self.model.loss.call(targets, cosines)))
        logs["val_accuracy"] = float(np.mean(cosines.argmax(axis=1) == targets[:, 0]))


class _CheckpointWriter(keras.callbacks.Callback):
    """Writes one file atomically. A kill can leave the two files of `BackupAndRestore` truncated or inconsistent."""

    def __init__(self, path: Path, record: TrainingRecord) -> None:
        super().__init__()
        self._path, self._record = path, record

    @override
    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        with write_atomically(self._path) as temp_path:
            values = (variable.numpy() for variable in _list_variables(self.model))
            np.savez(temp_path, *values, history=json.dumps(self._record.rows))


def _list_variables(model: keras.Model) -> list[keras.Variable]:
    """Return the weights, the dropout seeds, and the optimizer's step count and moments."""
    return [*model.trainable_variables, *model.non_trainable_variables, *model.optimizer.variables]


def _restore_checkpoint(model: keras.Model, record: TrainingRecord, path: Path) -> int:
    """Return the number of completed epochs."""
    with np.load(path) as checkpoint:
        for index, variable in enumerate(_list_variables(model)):
            variable.assign(checkpoint[f"arr_{index}"])
        record.rows = json.loads(str(checkpoint["history"]))
    return len(record.rows)


class _DurationEstimator(keras.callbacks.Callback):
    """Logs the remaining time once, from the steps after the first, which traces the graph."""

    def __init__(self, total_steps: int) -> None:
        super().__init__()
        self._total_steps = total_steps
        self._completed_steps = 0
        self._start_time = 0.0
        self._has_logged = False

    @override
    def on_train_batch_end(self, batch: int, logs: dict[str, float] | None = None) -> None:
        self._completed_steps += 1
        if self._completed_steps == 1:
            self._start_time = time.monotonic()
        elif not self._has_logged and (elapsed_s := time.monotonic() - self._start_time) >= _MEASUREMENT_S:
            self._has_logged = True
            remaining_s = elapsed_s / (self._completed_steps - 1) * (self._total_steps - self._completed_steps)
            message = "Expected time: about %s. An interrupted run resumes when it is started again."
            if remaining_s > _SECONDS_BY_UNIT["days"]:
                logger.info(message + " %s", _format_duration(remaining_s), Advice.REDUCE_TRAINING)
            else:
                logger.info(message, _format_duration(remaining_s))


def _format_duration(duration_s: float) -> str:
    for unit, unit_s in _SECONDS_BY_UNIT.items():
        if duration_s >= 2 * unit_s:
            return f"{duration_s / unit_s:,.0f} {unit}"
    return f"{duration_s:.0f} seconds"
