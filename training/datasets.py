"""Reads a directory of labelled recordings, or of PNGs rendered from them, as clips with classes and roles."""

import logging
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType

from humscope.core.clip import (
    Clip,
    LayoutEntry,
    Role,
    build_unclear_roles_error,
    has_published_layout,
    infer_role,
    parse_layout,
    resolve_role,
)
from humscope.core.errors import Advice, DataError, UsageError
from humscope.core.filesystem import (
    AUDIO_SUFFIXES,
    StrPath,
    build_no_recordings_error,
    get_natural_sort_key,
    has_file_type,
    is_ignored_file,
    walk_files,
)
from humscope.core.formatting import format_count, format_list
from humscope.training.dcase_labels import read_labeled_stems
from humscope.training.groups import assign_groups, find_groups_table

logger = logging.getLogger(__name__)

#: The names of the directories between the data directory and a file.
type _DirectoryParts = tuple[str, ...]

_SPLIT_DIRECTORIES = {"train", "test", "val", "valid", "validation"}
_METADATA_FILE = re.compile(
    r"(readme|licen[cs]e|credits|groups|attributes_\d+|eval_data_list.*)(\.\w+)?", re.IGNORECASE
)
# Matches M1, id_00, pump-3, 2026-03-01 and machine_a, but not "mode 1" or "fault2", which are class names.
_GROUP_NAME = re.compile(
    r"(?!mode|fault|class|type|phase|program|state|stage)[a-z]*[ _#-]*\d[\d _.:t-]*[a-z]?"
    r"|(machine|unit|device|rec|recording|take|session|site|washer|pump|fan|motor)[ _-]+\w+",
    re.IGNORECASE,
)
# Next to a healthy class, a class without a role is assumed faulty, unless its name has one of these words.
_NON_FAULT_WORDS = (
    "not non no without idle off on standby running baseline reference new fine fixed repaired room quiet "
    "unknown unsorted unlabelled unlabeled misc other others todo train test val validation wash spin rinse drain"
)


@dataclass(frozen=True)
class DatasetScan:
    """The contents of a data directory: its clips, the files in no class, and the class directories without clips."""

    clips: list[Clip]
    stray_files: list[Path]
    empty_classes: list[Path]


def read_dataset(
    data: StrPath,
    *,
    groups: StrPath | None = None,
    roles: Mapping[str, Role] = MappingProxyType({}),
    suffixes: Collection[str] = AUDIO_SUFFIXES,
    subfolders: str | None = None,
    known_roles: Mapping[str, Role] = MappingProxyType({}),
) -> list[Clip]:
    """Return the clips of a data set in natural order. Stray files are logged and skipped.

    Args:
        data: A directory per class, or a MIMII, ToyADMOS or DCASE layout.
        groups: The groups table. The default is groups.csv in `data`, if it exists.
        roles: Roles by class name, which override those inferred from the names.
        suffixes: The file types to read: lower-case, with the leading dot.
        subfolders: Whether the subdirectories of a class are "classes" or "groups". By default their names decide.
        known_roles: A trained model's roles. `roles` overrides them, and they may name classes that `data` lacks.

    Raises:
        DataError: If `data` has no classes, a class is empty, or the groups table is invalid.
        UsageError: If a class has no role, or `roles` names an unknown class.
    """
    scan = scan_dataset(data, groups=groups, roles={**known_roles, **roles}, suffixes=suffixes, subfolders=subfolders)
    if stray_files := scan.stray_files:
        logger.warning("Skipped %s: %s.", format_count(len(stray_files), "stray file"), format_list(stray_files))
    if scan.empty_classes:
        raise DataError(
            "this class is empty. Add recordings, or remove the directory.", path=format_list(scan.empty_classes)
        )
    if not scan.clips[0].label:
        raise DataError("has no class directories. Put the recordings in one per class, such as healthy.", path=data)
    clips = assign_roles(scan.clips, roles, required=True, known_roles=known_roles)
    class_count = len({clip.full_label for clip in clips})
    group_count = len({clip.group for clip in clips if clip.group})
    logger.info(
        "Found %s in %s and %s.",
        format_count(len(clips), "clip"),
        format_count(class_count, "class", "classes"),
        format_count(group_count, "group") if group_count else "no groups",
    )
    return clips


