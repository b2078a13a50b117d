"""Script that renders the recordings in data/ to MelSpectrograms/."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from humscope.core.config import MAX_FREQUENCY_HZ
from humscope.core.console import handle_console_errors
from humscope.core.paths import get_project_directory
from humscope.preprocessing.mel_images import render_directory


def main(
    data_directory: Annotated[
        Path | None, typer.Argument(metavar="DATA", help="Recordings, in one directory per class. Default: data/.")
    ] = None,
    output_directory: Annotated[Path | None, typer.Option("--out", help="Default: MelSpectrograms/.")] = None,
    top_hz: Annotated[
        float | None,
        typer.Option(help=f"The maximum frequency. Default: {MAX_FREQUENCY_HZ:g}, or less for low sample rates."),
    ] = None,
) -> None:
    """Render a directory tree of recordings to mel spectrograms, skipping those that are up to date."""
    data_directory = data_directory or get_project_directory() / "data"
    output_directory = output_directory or get_project_directory() / "MelSpectrograms"
    with handle_console_errors():
        status_counts = render_directory(data_directory, output_directory, top_hz=top_hz)
    print(f"{output_directory}: {', '.join(f'{count} {status}' for status, count in status_counts.items())}.")
    sys.exit(1 if status_counts["failed"] else 0)


if __name__ == "__main__":
    typer.run(main)
