"""On a read-only or full disk, the error names the path and existing files are unchanged."""

import pytest

from helpers.processes import read_files, run_with_limits

LEARN = ("learn", "data/healthy", "--out", "./pump", "--force")
TEACH = ("teach", "data/faulty", "--model", "./pump", "--fault", "squeal")
REPORT = ("check", "data/healthy/0.wav", "--model", "./pump", "--report", "old.html")
AUDIT = ("audit", "data", "--out", "old.csv", "--force")
EVALUATE = ("evaluate", "data", "--model", "./pump", "--out", "old", "--robustness-clips", 0)


@pytest.fixture
def files_before(work_directory):
    (work_directory / "old").mkdir()
    for name in ("old.html", "old.csv", "old/report.html"):
        (work_directory / name).write_text("<title>An earlier run · humscope</title>", encoding="utf-8")
    (work_directory / "old/metrics.json").write_text('{"format_version": 1, "data": "an earlier run"}')
    return read_files(work_directory)


def get_command_name(value):
    return value[0] if isinstance(value, tuple) else None


@pytest.mark.parametrize(
    ("command", "path_name"),
    [
        (LEARN, "pump"),
        (TEACH, "pump"),
        (REPORT, "old.html"),
        (("check", "data", "--model", "./pump", "--out", "new.csv"), "new.csv"),
        (AUDIT, "old.csv"),
        (EVALUATE, "metrics.json"),
        (("train", "data", "--out", "./pump", "--force"), "pump"),
        (("export", "--out", "device"), "device"),
        (("watch", "data/healthy/0.wav", "--model", "./pump"), "history.sqlite"),
    ],
    ids=get_command_name,
)
def test_read_only_disk_error_names_the_path(work_directory, files_before, monkeypatch, command, path_name):
    monkeypatch.setenv("HUMSCOPE_HOME", str(work_directory))
    for directory in (work_directory, work_directory / "old", work_directory / "pump"):
        directory.chmod(0o555)
    exit_code, output, errors = run_with_limits(*command)
    assert (exit_code, output) == (1, "")
    assert f"{path_name}: could not be written" in errors.splitlines()[-1]
    assert read_files(work_directory) == files_before


def test_read_only_table_is_unchanged(work_directory, files_before):
    (work_directory / "old.csv").chmod(0o444)
    exit_code, _, errors = run_with_limits("check", "data", "--model", "./pump", "--out", "old.csv", "--force")
    assert exit_code == 1
    assert "old.csv: could not be written" in errors
    assert read_files(work_directory) == files_before


def test_model_on_read_only_disk_checks(work_directory):
    for directory in (work_directory, work_directory / "pump"):
        directory.chmod(0o555)
    exit_code, output, _ = run_with_limits("check", "data/faulty/1.wav", "--model", "./pump")
    assert (exit_code, "ABNORMAL" in output) == (0, True)


@pytest.mark.parametrize(
    ("command", "path_name", "max_file_bytes"),
    [
        (LEARN, "pump", 100_000),
        (TEACH, "pump", 100_000),
        (REPORT, "old.html", 10_000),
        (AUDIT, "old.csv", 50),
        (EVALUATE, "report.html", 10_000),
    ],
    ids=get_command_name,
)
def test_full_disk_keeps_existing_files(work_directory, files_before, command, path_name, max_file_bytes):
    exit_code, _, errors = run_with_limits(*command, max_file_bytes=max_file_bytes)
    assert exit_code == 1
    assert f"{path_name}: could not be written" in errors.splitlines()[-1]
    assert read_files(work_directory) == files_before
