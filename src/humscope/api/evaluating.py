"""The evaluation of a trained model, or the cross-validation of an architecture, on a data directory."""

import json
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Unpack

from humscope.core.clip import Clip, Role, get_machine_name
from humscope.core.errors import AudioError, DataError, HumscopeError, UsageError, format_message
from humscope.core.filesystem import StrPath, check_writable, write_atomically
from humscope.core.formatting import format_count, format_list
from humscope.core.outputs import check_directory_replaceable
from humscope.evaluation.audit.checks import Audit, audit_clips
from humscope.evaluation.audit.confounds import CONFOUND_KINDS
from humscope.evaluation.dcase import compute_dcase_metrics, write_submission
from humscope.evaluation.metrics import compute_prediction_metrics, compute_verdict_rates
from humscope.evaluation.predictions import Prediction, find_training_clips, predict_clips
from humscope.evaluation.robustness import list_noise_clips, predict_degraded_clips, sample_by_class
from humscope.evaluation.schemas import DcaseMetrics, Metrics, ProtocolDescription, TrainingOverlap
from humscope.kinds.base import Model, load
from humscope.report.evaluation import REPORT_FILE, write_evaluation_report
from humscope.training.config import TrainingOptions, UnseededTrainingOptions, format_flag
from humscope.training.cross_validation import train_fold_models
from humscope.training.datasets import read_dataset
from humscope.training.splits import Split, build_folds, describe_split, remove_overlap

logger = logging.getLogger(__name__)

METRICS_FILE = "metrics.json"
_SUBMISSION_DIRECTORY = "submission"
_FORMAT_VERSION = 1
_DEFAULT_FOLD_COUNT = 5


@dataclass
class _PredictionSet:
    """Accumulates the predictions of one model, or of the models of all folds."""

    #: The clips that are checked again under each degradation, and the noise to mix into them.
    robustness_paths: frozenset[Path] = frozenset()
    noise_clips: Sequence[Clip] = ()
    seed: int = 0

    predictions: list[Prediction] = field(default_factory=list)
    predictions_by_condition: dict[str, list[Prediction]] = field(default_factory=lambda: defaultdict(list))
    errors: list[str] = field(default_factory=list)
    roles: dict[str, Role] = field(default_factory=dict)
    has_multi_machine_model: bool = False

    def add_predictions(self, model: Model, clips: Sequence[Clip]) -> None:
        outputs = predict_clips(model, clips)
        predictions = [output for output in outputs if isinstance(output, Prediction)]
        self.predictions += predictions
        self.errors += [str(output) for output in outputs if isinstance(output, AudioError)]
        self.roles |= model.meta.get("roles", {})
        self.has_multi_machine_model |= bool(model.machines)
        # Prefer the noise among the test clips, since the model may have trained on the rest.
        test_paths = {clip.path for clip in clips}
        noise_clips = [clip for clip in self.noise_clips if clip.path in test_paths] or self.noise_clips
        selected = [prediction.clip for prediction in predictions if prediction.clip.path in self.robustness_paths]
        for condition, prediction in predict_degraded_clips(model, selected, noise_clips, seed=self.seed):
            self.predictions_by_condition[condition].append(prediction)


@dataclass(frozen=True)
class _ProtocolResult:
    description: ProtocolDescription
    #: The predictions on clips that the model did not train on.
    unseen_predictions: list[Prediction]
    #: The splits on which another method can be compared. Empty if no training clips are known.
    splits: list[Split]


