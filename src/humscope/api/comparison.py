"""The comparison of SqueezeNet variants, from a data directory to the output files."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

from humscope.core.clip import Role
from humscope.core.config import VARIANTS, Variant
from humscope.core.console import require_extra, suppress_native_log
from humscope.core.errors import UsageError
from humscope.core.filesystem import StrPath, wrap_storage_errors, write_atomically
from humscope.core.outputs import check_directory_replaceable
from humscope.evaluation.audit.checks import audit_for_training
from humscope.evaluation.schemas import Comparison
from humscope.report.evaluation import REPORT_FILE, write_variant_report
from humscope.storage.model_store import check_can_save
from humscope.training.config import SqueezeNetSettings
from humscope.training.datasets import read_dataset
from humscope.training.trainers import exclude_test_clips

_FORMAT_VERSION = 1


def run_comparison(
    data: StrPath,
    output_directory: Path,
    settings: SqueezeNetSettings,
    *,
    variants: Sequence[Variant] = VARIANTS,
    force: bool = False,
    groups: StrPath | None = None,
    roles: Mapping[str, Role] = MappingProxyType({}),
    subfolders: str | None = None,
) -> Comparison:
    """Train and test each of `variants` on one split, and update the output files after each.

    Args:
        data: A directory of labelled recordings.
        output_directory: Receives comparison.json, the report, the table, the plots and the models.
        settings: Shared by all variants. Its `variant` is ignored.
        force: Allow replacing existing models, and files that humscope did not write.
        groups: As for `read_dataset`, like `roles` and `subfolders`.

    Returns:
        The content of comparison.json.

    Raises:
        UsageError: If a variant is unknown, or a model directory is occupied.
        DataError: If the data set is unusable or too small.
        MissingExtraError: If the "train" or the "texture" extra is not installed.
    """
    output_directory, variants = output_directory.expanduser(), list(dict.fromkeys(variants))
    models_directory = output_directory / "models"
    if not variants:
        raise UsageError("variants must name at least one variant; got none.")
    for variant in variants:  # Validated before hours of training.
        settings = replace(settings, variant=variant)
        check_can_save(models_directory / variant, force=force)
    record_path, other_outputs = output_directory / "comparison.json", ("table.csv", "plots/*-*.png")
    check_directory_replaceable(record_path, output_directory / REPORT_FILE, other_outputs, force=force)
    for extra in ("train", "texture"):
        require_extra(extra, "Comparing SqueezeNets")
    clips = audit_for_training(read_dataset(data, groups=groups, roles=roles, subfolders=subfolders))
    clips = exclude_test_clips(clips, settings)
    with wrap_storage_errors(output_directory):
        output_directory.mkdir(parents=True, exist_ok=True)
    with suppress_native_log():
        from humscope.training.squeezenet_comparison import compare_variants  # Imports TensorFlow.

    for partial_comparison in compare_variants(clips, models_directory, variants, settings, force=force):
        comparison: Comparison = {"format_version": _FORMAT_VERSION, "data": str(data), **partial_comparison}
        with write_atomically(record_path) as temp_path:
            temp_path.write_text(json.dumps(comparison, allow_nan=False) + "\n", encoding="utf-8")
        write_variant_report(output_directory, comparison)
    return comparison
