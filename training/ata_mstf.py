"""Training and calibration of an ata-mstf model, from the healthy clips of several machines."""

import logging
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from humscope.core.clip import Clip
from humscope.core.config import ATA_SAMPLE_RATE
from humscope.core.console import track_progress
from humscope.core.errors import Advice, DataError
from humscope.core.filesystem import wrap_storage_errors
from humscope.core.formatting import format_count, format_list
from humscope.evaluation.predictions import compute_fingerprints
from humscope.kinds.ata_mstf.encoder import NETWORK_NAME, Encoder, EncoderMeta
from humscope.kinds.ata_mstf.enrollment import (
    MIN_CLIPS,
    enroll_trained_machine,
    group_healthy_clips,
    warn_if_undersampled,
)
from humscope.kinds.ata_mstf.model import AtaMstfMeta, AtaMstfModel
from humscope.kinds.ata_mstf.scoring import MACHINES_FILE, Machine, calibrate_thresholds, save_machines
from humscope.kinds.network import NETWORK_FILES, save_network
from humscope.models.ata_mstf import build_ata_mstf
from humscope.preprocessing.ata_features import stream_ata_segments
from humscope.preprocessing.audio import Recording
from humscope.storage.model_store import create_meta, replace_directory, write_meta
from humscope.training.ata_batches import BatchLoader, SegmentStore
from humscope.training.ata_fitting import (
    fit_network,
    limit_batch_size,
    predict_cosines,
    select_precision,
    use_all_devices,
)
from humscope.training.config import PRESETS, AtaSettings, AtaTrainingConfig
from humscope.training.fine_tuning import copy_weights, load_source_model
from humscope.training.fitting import reset_keras
from humscope.training.record import RECORD_FILES, TrainingRecord
from humscope.training.splits import Split, hold_out

logger = logging.getLogger(__name__)

#: 19 held-out clips suffice to calibrate this rate.
_DEFAULT_FALSE_ALARMS = 0.05
#: The paper's fixed threshold on -ln p.
_PAPER_THRESHOLD = 0.1
_OWNED_FILES = (*NETWORK_FILES, MACHINES_FILE, *RECORD_FILES)


class _TrainingRun(NamedTuple):
    """`splits` are those of `_split_by_machine`, and `source` is the model that is fine-tuned."""

    splits: Mapping[str, Split]
    config: AtaTrainingConfig
    source: AtaMstfModel | None
    record: TrainingRecord


def train_ata_mstf(clips: Sequence[Clip], directory: Path, settings: AtaSettings, *, force: bool) -> None:
    """Train on the healthy `clips`, and save the model in `directory`. Repeating an interrupted call resumes it.

    Raises:
        DataError: If there are fewer than two machines, or a machine has too few usable clips.
        UsageError: If `settings.reuse` names another kind of model.
    """
    if settings.reuse:
        _reuse_network(
            load_source_model(settings.reuse, AtaMstfModel, "--reuse"), clips, directory, settings, force=force
        )
        return
    source = load_source_model(settings.init, AtaMstfModel) if settings.init else None
    config = _build_fine_tuning_config(source, settings) if source else settings.build_config()
    splits = _split_by_machine(clips, config)
    if not settings.batch_size:
        network = build_ata_mstf(config.architecture, config.front_end, len(splits))
        config = replace(config, batch_size=limit_batch_size(network, config.batch_size))
    run = _TrainingRun(splits, config, source, TrainingRecord(settings.tensorboard))
    work_directory = directory.resolve().with_name(f".{directory.resolve().name}.training")
    with wrap_storage_errors(work_directory):
        work_directory.mkdir(parents=True, exist_ok=True)
    try:
        weights, checkpoint_path = _fit_weights(run, work_directory)
        _save_trained_model(weights, run, directory, settings, force=force)
        checkpoint_path.unlink()
    finally:
        with suppress(OSError):
            work_directory.rmdir()  # Fails while a checkpoint remains.


def _build_fine_tuning_config(source: AtaMstfModel, settings: AtaSettings) -> AtaTrainingConfig:
    """Return the network of `source`, with the hyperparameters of `settings` or of the preset that fits it."""
    encoder = source.encoder
    preset = next((name for name, config in PRESETS.items() if config.front_end == encoder.front_end), None)
    config = replace(settings, preset=settings.preset or preset).build_config()
    return replace(config, front_end=encoder.front_end, architecture=encoder.architecture)


