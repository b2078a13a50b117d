"""Reads and writes groups.csv, which gives each clip's recording session or machine, and any other attributes."""

import csv
import io
import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from humscope.core.clip import Clip
from humscope.core.errors import DataError
from humscope.core.filesystem import AUDIO_SUFFIXES, write_atomically
from humscope.core.formatting import escape_cell, format_count, format_list

logger = logging.getLogger(__name__)

#: The normalized components of a path, without the file's suffix.
type _PathKey = tuple[str, ...]

GROUPS_FILE = "groups.csv"
MAX_TABLE_MB = 200
_HEADER_SEARCH_LINES, _MAX_HEADER_CHARACTERS = 100, 10_000
_FILE_HEADERS = ("file", "files", "filename", "filepath", "path", "clip")
_GROUP_HEADERS = ("group", "groups", "groupid", "groupname")
# Reverses the dashes and quotation marks that a spreadsheet's autocorrection substitutes.
_TO_ASCII_PUNCTUATION = str.maketrans("\u2013\u2014\u2018\u2019\u201c\u201d", "--''\"\"")
_MISSING_VALUES = {"", "-", "n/a", "#n/a", "na", "nan", "null", "none"}


class _GroupRow(NamedTuple):
    line_number: int
    file: str
    group: str
    columns: dict[str, str]


def find_groups_table(directory: Path) -> Path | None:
    """Return the groups.csv of `directory`, in any letter case, or None."""
    return next((path for path in sorted(directory.iterdir()) if path.name.casefold() == GROUPS_FILE), None)


def assign_groups(clips: Sequence[Clip], table: Path, root: Path) -> list[Clip]:
    """Return `clips` with the groups and the other columns of `table`. Unmatched rows and clips are logged.

    Args:
        table: A CSV file with the columns "file" and "group". File names match without suffix, in any letter case.
        root: The data directory, which contains every clip.

    Raises:
        DataError: If the table is unreadable or ambiguous, or matches no clip.
    """
    file_index = _FileIndex(clips, root)
    rows_by_clip: dict[int, _GroupRow] = {}
    spellings: dict[tuple[str, str], str] = {}

    def get_first_spelling(column: str, value: str) -> str:
        return spellings.setdefault((column, _normalize_text(value).rstrip(".")), value)

    unknown_files = []
    for line_number, file, group, columns in _read_rows(table):
        group = "" if group.casefold() in _MISSING_VALUES else get_first_spelling("group", group)
        columns = {column: get_first_spelling(column, value) for column, value in columns.items()}
        location = f"{table}, line {line_number}"
        clip_indices = file_index.find_clips(file, location)
        if not clip_indices:
            unknown_files.append(f"{file} (line {line_number})")
        for clip_index in clip_indices:
            first_row = rows_by_clip.setdefault(clip_index, _GroupRow(line_number, file, group, columns))
            if first_row.group != group:
                raise DataError(
                    f'assigns {file} to "{group}", but line {first_row.line_number} assigns it to "{first_row.group}". '
                    "Remove one of the rows.",
                    path=location,
                )
    if not rows_by_clip:
        example = clips[0].path.relative_to(root).as_posix() if clips else "healthy/01.wav"
        raise DataError(f"names none of the clips in {root}. Write each file as in: {example}", path=table)
    if unknown_files:
        file_count = format_count(len(unknown_files), "file")
        logger.warning("%s names %s not found: %s.", table, file_count, format_list(unknown_files, 3))
    if omitted := [clip.path for index, clip in enumerate(clips) if index not in rows_by_clip and clip.group is None]:
        logger.warning("%s omits %s: %s.", table, format_count(len(omitted), "clip"), format_list(omitted, 3))
    return [
        replace(clip, group=row.group or clip.group, columns={**clip.columns, **row.columns})
        if (row := rows_by_clip.get(index))
        else clip
        for index, clip in enumerate(clips)
    ]


def write_groups(table: Path, clips: Sequence[Clip], root: Path) -> None:
    """Write the table that `assign_groups` reads, with paths relative to `root` and formulas escaped."""
    column_names = list(dict.fromkeys(name for clip in clips for name in clip.columns))
    with (
        write_atomically(table) as temp_path,
        temp_path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(escape_cell, ["file", "group", *column_names]))
        for clip in clips:
            values = [clip.columns.get(name, "") for name in column_names]
            writer.writerow(map(escape_cell, [clip.path.relative_to(root).as_posix(), clip.group or "", *values]))


