"""Imitations of the files that recorders, phones and cameras leave. Their manifest has the expected verdicts."""

import csv

import pytest

import humscope
from humscope.core.filesystem import find_files, list_recordings
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.quality import find_quality_problem, is_audible


@pytest.fixture(scope="module")
def cases_directory(recordings_directory):
    return recordings_directory / "field-cases"


@pytest.fixture(scope="module")
def manifest_rows(cases_directory):
    return list(csv.DictReader((cases_directory / "MANIFEST.csv").read_text(encoding="utf-8").splitlines()))


def test_a_directory_scan_finds_every_case(cases_directory, manifest_rows):
    assert set(find_files([cases_directory])) == {cases_directory / row["file"] for row in manifest_rows}


def test_each_case_gets_its_expected_verdict(recordings_directory, cases_directory, manifest_rows):
    healthy_paths = list_recordings(recordings_directory / "mimii/pump/id_00/normal")[:9]
    models = {"pump": humscope.learn(healthy_paths), "washer": humscope.load()}
    assert len(manifest_rows) == 14
    for row in manifest_rows:
        result = models[row["model"]].check(cases_directory / row["file"])
        assert result.verdict in row["expected"].split(" or "), (row["file"], result.reason)
        assert result.cause not in ("silent", "no_machine") and "stopped" not in result.reason


def test_a_tone_above_the_band_of_the_profile_is_named(recordings_directory, cases_directory, manifest_rows):
    (row,) = (row for row in manifest_rows if row["file"] == "tone_9khz_10db_over_pump.flac")
    profile = humscope.learn(list_recordings(recordings_directory / "mimii/pump/id_00/normal")[:9])
    result = profile.check(cases_directory / row["file"])
    assert result.verdict in row["expected"].split(" or ")
    assert "tone at 9 kHz, 10 dB louder than the machine" in result.reason


def test_a_thump_on_a_washer_is_found_with_its_rate(cases_directory):
    findings = humscope.load().check(cases_directory / "washer_thump_as_loud_as_washer.flac").findings
    assert findings[0].rate_hz == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize(
    ("name", "duration_s", "omission_kinds"),
    [
        ("healthy_header_never_finalized.wav", 10, []),
        ("faulty_after_stale_header_length.wav", 13, []),
        ("healthy_preallocated_zero_tail.wav", 17, ["silence"]),
        ("faulty_one_bad_frame.mp3", 10, ["unreadable"]),
        ("faulty_undecodable_first_track.mov", 10, ["track"]),
        ("faulty_default_track_second.mp4", 10, ["track"]),
        ("faulty_camera.ts", 10, []),
        ("faulty_i2s_24_bit_in_32.wav", 10, []),
    ],
)
def test_the_reader_names_what_it_left_out(cases_directory, name, duration_s, omission_kinds):
    recording = Recording(cases_directory / name)
    assert is_audible(recording.read())
    assert recording.stats.duration_s == pytest.approx(duration_s, abs=0.05)
    assert [omission.kind for omission in recording.omissions] == omission_kinds
    assert find_quality_problem(recording.stats, min_duration_s=1) is None
