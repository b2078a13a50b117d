"""Monitor events, monitor processes and a virtual microphone for tests."""

import json
import os
import queue
import subprocess
import threading
import time
from contextlib import contextmanager
from dataclasses import asdict

from helpers.processes import HUMSCOPE, TIMEOUT_S, require_program, start_process, wait_until


def add_monitor_event(history, event_type, model, *, recorded_time=None, sink_keys=(), **fields):
    """Store an event of the `ModelRef` `model`, and return its id. `fields` override keys of `MonitorEvent`."""
    event = {
        "event": event_type,
        "offset_s": 10.0,
        "time": "2027-01-15T08:00:00+00:00",
        "name": model.name,
        "state": "ok",
        "alarms": [],
        "verdict": "abnormal",
        "reason": "A new tone.",
        **dict.fromkeys(["severity", "cause", "score", "threshold", "label", "level_dbfs", "level_change_db"]),
        "model": asdict(model),
        "replay": False,
    }
    return history.add_event(event | fields, recorded_time=recorded_time, sink_keys=sink_keys)


def contains_secret(secret, home_directory, *outputs):
    """Return whether `secret` occurs in a file under `home_directory` or in the text of one of `outputs`."""
    file_contents = [path.read_bytes() for path in home_directory.rglob("*") if path.is_file()]
    return secret in str(outputs) or any(secret.encode() in content for content in file_contents)


class MonitorProcess:
    """A running `humscope watch --json`. `events` holds the events that were consumed so far."""

    def __init__(self, process):
        self.process, self.events = process, []
        self._output_lines, self._error_lines = queue.Queue(), []
        self._readers = [
            threading.Thread(target=self._read_output),
            threading.Thread(target=self._error_lines.extend, args=(process.stderr,)),
        ]
        for reader in self._readers:
            reader.start()

    @property
    def errors(self):
        return "".join(self._error_lines)

    def wait_for_event(self, event_type, **expected_fields):
        """Consume events up to the next one of `event_type` that has `expected_fields`, and return it."""
        deadline = time.monotonic() + TIMEOUT_S
        while line := self._output_lines.get(timeout=max(deadline - time.monotonic(), 0)):
            self.events.append(event := json.loads(line))
            if event["event"] == event_type and expected_fields.items() <= event.items():
                return event
        raise AssertionError(f"the monitor exited without the event {event_type!r}: {self.errors}")

    def wait_for_exit(self):
        """Consume the remaining events, and return the exit code."""
        status = self.process.wait(TIMEOUT_S)
        for reader in self._readers:
            reader.join()
        while not self._output_lines.empty():
            if (line := self._output_lines.get()).endswith("\n"):  # SIGKILL can truncate the last line.
                self.events.append(json.loads(line))
        return status

    def terminate_process(self):
        """Send SIGTERM, and return the exit code."""
        self.process.terminate()
        return self.wait_for_exit()

    def _read_output(self):
        for line in self.process.stdout:
            self._output_lines.put(line)
        self._output_lines.put("")


@contextmanager
def start_monitor(*arguments, **options):
    """Yield a `MonitorProcess`, and kill it on exit. `options` are those of `subprocess.Popen`."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with start_process(*HUMSCOPE, "watch", "--json", *arguments, **pipes, **options) as process:
        monitor = MonitorProcess(process)
        try:
            yield monitor
        finally:
            process.kill()
            monitor.wait_for_exit()


@contextmanager
def start_virtual_microphone(runtime_directory, audio_path):
    """Run a private PulseAudio server whose only input plays `audio_path`, and yield its clients' environment."""
    runtime_directory.mkdir()
    alsa_config, socket_path = runtime_directory / "asound.conf", runtime_directory / "s"
    alsa_config.write_text("pcm.default { type pulse hint.description 'virtual' }\n")
    environment = os.environ | {
        **dict.fromkeys(["HOME", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME"], str(runtime_directory)),
        "PULSE_SERVER": f"unix:{socket_path}",
        "ALSA_CONFIG_PATH": str(alsa_config),  # Hides every real audio device.
        "DBUS_SESSION_BUS_ADDRESS": "disabled:",
    }
    modules = (f"module-native-protocol-unix socket={socket_path} auth-anonymous=1", "module-null-sink norewinds=1")
    server = (require_program("pulseaudio"), "-n", "--exit-idle-time=-1", "--use-pid-file=no", "--disable-shm")
    with start_process(*server, *(f"--load={module}" for module in modules), env=environment):
        probe = (require_program("pactl"), "get-sink-volume", "null")
        wait_until(lambda: subprocess.run(probe, env=environment, capture_output=True).returncode == 0, "PulseAudio")
        with start_process(require_program("paplay"), audio_path, env=environment):
            yield environment
