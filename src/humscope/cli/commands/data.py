"""The commands that work on data sets: audit, evaluate and download.

Each imports its implementation when it runs, so that --help stays fast.
"""

import json
import logging
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from humscope.cli import options
from humscope.core.config import Backbone, Variant
from humscope.core.errors import UsageError
from humscope.core.filesystem import check_writable
from humscope.core.formatting import format_count
from humscope.training.config import AtaPreset
from humscope.training.options import Data, DatasetOptions, Seed, add_dataset_options

logger = logging.getLogger(__name__)

_MAX_UNCONFIRMED_BYTES = 1_000_000_000


@add_dataset_options
def run_audit(
    data_directory: Data,
    as_json: options.AsJson = False,
    output_path: Annotated[
        Path | None, typer.Option("--out", metavar="groups.csv", help="Write the proposed groups to this file.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file that --out names.")] = False,
    *,
    dataset: DatasetOptions,
) -> None:
    """Find duplicates, overlaps, bad files and confounded labels, and propose a groups.csv."""
    from humscope.training.auditing import audit_folder
    from humscope.training.groups import GROUPS_FILE, write_groups

    table_path = output_path / GROUPS_FILE if output_path and output_path.is_dir() else output_path
    if table_path:
        if table_path.exists() and not force:
            raise UsageError("already exists. Choose another name, or add --force.", path=table_path)
        check_writable(table_path)
    audit = audit_folder(data_directory, **dataset)
    for finding in audit.findings:
        print(json.dumps(finding.to_dict()) if as_json else f"{finding.severity} ({finding.kind}): {finding.message}")
    finding_count = format_count(len(audit.findings), "finding")
    logger.info("%s in %s.", finding_count, format_count(len(audit.clips), "usable clip"))

    grouped_clips = audit.propose_groups()
    group_count = format_count(len({clip.group for clip in grouped_clips if clip.group}), "group")
    if table_path:
        write_groups(table_path, grouped_clips, data_directory.expanduser())
        logger.info("Wrote %s to %s. Sessions are inferred from the audio, so check them.", group_count, table_path)
    elif grouped_clips != audit.clips:
        logger.info("The audit proposes %s. Add --out %s to write them.", group_count, GROUPS_FILE)
    if any(finding.kind == "unreadable" for finding in audit.findings):
        raise typer.Exit(1)


@add_dataset_options
def run_evaluate(
    data_directory: Data,
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="The directory for metrics.json and report.html.")
    ],
    model: options.ModelName = None,
    arch: Annotated[
        Literal["two-stage", "squeezenet", "ata-mstf", "profile"] | None,
        typer.Option(help="The architecture to cross-validate. Default: two-stage."),
    ] = None,
    folds: Annotated[
        int | None, typer.Option(min=2, max=100, help="The number of cross-validation folds. Default: 5.")
    ] = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="As for train.")] = None,
    backbone: Annotated[Backbone | None, typer.Option(help="As for train, with --arch two-stage.")] = None,
    weights: Annotated[str | None, typer.Option(help="As for train, with --backbone.")] = None,
    variant: Annotated[Variant | None, typer.Option(help="As for train, with --arch squeezenet.")] = None,
    preset: Annotated[AtaPreset | None, typer.Option(help="As for train, with --arch ata-mstf.")] = None,
    compare_profiles: Annotated[
        bool | None, typer.Option(help="Add one profile per machine to the DCASE table. Default: for ata-mstf.")
    ] = None,
    robustness_clips: Annotated[
        int, typer.Option(min=0, help="The number of clips to check again with noise, microphones and codecs.")
    ] = 100,
    noise: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Recordings to mix in. Default: DATA's background clips.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files in DIR that humscope did not write.")] = False,
    *,
    dataset: DatasetOptions,
    seed: Seed = 0,
) -> None:
    """Test a model on labelled recordings or, without --model, cross-validate by group."""
    from humscope.api.evaluating import METRICS_FILE, evaluate_folder
    from humscope.report.evaluation import REPORT_FILE, list_headline_metrics

    metrics = evaluate_folder(
        data_directory,
        output_directory,
        model,
        **dataset,
        arch=arch,
        folds=folds,
        compare_profiles=compare_profiles,
        robustness_clips=robustness_clips,
        noise=noise,
        seed=seed,
        force=force,
        epochs=epochs,
        backbone=backbone,
        weights=weights,
        variant=variant,
        preset=preset,
    )
    for name, value, interval in list_headline_metrics(metrics):
        print(f"{name:<22}{value:>7}" + (f"  (95% interval {interval})" if interval else ""))
    for warning in metrics["warnings"]:
        logger.warning("%s", warning)
    for message in metrics["unreadable"]:
        logger.error("%s", message)
    logger.info("Wrote %s and %s.", output_directory / METRICS_FILE, output_directory / REPORT_FILE)
    if metrics["unreadable"]:
        raise typer.Exit(1)


def run_download(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="washers, mimii, dcase2020, dcase2023, dcase2024 or dcase2025.")
    ],
    output_directory: Annotated[
        Path | None,
        typer.Option("--out", metavar="DIR", help="Default: data for washers, datasets/NAME for the others."),
    ] = None,
    parts: Annotated[
        list[str] | None,
        typer.Option(
            "--part", help="DCASE: development (default), additional, evaluation. MIMII: 6dB (default), 0dB, -6dB."
        ),
    ] = None,
    machine_types: Annotated[
        list[str] | None, typer.Option("--type", help="Only this machine type. Repeatable, as is --part.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the size and licence, and stop.")] = False,
    assume_yes: Annotated[bool, typer.Option("--yes", help="Do not ask before a download of over 1 GB.")] = False,
    mirror: Annotated[
        str | None, typer.Option(metavar="URL", help="A server that holds the files under the publisher's paths.")
    ] = None,
) -> None:
    """Download a public data set, and verify its checksums."""
    from rich.filesize import decimal

    from humscope.downloads.catalog import plan_download
    from humscope.downloads.fetching import fetch_files, list_missing_files, sum_sizes

    download = plan_download(name, parts=parts or (), machine_types=machine_types or (), mirror=mirror)
    directory = output_directory or (Path("data") if download.name == "washers" else Path("datasets", download.name))
    missing_files = list_missing_files(download, directory)
    size_bytes = sum_sizes(missing_files)
    logger.info("%s\nLicence: %s", download.credit, download.license)
    logger.info("To download: %d of %d files, %s", len(missing_files), len(download.files), decimal(size_bytes))
    if dry_run:
        return
    if size_bytes > _MAX_UNCONFIRMED_BYTES and sys.stdin.isatty() and not assume_yes:
        typer.confirm(f"Download to {directory}?", abort=True, err=True)
    fetch_files(download, missing_files, directory)
    typer.echo(f"{download.name} is in {directory}")
