"""The layers, blocks and loss of ATA-MSTF-Net.

Feature maps have shape (batch, bands, frames, channels). Each `apply_*` function creates new layers and calls them.
Importing this module registers the layers with `keras.models.load_model`, which cannot read a bare operation such as
`a + b` from an .h5 file.
"""

import math
from typing import Any, override

import keras
import numpy as np
from keras import layers, ops

#: A symbolic Keras tensor, or a tensor of the backend.
type Tensor = Any
#: (bands, frames)
type Stride = tuple[int, int]

_ATTENTION_DROPOUT_RATE = 0.1  # The paper states no rate.
# Each ATA block squares its input, so six in series would overflow on out-of-distribution audio.
_MAX_ATTENDED_MAGNITUDE = 1e4
_SMOOTHING_RADIUS_BANDS = 4  # Empirical.
# PyTorch's defaults. Keras's momentum leaves stale statistics after a short training run.
_BATCH_NORM_MOMENTUM, _BATCH_NORM_EPSILON = 0.9, 1e-5
_INITIAL_PRELU_SLOPE = 0.25


@keras.saving.register_keras_serializable("humscope")
class TimeAttention(layers.Layer):
    """Gates each frame of a log-mel, shape (batch, frames, bands), by its mean and its maximum over the bands."""

    @override
    def build(self, input_shape: tuple[int, ...]) -> None:
        # Start at zero, because inputs in dB would otherwise saturate the sigmoid.
        self.kernel = self.add_weight(shape=(2,), initializer="zeros", name="kernel")
        self.bias = self.add_weight(shape=(), initializer="zeros", name="bias")

    @override
    def call(self, log_mel: Tensor) -> Tensor:
        mean, peak = ops.mean(log_mel, axis=-1, keepdims=True), ops.max(log_mel, axis=-1, keepdims=True)
        return log_mel * ops.sigmoid(self.kernel[0] * mean + self.kernel[1] * peak + self.bias)


@keras.saving.register_keras_serializable("humscope")
class SpectralDetail(layers.Layer):
    """Subtracts from a log-mel, shape (batch, frames, bands), its mean over all frames and the neighboring bands."""

    @override
    def call(self, log_mel: Tensor) -> Tensor:
        bands = np.arange(log_mel.shape[-1])
        is_neighbor = abs(bands[:, np.newaxis] - bands) <= _SMOOTHING_RADIUS_BANDS
        smoothing = ops.convert_to_tensor(is_neighbor / is_neighbor.sum(axis=0), log_mel.dtype)
        return log_mel - ops.matmul(ops.mean(log_mel, axis=1, keepdims=True), smoothing)


