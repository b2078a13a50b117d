"""Mel spectrograms as PNG files: one animated 224×224 PNG per recording, with one animation frame per window."""

import json
import logging
import math
import os
import shutil
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Literal, Self

import msgspec
import numpy as np
from PIL import Image, ImageSequence
from PIL.PngImagePlugin import PngInfo

from humscope.core.config import MAX_FREQUENCY_HZ
from humscope.core.errors import AudioError, DataError, UsageError
from humscope.core.filesystem import build_no_recordings_error, find_files, list_recordings, write_atomically
from humscope.core.formatting import format_count, format_list
from humscope.core.parallel import map_on_all_cores
from humscope.preprocessing.audio import AudioInput, Recording
from humscope.preprocessing.decoding import read_sample_rate
from humscope.preprocessing.mel_features import (
    MAX_RANGE_DB,
    FrontEnd,
    compute_common_max_frequency_hz,
    compute_range_db,
    compute_resize_indices,
    from_levels,
    load_colormap,
    stream_mel_spectrograms,
    to_images,
    to_pixels,
)

logger = logging.getLogger(__name__)

type RenderStatus = Literal["rendered", "up to date", "failed"]

PNG_FORMAT_VERSION = 1
#: The settings assumed for a PNG from another program: the paper's, up to the Nyquist frequency.
PAPER_FRONT_END = FrontEnd(top_hz=11_025.0)

_META_KEY = "humscope"
_MAX_PIXELS = 25_000_000  # Bounds the memory that decoding takes.
_MAX_COLOR_ERROR = 12.0  # Empirical; the mean distance of a channel from the colormap, out of 255.
_MIN_TOP_HZ = 1000
_MAX_WINDOWS = 1000  # Bounds the size of a PNG. A longer recording is subsampled.
_MIN_FILES_FOR_PROCESSES = 150  # Empirical. Processes start slowly, but short clips make threads wait for the GIL.


@dataclass(frozen=True)
class ImageOrigin:
    """The recording and the settings that a PNG was rendered from. The field names are stored in the PNG.

    Attributes:
        source: The recording's POSIX path, relative to the PNG's directory.
        size: The recording's size in bytes.
        modified_ns: The recording's modification time.
    """

    source: str
    size: int
    modified_ns: int
    front_end: FrontEnd

    @classmethod
    def from_recording(cls, recording_path: Path, png_path: Path, front_end: FrontEnd) -> Self:
        """Return the origin of `png_path` if it is rendered from `recording_path` in its current state."""
        stat = recording_path.stat()
        source = Path(os.path.relpath(recording_path.resolve(), png_path.parent.resolve())).as_posix()
        return cls(source, stat.st_size, stat.st_mtime_ns, front_end)

    def find_recording(self, png_path: Path) -> Path | None:
        """Return the recording of `png_path`, or None if it is missing or its size has changed."""
        path = (png_path.parent.resolve() / self.source).resolve()
        return path if path.is_file() and path.stat().st_size == self.size else None


@dataclass(frozen=True)
class _PngVersion:
    format_version: int


@dataclass(frozen=True)
class _PngMeta(ImageOrigin, _PngVersion):
    """The JSON object in a PNG's text chunk. `ranges_db` has the dynamic range of each animation frame."""

    ranges_db: list[float]


def write_png(path: Path, spectrograms: np.ndarray, origin: ImageOrigin) -> None:
    """Write spectrograms atomically as an animated PNG. Of consecutive identical images, only the first is written.

    Args:
        path: The output file.
        spectrograms: Normalized, shape (windows, frames, bands).
        origin: Stored in the PNG.

    Raises:
        StorageError: If the file cannot be written.
    """
    pixels = to_pixels(spectrograms)
    # Pillow would merge identical neighbors itself, which would misalign `ranges_db` with the animation frames.
    is_distinct = np.append(True, (pixels[1:] != pixels[:-1]).any(axis=(1, 2)))
    images = [Image.fromarray(window) for window in pixels[is_distinct]]
    for image in images:
        image.putpalette(load_colormap().tobytes())
    ranges_db = compute_range_db(spectrograms[is_distinct]).ravel().tolist()
    meta = _PngMeta(PNG_FORMAT_VERSION, origin.source, origin.size, origin.modified_ns, origin.front_end, ranges_db)
    info = PngInfo()
    info.add_itxt(_META_KEY, json.dumps(asdict(meta)))
    window_ms = round(1000 * origin.front_end.window_samples / origin.front_end.sample_rate)
    with write_atomically(path) as temp_path:
        images[0].save(
            temp_path, pnginfo=info, compress_level=1, save_all=True, append_images=images[1:], duration=window_ms
        )


