"""Throughput of `humscope check DIRECTORY --out`, including start-up, and the latency of checking one clip."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from common import get_recordings_directory, measure_best_time_s, print_markdown_table

import humscope
from humscope.core.filesystem import list_recordings
from humscope.preprocessing.audio import Recording

CHECK_COMMAND = (sys.executable, "-m", "humscope", "check")
FILE_COUNT = 1200
TRAINING_CLIP_COUNT = 12
#: Clips are decoded at this rate only to measure their duration.
PROBE_RATE = 4000


def get_child_cpu_time_s() -> float:
    """Return the CPU time of all child processes that have exited."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_throughput(directory: Path, clips: list[Path], model: Path | str) -> list[str]:
    """Check `FILE_COUNT` links to `clips` in the new `directory`.

    Returns:
        Table cells: the duration of the audio, and its ratios to the wall-clock time and to the CPU time.
    """
    directory.mkdir()
    durations_s = {clip: len(Recording(clip, rate=PROBE_RATE).read()) / PROBE_RATE for clip in clips}
    audio_s = 0.0
    for index, clip in enumerate(islice(cycle(clips), FILE_COUNT)):
        (directory / f"{index}{clip.suffix}").symlink_to(clip)
        audio_s += durations_s[clip]
    command = [*CHECK_COMMAND, directory, "--model", model, "--out", directory / "results.csv"]
    start_time, start_cpu_s = time.perf_counter(), get_child_cpu_time_s()
    subprocess.run(command, check=True, capture_output=True)
    wall_s, cpu_s = time.perf_counter() - start_time, get_child_cpu_time_s() - start_cpu_s
    return [f"{audio_s / 3600:.1f} h", f"{audio_s / wall_s:,.0f}", f"{audio_s / cpu_s:,.0f}"]


def measure_command_s(*command: object) -> float:
    """Return the shortest wall-clock time of several runs of `command`."""
    return measure_best_time_s(lambda: subprocess.run(command, check=True, capture_output=True))


def main(directory: Path) -> None:
    slider_clips, washer_clips = (list_recordings(get_recordings_directory() / name) for name in ("slider", "washers"))
    profile_directory = humscope.learn(slider_clips[:TRAINING_CLIP_COUNT]).save(directory / "model")
    cases = {"profile": (slider_clips[TRAINING_CLIP_COUNT:], profile_directory), "washer": (washer_clips, "washer")}
    print_markdown_table(
        [f"Model ({os.cpu_count()} cores)", "Audio", "Times real time", "Per second of CPU time"],
        [[name, *measure_throughput(directory / name, *case)] for name, case in cases.items()],
    )
    import_s = measure_command_s(sys.executable, "-c", "import av, numpy")
    rows = []
    for name, (clips, model) in cases.items():
        latency_s = measure_command_s(*CHECK_COMMAND, clips[0], "--model", model)
        rows.append([name, f"{latency_s:.2f} s", f"{latency_s / import_s:.1f}"])
    print_markdown_table(["One clip", "Whole command", "Times `import av, numpy`"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        main(Path(temp_directory))
