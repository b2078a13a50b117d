"""The decision layer on synthetic levels, independent of any model."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from humscope.core.results import WindowEvidence
from humscope.kinds.decision import decide_verdict
from humscope.kinds.evidence import ScoreScale

SCALE = ScoreScale(0.0, 1.0)
LEVELS = st.floats(-2, 20).filter(lambda level: abs(level - 1) > 1e-3)


@pytest.fixture
def skip_bisection(monkeypatch):
    """Skip the search for the recording's score, which takes most of the time and does not affect the verdict."""
    monkeypatch.setattr("humscope.kinds.decision._BISECTION_STEPS", 0)


def build_windows(levels, hop_s=10, **fields):
    return [WindowEvidence(hop_s * index, hop_s * index + 10, level, **fields) for index, level in enumerate(levels)]


def decide_levels(levels, hop_s=10, scale=SCALE):
    return decide_verdict(build_windows(levels, hop_s), scale).result


@given(st.sampled_from(["identity", "log", "logit"]), st.floats(0.001, 0.999))
def test_a_single_window_keeps_its_score(link, score):
    scale = ScoreScale(0.05, 0.6, link)
    result = decide_levels([scale.to_level(score)], scale=scale)
    assert result.score == pytest.approx(score, abs=1e-6)
    assert result.verdict == ("abnormal" if score > 0.6 else "normal")


@given(LEVELS)
def test_a_clip_just_longer_than_a_window_scores_as_that_window(level):
    assert decide_levels([level, level], hop_s=0.2).score == pytest.approx(level, abs=0.01)


@pytest.mark.parametrize(("level", "expected"), [(0.7, "ok"), (0.8, "warning"), (1.1, "alarm"), (2.1, "critical")])
@pytest.mark.parametrize("window_count", [1, 360])
def test_severity_grades_a_steady_level(level, window_count, expected):
    assert decide_levels([level] * window_count).severity == expected
    assert decide_verdict(build_windows([level] * window_count, cause="unfamiliar"), SCALE).result.severity is None


@given(st.lists(LEVELS, min_size=1, max_size=60), st.sampled_from([2.5, 5, 10]))
def test_the_score_agrees_with_the_verdict_and_every_flagged_window_is_listed(levels, hop_s):
    result = decide_levels(levels, hop_s)
    assert (result.score > result.threshold) == (result.verdict == "abnormal")
    assert result.analyzed_s == hop_s * (len(levels) - 1) + 10
    intervals = result.abnormal_intervals
    assert all(first.end_s < second.start_s for first, second in pairwise(intervals))
    for window in build_windows(levels, hop_s):
        center_s = window.start_s + 5
        assert window.level <= 1 or any(interval.start_s <= center_s <= interval.end_s for interval in intervals)


@given(st.lists(LEVELS, min_size=1, max_size=40), st.integers(0, 39), st.floats(0, 5))
def test_raising_a_window_never_makes_a_recording_normal(levels, index, increase):
    raised_levels = list(levels)
    raised_levels[index % len(levels)] += increase
    assert (decide_levels(levels, 5).verdict, decide_levels(raised_levels, 5).verdict) != ("abnormal", "normal")


@given(st.floats(-1, 1), st.integers(1, 3000))
def test_audio_below_the_threshold_is_normal_at_any_duration(level, window_count):
    assert decide_levels([level] * window_count).verdict == "normal"


@given(st.integers(0, 357), st.floats(1.01, 5), st.integers(0, 99))
def test_30_s_in_an_hour_is_abnormal_and_located(start_index, fault_level, seed):
    levels = np.random.default_rng(seed).uniform(-0.4, 0.9, 360)
    levels[start_index : start_index + 3] = fault_level
    result = decide_levels(levels)
    assert result.verdict == "abnormal"
    assert [(interval.start_s, interval.end_s) for interval in result.abnormal_intervals] == [
        (10 * start_index, 10 * start_index + 30)
    ]


@given(st.floats(1.01, 5), st.integers(1, 6))
def test_a_fault_for_a_third_of_the_time_is_abnormal(fault_level, run_length):
    assert decide_levels(([fault_level] * run_length + [0] * 2 * run_length) * 30).verdict == "abnormal"


@pytest.mark.parametrize("false_alarms", [0.005, 0.02, 0.1, 0.3])
@pytest.mark.parametrize("window_count", [12, 60, 360])
def test_long_recordings_keep_the_false_alarm_rate(false_alarms, window_count):
    """As in a profile, the threshold is the quantile of Student's t for a fraction of the rate."""
    scale = ScoreScale(0.0, stats.t.ppf(1 - 0.3 * false_alarms, 12), false_alarms=false_alarms)
    scores = np.random.default_rng(window_count).standard_t(12, (150, window_count))
    verdicts = [decide_levels(row / scale.threshold, scale=scale).verdict for row in scores]
    assert verdicts.count("abnormal") <= stats.binom.ppf(0.95, len(verdicts), false_alarms)


@pytest.mark.usefixtures("skip_bisection")
@pytest.mark.parametrize("false_alarms", [0.02, 0.05])
@pytest.mark.parametrize("window_count", [1, 2, 3, 6, 12, 60])
def test_heavy_tailed_scores_keep_the_false_alarm_rate(false_alarms, window_count):
    scale = ScoreScale(0.0, stats.t.ppf(1 - false_alarms, 3), false_alarms=false_alarms)
    scores = np.random.default_rng(window_count).standard_t(3, (1500, window_count))
    verdicts = [decide_levels(row / scale.threshold, scale=scale).verdict for row in scores]
    assert verdicts.count("abnormal") < 1.5 * false_alarms * len(verdicts)


