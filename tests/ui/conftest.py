import pytest
from playwright.sync_api import sync_playwright

from helpers.browser import BrowserUser, create_context, launch_chromium, start_server
from helpers.processes import require_program


@pytest.fixture(scope="session")
def chromium_path():
    """It has session scope, so a test without Chromium skips before the fixtures that start a server."""
    return require_program("chromium")


@pytest.fixture(scope="package")
def server_home(tmp_path_factory):
    """The HUMSCOPE_HOME of the shared server."""
    return tmp_path_factory.mktemp("server-home")


@pytest.fixture(scope="package")
def server_url(server_home):
    with start_server(server_home) as url:
        yield url


@pytest.fixture(scope="package")
def microphone_path(tmp_path_factory):
    """The fake microphone's WAV file. Chromium opens it at the start of each recording."""
    return tmp_path_factory.mktemp("microphone") / "input.wav"


@pytest.fixture(scope="module")  # Playwright occupies this thread's event loop, which other modules may need.
def browser(chromium_path, microphone_path):
    with sync_playwright() as playwright, launch_chromium(playwright, chromium_path, microphone_path) as chromium:
        yield chromium


@pytest.fixture(scope="module")
def shared_context(browser):
    """The context of each test's first user. Its HTTP cache shortens the loading of the UI."""
    return create_context(browser)


@pytest.fixture
def connect_user(browser, shared_context, server_url):
    """Each call opens the UI as a new user. A script error or a request to another site fails the test."""
    users = []

    def create_user(**context_options):
        context = create_context(browser, **context_options) if users or context_options else shared_context
        users.append(BrowserUser(context, server_url))
        return users[-1]

    yield create_user
    for user in users:
        user.page.close()
    for user in users:
        assert user.script_errors == []
        assert [url for url in user.request_urls if not url.startswith((server_url, "data:", "blob:"))] == []
