"""The training audio of ATA-MSTF-Net, stored on disk, and the Noisy-ArcMix batches that are drawn from it."""

import hashlib
import math
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO

import numpy as np

from humscope.core.clip import sample_evenly
from humscope.core.config import ATA_SAMPLE_RATE, ATA_SEGMENT_SAMPLES
from humscope.preprocessing.ata_features import compute_log_mel
from humscope.preprocessing.augmentation import apply_random_equalizer
from humscope.preprocessing.dsp import repeat_to_length
from humscope.training.config import AtaTrainingConfig

#: ((waveforms, log-mels), targets), where a target is (own class, partner's class, own mixing weight).
type Batch = tuple[tuple[np.ndarray, np.ndarray], np.ndarray]

#: The parameter of Noisy-ArcMix's beta distribution.
_MIXUP_ALPHA = 0.5
#: Empirical; part of the "small" preset, which is tuned on MIMII.
_EQUALIZER_DEPTH_DB = 3.0
_PREFETCH_BATCHES = 4
#: At most 0.8 MB each.
_MAX_PLAIN_WINDOWS = 256
_PCM = np.iinfo(np.int16)


class SegmentStore:
    """Keeps 10 s segments in `file` as 16-bit PCM with a gain each, so that memory does not grow with the data set.

    Attributes:
        labels: The class index of each segment.
        indices_by_label: The indices of each class's segments.
        digest: Identifies the content, by the labels and gains.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._gains: list[float] = []
        self.labels: list[int] = []
        self.indices_by_label: dict[int, list[int]] = defaultdict(list)
        self.digest = hashlib.sha256()

    def __len__(self) -> int:
        return len(self.labels)

    def add_segment(self, samples: np.ndarray, label: int) -> None:
        """Append `samples` (samples,), which must not be all zero. A short segment is repeated to 10 s."""
        gain = float(np.abs(samples).max()) / _PCM.max
        pcm = np.round(repeat_to_length(samples, ATA_SEGMENT_SAMPLES) / gain).astype(_PCM.dtype).tobytes()
        self._file.seek(len(self) * len(pcm))
        self._file.write(pcm)
        self._gains.append(gain)
        self.indices_by_label[label].append(len(self))
        self.labels.append(label)
        self.digest.update(f"{label} {gain:.4g}".encode())

    def read_random_window(self, index: int, length: int, rng: np.random.Generator) -> np.ndarray:
        """Return `length` float32 samples from a random offset in segment `index`. It is thread-safe."""
        start = index * ATA_SEGMENT_SAMPLES + int(rng.integers(ATA_SEGMENT_SAMPLES - length + 1))
        with self._lock:
            self._file.seek(start * _PCM.dtype.itemsize)
            pcm = self._file.read(length * _PCM.dtype.itemsize)
        return np.frombuffer(pcm, _PCM.dtype) * np.float32(self._gains[index])


@dataclass(frozen=True)
class BatchLoader:
    """Draws batches that depend only on the seed, the epoch and the step, so a resumed run equals an unbroken one.

    It is not a `keras.utils.PyDataset`: with several workers and several devices, Keras starts to prefetch an epoch
    before the dataset learns that the last one has ended, and so repeats batches.
    """

    store: SegmentStore
    config: AtaTrainingConfig

    def build_plain_batch(self) -> Batch:
        """Return one unmixed window of each segment, or of an even sample of them, for validation."""
        front_end, rng = self.config.front_end, np.random.default_rng(self.config.seed)
        indices = sample_evenly(range(len(self.store)), _MAX_PLAIN_WINDOWS)
        waveforms = np.stack([self.store.read_random_window(index, front_end.window, rng) for index in indices])
        log_mels = np.stack([compute_log_mel(waveform, front_end) for waveform in waveforms])
        return (waveforms, log_mels), np.array([[self.store.labels[index]] * 2 + [1] for index in indices], np.float32)

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches that hold as much audio as the store."""
        windows_per_segment = ATA_SEGMENT_SAMPLES // self.config.front_end.window
        return math.ceil(len(self.store) * windows_per_segment / self.config.batch_size)

    def iterate_batches(self, epochs: range) -> Iterator[Batch]:
        """Yield the batches of the zero-based `epochs` in order, while threads prepare the next ones."""
        seed, epoch_size = self.config.seed, self.steps_per_epoch * self.config.batch_size
        with ThreadPoolExecutor(_PREFETCH_BATCHES) as pool:
            pending: deque[Future[Batch]] = deque()
            for epoch in epochs:
                order = np.random.default_rng([seed, epoch]).permutation(epoch_size)
                segment_indices = (order + epoch * epoch_size) % len(self.store)
                for step, indices in enumerate(segment_indices.reshape(-1, self.config.batch_size), start=1):
                    pending.append(pool.submit(self._build_batch, indices, np.random.default_rng([seed, epoch, step])))
                    if len(pending) > _PREFETCH_BATCHES:
                        yield pending.popleft().result()
            yield from (future.result() for future in pending)

    def _build_batch(self, indices: np.ndarray, rng: np.random.Generator) -> Batch:
        waveforms = np.stack([self._draw_window(int(index), rng) for index in indices])
        log_mels = np.stack([compute_log_mel(waveform, self.config.front_end) for waveform in waveforms])
        return mix_batch(waveforms, log_mels, np.array([self.store.labels[index] for index in indices]), rng)

    def _draw_window(self, index: int, rng: np.random.Generator) -> np.ndarray:
        length = self.config.front_end.window
        window = self.store.read_random_window(index, length, rng)
        if not self.config.augment:
            return window
        # Blending half of the windows with another of the same machine creates a background that no clip has.
        candidates = self.store.indices_by_label[self.store.labels[index]]
        partner = self.store.read_random_window(candidates[rng.integers(len(candidates))], length, rng)
        partner_power = max(rng.uniform(-1, 1), 0)
        blend = math.sqrt(1 - partner_power) * window + math.sqrt(partner_power) * partner
        return apply_random_equalizer(blend, ATA_SAMPLE_RATE, rng, _EQUALIZER_DEPTH_DB)


def mix_batch(waveforms: np.ndarray, log_mels: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> Batch:
    """Mix each example with a random partner, as Noisy-ArcMix does, with one weight for the whole batch.

    Args:
        waveforms: (examples, samples).
        log_mels: (examples, frames, bands). They are mixed in dB, not computed again from the mixed waveforms.
        labels: (examples,) class indices.
    """
    weight, partners = float(rng.beta(_MIXUP_ALPHA, _MIXUP_ALPHA)), rng.permutation(len(labels))
    waveforms, log_mels = (weight * values + (1 - weight) * values[partners] for values in (waveforms, log_mels))
    targets = np.stack([labels, labels[partners], np.full(len(labels), weight)], axis=1)
    return (waveforms, log_mels), targets.astype(np.float32)
