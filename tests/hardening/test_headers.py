"""Files whose headers declare far more audio than they hold."""

import json
import struct
from pathlib import Path

import av
import numpy as np
import pytest

from helpers.audio import RATE, simulate_states
from helpers.processes import run_with_limits

PCM = (simulate_states("ok")[: 2 * RATE] * 32767).astype("<i2")


def build_wav(*, channels=1, rate=RATE, data_bytes=PCM.nbytes, form=b"RIFF", chunk=b""):
    layout = struct.pack("<IHHIIHH", 16, 1, channels, rate, 2 * rate * channels % 2**32, 2 * channels % 2**16, 16)
    body = b"WAVE" + chunk + b"fmt " + layout + b"data" + struct.pack("<I", data_bytes) + PCM.tobytes()
    return form + struct.pack("<I", min(data_bytes + 36, 2**32 - 1)) + body


def build_50_day_flac(path):
    with av.open(path, "w") as container:
        stream = container.add_stream("flac", RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(PCM[np.newaxis], "s16", "mono")
        frame.sample_rate = RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    data = bytearray(path.read_bytes())
    data[21:26] = bytes([data[21] | 0x0F]) + b"\xff" * 4  # the 36 bits of STREAMINFO that count the samples
    return data


INVALID_FILES = {
    "5000-channels.wav": (
        build_wav(channels=5000),
        ("the audio has 5000 channels; the limit is 32", "not audio, or damaged"),
    ),
    "200-channels.wav": (build_wav(channels=200), ("the audio has 200 channels; the limit is 32",)),
    "no-channels.wav": (build_wav(channels=0), ("not audio, or damaged",)),
    "nine-hours-at-1-hz.wav": (build_wav(rate=1), ("the sample rate is 1 Hz",)),
    "2-ghz.wav": (build_wav(rate=2_000_000_000), ("the sample rate is 2000000000 Hz",)),
    "4-gb-of-tags.wav": (build_wav(chunk=b"LIST" + struct.pack("<I", 2**32 - 2) + b"INFO"), ("not audio, or damaged",)),
}


@pytest.fixture
def overstated_files(work_directory):
    """Each file holds the same two seconds."""
    (directory := work_directory / "headers").mkdir()
    sizes = b"ds64" + struct.pack("<IQQQI", 28, 2**50 + 72, 2**50, 2**49, 0)
    files = {
        "valid.wav": build_wav(),
        "34-hours.wav": build_wav(data_bytes=4_000_000_000),
        "1000-years.wav": build_wav(form=b"RF64", chunk=sizes, data_bytes=2**32 - 1),
        "50-days.flac": build_50_day_flac(directory / "50-days.flac"),
    }
    for name, data in (files | {name: data for name, (data, _) in INVALID_FILES.items()}).items():
        (directory / name).write_bytes(data)
    return list(files)


@pytest.mark.parametrize("model", ["pump", "washer"])
def test_check_scores_actual_audio_and_reports_invalid_headers(overstated_files, model):
    exit_code, output, _ = run_with_limits("check", "headers", "--model", model, "--json")
    rows = {Path(row["file"]).name: row for row in map(json.loads, output.splitlines())}
    assert exit_code == 1
    assert {name: (rows[name]["duration_s"], rows[name]["score"]) for name in overstated_files} == dict.fromkeys(
        overstated_files, (2.0, rows["valid.wav"]["score"])
    )
    for name, (_, causes) in INVALID_FILES.items():
        assert rows[name]["error"].startswith(tuple(f"headers/{name}: {cause}" for cause in causes))


def test_audit_uses_actual_audio_despite_headers(overstated_files):
    exit_code, output, _ = run_with_limits("audit", "headers", "--json")
    files_by_kind = {"duplicate": set(), "unreadable": set()}
    for finding in map(json.loads, output.splitlines()):
        files_by_kind.setdefault(finding["kind"], set()).update(Path(file).name for file in finding["files"])
    assert (exit_code, files_by_kind["duplicate"], files_by_kind["unreadable"]) == (
        1,
        set(overstated_files),
        set(INVALID_FILES),
    )


def test_learn_ignores_declared_duration(overstated_files, work_directory):
    exit_code, _, errors = run_with_limits("learn", "headers/1000-years.wav", "--out", "./new")
    assert (exit_code, " 2 s" in errors, (work_directory / "new").exists()) == (1, True, False), errors
