"""Simulated washer recordings for trying the UI. They have their own profile: the bundled model needs real audio."""

import threading
from functools import cache
from pathlib import Path

from humscope.core.filesystem import write_atomically
from humscope.core.paths import get_cache_directory
from humscope.kinds.base import Model
from humscope.kinds.profile.model import learn
from humscope.preprocessing.simulator import RATE, Fault, Mode, simulate
from humscope.preprocessing.writing import write_wav

#: The simulator's arguments, by button label.
EXAMPLES: dict[str, tuple[Mode, Fault | None]] = {
    "Healthy spin": ("spin", None),
    "Healthy wash": ("wash", None),
    "Worn bearing": ("spin", "bearing"),
    "Unbalanced drum": ("spin", "unbalance"),
    "Squealing belt": ("wash", "squeal"),
    "Empty room": ("room", None),
}
_CLIP_DURATION_S = 10
_EXAMPLE_SEED = 0
# Two minutes of healthy audio, none of which has the examples' seed.
_TRAINING_MODES: tuple[Mode, ...] = ("spin", "wash")
_TRAINING_SEEDS = range(1, 7)
_training_lock = threading.Lock()


def write_example(label: str) -> Path:
    """Write the recording `label` of `EXAMPLES` to the cache, and return its path."""
    path = get_cache_directory() / "examples" / f"simulated {label.lower()}.wav"
    with write_atomically(path) as temp_path:
        write_wav(temp_path, simulate(*EXAMPLES[label], duration_s=_CLIP_DURATION_S, seed=_EXAMPLE_SEED), RATE)
    return path


def get_example_model() -> Model:
    """Return the simulated washer's profile. It is learned on first use, and stored outside the user's library."""
    with _training_lock:  # `cache` alone would let concurrent first calls each learn it.
        return _learn_example_model()


@cache
def _learn_example_model() -> Model:
    clips = [
        simulate(mode, duration_s=_CLIP_DURATION_S, seed=seed) for mode in _TRAINING_MODES for seed in _TRAINING_SEEDS
    ]
    profile = learn(clips, sample_rate=RATE)
    profile.save(get_cache_directory() / "examples" / "Simulated washer", force=True)
    return profile
