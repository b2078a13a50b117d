"""The command `humscope check`."""

import csv
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import humscope
from helpers.audio import RATE, encode_audio, simulate_states, write_states
from humscope.preprocessing.writing import write_wav
from humscope.storage.history import History

HEAVY_MODULES = {
    *("tensorflow", "keras", "librosa", "sklearn", "scipy.signal", "matplotlib", "rich", "joblib", "distributed"),
    *("filelock", "jinja2"),
}


@pytest.fixture
def run_check(run_cli, pump_directory, tmp_path, monkeypatch):
    """Run `check` with the pump profile, in a directory where clips/ has a healthy, a faulty and a silent clip."""
    monkeypatch.chdir(tmp_path)
    for name, state in (("2.wav", "ok"), ("10.WAV", "fault"), ("deep/2.wav", "silence")):
        write_states(tmp_path / "clips" / name, state)
    for ignored_name in ("notes.txt", "._2.wav"):
        (tmp_path / "clips" / ignored_name).write_text("not audio")
    return lambda *arguments: run_cli("check", *arguments, "--model", pump_directory)


def parse_json_lines(output):
    return [json.loads(line) for line in output.splitlines()]


def test_json_output_equals_the_api_results_in_natural_order(run_check, pump_directory):
    exit_code, output, errors = run_check("clips", "--json")
    files = ("clips/2.wav", "clips/10.WAV", "clips/deep/2.wav")
    assert parse_json_lines(output) == [humscope.load(pump_directory).check(file).to_dict() for file in files]
    left_out = "Left out 1 other file, not of an audio or video type: 'notes.txt'"
    assert (exit_code, errors) == (0, f"3 files: 1 normal, 1 abnormal, 1 cannot judge. {left_out}\n")


def test_closing_count_includes_the_files_that_were_left_out(run_check, tmp_path):
    (directory := tmp_path / "camera").mkdir()
    (directory / "clip.TS").write_bytes(encode_audio(simulate_states("ok"), "mpegts", "aac"))
    (directory / "player.ts").write_text("export const volume = 1;\n" * 50)
    exit_code, _, errors = run_check(directory)
    assert exit_code == 0
    assert errors == "1 file: 1 normal. Left out 1 other file, not of an audio or video type: 'player.ts'\n"


def test_text_output_has_the_verdict_reason_and_findings(run_check, pump_directory):
    result = humscope.load(pump_directory).check("clips/10.WAV")
    _, output, errors = run_check("clips/10.WAV")
    assert output.startswith(f"clips/10.WAV: ABNORMAL\n  {result.reason}\n  - {result.findings[0].text}\n")
    assert errors == ""


def test_text_output_lists_the_hints_below_their_finding(run_cli, write_clip):
    path = write_clip("squeal")
    (finding,) = humscope.load().check(path).findings  # Only the washer model has hints.
    assert len(finding.hints) > 1
    hint_lines = "".join(f"      Hint: {hint}\n" for hint in finding.hints)
    assert f"  - {finding.text}\n{hint_lines}" in run_cli("check", path)[1]


@pytest.mark.usefixtures("run_check")
def test_default_model_is_the_bundled_one_and_prints_the_two_stage_keys(run_cli):
    result = humscope.load().check("clips/2.wav")
    exit_code, output, _ = run_cli("check", "clips/2.wav")
    assert exit_code == 0
    assert f"final_prediction: {result.final_prediction}" in output
    assert "model washer" in output


@pytest.mark.parametrize(
    ("arguments", "expected_exit_code"),
    [
        (["clips"], 0),
        (["clips/2.wav", "--fail-on", "abnormal,cannot_judge"], 0),
        (["clips", "--fail-on", "abnormal"], 3),
        (["clips/deep", "--fail-on", "Abnormal, cannot-judge"], 3),
        (["missing.wav", "clips"], 1),
        (["missing.wav", "clips", "--fail-on", "abnormal"], 3),
        (["clips", "--fail-on", "broken"], 2),
        (["clips", "--out", "results.xlsx"], 2),
        (["clips", "--report", "clips/2.wav"], 2),
        ([], 2),
    ],
)
def test_exit_code(run_check, arguments, expected_exit_code):
    assert run_check(*arguments)[0] == expected_exit_code


def test_unreadable_file_gets_an_error_row_and_does_not_stop_the_batch(run_check):
    exit_code, output, errors = run_check("clips/notes.txt", "clips/2.wav", "--json")
    failure, result = parse_json_lines(output)
    assert (exit_code, failure["file"], failure["verdict"], result["verdict"]) == (1, "clips/notes.txt", None, "normal")
    assert failure["error"].startswith("clips/notes.txt: not audio")
    assert failure["error"] in errors


