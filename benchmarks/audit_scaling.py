"""The audit's CPU time and memory on up to 10,000 simulated clips, and its recall of injected shared audio."""

import resource
import tempfile
from pathlib import Path

import numpy as np
import psutil
import soxr
from common import print_markdown_table

from humscope.core.clip import Clip
from humscope.evaluation.audit.checks import audit_clips
from humscope.preprocessing.augmentation import apply_codec
from humscope.preprocessing.simulator import simulate
from humscope.preprocessing.writing import write_wav

RATE, DUPLICATE_RATE = 8000, 16_000
CLIP_S = 2
CLIP_COUNTS = (1000, 2500, 10_000)
CLIPS_PER_RECORDING = 25
#: In each period of clips, the one at the first index duplicates its predecessor, and the other overlaps it.
INJECTION_PERIOD, DUPLICATE_INDEX, OVERLAP_INDEX = 125, 10, 20
#: Just over 0.5 s, so that the offset is not a multiple of the landmark hop.
OVERLAP_SAMPLES = RATE // 2 + 37


def write_clips(directory: Path, clip_count: int) -> tuple[list[Clip], set[tuple[int, int]]]:
    """Write consecutive segments of recordings of one machine, which is the hardest case.

    Returns:
        The clips, and the index pairs of those that share audio.
    """
    clips, injected_pairs, clip_samples = [], set(), CLIP_S * RATE
    for index in range(clip_count):
        recording_index, segment_index = divmod(index, CLIPS_PER_RECORDING)
        fault = "bearing" if recording_index % 2 else None
        if segment_index == 0:
            duration_s = CLIPS_PER_RECORDING * CLIP_S
            recording = simulate("spin", fault, duration_s=duration_s, rate=RATE, seed=recording_index)
        start, rate = segment_index * clip_samples, RATE
        samples = recording[start : start + clip_samples]
        if index % INJECTION_PERIOD == DUPLICATE_INDEX:
            decoded = apply_codec(recording[start - clip_samples : start], RATE, codec="mp3")
            samples, rate = soxr.resample(decoded, RATE, DUPLICATE_RATE), DUPLICATE_RATE
            injected_pairs.add((index - 1, index))
        elif index % INJECTION_PERIOD == OVERLAP_INDEX:
            samples = recording[start - OVERLAP_SAMPLES :][:clip_samples]
            injected_pairs.add((index - 1, index))
        path = write_wav(directory / f"{index}.wav", samples, rate)
        clips.append(Clip(path, fault or "healthy", "faulty" if fault else "healthy"))
    return clips, injected_pairs


def get_cpu_time_s() -> float:
    """Return the CPU time of this process and its workers, which persist between audits."""
    return sum(sum(process.cpu_times()[:2]) for process in [psutil.Process(), *psutil.Process().children()])


def main() -> None:
    with tempfile.TemporaryDirectory() as temp_directory:
        clips, injected_pairs = write_clips(Path(temp_directory), max(CLIP_COUNTS))
        audit_clips(clips[: min(CLIP_COUNTS)])  # Starts the workers.
        rows, cpu_times_s = [], []
        for clip_count in CLIP_COUNTS:
            start_s = get_cpu_time_s()
            actual = {(link.first, link.second) for link in audit_clips(clips[:clip_count]).links}
            cpu_times_s.append(get_cpu_time_s() - start_s)
            expected = {pair for pair in injected_pairs if pair[1] < clip_count}
            relative_time = cpu_times_s[-1] / clip_count / (cpu_times_s[0] / CLIP_COUNTS[0])
            peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
            recall, false_count = f"{len(actual & expected)} of {len(expected)}", len(actual - expected)
            rows.append([clip_count, f"{cpu_times_s[-1]:.1f}", f"{relative_time:.2f}", peak_mb, recall, false_count])
    header = ["Clips", "CPU seconds", "Time per clip, relative", "Peak MB", "Injected pairs found", "False links"]
    print_markdown_table(header, rows)
    print(f"Time grows as clips ** {np.polyfit(np.log(CLIP_COUNTS), np.log(cpu_times_s), 1)[0]:.2f}")


if __name__ == "__main__":
    main()
