"""The level-normalized spectrum and the contrast spectrum."""

import numpy as np
import pytest

from humscope.preprocessing.frame_statistics import compute_frame_statistics_db


def test_contrast_is_loud_frames_over_quiet_frames_with_any_microphone():
    frames = np.ones((40, 3))
    frames[::4] = [1, 10, 100]
    for response in ([1, 1, 1], [4, 0.5, 0.1]):
        assert compute_frame_statistics_db(frames * response)[1] == pytest.approx([0, 10, 20], abs=1e-3)


def test_click_does_not_dominate_normalized_spectrum():
    frames = np.ones((200, 64))
    frames[7, 32:] = 1000  # It raises the mean spectrum of these bins by 7.8 dB.
    assert np.ptp(compute_frame_statistics_db(frames)[0]) < 0.2


def test_digital_silence_gives_flat_spectra():
    statistics_db = compute_frame_statistics_db(np.zeros((13, 8), np.float32))
    assert np.ptp(statistics_db, axis=1) == pytest.approx([0, 0], abs=1e-3)
