"""Two processes that write one model."""

from contextlib import ExitStack

import humscope
from helpers.processes import read_files, run_with_limits, start_with_limits, wait_for_exit
from humscope.core.filesystem import acquire_writer_lock
from humscope.storage.model_store import acquire_model_lock


def run_concurrently(directory, *commands):
    """Hold the model's lock until every process waits for it, so that they contend."""
    with ExitStack() as stack:
        with acquire_model_lock(directory):
            processes = [stack.enter_context(start_with_limits(*command)) for command in commands]
            for process in processes:
                line = process.stderr.readline()
                while line and "Waiting for another humscope" not in line:
                    line = process.stderr.readline()
                assert line, "The process exited without waiting for the lock."
        return [wait_for_exit(process) for process in processes]


def test_concurrent_teach_commands_are_both_saved(work_directory):
    clips_by_fault = {"squeal": "data/faulty/1.wav", "whine": "data/faulty/3.wav"}
    commands = [("teach", clip, "--model", "./pump", "--fault", fault) for fault, clip in clips_by_fault.items()]
    assert [exit_code for exit_code, _, _ in run_concurrently(work_directory / "pump", *commands)] == [0, 0]
    profile = humscope.load(work_directory / "pump")
    assert (set(profile.faults), profile.revision) == (set(clips_by_fault), 3)


def test_second_new_model_with_same_name_is_rejected(work_directory):
    classes = ("healthy", "faulty")
    outcomes = run_concurrently(
        work_directory / "new", *(("learn", f"data/{name}", "--out", "./new") for name in classes)
    )
    exit_codes = [exit_code for exit_code, _, _ in outcomes]
    assert sorted(exit_codes) == [0, 2]
    assert "a model is already there" in outcomes[exit_codes.index(2)][2]
    clip = next((work_directory / "data" / classes[exit_codes.index(0)]).iterdir())
    assert humscope.load(work_directory / "new").check(clip).verdict == "normal"


def test_second_training_of_one_model_is_rejected_immediately(work_directory):
    files_before = read_files(work_directory)
    with acquire_writer_lock(work_directory / "pump", "training this model"):
        exit_code, _, errors = run_with_limits("train", "data", "--out", "./pump", "--force")
    assert (exit_code, "another humscope is training this model" in errors) == (2, True), errors
    assert read_files(work_directory) == files_before
