"""The published two-stage flow in its best form, as the baseline for accuracy and speed. It does not import humscope.

As a program it checks one clip: published.py MODEL_DIRECTORY CLIP.
"""

import io
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import keras
import librosa
import numpy as np
from matplotlib.figure import Figure

RATE, IMAGE_SIZE = 22_050, 224
#: A rendered image with its Stage-1 and Stage-2 class.
type LabelledImage = tuple[np.ndarray, str, str]


def render_png(samples: np.ndarray, png: Path | io.BytesIO) -> None:
    mel = librosa.feature.melspectrogram(y=samples, sr=RATE, n_fft=2048, hop_length=512, n_mels=128)
    figure = Figure(figsize=(IMAGE_SIZE / 100, IMAGE_SIZE / 100), dpi=100)
    axes = figure.add_axes((0, 0, 1, 1))
    librosa.display.specshow(librosa.power_to_db(mel, ref=np.max), sr=RATE, cmap="magma", ax=axes)
    axes.set_axis_off()
    figure.savefig(png, format="png")


def read_audio(path: Path) -> np.ndarray:
    return librosa.load(path, sr=RATE)[0]


def compute_image(samples: np.ndarray) -> np.ndarray:
    png = io.BytesIO()
    render_png(samples, png)
    return np.asarray(keras.utils.load_img(png, target_size=(IMAGE_SIZE, IMAGE_SIZE)), np.float32) / 255


def build_head(class_count: int) -> keras.Model:
    layers = [keras.Input((IMAGE_SIZE, IMAGE_SIZE, 3))]
    for filters in (32, 64, 128):
        layers += [keras.layers.Conv2D(filters, 3, activation="relu"), keras.layers.MaxPooling2D(2)]
    layers += [keras.layers.Flatten(), keras.layers.Dense(128, activation="relu"), keras.layers.Dropout(0.3)]
    return keras.Sequential([*layers, keras.layers.Dense(class_count, activation="softmax")])


class PublishedModel:
    """`heads` has "stage1", and one head for each of Stage 1's classes."""

    def __init__(self, heads: dict[str, keras.Model], classes: dict[str, list[str]]) -> None:
        self.heads, self.classes = heads, classes
        self._calls = {name: _compile_head(head) for name, head in heads.items()}

    @classmethod
    def from_examples(cls, labelled_images: Sequence[LabelledImage], epochs: int = 10) -> Self:
        keras.utils.set_random_seed(42)
        tasks = {"stage1": [(image, parent) for image, parent, _ in labelled_images]}
        for image, parent, label in labelled_images:
            tasks.setdefault(parent, []).append((image, label))
        heads, classes = {}, {}
        for name, examples in tasks.items():
            names, labels = np.unique([label for _, label in examples], return_inverse=True)
            heads[name], classes[name] = build_head(len(names)), names.tolist()
            heads[name].compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
            heads[name].fit(np.stack([image for image, _ in examples]), labels, batch_size=32, epochs=epochs, verbose=0)
        return cls(heads, classes)

    def save_heads(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        for name, head in self.heads.items():
            head.save(directory / f"{name}.h5", include_optimizer=False)
        (directory / "classes.json").write_text(json.dumps(self.classes))

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        classes = json.loads((directory / "classes.json").read_text())
        return cls(
            {name: keras.models.load_model(directory / f"{name}.h5", compile=False) for name in classes}, classes
        )

    def predict_classes(self, samples: np.ndarray) -> tuple[str, float, str]:
        """Return Stage 1's class and confidence, and Stage 2's class, for `samples` (samples,) at RATE."""
        image = compute_image(samples)[np.newaxis]
        probabilities = np.asarray(self._calls["stage1"](image))[0]
        parent = self.classes["stage1"][probabilities.argmax()]
        return parent, float(probabilities.max()), self.classes[parent][np.asarray(self._calls[parent](image)).argmax()]


def _compile_head(head: keras.Model) -> Callable[[np.ndarray], object]:
    """Return a compiled direct call, which is several times faster than `predict`."""
    if keras.backend.backend() != "tensorflow":
        return head.predict_on_batch
    import tensorflow as tf

    return tf.function(lambda image: head(image, training=False), autograph=False)


if __name__ == "__main__":
    print(PublishedModel.from_directory(Path(sys.argv[1])).predict_classes(read_audio(Path(sys.argv[2]))))
