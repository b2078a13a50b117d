import json
import random
import signal
import time
import wave

import numpy as np
import pytest

import humscope
from helpers.audio import RATE, simulate_states, write_states
from helpers.monitor import start_monitor
from helpers.processes import run_with_limits
from humscope.preprocessing.writing import write_wav
from humscope.storage.history import History

SINGLE_FAULT_STATES = ["ok"] * 3 + ["fault"] * 6 + ["ok"] * 7
#: With these options, `alternating_path` raises an alarm on every other reading.
FLAPPING_OPTIONS = ("--persist-s", 5, "--clear-s", 1, "--sound-budget-mb", 10)


@pytest.fixture(scope="module")
def alternating_path(tmp_path_factory):
    """20 minutes in which faulty and healthy readings alternate."""
    samples = np.tile(simulate_states("fault", "ok"), 60)
    return write_wav(tmp_path_factory.mktemp("audio") / "alternating.wav", samples, RATE)


def list_transitions(events):
    return [(event["event"], event["offset_s"]) for event in events if event["event"] != "reading"]


def read_stored_alarm_ids(model_directory):
    with History() as history:
        entries = history.list_entries(humscope.load(model_directory).id, events=["alarm"], limit=None)
    return {entry.id for entry in entries}


def get_alarm_ids(events):
    return {event["id"] for event in events if event["event"] == "alarm"}


def test_single_fault_raises_one_alarm_and_stores_its_audio(run_replay, pump_directory, home_directory, tmp_path):
    events = run_replay(write_states(tmp_path / "day.wav", *SINGLE_FAULT_STATES))
    assert [event_type for event_type, _ in list_transitions(events)] == ["alarm", "clear"]
    (alarm,) = (event for event in events if event["event"] == "alarm")
    assert (alarm["offset_s"], alarm["kind"], alarm["verdict"]) == (70, "fault", "abnormal")
    assert any(finding["low_hz"] < 2600 < finding["high_hz"] for finding in alarm["findings"])
    model = humscope.load(pump_directory)
    with History() as history:
        assert [point.count for point in history.get_trend(model.id)] == [1] * len(SINGLE_FAULT_STATES)
        (entry,) = history.list_entries(model.id, events=["alarm"])
        assert (entry.id, entry.revision) == (alarm["id"], model.revision)
        assert list(home_directory.rglob("*.wav")) == [history.audio.get_path(model.id, entry.id)]
    with wave.open(alarm["sound"]) as wav_file:
        assert wav_file.getnframes() == 80 * RATE
    assert model.check(alarm["sound"]).verdict == "abnormal"


def test_event_keys_have_a_stable_order(run_replay, tmp_path):
    events = run_replay(write_states(tmp_path / "1.wav", "fault", "ok", "room", "silence"), *FLAPPING_OPTIONS)
    prefix = "event offset_s time name state alarms verdict severity cause reason score threshold label level_dbfs"
    assert {event["event"]: " ".join(event) for event in events} == {
        "reading": f"{prefix} level_change_db file duration_s model replay id",
        "alarm": f"{prefix} level_change_db file duration_s kind findings model replay id sound",
        "clear": f"{prefix} level_change_db file duration_s kind model replay id",
        "idle": f"{prefix} level_change_db file duration_s kind model replay id",
        "source_lost": f"{prefix} level_change_db model replay id",
    }


def test_isolated_transients_raise_no_alarm_and_store_no_audio(run_replay, home_directory, tmp_path):
    samples = simulate_states(*["ok"] * 19)
    for start_s in (49.5, 69.5, 169.5):  # Each straddles two readings.
        samples[int(start_s * RATE) :][:RATE] += np.random.default_rng(0).normal(0, 0.2, RATE) * np.hanning(RATE)
    events = run_replay(write_wav(tmp_path / "doors.wav", samples, RATE))
    assert [(event["cause"], event["state"]) for event in events[4:8]] == [("uncertain", "ok")] * 4
    assert all(event["score"] > event["threshold"] for event in events[4:8])
    assert list_transitions(events) == []
    assert not list(home_directory.rglob("*.wav"))


def test_stopped_machine_is_idle_or_raises_an_alarm_with_must_run(run_replay, tmp_path):
    path = write_states(tmp_path / "stop.wav", "ok", *["room"] * 5, "ok", "ok")
    assert list_transitions(run_replay(path)) == [("idle", 30)]
    assert list_transitions(run_replay(path, "--must-run")) == [("alarm", 50), ("clear", 80)]


def test_must_run_raises_an_alarm_if_a_stream_starts_with_unfamiliar_noise(run_cli, tmp_path):
    path = write_wav(tmp_path / "noise.wav", np.random.default_rng(0).normal(0, 0.01, 50 * RATE), RATE)
    events = [json.loads(line) for line in run_cli("watch", path, "--must-run", "--json")[1].splitlines()]
    assert {event["cause"] for event in events} == {"unfamiliar"}
    (alarm,) = (event for event in events if event["event"] != "reading")
    assert (alarm["event"], alarm["kind"], alarm["offset_s"]) == ("alarm", "stopped", 40)
    assert "has not been recognized" in alarm["reason"]


