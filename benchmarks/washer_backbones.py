"""Train each backbone as Stage 1 of one trial, with the default settings. It takes about three hours of CPU time.

washer_accuracy.py runs any of them under the complete protocol.
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, get_args

import numpy as np
import typer
from common import get_recordings_directory, print_markdown_table
from washer_accuracy import train_model
from washer_trials import RATE, Trial, build_trials

from humscope.core.config import Backbone

TESTS = ("runs", "runs 10 dB", "runs 0 dB")


def measure_backbone(trial: Trial, backbone: Backbone, epochs: int | None, directory: Path) -> list[str]:
    """Retrain Stage 1 of the model in `directory`, and return its table row.

    The predicted class is read from the score, so that the gate has no effect.
    """
    start_time = time.process_time()
    model = train_model(trial, directory, backbone=backbone, epochs=epochs, only="stage1")
    training_s = time.process_time() - start_time
    check_durations_s, accuracies = [], []
    for test in TESTS:
        hits = []
        for case in (case for case in trial.cases if case.test == test):
            samples, start_time = case.read_samples(), time.process_time()
            hits.append((model.check(samples, RATE).score > 0.5) == (case.clip.role == "faulty"))
            check_durations_s.append(time.process_time() - start_time)
        accuracies.append(f"{sum(hits)} of {len(hits)}")
    size_mb = (directory / "stage1.h5").stat().st_size / 1e6
    return [backbone, *accuracies, f"{size_mb:.1f}", f"{training_s:.0f}", f"{1000 * np.median(check_durations_s):.0f}"]


def main(
    backbones: Annotated[list[str] | None, typer.Argument(help="Default: all.")] = None, epochs: int | None = None
) -> None:
    """Print one row for each backbone."""
    trial, rows = build_trials(get_recordings_directory())[1], []
    with tempfile.TemporaryDirectory() as temp_path:
        directory = Path(temp_path, "model")
        train_model(trial, directory, epochs=1)
        for backbone in backbones or get_args(Backbone):
            rows.append(measure_backbone(trial, backbone, epochs, directory))
            print(rows[-1], file=sys.stderr)
    print_markdown_table(["Backbone", *TESTS, "MB", "Training, CPU s", "Check, CPU ms"], rows)


if __name__ == "__main__":
    typer.run(main)
