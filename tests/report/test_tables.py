"""Tables and label tracks."""

import csv
import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.results import MODEL, TONE, build_result
from humscope.core.errors import UsageError
from humscope.core.results import CheckFailure, ModelRef, WindowScore
from humscope.report.tables import MAX_CSV_INTERVALS, TableFormat, write_label_track, write_table

OUTCOMES = [
    build_result(scores=[-1.5], file="=cmd().wav", findings=[TONE], model=ModelRef("@pump", "abc", 2)),
    CheckFailure('펌프, "1".wav', "the file is empty.", MODEL),
]


def test_csv_escapes_formulas_but_not_negative_numbers(tmp_path):
    with write_table(tmp_path / "results.CSV", OUTCOMES).open(encoding="utf-8") as file:
        result, failure = csv.DictReader(file)
    assert (result["file"], result["model"], result["score"]) == ("'=cmd().wav", "'@pump", "-1.5")
    assert (result["findings"], result["model_revision"], result["error"]) == (TONE.text, "2", "")
    assert (failure["file"], failure["verdict"]) == ('펌프, "1".wav', "")
    assert failure["error"] == '펌프, "1".wav: the file is empty.'


@pytest.mark.parametrize("outcomes", [OUTCOMES, []])
def test_json_formats_store_the_complete_outcomes(tmp_path, outcomes):
    expected = [outcome.to_dict() for outcome in outcomes]
    assert json.loads(write_table(tmp_path / "results.json", outcomes).read_text()) == expected
    lines = write_table(tmp_path / "results.jsonl", outcomes).read_text().splitlines()
    assert [json.loads(line) for line in lines] == expected


def test_unknown_suffix_is_rejected(tmp_path):
    with pytest.raises(UsageError, match=r"\.csv"):
        write_table(tmp_path / "results.xlsx", OUTCOMES)


@given(st.text(alphabet='=+-@;,"\t\r\n a', min_size=1))
def test_any_file_name_gives_one_csv_line_without_a_formula(name):
    table = TableFormat(Path("results.csv"))
    line = table.format_line(CheckFailure(name, "bad", MODEL))
    cells = table.parse_line(line)
    assert len(line.splitlines()) == 1
    assert cells["error"] == f"{cells['file']}: bad"
    assert not any(part.strip().startswith(tuple("=+-@")) for part in re.split("[;\t]", cells["file"]))


def test_label_track_has_audacity_format(tmp_path):
    result = build_result(label="worn\tbelt\n2", findings=[TONE], abnormal_intervals=[WindowScore(5, 15, 7)])
    assert write_label_track(tmp_path / "labels.txt", result).read_text().splitlines() == [
        "10.000000\t15.000000\tnew tone at 2 kHz",
        "\\\t1900.000000\t2100.000000",
        "5.000000\t15.000000\tabnormal: worn belt 2",
    ]


def test_label_track_of_a_failure_is_empty(tmp_path):
    assert write_label_track(tmp_path / "labels.txt", CheckFailure("a.wav", "not audio.", MODEL)).read_text() == ""


@pytest.mark.parametrize(("verdict", "text"), [("normal", "passing sound"), ("cannot_judge", "inconclusive interval")])
def test_label_of_an_interval_names_no_fault_unless_the_verdict_is_abnormal(tmp_path, verdict, text):
    path = write_label_track(tmp_path / "labels.txt", build_result(verdict, label="spin"))
    assert path.read_text() == f"10.000000\t15.000000\t{text}\n"


def test_csv_counts_all_intervals_and_lists_the_strongest(tmp_path):
    results = [build_result(scores=(4, 1, 7.5), analyzed_s=12.5), build_result(scores=range(4, 10_004))]
    short_row, long_row = csv.DictReader(write_table(tmp_path / "results.csv", results).read_text().splitlines())
    assert (short_row["analyzed_s"], short_row["abnormal_intervals"]) == ("12.5", "0-5 s: 4 | 10-15 s: 7.5")
    intervals = long_row["abnormal_intervals"].split(" | ")
    assert (long_row["abnormal_interval_count"], len(intervals)) == ("10000", MAX_CSV_INTERVALS)
    assert intervals[-1] == "49995-50000 s: 10003"
