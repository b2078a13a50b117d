"""The alert sink that publishes to an MQTT broker, with discovery messages for Home Assistant."""

import hashlib
import json
import logging
import re
import threading
from contextlib import suppress
from typing import override
from urllib.parse import unquote

from paho.mqtt.client import Client, MQTTMessage, MQTTMessageInfo
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from humscope.monitor.alerts.dispatcher import AlertSink, DeliveryError
from humscope.monitor.config import CERTIFICATE_ADVICE, parse_address, redact_address
from humscope.storage.events import MonitorEvent, MonitorStatus

logger = logging.getLogger(__name__)

_PORTS_BY_SCHEME = {"mqtt": 1883, "mqtts": 8883}
_KEEPALIVE_S = 30
_RESPONSE_TIMEOUT_S = 3
_STATE_KEYS = ("state", "time", "verdict", "severity", "score", "threshold", "level_dbfs", "label", "reason")
#: The Home Assistant component and options of each key of the state message that is an entity.
_ENTITIES: dict[str, tuple[str, dict[str, str | int]]] = {
    "problem": ("binary_sensor", {"name": "Problem", "device_class": "problem"}),
    "state": ("sensor", {"name": "State"}),
    "score": ("sensor", {"name": "Score", "state_class": "measurement", "suggested_display_precision": 2}),
    "level_dbfs": ("sensor", {"name": "Level", "state_class": "measurement", "unit_of_measurement": "dBFS"}),
}


