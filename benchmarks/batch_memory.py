"""Peak memory of `humscope check DIRECTORY --out` for 10,000 and 100,000 files, in a first run and when resuming.

Only the file count matters, so the files are symbolic links: one in ten to a clip of 1 s, and the others to a clip
that is too short to score. The benchmark takes about two minutes.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from common import print_markdown_table

import humscope
from humscope.preprocessing.simulator import simulate
from humscope.preprocessing.writing import write_wav

RATE = 16_000
FILE_COUNTS = (10_000, 100_000)
POLL_INTERVAL_S = 0.1


def measure_peak_memory_mb(*arguments: object) -> float:
    """Run `humscope check` with `arguments`, and return the peak resident memory of it and its workers together."""
    peak_bytes = 0
    command = [sys.executable, "-m", "humscope", "check", *arguments]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                total_bytes = sum(member.memory_info().rss for member in [process, *process.children()])
                peak_bytes = max(peak_bytes, total_bytes)
            time.sleep(POLL_INTERVAL_S)
    assert process.returncode == 0
    return peak_bytes / 1e6


def main(directory: Path) -> None:
    healthy_clips = [simulate(duration_s=10, rate=RATE, seed=seed) for seed in range(12)]
    model_directory = humscope.learn(healthy_clips, sample_rate=RATE).save(directory / "model")
    valid_clip = write_wav(directory / "valid.wav", healthy_clips[0][:RATE], RATE)
    short_clip = write_wav(directory / "short.wav", healthy_clips[0][: RATE // 5], RATE)
    rows = []
    for file_count in FILE_COUNTS:
        (clip_directory := directory / str(file_count)).mkdir()
        for index in range(file_count):
            (clip_directory / f"pump-{index}.wav").symlink_to(short_clip if index % 10 else valid_clip)
        table_path = clip_directory.with_suffix(".csv")
        arguments = (clip_directory, "--model", model_directory, "--out", table_path)
        peaks_mb = [measure_peak_memory_mb(*arguments) for _ in range(2)]
        assert table_path.read_text().count("\n") == file_count + 1
        rows.append([f"{file_count:,}", *(f"{peak_mb:.0f} MB" for peak_mb in peaks_mb)])
    print_markdown_table(["Files", "Peak, with the workers", "Peak when resuming"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        main(Path(temp_directory))
