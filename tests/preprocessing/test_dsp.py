import librosa
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from humscope.core.config import MAX_FREQUENCY_HZ
from humscope.preprocessing.dsp import (
    compute_power_spectrogram,
    compute_running_max,
    compute_running_mean,
    compute_running_median,
    stream_windows,
    to_db,
    to_mel,
)
from humscope.preprocessing.simulator import RATE, simulate


@given(st.lists(st.integers(0, 40), min_size=1, max_size=8), st.integers(1, 30), st.integers(1, 30))
def test_windows_cover_the_stream_and_do_not_depend_on_block_boundaries(block_sizes, length, hop):
    values, hop = np.arange(sum(block_sizes)), min(hop, length)

    def list_windows(blocks):
        return [window.tolist() for _, batch in stream_windows(blocks, length=length, hop=hop) for window in batch]

    expected = list_windows([values])
    assert list_windows(np.split(values, np.cumsum(block_sizes)[:-1])) == expected
    assert {value for window in expected for value in window} == set(values)


@pytest.mark.parametrize("high_hz", [RATE / 2, MAX_FREQUENCY_HZ])
def test_the_mel_spectrogram_equals_librosas(high_hz):
    samples = simulate("wash", "bearing", duration_s=2)
    expected = librosa.feature.melspectrogram(y=samples, sr=RATE, n_fft=2048, hop_length=512, n_mels=128, fmax=high_hz)
    actual = to_mel(compute_power_spectrogram(samples, n_fft=2048, hop=512), rate=RATE, n_mels=128, high_hz=high_hz)
    np.testing.assert_allclose(to_db(actual), to_db(expected.T), atol=0.01)


@given(length=st.integers(2, 40), width=st.sampled_from([1, 3, 11, 31]))
def test_running_statistics_match_scipy(length, width):
    values = np.random.default_rng(length).standard_normal(max(length, width // 2 + 1))
    expected_mean = ndimage.uniform_filter(values, width, mode="mirror")
    assert np.allclose(compute_running_mean(values, width), expected_mean, atol=1e-6)
    assert np.array_equal(compute_running_median(values, width), ndimage.median_filter(values, width, mode="mirror"))
    assert np.array_equal(compute_running_max(values, width), ndimage.maximum_filter(values, width, mode="mirror"))
