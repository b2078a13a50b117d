"""Data set directories of simulated clips."""

import zlib

from humscope.preprocessing.simulator import RATE, simulate
from humscope.preprocessing.writing import write_wav


def write_class(data_directory, name, mode="spin", fault=None, *, count=12, duration_s=2.0, rate=RATE, transform=None):
    """Write `count` distinct clips into the subdirectory `name`, and return their paths.

    `transform` maps the samples of each clip to those that are written.
    """
    paths = []
    for index in range(count):
        samples = simulate(mode, fault, duration_s=duration_s, rate=rate, seed=zlib.crc32(f"{name}{index}".encode()))
        paths.append(
            write_wav(data_directory / name / f"{index:02}.wav", transform(samples) if transform else samples, rate)
        )
    return paths
