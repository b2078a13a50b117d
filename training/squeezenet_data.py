"""The training data of a SqueezeNet: cached textures, split into training and validation clips.

The worker processes that compute textures import this module, so it must not import Keras.
"""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from humscope.core.clip import Clip
from humscope.core.console import require_extra
from humscope.core.errors import Advice, DataError, StorageError
from humscope.core.filesystem import compute_sha256, get_natural_sort_key, write_atomically
from humscope.core.formatting import format_count, format_list
from humscope.core.parallel import map_on_all_cores
from humscope.core.paths import get_cache_directory
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.decoding import read_sample_rate
from humscope.preprocessing.texture_features import TextureSettings, compute_textures
from humscope.training.splits import hold_out

logger = logging.getLogger(__name__)

#: Part of the cache key. Increment it whenever the same audio and settings would give another texture.
_TEXTURE_VERSION = 1
#: The rate of MIMII, which the paper uses. At a higher rate, a window would be shorter than 64 ms.
_MAX_SAMPLE_RATE = 16_000
_VALIDATION_FRACTION = 0.2


@dataclass(frozen=True)
class LabeledWindows:
    """The textures of several clips.

    Attributes:
        textures: (windows, 32, 32, 1) uint8.
        labels: (windows,) class indices.
    """

    textures: np.ndarray
    labels: np.ndarray

    @classmethod
    def from_clips(cls, textures: Sequence[np.ndarray], labels: Sequence[int]) -> Self:
        """Concatenate the `textures` (windows, 32, 32) of each clip, and repeat its class index in `labels`."""
        return cls(np.concatenate(textures)[..., np.newaxis], np.repeat(labels, list(map(len, textures))))


@dataclass(frozen=True)
class TrainingData:
    """The data that every variant is trained on.

    Attributes:
        classes: The full labels, in the order of the network's outputs.
        textures: (windows, 32, 32) uint8 for each clip's path.
        clips: `train`, `validation` and the gaps between them.
    """

    classes: list[str]
    texture_settings: TextureSettings
    textures: dict[Path, np.ndarray]
    clips: list[Clip]
    train: list[Clip]
    validation: list[Clip]

    def get_labels(self, clips: Sequence[Clip]) -> list[int]:
        """Return the class index of each clip."""
        return [self.classes.index(clip.full_label) for clip in clips]

    def get_windows(self, clips: Sequence[Clip]) -> LabeledWindows:
        """Return the windows of `clips`, a subset of `self.clips`, in order."""
        return LabeledWindows.from_clips([self.textures[clip.path] for clip in clips], self.get_labels(clips))


def prepare_training_data(clips: Sequence[Clip], *, seed: int) -> TrainingData:
    """Compute the textures of the labelled `clips`, and hold out validation clips with `seed`.

    Raises:
        DataError: If there are fewer than two classes, a class has no usable clip, or no clip can be held out.
        MissingExtraError: If the "texture" extra is not installed.
    """
    require_extra("texture", "Training a SqueezeNet")
    clips = [clip for clip in clips if clip.role]
    classes = sorted({clip.full_label for clip in clips}, key=lambda name: (get_natural_sort_key(name), name))
    if len(classes) < 2:
        raise DataError(
            f"A SqueezeNet needs labelled clips of two classes or more; found {format_list(classes) or 'none'}.",
            advice=Advice.LEARN_PROFILE,
        )
    paths = [clip.path for clip in clips]
    # All clips are resampled to the lowest rate, so that bandwidth does not reveal the class.
    settings = TextureSettings(min([_MAX_SAMPLE_RATE, *filter(None, map(read_sample_rate, paths))]))
    textures = dict(zip(paths, load_textures(paths, settings), strict=True))
    usable_clips = [clip for clip in clips if len(textures[clip.path])]
    if empty_paths := [path for path in paths if not len(textures[path])]:
        count = format_count(len(empty_paths), "clip")
        logger.warning("Skipped %s with too little audio: %s.", count, format_list(empty_paths))
    if empty_classes := sorted(set(classes) - {clip.full_label for clip in usable_clips}):
        raise DataError(f"{format_list(empty_classes)}: every clip is silent or too short. Record this class again.")
    train, validation = hold_out(usable_clips, _VALIDATION_FRACTION, seed)
    if not validation:
        raise DataError("A SqueezeNet needs two clips or more of a class, so that one can be held out for validation.")
    return TrainingData(classes, settings, textures, usable_clips, train, validation)


def load_textures(paths: Sequence[Path], settings: TextureSettings) -> list[np.ndarray]:
    """Return the textures of each recording, from a cache that is keyed by file content and `settings`.

    Returns:
        One (windows, 32, 32) uint8 array per path. It is empty for a silent or very short recording.
    """
    settings_key = hashlib.sha256(f"{_TEXTURE_VERSION} {settings}".encode()).hexdigest()[:16]
    entries = [get_cache_directory() / "textures" / settings_key / f"{compute_sha256(path)}.npy" for path in paths]
    textures_by_entry = {}
    for entry in entries:
        with suppress(OSError, ValueError, EOFError):
            textures_by_entry[entry] = np.load(entry)
    missing = {entry: path for entry, path in zip(entries, paths, strict=True) if entry not in textures_by_entry}
    compute = partial(_compute_file_textures, settings=settings)
    computed = map_on_all_cores(compute, list(missing.values()), "Computing textures")
    for entry, textures in zip(missing, computed, strict=True):
        textures_by_entry[entry] = textures
        with suppress(StorageError), write_atomically(entry) as temp_path:  # A failed write only costs time later.
            np.save(temp_path, textures)
    return [textures_by_entry[entry] for entry in entries]


def _compute_file_textures(path: Path, settings: TextureSettings) -> np.ndarray:
    return compute_textures(Recording(path, rate=settings.sample_rate).stream_blocks(), settings)[1]
