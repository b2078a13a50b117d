"""The HTML report of a check, and the summaries that it shows."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.results import MODEL, TONE, build_explanation, build_result
from humscope.core.errors import AudioError
from humscope.core.results import CheckFailure, WindowScore
from humscope.report.check_report import MAX_EXPLAINED, MAX_LISTED, explanation_html, write_check_report
from humscope.report.summary import get_playback_span, summarize_outcome


@pytest.fixture
def render_report(tmp_path):
    return lambda outcomes, explain=None: write_check_report(tmp_path / "report.html", outcomes, explain).read_text()


def test_report_is_self_contained_and_escapes_every_name(render_report):
    name = "<script>alert(1)</script>"
    finding, model = replace(TONE, text=name, hints=[name]), replace(MODEL, name=name)
    result = build_result(file=name, label=name, probabilities={name: 1.0}, findings=[finding], model=model)
    report = render_report([result, CheckFailure(name, name, model)], lambda _: build_explanation(result))
    assert "<script" not in report
    assert "Abnormal: &lt;script&gt;" in report
    assert {url[:11] for url in re.findall(r'(?:src|href)="([^"]*)"', report)} == {"data:image/"}


def test_large_batch_is_fully_counted_and_listed_by_priority(render_report):
    outcomes = [build_result("normal", [index / 1000], file=f"ok-{index}.wav") for index in range(MAX_LISTED + 200)]
    outcomes += [CheckFailure("broken.wav", "not audio.", MODEL), build_result(scores=[4], file="bad.wav")]
    outcomes += [build_result("cannot_judge", [0], file="uncertain.wav"), build_result(scores=[9], file="worse.wav")]
    explained_files = []

    def explain_missing_file(file):
        explained_files.append(file)
        raise AudioError("no such file.", path=file)

    report = render_report(iter(outcomes), explain_missing_file)
    listed_names = re.findall(r"<td>(\S+)\.wav</td>", report)
    assert listed_names[:5] == ["worse", "bad", "uncertain", "broken", "ok-1199"]
    assert (len(listed_names), len(explained_files)) == (MAX_LISTED, MAX_EXPLAINED)
    assert "1,200 normal" in report


def test_cannot_judge_shows_no_class(render_report):
    result = build_result("cannot_judge", label="gearbox", probabilities={"gearbox": 0.99})
    assert summarize_outcome(result).headline == "Cannot judge"
    assert "gearbox" not in render_report([result], lambda _: build_explanation(result))


def test_report_of_a_single_failure_shows_its_error(render_report):
    report = render_report([CheckFailure("broken.wav", "not audio.", MODEL)])
    assert "Could not be read" in report
    assert "broken.wav: not audio." in report


def test_report_of_an_empty_batch_says_no_recordings(render_report):
    assert "No recordings" in render_report([])


def test_notebook_fragment_has_styles_the_verdict_and_charts():
    html = explanation_html(build_explanation(build_result()))
    assert html.startswith("<style>")
    assert "<h2>Abnormal</h2>" in html
    assert html.count("<img") == 3


def test_strongest_intervals_are_listed_in_order_of_time_with_a_count_of_the_rest(render_report):
    result = build_result(scores=[9, 4, *range(20, 11, -1), 5, 4])
    report = render_report([result], lambda _: build_explanation(result))
    assert re.findall(r"score&nbsp;(\d+)", report) == ["9", *map(str, range(20, 11, -1))]
    assert "And 3 more" in report


@pytest.mark.parametrize(
    ("verdict", "style", "title"),
    [
        ("abnormal", "abnormal", "Abnormal interval"),
        ("normal", "neutral", "Passing sound"),
        ("cannot_judge", "cannot_judge", "Inconclusive interval"),
    ],
)
def test_interval_is_shown_as_a_fault_only_if_the_verdict_is_abnormal(verdict, style, title):
    html = explanation_html(build_explanation(build_result(verdict)))
    assert re.search(rf'class="hs-intervals hs-{style}">\s*<h3>{title}\b', html)
    assert f"</i>{title}</span>" in html


@pytest.mark.parametrize(("analyzed_s", "expected"), [(20, []), (19.99, []), (12.5, ["12.5 s"]), (0, [])])
def test_analyzed_duration_is_shown_if_it_is_a_part_of_the_recording(analyzed_s, expected):
    html = explanation_html(build_explanation(build_result(analyzed_s=analyzed_s)))
    assert re.findall(r"Analysed</dt><dd>(.*?)<", html) == expected


@pytest.mark.parametrize(
    ("interval", "expected"),
    [(WindowScore(0, 5, 20), (0, 6)), (WindowScore(15, 45, 9), (27.5, 37.5)), (WindowScore(50, 55, 4), (49, 55))],
)
def test_playback_span_of_an_interval_is_bounded_and_contains_its_peak(interval, expected):
    assert get_playback_span(build_result(scores=[20, 0, 0, 5, 5, 5, 9, 5, 5, 0, 4]), interval) == expected


@given(st.lists(st.integers(0, 6), min_size=1, max_size=30))
def test_playback_span_contains_the_top_scoring_window(scores):
    result = build_result(scores=scores)
    top_window = result.timeline[np.argmax(scores)]
    start_s, end_s = get_playback_span(result)
    assert 0 <= start_s <= top_window.start_s < top_window.end_s <= end_s <= result.duration_s


def test_a_warning_is_not_shown_as_plainly_normal():
    result = replace(build_result(), verdict="normal", label=None, severity="warning")
    summary = summarize_outcome(result)
    assert (summary.status, summary.headline, summary.next_step[:16]) == ("warning", "Normal", "Check again soon")
