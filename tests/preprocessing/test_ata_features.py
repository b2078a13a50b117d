import numpy as np
import soxr
from hypothesis import given
from hypothesis import strategies as st

from humscope.core.config import ATA_SAMPLE_RATE, ATA_SEGMENT_SAMPLES, AtaFrontEnd
from humscope.preprocessing.ata_features import compute_log_mel, split_into_windows, stream_ata_segments
from humscope.preprocessing.dsp import to_mel

SAMPLES = 0.01 * np.random.default_rng(0).standard_normal(ATA_SEGMENT_SAMPLES, np.float32)


def test_log_mel_has_centered_hamming_frames():
    frame = np.pad(SAMPLES, 512)[-1280:-256] * (0.54 - 0.46 * np.cos(2 * np.pi * np.arange(1024) / 1024))
    expected = 10 * np.log10(to_mel(np.abs(np.fft.rfft(frame)) ** 2, rate=ATA_SAMPLE_RATE, n_mels=128, high_hz=7400))
    log_mel = compute_log_mel(SAMPLES, AtaFrontEnd())
    assert log_mel.shape == (313, 128)
    np.testing.assert_allclose(log_mel[-1], expected, atol=0.01)


def test_resampling_does_not_change_the_network_input():
    round_trip = soxr.resample(soxr.resample(SAMPLES, ATA_SAMPLE_RATE, 48_000), 48_000, ATA_SAMPLE_RATE)
    direct, resampled = (next(stream_ata_segments([block], AtaFrontEnd())).samples for block in (SAMPLES, round_trip))
    assert (direct - resampled).std() < 0.01 * SAMPLES.std() < 0.1 * (SAMPLES - round_trip).std()


@given(
    st.integers(ATA_SAMPLE_RATE, ATA_SEGMENT_SAMPLES),
    st.sampled_from([ATA_SAMPLE_RATE, 2 * ATA_SAMPLE_RATE, ATA_SEGMENT_SAMPLES]),
)
def test_windows_cover_a_segment_of_any_length(segment_length, window_length):
    windows = split_into_windows(np.arange(segment_length), AtaFrontEnd(window=window_length))
    assert windows.shape[1] == window_length
    assert np.bincount(windows.ravel(), minlength=segment_length).all()
