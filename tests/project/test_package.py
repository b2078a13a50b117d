import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from humscope.preprocessing.simulator import RATE, simulate
from humscope.preprocessing.writing import write_wav

PROJECT_DIRECTORY = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((PROJECT_DIRECTORY / "pyproject.toml").read_text(encoding="utf-8"))
PACKAGE_DIRECTORIES = PYPROJECT["tool"]["setuptools"]["package-dir"]


@pytest.fixture(scope="module")
def wheel_directory(tmp_path_factory):
    """The extracted wheel. It is built from a copy, because building leaves files in the source tree."""
    source = tmp_path_factory.mktemp("wheel")
    ignore = shutil.ignore_patterns("__pycache__", "replaced")
    for directory in PACKAGE_DIRECTORIES.values():
        shutil.copytree(PROJECT_DIRECTORY / directory, source / directory, ignore=ignore)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PROJECT_DIRECTORY / name, source)
    script = "from setuptools.build_meta import build_wheel; build_wheel('.')"
    subprocess.run([sys.executable, "-c", script], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("*.whl"))) as wheel:
        wheel.extractall(source / "site")
    return source / "site"


def test_wheel_holds_every_source_file_under_one_package(wheel_directory):
    assert {path.name.split("-")[0] for path in wheel_directory.iterdir()} == {"humscope"}
    for package, directory in PACKAGE_DIRECTORIES.items():
        source, target = wheel_directory.parent / directory, wheel_directory / package.replace(".", "/")
        assert [path for path in source.rglob("*.*") if not (target / path.relative_to(source)).exists()] == []


def test_wheel_checks_a_clip_outside_the_checkout(wheel_directory, tmp_path):
    clip = write_wav(tmp_path / "clip.wav", simulate(), RATE)
    # -S skips the .pth files, and with them the editable install of the checkout.
    site_directories = [path for path in sys.path if path.endswith("site-packages")]
    process = subprocess.run(
        [sys.executable, "-S", "-m", "humscope", "check", clip, "--json"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(wheel_directory), *site_directories])},
        capture_output=True,
        check=True,
    )
    assert json.loads(process.stdout)["model"]["name"] == "washer"


def test_version_option_prints_the_project_version(run_cli):
    assert run_cli("--version")[:2] == (0, PYPROJECT["project"]["version"] + "\n")
