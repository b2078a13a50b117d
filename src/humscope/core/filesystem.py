"""File discovery, hashing, locking, atomic writes and zip extraction."""

import hashlib
import os
import re
import shutil
import stat
import sys
import tempfile
import uuid
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from humscope.core.console import track_progress
from humscope.core.errors import DataError, StorageError, UsageError

type StrPath = str | os.PathLike[str]

_AUDIO_EXTENSIONS = (
    "wav wave bwf rf64 bw64 w64 flac wv aif aiff aifc au snd caf mp3 mp2 mpga ogg oga ogv opus spx aac adts ac3 eac3 "
    "m4a m4b m4r qta 3ga wma amr awb weba mka webm mkv mp4 m4v mov qt 3gp 3gpp 3g2 avi asf wmv flv f4v mpg mpeg vob "
    "ts mts m2ts m2t"
)
AUDIO_SUFFIXES = frozenset(f".{extension}" for extension in _AUDIO_EXTENSIONS.split())
#: Those of both an MPEG transport stream, whose first packets contain null bytes, and TypeScript source.
_AMBIGUOUS_SUFFIXES, _SNIFFED_BYTES = (".ts", ".mts"), 4096
#: For recorded audio, which may hold speech, and for the history.
PRIVATE_FILE_MODE, PRIVATE_DIRECTORY_MODE = 0o600, 0o700
MAX_ZIP_FILES = 200_000
# `zipfile` decompresses only these methods in bounded memory.
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ZIP_ENCRYPTED_FLAG = 1


def get_natural_sort_key(name: str) -> list[str | int]:
    """Return a case-insensitive sort key that orders "2.wav" before "10.wav"."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def is_ignored_file(name: str) -> bool:
    """Return whether `name` is a hidden file or a file manager's metadata."""
    return name.startswith(".") or name.casefold() in {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}


def walk_files(directory: Path, _ancestors: frozenset[Path] = frozenset(), *, ordered: bool = True) -> Iterator[Path]:
    """Yield every file under `directory` that is not ignored. Symbolic links are followed, except into a cycle.

    Args:
        ordered: Yield in natural order. If False, memory is constant for any directory size, and a directory that
            cannot be listed is yielded instead of its files.

    Raises:
        OSError: If `ordered` and a directory cannot be listed.
    """
    resolved_directory = directory.resolve()
    if resolved_directory in _ancestors:
        return
    try:
        with os.scandir(directory) as scan:
            entries: Iterable[os.DirEntry[str]] = (entry for entry in scan if not is_ignored_file(entry.name))
            if ordered:
                entries = sorted(entries, key=lambda entry: (get_natural_sort_key(entry.name), entry.name))
            for entry in entries:
                if _is_directory(entry):
                    yield from walk_files(directory / entry.name, _ancestors | {resolved_directory}, ordered=ordered)
                else:
                    yield directory / entry.name
    except OSError:
        if ordered:
            raise
        yield directory


def find_files(
    paths: Iterable[StrPath],
    suffixes: Collection[str] = AUDIO_SUFFIXES,
    *,
    ordered: bool = True,
    on_skipped: Callable[[Path], None] | None = None,
) -> Iterator[Path]:
    """Yield the files with one of `suffixes` under each directory of `paths`, and every other path unchanged.

    Args:
        suffixes: Lower-case, with the leading dot.
        ordered: As for `walk_files`.
        on_skipped: Called with each other file under a directory, unless `is_ignored_file` matches it.
    """
    for path in map(Path, paths):
        if _is_directory(path):
            for file in walk_files(path, ordered=ordered):
                if has_file_type(file, suffixes) or _is_directory(file):
                    yield file
                elif on_skipped:
                    on_skipped(file)
        else:
            yield path


def has_file_type(path: Path, suffixes: Collection[str]) -> bool:
    """Return whether `path` has one of `suffixes`, and is not source code that shares the suffix."""
    suffix = path.suffix.lower()
    if suffix in suffixes and suffix in _AMBIGUOUS_SUFFIXES and path.is_file():
        with suppress(OSError), path.open("rb") as file:  # Decoding the file reports the cause.
            return b"\0" in file.read(_SNIFFED_BYTES)
    return suffix in suffixes


def list_recordings(path: StrPath) -> list[Path]:
    """Return the recordings under the directory `path` in natural order, or `path` itself if it is no directory.

    Raises:
        DataError: If the directory holds no recordings.
    """
    if recordings := list(find_files([path])):
        return recordings
    raise build_no_recordings_error(path)


def build_no_recordings_error(path: StrPath) -> DataError:
    """Return the error for a directory without audio files."""
    return DataError("holds no recordings (WAV, FLAC, MP3, M4A or another audio format).", path=path)


def _is_directory(path: Path | os.DirEntry[str]) -> bool:
    try:
        return path.is_dir()
    except OSError:  # For example a symbolic link to itself. Opening the path reports the cause.
        return False