def test_unlistable_directory_and_broken_link_each_get_an_error_row(run_check, tmp_path, monkeypatch):
    def scan_directory(directory, scandir=os.scandir):  # Permissions would not stop root.
        if str(directory).endswith("deep"):
            raise PermissionError(13, "Permission denied")
        return scandir(directory)

    (tmp_path / "clips/loop.wav").symlink_to("loop.wav")
    monkeypatch.setattr(os, "scandir", scan_directory)
    exit_code, output, errors = run_check("clips", "--json")
    assert (exit_code, [row["verdict"] for row in parse_json_lines(output)]) == (1, ["normal", "abnormal", None, None])
    assert "clips/deep: this directory cannot be listed" in errors


def test_directory_without_recordings_is_an_error(run_check, tmp_path):
    (tmp_path / "empty").mkdir()
    exit_code, _, errors = run_check("empty", "--out", "results.csv")
    assert (exit_code, (tmp_path / "results.csv").exists()) == (1, False)
    assert "empty: holds no recordings" in errors


def test_directory_without_recordings_is_a_warning_if_other_paths_have_some(run_check, tmp_path):
    (tmp_path / "empty").mkdir()
    exit_code, _, errors = run_check("empty", "clips/2.wav")
    assert exit_code == 0
    assert errors.startswith("Warning: empty: holds no recordings")


def test_channel_and_fixed_microphone_are_passed_to_the_model(run_check, tmp_path):
    write_wav(tmp_path / "stereo.wav", np.stack([simulate_states("ok"), simulate_states("fault")], axis=1), RATE)
    write_wav(tmp_path / "loud.wav", 4 * simulate_states("ok"), RATE)
    commands = ("stereo.wav --channel 0", "stereo.wav --channel 1", "loud.wav", "loud.wav --fixed-microphone")
    verdicts = [json.loads(run_check(*command.split(), "--json")[1])["verdict"] for command in commands]
    assert verdicts == ["normal", "abnormal"] * 2


def test_file_name_is_escaped_in_the_terminal_table_and_report(run_check, tmp_path):
    name = os.fsdecode(b"=<script>\x1b[31m\n\xff.wav")
    write_states(tmp_path / name, "fault")
    exit_code, output, _ = run_check(name, "--out", "results.csv", "--report", "report.html", "--history")
    assert exit_code == 0
    assert output.startswith(r"=<script>\x1b[31m\n\udcff.wav: ABNORMAL")
    (row,) = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    assert row["file"].startswith("'=<script>")
    assert "=&lt;script&gt;" in (tmp_path / "report.html").read_text()


def test_report_and_exit_code_include_resumed_rows(run_check, tmp_path):
    run_check("clips", "--out", "results.csv")
    exit_code, _, errors = run_check(
        "clips", "--out", "results.csv", "--report", "report.html", "--fail-on", "abnormal"
    )
    report = (tmp_path / "report.html").read_text()
    assert exit_code == 3
    assert "Saved report.html" in errors
    assert report.index("10.WAV") < report.index("deep/2.wav")


def test_label_tracks_mirror_the_directory_tree(run_check, tmp_path):
    run_check("clips", "--labels", "tracks")
    tracks = {str(path.relative_to(tmp_path / "tracks")): path.read_text() for path in tmp_path.glob("tracks/**/*.txt")}
    assert set(tracks) == {"2.wav.txt", "10.WAV.txt", "deep/2.wav.txt"}
    assert "2.6 kHz" in tracks["10.WAV.txt"]


def test_only_new_results_are_added_to_the_history_and_only_with_the_flag(run_check, pump_directory):
    run_check("clips")
    for _ in range(2):
        run_check("clips/10.WAV", "clips/notes.txt", "--history", "--out", "results.csv")
    with History() as history:
        entries = history.list_entries(humscope.load(pump_directory).id)
    assert [entry.details.file for entry in entries] == ["clips/10.WAV"]


@pytest.mark.usefixtures("run_check")
@pytest.mark.parametrize("is_bundled", [False, True])
def test_small_batch_imports_no_heavy_module_and_starts_no_pool(pump_directory, is_bundled):
    code = "import sys, humscope.cli.main as cli\ntry: cli.main(sys.argv[1:])\nfinally: print(*sys.modules)"
    model_flags = [] if is_bundled else ["--model", pump_directory]
    command = [sys.executable, "-c", code, "check", "clips/10.WAV", *model_flags]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    modules = set(process.stdout.splitlines()[-1].split())
    assert "humscope.batch.runner" in modules
    assert not modules & {*HEAVY_MODULES, "humscope.batch.workers"}
