"""The import rule between packages, and the agreement of imports with the declared dependencies."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT_DIRECTORY = Path(__file__).parents[2]
PROJECT = tomllib.loads((PROJECT_DIRECTORY / "pyproject.toml").read_text(encoding="utf-8"))["project"]
REQUIREMENTS = [
    Requirement(text)
    for group in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values())
    for text in group
]
#: A package may import those of its own layer and of earlier layers.
LAYERS = [
    {"core"},
    {"preprocessing", "models", "saved_models"},
    {"storage"},
    {"kinds", "bearings", "downloads"},
    {"evaluation"},
    {"training", "monitor", "report"},
    {"api", "batch", "export"},
    {"cli", "ui"},
]
LAYER_BY_PACKAGE = {package: index for index, layer in enumerate(LAYERS) for package in layer}
PACKAGE_DIRECTORIES = {
    path.parent.name: path.parent
    for root in (PROJECT_DIRECTORY, PROJECT_DIRECTORY / "src/humscope")
    for path in root.glob("*/__init__.py")
}


def find_imports(package):
    """Yield (file name, components of the imported name) for every import statement of `package`."""
    for path in PACKAGE_DIRECTORIES[package].rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path.name, [*node.module.split("."), alias.name]) for alias in node.names)


def list_imported_packages(package):
    """Return the humscope packages that `package` imports. The public names, such as `load`, count as "api"."""
    names = {name[1] for _, name in find_imports(package) if name[0] == "humscope" and len(name) > 1}
    return {name if name in LAYER_BY_PACKAGE else "api" for name in names}


def test_every_package_has_a_layer():
    assert set(PACKAGE_DIRECTORIES) == set(LAYER_BY_PACKAGE)


@pytest.mark.parametrize("package", sorted(LAYER_BY_PACKAGE))
def test_package_imports_no_later_layer(package):
    assert {
        name for name in list_imported_packages(package) if LAYER_BY_PACKAGE[name] > LAYER_BY_PACKAGE[package]
    } == set()


@pytest.mark.parametrize("package", ["training", "monitor", "report"])
def test_training_monitor_and_report_are_independent(package):
    assert list_imported_packages(package) & {"training", "monitor", "report"} <= {package}


def test_preprocessing_imports_no_tensorflow():
    assert [file for file, name in find_imports("preprocessing") if name[0] in ("tensorflow", "keras")] == []


def test_declared_dependencies_are_those_imported():
    modules = {name[0] for package in PACKAGE_DIRECTORIES for _, name in find_imports(package)}
    distributions = packages_distributions()
    imported = {
        canonicalize_name(distributions[module][0]) for module in modules - sys.stdlib_module_names - {"humscope"}
    }
    declared = {canonicalize_name(requirement.name) for requirement in REQUIREMENTS}
    # dask[distributed] installs distributed, and Gradio selects Starlette's version. numba is a floor for emd.
    assert imported - declared == {"distributed", "starlette"}
    assert declared - imported == {"dask", "numba"}


def test_requirements_file_pins_every_dependency_within_its_range():
    lines = (PROJECT_DIRECTORY / "requirements.txt").read_text(encoding="utf-8").splitlines()
    pins = [Requirement(line) for line in lines if "==" in line]
    versions = {pin.name: next(iter(pin.specifier)).version for pin in pins}
    assert [str(item) for item in REQUIREMENTS if versions.get(item.name, "0") not in item.specifier] == []
