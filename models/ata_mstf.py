"""ATA-MSTF-Net: spectral and temporal views of a recording, stacked as channels and classified by machine.

Shapes in this module omit the batch axis.
"""

import keras
from keras import layers

from humscope.core.config import Architecture, AtaFrontEnd
from humscope.models.ata_layers import (
    AdaptiveMaxPool,
    ClassCosines,
    SpectralDetail,
    StackViews,
    Tensor,
    TimeAttention,
    apply_batch_norm,
    apply_bottleneck,
    apply_convolution,
    apply_depthwise,
    apply_global_depthwise,
    apply_norm_and_prelu,
)

# TgramNet's values. The paper's LSTM stack has the same depth.
_T_GRAM_DEPTH = 3
_LEAKY_RELU_SLOPE = 0.2
# Empirical. Before training, the learned views are noise that would mask the log-mel.
_LEARNED_VIEW_INITIAL_SCALE = 0.1


def build_ata_mstf(architecture: Architecture, front_end: AtaFrontEnd, class_count: int) -> keras.Model:
    """Build an untrained ATA-MSTF-Net.

    The log-mel is a separate input because Noisy-ArcMix mixes it in dB, independently of the waveform.

    Args:
        architecture: The layer sizes and the ablation.
        front_end: Sets the input shapes.
        class_count: The number of machines.

    Returns:
        A model from [waveform (samples,), log-mel (frames, bands)] to [L2-normalized embedding, class cosines].
    """
    waveform = keras.Input((front_end.window,), name="waveform")
    log_mel = keras.Input((front_end.frames, front_end.n_mels), name="log_mel")
    sequence = layers.Reshape((front_end.window, 1))(waveform)
    mel_views = [SpectralDetail()(log_mel) if architecture.standardise_views else log_mel]
    if architecture.has_time_attention:
        mel_views.append(TimeAttention()(log_mel))
    learned_views = apply_t_gram(sequence, front_end, use_lstm=architecture.has_lstm)
    learned_views.append(apply_tf_gram(sequence, front_end, architecture.tf_gram_widths))
    if architecture.standardise_views:
        mel_views = [apply_batch_norm(view) for view in mel_views]
        learned_views = [apply_batch_norm(view, initial_scale=_LEARNED_VIEW_INITIAL_SCALE) for view in learned_views]
    maps = layers.Permute((2, 1, 3))(StackViews()(mel_views + learned_views))
    embedding, cosines = ClassCosines(class_count, dtype="float32")(_apply_encoder(maps, architecture))
    return keras.Model([waveform, log_mel], [embedding, cosines], name="ata_mstf")


def apply_t_gram(waveform: Tensor, front_end: AtaFrontEnd, *, use_lstm: bool) -> list[Tensor]:
    """Apply TgramNet or T-LSTM-gram.

    Args:
        waveform: Shape (samples, 1).
        front_end: Sets the frames and the bands.
        use_lstm: Return T-LSTM-gram's three views (framed, convolved, recurrent) instead of the convolved one alone.

    Returns:
        Views of shape (frames, bands).
    """
    framed = convolved = recurrent = _apply_framing_convolution(waveform, front_end)
    for _ in range(_T_GRAM_DEPTH):
        convolved = layers.LeakyReLU(_LEAKY_RELU_SLOPE)(layers.LayerNormalization(axis=1, epsilon=1e-5)(convolved))
        convolved = layers.Conv1D(front_end.n_mels, 3, padding="same", use_bias=False)(convolved)
    if not use_lstm:
        return [convolved]
    for _ in range(_T_GRAM_DEPTH):
        recurrent = layers.LSTM(front_end.n_mels, return_sequences=True)(recurrent)
    return [framed, convolved, recurrent]


def apply_tf_gram(waveform: Tensor, front_end: AtaFrontEnd, widths: tuple[int, int]) -> Tensor:
    """Apply TFgram, and return one view of shape (frames, bands).

    Args:
        waveform: Shape (samples, 1).
        front_end: Sets the frames and the bands.
        widths: The channel counts of the first two of its three blocks.
    """
    sequence = _apply_norm_and_relu(layers.Conv1D(widths[0], 11, 5, use_bias=False)(layers.ZeroPadding1D(5)(waveform)))
    pools = (layers.MaxPooling1D(4), AdaptiveMaxPool(2 * front_end.frames), layers.MaxPooling1D(2))
    for width, pool in zip((*widths, front_end.n_mels), pools, strict=True):
        for dilation in (1, 2):
            convolution = layers.Conv1D(width, 3, padding="same", dilation_rate=dilation, use_bias=False)
            sequence = _apply_norm_and_relu(convolution(sequence))
        sequence = pool(sequence)
    return sequence


def _apply_framing_convolution(waveform: Tensor, front_end: AtaFrontEnd) -> Tensor:
    """Apply the paper's large kernel: one centered FFT frame, with a stride of one hop."""
    # Each hop's samples become channels. The sum is the same, and its gradient is much faster on a CPU.
    hop, half_frame = front_end.hop, front_end.n_fft // 2
    padded = layers.ZeroPadding1D((half_frame, half_frame - front_end.window % hop))(waveform)
    hops = layers.Reshape((padded.shape[1] // hop, hop))(padded)
    return layers.Conv1D(front_end.n_mels, front_end.n_fft // hop, use_bias=False)(hops)


def _apply_encoder(maps: Tensor, architecture: Architecture) -> Tensor:
    """Apply Mobile-ATA or MobileFaceNet, from (bands, frames, views) to the embedding."""
    width, downsampling = architecture.width, (architecture.band_stride, 2)
    maps = apply_norm_and_prelu(apply_convolution(maps, width // 2, 3, stride=downsampling))
    maps = apply_norm_and_prelu(apply_depthwise(maps, 3))
    for expansion in architecture.expansions:
        for stride in (downsampling, (1, 1)):
            maps = apply_bottleneck(
                maps,
                expansion=expansion,
                channels=width,
                stride=stride,
                use_ata=architecture.has_ata,
                shuffle_groups=architecture.shuffle_groups,
            )
    maps = apply_batch_norm(apply_global_depthwise(apply_norm_and_prelu(apply_convolution(maps, 4 * width))))
    maps = apply_convolution(maps, architecture.embedding_size)
    return layers.Flatten()(apply_batch_norm(maps, center=architecture.embedding_offset))


def _apply_norm_and_relu(sequence: Tensor) -> Tensor:
    return layers.ReLU()(apply_batch_norm(sequence))
