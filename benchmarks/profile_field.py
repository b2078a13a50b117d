"""Profiles on the field sets: other machines, rooms, microphones and speeds, beside generic scorers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import harmonic_mean

import numpy as np
import soxr
from autoencoder import fit_autoencoder
from common import print_markdown_table
from profile_accuracy import UNSCORED_SCORE, evaluate_folds, format_mean_auc, format_verdict_rate
from profile_folds import (
    create_parser,
    generate_mimii_folds,
    generate_valve_folds,
    get_data_directory,
    list_compressor_files,
)
from profile_peers import fit_nearest_mean_log_mel, fit_rank_pooled_gaussian, fit_sub_band_neighbors
from scipy.signal import fftconvolve
from sklearn.metrics import roc_auc_score

import humscope
from humscope.core.results import Result
from humscope.kinds.evidence import DEFAULT_FALSE_ALARMS
from humscope.preprocessing.audio import Recording

RATE = 16_000
SECTIONS = (("2022/bearing", "00"), ("2022/bearing", "01"), ("2023/fan", "00"))
PEERS = {
    "nearest mean log-mel": fit_nearest_mean_log_mel,
    "rank-pooled Gaussian": fit_rank_pooled_gaussian,
    "sub-band neighbors": fit_sub_band_neighbors,
}
MIMII_TRAIN_CLIPS, DRONE_TRAIN_CLIPS, TAUGHT_CLIPS = 8, 6, 5
RESPONSES_PER_CLIP = 3
FASTER_ROW = "MIMII, 3 to 10% faster (simulated)"


def read_clips(files: Sequence[Path]) -> list[np.ndarray]:
    return [Recording(file, rate=RATE).read() for file in files]


def format_rate(results: Sequence[Result], verdict: str = "abnormal") -> str:
    count = sum(result.verdict == verdict for result in results)
    return f"{count / len(results):.1%} ({count} of {len(results)})"


def print_dcase_tables(directory: Path, *, with_autoencoder: bool) -> None:
    """Learn each section from its own training clips. The official score is over source AUC, target AUC and pAUC."""
    peers = PEERS | ({"DCASE autoencoder": fit_autoencoder} if with_autoencoder else {})
    aucs, official_terms, rows = defaultdict(list), defaultdict(list), []
    for machine, section in SECTIONS:
        train_files, test_files = (
            sorted(directory.glob(f"dcase/{machine}/{split}/section_{section}_*")) for split in ("train", "test")
        )
        is_faulty, is_source = (np.array([tag in file.name for file in test_files]) for tag in ("anomaly", "source"))
        profile, train_clips, test_clips = humscope.learn(train_files), read_clips(train_files), read_clips(test_files)
        results = np.array([profile.check(file) for file in test_files])
        scores_by_name = {"profile": [UNSCORED_SCORE if result.score is None else result.score for result in results]}
        scores_by_name |= {name: list(map(fit(train_clips, RATE), test_clips)) for name, fit in peers.items()}
        for name, scores in scores_by_name.items():
            aucs[name].append(100 * roc_auc_score(is_faulty, scores))
            official_terms[name] += [
                *(
                    roc_auc_score(is_faulty[mask], np.array(scores)[mask])
                    for mask in (is_faulty | is_source, is_faulty | ~is_source)
                ),
                roc_auc_score(is_faulty, scores, max_fpr=0.1),
            ]
        masks = (~is_faulty & is_source, ~is_faulty, is_faulty)
        rows.append([f"{machine} {section}", *(format_rate(results[mask]) for mask in masks)])
    print_markdown_table(
        ["DCASE", "Mean AUC", "By section", "Official score"],
        [
            [
                name,
                f"{np.mean(values):.1f}",
                np.round(values).astype(int).tolist(),
                f"{100 * harmonic_mean(official_terms[name]):.1f}",
            ]
            for name, values in aucs.items()
        ],
    )
    print_markdown_table(["Section", "Healthy source clips flagged", "All healthy flagged", "Faults caught"], rows)


def print_tuning_set_table(directory: Path, mimii_ids: Sequence[str]) -> None:
    """Repeat two rows of profile_accuracy.py, with the sub-band neighbors as a further reference."""
    rows = []
    for name, folds in (
        ("MIMII", generate_mimii_folds(directory, mimii_ids)),
        ("Valve", generate_valve_folds(directory)),
    ):
        machines = list(evaluate_folds(folds, PEERS, DEFAULT_FALSE_ALARMS).values())
        aucs = (format_mean_auc(machines, method) for method in ("Profile", *PEERS))
        rows.append(
            [name, *aucs, *(format_verdict_rate(machines, "abnormal", is_faulty=flag) for flag in (False, True))]
        )
    print_markdown_table(
        ["Set", *(f"AUC: {name}" for name in ("profile", *PEERS)), "Healthy flagged", "Faults caught"], rows
    )


def generate_same_condition_rows(directory: Path) -> Iterator[list[str]]:
    files = sorted(directory.glob("washer-cycle/*.flac"))
    profile = humscope.learn(files[::8])
    results = [profile.check(file) for index, file in enumerate(files) if index % 8]
    yield ["Washer cycle, every eighth clip learned", format_rate(results), format_rate(results, "normal"), ""]
    healthy, faulty = [], []
    for pattern in sorted(directory.glob("drone/*/")):
        files = sorted(pattern.glob("normal/*"))
        profile = humscope.learn(files[:DRONE_TRAIN_CLIPS])
        healthy += map(profile.check, files[DRONE_TRAIN_CLIPS:])
        faulty += map(profile.check, pattern.glob("abnormal/*"))
    yield [
        "Drone, six flights of each pattern",
        format_rate(healthy),
        format_rate(healthy, "normal"),
        format_rate(faulty),
    ]


def generate_changed_condition_rows(directory: Path) -> Iterator[list[str]]:
    """Check MIMII's clips through measured impulse responses at the same level, and at a simulated higher speed."""
    rng = np.random.default_rng(0)
    responses = {
        name: read_clips(sorted(directory.glob(f"impulse-responses/{name}/*.flac")))
        for name in ("rooms", "microphones")
    }
    healthy, faulty = defaultdict(list), defaultdict(list)
    for machine in sorted(directory.glob("mimii/*/id_*")):
        healthy_files = sorted(machine.glob("normal/*"))
        profile = humscope.learn(healthy_files[:MIMII_TRAIN_CLIPS])
        for results, files in (
            (healthy, healthy_files[MIMII_TRAIN_CLIPS:]),
            (faulty, sorted(machine.glob("abnormal/*"))),
        ):
            for clip in read_clips(files):
                for name, impulse_responses in responses.items():
                    for index in rng.choice(len(impulse_responses), RESPONSES_PER_CLIP, replace=False):
                        filtered = fftconvolve(clip, impulse_responses[index])[: len(clip)]
                        results[f"MIMII through {name}"].append(
                            profile.check(filtered * clip.std() / filtered.std(), RATE)
                        )
                faster = soxr.resample(clip, RATE * rng.uniform(1.03, 1.1), RATE)
                results[FASTER_ROW].append(profile.check(faster, RATE))
    for name, results in healthy.items():
        yield [name, format_rate(results), format_rate(results, "normal"), format_rate(faulty[name])]
    speed_count = sum("faster than" in result.reason for result in healthy[FASTER_ROW])
    yield [f"The same, with the speed change reported: {speed_count} of {len(healthy[FASTER_ROW])}", "", "", ""]
    results = []
    for motor in sorted(directory.glob("motors/Healthy/*")):
        files = sorted(motor.iterdir())
        results += map(humscope.learn(files[::2]).check, files[1:-1:2])
    yield ["Motors, between the learned speeds", format_rate(results), format_rate(results, "normal"), ""]


