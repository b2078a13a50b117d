"""The web UI's server and its access control. Gradio is imported only after the arguments have been validated."""

import asyncio
import hmac
import ipaddress
import logging
import os
import signal
import ssl
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from humscope.core.errors import UsageError
from humscope.storage.history import History
from humscope.ui.rendering import UPLOAD_DIRECTORY_VARIABLE

if TYPE_CHECKING:
    import gradio as gr

logger = logging.getLogger(__name__)

PASSWORD_VARIABLE = "HUMSCOPE_PASSWORD"
_MIN_PASSWORD_LENGTH = 8
_FAILED_LOGIN_DELAY_S = 1.0
_MAX_UPLOAD_SIZE = "1gb"


def is_loopback(host: str) -> bool:
    """Return whether the address or host name `host` is reachable only from this computer."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class Access:
    """The address to listen on, and the password of all users.

    Raises:
        UsageError: If `password` is too short, or is None although `host` is not loopback.
    """

    host: str = "127.0.0.1"
    password: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.password is None and not is_loopback(self.host):
            raise UsageError(
                f"Other computers can reach {self.host}, so the web UI needs a password: set {PASSWORD_VARIABLE}."
            )
        if self.password is not None and len(self.password) < _MIN_PASSWORD_LENGTH:
            raise UsageError(f"The password must have at least {_MIN_PASSWORD_LENGTH} characters.")

    @property
    def is_private(self) -> bool:
        """Whether only this computer's user has access. A password on loopback implies a reverse proxy."""
        return self.password is None

    def create_authenticator(self) -> Callable[[str, str], Awaitable[bool]]:
        """Return a login callback that accepts any user name.

        Attempts are serialized and each failure is delayed, which limits the rate of password guessing.
        """
        expected_password, lock = (self.password or "").encode(), asyncio.Lock()

        async def verify_login(_user_name: str, password: str) -> bool:
            async with lock:
                if expected_password and hmac.compare_digest(password.encode(), expected_password):
                    return True
                await asyncio.sleep(_FAILED_LOGIN_DELAY_S)
                return False

        return verify_login


def serve_app(
    access: Access,
    *,
    port: int | None = None,
    certificate: Path | None = None,
    key: Path | None = None,
    open_browser: bool = False,
) -> None:
    """Print the web UI's URL, and serve it until the process is interrupted.

    Args:
        access: The host and the password.
        port: The default is the first free port from 7860.
        certificate: A PEM certificate, which enables HTTPS.
        key: The certificate's unencrypted private key.
        open_browser: Open the URL in the default browser.

    Raises:
        UsageError: If the certificate is invalid or the address cannot be bound.
    """
    _validate_certificate(certificate, key)
    # Stopping the service or closing the terminal must run the same cleanup as Ctrl-C. Windows has no SIGHUP.
    for signal_number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(signal_number) == signal.SIG_DFL:
            signal.signal(signal_number, signal.default_int_handler)
    with ExitStack() as stack:
        # Uploads are then readable only by this user, and are deleted when the server stops.
        upload_directory = tempfile.TemporaryDirectory(prefix="humscope-", ignore_cleanup_errors=True)
        os.environ[UPLOAD_DIRECTORY_VARIABLE] = stack.enter_context(upload_directory)
        os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
        from humscope.ui.app import build_app

        app = build_app(stack.enter_context(History()), stack, is_private=access.is_private)
        url = _launch_app(app, access, port, certificate, key, open_browser)
        print(f"humscope is at {url}", flush=True)
        logger.info("Press Ctrl-C to stop it.")
        if not certificate and not is_loopback(access.host):
            logger.warning("Without --certificate and --key the password is unencrypted, and phones cannot record.")
        app.block_thread()


def _launch_app(
    app: "gr.Blocks", access: Access, port: int | None, certificate: Path | None, key: Path | None, open_browser: bool
) -> str:
    from starlette.middleware import Middleware
    from starlette.middleware.trustedhost import TrustedHostMiddleware

    from humscope.ui.app import CSS_PATHS, HEAD_PATH, ICON_PATH, create_theme

    host = f"[{access.host}]" if ":" in access.host else access.host
    # Without a password, the Host header is the only defense against DNS rebinding.
    allowed_hosts = ["localhost", "127.0.0.1", host] if access.is_private else ["*"]
    try:
        _, url, _ = app.launch(
            server_name=host,
            server_port=port,
            auth=None if access.is_private else access.create_authenticator(),  # type: ignore[arg-type]
            auth_message="Type any user name, and the password of this humscope.",
            ssl_certfile=str(certificate) if certificate else None,
            ssl_keyfile=str(key) if key else None,
            ssl_verify=False,  # Gradio's start-up request to itself would reject a self-signed certificate.
            app_kwargs={"middleware": [Middleware(TrustedHostMiddleware, allowed_hosts=allowed_hosts)]},
            max_file_size=_MAX_UPLOAD_SIZE,
            theme=create_theme(),
            css_paths=CSS_PATHS,
            head_paths=HEAD_PATH,
            favicon_path=ICON_PATH,
            footer_links=[],
            inbrowser=open_browser,
            quiet=True,
            prevent_thread_lock=True,
            # Explicit, because an environment variable could enable each of these.
            share=False,
            run_history=False,
            enable_monitoring=False,
            mcp_server=False,
            ssr_mode=False,
            pwa=False,
        )
    except OSError as error:
        address = f"port {port} of {access.host}" if port else access.host
        raise UsageError(f"Cannot serve on {address}: it is in use, or not this computer's. Try --port.") from error
    return url


def _validate_certificate(certificate: Path | None, key: Path | None) -> None:
    """The server would report an invalid certificate only as a traceback in its own thread."""
    if (certificate is None) != (key is None):
        raise UsageError("HTTPS needs both --certificate and --key.")
    if certificate:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        except OSError as error:
            detail = f"not a PEM certificate whose unencrypted key is {key} ({error.strerror})."
            raise UsageError(detail, path=certificate) from error
