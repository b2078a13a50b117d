"""The audit of a list of clips, and its use as the first step of training."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from humscope.core.clip import Clip
from humscope.core.errors import AudioError, DataError
from humscope.core.filesystem import AUDIO_SUFFIXES
from humscope.core.formatting import format_count, format_list
from humscope.core.parallel import map_on_all_cores
from humscope.core.results import Cause
from humscope.evaluation.audit.confounds import find_confounds
from humscope.evaluation.audit.grouping import find_components, find_session_starts, group_connected_clips
from humscope.evaluation.audit.measurement import Measurement, measure_clip, stack_common_bands
from humscope.evaluation.schemas import AuditFinding, AuditKind, Severity
from humscope.preprocessing.duplicates import Link, find_links

logger = logging.getLogger(__name__)

#: A classifier that always predicts the larger of two such classes has an accuracy of 80%.
_IMBALANCE_RATIO = 4
#: Below this number of clips, starting processes costs more than it saves. Empirical.
_MIN_CLIPS_FOR_PROCESSES = 1000
_MAX_WARNINGS_PER_KIND = 2
_QUALITY_FINDINGS: dict[Cause, tuple[AuditKind, str]] = {
    "unreadable": ("unreadable", "is mostly damaged"),
    "silent": ("silent", "is silent"),
    "too_short": ("too_short", "is too short to score"),
    "clipped": ("clipped", "is heavily clipped"),
}


@dataclass(frozen=True)
class Audit:
    """The result of an audit.

    Attributes:
        clips: The clips that are readable and not silent.
        measurements: One for each of `clips`.
        links: Their indices refer to `clips`.
    """

    findings: list[AuditFinding]
    clips: list[Clip]
    measurements: list[Measurement]
    links: list[Link]
    silent_clips: list[Clip]

    def get_linked_clips(self) -> list[Clip]:
        """Return `clips` with `overlaps` set, and with a group for each ungrouped clip that shares audio."""
        linked_paths: list[list[Path]] = [[] for _ in self.clips]
        for link in self.links:
            linked_paths[link.first].append(self.clips[link.second].path)
            linked_paths[link.second].append(self.clips[link.first].path)
        overlaps = dict(enumerate(map(frozenset, linked_paths)))
        # The links only chain duplicates together, but a clip that overlaps one duplicate overlaps them all.
        for indices in find_components([(link.first, link.second) for link in self.links if link.is_duplicate]):
            overlaps |= dict.fromkeys(indices, frozenset().union(*(overlaps[index] for index in indices)))
        clips = [replace(clip, overlaps=overlaps[index]) for index, clip in enumerate(self.clips)]
        return group_connected_clips(clips, [(link.first, link.second) for link in self.links], merge_existing=False)

    def propose_groups(self) -> list[Clip]:
        """Return `clips` with the proposed groups.

        Clips and existing groups that share audio are merged, and so are consecutive ungrouped clips of one class
        whose spectra indicate one recording session.
        """
        edges = [(link.first, link.second) for link in self.links]
        for class_indices in _index_by_class(self.clips).values():
            ungrouped = [index for index in class_indices if self.clips[index].group is None]
            spectra_db = [self.measurements[index].spectrum_db for index in ungrouped]
            if ungrouped and (starts := find_session_starts(stack_common_bands(spectra_db))):
                edges += [edge for position, edge in enumerate(pairwise(ungrouped), start=1) if position not in starts]
        return group_connected_clips(self.clips, edges, merge_existing=True)


def audit_clips(clips: Sequence[Clip]) -> Audit:
    """Read every clip, and run all checks. An unreadable clip is a finding, not an exception."""
    paths = [clip.path for clip in clips]
    outputs = map_on_all_cores(measure_clip, paths, "Reading clips", threads=len(paths) < _MIN_CLIPS_FOR_PROCESSES)
    findings, usable_clips, measurements, silent_clips = [], [], [], []
    for clip, measurement in zip(clips, outputs, strict=True):
        if isinstance(measurement, AudioError):
            findings.append(AuditFinding("unreadable", str(measurement), [clip.path], "error"))
            continue
        if measurement.problem:
            kind, description = _QUALITY_FINDINGS[measurement.problem]
            findings.append(AuditFinding(kind, f"{clip.path} {description}.", [clip.path]))
        if measurement.problem == "silent":
            silent_clips.append(clip)
        else:
            usable_clips.append(clip)
            measurements.append(measurement)
    links = find_links([measurement.signature for measurement in measurements])
    audit = Audit(findings, usable_clips, measurements, links, silent_clips)
    audit.findings.extend(find_confounds(usable_clips, measurements))
    audit.findings.extend(_check_shared_audio(usable_clips, links))
    audit.findings.extend(_check_group_counts(audit.get_linked_clips()))
    audit.findings.extend(_check_class_balance(usable_clips))
    return audit


def audit_for_training(clips: Sequence[Clip]) -> list[Clip]:
    """Audit `clips`, and log the warnings. Spectrogram images pass unchecked.

    Returns:
        The clips that are not silent, as `Audit.get_linked_clips` returns them.

    Raises:
        DataError: If a clip is unreadable, or every clip of a class is silent.
    """
    audit = audit_clips([clip for clip in clips if _is_audio(clip)])
    if errors := [finding.message for finding in audit.findings if finding.severity == "error"]:
        summary = f"{format_count(len(errors), 'clip')} cannot be read. Replace or remove:"
        raise DataError("\n  ".join([summary, *errors]))
    _log_warnings([finding for finding in audit.findings if finding.severity == "warning" and finding.kind != "silent"])
    if silent_paths := [clip.path for clip in audit.silent_clips]:
        logger.warning("Skipped %s: %s.", format_count(len(silent_paths), "silent clip"), format_list(silent_paths))
    linked_clips = {clip.path: clip for clip in audit.get_linked_clips()}
    selected = [linked_clips.get(clip.path, clip) for clip in clips if clip.path in linked_clips or not _is_audio(clip)]
    if silent_classes := sorted({clip.full_label for clip in clips} - {clip.full_label for clip in selected}):
        raise DataError(
            f"{format_list(silent_classes)}: every clip is silent. Record this class again, or remove its directory."
        )
    if regrouped_count := sum(clip.group != linked_clips[clip.path].group for clip in audit.clips):
        logger.info("%s share audio with another, and stay in the same split.", format_count(regrouped_count, "clip"))
    return selected


def _check_shared_audio(clips: Sequence[Clip], links: Sequence[Link]) -> Iterator[AuditFinding]:
    for is_duplicate in (True, False):
        description = "are duplicates" if is_duplicate else "are overlapping segments of one recording"
        edges = [(link.first, link.second) for link in links if link.is_duplicate == is_duplicate]
        for indices in find_components(edges):
            files = [clips[index].path for index in indices]
            labels = sorted({clips[index].full_label for index in indices})
            groups = {clips[index].group for index in indices}
            severity: Severity = "warning"
            if len(labels) > 1:
                remedy = f", under {len(labels)} labels ({', '.join(labels)}). Verify the labels"
            elif is_duplicate:
                remedy = ". Remove all but one"
            elif len(groups) > 1 or None in groups:
                remedy = ". Assign them to one group"
            else:
                remedy, severity = ", and already in one group", "note"
            message = f"{format_count(len(files), 'clip')} {description}{remedy}: {_format_files(files)}."
            yield AuditFinding("duplicate" if is_duplicate else "overlap", message, files, severity)


def _check_group_counts(clips: Sequence[Clip]) -> Iterator[AuditFinding]:
    for label, indices in _index_by_class(clips).items():
        groups = {clips[index].group for index in indices}
        if label and len(groups) == 1 and (None not in groups or len(indices) == 1):
            message = (
                f'"{label}" ({format_count(len(indices), "clip")}) has only one group, so generalization to another '
                "recording cannot be tested. Add a second recording session or machine."
            )
            yield AuditFinding("single_group", message, [clips[index].path for index in indices])


def _check_class_balance(clips: Sequence[Clip]) -> Iterator[AuditFinding]:
    counts = Counter(clip.full_label for clip in clips if clip.role != "background")
    for largest_class, max_count in counts.most_common(1):
        if small_classes := [label for label, count in counts.items() if count * _IMBALANCE_RATIO <= max_count]:
            sizes = format_list([f'"{label}" has {counts[label]}' for label in small_classes])
            message = (
                f'"{largest_class}" has {max_count:,} clips, while {sizes}. The largest class dominates accuracy: '
                "use macro-F1, and record more clips of the minority classes."
            )
            yield AuditFinding("imbalance", message, [clip.path for clip in clips if clip.full_label in small_classes])


def _index_by_class(clips: Sequence[Clip]) -> dict[str, list[int]]:
    indices = defaultdict(list)
    for index, clip in enumerate(clips):
        indices[clip.full_label].append(index)
    return indices


def _format_files(files: Sequence[Path]) -> str:
    if len({path.parent for path in files}) == 1:
        return f"{format_list([path.name for path in files], limit=6)} in {files[0].parent}"
    return format_list(files, limit=4)


def _is_audio(clip: Clip) -> bool:
    return clip.path.suffix.lower() in AUDIO_SUFFIXES


def _log_warnings(findings: Sequence[AuditFinding]) -> None:
    counts: Counter[AuditKind] = Counter()
    for finding in findings:
        counts[finding.kind] += 1
        if counts[finding.kind] <= _MAX_WARNINGS_PER_KIND:
            logger.warning("(%s) %s", finding.kind, finding.message)
    omitted = [
        f"{kind} {count - _MAX_WARNINGS_PER_KIND}" for kind, count in counts.items() if count > _MAX_WARNINGS_PER_KIND
    ]
    if omitted:
        logger.warning("The audit lists the other findings (%s).", ", ".join(omitted))
