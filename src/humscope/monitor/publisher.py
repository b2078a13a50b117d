"""Publishes one machine's events: to the history, then to the alert sinks, then to the caller.

The audio around an alarm is saved within a disk budget. The monitor writes no other audio.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from humscope.core.errors import StorageError
from humscope.core.results import ModelRef
from humscope.monitor.alerts.dispatcher import AlertDispatcher
from humscope.monitor.state import PendingEvent
from humscope.storage.audio_store import AudioStore
from humscope.storage.events import MonitorEvent, MonitorStatus
from humscope.storage.history import History

logger = logging.getLogger(__name__)

#: The evaluation window of the default alarm rule, so that a file holds every reading that raised the alarm.
_PRE_ALARM_S = 60
_POST_ALARM_S = 20
_WAV_HEADER_BYTES = 44
_BYTES_PER_SAMPLE = 2
#: The machines of a process share one budget.
_budget_lock = threading.Lock()


@dataclass
class _Capture:
    model_id: str
    entry_id: int
    blocks: list[np.ndarray]
    remaining_s: float = _POST_ALARM_S


class AlarmRecorder:
    """Buffers the last minute of one machine's audio in memory, and saves it on an alarm.

    Args:
        store: The destination, which all machines share.
        budget_bytes: The limit on the total size of `store`. The oldest files are evicted first.
    """

    def __init__(self, store: AudioStore, *, budget_bytes: float) -> None:
        self._store, self._budget_bytes = store, budget_bytes
        self._buffer: deque[np.ndarray] = deque()
        self._captures: list[_Capture] = []
        self._rate = 0

    def append_samples(self, samples: np.ndarray, rate: int) -> None:
        """Add audio to the buffer and to the files of recent alarms.

        Args:
            samples: Shape (samples,).
            rate: The sample rate in Hz. A change empties the buffer and ends every capture.
        """
        if rate != self._rate:
            self._buffer.clear()
            self._captures, self._rate = [], rate
        self._buffer.append(samples)
        while sum(map(len, self._buffer)) - len(self._buffer[0]) >= _PRE_ALARM_S * rate:
            self._buffer.popleft()
        for capture in self._captures:
            capture.blocks.append(samples)
            capture.remaining_s -= len(samples) / rate
        self._captures = [
            capture for capture in self._captures if self._write_capture(capture) and capture.remaining_s > 0
        ]

    def start_capture(self, model_id: str, entry_id: int) -> Path | None:
        """Save the buffer as the audio of the history entry `entry_id`. The next 20 s are appended as they arrive.

        Returns:
            The file, or None if it exceeds the budget or could not be written.
        """
        capture = _Capture(model_id, entry_id, list(self._buffer))
        if path := self._write_capture(capture):
            self._captures.append(capture)
        return path if path and path.exists() else None

    def _write_capture(self, capture: _Capture) -> Path | None:
        samples = np.concatenate(capture.blocks)
        if _BYTES_PER_SAMPLE * len(samples) + _WAV_HEADER_BYTES > self._budget_bytes:
            return None
        try:
            with _budget_lock:
                path = self._store.write_samples(capture.model_id, capture.entry_id, samples, self._rate)
                self._store.evict_oldest(self._budget_bytes)  # After the write, so that a failed one evicts nothing.
        except StorageError as error:
            logger.warning("The alarm's audio was not saved: %s", error)
            return None
        return path


class EventPublisher:
    """Stores each event before anything else receives it, so that a crash loses no event that was reported.

    Args:
        machine_name: The `name` of every event.
        is_replay: The `replay` of every event.
        audio_budget_bytes: The disk space for the alarm audio of all machines together.
        on_event: Called with each stored event.

    Attributes:
        dispatchers: One for each alert sink. Add them before the first event.
    """

    def __init__(
        self,
        history: History,
        machine_name: str,
        *,
        is_replay: bool,
        audio_budget_bytes: float,
        on_event: Callable[[MonitorEvent], None],
    ) -> None:
        self.dispatchers: list[AlertDispatcher] = []
        self._history, self._machine_name = history, machine_name
        self._is_replay, self._on_event = is_replay, on_event
        self._recorder = AlarmRecorder(history.audio, budget_bytes=audio_budget_bytes)
        self._offset_s = 0.0

    def append_audio(self, samples: np.ndarray, rate: int) -> None:
        """Advance `offset_s` by the audio of a reading, and buffer that audio for alarms.

        Args:
            samples: Shape (samples,).
            rate: The sample rate in Hz.
        """
        self._offset_s += len(samples) / rate
        self._recorder.append_samples(samples, rate)

    def publish_event(self, pending: PendingEvent, status: MonitorStatus, model: ModelRef) -> None:
        """Complete `pending` with the machine's `status` and `model`, and publish it.

        Raises:
            StorageError: If the event cannot be stored. It is then not published at all.
        """
        now = time.time()
        event: MonitorEvent = {
            "event": pending.event_type,
            "offset_s": round(self._offset_s, 3),
            "time": datetime.fromtimestamp(now, UTC).isoformat(timespec="seconds"),
            "name": self._machine_name,
            **status,
            **pending.payload,
            "model": {"name": model.name, "id": model.id, "revision": model.revision},
            "replay": self._is_replay,
        }
        sink_keys = [dispatcher.sink_key for dispatcher in self.dispatchers] if pending.should_alert else []
        event["id"] = self._history.add_event(event, recorded_time=now, sink_keys=sink_keys)
        if pending.event_type == "alarm":
            audio_path = self._recorder.start_capture(model.id, event["id"])
            event["sound"] = str(audio_path) if audio_path else None
        for dispatcher in self.dispatchers:
            dispatcher.notify_event(event)
        self._on_event(event)
