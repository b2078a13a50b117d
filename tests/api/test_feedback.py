from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from helpers.audio import RATE, simulate_states, write_states
from helpers.monitor import add_monitor_event
from humscope.api import feedback
from humscope.api.checks import check_files
from humscope.api.feedback import (
    add_recordings,
    find_latest_verdict,
    give_feedback,
    is_false_alarm,
    learn_machine,
    store_flagged_audio,
    undo_change,
    withdraw_feedback,
)
from humscope.api.library import delete_model, list_model_names, open_model, rename_model
from humscope.core.errors import DataError, UsageError
from humscope.core.results import ModelRef, WindowScore
from humscope.kinds.profile.model import Profile
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.writing import write_wav
from humscope.storage.history import Feedback


def test_rejected_learning_leaves_the_library_unchanged(model_name, write_clip, tmp_path):
    with pytest.raises(UsageError, match="already"):
        learn_machine("Pump", [write_clip()])
    with pytest.raises(DataError):
        learn_machine("fan", [write_states(tmp_path / "silence.wav", "silence")])
    assert list_model_names() == ["pump", "washer"]


def test_false_alarm_is_learned_and_can_be_withdrawn(model_name, write_clip, history, record_check):
    check = record_check(model_name, write_clip("squeal"))
    assert check.outcome.verdict == "abnormal"

    give_feedback(model_name, history, check.entry_id, check.path)
    assert history.get_entry(check.entry_id).feedback == Feedback(fault=None, revision=2)
    assert is_false_alarm(find_latest_verdict(model_name, history))
    assert open_model(model_name).check(check.path).verdict == "normal"
    with pytest.raises(UsageError, match="already has feedback"):
        give_feedback(model_name, history, check.entry_id, check.path, fault="belt")

    withdraw_feedback(model_name, history, check.entry_id)
    result = open_model(model_name).check(check.path)
    assert history.get_entry(check.entry_id).feedback is None
    assert (result.verdict, result.score, result.model.revision) == ("abnormal", check.outcome.score, 3)


def test_fault_named_false_alarm_is_not_listed_as_a_false_alarm(model_name, write_clip, history, record_check):
    check = record_check(model_name, write_clip("squeal"))
    give_feedback(model_name, history, check.entry_id, check.path, fault="false alarm")
    entry = find_latest_verdict(model_name, history)
    assert entry.feedback == Feedback(fault="false alarm", revision=2)
    assert not is_false_alarm(entry)


def test_feedback_follows_a_rename_and_undoing_it_clears_the_entry(model_name, write_clip, history, record_check):
    check = record_check(model_name, write_clip("bearing"))
    new_name = rename_model(model_name, "Pump 3")
    give_feedback(model_name, history, check.entry_id, check.path, fault="worn bearing")
    assert open_model(new_name).check(write_clip("bearing", 1)).label == "worn bearing"

    (change,) = open_model(new_name).list_undoable_changes()
    undo_change(new_name, change["revision"], history)
    assert history.get_entry(check.entry_id).feedback is None
    assert open_model(new_name).list_undoable_changes() == []
    assert open_model(new_name).check(write_clip("bearing", 1)).label is None


def test_feedback_changes_only_the_checked_copy(model_name, copy_name, write_clip, history, record_check):
    assert open_model(model_name).id == open_model(copy_name).id
    check = record_check(copy_name, write_clip("squeal"))
    give_feedback(copy_name, history, check.entry_id, check.path, fault="belt")
    assert (open_model(model_name).faults, open_model(copy_name).faults) == ([], ["belt"])

    add_recordings(model_name, [write_clip(None, 20)])
    with pytest.raises(UsageError, match="does not hold this feedback"):
        withdraw_feedback(model_name, history, check.entry_id)
    withdraw_feedback(copy_name, history, check.entry_id)
    assert open_model(copy_name).faults == []
    assert [change["revision"] for change in open_model(model_name).list_undoable_changes()] == [2]


