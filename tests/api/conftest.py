import shutil

import pytest

from humscope.api.checks import check_files
from humscope.api.library import open_model
from humscope.core.paths import get_library_directory
from humscope.storage.history import History


@pytest.fixture
def model_name(home_directory, spin_profile_directory):
    """The name "pump", of a copy of the spin profile in an otherwise empty library."""
    return shutil.copytree(spin_profile_directory, get_library_directory() / "pump").name


@pytest.fixture
def copy_name(model_name):
    """The name of a plain copy of that model's directory, which therefore has the same id."""
    return shutil.copytree(get_library_directory() / model_name, get_library_directory() / "pump copy").name


@pytest.fixture
def history(home_directory):
    with History() as history:
        yield history


@pytest.fixture
def record_check(history):
    """`record_check(name, path)` checks a file with a library model, adds it to the history and returns the check."""
    return lambda name, path: next(check_files(open_model(name), [path], history=history))
