"""Reading healthy audio into a profile, and setting its threshold."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import humscope
from helpers.audio import RATE
from humscope.core.errors import AudioError, DataError, UsageError
from humscope.kinds.profile import segments
from humscope.kinds.profile.metrics import approximate_t_quantile
from humscope.preprocessing.augmentation import apply_codec
from humscope.preprocessing.writing import write_wav


def test_concatenated_recording_gives_the_same_profile_as_its_clips(trained_profile, simulate_clip):
    profile = humscope.learn((np.concatenate([simulate_clip(seed) for seed in range(9)]), RATE))
    assert (profile.healthy_s, profile.window_s, profile.warnings) == (90, 10, [])
    expected_score = trained_profile.check(simulate_clip(20), RATE).score
    assert profile.check(simulate_clip(20), RATE).score == pytest.approx(expected_score, abs=0.05)


def test_short_healthy_audio_warns_and_below_the_minimum_is_rejected(simulate_clip):
    profile = humscope.learn(simulate_clip(0, duration_s=20), sample_rate=RATE)
    assert "only 20 s of healthy audio" in profile.warnings[0]
    assert profile.check(simulate_clip(0, "squeal"), RATE).verdict == "abnormal"
    with pytest.raises(DataError, match="Too little healthy audio to learn from: 10 s"):
        humscope.learn(simulate_clip(0), sample_rate=RATE)


def test_outlier_clip_is_reported_and_preserves_sensitivity(simulate_clip):
    clips = [simulate_clip(seed, "squeal" if seed == 4 else None) for seed in range(9)]
    profile = humscope.learn(clips, sample_rate=RATE)
    assert len(profile.warnings) == 1
    assert profile.warnings[0].startswith("Set aside, because it is unlike the rest and would hide faults: clip 5.")
    assert profile.check(simulate_clip(20, "bearing"), RATE).verdict == "abnormal"


def test_outlier_clip_that_is_added_later_is_stored_and_reported(profile, simulate_sources):
    profile.add_healthy(simulate_sources("squeal")[:1])
    assert profile.healthy_s == 27
    assert "Unlike the rest of the healthy audio: clip 1." in " ".join(profile.warnings)


def test_pause_that_is_added_as_healthy_is_reported(simulate_clip):
    profile = humscope.learn([simulate_clip(seed) for seed in range(6)], sample_rate=RATE)
    profile.add_healthy((simulate_clip(7, mode="room", duration_s=20), RATE))
    assert "quieter than the rest: clip 1, clip 1 at 0:10." in " ".join(profile.warnings)


def test_duplicate_and_low_quality_clips_are_skipped(trained_profile, simulate_clip):
    clips = [simulate_clip(seed) for seed in range(9)]
    unusable_clips = [clips[0], np.zeros(3 * RATE), np.clip(100 * simulate_clip(10), -1, 1), simulate_clip(11)[:4000]]
    profile = humscope.learn([*clips, *unusable_clips], sample_rate=RATE)
    assert (profile.healthy_s, profile.threshold) == (90, trained_profile.threshold)
    for expected_text in ("silent", "clipped", "too short", "duplicates: clip 10"):
        assert expected_text in " ".join(profile.warnings)


def test_segments_over_the_batch_limit_are_sampled_evenly(simulate_clip, monkeypatch):
    monkeypatch.setattr(segments, "MAX_BATCH_SEGMENTS", 6)
    clips = [simulate_clip(seed, duration_s=1) for seed in range(30)]
    batch = segments.read_segments(segments.open_recordings(clips, sample_rate=RATE))
    clip_numbers = [int(segment.name.split()[1]) for segment in batch.segments]
    assert len(clip_numbers) == 6
    assert np.diff([0, *clip_numbers, 30]).max() <= 8
    assert "6 of its 30" in batch.warnings[0]


def test_multichannel_profile_keeps_its_channel(simulate_clip):
    def simulate_stereo(seed, first_channel_gain):
        first_channel = first_channel_gain * simulate_clip(seed, "squeal", duration_s=3)
        return np.stack([first_channel, simulate_clip(seed, duration_s=3)])

    profile = humscope.learn([simulate_stereo(seed, 0.5) for seed in range(8)], sample_rate=RATE)
    assert profile.channel == 1
    assert profile.check(simulate_stereo(20, 2), RATE).verdict == "normal"


def test_invalid_arguments_raise_errors_that_name_the_cause(simulate_clip, tmp_path):
    with pytest.raises(UsageError, match=r"false_alarms .*0\.02 for 2%; got 2"):
        humscope.learn(simulate_clip(0), sample_rate=RATE, false_alarms=2)
    with pytest.raises(UsageError, match="sample_rate"):
        humscope.learn(simulate_clip(0))
    with pytest.raises(DataError, match="holds no recordings"):
        humscope.learn(tmp_path)
    with pytest.raises(AudioError, match=r"missing\.wav: no such file"):
        humscope.learn(tmp_path / "missing.wav")


@pytest.mark.parametrize("other_subdirectory", ["abnormal", "Bearing", "normal/background"])
def test_subdirectories_of_mixed_roles_are_rejected(profile, simulate_sources, tmp_path, other_subdirectory):
    for subdirectory in ("normal/monday", other_subdirectory):
        write_wav(tmp_path / subdirectory / "1.wav", *simulate_sources(None)[0])
    with pytest.raises(UsageError, match=f"learned as healthy.*: {other_subdirectory}"):
        humscope.learn(tmp_path)
    with pytest.raises(UsageError, match=r"learned as faulty.*normal/monday"):
        profile.teach("belt", tmp_path)


def test_file_names_of_mixed_roles_are_rejected(simulate_sources, tmp_path):
    for name in ("good1.wav", "bad1.wav"):
        write_wav(tmp_path / name, *simulate_sources(None)[0])
    with pytest.raises(UsageError, match="both healthy and faulty"):
        humscope.learn(tmp_path)


def test_name_of_the_source_directory_implies_no_role(simulate_sources, tmp_path):
    for index, source in enumerate(simulate_sources(None, range(8))):
        write_wav(tmp_path / "Bad Ems" / f"day {index % 2}" / f"{index}.wav", *source)
    assert humscope.learn(tmp_path / "Bad Ems").healthy_s == 24


def test_lower_false_alarm_rate_and_fewer_clips_raise_the_threshold(trained_profile, simulate_clip):
    clips = [simulate_clip(seed) for seed in range(9)]
    assert humscope.learn(clips, sample_rate=RATE, false_alarms=0.002).threshold > trained_profile.threshold
    assert humscope.learn(clips[:5], sample_rate=RATE).threshold > trained_profile.threshold


@given(probability=st.floats(0.85, 1 - 3e-5), degrees_of_freedom=st.integers(10, 12))
def test_t_quantile_approximation_matches_scipy(probability, degrees_of_freedom):
    expected = stats.t.ppf(probability, degrees_of_freedom)
    assert approximate_t_quantile(probability, degrees_of_freedom) == pytest.approx(expected, rel=0.01)


def test_learning_and_checking_import_no_heavy_package(simulate_clip, tmp_path):
    path = write_wav(tmp_path / "healthy.wav", simulate_clip(0, duration_s=20), RATE)
    program = (
        "import sys, humscope; humscope.learn(sys.argv[1]).check(sys.argv[1]);"
        "print({'tensorflow', 'keras', 'librosa', 'scipy', 'sklearn', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True).stdout == "set()\n"


def test_the_same_clips_in_two_formats_are_learned_once(simulate_clip):
    clips = [simulate_clip(seed) for seed in range(6)]
    profile = humscope.learn([*clips, *(apply_codec(clip, RATE, codec="aac") for clip in clips)], sample_rate=RATE)
    assert profile.healthy_s == pytest.approx(60)
    assert any("same audio" in warning for warning in profile.warnings)
    assert profile.check(simulate_clip(20), RATE).verdict == "normal"
    with pytest.raises(DataError, match="no new audio"):
        profile.add_healthy([apply_codec(clips[0], RATE, codec="aac")], sample_rate=RATE)


@pytest.mark.parametrize("hop_s", [1, 2.5, 5])
def test_overlapping_cuts_are_learned_once(simulate_clip, hop_s):
    samples = simulate_clip(0, duration_s=70)
    cuts = [samples[round(start_s * RATE) :][: 10 * RATE] for start_s in np.arange(0, 60.1, hop_s)]
    profile = humscope.learn(cuts, sample_rate=RATE)
    assert 50 <= profile.healthy_s <= 80
    assert profile.check(simulate_clip(20), RATE).verdict == "normal"