def test_feedback_follows_the_renames_of_a_copy(model_name, copy_name, write_clip, history, record_check):
    check = record_check(copy_name, write_clip("squeal"))
    new_name = copy_name
    for name in ("spare", copy_name, "spare", "spare 2"):
        new_name = rename_model(new_name, name)
    give_feedback(copy_name, history, check.entry_id, check.path)
    assert (open_model(model_name).revision, open_model(new_name).revision) == (1, 2)


def test_feedback_for_a_deleted_copy_is_rejected(model_name, copy_name, write_clip, history, record_check):
    check = record_check(copy_name, write_clip("squeal"))
    delete_model(copy_name, history)
    with pytest.raises(UsageError, match='"pump copy" is no longer in the library'):
        give_feedback(copy_name, history, check.entry_id, check.path)
    assert open_model(model_name).revision == 1


def test_undo_clears_only_the_feedback_of_its_model_and_revision(model_name, write_clip, history, record_check):
    checks = [record_check(model_name, write_clip("squeal", seed)) for seed in range(2)]
    for check in checks:
        give_feedback(model_name, history, check.entry_id, check.path, fault="belt")
    other_id = history.add_check(replace(checks[0].outcome, model=ModelRef("fan", "another id", 1)))
    history.set_feedback(other_id, Feedback("belt", 2))
    undo_change(model_name, 2, history)
    assert [history.get_entry(check.entry_id).feedback for check in checks] == [None, Feedback("belt", 3)]
    assert history.get_entry(other_id).feedback == Feedback("belt", 2)


def test_undo_retains_the_feedback_of_another_copy(model_name, copy_name, write_clip, history, record_check):
    entry_ids = []
    for name, fault in ((model_name, "bearing"), (copy_name, "squeal")):
        check = record_check(name, write_clip(fault))
        give_feedback(name, history, check.entry_id, check.path, fault=fault)
        entry_ids.append(check.entry_id)
    with pytest.raises(UsageError, match="does not hold this feedback"):
        withdraw_feedback(model_name, history, entry_ids[1])
    undo_change(model_name, 2, history)
    assert [history.get_entry(entry_id).feedback for entry_id in entry_ids] == [None, Feedback("squeal", 2)]


def test_withdrawal_retains_equal_feedback_of_another_copy(model_name, copy_name, write_clip, history, record_check):
    checks = {name: record_check(name, write_clip("squeal")) for name in (model_name, copy_name)}
    for name, check in checks.items():
        give_feedback(name, history, check.entry_id, check.path)
    withdraw_feedback(model_name, history, checks[model_name].entry_id)
    assert [history.get_entry(check.entry_id).feedback for check in checks.values()] == [None, Feedback(None, 2)]


def test_only_the_flagged_span_of_a_long_recording_is_taught(model_name, history, record_check, tmp_path):
    path = write_states(tmp_path / "long.wav", "ok", "ok", "ok", "fault", "ok", "ok", seed=20)
    model, check = open_model(model_name), record_check(model_name, path)
    store_flagged_audio(history, model, [check])
    assert 10 <= len(Recording(history.audio.get_path(model.id, check.entry_id)).read()) / RATE <= 20
    give_feedback(model_name, history, check.entry_id, check.path, fault="belt")
    assert 10 <= open_model(model_name).list_undoable_changes()[-1]["seconds"] <= 20


def test_stop_after_a_fault_is_not_taught(model_name, history, record_check, tmp_path):
    samples = np.concatenate([simulate_states("fault", "fault"), simulate_states("room", "room") / 10])
    check = record_check(model_name, write_wav(tmp_path / "trip.wav", samples, RATE))
    give_feedback(model_name, history, check.entry_id, check.path, fault="belt")
    assert 15 <= open_model(model_name).list_undoable_changes()[-1]["seconds"] <= 25


