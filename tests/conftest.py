import os
from pathlib import Path

import pytest
from hypothesis import settings

import humscope
from helpers.audio import RATE, simulate_states
from humscope.cli.main import main
from humscope.preprocessing import simulator
from humscope.preprocessing.writing import write_wav

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def recordings_directory():
    """The directory of real recordings, which is not part of the project."""
    directory = os.environ.get("HUMSCOPE_RECORDINGS")
    if not directory:
        pytest.skip("needs real recordings: set HUMSCOPE_RECORDINGS (see CONTRIBUTING.md)")
    return Path(directory).resolve()


@pytest.fixture(scope="session", autouse=True)
def isolate_home_directory(tmp_path_factory):
    """Keep every test out of the user's library."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HUMSCOPE_HOME", str(tmp_path_factory.mktemp("shared-home")))
        yield


@pytest.fixture
def home_directory(tmp_path, monkeypatch):
    """An empty HUMSCOPE_HOME for one test."""
    monkeypatch.setenv("HUMSCOPE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def run_cli(capsys, home_directory):
    """Run a command in this process, and return (exit code, standard output, standard error)."""

    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return (exit_info.value.code or 0, *capsys.readouterr())

    return run_command


@pytest.fixture(scope="session")
def pump_directory(tmp_path_factory):
    """A saved profile named "pump", of the "ok" state of `helpers.audio`. Tests must not modify it."""
    clips = [simulate_states("ok", seed=seed) for seed in range(12)]
    return humscope.learn(clips, sample_rate=RATE).save(tmp_path_factory.mktemp("models") / "pump")


@pytest.fixture(scope="session")
def write_clip(tmp_path_factory):
    """`write_clip("bearing", 2)` writes 10 s of a simulated spin with that fault and seed, and returns the path."""
    directory = tmp_path_factory.mktemp("clips")

    def write_simulated_clip(fault=None, seed=0):
        samples = simulator.simulate("spin", fault, duration_s=10, seed=seed)
        return write_wav(directory / f"{fault or 'healthy'}-{seed}.wav", samples, simulator.RATE)

    return write_simulated_clip


@pytest.fixture(scope="session")
def spin_profile_directory(write_clip, tmp_path_factory):
    """A saved profile of the healthy clips of `write_clip` with seeds 1 to 9. Tests must not modify it."""
    return humscope.learn([write_clip(None, seed) for seed in range(1, 10)]).save(tmp_path_factory.mktemp("spin"))
