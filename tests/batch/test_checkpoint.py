"""Writing and resuming the table of `humscope check --out`."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import humscope
from helpers.audio import RATE, simulate_states, write_states
from helpers.processes import run_with_limits
from humscope.batch.runner import check_batch
from humscope.kinds.profile.model import Profile

CLIP_NAMES = ["0.wav", "1.wav", "2.wav"]
CSV_PATH = Path("results.csv")
TABLE_NAMES = ["results.csv", "results.json", "results.jsonl"]


@pytest.fixture
def check_into_table(run_cli, pump_directory, tmp_path, monkeypatch):
    """Check three clips into a table, and return (exit code, names of the files that were checked, standard error)."""
    monkeypatch.chdir(tmp_path)
    for index, name in enumerate(CLIP_NAMES):
        write_states(tmp_path / "clips" / name, "ok", seed=100 + index)

    def run_check(*options, table_path=CSV_PATH, model=pump_directory, paths=("clips",)):
        exit_code, output, errors = run_cli("check", *paths, "--model", model, "--out", table_path, "--json", *options)
        return exit_code, [Path(json.loads(line)["file"]).name for line in output.splitlines()], errors

    return run_check


def read_csv_rows():
    return list(csv.DictReader(CSV_PATH.read_text().splitlines()))


@pytest.mark.parametrize(
    ("name", "parse_rows"),
    [
        ("results.csv", lambda text: list(csv.DictReader(text.splitlines()))),
        ("results.json", json.loads),
        ("results.jsonl", lambda text: [json.loads(line) for line in text.splitlines()]),
    ],
)
@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(fraction=st.floats(0, 1))
def test_table_truncated_at_any_byte_is_completed(check_into_table, name, parse_rows, fraction):
    table_path = Path(name)
    check_into_table(table_path=table_path)
    complete_bytes = table_path.read_bytes()
    table_path.write_bytes(complete_bytes[: int(fraction * len(complete_bytes))])
    assert check_into_table(table_path=table_path)[0] == 0
    assert table_path.read_bytes() == complete_bytes
    assert len(parse_rows(complete_bytes.decode())) == 3


@pytest.mark.parametrize("name", TABLE_NAMES)
def test_resumed_results_equal_the_original_ones(check_into_table, pump_directory, name):
    def run_batch():
        items = list(check_batch(humscope.load(pump_directory), [Path("clips")], {}, table_path=Path(name)))
        fields = ("file", "verdict", "reason", "score", "threshold", "duration_s", "level_dbfs", "label", "model")
        return {item.is_resumed for item in items}, {
            tuple(getattr(item.outcome, field) for field in fields) for item in items
        }

    is_resumed, results = run_batch()
    assert (is_resumed, len(results)) == ({False}, 3)
    assert run_batch() == ({True}, results)


@pytest.mark.parametrize("name", TABLE_NAMES)
def test_resumed_result_has_the_intervals_and_the_analyzed_duration(pump_directory, tmp_path, name):
    path = write_states(tmp_path / "long.wav", "fault", "ok", "ok", "silence", "ok", "fault")
    model = humscope.load(pump_directory)
    ((original, _),), ((resumed, is_resumed),) = (
        list(check_batch(model, [path], {}, table_path=tmp_path / name)) for _ in range(2)
    )
    assert (is_resumed, len(original.abnormal_intervals), len(original.omissions)) == (True, 2, 1)
    assert (resumed.abnormal_intervals, resumed.analyzed_s) == (original.abnormal_intervals, original.analyzed_s)
    assert (resumed.reason, resumed.omissions) == (original.reason, [] if name.endswith(".csv") else original.omissions)


def test_only_new_changed_and_unreadable_files_are_checked_again(check_into_table, tmp_path):
    Path("clips/bad.wav").write_text("not audio")
    assert check_into_table(paths=["clips", "clips/0.wav"])[:2] == (1, [*CLIP_NAMES, "bad.wav"])
    write_states("clips/1.wav", "fault")
    write_states("clips/3.wav", "ok")
    Path("clips/0.wav").unlink()
    assert check_into_table(paths=[tmp_path / "clips"])[:2] == (1, ["1.wav", "3.wav", "bad.wav"])
    verdicts = sorted((Path(row["file"]).stem, row["verdict"]) for row in read_csv_rows())
    assert verdicts == [("0", "normal"), ("1", "abnormal"), ("2", "normal"), ("3", "normal"), ("bad", "")]


def test_table_of_another_model_revision_or_option_is_rejected(check_into_table, pump_directory, tmp_path):
    copies = [shutil.copytree(pump_directory, tmp_path / name) for name in ("a", "b")]
    for copy in copies:  # The copies diverge, but have the same id and revision.
        with Profile.edit(copy) as profile:
            profile.teach(copy.name, [simulate_states("fault", seed=seed) for seed in range(3)], sample_rate=RATE)
    check_into_table(model=copies[0])
    original_bytes = CSV_PATH.read_bytes()
    for options, model in (((), pump_directory), ((), copies[1]), (("--channel", 0), copies[0])):
        exit_code, checked_names, errors = check_into_table(*options, model=model)
        assert (exit_code, checked_names, CSV_PATH.read_bytes()) == (2, [], original_bytes)
        assert "another model" in errors
    assert check_into_table("--force")[:2] == (0, CLIP_NAMES)
    assert len(read_csv_rows()) == 3


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("results.csv", "file,group\na.wav,1\n"),
        ("results.jsonl", "notes"),
        ("results.jsonl", '{"file": "a.wav"}\n'),
        ("results.json", "[\n1]"),
        ("results.json", "[\n1\n]\n"),
    ],
)
def test_unrelated_file_is_not_overwritten(check_into_table, name, text):
    Path(name).write_text(text)
    exit_code, _, errors = check_into_table(table_path=name)
    assert (exit_code, Path(name).read_text()) == (2, text)
    assert "--force" in errors


def test_row_with_an_invalid_verdict_is_rejected_by_line_number(check_into_table):
    check_into_table()
    CSV_PATH.write_text(CSV_PATH.read_text().replace("1.wav,normal", "1.wav,fine"))
    exit_code, _, errors = check_into_table()
    assert exit_code == 2
    assert "line 3" in errors


def test_second_writer_of_a_table_is_rejected(check_into_table, pump_directory):
    first_batch = check_batch(humscope.load(pump_directory), [Path("clips")], {}, table_path=CSV_PATH)
    next(first_batch)
    assert "another humscope is writing" in check_into_table()[2]
    first_batch.close()
    assert check_into_table()[:2] == (0, ["1.wav", "2.wav"])


def test_full_disk_is_reported_and_the_batch_resumes(check_into_table, pump_directory):
    arguments = ("check", "clips", "--model", pump_directory, "--out", CSV_PATH)
    exit_code, _, errors = run_with_limits(*arguments, max_file_bytes=600)
    assert (exit_code, errors) == (1, "Error: results.csv: could not be written (File too large).\n")
    complete_row_count = CSV_PATH.read_text().count("\n") - 1
    assert check_into_table()[:2] == (0, CLIP_NAMES[complete_row_count:])
    assert len(read_csv_rows()) == 3
