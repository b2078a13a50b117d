"""Measures how accurately a profile labels faults from a few clips each, and rejects an unknown fault."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import get_args

import numpy as np
import profile_folds as protocols
from common import print_markdown_table
from profile_peers import compute_mean_log_mel

import humscope
from humscope.preprocessing.profile_features import SAMPLE_RATE
from humscope.preprocessing.simulator import Fault, simulate

# Each class is one session of 60 clips in which the machine drifts, so the choice of the five taught clips matters.
TAUGHT_INDICES_BY_STRATEGY = {
    "Random (2 draws)": [np.random.default_rng(seed).permutation(60)[:5] for seed in range(2)],
    "Every twelfth": [np.arange(0, 60, 12)],
    "Five consecutive, from the middle": [np.arange(28, 33)],
    "The first five": [np.arange(5)],
    "The last five": [np.arange(55, 60)],
}


def report_compressor_accuracy(directory: Path) -> None:
    """Print the accuracy for each teaching strategy. The profile reads the files, whose 8 kHz rate limits its band."""
    healthy_files, files_by_fault = protocols.list_compressor_files(directory)
    spectra_by_fault = {
        fault: np.stack([compute_mean_log_mel(clip, SAMPLE_RATE) for clip in protocols.read_clips(tuple(files))])
        for fault, files in files_by_fault.items()
    }
    rows = []
    for strategy, draws in TAUGHT_INDICES_BY_STRATEGY.items() if healthy_files else ():
        peer_correct, label_correct, top_correct, clip_ids = [], [], [], []
        is_rejected, unknown_files = [], []
        for taught_indices in draws:
            profile = humscope.learn(healthy_files[:30])
            taught_files = {
                fault: [files[index] for index in taught_indices] for fault, files in files_by_fault.items()
            }
            revisions = {fault: profile.teach(fault, files) for fault, files in taught_files.items()}
            centroids = np.stack([spectra[taught_indices].mean(axis=0) for spectra in spectra_by_fault.values()])
            for fault_index, (fault, files) in enumerate(files_by_fault.items()):
                for index in np.setdiff1d(np.arange(len(files)), taught_indices):
                    result = profile.check(files[index])
                    probabilities = result.probabilities or {}
                    top_fault = max(files_by_fault, key=probabilities.__getitem__) if probabilities else None
                    distances = np.linalg.norm(centroids - spectra_by_fault[fault][index], axis=1)
                    peer_correct.append(distances.argmin() == fault_index)
                    label_correct.append(result.label == fault)
                    top_correct.append(top_fault == fault)
                    clip_ids.append((fault, index))
            for fault, files in files_by_fault.items():
                profile.undo(revisions[fault])
                results = map(profile.check, files)
                is_rejected += [result.verdict == "abnormal" and not result.label for result in results]
                unknown_files += files
                profile.teach(fault, taught_files[fault])
        cells = [protocols.format_proportion(column, clip_ids) for column in (peer_correct, label_correct, top_correct)]
        rows.append([strategy, *cells, protocols.format_proportion(is_rejected, unknown_files)])
    header = ["Clips taught", "Nearest mean log-mel", "Correct label", "Correct top fault", "Untaught: no label"]
    print_markdown_table(header, rows)


def add_simulated_fault(clip: np.ndarray, fault: Fault, seed: int) -> np.ndarray:
    """Return `clip` plus the sound of a simulated fault at the same level."""
    faulty, healthy = (
        simulate("spin", name, duration_s=len(clip) / SAMPLE_RATE, rate=SAMPLE_RATE, seed=seed)
        for name in (fault, None)
    )
    return clip + (faulty - healthy) * clip.std() / (faulty - healthy).std()


def report_accuracy_in_noise(folds: Iterable[protocols.ProfileFold]) -> None:
    """Teach each machine's first three faulty clips as one fault, and print the results on its other test clips.

    The healthy test clips are checked a second time with each simulated fault, which must get no label.
    """
    is_labeled, is_false_alarm, is_mislabeled = defaultdict(list), defaultdict(list), defaultdict(list)
    for fold in (fold for fold in folds if fold.index == 0):
        data_set = "mimii" if "id_" in fold.machine else fold.machine
        profile = fold.learn_profile()
        taught_indices = range(fold.healthy_count, fold.healthy_count + 3)
        profile.teach("fault", [fold.clips[index] for index in taught_indices], sample_rate=SAMPLE_RATE)
        for index in (index for index in fold.test_indices if index not in taught_indices):
            result = profile.check(fold.clips[index], SAMPLE_RATE)
            if not fold.is_faulty(index):
                is_false_alarm[data_set].append(result.verdict == "abnormal")
                is_mislabeled[data_set] += [
                    bool(profile.check(add_simulated_fault(fold.clips[index], fault, index), SAMPLE_RATE).label)
                    for fault in get_args(Fault.__value__)
                ]
            elif result.verdict == "abnormal":
                is_labeled[data_set].append(bool(result.label))
    rows = []
    for data_set, false_alarms in is_false_alarm.items():
        columns = is_labeled[data_set], false_alarms, is_mislabeled[data_set]
        rows.append([data_set, *(protocols.format_proportion(column, range(len(column))) for column in columns)])
    header = ["Data", "Labeled, of the faulty clips caught", "Healthy flagged", "Simulated untaught fault labeled"]
    print_markdown_table(header, rows)


def main() -> None:
    options = protocols.create_parser(__doc__).parse_args()
    directory = protocols.get_data_directory(options)
    mimii_folds = protocols.generate_mimii_folds(directory, options.ids)
    report_accuracy_in_noise(chain(mimii_folds, protocols.generate_valve_folds(directory)))
    report_compressor_accuracy(directory)


if __name__ == "__main__":
    main()
