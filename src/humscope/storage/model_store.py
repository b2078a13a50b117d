"""Model directories: reading and validating label_meta.json, locking, and atomic replacement."""

import hashlib
import json
import logging
import os
import shutil
import stat
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NotRequired, TypedDict, cast

import msgspec  # Not pydantic, whose import would add about 0.1 s to `load` and to each worker's start.

from humscope.core.clip import Role
from humscope.core.errors import ModelError, UsageError
from humscope.core.filesystem import (
    PRIVATE_DIRECTORY_MODE,
    PRIVATE_FILE_MODE,
    acquire_lock,
    check_writable,
    copy_permissions,
    wrap_storage_errors,
)
from humscope.core.paths import META_FILE, list_library_names

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
#: A profile's audio. It may hold speech, so it is never carried over into the model that replaces the profile.
PROFILE_AUDIO_FILE, PROFILE_FIT_FILE = "sounds.npz", "fit.npz"
_CHECKSUM_KEY = "checksum"
_MAX_META_BYTES = 200_000_000


class _VersionedMeta(TypedDict):
    format_version: int


class ModelMeta(_VersionedMeta):
    """The keys of label_meta.json that every kind of model shares. Each kind's schema extends it."""

    kind: str
    id: str
    revision: int
    roles: NotRequired[dict[str, Role]]
    training_clips: NotRequired[list[str]]
    trainable_parameters: NotRequired[int]
    figures: NotRequired[Mapping[str, object]]


def create_meta(kind: str) -> ModelMeta:
    """Return the metadata of revision 1 of a new model, with a random id."""
    return {"format_version": FORMAT_VERSION, "kind": kind, "id": uuid.uuid4().hex[:16], "revision": 1}


def write_meta(directory: Path, meta: ModelMeta) -> None:
    """Write `meta` and its checksum to label_meta.json in `directory`."""
    record = {_CHECKSUM_KEY: _compute_checksum(meta), **meta}
    text = json.dumps(record, indent=1, ensure_ascii=False, allow_nan=False)
    # A file name that is not UTF-8 has lone surrogates, whose backslash escapes are also JSON escapes.
    (directory / META_FILE).write_text(text + "\n", encoding="utf-8", errors="backslashreplace")


def read_meta(directory: Path) -> ModelMeta:
    """Return all of label_meta.json in `directory` but the checksum. Only the keys of `ModelMeta` are validated.

    Raises:
        UsageError: If `directory` holds no model.
        ModelError: If the file is unreadable, corrupt or of a newer format.
    """
    if not directory.exists() and _get_sibling_path(directory, "old").exists():
        with acquire_model_lock(directory):  # Waits for a save in progress, or rolls back one that was killed.
            pass
    path = directory / META_FILE
    if not path.is_file():
        names = ", ".join(list_library_names()) or "none yet"
        raise UsageError(f"no model here ({META_FILE} is missing). Models in your library: {names}.", path=directory)
    with wrap_read_errors(directory):
        if (size_bytes := path.stat().st_size) > _MAX_META_BYTES:
            raise build_corruption_error(directory, f"{META_FILE} has {size_bytes:,} bytes, over {_MAX_META_BYTES:,}")
        try:
            record = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise build_corruption_error(directory, f"{META_FILE}: {error}") from error
    if (version := validate_meta(directory, record, _VersionedMeta)["format_version"]) > FORMAT_VERSION:
        raise ModelError(
            f"saved by a newer humscope (format {version}; this one reads up to {FORMAT_VERSION}). "
            "Upgrade humscope to open it.",
            path=directory,
        )
    if _CHECKSUM_KEY in record and record.pop(_CHECKSUM_KEY) != _compute_checksum(record):
        raise ModelError(
            f"the model is damaged or was edited ({META_FILE} does not match its checksum), so its results could be "
            f'wrong. Restore it from a copy or, if you meant the change, delete the line "{_CHECKSUM_KEY}".',
            path=directory,
        )
    return validate_meta(directory, record, ModelMeta)


def validate_meta[Schema](directory: Path, meta: object, schema: type[Schema]) -> Schema:
    """Return `meta` itself, including keys that `schema` lacks, after validating it.

    Args:
        directory: The model directory, for the error message.
        schema: A `TypedDict`, whose fields may carry `msgspec.Meta` constraints.

    Raises:
        ModelError: If a key is missing or has an invalid value. The message names the key.
    """
    try:
        msgspec.convert(meta, schema)
    except msgspec.ValidationError as error:
        raise build_corruption_error(directory, f"{META_FILE}: {error}") from error
    return cast(Schema, meta)


def _compute_checksum(meta: Mapping[str, object]) -> str:
    """Hash the parsed values, so that reformatting the file is harmless. The id affects no result and is excluded."""
    return hashlib.sha256(json.dumps({**meta, "id": None}).encode()).hexdigest()[:16]


