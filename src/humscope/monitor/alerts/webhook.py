"""The alert sink that posts JSON to an HTTP endpoint."""

import json
import logging
import os
from http import HTTPStatus
from typing import override
from urllib.parse import unquote_to_bytes

import requests
from requests.auth import HTTPBasicAuth

from humscope.monitor.alerts.dispatcher import AlertSink, DeliveryError
from humscope.monitor.config import CERTIFICATE_ADVICE, parse_address, redact_address
from humscope.storage.events import MonitorEvent

logger = logging.getLogger(__name__)

_TIMEOUT_S = 10
#: These reject the alert itself, so retrying it would block every later alert.
_PERMANENT_FAILURES = (HTTPStatus.BAD_REQUEST, HTTPStatus.CONTENT_TOO_LARGE, HTTPStatus.UNPROCESSABLE_CONTENT)


class WebhookSink(AlertSink):
    """Posts each alert to `address`, with a summary in the additional key "text".

    Raises:
        UsageError: If `address` is not an HTTP or HTTPS URL.
    """

    kind = "webhook"

    def __init__(self, address: str) -> None:
        parts = parse_address(address, ("https", "http"), description="the webhook")
        self.name = redact_address(address)
        self._address = address
        # As bytes, because requests would encode a string as Latin-1.
        credentials = unquote_to_bytes(parts.username or ""), unquote_to_bytes(parts.password or "")
        self._auth = HTTPBasicAuth(*credentials) if any(credentials) else None
        logging.getLogger("urllib3").setLevel(logging.ERROR)  # Its warnings include the full URL.

    @override
    def update_state(self, event: MonitorEvent) -> None:
        """Do nothing: a webhook receives only alerts."""

    @override
    def send_alert(self, alert: MonitorEvent) -> None:
        subject = alert["state"] if alert["event"] == "reading" else alert["event"]
        text = f"{alert['name']}: {subject.replace('_', ' ')}. {alert['reason']}"
        try:
            with requests.post(
                self._address,
                json.dumps({**alert, "text": text}, allow_nan=False),
                headers={"Content-Type": "application/json"},
                auth=self._auth,
                timeout=_TIMEOUT_S,
                verify=os.environ.get("SSL_CERT_FILE") or True,  # The variable that streams and brokers use.
                allow_redirects=False,
                stream=True,  # The response body is never downloaded.
            ) as response:
                status = response.status_code
        except requests.exceptions.SSLError:
            raise DeliveryError(f"the TLS connection failed. {CERTIFICATE_ADVICE}.") from None
        except (OSError, ValueError) as error:
            raise DeliveryError(f"the server is unreachable ({type(error).__name__}).") from None
        if status in _PERMANENT_FAILURES:
            logger.error("%s rejected alert %d with status %d; it is not retried.", self.name, alert["id"], status)
        elif not HTTPStatus.OK <= status < HTTPStatus.MULTIPLE_CHOICES:
            raise DeliveryError(f"the server responded with status {status}.")

    @override
    def close(self) -> None:
        """Do nothing: no connection stays open between alerts."""
