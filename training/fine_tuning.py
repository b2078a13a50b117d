"""Starts training from the weights of another model."""

import keras

from humscope.core.errors import UsageError
from humscope.core.filesystem import StrPath
from humscope.kinds.base import Model, load


def load_source_model[Kind: Model](model: StrPath, model_class: type[Kind], flag: str = "--init") -> Kind:
    """Return the model that the option `flag` names.

    Raises:
        UsageError: If it is missing, or no `model_class`.
    """
    source = load(model)
    if not isinstance(source, model_class):
        raise UsageError(f"{flag} needs a model of the kind {model_class.kind}; got {source.kind}.", path=model)
    return source


def copy_weights(source: keras.Model, network: keras.Model, *, has_same_classes: bool) -> None:
    """Copy the weights of `source` to a `network` of its architecture; the output layer's if the classes match."""
    source_layers, layers = ([layer for layer in model.layers if layer.weights] for model in (source, network))
    pairs = list(zip(source_layers, layers, strict=True))
    for source_layer, layer in pairs if has_same_classes else pairs[:-1]:
        layer.set_weights(source_layer.get_weights())
