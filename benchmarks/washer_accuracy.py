"""Train and test washer models under the protocol of washer_trials.py.

Each method and seed trains eight models: about 20 minutes for cnn, and hours for the large backbones without a GPU.
"""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Unpack

import numpy as np
import typer
from common import get_recordings_directory, print_markdown_table
from washer_trials import RATE, SIMULATED_FAULTS, Case, Trial, build_trials

import humscope
from humscope.evaluation.statistics import compute_calibration_error, compute_proportion_interval
from humscope.training.config import TrainingOptions
from humscope.training.trainers import train_clips


@dataclass(frozen=True)
class CaseResult:
    """A model's output for one case. `confidence` is Stage 1's, and None without a verdict."""

    case: Case
    verdict: str
    confidence: float | None
    label: str | None

    @property
    def is_correct(self) -> bool:
        return self.verdict == ("abnormal" if self.case.clip.role == "faulty" else "normal")


type Predicate = Callable[[CaseResult], bool]


def build_verdict_predicate(verdict: str) -> Predicate:
    """Return a predicate that is true for results with `verdict`."""
    return lambda result: result.verdict == verdict


#: (test, name, the predicate whose rate is reported)
METRICS: list[tuple[str, str, Predicate]] = [
    *((test, "correct verdict", lambda result: result.is_correct) for test in ("runs", "runs 10 dB", "runs 0 dB")),
    ("runs 0 dB", "wrong verdict", lambda result: not result.is_correct and result.confidence is not None),
    ("runs", "both stages correct", lambda result: result.is_correct and result.label == result.case.clip.label),
    *(
        (test, verdict, build_verdict_predicate(verdict))
        for test in ("new fault", "new fault 10 dB", "home", "cycle")
        for verdict in ("abnormal", "normal")
    ),
    *((f"home {fault}", "normal", build_verdict_predicate("normal")) for fault in SIMULATED_FAULTS),
    *((test, "cannot_judge", build_verdict_predicate("cannot_judge")) for test in ("everyday", "background", "motors")),
]


def train_model(trial: Trial, directory: Path, **options: Unpack[TrainingOptions]) -> humscope.Model:
    """Train a two-stage model on the trial's inputs, replacing any model in `directory`, and load it."""
    options |= {"also_healthy": trial.also_healthy, "not_machine": trial.not_machine}
    train_clips(trial.train, directory, arch="two-stage", force=True, **options)
    return humscope.load(directory)


def run_backbone_trial(trial: Trial, backbone: str, seed: int) -> Iterator[CaseResult]:
    """Train a two-stage model with `backbone`, and yield its result for each case."""
    with tempfile.TemporaryDirectory() as temp_path:
        model = train_model(trial, Path(temp_path, "model"), backbone=backbone, seed=seed)
        for case in trial.cases:
            result = model.check(case.read_samples(), RATE)
            yield CaseResult(case, result.verdict, result.stage1_confidence, result.label)


def run_published_trial(trial: Trial) -> Iterator[CaseResult]:
    """Train the paper's method, and yield its result for each case."""
    from published import PublishedModel, compute_image, read_audio

    model = PublishedModel.from_examples(
        [(compute_image(read_audio(clip.path)), str(clip.parent), clip.label) for clip in trial.train]
    )
    for case in trial.cases:
        parent, confidence, label = model.predict_classes(case.read_samples())
        if "Background" in label:  # The most favorable reading of a method that cannot abstain.
            yield CaseResult(case, "cannot_judge", None, None)
        else:
            yield CaseResult(case, "abnormal" if "Abnormal" in parent else "normal", confidence, label)


def print_report(results_by_method: Mapping[str, Sequence[CaseResult]]) -> None:
    """Print a table with one row per metric and one column per method."""
    columns = results_by_method.values()
    rows = [
        [test, name, *(_format_rate(results, test, predicate) for results in columns)]
        for test, name, predicate in METRICS
    ]
    rows.append(["runs", "Stage-1 ECE", *map(_format_calibration_error, columns)])
    print_markdown_table(["Test", "Metric", *results_by_method], rows)


def _format_rate(results: Sequence[CaseResult], test: str, predicate: Predicate) -> str:
    selected = [result for result in results if result.case.test == test]
    hits = list(map(predicate, selected))
    low, high = compute_proportion_interval(hits, [result.case.group for result in selected])
    return f"{np.mean(hits):.1%} ({100 * low:.0f}-{100 * high:.0f}) of {len(hits)}"


def _format_calibration_error(results: Sequence[CaseResult]) -> str:
    selected = [result for result in results if result.case.test == "runs" and result.confidence]
    confidences = np.array([result.confidence for result in selected])
    return f"{compute_calibration_error(confidences, np.array([result.is_correct for result in selected])):.3f}"


def main(
    methods: Annotated[list[str] | None, typer.Argument(help='Backbones, or "published". Default: cnn.')] = None,
    seeds: Annotated[list[int] | None, typer.Option("--seed", help="Repeatable. Default: 0.")] = None,
) -> None:
    """Print one column for each method and seed. The published method has no seed."""
    protocol = build_trials(get_recordings_directory())
    results_by_method: dict[str, list[CaseResult]] = {}
    for method in methods or ["cnn"]:
        if method == "published":
            results_by_method[method] = [result for trial in protocol for result in run_published_trial(trial)]
            continue
        for seed in seeds or [0]:
            results = [result for trial in protocol for result in run_backbone_trial(trial, method, seed)]
            results_by_method[f"{method}, seed {seed}"] = results
    print_report(results_by_method)


if __name__ == "__main__":
    typer.run(main)
