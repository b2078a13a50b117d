"""The loop of one monitored machine: read a block from its source, score it, update the state, publish the events."""

import logging
import re
import threading
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path

from humscope.core.errors import AudioError
from humscope.core.results import Result
from humscope.kinds.base import Model
from humscope.monitor.config import MICROPHONE_PATTERN, MachineSettings, is_path
from humscope.monitor.publisher import EventPublisher
from humscope.monitor.scoring import BlockScorer
from humscope.monitor.sources.base import AudioBlock, AudioSource, FileReplay
from humscope.monitor.sources.directory import RecorderDirectory
from humscope.monitor.sources.microphone import Microphone
from humscope.monitor.sources.stream import NetworkStream
from humscope.monitor.state import PendingEvent, StateTracker
from humscope.storage.events import MonitorEvent
from humscope.storage.history import DirectoryCursors, History

logger = logging.getLogger(__name__)

#: Exponential backoff. The last delay repeats.
_RECONNECT_DELAYS_S = (1, 2, 4, 8)
#: The number of recent transitions, of replays too, that are searched for the last one of a live source.
_MAX_RESTORE_ENTRIES = 1000
_DEFAULT_TIMEOUT_S = 10
#: Longer, because a recorder delivers its audio one file at a time.
_DEFAULT_DIRECTORY_TIMEOUT_S = 120
#: The user info or the query of an address whose scheme was omitted.
_CREDENTIALS_PATTERN = re.compile(r":.*@|\?.*=")


class MachineMonitor:
    """Connects a machine's source, scorer, state and publisher, and reconnects the source when it fails.

    Args:
        audio_budget_bytes: The disk space for the alarm audio of all machines together.
        on_event: Called with each event, after it is stored in `history`.
        stop: Ends `run_until_stopped` when set.

    Raises:
        UsageError: If the source is an invalid address.
        AudioError: If it is a path that does not exist.
        MissingExtraError: If it is a microphone, and PortAudio is not installed.
    """

    def __init__(
        self,
        settings: MachineSettings,
        model: Model,
        *,
        history: History,
        audio_budget_bytes: float,
        on_event: Callable[[MonitorEvent], None],
        stop: threading.Event,
    ) -> None:
        # Normalize whitespace, so that a pasted no-break space does not start a separate history.
        self.name = " ".join((settings.name or model.ref.name).split())
        self.source = _create_source(settings, machine_name=self.name, cursors=history.cursors, stop=stop)
        self.is_replay = isinstance(self.source, FileReplay)
        self.tracker = StateTracker(settings)
        self.publisher = EventPublisher(
            history, self.name, is_replay=self.is_replay, audio_budget_bytes=audio_budget_bytes, on_event=on_event
        )
        self._scorer = BlockScorer(model, settings, machine_name=self.name, source_name=self.source.name)
        self._stop = stop
        self._reconnect_count = 0
        if not self.is_replay:
            self._restore_open_alarms(history, model.id)

    def run_until_stopped(self) -> None:
        """Process audio until `stop` is set or a replay ends.

        Raises:
            AudioError: If a replayed file cannot be read. A live source is reconnected instead.
            StorageError: If an event cannot be stored.
        """
        if self.is_replay:
            self._process_source()
            return
        while not self._stop.is_set():
            try:
                self._process_source()
            except AudioError as error:
                if not self._stop.is_set():
                    self._publish_events(self.tracker.mark_source_lost(str(error)))
            self._stop.wait(_RECONNECT_DELAYS_S[min(self._reconnect_count, len(_RECONNECT_DELAYS_S) - 1)])
            self._reconnect_count += 1

    def _process_source(self) -> None:
        with closing(self.source.read_blocks()) as blocks:
            for block in blocks:
                if self._stop.is_set():
                    return
                if self._process_block(block).cause != "silent":
                    self._reconnect_count = 0
                elif block.file is None:
                    return  # Reconnecting often recovers a hung device.

    def _process_block(self, block: AudioBlock) -> Result:
        self._scorer.reload_changed_model()
        result = self._scorer.score_block(block)
        self.publisher.append_audio(self._scorer.read_scored_channel(block), block.rate)
        was_lost = self.tracker.is_source_lost
        events = self.tracker.add_reading(
            result, file=block.file, source_name=self.source.name, false_alarms=self._scorer.model.false_alarms
        )
        if was_lost and not self.tracker.is_source_lost:
            logger.info("%s: the source has recovered.", self.name)
        self._publish_events(events)
        return result

    def _publish_events(self, events: Iterable[PendingEvent]) -> None:
        for event in events:
            self.publisher.publish_event(event, self.tracker.get_status(), self._scorer.model.ref)

    def _restore_open_alarms(self, history: History, model_id: str) -> None:
        """Resume the stored alarm state, so that a restart neither repeats an alarm nor omits its "clear"."""
        entries = history.list_entries(
            model_id, events=("alarm", "clear"), machine=self.name, limit=_MAX_RESTORE_ENTRIES
        )
        if alarms := next((entry.details.alarms for entry in entries if not entry.details.replay), None):
            self.tracker.rule.open_alarms = set(alarms)
            logger.warning("%s: an alarm from before this start is still open.", self.name)


def _create_source(
    settings: MachineSettings, *, machine_name: str, cursors: DirectoryCursors, stop: threading.Event
) -> AudioSource:
    """Return the source of `settings.source`, without connecting to it."""
    source, timeout_s = settings.source, settings.lost_after_s or _DEFAULT_TIMEOUT_S
    if match := MICROPHONE_PATTERN.fullmatch(source):
        channel_count = (settings.channel or 0) + 1
        return Microphone(match["device"] or "", channel_count=channel_count, timeout_s=timeout_s, stop=stop)
    if not is_path(source):
        return NetworkStream(source, timeout_s=timeout_s, stop=stop)
    path = Path(source)
    if path.is_dir():
        timeout_s = settings.lost_after_s or _DEFAULT_DIRECTORY_TIMEOUT_S
        return RecorderDirectory(path, machine_name=machine_name, cursors=cursors, timeout_s=timeout_s, stop=stop)
    if not path.exists():
        raise AudioError(
            "no such file or directory. A stream starts with rtsp:// or http://; a microphone is mic.",
            path="The source" if _CREDENTIALS_PATTERN.search(source) else source,
        )
    return FileReplay(path)
