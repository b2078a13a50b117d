"""Reads eval_data_list.csv, which gives the labelled names of DCASE's anonymous evaluation clips."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path

from humscope.core.errors import DataError
from humscope.training.groups import read_table_lines

_LABEL_LIST_NAME = re.compile(r"eval_data_list.*\.csv", re.IGNORECASE)


def read_labeled_stems(files: Iterable[Path]) -> dict[tuple[str, str], str]:
    """Return the stem of each labelled name by (machine type, anonymous stem), from the label lists among `files`.

    A list has a line with a machine type alone, followed by lines of "anonymous name,labelled name".

    Raises:
        DataError: If a list is unreadable, or names a clip before any machine type.
    """
    stems = {}
    for path in files:
        if not _LABEL_LIST_NAME.fullmatch(path.name):
            continue
        try:
            rows = list(csv.reader(read_table_lines(path)))
        except csv.Error as error:
            raise DataError(f"cannot be read as CSV: {error}. Download it again.", path=path) from error
        machine_type = None
        for row in rows:
            match [cell.strip() for cell in row if cell.strip()]:
                case [name]:
                    machine_type = name
                case [anonymous_name, labeled_name, *_] if machine_type:
                    stems[machine_type, Path(anonymous_name).stem] = Path(labeled_name).stem
                case [anonymous_name, *_]:
                    raise DataError(f'lists "{anonymous_name}" before a line with its machine type.', path=path)
    return stems
