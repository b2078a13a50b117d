import json

import numpy as np
import pytest

from helpers.audit import get_single_finding
from helpers.simulated_datasets import write_class
from humscope.core.errors import DataError
from humscope.evaluation.audit.checks import audit_for_training
from humscope.preprocessing.simulator import RATE, simulate
from humscope.preprocessing.writing import write_wav
from humscope.training.auditing import audit_folder
from humscope.training.datasets import read_dataset
from humscope.training.splits import build_folds, hold_out


@pytest.fixture
def data_directory(tmp_path):
    return tmp_path / "data"


def write_overlapping_segments(directory, count, *, hop_s=1.3):
    """Write 2 s segments of one recording as segment-0.wav, segment-1.wav and so on."""
    samples = simulate("spin", duration_s=count * hop_s + 2, seed=99)
    starts = (round(index * hop_s * RATE) for index in range(count))
    return [
        write_wav(directory / f"segment-{index}.wav", samples[start : start + 2 * RATE], RATE)
        for index, start in enumerate(starts)
    ]


def get_segment_index(clip):
    return int(clip.path.stem.removeprefix("segment-"))


def test_clean_two_level_data_set_has_no_findings(data_directory, run_cli):
    for parent, faults in (("normal", (None, None)), ("abnormal", ("bearing", "unbalance"))):
        write_class(data_directory, f"{parent}/background", "room")
        for mode, fault in zip(("wash", "spin"), faults, strict=True):
            write_class(data_directory, f"{parent}/{mode}", mode, fault)
    exit_code, output, errors = run_cli("audit", data_directory, "--json")
    assert (exit_code, output) == (0, "")
    assert "0 findings in 72 usable clips" in errors


def test_bad_files_are_reported_without_stopping_the_audit(data_directory, run_cli):
    write_class(data_directory, "healthy")
    healthy_directory = data_directory / "healthy"
    (healthy_directory / "broken.wav").write_text("not audio")
    (healthy_directory / "notes.txt").touch()
    (data_directory / "faulty").mkdir()
    write_wav(healthy_directory / "silent.wav", np.zeros(RATE * 2), RATE)
    exit_code, output, _ = run_cli("audit", data_directory, "--json")
    assert exit_code == 1
    assert {finding["kind"]: finding["files"] for finding in map(json.loads, output.splitlines())} == {
        "empty_class": [str(data_directory / "faulty")],
        "stray": [str(healthy_directory / "notes.txt")],
        "unreadable": [str(healthy_directory / "broken.wav")],
        "silent": [str(healthy_directory / "silent.wav")],
    }


def test_class_from_one_recording_is_a_single_group(data_directory):
    write_class(data_directory, "healthy", count=6)
    segment_paths = write_overlapping_segments(data_directory / "faulty", 6)
    assert get_single_finding(data_directory, "single_group").files == segment_paths
    assert get_single_finding(data_directory, "overlap").files == segment_paths


def test_training_audit_drops_silent_clips_and_groups_linked_clips(data_directory, caplog):
    write_class(data_directory, "healthy", count=10)
    segment_paths = set(write_overlapping_segments(data_directory / "healthy", 3))
    silent_path = write_wav(data_directory / "healthy" / "silent.wav", np.zeros(RATE * 2), RATE)
    clips = audit_for_training(read_dataset(data_directory))
    assert silent_path not in {clip.path for clip in clips}
    assert "silent.wav" in caplog.text
    assert "overlapping segments" in caplog.text
    assert {len(segment_paths & {clip.path for clip in test}) for _, test in build_folds(clips, 4)} == {0, 3}


def test_splits_exclude_overlaps_that_span_several_clips(data_directory):
    write_overlapping_segments(data_directory / "healthy", 30, hop_s=0.45)
    clips = audit_for_training(read_dataset(data_directory))
    for train, test in [hold_out(clips), *build_folds(clips)]:
        distances = np.subtract.outer(list(map(get_segment_index, train)), list(map(get_segment_index, test)))
        assert np.abs(distances).min() >= 4


def test_training_audit_names_every_unreadable_clip(data_directory):
    for path in write_class(data_directory, "healthy", count=4)[:2]:
        path.write_bytes(b"")
    with pytest.raises(DataError, match=r"(?s)00\.wav.*01\.wav"):
        audit_for_training(read_dataset(data_directory))


def test_washer_set_has_background_confound_and_overlaps(recordings_directory):
    kinds = {finding.kind for finding in audit_folder(recordings_directory / "washers").findings}
    assert {"background", "overlap", "single_group"} <= kinds
    assert "duplicate" not in kinds
