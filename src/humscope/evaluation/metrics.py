"""The verdict and class metrics of a set of predictions."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from humscope.core.clip import Role, resolve_role
from humscope.core.filesystem import get_natural_sort_key
from humscope.evaluation.predictions import Prediction, get_groups
from humscope.evaluation.schemas import (
    IncorrectClip,
    PredictionMetrics,
    Proportion,
    StageMetrics,
    VerdictMetrics,
    VerdictRates,
)
from humscope.evaluation.statistics import (
    compute_calibration_error,
    compute_class_metrics,
    compute_proportion,
    compute_reliability,
    compute_roc,
)

# These limits keep the report's tables readable.
_MAX_WORST_CLIPS = 20
_MAX_BREAKDOWN_ROWS = 50


@dataclass(frozen=True)
class _ClassPrediction:
    """The class that one stage predicted for a clip; None with `cannot_judge`."""

    prediction: Prediction
    true_class: str
    predicted_class: str | None = None
    confidence: float | None = None

    @property
    def is_correct(self) -> bool:
        return self.predicted_class == self.true_class


def compute_prediction_metrics(predictions: Sequence[Prediction], roles: Mapping[str, Role]) -> PredictionMetrics:
    """Return every metric that applies to `predictions`.

    The model's stages and classes are inferred from its results. A clip of a class that the model does not have
    counts for the verdict only.

    Args:
        roles: The roles of the model's classes.
    """
    running = [prediction for prediction in predictions if prediction.is_running]
    background = [prediction for prediction in predictions if prediction.clip.role == "background"]
    scored = [prediction for prediction in running if prediction.margin is not None]
    causes = Counter(prediction.result.cause for prediction in running if prediction.result.cause)
    stage1 = _list_stage1_predictions(running, roles)
    stage2 = _list_stage2_predictions(stage1)
    routed_ids = {id(entry.prediction) for entry in stage1 if entry.is_correct}
    return {
        "verdict": _compute_verdict_metrics(running) if running else None,
        "background_refused": _compute_rate(background, lambda prediction: prediction.is_correct),
        "cannot_judge_causes": dict(causes.most_common()),
        "roc": compute_roc(
            [prediction.margin or 0.0 for prediction in scored],
            [prediction.clip.role == "faulty" for prediction in scored],
            get_groups(scored),
        ),
        "stage1": _compute_stage_metrics(stage1),
        "stage2": _compute_stage_metrics([entry for entry in stage2 if id(entry.prediction) in routed_ids]),
        "hierarchical_accuracy": _compute_class_accuracy(stage2) if stage2 else None,
        "classes": None if stage1 else _compute_stage_metrics(_list_single_stage_predictions(running)),
        "breakdown": _compute_breakdown(running),
        "worst_clips": _list_worst_clips(predictions),
    }


def compute_verdict_rates(predictions: Sequence[Prediction]) -> VerdictRates:
    """Return the rates of `predictions`, which must be at least one, and all of running machines."""
    healthy = [prediction for prediction in predictions if prediction.clip.role == "healthy"]
    faulty = [prediction for prediction in predictions if prediction.clip.role == "faulty"]
    return {
        "accuracy": compute_proportion([prediction.is_correct for prediction in predictions], get_groups(predictions)),
        "given_a_verdict": _compute_rate(predictions, lambda prediction: prediction.is_judged),
        "false_alarms": _compute_rate(healthy, lambda prediction: prediction.result.verdict == "abnormal"),
        "missed_faults": _compute_rate(faulty, lambda prediction: prediction.result.verdict == "normal"),
    }


def _compute_rate(predictions: Sequence[Prediction], is_hit: Callable[[Prediction], bool]) -> Proportion | None:
    return compute_proportion(list(map(is_hit, predictions)), get_groups(predictions)) if predictions else None


def _compute_verdict_metrics(predictions: Sequence[Prediction]) -> VerdictMetrics:
    expected = [str(prediction.expected) for prediction in predictions]
    verdicts = [prediction.result.verdict for prediction in predictions]
    judged = [prediction for prediction in predictions if prediction.is_judged]
    return {
        **compute_class_metrics(expected, verdicts, ["normal", "abnormal"], get_groups(predictions)),
        **compute_verdict_rates(predictions),
        "accuracy_when_given": _compute_rate(judged, lambda prediction: prediction.is_correct),
    }


def _compute_breakdown(predictions: Sequence[Prediction]) -> dict[str, dict[str, VerdictRates]]:
    """Break the rates down by class, by group and by every column that has several values. Rare values share a row."""
    tables: dict[str, dict[str, list[Prediction]]] = defaultdict(lambda: defaultdict(list))
    for prediction in predictions:
        clip = prediction.clip
        for column, value in {"class": clip.full_label, "group": clip.group, **clip.columns}.items():
            if value:
                tables[column][value].append(prediction)
    breakdown = {}
    for column, table in tables.items():
        values = sorted(table, key=lambda value: -len(table[value]))
        rows = {value: table[value] for value in sorted(values[:_MAX_BREAKDOWN_ROWS], key=get_natural_sort_key)}
        if rare_values := values[_MAX_BREAKDOWN_ROWS:]:
            rows[f"({len(rare_values)} others)"] = [prediction for value in rare_values for prediction in table[value]]
        if len(rows) > 1:
            breakdown[column] = {value: compute_verdict_rates(members) for value, members in rows.items()}
    return breakdown


def _list_worst_clips(predictions: Sequence[Prediction]) -> list[IncorrectClip]:
    """List incorrect verdicts by descending margin, and then the clips with `cannot_judge`."""
    incorrect = [prediction for prediction in predictions if prediction.expected and not prediction.is_correct]
    incorrect.sort(key=lambda prediction: (not prediction.is_judged, -abs(prediction.margin or 0.0)))
    return [
        {
            "file": str(prediction.clip.path),
            "class": prediction.clip.full_label,
            "expected": prediction.expected,
            "verdict": prediction.result.verdict,
            "label": prediction.result.label,
            "score": prediction.result.score,
            "threshold": prediction.result.threshold,
            "reason": prediction.result.reason,
        }
        for prediction in incorrect[:_MAX_WORST_CLIPS]
    ]


def _list_stage1_predictions(predictions: Sequence[Prediction], roles: Mapping[str, Role]) -> list[_ClassPrediction]:
    classes = _index_class_names(prediction.result.stage1_probabilities for prediction in predictions)
    classes_by_role = {resolve_role(name, roles): name for name in classes.values()}
    entries = []
    for prediction in predictions:
        clip, result = prediction.clip, prediction.result
        if true_class := classes.get((clip.parent or clip.label).casefold()) or classes_by_role.get(clip.role):
            output = (result.stage1_class, result.stage1_confidence) if prediction.is_judged else (None, None)
            entries.append(_ClassPrediction(prediction, true_class, *output))
    return entries


def _list_stage2_predictions(stage1: Sequence[_ClassPrediction]) -> list[_ClassPrediction]:
    """Name each class "Stage-1 class/subclass", so that a prediction is correct only if both stages are."""
    results = [entry.prediction.result for entry in stage1]
    heads = {
        name: _index_class_names(result.stage2_probabilities for result in results if result.stage1_class == name)
        for name in {entry.true_class for entry in stage1}
    }
    if not any(entry.prediction.clip.label.casefold() in head for entry in stage1 for head in heads.values()):
        return []
    entries = []
    for entry, result in zip(stage1, results, strict=True):
        head, label = heads[entry.true_class], entry.prediction.clip.label
        # The classes of a head that no clip reached are unknown, but its clips must still count as incorrect.
        if subclass := head.get(label.casefold()) if head else label:
            true_class = f"{entry.true_class}/{subclass}"
            predicted_class = f"{entry.predicted_class}/{result.stage2_class}" if entry.predicted_class else None
            entries.append(_ClassPrediction(entry.prediction, true_class, predicted_class, result.stage2_confidence))
    return entries


def _list_single_stage_predictions(predictions: Sequence[Prediction]) -> list[_ClassPrediction]:
    results = [prediction.result for prediction in predictions]
    classes = _index_class_names(result.probabilities or filter(None, [result.label]) for result in results)
    entries = []
    for prediction, result in zip(predictions, results, strict=True):
        clip = prediction.clip
        if true_class := classes.get(clip.full_label.casefold()) or classes.get(clip.label.casefold()):
            # A profile has no label for audio that is normal, or that matches none of its taught faults.
            confidence = (result.probabilities or {}).get(result.label or "")
            output = (result.label or result.verdict, confidence) if prediction.is_judged else (None, None)
            entries.append(_ClassPrediction(prediction, true_class, *output))
    return entries


def _index_class_names(name_lists: Iterable[Iterable[str] | None]) -> dict[str, str]:
    return {name.casefold(): name for names in name_lists for name in names or ()}


def _compute_class_accuracy(entries: Sequence[_ClassPrediction]) -> Proportion:
    groups = get_groups([entry.prediction for entry in entries])
    return compute_proportion([entry.is_correct for entry in entries], groups)


def _compute_stage_metrics(entries: Sequence[_ClassPrediction]) -> StageMetrics | None:
    if not entries:
        return None
    true_classes = [entry.true_class for entry in entries]
    predicted_classes = [entry.predicted_class for entry in entries]
    groups = get_groups([entry.prediction for entry in entries])
    confidences = [entry.confidence for entry in entries if entry.confidence is not None]
    is_correct = [entry.is_correct for entry in entries if entry.confidence is not None]
    return {
        **compute_class_metrics(true_classes, predicted_classes, sorted(set(true_classes)), groups),
        "ece": compute_calibration_error(confidences, is_correct) if confidences else None,
        "reliability": compute_reliability(confidences, is_correct),
    }
