"""A trained ATA-MSTF-Net with its front end, which maps segments of audio to embeddings."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NotRequired, TypedDict

import numpy as np

from humscope.core.config import Architecture, AtaFrontEnd
from humscope.kinds.ata_mstf.scoring import compute_mean_direction, compute_negative_log_probability
from humscope.kinds.base import ClassNames, PositiveFloat, PositiveInt
from humscope.kinds.network import Network, NetworkRecord
from humscope.preprocessing.ata_features import compute_log_mel, split_into_windows, stream_ata_segments
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.segmentation import AudioWindow
from humscope.storage.model_store import ModelMeta

if TYPE_CHECKING:
    import keras

NETWORK_NAME = "ata_mstf"


class AtaFrontEndRecord(TypedDict):
    """The stored fields of an `AtaFrontEnd`."""

    window: PositiveInt
    n_fft: PositiveInt
    hop: PositiveInt
    n_mels: PositiveInt
    high_hz: PositiveFloat


class ArchitectureRecord(TypedDict):
    """The stored fields of an `Architecture`."""

    ablation: Literal["a", "b", "c", "d"]
    shuffle_groups: PositiveInt
    width: PositiveInt
    expansions: tuple[PositiveInt, PositiveInt, PositiveInt]
    band_stride: PositiveInt
    tf_gram_widths: tuple[PositiveInt, PositiveInt]
    embedding_size: PositiveInt
    standardise_views: bool
    embedding_offset: bool
    arcface_scale: PositiveFloat
    arcface_margin: float


class EncoderMeta(ModelMeta):
    """The part of label_meta.json that exists before calibration. `classes` are the machines of the training set."""

    classes: ClassNames
    front_end: AtaFrontEndRecord
    architecture: ArchitectureRecord
    training: NotRequired[Mapping[str, object]]
    networks: dict[str, NetworkRecord]


@dataclass(frozen=True)
class EncodedSegment:
    """The network's outputs for the segment from `start_s` to `end_s`.

    Attributes:
        embedding: A unit vector, shape (embedding_size,).
        cosines: The similarity of each window to each class center, shape (windows, classes).
        spectrum_db: The mean log-mel spectrum, shape (bands,).
    """

    start_s: float
    end_s: float
    embedding: np.ndarray
    cosines: np.ndarray
    spectrum_db: np.ndarray


class Encoder:
    """Runs the front end and the network of the model in `directory`."""

    def __init__(self, directory: Path, meta: EncoderMeta) -> None:
        self.front_end = AtaFrontEnd(**meta["front_end"])
        self.architecture = Architecture(**meta["architecture"])
        self.classes = meta["classes"]
        self.network = Network(
            directory, NETWORK_NAME, meta["networks"][NETWORK_NAME], self._build_graph, len(self.classes)
        )

    def stream_segments(self, recording: Recording) -> Iterator[AudioWindow]:
        """Yield the consecutive segments of `recording`, without those that are silent."""
        return stream_ata_segments(recording.stream_blocks(), self.front_end)

    def compute_inputs(self, segment: AudioWindow) -> list[np.ndarray]:
        """Return the waveforms, shape (windows, samples), and the log-mels in dB, shape (windows, frames, bands)."""
        waveforms = split_into_windows(segment.samples, self.front_end)
        return [waveforms, compute_log_mel(waveforms, self.front_end)]

    def encode_segment(self, segment: AudioWindow) -> EncodedSegment:
        """Run the network on every window of `segment`."""
        waveforms, log_mels = self.compute_inputs(segment)
        embeddings, cosines = self.network.run(waveforms, log_mels)
        embedding = compute_mean_direction(embeddings)
        return EncodedSegment(segment.start_s, segment.end_s, embedding, cosines, log_mels.mean(axis=(0, 1)))

    def encode_recording(self, recording: Recording) -> Iterator[EncodedSegment]:
        """Yield `encode_segment` of each segment of `recording`."""
        return map(self.encode_segment, self.stream_segments(recording))

    def compute_probability_score(self, segment: EncodedSegment, machine: str) -> float:
        """Return -ln p that `segment` belongs to `machine`, which must be one of `classes`."""
        return compute_negative_log_probability(segment.cosines, self.classes.index(machine), self.architecture)

    def _build_graph(self) -> "keras.Model":
        from humscope.models.ata_mstf import build_ata_mstf

        return build_ata_mstf(self.architecture, self.front_end, len(self.classes))
