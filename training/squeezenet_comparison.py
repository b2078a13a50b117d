"""Training and testing of SqueezeNet variants on one split."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.manifold import TSNE
from threadpoolctl import threadpool_limits

from humscope.core.clip import Clip
from humscope.core.config import Variant
from humscope.core.console import track_progress
from humscope.core.errors import DataError
from humscope.evaluation.schemas import ClassificationMetrics, NetworkMetrics, TsneMap, VariantComparison
from humscope.evaluation.statistics import compute_class_metrics, compute_proportion, compute_roc
from humscope.kinds.probabilities import compute_softmax
from humscope.kinds.squeezenet import NETWORK_NAME, SqueezeNetModel, pool_logits
from humscope.storage.model_store import read_meta
from humscope.training.config import SqueezeNetSettings
from humscope.training.fitting import describe_validation_split
from humscope.training.splits import hold_out
from humscope.training.squeezenet import FitResult, predict_logits, train_variant
from humscope.training.squeezenet_data import LabeledWindows, load_textures, prepare_training_data

_TEST_FRACTION = 0.2
# These two bound the time of t-SNE, which runs four times for each variant.
_MAX_TSNE_WINDOWS, _TSNE_ITERATIONS = 600, 500
#: scikit-learn's default. t-SNE needs three times as many points.
_MAX_PERPLEXITY = 30


def compare_variants(
    clips: Sequence[Clip], directory: Path, variants: Sequence[Variant], settings: SqueezeNetSettings, *, force: bool
) -> Iterator[VariantComparison]:
    """Train and test each of `variants`, and yield the partial comparison after each, since training takes long.

    Args:
        clips: A fifth of the labelled clips is held out for testing.
        directory: Each model is saved in a subdirectory, named after its variant.
        settings: Shared by all variants. Its `variant` is ignored.
        force: Allow replacing existing models.

    Raises:
        DataError: If there are too few clips to train or to test.
    """
    train_clips, test_clips = hold_out([clip for clip in clips if clip.role], _TEST_FRACTION, settings.seed)
    data = prepare_training_data(train_clips, seed=settings.seed)
    test_textures = load_textures([clip.path for clip in test_clips], data.texture_settings)
    if not any(map(len, test_textures)):
        raise DataError("There are too few clips to hold some out for a test. Record at least five of each class.")
    test_windows = LabeledWindows.from_clips(test_textures, data.get_labels(test_clips))
    comparison: VariantComparison = {
        "settings": {name: value for name, value in settings.get_hyperparameters().items() if name != "variant"},
        "classes": data.classes,
        "clips": {"train": len(data.clips), "validation": len(data.validation), "test": len(test_clips)},
        "test_clips": [str(clip.path) for clip in test_clips],
        "split": describe_validation_split((train_clips, test_clips)),
        "variants": {},
    }
    for index, variant in enumerate(variants):
        model_directory, gate_directory = directory / variant, directory / variants[0] if index else None
        variant_settings = replace(settings, variant=variant)
        fit = train_variant(data, model_directory, variant_settings, force=force, gate_directory=gate_directory)
        model = SqueezeNetModel.from_directory(model_directory, read_meta(model_directory))
        comparison["variants"][variant] = {
            "trainable_parameters": model.meta["trainable_parameters"],
            "kept_epoch": fit.best_epoch,
            "per_clip": _compute_clip_metrics(model, test_clips),
            **_compute_network_metrics(model, test_clips, test_textures),
            "curves": fit.curves,
            "tsne": _compute_tsne_maps(model, fit, data.get_windows(data.train), test_windows, settings.seed),
        }
        yield comparison


def _compute_clip_metrics(model: SqueezeNetModel, clips: Sequence[Clip]) -> ClassificationMetrics:
    """Run the complete check, including the gate, so that a clip without a label counts as incorrect."""
    labels = []
    for clip in track_progress(clips, "Checking the test clips", len(clips)):
        result = model.check(clip.path)
        labels.append(clip.full_label if (clip.role, result.cause) == ("background", "no_machine") else result.label)
    true_labels, groups = [clip.full_label for clip in clips], [clip.group for clip in clips]
    return compute_class_metrics(true_labels, labels, model.classes, groups)


def _compute_network_metrics(
    model: SqueezeNetModel, clips: Sequence[Clip], textures: Sequence[np.ndarray]
) -> NetworkMetrics:
    scored_clips = [
        (clip, model.compute_window_logits(clip_textures))
        for clip, clip_textures in zip(clips, textures, strict=True)
        if len(clip_textures)
    ]
    windows = [(clip, model.classes[index]) for clip, logits in scored_clips for index in logits.argmax(axis=1)]
    true_labels = np.array([clip.full_label for clip, _ in scored_clips])
    probabilities = compute_softmax(np.stack([pool_logits(logits) for _, logits in scored_clips]), model.temperature)
    is_correct = np.array(model.classes)[probabilities.argmax(axis=1)] == true_labels
    return {
        "per_window": compute_class_metrics(
            [clip.full_label for clip, _ in windows],
            [label for _, label in windows],
            model.classes,
            [clip.group or clip.path for clip, _ in windows],
        ),
        "likeliest_class": compute_proportion(is_correct.tolist(), [clip.group for clip, _ in scored_clips]),
        "roc": {
            name: curve
            for index, name in enumerate(model.classes)
            if (curve := compute_roc(probabilities[:, index], true_labels == name))
        },
    }


def _compute_tsne_maps(
    model: SqueezeNetModel, fit: FitResult, train: LabeledWindows, test: LabeledWindows, seed: int
) -> list[TsneMap]:
    """Embed the logits, as the paper does."""
    network = model.networks[NETWORK_NAME].to_keras()
    stages = [(f"Training set, epoch {epoch}", weights, train) for epoch, weights in fit.snapshots.items()]
    stages.append(("Test set, saved model", network.get_weights(), test))
    maps: list[TsneMap] = []
    for title, weights, windows in track_progress(stages, "t-SNE", len(stages)):
        indices = np.random.default_rng(seed).permutation(len(windows.labels))[:_MAX_TSNE_WINDOWS]
        network.set_weights(weights)
        logits = predict_logits(network, windows.textures[indices])
        perplexity = min(_MAX_PERPLEXITY, len(indices) / 3)
        tsne = TSNE(perplexity=perplexity, max_iter=_TSNE_ITERATIONS, init="random", random_state=seed)
        with threadpool_limits(1):  # With so few points, synchronizing threads costs more than it saves.
            points = tsne.fit_transform(logits).astype(float)
        maps.append({"title": title, "points": points.round(2).tolist(), "labels": windows.labels[indices].tolist()})
    return maps
