"""The spectrogram and the baseline that the searches share, and the estimation of a change's extent."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from humscope.core.results import HealthyRange
from humscope.preprocessing.dsp import compute_running_mean, compute_running_median, find_runs, to_db
from humscope.preprocessing.profile_features import (
    FINE_N_FFT,
    MIN_FREQUENCY_HZ,
    SAMPLE_RATE,
    compute_bin_frequencies_hz,
    compute_power_density,
    get_bin_range,
)
from humscope.preprocessing.wideband import DENSITY_FLOOR

BIN_WIDTH_HZ = SAMPLE_RATE / FINE_N_FFT
#: A band or a tone ends at half of its amplitude.
EDGE_DROP_DB = 6.0
#: Frames of 16 ms, which resolve impacts and pulsations.
SHORT_N_FFT, SHORT_HOP = 256, 64
_HOP = FINE_N_FFT // 4

# Empirical; benchmarks/profile_findings.py measures the accuracy of the resulting times and bands.
_BOUNDARY_MARGIN_S = 0.3
_MAX_GAP_S = 1.0
_LEVEL_SMOOTHING_FRAMES, _PEAK_SMOOTHING_FRAMES = 5, 9
_ACTIVITY_DROP_RANGE_DB = (3, 12)  # A frame is active down to half of the peak's rise, within this range.
_MIN_EPISODE_FRACTION = 0.25  # Of the longest episode.
_MAX_REQUIRED_EXCESS_DB, _MAX_DROP_FROM_SEED_DB = 10, 15
_PLATEAU_QUANTILE, _EDGE_ITERATIONS = 0.75, 3


@dataclass(frozen=True)
class Excerpt:
    """The position of the searched audio within a longer recording. All times are in the recording's seconds.

    Attributes:
        start_s: The time of the excerpt's first sample.
        focus_s: The interval in which to search for changes.
        anomaly_span_s: The known extent of the anomaly, which may exceed the excerpt. Empty by default.
    """

    start_s: float = 0.0
    focus_s: tuple[float, float] = (0.0, np.inf)
    anomaly_span_s: tuple[float, float] = (np.inf, 0.0)


@dataclass(frozen=True)
class Baseline:
    """The expected spectrum of an excerpt, at the excerpt's gain. Every array has shape (fine bins,).

    A tone or a band of noise is reported if it exceeds its limit, and a band's extent is measured from the floor.

    Attributes:
        has_new_transients: Where knocking is reported. False where the healthy machine's transients are as strong.
        healthy_range: That of the focus, from which sizes are measured. None for a generic baseline.
    """

    tone_limit_db: np.ndarray
    band_floor_db: np.ndarray
    band_limit_db: np.ndarray
    has_new_transients: np.ndarray
    healthy_range: HealthyRange | None = None


class FineSpectrogram:
    """The spectrogram of an excerpt, in bins of `BIN_WIDTH_HZ`.

    Attributes:
        samples: Shape (samples,), at `SAMPLE_RATE`.
        frequencies_hz: Shape (fine bins,).
        spectrum_db: The mean density over the excerpt's focus, shape (fine bins,).
    """

    def __init__(self, samples: np.ndarray, excerpt: Excerpt, *, max_frequency_hz: float) -> None:
        self.samples, self._excerpt = samples, excerpt
        self.frequencies_hz = compute_bin_frequencies_hz(max_frequency_hz)
        bins = get_bin_range(MIN_FREQUENCY_HZ, max_frequency_hz, FINE_N_FFT)
        self._density = compute_power_density(samples, n_fft=FINE_N_FFT, hop=_HOP)[:, bins]
        self._times_s = (np.arange(len(self._density)) * _HOP + FINE_N_FFT / 2) / SAMPLE_RATE
        self._is_in_focus = np.digitize(self._times_s + excerpt.start_s, excerpt.focus_s) == 1
        self.spectrum_db = self.compute_mean_db(self._is_in_focus)

    @cached_property
    def short_frame_density(self) -> np.ndarray:
        """The density of frames of `SHORT_N_FFT` samples, every `SHORT_HOP` samples, shape (frames, bins)."""
        return compute_power_density(self.samples, n_fft=SHORT_N_FFT, hop=SHORT_HOP)

    def compute_mean_db(self, frame_mask: np.ndarray) -> np.ndarray:
        """Return the mean density, shape (fine bins,), of the frames that the boolean `frame_mask` selects."""
        return density_to_db(self._density[frame_mask].mean(axis=0))

    def get_edges_hz(self, bins: slice) -> tuple[float, float]:
        """Return the outer edges of a range of bins."""
        return self.frequencies_hz[bins.start] - BIN_WIDTH_HZ / 2, self.frequencies_hz[bins.stop - 1] + BIN_WIDTH_HZ / 2

    def to_recording_times(
        self, start_s: float, end_s: float, *, margin_s: float = _BOUNDARY_MARGIN_S
    ) -> tuple[float, float]:
        """Convert an interval of the excerpt to the recording's seconds.

        Args:
            margin_s: An interval that comes this close to an end of the excerpt continues beyond that end, as far
                as the excerpt's `anomaly_span_s` does.
        """
        first_s, (anomaly_start_s, anomaly_end_s) = self._excerpt.start_s, self._excerpt.anomaly_span_s
        last_s = first_s + len(self.samples) / SAMPLE_RATE
        start_s, end_s = first_s + start_s, first_s + end_s
        if start_s - first_s <= (margin_s if anomaly_start_s < first_s else _BOUNDARY_MARGIN_S):
            start_s = min(first_s, anomaly_start_s)
        if last_s - end_s <= (margin_s if anomaly_end_s > last_s else _BOUNDARY_MARGIN_S):
            end_s = max(last_s, anomaly_end_s)
        return start_s, end_s

    def find_active_frames(self, bins: slice, baseline_db: float) -> tuple[np.ndarray, float, float]:
        """Find the frames in which the mean density of `bins` is raised above `baseline_db`.

        Returns:
            A boolean mask of shape (frames,), and the start and the end of the activity in the recording's seconds.
        """
        level_db = compute_running_median(density_to_db(self._density[:, bins].mean(axis=1)), _LEVEL_SMOOTHING_FRAMES)
        peak_db = float(compute_running_median(level_db, _PEAK_SMOOTHING_FRAMES)[self._is_in_focus].max())
        is_active = level_db >= peak_db - np.clip((peak_db - baseline_db) / 2, *_ACTIVITY_DROP_RANGE_DB)
        # Bridge short gaps, and drop isolated bursts that are much shorter than the main episode.
        gap_frames = round(_MAX_GAP_S * SAMPLE_RATE / _HOP) | 1
        episodes = find_runs(compute_running_mean(is_active, gap_frames) > 0)
        max_frame_count = max(is_active[episode].sum() for episode in episodes)
        for episode in episodes:
            is_active[episode] &= is_active[episode].sum() >= max_frame_count * _MIN_EPISODE_FRACTION
        first, last = np.flatnonzero(is_active)[[0, -1]]
        return is_active, *self.to_recording_times(self._times_s[first], self._times_s[last])


def density_to_db(density: np.ndarray) -> np.ndarray:
    """Convert an absolute power density to dB, with `DENSITY_FLOOR` as its floor."""
    return to_db(density, DENSITY_FLOOR)


def find_enclosing_run(mask: np.ndarray, index: int) -> slice:
    """Return the run of True values in the 1-D `mask` that contains `index`. `mask[index]` must be True."""
    return next(run for run in find_runs(mask) if run.start <= index < run.stop)


def find_band_extent(seed_bin: int, level_db: np.ndarray, excess_db: np.ndarray) -> slice:
    """Return the bins of the raised band around `seed_bin`. Each edge lies `EDGE_DROP_DB` below the nearby level.

    Args:
        level_db: The spectrum, shape (bins,).
        excess_db: Its rise above the baseline, shape (bins,). It must not be negative at `seed_bin`.
    """
    has_excess = excess_db >= min(excess_db[seed_bin] / 2, _MAX_REQUIRED_EXCESS_DB)
    band = find_enclosing_run(has_excess & (level_db >= level_db[seed_bin] - _MAX_DROP_FROM_SEED_DB), seed_bin)
    for _ in range(_EDGE_ITERATIONS):
        band_db = level_db[band]
        band = slice(band.start + _count_skirt_bins(band_db), band.stop - _count_skirt_bins(band_db[::-1]))
    return band


def _count_skirt_bins(band_db: np.ndarray) -> int:
    """Count the leading bins that lie over `EDGE_DROP_DB` below the plateau of the band's first half."""
    plateau_db = np.quantile(band_db[: len(band_db) // 2 + 1], _PLATEAU_QUANTILE)
    return int(np.argmax(band_db >= plateau_db - EDGE_DROP_DB))
