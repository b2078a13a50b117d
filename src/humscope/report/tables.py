"""Check outcomes as CSV, JSON or JSON Lines tables, and as Audacity label tracks.

Every table format has one line per recording, so a table can be appended to and resumed.
"""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from humscope.core.errors import UsageError
from humscope.core.filesystem import write_atomically
from humscope.core.formatting import escape_cell
from humscope.core.results import CheckFailure, CheckOutcome, Result
from humscope.report.summary import INTERVAL_NAMES, select_strongest_intervals

_FORMAT_1_COLUMNS = (
    *("file", "verdict", "score", "threshold", "label", "reason", "findings", "cause", "duration_s", "level_dbfs"),
    *("level_change_db", "probabilities", "stage1_class", "stage1_confidence", "stage2_class", "stage2_confidence"),
    *("final_prediction", "model", "model_id", "model_revision", "error"),
)
_CSV_COLUMNS = (*_FORMAT_1_COLUMNS, "severity", "analyzed_s", "abnormal_interval_count", "abnormal_intervals")
#: Keeps a cell within Excel's limit of 32,767 characters.
MAX_CSV_INTERVALS = 500
_INTERVAL_PATTERN = re.compile(r"(?P<start_s>[\d.]+)-(?P<end_s>[\d.]+) s: (?P<score>\S+)")
_JSON_ROW_PREFIX = '{"file"'


class TableFormat:
    """The serialization that the suffix of a table's name selects.

    A table is `header`, then `get_separator(index) + format_line(outcome)` for each row, then `footer`.

    Args:
        path: The table's path. It is not opened.
        extra_columns: The names of columns that follow the standard ones.

    Raises:
        UsageError: If the suffix is not .csv, .json or .jsonl.
    """

    def __init__(self, path: Path, extra_columns: tuple[str, ...] = ()) -> None:
        self._suffix = path.suffix.lower()
        if self._suffix not in (".csv", ".json", ".jsonl"):
            raise UsageError("a table's name must end in .csv, .json or .jsonl.", path=path)
        self._columns = _CSV_COLUMNS + extra_columns
        self.header = {".csv": ",".join(self._columns) + "\n", ".json": "[\n"}.get(self._suffix, "")
        self._format_1_columns = _FORMAT_1_COLUMNS + extra_columns
        self.footer = "]\n" if self._suffix == ".json" else ""

    def format_line(self, outcome: CheckOutcome, **extra_cells: str) -> str:
        """Return the row of `outcome` with its line break. `extra_cells` are the values of `extra_columns`."""
        if self._suffix != ".csv":
            return json.dumps(outcome.to_dict() | extra_cells) + "\n"
        cells = _to_cells(outcome) | extra_cells
        return self._join_cells(
            {name: escape_cell(cell) if isinstance(cell, str) else cell for name, cell in cells.items()}
        )

    def migrate_lines(self, lines: Iterator[str]) -> Iterator[str]:
        """Yield the lines of a stored table. A CSV table of format 1 gets the added columns, with empty cells."""
        first_line = next(lines, "")
        if self._suffix != ".csv" or first_line != ",".join(self._format_1_columns) + "\n":
            yield first_line
            yield from lines
            return
        yield self.header
        for line in lines:
            with suppress(ValueError):  # An invalid or truncated line is left to the caller.
                if line.endswith("\n"):
                    line = self._join_cells(_split_cells(line, self._format_1_columns))
            yield line

    def get_separator(self, row_index: int) -> str:
        """Return the text that precedes the row at `row_index`."""
        return ("," if row_index else " ") if self._suffix == ".json" else ""

    def strip_separator(self, line: str) -> str:
        """Return a line of a stored table as `format_line` returned it."""
        return line if self._suffix == ".csv" else line.lstrip(", ")

    def is_row_prefix(self, text: str) -> bool:
        """Return whether `text`, without its separator, may be a truncated row."""
        return self._suffix == ".csv" or _JSON_ROW_PREFIX.startswith(text[: len(_JSON_ROW_PREFIX)])

    def parse_line(self, line: str) -> Mapping[str, object]:
        """Return the cells of a row without its separator, by column. All CSV values are strings.

        "abnormal_intervals" is a list of records in every format.

        Raises:
            ValueError: If `line` is not a row of this format.
        """
        if self._suffix != ".csv":
            if not isinstance(cells := json.loads(line), dict):
                raise ValueError(f"expected a JSON object, got {type(cells).__name__}.")
            return cells
        text_cells = _split_cells(line, self._columns)
        intervals = [match.groupdict() for match in _INTERVAL_PATTERN.finditer(text_cells["abnormal_intervals"])]
        return {**text_cells, "abnormal_intervals": intervals}

    def _join_cells(self, cells: Mapping[str, object]) -> str:
        buffer = io.StringIO()
        csv.writer(buffer, lineterminator="\n").writerow(map(cells.get, self._columns))
        return buffer.getvalue()


