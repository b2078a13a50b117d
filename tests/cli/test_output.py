"""The text that `humscope check` prints for a result."""

import pytest

from helpers.results import build_result
from humscope.cli.output import format_result


def test_strongest_intervals_and_the_analyzed_duration_are_printed():
    lines = format_result(build_result("normal", [9, 4, 8, 7, 6, 5], analyzed_s=25)).splitlines()
    assert lines[2:5] == [
        "  6 passing sounds, of which the strongest 5:",
        "    from 0 s to 5 s, score 9",
        "    from 10 s to 15 s, score 8",
    ]
    assert lines[8:] == ["  score 9, threshold 3; 30.0 s at -30.0 dBFS; 25.0 s analysed; model pump"]


@pytest.mark.parametrize(("cause", "has_score"), [("no_machine", False), ("unfamiliar", False), ("uncertain", True)])
def test_score_of_unrecognized_audio_is_not_printed(cause, has_score):
    assert ("score" in format_result(build_result("cannot_judge", [1], cause=cause))) == has_score
