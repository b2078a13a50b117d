"""Scores a machine's audio blocks with the latest revision of its model."""

import logging

import numpy as np

from humscope.core.errors import AudioError, HumscopeError
from humscope.core.paths import META_FILE
from humscope.core.results import Result
from humscope.kinds.base import Model, load
from humscope.monitor.config import MachineSettings
from humscope.monitor.sources.base import AudioBlock
from humscope.preprocessing.audio import Recording

logger = logging.getLogger(__name__)


class BlockScorer:
    """Applies a model with the options of one machine.

    Args:
        model: The initial revision.
        settings: The options of `Model.check`.
        machine_name: The prefix of log messages.
        source_name: The path of errors about a block that comes from no file.

    Attributes:
        model: The revision in use.
    """

    def __init__(self, model: Model, settings: MachineSettings, *, machine_name: str, source_name: str) -> None:
        self.model = model
        self._settings, self._machine_name, self._source_name = settings, machine_name, source_name
        self._model_mtime_ns = self._read_model_mtime_ns()

    def reload_changed_model(self) -> None:
        """Load the model again if it was saved since, as after feedback. On failure, keep the revision in use."""
        if (mtime_ns := self._read_model_mtime_ns()) in (None, self._model_mtime_ns):
            return
        self._model_mtime_ns = mtime_ns
        try:
            self.model = load(self.model.directory)
            logger.info("%s: loaded revision %d.", self._machine_name, self.model.revision)
        except HumscopeError as error:
            logger.warning("%s: keeping revision %d. %s", self._machine_name, self.model.revision, error)

    def score_block(self, block: AudioBlock) -> Result:
        """Return the reading of `block`.

        Raises:
            AudioError: If the block lacks the configured channel, or its samples are invalid.
        """
        try:
            return self.model.check(
                block.samples,
                block.rate,
                channel=self._settings.channel,
                machine=self._settings.machine,
                fixed_microphone=self._settings.fixed_microphone,
            )
        except AudioError as error:
            raise AudioError(error.detail, path=block.file or self._source_name, advice=error.advice) from error

    def read_scored_channel(self, block: AudioBlock) -> np.ndarray:
        """Return the channel of `block` that the model scores, with shape (samples,) and at `block.rate`."""
        return Recording(
            block.samples, source_rate=block.rate, channel=self._settings.channel, prefer_channel=self.model.channel
        ).read()

    def _read_model_mtime_ns(self) -> int | None:
        try:
            return (self.model.directory / META_FILE).stat().st_mtime_ns if self.model.directory else None
        except OSError:
            return None
