"""The user's model library: naming, opening, renaming, exporting, importing and deleting models."""

import re
import shutil
import tempfile
import unicodedata
import uuid
import zipfile
from functools import lru_cache
from pathlib import Path

from pathvalidate import is_valid_filename

from humscope.core.errors import DataError, HumscopeError, ModelError, UsageError
from humscope.core.filesystem import is_ignored_file, unpack_zip, walk_files, wrap_storage_errors, write_atomically
from humscope.core.paths import (
    BUNDLED_NAME,
    META_FILE,
    find_builtin_models,
    get_bundled_directory,
    get_home_directory,
    get_library_directory,
    list_library_names,
)
from humscope.kinds.base import Model, load
from humscope.storage import model_store
from humscope.storage.history import History

#: At up to 4 bytes per character, a name and the affixes of its lock file stay within a file name's 255 bytes.
MAX_NAME_LENGTH = 60
# Limits on an imported zip, which is untrusted.
_MAX_MODEL_BYTES = 1_000_000_000
_MAX_MODEL_FILES = 10_000
_MODEL_CACHE_SIZE = 8
_RESERVED_CHARACTERS = re.compile(r'[<>:"/\\|?*]|^[.~]|\.$')
# Similar glyphs that common fonts have and that no file system reserves.
_HOMOGLYPHS = str.maketrans('<>:"/\\|?*.~', "\u2039\u203a\u2236\u2033\u2215\u2216\u00a6\u0294\u2217\u2024\u223c")

#: The renames of this process, by old name and id. An id alone cannot distinguish a renamed model from a copy.
_new_names: dict[tuple[str, str | None], str] = {}


def sanitize_model_name(name: str) -> str:
    """Return `name` as a single directory name that is valid on every platform.

    Reserved characters are replaced by homoglyphs, so "a/b" reads as it was typed but is not a path.

    Raises:
        UsageError: If `name` is blank or has more than `MAX_NAME_LENGTH` characters.
    """
    words = unicodedata.normalize("NFC", name).split()
    name = "".join(filter(str.isprintable, " ".join(words))).strip()
    if not name:
        raise UsageError("Type a name first.")
    if len(name) > MAX_NAME_LENGTH:
        raise UsageError(f"The name has {len(name)} characters; the limit is {MAX_NAME_LENGTH}.")
    name = _RESERVED_CHARACTERS.sub(lambda match: match[0].translate(_HOMOGLYPHS), name)
    return name if is_valid_filename(name, platform="universal") and not is_ignored_file(name) else f"_{name}"


def get_unused_directory(name: str, *, renamed_model: str | None = None) -> Path:
    """Return the library directory for a new model.

    Args:
        name: The requested name, which is sanitized.
        renamed_model: The current name of a model that is being renamed. It does not count as a collision.

    Raises:
        UsageError: If the name is invalid or in use. Case is ignored, as some file systems ignore it.
    """
    name = sanitize_model_name(name)
    if name.casefold() in {used_name.casefold() for used_name in list_model_names() if used_name != renamed_model}:
        raise UsageError(f'There is already a model called "{name}". Choose another name.')
    return get_library_directory() / name


def list_model_names() -> list[str]:
    """Return the names of the library's models, followed by those of the built-in ones."""
    return list(dict.fromkeys([*list_library_names(), *find_builtin_models()]))


def get_library_model_directory(name: str) -> Path:
    """Return the directory of a model that may be modified.

    Raises:
        UsageError: If the library does not list `name`, so that a name is never interpreted as a path.
    """
    if name in list_library_names():
        return get_library_directory() / name
    if name == BUNDLED_NAME:
        raise UsageError("The washer model comes with humscope and cannot be changed.")
    if name in find_builtin_models():
        raise UsageError(f'"{name}" belongs to a training script, and cannot be changed here.')
    raise UsageError(f'There is no model called "{name}". Someone may have renamed or deleted it; reload the page.')


def get_model_directory(name: str) -> Path:
    """Like `get_library_model_directory`, but also accept the name of a built-in model."""
    if name not in list_library_names() and (directory := find_builtin_models().get(name)):
        return directory
    return get_library_model_directory(name)


def read_model_id(directory: Path) -> str | None:
    """Return the id of the model in `directory`, or None if its metadata cannot be read."""
    try:
        return model_store.read_meta(directory)["id"]
    except HumscopeError:
        return None


def find_names_by_id(model_id: str) -> list[str]:
    """Return the names of the library models with this id. Copies of a model's directory share its id."""
    return [name for name in list_library_names() if read_model_id(get_library_directory() / name) == model_id]


