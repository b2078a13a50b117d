import subprocess
import sys

import numpy as np
import pytest
from gammatone.fftweight import fft_gtgram
from hypothesis import given
from hypothesis import strategies as st

from humscope.preprocessing.simulator import simulate
from humscope.preprocessing.texture_features import (
    TEXTURE_WINDOW_SAMPLES,
    TextureSettings,
    compute_band_centers_hz,
    compute_imf_spectrograms,
    compute_textures,
    import_emd,
    sample_windows,
    sum_imfs,
)

RATE = 16_000
SETTINGS = TextureSettings(RATE)
TIMES_S = np.arange(TEXTURE_WINDOW_SAMPLES) / RATE

pytestmark = pytest.mark.filterwarnings("ignore:'where' used without 'out'")  # Raised inside emd.


def compute_reference_spectrogram(window, rate):
    imfs = import_emd().sift.sift(window.astype(np.float64), max_imfs=6)[:, :-1]
    return fft_gtgram(np.pad(imfs.sum(axis=1), 128), rate, 256 / rate, 24 / rate, 33, 100)[:32, :-1]


@given(
    seed=st.integers(0, 10_000),
    mode=st.sampled_from(["wash", "spin", "room"]),
    fault=st.sampled_from([None, "bearing", "unbalance", "squeal"]),
    rate=st.sampled_from([8000, 16_000]),
)
def test_the_spectrogram_equals_that_of_emd_and_gammatone(seed, mode, fault, rate):
    window = simulate(mode, fault, duration_s=0.5, rate=rate, seed=seed)[:TEXTURE_WINDOW_SAMPLES]
    actual = compute_imf_spectrograms(window[np.newaxis], TextureSettings(rate))[0]
    np.testing.assert_allclose(actual, compute_reference_spectrogram(window, rate), rtol=1e-7)


def test_the_imf_sum_removes_the_trend_and_preserves_the_oscillation():
    samples = np.sin(2 * np.pi * 900 * TIMES_S)
    assert (
        np.abs(sum_imfs(samples + np.linspace(-3, 3, TEXTURE_WINDOW_SAMPLES), count=6) - samples)[50:-50].max() < 0.05
    )


@pytest.mark.parametrize(
    "window",
    [
        np.zeros(TEXTURE_WINDOW_SAMPLES),
        np.ones(TEXTURE_WINDOW_SAMPLES),
        np.linspace(-1, 1, TEXTURE_WINDOW_SAMPLES),
        np.eye(TEXTURE_WINDOW_SAMPLES)[500],
        np.sign(np.sin(2 * np.pi * 440 * TIMES_S)),
    ],
    ids=["zero", "constant", "ramp", "click", "square"],
)
def test_a_window_without_imfs_is_unchanged(window):
    np.testing.assert_array_equal(sum_imfs(window, count=6), window)


@given(seed=st.integers(0, 10_000), amplitude=st.floats(0.3, 3), length=st.integers(4, TEXTURE_WINDOW_SAMPLES))
def test_coarsely_quantized_bursts_stay_finite_and_bounded(seed, amplitude, length):
    window = np.zeros(TEXTURE_WINDOW_SAMPLES)
    window[:length] = np.rint(amplitude * np.random.default_rng(seed).standard_normal(length))
    assert np.abs(sum_imfs(window, count=6)).max() <= 11 * np.abs(window).max()


@pytest.mark.parametrize("band", [4, 14, 28])
def test_a_tone_peaks_in_its_band_in_every_frame(band):
    frequency_hz = compute_band_centers_hz(SETTINGS)[band]
    _, (texture,) = compute_textures([np.sin(2 * np.pi * frequency_hz * TIMES_S + 0.3)], SETTINGS)
    assert texture.shape == (32, 32)
    assert set(texture.argmax(axis=0)) == {band}


def test_textures_are_invariant_to_gain():
    samples = simulate(duration_s=0.3, rate=RATE)
    np.testing.assert_array_equal(
        compute_textures([samples], SETTINGS)[1], compute_textures([samples / 16], SETTINGS)[1]
    )


@given(hop_count=st.integers(0, 400), block_count=st.integers(1, 9), limit=st.integers(1, 8))
def test_windows_are_limited_evenly_spaced_and_independent_of_blocks(hop_count, block_count, limit):
    samples = np.random.default_rng(0).standard_normal(hop_count * 512).astype(np.float32)
    starts, windows = sample_windows(np.array_split(samples, block_count), limit=limit)
    assert len(starts) == min(limit, max(hop_count - 1, 0))
    np.testing.assert_array_equal(starts, sample_windows([samples], limit=limit)[0])
    for start, window in zip(starts, windows, strict=True):
        np.testing.assert_array_equal(window, samples[start : start + TEXTURE_WINDOW_SAMPLES])
    assert np.diff([0, *starts, len(samples)]).max() <= 1.2 * len(samples) / limit + TEXTURE_WINDOW_SAMPLES


def test_silence_yields_no_windows():
    samples = np.concatenate([np.zeros(20 * RATE, np.float32), simulate(duration_s=2, rate=RATE)])
    starts, _ = sample_windows([samples], limit=32)
    assert len(starts) == 32
    assert starts.min() > 20 * RATE - TEXTURE_WINDOW_SAMPLES
    assert compute_textures([np.zeros(RATE, np.float32)], SETTINGS)[1].shape == (0, 32, 32)


def test_importing_emd_leaves_existing_loggers_and_handlers_intact(tmp_path):
    code = """
import logging.config, sys
from humscope.preprocessing.texture_features import import_emd
logger = logging.getLogger("humscope.test")
logger.addHandler(logging.StreamHandler())
logger.addHandler(logging.FileHandler(sys.argv[1], "w"))
import_emd()
logger.warning("message")
assert logging.config.dictConfigClass is logging.config.DictConfigurator
"""
    process = subprocess.run([sys.executable, "-c", code, tmp_path / "log"], capture_output=True, text=True, check=True)
    assert (process.stdout, process.stderr, (tmp_path / "log").read_text()) == ("", "message\n", "message\n")
