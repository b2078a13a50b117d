"""Labelled clips: their roles, the paths of published data sets, and evenly spaced subsets."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from humscope.core.errors import Advice, UsageError

type Role = Literal["healthy", "faulty", "background"]

_WORDS_BY_ROLE: dict[Role, set[str]] = {
    "healthy": {"normal", "healthy", "ok", "good"},
    "faulty": {"abnormal", "anomaly", "anomalous", "faulty", "fault", "faults", "unhealthy", "broken", "bad"},
    "background": {"background", "ambient", "ambience", "silence"},
}
_NEGATIONS = {"not", "non", "no", "without"}

_ROLES_BY_CONDITION: dict[str, Role] = {"normal": "healthy", "abnormal": "faulty", "anomaly": "faulty"}
_SPLITS = ("train", "test", "supplemental")
_MIMII_ID = re.compile(r"id_\d+")
_DCASE_2020 = re.compile(r"(?:(?P<condition>normal|anomaly)_)?(?P<machine_id>id_\d+)_\d{8}")
_DCASE_SECTIONS = re.compile(
    r"(?P<machine_id>section_\d+)(?:_(?P<domain>source|target))?(?:_(?P<split>train|test))?"
    r"(?:_(?P<condition>normal|anomaly)|_(?P<extra>machine|noise))?_\d+(?:_(?P<attributes>.*))?"
)
_TOYADMOS = re.compile(
    r"\d+_(?P<machine_type>Toy[a-z]+)_(?P<machine_id>case\d+)_(?P<condition>normal|ab\d+)_"
    r"(?P<run>IND|CNT)_(?P<microphone>ch\d)_(?P<number>\d+)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Clip:
    """One recording of a data set.

    Attributes:
        label: The class name.
        role: None for an unlabelled test clip.
        parent: The Stage-1 class above `label`, in a two-level directory tree.
        group: The recording session or machine. All clips of a group stay in one split.
        columns: The other columns of groups.csv, and those of the clip's `LayoutEntry`.
        overlaps: The clips that share samples with this one. The audit sets it.
    """

    path: Path
    label: str
    role: Role | None
    parent: str | None = None
    group: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict, hash=False)
    overlaps: frozenset[Path] = frozenset()

    @property
    def full_label(self) -> str:
        """The class name with its parent, which is unique within a data set."""
        return f"{self.parent}/{self.label}" if self.parent else self.label


@dataclass(frozen=True)
class LayoutEntry:
    """What the path of a MIMII, ToyADMOS or DCASE recording encodes.

    Attributes:
        role: None for an unlabelled clip.
        columns: machine_type ("pump") and machine_id ("id_00", "section_00", "case1"); where the layout has them,
            also split (train, test, supplemental), domain (source, target), attributes and microphone.
        group: Shared by the simultaneous recordings of one run.
    """

    role: Role | None
    columns: dict[str, str]
    group: str | None = None

    @property
    def label(self) -> str:
        """The class name, such as "pump normal"."""
        condition = {"healthy": "normal", "faulty": "abnormal", None: "unlabelled"}[self.role]
        return f"{self.columns['machine_type']} {condition}"


def infer_role(name: str) -> Role | None:
    """Return the role that the words of `name` state, or None if it has none, two, or a negation ("not ok")."""
    words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    roles = [role for role, role_words in _WORDS_BY_ROLE.items() if words & role_words]
    if not roles or words & _NEGATIONS:
        return None
    if "background" in roles:
        return "background"
    return roles[0] if len(roles) == 1 else None


def resolve_role(name: str, overrides: Mapping[str, Role]) -> Role | None:
    """Return the role of the class `name` in `overrides`, ignoring case, or else `infer_role(name)`."""
    return {key.casefold(): role for key, role in overrides.items()}.get(name.casefold()) or infer_role(name)


def build_unclear_roles_error(class_names: Sequence[str]) -> UsageError:
    """Return the error for classes whose role is neither given nor evident from their names."""
    quoted_names = ", ".join(f'"{name}"' for name in class_names)
    return UsageError(
        f"Is {quoted_names} healthy, faulty or background? The directory's name has none of these words.",
        advice=Advice.ASSIGN_ROLES,
    )


def parse_layout(path: Path) -> LayoutEntry | None:
    """Return what the absolute `path` encodes, or None if it follows no MIMII, ToyADMOS or DCASE layout."""
    directories = [parent.name for parent in path.parents] + [""] * 3
    if match := _TOYADMOS.fullmatch(path.stem):
        columns = {name: match[name] for name in ("machine_type", "machine_id", "microphone")}
        group = "/".join(match[name] for name in ("machine_type", "machine_id", "condition", "run", "number"))
        return LayoutEntry(_ROLES_BY_CONDITION.get(match["condition"].lower(), "faulty"), columns, group)
    if match := _DCASE_2020.fullmatch(path.stem) or _DCASE_SECTIONS.fullmatch(path.stem):
        columns = {name: value for name, value in match.groupdict().items() if value}
        role = _ROLES_BY_CONDITION.get(columns.pop("condition", ""))
        if columns.pop("extra", None):
            columns["split"] = "supplemental"
        for directory in directories:
            split = directory.rpartition("_")[2]  # DCASE 2021 has source_test and target_test.
            if split in _SPLITS:
                columns.setdefault("split", split)
            elif not (directory.isalpha() and infer_role(directory)):
                return LayoutEntry(role, {"machine_type": directory or "machine", **columns})
    if directories[0].lower() in _ROLES_BY_CONDITION and _MIMII_ID.fullmatch(directories[1]):
        columns = {"machine_type": directories[2] or "machine", "machine_id": directories[1]}
        return LayoutEntry(_ROLES_BY_CONDITION[directories[0].lower()], columns)
    return None


def format_machine_name(columns: Mapping[str, str]) -> str:
    """Return a name such as "pump/id_02", or "" if `columns` lacks machine_type or machine_id."""
    return "{machine_type}/{machine_id}".format_map(columns) if {"machine_type", "machine_id"} <= {*columns} else ""


def get_machine_name(clip: Clip) -> str | None:
    """Return the name of the clip's machine, or None if its columns name none."""
    return format_machine_name(clip.columns) or None


def has_published_layout(clip: Clip) -> bool:
    """Return whether the clip's label comes from a `LayoutEntry`. A groups.csv may define the same columns."""
    return "machine_id" in clip.columns and clip.label.startswith(f"{clip.columns.get('machine_type')} ")


def sample_evenly[Item](items: Sequence[Item], limit: int) -> list[Item]:
    """Return at most `limit` of `items`, in order: the middle one of each of `limit` equal parts."""
    count = min(len(items), limit)
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def sample_by_domain(clips: Sequence[Clip], limit: int) -> list[Clip]:
    """Return at most `limit` evenly spaced clips per domain, so that DCASE's few target-domain clips all remain."""
    clips_by_domain = defaultdict(list)
    for clip in clips:
        clips_by_domain[clip.columns.get("domain")].append(clip)
    return [clip for domain_clips in clips_by_domain.values() for clip in sample_evenly(domain_clips, limit)]