def resolve_current_name(name: str, model_id: str) -> str:
    """Return the current name of a library model that this process may have renamed.

    Args:
        name: The name under which the user selected the model.
        model_id: The id that the model had under that name.

    Raises:
        UsageError: If the model was deleted, or renamed by another process.
    """
    names = find_names_by_id(model_id)
    while name not in names and (name, model_id) in _new_names:
        name = _new_names[name, model_id]
    if name not in names:
        raise UsageError(f'The model "{name}" is no longer in the library. It was deleted or renamed.')
    return name


def open_model(name: str) -> Model:
    """Return a model for checking. All callers share the instance until the stored model changes.

    Raises:
        UsageError: If no model has this name.
        ModelError: If the model cannot be loaded.
    """
    directory = get_model_directory(name)
    model_id = model_store.read_meta(directory)["id"]
    return _load_cached_model(directory, model_id, (directory / META_FILE).stat().st_mtime_ns)


def rename_model(name: str, new_name: str) -> str:
    """Rename a library model, and return the sanitized `new_name`. The history is keyed by id, so it is retained."""
    directory = get_library_model_directory(name)
    target = get_unused_directory(new_name, renamed_model=name)
    with model_store.acquire_model_lock(directory), wrap_storage_errors(target):
        if new_name.casefold() != name.casefold():
            model_store.check_can_save(target, force=False)
        directory.rename(target)  # Fails instead of overwriting if another process has just used the name.
        model_id = read_model_id(target)
        _new_names[name, model_id] = target.name
        _new_names.pop((target.name, model_id), None)  # A rename back to an old name must not form a cycle.
    return target.name


def export_model(name: str, zip_path: Path) -> Path:
    """Write a library model to `zip_path`, and return that path. A profile's audio is included; the history is not."""
    directory = get_library_model_directory(name)
    with (
        model_store.acquire_model_lock(directory),
        write_atomically(zip_path) as temp_path,
        zipfile.ZipFile(temp_path, "w", strict_timestamps=False) as zip_file,
    ):
        for path in walk_files(directory):
            if path.resolve().is_relative_to(directory.resolve()):  # A symbolic link must not leak outside files.
                zip_file.write(path, path.relative_to(directory))
    return zip_path


def import_model(zip_path: Path, name: str | None = None) -> str:
    """Add a zipped model to the library, and return its sanitized name. The library is unchanged on failure.

    Args:
        zip_path: A zip with a model directory at any depth.
        name: The model's name. The default is the stem of `zip_path`.

    Raises:
        UsageError: If the name is invalid or in use.
        DataError: If the zip is invalid or holds no model.
        ModelError: If the model cannot be loaded.
    """
    target = get_unused_directory(name or zip_path.stem)
    with wrap_storage_errors(get_home_directory()):
        get_home_directory().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=get_home_directory(), prefix=".import-") as temp_directory:
        files = unpack_zip(zip_path, Path(temp_directory), max_bytes=_MAX_MODEL_BYTES, max_files=_MAX_MODEL_FILES)
        model_directories = [path.parent for path in files if path.name == META_FILE]
        if not model_directories:
            raise DataError(f"holds no model ({META_FILE} is missing). Choose an exported zip.", path=zip_path.name)
        source = min(model_directories, key=lambda directory: len(directory.parts))
        try:
            model = load(source)
        except HumscopeError as error:
            raise ModelError(error.detail, path=zip_path.name, advice=error.advice) from error
        if _is_id_in_use(model.id):  # A copy must not share the history of its original.
            new_id = model_store.create_meta(model.kind)["id"]
            model_store.write_meta(source, model_store.read_meta(source) | {"id": new_id})
        with model_store.replace_directory(target, force=False, owned=()) as staging_directory:
            shutil.copytree(source, staging_directory, dirs_exist_ok=True)
    return target.name


def delete_model(name: str, history: History) -> None:
    """Delete a library model, even a corrupt one, and its history unless another model has the same id."""
    directory = get_library_model_directory(name)
    with model_store.acquire_model_lock(directory), wrap_storage_errors(directory):
        model_id = read_model_id(directory)
        _new_names.pop((name, model_id), None)  # An earlier model of this name may have been renamed.
        if directory.is_symlink():
            directory.unlink()
        else:
            # The rename is atomic, so an interrupted deletion leaves no partial model in the library.
            shutil.rmtree(directory.rename(directory.with_name(f".deleted-{uuid.uuid4().hex}")))
    if model_id and not _is_id_in_use(model_id):
        history.delete_model_history(model_id)


@lru_cache(maxsize=_MODEL_CACHE_SIZE)
def _load_cached_model(directory: Path, model_id: str, modified_ns: int) -> Model:
    """`model_id` and `modified_ns` only extend the cache key."""
    return load(directory)


def _is_id_in_use(model_id: str) -> bool:
    return bool(find_names_by_id(model_id)) or read_model_id(get_bundled_directory()) == model_id
