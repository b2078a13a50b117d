"""Teaching faults, adding healthy audio and undoing changes."""

import pytest

import humscope
from helpers.audio import RATE
from humscope.core.errors import Advice, DataError, UsageError
from humscope.preprocessing.writing import write_wav


def test_taught_faults_are_labeled_and_unknown_faults_are_not(profile, simulate_sources):
    profile.teach("Worn bearing", simulate_sources("bearing"))
    profile.teach("belt", simulate_sources("squeal"))
    results = [profile.check(*simulate_sources(fault, [20])[0]) for fault in ("bearing", "squeal", "unbalance", None)]
    assert [result.label for result in results] == ["Worn bearing", "belt", None, None]
    assert [result.verdict for result in results] == ["abnormal"] * 3 + ["normal"]
    most_probable = [max(result.probabilities, key=result.probabilities.get) for result in results[:3]]
    assert most_probable == ["Worn bearing", "belt", "something else"]
    profile.teach(" worn  BEARING", simulate_sources("bearing", [14]))
    assert profile.faults == ["Worn bearing", "belt"]


def test_real_compressor_faults_are_labeled_only_if_taught(recordings_directory):
    directories = (recordings_directory / "compressor").glob("*/")
    paths_by_class = {directory.name: sorted(directory.iterdir()) for directory in directories}
    profile = humscope.learn(paths_by_class["Healthy"][:30])
    for fault in ("Bearing", "LIV", "Piston"):
        profile.teach(fault, paths_by_class[fault][::12])
    for fault, expected_label in {"Bearing": "Bearing", "LIV": "LIV", "Piston": "Piston", "Riderbelt": None}.items():
        results = [profile.check(path) for path in paths_by_class[fault][5::12]]
        assert {(result.verdict, result.label) for result in results} == {("abnormal", expected_label)}


def test_fault_below_threshold_is_detected_after_teaching(profile, simulate_clip):
    healthy_samples = simulate_clip(10, duration_s=3)
    weak_fault = healthy_samples + 0.1 * (simulate_clip(10, "bearing", duration_s=3) - healthy_samples)
    assert profile.check(weak_fault, RATE).verdict == "normal"
    profile.teach("early wear", [(weak_fault, RATE)])
    assert "scores within the healthy range" in " ".join(profile.warnings)
    assert profile.check(weak_fault, RATE).label == "early wear"
    assert profile.check(simulate_clip(20, duration_s=3), RATE).verdict == "normal"


def test_additions_can_be_undone_after_loading(profile, simulate_sources, home_directory):
    wash_source = simulate_sources(None, [20], "wash")[0]
    initial_result = profile.check(*wash_source)
    wash_revision = profile.add_healthy(simulate_sources(None, mode="wash"))
    profile.teach("belt", simulate_sources("squeal"))
    assert (initial_result.verdict, profile.check(*wash_source).verdict) == ("abnormal", "normal")
    profile.save("washer-1")
    loaded_profile = humscope.load("washer-1")
    assert loaded_profile.check(*wash_source) == profile.check(*wash_source)
    assert (loaded_profile.undo(wash_revision), loaded_profile.faults) == (4, ["belt"])
    assert [change["revision"] for change in loaded_profile.list_undoable_changes()] == [3]
    assert (loaded_profile.undo(), loaded_profile.faults, loaded_profile.id) == (5, [], profile.id)
    assert loaded_profile.check(*wash_source).score == initial_result.score
    with pytest.raises(UsageError, match="nothing to undo"):
        loaded_profile.undo()


@pytest.mark.parametrize("name", ["", "  ", "x" * 101, "a\x00b"])
def test_malformed_fault_name_is_rejected(profile, simulate_sources, name):
    with pytest.raises(UsageError, match="1 to 100 printable characters"):
        profile.teach(name, simulate_sources("squeal"))


@pytest.mark.parametrize("name", ["Something else", "healthy"])
def test_reserved_fault_name_is_rejected_with_advice(profile, simulate_sources, name):
    with pytest.raises(UsageError, match="cannot name a fault") as error_info:
        profile.teach(name, simulate_sources("squeal"))
    assert error_info.value.advice is Advice.ADD_HEALTHY


def test_healthy_audio_cannot_be_taught_as_a_fault(profile, simulate_sources):
    with pytest.raises(DataError, match="already has this audio as healthy"):
        profile.teach("belt", [*simulate_sources("squeal"), *simulate_sources(None, [0])])
    assert (profile.revision, profile.faults) == (1, [])


def test_cli_learns_adds_and_teaches(run_cli, simulate_sources, tmp_path, home_directory):
    healthy, extra, belt = tmp_path / "ok", tmp_path / "more", tmp_path / "belt"
    for directory, fault, seeds in [
        (healthy, None, range(8)),
        (extra, None, (10, 11, 12)),
        (belt, "squeal", (10, 11, 12)),
    ]:
        for index, source in enumerate(simulate_sources(fault, seeds)):
            write_wav(directory / f"{index}.wav", *source)
    exit_code, stdout, stderr = run_cli("learn", healthy, "--out", "fan", "--false-alarms", 0.01, "--fixed-microphone")
    assert exit_code == 0
    assert str(home_directory / "models" / "fan") in stdout
    assert "only 24 s of healthy audio" in stderr
    assert run_cli("learn", healthy, "--out", "fan")[0] == 2
    assert run_cli("learn", extra, "--out", "fan", "--add", "--force")[0] == 2
    assert run_cli("learn", extra, "--out", "fan", "--add")[0] == 0
    assert run_cli("teach", belt, "--model", "fan", "--fault", "belt")[0] == 0
    assert run_cli("teach", belt, "--model", "missing", "--fault", "belt")[0] == 2
    assert "Only a profile" in run_cli("teach", belt, "--model", "washer", "--fault", "belt")[2]
    assert run_cli("teach", belt, "--model", "fan", "--fault", "Normal")[0] == 2
    profile = humscope.load("fan")
    assert (profile.revision, profile.healthy_s, profile.faults) == (3, 33, ["belt"])
    assert (profile.false_alarms, profile.fixed_microphone) == (0.01, True)
