"""The server time of the web UI's actions, relative to `Model.check` alone, on simulated audio."""

import tempfile
from pathlib import Path

import numpy as np
from common import measure_best_time_s, print_markdown_table

import humscope
from humscope.api.checks import check_files
from humscope.core.results import CheckOutcome, Explanation
from humscope.preprocessing.simulator import simulate
from humscope.preprocessing.writing import write_wav
from humscope.report.check_report import explanation_html, write_check_report
from humscope.storage.history import History

RATE = 16_000


def measure_actions(model: humscope.Model, paths: list[Path], directory: Path, repeats: int) -> list[float]:
    """Return the seconds taken by the bare checks, the checks with history, the first evidence, and the report.

    Args:
        model: The model to check with.
        paths: The recordings of one upload.
        directory: Receives the history and the report.
        repeats: The number of runs of each action, of which the fastest counts.
    """
    outcomes: list[CheckOutcome] = []
    explanations: list[Explanation] = []

    def record_checks() -> None:
        outcomes[:] = [check.outcome for check in check_files(model, paths, history=history)]

    def render_evidence() -> None:
        explanations[:] = [model.explain(paths[0])]
        explanation_html(explanations[0])

    def explain_file(name: str) -> Explanation:  # The web UI likewise caches the explanation that it has displayed.
        return explanations[0] if name == outcomes[0].file else model.explain(paths[0])

    actions = (
        lambda: [model.check(path) for path in paths],
        record_checks,
        render_evidence,
        lambda: write_check_report(directory / "report.html", outcomes, explain_file),
    )
    with History(directory) as history:
        return [measure_best_time_s(action, repeats) for action in actions]


def main() -> None:
    clips = [simulate("spin", duration_s=10, rate=RATE, seed=seed) for seed in range(12)]
    models = {"profile": humscope.learn(clips[:9], sample_rate=RATE), "washer": humscope.load()}
    minute_samples = np.concatenate([*clips[9:], *clips[9:11], simulate("spin", "squeal", duration_s=10, rate=RATE)])
    rows = []
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        short_path = write_wav(directory / "short.wav", minute_samples[-2 * RATE :], RATE)
        uploads = {
            "2 s": [short_path],
            "6 min": [write_wav(directory / "long.wav", np.tile(minute_samples, 6), RATE)],
            "1 h": [write_wav(directory / "hour.wav", np.tile(minute_samples, 60), RATE)],
            "100 files of 2 s": [short_path] * 100,
            "1,000 files of 2 s": [short_path] * 1000,
        }
        for name, model in models.items():
            for label, paths in uploads.items():
                check_s, *action_times_s = measure_actions(model, paths, directory, 3 if label == "2 s" else 1)
                cells = [f"{time_s:.2f} s ({time_s / check_s:.1f}×)" for time_s in action_times_s]
                rows.append([name, label, f"{check_s:.3f} s", *cells])
    print_markdown_table(["Model", "Input", "Bare check", "Verdict", "Evidence", "Report"], rows)


if __name__ == "__main__":
    main()
