import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import f1_score, roc_auc_score

from humscope.evaluation.statistics import (
    bootstrap_groups,
    compute_calibration_error,
    compute_class_metrics,
    compute_proportion_interval,
    compute_roc,
    compute_wilson_interval,
    fit_temperature,
)
from humscope.kinds.probabilities import compute_softmax

SCORE_LISTS = st.lists(st.integers(0, 5), min_size=1)


@pytest.mark.filterwarnings("error")
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from(["a", "b", "d", None])), min_size=1))
def test_macro_f1_covers_the_true_classes_only(pairs):
    true_labels, predicted_labels = zip(*pairs, strict=True)
    metrics = compute_class_metrics(true_labels, predicted_labels, "abc")
    expected = f1_score(true_labels, list(map(str, predicted_labels)), labels=sorted(set(true_labels)), average="macro")
    assert metrics["macro_f1"]["value"] == pytest.approx(expected)
    hit_count = sum(true == predicted for true, predicted in pairs)
    assert metrics["accuracy"]["hits"] == hit_count == np.trace(metrics["confusion"]["counts"])


def test_macro_f1_interval_equals_bootstrap_of_scikit_learn():
    rng = np.random.default_rng(0)
    true_labels, groups = rng.choice(list("abc"), 200), rng.integers(10, size=200).tolist()
    predicted_labels = np.where(rng.random(200) < 0.7, true_labels, rng.choice(list("abcd"), 200))

    def compute_macro_f1(indices):
        return f1_score(true_labels[indices], predicted_labels[indices], labels=list("abc"), average="macro")

    metrics = compute_class_metrics(true_labels.tolist(), predicted_labels.tolist(), "abc", groups)
    assert metrics["macro_f1"]["interval"] == pytest.approx(bootstrap_groups(compute_macro_f1, groups))


@given(SCORE_LISTS, SCORE_LISTS)
def test_auc_with_ties_equals_scikit_learn(healthy_scores, faulty_scores):
    scores, is_faulty = healthy_scores + faulty_scores, [False] * len(healthy_scores) + [True] * len(faulty_scores)
    assert compute_roc(scores, is_faulty)["auc"]["value"] == pytest.approx(roc_auc_score(is_faulty, scores))


@given(st.integers(0, 50), st.integers(1, 50))
def test_interval_of_ungrouped_clips_equals_scipy_wilson_interval(hit_count, miss_count):
    clip_count = hit_count + miss_count
    expected = pytest.approx(tuple(binomtest(hit_count, clip_count).proportion_ci(method="wilson")), abs=1e-6)
    assert compute_wilson_interval(hit_count, clip_count) == expected
    assert compute_proportion_interval([True] * hit_count + [False] * miss_count, [None] * clip_count) == expected


def test_identical_outcomes_count_once_per_group():
    interval = compute_proportion_interval([True] * 90, ["a", "b", "c"] * 30)
    assert interval == pytest.approx(compute_wilson_interval(3, 3))


def test_single_miss_barely_raises_the_lower_bound_of_few_groups():
    groups = list("abcdef") * 20
    low_with_miss, _ = compute_proportion_interval([False] + [True] * 119, groups)
    low_without_miss, _ = compute_proportion_interval([True] * 120, groups)
    assert low_with_miss < low_without_miss + 0.1


def test_grouped_interval_keeps_its_coverage_when_groups_differ():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(6), 25)
    trials = [rng.random(150) < rng.beta(1.6, 0.4, 6)[groups] for _ in range(300)]

    def compute_coverage(intervals):
        return np.mean([low <= 0.8 <= high for low, high in intervals])

    assert compute_coverage(compute_proportion_interval(hits, groups) for hits in trials) >= 0.9
    assert compute_coverage(compute_wilson_interval(hits.sum(), 150) for hits in trials) < 0.6


def test_auc_of_two_groups_has_no_interval():
    scores, is_positive = np.arange(40) % 7, np.arange(40) % 2
    assert compute_roc(scores, is_positive, ["a"] * 20 + ["b"] * 20)["auc"]["interval"] is None
    low, high = compute_roc(scores, is_positive, [None] * 40)["auc"]["interval"]
    assert low < 0.4 < 0.6 < high


def test_bootstrap_resamples_complete_groups():
    values = np.repeat([0.0, 1.0], 50)

    def compute_mean(indices):
        return values[indices].mean()

    assert bootstrap_groups(compute_mean, values) == (0, 1)
    assert bootstrap_groups(compute_mean, [None] * 100) == pytest.approx((0.4, 0.6), abs=0.02)
    assert bootstrap_groups(len, ["a"] * 100) is None


@pytest.mark.parametrize("temperature", [0.5, 3.0])
def test_fit_recovers_the_generating_temperature(temperature):
    rng = np.random.default_rng(0)
    logits = 1.5 * rng.standard_normal((3000, 3))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    assert fit_temperature(logits * temperature, labels) == pytest.approx(temperature, rel=0.1)


@pytest.mark.parametrize("clip_count", [2, 8, 48])
def test_confidence_is_limited_by_the_clip_count(clip_count):
    logits = np.tile([8.0, 0.0], (clip_count, 1))
    confidence = compute_softmax(logits, fit_temperature(logits, [0] * clip_count)).max()
    assert confidence == pytest.approx((clip_count + 1) / (clip_count + 2), abs=0.005)


def test_temperature_without_clips_is_one():
    assert fit_temperature(np.empty((0, 2)), []) == 1


def test_calibration_error_matches_manual_calculation():
    assert compute_calibration_error([1, 1, 1, 0.55], [True, True, False, True]) == pytest.approx((1 + 0.45) / 4)
