"""Initial weights for MobileNetV2 and EfficientNetB0: timm's ImageNet releases (Apache-2.0), or a file."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import keras
import numpy as np
from keras import layers

from humscope.core.config import Backbone
from humscope.core.errors import DataError, UsageError
from humscope.core.filesystem import get_natural_sort_key

_HUB_REPOSITORIES = {"mobilenet": "timm/mobilenetv2_100.ra_in1k", "efficientnet": "timm/efficientnet_b0.ra_in1k"}
_WEIGHTS_HELP = "Set --weights to a file (timm's .safetensors, or Keras weights without the top), or to none."
# timm's names for the layers of a block, in the order of execution, and for a layer's arrays, in Keras's order.
_SQUEEZE_EXCITE_LAYERS = ("se.conv_reduce", "se.conv_expand")
_FIRST_BLOCK_LAYERS = ("conv_dw", "bn1", *_SQUEEZE_EXCITE_LAYERS, "conv_pw", "bn2")
_LATER_BLOCK_LAYERS = ("conv_pw", "bn1", "conv_dw", "bn2", *_SQUEEZE_EXCITE_LAYERS, "conv_pwl", "bn3")
_ARRAY_NAMES = ("weight", "bias", "running_mean", "running_var")


def resolve_weights_path(backbone: Backbone, weights: str | None) -> Path | None:
    """Return the file of initial weights, after any download, or None for random initialization.

    Args:
        weights: "imagenet" (the default), "none" or a path.

    Raises:
        UsageError: If `weights` is set for a backbone that is never pretrained.
        DataError: If the file does not exist or cannot be downloaded.
    """
    if backbone not in _HUB_REPOSITORIES:
        if weights:
            raise UsageError(f"--weights applies to --backbone mobilenet and efficientnet only; got {backbone}.")
        return None
    if weights == "none":
        return None
    if weights not in (None, "imagenet"):
        if not Path(weights).is_file():
            raise DataError(f"no such file. {_WEIGHTS_HELP}", path=weights)
        return Path(weights)
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(_HUB_REPOSITORIES[backbone], "model.safetensors"))
    except OSError as error:
        raise DataError(f"could not be downloaded. {_WEIGHTS_HELP}", path=_HUB_REPOSITORIES[backbone]) from error


def load_weights(network: keras.Model, path: Path) -> None:
    """Load the layer "body" of `network` from timm's .safetensors file, or from Keras weights without the top.

    Raises:
        DataError: If the file is unreadable or does not match the network.
    """
    from safetensors import SafetensorError

    body = network.get_layer("body")
    try:
        if path.suffix.lower() == ".safetensors":
            _load_timm_weights(body, path)
        else:
            body.load_weights(path)
    except (OSError, ValueError, LookupError, SafetensorError) as error:
        raise DataError(f"unreadable, or not weights of {network.name}. {_WEIGHTS_HELP}", path=path) from error


def _load_timm_weights(body: keras.Model, path: Path) -> None:
    """timm and Keras scale inputs differently, which batch normalization absorbs in the first steps."""
    from safetensors.numpy import load_file

    arrays = load_file(path)
    weighted_types = layers.Conv2D | layers.DepthwiseConv2D | layers.BatchNormalization
    weighted_layers = [layer for layer in body.layers if isinstance(layer, weighted_types)]
    for layer, name in zip(weighted_layers, _iterate_layer_names(arrays), strict=True):
        values = [arrays[f"{name}.{array_name}"] for array_name in _ARRAY_NAMES if f"{name}.{array_name}" in arrays]
        if values[0].ndim == 4:  # PyTorch stores a kernel as (outputs, inputs, height, width).
            values[0] = np.transpose(values[0], (2, 3, 0, 1) if "conv_dw" in name else (2, 3, 1, 0))
        layer.set_weights(values)


def _iterate_layer_names(arrays: Mapping[str, np.ndarray]) -> Iterator[str]:
    """Yield timm's layer names in the order of execution."""
    block_names = {".".join(name.split(".")[:3]) for name in arrays if name.startswith("blocks.")}
    yield from ("conv_stem", "bn1")
    for index, block in enumerate(sorted(block_names, key=get_natural_sort_key)):
        names = (f"{block}.{layer}" for layer in (_LATER_BLOCK_LAYERS if index else _FIRST_BLOCK_LAYERS))
        yield from (name for name in names if f"{name}.weight" in arrays)
    yield from ("conv_head", "bn2")
