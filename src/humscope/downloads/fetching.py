"""Downloads files atomically, with resumption and checksum verification."""

import logging
import math
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pooch
import requests
from rich.filesize import decimal

from humscope.core.console import track_progress
from humscope.core.errors import DataError, StorageError, UsageError
from humscope.core.filesystem import unpack_zip, wrap_storage_errors

logger = logging.getLogger(__name__)

TIMEOUT_S = 60
_MAX_ATTEMPTS = 5
_CHUNK_BYTES = 1_000_000
# Uncompressed over compressed size. Deflate shrinks PCM audio by less than half, so 10 leaves a wide margin.
_MAX_EXPANSION = 10
_TYPICAL_EXPANSION = 1.5
_WORK_DIRECTORY = ".downloads"


@dataclass(frozen=True)
class RemoteFile:
    """A file to download. `path` is relative to the output directory; a zip is extracted there and then deleted."""

    url: str
    path: str
    size_bytes: int
    checksum: str

    @property
    def is_archive(self) -> bool:
        return self.path.endswith(".zip")


@dataclass(frozen=True)
class Download:
    """The selected files of one data set, with its attribution."""

    name: str
    credit: str
    license: str
    files: list[RemoteFile]


def sum_sizes(files: Iterable[RemoteFile]) -> int:
    """Return the total size of `files` in bytes."""
    return sum(file.size_bytes for file in files)


def list_missing_files(download: Download, output_directory: Path) -> list[RemoteFile]:
    """Return the files of `download` that `output_directory` lacks.

    Raises:
        UsageError: If `output_directory` holds another data set.
        DataError: If it holds a file that the download would replace with different content.
    """
    for other_directory in (output_directory / _WORK_DIRECTORY).glob("*/"):
        if other_directory.name != download.name:
            raise UsageError(f"already holds {other_directory.name}. Choose another --out.", path=output_directory)
    missing = []
    for file in download.files:
        target = output_directory / file.path
        if not (_get_completion_marker(download, file, output_directory) if file.is_archive else target).exists():
            missing.append(file)
        elif not file.is_archive and not pooch.hashes.hash_matches(target, file.checksum):
            raise DataError("differs from the published file. Move it away, or choose another --out.", path=target)
    return missing


def fetch_files(download: Download, files: list[RemoteFile], output_directory: Path) -> None:
    """Download `files` into `output_directory`, and extract the zips among them.

    Raises:
        DataError: If a transfer fails or a checksum differs. Completed files remain.
        StorageError: If the disk has too little space or a write fails.
    """
    pooch.get_logger().setLevel(logging.WARNING)
    work_directory = output_directory / _WORK_DIRECTORY / download.name
    with wrap_storage_errors(output_directory):
        work_directory.mkdir(parents=True, exist_ok=True)
    archives = [file for file in files if file.is_archive]
    plain_files = [file for file in files if not file.is_archive]
    required_bytes = sum_sizes(plain_files) + _TYPICAL_EXPANSION * sum_sizes(archives)
    required_bytes += max((file.size_bytes for file in archives), default=0)
    if (free_bytes := shutil.disk_usage(output_directory).free) < required_bytes:
        detail = f"has {decimal(free_bytes)} free, and the download needs about {decimal(int(required_bytes))}."
        raise StorageError(detail, path=output_directory)
    for file in track_progress(plain_files, "Files", len(plain_files)):
        _fetch_file(file, output_directory / file.path)
    for file in archives:
        logger.info("Downloading %s (%s)", file.path, decimal(file.size_bytes))
        archive = work_directory / Path(file.path).name
        _fetch_file(file, archive)
        unpack_zip(archive, (output_directory / file.path).parent, max_bytes=_MAX_EXPANSION * file.size_bytes)
        _get_completion_marker(download, file, output_directory).touch()
        archive.unlink()


def _get_completion_marker(download: Download, file: RemoteFile, output_directory: Path) -> Path:
    return output_directory / _WORK_DIRECTORY / download.name / f"{Path(file.path).name}.unpacked"


def _fetch_file(file: RemoteFile, target: Path) -> None:
    with wrap_storage_errors(target):
        try:
            pooch.retrieve(
                file.url, file.checksum, target.name, target.parent, downloader=partial(_stream_to_file, file)
            )
        except requests.RequestException as error:
            raise build_network_error(file.url, error) from error
        except ValueError as error:
            raise DataError(
                "the download does not have the published checksum, so it was discarded. Try again.", path=file.path
            ) from error


def _stream_to_file(file: RemoteFile, url: str, temp_path: str, _pooch: object) -> None:
    """Resume a dropped connection with a Range request. pooch's own retry would restart from byte 0."""
    with Path(temp_path).open("wb") as output:
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            headers = {"Range": f"bytes={output.tell()}-"} if output.tell() else {}
            try:
                with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_S) as response:
                    response.raise_for_status()
                    if response.status_code != requests.codes.partial_content:
                        output.truncate(output.seek(0))
                    chunks = response.iter_content(_CHUNK_BYTES)
                    chunk_count = math.ceil((file.size_bytes - output.tell()) / _CHUNK_BYTES)
                    for chunk in track_progress(chunks, "Megabytes", chunk_count) if file.is_archive else chunks:
                        output.write(chunk)
                        if output.tell() > file.size_bytes:
                            return  # Larger than published, so the checksum will fail.
                return
            except (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError):
                if attempt == _MAX_ATTEMPTS:
                    raise


def build_network_error(url: str, error: requests.RequestException) -> DataError:
    """Return the error to report for a failed request to `url`."""
    if error.response is not None:
        cause = f"the server returned {error.response.status_code} {error.response.reason}"
    elif isinstance(error, requests.exceptions.ChunkedEncodingError):
        cause = "the connection was dropped"
    else:
        cause = "the server could not be reached"
    return DataError(f"{cause}. Run the command again; completed files are kept.", path=url)
