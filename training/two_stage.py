"""Training of a two-stage model: all three heads and the gate, or one head at a time."""

import logging
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import keras

from humscope.core.clip import Clip, Role
from humscope.core.config import Backbone
from humscope.core.errors import Advice, DataError, UsageError
from humscope.core.filesystem import get_natural_sort_key, list_recordings
from humscope.core.formatting import format_list
from humscope.core.paths import META_FILE
from humscope.evaluation.predictions import compute_fingerprints
from humscope.kinds.gate import GATE_NETWORK, GateCalibration, ThresholdsRecord
from humscope.kinds.network import NETWORK_FILES, save_network
from humscope.kinds.two_stage import (
    HEAD_NAMES,
    SECOND_OPINION,
    STAGE2_HEAD_NAMES,
    TwoStageMeta,
    TwoStageModel,
    list_missing_heads,
)
from humscope.models.backbones import build_head
from humscope.preprocessing.mel_features import IMAGE_SIZE, NARROW_BAND_HZ, FrontEnd
from humscope.storage.model_store import create_meta, read_meta, replace_directory, validate_meta, write_meta
from humscope.training.config import TwoStageSettings
from humscope.training.fine_tuning import load_source_model
from humscope.training.fitting import reset_keras
from humscope.training.gate import fit_gate
from humscope.training.heads import FittedHead, HeadSpec, TrainingSet, fit_head
from humscope.training.pretrained import resolve_weights_path
from humscope.training.record import HISTORY_FILE, RECORD_FILES, TrainingRecord, list_record_patterns
from humscope.training.sampling import (
    ALSO_HEALTHY,
    NOT_A_MACHINE,
    Examples,
    SamplingConfig,
    generate_examples,
    select_front_end,
)
from humscope.training.splits import hold_out

logger = logging.getLogger(__name__)

_ROLES_BY_HEAD: dict[str, Role] = {"abnormal": "faulty", "normal": "healthy"}
_VALIDATION_FRACTION = 0.2
#: The greatest distances of Stage 1's thresholds from 0.5. Empirical; tuned on the washer set.
_NORMAL_MARGIN, _ABNORMAL_MARGIN = 0.25, 0.15


def train_two_stage(clips: Sequence[Clip], directory: Path, settings: TwoStageSettings, *, force: bool) -> None:
    """Train the heads that `settings` names, and save them in the model `directory`. Stage 1 includes the gate.

    Raises:
        DataError: If `clips` lack a role that a head needs, or their Stage-1 classes are not one per role.
        UsageError: If one head is to be trained into another kind of model.
    """
    head_names = [settings.only] if settings.only else HEAD_NAMES
    stored_meta = _read_stored_meta(directory, settings)
    source = load_source_model(settings.init, TwoStageModel) if settings.init else None
    stored_heads = source.meta["heads"] if source else stored_meta["heads"] if stored_meta else {}
    backbones = {
        name: settings.backbone or (stored_heads[name]["backbone"] if name in stored_heads else "cnn")
        for name in head_names
    }
    stored_front_end = next((stored_heads[name]["front_end"] for name in HEAD_NAMES if name in stored_heads), None)
    weights_paths = (
        {} if source else {name: resolve_weights_path(backbones[name], settings.weights) for name in head_names}
    )
    clips = _assign_parents(clips) + _list_external_clips(settings)
    roles_by_head = {name: _get_class_roles(clips, name) for name in head_names}
    data = _build_training_set(
        clips, settings, backbones.values(), stored_front_end["top_hz"] if stored_front_end else None
    )
    if source:
        _validate_front_end(source, data.config.front_end)
        settings = replace(settings, washer=settings.washer or source.meta.get("machine") == "washer")

    record = TrainingRecord(settings.tensorboard)
    heads: dict[str, FittedHead] = {}
    for name, roles in roles_by_head.items():
        parent = None if name == "stage1" else _get_parent(data.clips, name)
        spec = HeadSpec(name, parent, roles, backbones[name], source.heads[name] if source else weights_paths[name])
        teacher = None
        if (name, spec.backbone) == ("stage1", "cnn"):
            source_head = source.heads.get(SECOND_OPINION) if source else None
            teacher_spec = HeadSpec(SECOND_OPINION, None, roles, "compact", source_head)
            teacher = heads[SECOND_OPINION] = fit_head(teacher_spec, data, settings, record, None)
        heads[name] = fit_head(spec, data, settings, record, teacher)
    gate = None
    if "stage1" in heads:
        reset_keras(settings.seed)
        is_held_out = ~data.build_mask(data.train)
        gate = fit_gate(data.clips, data.examples, is_held_out, data.config, record, source.gate if source else None)
    fingerprints = compute_fingerprints([clip for clip in clips if clip.role])
    fingerprints += source.meta.get("training_clips", []) if source else []
    meta = _save_model(directory, heads, gate, fingerprints, settings, record, force=force)
    if missing_heads := list_missing_heads(meta):
        scripts = ", ".join(f"train_{name}.py" for name in missing_heads)
        logger.info("The model cannot check recordings until these scripts have run: %s.", scripts)


