"""The metrics and submission files of task 2 of the DCASE challenge."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean, harmonic_mean

import numpy as np

from humscope.core.clip import get_machine_name
from humscope.core.errors import DataError
from humscope.core.filesystem import get_natural_sort_key, write_atomically
from humscope.evaluation.predictions import Prediction
from humscope.evaluation.schemas import DcaseAucs, DcaseMachineMetrics, DcaseMetrics, DcaseSummary
from humscope.evaluation.statistics import compute_auc

#: The challenge's limit on the false positive rate of the partial AUC.
_PAUC_MAX_FPR = 0.1


def compute_dcase_metrics(predictions: Iterable[Prediction]) -> DcaseMetrics | None:
    """Return the AUCs by machine, by type and on average. None unless a machine has healthy and faulty clips."""
    running = _group_by_machine(prediction for prediction in predictions if prediction.is_running)
    predictions_by_machine = {
        name: members for name, members in running.items() if len({prediction.clip.role for prediction in members}) == 2
    }
    if not predictions_by_machine:
        return None
    machines = {name: _compute_machine_metrics(members) for name, members in predictions_by_machine.items()}
    types: dict[str, DcaseSummary] = {}
    for machine_type, names in group_machines_by_type(machines).items():
        pooled = [prediction for name in names for prediction in predictions_by_machine[name]]
        types[machine_type] = {
            **_average_aucs([machines[name] for name in names]),
            "mauc": min(machines[name]["auc"] for name in names),
            "pooled_auc": _compute_fault_auc(pooled),
            "pooled_pauc": _compute_fault_auc(pooled, _PAUC_MAX_FPR),
        }
    average: DcaseSummary = {
        **_average_aucs(list(types.values())),
        "mauc": fmean(summary["mauc"] for summary in types.values()),
        "pooled_auc": fmean(summary["pooled_auc"] for summary in types.values()),
        "pooled_pauc": fmean(summary["pooled_pauc"] for summary in types.values()),
    }
    official_score = _compute_official_score(machines.values())
    return {"machines": machines, "types": types, "average": average, "official_score": official_score}


def group_machines_by_type(machine_names: Iterable[str]) -> dict[str, list[str]]:
    """Return names such as "pump/id_00" by their type, in order."""
    names_by_type = defaultdict(list)
    for name in machine_names:
        names_by_type[name.split("/")[0]].append(name)
    return names_by_type


def write_submission(directory: Path, predictions: Iterable[Prediction]) -> list[Path]:
    """Write each machine's scores and, for sections (2023 and later), its decisions. Labels are not required.

    Returns:
        The CSV files that were written into `directory`.

    Raises:
        DataError: If two recordings differ only in their suffix.
    """
    paths = []
    for name, members in _group_by_machine(predictions).items():
        is_section = members[0].clip.columns["machine_id"].startswith("section")
        stem = name.replace("/", "_") + ("_test" if is_section else "")
        tables: dict[str, Sequence[float]] = {"anomaly_score": _get_scores(members)}
        if is_section:
            tables["decision_result"] = [int(prediction.result.verdict != "normal") for prediction in members]
        for prefix, values in tables.items():
            path = directory / f"{prefix}_{stem}.csv"
            with write_atomically(path) as temp_path, temp_path.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file, lineterminator="\n").writerows(zip(_list_file_names(members), values, strict=True))
            paths.append(path)
    return paths


def _group_by_machine(predictions: Iterable[Prediction]) -> dict[str, list[Prediction]]:
    machines = defaultdict(list)
    for prediction in sorted(predictions, key=lambda prediction: prediction.clip.path):
        if name := get_machine_name(prediction.clip):
            machines[name].append(prediction)
    return {name: machines[name] for name in sorted(machines, key=get_natural_sort_key)}


def _compute_machine_metrics(predictions: Sequence[Prediction]) -> DcaseMachineMetrics:
    healthy = [prediction for prediction in predictions if prediction.clip.role == "healthy"]
    faulty = [prediction for prediction in predictions if prediction.clip.role == "faulty"]

    def compute_domain_auc(domain: str) -> float | None:
        """Compare the healthy clips of `domain` with the faulty clips of both domains."""
        in_domain = [prediction for prediction in healthy if prediction.clip.columns.get("domain") == domain]
        return _compute_fault_auc(in_domain + faulty) if in_domain else None

    return {
        "healthy": len(healthy),
        "faulty": len(faulty),
        "unscored": sum(prediction.result.score is None for prediction in predictions),
        "auc": _compute_fault_auc(predictions),
        "pauc": _compute_fault_auc(predictions, _PAUC_MAX_FPR),
        "source_auc": compute_domain_auc("source"),
        "target_auc": compute_domain_auc("target"),
    }


def _average_aucs(rows: Sequence[DcaseAucs]) -> DcaseAucs:
    return {
        "auc": fmean(row["auc"] for row in rows),
        "pauc": fmean(row["pauc"] for row in rows),
        "source_auc": _compute_mean_if_complete([row["source_auc"] for row in rows]),
        "target_auc": _compute_mean_if_complete([row["target_auc"] for row in rows]),
    }


def _compute_mean_if_complete(values: Sequence[float | None]) -> float | None:
    return None if None in values else fmean(value for value in values if value is not None)


def _compute_official_score(machines: Iterable[DcaseMachineMetrics]) -> float | None:
    aucs = [auc for machine in machines for auc in (machine["source_auc"], machine["target_auc"], machine["pauc"])]
    return None if None in aucs else harmonic_mean(np.maximum(np.array(aucs), np.finfo(float).eps).tolist())


def _compute_fault_auc(predictions: Sequence[Prediction], max_fpr: float | None = None) -> float:
    is_faulty = [prediction.clip.role == "faulty" for prediction in predictions]
    return compute_auc(_get_scores(predictions), is_faulty, max_fpr)


def _get_scores(predictions: Sequence[Prediction]) -> list[float]:
    """Rank an unscored clip as the most abnormal, because the challenge requires a score for every clip."""
    scores = [prediction.result.score for prediction in predictions]
    fallback_score = 1 + max((score for score in scores if score is not None), default=0.0)
    return [fallback_score if score is None else score for score in scores]


def _list_file_names(predictions: Sequence[Prediction]) -> list[str]:
    """Return .wav names, as the challenge lists them. MIMII repeats names, so directories are added until unique."""
    paths = [prediction.clip.path.with_suffix(".wav") for prediction in predictions]
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        names = ["/".join(path.parts[-depth:]) for path in paths]
        if len(set(names)) == len(names):
            return names
    raise DataError("holds one recording in two formats. Remove one of the files.", path=paths[0].parent)
