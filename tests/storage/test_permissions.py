"""Recorded audio and the history are private by default, and a save keeps the permissions that it finds."""

import os
import stat
import sys

import numpy as np
import pytest

import humscope
from helpers.audio import RATE, simulate_states
from humscope.api.library import export_model, get_library_model_directory, import_model
from humscope.core.filesystem import write_atomically
from humscope.kinds.profile.model import Profile
from humscope.storage.history import History
from humscope.storage.model_store import replace_directory

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")


@pytest.fixture(autouse=True)
def set_default_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def get_modes(*paths):
    return [stat.S_IMODE(path.stat().st_mode) for path in paths]


def test_new_and_imported_profiles_are_private(home_directory, pump_directory, tmp_path):
    humscope.load(pump_directory).save("first")
    import_model(export_model("first", tmp_path / "second.zip"))
    for directory in map(get_library_model_directory, ("first", "second")):
        assert get_modes(directory, directory / "sounds.npz") == [0o700, 0o600]


def test_model_without_audio_has_the_default_mode(tmp_path):
    with replace_directory(tmp_path / "model", force=False, owned=()):
        pass
    assert get_modes(tmp_path / "model") == [0o755]


@pytest.mark.parametrize("modes", [[0o700, 0o600, 0o600], [0o750, 0o640, 0o444]])
def test_teaching_keeps_the_modes(pump_directory, tmp_path, modes):
    directory = humscope.load(pump_directory).save(tmp_path / "pump")
    paths = directory, directory / "sounds.npz", directory / "label_meta.json"
    for path, mode in zip(paths, modes, strict=True):
        path.chmod(mode)
    with Profile.edit(directory) as profile:
        profile.teach("worn", simulate_states("fault"), sample_rate=RATE)
    assert get_modes(*paths) == modes


def test_new_profile_keeps_the_setgid_bit_of_its_parent(pump_directory, tmp_path):
    (library := tmp_path / "library").mkdir()
    library.chmod(0o2775)
    expected_mode = 0o2700 if sys.platform == "linux" else 0o700  # Other systems inherit the group without the bit.
    assert get_modes(humscope.load(pump_directory).save(library / "pump")) == [expected_mode]


def test_history_and_its_audio_are_private(home_directory):
    with History() as history:
        audio_path = history.audio.write_samples("id", 1, np.zeros(RATE), RATE)
    assert get_modes(home_directory / "history.sqlite", audio_path) == [0o600, 0o600]


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_replaced_file_keeps_its_mode(tmp_path, mode):
    (path := tmp_path / "table.csv").touch()
    path.chmod(mode)
    with write_atomically(path) as temp_path:
        temp_path.write_text("new")
    assert get_modes(path) == [mode]
