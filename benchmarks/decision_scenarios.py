"""Verdicts and alarms on long recordings that are assembled from real clips: brief, recurring and faint faults, stops.

A faulty clip is one that is abnormal alone. The healthy clips are all that the model was not fitted on.
"""

import argparse
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from common import get_recordings_directory, print_markdown_table

import humscope
from humscope.core.parallel import map_on_all_cores
from humscope.core.results import Result
from humscope.kinds.base import Model
from humscope.monitor.alarms import AlarmRule
from humscope.preprocessing.audio import Recording

HOUR_S, READING_S = 3600, 10
#: `--development` omits these, so that a constant can be chosen without them.
HELD_OUT_SETS = ("valve 02", "MIMII id 04", "drone")


@dataclass(frozen=True)
class MachineClips:
    """One machine. Without `train_files`, its model is the bundled one."""

    data_set: str
    name: str
    train_files: list[Path]
    healthy_files: list[Path]
    faulty_files: list[Path]


class Scenarios:
    """Assembles and scores the recordings of one machine. Each `try_` method returns whether one trial succeeded."""

    def __init__(self, machine: MachineClips, directory: Path, seed: int) -> None:
        logging.getLogger("humscope").setLevel(logging.ERROR)
        self.model: Model = humscope.learn(machine.train_files) if machine.train_files else humscope.load()
        self.rate, self.rng, self._directory = self.model.sample_rate, np.random.default_rng(seed), directory
        self.healthy_clips = self.read_clips(machine.healthy_files)
        self.faulty_clips = [clip for clip in self.read_clips(machine.faulty_files) if self.is_abnormal(clip)]
        self.healthy_rms = float(np.median([clip.std() for clip in self.healthy_clips]))

    def read_clips(self, files: list[Path]) -> list[np.ndarray]:
        return [Recording(file, rate=self.rate).read() for file in files]

    def is_abnormal(self, samples: np.ndarray) -> bool:
        return self.model.check(samples, self.rate).verdict == "abnormal"

    def join_clips(self, clips: list[np.ndarray], duration_s: float) -> np.ndarray:
        """Return `duration_s` of `clips` in shuffled rounds."""
        length, parts = round(duration_s * self.rate), []
        while sum(map(len, parts)) < length:
            parts += [clips[index] for index in self.rng.permutation(len(clips))]
        return np.concatenate(parts or [clips[0]])[:length]

    def build_healthy(self, duration_s: float) -> np.ndarray:
        """Start at a random time within a clip, so that the windows are not aligned with the clips."""
        skipped_s = self.rng.uniform(0, READING_S)
        return self.join_clips(self.healthy_clips, duration_s + skipped_s)[round(skipped_s * self.rate) :]

    def build_fault(self, duration_s: float) -> np.ndarray:
        return self.join_clips(self.faulty_clips, duration_s)

    def build_stop(self, duration_s: float) -> np.ndarray:
        """Return a factory, a room or white noise, 15 to 35 dB below the machine."""
        noise = self.join_clips(self._backgrounds[self.rng.integers(len(self._backgrounds))], duration_s)
        return noise * np.float32(self.healthy_rms / noise.std() * 10 ** -(self.rng.uniform(15, 35) / 20))

    def list_alarm_times_s(self, samples: np.ndarray) -> list[float]:
        """Return the times of the fault alarms that `humscope watch` raises with its defaults."""
        rule, times_s = AlarmRule(persist_s=40, clear_s=60, must_run=False), []
        for start_s in range(0, len(samples) // self.rate, READING_S):
            result = self.model.check(samples[start_s * self.rate :][: READING_S * self.rate], self.rate)
            times_s += [start_s + READING_S] * rule.add_reading(result, self.model.false_alarms).count(
                ("alarm", "fault")
            )
        return times_s

    def try_fault_in_an_hour(self) -> dict[str, bool]:
        start_s = self.rng.uniform(0, HOUR_S - 30)
        result = self._check_parts(
            self.build_healthy(start_s), self.build_fault(30), self.build_healthy(3570 - start_s)
        )
        is_located = any(
            abs(interval.start_s - start_s) <= 10 and abs(interval.end_s - start_s - 30) <= 10
            for interval in result.abnormal_intervals
        )
        return {"30 s in an hour: abnormal, and located within 10 s": result.verdict == "abnormal" and is_located}

    def try_brief_fault(self) -> dict[str, bool]:
        start_s, fault_s = self.rng.uniform(0, 110), self.rng.uniform(8, 10)
        healthy_tail = self.build_healthy(120 - start_s - fault_s)
        result = self._check_parts(self.build_healthy(start_s), self.build_fault(fault_s), healthy_tail)
        return _score_brief_fault("8–10 s in 2 min", result, start_s + fault_s / 2)

    def try_fault_before_a_stop(self) -> dict[str, bool]:
        start_s = self.rng.uniform(40, 80)
        result = self._check_parts(self.build_healthy(start_s), self.build_fault(10), self.build_stop(110 - start_s))
        return _score_brief_fault("10 s before a stop", result, start_s + 5)

    def try_recurring_fault(self) -> dict[str, bool]:
        fault_s = int(self.rng.choice([10, 20, 30]))
        parts = [self.build_healthy(offset_s := self.rng.uniform(0, READING_S))]
        for _ in range(180 // fault_s):
            parts += [self.build_fault(fault_s), self.build_healthy(2 * fault_s)]
        return self._score_fault("A third of the time", np.concatenate(parts), offset_s + 180, "within 3 min")

    def try_faulty_runs(self) -> dict[str, bool]:
        stop, offset_s = self.build_stop(30), self.rng.uniform(0, READING_S)
        parts = [
            stop[: round(offset_s * self.rate)],
            *(part for _ in range(5) for part in (self.build_fault(20), stop)),
        ]
        return self._score_fault("Runs of 20 s", np.concatenate(parts), offset_s + 120 + READING_S, "by the third")

    def try_faint_fault(self) -> dict[str, bool]:
        samples = np.concatenate([self.build_healthy(60), self.join_clips(self._faint_clips, 300)])
        return {"A faint fault: one alarm, within 2 min": _is_one_alarm_by(self.list_alarm_times_s(samples), 180)}

    def try_quiet_fault(self) -> dict[str, bool]:
        result = self._check_parts(self.build_healthy(45), self.build_fault(30) * 10**-0.75, self.build_healthy(45))
        return {"30 s in 2 min, 15 dB quieter: abnormal": result.verdict == "abnormal"}

    def try_healthy_minutes(self) -> dict[str, bool]:
        return {"Healthy for 2 min: not abnormal": not self.is_abnormal(self.build_healthy(120))}

    def try_healthy_hour(self) -> dict[str, bool]:
        samples = self.build_healthy(HOUR_S)
        outcomes = self._score_healthy("A healthy hour", samples)
        sounds = self.read_clips(sorted(self._directory.glob("everyday/*/*.flac")))
        for minute in range(59):
            clip = sounds[self.rng.integers(len(sounds))]
            sound = max(
                (clip[start : start + self.rate] for start in range(0, 4 * self.rate, self.rate // 4)), key=np.std
            )
            start = round((60 * minute + self.rng.uniform(0, 59)) * self.rate)
            samples[start : start + self.rate] += sound * (10**0.5 * self.healthy_rms / sound.std())
        return outcomes | self._score_healthy("With a sound each minute", samples / max(np.abs(samples).max(), 1))

    def try_starts_and_stops(self) -> dict[str, bool]:
        """Half of the trials have a simulated start-up and run-down of 2 s, in which speed and level change."""
        stop, has_ramps, parts = self.build_stop(40), self.rng.random() < 0.5, []
        speeds = np.linspace(1, 0, 2 * self.rate * has_ramps, dtype=np.float32)
        for _ in range(6):
            source = self.build_healthy(2)
            run_down = speeds * np.interp(np.cumsum(speeds, dtype=float), np.arange(len(source)), source)
            run_down += stop[: len(run_down)]
            run = self.build_healthy(self.rng.uniform(20, 60))
            parts += [run_down[::-1], run, run_down, stop[: round(self.rng.uniform(10, 40) * self.rate)]]
        return self._score_healthy("Starts and stops", np.concatenate(parts))

    @cached_property
    def _backgrounds(self) -> list[list[np.ndarray]]:
        patterns = ("factory-noise/*.flac", "washers/01*/01-1*/*.flac")
        recorded = [self.read_clips(sorted(self._directory.glob(pattern))) for pattern in patterns]
        return [*recorded, [self.rng.standard_normal(60 * self.rate, np.float32)]]

    @cached_property
    def _faint_clips(self) -> list[np.ndarray]:
        """Mix faulty with healthy audio, in the ratio at which about half of the clips are abnormal."""
        pairs = [(self.build_fault(READING_S), self.join_clips(self.healthy_clips, READING_S)) for _ in range(16)]
        low, high = 0.0, 1.0
        for _ in range(7):
            fraction = (low + high) / 2
            clips = [fraction**0.5 * fault + (1 - fraction) ** 0.5 * healthy for fault, healthy in pairs]
            low, high = (low, fraction) if np.mean(list(map(self.is_abnormal, clips))) >= 0.5 else (fraction, high)
        return [high**0.5 * fault + (1 - high) ** 0.5 * healthy for fault, healthy in pairs]

    def _check_parts(self, *parts: np.ndarray) -> Result:
        return self.model.check(np.concatenate(parts), self.rate)

    def _score_fault(self, name: str, samples: np.ndarray, deadline_s: float, deadline_text: str) -> dict[str, bool]:
        return {
            f"{name}: abnormal": self.is_abnormal(samples),
            f"{name}: one alarm, {deadline_text}": _is_one_alarm_by(self.list_alarm_times_s(samples), deadline_s),
        }

    def _score_healthy(self, name: str, samples: np.ndarray) -> dict[str, bool]:
        return {
            f"{name}: normal": self.model.check(samples, self.rate).verdict == "normal",
            f"{name}: no alarm": not self.list_alarm_times_s(samples),
        }


#: Each trial, the number of times that it runs for one machine, and whether it needs faulty clips.
TRIALS: dict[Callable[[Scenarios], dict[str, bool]], tuple[int, bool]] = {
    Scenarios.try_fault_in_an_hour: (3, True),
    Scenarios.try_brief_fault: (10, True),
    Scenarios.try_fault_before_a_stop: (10, True),
    Scenarios.try_recurring_fault: (4, True),
    Scenarios.try_faulty_runs: (4, True),
    Scenarios.try_faint_fault: (4, True),
    Scenarios.try_quiet_fault: (4, True),
    Scenarios.try_healthy_minutes: (10, False),
    Scenarios.try_healthy_hour: (1, False),
    Scenarios.try_starts_and_stops: (4, False),
}


def _score_brief_fault(name: str, result: Result, center_s: float) -> dict[str, bool]:
    is_listed = any(interval.start_s - 5 < center_s < interval.end_s + 5 for interval in result.abnormal_intervals)
    return {
        f"{name}: abnormal": result.verdict == "abnormal",
        f"{name}: not normal, or listed": result.verdict != "normal" or is_listed,
    }


def _is_one_alarm_by(times_s: list[float], deadline_s: float) -> bool:
    return len(times_s) == 1 and times_s[0] <= deadline_s


def generate_machines(directory: Path) -> Iterator[MachineClips]:
    """Yield each machine that `directory` has. The slider's faults are MIMII's recordings of the same machine."""

    def list_files(pattern: str) -> list[Path]:
        return sorted(directory.glob(pattern))

    def split_files(data_set: str, name: str, healthy: str, faulty: str, count: int, fold: int = 0) -> MachineClips:
        files = list_files(healthy)
        train_files = files[fold * count :][:count]
        return MachineClips(data_set, name, train_files, [f for f in files if f not in train_files], list_files(faulty))

    for pattern in ("00", "02"):
        for fold in range(2):
            globs = (f"valve/*_{condition}_*_pat_{pattern}.flac" for condition in ("normal", "anomaly"))
            yield split_files(f"valve {pattern}", f"valve {pattern} {fold}", *globs, 12, fold)
    for fold in range(3):
        yield split_files("slider", f"slider {fold}", "slider/*.flac", "mimii/slider/id_00/abnormal/*", 12, 2 * fold)
    for path in list_files("mimii/*/id_*"):
        name = path.relative_to(directory).as_posix()
        data_set = "MIMII id 04" if path.name == "id_04" else "MIMII ids 00, 02"
        yield split_files(data_set, name, f"{name}/normal/*", f"{name}/abnormal/*", 7)
    for pattern in ("f8", "square"):
        yield split_files("drone", f"drone {pattern}", f"drone/{pattern}/normal/*", f"drone/{pattern}/abnormal/*", 6)
    for phase in (2, 3):  # The bundled model was not trained on the first three clips of each class.
        healthy_files, faulty_files = (list_files(f"washers/*/0{side}-{phase}*/0[123].flac") for side in (1, 0))
        yield MachineClips("washers", f"washer {phase}", [], healthy_files, faulty_files)


def run_trials(job: tuple[MachineClips, Path, int, list[str]]) -> list[tuple[str, bool]]:
    machine, directory, seed, name_filters = job
    scenarios = Scenarios(machine, directory, seed)
    return [
        outcome
        for trial, (count, needs_faults) in TRIALS.items()
        if any(text in trial.__name__ for text in name_filters) and (scenarios.faulty_clips or not needs_faults)
        for _ in range(count)
        for outcome in trial(scenarios).items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", nargs="+", default=[""], help="parts of the names of the trials to run")
    parser.add_argument("--development", action="store_true", help="leave out the held-out machines")
    parser.add_argument("--seed", type=int, default=0)
    options, directory = parser.parse_args(), get_recordings_directory()
    machines = [
        machine
        for machine in generate_machines(directory)
        if machine.healthy_files and not (options.development and machine.data_set in HELD_OUT_SETS)
    ]
    jobs = [(machine, directory, 1000 * options.seed + index, options.trials) for index, machine in enumerate(machines)]
    outcomes_by_row: dict[str, list[tuple[MachineClips, bool]]] = {}
    for machine, outcomes in zip(machines, map_on_all_cores(run_trials, jobs, "Machines"), strict=True):
        for row, has_passed in outcomes:
            outcomes_by_row.setdefault(row, []).append((machine, has_passed))
    data_sets, rows = list(dict.fromkeys(machine.data_set for machine in machines)), []
    for row, row_outcomes in outcomes_by_row.items():
        cells = [[passed for machine, passed in row_outcomes if machine.data_set == name] for name in data_sets]
        total = f"{np.mean([passed for _, passed in row_outcomes]):.0%}"
        failed_names = sorted({machine.name for machine, passed in row_outcomes if not passed})
        rows.append([row, total, *(f"{sum(cell)}/{len(cell)}" for cell in cells), ", ".join(failed_names)])
    print_markdown_table(["Recording", "All", *data_sets, "Failures"], rows)


if __name__ == "__main__":
    main()