def evaluate_folder(
    data: StrPath,
    out: StrPath,
    model: Model | StrPath | None = None,
    *,
    groups: StrPath | None = None,
    roles: Mapping[str, Role] = MappingProxyType({}),
    subfolders: str | None = None,
    arch: str | None = None,
    folds: int | None = None,
    compare_profiles: bool | None = None,
    robustness_clips: int = 100,
    noise: StrPath | None = None,
    seed: int = 0,
    force: bool = False,
    **options: Unpack[UnseededTrainingOptions],
) -> Metrics:
    """Test `model` or, without one, cross-validate `arch`. A data set's own train and test split replaces the folds.

    Args:
        data: A directory of labelled recordings.
        out: The directory for metrics.json, report.html and the DCASE submission files.
        model: A model, its directory, or its name in the library.
        groups: As for `read_dataset`, like `roles` and `subfolders`.
        arch: "two-stage" (the default), "squeezenet", "ata-mstf" or "profile".
        folds: The number of folds. The default is 5.
        compare_profiles: Also report the DCASE metrics of one profile per machine. By default, this is done for a
            model that distinguishes machines.
        robustness_clips: The maximum number of clips to check again under each degradation.
        noise: Recordings to mix into them. The default is the data set's background clips, or else pink noise.
        seed: The seed of the folds, the training and the degradations.
        force: Also replace files in `out` that humscope did not write.
        options: As for `train_clips`.

    Returns:
        The content of metrics.json.

    Raises:
        UsageError: If the arguments contradict each other or the data set, or `out` is inside `data`.
        DataError: If the data set is unusable.
        StorageError: If `out` cannot be written.
    """
    if model is not None:
        _reject_training_arguments({"arch": arch, "folds": folds, **options})
        model = model if isinstance(model, Model) else load(model)
    known_roles = model.meta.get("roles", {}) if model else {}
    clips = read_dataset(data, groups=groups, roles=roles, subfolders=subfolders, known_roles=known_roles)
    has_fixed_split = bool(_select_split(clips, "train") and _select_split(clips, "test"))
    if has_fixed_split and folds:
        raise UsageError(f"This data set has its own train and test clips, so --folds {folds} does not apply.")
    if compare_profiles and not any(map(get_machine_name, clips)):
        raise UsageError("--compare-profiles needs a MIMII, ToyADMOS or DCASE layout. Use --arch profile here.")
    noise_clips = list_noise_clips(noise) if noise else []
    output_directory = Path(out).expanduser()
    _check_output_directory(output_directory, Path(data).expanduser(), force=force)

    audit = audit_clips(_select_split(clips, "test") if model and has_fixed_split else clips)
    usable_clips = audit.get_linked_clips()
    readable_clips = usable_clips + audit.silent_clips
    test_clips = _select_split(readable_clips, "test") if has_fixed_split else readable_clips
    if not usable_clips or not test_clips:
        raise DataError("no clip holds audio that can be tested. The audit lists the causes.", path=data)
    noise_clips = noise_clips or [clip for clip in usable_clips if clip.role == "background"]
    robustness_paths = frozenset(clip.path for clip in sample_by_class(test_clips, robustness_clips))
    prediction_set = _PredictionSet(robustness_paths, noise_clips, seed)

    def build_splits() -> list[Split]:
        if has_fixed_split:
            return [remove_overlap(_select_split(usable_clips, "train"), test_clips)]
        return build_folds([clip for clip in usable_clips if clip.role], folds or _DEFAULT_FOLD_COUNT, seed)

    if model:
        train_clips = _select_split(clips, "train") if has_fixed_split else []
        protocol = _test_model(model, train_clips, test_clips, prediction_set)
    else:
        protocol = _cross_validate(build_splits(), arch or "two-stage", {**options, "seed": seed}, prediction_set)

    metrics = _build_metrics(data, noise, audit, protocol, prediction_set)
    if metrics["dcase"] and (prediction_set.has_multi_machine_model if compare_profiles is None else compare_profiles):
        try:
            metrics["dcase_profiles"] = _evaluate_profiles(protocol.splits or build_splits())
        except HumscopeError as error:  # The other metrics may have taken hours, and must still be written.
            metrics["warnings"].append(f"Profiles could not be compared. {format_message(error.detail, error.path)}")
    _write_outputs(output_directory, metrics, prediction_set.predictions)
    return metrics


def _reject_training_arguments(arguments: Mapping[str, object]) -> None:
    if names := [name for name, value in arguments.items() if value is not None]:
        raise UsageError(f"{format_flag(names[0])} applies to cross-validation only, and cannot be used with --model.")


def _check_output_directory(output_directory: Path, data_directory: Path, *, force: bool) -> None:
    """Fail before hours of training, not after them."""
    if data_directory.resolve() in output_directory.resolve().parents:
        raise UsageError(
            f"is inside {data_directory}, and would be read as a class. Choose another directory.",
            path=output_directory,
        )
    metrics_path, report_path = output_directory / METRICS_FILE, output_directory / REPORT_FILE
    check_directory_replaceable(metrics_path, report_path, [f"{_SUBMISSION_DIRECTORY}/*_*.csv"], force=force)
    check_writable(metrics_path)


def _select_split(clips: Sequence[Clip], split: str) -> list[Clip]:
    return [clip for clip in clips if clip.columns.get("split", "").casefold() == split]


