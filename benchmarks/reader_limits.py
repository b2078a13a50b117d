"""Peak memory for the widest recording, and the time to refuse one that is too long.

The benchmark writes 1 GB of temporary files, and takes about a minute.
"""

import os
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import print_markdown_table

import humscope
from humscope.preprocessing.chunks import MAX_CHANNELS, MAX_DURATION_S, MAX_SAMPLE_RATE
from humscope.preprocessing.simulator import simulate

RATE = 16_000
WIDE_DURATION_S = 41


def build_wav_header(channel_count: int, rate: int) -> bytes:
    """Return the header of 16-bit PCM that extends to the end of the file."""
    layout = struct.pack("<IHHIIHH", 16, 1, channel_count, rate, 2 * rate * channel_count, 2 * channel_count, 16)
    return b"RIFF\xff\xff\xff\xffWAVEfmt " + layout + b"data\xff\xff\xff\xff"


def measure_command(*arguments: object) -> list[str]:
    """Run humscope with `arguments`, and return its exit code, duration and peak resident memory."""
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "humscope", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    duration_s = time.perf_counter() - start_time
    return [str(os.waitstatus_to_exitcode(status)), f"{duration_s:.1f} s", f"{usage.ru_maxrss * 1024 / 1e6:.0f} MB"]


def main(directory: Path) -> None:
    clips = [simulate(duration_s=10, rate=RATE, seed=seed) for seed in range(9)]
    model_directory = humscope.learn(clips, sample_rate=RATE).save(directory / "model")
    wide_path, long_path = directory / "wide.wav", directory / "long.wav"
    pcm = (32767 * simulate(duration_s=1, rate=MAX_SAMPLE_RATE)).astype("<i2")
    with wide_path.open("wb") as file:
        file.writelines(
            [build_wav_header(MAX_CHANNELS, MAX_SAMPLE_RATE), *[np.repeat(pcm, MAX_CHANNELS)] * WIDE_DURATION_S]
        )
    with long_path.open("wb") as file:
        file.write(build_wav_header(1, RATE))
        file.truncate(2 * RATE * (MAX_DURATION_S + 3600))  # A sparse file.
    wide_name = f"{WIDE_DURATION_S} s, {MAX_CHANNELS} channels, {MAX_SAMPLE_RATE // 1000} kHz"
    rows = [
        [name, f"`{command}`", model_name, *measure_command(command, path, *options)]
        for name, path in ((wide_name, wide_path), ("49 hours", long_path))
        for command in ("check", "watch")
        for model_name, options in (("washer", ()), ("profile", ("--model", model_directory)))
    ]
    print_markdown_table(["Recording", "Command", "Model", "Exit code", "Time", "Peak memory"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        main(Path(temp_directory))
