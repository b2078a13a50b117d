"""The liftered spectra by which faults are told apart after a drift."""

import numpy as np
import pytest

import humscope
from humscope.kinds.profile.distances import normalize_vectors
from humscope.kinds.profile.liftering import LifteredBaseline
from humscope.preprocessing.profile_features import SAMPLE_RATE, compute_spectra, extract_features
from humscope.preprocessing.simulator import simulate


def simulate_features(seed, fault=None, mode="spin", gain=1):
    samples = gain * simulate(mode, fault, duration_s=3, rate=SAMPLE_RATE, seed=seed)
    return extract_features(compute_spectra(samples), max_frequency_hz=7000)


def test_change_is_invariant_to_gain():
    baseline = LifteredBaseline([simulate_features(seed) for seed in range(5)])
    change, louder_change = (baseline.compute_change(simulate_features(9, "squeal", gain=gain)) for gain in (1, 8))
    assert louder_change == pytest.approx(change, abs=1e-4)


def test_operating_mode_is_not_part_of_change():
    baseline = LifteredBaseline([simulate_features(seed, mode=mode) for mode in ("spin", "wash") for seed in range(6)])
    changes = np.stack([baseline.compute_change(simulate_features(seed, mode="wash")) for seed in range(10, 16)])
    directions = normalize_vectors(changes)
    # The mean of six neighbors is common to all changes, which alone gives a cosine of 1/7.
    assert (directions @ directions.T)[np.triu_indices(len(directions), 1)].mean() < 0.25


def test_identical_windows_give_zero_change():
    window = simulate_features(0)
    assert not LifteredBaseline([window] * 2).compute_change(window).any()


@pytest.mark.parametrize("clip_count", [1, 2])
@pytest.mark.parametrize("fault", ["bearing", "squeal", "unbalance"])
def test_fault_is_labeled_after_teaching_few_clips(profile, simulate_sources, fault, clip_count):
    profile.teach(fault, simulate_sources(fault, range(10, 10 + clip_count)))
    assert profile.check(*simulate_sources(fault, [20])[0]).label == fault


def test_real_compressor_faults_are_labeled_after_drift(recordings_directory):
    directories = (recordings_directory / "compressor").glob("*/")
    paths_by_class = {directory.name: sorted(directory.iterdir()) for directory in directories}
    profile = humscope.learn(paths_by_class.pop("Healthy")[:30])
    for fault, paths in paths_by_class.items():
        profile.teach(fault, paths[:5])
    is_correct = [
        profile.check(path).label == fault for fault, paths in paths_by_class.items() for path in paths[30::6]
    ]
    assert np.mean(is_correct) > 0.6
