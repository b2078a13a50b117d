import base64
import json
import re
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from paho.mqtt.client import CallbackAPIVersion, Client

from helpers.audio import RATE, simulate_states, write_states
from helpers.monitor import contains_secret, start_monitor
from helpers.processes import get_free_port, is_listening, require_program, start_process, wait_until
from humscope.monitor import runner
from humscope.monitor.alerts.dispatcher import DeliveryError
from humscope.monitor.alerts.mqtt import to_topic_id
from humscope.preprocessing.writing import write_wav

SECRET = "hunter2"
PASSWORD, ENCODED_PASSWORD = f"{SECRET}/#", f"{SECRET}%2F%23"


class MosquittoBroker:
    """A broker on loopback with one user. It can be restarted on the same port."""

    def __init__(self, directory):
        self.port = get_free_port()
        self.address = f"mqtt://plant:{ENCODED_PASSWORD}@127.0.0.1:{self.port}"
        self._config_path = directory / "mosquitto.conf"
        password_path = directory / "users"
        subprocess.run([require_program("mosquitto_passwd"), "-c", "-b", password_path, "plant", PASSWORD], check=True)
        # Without "user root", a broker that root starts drops to a user who cannot read `directory`.
        self._config_path.write_text(f"user root\nlistener {self.port} 127.0.0.1\npassword_file {password_path}\n")

    @contextmanager
    def start_server(self):
        """Run the broker, and yield a subscriber to every topic."""
        with start_process(require_program("mosquitto"), "-c", self._config_path):
            wait_until(lambda: is_listening(self.port), "Mosquitto")
            subscriber = Subscriber(self.port)
            try:
                yield subscriber
            finally:
                subscriber.client.disconnect()
                subscriber.client.loop_stop()


class Subscriber:
    def __init__(self, port):
        self.messages, subscribed = [], threading.Event()
        self.client = Client(CallbackAPIVersion.VERSION2)
        self.client.username_pw_set("plant", PASSWORD)
        self.client.on_message = lambda _, __, message: self.messages.append((message.topic, message.payload.decode()))
        self.client.on_subscribe = lambda *_: subscribed.set()
        self.client.connect("127.0.0.1", port)
        self.client.subscribe("#", qos=1)
        self.client.loop_start()
        wait_until(subscribed.is_set)

    def get_payloads(self, topic):
        return [payload for name, payload in list(self.messages) if name == topic]

    def get_json_payloads(self, topic):
        return [json.loads(payload) for payload in self.get_payloads(topic)]


@pytest.fixture
def broker(tmp_path):
    return MosquittoBroker(tmp_path)


@pytest.fixture
def webhook():
    """An HTTP server that responds with each of its `error_statuses` once, and then accepts and records requests."""

    class WebhookHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = server.error_statuses.pop(0) if server.error_statuses else 204
            if status == 204:
                server.posts.append((self.path, self.headers, body))
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        server.posts, server.error_statuses = [], []
        server.address = f"http://plant:{ENCODED_PASSWORD}@127.0.0.1:{server.server_port}/hooks/{SECRET}?key={SECRET}"
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


def test_mqtt_publishes_discovery_state_and_last_will(broker, pump_directory, home_directory, tmp_path):
    (directory := tmp_path / "recorder").mkdir()
    config_topic = "homeassistant/binary_sensor/humscope_pump/problem/config"
    with (
        broker.start_server() as subscriber,
        start_monitor(directory, "--model", pump_directory, "--mqtt", broker.address) as monitor,
    ):
        (config,) = wait_until(lambda: subscriber.get_json_payloads(config_topic))
        assert (config["device_class"], config["value_template"]) == ("problem", "{{ value_json.problem }}")
        assert (config["unique_id"], config["device"]["name"]) == ("humscope_pump_problem", "pump")
        assert wait_until(lambda: subscriber.get_payloads(config["availability_topic"])) == ["online"]

        write_states(directory / "1.wav", "ok", "silence", *["fault"] * 4)
        wait_until(lambda: "ON" in [state["problem"] for state in subscriber.get_json_payloads(config["state_topic"])])
        states = [(state["state"], state["problem"]) for state in subscriber.get_json_payloads(config["state_topic"])]
        assert list(dict.fromkeys(states)) == [
            ("cannot_judge", None),
            ("ok", "OFF"),
            ("source_lost", None),
            ("alarm", "ON"),
        ]

        subscriber.client.publish("homeassistant/status", "online")
        wait_until(
            lambda: (
                len(subscriber.get_payloads(config_topic))
                == len(subscriber.get_payloads(config["availability_topic"]))
                == 2
            ),
            "the republished discovery",
        )
        monitor.process.kill()
        wait_until(lambda: subscriber.get_payloads(config["availability_topic"])[-1] == "offline", "the last will")
    assert not contains_secret(SECRET, home_directory, monitor.errors, monitor.events, subscriber.messages)


