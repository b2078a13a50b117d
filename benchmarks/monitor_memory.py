"""Resident memory of `humscope watch` over a long replay, with an alarm every 15 minutes.

The argument is the duration in hours (default 24). Each hour needs 60 MB of temporary space.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import av
import numpy as np
import psutil
from common import print_markdown_table

import humscope
from humscope.preprocessing.simulator import simulate

RATE = 16_000
CLIP_S = 10
# Each cycle of 15 minutes has one faulty minute.
CLIPS_PER_CYCLE = 90
FAULTY_CLIP_INDEXES = range(30, 36)
AUDIO_BUDGET_MB = 50
#: Memory is not sampled in the last seconds of the replay, because the process may already be exiting.
UNSAMPLED_TAIL_S = 300


def write_replay(path: Path, duration_s: float) -> None:
    clips = [simulate("spin", fault, duration_s=CLIP_S, rate=RATE, seed=99) for fault in (None, "bearing")]
    with av.open(path, "w") as container:
        stream = container.add_stream("pcm_mulaw", RATE, layout="mono")
        for index in range(round(duration_s / CLIP_S)):
            samples = (clips[index % CLIPS_PER_CYCLE in FAULTY_CLIP_INDEXES] * 32768).astype(np.int16)
            frame = av.AudioFrame.from_ndarray(samples[np.newaxis], "s16", "mono")
            frame.sample_rate = RATE
            container.mux(stream.encode(frame))


def main(work_directory: Path, hours: float) -> None:
    replay_path, codec_clip_path = work_directory / "replay.wav", work_directory / "healthy.wav"
    write_replay(replay_path, hours * 3600)
    write_replay(codec_clip_path, CLIP_S)  # So that the profile's baseline includes the mu-law quantization noise.
    healthy_clips = [simulate("spin", duration_s=CLIP_S, rate=RATE, seed=seed) for seed in range(12)]
    model_directory = humscope.learn([*healthy_clips, codec_clip_path], sample_rate=RATE).save(work_directory / "model")
    options = ["--model", model_directory, "--json", "--sound-budget-mb", str(AUDIO_BUDGET_MB)]
    command = [sys.executable, "-m", "humscope", "watch", replay_path, *options]
    environment = os.environ | {"HUMSCOPE_HOME": str(work_directory)}
    rss_bytes_by_hour, alarm_count = defaultdict(list), 0
    with psutil.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        for event in map(json.loads, process.stdout):
            alarm_count += event["event"] == "alarm"
            if event["offset_s"] < hours * 3600 - UNSAMPLED_TAIL_S:
                rss_bytes_by_hour[event["offset_s"] // 3600].append(process.memory_info().rss)
    peaks_mb = [max(rss_bytes) / 1e6 for rss_bytes in rss_bytes_by_hour.values()]
    audio_mb = sum(path.stat().st_size for path in (work_directory / "alarms").rglob("*.wav")) / 1e6
    row = {
        "Hours": hours,
        "Alarms": alarm_count,
        "Peak in the first hour": f"{peaks_mb[0]:.1f} MB",
        "Peak in the last hour": f"{peaks_mb[-1]:.1f} MB",
        "Maximum / first": f"{max(peaks_mb) / peaks_mb[0]:.3f}",
        f"Alarm audio, of {AUDIO_BUDGET_MB} MB": f"{audio_mb:.1f} MB",
    }
    print_markdown_table(list(row), [list(row.values())])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        main(Path(temp_directory), float(sys.argv[1]) if sys.argv[1:] else 24)
