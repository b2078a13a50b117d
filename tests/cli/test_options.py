"""The options that several commands share."""

from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from humscope.cli.main import app
from humscope.training.options import Data, DatasetOptions, Seed, add_dataset_options


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"groups": None, "roles": {}, "subfolders": None}),
        (
            "--groups g.csv --subfolders groups --healthy a --healthy b --faulty c --background d",
            {
                "groups": Path("g.csv"),
                "roles": {"a": "healthy", "b": "healthy", "c": "faulty", "d": "background"},
                "subfolders": "groups",
            },
        ),
    ],
)
def test_dataset_flags_reach_the_command_as_one_parameter(flags, expected):
    app, calls = typer.Typer(), []

    @app.command()
    @add_dataset_options
    def record_call(data: Data, *, dataset: DatasetOptions, seed: Seed = 0):
        calls.append((data, dataset, seed))

    assert CliRunner().invoke(app, f"clips --seed 3 {flags}").exit_code == 0
    assert calls == [(Path("clips"), expected, 3)]


def test_every_argument_and_option_has_a_help_text():
    commands = typer.main.get_command(app).commands
    parameters = [(name, parameter) for name, command in commands.items() for parameter in command.params]
    assert [(name, parameter.name) for name, parameter in parameters if not parameter.help] == []