class _FileIndex:
    """Matches paths by their trailing components, so a table may give more or fewer directories than the clips have."""

    def __init__(self, clips: Sequence[Clip], root: Path) -> None:
        self._keys = [_build_path_key(clip.path.relative_to(root).as_posix()) for clip in clips]
        self._indices_by_key: dict[_PathKey, list[int]] = defaultdict(list)
        self._indices_by_tail: dict[_PathKey, list[int]] = defaultdict(list)
        for index, key in enumerate(self._keys):
            self._indices_by_key[key].append(index)
            for start in range(1, len(key)):
                self._indices_by_tail[key[start:]].append(index)

    def find_clips(self, file: str, location: str) -> list[int]:
        """Return the indices of the clips that `file` names. `location` names the row in an error."""
        key = _build_path_key(file)
        for start in range(len(key)):
            tail = key[start:]
            if tail in self._indices_by_key and (start == 0 or len(tail) > 1 or not self._indices_by_tail):
                return self._indices_by_key[tail]
        indices = self._indices_by_tail.get(key, [])
        if len(paths := sorted({"/".join(self._keys[index]) for index in indices})) > 1:
            raise DataError(f"{file} could be {format_list(paths, 3)}. Include its directories.", path=location)
        return indices


def _read_rows(table: Path) -> Iterator[_GroupRow]:
    lines = read_table_lines(table)
    header_number, delimiter, headers = _find_header(table, lines)
    keys = [_normalize_header(header) for header in headers]
    file_column, group_column = (
        min(keys.index(name) for name in names if name in keys) for names in (_FILE_HEADERS, _GROUP_HEADERS)
    )
    other_columns = [
        (index, header.lower())
        for index, header in enumerate(headers)
        if header and index not in (file_column, group_column)
    ]
    reader = csv.reader(lines[header_number:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = header_number
    try:
        for row in reader:
            line_number = header_number + reader.line_num
            cells = [_clean_cell(cell) for cell in row] + [""] * (len(headers) - len(row))
            if any(cells[len(headers) :]) and not cells[0].startswith("#"):
                raise DataError(
                    f'has more cells than the header. Quote names with "{delimiter}".',
                    path=f"{table}, line {line_number}",
                )
            if cells[file_column] and _normalize_header(cells[file_column]) != keys[file_column]:
                columns = {name: cells[index] for index, name in other_columns if cells[index]}
                yield _GroupRow(line_number, cells[file_column], cells[group_column], columns)
    except csv.Error as error:
        raise DataError(
            f"not a CSV row ({error}). Check its quotation marks.", path=f"{table}, line {line_number + 1}"
        ) from error


def read_table_lines(table: Path) -> list[str]:
    """Return the lines of a UTF-8 table of up to `MAX_TABLE_MB`.

    Raises:
        DataError: If it is unreadable, larger or in another encoding.
    """
    try:
        if table.stat().st_size > MAX_TABLE_MB * 1e6:
            raise DataError(f"larger than the limit of {MAX_TABLE_MB} MB.", path=table)
        return list(io.StringIO(table.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError as error:
        raise DataError('not UTF-8 text. Save it as "CSV UTF-8".', path=table) from error
    except OSError as error:
        raise DataError(f"could not be read ({error.strerror}).", path=table) from error


def _find_header(table: Path, lines: Sequence[str]) -> tuple[int, str, list[str]]:
    """Return the line number, delimiter and cells of the first line that names both required columns."""
    for line_number, line in enumerate(lines[:_HEADER_SEARCH_LINES], start=1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:_MAX_HEADER_CHARACTERS]], delimiter=delimiter), [])
            headers = [_clean_cell(cell) for cell in cells]
            keys = {_normalize_header(header) for header in headers}
            if keys.intersection(_FILE_HEADERS) and keys.intersection(_GROUP_HEADERS):
                return line_number, delimiter, headers
    raise DataError('needs a header line with the columns "file" and "group".', path=table)


def _build_path_key(file: str) -> _PathKey:
    parts = [part.strip() for part in re.split(r"[/\\]", _normalize_text(file)) if part not in ("", ".")]
    *directories, name = parts or [""]
    stem, dot, extension = name.rpartition(".")
    return (*directories, stem if dot + extension in AUDIO_SUFFIXES or dot + extension == ".png" else name)


def _normalize_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().translate(_TO_ASCII_PUNCTUATION).split())


def _normalize_header(header: str) -> str:
    return re.sub(r"[^a-z]", "", header.lower())


def _clean_cell(cell: str) -> str:
    """Strip whitespace and zero-width characters, and reverse `escape_cell`."""
    return re.sub(r"^'(?=[-=+@])", "", cell.strip().strip("\u200b\ufeff"))
