"""Training of the gate, which separates a classifier's own machines from all other audio."""

from collections.abc import Sequence
from pathlib import Path

import keras
import msgspec
import numpy as np
from keras import ops

from humscope.core.clip import Clip
from humscope.kinds.gate import (
    ALTERED,
    BACKGROUND,
    MACHINE,
    OTHER,
    Gate,
    GateCalibration,
    GateRecord,
    build_gate_network,
    compute_max_tone_db,
    compute_ripple_db,
)
from humscope.kinds.network import save_network
from humscope.training.fine_tuning import copy_weights
from humscope.training.fitting import ClassifierFitter
from humscope.training.record import TrainingRecord
from humscope.training.sampling import (
    ALSO_HEALTHY,
    GATE_TYPES,
    AugmentationType,
    Examples,
    SamplingConfig,
    generate_examples,
    select_front_end,
)

# These constants are empirical, tuned on the washer set (benchmarks/washer_accuracy.py).
_EPOCHS, _BATCH_SIZE = 10, 256
_COVARIANCE_SHRINKAGE = 0.1
#: A limit is this quantile of the clips' medians, plus a margin.
_LIMIT_QUANTILE = 0.99
_TONE_MARGIN_DB, _RIPPLE_MARGIN_DB = 3.0, 0.5
#: In ln(squared distance), so 13% beyond the quantile. A model that was given other healthy machines is meant for
#: unseen ones, and allows 38%.
_DISTANCE_MARGIN, _WIDE_DISTANCE_MARGIN = 0.25, 0.65
#: Smaller, because a whitening of half of the clips already overestimates the distances. Tuned on household washers.
_HALF_DATA_MARGIN = 0.1
#: `train_gate` has no recordings of other sources. With fewer simulated ones, it can take white noise for background.
_NON_MACHINE_WEIGHT = 4


def train_gate(
    directory: Path, train: Sequence[Clip], held_out: Sequence[Clip], *, seed: int, record: TrainingRecord
) -> GateRecord:
    """Train and save the gate of a classifier that does not read mel spectrograms itself.

    Args:
        directory: Receives gate.h5 and gate.tflite.
        train: The classifier's training clips.
        held_out: Its other clips.
    """
    clips = [*train, *held_out]
    config = SamplingConfig(select_front_end(clips), seed, non_machine_weight=_NON_MACHINE_WEIGHT)
    examples = generate_examples(clips, range(len(clips)), config)
    gate, calibration = fit_gate(clips, examples, examples.clip_indices >= len(train), config, record)
    return {**calibration, **save_network(directory, "gate", gate)}


def fit_gate(
    clips: Sequence[Clip],
    examples: Examples,
    is_held_out: np.ndarray,
    config: SamplingConfig,
    record: TrainingRecord,
    source: Gate | None = None,
) -> tuple[keras.Model, GateCalibration]:
    """Fit the gate's classifier and its whitening, and set its limits.

    Args:
        examples: Generated from `clips` with `config`.
        is_held_out: (examples,). The distance limit is measured with a whitening that excludes these examples, so
            that it reflects unseen clips. The final whitening includes them.
        source: The gate whose classifier is fine-tuned.
    """
    clip_labels = np.array([{"background": BACKGROUND, None: OTHER}.get(clip.role, MACHINE) for clip in clips])
    labels = clip_labels[examples.clip_indices]
    labels[examples.types == AugmentationType.ALTERED] = ALTERED
    labels[examples.types == AugmentationType.NON_MACHINE] = OTHER
    is_used = examples.has_type(GATE_TYPES)
    gate = build_gate_network()
    classifier = keras.Model(gate.input, gate.outputs[0])
    fitter = ClassifierFitter(
        classifier, "gate", "compact", examples, record=record, seed=config.seed, batch_size=_BATCH_SIZE
    )
    if source:
        copy_weights(source.network.to_keras(), gate, has_same_classes=True)
    else:
        fitter.adapt_standardizer(is_used)
    fitter.fit_examples(is_used, keras.utils.to_categorical(labels, classifier.output_shape[-1]), _EPOCHS)

    is_machine = is_used & (labels == MACHINE)
    is_plain_machine = is_machine & (examples.types == AugmentationType.PLAIN)

    def compute_distance_limit(is_fitted: np.ndarray, margin: float) -> float:
        _fit_whitening(gate, examples.descriptors[is_fitted])
        distances = ops.convert_to_numpy(gate(examples.descriptors[is_plain_machine])[1])[:, 0]
        return _compute_limit(examples.split_by_clip(distances, is_plain_machine), margin)

    has_other_machines = any(clip.label == ALSO_HEALTHY for clip in clips)
    margin = _WIDE_DISTANCE_MARGIN if has_other_machines else _DISTANCE_MARGIN
    max_distance = compute_distance_limit(is_machine & ~is_held_out, margin)
    if not has_other_machines:
        # A held-out group can be another machine. A limit that admits it also admits healthy machines that the
        # classifier has never heard, and would call abnormal half of the time. Alternate clips measure the known
        # machines alone.
        is_alternate = is_machine & (examples.clip_indices % 2 == 0)
        max_distance = min(max_distance, compute_distance_limit(is_alternate, _HALF_DATA_MARGIN))
    _fit_whitening(gate, examples.descriptors[is_machine])
    calibration: GateCalibration = {"front_end": msgspec.to_builtins(config.front_end), "max_distance": max_distance}
    is_healthy = is_plain_machine & np.array([clip.role == "healthy" for clip in clips])[examples.clip_indices]
    if is_healthy.any():
        tones_db, ripples_db = (
            examples.split_by_clip(compute_statistic(examples.descriptors[is_healthy]), is_healthy)
            for compute_statistic in (compute_max_tone_db, compute_ripple_db)
        )
        calibration["max_tone_db"] = _compute_limit(tones_db, _TONE_MARGIN_DB)
        calibration["max_ripple_db"] = _compute_limit(ripples_db, _RIPPLE_MARGIN_DB)
    return gate, calibration


def _compute_limit(values_by_clip: Sequence[np.ndarray], margin: float) -> float:
    return round(float(np.quantile([np.median(values) for values in values_by_clip], _LIMIT_QUANTILE)) + margin, 4)


def _fit_whitening(gate: keras.Model, descriptors: np.ndarray) -> None:
    layer = gate.get_layer("whiten")
    standardized = ops.convert_to_numpy(gate.get_layer("standardise")(descriptors))
    standardized = standardized[:, -layer.units :].astype(np.float64)
    covariance = np.cov(standardized.T)
    isotropic_term = _COVARIANCE_SHRINKAGE * np.diag(covariance).mean() * np.eye(layer.units)
    whitening = np.linalg.cholesky(np.linalg.inv((1 - _COVARIANCE_SHRINKAGE) * covariance + isotropic_term))
    layer.set_weights([whitening, -standardized.mean(axis=0) @ whitening])
