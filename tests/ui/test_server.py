"""Access control of the web UI. Every server in these tests listens on loopback only."""

import ssl
import subprocess
from contextlib import closing

import gradio as gr
import httpx
import pytest
from playwright.sync_api import expect

from helpers.browser import BrowserUser, create_context, start_server
from helpers.processes import require_program
from humscope.api.jobs import JobManager
from humscope.core.errors import UsageError
from humscope.ui.server import Access
from humscope.ui.train_tab import TrainTab

PASSWORD = "hum and scope"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.7", "workshop-pc", "localhost.example", ""])
def test_non_loopback_host_requires_a_password(host):
    with pytest.raises(UsageError, match="needs a password"):
        Access(host)
    with pytest.raises(UsageError, match="at least 8"):
        Access(host, "short")
    assert not Access(host, PASSWORD).is_private
    assert PASSWORD not in repr(Access(host, PASSWORD))


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "LOCALHOST"])
def test_loopback_is_private_unless_it_has_a_password(host):
    assert Access(host).is_private
    assert not Access(host, PASSWORD).is_private


def test_invalid_certificate_is_a_usage_error(run_cli, tmp_path):
    (tmp_path / "server.pem").write_text("not a certificate")
    assert "needs both" in run_cli("app", "--certificate", tmp_path / "server.pem")[2]
    exit_code, _, error = run_cli("app", "--certificate", tmp_path / "server.pem", "--key", tmp_path / "server.pem")
    assert exit_code == 2
    assert "not a PEM certificate" in error


def test_private_server_rejects_foreign_host_headers_and_file_requests(server_url, server_home):
    assert httpx.get(f"{server_url}config").json()["analytics_enabled"] is False
    assert httpx.get(f"{server_url}config", headers={"Host": "pump.example"}).status_code == 400
    assert (server_home / "history.sqlite").exists()
    assert httpx.get(f"{server_url}gradio_api/file={server_home / 'history.sqlite'}").status_code == 403


def test_shared_server_requires_login_over_https_and_deletes_uploads(browser, write_clip, tmp_path):
    certificate, key, temp_directory = tmp_path / "server.pem", tmp_path / "server.key", tmp_path / "temp"
    temp_directory.mkdir()
    request = "req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=humscope -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [require_program("openssl"), *request.split(), "-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )
    options = ("--certificate", certificate, "--key", key)
    with start_server(tmp_path / "home", *options, HUMSCOPE_PASSWORD=PASSWORD, TMPDIR=str(temp_directory)) as url:
        assert url.startswith("https://127.0.0.1:")
        ssl_context = ssl.create_default_context(cafile=certificate)
        with httpx.Client(base_url=url, verify=ssl_context, timeout=60) as client:
            assert client.get("config").status_code == 401
            assert client.post("gradio_api/upload", files={"files": ("a.wav", b"x")}).status_code == 401
            assert client.post("login", data={"username": "me", "password": "incorrect"}).status_code == 400

        user = BrowserUser(create_context(browser, ignore_https_errors=True), url)
        user.page.locator("input[type=text]").fill("me")
        user.page.locator("input[type=password]").fill(PASSWORD)
        user.click_button("Login")
        user.open_tab("Train")
        expect(user.get_button("Audit the data")).to_be_visible()
        expect(user.page.get_by_label("Or a folder on this computer")).to_have_count(0)
        user.upload_files("train-zip", write_clip())
        assert list(temp_directory.rglob(write_clip().name))
        user.page.close()
    assert [path for path in temp_directory.rglob("*") if path.is_file()] == []


def test_shared_server_rejects_a_value_for_the_hidden_directory_field(tmp_path):
    with closing(JobManager()) as job_manager, gr.Blocks(analytics_enabled=False) as app:
        tab = TrainTab(job_manager, allow_directories=False, open_trigger=app.load)
    with pytest.raises(UsageError, match="does not allow access to its directories"):
        tab.parse_dataset(None, str(tmp_path), "", "", "")
