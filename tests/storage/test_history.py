from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from helpers.audio import RATE
from helpers.monitor import add_monitor_event
from humscope.core.results import Finding, ModelRef, Result, WindowScore
from humscope.storage.history import EntryDetails, Feedback, History

PUMP, FAN = ModelRef("pump", "aaaa", 3), ModelRef("fan", "../../b", 1)
RESULT = Result(verdict="abnormal", reason="Knocks.", score=2.5, model=PUMP)
DAY_S = 86_400


@pytest.fixture
def history(home_directory):
    with History() as history:
        yield history


def add_reading(history, score, time_s, machine="pump"):
    verdict = "abnormal" if score > 1 else "normal"
    return add_monitor_event(
        history, "reading", PUMP, recorded_time=time_s, name=machine, verdict=verdict, score=score, threshold=1.0
    )


def test_check_round_trips_without_its_timeline(history, home_directory):
    file = "'); DROP TABLE entries; \udcff.wav"
    findings = [Finding("knocking", 100.0, 900.0, 12.0, 0.0, 4.0, "knocks", 3.0, ["Check the bearing."])]
    result = replace(RESULT, file=file, duration_s=4.0, findings=findings, timeline=[WindowScore(0, 4, 2.5)])
    history.add_check(result, machine="cellar", recorded_time=9, batch_index=2)
    (entry,) = history.list_entries(PUMP.id)
    assert (entry.event, entry.time, entry.revision, entry.score) == ("check", 9, 3, 2.5)
    assert (entry.machine, entry.batch_index, entry.feedback) == ("cellar", 2, None)
    assert entry.details == EntryDetails(reason="Knocks.", file=file, duration_s=4.0, findings=findings)
    stored_bytes = b"".join(path.read_bytes() for path in home_directory.glob("history*"))
    assert b"findings" in stored_bytes
    assert b"timeline" not in stored_bytes


def test_check_without_a_model_is_rejected(history):
    with pytest.raises(ValueError, match=r"result\.model"):
        history.add_check(replace(RESULT, model=None))


@pytest.mark.parametrize(
    "feedback", [Feedback(None, 4), Feedback(None, None), Feedback("false alarm", 4), Feedback("belt (revision 9)", 4)]
)
def test_feedback_round_trips_and_can_be_removed(history, feedback):
    entry_id = history.add_check(RESULT)
    history.set_feedback(entry_id, feedback)
    assert history.get_entry(entry_id).feedback == feedback
    history.set_feedback(entry_id, None)
    assert history.get_entry(entry_id).feedback is None


def test_entries_are_listed_newest_first_up_to_the_limit(history):
    entry_ids = [add_reading(history, 0.5, time_s) for time_s in range(201)][::-1]
    assert history.list_entries(PUMP.id) == []
    assert [entry.id for entry in history.list_entries(PUMP.id, events=["reading"])] == entry_ids[:200]
    assert [entry.id for entry in history.list_entries(PUMP.id, events=["reading"], limit=None)] == entry_ids


def test_trend_is_bounded_and_preserves_the_maximum(history):
    for time_s in range(1000):
        add_reading(history, 9.0 if time_s == 501 else 0.5, time_s)
    points = history.get_trend(PUMP.id, max_points=40)
    assert len(points) == 40
    assert sum(point.count for point in points) == 1000
    assert [(point.highest, point.abnormal) for point in points if point.abnormal] == [(9.0, 1)]
    assert [point.time for point in history.get_trend(PUMP.id, since=997)] == [997, 998, 999]
    assert history.get_trend(PUMP.id, machine="other") == history.get_trend("unknown") == []


def test_trend_has_no_score_for_unrecognized_audio(history):
    for time_s, cause in enumerate(["no_machine", "unfamiliar", "uncertain"]):
        history.add_check(replace(RESULT, verdict="cannot_judge", cause=cause, score=0.5), recorded_time=time_s)
    assert [point.score for point in history.get_trend(PUMP.id)] == [None, None, 0.5]


def test_deletion_removes_entries_audio_and_alerts_of_one_model(history):
    alarm_ids = {model: add_monitor_event(history, "alarm", model, sink_keys=["webhook"]) for model in (PUMP, FAN)}
    paths = {
        model: history.audio.write_samples(model.id, alarm_ids[model], np.zeros(RATE), RATE) for model in alarm_ids
    }
    assert {path.resolve().parent.parent for path in paths.values()} == {history.audio.directory}
    history.delete_model_history(FAN.id)
    assert [alert["id"] for alert in history.outbox.list_pending("webhook")] == [alarm_ids[PUMP]]
    assert (paths[PUMP].exists(), paths[FAN].exists(), history.list_entries(FAN.id)) == (True, False, [])


def test_cursors_are_separate_per_machine_and_directory(history):
    for position_ns in (1, 2):
        history.cursors.set_position("pump", Path("left"), position_ns)
    assert history.cursors.get_position("pump", Path("left")) == 2
    assert history.cursors.get_position("fan", Path("left")) is None
    assert history.cursors.get_position("pump", Path("right")) is None


def test_thinning_affects_only_old_readings(history):
    for time_s in (0, 10, 20, 600, 610, 9 * DAY_S, 9 * DAY_S + 10):
        add_reading(history, 0.5, time_s)
    add_reading(history, 0.5, 30, machine="spare")
    add_monitor_event(history, "alarm", PUMP, recorded_time=15)
    history.thin_readings(now=10 * DAY_S)
    assert [point.time for point in history.get_trend(PUMP.id)] == [0, 30, 600, 9 * DAY_S, 9 * DAY_S + 10]
    assert [entry.event for entry in history.list_entries(PUMP.id)] == ["alarm"]
    assert history.list_monitored_names(PUMP.id) == ["pump", "spare"]


def test_concurrent_connections_create_and_fill_one_file(home_directory):
    def add_readings(_):
        with History() as history:
            return [add_reading(history, 0.5, time_s) for time_s in range(20)]

    with ThreadPoolExecutor(8) as pool:
        assert len({entry_id for entry_ids in pool.map(add_readings, range(8)) for entry_id in entry_ids}) == 160
