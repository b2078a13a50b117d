"""What the Keras trainers share: seeding, epoch logs, the calibration split, and fitting a classifier to examples."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import override

import keras
import numpy as np
from keras import ops

from humscope.core.clip import Clip
from humscope.core.config import Backbone
from humscope.core.filesystem import get_natural_sort_key
from humscope.kinds.network import run_in_batches
from humscope.kinds.two_stage import build_head_inputs
from humscope.preprocessing.dsp import repeat_to_length
from humscope.training.record import TrainingRecord
from humscope.training.sampling import Examples
from humscope.training.splits import Split, describe_split, remove_overlap

#: The fraction of the validation clips that is reserved for calibration: an equal division between calibrating and
#: learning the held-out groups. On the washer set, 0.2 gives about the same accuracy.
_CALIBRATION_FRACTION = 0.5
#: The focusing parameter that Lin et al. (2017) recommend.
_FOCAL_GAMMA = 2.0
#: Adam's default, except where tuned on the washer set: higher for one hidden layer, lower for pretrained weights.
_LEARNING_RATES: dict[Backbone, float] = {
    "cnn": 3e-3,
    "compact": 2e-3,
    "paper": 1e-3,
    "sequence": 1e-3,
    "mobilenet": 3e-4,
    "efficientnet": 3e-4,
}
#: An epoch of a backbone that reads images draws this many examples. On two cores that takes seconds for "cnn", and
#: one to three minutes for the others.
_IMAGES_PER_EPOCH = 1280
#: A small data set is repeated to fill this many steps.
_MIN_STEPS_PER_EPOCH = 8
#: Estimates each mean to within 1/64 of a standard deviation.
_STANDARDIZER_SAMPLE_SIZE = 4096


def reset_keras(seed: int) -> None:
    """Reset Keras's layer names and seed every global random generator, so that a run is repeatable."""
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)


def describe_validation_split(split: Split) -> str:
    """Return the sentence on how the validation clips were chosen, for label_meta.json."""
    return describe_split([split]) or "Whole groups were held out."


def split_for_calibration(clips: Sequence[Clip], train: Sequence[Clip], validation: Sequence[Clip]) -> Split:
    """Choose the clips of a second phase of training, and the clips that calibrate the weights after it.

    A validation group may be the only recording of a fault, so the second phase must train on part of it. The last
    consecutive clips of each class and group are reserved for calibration. Groups of one clip are pooled by class,
    and a class's only validation clip is reserved only if `train` has clips of its group.

    Args:
        clips: All clips: `train`, `validation` and any others, such as the gaps between them.
        train: The clips of the first phase.
        validation: The clips that the first phase held out.

    Returns:
        (second-phase clips, calibration clips), in the order of `clips`. A clip that shares samples with a
        calibration clip is in neither, unless its group would then not be trained on.
    """
    trained_groups = {(clip.full_label, clip.group) for clip in train}
    group_sizes = Counter((clip.full_label, clip.group) for clip in validation)
    strata: dict[tuple[str, str | None], list[Clip]] = defaultdict(list)
    for clip in sorted(validation, key=lambda clip: get_natural_sort_key(str(clip.path))):
        strata[clip.full_label, clip.group if group_sizes[clip.full_label, clip.group] > 1 else None].append(clip)
    reserved: set[Clip] = set()
    for members in strata.values():
        if len(members) > 1 or (members[0].full_label, members[0].group) in trained_groups:
            reserved.update(members[-max(int(len(members) * _CALIBRATION_FRACTION), 1) :])
    calibration = [clip for clip in clips if clip in reserved]

    remaining_by_group = defaultdict(list)
    for clip in clips:
        if clip not in reserved:
            remaining_by_group[clip.group].append(clip)
    selected = {*train}.union(*(remove_overlap(members, calibration)[0] for members in remaining_by_group.values()))
    return [clip for clip in clips if clip in selected], calibration


