"""Excluding pauses and faulty clips from a new profile, and warning about clips of several machines."""

import numpy as np
import pytest

import humscope
from helpers.audio import RATE
from humscope.kinds.profile.model import Profile
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.writing import write_wav


def find_warning(profile, text):
    return next((warning for warning in profile.warnings if text in warning), "")


@pytest.mark.parametrize("faulty_count", [1, 2])
def test_faulty_clips_are_named_and_their_fault_is_still_detected(simulate_sources, faulty_count):
    profile = humscope.learn(simulate_sources(None, range(9)) + simulate_sources("bearing")[:faulty_count])
    warning = find_warning(profile, "would hide faults")
    assert f": {', '.join(['clip 10', 'clip 11'][:faulty_count])}." in warning
    assert warning.endswith("If it is healthy, add it to the profile as healthy sound.")
    assert profile.healthy_s == profile.changes[0]["seconds"] == 27
    assert profile.check(*simulate_sources("bearing", [20])[0]).verdict == "abnormal"


def test_adding_an_excluded_clip_stores_it(simulate_sources, tmp_path):
    sources = simulate_sources(None, range(9)) + simulate_sources("bearing")[:1]
    directory = humscope.learn(sources).save(tmp_path / "profile")
    with Profile.edit(directory) as profile:
        assert profile.healthy_s == 27
        profile.add_healthy(sources)
    assert humscope.load(directory).healthy_s == 30


@pytest.mark.parametrize(("healthy_count", "faulty_count", "expected_s"), [(4, 1, 15), (6, 2, 24), (8, 2, 24)])
def test_at_most_a_fifth_is_excluded(simulate_sources, healthy_count, faulty_count, expected_s):
    sources = simulate_sources(None, range(healthy_count)) + simulate_sources("bearing")[:faulty_count]
    assert humscope.learn(sources).healthy_s == expected_s


def test_long_faulty_clip_is_excluded_whole(simulate_clip):
    clips = [simulate_clip(seed, duration_s=20) for seed in range(6)] + [simulate_clip(9, "bearing", duration_s=30)]
    profile = humscope.learn(clips, sample_rate=RATE)
    assert ": clip 7, clip 7 at 0:10, clip 7 at 0:20." in find_warning(profile, "would hide faults")


def test_rare_operating_mode_of_three_clips_is_retained(simulate_sources):
    profile = humscope.learn(simulate_sources(None, range(13)) + simulate_sources(None, range(13, 16), "wash"))
    assert profile.healthy_s == 48
    assert profile.check(*simulate_sources(None, [20], "wash")[0]).verdict == "normal"


@pytest.mark.parametrize("pause_start_s", [40, 42])
def test_pause_is_excluded_and_a_later_stop_is_recognized(simulate_clip, pause_start_s):
    samples = np.concatenate([simulate_clip(seed) for seed in range(10)])
    samples[pause_start_s * RATE : 60 * RATE] = simulate_clip(10, mode="room", duration_s=60 - pause_start_s)
    profile = humscope.learn((samples, RATE))
    assert ": clip 1 at 0:40, clip 1 at 0:50." in find_warning(profile, "seems to be stopped")
    assert profile.check(simulate_clip(20, mode="room"), RATE).cause == "no_machine"
    assert profile.check(simulate_clip(20), RATE).verdict == "normal"


def test_one_run_of_30_s_in_two_minutes_is_learned_running(simulate_clip):
    samples = np.concatenate([simulate_clip(seed, mode="spin" if 4 <= seed < 7 else "room") for seed in range(12)])
    profile = humscope.learn((samples, RATE))
    assert profile.healthy_s == 30
    assert profile.check(simulate_clip(20, mode="room"), RATE).cause == "no_machine"


