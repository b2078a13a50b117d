"""Stored networks. The .h5 weights are the source of truth, and the .tflite that checking runs is derived from them."""

import hashlib
import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import numpy as np

from humscope.core.console import require_extra, suppress_native_log
from humscope.core.errors import ModelError, StorageError
from humscope.core.filesystem import compute_sha256, write_atomically
from humscope.core.paths import META_FILE, get_cache_directory
from humscope.storage.model_store import build_corruption_error

if TYPE_CHECKING:
    import keras

logger = logging.getLogger(__name__)

#: Maps one batch per input to one batch per output. The batch axis is the first, and is not empty.
type Runner = Callable[..., list[np.ndarray]]

NETWORK_FILES = ("*.h5", "*.tflite")

#: Bounds the memory of an image backbone's activations.
_EMBEDDING_BATCH_SIZE = 32
# The estimated size of an .h5 file: float32 values, plus empirical allowances for HDF5's metadata.
_H5_BYTES_PER_PARAMETER, _H5_BYTES_PER_TENSOR, _H5_FIXED_BYTES = 4, 5000, 50_000


class NetworkRecord(TypedDict):
    """The entry of label_meta.json that ties calibrated values to the files of one network."""

    h5_sha256: str
    tflite_sha256: str
    trainable_parameters: int


class LiteRunner:
    """A thread-safe `Runner` for a LiteRT flatbuffer with a batch size of 1.

    Attributes:
        output_sizes: The length of the last axis of each output.
    """

    def __init__(self, flatbuffer: bytes) -> None:
        from ai_edge_litert.interpreter import Interpreter

        with suppress_native_log():
            self._interpreter = Interpreter(model_content=flatbuffer, num_threads=1)
            self._interpreter.allocate_tensors()
        self._inputs = [(tensor["index"], tensor["dtype"]) for tensor in self._interpreter.get_input_details()]
        self._output_indices = [tensor["index"] for tensor in self._interpreter.get_output_details()]
        self._lock = threading.Lock()
        self.output_sizes = [int(tensor["shape"][-1]) for tensor in self._interpreter.get_output_details()]

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        rows = []
        with self._lock:
            for example in zip(*inputs, strict=True):
                for (index, dtype), value in zip(self._inputs, example, strict=True):
                    self._interpreter.set_tensor(index, np.asarray(value, dtype)[np.newaxis])
                self._interpreter.invoke()
                rows.append([self._interpreter.get_tensor(index)[0] for index in self._output_indices])
        return [np.stack(column) for column in zip(*rows, strict=True)]


