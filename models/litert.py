"""Conversion of Keras models to LiteRT flatbuffers that use only built-in operators, and so run without TensorFlow."""

import contextlib
import io
from collections.abc import Sequence

import keras
import numpy as np


def convert_to_litert(model: keras.Model, *, int8: bool = False, examples: Sequence[np.ndarray] | None = None) -> bytes:
    """Return a flatbuffer for a batch size of 1, with its inputs and outputs in the order of `model`.

    Args:
        model: A functional model.
        int8: Quantize the weights.
        examples: With `int8`, calibration data to quantize the activations too: one array of shape (examples, ...)
            for each input.
    """
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    def run_model(*inputs: tf.Tensor) -> list[tf.Tensor]:
        return keras.tree.flatten(model(inputs[0] if len(inputs) == 1 else list(inputs), training=False))

    signature = [
        tf.TensorSpec((1, *tensor.shape[1:]), tensor.dtype, name=f"input_{index}")
        for index, tensor in enumerate(model.inputs)
    ]
    # An LSTM converts to built-in operators only from a frozen trace with static shapes.
    traced = tf.function(run_model, autograph=False).get_concrete_function(*signature)
    frozen = convert_variables_to_constants_v2(traced, lower_control_flow=False)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([frozen])
    if int8:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if examples is not None:
        batches = [[value[np.newaxis] for value in example] for example in zip(*examples, strict=True)]
        converter.representative_dataset = lambda: iter(batches)
    with contextlib.redirect_stdout(io.StringIO()):
        return bytes(converter.convert())


def has_loop(model: keras.Model) -> bool:
    """Return whether `model` has a recurrent layer, which converts to a loop."""
    return any(isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional) for layer in model.layers)