def scan_dataset(
    data: StrPath,
    *,
    groups: StrPath | None = None,
    roles: Mapping[str, Role] = MappingProxyType({}),
    suffixes: Collection[str] = AUDIO_SUFFIXES,
    subfolders: str | None = None,
) -> DatasetScan:
    """List a data directory without validating its classes. The arguments are those of `read_dataset`.

    Only a published layout sets roles here. The clips of a directory without subdirectories have the label "".

    Raises:
        DataError: If `data` holds no file with one of `suffixes`, or the groups table is invalid.
    """
    root = Path(data).expanduser()
    if not root.is_dir():
        raise DataError("not a directory." if root.exists() else "no such directory.", path=root)
    if subfolders not in (None, "classes", "groups"):
        raise UsageError(f'--subfolders must be classes or groups; got "{subfolders}".')
    table = Path(groups) if groups else find_groups_table(root)
    all_files = list(walk_files(root))
    files = [path for path in all_files if has_file_type(path, suffixes)]
    if not files:
        raise build_no_recordings_error(root) if ".wav" in suffixes else DataError("holds no images.", path=root)
    layout_clips = _parse_published_layout(files, read_labeled_stems(all_files))
    clips, empty_classes = (layout_clips, []) if layout_clips else _parse_class_tree(root, files, roles, subfolders)
    used_files = {clip.path for clip in clips} | {table}
    stray_files = [
        path
        for path in all_files
        if path not in used_files and not _METADATA_FILE.fullmatch(path.name) and path.parent.name != "supplemental"
    ]
    return DatasetScan(assign_groups(clips, table, root) if table else clips, stray_files, empty_classes)


def _parse_published_layout(files: Sequence[Path], labeled_stems: Mapping[tuple[str, str], str]) -> list[Clip]:
    """Return no clips unless most of `files` follow a MIMII, ToyADMOS or DCASE layout. See `read_labeled_stems`."""

    def parse_path(path: Path) -> LayoutEntry | None:
        entry = parse_layout(path)
        if entry is None or entry.role:
            return entry
        labeled_stem = labeled_stems.get((entry.columns["machine_type"], path.stem)) or path.stem
        return parse_layout(path.with_stem(labeled_stem)) or entry

    entries = [(path, entry) for path in files if (entry := parse_path(Path(os.path.abspath(path))))]  # noqa: PTH100
    if 2 * len(entries) <= len(files):
        return []
    return [
        Clip(path, entry.label, entry.role, group=entry.group, columns=entry.columns)
        for path, entry in entries
        if entry.columns.get("split") != "supplemental"
    ]


def _parse_class_tree(
    root: Path, files: Sequence[Path], roles: Mapping[str, Role], subfolders: str | None
) -> tuple[list[Clip], list[Path]]:
    """Return the clips, and the class directories that hold none."""
    parts_by_path = {path: parts for path in files if (parts := path.parts[len(root.parts) : -1])}
    if not parts_by_path and not any(resolve_role(path.name, roles) for path in _list_subdirectories(root)):
        return [Clip(path, "", None) for path in files], []
    if _has_partitions(parts_by_path.values(), roles):
        clips, empty_classes = [], []
        for partition in sorted({parts[0] for parts in parts_by_path.values()}, key=get_natural_sort_key):
            partition_files = [path for path, parts in parts_by_path.items() if parts[0] == partition and parts[1:]]
            partition_clips, partition_empty = _parse_class_tree(root / partition, partition_files, roles, subfolders)
            is_split = partition.casefold() in _SPLIT_DIRECTORIES
            clips += [
                replace(clip, columns={"split": partition.casefold()}) if is_split else replace(clip, group=partition)
                for clip in partition_clips
            ]
            empty_classes += partition_empty
        # One machine may lack a class. A class is empty only if no partition has a clip of it.
        return clips, [path for path in empty_classes if path.name not in {clip.label for clip in clips}]
    is_nested = _has_subclasses(parts_by_path.values(), roles) if subfolders is None else subfolders == "classes"
    parents = {parts[0] for parts in parts_by_path.values() if is_nested and len(parts) > 1}
    clips = []
    for path, (top_name, *inner_names) in parts_by_path.items():
        if top_name not in parents:
            clips.append(Clip(path, top_name, None, group=next(iter(inner_names), None)))
        elif inner_names:
            clips.append(Clip(path, inner_names[0], None, parent=top_name, group=next(iter(inner_names[1:]), None)))
    parent_directories = [root / name for name in sorted(parents)]
    nonempty_classes = {root / clip.full_label for clip in clips}.union(parent_directories)
    class_directories = [path for directory in (root, *parent_directories) for path in _list_subdirectories(directory)]
    return clips, [path for path in class_directories if path not in nonempty_classes]


