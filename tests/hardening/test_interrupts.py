"""Ctrl-C in the middle of each long command, sent to the whole process group as a terminal does."""

import json
import os
import signal
from contextlib import suppress

import psutil
import pytest

from helpers.audio import RATE, write_states
from helpers.processes import read_files, start_with_limits, wait_for_exit, wait_until
from humscope.preprocessing.simulator import simulate
from humscope.preprocessing.writing import write_wav
from humscope.storage.history import History

INTERRUPT_MESSAGE = "Stopped. Saved data is intact."


@pytest.fixture
def many_clips(work_directory):
    """1,200 symbolic links to one clip, so that no command finishes before the signal."""
    clip = write_states(work_directory.parent / "clip.wav", "ok")
    for index in range(1200):
        (work_directory / "data" / "healthy" / f"link-{index}.wav").symlink_to(clip)


def is_reading(process):
    with suppress(psutil.Error):
        processes = [parent := psutil.Process(process.pid), *parent.children()]
        return any(file.path.endswith(".wav") for member in processes for file in member.open_files())
    return process.poll() is not None


def interrupt_process(process):
    """Send SIGINT to the group. The pipes close only after the workers have exited too."""
    os.killpg(process.pid, signal.SIGINT)
    return wait_for_exit(process)


@pytest.mark.parametrize(
    "command",
    [
        ("learn", "data/healthy", "--out", "./pump", "--force"),
        ("teach", "data/healthy", "--model", "./pump", "--fault", "whine"),
        ("check", "data", "--model", "./pump", "--report", "report.html"),
        ("audit", "data", "--out", "groups.csv"),
        ("evaluate", "data", "--model", "./pump", "--out", "report"),
    ],
    ids=lambda command: command[0],
)
def test_interrupted_command_exits_130_and_changes_nothing(work_directory, many_clips, command):
    files_before = read_files(work_directory)
    with start_with_limits(*command) as process:
        wait_until(lambda: is_reading(process))
        exit_code, _, errors = interrupt_process(process)
    assert (exit_code, errors.splitlines()[-1]) == (130, INTERRUPT_MESSAGE)
    assert read_files(work_directory) == files_before


def test_interrupted_table_is_valid_and_keeps_printed_rows(work_directory, many_clips):
    with start_with_limits("check", "data", "--model", "./pump", "--out", "table.json", "--json") as process:
        printed_row = json.loads(process.stdout.readline())
        exit_code, _, errors = interrupt_process(process)
    assert (exit_code, errors.splitlines()[-1]) == (130, INTERRUPT_MESSAGE)
    assert json.loads((work_directory / "table.json").read_text())[0]["file"] == printed_row["file"]


def test_interrupted_watch_exits_0_with_readings_stored(work_directory):
    with start_with_limits("watch", "data", "--model", "./pump", "--json") as process:
        reading = json.loads(process.stdout.readline())
        assert interrupt_process(process)[0] == 0
    with History() as history:
        assert history.get_entry(reading["id"]).score == reading["score"]


def test_interrupted_training_keeps_existing_model(work_directory):
    for seed in range(16):
        name, fault = ("healthy", None) if seed % 2 else ("faulty", "squeal")
        write_wav(
            work_directory / "short" / name / f"{seed}.wav",
            simulate("spin", fault, duration_s=2, rate=RATE, seed=seed),
            RATE,
        )
    files_before = read_files(work_directory)
    with start_with_limits(
        "train", "short", "--out", "./pump", "--force", "--epochs", 1000, memory_bytes=2**33
    ) as process:
        assert any(": epoch 1 of" in line for line in process.stderr)
        exit_code, _, errors = interrupt_process(process)
    assert (exit_code, errors.splitlines()[-1]) == (130, INTERRUPT_MESSAGE)
    assert read_files(work_directory) == files_before
