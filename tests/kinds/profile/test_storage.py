"""Saving and loading a profile: ids, concurrent writers and corruption."""

import json
import subprocess
import sys

import numpy as np
import pytest

import humscope
from humscope.api.library import find_names_by_id
from humscope.core.errors import ModelError, UsageError
from humscope.core.paths import META_FILE
from humscope.kinds.profile.model import Profile
from humscope.preprocessing.writing import write_wav
from humscope.storage.model_store import PROFILE_AUDIO_FILE, read_meta, replace_directory, write_meta


@pytest.fixture
def profile_directory(profile, tmp_path):
    return profile.save(tmp_path / "pump")


def assert_load_reports_corruption(directory, cause_pattern):
    with pytest.raises(ModelError, match=rf"damaged or was edited \(.*{cause_pattern}") as error_info:
        humscope.load(directory)
    assert error_info.value.path == directory


def test_first_save_and_save_in_place_keep_the_id(profile, simulate_sources, tmp_path):
    initial_id = profile.id
    directory = profile.save(tmp_path / "pump")
    profile.teach("belt", simulate_sources("squeal"))
    profile.save()
    profile.undo()
    profile.save(tmp_path / ".." / tmp_path.name / "pump")
    assert (profile.id, humscope.load(directory).id, humscope.load(directory).revision) == (initial_id, initial_id, 3)


def test_save_under_another_name_creates_an_independent_model(profile, simulate_sources, home_directory):
    profile.save("pump-3")
    original_id = profile.id
    profile.save("pump-4")
    assert humscope.load("pump-3").id == original_id != profile.id == humscope.load("pump-4").id
    assert find_names_by_id(original_id) == ["pump-3"]

    # Feedback locates the model by the id in a result.
    result = profile.check(*simulate_sources("squeal")[0])
    assert find_names_by_id(result.model.id) == ["pump-4"]
    with Profile.edit("pump-4") as edited_profile:
        edited_profile.teach("belt", simulate_sources("squeal"))
    assert (humscope.load("pump-3").faults, humscope.load("pump-4").faults) == ([], ["belt"])


def test_rejected_save_keeps_the_id_and_the_directory(profile, profile_directory, tmp_path):
    other_directory = humscope.load(profile_directory).save(tmp_path / "other")
    with pytest.raises(UsageError, match="already there"):
        profile.save(other_directory)
    assert (profile.id, profile.directory) == (read_meta(profile_directory)["id"], profile_directory)


@pytest.mark.parametrize(("stored_value", "expected"), [(1, True), (0, False), (None, False)])
def test_fixed_microphone_may_be_stored_as_an_integer_or_null(profile_directory, stored_value, expected):
    write_meta(profile_directory, read_meta(profile_directory) | {"fixed_microphone": stored_value})
    assert humscope.load(profile_directory).fixed_microphone is expected


def test_segment_name_that_is_not_utf8_survives_a_save(profile_directory):
    meta = read_meta(profile_directory)
    meta["takes"][0]["name"] = b"caf\xe9.wav".decode(errors="surrogateescape")
    write_meta(profile_directory, meta)
    assert humscope.load(profile_directory).meta == meta


@pytest.mark.parametrize("force", [False, True])
def test_stale_save_is_rejected(profile, profile_directory, simulate_sources, force):
    concurrent_profile = humscope.load(profile_directory)
    concurrent_profile.teach("belt", simulate_sources("squeal"))
    concurrent_profile.save()
    profile.teach("bearing", simulate_sources("bearing"))
    with pytest.raises(ModelError, match="changed by someone else"):
        profile.save(profile_directory, force=force)
    assert humscope.load(profile_directory).faults == ["belt"]


