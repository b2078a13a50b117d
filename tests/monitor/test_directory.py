"""The joining of a recorder's short files."""

import threading
import time
from contextlib import closing
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest

from helpers.audio import RATE, simulate_states
from helpers.monitor import start_monitor
from helpers.processes import TIMEOUT_S, wait_until
from humscope.core.errors import AudioError
from humscope.monitor.sources import directory
from humscope.preprocessing.writing import write_wav
from humscope.storage.history import History


@pytest.fixture
def write_files(tmp_path):
    """`write_files(*durations_s)` writes 0.wav, 1.wav and so on. Every sample of file i is (i + 1) / 64."""
    indices = count()

    def write_next_files(*durations_s, rate=RATE):
        for duration_s, index in zip(durations_s, indices, strict=False):
            samples = np.full(round(duration_s * rate), (index + 1) / 64)
            arrival_time_ns = write_wav(tmp_path / "recorder" / f"{index}.wav", samples, rate).stat().st_ctime_ns
            # The clock of a file system advances in steps of up to 10 ms, and the cursor needs distinct times.
            wait_until(lambda time_ns=arrival_time_ns: time.time_ns() > time_ns + 20_000_000)

    return write_next_files


@pytest.fixture
def open_blocks(tmp_path, monkeypatch):
    """Each call starts the source anew, and returns a context manager that yields its blocks."""
    monkeypatch.setattr(directory, "_SETTLE_S", 0)
    with History(tmp_path) as history:
        options = {"machine_name": "pump", "cursors": history.cursors, "stop": threading.Event()}
        yield lambda timeout_s=0: closing(
            directory.RecorderDirectory(tmp_path / "recorder", timeout_s=timeout_s, **options).read_blocks()
        )


def measure_file_durations_s(block):
    """Return the seconds that `block` holds of each file, by index."""
    indices, sample_counts = np.unique(np.round(64 * block.samples) - 1, return_counts=True)
    return dict(zip(indices.tolist(), (sample_counts / block.rate).tolist(), strict=True))


def read_until_lost(open_blocks):
    contents = []
    with open_blocks() as blocks, pytest.raises(AudioError, match="no new audio"):
        contents.extend(map(measure_file_durations_s, blocks))
    return contents


@pytest.mark.parametrize(
    ("durations_s", "expected"),
    [
        ([4, 4, 4, 4, 4], [{0: 4, 1: 4, 2: 2}, {2: 2, 3: 4, 4: 4}]),
        ([9.5, 1, 9.5], [{0: 9.5, 1: 0.5}, {1: 0.5, 2: 9.5}]),
        ([6, 7], [{0: 6, 1: 4}, {1: 3}]),
        ([5, 5.5], [{0: 5, 1: 5}]),
        ([1], [{0: 1}]),
        ([2, 2, 13, 2], [{0: 2, 1: 2}, {2: 10}, {2: 3}, {3: 2}]),
    ],
    ids=["split", "short-remainder", "last-remainder", "padding", "single", "long-file"],
)
def test_short_files_are_joined_and_read_once(write_files, open_blocks, durations_s, expected):
    write_files(*durations_s)
    assert read_until_lost(open_blocks) == expected
    assert read_until_lost(open_blocks) == []


def test_files_of_different_rates_are_not_joined(write_files, open_blocks):
    write_files(3, 3)
    write_files(3, 3, rate=8000)
    assert read_until_lost(open_blocks) == [{0: 3, 1: 3}, {2: 3, 3: 3}]


def test_a_gap_ends_a_partial_block_before_the_source_is_lost(write_files, open_blocks, monkeypatch):
    monkeypatch.setattr(directory, "_MAX_JOIN_GAP_S", 0)
    write_files(3, 3)
    with open_blocks(timeout_s=TIMEOUT_S) as blocks:
        assert list(map(measure_file_durations_s, islice(blocks, 2))) == [{0: 3}, {1: 3}]
        write_files(3)
        assert measure_file_durations_s(next(blocks)) == {2: 3}


def test_a_restart_resumes_with_the_first_file_that_was_not_scored_completely(write_files, open_blocks):
    write_files(4, 4, 4, 4)
    with open_blocks() as blocks:
        assert Path(next(blocks).file).name == "2.wav"
        next(blocks)  # The monitor stops before it scores this block.
    assert read_until_lost(open_blocks) == [{2: 4, 3: 4}]


def test_a_fault_in_files_of_2_s_raises_an_alarm(pump_directory, home_directory, tmp_path):
    for index, samples in enumerate(np.split(simulate_states(*["fault"] * 4), 20)):
        write_wav(tmp_path / "recorder" / f"{index}.wav", samples, RATE)
    with start_monitor(tmp_path / "recorder", "--model", pump_directory) as monitor:
        monitor.wait_for_event("alarm")
    assert [event["offset_s"] for event in monitor.events] == [10, 20, 30, 40, 40]
    with History() as history:
        severities = [history.get_entry(event["id"]).details.severity for event in monitor.events]
    assert severities == [event["severity"] for event in monitor.events] == ["critical"] * 5