def test_silence_emits_one_source_lost_and_is_never_ok(run_replay, tmp_path):
    events = run_replay(write_states(tmp_path / "dead.wav", "ok", "silence", "silence", "ok"))
    assert list_transitions(events) == [("source_lost", 20)]
    states = [event["state"] for event in events if event["event"] == "reading"]
    assert states == ["ok", "source_lost", "source_lost", "ok"]


def test_audio_budget_evicts_the_oldest_files(run_replay, home_directory, tmp_path):
    path = write_states(tmp_path / "fault.wav", "fault", "fault")
    audio_paths = [run_replay(path, "--persist-s", 20, "--sound-budget-mb", 1.5)[-1]["sound"] for _ in range(3)]
    assert sorted(map(str, home_directory.rglob("*.wav"))) == audio_paths[1:]
    assert run_replay(path, "--persist-s", 20, "--sound-budget-mb", 0)[-1]["sound"] is None


def test_text_output_has_offset_verdict_and_finding(run_cli, pump_directory, tmp_path):
    status, output, _ = run_cli(
        "watch", write_states(tmp_path / "f.wav", *["fault"] * 4), "--model", pump_directory, "--name", "Pump 3"
    )
    assert status == 0
    assert "0:00:10 Pump 3: abnormal (score" in output
    assert "0:00:40 Pump 3: ALARM." in output
    assert "2.6 kHz" in output


@pytest.mark.parametrize(
    ("arguments", "expected_status", "expected_message"),
    [
        (["missing.wav"], 1, "missing.wav: no such file"),
        (["notes.wav"], 1, "notes.wav: not audio"),
        (["ok.wav", "--channel", 3], 1, "ok.wav: the audio has no channel 3"),
        (["ok.wav", "--persist-s", 0], 2, "persist_s must be"),
        (["ok.wav", "--mqtt", "me:hunter2@127.0.0.1"], 2, "must look like mqtt://"),
        (["ftp://me:hunter2@127.0.0.1/a"], 2, "must look like rtsp://"),
        (["me:hunter2@127.0.0.1/a"], 1, "A stream starts with"),
    ],
)
def test_invalid_argument_is_reported_without_credentials(
    run_cli, pump_directory, tmp_path, monkeypatch, arguments, expected_status, expected_message
):
    monkeypatch.chdir(tmp_path)
    write_states("ok.wav", "ok")
    (tmp_path / "notes.wav").write_text("not audio")
    status, output, errors = run_cli("watch", *arguments, "--model", pump_directory)
    assert (status, output) == (expected_status, "")
    assert expected_message in errors
    assert "hunter2" not in errors


def test_sigkill_at_random_times_loses_no_printed_alarm(pump_directory, home_directory, alternating_path):
    rng, printed_ids = random.Random(8), set()
    for _ in range(20):
        with start_monitor(alternating_path, "--model", pump_directory, *FLAPPING_OPTIONS) as monitor:
            monitor.wait_for_event(rng.choice(["reading", "alarm", "clear"]))
            time.sleep(rng.uniform(0, 0.15))
            monitor.process.kill()
            assert monitor.wait_for_exit() == -signal.SIGKILL
        printed_ids |= get_alarm_ids(monitor.events)
        assert printed_ids <= read_stored_alarm_ids(pump_directory)
    assert len(printed_ids) >= 10


def test_full_disk_is_reported_and_stored_data_is_intact(
    pump_directory, home_directory, alternating_path, run_replay, tmp_path
):
    previous_alarm = run_replay(write_states(tmp_path / "fault.wav", *["fault"] * 4))[-1]
    expected_files = {path: path.read_bytes() for path in home_directory.rglob("*.wav")}
    status, output, errors = run_with_limits(
        "watch", alternating_path, "--model", pump_directory, "--json", *FLAPPING_OPTIONS, max_file_bytes=300_000
    )
    printed_ids = get_alarm_ids(map(json.loads, output.splitlines()))
    assert status == 1
    assert "history.sqlite: the disk is full" in errors
    assert "The alarm's audio was not saved" in errors
    assert printed_ids
    assert printed_ids | {previous_alarm["id"]} == read_stored_alarm_ids(pump_directory)
    assert {path: path.read_bytes() for path in home_directory.rglob("*.wav")} == expected_files


def test_settings_file_runs_several_machines(run_cli, pump_directory, tmp_path, monkeypatch):
    write_states(tmp_path / "left.wav", *["fault"] * 2)
    write_states(tmp_path / "right.wav", *["fault"] * 3)
    monkeypatch.setenv("PUMP_MODEL", str(pump_directory))
    (tmp_path / "plant.toml").write_text(
        '[[machines]]\nname = "left"\nsource = "left.wav"\nmodel = "${PUMP_MODEL}"\npersist_s = 20\n'
        '[[machines]]\nname = "right"\nsource = "right.wav"\nmodel = "${PUMP_MODEL}"\n',
        encoding="utf-8-sig",
        newline="\r\n",
    )
    status, output, _ = run_cli("watch", tmp_path / "plant.toml", "--json")
    events = sorted((event["name"], event["event"]) for event in map(json.loads, output.splitlines()))
    assert (status, events) == (0, [("left", "alarm"), *[("left", "reading")] * 2, *[("right", "reading")] * 3])
