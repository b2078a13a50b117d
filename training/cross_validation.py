"""Training of a temporary model for each fold of a cross-validation."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from humscope.core.clip import Clip, get_machine_name, sample_by_domain
from humscope.core.errors import DataError, UsageError
from humscope.core.formatting import format_count
from humscope.kinds.base import Model, load
from humscope.kinds.profile.model import learn
from humscope.training.config import TrainingOptions, format_flag
from humscope.training.splits import Split, hold_out
from humscope.training.trainers import train_clips

logger = logging.getLogger(__name__)

#: DCASE has 1,000 training clips of 10 s for each machine, and a profile is designed for minutes of audio.
_MAX_PROFILE_CLIPS_PER_DOMAIN = 100


def train_fold_models(
    splits: Sequence[Split], *, arch: str, **options: Unpack[TrainingOptions]
) -> Iterator[tuple[Model, list[Clip]]]:
    """Train on each of `splits`, and yield the model with its test clips. Advancing the iterator deletes the model.

    Args:
        arch: An architecture of `train_clips`, or "profile". A published layout gets one profile for each machine.
        options: As for `train_clips`.

    Raises:
        UsageError: If an option does not apply to `arch`.
        DataError: If the training clips do not suit `arch`.
    """
    logging.getLogger("tensorflow").setLevel(logging.ERROR)  # It warns of retracing for each fold's new network.
    logged_messages: set[str] = set()
    for number, (train, test) in enumerate(splits, start=1):
        train_count = format_count(len(train), "clip")
        logger.info("Fold %d of %d: training on %s, testing on %d.", number, len(splits), train_count, len(test))
        if arch == "profile":
            if names := [name for name, value in options.items() if value is not None and name != "seed"]:
                raise UsageError(f"{format_flag(names[0])} does not apply to --arch profile.")
            yield from _learn_profiles(train, test, logged_messages)
            continue
        with tempfile.TemporaryDirectory(prefix="humscope-fold-") as temp_directory:
            model_directory = Path(temp_directory) / "model"
            with _suppress_repeated_messages(hold_out.__module__, logged_messages):
                train_clips(list(map(_drop_split_column, train)), model_directory, arch=arch, **options)
            yield load(model_directory), test


def _drop_split_column(clip: Clip) -> Clip:
    """`train_clips` excludes the clips that a data set marks as test clips, but here the fold decides."""
    return replace(clip, columns={name: value for name, value in clip.columns.items() if name != "split"})


def _learn_profiles(
    train: Sequence[Clip], test: Sequence[Clip], logged_messages: set[str]
) -> Iterator[tuple[Model, list[Clip]]]:
    test_clips_by_machine = defaultdict(list)
    for clip in test:
        test_clips_by_machine[get_machine_name(clip)].append(clip)
    for machine, test_clips in test_clips_by_machine.items():
        healthy_clips = [clip for clip in train if clip.role == "healthy" and get_machine_name(clip) == machine]
        if not healthy_clips:
            raise DataError(
                f"A profile learns from healthy clips, and {machine or 'this data set'} has none to train on."
            )
        with _suppress_repeated_messages(learn.__module__, logged_messages):
            profile = learn([clip.path for clip in sample_by_domain(healthy_clips, _MAX_PROFILE_CLIPS_PER_DOMAIN)])
        yield profile, test_clips


@contextmanager
def _suppress_repeated_messages(logger_name: str, logged_messages: set[str]) -> Iterator[None]:
    """Drop the records of `logger_name` that would repeat for every machine and fold."""

    def is_new_message(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        is_new = message not in logged_messages
        logged_messages.add(message)
        return is_new

    logging.getLogger(logger_name).addFilter(is_new_message)
    try:
        yield
    finally:
        logging.getLogger(logger_name).removeFilter(is_new_message)
