from functools import cache

import pytest

import humscope
from helpers.audio import RATE
from humscope.preprocessing.simulator import simulate


@pytest.fixture(scope="session")
def simulate_clip():
    """Return the samples of a simulated washer at `RATE`. Seeds below 20 are reserved for learning."""

    @cache
    def simulate_cached_clip(seed, fault=None, mode="spin", duration_s=10):
        return simulate(mode, fault, duration_s=duration_s, rate=RATE, seed=seed)

    return simulate_cached_clip


@pytest.fixture
def simulate_sources(simulate_clip):
    """Return a (samples, rate) pair of 3 s for each seed."""

    def simulate_pairs(fault, seeds=range(10, 13), mode="spin"):
        return [(simulate_clip(seed, fault, mode, 3), RATE) for seed in seeds]

    return simulate_pairs


@pytest.fixture(scope="session")
def trained_profile(simulate_clip):
    """A profile of nine clips of 10 s. Tests must not modify it."""
    return humscope.learn([simulate_clip(seed) for seed in range(9)], sample_rate=RATE)


@pytest.fixture
def profile(simulate_sources):
    """A new, unsaved profile of eight clips of 3 s."""
    return humscope.learn(simulate_sources(None, range(8)))
