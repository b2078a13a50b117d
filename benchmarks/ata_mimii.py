"""Compare ATA-MSTF-Net with the DCASE autoencoder and with one profile per machine, on one split of MIMII."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import autoencoder
import numpy as np
import typer
from common import get_recordings_directory, print_markdown_table

from humscope.core.clip import Clip
from humscope.core.config import ATA_SAMPLE_RATE
from humscope.core.console import handle_console_errors
from humscope.core.results import Result
from humscope.evaluation.dcase import compute_dcase_metrics
from humscope.evaluation.predictions import Prediction
from humscope.evaluation.statistics import bootstrap_groups
from humscope.kinds.base import Model, load
from humscope.preprocessing.audio import Recording
from humscope.training.config import AtaPreset
from humscope.training.cross_validation import train_fold_models
from humscope.training.datasets import read_dataset
from humscope.training.trainers import train_clips

MACHINE_TYPES = ("fan", "pump", "slider", "valve")
HEALTHY_CLIPS_PER_FOLD = 3
#: Faulty clips from this number on were not used to tune the small preset.
FIRST_UNTUNED_CLIP = 3


def predict_with_model(model: Model, clips: Sequence[Clip]) -> list[Prediction]:
    """Check each clip. An unreadable one raises `AudioError`."""
    return [Prediction.from_result(clip, model.check(clip.path)) for clip in clips]


def predict_with_autoencoders(train: Sequence[Clip], test: Sequence[Clip]) -> list[Prediction]:
    """Fit one autoencoder per machine type, as in the challenge, and score `test`. It has no threshold."""
    predictions = []
    for machine_type in MACHINE_TYPES:
        type_train, type_test = (
            [clip for clip in clips if clip.columns["machine_type"] == machine_type] for clips in (train, test)
        )
        compute_score = autoencoder.fit_autoencoder(list(map(_read_samples, type_train)), ATA_SAMPLE_RATE)
        for clip in type_test:
            result = Result(verdict="cannot_judge", reason="No threshold.", score=compute_score(_read_samples(clip)))
            predictions.append(Prediction(clip, result))
    return predictions


def _read_samples(clip: Clip) -> np.ndarray:
    return Recording(clip.path, rate=ATA_SAMPLE_RATE).read()


def _compute_machine_aucs(predictions: Sequence[Prediction]) -> np.ndarray:
    return 100 * np.array([machine["auc"] for machine in compute_dcase_metrics(predictions)["machines"].values()])


def _format_mean(machine_values: np.ndarray) -> str:
    """Return the mean with its bootstrap interval over machines."""
    low, high = bootstrap_groups(lambda indices: machine_values[indices].mean(), range(len(machine_values)), draws=5000)
    return f"{machine_values.mean():.1f} ({low:.1f} to {high:.1f})"


def _select_untuned(predictions: Sequence[Prediction]) -> list[Prediction]:
    return [
        prediction
        for prediction in predictions
        if prediction.clip.role == "healthy" or int(prediction.clip.path.stem) >= FIRST_UNTUNED_CLIP
    ]


def _format_flagged_count(predictions: Sequence[Prediction], role: str) -> str:
    verdicts = [prediction.result.verdict for prediction in predictions if prediction.clip.role == role]
    return f"{verdicts.count('abnormal')} of {len(verdicts)}"


def _build_row(name: str, predictions: Sequence[Prediction], baseline: Sequence[Prediction]) -> list[str]:
    metrics, aucs = compute_dcase_metrics(predictions), _compute_machine_aucs(predictions)
    untuned_aucs, untuned_baseline_aucs = map(_compute_machine_aucs, map(_select_untuned, (predictions, baseline)))
    return [
        name,
        _format_mean(aucs),
        *(f"{100 * metrics['average'][metric]:.1f}" for metric in ("pauc", "mauc")),
        " / ".join(f"{100 * metrics['types'][machine_type]['auc']:.0f}" for machine_type in MACHINE_TYPES),
        _format_mean(aucs - _compute_machine_aucs(baseline)),
        _format_mean(untuned_aucs - untuned_baseline_aucs),
        *(
            "" if predictions is baseline else _format_flagged_count(predictions, role)
            for role in ("healthy", "faulty")
        ),
    ]


def main(
    fold: int = 0,
    preset: AtaPreset = "small",
    epochs: int | None = None,
    model_directory: Annotated[Path | None, typer.Option("--keep", help="Save the model here, or reuse it.")] = None,
) -> None:
    """Fold n tests on healthy clips 3n to 3n + 2 of each machine, and on every faulty clip."""
    clips = read_dataset(get_recordings_directory() / "mimii")
    test = [clip for clip in clips if clip.role == "faulty" or int(clip.path.stem) // HEALTHY_CLIPS_PER_FOLD == fold]
    train = [clip for clip in clips if clip not in test]
    with tempfile.TemporaryDirectory() as temp_path:
        directory, distance_directory = model_directory or Path(temp_path, "model"), Path(temp_path, "distance")
        if not directory.exists():
            start_time = time.process_time()
            train_clips(train, directory, arch="ata-mstf", preset=preset, epochs=epochs)
            print(f"Training took {time.process_time() - start_time:.0f} s of CPU.\n")
        train_clips(train, distance_directory, arch="ata-mstf", reuse=str(directory.absolute()), score="distance")
        predictions_by_method = {
            "autoencoder": predict_with_autoencoders(train, test),
            f"ata-mstf {preset}, -ln p": predict_with_model(load(directory), test),
            f"ata-mstf {preset}, distance": predict_with_model(load(distance_directory), test),
            "profiles": [
                prediction
                for profile, machine_clips in train_fold_models([(train, test)], arch="profile")
                for prediction in predict_with_model(profile, machine_clips)
            ],
        }
    baseline = predictions_by_method["autoencoder"]
    header = ["Model", "AUC", "pAUC", "mAUC", " / ".join(MACHINE_TYPES), "AUC gain", "Gain, faults not tuned on"]
    rows = [_build_row(name, predictions, baseline) for name, predictions in predictions_by_method.items()]
    print_markdown_table([*header, "Healthy flagged", "Faulty flagged"], rows)


if __name__ == "__main__":
    with handle_console_errors():
        typer.run(main)
