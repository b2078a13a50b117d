"""WAV output."""

import wave
from pathlib import Path

import numpy as np

INT16_FULL_SCALE = 2**15


def write_wav(path: Path, samples: np.ndarray, rate: int) -> Path:
    """Write a 16-bit PCM WAV file, and return `path`.

    Args:
        path: The output file. Missing parent directories are created.
        samples: Floats of shape (samples,) or (samples, channels). Values beyond ±1 are clipped.
        rate: The sample rate in Hz.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    pcm = np.clip(np.round(samples * INT16_FULL_SCALE), -INT16_FULL_SCALE, INT16_FULL_SCALE - 1).astype("<i2")
    with wave.open(str(path), "wb") as file:
        file.setparams((1 if samples.ndim == 1 else samples.shape[1], pcm.itemsize, rate, 0, "NONE", ""))
        file.writeframes(pcm.tobytes())
    return path
