"""The two anomaly scores of an ata-mstf model, their thresholds, and the stored reference data of each machine."""

import math
import os
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TypedDict

import numpy as np

from humscope.core.clip import format_machine_name, parse_layout
from humscope.core.config import Architecture
from humscope.core.errors import Advice, UsageError
from humscope.core.filesystem import compute_sha256
from humscope.core.formatting import format_list
from humscope.storage.model_store import build_corruption_error

MACHINES_FILE = "machines.npz"

#: Keeps a floating-point error from rounding an integer rank up.
_RANK_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Machine:
    """The reference data of one machine, from its healthy audio. The field names are stored in machines.npz.

    Attributes:
        embeddings: The unit vectors that distances are measured to, shape (segments, embedding_size).
        spectrum_db: The median log-mel spectrum of those segments, shape (bands,).
        held_distance: The distance scores of held-out segments, which neither the network nor `embeddings` includes.
        held_probability: Their probability scores. Empty for a machine that was enrolled after training.
        source_rate: The lowest sample rate among the recordings in Hz, shape ().
        training_probability: The median probability score of the segments that the network was trained on, shape ().
            It is 1 if that is unknown.
    """

    embeddings: np.ndarray
    spectrum_db: np.ndarray
    held_distance: np.ndarray
    held_probability: np.ndarray
    source_rate: np.ndarray
    training_probability: np.ndarray = field(default_factory=lambda: np.array(1.0))


class MachineThresholds(TypedDict):
    """The threshold of each score, by machine. `probability` covers only the machines of the training set."""

    probability: dict[str, float]
    distance: dict[str, float]


def compute_negative_log_probability(cosines: np.ndarray, class_index: int, architecture: Architecture) -> float:
    """Return -ln p of one class, with its ArcFace margin applied, averaged over the windows.

    It is computed from the log odds, because p rounds to 1 for a confident clip and the scores would tie.

    Args:
        cosines: The similarity to each class center, shape (windows, classes).
        class_index: The column of the machine under test.
        architecture: Provides the ArcFace scale and margin.
    """
    cosines, margin = cosines.astype(np.float64), architecture.arcface_margin
    target_cosine = np.clip(cosines[:, class_index], -1, 1)
    angle = np.arccos(target_cosine) + margin
    margin_cosine = np.where(angle < math.pi, np.cos(angle), target_cosine - margin * math.sin(margin))
    other_logit = np.logaddexp.reduce(architecture.arcface_scale * np.delete(cosines, class_index, axis=1), axis=1)
    return float(np.logaddexp(0, other_logit - architecture.arcface_scale * margin_cosine).mean())


def compute_mean_direction(embeddings: np.ndarray) -> np.ndarray:
    """Return the mean of `embeddings`, shape (windows, embedding_size), scaled to unit length."""
    mean = embeddings.mean(axis=0)
    return mean / np.linalg.norm(mean)


def compute_nearest_distance(embedding: np.ndarray, references: np.ndarray) -> float:
    """Return the Euclidean distance, 0 to 2, from a unit vector to the nearest row of `references`."""
    return float(np.linalg.norm(references - embedding, axis=1).min())


def count_required_clips(false_alarms: float) -> int:
    """Return the fewest healthy scores that can calibrate a rate: a new score exceeds n others with p = 1 / (n + 1)."""
    return math.ceil(1 / false_alarms) - 1


def compute_threshold(healthy_scores: np.ndarray, false_alarms: float) -> float:
    """Return the lowest of `healthy_scores` that a new healthy clip exceeds with a probability up to `false_alarms`.

    Args:
        healthy_scores: Held-out scores, shape (segments,). If they are too few for the rate, the highest is returned.
        false_alarms: The false-alarm rate, between 0 and 1.
    """
    rank = math.ceil((len(healthy_scores) + 1) * (1 - false_alarms) - _RANK_TOLERANCE)
    return float(np.sort(healthy_scores)[min(rank, len(healthy_scores)) - 1])