@pytest.mark.parametrize("pause_count", [2, 4])
def test_real_stop_8_db_down_is_learned_and_recognized_in_another_hall(recordings_directory, tmp_path, pause_count):
    machine = recordings_directory / "mimii/pump/id_00"
    clips, faults, noises = (
        [Recording(path, rate=RATE).read() for path in sorted(directory.iterdir())]
        for directory in (machine / "normal", machine / "abnormal", recordings_directory / "factory-noise")
    )
    pauses = [noise * clips[0].std() / noise.std() / 2.5 for noise in noises]
    assert humscope.learn(clips[:8], sample_rate=RATE).check(pauses[-1], RATE).verdict == "abnormal"
    profile = humscope.load(humscope.learn(clips[:8] + pauses[:pause_count], sample_rate=RATE).save(tmp_path / "pump"))
    assert profile.meta["stop_gap_db"] == pytest.approx(8, abs=1)
    assert profile.check(pauses[-1], RATE).cause == "no_machine"
    assert profile.check(clips[9] / 2.5, RATE).verdict == "normal"
    assert profile.check(faults[0], RATE).verdict == "abnormal"


def test_machine_at_a_lower_gain_is_no_pause(simulate_sources):
    quiet_sources = [(samples / 6, rate) for samples, rate in simulate_sources(None)[:2]]
    assert humscope.learn(simulate_sources(None, range(8)) + quiet_sources).healthy_s == 30


def test_distinct_sounds_are_named_with_their_directories_and_all_learned(simulate_clip, tmp_path):
    for mode, seeds in (("spin", range(4)), ("wash", range(4, 8))):
        for index, seed in enumerate(seeds):
            write_wav(tmp_path / mode / f"{index}.wav", simulate_clip(seed, mode=mode), RATE)
    profile = humscope.learn(tmp_path)
    spin_text, wash_text = find_warning(profile, "2 distinct sounds").split("; (2) ")
    for index in range(4):
        assert str(tmp_path / "spin" / f"{index}.wav") in spin_text
        assert str(tmp_path / "wash" / f"{index}.wav") in wash_text
    assert profile.healthy_s == 80


def test_one_recording_is_never_taken_for_several_machines(simulate_clip):
    samples = np.concatenate([simulate_clip(seed, mode="spin" if seed < 3 else "wash") for seed in range(6)])
    assert not find_warning(humscope.learn((samples, RATE)), "distinct sounds")


def test_real_faulty_clip_does_not_hide_the_others(recordings_directory):
    machine = recordings_directory / "mimii/pump/id_00"
    healthy_files, faulty_files = sorted(machine.glob("normal/*")), sorted(machine.glob("abnormal/*"))
    profile = humscope.learn([*healthy_files[:9], faulty_files[1]])
    assert str(faulty_files[1]) in find_warning(profile, "would hide faults")
    assert [profile.check(file).verdict for file in faulty_files] == ["abnormal"] * 5


def test_real_motor_at_a_low_speed_is_no_pause(recordings_directory):
    assert humscope.learn(sorted(recordings_directory.glob("motors/Healthy/M1/*"))[::2]).healthy_s == pytest.approx(
        40, 0.02
    )


def test_real_washer_cycle_is_learned_whole(recordings_directory):
    profile = humscope.learn(sorted(recordings_directory.glob("washer-cycle/*.flac"))[::8])
    assert not find_warning(profile, "Set aside")
    assert not find_warning(profile, "distinct sounds")


def test_real_machine_with_little_structure_does_not_join_the_clusters_of_others(recordings_directory):
    machines = (recordings_directory / "mimii" / name for name in ("fan/id_02", "pump/id_00", "valve/id_00"))
    profile = humscope.learn([file for machine in machines for file in sorted(machine.glob("normal/*"))[:4]])
    *other_texts, valve_text = find_warning(profile, "distinct sounds").split("; (")
    assert valve_text.count("/valve/") == 4
    assert "/pump/" in "".join(other_texts)


@pytest.mark.parametrize("pause_count", [8, 24])
def test_a_machine_that_is_mostly_off_is_learned_running(simulate_sources, simulate_clip, pause_count):
    pauses = simulate_sources(None, range(30, 30 + pause_count), mode="room")
    profile = humscope.learn(simulate_sources(None, range(8)) + pauses)
    assert profile.healthy_s == pytest.approx(24)
    assert profile.check(simulate_clip(20, mode="room", duration_s=3), RATE).cause == "no_machine"


def test_real_healthy_clip_with_new_peaks_is_retained(recordings_directory):
    paths = sorted(recordings_directory.glob("slider/*.flac"))[:12]
    assert humscope.learn(paths).healthy_s == pytest.approx(120)
