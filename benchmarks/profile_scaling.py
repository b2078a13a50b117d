"""Times `humscope check` of simulated sound with the largest profile, relative to one of nine clips."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from common import measure_best_time_s, print_markdown_table

import humscope
from humscope.kinds.profile.segments import MAX_SEGMENTS
from humscope.preprocessing.profile_features import SAMPLE_RATE
from humscope.preprocessing.simulator import simulate
from humscope.preprocessing.writing import write_wav

CLIPS_PER_CALL = 120


def save_profile(directory: Path, clip_count: int) -> Path:
    profile = None
    for start in range(0, clip_count, CLIPS_PER_CALL):
        seeds = range(start, min(start + CLIPS_PER_CALL, clip_count))
        clips = [simulate(duration_s=10, rate=SAMPLE_RATE, seed=seed) for seed in seeds]
        if profile:
            profile.add_healthy(clips, sample_rate=SAMPLE_RATE)
        else:
            profile = humscope.learn(clips, sample_rate=SAMPLE_RATE)
    return profile.save(directory / f"profile-{clip_count}")


def run_benchmark(directory: Path) -> None:
    """Write the profiles and the recordings to the empty `directory`, and print the measurements."""
    models = [save_profile(directory, clip_count) for clip_count in (9, MAX_SEGMENTS)]
    cases = {"One healthy clip": [(10, None)], "One faulty clip": [(10, "bearing")]}
    cases["Ten clips of 1 to 10 s"] = [(duration_s, None) for duration_s in range(1, 11)]
    rows = []
    for name, clips in cases.items():
        for duration_s, fault in clips:
            samples = simulate(fault=fault, duration_s=duration_s, rate=SAMPLE_RATE, seed=MAX_SEGMENTS + duration_s)
            write_wav(directory / name / f"{duration_s}.wav", samples, SAMPLE_RATE)
        command = [sys.executable, "-m", "humscope", "check", directory / name, "--model"]
        small_s, full_s = (
            measure_best_time_s(partial(subprocess.run, [*command, model], check=True, capture_output=True), repeats=3)
            for model in models
        )
        rows.append([name, f"{small_s:.2f}", f"{full_s:.2f}", f"{full_s / small_s:.2f}"])
    print_markdown_table(["Check", "9 segments, s", f"{MAX_SEGMENTS} segments, s", "Ratio"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        run_benchmark(Path(temp_directory))