def print_wrong_sound_table(directory: Path) -> None:
    """Check sound that must not be normal against the profile of each MIMII machine."""
    rng, results = np.random.default_rng(0), defaultdict(list)
    clips_by_machine = {
        path: read_clips(sorted(path.glob("normal/*"))) for path in sorted(directory.glob("mimii/*/id_*"))
    }
    for machine, clips in clips_by_machine.items():
        profile = humscope.learn(clips[:MIMII_TRAIN_CLIPS], sample_rate=RATE)
        for clip in clips[MIMII_TRAIN_CLIPS:] * RESPONSES_PER_CLIP:
            whistle = np.sqrt(2) * np.sin(2 * np.pi * rng.uniform(300, 7000) * np.arange(len(clip)) / RATE)
            results["A whistle as loud as the machine (simulated)"].append(
                profile.check(clip + clip.std() * whistle, RATE)
            )
            results["White noise (simulated)"].append(profile.check(clip.std() * rng.standard_normal(len(clip)), RATE))
        other_clips = (other[-1] for path, other in clips_by_machine.items() if path != machine)
        results["Another machine"] += (profile.check(clip, RATE) for clip in other_clips)
    print_markdown_table(
        ["Sound", "Called normal"], [[name, format_rate(values, "normal")] for name, values in results.items()]
    )


def print_naming_table(directory: Path) -> None:
    """Teach the first clips of the compressor's faults, and name clips from later in the same recordings."""
    healthy_files, files_by_fault = list_compressor_files(directory)
    rows = []
    for taught_faults in (list(files_by_fault), ["Bearing", "LIV"]):
        profile = humscope.learn(healthy_files[:30])
        for fault in taught_faults:
            profile.teach(fault, files_by_fault[fault][:TAUGHT_CLIPS])
        labels = {
            fault: [profile.check(file).label for file in directory.glob(f"compressor-later/{fault}/*")]
            for fault in files_by_fault
        }
        accuracy = np.mean([label == fault for fault in taught_faults for label in labels[fault]])
        named = {fault: np.mean(list(map(bool, labels[fault]))) for fault in labels if fault not in taught_faults}
        worst_text = f"{max(named, key=named.get)}: {max(named.values()):.0%}" if named else ""
        rows.append([len(taught_faults), f"{accuracy:.1%}", worst_text])
    print_markdown_table(["Faults taught", "Correct label", "The untaught fault that gets a label most often"], rows)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--autoencoder", action="store_true", help="also train the DCASE baseline, which is slow")
    options = parser.parse_args()
    data_directory = get_data_directory(options)
    print_dcase_tables(data_directory, with_autoencoder=options.autoencoder)
    print_tuning_set_table(data_directory, options.ids)
    print_markdown_table(
        ["Set", "Healthy flagged", "Healthy called normal", "Faults caught"],
        [*generate_same_condition_rows(data_directory), *generate_changed_condition_rows(data_directory)],
    )
    print_wrong_sound_table(data_directory)
    print_naming_table(data_directory)
