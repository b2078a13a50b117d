"""The front end of ATA-MSTF-Net, shared by training and checking."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from humscope.core.config import ATA_SAMPLE_RATE, ATA_SEGMENT_SAMPLES, AtaFrontEnd
from humscope.preprocessing.dsp import compute_power_spectrogram, repeat_to_length, to_db, to_mel
from humscope.preprocessing.segmentation import AudioWindow, stream_audio_windows

SEGMENT_S = ATA_SEGMENT_SAMPLES / ATA_SAMPLE_RATE
# Empirical. Stored models were trained with these values.
_TRANSITION_BAND_HZ = 100
_MIN_AUDIBLE_S = 1.0


def stream_ata_segments(blocks: Iterable[np.ndarray], front_end: AtaFrontEnd) -> Iterator[AudioWindow]:
    """Yield consecutive segments, low-pass filtered, except those with under 1 s of audible audio.

    Args:
        blocks: Consecutive arrays of shape (samples,), at `ATA_SAMPLE_RATE`.
        front_end: Its `high_hz` is the cutoff of the low-pass filter.
    """
    for segment in stream_audio_windows(blocks, ATA_SAMPLE_RATE, window_s=SEGMENT_S):
        if segment.duration_s >= _MIN_AUDIBLE_S:
            yield apply_low_pass(segment, front_end)


def apply_low_pass(segment: AudioWindow, front_end: AtaFrontEnd) -> AudioWindow:
    """Return `segment` without the frequencies above `front_end.high_hz`."""
    frequencies_hz = np.fft.rfftfreq(len(segment.samples), 1 / ATA_SAMPLE_RATE)
    gain = np.clip((front_end.high_hz + _TRANSITION_BAND_HZ - frequencies_hz) / _TRANSITION_BAND_HZ, 0, 1)
    spectrum = np.fft.rfft(segment.samples) * gain.astype(np.float32)
    return replace(segment, samples=np.fft.irfft(spectrum, len(segment.samples)))


def split_into_windows(samples: np.ndarray, front_end: AtaFrontEnd) -> np.ndarray:
    """Return the fewest evenly spaced windows that cover a segment.

    Args:
        samples: Shape (samples,). Audio shorter than a window is repeated.
        front_end: Sets the window length.

    Returns:
        Shape (windows, front_end.window).
    """
    if len(samples) <= front_end.window:
        return repeat_to_length(samples, front_end.window)[np.newaxis]
    starts = np.linspace(0, len(samples) - front_end.window, math.ceil(len(samples) / front_end.window)).astype(int)
    return np.stack([samples[start : start + front_end.window] for start in starts])


def compute_log_mel(windows: np.ndarray, front_end: AtaFrontEnd) -> np.ndarray:
    """Return the mel spectrogram in dB, without clipping or normalization.

    Args:
        windows: Shape (..., samples), at `ATA_SAMPLE_RATE`.
        front_end: Sets the frames and the bands.

    Returns:
        Shape (..., frames, bands).
    """
    power = compute_power_spectrogram(windows, n_fft=front_end.n_fft, hop=front_end.hop, window_function="hamming")
    return to_db(to_mel(power, rate=ATA_SAMPLE_RATE, n_mels=front_end.n_mels, high_hz=front_end.high_hz))