def _test_model(
    model: Model, train_clips: Sequence[Clip], test_clips: Sequence[Clip], prediction_set: _PredictionSet
) -> _ProtocolResult:
    """Test a trained model. `train_clips` are those of the data set's own split, if it has one."""
    if train_clips:
        model = model.enroll_machines(train_clips)
    prediction_set.add_predictions(model, test_clips)
    predictions = prediction_set.predictions
    seen_paths = find_training_clips(model, [prediction.clip for prediction in predictions])
    unseen = [prediction for prediction in predictions if prediction.clip.path not in (seen_paths or ())]
    warnings, overlap = [], None
    if seen_paths is None:
        warnings.append("The model does not record its training clips, so make sure that these are not among them.")
    else:
        running = [prediction for prediction in unseen if prediction.is_running]
        unseen_rates = compute_verdict_rates(running) if seen_paths and running else None
        overlap = TrainingOverlap(files=sorted(map(str, seen_paths)), other_clips=unseen_rates)
    if seen_paths:
        warnings.append(
            f"The model's training data held {len(seen_paths):,} of the {format_count(len(predictions), 'test clip')}, "
            "so these metrics are optimistic. Test on new recordings, or cross-validate."
        )
    description: ProtocolDescription = {
        "model": {"name": model.ref.name, "id": model.ref.id, "revision": model.ref.revision, "kind": model.kind},
        "method": "A trained model, tested on " + ("the set's test clips." if train_clips else "every clip."),
        "warnings": warnings,
        "in_training": overlap,
    }
    seen_clips = list(train_clips) or [clip for clip in test_clips if clip.path in (seen_paths or ())]
    splits = [(seen_clips, [prediction.clip for prediction in unseen])] if seen_clips else []
    return _ProtocolResult(description, unseen, splits)


def _cross_validate(
    splits: list[Split], arch: str, options: TrainingOptions, prediction_set: _PredictionSet
) -> _ProtocolResult:
    """Train and test on each split. A single split is the data set's own."""
    method, warning = "Trained on the set's train clips, and tested on its test clips.", None
    if len(splits) > 1:
        method = f"Cross-validation by group, in {len(splits)} folds: no clip is judged by a model that trained on it."
        warning = describe_split(splits)
    elif shared_groups := set.intersection(*({clip.group for clip in clips if clip.group} for clips in splits[0])):
        names = format_list(sorted(shared_groups), limit=5)
        warning = f"These groups have both train and test clips, so expect lower metrics on new ones: {names}."
    for model, test_clips in train_fold_models(splits, arch=arch, **options):
        prediction_set.add_predictions(model, test_clips)
    description: ProtocolDescription = {
        "model": {"kind": arch, "settings": {name: value for name, value in options.items() if value is not None}},
        "method": method,
        "warnings": [warning] if warning else [],
        "in_training": None,
        "folds": [{"trained_on": len(train), "tested": [str(clip.path) for clip in test]} for train, test in splits],
    }
    return _ProtocolResult(description, prediction_set.predictions, splits)


def _evaluate_profiles(splits: Sequence[Split]) -> DcaseMetrics | None:
    logger.info("Learning one profile for each machine, to compare.")
    prediction_set = _PredictionSet()
    for profile, test_clips in train_fold_models(splits, arch="profile"):
        prediction_set.add_predictions(profile, test_clips)
    return compute_dcase_metrics(prediction_set.predictions)


def _build_metrics(
    data: StrPath, noise: StrPath | None, audit: Audit, protocol: _ProtocolResult, prediction_set: _PredictionSet
) -> Metrics:
    unreadable = [finding.message for finding in audit.findings if finding.kind == "unreadable"]
    default_noise = "the data's background clips" if prediction_set.noise_clips else "simulated pink noise"
    return {
        "format_version": _FORMAT_VERSION,
        "data": str(data),
        **protocol.description,
        "warnings": protocol.description["warnings"] + _list_audit_warnings(audit),
        "clips": len(prediction_set.predictions),
        "unreadable": unreadable + prediction_set.errors,
        **compute_prediction_metrics(prediction_set.predictions, prediction_set.roles),
        "dcase": compute_dcase_metrics(protocol.unseen_predictions),
        "dcase_profiles": None,
        "robustness": {
            "noise": str(noise) if noise else default_noise,
            "conditions": {
                condition: compute_verdict_rates(predictions)
                for condition, predictions in prediction_set.predictions_by_condition.items()
            },
        },
    }


def _list_audit_warnings(audit: Audit) -> list[str]:
    warnings = [finding.message for finding in audit.findings if finding.kind in CONFOUND_KINDS]
    duplicate_count = sum(len(finding.files) - 1 for finding in audit.findings if finding.kind == "duplicate")
    for count, noun in ((duplicate_count, "duplicate"), (len(audit.silent_clips), "silent clip")):
        if count:
            warnings.append(f"The data holds {format_count(count, noun)}, which the audit lists.")
    return warnings


def _write_outputs(directory: Path, metrics: Metrics, predictions: Sequence[Prediction]) -> None:
    with write_atomically(directory / METRICS_FILE) as temp_path:
        temp_path.write_text(json.dumps(metrics, indent=1, allow_nan=False, default=str) + "\n", encoding="utf-8")
        # Inside this block, so that a failure leaves both earlier files in place.
        write_evaluation_report(directory / REPORT_FILE, metrics)
    write_submission(directory / _SUBMISSION_DIRECTORY, predictions)
