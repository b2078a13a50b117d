"""A web UI server on loopback, and a Chromium client for it."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect

_APP_SCRIPT = Path(__file__).parents[2] / "app.py"
_TIMEOUT_MS = 120_000  # An upper bound for a loaded machine; a passing test never waits this long.
_CHROMIUM_FLAGS = (
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--use-fake-device-for-media-stream",
)


@contextmanager
def start_server(home_directory, *options, **environment):
    """Run app.py with the command-line `options` and the extra variables `environment`, and yield its URL."""
    with subprocess.Popen(
        [sys.executable, _APP_SCRIPT, *map(str, options)],
        env=os.environ | {"HUMSCOPE_HOME": str(home_directory)} | environment,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            line = server.stdout.readline()
            assert line.startswith("humscope is at "), line
            yield line.split()[-1]
        finally:
            server.terminate()


def launch_chromium(playwright, executable_path, microphone_path):
    """Return a browser whose microphone plays the WAV file `microphone_path` in a loop."""
    expect.set_options(timeout=_TIMEOUT_MS)
    flags = [*_CHROMIUM_FLAGS, f"--use-file-for-fake-audio-capture={microphone_path}"]
    return playwright.chromium.launch(executable_path=executable_path, args=flags)


def create_context(browser, **options):
    """Return a browser context that may use the microphone. `options` are those of `Browser.new_context`."""
    context = browser.new_context(permissions=["microphone"], reduced_motion="reduce", **options)
    context.set_default_timeout(_TIMEOUT_MS)
    return context


class BrowserUser:
    """One user's browser tab. `user["id"]` is the locator of the element with that id.

    Attributes:
        request_urls: Every URL that the tab has requested.
        script_errors: The uncaught exceptions, and the text of every dialog that a script has opened.
    """

    def __init__(self, context, url):
        self.page = context.new_page()
        self.request_urls, self.script_errors = [], []
        self.page.on("request", lambda request: self.request_urls.append(request.url))
        self.page.on("pageerror", lambda error: self.script_errors.append(str(error)))
        self.page.on("dialog", lambda dialog: (self.script_errors.append(dialog.message), dialog.dismiss()))
        self.page.goto(url)

    def __getitem__(self, element_id):
        return self.page.locator(f"#{element_id}")

    def open_tab(self, name):
        self.page.get_by_role("tab", name=name).click()

    def get_button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def click_button(self, name):
        self.get_button(name).click()

    def expand_section(self, title):
        header = self.page.locator("button.label-wrap:visible", has_text=title)
        if "open" not in header.get_attribute("class").split():
            header.click()

    def fill_field(self, label, value):
        self.page.get_by_label(label).and_(self.page.locator("input:visible, textarea:visible")).fill(str(value))

    def select_option(self, element_id, label):
        self[element_id].locator("input").click()
        self[element_id].get_by_role("option", name=label).click()

    def start_upload(self, element_id, paths):
        self[element_id].locator("input[type=file]").set_input_files(paths)

    def upload_files(self, element_id, paths):
        """Upload `paths`, and wait until the server has received them."""
        self.start_upload(element_id, paths)
        expect(self[element_id].locator(".file-preview")).to_be_visible()

    def check_file(self, path):
        """Upload `path` on the Check tab, and return the locator of its verdict."""
        self.start_upload("check-files", path)
        return self.wait_for_verdict(Path(path).name)

    def wait_for_verdict(self, file_name):
        """Return the locator of the Check tab's verdict once it names `file_name`."""
        verdict = self["check-verdict"].locator(".hs-verdict")
        expect(verdict.locator(".hs-about")).to_contain_text(file_name)
        return verdict

    def learn_machine(self, name, paths):
        self.open_tab("Machines")
        expect(self["machine-heading"].locator("h2")).to_be_visible()
        self.expand_section("Learn a new machine")
        self.fill_field("Name of the machine", name)
        self.upload_files("learn-files", paths)
        self.click_button("Learn this machine")
        expect(self["machine-heading"]).to_contain_text("Revision 1")
        expect(self.get_toast("Learnt")).to_be_visible()

    def get_toast(self, text):
        return self.page.locator(".toast-wrap").get_by_text(text).last

    def download_file(self, button_name):
        """Click a download button, and return Playwright's `Download`."""
        with self.page.expect_download() as download:
            self.click_button(button_name)
        return download.value