def read_origin(path: Path) -> ImageOrigin | None:
    """Return the origin stored in a PNG, or None for a PNG from another program.

    Raises:
        DataError: If the file is not a PNG, is too large, or has invalid or newer metadata.
    """
    with _open_png(path) as image:
        meta = _parse_meta(image, path)
    return None if meta is None else ImageOrigin(meta.source, meta.size, meta.modified_ns, meta.front_end)


def read_png(path: Path) -> np.ndarray:
    """Return the normalized spectrograms of a PNG, shape (windows, frames, bands).

    They equal those that `write_png` stored. A PNG from another program is one window of `PAPER_FRONT_END`.

    Raises:
        DataError: As `read_origin` does, or if the pixels are corrupt or not in the magma colormap.
    """
    with _open_png(path) as image:
        meta = _parse_meta(image, path)
        front_end = meta.front_end if meta else PAPER_FRONT_END
        rows = compute_resize_indices(front_end.n_mels, image.height)
        columns = compute_resize_indices(front_end.window_frames, image.width)
        try:
            colors = [np.asarray(frame.convert("RGB"))[rows][:, columns] for frame in ImageSequence.Iterator(image)]
            levels = np.stack([_invert_colormap(window, path)[::-1].T for window in colors])
            return from_levels(levels, np.reshape(meta.ranges_db if meta else MAX_RANGE_DB, (-1, 1, 1)))
        except (OSError, SyntaxError, ValueError) as error:  # Pillow raises SyntaxError for a corrupt chunk.
            raise DataError("the image is damaged or incomplete. Render it again, or remove it.", path=path) from error


def _open_png(path: Path) -> Image.Image:
    try:
        image = Image.open(path, formats=["PNG"])
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise DataError("not a PNG, or damaged. Render it again, or remove it.", path=path) from error
    if (pixel_count := image.width * image.height) > _MAX_PIXELS:
        image.close()
        raise DataError(f"has {pixel_count:,} pixels; the limit is {_MAX_PIXELS:,}.", path=path)
    return image


def _parse_meta(image: Image.Image, path: Path) -> _PngMeta | None:
    if _META_KEY not in image.info:
        return None
    try:
        # msgspec's parser rejects the lone surrogates of a `source` whose file name is not UTF-8.
        record = json.loads(image.info[_META_KEY])
        if msgspec.convert(record, _PngVersion).format_version > PNG_FORMAT_VERSION:
            raise DataError("rendered by a newer humscope. Upgrade humscope, or render it again.", path=path)
        return msgspec.convert(record, _PngMeta)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise DataError(f"its metadata is damaged ({error}). Render it again, or remove it.", path=path) from error


def _invert_colormap(colors: np.ndarray, path: Path) -> np.ndarray:
    """Return the index of the nearest colormap entry for each pixel of (rows, columns, 3)."""
    colors, palette = colors.astype(np.float32), load_colormap().astype(np.float32)
    levels = ((palette**2).sum(axis=1) - 2 * colors @ palette.T).argmin(axis=-1)
    if np.abs(palette[levels] - colors).mean() > _MAX_COLOR_ERROR:
        raise DataError("not a spectrogram in the magma colormap without axes. Remove it.", path=path)
    return levels.astype(np.uint8)