def test_alarm_during_broker_outage_is_delivered_after_reconnect(broker, pump_directory, home_directory, tmp_path):
    (directory := tmp_path / "recorder").mkdir()
    with start_monitor(directory, "--model", pump_directory, "--mqtt", broker.address) as monitor:
        with broker.start_server() as subscriber:
            wait_until(lambda: subscriber.get_payloads("humscope/pump/availability"))
        write_states(directory / "1.wav", *["fault"] * 4)
        alarm = monitor.wait_for_event("alarm")
        with broker.start_server() as subscriber:
            assert wait_until(lambda: subscriber.get_json_payloads("humscope/pump/event"))[0]["id"] == alarm["id"]
            state = wait_until(lambda: subscriber.get_json_payloads("humscope/pump/state"))[-1]
            assert (state["problem"], state["severity"]) == ("ON", "critical")
            assert monitor.terminate_process() == 0
            wait_until(lambda: subscriber.get_payloads("humscope/pump/availability") == ["online", "offline"])
    assert "alerts are queued" in monitor.errors
    assert not contains_secret(SECRET, home_directory, monitor.errors)


def test_queued_alerts_survive_sigkill_and_are_delivered_once_in_order(broker, pump_directory, run_replay, tmp_path):
    path = write_states(tmp_path / "1.wav", *["fault"] * 4, *["ok"] * 7)
    with start_monitor(path, "--model", pump_directory, "--mqtt", broker.address) as monitor:
        expected_ids = [monitor.wait_for_event("alarm")["id"], monitor.wait_for_event("clear")["id"]]
    with broker.start_server() as subscriber:
        for _ in range(2):
            run_replay(write_states(tmp_path / "2.wav", "ok"), "--mqtt", broker.address)
        wait_until(lambda: subscriber.get_payloads("humscope/pump/availability").count("offline") == 2)
        assert [alert["id"] for alert in subscriber.get_json_payloads("humscope/pump/event")] == expected_ids


def test_rejected_password_is_reported_but_not_printed(broker, run_cli, pump_directory, tmp_path):
    with broker.start_server():
        address = broker.address.replace(ENCODED_PASSWORD, SECRET)
        status, _, errors = run_cli(
            "watch", write_states(tmp_path / "1.wav", "ok"), "--model", pump_directory, "--mqtt", address
        )
    assert status == 0
    assert "refused the connection" in errors
    assert SECRET not in errors


def test_webhook_retries_and_preserves_order(webhook, run_cli, pump_directory, home_directory, tmp_path):
    webhook.error_statuses.append(503)
    path = write_states(tmp_path / "1.wav", *["fault"] * 4, *["ok"] * 7)
    status, output, errors = run_cli(
        "watch", path, "--model", pump_directory, "--name", 'Pump "3"', "--webhook", webhook.address
    )
    assert status == 0
    assert [body["event"] for _, _, body in webhook.posts] == ["alarm", "clear"]
    target, headers, alarm = webhook.posts[0]
    assert target == f"/hooks/{SECRET}?key={SECRET}"
    assert headers["Content-Type"] == "application/json"
    assert base64.b64decode(headers["Authorization"].removeprefix("Basic ")).decode() == f"plant:{PASSWORD}"
    assert alarm["text"].startswith('Pump "3": alarm.')
    assert [body["severity"] for _, _, body in webhook.posts] == ["critical", "ok"]
    assert "status 503" in errors
    assert not contains_secret(SECRET, home_directory, output, errors)


def test_webhook_is_alerted_when_scoring_stops_and_resumes(webhook, run_replay, tmp_path):
    samples = np.concatenate(
        [simulate_states("silence", "ok"), 100 * simulate_states(*["fault"] * 5), simulate_states("ok", "ok")]
    )
    run_replay(write_wav(tmp_path / "1.wav", samples, RATE), "--webhook", webhook.address)
    alerts = [(body["state"], body["offset_s"]) for _, _, body in webhook.posts]
    assert alerts == [("source_lost", 10), ("ok", 20), ("cannot_judge", 60), ("ok", 80)]


def test_permanently_rejected_alert_does_not_block_the_next(webhook, run_replay, tmp_path):
    webhook.error_statuses.append(400)
    run_replay(write_states(tmp_path / "1.wav", *["fault"] * 4, *["ok"] * 7), "--webhook", webhook.address)
    assert [body["event"] for _, _, body in webhook.posts] == ["clear"]


def test_shutdown_timeout_is_shared_by_all_sinks(run_cli, pump_directory, tmp_path, monkeypatch):
    join_timeouts_s, join_thread = [], threading.Thread.join

    def record_join(thread, timeout=None):
        join_timeouts_s.append(timeout)
        join_thread(thread, timeout)

    def reject_alert(_alert):
        raise DeliveryError("the sink is down.")

    sinks = [Mock(kind=kind, send_alert=reject_alert) for kind in ("webhook", "mqtt")]
    monkeypatch.setattr(runner, "_create_sinks", lambda *_: sinks)
    monkeypatch.setattr(runner, "_JOIN_TIMEOUT_S", 0)
    monkeypatch.setattr(runner, "_FLUSH_TIMEOUT_S", 0.2)
    monkeypatch.setattr(threading.Thread, "join", record_join)
    status, _, errors = run_cli("watch", write_states(tmp_path / "1.wav", *["fault"] * 4), "--model", pump_directory)
    assert (status, errors.count("stay queued until the next start")) == (0, 2)
    assert sum(filter(None, join_timeouts_s)) <= 0.2 + 1e-6
    assert [sink.close.call_count for sink in sinks] == [1, 1]


@given(st.sets(st.text("a/+# _펌", min_size=1, max_size=3), min_size=2))
def test_topic_ids_are_distinct_and_valid_for_discovery(names):
    assert len({to_topic_id(name) for name in names}) == len(names)
    assert all(re.fullmatch(r"[A-Za-z0-9_-]+", to_topic_id(name)) for name in names)
