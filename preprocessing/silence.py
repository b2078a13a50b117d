"""Finds digital silence: dropouts, preallocated tails and dead inputs. It is not evidence about a machine."""

import numpy as np

from humscope.preprocessing.dsp import compute_frame_power, find_runs
from humscope.preprocessing.quality import AUDIBLE_DBFS, QUIET_DBFS

#: The shortest gap. It always contains a complete frame.
MIN_GAP_S = 0.02
_FRAME_S = MIN_GAP_S / 2
_QUIET_POWER, _AUDIBLE_POWER = 10 ** (QUIET_DBFS / 10), 10 ** (AUDIBLE_DBFS / 10)
#: A frame is not quiet if this many of its samples span 10 times the quiet amplitude. The test skips most frames.
_PROBE_COUNT, _MAX_PROBE_RANGE = 8, 10 * _QUIET_POWER**0.5
#: The power of a frame of stationary noise stays within this multiple of the mean.
_MAX_FRAME_POWER_RATIO = 4.0
#: A gap lies 30 dB or more below the median frame. The background of a recording does not.
_GAP_POWER_RATIO = 1e-3
#: Longer than the pause between the clicks of a valve.
_MAX_PAUSE_S = 2.0
#: Sound that is gated lasts less than this, and comes in at least this many bursts. Heuristic.
_MAX_BURST_S, _MIN_BURST_COUNT = 0.3, 3
#: In quantization steps RMS. Dither has 0.5 to 1; `QUIET_DBFS` is 3.3 steps of 16-bit PCM.
_MAX_DITHER_STEPS = 3.3
# Converter noise is white in this band to within 6 dB. No recorded machine of the benchmarks is.
_WHITE_BAND_HZ, _MAX_WHITE_POWER_RATIO = (200, 7000), 4.0
_USABLE_RATE_FRACTION = 0.42  # Below the transition band of an anti-aliasing filter.


def find_sound(samples: np.ndarray, rate: int) -> np.ndarray | None:
    """Return a mask that is False in digital silence, or None if there is none.

    The pauses of gated or low-resolution audio belong to the machine's rhythm, and count as sound.

    Args:
        samples: One block of shape (samples,), with its DC offset.
        rate: The sample rate in Hz.
    """
    frame_length = min(round(_FRAME_S * rate), len(samples))
    frames = samples[: len(samples) // frame_length * frame_length].reshape(-1, frame_length)
    probes = frames[:, :: max(frame_length // _PROBE_COUNT, 1)].T.copy()
    if not (frames[np.ptp(probes, axis=0) < _MAX_PROBE_RANGE].var(axis=1) < _QUIET_POWER).any():
        return None
    is_sound = np.ones(len(samples), bool)
    for run in find_runs(_find_silent_frames(frames)):
        start, stop = run.start * frame_length, run.stop * frame_length
        start -= _count_leading_matches(samples[max(start - frame_length, 0) : start][::-1], frames[run.start])
        stop += _count_leading_matches(samples[stop : stop + frame_length], frames[run.stop - 1])
        # A gap at either end may continue in the adjacent block.
        if stop - start >= round(MIN_GAP_S * rate) or start == 0 or stop == len(samples):
            is_sound[start:stop] = False
    return None if is_sound.all() else is_sound


def remove_dc_offset(samples: np.ndarray, is_sound: np.ndarray | None = None) -> np.ndarray:
    """Return float32 `samples` minus the mean of their sound, and with exact zeros where `is_sound` is False."""
    if is_sound is None:
        return samples - np.float32(samples.sum(dtype=np.float64) / max(len(samples), 1))
    centered = np.zeros_like(samples)
    centered[is_sound] = remove_dc_offset(samples[is_sound])
    return centered


def _find_silent_frames(frames: np.ndarray) -> np.ndarray:
    power = (frames - frames[:, :1]).var(axis=1)  # The subtraction makes it exactly 0 for a constant frame.
    is_audible, is_silent = power >= _AUDIBLE_POWER, np.zeros(len(frames), bool)
    max_pause_frames = min(round(_MAX_PAUSE_S / _FRAME_S), len(frames))
    for run in find_runs(power < _MAX_FRAME_POWER_RATIO * _QUIET_POWER):
        if run.stop - run.start >= max_pause_frames:
            is_silent[run] = _is_dead_input(frames[run][is_audible[run]])
    if not (is_audible := is_audible & ~is_silent).any():
        return np.ones(len(frames), bool)
    sound_power = np.sort(power[is_audible])
    threshold = np.clip(_GAP_POWER_RATIO * sound_power[len(sound_power) // 2], _AUDIBLE_POWER, _QUIET_POWER)
    # A constant run at full scale is clipping.
    is_gap = (power < threshold) & ~is_silent & (np.abs(np.abs(frames[:, 0]) - 1) > _MAX_PROBE_RANGE)
    if is_gap.any():
        is_low_resolution = sound_power[len(sound_power) // 10] < _estimate_step(frames[is_audible]) ** 2
        has_pauses = is_low_resolution or _is_gated(is_gap | is_silent)
        for run in find_runs(is_gap):
            is_silent[run] = not has_pauses or run.stop - run.start >= max_pause_frames
    return is_silent


def _is_dead_input(frames: np.ndarray) -> bool:
    """Return whether `frames` hold only dither or quiet white noise, as opposed to a machine at a low gain."""
    if not len(frames):
        return True
    power = frames.var(axis=1)
    if power.mean() >= _QUIET_POWER:
        return False
    if power.mean() <= max((_MAX_DITHER_STEPS * _estimate_step(frames)) ** 2, _MAX_WHITE_POWER_RATIO * _AUDIBLE_POWER):
        return True
    spectrum = compute_frame_power(frames - frames.mean(axis=1, keepdims=True)).mean(axis=0)
    low_bin, high_bin = (round(frequency_hz * _FRAME_S) for frequency_hz in _WHITE_BAND_HZ)
    band = spectrum[low_bin : min(high_bin, round(_USABLE_RATE_FRACTION * frames.shape[1])) + 1]
    is_white = band.size == 0 or band.max() < _MAX_WHITE_POWER_RATIO * band.min()
    return is_white and power.max() < _MAX_FRAME_POWER_RATIO * power.mean()


def _is_gated(is_gap: np.ndarray) -> bool:
    burst_lengths = np.array([run.stop - run.start for run in find_runs(~is_gap)])
    is_mostly_silent = 2 * burst_lengths.sum() < len(is_gap)
    return (
        is_mostly_silent and len(burst_lengths) >= _MIN_BURST_COUNT and burst_lengths.mean() * _FRAME_S < _MAX_BURST_S
    )


def _estimate_step(frames: np.ndarray) -> float:
    """Return the smallest difference between consecutive samples, which is the quantization step of quiet PCM."""
    differences = np.abs(np.diff(frames))
    return float(differences[differences > 0].min())


def _count_leading_matches(samples: np.ndarray, silent_frame: np.ndarray) -> int:
    """Count the leading `samples` that lie within the range of `silent_frame`."""
    return int(np.logical_and.accumulate((samples >= silent_frame.min()) & (samples <= silent_frame.max())).sum())
