import numpy as np
import pytest
import soxr

from humscope.preprocessing.augmentation import apply_codec, apply_microphone, apply_reverberation
from humscope.preprocessing.fingerprint import compute_fingerprint, match_fingerprints
from humscope.preprocessing.simulator import RATE, simulate


@pytest.mark.parametrize("codec", ["mp3", "aac", "opus"])
def test_a_codec_is_lossy_but_preserves_timing_level_and_fingerprint(codec):
    samples = simulate("wash", duration_s=3)
    decoded = apply_codec(samples, RATE, codec=codec)
    assert 0.95 < np.corrcoef(samples, decoded)[0, 1] < 0.99999
    assert decoded.std() == pytest.approx(samples.std(), rel=0.1)
    fingerprint = compute_fingerprint(0.3 * soxr.resample(decoded, RATE, 16_000), 16_000)
    assert match_fingerprints([fingerprint], [compute_fingerprint(samples, RATE)]) == [True]


def test_distinct_recordings_of_one_machine_have_distinct_fingerprints():
    clips = [simulate(fault="unbalance", duration_s=2, seed=seed) for seed in range(20)]
    reference, *others = (compute_fingerprint(clip, RATE) for clip in [*clips, np.zeros(RATE)])
    assert not any(match_fingerprints(others, [reference]))


def test_reverberation_has_the_requested_decay_time():
    response = apply_reverberation(np.eye(1, 8000)[0], 8000, np.random.default_rng(0), decay_s=0.6)
    assert 20 * np.log10(response[400:800].std() / response[2800:3200].std()) == pytest.approx(30, abs=1.5)
    assert response[0] ** 2 == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(("frequency_hz", "expected_db"), [(100, -12.3), (200, -3), (1000, 0), (6000, -3)])
def test_the_microphone_has_a_band_pass_response(frequency_hz, expected_db):
    tone = np.sin(2 * np.pi * frequency_hz * np.arange(RATE) / RATE)
    filtered = apply_microphone(tone, RATE, low_hz=200, high_hz=6000)
    assert 20 * np.log10(filtered.std() / tone.std()) == pytest.approx(expected_db, abs=0.2)