def _has_partitions(all_parts: Collection[_DirectoryParts], roles: Mapping[str, Role]) -> bool:
    """Return whether the top directories are machines or predefined splits, with the classes inside each."""
    top_names, second_names = {parts[0] for parts in all_parts}, {parts[1] for parts in all_parts if len(parts) > 1}
    if not second_names or any(resolve_role(name, roles) for name in top_names):
        return False
    return {name.casefold() for name in top_names} <= _SPLIT_DIRECTORIES or any(
        resolve_role(name, roles) == "healthy" for name in second_names
    )


def _has_subclasses(all_parts: Collection[_DirectoryParts], roles: Mapping[str, Role]) -> bool:
    """Return whether there are at most two Stage-1 directories, whose subdirectories are not named like groups."""
    top_names = {parts[0] for parts in all_parts if resolve_role(parts[0], roles) != "background"}
    return len(top_names) <= 2 and not all(_GROUP_NAME.fullmatch(parts[1]) for parts in all_parts if len(parts) > 1)


def _list_subdirectories(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if path.is_dir() and not is_ignored_file(path.name))


def assign_roles(
    clips: Sequence[Clip],
    overrides: Mapping[str, Role],
    *,
    required: bool,
    known_roles: Mapping[str, Role] = MappingProxyType({}),
) -> list[Clip]:
    """Return `clips` with the role of each one's class.

    Args:
        overrides: Roles by class name. They take priority over a published layout's, which precede `known_roles`.
        required: Whether an unclear role is an error. Otherwise it is None.
        known_roles: A trained model's roles, which take priority over those inferred from the names.

    Raises:
        UsageError: If `overrides` names an unknown class, or a role is unclear and `required`.
    """
    _validate_overrides(clips, overrides)
    user_roles = {name.casefold(): role for name, role in overrides.items()}
    model_roles = {name.casefold(): role for name, role in known_roles.items()}
    top_roles = {
        name: user_roles.get(name.casefold()) or layout_role or resolve_role(name, known_roles)
        for name, layout_role in {clip.parent or clip.label: clip.role for clip in clips}.items()
    }
    top_roles |= dict.fromkeys(_infer_fault_classes(top_roles), "faulty")
    roles: dict[str, Role | None] = {}
    for name, clip in {clip.full_label: clip for clip in clips}.items():
        role = user_roles.get(name.casefold()) or user_roles.get(clip.label.casefold())
        if role is None and clip.parent:
            if infer_role(clip.label) == "background":
                role = "background"
            elif clip.parent.casefold() not in user_roles:
                role = model_roles.get(name.casefold())
        roles[name] = role or top_roles[clip.parent or clip.label]
    unclear_clips = [clip for clip in clips if roles[clip.full_label] is None and not has_published_layout(clip)]
    if unclear_clips and required:
        raise build_unclear_roles_error(list(dict.fromkeys(clip.parent or clip.label for clip in unclear_clips)))
    return [replace(clip, role=roles[clip.full_label]) for clip in clips]


def _validate_overrides(clips: Sequence[Clip], overrides: Mapping[str, Role]) -> None:
    class_names = {name.casefold() for clip in clips for name in (clip.label, clip.full_label, clip.parent) if name}
    for name in overrides:
        if name.casefold() not in class_names:
            labels = ", ".join(dict.fromkeys(clip.full_label for clip in clips))
            raise UsageError(f'There is no class "{name}" to give a role. The classes are: {labels}.')


def _infer_fault_classes(roles: Mapping[str, Role | None]) -> list[str]:
    """Return Bearing and Piston of Healthy, Bearing, Piston. A wrong guess causes false alarms, but hides no fault."""
    has_generic_fault_class = any(
        role == "faulty" and all(infer_role(word) for word in _split_words(name)) and infer_role(name)
        for name, role in roles.items()
    )
    if "healthy" not in roles.values() or has_generic_fault_class:
        return []
    non_fault_words = set(_NON_FAULT_WORDS.split())
    names = [
        name
        for name, role in roles.items()
        if role is None and not any(word in non_fault_words or infer_role(word) for word in _split_words(name))
    ]
    if names:
        logger.info("Assumed to be faulty: %s. %s", ", ".join(names), Advice.ASSIGN_ROLES)
    return names


def _split_words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
