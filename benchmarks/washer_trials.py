"""The evaluation protocol of washer models: each trial's training clips and held-out test cases."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.signal import butter, sosfilt

from humscope.core.clip import Clip
from humscope.core.filesystem import find_files
from humscope.evaluation.audit.checks import audit_for_training
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.augmentation import mix_at_snr, sample_segment
from humscope.training.datasets import read_dataset
from humscope.training.splits import Split, remove_overlap

RATE = 22_050
FOLD_COUNT = 4
FAULT_GROUPS = ("abnormal-spin-a", "abnormal-spin-b", "abnormal-wash-a", "abnormal-wash-b")
SIMULATED_FAULTS = ("thump", "buzz", "grinding")
#: A machine clip can share samples with the third clip after it. A class of ten background clips allows a gap of one.
_MACHINE_GAP_CLIPS, _BACKGROUND_GAP_CLIPS = 3, 1


@dataclass(frozen=True)
class Case:
    """One test input.

    Attributes:
        test: The name of the test that it belongs to.
        group: The sampling unit of the confidence interval.
        noise_path: A background recording that is mixed in at `snr_db`.
        fault: The argument of `simulate_fault` for a sound that is mixed in at `snr_db`.
    """

    test: str
    clip: Clip
    group: str
    noise_path: Path | None = None
    snr_db: float = 0.0
    fault: str | None = None

    def read_samples(self) -> np.ndarray:
        """Return the audio (samples,) at `RATE`."""
        samples = Recording(self.clip.path, rate=RATE).read()
        if self.fault:
            noise = simulate_fault(self.fault, len(samples), np.random.default_rng(list(self.clip.path.name.encode())))
        elif self.noise_path:
            noise = sample_segment(Recording(self.noise_path, rate=RATE).read(), len(samples), np.random.default_rng(0))
        else:
            return samples
        mixture = mix_at_snr(samples, noise, self.snr_db)
        return mixture / max(2 * np.abs(mixture).max(), 1)


@dataclass(frozen=True)
class Trial:
    """The training inputs of one model, as `train_clips` takes them, and its test cases."""

    train: list[Clip]
    also_healthy: list[Path]
    not_machine: list[Path]
    cases: list[Case]


def simulate_fault(fault: str, length: int, rng: np.random.Generator) -> np.ndarray:
    """Return `length` samples of one of `SIMULATED_FAULTS`. No code is shared with the faults that train the gate."""
    times_s = np.arange(length) / RATE
    if fault == "thump":
        ages_s = times_s % (1 / rng.uniform(1.5, 4))
        return np.exp(-ages_s / rng.uniform(0.02, 0.06)) * np.sin(2 * np.pi * rng.uniform(60, 160) * ages_s)
    if fault == "buzz":
        phase = 2 * np.pi * rng.choice([100, 120]) * times_s
        return sum(np.sin(order * phase) / order for order in range(1, 30))
    low_hz = rng.uniform(700, 2500)
    noise = sosfilt(butter(4, [low_hz, 2 * low_hz], "bandpass", fs=RATE, output="sos"), rng.standard_normal(length))
    return noise * (1 + 0.7 * np.sin(2 * np.pi * rng.uniform(4, 15) * times_s))


def build_trials(data_directory: Path) -> list[Trial]:
    """Return four trials that hold out consecutive clips of every class, then four that each hold out a fault."""
    clips = audit_for_training(read_dataset(data_directory / "washers"))
    return [
        *(_build_runs_trial(data_directory, clips, fold) for fold in range(FOLD_COUNT)),
        *(_build_fault_trial(data_directory, clips, group, fold) for fold, group in enumerate(FAULT_GROUPS)),
    ]


def _build_runs_trial(data_directory: Path, clips: Sequence[Clip], fold: int) -> Trial:
    train, test = _hold_out_runs(clips, fold)
    cases = [Case("background", clip, str(clip.path)) for clip in test if clip.role == "background"]
    machine_clips = [clip for clip in test if clip.role != "background"]
    cases += [Case("runs", clip, f"{clip.full_label} {fold}") for clip in machine_clips]
    for snr_db in (10, 0):
        cases += _build_noisy_cases(f"runs {snr_db} dB", machine_clips, test, snr_db, fold)

    home_paths = _group_files(data_directory / "home-washers", lambda path: path.name.split("-")[1])
    everyday_paths = _group_files(data_directory / "everyday", lambda path: path.parent.name)
    for test_name, paths_by_group in (("home", home_paths), ("everyday", everyday_paths)):
        for group in list(paths_by_group)[fold::FOLD_COUNT]:
            cases += [Case(test_name, Clip(path, group, None), group) for path in paths_by_group.pop(group)]
    home_cases = [case for case in cases if case.test == "home"]
    cases += [replace(case, test=f"home {fault}", fault=fault) for fault in SIMULATED_FAULTS for case in home_cases]
    cycle_paths = list(find_files([data_directory / "washer-cycle"]))[fold::FOLD_COUNT]
    cases += [Case("cycle", Clip(path, "cycle", None), str(path)) for path in cycle_paths]
    motor_paths = list(find_files([data_directory / "motors"]))[fold::FOLD_COUNT]
    cases += [Case("motors", Clip(path, "motor", None), str(path.parent)) for path in motor_paths]
    also_healthy = [path for paths in home_paths.values() for path in paths]
    not_machine = [path for paths in everyday_paths.values() for path in paths]
    return Trial(train, also_healthy, not_machine + _list_factory_clips(data_directory), cases)


def _build_fault_trial(data_directory: Path, clips: Sequence[Clip], group: str, fold: int) -> Trial:
    backgrounds = [clip for clip in clips if clip.group == "normal-background"]
    train_backgrounds, test_backgrounds = _hold_out_runs(backgrounds, fold)
    test = [clip for clip in clips if clip.group == group]
    train, _ = remove_overlap([clip for clip in clips if clip.group not in (group, "normal-background")], test)
    cases = [Case("new fault", clip, group) for clip in test]
    cases += _build_noisy_cases("new fault 10 dB", test, test_backgrounds, 10, None)
    not_machine = [data_directory / "everyday", *_list_factory_clips(data_directory)]
    return Trial(train + train_backgrounds, [data_directory / "home-washers"], not_machine, cases)


def _list_factory_clips(data_directory: Path) -> list[Path]:
    """Return three clips of each MIMII machine, as the bundled model uses."""
    return sorted(data_directory.glob("mimii/*/*/normal/0000000[012].flac"))


def _hold_out_runs(clips: Sequence[Clip], fold: int) -> Split:
    train, test = [], []
    for label in dict.fromkeys(clip.full_label for clip in clips):
        members = [clip for clip in clips if clip.full_label == label]
        start, end = (len(members) * boundary // FOLD_COUNT for boundary in (fold, fold + 1))
        gap = _BACKGROUND_GAP_CLIPS if members[0].role == "background" else _MACHINE_GAP_CLIPS
        train += members[: max(start - gap, 0)] + members[end + gap :]
        test += members[start:end]
    return remove_overlap(train, test)


def _build_noisy_cases(
    test_name: str, machine_clips: Sequence[Clip], noise_clips: Sequence[Clip], snr_db: float, fold: int | None
) -> Iterator[Case]:
    """Mix each machine clip with a background of the other Stage-1 class."""
    for index, clip in enumerate(machine_clips):
        paths = [noise.path for noise in noise_clips if noise.role == "background" and noise.parent != clip.parent]
        group = str(clip.group) if fold is None else f"{clip.full_label} {fold}"
        yield Case(test_name, clip, group, paths[index % len(paths)], snr_db)


def _group_files(directory: Path, get_group: Callable[[Path], str]) -> dict[str, list[Path]]:
    paths_by_group = defaultdict(list)
    for path in find_files([directory]):
        paths_by_group[get_group(path)].append(path)
    return paths_by_group
