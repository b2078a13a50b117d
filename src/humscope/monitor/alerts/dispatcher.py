"""Delivers one machine's alerts to one sink, in order and at least once, across outages and restarts."""

import logging
import threading
import time
from typing import Protocol

from humscope.core.errors import HumscopeError, StorageError
from humscope.storage.events import MonitorEvent
from humscope.storage.history import AlertOutbox

logger = logging.getLogger(__name__)

#: Exponential backoff. The last delay repeats.
_RETRY_DELAYS_S = (1, 1, 2, 4, 8)
#: Long, because each retry duplicates an alert that was delivered but could not be marked as such.
_STORAGE_RETRY_DELAY_S = 60


class DeliveryError(HumscopeError):
    """An alert was not delivered, and should be retried. The message holds no credentials."""


class AlertSink(Protocol):
    """A destination of alerts.

    Attributes:
        kind: The stable prefix of the sink's key in the outbox.
        name: The address without credentials.
    """

    kind: str
    name: str

    def update_state(self, event: MonitorEvent) -> None:
        """Report the state of the latest event, without blocking and without a guarantee of delivery."""

    def send_alert(self, alert: MonitorEvent) -> None:
        """Block until the destination has acknowledged `alert`.

        Raises:
            DeliveryError: If it has not.
        """

    def close(self) -> None:
        """Release the connection."""


class AlertDispatcher:
    """Drains the outbox of `sink` and `machine_name` in a thread, so that a slow sink never delays the readings.

    Attributes:
        sink_key: The key under which alerts are enqueued for this dispatcher.
    """

    def __init__(self, sink: AlertSink, machine_name: str, outbox: AlertOutbox) -> None:
        self.sink_key = f"{sink.kind}:{machine_name}"
        self._sink, self._machine_name, self._outbox = sink, machine_name, outbox
        self._wakeup, self._cancelled = threading.Event(), threading.Event()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run_delivery_loop, daemon=True)
        self._thread.start()

    def notify_event(self, event: MonitorEvent) -> None:
        """Update the sink's state from a stored event, and wake the delivery thread."""
        self._sink.update_state(event)
        self._wakeup.set()

    def start_shutdown(self) -> None:
        """Let the delivery thread exit once the outbox is empty."""
        self._is_closing = True
        self._wakeup.set()

    def close(self, *, deadline: float) -> None:
        """After `start_shutdown`, deliver alerts until `deadline` of `time.monotonic`, and close the sink.

        Undelivered alerts stay in the outbox.
        """
        self._thread.join(max(deadline - time.monotonic(), 0))
        self._cancelled.set()
        if self._thread.is_alive():
            logger.warning("%s: alerts for %s stay queued until the next start.", self._machine_name, self._sink.name)
        self._sink.close()

    def _run_delivery_loop(self) -> None:
        failure_count = 0
        while not self._cancelled.is_set():
            self._wakeup.clear()
            is_final_pass = self._is_closing
            try:
                self._drain_outbox()
            except (DeliveryError, StorageError) as error:
                if not failure_count and not self._cancelled.is_set():
                    logger.warning("%s: an alert for %s is queued: %s", self._machine_name, self._sink.name, error)
                delay_s = _RETRY_DELAYS_S[min(failure_count, len(_RETRY_DELAYS_S) - 1)]
                self._cancelled.wait(_STORAGE_RETRY_DELAY_S if isinstance(error, StorageError) else delay_s)
                failure_count += 1
                continue
            if failure_count:
                logger.info("%s: the queued alerts were delivered to %s.", self._machine_name, self._sink.name)
            if is_final_pass:
                return
            failure_count = 0
            self._wakeup.wait()

    def _drain_outbox(self) -> None:
        while alerts := self._outbox.list_pending(self.sink_key):
            for alert in alerts:
                self._sink.send_alert(alert)
                self._outbox.mark_delivered(self.sink_key, alert["id"])
