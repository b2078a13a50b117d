"""Runs the monitors of several machines, each in its own thread."""

import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress

from threadpoolctl import threadpool_limits

from humscope.core.errors import AudioError, UsageError
from humscope.kinds.base import load
from humscope.monitor.alerts.dispatcher import AlertDispatcher, AlertSink
from humscope.monitor.config import WatchSettings
from humscope.monitor.machine_monitor import MachineMonitor
from humscope.storage.events import MonitorEvent
from humscope.storage.history import History

logger = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.5
_FIRST_THINNING_DELAY_S = 60
_THINNING_INTERVAL_S = 86_400
# The shutdown timeouts, for all machines and sinks together: of the readings in progress, then of undelivered alerts.
_JOIN_TIMEOUT_S = 2
_FLUSH_TIMEOUT_S = 5


def run_monitors(settings: WatchSettings, on_event: Callable[[MonitorEvent], None], stop: threading.Event) -> None:
    """Monitor every machine of `settings` until `stop` is set or every source is a replay that has ended.

    Args:
        on_event: Called with each event after it is stored, from the machine's thread. Calls never overlap.
        stop: Set it to shut down. This function sets it too when the monitors end.

    Raises:
        UsageError: If two machines have the same name, or an address is invalid.
        AudioError: If a source does not exist, or, after the other machines end, if a replay was unreadable.
        StorageError: As soon as an event cannot be stored.
    """
    lock = threading.Lock()

    def forward_event(event: MonitorEvent) -> None:
        with lock:
            on_event(event)

    models = [load(machine.model) for machine in settings.machines]
    budget_bytes = settings.sound_budget_mb * 1e6
    # Idle BLAS threads busy-wait after each reading, which would cost more CPU time than the reading.
    with History() as history, threadpool_limits(1):
        monitors = [
            MachineMonitor(
                machine, model, history=history, audio_budget_bytes=budget_bytes, on_event=forward_event, stop=stop
            )
            for machine, model in zip(settings.machines, models, strict=True)
        ]
        name, machine_count = Counter(monitor.name for monitor in monitors).most_common(1)[0]
        if machine_count > 1:
            raise UsageError(f'{machine_count} machines are called "{name}". Give each its own name.')
        try:
            for monitor in monitors:
                for sink in _create_sinks(settings, monitor):
                    monitor.publisher.dispatchers.append(AlertDispatcher(sink, monitor.name, history.outbox))
            _run_threads(monitors, history, stop)
        finally:
            _close_dispatchers([dispatcher for monitor in monitors for dispatcher in monitor.publisher.dispatchers])


def _close_dispatchers(dispatchers: Sequence[AlertDispatcher]) -> None:
    deadline = time.monotonic() + _FLUSH_TIMEOUT_S
    with ExitStack() as stack:  # Closes every dispatcher, even if one raises.
        for dispatcher in dispatchers:
            dispatcher.start_shutdown()
            stack.callback(dispatcher.close, deadline=deadline)


def _create_sinks(settings: WatchSettings, monitor: MachineMonitor) -> Iterator[AlertSink]:
    if settings.webhook:
        from humscope.monitor.alerts.webhook import WebhookSink  # Deferred: it imports requests.

        yield WebhookSink(settings.webhook)
    if settings.mqtt:
        from humscope.monitor.alerts.mqtt import MqttSink  # Deferred: it imports paho.

        status = monitor.tracker.get_status()
        yield MqttSink(settings.mqtt, monitor.name, discovery_prefix=settings.discovery_prefix, initial_status=status)


def _run_threads(monitors: Sequence[MachineMonitor], history: History, stop: threading.Event) -> None:
    """The threads are daemons, unlike an executor's, so that a blocked source cannot delay the exit."""
    exits: queue.Queue[BaseException | None] = queue.Queue()

    def run_monitor(monitor: MachineMonitor) -> None:
        try:
            monitor.run_until_stopped()
            exits.put(None)
        except BaseException as error:
            exits.put(error)

    threads = [threading.Thread(target=run_monitor, args=(monitor,), daemon=True) for monitor in monitors]
    for monitor, thread in zip(monitors, threads, strict=True):
        activity = "replaying" if monitor.is_replay else "listening to"
        logger.info("%s: %s %s", monitor.name, activity, monitor.source.name)
        thread.start()
    running_count, replay_errors = len(threads), []
    next_thinning_time = time.monotonic() + _FIRST_THINNING_DELAY_S
    try:
        while running_count and not stop.is_set():
            with suppress(queue.Empty):
                error = exits.get(timeout=_POLL_INTERVAL_S)
                running_count -= 1
                if isinstance(error, AudioError):  # An unreadable replay does not stop the other machines.
                    replay_errors.append(error)
                elif error:
                    raise error
            if time.monotonic() >= next_thinning_time:
                history.thin_readings(now=time.time())
                next_thinning_time += _THINNING_INTERVAL_S
    finally:
        stop.set()
        deadline = time.monotonic() + _JOIN_TIMEOUT_S
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
    if replay_errors:
        raise AudioError(" ".join(map(str, replay_errors)))