def _split_cells(line: str, columns: tuple[str, ...]) -> dict[str, str]:
    try:
        return dict(zip(columns, next(csv.reader([line])), strict=True))
    except csv.Error as error:
        raise ValueError(error) from error


def _to_cells(outcome: CheckOutcome) -> dict[str, object]:
    cells: dict[str, object]
    if isinstance(outcome, CheckFailure):
        cells = {"file": outcome.file, "error": outcome.error}
    else:
        probabilities = outcome.probabilities or {}
        cells = vars(outcome) | {
            "findings": " | ".join(finding.text for finding in outcome.findings),
            "probabilities": " | ".join(f"{name}: {probability:.4f}" for name, probability in probabilities.items()),
            "abnormal_interval_count": len(outcome.abnormal_intervals),
            "abnormal_intervals": " | ".join(
                f"{interval.start_s}-{interval.end_s} s: {interval.score}"
                for interval in select_strongest_intervals(outcome, MAX_CSV_INTERVALS)
            ),
        }
    if model := outcome.model:
        cells |= {"model": model.name, "model_id": model.id, "model_revision": model.revision}
    return cells


def write_table(path: Path, outcomes: Iterable[CheckOutcome], *, encoding: str = "utf-8") -> Path:
    """Write one row per outcome atomically, and return `path`.

    Args:
        path: Its suffix selects the format.
        encoding: Excel decodes non-ASCII names in a CSV file correctly only with "utf-8-sig".

    Raises:
        UsageError: If the suffix is not .csv, .json or .jsonl.
        StorageError: If `path` cannot be written.
    """
    table = TableFormat(path)
    with write_atomically(path) as temp_path, temp_path.open("w", encoding=encoding, errors="backslashreplace") as file:
        file.write(table.header)
        file.writelines(table.get_separator(index) + table.format_line(row) for index, row in enumerate(outcomes))
        file.write(table.footer)
    return path


def format_label_track(outcome: CheckOutcome) -> bytes:
    """Return an Audacity label track in UTF-8.

    The track has a spectral label for each finding and a plain one for each abnormal interval. It is empty for a
    `CheckFailure`.
    """
    return b"" if isinstance(outcome, CheckFailure) else "".join(_format_labels(outcome)).encode(errors="replace")


def write_label_track(path: Path, outcome: CheckOutcome) -> Path:
    """Write `format_label_track(outcome)` atomically, and return `path`.

    Raises:
        StorageError: If `path` cannot be written.
    """
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(format_label_track(outcome))
    return path


def _format_labels(result: Result) -> Iterator[str]:
    for finding in result.findings:
        yield _format_label(finding.start_s, finding.end_s, finding.text)
        yield f"\\\t{finding.low_hz:.6f}\t{finding.high_hz:.6f}\n"
    text = INTERVAL_NAMES[result.verdict]
    if result.verdict == "abnormal":
        text = f"abnormal: {result.label}" if result.label else "abnormal"
    for interval in result.abnormal_intervals:
        yield _format_label(interval.start_s, interval.end_s, text)


def _format_label(start_s: float, end_s: float, text: str) -> str:
    return f"{start_s:.6f}\t{end_s:.6f}\t{' '.join(text.split())}\n"  # A tab or a line break would start a new label.
