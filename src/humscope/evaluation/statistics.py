"""Classification metrics, calibration, and 95% confidence intervals for clips that are correlated within groups.

A `groups` parameter has one entry per clip. A clip whose entry is None is independent of all others.
scikit-learn and SciPy are imported on first use, because that takes about a second.
"""

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from humscope.evaluation.schemas import ClassificationMetrics, Estimate, Proportion, ReliabilityBin, RocCurve
from humscope.kinds.probabilities import compute_softmax

type Interval = tuple[float, float]
type Values[Value] = np.ndarray | Sequence[Value]

_NO_PREDICTION = "cannot_judge"
#: The 97.5th percentile of the standard normal distribution.
_Z = 1.959964
#: With two groups, the bootstrap gives a narrow interval for an AUC at chance level. Empirical.
_MIN_BOOTSTRAP_GROUPS = 5
#: The weight, in groups, of the assumption that the clips of a group are perfectly correlated. Empirical.
_PRIOR_GROUP_COUNT = 2
#: Bounds the size of metrics.json.
_MAX_CURVE_POINTS = 400
_RELIABILITY_BIN_COUNT = 10
#: 100 steps per decade, which is a resolution of 2.3%.
_TEMPERATURE_GRID = np.geomspace(0.1, 100, 301)


def compute_wilson_interval(hit_count: float, trial_count: float) -> Interval:
    """Return the Wilson score interval of a proportion of independent trials. The counts may be fractional."""
    if trial_count <= 0:
        return 0.0, 1.0
    center = (hit_count + _Z**2 / 2) / (trial_count + _Z**2)
    variance = max(hit_count * (trial_count - hit_count), 0) / trial_count
    half_width = _Z * math.sqrt(variance + _Z**2 / 4) / (trial_count + _Z**2)
    return (0.0 if hit_count <= 0 else center - half_width), (1.0 if hit_count >= trial_count else center + half_width)


def compute_proportion_interval(hits: Values[bool], groups: Sequence[Hashable]) -> Interval:
    """Return the Wilson interval at the effective sample size, which for independent clips is their number.

    Only groups that contain the rarer outcome measure the correlation within groups. The fewer they are, the closer
    each group is to counting as one trial. A bootstrap would give an interval of zero width there.

    Args:
        hits: Whether each clip is a success, shape (clips,).
        groups: The group of each clip.
    """
    successes, group_indices = np.asarray(hits, float), _encode_groups(groups)
    if not (clip_count := len(successes)):
        return 0.0, 1.0
    group_sizes, proportion = np.bincount(group_indices), successes.mean()
    group_count = len(group_sizes)
    effective_size = min_size = float(clip_count**2 / (group_sizes**2).sum())
    if 1 < group_count < clip_count and 0 < proportion < 1:
        from scipy.special import stdtrit

        residuals = np.bincount(group_indices, successes) - proportion * group_sizes
        variance = group_count / (group_count - 1) * (residuals**2).sum() / clip_count**2
        effective_size = min(proportion * (1 - proportion) / max(variance, 1e-12), clip_count)
        # Korn and Graubard's degrees-of-freedom correction for few groups.
        effective_size = max(effective_size * (_Z / stdtrit(group_count - 1, 0.975)) ** 2, min_size)
        informative_count = np.count_nonzero(np.bincount(group_indices, successes == (proportion < 0.5)))
        effective_size = (informative_count + _PRIOR_GROUP_COUNT) / (
            informative_count / effective_size + _PRIOR_GROUP_COUNT / min_size
        )
    return compute_wilson_interval(float(proportion * effective_size), float(effective_size))


def compute_proportion(hits: Sequence[bool], groups: Sequence[Hashable] | None = None) -> Proportion:
    """Return the fraction of true `hits` and its interval.

    Args:
        hits: One for each clip; at least one.
        groups: The group of each clip. By default the clips are independent.
    """
    interval = compute_proportion_interval(hits, [None] * len(hits) if groups is None else groups)
    return {"value": float(np.mean(hits)), "interval": list(interval), "hits": int(np.sum(hits)), "clips": len(hits)}


