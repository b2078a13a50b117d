"""Train/test splits that keep each group on one side, and every class in training.

A class with one group or none is divided into runs of consecutive clips. A run is treated like a group, except that
the training clip on either side of a test run is dropped as a gap. Training clips that share samples with a test clip
are dropped too.
"""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from humscope.core.clip import Clip, has_published_layout
from humscope.core.errors import DataError, UsageError
from humscope.core.filesystem import get_natural_sort_key
from humscope.core.formatting import format_list

logger = logging.getLogger(__name__)

#: (training clips, test clips)
type Split = tuple[list[Clip], list[Clip]]

# Several runs sample more of a recording, but each costs two gap clips: at most 3 per class, of 5 clips or more.
_MAX_TEST_RUNS, _MIN_RUN_CLIPS = 3, 5
# Repeated greedy passes matter for a few unequal groups. With hundreds of units, the first pass is near the optimum.
_GREEDY_PASSES, _SINGLE_PASS_UNITS = 20, 500
# The cost of a class is |ln(test clips / target)|, which stays below 10. These penalties therefore only rank the
# defects: no test clip is worse than a group on both sides, which is worse than a test side larger than training.
_UNTESTED_CLASS_COST, _DIVIDED_GROUP_COST, _TEST_MAJORITY_COST = 100.0, 20.0, 10.0


