"""The evidence charts and the trend chart."""

from dataclasses import replace

import numpy as np
import pytest

from helpers.results import BANDS_HZ, MODEL, TONE, build_explanation, build_result
from humscope.core.results import HealthyRange, Influence, Result, WindowScore
from humscope.report.evidence_charts import build_evidence_charts, compute_score_steps
from humscope.report.trend_chart import build_trend_chart
from humscope.storage.history import History


def list_chart_titles(result, **fields):
    return [chart.title for chart in build_evidence_charts(build_explanation(result, **fields))]


def test_finding_marker_is_aligned_with_the_ticks():
    chart = build_evidence_charts(build_explanation(build_result(findings=[TONE])))[0]
    (marker,) = chart.markers
    x_percent, y_percent = ({text: position for position, text in ticks} for ticks in (chart.x_ticks, chart.y_ticks))
    assert (marker.left, marker.left + marker.width) == (x_percent["10 s"], x_percent["15 s"]) == (50, 75)
    assert marker.bottom + marker.height / 2 == pytest.approx(y_percent["2 kHz"], abs=0.1)
    assert y_percent["2 kHz"] == pytest.approx(25, abs=0.1)


def test_each_part_of_an_explanation_has_a_chart():
    healthy_range = HealthyRange(BANDS_HZ, np.zeros(160), np.full(160, -3), np.full(160, 3))
    influence = Influence(BANDS_HZ[::20], np.arange(10.5, 15), np.ones((8, 5)))
    assert list_chart_titles(build_result()) == ["Spectrogram", "Score over time", "Spectrum"]
    assert list_chart_titles(build_result(), healthy_range=healthy_range, influence=influence)[2:] == [
        "Spectrum against the healthy range",
        "What drove the decision",
    ]


def test_spectrum_marker_spans_the_excess_that_a_finding_states():
    measured_db = np.where(np.abs(BANDS_HZ - 2000) < 60, 17.0, 0)
    healthy_range = HealthyRange(BANDS_HZ, measured_db, np.full(160, -3), np.full(160, 3))
    result = build_result(findings=[replace(TONE, kind="knocking"), TONE])
    chart = build_evidence_charts(build_explanation(result, healthy_range=healthy_range))[2]
    (marker,) = chart.markers
    y_percent = {text: position for position, text in chart.y_ticks}
    percent_per_db = (y_percent["10 dB"] - y_percent["0 dB"]) / 10
    assert marker.label == "2" and "without a box" in chart.note
    assert marker.height / percent_per_db == pytest.approx(TONE.size_db, abs=0.1)
    assert (marker.bottom - y_percent["0 dB"]) / percent_per_db == pytest.approx(3, abs=0.1)


def test_charts_without_data_are_omitted():
    unscored_result = Result(verdict="cannot_judge", cause="clipped", reason="Clipped.", duration_s=2)
    assert list_chart_titles(unscored_result) == ["Spectrogram", "Spectrum"]
    assert list_chart_titles(replace(unscored_result, cause="silent")) == []


def test_score_line_of_overlapping_windows_advances_and_breaks_only_at_a_gap():
    windows = [(0, 10, 1), (0, 3, 2), (5, 15, 3), (13, 15, 4), (30, 40, 5)]
    times_s, scores = compute_score_steps([WindowScore(*window) for window in windows])
    assert times_s.reshape(-1, 3)[:, :2].tolist() == [[0, 3], [3, 7.5], [7.5, 13], [13, 15], [30, 40]]
    assert scores[::3].tolist() == [2, 1, 3, 4, 5]
    assert times_s[np.isnan(scores)].tolist() == [15, 40]


@pytest.mark.usefixtures("home_directory")
@pytest.mark.parametrize("interval_s", [0, 1, 600, 4 * 3600, 86_400, 9 * 86_400, 200 * 86_400])
def test_trend_has_one_dot_per_check_and_distinct_date_ticks(interval_s):
    with History() as history:
        assert build_trend_chart(history, MODEL.id) is None
        for index, (verdict, score) in enumerate([("normal", 1), ("normal", 2), ("abnormal", 8)]):
            history.add_check(build_result(verdict, [score]), recorded_time=1.7e9 + index * interval_s)
        chart = build_trend_chart(history, MODEL.id)
    assert [dot.bottom for dot in chart.markers] == sorted({dot.bottom for dot in chart.markers})
    assert [dot.color == chart.markers[0].color for dot in chart.markers] == [True, True, False]
    assert 2 <= len({text for _, text in chart.x_ticks}) == len(chart.x_ticks) <= 6