def _validate_front_end(source: TwoStageModel, front_end: FrontEnd) -> None:
    if front_end != source.front_end:
        raise DataError(
            f"reads the band up to {source.front_end.top_hz:g} Hz, but these clips are read up to "
            f"{front_end.top_hz:g} Hz. Use clips of its bandwidth, or train without --init.",
            path=source.directory,
        )


def _assign_parents(clips: Sequence[Clip]) -> list[Clip]:
    """Return the labelled clips, where a class without a Stage-1 class has that of its role."""
    labeled = [clip for clip in clips if clip.role]
    parents: dict[Role | None, str] = {}
    for head_name, role in _ROLES_BY_HEAD.items():
        names = {clip.parent for clip in labeled if clip.role == role and clip.parent}
        if len(names) > 1:
            raise DataError(f"Stage 1 needs one {role} directory; got {format_list(sorted(names))}. Merge them.")
        parents[role] = names.pop() if names else head_name
    if parents["faulty"] == parents["healthy"]:
        detail = "holds healthy and faulty classes. Give each role its own Stage-1 directory."
        raise DataError(detail, path=parents["faulty"])
    return [replace(clip, parent=clip.parent or parents.get(clip.role)) for clip in labeled]


def _list_external_clips(settings: TwoStageSettings) -> list[Clip]:
    clips = [
        Clip(path, ALSO_HEALTHY, "healthy") for source in settings.also_healthy for path in list_recordings(source)
    ]
    clips += [Clip(path, NOT_A_MACHINE, None) for source in settings.not_machine for path in list_recordings(source)]
    return [clip for clip in clips if not any(map(clip.path.match, settings.exclude))]


def _get_parent(clips: Sequence[Clip], head_name: str) -> str:
    """Return the Stage-1 class that routes to a Stage-2 head."""
    role = _ROLES_BY_HEAD[head_name]
    for clip in clips:
        if clip.role == role and clip.parent:
            return clip.parent
    raise DataError(
        f"The data has no {role} class once any test clips are left out, and a two-stage model needs one.",
        advice=Advice.LEARN_PROFILE if role == "faulty" else None,
    )


def _get_class_roles(clips: Sequence[Clip], head_name: str) -> dict[str, Role]:
    """Return the role of each class of a head, in the order of its outputs."""
    if head_name == "stage1":
        return {_get_parent(clips, name): _ROLES_BY_HEAD[name] for name in STAGE2_HEAD_NAMES}
    parent = _get_parent(clips, head_name)
    roles = {clip.label: clip.role for clip in clips if clip.parent == parent and clip.role}
    return {label: roles[label] for label in sorted(roles, key=get_natural_sort_key)}


def _supports_narrow_band(front_end: FrontEnd, settings: TwoStageSettings) -> bool:
    return settings.augment and front_end.top_hz > NARROW_BAND_HZ


def _build_training_set(
    clips: Sequence[Clip],
    settings: TwoStageSettings,
    backbones: Collection[Backbone],
    stored_frequency_hz: float | None,
) -> TrainingSet:
    if settings.only and settings.only != "stage1":
        parent = _get_parent(clips, settings.only)
        clips = [clip for clip in clips if clip.role == "background" or clip.parent == parent]
    front_end = select_front_end(clips, settings.top_hz, stored_frequency_hz)
    config = SamplingConfig(
        front_end,
        settings.seed,
        augment=settings.augment,
        oversample=settings.oversample,
        keep_spectrograms=set(backbones) != {"compact"},
        for_gate=settings.only in (None, "stage1"),
        narrow_band=_supports_narrow_band(front_end, settings),
    )
    train, validation = hold_out([clip for clip in clips if clip.role], _VALIDATION_FRACTION, settings.seed)
    train += [clip for clip in clips if not clip.role]
    # Each side is generated separately, so that no held-out background is mixed into a training example.
    train_set = set(train)
    sides = [[index for index, clip in enumerate(clips) if (clip in train_set) == side] for side in (True, False)]
    examples = Examples.from_parts([generate_examples(clips, indices, config) for indices in sides if indices])
    return TrainingSet(clips, train, validation, config, examples)


