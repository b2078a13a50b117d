"""The Typer application and the entry point of the `humscope` command."""

from collections.abc import Sequence
from typing import Annotated

import typer

from humscope.cli.commands import data, inference, training
from humscope.core.console import handle_console_errors
from humscope.training.command import run_train

# The help is plain text, because importing rich would double the time of --help.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("app")(inference.run_app)
app.command("audit")(data.run_audit)
app.command("bearing")(inference.run_bearing)
app.command("check")(inference.run_check)
app.command("compare")(training.run_compare)
app.command("download")(data.run_download)
app.command("evaluate")(data.run_evaluate)
app.command("export")(training.run_export)
app.command("learn")(training.run_learn)
app.command("teach")(training.run_teach)
app.command("train")(run_train)
app.command("watch")(inference.run_watch)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("humscope"))
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Tell from a recording whether a machine is healthy, what is wrong, and when it cannot tell."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line `arguments`, by default those of the process.

    Raises:
        SystemExit: Always, with the command's exit code.
    """
    with handle_console_errors():
        app(args=arguments, prog_name="humscope")