@keras.saving.register_keras_serializable("humscope")
class AdaptiveMaxPool(layers.Layer):
    """Pools (batch, steps, channels) to `length` steps, with the bins of PyTorch's adaptive pooling.

    Keras's own layer pools at every step with two window sizes and then gathers, which dominates a CPU training step.
    """

    def __init__(self, length: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.length = length

    @override
    def call(self, sequence: Tensor) -> Tensor:
        step_count = sequence.shape[1]
        bins = [
            (index * step_count // self.length, math.ceil((index + 1) * step_count / self.length))
            for index in range(self.length)
        ]
        width = max(end - start for start, end in bins)
        indices = [[min(start + offset, end - 1) for offset in range(width)] for start, end in bins]
        return ops.max(ops.take(sequence, ops.convert_to_tensor(indices), axis=1), axis=2)


@keras.saving.register_keras_serializable("humscope")
class ChannelShuffle(layers.Layer):
    """Interleaves the channels of `groups` groups: 6 channels in 2 groups become 0, 3, 1, 4, 2, 5."""

    def __init__(self, groups: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.groups = groups

    @override
    def call(self, maps: Tensor) -> Tensor:
        grouped = ops.reshape(maps, (-1, self.groups, maps.shape[-1] // self.groups))
        return ops.reshape(ops.swapaxes(grouped, 1, 2), (-1, *maps.shape[1:]))


@keras.saving.register_keras_serializable("humscope")
class StackViews(layers.Layer):
    """Stacks views of one shape along a new last axis."""

    @override
    def call(self, views: list[Tensor]) -> Tensor:
        return ops.stack(views, axis=-1)


@keras.saving.register_keras_serializable("humscope")
class Subsample(layers.Layer):
    """Keeps every `stride`-th band and frame of feature maps."""

    def __init__(self, stride: Stride, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.stride = stride

    @override
    def call(self, maps: Tensor) -> Tensor:
        return maps[:, :: self.stride[0], :: self.stride[1]]


@keras.saving.register_keras_serializable("humscope")
class MagnitudeLimit(layers.Layer):
    """Clips its input to `_MAX_ATTENDED_MAGNITUDE`."""

    @override
    def call(self, maps: Tensor) -> Tensor:
        return ops.clip(maps, -_MAX_ATTENDED_MAGNITUDE, _MAX_ATTENDED_MAGNITUDE)


@keras.saving.register_keras_serializable("humscope")
class ClassCosines(layers.Layer):
    """The ArcFace head, without the margin, which `NoisyArcMix` applies.

    It maps (batch, features) to the L2-normalized embedding and its cosine to each class center, (batch, classes).
    """

    def __init__(self, classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.classes = classes

    @override
    def build(self, input_shape: tuple[int, ...]) -> None:
        shape = (input_shape[-1], self.classes)
        self.centers = self.add_weight(shape=shape, initializer="glorot_uniform", name="centres")

    @override
    def call(self, embedding: Tensor) -> tuple[Tensor, Tensor]:
        normalized = ops.normalize(embedding, axis=-1)
        return normalized, ops.matmul(normalized, ops.normalize(self.centers, axis=0))


class NoisyArcMix(keras.losses.Loss):
    """The ArcFace loss for mixup, with the margin on the primary class only.

    Targets have shape (batch, 3): the primary class, the class mixed into it, and the weight of the primary class.

    Args:
        scale: The factor from cosines to logits.
        margin: The angular margin in radians.
    """

    def __init__(self, *, scale: float, margin: float) -> None:
        super().__init__(dtype="float32")
        self.scale, self.margin = scale, margin

    @override
    def call(self, targets: Tensor, cosines: Tensor) -> Tensor:
        primary, secondary = (ops.one_hot(ops.cast(targets[:, index], "int32"), cosines.shape[-1]) for index in (0, 1))
        sines = ops.sqrt(ops.maximum(1 - ops.square(cosines), 1e-7))
        margin_cosines = ops.where(
            cosines > math.cos(math.pi - self.margin),
            cosines * math.cos(self.margin) - sines * math.sin(self.margin),
            cosines - self.margin * math.sin(self.margin),
        )
        log_probabilities = ops.log_softmax(self.scale * (primary * margin_cosines + (1 - primary) * cosines))
        weight = targets[:, 2:]
        return -ops.sum((weight * primary + (1 - weight) * secondary) * log_probabilities, axis=-1)


def apply_batch_norm(inputs: Tensor, *, center: bool = True, initial_scale: float = 1.0) -> Tensor:
    """Apply batch normalization over the last axis.

    Args:
        inputs: Any shape, which the result shares.
        center: Learn an offset.
        initial_scale: The initial value of the learned scale.
    """
    return layers.BatchNormalization(
        momentum=_BATCH_NORM_MOMENTUM,
        epsilon=_BATCH_NORM_EPSILON,
        center=center,
        gamma_initializer=keras.initializers.Constant(initial_scale),
    )(inputs)


def apply_norm_and_prelu(maps: Tensor) -> Tensor:
    """Apply batch normalization, and a PReLU with one slope per channel."""
    return layers.PReLU(keras.initializers.Constant(_INITIAL_PRELU_SLOPE), shared_axes=[1, 2])(apply_batch_norm(maps))


def apply_convolution(
    maps: Tensor, channels: int, kernel_size: int = 1, *, stride: Stride = (1, 1), use_bias: bool = False
) -> Tensor:
    """Apply a convolution with symmetric zero padding.

    Args:
        maps: The input feature maps.
        channels: The number of output channels.
        kernel_size: The odd side of the square kernel.
        stride: The downsampling factors.
        use_bias: Learn a bias.
    """
    maps, padding = _pad_for_stride(maps, kernel_size, stride)
    initializer = _build_he_initializer(kernel_size**2 * channels)
    layer = layers.Conv2D(channels, kernel_size, stride, padding, use_bias=use_bias, kernel_initializer=initializer)
    return layer(maps)


def apply_depthwise(maps: Tensor, kernel_size: int, *, stride: Stride = (1, 1), use_bias: bool = False) -> Tensor:
    """Apply a depthwise convolution. The arguments are as for `apply_convolution`."""
    if stride[0] != stride[1]:  # TensorFlow's depthwise convolution supports only equal strides.
        return Subsample(stride)(apply_depthwise(maps, kernel_size, use_bias=use_bias))
    maps, padding = _pad_for_stride(maps, kernel_size, stride)
    initializer = _build_he_initializer(kernel_size**2 * maps.shape[-1])
    layer = layers.DepthwiseConv2D(kernel_size, stride, padding, use_bias=use_bias, depthwise_initializer=initializer)
    return layer(maps)


def apply_global_depthwise(maps: Tensor) -> Tensor:
    """Apply one kernel over the whole map of each channel, and return shape (batch, 1, 1, channels)."""
    initializer = _build_he_initializer(math.prod(maps.shape[1:]))
    return layers.DepthwiseConv2D(maps.shape[1:3], use_bias=False, depthwise_initializer=initializer)(maps)


def apply_ata_attention(maps: Tensor) -> Tensor:
    """Apply audio texture attention (ATA): one weight per element of `maps`, without a sigmoid or pooling."""
    channels = maps.shape[-1]
    texture = layers.Add()([apply_depthwise(maps, size, use_bias=True) for size in (5, 3)])
    weights = apply_convolution(texture, channels, use_bias=True)
    attended = layers.Dropout(_ATTENTION_DROPOUT_RATE)(MagnitudeLimit()(layers.Multiply()([weights, maps])))
    return layers.Add()([maps, apply_convolution(attended, channels, use_bias=True)])


def apply_bottleneck(
    maps: Tensor, *, expansion: int, channels: int, stride: Stride, use_ata: bool, shuffle_groups: int
) -> Tensor:
    """Apply the inverted-residual block of MobileFaceNet or of Mobile-ATA.

    Args:
        maps: The input feature maps.
        expansion: The ratio of inner channels to input channels.
        channels: The number of output channels.
        stride: The downsampling factors. With (1, 1) the block has a residual connection.
        use_ata: Add Mobile-ATA's attention, 1×1 depthwise branch and channel shuffle.
        shuffle_groups: The number of groups of the channel shuffle; 1 disables it.
    """
    is_downsampling = stride != (1, 1)
    expanded = apply_norm_and_prelu(apply_convolution(maps, expansion * maps.shape[-1]))
    if use_ata and not is_downsampling:
        expanded = apply_ata_attention(expanded)
    spatial = apply_depthwise(expanded, 3, stride=stride)
    if use_ata:
        spatial = layers.Add()([spatial, apply_depthwise(expanded, 1, stride=stride)])
    expanded = apply_norm_and_prelu(spatial)
    if use_ata and is_downsampling:
        expanded = apply_ata_attention(expanded)
    projected = apply_batch_norm(apply_convolution(expanded, channels))
    if not is_downsampling:
        projected = layers.Add()([projected, maps])
    return ChannelShuffle(shuffle_groups)(projected) if use_ata and shuffle_groups > 1 else projected


def _pad_for_stride(maps: Tensor, kernel_size: int, stride: Stride) -> tuple[Tensor, str]:
    """Return the maps and the padding mode. With a stride, "same" pads asymmetrically and shifts the frames."""
    if stride != (1, 1) and kernel_size > 1:
        return layers.ZeroPadding2D(kernel_size // 2)(maps), "valid"
    return maps, "same"


def _build_he_initializer(fan_out: int) -> keras.Initializer:
    return keras.initializers.RandomNormal(stddev=math.sqrt(2 / fan_out))
