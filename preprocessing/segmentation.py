"""Cuts audio into windows, and separates the steady running of a machine from silence, stops and transients."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from humscope.preprocessing.audio import Recording
from humscope.preprocessing.dsp import compute_running_median, find_runs, stream_windows, to_db
from humscope.preprocessing.quality import power_to_dbfs
from humscope.preprocessing.silence import MIN_GAP_S

#: Codecs can leave a clip this much shorter or longer than a whole number of seconds.
DURATION_TOLERANCE_S = 0.15
_POWER_FLOOR = 1e-20

# Digital silence is a run of exact zeros. The guard covers the fade that a codec or a resampler adds at each end.
_GAP_GUARD_S = 0.03
_CROSSFADE_S = 0.01

# The level envelope: a median over 1.25 s, which ignores the clicks of a valve.
_LEVEL_FRAME_S, _LEVEL_MEDIAN_FRAMES = 0.25, 5
#: A level that is half the power of another is no longer the same state.
_STEADY_RANGE_DB = 3.0
# A dip is a possible stop if it falls this far below the window's top level and below the lowest healthy level.
_MIN_DIP_DB, _MIN_DIP_BELOW_HEALTHY_DB = 6.0, 4.0
#: The speed of a machine changes before its level does, so this fraction of a window is dropped on each side of a dip's
#: edge: 0.75 s of 10 s.
_TRANSITION_GUARD_FRACTION = 0.075
#: A steady part lasts a third of its window, within this range.
_MIN_STEADY_RANGE_S = (1.0, 2.0)
#: A clip that is shorter cannot show a stop, and what a dip leaves of it is too short for a verdict.
_MIN_ELAPSED_S = 4.0
#: One stop and one start. A machine that falters more often is scored as it is.
_MAX_PART_COUNT = 3

# Sized for a door slam: the loudest 1 s is located in frames of 50 ms, and the 2 s around it are removed.
_TRANSIENT_FRAME_S, _TRANSIENT_FRAMES, _REMOVED_FRAMES = 0.05, 20, 40
#: Over the median second. The faulty clips of the valve and of MIMII's ids 00 and 02 reach it in 2 of 58.
_MIN_TRANSIENT_DB = 4.0
#: Two unrelated events can share a window. More are a repetition.
_MAX_TRANSIENT_COUNT = 2


@dataclass(frozen=True)
class AudioWindow:
    """The audio from `start_s` to `end_s`.

    Attributes:
        samples: Shape (samples,), without the digital silence in between.
        fragments: The contiguous audio that `from_samples` joined to `samples`. Empty if it joined nothing.
    """

    start_s: float
    end_s: float
    samples: np.ndarray
    rate: int
    fragments: tuple[Self, ...] = ()

    @classmethod
    def from_samples(cls, samples: np.ndarray, rate: int, start_s: float = 0.0) -> Self:
        """Return the window of the contiguous `samples` that begin at `start_s`. It is empty if they are silent."""
        runs = _find_audible_runs(samples, rate)
        first, last = (runs[0].start, runs[-1].stop) if runs else (0, 0)
        fragments = tuple(
            cls(start_s + run.start / rate, start_s + run.stop / rate, samples[run], rate)
            for run in (runs if len(runs) > 1 else [])
        )
        return cls(start_s + first / rate, start_s + last / rate, _join_runs(samples, runs, rate), rate, fragments)

    @property
    def duration_s(self) -> float:
        """The duration of `samples`."""
        return len(self.samples) / self.rate

    @property
    def has_gaps(self) -> bool:
        """Whether silence was removed between `start_s` and `end_s`."""
        return self.end_s - self.start_s - self.duration_s >= MIN_GAP_S

    def extract_part(self, start: int, stop: int) -> Self:
        """Return `samples[start:stop]`. Its times are approximate if silence was removed."""
        start_s, end_s = np.interp([start, stop], [0, len(self.samples)], [self.start_s, self.end_s]).tolist()
        return type(self)(start_s, end_s, self.samples[start:stop], self.rate)


def stream_audio_windows(
    blocks: Iterable[np.ndarray], rate: int, *, window_s: float, hops_per_window: int = 1
) -> Iterator[AudioWindow]:
    """Yield windows that cover a stream, except those that hold only digital silence.

    The last window ends with the stream, and is omitted if it would add no more than `DURATION_TOLERANCE_S`.

    Args:
        blocks: Consecutive arrays of shape (samples,).
        rate: The sample rate in Hz.
        window_s: The duration of a window, including its silence.
        hops_per_window: The number of windows that start within one.
    """
    length, end = round(window_s * rate), 0
    for starts, batch in stream_windows(blocks, length=length, hop=length // hops_per_window):
        for start, samples in zip(starts.tolist(), batch, strict=True):
            if not end or start + len(samples) - end > DURATION_TOLERANCE_S * rate:
                window = AudioWindow.from_samples(samples, rate, start / rate)
                if len(window.samples):
                    yield window
            end = start + len(samples)


def read_window(recording: Recording, start_s: float, end_s: float) -> AudioWindow:
    """Read one window again. The statistics of `recording` are not affected."""
    samples = recording.copy_with_rate(recording.rate).read(start_s, end_s)
    return AudioWindow.from_samples(samples, recording.rate, start_s)


class LevelMeter:
    """Records the level of a stream that passes through it."""

    def __init__(self, rate: int) -> None:
        self._frame_length = round(_LEVEL_FRAME_S * rate)
        self._frame_s = self._frame_length / rate
        self._powers: list[float] = []

    def measure_blocks(self, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield `blocks`, of shape (samples,), unchanged."""
        remainder = np.empty(0, np.float32)
        for block in blocks:
            samples = np.concatenate([remainder, block])
            self._powers += _compute_frame_power(samples, self._frame_length).tolist()
            remainder = samples[len(samples) // self._frame_length * self._frame_length :]
            yield block

    def compute_low_level_db(self, start_s: float, end_s: float) -> float:
        """Return the lower quartile of an interval's level outside digital silence, in dBFS."""
        powers = sorted(filter(None, self._powers[int(start_s / self._frame_s) : int(end_s / self._frame_s) + 1]))
        return power_to_dbfs(powers[len(powers) // 4] if powers else 0)


def compute_level_envelope_db(samples: np.ndarray, rate: int) -> np.ndarray:
    """Return the smoothed level of each 0.25 s of `samples`, in dBFS."""
    power = _compute_frame_power(samples, round(_LEVEL_FRAME_S * rate))
    return compute_running_median(to_db(power, _POWER_FLOOR), _LEVEL_MEDIAN_FRAMES)


def split_at_stops(window: AudioWindow, min_healthy_level_db: float) -> list[tuple[AudioWindow, bool]]:
    """Split a window where its level dips as it would if the machine stopped.

    Args:
        window: At least 1 s of audio.
        min_healthy_level_db: The minimum of `compute_level_envelope_db` over the healthy audio.

    Returns:
        Each part, and whether it is steady. An unsteady part is a start-up or a run-down, or too short to score.
        The list is empty if the level has no such dip, or only fluctuates.
    """
    if window.end_s < _MIN_ELAPSED_S:
        return []
    levels_db = compute_level_envelope_db(window.samples, window.rate)
    max_dip_db = min(levels_db.max() - _MIN_DIP_DB, min_healthy_level_db - _MIN_DIP_BELOW_HEALTHY_DB)
    low_runs = find_runs(levels_db < levels_db.max() - _STEADY_RANGE_DB)
    dips = [run for run in low_runs if levels_db[run].min() < max_dip_db]
    frame_count, frame_length = len(levels_db), round(_LEVEL_FRAME_S * window.rate)
    edges = sorted({0, frame_count, *(edge for dip in dips for edge in (dip.start, dip.stop))})
    if not dips or len(edges) - 1 > _MAX_PART_COUNT:
        return []
    guard, parts = math.ceil(_TRANSITION_GUARD_FRACTION * frame_count), []
    min_steady_s = np.clip(window.duration_s / 3, *_MIN_STEADY_RANGE_S)
    for start, stop in pairwise(edges):
        first, last = start + guard * (start > 0), stop - guard * (stop < frame_count)
        if slice(start, stop) in dips and first < last:
            # A dip begins where the level leaves the top, so its edges can hold the rest of a ramp.
            plateau = np.flatnonzero(levels_db[first:last] < np.median(levels_db[first:last]) + _STEADY_RANGE_DB)
            first, last = first + int(plateau[0]) + (start > 0), first + int(plateau[-1]) + (stop == frame_count)
        is_steady = (last - first) * _LEVEL_FRAME_S >= min_steady_s and not _is_ramp(levels_db[first:last])
        bounds = [(start, first), (first, last), (last, stop)] if is_steady else [(start, stop)]
        parts += [
            (window.extract_part(low * frame_length, high * frame_length), is_steady and low == first)
            for low, high in bounds
            if low < high
        ]
    return parts if any(is_steady for _, is_steady in parts) or _is_ramp(levels_db) else []


def remove_transients(window: AudioWindow) -> AudioWindow | None:
    """Return `window` without its one or two loud transients, or None if it has none.

    A transient stays if less than half of the window would remain without it.
    """
    samples, frame_length = window.samples, round(_TRANSIENT_FRAME_S * window.rate)
    removed_length = _REMOVED_FRAMES * frame_length
    for _ in range(min(len(samples) // (2 * removed_length), _MAX_TRANSIENT_COUNT)):
        power = _compute_frame_power(samples, frame_length)
        energies = np.convolve(power, np.ones(_TRANSIENT_FRAMES), "valid")
        if energies.max() < 10 ** (_MIN_TRANSIENT_DB / 10) * np.median(energies):
            break
        # The Hann window centers a short transient in the removed interval.
        peak_frame = int(np.convolve(power, np.hanning(_TRANSIENT_FRAMES + 1), "same").argmax())
        start = min(max(peak_frame * frame_length - removed_length // 2, 0), len(samples) - removed_length)
        samples = _join_runs(samples, [slice(0, start), slice(start + removed_length, len(samples))], window.rate)
    return None if samples is window.samples else AudioWindow(window.start_s, window.end_s, samples, window.rate)


def _compute_frame_power(samples: np.ndarray, frame_length: int) -> np.ndarray:
    return samples[: len(samples) // frame_length * frame_length].reshape(-1, frame_length).var(axis=1)


def _is_ramp(levels_db: np.ndarray) -> bool:
    first_half_db, second_half_db = np.array_split(levels_db, 2)
    return bool(abs(np.median(first_half_db) - np.median(second_half_db)) >= _STEADY_RANGE_DB)


def _find_audible_runs(samples: np.ndarray, rate: int) -> list[slice]:
    is_silent = samples == 0
    min_gap, guard = round(MIN_GAP_S * rate), round(_GAP_GUARD_S * rate)
    if np.count_nonzero(is_silent) < min(min_gap, len(samples)):
        return [slice(0, len(samples))]
    is_audible = np.full(len(samples), not is_silent.all())
    for gap in find_runs(is_silent):
        if gap.stop - gap.start >= min_gap:
            is_audible[max(gap.start - guard, 0) : gap.stop + guard] = False
    return find_runs(is_audible)


def _join_runs(samples: np.ndarray, runs: list[slice], rate: int) -> np.ndarray:
    """Concatenate the `runs` of `samples` with equal-power crossfades, because a discontinuity is a click."""
    if len(runs) == 1:
        return samples[runs[0]]
    fade_length = round(_CROSSFADE_S * rate)
    angles = np.linspace(0, np.pi / 2, fade_length, dtype=np.float32)
    pieces: list[np.ndarray] = []
    for piece in (samples[run] for run in runs if run.stop - run.start >= 2 * fade_length):
        if pieces:
            fade = pieces[-1][-fade_length:] * np.cos(angles) + piece[:fade_length] * np.sin(angles)
            pieces[-1:] = pieces[-1][:-fade_length], fade, piece[fade_length:]
        else:
            pieces.append(piece)
    return np.concatenate(pieces or [samples[:0]])
