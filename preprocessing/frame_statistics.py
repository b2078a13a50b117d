"""Spectra that depend on how a window's frames differ from each other, which its mean spectrum does not show."""

import numpy as np

from humscope.preprocessing.dsp import to_db

_POWER_FLOOR = 1e-6  # 60 dB below the mean density. It keeps silent frames and empty bins finite.


def compute_frame_statistics_db(frames: np.ndarray) -> np.ndarray:
    """Return the level-normalized spectrum and the contrast spectrum in dB, shape (2, bins).

    The first is the mean of the frames after each is scaled to the same level, so a click does not dominate it. The
    second is the loudest quarter of the frames relative to the quietest half, in which a microphone's response cancels.

    Args:
        frames: The power of at least two frames relative to its mean, shape (frames, bins).
    """
    frames = frames + _POWER_FLOOR
    levels = frames @ (1 / frames.mean(axis=0)) / frames.shape[1]  # Every bin has the same weight.
    order = np.argsort(levels)
    contrast = frames[order[-len(order) // 4 :]].mean(axis=0) / frames[order[: len(order) // 2]].mean(axis=0)
    return to_db(np.stack([(1 / levels) @ frames / len(frames), contrast]))