class EpochLogger(keras.callbacks.Callback):
    """Calls `TrainingRecord.add_epoch` from `keras.Model.fit`. Use it with `verbose=0`."""

    def __init__(self, record: TrainingRecord, name: str, phase: int = 1) -> None:
        super().__init__()
        self._record, self._name, self._phase = record, name, phase
        self._start_time = 0.0

    @override
    def on_epoch_begin(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self._start_time = time.monotonic()

    @override
    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        duration_s = time.monotonic() - self._start_time
        self._record.add_epoch(self._name, self._phase, epoch + 1, self.params["epochs"], logs or {}, duration_s)


def compute_focal_loss(targets: keras.KerasTensor, probabilities: keras.KerasTensor) -> keras.KerasTensor:
    """Return the cross-entropy (examples,), weighted down for examples that are already classified well.

    Both arguments have shape (examples, classes).
    """
    cross_entropy = keras.losses.categorical_crossentropy(targets, probabilities)
    return ops.power(1 - ops.exp(-cross_entropy), _FOCAL_GAMMA) * cross_entropy


class ClassifierFitter:
    """Fits a two-stage head or the gate to subsets of one set of examples, without copying them.

    The `mask` (examples,) of each method selects the subset.

    Args:
        model: Maps the input of `backbone` to class probabilities.
        name: That of the network in `record`.
        seed: Determines the order of the examples.
        use_focal_loss: Use `compute_focal_loss` instead of the cross-entropy.
    """

    def __init__(
        self,
        model: keras.Model,
        name: str,
        backbone: Backbone,
        examples: Examples,
        *,
        record: TrainingRecord,
        seed: int,
        batch_size: int,
        use_focal_loss: bool = False,
    ) -> None:
        self._model, self._name, self._backbone, self._examples = model, name, backbone, examples
        self._record, self._batch_size, self._phase = record, batch_size, 0
        self._rng = np.random.default_rng(seed)
        loss = compute_focal_loss if use_focal_loss else "categorical_crossentropy"
        model.compile(optimizer=keras.optimizers.Adam(_LEARNING_RATES[backbone]), loss=loss, metrics=["accuracy"])

    def adapt_standardizer(self, mask: np.ndarray) -> None:
        """Set the input's mean and variance before the first fit. The variance also scales the training noise."""
        for layer in self._model.layers:
            if layer.name == "standardise":
                inputs = self._build_inputs(self._rng.permutation(np.flatnonzero(mask))[:_STANDARDIZER_SAMPLE_SIZE])
                values = inputs.reshape(-1, inputs.shape[-1])
                layer.set_weights([values.mean(axis=0), values.var(axis=0)])

    def fit_examples(
        self, mask: np.ndarray, targets: np.ndarray, epochs: int, validation_mask: np.ndarray | None = None
    ) -> None:
        """Train on the selected examples, as the next phase. `targets` is (examples, classes) probabilities."""
        self._phase += 1
        rows = np.flatnonzero(mask)
        epoch_size = len(rows) if self._backbone in ("compact", "sequence") else min(len(rows), _IMAGES_PER_EPOCH)
        step_count = max(math.ceil(epoch_size / self._batch_size), _MIN_STEPS_PER_EPOCH)
        # `keras.Model.fit` with a `PyDataset` gives the same weights, but takes about 15% longer for a compact head.
        for epoch in range(epochs):
            start_time = time.monotonic()
            if self._backbone != "paper":
                # A linear decay over the second half makes the result depend less on the last batches.
                self._model.optimizer.learning_rate = _LEARNING_RATES[self._backbone] * min(2 * (1 - epoch / epochs), 1)
            # The permutation wraps around, because a last batch of another size would be traced again.
            batches = np.resize(self._rng.permutation(rows), (step_count, self._batch_size))
            logs = [
                self._model.train_on_batch(self._build_inputs(batch), targets[batch], return_dict=True)
                for batch in batches
            ]
            metrics = {name: float(np.mean([log[name] for log in logs])) for name in logs[0]}
            if validation_mask is not None and validation_mask.any():
                metrics |= self._validate_examples(validation_mask, targets)
            self._record.add_epoch(self._name, self._phase, epoch + 1, epochs, metrics, time.monotonic() - start_time)

    def predict_probabilities(self, mask: np.ndarray) -> np.ndarray:
        """Return the class probabilities (selected examples, classes)."""
        rows = np.flatnonzero(mask)
        return run_in_batches(
            lambda batch: self._predict_batch(self._build_inputs(rows[batch])), len(rows), self._batch_size
        )

    def _predict_batch(self, inputs: np.ndarray) -> np.ndarray:
        """Pad to the batch size, because a batch of another size would be traced again."""
        return self._model.predict_on_batch(repeat_to_length(inputs, self._batch_size))[: len(inputs)]

    def _validate_examples(self, mask: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        probabilities = self.predict_probabilities(mask)
        loss = self._model.compute_loss(y=targets[mask], y_pred=probabilities, training=False)
        is_correct = probabilities.argmax(axis=1) == targets[mask].argmax(axis=1)
        return {"val_loss": float(loss), "val_accuracy": float(is_correct.mean())}

    def _build_inputs(self, rows: np.ndarray) -> np.ndarray:
        spectrograms = self._examples.spectrograms[rows if self._backbone != "compact" else slice(0)]
        return build_head_inputs(self._backbone, spectrograms, self._examples.descriptors[rows])
