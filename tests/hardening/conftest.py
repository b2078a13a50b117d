import shutil

import pytest

from helpers.audio import write_states


@pytest.fixture
def work_directory(tmp_path, monkeypatch, home_directory, pump_directory):
    """The working directory: a profile in `pump`, and three clips of each class in `data`."""
    directory = tmp_path / "work"
    shutil.copytree(pump_directory, directory / "pump")
    for seed, (name, state) in enumerate([("healthy", "ok"), ("faulty", "fault")] * 3):
        write_states(directory / "data" / name / f"{seed}.wav", state, seed=200 + seed)
    monkeypatch.chdir(directory)
    return directory
