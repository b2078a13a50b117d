import pytest

from humscope.core.console import Progress
from humscope.ui.job_status import TrainingSummary, summarize_training_metrics
from humscope.ui.rendering import render_macro


@pytest.mark.parametrize(
    ("progress", "expected"),
    [
        (Progress("stage1", 3, 10, "epoch"), "Network “stage1”, epoch 3 of 10"),
        (Progress("Reading <a>", 120, 400), "Reading &lt;a&gt;, 120 of 400"),
        (None, "Getting ready"),
    ],
)
def test_progress_is_worded_by_its_unit(progress, expected):
    assert expected in render_macro("train.html", "render_progress", progress=progress)


def test_nested_metrics_become_rows_and_distinct_notes():
    accuracy = {"value": 0.95, "interval": [0.9, 0.99]}
    metrics = {
        "stage1": {"held_out_clips": 40, "held_out_accuracy": accuracy, "split": "By group."},
        "abnormal": {"held_out_accuracy": None, "split": "By group."},
    }
    expected_rows = {
        "Stage 1: held-out clips": "40",
        "Stage 1: held-out accuracy": "95.0%",
        "Stage 1: held-out accuracy, 95% interval": "90.0% to 99.0%",
    }
    assert summarize_training_metrics(metrics) == TrainingSummary(expected_rows, ["By group."])
