"""Synthetic machine audio for examples, tests and augmentation. Results on it are no evidence of accuracy.

Every generator but `simulate` takes a `length` in samples, a sample `rate` in Hz and a random generator `rng`, and
returns float64 samples of shape (length,) with an RMS of about 1. The levels, frequencies and ranges in this module
are illustrative values, not measurements of a machine.
"""

from typing import Literal

import numpy as np

from humscope.preprocessing.augmentation import apply_microphone

type Mode = Literal["wash", "spin", "room"]
type Fault = Literal["bearing", "unbalance", "squeal"]

#: The default sample rate in Hz, which is that of the washer model.
RATE = 22_050
_DRUM_HZ = {"wash": 0.85, "spin": 16.0}
_MOTOR_HZ = {"wash": 47.0, "spin": 196.0}
_WATER_GAIN = {"wash": 1, "spin": 0.4}
_BACKGROUND_RMS, _MACHINE_RMS = 0.002, 0.03
_DB_PER_OCTAVE = 6.02  # The slope of a gain that is proportional to frequency.


def simulate(
    mode: Mode = "spin", fault: Fault | None = None, *, duration_s: float = 5.0, rate: int = RATE, seed: int = 0
) -> np.ndarray:
    """Simulate a washing machine in a quiet room.

    Args:
        mode: The operating mode. "room" is the background noise alone.
        fault: The fault to add, or None for a healthy machine.
        duration_s: The duration in seconds.
        rate: The sample rate in Hz.
        seed: Equal arguments give equal samples.

    Returns:
        Float32 samples of shape (samples,).
    """
    rng = np.random.default_rng(seed)
    length = round(duration_s * rate)
    samples = _BACKGROUND_RMS * generate_band_noise(
        length, rate, rng, low_hz=30, high_hz=rate / 2, slope_db_per_octave=-4
    )
    if mode != "room":
        rms = _MACHINE_RMS * 10 ** (rng.uniform(-2, 2) / 20)
        samples += rms * generate_motor_audio(length, rate, rng, speed_hz=_MOTOR_HZ[mode] * rng.uniform(0.995, 1.005))
        samples += rms * _generate_water_noise(length, rate, rng, drum_hz=_DRUM_HZ[mode]) * _WATER_GAIN[mode]
    if fault == "bearing":
        samples += 0.04 * generate_impacts(length, rate, rng, impact_rate_hz=87, resonance_hz=3100, decay_s=0.002)
    elif fault == "unbalance":
        samples += 0.08 * generate_impacts(length, rate, rng, impact_rate_hz=4.2, resonance_hz=140, decay_s=0.03)
    elif fault == "squeal":
        samples += 0.04 * generate_tone(length, rate, rng, frequency_hz=2600)
    return samples.astype(np.float32)


def generate_random_fault(length: int, rate: int, rng: np.random.Generator, *, max_frequency_hz: float) -> np.ndarray:
    """Generate one random fault alone: knocking, a squeal, rubbing, a thump, a buzz or bearing impacts.

    Args:
        max_frequency_hz: The front end's upper limit. It scales the frequency of a squeal, rubbing and a bearing.
    """
    center_hz = max_frequency_hz * _sample_log_uniform(rng, 0.06, 0.7)
    match rng.integers(6):
        case 0:  # Knocking.
            impact_rate_hz, decay_s = _sample_log_uniform(rng, 2, 16), _sample_log_uniform(rng, 0.004, 0.03)
            resonance_hz = _sample_log_uniform(rng, 100, 3000)
            return generate_impacts(
                length, rate, rng, impact_rate_hz=impact_rate_hz, resonance_hz=resonance_hz, decay_s=decay_s
            )
        case 1:  # A squeal.
            return generate_tone(
                length, rate, rng, frequency_hz=center_hz, fm_depth=_sample_log_uniform(rng, 0.001, 0.03)
            )
        case 2:  # Rubbing.
            phase = _generate_phase(length, rate, rng, _sample_log_uniform(rng, 1, 16), 0.02)
            envelope = (1 + np.sin(phase)) ** rng.integers(3)
            noise = generate_band_noise(length, rate, rng, low_hz=center_hz / 1.25, high_hz=center_hz * 1.25)
            return _normalize_rms(envelope * noise)
        case 3:  # The thump of an unbalanced drum.
            impact_rate_hz, decay_s = _sample_log_uniform(rng, 1.2, 6), _sample_log_uniform(rng, 0.015, 0.08)
            resonance_hz = _sample_log_uniform(rng, 50, 250)
            impacts = generate_impacts(
                length, rate, rng, impact_rate_hz=impact_rate_hz, resonance_hz=resonance_hz, decay_s=decay_s
            )
            return _normalize_rms(
                apply_microphone(impacts, rate, low_hz=20, high_hz=_sample_log_uniform(rng, 200, 4000))
            )
        case 4:  # An electrical buzz.
            cycles = _generate_phase(length, rate, rng, _sample_log_uniform(rng, 50, 240), 0.001) / (2 * np.pi)
            return _normalize_rms(cycles % 1 - 0.5)
        case _:  # A damaged bearing.
            impact_rate_hz = _sample_log_uniform(rng, 40, 130)
            return generate_impacts(
                length, rate, rng, impact_rate_hz=impact_rate_hz, resonance_hz=center_hz, decay_s=0.002
            )


