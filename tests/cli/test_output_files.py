"""No command overwrites a file that it did not write."""

import pytest

from helpers.audio import write_states
from humscope.core.errors import UsageError
from humscope.core.outputs import check_directory_replaceable

BEARING_OPTIONS = ("--rpm", 1797, "--balls", 9, "--ball-diameter", 7.94, "--pitch-diameter", 39.04)


@pytest.fixture
def run_check(run_cli, pump_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_states(tmp_path / "clips/healthy/a.wav", "ok")
    write_states(tmp_path / "clips/faulty/b.wav", "fault")
    return lambda *arguments: run_cli("check", *arguments, "--model", pump_directory)


def test_foreign_label_track_is_kept_and_the_batch_continues(run_check, tmp_path):
    (track := tmp_path / "clips/faulty/b.wav.txt").write_text("1.0\t2.0\tmy note\n")
    exit_code, _, errors = run_check("clips", "--labels", "clips")
    assert (exit_code, track.read_text()) == (1, "1.0\t2.0\tmy note\n")
    assert "b.wav.txt" in errors
    assert (tmp_path / "clips/healthy/a.wav.txt").exists()
    assert run_check("clips", "--labels", "clips", "--force")[0] == 0
    assert "abnormal" in track.read_text()


def test_foreign_label_track_is_reported_again_on_resuming(run_check, tmp_path):
    (tmp_path / "clips/faulty/b.wav.txt").write_text("my note")
    assert [run_check("clips", "--out", "table.csv", "--labels", "clips")[0] for _ in range(2)] == [1, 1]


def test_own_label_track_is_replaced_until_it_is_edited(run_check, tmp_path):
    track = tmp_path / "labels/faulty/b.wav.txt"
    run_check("clips", "--labels", "labels")
    content = track.read_text()
    assert "abnormal" in content
    write_states(tmp_path / "clips/faulty/b.wav", "ok")
    assert (run_check("clips", "--labels", "labels")[0], track.read_text()) == (0, "")
    track.write_text(edited_content := content.replace("abnormal", "belt"))
    assert (run_check("clips", "--labels", "labels")[0], track.read_text()) == (1, edited_content)


def test_resuming_writes_the_missing_label_tracks(run_check, tmp_path):
    run_check("clips", "--out", "table.csv", "--labels", "first")
    run_check("clips", "--out", "table.csv", "--labels", "second")
    first, second = ((tmp_path / name / "faulty/b.wav.txt").read_text() for name in ("first", "second"))
    assert first == second != ""


@pytest.mark.parametrize(
    ("command", "name"),
    [("check", "index.html"), ("bearing", "index.html"), ("evaluate", "report.html"), ("evaluate", "metrics.json")],
)
def test_foreign_file_needs_force_and_own_output_does_not(run_check, run_cli, pump_directory, tmp_path, command, name):
    arguments = {
        "check": ("clips", "--model", pump_directory, "--report", name),
        "bearing": ("clips/healthy/a.wav", *BEARING_OPTIONS, "--report", name),
        "evaluate": ("clips", "--model", pump_directory, "--out", ".", "--robustness-clips", 0),
    }[command]
    (path := tmp_path / name).write_text('{"title": "humscope"}')
    exit_code, _, errors = run_cli(command, *arguments)
    assert (exit_code, path.read_text()) == (2, '{"title": "humscope"}')
    assert f"{name}: was not written" in errors
    assert run_cli(command, *arguments, "--force")[0] == 0
    assert run_cli(command, *arguments)[0] == 0


def test_files_without_a_signature_are_foreign_without_their_record(tmp_path):
    (tmp_path / "table.csv").write_text("mine")
    paths = tmp_path / "comparison.json", tmp_path / "report.html"
    with pytest.raises(UsageError, match=r"table\.csv"):
        check_directory_replaceable(*paths, ["table.csv"], force=False)
    paths[0].write_text('{"format_version": 1, "data": "clips"}')
    check_directory_replaceable(*paths, ["table.csv"], force=False)


@pytest.mark.parametrize("arguments", [("clisp", "--force"), ("clips", "clisp", "--force"), ("clips/faulty/b.wav",)])
def test_missing_input_leaves_the_table_unchanged(run_check, tmp_path, arguments):
    run_check("clips", "--out", "table.csv")
    content = (tmp_path / "table.csv").read_bytes()
    (tmp_path / "clips/faulty/b.wav").unlink()
    errors = run_check(*arguments, "--out", "table.csv")[2]
    assert "clisp: no such file" in errors or "b.wav no longer exists" in errors
    assert (tmp_path / "table.csv").read_bytes() == content
