"""Network settings that the front ends, the graphs and the CLI share. This module must not import Keras or NumPy."""

from dataclasses import dataclass
from typing import Literal, get_args

#: The upper limit of every front end. At 16 kHz, resampling and lossy codecs attenuate the band above it.
MAX_FREQUENCY_HZ = 7400.0

# Typer does not resolve `type` statements, so the aliases that options use are plain assignments.
#: The network of a two-stage head.
Backbone = Literal["cnn", "compact", "paper", "mobilenet", "efficientnet", "sequence"]

#: The SqueezeNet's attention: the paper's five, and self-attention over the positions of the last feature map.
Variant = Literal["none", "self", "channel", "spatial", "cbam", "positions"]
VARIANTS: tuple[Variant, ...] = get_args(Variant)

ATA_SAMPLE_RATE = 16_000
#: ATA-MSTF-Net scores segments of 10 s, the clip length of DCASE, whatever the length of its window.
ATA_SEGMENT_SAMPLES = 10 * ATA_SAMPLE_RATE
ABLATIONS = ("a", "b", "c", "d")


@dataclass(frozen=True)
class AtaFrontEnd:
    """The log-mel front end of ATA-MSTF-Net. The field names are stored in label_meta.json.

    `window`, `n_fft` and `hop` are in samples. Audio above `high_hz` is removed. The other defaults are the paper's.
    """

    window: int = ATA_SEGMENT_SAMPLES
    n_fft: int = 1024
    hop: int = 512
    n_mels: int = 128
    high_hz: float = MAX_FREQUENCY_HZ

    @property
    def frames(self) -> int:
        """The number of centered frames in one window."""
        return 1 + self.window // self.hop


@dataclass(frozen=True)
class Architecture:
    """The layers of ATA-MSTF-Net. The field names are stored in label_meta.json, and the defaults are the paper's."""

    #: "a" is TFgram, log-mel and Tgram into MobileFaceNet; "b" adds the LSTMs, "c" time attention, "d" Mobile-ATA.
    ablation: str = "d"
    shuffle_groups: int = 8
    width: int = 128
    expansions: tuple[int, int, int] = (2, 4, 4)
    #: 1 keeps the full frequency resolution, so that a narrow network can locate a tone.
    band_stride: int = 2
    tf_gram_widths: tuple[int, int] = (64, 128)
    embedding_size: int = 128
    #: Normalizes every band of every view, and removes the spectral tilt, which is mostly the room's, from the log-mel.
    standardise_views: bool = False
    #: At a high learning rate, an offset moves all embeddings away from the class centers and cancels the margin.
    embedding_offset: bool = True
    arcface_scale: float = 30.0
    arcface_margin: float = 0.7

    @property
    def has_lstm(self) -> bool:
        return self.ablation >= "b"

    @property
    def has_time_attention(self) -> bool:
        return self.ablation >= "c"

    @property
    def has_ata(self) -> bool:
        return self.ablation == "d"
