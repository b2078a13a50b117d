"""The commands that create a model or convert one: learn, teach, compare and export."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from humscope.cli import options
from humscope.core.config import VARIANTS, Variant
from humscope.core.errors import UsageError
from humscope.core.formatting import print_table
from humscope.core.paths import BUNDLED_NAME, resolve_model_path
from humscope.training.config import SqueezeNetSettings
from humscope.training.options import Data, DatasetOptions, Force, ModelOut, Seed, add_dataset_options

if TYPE_CHECKING:
    from humscope.export.records import FileReport
    from humscope.kinds.profile.model import Profile

logger = logging.getLogger(__name__)


def run_learn(
    paths: options.Paths,
    model: ModelOut,
    false_alarms: Annotated[
        float | None,
        typer.Option(metavar="FRACTION", help="The fraction of healthy recordings that may be flagged. Default: 0.02."),
    ] = None,
    fixed_microphone: Annotated[
        bool, typer.Option("--fixed-microphone", help="The microphone and its gain never change, so level counts too.")
    ] = False,
    add: Annotated[bool, typer.Option("--add", help="Add this healthy audio to the existing profile M.")] = False,
    channel: options.Channel = None,
    force: Force = False,
) -> None:
    """Learn a profile of one machine from about 90 seconds of its healthy audio."""
    from humscope.kinds.evidence import DEFAULT_FALSE_ALARMS
    from humscope.kinds.profile.model import Profile, learn
    from humscope.storage.model_store import check_can_save

    if add:
        if false_alarms is not None or fixed_microphone or force:
            raise UsageError("--add keeps the profile's settings: omit --false-alarms, --fixed-microphone and --force.")
        with Profile.edit(model) as profile:
            profile.add_healthy(paths, channel=channel)
    else:
        check_can_save(resolve_model_path(model), force=force)
        false_alarms = DEFAULT_FALSE_ALARMS if false_alarms is None else false_alarms
        profile = learn(paths, false_alarms=false_alarms, channel=channel, fixed_microphone=fixed_microphone)
        profile.save(model, force=force)
    _print_saved_profile(profile)


def run_teach(
    paths: options.Paths,
    model: Annotated[str, typer.Option(metavar="M", help="A profile's directory, or its name in your library.")],
    fault: Annotated[str, typer.Option(metavar="NAME", help="The name of the fault in these recordings.")],
    channel: options.Channel = None,
) -> None:
    """Teach a profile the name of a fault from a few clips."""
    from humscope.kinds.profile.model import Profile

    with Profile.edit(model) as profile:
        profile.teach(fault, paths, channel=channel)
    _print_saved_profile(profile)


def _print_saved_profile(profile: "Profile") -> None:
    print(f"{profile.format_summary()}\nSaved revision {profile.revision} to {profile.directory}")


@add_dataset_options
def run_compare(
    data: Data,
    *,
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="The directory for the table, plots, report and models.")
    ],
    variants: Annotated[
        list[str] | None,
        typer.Option("--variant", metavar="NAME", help=f"Repeatable. Default: all of {', '.join(VARIANTS)}."),
    ] = None,
    epochs: Annotated[int, typer.Option(min=1, help="The maximum number of epochs.")] = SqueezeNetSettings.epochs,
    patience: Annotated[
        int, typer.Option(min=1, help="Stop after this many epochs without progress.")
    ] = SqueezeNetSettings.patience,
    batch_size: Annotated[int, typer.Option(min=1, help="Windows per step.")] = SqueezeNetSettings.batch_size,
    seed: Seed = 0,
    force: Force = False,
    dataset: DatasetOptions,
) -> None:
    """Train the SqueezeNet's attention variants on one split, and compare them."""
    from humscope.api.comparison import run_comparison
    from humscope.report.evaluation import REPORT_FILE, build_summary_table

    comparison = run_comparison(
        data,
        output_directory,
        SqueezeNetSettings(epochs=epochs, patience=patience, batch_size=batch_size, seed=seed),
        variants=[cast(Variant, name.lower()) for name in variants or VARIANTS],  # `run_comparison` validates them.
        force=force,
        **dataset,
    )
    print_table(build_summary_table(comparison))
    logger.info("Wrote %s, with the table, plots and models beside it.", output_directory / REPORT_FILE)


def run_export(
    output_directory: Annotated[Path, typer.Option("--out", metavar="DIR", help="A new directory for the files.")],
    model: Annotated[
        str, typer.Argument(metavar="M", help="A model directory, or a name in your library.")
    ] = BUNDLED_NAME,
    clips: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="Recordings to verify int8 on, ideally 125 or more. Repeatable."),
    ] = None,
    as_json: options.AsJson = False,
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier export.")] = False,
) -> None:
    """Write a model's networks as float and int8 LiteRT files for a device."""
    from humscope.export.pipeline import EXAMPLE_FILE, export_model

    report = export_model(model, output_directory, clips or (), force=force)
    if as_json:
        print(json.dumps(report))
    else:
        header = ["File", "Precision", "kB", "ms per window", "Difference", "Results changed", ""]
        print_table([header, *map(_format_export_row, report["files"])])
        logger.info("The difference is the largest from Keras's outputs, on %s.", report["difference_on"])
    if clips:
        for network_name, reason in report["unverified"].items():
            logger.warning("No int8 file for %s: %s.", network_name, reason)
    else:
        logger.warning("No int8 files: add --clips PATH, with recordings of this machine to verify them on.")
    for message in report["unreadable"]:
        logger.error("%s", message)
    example_path = output_directory / EXAMPLE_FILE
    logger.info("Saved the export in %s. On the device, run: python %s", output_directory, example_path)
    if report["unreadable"]:
        raise typer.Exit(1)


def _format_export_row(file: "FileReport") -> list[str]:
    return [
        file["file"],
        file["precision"],
        f"{file['bytes'] / 1000:,.0f}",
        f"{file['ms_a_window']:.3f}",
        f"{file['largest_difference']:.0e}",
        f"{file['changed']} of {file['clips']}" if file["clips"] else "no clips",
        f"refused: {file['refusal']}" if file["refusal"] else "written",
    ]
