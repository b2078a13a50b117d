"""Times the textures against calling emd and gammatone window by window.

Run with a SqueezeNet model and a 10 s recording that it knows to time `check` too: squeezenet_speed.py MODEL FILE
"""

import logging
import sys
import time
import warnings
from functools import partial

import numpy as np
from common import get_recordings_directory, measure_best_time_s, print_markdown_table
from gammatone.fftweight import fft_gtgram

import humscope
from humscope.core.parallel import map_on_all_cores
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.texture_features import (
    BAND_COUNT,
    FRAME_SAMPLES,
    HOP_SAMPLES,
    TEXTURE_SIZE,
    TextureSettings,
    compute_imf_spectrograms,
    import_emd,
    sample_windows,
)

CLIP_COUNT = 24


def compute_reference_texture(window: np.ndarray, settings: TextureSettings) -> np.ndarray:
    rate = settings.sample_rate
    imfs = import_emd().sift.sift(window.astype(np.float64), max_imfs=settings.imfs)[:, :-1]
    padded = np.pad(imfs.sum(axis=1), FRAME_SAMPLES // 2)
    return fft_gtgram(padded, rate, FRAME_SAMPLES / rate, HOP_SAMPLES / rate, BAND_COUNT, settings.low_hz)[
        :TEXTURE_SIZE, :-1
    ]


def measure_textures(name: str, settings: TextureSettings) -> list[str]:
    paths = sorted((get_recordings_directory() / name).rglob("*.flac"))
    clips = [
        sample_windows(Recording(path).stream_blocks(), limit=32)[1]
        for path in paths[:: len(paths) // CLIP_COUNT][:CLIP_COUNT]
    ]
    windows, compute_spectrograms = np.concatenate(clips), partial(compute_imf_spectrograms, settings=settings)

    import_emd()
    logging.getLogger("emd").setLevel(logging.DEBUG)  # as a plain import leaves it
    start_time = time.perf_counter()
    expected = np.stack([compute_reference_texture(window, settings) for window in windows])
    packages_s = time.perf_counter() - start_time
    logging.getLogger("emd").setLevel(logging.ERROR)

    difference = np.abs(compute_spectrograms(windows) / expected - 1).max()
    one_core_s = measure_best_time_s(lambda: list(map(compute_spectrograms, clips)), 1)
    all_cores_s = measure_best_time_s(
        lambda: list(map_on_all_cores(compute_spectrograms, clips, "Textures"))
    )  # the first starts the workers
    ratios = (f"{packages_s / duration_s:.1f}×" for duration_s in (one_core_s, all_cores_s))
    return [name, f"{1000 * packages_s / len(windows):.1f} ms", *ratios, f"{difference:.0e}"]


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="emd")
    logging.getLogger("emd").propagate = False
    print_markdown_table(
        [
            "Windows of",
            "Packages, per window",
            "Rate on one core",
            "Rate on all cores",
            "Largest relative difference",
        ],
        [measure_textures("compressor", TextureSettings(8000)), measure_textures("mimii", TextureSettings(16_000))],
    )
    if len(sys.argv) == 3:
        model = humscope.load(sys.argv[1])
        result = model.check(sys.argv[2])
        duration_s = measure_best_time_s(lambda: model.check(sys.argv[2]), 5)
        print(f"Checking {result.duration_s:.0f} s took {duration_s:.3f} s once loaded.")