def _split_by_machine(clips: Sequence[Clip], config: AtaTrainingConfig) -> dict[str, Split]:
    """Return each machine's training clips, and the validation clips that set its thresholds."""
    clips_by_machine = group_healthy_clips(clips)
    if len(clips_by_machine) < 2:
        raise DataError(
            "ata-mstf is trained to distinguish machines, so it needs healthy clips of at least two; found "
            f"{format_list(clips_by_machine) or 'none'}.",
            advice=Advice.LEARN_PROFILE,
        )
    if undersampled := [name for name, members in clips_by_machine.items() if len(members) < MIN_CLIPS]:
        raise DataError(
            f"{format_list(undersampled)}: each machine needs at least {MIN_CLIPS} healthy clips, ideally 50."
        )
    machines_by_path = {clip.path: name for name, members in clips_by_machine.items() for clip in members}
    # Each machine and DCASE domain becomes a class, so that `hold_out` puts it on both sides.
    relabeled = [
        replace(clip, parent=None, label=f"{name.replace('/', ' ')} {clip.columns.get('domain', '')}".strip())
        for name, members in clips_by_machine.items()
        for clip in members
    ]
    splits: dict[str, Split] = {name: ([], []) for name in clips_by_machine}
    for side, members in enumerate(hold_out(relabeled, config.validation_fraction, config.seed)):
        for clip in members:
            splits[machines_by_path[clip.path]][side].append(clip)
    return splits


def _fit_weights(run: _TrainingRun, work_directory: Path) -> tuple[list[np.ndarray], Path]:
    """Return the weights, and their checkpoint, which is named by a digest of the settings and the audio."""
    splits, config, source, record = run
    with (
        tempfile.TemporaryFile(dir=work_directory) as file,
        tempfile.TemporaryFile(dir=work_directory) as held_out_file,
    ):
        store, validation_store = SegmentStore(file), SegmentStore(held_out_file)
        with wrap_storage_errors(work_directory):
            _fill_stores((store, validation_store), splits, config)
        source_hash = source and source.encoder.network.record["h5_sha256"]
        store.digest.update(f"{config} {list(splits)} {select_precision()} {source_hash}".encode())
        checkpoint_path = work_directory / f"{store.digest.hexdigest()[:16]}.npz"
        if not checkpoint_path.exists() and any(work_directory.glob("[!.]*.npz")):
            logger.warning("Starting from epoch 1: the checkpoint in %s has other settings or clips.", work_directory)
        source_network = source.encoder.network.to_keras() if source else None
        validation = BatchLoader(validation_store, config).build_plain_batch()
        reset_keras(config.seed)
        with use_all_devices():
            network = build_ata_mstf(config.architecture, config.front_end, len(splits))
            if source and source_network:
                copy_weights(source_network, network, has_same_classes=source.encoder.classes == list(splits))
            fit_network(network, BatchLoader(store, config), checkpoint_path, validation, record)
            cosines = predict_cosines(network, validation, config.batch_size)
        labels = validation[1][:, 0].astype(int)
        record.add_predictions(NETWORK_NAME, list(splits), labels.tolist(), cosines.argmax(axis=1).tolist())
        return network.get_weights(), checkpoint_path


def _fill_stores(stores: Sequence[SegmentStore], splits: Mapping[str, Split], config: AtaTrainingConfig) -> None:
    """Add the training clips to the first of `stores`, and the validation clips to the second."""
    labels = {name: index for index, name in enumerate(splits)}
    entries = [
        (name, is_validation, clip)
        for name, split in splits.items()
        for is_validation in (False, True)
        for clip in split[is_validation]
    ]
    sides_with_audio = set()
    for name, is_validation, clip in track_progress(entries, "Reading", len(entries)):
        blocks = Recording(clip.path, rate=ATA_SAMPLE_RATE).stream_blocks()
        for segment in stream_ata_segments(blocks, config.front_end):
            sides_with_audio.add((name, is_validation))
            stores[is_validation].add_segment(segment.samples, labels[name])
    if unusable := [name for name in splits if not {(name, False), (name, True)} <= sides_with_audio]:
        raise DataError(f"{format_list(unusable)}: too many clips are silent or shorter than a second. Record more.")
    validation_count = sum(len(validation) for _, validation in splits.values())
    logger.info(
        "%s: %s to train on, %d held out.",
        format_count(len(splits), "machine"),
        format_count(len(entries) - validation_count, "clip"),
        validation_count,
    )


