"""The networks of the two-stage heads and of the gate."""

import keras
from keras import KerasTensor, layers, ops

from humscope.core.config import Backbone
from humscope.models.cnn import apply_cnn_features

# The paper's values, which the other backbones reuse.
_HIDDEN_UNITS = 128
_DROPOUT_RATE = 0.3
# Empirical; tuned on the washer set.
_COMPACT_NOISE_STD, _CNN_NOISE_STD = 0.6, 0.5
_L2_WEIGHT = 1e-3
# Keras's default leaves stale statistics after a training run of a few hundred steps.
_BATCH_NORM_MOMENTUM = 0.9
_GATE_NOISE_STD = 0.3  # Empirical.


def build_head(backbone: Backbone, class_count: int, *, input_shape: tuple[int, ...]) -> keras.Model:
    """Build an untrained classifier that outputs class probabilities.

    Args:
        backbone: With "mobilenet" or "efficientnet", the layer "body" accepts ImageNet weights.
        class_count: The number of classes.
        input_shape: (descriptors,) for "compact", (frames, bands) for "sequence", and otherwise (224, 224, 3) with
            values from 0 to 1. "cnn" also accepts colormap indices of shape (bands, frames).
    """
    inputs = keras.Input(input_shape)
    match backbone:
        case "cnn":
            standardizer = layers.BatchNormalization(momentum=_BATCH_NORM_MOMENTUM, center=False, scale=False)
            features = _apply_hidden_layer(standardizer(apply_cnn_features(inputs)), noise_std=_CNN_NOISE_STD)
        case "compact":
            features = _apply_hidden_layer(build_standardizer()(inputs), noise_std=_COMPACT_NOISE_STD)
        case "paper":
            features = _apply_paper_backbone(inputs)
        case "sequence":
            features = _apply_sequence_backbone(inputs)
        case "mobilenet" | "efficientnet":
            features = _apply_imagenet_backbone(inputs, backbone)
    activation = "softmax" if class_count > 1 else "sigmoid"  # Keras warns about a softmax over one class.
    return keras.Model(inputs, layers.Dense(class_count, activation=activation)(features), name=backbone)


def build_standardizer() -> layers.BatchNormalization:
    """Build a frozen layer, whose mean and variance training sets from the examples before its first step."""
    return layers.BatchNormalization(center=False, scale=False, trainable=False, name="standardise")


def _apply_hidden_layer(descriptors: KerasTensor, *, noise_std: float) -> KerasTensor:
    """Apply a dense layer with input noise, so that it relies on many descriptors and generalizes to new faults."""
    noisy = layers.GaussianNoise(noise_std)(descriptors)
    return layers.Dense(_HIDDEN_UNITS, activation="relu", kernel_regularizer=keras.regularizers.L2(_L2_WEIGHT))(noisy)


def _apply_paper_backbone(images: KerasTensor) -> KerasTensor:
    maps = images
    for filter_count in (32, 64, 128):
        maps = layers.MaxPooling2D(2)(layers.Conv2D(filter_count, 3, activation="relu")(maps))
    return layers.Dropout(_DROPOUT_RATE)(layers.Dense(_HIDDEN_UNITS, activation="relu")(layers.Flatten()(maps)))


def _apply_sequence_backbone(spectrograms: KerasTensor) -> KerasTensor:
    """Apply a bidirectional LSTM over the frames, after a convolution that halves their number."""
    sequence = layers.Conv1D(64, 3, strides=2, activation="relu")(build_standardizer()(spectrograms))
    sequence = layers.Bidirectional(layers.LSTM(32, return_sequences=True))(sequence)
    return layers.Dropout(_DROPOUT_RATE)(layers.GlobalAveragePooling1D()(sequence))


def _apply_imagenet_backbone(images: KerasTensor, backbone: Backbone) -> KerasTensor:
    if backbone == "mobilenet":
        build_body, scaled = keras.applications.MobileNetV2, layers.Rescaling(2.0, offset=-1.0)(images)
    else:
        build_body, scaled = keras.applications.EfficientNetB0, layers.Rescaling(255.0)(images)
    body = build_body(input_shape=images.shape[1:], include_top=False, weights=None, pooling="avg", name="body")
    for layer in body.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = _BATCH_NORM_MOMENTUM
    return layers.Dropout(_DROPOUT_RATE)(body(scaled))


def build_gate(class_count: int, *, descriptor_count: int, fine_descriptor_count: int) -> keras.Model:
    """Build an untrained out-of-distribution gate. Training sets the weights of its frozen layer "whiten".

    Args:
        class_count: The number of classes.
        descriptor_count: The number of descriptors.
        fine_descriptor_count: The number of leading descriptors to ignore: another machine has other tones.

    Returns:
        A model from descriptors (batch, descriptor_count) to [class probabilities (batch, class_count), log of the
        mean squared Mahalanobis distance (batch, 1)].
    """
    descriptors = keras.Input((descriptor_count,))
    # Only built-in layers and no bare operations, which `keras.models.load_model` cannot read from an .h5 file.
    sequence = layers.Reshape((descriptor_count, 1))(build_standardizer()(descriptors))
    standardized = layers.Flatten()(layers.Cropping1D((fine_descriptor_count, 0))(sequence))
    output_layer = layers.Dense(class_count, activation="softmax")  # Created first: layer names are numbered in order.
    probabilities = output_layer(_apply_hidden_layer(standardized, noise_std=_GATE_NOISE_STD))
    whitened = layers.Dense(descriptor_count - fine_descriptor_count, trainable=False, name="whiten")(standardized)
    mean_square = layers.Rescaling(1 / whitened.shape[-1], offset=1e-6)(layers.Dot(axes=1)([whitened, whitened]))
    distance = layers.Lambda(ops.log, output_shape=(1,))(mean_square)
    return keras.Model(descriptors, [probabilities, distance], name="gate")