def calibrate_thresholds(machines: Mapping[str, Machine], false_alarms: float) -> MachineThresholds:
    """Return the thresholds of `machines` for the false-alarm rate `false_alarms`.

    A trained machine with too few held-out segments for the rate uses those of all trained machines. Probability
    scores are pooled relative to each machine's `training_probability`, which differs by orders of magnitude.
    """
    held_out_counts = {name: count for name, machine in machines.items() if (count := len(machine.held_probability))}
    undersampled_names = {name for name, count in held_out_counts.items() if count < count_required_clips(false_alarms)}

    def calibrate_score(scores_by_machine: Mapping[str, np.ndarray], scales: Mapping[str, float]) -> dict[str, float]:
        pooled_ratios = np.concatenate([scores_by_machine[name] / scales[name] for name in held_out_counts])
        return {
            name: compute_threshold(
                scales[name] * pooled_ratios if name in undersampled_names else scores, false_alarms
            )
            for name, scores in scores_by_machine.items()
            if len(scores)
        }

    return {
        "probability": calibrate_score(
            {name: machine.held_probability for name, machine in machines.items()},
            {name: float(machine.training_probability) for name, machine in machines.items()},
        ),
        "distance": calibrate_score(
            {name: machine.held_distance for name, machine in machines.items()}, dict.fromkeys(machines, 1.0)
        ),
    }


def save_machines(directory: Path, machines: Mapping[str, Machine]) -> str:
    """Write machines.npz in `directory`, and return its SHA-256. label_meta.json must list the names in this order."""
    arrays = {
        f"{key}_{index}": array
        for index, machine in enumerate(machines.values())
        for key, array in vars(machine).items()
    }
    np.savez(directory / MACHINES_FILE, **arrays)
    return compute_sha256(directory / MACHINES_FILE)


def load_machines(directory: Path, names: list[str], sha256: str) -> dict[str, Machine]:
    """Read machines.npz in `directory`.

    Args:
        names: The machine names, in the order in which they were saved.
        sha256: The digest that `save_machines` returned.

    Raises:
        ModelError: If the file has another digest, is corrupt or lacks an array.
    """
    if compute_sha256(directory / MACHINES_FILE) != sha256:
        raise build_corruption_error(directory, f"{MACHINES_FILE} does not match its checksum")
    keys = [machine_field.name for machine_field in fields(Machine)]
    try:
        with np.load(directory / MACHINES_FILE) as archive:
            return {
                name: Machine(**{key: archive[f"{key}_{index}"] for key in keys if f"{key}_{index}" in archive})
                for index, name in enumerate(names)
            }
    except (TypeError, ValueError, EOFError, zipfile.BadZipFile) as error:  # TypeError: a required array is missing.
        raise build_corruption_error(directory, f"{MACHINES_FILE}: {error}") from error


def resolve_machine_name(requested_name: str, known_names: list[str]) -> str:
    """Return the one of `known_names` that `requested_name` denotes.

    Case and punctuation are ignored, so "Pump id_02" denotes "pump/id_02". So do "id_02" and "pump", if unambiguous.

    Raises:
        UsageError: If no name matches, or several do.
    """
    if requested_name in known_names:
        return requested_name
    normalized_name = _normalize_name(requested_name)
    matches = [name for name in known_names if _normalize_name(name) == normalized_name]
    matches = matches or [name for name in known_names if normalized_name in map(_normalize_name, name.split("/"))]
    if len(matches) != 1:
        choices = format_list(matches or known_names, limit=50)
        raise UsageError(
            f'The machine must be one of {choices}; got "{requested_name}". For a new machine,',
            advice=Advice.ENROLL_MACHINE,
        )
    return matches[0]


def find_machine_in_path(file: str, known_names: list[str]) -> str | None:
    """Return the machine that the path `file` names, or None.

    A published data set layout may name an unknown machine. Otherwise the parent or grandparent directory must have
    one of `known_names`.
    """
    path = Path(os.path.abspath(file))  # noqa: PTH100 - the path of a symbolic link counts, not that of its target
    if entry := parse_layout(path):
        layout_name = format_machine_name(entry.columns)
        return next(
            (name for name in known_names if _normalize_name(name) == _normalize_name(layout_name)), layout_name
        )
    return next((directory.name for directory in path.parents[:2] if directory.name in known_names), None)


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()
