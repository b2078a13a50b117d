import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from humscope.preprocessing.segmentation import (
    AudioWindow,
    LevelMeter,
    remove_transients,
    split_at_stops,
    stream_audio_windows,
)

RATE = 4000


def generate_noise(duration_s, level_db=-20):
    return np.random.default_rng(0).normal(0, 10 ** (level_db / 20), round(duration_s * RATE)).astype(np.float32)


@given(st.floats(0.5, 45), st.sampled_from([1, 2, 4]), st.integers(1, 9))
def test_windows_cover_the_stream_whatever_its_blocks(duration_s, hops_per_window, block_count):
    samples = generate_noise(duration_s)
    blocks = np.array_split(samples, block_count)
    is_covered = np.zeros(len(samples), bool)
    for window in stream_audio_windows(blocks, RATE, window_s=10, hops_per_window=hops_per_window):
        indices = slice(round(window.start_s * RATE), round(window.end_s * RATE))
        np.testing.assert_array_equal(window.samples, samples[indices])
        is_covered[indices] = True
    assert is_covered[: -round(0.15 * RATE)].all()


@given(st.floats(0, 8), st.floats(0.03, 2))
def test_digital_silence_is_removed(start_s, gap_s):
    samples = generate_noise(10)
    samples[round(start_s * RATE) :][: round(gap_s * RATE)] = 0
    window = AudioWindow.from_samples(samples, RATE)
    assert window.samples.all()
    assert 10 - gap_s - 0.1 <= window.duration_s <= 10 - gap_s


def test_a_silent_stream_has_no_window():
    assert list(stream_audio_windows([np.zeros(25 * RATE, np.float32)], RATE, window_s=10)) == []


@given(st.floats(3.5, 6.5))
def test_a_window_is_split_into_steady_running_and_a_steady_stop(stop_s):
    samples = np.concatenate([generate_noise(stop_s), generate_noise(10 - stop_s, -40)])
    parts = split_at_stops(AudioWindow(0, 10, samples, RATE), -21)
    running, stopped = (part for part, is_steady in parts if is_steady)
    # A guard of 0.75 s lies on each side of the edge, and the stop also loses the 0.25 s in which a run-down ends.
    assert stopped.start_s - running.end_s == pytest.approx(1.75)
    assert stop_s - 1.1 <= running.end_s <= stop_s <= stopped.start_s - 0.25 <= stop_s + 1.1
    assert sum(part.duration_s for part, _ in parts) == pytest.approx(10, abs=0.25)


def test_loud_bursts_and_a_faltering_machine_are_not_stops():
    times_s = np.arange(10 * RATE) / RATE
    bursts = generate_noise(10) * np.where(times_s % 6 < 2, 5, 1)
    faltering = generate_noise(10) * np.where(times_s % 3 < 1.5, 1, 0.1)
    assert [split_at_stops(AudioWindow(0, 10, samples, RATE), -21) for samples in (bursts, faltering)] == [[], []]


@given(st.lists(st.floats(0, 9), min_size=1, max_size=2).filter(lambda starts_s: not 0.5 < np.ptp(starts_s) < 2.5))
def test_one_or_two_transients_are_removed(starts_s):
    samples = generate_noise(10)
    assert remove_transients(AudioWindow(0, 10, samples, RATE)) is None
    for start_s in starts_s:
        samples[round(start_s * RATE) :][:RATE] = generate_noise(1, -8)
    remainder = remove_transients(AudioWindow(0, 10, samples, RATE))
    assert remainder.duration_s > 5.9
    assert remainder.samples.std() == pytest.approx(0.1, rel=0.05)


def test_the_low_level_ignores_digital_silence():
    meter = LevelMeter(RATE)
    blocks = [generate_noise(3.1), np.zeros(9 * RATE, np.float32), generate_noise(4, -40)]
    assert len(list(meter.measure_blocks(blocks))) == 3
    levels_db = [meter.compute_low_level_db(0, end_s) for end_s in (10, 16)]
    assert levels_db == pytest.approx([-20, -40], abs=0.5)
