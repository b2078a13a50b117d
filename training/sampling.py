"""Training examples for the two-stage heads and the gate: augmented windows of the clips.

Every class is mixed with every background class, so that the recording location does not predict the label.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Self

import numpy as np
import soxr

from humscope.core.clip import Clip
from humscope.core.errors import DataError, UsageError
from humscope.core.parallel import map_on_all_cores
from humscope.preprocessing import simulator
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.augmentation import mask_and_add_noise, mix_at_snr, sample_response_db, sample_segment
from humscope.preprocessing.decoding import read_sample_rate
from humscope.preprocessing.dsp import to_db
from humscope.preprocessing.mel_features import (
    FrontEnd,
    compute_common_max_frequency_hz,
    compute_descriptors,
    extrapolate_high_bands,
    fill_window,
    normalize_mel_spectrograms,
    stream_mel,
    stream_mel_spectrograms,
)
from humscope.preprocessing.mel_images import PAPER_FRONT_END, read_origin, read_png

#: The labels of external clips, which come from outside the data set.
ALSO_HEALTHY, NOT_A_MACHINE = "(also healthy)", "(not this machine)"


class AugmentationType(IntEnum):
    """How an example was derived from its clip."""

    #: A window of the clip, unchanged.
    PLAIN = 0
    #: A window at a random offset, with a small speed change, background noise and another microphone response.
    AUGMENTED = 1
    #: A fault or a background, up to 35% faster or slower, so that neither is recognized by exact frequencies.
    SPEED_SHIFTED = 2
    #: A machine masked by background noise, so that Stage 1 is undecided on background alone.
    LOW_SNR = 3
    #: A healthy machine with a simulated fault.
    ALTERED = 4
    #: Simulated audio of no machine.
    NON_MACHINE = 5


STAGE2_TYPES = frozenset({AugmentationType.PLAIN, AugmentationType.AUGMENTED, AugmentationType.SPEED_SHIFTED})
STAGE1_TYPES = STAGE2_TYPES | {AugmentationType.LOW_SNR}
GATE_TYPES = STAGE2_TYPES | {AugmentationType.ALTERED, AugmentationType.NON_MACHINE}

# These four only bound memory.
_MAX_CLIP_S = 600
_MAX_BACKGROUND_CLIPS, _MAX_BACKGROUND_S = 60, 30
_BATCH_SIZE = 64

# The constants from here on are empirical, tuned on the washer set (benchmarks/washer_accuracy.py).
#: The number of AUGMENTED segments for each clip of the largest class, and the limit on a class's total.
_SEGMENTS_PER_CLIP, _MAX_SEGMENTS_PER_CLASS = 15, 450
#: A long clip gets at least one AUGMENTED segment for this many PLAIN windows.
_WINDOWS_PER_SEGMENT = 4
#: The number of segments of each type, relative to the number of AUGMENTED ones.
_SEGMENT_RATIOS = {
    AugmentationType.AUGMENTED: 1.0,
    AugmentationType.SPEED_SHIFTED: 0.6,
    AugmentationType.LOW_SNR: 0.05,
    AugmentationType.ALTERED: 0.5,
    AugmentationType.NON_MACHINE: 0.15,
}
#: External clips are the only examples of other sites and other sources, so they get more segments.
_EXTERNAL_WEIGHTS = {ALSO_HEALTHY: 2, NOT_A_MACHINE: 5}
#: Each segment passes through two random microphone responses, because that costs a tenth of a second segment.
#: External clips represent many sites, so their responses vary more.
_RESPONSE_DEPTHS_DB, _EXTERNAL_RESPONSE_DEPTHS_DB = (4.0, 4.0), (4.0, 10.0)
_MASKING_PROBABILITY, _NARROW_BAND_PROBABILITY = 0.25, 0.15
_FAULT_SNR_RANGE_DB = (-10, 6)
#: (probability, SNR range in dB) of mixing a background into a segment.
_MIXING, _EXTERNAL_MIXING, _LOW_SNR_MIXING = (0.75, (-5, 15)), (0.5, (10, 30)), (1.0, (-30, -12))
#: Ranges of ln(speed). Slowing an external 16 kHz clip further would move its band edge into the spectrogram.
_LOG_SPEEDS, _EXTERNAL_LOG_SPEEDS, _SHIFTED_LOG_SPEEDS = (-0.05, 0.05), (-0.02, 0.25), (-0.3, 0.3)
#: A segment below this fraction of the clip's variance is a pause, and is drawn again.
_PAUSE_VARIANCE_FRACTION, _MAX_SEGMENT_DRAWS = 0.1, 5


@dataclass(frozen=True)
class Examples:
    """Training examples, one per row. The rows of a clip are consecutive.

    Attributes:
        descriptors: (examples, descriptors).
        spectrograms: (examples, frames, bands), with zero frames unless `SamplingConfig.keep_spectrograms` is set.
        clip_indices: (examples,), the index of the source clip.
        types: (examples,) values of `AugmentationType`.
    """

    descriptors: np.ndarray
    spectrograms: np.ndarray
    clip_indices: np.ndarray
    types: np.ndarray

    @classmethod
    def from_parts(cls, parts: Sequence["Examples"]) -> Self:
        """Concatenate `parts`."""
        return cls(*(np.concatenate([vars(part)[field.name] for part in parts]) for field in fields(cls)))

    def has_type(self, types: Collection[AugmentationType]) -> np.ndarray:
        """Return the mask (examples,) of the examples that are of one of `types`."""
        return np.isin(self.types, list(types))

    def split_by_clip(self, values: np.ndarray, mask: np.ndarray) -> list[np.ndarray]:
        """Return one part of `values` per clip. `values` has one row for each True of `mask` (examples,)."""
        return np.split(values, np.flatnonzero(np.diff(self.clip_indices[mask])) + 1)


@dataclass(frozen=True)
class SamplingConfig:
    """The settings of `generate_examples`.

    Attributes:
        oversample: Generate the same number of segments for each class, instead of for each clip.
        keep_spectrograms: Keep the spectrograms, which every backbone but "compact" reads.
        for_gate: Also generate the types that only the gate is trained on.
        narrow_band: Apply `extrapolate_high_bands` to some of the examples.
        non_machine_weight: Multiplies the number of NON_MACHINE examples.
    """

    front_end: FrontEnd
    seed: int
    augment: bool = True
    oversample: bool = True
    keep_spectrograms: bool = False
    for_gate: bool = True
    narrow_band: bool = False
    non_machine_weight: float = 1.0


def is_image(clip: Clip) -> bool:
    """Return whether the clip is a rendered mel spectrogram and not a recording."""
    return clip.path.suffix.lower() == ".png"


def select_front_end(
    clips: Sequence[Clip], max_frequency_hz: float | None = None, preferred_frequency_hz: float | None = None
) -> FrontEnd:
    """Return the front end that the images among `clips` were rendered with, or one that suits the recordings.

    Args:
        max_frequency_hz: The required upper frequency.
        preferred_frequency_hz: The upper frequency if none is required and every recording covers it.

    Raises:
        UsageError: If the images were rendered with another `max_frequency_hz`.
    """
    if image := next(filter(is_image, clips), None):
        origin = read_origin(image.path)
        front_end = origin.front_end if origin else PAPER_FRONT_END
        if max_frequency_hz not in (None, front_end.top_hz):
            detail = f"was rendered up to {front_end.top_hz:g} Hz, so --top-hz cannot be {max_frequency_hz:g}."
            raise UsageError(detail, path=image.path)
        return front_end
    if max_frequency_hz:
        return FrontEnd(top_hz=max_frequency_hz)
    rates = {rate for clip in clips if (rate := read_sample_rate(clip.path))}
    if preferred_frequency_hz and all(map(FrontEnd(top_hz=preferred_frequency_hz).is_covered_by, rates)):
        return FrontEnd(top_hz=preferred_frequency_hz)
    return FrontEnd(top_hz=compute_common_max_frequency_hz(rates))


def generate_examples(clips: Sequence[Clip], indices: Sequence[int], config: SamplingConfig) -> Examples:
    """Generate the examples of some clips.

    Args:
        clips: The whole data set, whose class sizes set the number of examples.
        indices: The clips to generate examples of. Only the backgrounds among them are mixed in.

    Raises:
        DataError: If a clip holds less than a second of audio.
    """
    class_sizes = Counter(clip.full_label for clip in clips)
    segments_per_class = min(_SEGMENTS_PER_CLIP * max(class_sizes.values()), _MAX_SEGMENTS_PER_CLASS)
    backgrounds = _read_backgrounds([clips[index] for index in indices], config.front_end) if config.augment else []

    def generate_clip_examples(index: int) -> Examples:
        clip = clips[index]
        class_size = class_sizes[clip.full_label] if config.oversample else max(class_sizes.values())
        segment_count = math.ceil(_EXTERNAL_WEIGHTS.get(clip.label, 1) * segments_per_class / class_size)
        return _ExampleGenerator(clip, index, config, backgrounds).generate_examples(segment_count)

    parts = map_on_all_cores(generate_clip_examples, indices, "Generating examples", threads=True)
    return Examples.from_parts(list(parts))


def _read_samples(clip: Clip, front_end: FrontEnd) -> np.ndarray:
    return Recording(clip.path, rate=front_end.sample_rate).read(0, _MAX_CLIP_S)


def _read_backgrounds(clips: Sequence[Clip], front_end: FrontEnd) -> list[list[np.ndarray]]:
    """Return the samples of some clips of each background class."""
    clips_by_class = defaultdict(list)
    for clip in clips:
        if clip.role == "background" and not is_image(clip):
            clips_by_class[clip.full_label].append(clip)
    max_length = _MAX_BACKGROUND_S * front_end.sample_rate
    subsets = (members[:: 1 + len(members) // _MAX_BACKGROUND_CLIPS] for members in clips_by_class.values())
    return [[_read_samples(clip, front_end)[:max_length].copy() for clip in subset] for subset in subsets]


class _ExampleGenerator:
    """Generates one clip's examples. It has its own random generator, so thread scheduling cannot affect them."""

    def __init__(
        self, clip: Clip, clip_index: int, config: SamplingConfig, backgrounds: Sequence[Sequence[np.ndarray]]
    ) -> None:
        self._clip, self._clip_index, self._config, self._backgrounds = clip, clip_index, config, backgrounds
        self._front_end = config.front_end
        self._is_external = clip.label in _EXTERNAL_WEIGHTS
        self._band_centers_hz = config.front_end.edges_hz[1:-1]
        self._rng = np.random.default_rng([config.seed, clip_index])
        self._samples = None if is_image(clip) else _read_samples(clip, config.front_end)
        # The simulator's FFTs are fast at 9 times a power of two, which is also just above the default window.
        self._simulation_length = 9 * 2 ** math.ceil(math.log2(config.front_end.window_samples / 9))

    def generate_examples(self, segment_count: int) -> Examples:
        """Return the PLAIN examples, and those of `segment_count` AUGMENTED segments and of the other types."""
        plain = self._compute_plain_spectrograms()
        depths_db = _EXTERNAL_RESPONSE_DEPTHS_DB if self._is_external else _RESPONSE_DEPTHS_DB
        parts = [self._build_examples(plain, AugmentationType.PLAIN)]
        for augmentation, count in self._draw_counts(max(segment_count, len(plain) // _WINDOWS_PER_SEGMENT)).items():
            for start in range(0, count, _BATCH_SIZE):
                mels_db = [self._draw_mel_db(augmentation, plain) for _ in range(min(_BATCH_SIZE, count - start))]
                distorted = np.stack([self._distort_mel(mel, depth_db) for mel in mels_db for depth_db in depths_db])
                parts.append(self._build_examples(normalize_mel_spectrograms(distorted), augmentation))
        return Examples.from_parts(parts)

    def _draw_counts(self, segment_count: int) -> dict[AugmentationType, int]:
        """Return the number of segments of each type, rounded stochastically."""
        role, has_audio, config = self._clip.role, self._samples is not None, self._config
        is_machine = role in ("healthy", "faulty")
        is_enabled = {
            AugmentationType.AUGMENTED: config.augment,
            AugmentationType.SPEED_SHIFTED: config.augment and has_audio and role in ("faulty", "background"),
            AugmentationType.LOW_SNR: bool(self._backgrounds) and has_audio and is_machine and not self._is_external,
            AugmentationType.ALTERED: config.for_gate and has_audio and role == "healthy",
            AugmentationType.NON_MACHINE: config.for_gate and is_machine,
        }
        ratios = dict(_SEGMENT_RATIOS)
        ratios[AugmentationType.NON_MACHINE] *= config.non_machine_weight
        return {
            augmentation: int(segment_count * ratio * is_enabled[augmentation] + self._rng.random())
            for augmentation, ratio in ratios.items()
        }

    def _compute_plain_spectrograms(self) -> np.ndarray:
        if self._samples is None:
            return read_png(self._clip.path)
        batches = [batch for _, batch in stream_mel_spectrograms([self._samples], self._front_end)]
        if not batches and self._clip.label != NOT_A_MACHINE:
            raise DataError("holds less than a second of audio. Remove it.", path=self._clip.path)
        empty = np.empty((0, self._front_end.window_frames, self._front_end.n_mels), np.float32)
        return np.concatenate([empty, *batches])

    def _draw_mel_db(self, augmentation: AugmentationType, plain: np.ndarray) -> np.ndarray:
        """Return the mel spectrogram (frames, bands) of one random segment."""
        rng, front_end = self._rng, self._front_end
        if augmentation == AugmentationType.NON_MACHINE:
            segment = simulator.generate_non_machine_audio(self._simulation_length, front_end.sample_rate, rng)
        elif self._samples is None:
            return plain[rng.integers(len(plain))]
        else:
            segment = self._draw_segment(self._samples, augmentation)
            if augmentation == AugmentationType.ALTERED:
                length = self._simulation_length
                fault = simulator.generate_random_fault(
                    length, front_end.sample_rate, rng, max_frequency_hz=front_end.top_hz
                )
                segment = mix_at_snr(segment, fault, rng.uniform(*_FAULT_SNR_RANGE_DB))
            segment = self._mix_background(segment, augmentation)
        (mel,) = stream_mel([segment[: front_end.window_samples].astype(np.float32)], front_end)
        return fill_window(to_db(mel, floor=1e-20), front_end.window_frames)

    def _draw_segment(self, samples: np.ndarray, augmentation: AugmentationType) -> np.ndarray:
        """Return one window from a random offset, at a random speed."""
        log_speeds = _EXTERNAL_LOG_SPEEDS if self._is_external else _LOG_SPEEDS
        if augmentation == AugmentationType.SPEED_SHIFTED:
            log_speeds = _SHIFTED_LOG_SPEEDS
        speed = math.exp(self._rng.uniform(*log_speeds))
        length = min(math.ceil(self._front_end.window_samples * speed) + 8, len(samples))  # 8 spare for rounding.
        for _ in range(_MAX_SEGMENT_DRAWS):
            segment = sample_segment(samples, length, self._rng)
            if segment.var() > _PAUSE_VARIANCE_FRACTION * samples[::16].var():  # Subsampled for speed.
                break
        return soxr.resample(segment, speed, 1, "QQ")

    def _mix_background(self, segment: np.ndarray, augmentation: AugmentationType) -> np.ndarray:
        probability, snr_range_db = _EXTERNAL_MIXING if self._is_external else _MIXING
        if augmentation == AugmentationType.LOW_SNR:
            probability, snr_range_db = _LOW_SNR_MIXING
        # A mix of two backgrounds would teach the gate that a faint machine is background.
        if not self._backgrounds or self._clip.role == "background" or self._rng.random() >= probability:
            return segment
        recordings = self._backgrounds[int(self._rng.integers(len(self._backgrounds)))]
        noise = sample_segment(recordings[int(self._rng.integers(len(recordings)))], len(segment), self._rng)
        return mix_at_snr(segment, noise, self._rng.uniform(*snr_range_db))

    def _distort_mel(self, mel_db: np.ndarray, depth_db: float) -> np.ndarray:
        """Apply a random microphone response, and sometimes the band of 8 kHz audio, or the paper's masks and noise."""
        if self._config.narrow_band and self._rng.random() < _NARROW_BAND_PROBABILITY:
            mel_db = extrapolate_high_bands(mel_db, self._front_end)
        filtered_db = mel_db + sample_response_db(self._band_centers_hz, self._rng, depth_db).astype(np.float32)
        return mask_and_add_noise(filtered_db, self._rng) if self._rng.random() < _MASKING_PROBABILITY else filtered_db

    def _build_examples(self, spectrograms: np.ndarray, augmentation: AugmentationType) -> Examples:
        count = len(spectrograms)
        return Examples(
            compute_descriptors(spectrograms),
            spectrograms if self._config.keep_spectrograms else spectrograms[:, :0].copy(),
            np.full(count, self._clip_index),
            np.full(count, augmentation),
        )
