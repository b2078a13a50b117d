"""Batches on local worker processes and on a Dask cluster."""

import csv
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

import humscope
from helpers.audio import RATE, simulate_states, write_states
from helpers.processes import HUMSCOPE, TIMEOUT_S, get_free_port, is_listening, start_process, wait_until
from humscope.batch.job import BatchJob
from humscope.batch.listing import InputFile
from humscope.batch.workers import check_on_pool
from humscope.core.errors import ModelError
from humscope.core.results import CheckFailure, Result
from humscope.kinds.profile.model import Profile

FILE_COUNT = 160


@pytest.fixture(scope="module")
def batch_directory(tmp_path_factory):
    """Its subdirectory clips/ is large enough to start a pool: links to two clips, and one unreadable file."""
    directory = tmp_path_factory.mktemp("batch")
    clips = [write_states(directory / f"{state}.wav", state) for state in ("fault", "ok", "ok")]
    (directory / "clips").mkdir()
    for index in range(FILE_COUNT - 1):
        (directory / "clips" / f"{index}.wav").symlink_to(clips[index % 3])
    (directory / "clips" / "7b.wav").write_text("not audio")
    return directory


@pytest.fixture(scope="module")
def start_check(batch_directory, pump_directory):
    """`start_check(table_path, *flags, **popen_options)` is a context manager that yields the running command."""

    def start_command(table_path, *flags, **popen_options):
        command = (*HUMSCOPE, "check", "clips", "--model", pump_directory, "--out", table_path, *flags)
        return start_process(*command, cwd=batch_directory, **popen_options)

    return start_command


@pytest.fixture(scope="module")
def expected_lines(batch_directory, start_check):
    """The table of an uninterrupted batch."""
    with start_check("complete.csv") as process:
        assert process.wait() == 1
    return read_lines(batch_directory / "complete.csv")


def read_lines(path):
    return path.read_text().splitlines() if path.exists() else []


def has_exited(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def test_pool_gives_the_rows_of_a_single_process(batch_directory, pump_directory, expected_lines):
    rows = list(csv.DictReader(expected_lines))
    failed_row = rows.pop(8)
    model = humscope.load(pump_directory)
    scores = [model.check(batch_directory / "clips" / f"{index}.wav").score for index in range(3)]
    assert failed_row["file"] == "clips/7b.wav"
    assert failed_row["error"] == "clips/7b.wav: not audio, or damaged or incomplete."
    assert [row["file"] for row in rows] == [f"clips/{index}.wav" for index in range(FILE_COUNT - 1)]
    assert [float(row["score"]) for row in rows] == pytest.approx((scores * FILE_COUNT)[: FILE_COUNT - 1], abs=1e-3)


def test_killed_batch_stops_its_workers_and_resumes_with_each_row_once(batch_directory, start_check, expected_lines):
    table_path = batch_directory / "killed.csv"
    with start_check(table_path) as process:
        wait_until(lambda: len(read_lines(table_path)) > 20)
        workers = psutil.Process(process.pid).children()
    wait_until(lambda: all(map(has_exited, workers)), "the workers to exit")
    resumed_count = table_path.read_text().count("\n") - 2  # Without the header and the file that is retried.
    assert resumed_count < FILE_COUNT - 1
    with start_check(table_path, "--json", stdout=subprocess.PIPE) as process:
        assert len(process.stdout.readlines()) == FILE_COUNT - resumed_count
        assert process.wait() == 1
    assert sorted(read_lines(table_path)) == sorted(expected_lines)


@pytest.mark.skipif(os.process_cpu_count() < 2, reason="a single core starts no pool")
def test_killed_worker_does_not_change_the_table(batch_directory, start_check, expected_lines):
    table_path = batch_directory / "worker.csv"
    with start_check(table_path) as process:
        wait_until(lambda: len(read_lines(table_path)) > 1)
        next(child for child in psutil.Process(process.pid).children() if "spawn_main" in str(child.cmdline())).kill()
        assert process.wait(TIMEOUT_S) == 1
    assert read_lines(table_path) == expected_lines


def test_file_that_always_kills_its_worker_is_the_only_failure(pump_directory):
    class CrashingPool:
        worker_count = 2
        submit_files = staticmethod(list)

        def wait_for_outcomes(self, files):
            return None if "20" in files else [Result(file=file, verdict="normal", reason="") for file in files]

        def restart_workers(self):
            pass

    inputs = [InputFile(str(index), 1, "", "") for index in range(400)]
    job = BatchJob.from_model(humscope.load(pump_directory), {})
    outcomes = [outcome for _, outcome in check_on_pool(CrashingPool(), job, inputs)]
    assert [outcome.file for outcome in outcomes] == [input_file.file for input_file in inputs]
    assert [outcome.file for outcome in outcomes if isinstance(outcome, CheckFailure)] == ["20"]


def test_worker_rejects_a_model_that_changed_during_the_batch(pump_directory, tmp_path):
    model_directory = shutil.copytree(pump_directory, tmp_path / "copy")
    job = BatchJob.from_model(humscope.load(model_directory), {})
    with Profile.edit(model_directory) as profile:
        profile.add_healthy(simulate_states("ok"), sample_rate=RATE)
    with pytest.raises(ModelError, match="changed while it was in use"):
        job.check_files(["any.wav"])


def test_cluster_that_loses_a_worker_gives_the_local_table(batch_directory, start_check, expected_lines, tmp_path):
    from distributed import Client

    port, table_path = get_free_port(), batch_directory / "cluster.csv"
    address, dask = f"tcp://127.0.0.1:{port}", (sys.executable, "-m", "dask")
    loopback_flags = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
    worker_flags = (*loopback_flags, "--no-nanny", "--nthreads", 1, "--local-directory", tmp_path)
    with ExitStack() as stack:
        stack.enter_context(start_process(*dask, "scheduler", "--port", port, *loopback_flags, cwd=tmp_path))
        workers = [
            stack.enter_context(start_process(*dask, "worker", address, *worker_flags, cwd=tmp_path)) for _ in range(2)
        ]
        wait_until(lambda: is_listening(port), "the scheduler")
        with Client(address, timeout=TIMEOUT_S) as client:
            client.wait_for_workers(2, timeout=TIMEOUT_S)
        with start_check(table_path, "--scheduler", address) as process:
            wait_until(lambda: len(read_lines(table_path)) > 1)
            workers[0].kill()
            assert len(read_lines(table_path)) < FILE_COUNT
            assert process.wait(TIMEOUT_S) == 1
    assert read_lines(table_path) == expected_lines
    assert list(tmp_path.glob("**/humscope-*/label_meta.json")), "the workers must receive the model"


def test_unreachable_scheduler_is_a_usage_error(run_cli, batch_directory, pump_directory, monkeypatch):
    monkeypatch.setattr("humscope.batch.cluster._TIMEOUT_S", 0.2)
    address = f"tcp://127.0.0.1:{get_free_port()}"
    exit_code, _, errors = run_cli(
        "check", batch_directory / "ok.wav", "--model", pump_directory, "--scheduler", address
    )
    assert exit_code == 2
    assert f"{address}: no Dask scheduler answers" in errors