class MqttSink(AlertSink):
    """One machine's connection, which is made and restored in the background.

    Machines cannot share a connection, because each needs its own last will.

    Args:
        address: mqtt://[USER:PASSWORD@]HOST[:PORT], or mqtts:// for TLS.
        machine_name: Determines the topics.
        discovery_prefix: The topic prefix of Home Assistant's discovery.
        initial_status: The state to publish before the first event.

    Raises:
        UsageError: If `address` is invalid.
    """

    kind = "mqtt"

    def __init__(
        self, address: str, machine_name: str, *, discovery_prefix: str, initial_status: MonitorStatus
    ) -> None:
        parts = parse_address(address, _PORTS_BY_SCHEME, description="the MQTT broker")
        self.name = redact_address(address)
        self._machine_name, self._discovery_prefix = machine_name, discovery_prefix
        self._status = initial_status
        self._status_lock = threading.Lock()  # Without it, a republished state could overwrite a newer one.
        self._connected, self._connection_attempted = threading.Event(), threading.Event()
        self._failure_cause = ""
        self._is_closing = False
        self._client = client = Client(CallbackAPIVersion.VERSION2)
        if parts.username:
            client.username_pw_set(unquote(parts.username), unquote(parts.password or ""))
        unreachable_cause = "the broker is unreachable"
        if parts.scheme == "mqtts":
            client.tls_set()
            unreachable_cause += f" or not trusted. {CERTIFICATE_ADVICE}"
        client.will_set(_format_topic(machine_name, "availability"), "offline", qos=1, retain=True)
        client.reconnect_delay_set(min_delay=1, max_delay=8)
        client.on_connect, client.on_message = self._handle_connect, self._handle_birth_message
        client.on_connect_fail = lambda *_: self._handle_failure(unreachable_cause)
        client.on_disconnect = lambda *_: self._handle_failure(self._failure_cause or "the connection was lost")
        client.connect_async(str(parts.hostname), parts.port or _PORTS_BY_SCHEME[parts.scheme], _KEEPALIVE_S)
        client.loop_start()

    @override
    def update_state(self, event: MonitorEvent) -> None:
        with self._status_lock:
            self._status = event.copy()
        self._publish_state()

    @override
    def send_alert(self, alert: MonitorEvent) -> None:
        if not self._connected.wait(_RESPONSE_TIMEOUT_S):
            raise DeliveryError(f"{self._failure_cause or 'the broker does not respond'}.")
        # Retained, so that a subscriber that reconnects late to a restarted broker still receives the latest alert.
        if not _wait_for_acknowledgment(self._publish_retained("event", json.dumps(alert))):
            raise DeliveryError("the broker did not acknowledge it.")

    @override
    def close(self) -> None:
        self._connection_attempted.wait(_RESPONSE_TIMEOUT_S)  # A short replay can end before the broker responds.
        self._is_closing = True
        if self._connected.is_set():
            _wait_for_acknowledgment(self._publish_retained("availability", "offline"))
        self._client.disconnect()
        self._client.loop_stop()

    def _handle_connect(
        self, client: Client, _userdata: object, _flags: object, reason: ReasonCode, _properties: object
    ) -> None:
        if reason.is_failure:
            self._handle_failure(f"the broker refused the connection ({reason})")
            return
        if self._failure_cause:
            logger.info("%s: connected to %s.", self._machine_name, self.name)
        self._failure_cause = ""
        self._connected.set()
        client.subscribe(f"{self._discovery_prefix}/status")
        self._publish_discovery()
        self._connection_attempted.set()

    def _handle_birth_message(self, _client: Client, _userdata: object, message: MQTTMessage) -> None:
        if message.payload == b"online" and not self._is_closing:
            self._publish_discovery()

    def _handle_failure(self, cause: str) -> None:
        self._connected.clear()
        if not self._failure_cause and not self._is_closing:
            logger.warning("%s: %s: %s. Reconnecting; alerts are queued.", self._machine_name, self.name, cause)
        self._failure_cause = cause
        self._connection_attempted.set()

    def _publish_discovery(self) -> None:
        device_id = f"humscope_{to_topic_id(self._machine_name)}"
        for key, (component, options) in _ENTITIES.items():
            config = {
                **options,
                "unique_id": f"{device_id}_{key}",
                "state_topic": _format_topic(self._machine_name, "state"),
                "value_template": f"{{{{ value_json.{key} }}}}",
                "availability_topic": _format_topic(self._machine_name, "availability"),
                "device": {"identifiers": [device_id], "name": self._machine_name, "manufacturer": "humscope"},
                "origin": {"name": "humscope"},
            }
            topic = f"{self._discovery_prefix}/{component}/{device_id}/{key}/config"
            self._client.publish(topic, json.dumps(config), qos=1, retain=True)
        self._publish_state()
        self._publish_retained("availability", "online")

    def _publish_state(self) -> None:
        if self._connected.is_set():
            with self._status_lock:
                self._publish_retained("state", _format_state_message(self._status), qos=0)

    def _publish_retained(self, subtopic: str, payload: str, *, qos: int = 1) -> MQTTMessageInfo:
        return self._client.publish(_format_topic(self._machine_name, subtopic), payload, qos=qos, retain=True)


def to_topic_id(machine_name: str) -> str:
    """Return an identifier of the characters that a discovery topic allows. A hash keeps altered names distinct."""
    sanitized_name = re.sub(r"[^A-Za-z0-9_-]+", "_", machine_name)
    if sanitized_name == machine_name:
        return machine_name
    return f"{sanitized_name.strip('_')}_{hashlib.sha256(machine_name.encode()).hexdigest()[:6]}"


def _format_topic(machine_name: str, subtopic: str) -> str:
    return f"humscope/{to_topic_id(machine_name)}/{subtopic}"


def _format_state_message(status: MonitorStatus) -> str:
    """While no audio is scored, "problem" is null, which Home Assistant shows as unknown."""
    problem = "ON" if status["alarms"] else "OFF" if status["state"] in ("ok", "idle") else None
    return json.dumps({"problem": problem, **{key: status.get(key) for key in _STATE_KEYS}})


def _wait_for_acknowledgment(message: MQTTMessageInfo) -> bool:
    with suppress(RuntimeError, ValueError):  # paho raises them if the connection is lost first.
        message.wait_for_publish(_RESPONSE_TIMEOUT_S)
        return message.is_published()
    return False