def bootstrap_groups(
    statistic: Callable[[np.ndarray], float], groups: Sequence[Hashable], *, draws: int = 500, seed: int = 0
) -> Interval | None:
    """Return the percentile interval of `statistic`, resampling complete groups with replacement.

    Args:
        statistic: Maps the clip indices of one resample to a value, or to NaN to discard the resample.
        groups: The group of each clip.
        draws: The number of resamples.

    Returns:
        None if there are fewer than two groups, or every resample is discarded.
    """
    group_indices = _encode_groups(groups)
    group_count = _count_groups(group_indices)
    if group_count < 2:
        return None
    rng, clip_indices = np.random.default_rng(seed), np.arange(len(group_indices))
    resamples = (np.bincount(rng.integers(group_count, size=group_count), minlength=group_count) for _ in range(draws))
    values = np.array([statistic(np.repeat(clip_indices, repeats[group_indices])) for repeats in resamples])
    if np.isnan(values).all():
        return None
    low, high = np.nanpercentile(values, [2.5, 97.5])
    return float(low), float(high)


def compute_class_metrics(
    true_labels: Sequence[str],
    predicted_labels: Sequence[str | None],
    classes: Sequence[str],
    groups: Sequence[Hashable] | None = None,
) -> ClassificationMetrics:
    """Return the accuracy, macro-F1, per-class metrics and confusion matrix, over the classes in `true_labels`.

    Args:
        true_labels: One for each clip; at least one.
        predicted_labels: One for each clip. None is incorrect, and is counted in the column "cannot_judge".
        classes: The order of the rows.
        groups: The group of each clip. Without them, macro-F1 has no interval.
    """
    from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

    predictions = [_NO_PREDICTION if label is None else label for label in predicted_labels]
    true_classes = set(true_labels)
    rows = [name for name in dict.fromkeys([*classes, *true_labels]) if name in true_classes]
    columns = rows + sorted(set(predictions) - true_classes, key=lambda name: (name == _NO_PREDICTION, name))
    index_by_class = {name: index for index, name in enumerate(columns)}
    y_true, y_pred = (np.array([index_by_class[name] for name in names]) for names in (true_labels, predictions))
    # The extra label suppresses scikit-learn's warning about a matrix of one cell.
    counts = confusion_matrix(y_true, y_pred, labels=range(len(columns) + 1))[: len(rows), :-1]
    precisions, recalls, f1_scores, supports = precision_recall_fscore_support(
        y_true, y_pred, labels=range(len(rows)), average=None, zero_division=0
    )

    def compute_resampled_f1(indices: np.ndarray) -> float:
        # 500 calls of scikit-learn's `f1_score` take 0.9 s, against 0.03 s, and an evaluation has up to three stages.
        true, predicted = y_true[indices], y_pred[indices]
        hit_counts, true_counts, predicted_counts = (
            np.bincount(labels, minlength=len(rows))[: len(rows)]
            for labels in (true[true == predicted], true, predicted)
        )
        return float(np.mean(2 * hit_counts / (true_counts + predicted_counts))) if true_counts.all() else np.nan

    return {
        "accuracy": compute_proportion((y_true == y_pred).tolist(), groups),
        "macro_f1": _add_interval(float(np.mean(f1_scores)), compute_resampled_f1, groups),
        "per_class": {
            name: {"clips": int(support), "precision": float(precision), "recall": float(recall), "f1": float(f1)}
            for name, support, precision, recall, f1 in zip(rows, supports, precisions, recalls, f1_scores, strict=True)
        },
        "confusion": {"rows": rows, "columns": columns, "counts": counts.tolist()},
    }


def compute_auc(scores: Values[float], is_positive: Values[bool], max_fpr: float | None = None) -> float:
    """Return the area under the ROC curve, in which a tie counts half. NaN unless both classes are present.

    Args:
        scores: Shape (clips,). A higher score predicts the positive class.
        is_positive: Shape (clips,).
        max_fpr: If set, return the standardized partial AUC up to this false positive rate.
    """
    from sklearn import metrics

    if not _has_both_classes(is_positive):
        return np.nan
    if max_fpr is not None:
        return float(metrics.roc_auc_score(is_positive, scores, max_fpr=max_fpr))
    # Equal to `roc_auc_score`, whose input validation would more than double the time of a bootstrap.
    return float(metrics.auc(*metrics.roc_curve(is_positive, scores)[:2]))


