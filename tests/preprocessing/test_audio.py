import csv
import pickle
import wave
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import humscope
from humscope.core.errors import AudioError, UsageError
from humscope.core.filesystem import find_files
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.chunks import regroup_chunks
from humscope.preprocessing.quality import count_clipped_samples, find_quality_problem
from humscope.preprocessing.simulator import RATE, simulate
from humscope.preprocessing.writing import write_wav

CAUSES_BY_FILE = {
    "truncated_header.wav": "damaged or incomplete",
    "unfinished.m4a": "damaged or incomplete",
    "video_no_sound.mp4": "no audio stream",
    "float_nan.wav": "non-finite",
    "empty.wav": "empty",
    "text.wav": "not audio",
    "lfs_pointer.wav": "not audio",
    "silence.wav": "silent",
    "short_20ms.wav": "too_short",
    "clipped.wav": "clipped",
}


@pytest.fixture(scope="module")
def washer():
    return humscope.load()


@pytest.fixture(scope="module")
def formats_directory(recordings_directory):
    return recordings_directory / "formats"


def list_manifest_paths(directory, *expectations):
    rows = list(csv.DictReader((directory / "MANIFEST.csv").read_text(encoding="utf-8").splitlines()))
    assert len(rows) > 40
    assert {row["expect"] for row in rows} == {"skip", "refuse", "cannot-judge", "same", "close"}
    # The manifest allows the reference verdict for this file if all of its audio is recovered.
    expectations_by_file = {row["file"]: row["expect"] for row in rows} | {"length_stale.wav": "same"}
    return [directory / file for file, expectation in expectations_by_file.items() if expectation in expectations]


def compute_low_band_spectrum_db(path):
    samples = Recording(path, rate=16_000).read()
    power = np.abs(np.fft.rfft(samples[:24_000].reshape(-1, 160) * np.hanning(160))) ** 2
    return 10 * np.log10(power.mean(axis=0))[1:30]


def test_files_that_are_not_recordings_are_not_listed(formats_directory):
    assert set(list_manifest_paths(formats_directory, "skip")).isdisjoint(find_files([formats_directory]))


def test_undecodable_files_raise_with_the_cause(formats_directory, washer):
    for path in list_manifest_paths(formats_directory, "refuse"):
        with pytest.raises(AudioError, match=f"{path.name}: .*{CAUSES_BY_FILE[path.name]}"):
            washer.check(path)


def test_low_quality_files_cannot_be_judged(formats_directory, washer):
    for path in list_manifest_paths(formats_directory, "cannot-judge"):
        result = washer.check(path)
        assert (result.verdict, result.cause) == ("cannot_judge", CAUSES_BY_FILE[path.name])


def test_every_format_decodes_to_the_reference_duration_and_spectrum(formats_directory, washer):
    expected_db = compute_low_band_spectrum_db(formats_directory / "reference.wav")
    for path in list_manifest_paths(formats_directory, "same", "close"):
        expected_s = 1.5 if path.name == "truncated.wav" else 2
        assert washer.check(path).duration_s == pytest.approx(expected_s, abs=0.05), path.name
        assert np.abs(compute_low_band_spectrum_db(path) - expected_db).mean() < 1, path.name


def test_equivalent_formats_get_the_reference_verdict(formats_directory, washer):
    expected = washer.check(formats_directory / "reference.wav")
    for path in list_manifest_paths(formats_directory, "same"):
        result = washer.check(path)
        assert (result.verdict, result.cause) == (expected.verdict, expected.cause), path.name
        assert result.score == pytest.approx(expected.score, abs=0.02), path.name


@pytest.mark.parametrize(
    ("degrade", "cause"),
    [
        (lambda samples: 0 * samples, "silent"),
        (lambda samples: 0 * samples + 0.25, "silent"),
        (lambda samples: samples[:2000], "too_short"),
        (lambda samples: samples[:0], "too_short"),
        (lambda samples: np.clip(40 * samples, -1, 1), "clipped"),
        (lambda samples: 0.1 * np.clip(40 * samples, -1, 1), "clipped"),
    ],
)
def test_low_quality_audio_gets_no_label_or_score(washer, degrade, cause):
    result = washer.check(degrade(simulate()), RATE)
    assert (result.verdict, result.cause, result.label, result.score) == ("cannot_judge", cause, None, None)
    assert result.final_prediction.startswith("Cannot judge")


@given(st.integers(0, 1000), st.sampled_from([None, "bearing", "unbalance", "squeal"]))
def test_a_peak_normalized_clip_is_not_clipped(seed, fault):
    samples = simulate("spin", fault, duration_s=1, seed=seed)
    assert count_clipped_samples(np.round(samples / np.abs(samples).max() * 32767) / 32767) < 5