def build_corruption_error(directory: Path, cause: str) -> ModelError:
    """Return the error for a model directory whose content is invalid. `cause` names the file and the defect."""
    return ModelError(
        f"the model is damaged or was edited ({cause}). Restore it from a copy, or create it again.", path=directory
    )


@contextmanager
def wrap_read_errors(directory: Path) -> Iterator[None]:
    """Convert an `OSError` of the block into a `ModelError`. Any other exception is a bug, and propagates."""
    try:
        yield
    except PermissionError as error:
        raise ModelError(f"may not be read ({error.strerror}).", path=error.filename or directory) from error
    except OSError as error:
        cause = f"{Path(error.filename).name}: {error.strerror}" if error.filename else str(error)
        raise build_corruption_error(directory, cause) from error


def check_can_save(directory: Path, *, force: bool) -> None:
    """Check that a model can be saved to `directory`. Call it before a long computation too.

    Raises:
        UsageError: If `directory` holds a model and `force` is False, or holds files but no model.
        StorageError: If the disk is read-only or full.
    """
    if (directory / META_FILE).is_file():
        if not force:
            raise UsageError("a model is already there. Choose another name, or add --force.", path=directory)
    elif directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UsageError("holds other files and is not a model. Choose a new or empty directory.", path=directory)
    check_writable(directory.resolve())


@contextmanager
def acquire_model_lock(directory: Path) -> Iterator[None]:
    """Wait for the write lock of a model, and roll back a save that was killed.

    The lock is re-entrant, so one acquisition can span a load, a change and a save.
    """
    log_wait = partial(logger.info, "Waiting for another humscope to finish with %s.", directory)
    with acquire_lock(directory, _get_sibling_path(directory, "lock"), log_wait, reentrant=True):
        _restore_backup(directory)
        yield


@contextmanager
def replace_directory(directory: Path, *, force: bool, owned: tuple[str, ...]) -> Iterator[Path]:
    """Yield an empty staging directory, which replaces `directory` if the block succeeds.

    The block runs under the model's lock, and may read `directory`. Existing permissions are kept, and a new model
    that holds audio is private to its owner.

    Args:
        force: Allow replacing an existing model.
        owned: Glob patterns of the old files to drop. Other old files that the block did not write, such as the
            user's notes, are carried over.

    Raises:
        UsageError: As `check_can_save` does.
        StorageError: If a write fails. `directory` is then unchanged.
    """
    directory = directory.resolve()
    staging, backup = _get_sibling_path(directory, "new"), _get_sibling_path(directory, "old")
    with acquire_model_lock(directory), wrap_storage_errors(directory):
        check_can_save(directory, force=force)
        for stale_directory in (staging, backup):
            shutil.rmtree(stale_directory, ignore_errors=True)
        staging.mkdir()
        try:
            with _restrict_permissions(staging):
                yield staging
            _sync_files(staging)
            if directory.exists():
                _copy_unowned_files(directory, staging, owned)
                for path in (*staging.rglob("*"), staging):
                    if not path.is_symlink():
                        copy_permissions(directory / path.relative_to(staging), path)
                was_working_directory = Path.cwd() == directory
                directory.rename(backup)
                staging.rename(directory)
                if was_working_directory:
                    os.chdir(directory)
                shutil.rmtree(backup, ignore_errors=True)
            else:
                staging.rename(directory)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            _restore_backup(directory)


@contextmanager
def _restrict_permissions(directory: Path) -> Iterator[None]:
    """Make `directory` private during the block, and afterwards if it holds audio. Not all file systems have modes."""
    default_mode = directory.stat().st_mode
    private_mode = PRIVATE_DIRECTORY_MODE | (default_mode & stat.S_ISGID)  # Its files still inherit a shared group.
    with suppress(OSError):
        directory.chmod(private_mode)
    yield
    with suppress(OSError):
        has_audio = (directory / PROFILE_AUDIO_FILE).exists()
        directory.chmod(private_mode if has_audio else default_mode)
        if has_audio:
            (directory / PROFILE_AUDIO_FILE).chmod(PRIVATE_FILE_MODE)


def _get_sibling_path(directory: Path, extension: str) -> Path:
    directory = directory.resolve()
    return directory.parent / f".{directory.name}.{extension}"


def _restore_backup(directory: Path) -> None:
    if not directory.exists():
        with suppress(FileNotFoundError):
            _get_sibling_path(directory, "old").rename(directory)


def _sync_files(directory: Path) -> None:
    """Flush file contents to disk, or a power failure could persist the rename without them."""
    for path in directory.rglob("*"):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())


def _copy_unowned_files(source: Path, destination: Path, owned: tuple[str, ...]) -> None:
    owned_paths = {path for pattern in (*owned, PROFILE_AUDIO_FILE, PROFILE_FIT_FILE) for path in source.glob(pattern)}
    for path in source.rglob("*"):
        target = destination / path.relative_to(source)
        is_unowned_file = (path.is_file() or path.is_symlink()) and not owned_paths & {path, *path.parents}
        if is_unowned_file and not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, target, follow_symlinks=False)