def compute_roc(
    scores: Values[float], is_positive: Values[bool], groups: Sequence[Hashable] | None = None
) -> RocCurve | None:
    """Return the ROC curve and its area, or None unless both classes are present.

    Args:
        scores: Shape (clips,). A higher score predicts the positive class.
        is_positive: Shape (clips,).
        groups: The group of each clip. Without them, the AUC has no interval.
    """
    from sklearn.metrics import roc_curve

    if not _has_both_classes(is_positive):
        return None
    y_score, y_true = np.asarray(scores, float), np.asarray(is_positive, bool)
    false_positive_rates, true_positive_rates, thresholds = roc_curve(y_true, y_score, drop_intermediate=False)
    points = np.linspace(0, len(thresholds) - 1, min(len(thresholds), _MAX_CURVE_POINTS)).round().astype(int)
    auc = compute_auc(y_score, y_true)
    return {
        "auc": _add_interval(auc, lambda indices: compute_auc(y_score[indices], y_true[indices]), groups),
        "false_positive_rates": false_positive_rates[points].round(5).tolist(),
        "true_positive_rates": true_positive_rates[points].round(5).tolist(),
    }


def fit_temperature(logits: np.ndarray, labels: Values[int]) -> float:
    """Return the softmax temperature that minimizes the cross-entropy of held-out clips.

    The targets are smoothed as in Platt scaling: n clips support a confidence of at most (n + 1) / (n + 2). With hard
    targets, a few correct clips would drive the temperature to zero and every confidence to 100%.

    Args:
        logits: Shape (clips, classes).
        labels: The true class indices, shape (clips,).

    Returns:
        1 if there are no clips, or the logits distinguish no classes.
    """
    logits = np.asarray(logits, np.float64)
    if len(logits) == 0 or logits.shape[1] < 2 or not np.ptp(logits, axis=1).any():
        return 1.0
    clip_count, class_count = logits.shape
    smoothing = 1 / (clip_count + 2)
    targets = np.full(logits.shape, smoothing / (class_count - 1))
    targets[np.arange(clip_count), np.asarray(labels, int)] = 1 - smoothing
    losses = [
        -(targets * np.log(np.maximum(compute_softmax(logits, value), 1e-300))).sum() for value in _TEMPERATURE_GRID
    ]
    return round(float(_TEMPERATURE_GRID[np.argmin(losses)]), 4)


def compute_reliability(confidences: Values[float], is_correct: Values[bool]) -> list[ReliabilityBin]:
    """Return the non-empty ones of ten equally wide confidence bins.

    Args:
        confidences: From 0 to 1, shape (clips,).
        is_correct: Shape (clips,).
    """
    values, hits = np.asarray(confidences, float), np.asarray(is_correct, float)
    bin_indices = np.minimum((values * _RELIABILITY_BIN_COUNT).astype(int), _RELIABILITY_BIN_COUNT - 1)
    return [
        {"confidence": float(values[mask].mean()), "accuracy": float(hits[mask].mean()), "clips": int(mask.sum())}
        for mask in (bin_indices == index for index in np.unique(bin_indices))
    ]


def compute_calibration_error(confidences: Values[float], is_correct: Values[bool]) -> float:
    """Return the expected calibration error (ECE) of at least one clip. The arguments are `compute_reliability`'s."""
    bins = compute_reliability(confidences, is_correct)
    return sum(entry["clips"] * abs(entry["accuracy"] - entry["confidence"]) for entry in bins) / len(confidences)


def _has_both_classes(is_positive: Values[bool]) -> bool:
    return 0 < int(np.count_nonzero(is_positive)) < len(is_positive)


def _encode_groups(groups: Sequence[Hashable]) -> np.ndarray:
    indices: dict[Hashable, int] = {}
    return np.array([indices.setdefault(object() if group is None else group, len(indices)) for group in groups], int)


def _count_groups(group_indices: np.ndarray) -> int:
    return int(group_indices.max(initial=-1)) + 1


def _add_interval(
    value: float, statistic: Callable[[np.ndarray], float], groups: Sequence[Hashable] | None
) -> Estimate:
    """Omit the interval where the bootstrap is overconfident: with few groups, or if every resample is equal."""
    interval = None
    if groups is not None and _count_groups(_encode_groups(groups)) >= _MIN_BOOTSTRAP_GROUPS:
        interval = bootstrap_groups(statistic, groups)
    return {"value": value, "interval": list(interval) if interval and interval[1] - interval[0] > 1e-9 else None}
