"""Queries on the audit of a data directory."""

from humscope.training.auditing import audit_folder


def list_finding_kinds(data_directory):
    return sorted(finding.kind for finding in audit_folder(data_directory).findings)


def get_single_finding(data_directory, kind):
    """Return the finding of `kind`, and fail unless there is exactly one."""
    (finding,) = (finding for finding in audit_folder(data_directory).findings if finding.kind == kind)
    return finding
