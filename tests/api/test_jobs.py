import json
import shutil
from contextlib import closing
from dataclasses import asdict

import pytest

from helpers.processes import wait_until
from humscope.api.jobs import CommandProcess, DatasetSource, JobManager, decode_log_event
from humscope.api.library import list_model_names
from humscope.core.console import LogEvent, Progress
from humscope.core.errors import DataError, UsageError
from humscope.ui.job_status import read_job_report
from humscope.ui.train_tab import render_dataset_audit

EXIT_TIMEOUT_S = 300


@pytest.fixture
def dataset(write_clip, tmp_path):
    """A zip of the directory `tmp_path / "set"`, which has a duplicate and an unreadable file."""
    for name, fault, seeds in (("healthy", None, (30, 31, 32)), ("faulty", "bearing", (40, 41, 42))):
        (tmp_path / "set" / name).mkdir(parents=True)
        for seed in seeds:
            shutil.copy(write_clip(fault, seed), tmp_path / "set" / name)
    shutil.copy(write_clip(None, 30), tmp_path / "set/healthy/copy.wav")
    (tmp_path / "set/faulty/broken.wav").write_text("not audio")
    return DatasetSource(tmp_path / shutil.make_archive(tmp_path / "upload", "zip", tmp_path, "set"))


@pytest.fixture
def job_manager(home_directory):
    with closing(JobManager()) as manager:
        yield manager


@pytest.mark.parametrize(
    "event",
    [
        LogEvent("info", "stage1: epoch 3 of 10", progress=Progress("stage1", 3, 10, "epoch")),
        LogEvent("info", "Reading: 120 of 400", progress=Progress("Reading", 120, 400)),
        LogEvent("error", "has no faults.", path="/data/\udcff", advice="LEARN_PROFILE"),
    ],
)
def test_json_line_is_decoded(event):
    assert decode_log_event(json.dumps(asdict(event)) + "\n") == event


@pytest.mark.parametrize("line", ["Held out: 3 of 10", "Error: from a library", '{"level": 3}', "42", ""])
def test_other_line_becomes_a_plain_event(line):
    assert decode_log_event(line + "\n") == LogEvent("info", line)


def test_failed_process_reports_the_error_of_the_command(home_directory):
    process = CommandProcess(["check", "a.wav", "--model", "nothing"])
    assert process.wait_for_exit(EXIT_TIMEOUT_S) == "failed"
    assert process.error.message.startswith("no model here")
    assert process.error.path == str(home_directory / "models/nothing")


def test_zip_is_unpacked_only_during_the_block(dataset):
    with dataset.open_directory() as directory:
        assert sorted(path.name for path in directory.iterdir()) == ["faulty", "healthy"]
    assert not directory.exists()


def test_audit_names_files_from_the_dataset_root(dataset):
    lines = render_dataset_audit(dataset).splitlines()
    assert any("Duplicate." in line and "copy.wav" in line for line in lines)
    assert any("Unreadable." in line and "set/faulty/broken.wav" in line for line in lines)
    assert "humscope-data-" not in "".join(lines)


def test_missing_directory_is_named_in_the_error(tmp_path):
    with pytest.raises(DataError, match="nowhere: no such directory"):
        render_dataset_audit(DatasetSource(tmp_path / "nowhere"))


def test_second_job_is_rejected_and_cancelling_cleans_up(job_manager, dataset):
    job = job_manager.start_training(dataset, "net", kind="two-stage", epochs=10_000)
    with pytest.raises(UsageError, match="Training net is still running"):
        job_manager.start_training(dataset, "other", kind="two-stage")
    job_manager.cancel_job()
    assert job.state == "cancelled"
    assert not job.data_directory.exists()
    assert list_model_names() == ["washer"]


def test_training_reports_warnings_and_epoch_progress(job_manager, dataset, tmp_path):
    (tmp_path / "set/faulty/broken.wav").unlink()
    process = job_manager.start_training(
        DatasetSource(tmp_path / "set"), "net", kind="two-stage", epochs=10_000
    ).process
    wait_until(lambda: process.state != "running" or (process.progress and process.progress.unit == "epoch"))
    assert process.state == "running", process.events
    assert process.progress.total == 10_000
    assert any("copy.wav" in warning.message for warning in process.warnings)


def test_evaluation_with_an_unreadable_file_yields_a_report(job_manager, model_name, dataset):
    job = job_manager.start_evaluation(dataset, model_name)
    job.process.wait_for_exit(EXIT_TIMEOUT_S)
    assert job.state == "done", job.process.events
    assert "broken.wav" in read_job_report(job)
    assert "humscope-data-" not in read_job_report(job)