@pytest.mark.usefixtures("skip_bisection")
@pytest.mark.parametrize("window_count", [2, 5, 25, 125, 360, 3000])
def test_a_threshold_at_the_quantile_of_the_rate_keeps_it_at_any_duration(window_count):
    """As in ATA-MSTF, the scale is logarithmic from the median, and each window exceeds the threshold at the rate."""
    scale = ScoreScale(0.5, 0.95, "log", false_alarms=0.05)
    scores = np.random.default_rng(0).random((300, window_count)).tolist()
    verdicts = [decide_levels(map(scale.to_level, row), scale=scale).verdict for row in scores]
    assert verdicts.count("abnormal") <= 0.05 * len(verdicts)


@pytest.mark.parametrize(
    ("event_levels", "expected"),
    [([1.05], "normal"), ([1.3, 1.7, 1.3], "cannot_judge"), ([1.3, 2.6, 1.3], "abnormal"), ([1.1] * 5, "abnormal")],
)
def test_an_event_that_a_healthy_outlier_could_explain_is_uncertain(event_levels, expected):
    levels = [0.2] * 23
    levels[8 : 8 + len(event_levels)] = event_levels
    decision = decide_verdict(build_windows(levels, hop_s=5), SCALE)
    assert (decision.result.verdict, len(decision.result.abnormal_intervals)) == (expected, 1)
    assert ("from 40 s to 60 s stands out" in (decision.doubt_reason or "")) == (expected == "cannot_judge")


@pytest.mark.parametrize(("outlier_spread", "expected"), [(1, "cannot_judge"), (1 / 3, "abnormal")])
def test_a_model_with_smaller_outliers_reports_a_weaker_event(outlier_spread, expected):
    levels = [0.2] * 8 + [1.3, 1.7, 1.3] + [0.2] * 12
    assert decide_levels(levels, 5, ScoreScale(0.0, 1.0, outlier_spread=outlier_spread)).verdict == expected


@pytest.mark.parametrize(("fault_index", "expected"), [(6, "normal"), (14, "abnormal")])
def test_a_window_just_before_a_stop_needs_less_evidence(fault_index, expected):
    levels = [0.2] * 15
    levels[fault_index] = 1.4
    windows = build_windows(levels, 5) + build_windows([0] * 24, 5, cause="no_machine")[16:]
    result = decide_verdict(windows, SCALE).result
    assert (result.verdict, len(result.abnormal_intervals)) == (expected, 1)


@pytest.mark.usefixtures("skip_bisection")
@pytest.mark.parametrize("window_count", [2, 6, 12, 60])
def test_the_outlier_spread_of_a_profile_keeps_the_rate_with_stops(window_count):
    scale = ScoreScale(0.0, stats.t.ppf(1 - 0.3 * 0.02, 12), outlier_spread=1 / 3)
    stop = build_windows([0] * (window_count + 2), cause="no_machine")[window_count:]
    levels = np.random.default_rng(window_count).standard_t(12, (1500, window_count)) / scale.threshold
    verdicts = [decide_verdict(build_windows(row) + stop, scale).result.verdict for row in levels]
    assert verdicts.count("abnormal") <= 0.02 * len(verdicts)


@given(st.floats(1.01, 3), st.integers(1, 30), st.sampled_from([2.5, 5, 10]), st.sampled_from([0.02, 0.3]))
def test_audio_above_the_threshold_throughout_is_abnormal(level, window_count, hop_s, false_alarms):
    scale = ScoreScale(0.0, 1.0, false_alarms=false_alarms)
    assert decide_levels([level] * window_count, hop_s, scale).verdict == "abnormal"


@pytest.mark.parametrize("false_alarms", [0.02, 0.1, 0.3])
def test_a_higher_false_alarm_rate_does_not_hide_a_strong_fault(false_alarms):
    scale = ScoreScale(0.0, stats.t.ppf(1 - 0.3 * false_alarms, 12), false_alarms=false_alarms)
    scores = np.zeros(360)
    scores[100:103] = 6
    assert decide_levels(scores / scale.threshold, scale=scale).verdict == "abnormal"


@pytest.mark.parametrize(
    ("period", "window_count", "expected"), [(6, 360, "normal"), (1, 12, "abnormal"), (1, 1, "cannot_judge")]
)
def test_transients_count_only_if_they_are_in_most_windows(period, window_count, expected):
    windows = build_windows([0.2] * window_count)
    windows[::period] = build_windows([9] * window_count, steady_level=0.2)[::period]
    result = decide_verdict(windows, SCALE).result
    assert result.verdict == expected
    assert result.abnormal_intervals


@pytest.mark.parametrize(("count", "expected_cause"), [(1, None), (4, "unfamiliar")])
def test_inconclusive_audio_is_named_or_withholds_the_verdict(count, expected_cause):
    windows = build_windows([0.2] * 360)
    windows[50 : 50 + count] = build_windows([0.2] * 360, cause="unfamiliar")[50 : 50 + count]
    result = decide_verdict(windows, SCALE).result
    assert result.cause == expected_cause
    assert [(omission.kind, omission.duration_s) for omission in result.omissions] == [("inconclusive", 10)] * (
        count == 1
    )


@pytest.mark.parametrize(("is_recognized", "expected"), [(True, "abnormal"), (False, "normal")])
def test_a_quiet_interval_is_a_fault_only_if_it_resembles_the_machine(is_recognized, expected):
    windows = build_windows([0.2] * 12, level_dbfs=-20)
    windows[6:9] = build_windows([3] * 12, level_dbfs=-35, is_recognized=is_recognized)[6:9]
    result = decide_verdict(windows, SCALE).result
    assert (result.verdict, result.analyzed_s) == (expected, 120 if is_recognized else 90)
