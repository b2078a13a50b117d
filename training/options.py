"""Arguments and options that the train_*.py scripts share with the commands. This module must not import NumPy.

The aliases are plain assignments, because Typer does not resolve `type` statements.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Literal, TypedDict

import typer

from humscope.core.clip import Role

Data = Annotated[Path, typer.Argument(metavar="DATA", help="A directory of labelled recordings.")]
ModelOut = Annotated[str, typer.Option("--out", metavar="M", help="A new directory, or a name for your library.")]
Force = Annotated[bool, typer.Option("--force", help="Replace an existing model, or other files of the same names.")]
Seed = Annotated[int, typer.Option(min=0, help="The random seed. The same seed repeats a run.")]
_Groups = Annotated[Path | None, typer.Option(help="A table of files and their groups. Default: groups.csv in DATA.")]
_Subfolders = Annotated[
    Literal["classes", "groups"] | None,
    typer.Option(help="What the subdirectories of a class directory are. Default: inferred from their names."),
]
_Healthy = Annotated[list[str] | None, typer.Option(metavar="CLASS", help="This class is healthy. Repeatable.")]
_Faulty = Annotated[list[str] | None, typer.Option(metavar="CLASS", help="This class is faulty. Repeatable.")]
_Background = Annotated[
    list[str] | None, typer.Option(metavar="CLASS", help="This class holds no running machine. Repeatable.")
]


class DatasetOptions(TypedDict):
    """The keyword arguments of every function that reads a data set."""

    groups: Path | None
    roles: dict[str, Role]
    subfolders: Literal["classes", "groups"] | None


def add_dataset_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's keyword-only parameter `dataset: DatasetOptions` by the five data set flags.

    The flags are --groups, --subfolders, --healthy, --faulty and --background. The help lists them at the position of
    `dataset`.
    """

    def run_command(
        *,
        groups: _Groups = None,
        subfolders: _Subfolders = None,
        healthy: _Healthy = None,
        faulty: _Faulty = None,
        background: _Background = None,
        **arguments: object,
    ) -> None:
        names_by_role: dict[Role, list[str] | None] = {"healthy": healthy, "faulty": faulty, "background": background}
        roles = {name: role for role, names in names_by_role.items() for name in names or ()}
        command(**arguments, dataset=DatasetOptions(groups=groups, roles=roles, subfolders=subfolders))

    *flags, _ = inspect.signature(run_command).parameters.values()
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        parameters += flags if parameter.name == "dataset" else [parameter]
    functools.update_wrapper(run_command, command)
    set_parameters(run_command, parameters)
    return run_command


def set_parameters(command: Callable[..., None], parameters: Sequence[inspect.Parameter]) -> None:
    """Make Typer take the arguments and options of `command` from `parameters`."""
    # Typer reads both the signature and the annotations.
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
