import re
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT_DIRECTORY = Path(__file__).parents[2]
PAGES = sorted([*PROJECT_DIRECTORY.glob("*.md"), *PROJECT_DIRECTORY.glob("[!.]*/*.md")])


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(PROJECT_DIRECTORY).as_posix())
def test_links_resolve_to_a_file_and_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    targets = [(page.parent / (file or page.name), anchor) for file, anchor in links]
    assert [path for path, _ in targets if not path.exists()] == []
    assert [(path.name, anchor) for path, anchor in targets if anchor and anchor not in list_anchors(path)] == []


def test_cli_reference_is_up_to_date(tmp_path):
    command = ["-m", "typer", "humscope.cli.main", "utils", "docs", "--name", "humscope", "--title", "CLI reference"]
    subprocess.run([sys.executable, *command, "--output", tmp_path / "cli.md"], check=True, capture_output=True)
    assert (tmp_path / "cli.md").read_bytes() == (PROJECT_DIRECTORY / "docs/cli.md").read_bytes()
