"""The Audacity label tracks of a batch."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from humscope.core.errors import UsageError
from humscope.core.outputs import OutputManifest
from humscope.core.results import CheckOutcome, Result
from humscope.report.tables import format_label_track, write_label_track

logger = logging.getLogger(__name__)


class LabelWriter:
    """Writes one track per recording. `directory` mirrors the tree of `paths`, so that equal names do not collide.

    Args:
        force: Also replace files that humscope did not write, or that were edited since.

    Attributes:
        conflict_count: The number of tracks that were not written, because such a file has their name.
    """

    def __init__(self, directory: Path, paths: Sequence[Path], *, force: bool) -> None:
        parents = (path if path.is_dir() else path.parent for path in paths)
        self._input_root = os.path.commonpath([os.path.normpath(parent.absolute()) for parent in parents])
        self._directory, self._force, self._manifest = directory, force, OutputManifest(directory)
        self.conflict_count = 0

    def has_track(self, file: str) -> bool:
        """Return whether humscope has written a track of the recording `file`."""
        return self._manifest.is_registered(self._get_path(file))

    def write_track(self, outcome: CheckOutcome) -> None:
        """Write the track of `outcome`. A conflict is logged, so that the batch continues."""
        if not isinstance(outcome, Result) or not outcome.file:
            return
        path = self._get_path(outcome.file)
        try:
            self._manifest.register_content(path, format_label_track(outcome), force=self._force)
        except UsageError as error:
            logger.error("%s", error)
            self.conflict_count += 1
        else:
            write_label_track(path, outcome)

    def _get_path(self, file: str) -> Path:
        return self._directory / f"{os.path.relpath(file, self._input_root)}.txt"
