"""The entry points of training: select the clips, validate the options, and call the trainer of an architecture."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import MappingProxyType
from typing import Unpack, assert_never

from humscope.core.clip import Clip, Role, has_published_layout
from humscope.core.console import require_extra, suppress_native_log
from humscope.core.errors import DataError, UsageError
from humscope.core.filesystem import AUDIO_SUFFIXES, acquire_writer_lock, find_files
from humscope.core.formatting import format_count, format_list
from humscope.evaluation.audit.checks import audit_for_training
from humscope.preprocessing.mel_images import PAPER_FRONT_END, read_origin, read_png
from humscope.storage.model_store import check_can_save
from humscope.training.config import (
    AtaSettings,
    SqueezeNetSettings,
    TrainerSettings,
    TrainingOptions,
    TwoStageSettings,
    parse_options,
)
from humscope.training.datasets import read_dataset
from humscope.training.sampling import is_image

logger = logging.getLogger(__name__)


def train_clips(
    clips: Sequence[Clip], out: Path, *, arch: str, force: bool = False, **options: Unpack[TrainingOptions]
) -> None:
    """Train a network and save it as a model directory.

    Args:
        clips: Labelled clips. Test clips are excluded, as `exclude_test_clips` describes.
        out: The model directory.
        arch: "two-stage", "squeezenet" or "ata-mstf".
        force: Allow replacing an existing model.
        options: The settings of the trainer of `arch`.

    Raises:
        UsageError: If an option is invalid, or `out` is occupied or being trained by another process.
        DataError: If the clips do not suit the architecture.
        MissingExtraError: If the "train" extra is not installed.
    """
    settings = _validate_request(out, arch, options, force=force)
    with _acquire_training_lock(out, options):
        clips = exclude_test_clips(clips, settings)
        with suppress_native_log():
            import_module("keras")  # Loads TensorFlow, whose start-up messages no setting disables.
        match settings:
            case TwoStageSettings():
                from humscope.training.two_stage import train_two_stage

                train_two_stage(clips, out, settings, force=force)
            case SqueezeNetSettings():
                from humscope.training.squeezenet import train_squeezenet

                train_squeezenet(clips, out, settings, force=force)
            case AtaSettings():
                from humscope.training.ata_mstf import train_ata_mstf

                train_ata_mstf(clips, out, settings, force=force)
            case _:
                assert_never(settings)


def train_directory(
    data_directory: Path,
    model_directory: Path,
    *,
    arch: str = "two-stage",
    force: bool = False,
    groups: Path | None = None,
    roles: Mapping[str, Role] = MappingProxyType({}),
    subfolders: str | None = None,
    **options: Unpack[TrainingOptions],
) -> None:
    """Read and audit a data set, and pass it to `train_clips`, whose exceptions apply.

    Args:
        data_directory: Recordings or, for a two-stage model, mel spectrograms as PNGs.
        groups: As for `read_dataset`, like `roles` and `subfolders`.
        options: As for `train_clips`, except that `exclude` applies to the data set too, for every architecture.
    """
    patterns = tuple(filter(None, options.pop("exclude", None) or ()))
    is_two_stage = isinstance(_validate_request(model_directory, arch, options, force=force), TwoStageSettings)
    has_only_images = not any(find_files([data_directory])) and any(find_files([data_directory], {".png"}))
    suffixes = {".png"} if is_two_stage and has_only_images else AUDIO_SUFFIXES
    clips = read_dataset(data_directory, groups=groups, roles=roles, suffixes=suffixes, subfolders=subfolders)
    if patterns:
        clips = _exclude_matching_clips(clips, patterns)
    if is_two_stage:
        clips, rendered_max_frequency_hz = _resolve_source_recordings(clips)
        options |= {"top_hz": options.get("top_hz") or rendered_max_frequency_hz, "exclude": patterns}
    train_clips(audit_for_training(clips), model_directory, arch=arch, force=force, **options)


def exclude_test_clips(clips: Sequence[Clip], settings: TrainerSettings) -> list[Clip]:
    """Return the clips whose `split` column is not "test" in any letter case, and log what is excluded.

    A SqueezeNet keeps the test clips of a published layout, because DCASE has no other faulty clips.

    Raises:
        DataError: If no clip remains.
    """
    test_clips = {clip for clip in clips if clip.columns.get("split", "").casefold() == "test"}
    if isinstance(settings, SqueezeNetSettings) and (published_clips := set(filter(has_published_layout, test_clips))):
        logger.info("A SqueezeNet also uses the labelled test clips, since this layout has no other faulty clips.")
        test_clips -= published_clips
    selected = [clip for clip in clips if clip not in test_clips]
    if test_clips:
        if not selected:
            raise DataError('Every clip has the split "test", and test clips are not trained on. Add training clips.')
        lost_classes = _find_lost_classes(clips, selected)
        detail = f" No other clips exist of {format_list(lost_classes)}." if lost_classes else ""
        logger.info("Excluded %s from training.%s", format_count(len(test_clips), "test clip"), detail)
    return selected


def _validate_request(model_directory: Path, arch: str, options: TrainingOptions, *, force: bool) -> TrainerSettings:
    """Raise every error that does not depend on the clips, so that no long computation precedes it."""
    settings = parse_options(arch, options)
    check_can_save(model_directory, force=force)
    require_extra("train", "Training")
    with _acquire_training_lock(model_directory, options):
        return settings


def _acquire_training_lock(model_directory: Path, options: TrainingOptions) -> AbstractContextManager[None]:
    if options.get("only"):  # The scripts may train the heads of one model concurrently.
        return nullcontext()
    return acquire_writer_lock(model_directory.resolve(), "training this model")


def _find_lost_classes(clips: Sequence[Clip], selected: Sequence[Clip]) -> list[str]:
    return sorted({clip.full_label for clip in clips} - {clip.full_label for clip in selected})


def _exclude_matching_clips(clips: Sequence[Clip], patterns: Sequence[str]) -> list[Clip]:
    selected = [clip for clip in clips if not any(map(clip.path.match, patterns))]
    if lost_classes := _find_lost_classes(clips, selected):
        raise UsageError(f"--exclude leaves no clip of {', '.join(lost_classes)}.")
    logger.info("--exclude matches %s of the data set.", format_count(len(clips) - len(selected), "clip"))
    return selected


def _resolve_source_recordings(clips: Sequence[Clip]) -> tuple[list[Clip], float | None]:
    """Return the clips with each PNG replaced by its recording if that exists, and the PNGs' upper frequency."""
    origins = {clip.path: read_origin(clip.path) for clip in clips if is_image(clip)}
    paths_by_frequency = {
        (origin.front_end if origin else PAPER_FRONT_END).top_hz: path for path, origin in origins.items()
    }
    if len(paths_by_frequency) > 1:
        examples = format_list([f"{path} ends at {top_hz:g} Hz" for top_hz, path in paths_by_frequency.items()])
        raise DataError(f"The images were rendered with different settings ({examples}). Render them all again.")
    recordings = {path: origin.find_recording(path) for path, origin in origins.items() if origin}
    resolved = [replace(clip, path=recordings.get(clip.path) or clip.path) for clip in clips]
    if image_paths := [clip.path for clip in resolved if is_image(clip)]:
        for path in image_paths:
            read_png(path)  # Reports a corrupt file before training starts.
        logger.warning(
            "No source recording was found for %s, so these steps skip them: time shifts, speed changes, background "
            "mixing, simulated faults and the audit.",
            format_count(len(image_paths), "image"),
        )
    if foreign_paths := [path for path, origin in origins.items() if origin is None]:
        logger.warning(
            "%s came from another program (%s). Each is read as 1.6 s up to 11,025 Hz; if the clips were much "
            "longer or shorter, train from the recordings.",
            format_count(len(foreign_paths), "image"),
            format_list(foreign_paths, 3),
        )
    return resolved, next(iter(paths_by_frequency), None)
