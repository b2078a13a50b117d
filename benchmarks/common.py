"""Utilities of the benchmarks. Run a benchmark as `uv run benchmarks/NAME.py`."""

import os
import sys
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path


def get_recordings_directory() -> Path:
    """Return the directory in HUMSCOPE_RECORDINGS, or exit with a message."""
    directory = os.environ.get("HUMSCOPE_RECORDINGS")
    if not directory:
        sys.exit("Set HUMSCOPE_RECORDINGS to the directory of real recordings (see docs/benchmarks.md).")
    return Path(directory).resolve()


def measure_best_time_s(function: Callable[[], object], repeats: int = 3) -> float:
    """Return the shortest of `repeats` calls, which is the one least affected by other processes."""
    return min(timeit.repeat(function, "gc.enable()", number=1, repeat=repeats))


def print_markdown_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a table in the form of docs/benchmarks.md."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