def test_concurrent_teach_commands_are_all_stored(profile_directory, simulate_sources, tmp_path):
    faults, processes = ["bearing", "squeal", "unbalance"], []
    for fault in faults:
        path = write_wav(tmp_path / f"{fault}.wav", *simulate_sources(fault)[0])
        command = [sys.executable, "-m", "humscope", "teach", path, "--model", profile_directory, "--fault", fault]
        processes.append(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
    assert [process.wait() for process in processes] == [0, 0, 0]
    loaded_profile = humscope.load(profile_directory)
    assert (sorted(loaded_profile.faults), loaded_profile.revision) == (faults, 4)


def test_load_recovers_from_a_save_after_the_metadata_was_read(profile, simulate_sources, tmp_path):
    profile.teach("belt", simulate_sources("squeal"))
    stale_meta = read_meta(profile.save(tmp_path / "pump"))
    profile.undo()
    assert Profile.from_directory(profile.save(), stale_meta).revision == 3


def test_failed_edit_is_not_saved(profile_directory, simulate_sources):
    with pytest.raises(UsageError), Profile.edit(profile_directory) as edited_profile:
        edited_profile.teach("belt", simulate_sources("squeal"))
        edited_profile.undo(1)
    assert humscope.load(profile_directory).revision == 1


def test_replacing_a_profile_keeps_user_files_and_deletes_its_audio(profile_directory):
    (profile_directory / "notes.txt").write_text("Oiled on Monday.")
    with replace_directory(profile_directory, force=True, owned=("*.h5",)) as staging_directory:
        (staging_directory / META_FILE).write_text("{}")
    assert sorted(path.name for path in profile_directory.iterdir()) == [META_FILE, "notes.txt"]


def test_missing_audio_file_is_reported(profile_directory):
    (profile_directory / PROFILE_AUDIO_FILE).unlink()
    assert_load_reports_corruption(profile_directory, PROFILE_AUDIO_FILE)


def test_truncated_audio_file_is_reported(profile_directory):
    path = profile_directory / PROFILE_AUDIO_FILE
    path.write_bytes(path.read_bytes()[:1000])
    assert_load_reports_corruption(profile_directory, f"{PROFILE_AUDIO_FILE}: File is not a zip file")


@pytest.mark.parametrize(
    ("array", "cause_pattern"),
    [
        (np.zeros(16_000), r"got float64 with shape \(16000,\)"),
        (np.zeros(3, np.int16), r"got int16 with shape \(3,\)"),
        (np.zeros((16_000, 2), np.int16), r"got int16 with shape \(16000, 2\)"),
        (np.zeros(400_000, np.int16), "expected at most 640,000 bytes"),
    ],
)
def test_invalid_audio_array_is_reported(profile_directory, array, cause_pattern):
    digests = [record["digest"] for record in read_meta(profile_directory)["takes"]]
    np.savez(profile_directory / PROFILE_AUDIO_FILE, **dict.fromkeys(digests, array))
    assert_load_reports_corruption(profile_directory, f"segment 'clip 1'.*{cause_pattern}")


@pytest.mark.parametrize(
    ("overrides", "cause_pattern"),
    [
        ({"takes": []}, "too little healthy audio"),
        ({"false_alarms": 7}, r"<= 0\.5.*false_alarms"),
        ({"channel": "left"}, "channel"),
        ({"changes": [{"revision": 1}]}, r"changes\[0\]"),
    ],
)
def test_invalid_metadata_with_a_valid_checksum_is_reported(profile_directory, overrides, cause_pattern):
    write_meta(profile_directory, read_meta(profile_directory) | overrides)
    assert_load_reports_corruption(profile_directory, cause_pattern)


@pytest.mark.parametrize(
    ("overrides", "cause_pattern"),
    [({"step": 0}, r"takes\[0\]\.step"), ({"top_hz": 8000}, r"takes\[0\]\.top_hz"), ({"digest": "0"}, "0 is missing")],
)
def test_invalid_segment_record_with_a_valid_checksum_is_reported(profile_directory, overrides, cause_pattern):
    meta = read_meta(profile_directory)
    meta["takes"][0] |= overrides
    write_meta(profile_directory, meta)
    assert_load_reports_corruption(profile_directory, cause_pattern)


def test_edited_metadata_fails_the_checksum(profile_directory):
    path = profile_directory / META_FILE
    path.write_text(json.dumps(json.loads(path.read_text()) | {"false_alarms": 0.1}))
    assert_load_reports_corruption(profile_directory, "does not match its checksum")


@pytest.mark.parametrize("error_type", [TypeError, ValueError, AttributeError])
@pytest.mark.parametrize("target", ["storage.Segment", "detector.select_window_s"])
def test_programming_error_during_load_propagates(profile_directory, monkeypatch, target, error_type):
    def raise_error(*_, **__):
        raise error_type("injected bug")

    monkeypatch.setattr(f"humscope.kinds.profile.{target}", raise_error)
    with pytest.raises(error_type, match="injected bug"):
        humscope.load(profile_directory)
    with pytest.raises(error_type, match="injected bug"), Profile.edit(profile_directory):
        pass
