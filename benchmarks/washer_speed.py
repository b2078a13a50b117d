"""Times humscope beside the published flow (published.py), on the washers. It takes about ten minutes.

washer_speed.py [PART...] runs some of: clip, process, render, train, help.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import published
from common import get_recordings_directory, measure_best_time_s, print_markdown_table
from washer_trials import RATE, build_trials

import humscope
from humscope.core.filesystem import find_files
from humscope.preprocessing.mel_images import render_directory
from humscope.training.trainers import train_clips

#: (operation, published value, humscope value, unit)
type Row = tuple[str, float, float, str]
HUMSCOPE = str(Path(sys.executable).with_name("humscope"))
# Runs in a small intermediate process, because a child's peak memory starts from its parent's.
_MEASURE_SCRIPT = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def run_measured(*command: object, repeats: int = 3) -> tuple[float, float]:
    """Return the shortest duration in seconds, and the peak memory of that run in MB."""
    call = [sys.executable, "-c", _MEASURE_SCRIPT, *map(str, command)]
    runs = [subprocess.check_output(call).split() for _ in range(repeats)]
    return min((float(seconds), float(megabytes)) for seconds, megabytes in runs)


def build_untrained_model() -> published.PublishedModel:
    """Return the published model with random weights, which do not affect its speed."""
    classes = {"stage1": ["abnormal", "normal"], "abnormal": ["a", "b", "c"], "normal": ["a", "b", "c"]}
    return published.PublishedModel(
        {name: published.build_head(len(labels)) for name, labels in classes.items()}, classes
    )


def measure_clip(recordings_directory: Path, _: Path) -> Iterator[Row]:
    baseline, candidate = build_untrained_model(), humscope.load()
    for name, paths in (
        ("65,536 Hz WAV", sorted(recordings_directory.glob("originals/washer*.wav"))),
        ("22,050 Hz FLAC", list(find_files([recordings_directory / "washers"]))[::8]),
    ):
        times_ms = (
            1000 * statistics.mean(measure_best_time_s(lambda: check(path), 5) for path in paths)  # noqa: B023
            for check in (lambda path: baseline.predict_classes(published.read_audio(path)), candidate.check)
        )
        yield f"One clip, {name}, model loaded", *times_ms, "ms"


def measure_process(recordings_directory: Path, temp_path: Path) -> Iterator[Row]:
    build_untrained_model().save_heads(temp_path)
    path = recordings_directory / "originals/washer_00-2_01.wav"
    baseline = run_measured(sys.executable, published.__file__, temp_path, path)
    candidate = run_measured(HUMSCOPE, "check", path)
    yield "`check`, whole process", baseline[0], candidate[0], "s"
    yield "The same, peak memory", baseline[1], candidate[1], "MB"


def measure_rendering(recordings_directory: Path, temp_path: Path) -> Iterator[Row]:
    paths = list(find_files([recordings_directory / "washers"]))

    def render_published() -> None:
        for index, path in enumerate(paths):
            published.render_png(published.read_audio(path), temp_path / f"{index}.png")

    def render_humscope() -> None:
        render_directory(recordings_directory / "washers", temp_path / "humscope")

    # humscope runs once, because a second run would find its workers started.
    yield (
        f"Rendering {len(paths)} clips",
        measure_best_time_s(render_published, 2),
        measure_best_time_s(render_humscope, 1),
        "s",
    )


def measure_training(recordings_directory: Path, temp_path: Path) -> Iterator[Row]:
    """From recordings to saved heads. humscope's time includes its gate and its LiteRT files."""
    trial, start_time = build_trials(recordings_directory)[1], time.perf_counter()
    labelled = [
        (published.compute_image(published.read_audio(clip.path)), str(clip.parent), clip.label) for clip in trial.train
    ]
    baseline = published.PublishedModel.from_examples(labelled)
    baseline.save_heads(temp_path / "published")
    midpoint_time = time.perf_counter()
    train_clips(trial.train, temp_path / "humscope", arch="two-stage")
    yield f"Training on {len(trial.train)} clips", midpoint_time - start_time, time.perf_counter() - midpoint_time, "s"
    candidate, test_cases = humscope.load(temp_path / "humscope"), [case for case in trial.cases if case.test == "runs"]
    baseline_correct = sum(baseline.predict_classes(case.read_samples())[2] == case.clip.label for case in test_cases)
    candidate_correct = sum(candidate.check(case.read_samples(), RATE).label == case.clip.label for case in test_cases)
    yield f"Both stages correct, of {len(test_cases)} held-out clips", baseline_correct, candidate_correct, "clips"


def measure_help(*_: Path) -> Iterator[Row]:
    bare = run_measured(sys.executable, "-c", "import typer", repeats=10)[0]
    yield "`--help`, beside a bare `import typer`", bare, run_measured(HUMSCOPE, "--help", repeats=10)[0], "s"


if __name__ == "__main__":
    parts = {
        "clip": measure_clip,
        "process": measure_process,
        "render": measure_rendering,
        "train": measure_training,
        "help": measure_help,
    }
    rows = []
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as directory:
            for operation, baseline, candidate, unit in parts[part](get_recordings_directory(), Path(directory)):
                rows.append(
                    [operation, f"{baseline:.4g} {unit}", f"{candidate:.3g} {unit}", f"{baseline / candidate:.2f}"]
                )
    print_markdown_table([f"Work, on {os.cpu_count()} cores", "Published", "humscope", "Ratio"], rows)
