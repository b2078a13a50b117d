"""Label-preserving transforms for training and for robustness tests: noise, equalization, codecs and reverberation.

Unless stated otherwise, a function takes samples of shape (samples,) and returns float32 of the same shape and rate.
"""

import io
from typing import Literal

import av
import numpy as np
import soxr

from humscope.preprocessing.chunks import convert_frame
from humscope.preprocessing.dsp import repeat_to_length

type Codec = Literal["mp3", "aac", "opus"]

_EQUALIZER_LOG_HZ = np.log([40, 100, 250, 600, 1500, 3500, 8000])  # Control points about 1.3 octaves apart.
# Empirical; the bundled washer model was trained with these.
_MAX_NOISE_STD_DB = 0.5
_MASK_WIDTH_DIVISOR = 12

#: (container format, encoder), by their FFmpeg names.
_ENCODERS: dict[Codec, tuple[str, str]] = {
    "mp3": ("mp3", "libmp3lame"),
    "aac": ("mp4", "aac"),
    "opus": ("ogg", "libopus"),
}
_CODEC_RATE = 48_000  # The rate at which phones and browsers record.
_CODEC_MAX_AMPLITUDE = 0.5  # 6 dB of headroom, because codecs overshoot.
_PRE_DELAY_S = 0.005  # The first reflection travels 1.7 m farther than the direct path.


def mix_at_snr(samples: np.ndarray, noise: np.ndarray, snr_db: float) -> np.ndarray:
    """Add noise at a signal-to-noise ratio.

    Args:
        samples: The signal.
        noise: Truncated or repeated to the length of `samples`.
        snr_db: The level of `samples` above that of the added noise.
    """
    if len(noise) < len(samples):
        noise = repeat_to_length(noise, len(samples))
    noise = noise[: len(samples)]
    gain = float(samples.std()) / max(float(noise.std()), 1e-12) * 10 ** (-snr_db / 20)
    return (samples + gain * noise).astype(np.float32, copy=False)


def sample_response_db(frequencies_hz: np.ndarray, rng: np.random.Generator, depth_db: float) -> np.ndarray:
    """Draw a smooth random microphone response.

    Args:
        frequencies_hz: The frequencies at which to evaluate it.
        rng: The random generator.
        depth_db: The largest boost or attenuation.

    Returns:
        Gains in dB, with the shape of `frequencies_hz`.
    """
    gains_db = rng.uniform(-depth_db, depth_db, len(_EQUALIZER_LOG_HZ))
    return np.interp(np.log(np.maximum(frequencies_hz, 1.0)), _EQUALIZER_LOG_HZ, gains_db)


def apply_random_equalizer(
    samples: np.ndarray, rate: int, rng: np.random.Generator, depth_db: float = 6.0
) -> np.ndarray:
    """Filter audio with a response from `sample_response_db`.

    Args:
        samples: The signal.
        rate: The sample rate in Hz.
        rng: The random generator.
        depth_db: The largest boost or attenuation.
    """
    gain = 10 ** (sample_response_db(np.fft.rfftfreq(len(samples), 1 / rate), rng, depth_db) / 20)
    return np.fft.irfft(np.fft.rfft(samples) * gain, len(samples)).astype(np.float32)


def sample_segment(samples: np.ndarray, length: int, rng: np.random.Generator) -> np.ndarray:
    """Return a random crop, which implements the paper's time shift.

    Args:
        samples: The signal. If shorter than `length`, it is repeated.
        length: The number of samples of the result.
        rng: The random generator.
    """
    if len(samples) <= length:
        return repeat_to_length(samples, length)
    start = rng.integers(len(samples) - length + 1)
    return samples[start : start + length]


