"""The schemas of audit findings, metrics.json and comparison.json. Rates and AUCs are fractions, from 0 to 1."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

from humscope.core.results import Cause, Verdict

type ConfoundKind = Literal["background", "level", "length", "bandwidth"]
type Severity = Literal["error", "warning", "note"]
type AuditKind = (
    Literal["unreadable", "silent", "too_short", "clipped", "stray", "empty_class"]
    | Literal["duplicate", "overlap", "single_group", "imbalance"]
    | ConfoundKind
)


class AuditFindingRecord(TypedDict):
    """One line of `humscope audit --json`."""

    kind: AuditKind
    severity: Severity
    message: str
    files: list[str]


@dataclass(frozen=True)
class AuditFinding:
    """A defect of a data set. An "error" stops training. A "note", such as an overlap within one group, is harmless."""

    kind: AuditKind
    message: str
    files: list[Path]
    severity: Severity = "warning"

    def to_dict(self) -> AuditFindingRecord:
        """Return the finding as JSON values."""
        files = [str(path) for path in self.files]
        return {"kind": self.kind, "severity": self.severity, "message": self.message, "files": files}


class Estimate(TypedDict):
    """A value and its 95% confidence interval [low, high], which is None where none can be justified."""

    value: float
    interval: list[float] | None


class Proportion(TypedDict):
    """The fraction `hits` / `clips` and its 95% confidence interval [low, high]."""

    value: float
    interval: list[float]
    hits: int
    clips: int


class PerClassMetrics(TypedDict):
    """The metrics of one class, which has `clips` true instances."""

    clips: int
    precision: float
    recall: float
    f1: float


class ConfusionMatrix(TypedDict):
    """`counts` by true class (`rows`) and prediction (`columns`). `columns` starts with `rows`."""

    rows: list[str]
    columns: list[str]
    counts: list[list[int]]


class ClassificationMetrics(TypedDict):
    """The metrics of a classifier, for which a missing prediction is incorrect."""

    accuracy: Proportion
    macro_f1: Estimate
    per_class: dict[str, PerClassMetrics]
    confusion: ConfusionMatrix


class RocCurve(TypedDict):
    """A subsampled ROC curve, and the area under the complete one."""

    auc: Estimate
    false_positive_rates: list[float]
    true_positive_rates: list[float]


class ReliabilityBin(TypedDict):
    """The mean confidence and the accuracy of the clips in one confidence bin."""

    confidence: float
    accuracy: float
    clips: int


class StageMetrics(ClassificationMetrics):
    """The metrics of one classification stage. `ece` is None if no prediction has a confidence."""

    ece: float | None
    reliability: list[ReliabilityBin]


class VerdictRates(TypedDict):
    """Rates over clips of running machines. `cannot_judge` is incorrect, but no false alarm and no missed fault."""

    accuracy: Proportion
    given_a_verdict: Proportion | None
    false_alarms: Proportion | None
    missed_faults: Proportion | None


class VerdictMetrics(ClassificationMetrics, VerdictRates):
    """The metrics of the verdicts. `accuracy_when_given` excludes the clips with `cannot_judge`."""

    accuracy_when_given: Proportion | None


#: A clip with an incorrect verdict. "class" is a keyword, hence the functional syntax.
IncorrectClip = TypedDict(
    "IncorrectClip",
    {
        "file": str,
        "class": str,
        "expected": Verdict | None,
        "verdict": Verdict,
        "label": str | None,
        "score": float | None,
        "threshold": float | None,
        "reason": str,
    },
)


class PredictionMetrics(TypedDict):
    """The metrics of a set of predictions. One that does not apply to the clips or the model is None.

    Attributes:
        background_refused: The fraction of background clips with the verdict `cannot_judge`.
        stage2: Covers the clips that Stage 1 routed correctly.
        hierarchical_accuracy: The fraction of clips for which both stages are correct.
        classes: The metrics of a model with one stage.
        breakdown: By column, then by value.
    """

    verdict: VerdictMetrics | None
    background_refused: Proportion | None
    cannot_judge_causes: dict[Cause, int]
    roc: RocCurve | None
    stage1: StageMetrics | None
    stage2: StageMetrics | None
    hierarchical_accuracy: Proportion | None
    classes: StageMetrics | None
    breakdown: dict[str, dict[str, VerdictRates]]
    worst_clips: list[IncorrectClip]


class DcaseAucs(TypedDict):
    """The challenge's AUCs. `pauc` is the partial AUC up to 10% false positives; an absent domain's AUC is None."""

    auc: float
    pauc: float
    source_auc: float | None
    target_auc: float | None


class DcaseMachineMetrics(DcaseAucs):
    """The AUCs and clip counts of one machine."""

    healthy: int
    faulty: int
    unscored: int


class DcaseSummary(DcaseAucs):
    """The AUCs of a machine type, or their means over all types.

    The inherited keys are means over the type's machines, as the challenge defines them. `mauc` is the lowest AUC of
    a machine. `pooled_auc` and `pooled_pauc` come from one curve of all its machines, as in some papers.
    """

    mauc: float
    pooled_auc: float
    pooled_pauc: float


class DcaseMetrics(TypedDict):
    """The metrics of DCASE task 2. `official_score` is None unless every machine has both domains."""

    machines: dict[str, DcaseMachineMetrics]
    types: dict[str, DcaseSummary]
    average: DcaseSummary
    official_score: float | None


class ModelDescription(TypedDict):
    """A trained model has `name`, `id` and `revision`. A cross-validated architecture has `settings`."""

    kind: str
    name: NotRequired[str]
    id: NotRequired[str]
    revision: NotRequired[int]
    settings: NotRequired[dict[str, object]]


class TrainingOverlap(TypedDict):
    """The test files that the model trained on and, if there are any, the rates on the other clips."""

    files: list[str]
    other_clips: VerdictRates | None


class FoldDescription(TypedDict):
    """The number of training clips and the test files of one fold."""

    trained_on: int
    tested: list[str]


class ProtocolDescription(TypedDict):
    """How the predictions were made. `in_training` is None unless a trained model records its training clips."""

    model: ModelDescription
    method: str
    warnings: list[str]
    in_training: TrainingOverlap | None
    folds: NotRequired[list[FoldDescription]]


class RobustnessMetrics(TypedDict):
    """The source of the added noise, and the rates under each degradation."""

    noise: str
    conditions: dict[str, VerdictRates]


class Metrics(ProtocolDescription, PredictionMetrics):
    """The content of metrics.json. `unreadable` has the error message of each clip that was skipped."""

    format_version: int
    data: str
    clips: int
    unreadable: list[str]
    dcase: DcaseMetrics | None
    dcase_profiles: DcaseMetrics | None
    robustness: RobustnessMetrics


class TsneMap(TypedDict):
    """A t-SNE embedding: [x, y] and the class index of each window."""

    title: str
    points: list[list[float]]
    labels: list[int]


class NetworkMetrics(TypedDict):
    """The test metrics of a SqueezeNet without its gate, which like the paper's always predicts a class.

    Attributes:
        likeliest_class: The accuracy per clip, of the pooled logits.
        roc: Each class against the rest, per clip.
    """

    per_window: ClassificationMetrics
    likeliest_class: Proportion
    roc: dict[str, RocCurve]


class VariantMetrics(NetworkMetrics):
    """The training record and the test metrics of one SqueezeNet variant.

    Attributes:
        per_clip: The metrics of `Model.check`, which may return `cannot_judge`.
        curves: loss, accuracy, val_loss and val_accuracy, by epoch.
    """

    trainable_parameters: int
    kept_epoch: int
    per_clip: ClassificationMetrics
    curves: dict[str, list[float]]
    tsne: list[TsneMap]


class SplitSizes(TypedDict):
    """Clip counts. `train` includes `validation`."""

    train: int
    validation: int
    test: int


class VariantComparison(TypedDict):
    """The metrics of SqueezeNet variants that were trained and tested on the same split."""

    settings: dict[str, float]
    classes: list[str]
    clips: SplitSizes
    test_clips: list[str]
    split: str
    variants: dict[str, VariantMetrics]


class Comparison(VariantComparison):
    """The content of comparison.json."""

    format_version: int
    data: str