def _save_trained_model(
    weights: list[np.ndarray], run: _TrainingRun, directory: Path, settings: AtaSettings, *, force: bool
) -> None:
    """Rebuild the network in float32 for one device, whatever it was trained in, then calibrate and save it."""
    splits, config, source, training_record = run
    network = build_ata_mstf(config.architecture, config.front_end, len(splits))
    network.set_weights(weights)
    clips = [clip for split in splits.values() for side in split for clip in side]
    with replace_directory(directory, force=force, owned=_OWNED_FILES) as staging:
        training_record.write_files(staging)
        record = save_network(staging, NETWORK_NAME, network)
        meta: EncoderMeta = {
            **create_meta(AtaMstfModel.kind),
            "classes": list(splits),
            "front_end": msgspec.to_builtins(config.front_end),
            "architecture": msgspec.to_builtins(config.architecture),
            "training": {name: vars(config)[name] for name in ("epochs", "batch_size", "learning_rate", "seed")},
            "networks": {NETWORK_NAME: record},
            "trainable_parameters": record["trainable_parameters"],
            "training_clips": compute_fingerprints(clips) + (source.meta.get("training_clips", []) if source else []),
        }
        encoder = Encoder(staging, meta)
        machines = {name: enroll_trained_machine(encoder, name, *split) for name, split in splits.items()}
        _write_calibration(staging, meta, machines, settings)


def _reuse_network(
    source: AtaMstfModel, clips: Sequence[Clip], directory: Path, settings: AtaSettings, *, force: bool
) -> None:
    assert source.directory is not None
    source.meta["false_alarms"] = settings.false_alarms or source.meta["false_alarms"]
    machines = source.enroll_machines(clips).references
    added = {name: members for name, members in group_healthy_clips(clips).items() if name not in source.machines}
    logger.info("Added %s. Machines that were already enrolled are unchanged.", format_list(added) or "no machine")
    fingerprints = compute_fingerprints([clip for members in added.values() for clip in members])
    meta: AtaMstfMeta = {**source.meta, "training_clips": source.meta.get("training_clips", []) + fingerprints}
    if directory.resolve() == source.directory.resolve():
        meta["revision"] += 1
    else:
        meta = {**meta, **create_meta(source.kind)}
    score = None if settings.paper_threshold else settings.score or meta["score"]
    settings = replace(settings, score=score, false_alarms=meta["false_alarms"])
    with replace_directory(directory, force=force, owned=_OWNED_FILES) as staging:
        for pattern in (f"{NETWORK_NAME}.*", *RECORD_FILES):
            for path in source.directory.glob(pattern):
                (target := staging / path.relative_to(source.directory)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, target)
        _write_calibration(staging, meta, machines, settings)


def _write_calibration(
    directory: Path, encoder_meta: EncoderMeta, machines: Mapping[str, Machine], settings: AtaSettings
) -> None:
    """Set the thresholds, and write the machines and label_meta.json."""
    false_alarms = settings.false_alarms or _DEFAULT_FALSE_ALARMS
    thresholds = calibrate_thresholds(machines, false_alarms)
    validation_scores = np.concatenate([machine.held_probability for machine in machines.values()])
    if settings.paper_threshold:
        thresholds["probability"] = dict.fromkeys(thresholds["probability"], _PAPER_THRESHOLD)
        flagged_count = np.count_nonzero(validation_scores > _PAPER_THRESHOLD)
        logger.warning(
            "The paper's threshold flags %d of the %d held-out healthy segments.", flagged_count, len(validation_scores)
        )
    else:
        warn_if_undersampled({"the trained machines": len(validation_scores)}, false_alarms)
    meta: AtaMstfMeta = {
        **encoder_meta,
        "score": settings.score or "probability",
        "false_alarms": false_alarms,
        "thresholds": thresholds,
        "machines": list(machines),
        "machines_sha256": save_machines(directory, machines),
        "figures": {"held_out_stretches": len(validation_scores)},
    }
    write_meta(directory, meta)
