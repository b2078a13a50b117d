"""Measures the detection accuracy of profiles, two reference detectors and the DCASE autoencoder."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import autoencoder
import numpy as np
import profile_folds as protocols
from common import print_markdown_table
from profile_peers import ClipScorer, fit_nearest_mean_log_mel, fit_rank_pooled_gaussian
from sklearn.metrics import roc_auc_score

from humscope.core.results import Verdict
from humscope.kinds.evidence import DEFAULT_FALSE_ALARMS
from humscope.preprocessing.profile_features import SAMPLE_RATE

type PeerFitter = Callable[[Sequence[np.ndarray], int], ClipScorer]

PEERS: dict[str, PeerFitter] = {
    "Nearest mean log-mel": fit_nearest_mean_log_mel,
    "Rank-pooled Gaussian": fit_rank_pooled_gaussian,
}
UNSCORED_SCORE = -1e9  # A clip without a score ranks lowest, so a faulty one counts as a miss.
BOOTSTRAP_COUNT = 2000


class ClipDecision(NamedTuple):
    """A profile's verdict on one test clip. `clip_id` is (machine, file index)."""

    clip_id: tuple[str, int]
    is_faulty: bool
    verdict: Verdict


@dataclass
class MachineResults:
    """Each method's AUC in each fold of one machine, in percent, and the profile's decisions in all folds."""

    aucs: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    decisions: list[ClipDecision] = field(default_factory=list)


def evaluate_folds(
    folds: Iterable[protocols.ProfileFold], peers: Mapping[str, PeerFitter], false_alarms: float
) -> dict[str, MachineResults]:
    """Fit a profile and each of `peers` on every fold, and return the results by machine name."""
    results_by_machine: dict[str, MachineResults] = defaultdict(MachineResults)
    for fold in folds:
        machine, labels = results_by_machine[fold.machine], [fold.is_faulty(index) for index in fold.test_indices]
        profile = fold.learn_profile(false_alarms)
        results = [profile.check(fold.clips[index], SAMPLE_RATE) for index in fold.test_indices]
        for index, is_faulty, result in zip(fold.test_indices, labels, results, strict=True):
            machine.decisions.append(ClipDecision((fold.machine, index), is_faulty, result.verdict))
        if any(labels):
            scores = {"Profile": [UNSCORED_SCORE if result.score is None else result.score for result in results]}
            for method, fit_peer in peers.items():
                score_clip = fit_peer([fold.clips[index] for index in fold.train_indices], SAMPLE_RATE)
                scores[method] = [score_clip(fold.clips[index]) for index in fold.test_indices]
            for method, method_scores in scores.items():
                machine.aucs[method].append(100 * roc_auc_score(labels, method_scores))
    return results_by_machine


def format_mean_auc(machines: Sequence[MachineResults], method: str) -> str:
    """Return the mean AUC with a 95% bootstrap interval over `machines`, or for one machine the range of its folds."""
    if not machines[0].aucs[method]:
        return "–"
    if len(machines) == 1:
        aucs = machines[0].aucs[method]
        return f"{np.mean(aucs):.1f} [{min(aucs):.0f}–{max(aucs):.0f}]"
    means = [np.mean(machine.aucs[method]) for machine in machines]
    resampled_means = np.random.default_rng(0).choice(means, (BOOTSTRAP_COUNT, len(means))).mean(axis=1)
    low, high = np.percentile(resampled_means, [2.5, 97.5])
    return f"{np.mean(means):.1f} ({low:.0f}–{high:.0f})"


def format_verdict_rate(machines: Sequence[MachineResults], verdict: Verdict, *, is_faulty: bool) -> str:
    """Return the percentage of the faulty or of the healthy clips that got `verdict`."""
    decisions = [decision for machine in machines for decision in machine.decisions if decision.is_faulty == is_faulty]
    outcomes = [decision.verdict == verdict for decision in decisions]
    return protocols.format_proportion(outcomes, [decision.clip_id for decision in decisions])


def main() -> None:
    parser = protocols.create_parser(__doc__)
    parser.add_argument("--autoencoder", action="store_true", help="include the autoencoder: 15 CPU-s per fold")
    parser.add_argument("--no-peers", action="store_true", help="omit the reference detectors")
    parser.add_argument("--folds", type=int, default=10, help="the maximum number of folds per machine")
    parser.add_argument("--false-alarms", type=float, default=DEFAULT_FALSE_ALARMS)
    options = parser.parse_args()
    directory = protocols.get_data_directory(options)
    peers = ({} if options.no_peers else PEERS) | (
        {"Autoencoder": autoencoder.fit_autoencoder} if options.autoencoder else {}
    )

    def evaluate_data_set(folds: Iterable[protocols.ProfileFold]) -> dict[str, MachineResults]:
        return evaluate_folds((fold for fold in folds if fold.index < options.folds), peers, options.false_alarms)

    mimii = evaluate_data_set(protocols.generate_mimii_folds(directory, options.ids))
    machines_by_row = {"mimii": list(mimii.values())} if mimii else {}
    for type_or_id in sorted({part for name in mimii for part in name.split()}):
        machines_by_row[f"mimii {type_or_id}"] = [mimii[name] for name in mimii if type_or_id in name.split()]
    for generate_folds in (
        protocols.generate_valve_folds,
        protocols.generate_slider_folds,
        protocols.generate_compressor_folds,
        protocols.generate_motor_folds,
    ):
        machines_by_row |= {name: [machine] for name, machine in evaluate_data_set(generate_folds(directory)).items()}
    methods = ["Profile", *peers]
    print_markdown_table(
        ["Data", *(f"AUC: {method}" for method in methods), "Healthy flagged", "Faulty caught", "Healthy not judged"],
        [
            [
                name,
                *(format_mean_auc(machines, method) for method in methods),
                format_verdict_rate(machines, "abnormal", is_faulty=False),
                format_verdict_rate(machines, "abnormal", is_faulty=True),
                format_verdict_rate(machines, "cannot_judge", is_faulty=False),
            ]
            for name, machines in machines_by_row.items()
        ],
    )


if __name__ == "__main__":
    main()
