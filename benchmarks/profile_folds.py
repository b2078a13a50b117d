"""The evaluation protocols of the profile benchmarks. A data set that is missing from the directory is skipped."""

import argparse
import logging
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from common import get_recordings_directory

from humscope.core.filesystem import find_files
from humscope.evaluation.statistics import compute_proportion_interval
from humscope.kinds.evidence import DEFAULT_FALSE_ALARMS
from humscope.kinds.profile.model import Profile, learn
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.profile_features import SAMPLE_RATE


@dataclass(frozen=True)
class ProfileFold:
    """One split of a machine's `files`, of which the first `healthy_count` are healthy."""

    machine: str
    index: int
    files: list[Path]
    healthy_count: int
    train_indices: list[int]

    @property
    def clips(self) -> list[np.ndarray]:
        return read_clips(tuple(self.files))

    @property
    def test_indices(self) -> list[int]:
        return [index for index in range(len(self.files)) if index not in self.train_indices]

    def is_faulty(self, file_index: int) -> bool:
        """Return the true label of a file."""
        return file_index >= self.healthy_count

    def learn_profile(self, false_alarms: float = DEFAULT_FALSE_ALARMS) -> Profile:
        """Learn from the files rather than the decoded clips, so that the profile knows their sample rate."""
        return learn([self.files[index] for index in self.train_indices], false_alarms=false_alarms)


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser of the common arguments, and silence the profiles' warnings."""
    logging.getLogger("humscope").setLevel(logging.ERROR)
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("directory", nargs="?", type=Path, help="has mimii/, valve/, ...; default: HUMSCOPE_RECORDINGS")
    parser.add_argument("--ids", nargs="+", default=["*"], help="MIMII machine ids, such as 00 02")
    return parser


def get_data_directory(options: argparse.Namespace) -> Path:
    """Return the directory argument, or HUMSCOPE_RECORDINGS."""
    return options.directory or get_recordings_directory()


@lru_cache(maxsize=4)
def read_clips(files: tuple[Path, ...]) -> list[np.ndarray]:
    """Decode each file to mono samples at `SAMPLE_RATE`."""
    return [Recording(file, rate=SAMPLE_RATE).read() for file in files]


def generate_mimii_folds(directory: Path, machine_ids: Sequence[str]) -> Iterator[ProfileFold]:
    """Yield ten folds per machine, each training on nine consecutive healthy clips. `machine_ids` may be globs."""
    for machine in sorted(path for pattern in machine_ids for path in directory.glob(f"mimii/*/id_{pattern}")):
        files, healthy_count = (
            _list_files(machine / "normal", machine / "abnormal"),
            len(_list_files(machine / "normal")),
        )
        for fold_index in range(10):
            train_indices = _select_consecutive(range(healthy_count), fold_index * healthy_count // 10 + 1, 9)
            yield ProfileFold(f"{machine.parent.name} {machine.name}", fold_index, files, healthy_count, train_indices)


def generate_valve_folds(directory: Path) -> Iterator[ProfileFold]:
    """Yield five folds, each training on twenty healthy clips that are divided equally among the opening patterns."""
    healthy_files = sorted(directory.glob("valve/*_normal_*"))
    files = healthy_files + sorted(directory.glob("valve/*_anomaly_*"))
    patterns = np.array([path.stem.partition("_pat_")[2] for path in healthy_files])
    groups = [np.flatnonzero(patterns == pattern).tolist() for pattern in np.unique(patterns)]
    for fold_index in range(5 if healthy_files else 0):
        train_indices = [
            index
            for group in groups
            for index in _select_consecutive(group, fold_index * len(group) // 5, 20 // len(groups))
        ]
        yield ProfileFold("valve", fold_index, files, len(healthy_files), train_indices)


def generate_slider_folds(directory: Path) -> Iterator[ProfileFold]:
    """Yield five folds, each training on twelve consecutive clips. All clips are healthy."""
    files = _list_files(directory / "slider")
    for fold_index in range(5 if files else 0):
        train_indices = _select_consecutive(range(len(files)), fold_index * len(files) // 5, 12)
        yield ProfileFold("slider", fold_index, files, len(files), train_indices)


def list_compressor_files(directory: Path) -> tuple[list[Path], dict[str, list[Path]]]:
    """Return the healthy files, and the files of each fault."""
    files_by_class = {path.name: _list_files(path) for path in sorted(directory.glob("compressor/*/"))}
    return files_by_class.pop("Healthy", []), files_by_class


def generate_compressor_folds(directory: Path) -> Iterator[ProfileFold]:
    """Train on each half of the healthy session, which drifts; test on the other half and every fourth fault clip."""
    healthy_files, files_by_fault = list_compressor_files(directory)
    files = healthy_files + [file for fault_files in files_by_fault.values() for file in fault_files[::4]]
    for fold_index in range(2 if healthy_files else 0):
        train_indices = _select_consecutive(range(len(healthy_files)), 30 * fold_index, 30)
        yield ProfileFold("compressor", fold_index, files, len(healthy_files), train_indices)


def generate_motor_folds(directory: Path) -> Iterator[ProfileFold]:
    """Yield one fold per healthy motor, training on the other healthy motors."""
    files_by_motor = [_list_files(path) for path in sorted(directory.glob("motors/Healthy/*"))]
    motor_indices = [index for index, motor_files in enumerate(files_by_motor) for _ in motor_files]
    faulty_files = _list_files(*(path for path in sorted(directory.glob("motors/*")) if path.name != "Healthy"))
    files = [file for motor_files in files_by_motor for file in motor_files] + faulty_files
    for fold_index in range(len(files_by_motor)):
        train_indices = [index for index, motor_index in enumerate(motor_indices) if motor_index != fold_index]
        yield ProfileFold("motors", fold_index, files, len(motor_indices), train_indices)


def format_proportion(outcomes: Sequence[bool], clip_ids: Sequence[Hashable]) -> str:
    """Return the percentage of true `outcomes`, with a 95% interval that accounts for repeated `clip_ids`."""
    if not len(outcomes):
        return "–"
    low, high = compute_proportion_interval(outcomes, clip_ids)
    return f"{100 * np.mean(outcomes):.1f}% ({100 * low:.1f}–{100 * high:.1f})"


def _list_files(*paths: Path) -> list[Path]:
    return list(find_files(path for path in paths if path.exists()))


def _select_consecutive(indices: Sequence[int], start: int, count: int) -> list[int]:
    """Return `count` of `indices` from `start` on, wrapping around at the end."""
    return sorted(indices[(start + offset) % len(indices)] for offset in range(count))
