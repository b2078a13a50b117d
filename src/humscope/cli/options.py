"""Arguments and options that several commands share.

The aliases are plain assignments, because Typer does not resolve `type` statements.
"""

from pathlib import Path
from typing import Annotated

import typer

from humscope.core.errors import UsageError
from humscope.core.filesystem import check_writable


def _validate_report_path(path: Path | None) -> Path | None:
    """Reject other suffixes, so that a recording passed to --report by mistake is not overwritten."""
    if path:
        if path.suffix.lower() not in (".html", ".htm"):
            raise UsageError("a report's name must end in .html.", path=path)
        check_writable(path)
    return path


Paths = Annotated[list[Path], typer.Argument(metavar="PATH...", help="Recordings, or directories of them.")]
ModelName = Annotated[
    str | None, typer.Option("--model", metavar="M", help="A model directory, or a name in your library.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object per line.")]
Report = Annotated[
    Path | None, typer.Option(metavar="HTML", callback=_validate_report_path, help="Write a report with plots.")
]
Channel = Annotated[int | None, typer.Option(min=0, help="The channel index, from 0. Default: the loudest channel.")]
Machine = Annotated[
    str | None, typer.Option(metavar="ID", help="For an ata-mstf model: which of its machines was recorded.")
]
FixedMicrophone = Annotated[
    bool, typer.Option("--fixed-microphone", help="The microphone has not moved, so a change in level is evidence.")
]
