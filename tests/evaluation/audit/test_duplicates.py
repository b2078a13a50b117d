import shutil

import pytest
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.audit import get_single_finding, list_finding_kinds
from helpers.simulated_datasets import write_class
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.augmentation import apply_codec
from humscope.preprocessing.simulator import RATE, simulate
from humscope.preprocessing.writing import write_wav
from humscope.training.auditing import audit_folder


@pytest.mark.parametrize("codec", [None, "mp3", "aac", "opus"])
def test_duplicate_is_found_across_label_codec_rate_and_gain(tmp_path, codec):
    original_path = write_class(tmp_path, "healthy")[3]
    write_class(tmp_path, "faulty", fault="squeal")
    copy_path = tmp_path / "faulty" / "copy.wav"
    if codec:
        decoded = apply_codec(Recording(original_path).read(), RATE, codec=codec, bit_rate=48_000)
        write_wav(copy_path, -0.5 * soxr.resample(decoded, RATE, 44_100), 44_100)
    else:
        shutil.copy(original_path, copy_path)
    finding = get_single_finding(tmp_path, "duplicate")
    assert set(finding.files) == {original_path, copy_path}
    assert "2 labels" in finding.message


@settings(max_examples=10)
@given(st.integers(RATE // 4, 5 * RATE // 2), st.integers(0, 1000))
def test_half_second_overlap_is_found_at_any_offset(tmp_path_factory, offset, seed):
    directory, samples = tmp_path_factory.mktemp("segments"), simulate("wash", duration_s=6, seed=seed)
    write_wav(directory / "a.wav", samples[: 3 * RATE], RATE)
    write_wav(directory / "b.wav", samples[offset : offset + 3 * RATE], RATE)
    assert list_finding_kinds(directory) == ["overlap"]


def test_overlap_is_found_late_in_a_long_recording(tmp_path):
    samples = simulate("spin", duration_s=50, rate=8000)
    write_wav(tmp_path / "complete.wav", samples, 8000)
    write_wav(tmp_path / "segment.wav", samples[345_678:365_678], 8000)
    assert list_finding_kinds(tmp_path) == ["overlap"]


def test_periodic_real_machines_are_not_linked(recordings_directory):
    assert audit_folder(recordings_directory / "compressor").links == []
