"""The audit's measurements of one clip, from a single pass over its file."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from humscope.core.errors import AudioError
from humscope.core.results import Cause
from humscope.kinds.base import Model
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.dsp import compute_frame_power, repeat_to_length, to_db
from humscope.preprocessing.duplicates import LANDMARK_FRAME_S, AudioSignature, compute_landmarks
from humscope.preprocessing.quality import find_quality_problem, power_to_dbfs

#: 18 bands of 0.4 octaves.
_BAND_EDGES_HZ = np.geomspace(60, 10_000, 19)
#: The bin spacing is then below the 20 Hz width of the lowest band.
_MIN_FRAME_S = 0.06
#: Bounds the FFT time per clip.
_MAX_FRAMES = 100
# Empirical: the noise floor is the mean of the quietest tenth of the frames, and of at least three.
_QUIET_FRAME_DIVISOR, _MIN_QUIET_FRAMES = 10, 3
#: Excludes the transition band of the low-pass filter. Empirical.
_PASSBAND_FRACTION = 0.9
_POWER_FLOOR = 1e-30


@dataclass(frozen=True)
class Measurement:
    """The properties of one clip. The peak, the bandwidth and the spectra are those of its loudest 20 s block.

    Attributes:
        problem: Why the clip fails the quality check, if it does.
        spectrum_db: The mean power density, shape (bands,). NaN above the bandwidth.
        noise_floor_db: The same for the quietest frames, without tones. It estimates the background noise.
    """

    signature: AudioSignature[Path]
    level_dbfs: float
    peak_dbfs: float
    bandwidth_hz: float
    problem: Cause | None
    spectrum_db: np.ndarray
    noise_floor_db: np.ndarray


def measure_clip(path: Path) -> Measurement | AudioError:
    """Measure the file `path`. An `AudioError` is returned, not raised, so that it does not abort a parallel map."""
    recording, digest = Recording(path), hashlib.sha256()
    block_landmarks, frame_count = [], 0
    loudest_block, max_energy = np.zeros(1), -1.0
    try:
        for block in recording.stream_blocks():
            digest.update(block.tobytes())
            block_frame_count = round(recording.stats.duration_s / LANDMARK_FRAME_S) - frame_count
            block_landmarks.append(compute_landmarks(block, recording.rate, block_frame_count))
            frame_count += block_frame_count
            if (energy := float(np.einsum("i,i->", block, block))) > max_energy:
                loudest_block, max_energy = block, energy
    except AudioError as error:
        return error
    problem = find_quality_problem(recording.stats, min_duration_s=Model.min_duration_s)
    frequencies_hz, density = _compute_power_density(loudest_block, recording.rate)
    bandwidth_hz = recording.bandwidth_hz
    spectrum, noise_floor = _compute_band_powers(frequencies_hz, density, bandwidth_hz)
    return Measurement(
        signature=AudioSignature(path, recording.stats.duration_s, digest.digest(), np.concatenate(block_landmarks)),
        level_dbfs=recording.stats.level_dbfs,
        peak_dbfs=power_to_dbfs(float(np.abs(loudest_block).max()) ** 2),
        bandwidth_hz=bandwidth_hz,
        problem=problem[0] if problem else None,
        spectrum_db=to_db(spectrum, _POWER_FLOOR),
        noise_floor_db=to_db(noise_floor, _POWER_FLOOR),
    )


def stack_common_bands(spectra: Sequence[np.ndarray]) -> np.ndarray:
    """Stack `spectra`, each of shape (bands,), to (clips, common bands), dropping every band that has a NaN."""
    stacked = np.stack(spectra)
    return stacked[:, ~np.isnan(stacked).any(axis=0)]


def _compute_power_density(samples: np.ndarray, rate: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the frequencies, shape (bins,), and the power per Hz of evenly spaced frames, shape (frames, bins)."""
    n_fft = 1 << int(np.ceil(np.log2(_MIN_FRAME_S * rate)))
    samples = samples if len(samples) >= n_fft else repeat_to_length(samples, n_fft)
    starts = np.linspace(0, len(samples) - n_fft, min(len(samples) // n_fft, _MAX_FRAMES)).astype(int)
    frames = np.stack([samples[start : start + n_fft] for start in starts])
    return np.fft.rfftfreq(n_fft, 1 / rate), compute_frame_power(frames) / (n_fft * rate)


def _compute_band_powers(frequencies_hz: np.ndarray, density: np.ndarray, bandwidth_hz: float) -> np.ndarray:
    """Return the mean spectrum and the noise floor, shape (2, bands)."""
    quiet_frame_count = max(len(density) // _QUIET_FRAME_DIVISOR, _MIN_QUIET_FRAMES)
    mean_density = density.mean(axis=0)
    quiet_density = density[np.argsort(density.sum(axis=1))[:quiet_frame_count]].mean(axis=0)
    edges_hz = _BAND_EDGES_HZ[: np.searchsorted(_BAND_EDGES_HZ, _PASSBAND_FRACTION * bandwidth_hz)]
    powers = np.full((2, len(_BAND_EDGES_HZ) - 1), np.nan, np.float32)
    for band, (low, high) in enumerate(pairwise(np.searchsorted(frequencies_hz, edges_hz))):
        lower_median = np.sort(quiet_density[low:high])[(high - low - 1) // 2]  # Unlike the mean, it ignores tones.
        powers[:, band] = mean_density[low:high].mean(), lower_median
    return powers