def render_directory(
    data_directory: Path, output_directory: Path, *, top_hz: float | None = None
) -> Counter[RenderStatus]:
    """Render a directory tree of recordings to a tree of PNGs, skipping those that are up to date.

    Args:
        data_directory: The recordings. Its groups.csv, if any, is copied too.
        output_directory: The root of the PNG tree.
        top_hz: The upper edge of the last mel band. By default, the highest that all the recordings preserve.

    Returns:
        The number of recordings of each status. Each failure is logged.

    Raises:
        DataError: If `data_directory` holds no recordings.
        UsageError: If `top_hz` is out of range.
    """
    if not data_directory.is_dir():
        raise build_no_recordings_error(data_directory)
    paths = list_recordings(data_directory)
    front_end = FrontEnd(top_hz=top_hz or compute_common_max_frequency_hz(filter(None, map(read_sample_rate, paths))))
    if not _MIN_TOP_HZ <= front_end.top_hz <= front_end.sample_rate / 2:
        raise UsageError(f"top_hz must be {_MIN_TOP_HZ} to {front_end.sample_rate // 2} Hz; got {front_end.top_hz:g}.")
    stem_counts = Counter(str(path.with_suffix("")).casefold() for path in paths)
    path_pairs = []
    for path in paths:
        name = path.name if stem_counts[str(path.with_suffix("")).casefold()] > 1 else path.stem
        path_pairs.append((path, output_directory / path.parent.relative_to(data_directory) / f"{name}.png"))

    status_counts: Counter[RenderStatus] = Counter()
    render_file = partial(_render_file, front_end=front_end)
    for status in map_on_all_cores(render_file, path_pairs, "Rendering", threads=len(paths) < _MIN_FILES_FOR_PROCESSES):
        if isinstance(status, Exception):
            logger.error(status)
            status = "failed"
        status_counts[status] += 1
    for table_path in (path for path in data_directory.iterdir() if path.name.casefold() == "groups.csv"):
        with write_atomically(output_directory / table_path.name) as temp_path:
            shutil.copyfile(table_path, temp_path)
    png_paths = set(find_files([output_directory], {".png"})) if output_directory.is_dir() else set()
    if orphans := sorted(png_paths - {png_path for _, png_path in path_pairs}):
        logger.warning(
            "No recording in %s belongs to %s, which training will still use: %s.",
            data_directory,
            format_count(len(orphans), "image"),
            format_list(orphans, 5),
        )
    return status_counts


def load_spectrograms(
    source: AudioInput, sample_rate: int | None = None, *, top_hz: float = MAX_FREQUENCY_HZ
) -> np.ndarray:
    """Return the images that the image backbones read: RGB from 0 to 1, of shape (windows, 224, 224, 3).

    Args:
        source: A recording or an array, as for `Model.check`, or a rendered PNG. The windows do not overlap.
        sample_rate: The rate of an array, in Hz.
        top_hz: The upper edge of the last mel band of a recording: that of the model's `front_end`.

    Raises:
        AudioError: If a recording is unreadable, silent, too short, or longer than 1,000 windows (25 minutes).
        DataError: As `read_png` does.
    """
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".png":
        return to_images(read_png(Path(source).expanduser()))
    front_end = FrontEnd(top_hz=top_hz)
    recording = Recording(source, rate=front_end.sample_rate, source_rate=sample_rate)
    return to_images(_compute_spectrograms(recording, front_end, _MAX_WINDOWS))


def _compute_spectrograms(recording: Recording, front_end: FrontEnd, max_windows: float = math.inf) -> np.ndarray:
    windows: list[np.ndarray] = []
    for _, batch in stream_mel_spectrograms(recording.stream_blocks(), front_end, overlap=False):
        windows.extend(batch)
        if len(windows) > max_windows:
            raise AudioError(f"has over {max_windows:,} windows of 0.6 MB each. Split it.", path=recording.file)
    if not windows:
        raise AudioError("is silent, or too short for a spectrogram.", path=recording.file)
    return np.stack(windows)


def _render_file(path_pair: tuple[Path, Path], front_end: FrontEnd) -> RenderStatus | AudioError | FileNotFoundError:
    """Return a read error instead of raising it, so that the pool continues with the other files."""
    recording_path, png_path = path_pair
    try:
        origin = ImageOrigin.from_recording(recording_path, png_path, front_end)
        with suppress(DataError):
            if read_origin(png_path) == origin:
                return "up to date"
        spectrograms = _compute_spectrograms(Recording(recording_path, rate=front_end.sample_rate), front_end)
    except (AudioError, FileNotFoundError) as error:
        return error
    write_png(png_path, spectrograms[:: math.ceil(len(spectrograms) / _MAX_WINDOWS)], origin)
    return "rendered"