@pytest.mark.parametrize(
    ("verdict", "score", "fault", "expected_s"),
    [("abnormal", 8, "belt", 10), ("abnormal", 8, None, 30), ("normal", 2, "belt", 30)],
)
def test_interval_below_the_score_is_not_taught_as_a_fault(
    model_name, history, record_check, tmp_path, monkeypatch, verdict, score, fault, expected_s
):
    check = record_check(model_name, write_states(tmp_path / "long.wav", "ok", "ok", "ok", "fault", "ok", seed=20))
    intervals = [WindowScore(0, 20, 4), WindowScore(30, 40, 9)]
    result = replace(check.outcome, verdict=verdict, score=score, abnormal_intervals=intervals)
    monkeypatch.setattr(Profile, "check", lambda *_: result)
    give_feedback(model_name, history, check.entry_id, check.path, fault=fault)
    assert open_model(model_name).list_undoable_changes()[-1]["seconds"] == expected_s


def test_only_recent_abnormal_checks_retain_teachable_audio(model_name, write_clip, history, record_check, monkeypatch):
    monkeypatch.setattr(feedback, "MAX_STORED_CHECKS", 1)
    model = open_model(model_name)
    alarm_path = history.audio.write_samples(
        model.id, add_monitor_event(history, "alarm", model.ref), np.zeros(RATE), RATE
    )
    checks = [record_check(model_name, write_clip(fault, 20)) for fault in ("bearing", "squeal", None)]
    for check in checks:
        store_flagged_audio(history, model, [check])
    squeal_path = history.audio.get_path(model.id, checks[1].entry_id)
    assert set(squeal_path.parent.iterdir()) == {alarm_path, squeal_path}
    give_feedback(model_name, history, checks[1].entry_id, squeal_path, fault="belt")
    assert open_model(model_name).check(checks[1].path).label == "belt"


def test_latest_verdict_of_a_batch_is_its_highest_priority(model_name, write_clip, history, record_check):
    list(check_files(open_model(model_name), [write_clip("squeal"), write_clip(None, 20)], history=history))
    assert find_latest_verdict(model_name, history).verdict == "abnormal"
    record_check(model_name, write_clip(None, 20))
    assert find_latest_verdict(model_name, history).verdict == "normal"


def test_concurrent_changes_to_a_profile_are_both_saved(model_name, write_clip):
    paths_by_fault = {"belt": [write_clip("squeal")], "bearing": [write_clip("bearing")]}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda fault: add_recordings(model_name, paths_by_fault[fault], fault=fault), paths_by_fault))
    assert sorted(open_model(model_name).faults) == ["bearing", "belt"]


@pytest.fixture
def add_alarm(model_name, write_clip, history, tmp_path):
    """Store an alarm whose audio is `running_s` of the machine and 20 s of a quiet room; return its id and path."""

    def add_alarm_with_stop(alarm_kind, running_s):
        running = Recording(write_clip(), rate=RATE).read()
        room = 0.01 * running.std() * np.random.default_rng(0).standard_normal(20 * RATE)
        path = write_wav(tmp_path / "alarm.wav", np.concatenate([running[: running_s * RATE], room]), RATE)
        return add_monitor_event(history, "alarm", open_model(model_name).ref, kind=alarm_kind), path

    return add_alarm_with_stop


@pytest.mark.parametrize("fault", [None, "belt"])
@pytest.mark.parametrize(("alarm_kind", "running_s"), [("stopped", 10), ("fault", 0)])
def test_feedback_on_a_stopped_machine_is_refused(model_name, history, add_alarm, alarm_kind, running_s, fault):
    with pytest.raises(UsageError, match="machine is stopped"):
        give_feedback(model_name, history, *add_alarm(alarm_kind, running_s), fault=fault)
    assert open_model(model_name).revision == 1


def test_feedback_leaves_out_a_stop(model_name, history, add_alarm):
    healthy_s = open_model(model_name).healthy_s
    give_feedback(model_name, history, *add_alarm("fault", 10))
    assert 5 <= open_model(model_name).healthy_s - healthy_s <= 10
