"""`humscope.train` and `humscope.evaluate`, which do what the commands of those names do."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Unpack

from humscope.api.evaluating import evaluate_folder
from humscope.core.clip import Role
from humscope.core.filesystem import StrPath
from humscope.core.paths import resolve_model_path
from humscope.evaluation.schemas import Metrics
from humscope.kinds.base import Model, load
from humscope.training.config import TrainingOptions
from humscope.training.trainers import train_directory


def train(
    data: StrPath,
    out: StrPath,
    arch: str = "two-stage",
    *,
    force: bool = False,
    groups: StrPath | None = None,
    roles: Mapping[str, Role] = MappingProxyType({}),
    subfolders: str | None = None,
    **options: Unpack[TrainingOptions],
) -> Model:
    """Train a network on the labelled recordings in `data`, save it, and return it.

    Args:
        out: A directory, or a name in the library.
        arch: "two-stage", "squeezenet" or "ata-mstf".
        force: Replace a model that is stored in `out`.
        groups: As for `read_dataset`, like `roles` and `subfolders`.
        options: The options of `humscope train` for `arch`, such as `epochs` and `batch_size`.

    Raises:
        HumscopeError: As `train_clips` does.
    """
    directory = resolve_model_path(out)
    train_directory(
        Path(data).expanduser(),
        directory,
        arch=arch,
        force=force,
        groups=Path(groups) if groups else None,
        roles=roles,
        subfolders=subfolders,
        **options,
    )
    return load(directory)


def evaluate(
    data: StrPath, model: Model | StrPath | None = None, *, out: StrPath | None = None, **options: Any
) -> Metrics:
    """Test `model` on `data` or, without one, cross-validate an architecture. Return the content of metrics.json.

    Args:
        out: The directory for metrics.json and report.html. By default they are not kept.
        options: The keywords of `evaluate_folder`, whose exceptions apply.
    """
    with tempfile.TemporaryDirectory() as temp_directory:
        return evaluate_folder(data, out or temp_directory, model, **options)