def compute_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def wrap_storage_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` of the block, such as a full or read-only disk, into a `StorageError` about `path`."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"could not be written ({error.strerror or error}).", path=path) from error


def check_writable(path: Path) -> None:
    """Raise `StorageError` if the disk of `path` is read-only or full. Call it before a long computation."""
    with wrap_storage_errors(path):
        directory = next(parent for parent in path.absolute().parents if parent.exists())
        with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
            file.write(b"\0")


@contextmanager
def acquire_lock(path: Path, lock_path: Path, on_busy: Callable[[], None], *, reentrant: bool) -> Iterator[None]:
    """Hold the inter-process lock that guards `path`.

    Args:
        lock_path: The lock file, which is created if necessary.
        on_busy: Called if the lock is held elsewhere. Unless it raises, this call then blocks until the release.
        reentrant: Whether the holding thread may acquire the lock again.

    Raises:
        StorageError: If the lock file cannot be created.
    """
    from filelock import FileLock, Timeout  # Deferred: it imports asyncio, which checking does not need.

    with wrap_storage_errors(path):
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(lock_path, is_singleton=reentrant)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            on_busy()
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def acquire_writer_lock(path: Path, activity: str) -> Iterator[None]:
    """Hold the exclusive right to produce `path`, without waiting. The lock file is deleted afterwards.

    Args:
        activity: Completes "another humscope is", as in "training this model".

    Raises:
        UsageError: If another process holds the lock.
    """

    def raise_busy_error() -> None:
        raise UsageError(f"another humscope is {activity}. Wait for it, or choose another name.", path=path) from None

    lock_path = path.with_name(f".{path.name}.busy")
    with acquire_lock(path, lock_path, raise_busy_error, reentrant=False):
        try:
            yield
        finally:
            with suppress(OSError):
                lock_path.unlink()


@contextmanager
def write_atomically(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path with the suffix of `path`, and rename it to `path` if the block succeeds.

    An existing file keeps its permissions. With `private`, only the owner may read a new one.

    Raises:
        StorageError: If the block or the rename raises `OSError`. An existing `path` is then unchanged.
    """
    temp_path = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    with wrap_storage_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            if private or path.exists():
                temp_path.touch(PRIVATE_FILE_MODE)
            yield temp_path
            copy_permissions(path, temp_path)
            temp_path.replace(path)
        finally:
            with suppress(OSError):  # A failed cleanup must not mask the block's exception.
                temp_path.unlink()


def copy_permissions(source: Path, destination: Path) -> None:
    """Give `destination` the mode and the group of `source`, if that exists and the file system permits it."""
    with suppress(OSError):
        shutil.copymode(source, destination)
        if sys.platform != "win32":
            os.chown(destination, -1, source.stat().st_gid)


def unpack_zip(archive: Path, directory: Path, *, max_bytes: int, max_files: int = MAX_ZIP_FILES) -> list[Path]:
    """Extract an untrusted zip into `directory`, after validating every member's name and the total size.

    Args:
        max_bytes: The limit on the total uncompressed size.
        max_files: The limit on the number of members.

    Returns:
        The extracted files. Members that `is_ignored_file` matches are skipped.

    Raises:
        DataError: If the zip is corrupt, encrypted or over a limit, or has a member that is a link, a duplicate or
            outside `directory`.
    """
    try:
        with zipfile.ZipFile(archive) as zip_file:
            if (file_count := len(zip_file.infolist())) > max_files:
                raise DataError(f"holds {file_count:,} files; the limit is {max_files:,}.", path=archive.name)
            members = _map_members_by_target(zip_file, archive.name, directory)
            # `zipfile` stops reading a member at its declared size, so this sum is an upper bound.
            total_bytes = sum(member.file_size for member in members.values())
            if total_bytes > max_bytes:
                raise DataError(f"unpacks to {total_bytes:,} bytes; the limit is {max_bytes:,}.", path=archive.name)
            for target, member in track_progress(members.items(), f"Unpacking {archive.name}", len(members)):
                with (
                    zip_file.open(member) as source,
                    write_atomically(target) as temp_path,
                    temp_path.open("wb") as file,
                ):
                    shutil.copyfileobj(source, file)
            return list(members)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeDecodeError, OSError) as error:
        raise DataError("not a zip file, or damaged or incomplete.", path=archive.name) from error


def _map_members_by_target(zip_file: zipfile.ZipFile, name: str, directory: Path) -> dict[Path, zipfile.ZipInfo]:
    root = directory.resolve()
    members = {}
    for member in zip_file.infolist():
        path = member.filename.replace("\\", "/")  # Old Windows tools write backslashes.
        parts = [part for part in path.split("/") if part not in ("", ".")]
        target = directory.joinpath(*parts)
        if re.match("/|[A-Za-z]:", path) or ".." in parts or not target.resolve().is_relative_to(root):
            raise DataError(f"{member.filename!r} is outside the target directory, so nothing was unpacked.", path=name)
        if path.endswith("/") or not parts or any(map(is_ignored_file, parts)):
            continue
        if stat.S_ISLNK(member.external_attr >> 16):
            raise DataError(f"{member.filename!r} is a link, so nothing was unpacked.", path=name)
        if member.flag_bits & _ZIP_ENCRYPTED_FLAG or member.compress_type not in _ZIP_METHODS:
            raise DataError("has a password or an unsupported compression. Pack it again as a plain zip.", path=name)
        if target in members:
            raise DataError(f"holds {member.filename!r} twice, so nothing was unpacked.", path=name)
        members[target] = member
    return members
