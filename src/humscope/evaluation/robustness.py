"""Predictions on degraded audio: added noise, other microphones, reverberation and lossy codecs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest

import numpy as np

from humscope.core.clip import Clip, get_machine_name
from humscope.core.errors import DataError
from humscope.core.filesystem import StrPath, list_recordings
from humscope.core.parallel import map_on_all_cores
from humscope.evaluation.predictions import MACHINE_ROLES, Prediction
from humscope.kinds.base import Model
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.augmentation import (
    apply_codec,
    apply_microphone,
    apply_random_equalizer,
    apply_reverberation,
    mix_at_snr,
    sample_segment,
)
from humscope.preprocessing.simulator import generate_band_noise

#: Only the start of a clip is degraded, which bounds time and memory.
_MAX_DURATION_S = 60.0
_SNRS_DB = (20, 10, 0)


def sample_by_class(clips: Sequence[Clip], limit: int) -> list[Clip]:
    """Return at most `limit` random clips of running machines, as balanced over the classes as their sizes allow."""
    running = [clip for clip in clips if clip.role in MACHINE_ROLES]
    clips_by_class = defaultdict(list)
    for index in np.random.default_rng(0).permutation(len(running)):
        clips_by_class[running[index].full_label].append(running[index])
    return [clip for row in zip_longest(*clips_by_class.values()) for clip in row if clip][:limit]


def list_noise_clips(path: StrPath) -> list[Clip]:
    """Return the recordings at `path`, a file or a directory, as background clips.

    Raises:
        DataError: If there are none, or one is silent.
        AudioError: If one is unreadable.
    """
    paths = list_recordings(path)
    for noise_path in paths:
        if not Recording(noise_path).read(0, _MAX_DURATION_S).any():
            raise DataError("is silent, so it cannot serve as noise.", path=noise_path)
    return [Clip(noise_path, "noise", "background") for noise_path in paths]


def predict_degraded_clips(
    model: Model, clips: Sequence[Clip], noise_clips: Sequence[Clip], *, seed: int
) -> Iterator[tuple[str, Prediction]]:
    """Yield (condition, prediction) for each of `clips` under each degradation.

    Args:
        noise_clips: The background noise to mix in. If empty, pink noise is simulated.
        seed: Determines the noise, the microphone response and the reverberation.
    """

    def predict_conditions(index: int) -> list[tuple[str, Prediction]]:
        clip, rng = clips[index], np.random.default_rng([seed, index])
        recording = Recording(clip.path, prefer_channel=model.channel)
        samples = recording.read(0, _MAX_DURATION_S)
        noise = _sample_noise(clip, noise_clips, len(samples), recording.rate, rng)
        # An array has no path from which a model of several machines could infer the machine.
        names = (get_machine_name(clip), *(directory.name for directory in clip.path.parents[:2]))
        machine = next((name for name in names if name in model.machines), None)
        predictions = []
        for condition, degraded in _degrade_audio(samples, recording.rate, noise, rng):
            scaled = degraded / max(float(np.abs(degraded).max()), 1.0)  # Above full scale it would count as clipped.
            result = model.check(scaled, recording.rate, machine=machine)
            predictions.append((condition, Prediction.from_result(clip, result)))
        return predictions

    for predictions in map_on_all_cores(predict_conditions, range(len(clips)), "Robustness checks", threads=True):
        yield from predictions


def _degrade_audio(
    samples: np.ndarray, rate: int, noise: np.ndarray, rng: np.random.Generator
) -> Iterator[tuple[str, np.ndarray]]:
    yield "As recorded", samples
    for snr_db in _SNRS_DB:
        yield f"Background noise, SNR {snr_db} dB", mix_at_snr(samples, noise, snr_db)
    yield "Microphone response, ±6 dB", apply_random_equalizer(samples, rate, rng, 6.0)
    yield "Small microphone, 200 Hz to 6 kHz", apply_microphone(samples, rate, low_hz=200, high_hz=6000)
    yield "Reverberation, 0.4 s", apply_reverberation(samples, rate, rng, decay_s=0.4)
    yield "Codec: MP3, 64 kbit/s", apply_codec(samples, rate, codec="mp3", bit_rate=64_000)
    yield "Codec: Opus, 24 kbit/s", apply_codec(samples, rate, codec="opus", bit_rate=24_000)


def _sample_noise(
    clip: Clip, noise_clips: Sequence[Clip], sample_count: int, rate: int, rng: np.random.Generator
) -> np.ndarray:
    if not noise_clips:
        return generate_band_noise(sample_count, rate, rng, low_hz=50, high_hz=rate / 2, slope_db_per_octave=-3)
    # The background noise of another Stage-1 class is the harder test.
    candidates = [noise_clip for noise_clip in noise_clips if noise_clip.parent != clip.parent] or noise_clips
    path = candidates[int(rng.integers(len(candidates)))].path
    return sample_segment(Recording(path, rate=rate).read(0, _MAX_DURATION_S), sample_count, rng)
