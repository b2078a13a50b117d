"""Measures the speed of learning and checking, and the memory for an hour of audio, on simulated recordings."""

import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
from common import measure_best_time_s, print_markdown_table

import humscope
from humscope.preprocessing.profile_features import SAMPLE_RATE
from humscope.preprocessing.simulator import simulate
from humscope.preprocessing.writing import write_wav


def measure_peak_bytes(profile: humscope.Model, path: Path) -> int:
    """Return the peak of the traced allocations while `profile` checks the recording `path`."""
    tracemalloc.start()
    profile.check(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes


def run_benchmark(directory: Path) -> None:
    """Write the recordings and a profile to the empty `directory`, and print the measurements."""
    clips = [simulate(duration_s=10, rate=SAMPLE_RATE, seed=seed) for seed in range(21)]
    train_clips, test_clips, healthy_directory = clips[:9], clips[9:], directory / "healthy"
    for index, clip in enumerate(train_clips):
        write_wav(healthy_directory / f"{index}.wav", clip, SAMPLE_RATE)
    fault_clip = simulate(fault="bearing", duration_s=60, rate=SAMPLE_RATE)

    def write_recording(name: str, parts: list[np.ndarray]) -> Path:
        return write_wav(directory / name, np.concatenate(parts), SAMPLE_RATE)

    short_path = write_recording("short.wav", test_clips[:1])
    five_minute_path = write_recording("minutes.wav", [*test_clips, fault_clip, *test_clips])
    hour_path = write_recording("hour.wav", [*test_clips * 20, fault_clip, *(test_clips * 10)[6:]])
    profile = humscope.learn(healthy_directory)
    model_directory = profile.save(directory / "profile")
    command = [
        sys.executable,
        "-m",
        "humscope",
        "learn",
        str(healthy_directory),
        "--out",
        str(model_directory),
        "--force",
    ]

    operations = [
        ("Learn 90 s", 90, lambda: humscope.learn(healthy_directory)),
        ("`humscope learn`, with start-up", 90, lambda: subprocess.run(command, check=True, capture_output=True)),
        ("Load, and check 10 s", 10, lambda: humscope.load(model_directory).check(short_path)),
        ("Check 10 s", 10, lambda: profile.check(short_path)),
        ("Check an hour", 3600, lambda: profile.check(hour_path)),
    ]
    rows = []
    for name, audio_s, operation in operations:
        elapsed_s = measure_best_time_s(operation, repeats=2)
        rows.append([name, f"{elapsed_s:.3f}", f"{audio_s / elapsed_s:,.0f}"])
    print_markdown_table(["Operation", "Seconds", "Times real time"], rows)
    memory_ratio = measure_peak_bytes(profile, hour_path) / measure_peak_bytes(profile, five_minute_path)
    print(f"Peak memory for an hour, relative to five minutes: {memory_ratio:.2f}")
    print(f"The hour has a fault from 40 to 41 min. {profile.check(hour_path).reason}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        run_benchmark(Path(temp_directory))
