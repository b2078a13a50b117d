from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from humscope.core.clip import Clip
from humscope.core.errors import DataError
from humscope.training.splits import build_folds, describe_split, hold_out


def build_clips(label, groups, **columns):
    directory = Path(label, *columns.values())
    return [
        Clip(directory / f"{index}.wav", label, "healthy", None, group, columns) for index, group in enumerate(groups)
    ]


def build_groups(label, *sizes):
    return build_clips(label, [f"{label}{index}" for index, size in enumerate(sizes) for _ in range(size)])


def get_file_numbers(clips):
    return {int(clip.path.stem) for clip in clips}


mixed_groups = st.lists(
    st.lists(st.sampled_from([None, "a", "b", "c", "d"]), min_size=2, max_size=30), min_size=1, max_size=4
)
group_sizes = st.lists(st.lists(st.integers(1, 20), min_size=2, max_size=6), min_size=1, max_size=3)
seeds = st.integers(0, 100)


@given(mixed_groups, seeds)
def test_every_class_is_on_both_sides(classes, seed):
    clips = [clip for index, groups in enumerate(classes) for clip in build_clips(f"class{index}", groups)]
    labels = {clip.label for clip in clips}
    train, test = hold_out(clips, 0.2, seed)
    assert {clip.label for clip in train} == {clip.label for clip in test} == labels
    assert not set(train) & set(test)
    assert hold_out(clips, 0.2, seed) == (train, test)
    splits = build_folds(clips, 3, seed)
    assert Counter(clip for _, test in splits for clip in test) == Counter(clips)
    assert all({clip.label for clip in train} == labels and not set(train) & set(test) for train, test in splits)


@given(group_sizes, seeds)
def test_no_group_is_on_both_sides(classes, seed):
    clips = [clip for index, sizes in enumerate(classes) for clip in build_groups(f"class{index}-", *sizes)]
    splits = [hold_out(clips, 0.2, seed), *build_folds(clips, 5, seed)]
    for train, test in splits:
        assert not {clip.group for clip in train} & {clip.group for clip in test}
        assert len(train) + len(test) == len(clips)
    assert describe_split(splits) is None


@pytest.mark.parametrize(("sizes", "test_count"), [((57, 3), 3), ((29, 28, 3), 28), ((40, 10, 2), 10), ((5,) * 10, 10)])
def test_unequal_groups_leave_majority_in_training(sizes, test_count):
    assert {len(hold_out(build_groups("a", *sizes), 0.2, seed)[1]) for seed in range(5)} == {test_count}


@pytest.mark.parametrize("group", [None, "one session"])
def test_single_group_is_divided_into_runs_with_gap(group):
    clips = build_clips("spin", [group] * 40)
    for train, test in [hold_out(clips, 0.2, 1), *build_folds(clips, 5, 1)]:
        assert get_file_numbers(test) == set(range(min(get_file_numbers(test)), min(get_file_numbers(test)) + 8))
        assert min(abs(first - second) for first in get_file_numbers(train) for second in get_file_numbers(test)) == 2
        assert "spin" in describe_split([(train, test)])


def test_group_shared_by_classes_stays_on_one_side():
    clips = (
        build_clips("healthy", ["M1", "M2", "M3"] * 4)
        + build_clips("bearing", ["M1", "M2"] * 4)
        + build_clips("belt", ["M2"] * 6)
    )
    for seed in range(5):
        train, test = hold_out(clips, 0.3, seed)
        assert {clip.group for clip in test if clip.label != "belt"} == {"M1"}
        assert "M1" not in {clip.group for clip in train}


def test_every_published_machine_stays_in_training():
    clips = [
        clip
        for name in ("id_00", "id_02")
        for clip in build_clips("fan normal", [None] * 10, machine_type="fan", machine_id=name)
    ]
    train, test = hold_out(clips, 0.2, 0)
    assert Counter(clip.columns["machine_id"] for clip in test) == {"id_00": 2, "id_02": 2}
    assert len(train) == 16


def test_fully_overlapping_class_is_trained_on_and_reported():
    clips = build_clips("spin", ["session"] * 3)
    train, test = hold_out(
        [replace(clip, overlaps=frozenset(other_clip.path for other_clip in clips)) for clip in clips]
    )
    assert train
    assert "share audio with training" in describe_split([(train, test)])


def test_single_clip_class_is_only_trained_on():
    (single_clip,) = build_clips("rare", [None])
    clips = [single_clip, *build_clips("common", [None] * 10)]
    assert all(single_clip in train for train, _ in [hold_out(clips), *build_folds(clips)])
    with pytest.raises(DataError, match="too few"):
        build_folds([single_clip])
