import re
import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

CHECKOUT = Path(__file__).parents[2]
NOTEBOOK = CHECKOUT / "notebooks/humscope.ipynb"


@pytest.fixture
def source(tmp_path):
    """A copy of the checkout, since building leaves files behind."""
    for name in ("src", "models", "preprocessing", "saved_models", "training"):
        shutil.copytree(CHECKOUT / name, tmp_path / "source" / name, ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, tmp_path / "source")
    return tmp_path / "source"


def test_notebook_has_no_outputs_or_project_url():
    notebook = nbformat.read(NOTEBOOK, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    assert notebook.cells[1].source.startswith('PROJECT = ""')


def test_notebook_installs_checkout_and_runs(source, tmp_path, monkeypatch):
    installed = tmp_path / "installed"
    installed.mkdir()
    # Offline, and beside the environment rather than into it.
    for name, value in {"PIP_TARGET": installed, "PYTHONPATH": installed, "PIP_NO_DEPS": 1, "PIP_NO_INDEX": 1}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("PIP_NO_BUILD_ISOLATION", "0")  # pip inverts this variable: 0 disables the isolation
    notebook = nbformat.read(NOTEBOOK, 4)
    notebook.cells[1].source += f"\nPROJECT, EPOCHS, CLIPS_PER_CLASS, DOWNLOAD_WASHERS = {str(source)!r}, 1, 12, False"
    notebook.cells.append(nbformat.v4.new_code_cell(_PRINT_STRAY_MODULES.format(installed=str(installed))))

    NotebookClient(notebook, timeout=1200, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "not from the installed copy: []" in printed
    assert "simulated healthy: normal" in printed
    assert "simulated bearing: abnormal, named worn bearing" in printed
    assert sum("Spectrogram" in output.get("data", {}).get("text/html", "") for output in outputs) == 2
    held_out = int(re.search(r"(\d+) held-out clips of simulated audio", printed)[1])
    for arch in ("two-stage", "squeezenet", "ata-mstf"):
        counts = re.search(rf"^{arch} +[\d,]+ +(\d+) +(\d+) +(\d+)$", printed, re.MULTILINE).groups()
        assert sum(map(int, counts)) == held_out > 0
        assert f"{arch} predicts " in printed
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3


_PRINT_STRAY_MODULES = """
modules = [module for name, module in sys.modules.items() if name.split(".")[0] == "humscope"]
print("not from the installed copy:", [m.__name__ for m in modules if not m.__file__.startswith({installed!r})])
"""
