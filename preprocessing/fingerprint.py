"""A 256-bit perceptual hash of a recording, which is robust to changes of codec, sample rate and gain."""

from collections.abc import Iterable, Sequence

import numpy as np

from humscope.preprocessing.audio import AudioInput, Recording
from humscope.preprocessing.dsp import compute_power_spectrogram, to_db

# Models store the fingerprints of their training clips, so these settings are part of the format.
_RATE, _N_FFT, _HOP = 8000, 256, 64
_DURATION_S = 10.0
_STEP_COUNT = 17  # Differencing 17 steps and 17 bands gives 16×16 bits.
_BAND_EDGE_BINS = np.arange(5, 95, 5)  # 17 bands from 150 Hz to 2.8 kHz.
_WORD_COUNT = 256 // 64
# Unrelated recordings differ in half of the bits, and cycles of one stationary machine in a fifth.
_MAX_HAMMING_DISTANCE = 36


def compute_fingerprint(source: AudioInput, sample_rate: int | None = None) -> str:
    """Hash the first 10 s of a recording. Each bit says which of two adjacent bands rose more in one time step.

    Args:
        source: A path or an array of samples.
        sample_rate: The sample rate of an array, in Hz.

    Returns:
        64 hexadecimal digits, or "" for audio that is digitally silent or too short to identify.

    Raises:
        AudioError: If `source` cannot be decoded.
    """
    samples = Recording(source, rate=_RATE, source_rate=sample_rate).read(0, _DURATION_S)
    if len(samples) < _STEP_COUNT * _N_FFT or not samples.any():
        return ""
    power = compute_power_spectrogram(samples, n_fft=_N_FFT, hop=_HOP)
    band_power = np.add.reduceat(power, _BAND_EDGE_BINS, axis=1)[:, :-1]
    levels_db = np.stack([to_db(step).mean(axis=0) for step in np.array_split(band_power, _STEP_COUNT)])
    return np.packbits(np.diff(np.diff(levels_db, axis=0), axis=1) > 0).tobytes().hex()


def match_fingerprints(fingerprints: Iterable[str], references: Sequence[str]) -> list[bool]:
    """Return, for each of `fingerprints`, whether it matches any of `references`. An empty one matches nothing."""
    reference_words = _to_words("".join(references))

    def has_match(fingerprint: str) -> bool:
        distances = np.bitwise_count(reference_words ^ _to_words(fingerprint)).sum(axis=1)
        return bool((distances <= _MAX_HAMMING_DISTANCE).any())

    return [bool(fingerprint) and has_match(fingerprint) for fingerprint in fingerprints]


def _to_words(hex_digits: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(hex_digits), np.uint64).reshape(-1, _WORD_COUNT)
