"""The train_*.py scripts: `humscope train` for one architecture, with default directories."""

import inspect
from pathlib import Path
from typing import Annotated, Any

import typer

from humscope.core.console import handle_console_errors
from humscope.core.paths import SAVED_MODELS_DIRECTORY, get_project_directory
from humscope.training.command import run_train
from humscope.training.config import HeadName, NetworkKind, list_inapplicable_options
from humscope.training.options import set_parameters


def run_head_script(head_name: HeadName) -> None:
    """Parse the command line, train one head of a two-stage model, and exit."""
    help_text = f'Train the head "{head_name}" of a two-stage model. The replaced model is kept as a backup.'
    _run_script(help_text, "MelSpectrograms", SAVED_MODELS_DIRECTORY, arch="two-stage", only=head_name, force=True)


def run_training_script(arch: NetworkKind) -> None:
    """Parse the command line, train a complete model, and exit."""
    _run_script(f"Train a model of the kind {arch}.", "data", f"{SAVED_MODELS_DIRECTORY}/{arch}", arch=arch)


def _run_script(help_text: str, default_data: str, default_model: str, **fixed_options: Any) -> None:
    """The two defaults are relative to the project directory. `fixed_options` are not offered, and include "arch"."""

    def main(
        data: Annotated[Path | None, typer.Argument(help=f"Labelled clips. Default: {default_data}/.")] = None,
        *,
        model: Annotated[
            str | None,
            typer.Option(
                "--out", metavar="M", help=f"A directory, or a name in your library. Default: {default_model}/."
            ),
        ] = None,
        **options: Any,
    ) -> None:
        data, model = (
            data or get_project_directory() / default_data,
            model or str(get_project_directory() / default_model),
        )
        run_train(data=data, model=model, **fixed_options, **options)

    *own_parameters, _ = inspect.signature(main).parameters.values()
    omitted_names = {"data", "model", *fixed_options, *list_inapplicable_options(fixed_options["arch"])}
    parameters = inspect.signature(run_train).parameters.values()
    set_parameters(main, [*own_parameters, *(option for option in parameters if option.name not in omitted_names)])
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command(help=help_text)(main)
    with handle_console_errors():
        app()
