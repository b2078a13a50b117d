"""The locations of the model library, the cache and the bundled model."""

import os
from importlib.resources import files
from pathlib import Path

import platformdirs

from humscope.core.errors import UsageError
from humscope.core.filesystem import StrPath, get_natural_sort_key, is_ignored_file

META_FILE = "label_meta.json"
BUNDLED_NAME = "washer"
#: Within the project directory. It holds the two-stage model, and the other scripts' models as subdirectories.
SAVED_MODELS_DIRECTORY = "saved_models"
_HOME_VARIABLE = "HUMSCOPE_HOME"


def get_home_directory() -> Path:
    """Return the directory of the user's models and history: HUMSCOPE_HOME, or the platform's data directory."""
    return Path(os.environ.get(_HOME_VARIABLE) or platformdirs.user_data_dir("humscope")).expanduser()


def get_cache_directory() -> Path:
    """Return the directory for files that can be regenerated."""
    if os.environ.get(_HOME_VARIABLE):
        return get_home_directory() / "cache"
    return platformdirs.user_cache_path("humscope")


def get_bundled_directory() -> Path:
    """Return the directory of the bundled washer model."""
    return Path(str(files("humscope.saved_models")))


def get_project_directory() -> Path:
    """Return the scripts' base directory: the checkout, or the working directory if humscope is installed."""
    checkout = get_bundled_directory().parent
    return checkout if (checkout / "pyproject.toml").is_file() else Path.cwd()


def get_library_directory() -> Path:
    """Return the directory that holds one subdirectory per model of the user's library."""
    return get_home_directory() / "models"


def list_library_names() -> list[str]:
    """Return the names of the models in the user's library, in natural order."""
    return _list_model_names(get_library_directory())


def find_builtin_models() -> dict[str, Path]:
    """Return the directory of each model outside the library by name: the bundled one, and those of the scripts."""
    directory = get_project_directory() / SAVED_MODELS_DIRECTORY
    return {name: directory / name for name in _list_model_names(directory)} | {BUNDLED_NAME: get_bundled_directory()}


def _list_model_names(directory: Path) -> list[str]:
    names = (path.parent.name for path in directory.glob(f"*/{META_FILE}"))
    return sorted((name for name in names if not is_ignored_file(name)), key=get_natural_sort_key)


def resolve_model_path(model: StrPath) -> Path:
    """Return the directory that a model argument refers to. It need not exist.

    Args:
        model: A path, or a `str` without separators. The latter names a model of the library, unless the working
            directory holds a model of that name.

    Raises:
        UsageError: If `model` is blank.
    """
    text = os.fspath(model)
    if not text.strip():
        raise UsageError(f"model must be a name or a path; got the empty string {text!r}.")
    path = Path(text).expanduser()
    is_bare_name = isinstance(model, str) and text == path.name and text != ".."
    if is_bare_name and not (path / META_FILE).is_file():
        return get_library_directory() / text
    return path.absolute()


def resolve_existing_model_path(model: StrPath) -> Path:
    """Like `resolve_model_path`, but a name that the library lacks can be one of `find_builtin_models`."""
    directory = resolve_model_path(model)
    return (
        find_builtin_models().get(model, directory) if isinstance(model, str) and not directory.exists() else directory
    )
