"""The default backbone of the two-stage heads: a small convolutional network. Shapes omit the batch axis."""

import numpy as np
from keras import KerasTensor, layers

from humscope.preprocessing.mel_features import FrontEnd, load_colormap

_BAND_COUNT, _FRAME_COUNT = FrontEnd.n_mels, FrontEnd.window_frames

# Empirical; tuned on the washer set.
#: Gives the fluctuations of a spectrogram a variance of about 1.
_LEVELS_PER_UNIT = 24
#: The filter count and the stride (bands, frames) of each convolution of the fluctuations.
_TEXTURE_CONVOLUTIONS = ((8, (2, 2)), (16, (2, 2)), (8, (1, 2)))
_SMOOTHING_BANDS = 9
_LOW_BAND_COUNT = 32


def apply_cnn_features(inputs: KerasTensor) -> KerasTensor:
    """Return a vector that keeps the band axis, and does not depend on when an event occurs.

    The convolutions read the fluctuations about the mean spectrum, and that spectrum's peaks, apart from each other.

    Args:
        inputs: Colormap indices of shape (bands, frames), or their RGB image of shape (224, 224, 3). The weights are
            the same for both.
    """
    levels = layers.Rescaling(1 / _LEVELS_PER_UNIT)(_invert_image(inputs) if len(inputs.shape) == 4 else inputs)
    # The frames are the channels here, because TensorFlow pools a single channel many times slower.
    spectrum = _average_channels(levels)
    fluctuations = layers.AveragePooling1D(2)(layers.Subtract()([levels, spectrum]))
    texture = layers.Reshape((_BAND_COUNT // 2, _FRAME_COUNT, 1))(fluctuations)
    for filter_count, strides in _TEXTURE_CONVOLUTIONS:
        texture = layers.Conv2D(filter_count, 3, strides, "same", activation="relu", kernel_initializer="he_normal")(
            texture
        )
    peaks = layers.Subtract()([spectrum, layers.AveragePooling1D(_SMOOTHING_BANDS, 1, "same")(spectrum)])
    tonality = layers.Conv1D(2, 3, padding="same", activation="relu", kernel_initializer="he_normal")(peaks)
    shape = layers.Subtract()([spectrum, layers.GlobalAveragePooling1D(keepdims=True)(spectrum)])
    features = (
        layers.AveragePooling2D((1, texture.shape[2]))(texture),
        peaks,
        layers.AveragePooling1D(8)(tonality),
        layers.Cropping1D((_BAND_COUNT - _LOW_BAND_COUNT, 0))(shape),
        layers.AveragePooling1D(4)(shape),
    )
    return layers.Concatenate()([layers.Flatten()(feature) for feature in features])


def _invert_image(image: KerasTensor) -> KerasTensor:
    """Return the colormap indices (bands, frames) of an image, by a quadratic in each color. It has no weights."""
    colors = load_colormap() / 255
    terms = np.column_stack([colors, colors**2, np.ones(len(colors))])
    *factors, offset = np.linalg.lstsq(terms, np.arange(len(colors)))[0].tolist()
    pixels = layers.Reshape((-1, 3))(layers.Resizing(_BAND_COUNT, _FRAME_COUNT, "nearest")(image))
    powers = layers.Concatenate()([pixels, layers.Multiply()([pixels, pixels])])
    scaled = layers.Rescaling([len(factors) * factor for factor in factors], offset)(powers)
    return layers.Reshape((_BAND_COUNT, _FRAME_COUNT))(_average_channels(scaled))


def _average_channels(sequence: KerasTensor) -> KerasTensor:
    """Reduce (steps, channels) to (steps, 1)."""
    return layers.GlobalAveragePooling1D(data_format="channels_first", keepdims=True)(sequence)