class Network:
    """One network of a model directory.

    Args:
        directory: The model directory.
        name: The stem of the .h5 and .tflite files.
        record: The network's entry in the model's metadata, as `save_network` returned it.
        build_graph: Returns the Keras model without trained weights.
        class_count: The expected size of the last output, for a classifier.

    Attributes:
        run: The `Runner` that inference calls. It may be assigned; see also `Model.use_runners`.

    Raises:
        ModelError: If the files do not match `record` or `class_count`.
        MissingExtraError: If the .tflite must be rebuilt and TensorFlow is not installed.
    """

    def __init__(
        self,
        directory: Path,
        name: str,
        record: NetworkRecord,
        build_graph: Callable[[], "keras.Model"],
        class_count: int | None = None,
    ) -> None:
        self.record = record
        self._weights_path = directory / f"{name}.h5"
        self._build_graph = build_graph
        if not self._weights_path.is_file() or compute_sha256(self._weights_path) != record["h5_sha256"]:
            raise ModelError(
                "missing, or not the file that this model was calibrated with. Restore it from a copy, or train again.",
                path=self._weights_path,
            )
        lite_path = directory / f"{name}.tflite"
        flatbuffer = lite_path.read_bytes() if lite_path.is_file() else b""
        if hashlib.sha256(flatbuffer).hexdigest() != record["tflite_sha256"]:
            flatbuffer = self._rebuild_flatbuffer(lite_path)
        try:
            runner = LiteRunner(flatbuffer)
        except (ValueError, RuntimeError) as error:
            raise build_corruption_error(directory, f"{lite_path.name}: {error}") from error
        if class_count not in (None, output_size := runner.output_sizes[-1]):
            cause = f"{META_FILE}: the class count is {class_count}, but {lite_path.name} has {output_size} outputs"
            raise build_corruption_error(directory, cause)
        self.run: Runner = runner

    def to_keras(self) -> "keras.Model":
        """Return the Keras model. Only weights are read from the file, so no code from the directory runs.

        Raises:
            ModelError: If the weights do not fit the architecture in label_meta.json.
            MissingExtraError: If TensorFlow is not installed.
        """
        require_extra("train", f"Opening {self._weights_path}")
        model = self._build_graph()
        try:
            model.load_weights(self._weights_path)
        except ValueError as error:
            cause = f"{self._weights_path.name} does not fit the architecture in {META_FILE}"
            raise build_corruption_error(self._weights_path.parent, cause) from error
        return model

    def compute_embeddings(self, inputs: np.ndarray) -> np.ndarray:
        """Return the input of a classifier's output layer, shape (examples, features). It raises as `to_keras` does."""
        return run_in_batches(lambda rows: self._encoder(inputs[rows]), len(inputs), _EMBEDDING_BATCH_SIZE)

    @cached_property
    def _encoder(self) -> "keras.Model":
        classifier = self.to_keras()  # LiteRT exposes no hidden layer.
        return type(classifier)(classifier.input, classifier.layers[-1].input)

    def _rebuild_flatbuffer(self, lite_path: Path) -> bytes:
        """Convert the weights into the user's cache, since the model directory may be read-only or installed."""
        cache_path = get_cache_directory() / "litert" / f"{self.record['h5_sha256']}.tflite"
        if cache_path.is_file():
            return cache_path.read_bytes()
        require_extra("train", f"{lite_path} is missing or stale, and rebuilding it")
        logger.warning("%s is missing or stale; rebuilding it from %s.", lite_path, self._weights_path.name)
        with suppress_native_log():
            from humscope.models.litert import convert_to_litert

            flatbuffer = convert_to_litert(self.to_keras())
        with suppress(StorageError), write_atomically(cache_path) as temp_path:
            temp_path.write_bytes(flatbuffer)
        return flatbuffer


def run_in_batches(run_batch: Callable[[slice], object], row_count: int, batch_size: int) -> np.ndarray:
    """Concatenate the tensors that `run_batch` returns for consecutive slices of `row_count` rows, at least one."""
    batches = (slice(start, start + batch_size) for start in range(0, row_count, batch_size))
    return np.concatenate([np.asarray(run_batch(rows)) for rows in batches])


def save_network(
    directory: Path, name: str, model: "keras.Model", h5_model: "keras.Model | None" = None
) -> NetworkRecord:
    """Write `model` to `name`.h5 and `name`.tflite in `directory`, and return its entry for label_meta.json.

    Args:
        h5_model: Receives the weights of `model`, and replaces it in the .h5 file. Only its input layers may differ.
    """
    from humscope.models.litert import convert_to_litert

    weights_path, lite_path = directory / f"{name}.h5", directory / f"{name}.tflite"
    logging.getLogger("absl").setLevel(logging.ERROR)  # It warns on every save that .h5 is a legacy format.
    # HDF5 crashes the process on a full disk, so first allocate the space with a write that raises OSError instead.
    metadata_bytes = _H5_BYTES_PER_TENSOR * len(model.weights) + _H5_FIXED_BYTES
    weights_path.write_bytes(os.urandom(_H5_BYTES_PER_PARAMETER * model.count_params() + metadata_bytes))
    if h5_model:
        h5_model.set_weights(model.get_weights())
    (h5_model or model).save(weights_path, include_optimizer=False)
    with suppress_native_log():
        lite_path.write_bytes(convert_to_litert(model))
    return {
        "h5_sha256": compute_sha256(weights_path),
        "tflite_sha256": compute_sha256(lite_path),
        "trainable_parameters": sum(int(np.prod(weight.shape)) for weight in model.trainable_weights),
    }
