import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from humscope.kinds.ata_mstf.scoring import (
    Machine,
    calibrate_thresholds,
    compute_threshold,
    count_required_clips,
    load_machines,
    save_machines,
)


@given(st.integers(0, 200), st.sampled_from([0.01, 0.05, 0.1, 0.5]))
def test_threshold_is_the_lowest_that_meets_the_false_alarm_rate(extra_count, false_alarms):
    count = count_required_clips(false_alarms) + extra_count
    # A new score has one of count + 1 equally likely ranks.
    ranks_above = count - compute_threshold(np.arange(count), false_alarms)
    assert ranks_above <= false_alarms * (count + 1) + 1e-9 < ranks_above + 1


@pytest.mark.parametrize("false_alarms", [0.01, 0.05, 0.1])
def test_threshold_is_the_maximum_of_too_few_scores(false_alarms):
    for count in range(1, count_required_clips(false_alarms)):
        assert compute_threshold(np.arange(count), false_alarms) == count - 1


def build_machine(held_scores, training_score):
    scores = np.array(held_scores)
    return Machine(np.eye(2), np.zeros(2), scores, scores, np.array(16_000), np.array(training_score))


def test_pooled_threshold_follows_the_training_score_of_each_stored_machine(tmp_path):
    machines = {"distinct": build_machine([0.02], 0.01), "ambiguous": build_machine([3.0], 1.0)}
    loaded = load_machines(tmp_path, list(machines), save_machines(tmp_path, machines))
    thresholds = calibrate_thresholds(loaded, 0.05)
    assert thresholds["probability"] == pytest.approx({"distinct": 0.03, "ambiguous": 3.0})
    assert thresholds["distance"] == {"distinct": 3.0, "ambiguous": 3.0}


def test_machine_with_enough_held_out_scores_has_its_own_threshold():
    machines = {"sampled": build_machine(np.arange(1.0, 20), 5.0), "other": build_machine([100.0], 1.0)}
    assert calibrate_thresholds(machines, 0.05)["probability"]["sampled"] == 19