def generate_non_machine_audio(length: int, rate: int, rng: np.random.Generator) -> np.ndarray:
    """Generate random non-machine audio: colored noise, a test tone, a voice-like melody or crackling."""
    low_hz, slope = _sample_log_uniform(rng, 20, 300), rng.uniform(-8, 1)
    noise = generate_band_noise(length, rate, rng, low_hz=low_hz, high_hz=rate, slope_db_per_octave=slope)
    match rng.integers(5):
        case 0 | 1:
            return noise
        case 2:
            frequency_hz = _sample_log_uniform(rng, 50, 6000)
            samples = generate_tone(
                length, rate, rng, frequency_hz=frequency_hz, fm_depth=_sample_log_uniform(rng, 1e-5, 0.5)
            )
        case 3:
            samples = _generate_melody(length, rate, rng)
        case _:  # Crackling.
            impulses = rng.standard_normal(length) * (rng.random(length) < _sample_log_uniform(rng, 2, 60) / rate)
            samples = _normalize_rms(impulses)
    return samples + _sample_log_uniform(rng, 1e-4, 0.3) * noise


def generate_band_noise(
    length: int, rate: int, rng: np.random.Generator, *, low_hz: float, high_hz: float, slope_db_per_octave: float = 0
) -> np.ndarray:
    """Generate Gaussian noise with sixth-order Butterworth band edges.

    Args:
        low_hz: The lower -3 dB frequency.
        high_hz: The upper -3 dB frequency.
        slope_db_per_octave: The spectral tilt: 0 for white noise, -3 for pink.
    """
    frequencies_hz = np.maximum(np.fft.rfftfreq(length, 1 / rate), 1.0)
    tilt = (frequencies_hz / low_hz) ** (slope_db_per_octave / _DB_PER_OCTAVE)
    gain = tilt / np.sqrt((1 + (low_hz / frequencies_hz) ** 12) * (1 + (frequencies_hz / high_hz) ** 12))
    return _normalize_rms(np.fft.irfft(np.fft.rfft(rng.standard_normal(length)) * gain, length))


def generate_tone(
    length: int, rate: int, rng: np.random.Generator, *, frequency_hz: float, fm_depth: float = 0.002
) -> np.ndarray:
    """Generate a sinusoid with slow frequency modulation.

    Args:
        frequency_hz: The mean frequency.
        fm_depth: The peak frequency deviation, as a fraction of `frequency_hz`.
    """
    return np.sqrt(2) * np.sin(_generate_phase(length, rate, rng, frequency_hz, fm_depth))


def generate_motor_audio(length: int, rate: int, rng: np.random.Generator, *, speed_hz: float) -> np.ndarray:
    """Generate the first eight orders of the shaft frequency `speed_hz`, over low-frequency noise."""
    phase = _generate_phase(length, rate, rng, speed_hz, 0.001)
    orders = sum(np.sin(order * phase + rng.uniform(0, 2 * np.pi)) / order for order in range(1, 9))
    noise = generate_band_noise(length, rate, rng, low_hz=60, high_hz=rate / 2, slope_db_per_octave=-5)
    return _normalize_rms(orders + 0.6 * noise)


def generate_impacts(
    length: int, rate: int, rng: np.random.Generator, *, impact_rate_hz: float, resonance_hz: float, decay_s: float
) -> np.ndarray:
    """Generate periodic impacts with 1% jitter, each of which excites a damped resonance.

    Args:
        impact_rate_hz: The impact rate in Hz.
        resonance_hz: The resonance frequency.
        decay_s: The time constant of the resonance's decay.
    """
    intervals_s = rng.normal(1, 0.01, int(length / rate * impact_rate_hz) + 2) / impact_rate_hz
    indices = ((np.cumsum(intervals_s) - rng.uniform(0, intervals_s[0])) * rate).astype(int)
    indices = indices[indices < length]
    impulses = np.zeros(length)
    impulses[indices] = rng.uniform(0.7, 1.3, len(indices))
    times_s = np.arange(min(int(6 * decay_s * rate), length)) / rate
    noise_burst = 0.5 * rng.standard_normal(len(times_s)) * np.exp(-4 * times_s / decay_s)
    response = np.sin(2 * np.pi * resonance_hz * times_s) * np.exp(-times_s / decay_s) + noise_burst
    return _normalize_rms(np.fft.irfft(np.fft.rfft(impulses) * np.fft.rfft(response, length), length))


def _generate_water_noise(length: int, rate: int, rng: np.random.Generator, *, drum_hz: float) -> np.ndarray:
    """Generate noise whose amplitude is modulated at the drum's rotation frequency."""
    envelope = 1 + 0.6 * np.sin(_generate_phase(length, rate, rng, drum_hz, 0.05))
    return _normalize_rms(
        envelope * generate_band_noise(length, rate, rng, low_hz=400, high_hz=5000, slope_db_per_octave=-3)
    )


def _generate_melody(length: int, rate: int, rng: np.random.Generator) -> np.ndarray:
    """Generate a sawtooth whose pitch steps or glides between random notes."""
    note_count = rng.integers(3, 12)
    positions = np.linspace(0, note_count - 1, length)
    positions = np.floor(positions) if rng.random() < 0.5 else positions
    notes_hz = _sample_log_uniform(rng, 90, 600) * 2 ** rng.uniform(-0.4, 0.4, note_count)
    sawtooth = np.cumsum(np.interp(positions, range(note_count), notes_hz)) / rate % 1 - 0.5
    return _normalize_rms(sawtooth * np.interp(positions, range(note_count), rng.random(note_count) ** 2))


def _generate_phase(length: int, rate: int, rng: np.random.Generator, mean_hz: float, fm_depth: float) -> np.ndarray:
    """Return the phase in radians of an oscillator whose frequency drifts by up to the fraction `fm_depth`."""
    drift = 1 + fm_depth * np.sin(2 * np.pi * (rng.uniform(0.2, 0.6) * np.arange(length) / rate + rng.random()))
    return 2 * np.pi * (np.cumsum(mean_hz * drift) / rate + rng.random())


def _sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _normalize_rms(samples: np.ndarray) -> np.ndarray:
    return samples / max(float(samples.std()), 1e-12)