def _compute_thresholds(calibration_size: int) -> ThresholdsRecord:
    """Scale the margins by 2p - 1, where p = (n + 1) / (n + 2) is the highest confidence that n samples support."""
    sample_size = max(calibration_size, 2)
    scale = sample_size / (sample_size + 2)
    return {
        "normal_below": round(0.5 - _NORMAL_MARGIN * scale, 3),
        "abnormal_above": round(0.5 + _ABNORMAL_MARGIN * scale, 3),
    }


def _read_stored_meta(directory: Path, settings: TwoStageSettings) -> TwoStageMeta | None:
    """Return the metadata of the model that a run of one head updates, or None if the run creates a model."""
    if not settings.only or not (directory / META_FILE).is_file():
        return None
    meta = read_meta(directory)
    if meta["kind"] != TwoStageModel.kind:
        raise UsageError(f"holds another kind of model ({meta['kind']}). Choose another directory.", path=directory)
    return validate_meta(directory, meta, TwoStageMeta)


def _save_model(
    directory: Path,
    heads: Mapping[str, FittedHead],
    gate: tuple[keras.Model, GateCalibration] | None,
    fingerprints: Sequence[str],
    settings: TwoStageSettings,
    training_record: TrainingRecord,
    *,
    force: bool,
) -> TwoStageMeta:
    replaced = [*heads, SECOND_OPINION, GATE_NETWORK] if gate else list(heads)
    owned = (*RECORD_FILES, *NETWORK_FILES)
    if settings.only:
        network_files = (pattern.replace("*", name) for name in replaced for pattern in NETWORK_FILES)
        owned = (*list_record_patterns(replaced), *network_files)
    with replace_directory(directory, force=force, owned=owned) as staging:
        training_record.write_files(staging, previous_directory=directory if settings.only else None, replaced=replaced)
        # Read under the lock, because another script may have saved its head in the meantime.
        if meta := _read_stored_meta(directory, settings):
            if settings.only in meta["heads"]:
                _back_up_model(directory, staging, meta)
            meta["revision"] += 1
        else:
            meta = {**create_meta(TwoStageModel.kind), "heads": {}}
        if "stage1" in heads:
            meta["heads"].pop(SECOND_OPINION, None)
        for name, head in heads.items():
            meta["heads"][name] = {
                **head.calibration,
                **save_network(staging, name, head.network, _build_h5_model(head)),
            }
        if gate:
            gate_network, gate_calibration = gate
            meta["gate"] = {**gate_calibration, **save_network(staging, "gate", gate_network)}
            meta["front_end"] = heads["stage1"].calibration["front_end"]
            meta["thresholds"] = _compute_thresholds(heads["stage1"].calibration_size)
            meta["narrow_band"] = _supports_narrow_band(FrontEnd(**meta["front_end"]), settings)
            meta.setdefault("machine", None)
        if settings.washer is not None:
            meta["machine"] = "washer" if settings.washer else None
        records = meta["heads"]
        meta["training_clips"] = sorted({*meta.get("training_clips", ()), *fingerprints} - {""})
        meta["roles"] = {
            f"{record['parent']}/{label}" if record["parent"] else label: role
            for record in records.values()
            for label, role in record["roles"].items()
        }
        meta["trainable_parameters"] = sum(record["trainable_parameters"] for record in records.values())
        meta["figures"] = {name: record["figures"] for name, record in records.items()}
        write_meta(staging, meta)
    return meta


def _build_h5_model(head: FittedHead) -> keras.Model | None:
    """Return a "cnn" that reads the rendered image. Checking skips the image, which needs Matplotlib."""
    if head.calibration["backbone"] != "cnn":
        return None
    return build_head("cnn", len(head.calibration["classes"]), input_shape=(IMAGE_SIZE, IMAGE_SIZE, 3))


def _back_up_model(directory: Path, staging: Path, meta: TwoStageMeta) -> None:
    """Copy the complete current model into a subdirectory of its replacement, where --model can name it."""
    backup = Path("replaced") / f"{meta['id']}-revision-{meta['revision']}"
    (staging / backup).mkdir(parents=True)
    for pattern in (*NETWORK_FILES, META_FILE, HISTORY_FILE):
        for path in directory.glob(pattern):
            shutil.copy2(path, staging / backup)
    logger.info("The replaced model is kept in %s.", directory / backup)
