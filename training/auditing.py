"""The audit of a data directory: its structure, then its audio."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

from humscope.core.clip import Role
from humscope.core.filesystem import StrPath
from humscope.core.formatting import format_count, format_list
from humscope.evaluation.audit.checks import Audit, audit_clips
from humscope.evaluation.schemas import AuditFinding
from humscope.training.datasets import assign_roles, scan_dataset


def audit_folder(
    data: StrPath,
    *,
    groups: StrPath | None = None,
    roles: Mapping[str, Role] = MappingProxyType({}),
    subfolders: str | None = None,
) -> Audit:
    """Audit a directory of recordings. It needs neither class directories nor roles.

    Args:
        data: The directory. It and the keywords are as for `read_dataset`.

    Raises:
        DataError: If `data` holds no recordings, or its groups table is invalid.
    """
    scan = scan_dataset(data, groups=groups, roles=roles, subfolders=subfolders)
    audit = audit_clips(assign_roles(scan.clips, roles, required=False))
    findings = [
        AuditFinding("empty_class", f"{path} holds no recordings.", [path], "error") for path in scan.empty_classes
    ]
    if files := scan.stray_files:
        file_count = format_count(len(files), "stray file")
        message = f"Skipped {file_count}, in no class or not a recording: {format_list(files)}."
        findings.append(AuditFinding("stray", message, files))
    return replace(audit, findings=findings + audit.findings)
