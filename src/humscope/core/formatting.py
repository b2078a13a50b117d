"""Text formatting of counts, lists, frequencies, times and tables."""

import re
from collections.abc import Collection, Sequence
from datetime import datetime
from itertools import islice
from typing import Literal

type Phase = Literal["spin", "wash"]

#: The running classes of the washer data set.
_PHASES_BY_CLASS: dict[str, Phase] = {"Dehydration mode noise": "spin", "Wash mode noise": "wash"}
# Some spreadsheets also start a new cell after a semicolon or a tab.
_FORMULA_START = re.compile(r"(^|[;\t])(?=[\s\"]*[=+\-@])")
_UNLIMITED_WIDTH = 10_000


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Return "1 clip" or "1,200 clips". `plural` defaults to `singular` with an "s"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_list(items: Collection[object], limit: int = 10) -> str:
    """Return the first `limit` of `items`, comma-separated, and the number of the others."""
    text = ", ".join(map(str, islice(items, limit)))
    return text if len(items) <= limit else f"{text} and {len(items) - limit:,} more"


def format_hz(frequency_hz: float) -> str:
    """Return "440 Hz" or "2.6 kHz"."""
    return f"{frequency_hz:.0f} Hz" if round(frequency_hz) < 1000 else f"{frequency_hz / 1000:.3g} kHz"


def format_hz_range(low_hz: float, high_hz: float) -> str:
    """Return "between 440 Hz and 2.6 kHz"."""
    return f"between {format_hz(low_hz)} and {format_hz(high_hz)}"


def format_time_range(start_s: float, end_s: float) -> str:
    """Return "from 1.5 s to 2 min 10 s" for two offsets into a recording."""
    start, end = format_duration(start_s), format_duration(end_s)
    return f"at {start}" if start == end else f"from {start} to {end}"


def format_duration(duration_s: float) -> str:
    """Return "1.5 s" or "2 min 10 s"."""
    duration_s = round(duration_s, 1)
    return f"{duration_s:g} s" if duration_s < 120 else f"{int(duration_s) // 60} min {int(duration_s) % 60} s"


def format_local_time(unix_time_s: float) -> str:
    """Return the date and time in the system's time zone."""
    return datetime.fromtimestamp(unix_time_s).strftime("%a %d %b %Y, %H:%M")


def strip_sort_prefix(class_name: str) -> str:
    """Return `class_name` without the number that orders its directory: "00-2 - Spin" becomes "Spin"."""
    return re.sub(r"^[\d-]+ - ", "", class_name)


def get_phase(class_name: str) -> Phase | None:
    """Return the phase of a washer's cycle that `class_name` stands for, or None for any other class."""
    return _PHASES_BY_CLASS.get(strip_sort_prefix(class_name))


def escape_cell(text: str) -> str:
    """Return `text` as one line that a spreadsheet does not evaluate as a formula."""
    return _FORMULA_START.sub(r"\1'", text.replace("\r", "\\r").replace("\n", "\\n").replace("\0", ""))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print `rows` to standard output in aligned columns, one line per row. Cells are not parsed as markup."""
    from rich.console import Console
    from rich.table import Table

    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*row)
    Console(width=_UNLIMITED_WIDTH, markup=False, emoji=False, highlight=False).print(table)
