"""Alarms of `humscope watch` on real recordings: false alarms on a healthy slider, and latency on a faulty valve."""

import os
import tempfile
import threading
from collections import defaultdict
from pathlib import Path

import numpy as np
from common import get_recordings_directory, print_markdown_table

import humscope
from humscope.core.filesystem import list_recordings
from humscope.monitor.config import MachineSettings, WatchSettings
from humscope.monitor.runner import run_monitors
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.writing import write_wav
from humscope.storage.events import EventType, MonitorEvent

RATE = 16_000
CLIP_S = 10
FOLD_COUNT = 5
SLIDER_TRAIN_CLIPS = 12
VALVE_TRAIN_CLIPS_PER_PATTERN = 10
VALVE_CLIPS_BEFORE_FAULT = 15


def read_concatenated(paths: list[Path]) -> np.ndarray:
    return np.concatenate([Recording(path, rate=RATE).read() for path in paths])


def replay_samples(samples: np.ndarray, model_directory: Path) -> list[MonitorEvent]:
    path = write_wav(model_directory.with_suffix(".wav"), samples / max(1, np.abs(samples).max()), RATE)
    events: list[MonitorEvent] = []
    settings = WatchSettings(machines=(MachineSettings(source=str(path), model=str(model_directory)),))
    run_monitors(settings, events.append, threading.Event())
    return events


def list_offsets(events: list[MonitorEvent], event_type: EventType) -> list[float]:
    return [event["offset_s"] for event in events if event["event"] == event_type]


def add_transients(samples: np.ndarray, rng: np.random.Generator, *, straddle_readings: bool) -> np.ndarray:
    """Add the loudest second of a random everyday clip to each minute, 10 dB above the machine."""
    clips, mixture = list_recordings(get_recordings_directory() / "everyday"), samples.copy()
    for minute in range(len(samples) // (60 * RATE)):
        clip = read_concatenated([clips[rng.integers(len(clips))]])
        windows = (clip[start : start + RATE] for start in range(0, len(clip) - RATE + 1, RATE // 4))
        transient = max(windows, key=np.std)
        start_s = 60 * minute + (10 * rng.integers(5) + 9.5 if straddle_readings else rng.uniform(0, 59))
        mixture[int(start_s * RATE) :][:RATE] += transient * 10**0.5 * samples.std() / transient.std()
    return mixture


def measure_false_alarms(work_directory: Path) -> None:
    """Learn from 12 healthy slider clips, and replay the others with and without transients."""
    clips = list_recordings(get_recordings_directory() / "slider")
    runs_by_condition = defaultdict(list)
    for fold in range(FOLD_COUNT):
        train_clips, rng = clips[SLIDER_TRAIN_CLIPS * fold :][:SLIDER_TRAIN_CLIPS], np.random.default_rng(fold)
        model_directory = humscope.learn(train_clips).save(work_directory / f"slider-{fold}")
        healthy_samples = read_concatenated([clip for clip in clips if clip not in train_clips])
        for condition, samples in {
            "as recorded": healthy_samples,
            "one transient per minute": add_transients(healthy_samples, rng, straddle_readings=False),
            "each transient across two readings": add_transients(healthy_samples, rng, straddle_readings=True),
        }.items():
            runs_by_condition[condition].append(replay_samples(samples, model_directory))
    rows = []
    for condition, runs in runs_by_condition.items():
        verdicts = [event["verdict"] for events in runs for event in events if event["event"] == "reading"]
        alarm_counts = [len(list_offsets(events, "alarm")) for events in runs]
        rows.append([condition, f"{verdicts.count('abnormal')} of {len(verdicts)}", alarm_counts])
    print_markdown_table(["Healthy slider", "Abnormal readings", "Alarms in each fold"], rows)


def measure_alarm_latency(work_directory: Path) -> None:
    """Learn from 10 healthy valve clips of each pattern. Replay 15 other healthy clips, 50 faulty, and the last 15."""
    clips_by_pattern = [
        sorted(get_recordings_directory().glob(f"valve/*_normal_*pat_0{pattern}.flac")) for pattern in (0, 2)
    ]
    faulty_clips, rows = sorted(get_recordings_directory().glob("valve/*_anomaly_*.flac")), []
    for fold in range(FOLD_COUNT):
        rng = np.random.default_rng(fold)
        train_clips = [
            clip for clips in clips_by_pattern for clip in np.roll(clips, -5 * fold)[:VALVE_TRAIN_CLIPS_PER_PATTERN]
        ]
        model_directory = humscope.learn(train_clips).save(work_directory / f"valve-{fold}")
        test_clips = rng.permutation([clip for clips in clips_by_pattern for clip in clips if clip not in train_clips])
        leading_clips, trailing_clips = np.split(test_clips, [VALVE_CLIPS_BEFORE_FAULT])
        for skipped_s in (0, 5):
            samples = read_concatenated([*leading_clips, *rng.permutation(faulty_clips), *trailing_clips])
            events = replay_samples(samples[skipped_s * RATE :], model_directory)
            fault_start_s = CLIP_S * len(leading_clips) - skipped_s
            fault_end_s = fault_start_s + CLIP_S * len(faulty_clips)
            alarm_delays_s = [round(offset_s - fault_start_s) for offset_s in list_offsets(events, "alarm")]
            clear_delays_s = [round(offset_s - fault_end_s) for offset_s in list_offsets(events, "clear")]
            rows.append([fold + 1, "mid-reading" if skipped_s else "between readings", alarm_delays_s, clear_delays_s])
    print_markdown_table(["Valve, fold", "Fault onset", "Alarm latency (s)", "Clear latency (s)"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        os.environ["HUMSCOPE_HOME"] = temp_directory
        measure_false_alarms(Path(temp_directory))
        measure_alarm_latency(Path(temp_directory))