@pytest.mark.parametrize("rate", [None, 8_000])
@pytest.mark.parametrize(
    ("start_s", "end_s", "cause"),
    [(0, 15, "silent"), (15, 25, None), (26, 45, "clipped"), (16, 16.5, "too_short"), (50, 60, "too_short")],
)
def test_stats_cover_only_the_interval_that_was_read(rate, start_s, end_s, cause):
    machine = simulate(duration_s=10)
    clipped = np.tile(np.clip(40 * machine, -1, 1), 2)
    recording = Recording(np.concatenate([np.zeros(15 * RATE), machine + 0.1, clipped]), rate=rate, source_rate=RATE)
    samples = recording.read(start_s, end_s)
    assert recording.stats.duration_s == len(samples) / recording.rate
    problem = find_quality_problem(recording.stats, min_duration_s=1)
    assert (problem and problem[0]) == cause


@pytest.mark.parametrize(
    ("exact", "expected_lengths"), [(True, [10, 10, 10, 10, 3]), (False, [12, 28, 3])], ids=["exact", "inexact"]
)
def test_regrouping_keeps_every_sample_in_order(exact, expected_lengths):
    samples = np.arange(2 * 43).reshape(2, -1)
    chunks = [(chunk, 5) for chunk in np.split(samples, [6, 6, 12, 40], axis=1)]
    blocks = [block for block, _ in regroup_chunks(chunks, 2, exact=exact)]
    assert [block.shape[1] for block in blocks] == expected_lengths
    np.testing.assert_array_equal(np.concatenate(blocks, axis=1), samples)


@pytest.mark.parametrize("exact", [True, False])
def test_a_layout_change_ends_a_block(exact):
    chunks = [(np.zeros((1, 3)), 5), (np.zeros((2, 0)), 5), (np.zeros((3, 4)), 5), (np.zeros((3, 2)), 8)]
    blocks = regroup_chunks(chunks, 2, exact=exact)
    assert [(block.shape, rate) for block, rate in blocks] == [((1, 3), 5), ((3, 4), 5), ((3, 2), 8)]


@pytest.mark.parametrize("other_gain", [0, -1, 0.5])
def test_the_loudest_channel_is_selected_without_a_downmix(tmp_path, other_gain):
    samples = simulate(duration_s=1)
    path = write_wav(tmp_path / "stereo.wav", np.column_stack([other_gain * samples, samples]), RATE)
    assert Recording(path).read().std() == pytest.approx(samples.std(), rel=1e-3)
    assert Recording(path, channel=0).read().std() == pytest.approx(abs(other_gain) * samples.std(), rel=1e-3)
    with pytest.raises(AudioError, match="no channel 2"):
        Recording(path, channel=2).read()


@pytest.mark.parametrize(("channels", "rate", "cause"), [(33, RATE, "33 channels"), (1, 1000, "1000 Hz")])
def test_a_layout_outside_the_limits_is_rejected(tmp_path, channels, rate, cause):
    with wave.open(str(tmp_path / "invalid.wav"), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(bytes(2 * channels * 1000))
    with pytest.raises(AudioError, match=f"invalid.wav: .*{cause}"):
        Recording(tmp_path / "invalid.wav").read()


def test_errors_carry_the_path_apart_from_the_detail(tmp_path):
    path = write_wav(tmp_path / "mono.wav", simulate(duration_s=1), RATE)
    for source in (path, tmp_path, tmp_path / "missing.wav"):
        with pytest.raises(AudioError) as error_info:
            Recording(source, channel=1).read()
        assert Path(error_info.value.path) == source
        assert source.name not in error_info.value.detail
        assert str(pickle.loads(pickle.dumps(error_info.value))) == f"{source}: {error_info.value.detail}"
    with pytest.raises(AudioError, match=r"^the audio has no channel 1, only 0 to 0\.$"):
        Recording(np.zeros(RATE), source_rate=RATE, channel=1).read()


def test_an_array_and_its_file_give_equal_results(tmp_path, washer):
    pcm = np.round(simulate() * 32768).astype(np.int16)
    file_result = washer.check(write_wav(tmp_path / "a.wav", pcm / 32768, RATE))
    for samples in (pcm, pcm / 32768, np.column_stack([pcm, pcm]), np.stack([pcm, pcm])):
        assert washer.check(samples, RATE).to_dict() == file_result.to_dict() | {"file": None}
    with pytest.raises(UsageError, match="sample_rate"):
        washer.check(pcm)
    with pytest.raises(UsageError, match="sample_rate"):
        washer.check((pcm, RATE))
    with pytest.raises(AudioError, match="a directory"):
        washer.check(tmp_path)
