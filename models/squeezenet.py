"""A small SqueezeNet for 32×32 textures, with a choice of attention. Its sizes give the paper's parameter counts."""

from collections.abc import Sequence

import keras
from keras import KerasTensor, layers

from humscope.core.config import Variant

_INPUT_SIZE = 32
_FEATURE_CHANNELS = 16
_CHANNEL_REDUCTION_RATIO = 8


def build_squeezenet(
    variant: Variant,
    class_count: int,
    *,
    band_means: Sequence[float] = (0.0,) * _INPUT_SIZE,
    band_variances: Sequence[float] = (1.0,) * _INPUT_SIZE,
) -> keras.Model:
    """Build an untrained SqueezeNet.

    Args:
        variant: The attention mechanism.
        class_count: The number of classes.
        band_means: The mean of each band, a constant for standardizing the input.
        band_variances: The variance of each band, likewise.

    Returns:
        A model from textures (batch, 32 bands, 32 frames, 1) to logits (batch, classes).
    """
    texture = keras.Input((_INPUT_SIZE, _INPUT_SIZE, 1), name="texture")
    maps = layers.Normalization(axis=1, mean=list(band_means), variance=list(band_variances))(texture)
    maps = _apply_convolution(maps, 16, 3)
    maps = layers.MaxPooling2D(2)(_apply_fire_module(maps, squeeze_channels=24, expand_channels=48))
    maps = layers.MaxPooling2D(2)(_apply_fire_module(maps, squeeze_channels=48, expand_channels=96))
    maps = _apply_convolution(_apply_fire_module(maps, squeeze_channels=48, expand_channels=96), _FEATURE_CHANNELS, 3)
    if variant in ("channel", "cbam"):
        maps = _apply_channel_attention(maps)
    if variant in ("spatial", "cbam"):
        maps = _apply_spatial_attention(maps)
    if variant == "positions":
        maps = layers.Add()([maps, _apply_self_attention(maps)])
    maps = layers.GlobalAveragePooling2D(keepdims=True)(maps)
    if variant == "self":
        maps = _apply_self_attention(maps)  # As in the paper, one position remains, so its attention weight is 1.
    logits = layers.Dense(class_count, name="logits")(layers.Flatten()(maps))
    return keras.Model(texture, logits, name=f"squeezenet_{variant}")


def _apply_convolution(maps: KerasTensor, channels: int, kernel_size: int) -> KerasTensor:
    return layers.Conv2D(channels, kernel_size, padding="same", activation="relu", kernel_initializer="he_normal")(maps)


def _apply_fire_module(maps: KerasTensor, *, squeeze_channels: int, expand_channels: int) -> KerasTensor:
    squeezed = _apply_convolution(maps, squeeze_channels, 1)
    return layers.Concatenate()([_apply_convolution(squeezed, expand_channels // 2, size) for size in (1, 3)])


def _apply_self_attention(maps: KerasTensor) -> KerasTensor:
    """Attend over all positions of (batch, rows, columns, channels)."""
    sequence = layers.Reshape((-1, _FEATURE_CHANNELS))(maps)
    attended = layers.MultiHeadAttention(num_heads=2, key_dim=64, name="attention")(sequence, sequence)
    return layers.Reshape(maps.shape[1:])(attended)


def _apply_channel_attention(maps: KerasTensor) -> KerasTensor:
    """Use a separate MLP for each pooling, because a shared one does not give the paper's parameter count."""
    hidden_units = _FEATURE_CHANNELS // _CHANNEL_REDUCTION_RATIO
    scores = [
        layers.Dense(_FEATURE_CHANNELS)(layers.Dense(hidden_units, activation="relu")(pooling(keepdims=True)(maps)))
        for pooling in (layers.GlobalAveragePooling2D, layers.GlobalMaxPooling2D)
    ]
    return layers.Multiply()([maps, layers.Activation("sigmoid")(layers.Add()(scores))])


def _apply_spatial_attention(maps: KerasTensor) -> KerasTensor:
    # Layers, because `keras.models.load_model` cannot read a bare operation from an .h5 file.
    sequence = layers.Reshape((-1, _FEATURE_CHANNELS))(maps)
    pooled = layers.Concatenate()(
        [
            layers.Reshape((*maps.shape[1:3], 1))(pooling(data_format="channels_first")(sequence))
            for pooling in (layers.GlobalMaxPooling1D, layers.GlobalAveragePooling1D)
        ]
    )
    return layers.Multiply()([maps, layers.Conv2D(1, 7, padding="same", use_bias=False, activation="sigmoid")(pooled)])
