"""Input quality checks. They use the waveform, because a normalized dB spectrogram hides silence and clipping."""

import math
from dataclasses import dataclass

import numpy as np

from humscope.core.results import Cause
from humscope.preprocessing.dsp import compute_frame_power

#: About 3 steps RMS of 16-bit PCM. Quieter audio may be a dead input, which `silence.find_sound` decides.
QUIET_DBFS = -80.0
#: About 3 steps RMS of 24-bit PCM. Quieter audio is silent at any resolution.
AUDIBLE_DBFS = -128.0
#: Empirical. A peak-normalized clip stays far below it.
MAX_CLIPPED_FRACTION = 0.01
_MAX_UNREADABLE_FRACTION = 0.5
_FLOOR_DBFS = -150.0  # Below the quantization noise of 24-bit PCM.
_CLIPPING_MARGIN = 0.001  # Empirical; a fraction of the peak-to-peak range.
_MAX_OVERSHOOT = 2  # A higher peak indicates unscaled float samples, not a codec's ripple.
# Empirical, on the benchmarks' machines. The ripple is about 0.03 of full scale at 128 kbit/s, and 0.2 at 32 kbit/s.
_RIPPLE_WIDTHS, _MIN_PILE_RATIO = (0.03, 0.1, 0.2), 1.05
# The tail ratio is the count above full scale, relative to the count that the two steps below it predict. It is 0.7
# to 0.9 for noise, and under 0.5 for most clipped audio. Near its peak, where few samples lie, any audio has less.
_TAIL_STEP, _MAX_TAIL_RATIO, _MAX_LOSSY_TAIL_RATIO, _MIN_OVERSHOOT_FRACTION = 0.2, 0.5, 0.65, 0.02
_SINUSOID_N_FFT, _MAIN_LOBE_BINS = 4096, 4
_MIN_SINUSOID_FRACTION = 0.85  # Of the power. The fundamental of a square wave has 0.81.


@dataclass
class AudioStats:
    """Running totals over the blocks of one recording.

    Attributes:
        duration_s: Includes `silence_s`.
        silence_s: The duration of digital silence, which includes `unreadable_s`.
        unreadable_s: The duration of corrupt packets.
        sample_count: The number of samples outside digital silence.
        energy: The sum of their squares.
    """

    duration_s: float = 0.0
    silence_s: float = 0.0
    unreadable_s: float = 0.0
    sample_count: int = 0
    energy: float = 0.0
    clipped_count: int = 0

    def add_block(self, raw: np.ndarray, centered: np.ndarray, rate: int, *, silent_count: int, is_lossy: bool) -> None:
        """Add one block to the totals.

        Args:
            raw: The decoded samples outside digital silence, shape (samples,).
            centered: `raw` without its DC offset.
            rate: The sample rate in Hz.
            silent_count: The number of the other samples.
            is_lossy: As for `count_clipped_samples`.
        """
        self.duration_s += (len(raw) + silent_count) / rate
        self.silence_s += silent_count / rate
        self.sample_count += len(raw)
        self.energy += float(np.einsum("i,i->", centered, centered))
        if len(raw):
            self.clipped_count += count_clipped_samples(raw, is_lossy=is_lossy)

    @property
    def level_dbfs(self) -> float:
        """The RMS level outside digital silence."""
        return power_to_dbfs(self.energy / max(self.sample_count, 1))

    @property
    def clipped_fraction(self) -> float:
        """The fraction of the samples outside digital silence that are clipped."""
        return self.clipped_count / max(self.sample_count, 1)


def power_to_dbfs(mean_square: float) -> float:
    """Convert a mean square to dB relative to a full scale of 1, with a floor of -150 dBFS."""
    return max(10 * math.log10(mean_square), _FLOOR_DBFS) if mean_square > 0 else _FLOOR_DBFS


def is_audible(windows: np.ndarray) -> np.ndarray:
    """Return which windows reach `AUDIBLE_DBFS`. The others must not be scored.

    Args:
        windows: Shape (..., samples), from a `Recording`, which replaces a dead input with zeros.

    Returns:
        A boolean mask of shape (...).
    """
    return windows.var(axis=-1) >= 10 ** (AUDIBLE_DBFS / 10)


def count_clipped_samples(samples: np.ndarray, *, is_lossy: bool = False) -> int:
    """Count the samples in flat runs at either extreme, at any gain. A peak-normalized clip has no such runs.

    Args:
        samples: Shape (samples,), not empty, with full scale at 1.
        is_lossy: Whether they are known to come from a lossy codec, which makes an overshoot more suspect.
    """
    low, high = float(samples.min()), float(samples.max())
    margin = _CLIPPING_MARGIN * (high - low)
    extreme_indices = np.flatnonzero((samples[1:] >= high - margin) | (samples[1:] <= low + margin))
    flat_count = np.count_nonzero(samples[extreme_indices] == samples[extreme_indices + 1])
    has_overshoot = 1 < max(high, -low) < _MAX_OVERSHOOT and not _is_sinusoid(samples)
    return int(max(flat_count, _count_rippled_samples(np.abs(samples), is_lossy) if has_overshoot else 0))


def _count_rippled_samples(magnitudes: np.ndarray, is_lossy: bool) -> float:
    """Count the samples of flat runs to which a lossy codec has added ripple.

    They pile up around full scale, and end soon above it. Float audio that merely exceeds full scale thins out evenly.
    """

    def count_above(magnitude: float) -> int:
        return int(np.count_nonzero(magnitudes > magnitude))

    pile_count = max(
        count_above(1 - width)
        - count_above(1 + width)
        - _MIN_PILE_RATIO * (count_above(1 - 3 * width) - count_above(1 - width))
        for width in _RIPPLE_WIDTHS
    )
    overshoot_count = count_above(1)
    tail_ratio = overshoot_count * count_above(1 - 2 * _TAIL_STEP) / count_above(1 - _TAIL_STEP) ** 2
    has_short_tail = (
        tail_ratio < _MAX_LOSSY_TAIL_RATIO
        if is_lossy
        else tail_ratio < _MAX_TAIL_RATIO and overshoot_count > _MIN_OVERSHOOT_FRACTION * len(magnitudes)
    )
    return max(pile_count, overshoot_count * has_short_tail)


def _is_sinusoid(samples: np.ndarray) -> bool:
    n_fft = min(_SINUSOID_N_FFT, len(samples))
    power = np.sort(compute_frame_power(samples[: len(samples) // n_fft * n_fft].reshape(-1, n_fft)))
    return bool(power[:, -_MAIN_LOBE_BINS:].sum() > _MIN_SINUSOID_FRACTION * power.sum())


def find_quality_problem(stats: AudioStats, *, min_duration_s: float) -> tuple[Cause, str] | None:
    """Return (cause, reason for the user) if the audio of `stats` is unreadable, too short, silent or clipped."""
    if stats.unreadable_s > _MAX_UNREADABLE_FRACTION * stats.duration_s:
        return "unreadable", "Most of the recording is damaged; copy it from the recorder again, or record again."
    if stats.duration_s < min_duration_s:
        return "too_short", (
            f"The recording is too short ({stats.duration_s:.2f} s); record at least {min_duration_s:g} s, better 10 s."
        )
    if not stats.sample_count:
        return "silent", "The recording is silent; check that the microphone is on, and record again."
    if stats.clipped_fraction > MAX_CLIPPED_FRACTION:
        return "clipped", (
            f"The recording is clipped ({stats.clipped_fraction:.0%} of its samples); lower the gain or step back, "
            "and record again."
        )
    return None
