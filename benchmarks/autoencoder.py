"""The DCASE 2020 task 2 baseline: a dense autoencoder over five log-mel frames, scored by its error."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from humscope.core.console import require_extra
from humscope.preprocessing.dsp import compute_power_spectrogram, to_mel

_FRAMES, _BANDS = 5, 128
_HIDDEN_WIDTHS = (128, 128, 128, 128, 8, 128, 128, 128, 128)


def compute_log_mel(clip: np.ndarray, sample_rate: int) -> np.ndarray:
    """Return (frames, 128) in dB: the front end of the challenge's baselines."""
    power = compute_power_spectrogram(clip, n_fft=1024, hop=512)
    return 10 * np.log10(to_mel(power, rate=sample_rate, n_mels=_BANDS, high_hz=sample_rate / 2) + 2.2e-16)


def fit_autoencoder(
    clips: Sequence[np.ndarray], sample_rate: int, *, epochs: int = 100, batch_size: int = 512, seed: int = 0
) -> Callable[[np.ndarray], float]:
    """Train on healthy clips, and return the function that scores a clip at the same rate."""
    require_extra("train", "The autoencoder baseline")
    import keras

    def stack_frames(clip: np.ndarray) -> np.ndarray:
        stacks = sliding_window_view(compute_log_mel(clip, sample_rate), (_FRAMES, _BANDS))
        return stacks.reshape(-1, _FRAMES * _BANDS).astype(np.float32)

    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    network = keras.Sequential([keras.Input((_FRAMES * _BANDS,))])
    for width in _HIDDEN_WIDTHS:
        for layer in (keras.layers.Dense(width), keras.layers.BatchNormalization(), keras.layers.ReLU()):
            network.add(layer)
    network.add(keras.layers.Dense(_FRAMES * _BANDS))
    network.compile(optimizer=keras.optimizers.Adam(0.001), loss="mse")

    # The baseline reserves the last tenth for a validation loss that it does not use, so it is not computed.
    train_vectors = np.concatenate([stack_frames(clip) for clip in clips])
    train_vectors = train_vectors[: int(0.9 * len(train_vectors))]
    # Nine clips give a hundredth of the baseline's steps: too few for the output to converge from 0 dB.
    network.layers[-1].bias.assign(train_vectors.mean(axis=0))
    rng = np.random.default_rng(seed)
    for _ in range(epochs):
        for batch in np.array_split(rng.permutation(len(train_vectors)), -(-len(train_vectors) // batch_size)):
            network.train_on_batch(train_vectors[batch], train_vectors[batch])

    def score_clip(clip: np.ndarray) -> float:
        inputs = stack_frames(clip)
        return float(np.mean((network.predict_on_batch(inputs) - inputs) ** 2))

    return score_clip