def hold_out(clips: Sequence[Clip], fraction: float = 0.2, seed: int = 0) -> Split:
    """Split `clips` by group, with about `fraction` of each class on the test side.

    A class of few groups contributes those nearest to `fraction` that are not its majority. A class of one clip is
    only trained on. In a MIMII or DCASE layout, each machine counts as a separate class.

    Args:
        fraction: Above 0 and below 1.
        seed: The same seed gives the same split.

    Returns:
        (training clips, test clips), each in the order of `clips`.

    Raises:
        UsageError: If `fraction` is out of range.
    """
    if not 0 < fraction < 1:
        raise UsageError(f"fraction must be between 0 and 1; got {fraction}.")

    def compute_run_length(clip_count: int) -> int:
        test_count = max(round(clip_count * fraction), 1)
        return round(test_count / min(max(test_count // _MIN_RUN_CLIPS, 1), _MAX_TEST_RUNS))

    units = _SplitUnits(clips, compute_run_length)
    test_units = _select_test_units(units, fraction, seed)
    if untested_classes := [key for key in units.splittable_classes if test_units.isdisjoint(units.get_units(key))]:
        units = _SplitUnits(clips, compute_run_length, divided_classes=untested_classes)
        test_units = _select_test_units(units, fraction, seed)
    split = units.build_split(test_units)
    if description := describe_split([split]):
        logger.info("%s", description)
    return split


def build_folds(clips: Sequence[Clip], fold_count: int = 5, seed: int = 0) -> list[Split]:
    """Return up to `fold_count` splits by group that test each clip once. A class of one clip is never tested.

    Raises:
        UsageError: If `fold_count` is below 2.
        DataError: If the clips do not fill two folds.
    """
    if fold_count < 2:
        raise UsageError(f"Cross-validation needs at least 2 folds; got {fold_count}.")
    divided_classes: list[Hashable] = []
    while True:
        units = _SplitUnits(clips, lambda clip_count: math.ceil(clip_count / fold_count), divided_classes)
        fold_by_unit = _assign_folds(units, fold_count, seed)
        # Groups that classes share can put a complete class in one fold, which would then not train on it.
        single_fold_classes = [
            key
            for key in units.splittable_classes
            if key not in divided_classes and len({fold_by_unit.get(unit) for unit in units.get_units(key)}) == 1
        ]
        if not single_fold_classes:
            break
        divided_classes.append(single_fold_classes[0])
    splits = [
        units.build_split({unit for unit, unit_fold in fold_by_unit.items() if unit_fold == fold})
        for fold in sorted(set(fold_by_unit.values()))
    ]
    if len(splits) < 2:
        raise DataError(f"There are too few clips to cross-validate ({len(clips)}): a class needs at least two.")
    return splits


def remove_overlap(train: Sequence[Clip], test: Sequence[Clip]) -> Split:
    """Drop the training clips that share samples with a test clip, unless that would empty their class."""
    leaking_paths = {clip.path for clip in _find_leaking_clips(train, test)}
    remaining_classes = {_get_class_key(clip) for clip in train if clip.path not in leaking_paths}
    selected = [
        clip for clip in train if clip.path not in leaking_paths or _get_class_key(clip) not in remaining_classes
    ]
    return selected, list(test)


def describe_split(splits: Sequence[Split]) -> str | None:
    """Return a caveat that names the classes tested on runs or with overlap, or None if only groups are held out."""
    run_labels: dict[str, None] = {}
    for train, test in splits:
        train_groups = {(_get_class_key(clip), clip.group) for clip in train}
        run_labels |= {
            clip.full_label: None
            for clip in test
            if clip.group is None or (_get_class_key(clip), clip.group) in train_groups
        }
    sentences = []
    if run_labels:
        gap = "" if has_published_layout(splits[0][1][0]) else ", with a gap,"
        sentences.append(
            f"Held out runs of consecutive clips{gap} where a class has one group or none: {format_list(run_labels)}. "
            "Adjacent clips are correlated, so expect lower metrics on a new recording."
        )
    if labels := {clip.full_label: None for split in splits for clip in _find_leaking_clips(*split)}:
        sentences.append(f"Too few distinct clips in {format_list(labels)}: those held out share audio with training.")
    return " ".join(sentences) or None


def _find_leaking_clips(train: Sequence[Clip], test: Sequence[Clip]) -> list[Clip]:
    test_paths, overlapping_paths = {clip.path for clip in test}, set[Path]().union(*{clip.overlaps for clip in test})
    return [clip for clip in train if clip.path in overlapping_paths or not test_paths.isdisjoint(clip.overlaps)]


def _get_class_key(clip: Clip) -> Hashable:
    return clip.full_label, clip.columns["machine_id"] if has_published_layout(clip) else None


class _SplitUnits:
    """The indivisible units of a split. A unit is a group's name, or (class key, run index) for a run."""

    def __init__(
        self,
        clips: Sequence[Clip],
        compute_run_length: Callable[[int], int],
        divided_classes: Collection[Hashable] = (),
    ) -> None:
        self._clips = clips
        self._unit_by_index: dict[int, Hashable] = {index: clip.group for index, clip in enumerate(clips)}
        self.indices_by_class: dict[Hashable, list[int]] = defaultdict(list)
        for index in sorted(range(len(clips)), key=lambda index: get_natural_sort_key(str(clips[index].path))):
            self.indices_by_class[_get_class_key(clips[index])].append(index)
        self.splittable_classes = [key for key, indices in self.indices_by_class.items() if len(indices) > 1]
        #: Groups that are divided into runs in some class, and are therefore always partly in training.
        self.divided_groups: set[Hashable] = set()
        for key, indices in self.indices_by_class.items():
            is_divided = key in divided_classes or len(self.get_units(key)) == 1
            run_indices = [index for index in indices if is_divided or self._unit_by_index[index] is None]
            self.divided_groups |= {self._unit_by_index[index] for index in run_indices}
            run_count = max(round(len(run_indices) / compute_run_length(len(indices))), 2 if is_divided else 1)
            for position, index in enumerate(run_indices):
                self._unit_by_index[index] = key, position * min(run_count, len(run_indices)) // len(run_indices)
        #: For each unit, its number of clips by class.
        self.clip_counts: dict[Hashable, Counter[Hashable]] = defaultdict(Counter)
        for key in self.splittable_classes:
            for index in self.indices_by_class[key]:
                self.clip_counts[self._unit_by_index[index]][key] += 1

    def get_units(self, class_key: Hashable) -> set[Hashable]:
        return {self._unit_by_index[index] for index in self.indices_by_class[class_key]}

    def build_split(self, test_units: Collection[Hashable]) -> Split:
        test = {index for index, unit in self._unit_by_index.items() if unit in test_units}
        train = set(self._unit_by_index) - test
        for indices in self.indices_by_class.values():
            if has_published_layout(self._clips[indices[0]]):
                continue  # The clips of published data sets do not overlap.
            gap = {
                index
                for pair in pairwise(indices)
                if not all(isinstance(self._unit_by_index[index], str) for index in pair)
                for index, neighbor in (pair, pair[::-1])
                if index in train and neighbor in test
            }
            if 2 * len(gap) <= len(train.intersection(indices)):  # A gap never costs most of a class's training clips.
                train -= gap
        train_clips, test_clips = ([self._clips[index] for index in sorted(side)] for side in (train, test))
        return remove_overlap(train_clips, test_clips)


def _select_test_units(units: _SplitUnits, fraction: float, seed: int) -> set[Hashable]:
    """Return the best result of several greedy passes over the units in random order."""

    def compute_split_cost(class_key: Hashable, test_count: int) -> float:
        clip_count = len(units.indices_by_class[class_key])
        if test_count in (0, clip_count):
            return math.inf if test_count else _UNTESTED_CLASS_COST
        is_majority = test_count > max(fraction, 0.5) * clip_count + 0.5
        return abs(math.log(test_count / (fraction * clip_count))) + (_TEST_MAJORITY_COST if is_majority else 0.0)

    rng, candidates = np.random.default_rng(seed), list(units.clip_counts)
    solutions = []
    for _ in range(_GREEDY_PASSES if len(candidates) < _SINGLE_PASS_UNITS else 1):
        test_counts: Counter[Hashable] = Counter()
        selected, total_gain = set(), 0.0
        for unit in (candidates[index] for index in rng.permutation(len(candidates))):
            gain = sum(
                compute_split_cost(key, test_counts[key]) - compute_split_cost(key, test_counts[key] + clip_count)
                for key, clip_count in units.clip_counts[unit].items()
            )
            gain -= _DIVIDED_GROUP_COST if unit in units.divided_groups else 0.0
            if gain > 0:
                selected.add(unit)
                test_counts.update(units.clip_counts[unit])
                total_gain += gain
        solutions.append((round(total_gain, 6), selected))
    return max(solutions, key=lambda solution: solution[0])[1]


def _assign_folds(units: _SplitUnits, fold_count: int, seed: int) -> dict[Hashable, int]:
    """Assign the largest unit first, to the fold with the smallest fraction of its classes, then the fewest clips."""
    candidates = list(units.clip_counts)
    shuffled = [candidates[index] for index in np.random.default_rng(seed).permutation(len(candidates))]
    fold_sizes: list[Counter[Hashable]] = [Counter() for _ in range(fold_count)]
    fold_by_unit = {}
    for unit in sorted(shuffled, key=lambda unit: -units.clip_counts[unit].total()):
        loads = [
            (sum(sizes[key] / len(units.indices_by_class[key]) for key in units.clip_counts[unit]), sizes.total())
            for sizes in fold_sizes
        ]
        fold_by_unit[unit] = loads.index(min(loads))
        fold_sizes[fold_by_unit[unit]].update(units.clip_counts[unit])
    return fold_by_unit
