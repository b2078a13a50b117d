"""The rule for output files: humscope replaces its own earlier output, and any other file only with --force."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from humscope.core.errors import UsageError
from humscope.core.filesystem import wrap_storage_errors

# Every release has written these at the start of its files. A change must keep matching earlier output.
HTML_SIGNATURE = re.compile(" · humscope</title>".encode())
JSON_SIGNATURE = re.compile(rb'\A\{\s*"format_version": \d+,\s*"data": ')
_SIGNATURE_BYTES = 4096

_MANIFEST_FILE = ".humscope-outputs"
_DIGEST_LENGTH = 16


def check_replaceable(path: Path, signature: re.Pattern[bytes], *, force: bool) -> None:
    """Raise `UsageError` if `path` is a file with content, whose start lacks `signature`, and `force` is False."""
    if force or not path.is_file():
        return
    with wrap_storage_errors(path), path.open("rb") as file:
        if (start := file.read(_SIGNATURE_BYTES)) and not signature.search(start):
            raise _build_foreign_file_error(path)


def check_directory_replaceable(record_path: Path, report_path: Path, patterns: Iterable[str], *, force: bool) -> None:
    """Apply `check_replaceable` to the outputs of an evaluation or a comparison.

    Args:
        record_path: Its JSON file.
        report_path: Its HTML report.
        patterns: Globs of its other files beside `record_path`. They count as earlier output if that file exists.
    """
    check_replaceable(record_path, JSON_SIGNATURE, force=force)
    check_replaceable(report_path, HTML_SIGNATURE, force=force)
    if not force and not record_path.is_file():
        for pattern in patterns:
            if path := next(record_path.parent.glob(pattern), None):
                raise _build_foreign_file_error(path)


class OutputManifest:
    """Recognizes earlier output whose format has no signature, by the digests in a hidden file of `directory`."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / _MANIFEST_FILE
        with wrap_storage_errors(self._path):
            self._digests = set(self._path.read_bytes().split()) if self._path.is_file() else set()

    def is_registered(self, path: Path) -> bool:
        """Return whether `path` is an empty file, or one with registered content."""
        with wrap_storage_errors(path):
            return path.is_file() and (not (content := path.read_bytes()) or _compute_digest(content) in self._digests)

    def register_content(self, path: Path, content: bytes, *, force: bool) -> None:
        """Record `content`, which the caller is about to write to `path`.

        Raises:
            UsageError: If `path` holds other content that was never registered, and `force` is False.
        """
        with wrap_storage_errors(path):
            if not (force or not path.is_file() or self.is_registered(path) or path.read_bytes() == content):
                raise _build_foreign_file_error(path)
            if content and (digest := _compute_digest(content)) not in self._digests:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with self._path.open("ab") as file:
                    file.write(digest + b"\n")
                self._digests.add(digest)


def _compute_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH].encode()


def _build_foreign_file_error(path: Path) -> UsageError:
    return UsageError(
        "was not written by humscope, or was modified. Choose another name, or add --force to replace it.", path=path
    )