def mask_and_add_noise(mel_db: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply the paper's Gaussian noise, time mask and frequency mask to a copy of a spectrogram.

    A mask is filled with the mean of its neighborhood, because a model would take a silent bar for an event.

    Args:
        mel_db: Shape (frames, bands), which the result shares.
        rng: The random generator.
    """
    augmented = mel_db + rng.uniform(0, _MAX_NOISE_STD_DB) * rng.standard_normal(mel_db.shape, np.float32)
    for view in (augmented, augmented.T):
        width = rng.integers(1, len(view) // _MASK_WIDTH_DIVISOR + 2)
        start = rng.integers(len(view) - width + 1)
        view[start : start + width] = view[max(start - width, 0) : start + 2 * width].mean(axis=0)
    return augmented


def apply_codec(samples: np.ndarray, rate: int, *, codec: Codec, bit_rate: int = 64_000) -> np.ndarray:
    """Encode and decode audio in memory.

    Args:
        samples: The signal.
        rate: The sample rate in Hz.
        codec: The lossy codec.
        bit_rate: In bits per second.
    """
    container_format, encoder = _ENCODERS[codec]
    gain = _CODEC_MAX_AMPLITUDE / max(float(np.abs(samples).max()), _CODEC_MAX_AMPLITUDE)
    resampled = soxr.resample(np.float32(gain) * samples.astype(np.float32), rate, _CODEC_RATE)
    frame = av.AudioFrame.from_ndarray(resampled[np.newaxis], format="fltp", layout="mono")
    frame.sample_rate, frame.pts = _CODEC_RATE, 0
    encoded = io.BytesIO()
    with av.open(encoded, "w", format=container_format) as container:
        stream = container.add_stream(encoder, rate=_CODEC_RATE, layout="mono", bit_rate=bit_rate)
        assert isinstance(stream, av.AudioStream)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    encoded.seek(0)
    with av.open(encoded, "r") as container:
        decoded = np.concatenate([chunk[0] for chunk, _ in map(convert_frame, container.decode(audio=0))])
    restored = soxr.resample(decoded, _CODEC_RATE, rate)[: len(samples)] / np.float32(gain)
    return np.pad(restored, (0, len(samples) - len(restored)))


def apply_reverberation(
    samples: np.ndarray, rate: int, rng: np.random.Generator, *, decay_s: float = 0.4, direct_db: float = 0.0
) -> np.ndarray:
    """Convolve audio with a synthetic room impulse response of exponentially decaying noise.

    Args:
        samples: The signal.
        rate: The sample rate in Hz.
        rng: The random generator.
        decay_s: The time in which the reverberation falls by 60 dB (RT60).
        direct_db: The direct-to-reverberant energy ratio.
    """
    times_s = np.arange(round(decay_s * rate)) / rate
    response = rng.standard_normal(len(times_s)) * 10 ** (-3 * times_s / decay_s) * (times_s > _PRE_DELAY_S)
    response *= 10 ** (-direct_db / 20) / np.linalg.norm(response)
    response[0] = 1
    n_fft = 1 << (len(samples) + len(response)).bit_length()
    convolved = np.fft.irfft(np.fft.rfft(samples, n_fft) * np.fft.rfft(response, n_fft))[: len(samples)]
    return (convolved / np.linalg.norm(response)).astype(np.float32)


def apply_microphone(samples: np.ndarray, rate: int, *, low_hz: float, high_hz: float) -> np.ndarray:
    """Simulate a small microphone with a band-pass filter that falls by 12 dB per octave.

    Args:
        samples: The signal.
        rate: The sample rate in Hz.
        low_hz: The lower -3 dB frequency.
        high_hz: The upper -3 dB frequency.
    """
    n_fft = 1 << len(samples).bit_length()
    frequencies_hz = np.maximum(np.fft.rfftfreq(n_fft, 1 / rate), 1e-3)
    gain = ((1 + (low_hz / frequencies_hz) ** 4) * (1 + (frequencies_hz / high_hz) ** 4)) ** -0.5
    return np.fft.irfft(np.fft.rfft(samples, n_fft) * gain)[: len(samples)].astype(np.float32)
