"""The `train` command, from which the train_*.py scripts take their options."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from humscope.core.config import Backbone, Variant
from humscope.core.paths import resolve_model_path
from humscope.training import options
from humscope.training.config import AtaPreset, AtaScore, HeadName, Loss, NetworkKind


@options.add_dataset_options
def run_train(
    data: options.Data,
    *,
    model: options.ModelOut,
    arch: Annotated[NetworkKind, typer.Option(help="The kind of model.")] = "two-stage",
    epochs: Annotated[int | None, typer.Option(min=1, help="Default: the architecture's own.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Default: the architecture's own.")] = None,
    seed: options.Seed = 0,
    force: options.Force = False,
    dataset: options.DatasetOptions,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Skip files such as '0[123].*'. Repeatable.")
    ] = None,
    init: Annotated[
        str | None, typer.Option(metavar="M", help="Fine-tune M: start from its weights, with its architecture.")
    ] = None,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Add TensorBoard logs to the model.")] = False,
    only: Annotated[
        HeadName | None, typer.Option(help="two-stage: train this head, and keep the others of an existing model.")
    ] = None,
    backbone: Annotated[Backbone | None, typer.Option(help="two-stage: each head's network. Default: cnn.")] = None,
    weights: Annotated[
        str | None, typer.Option(help="two-stage: imagenet, none or a file, for mobilenet and efficientnet.")
    ] = None,
    top_hz: Annotated[
        float | None, typer.Option(min=1000, max=11_025, help="two-stage: the upper frequency. Default: 7400 at most.")
    ] = None,
    loss: Annotated[Loss | None, typer.Option(help="two-stage: Stage 2's loss. Default: cross-entropy.")] = None,
    augment: Annotated[bool | None, typer.Option(help="two-stage: augment the examples. Default: on.")] = None,
    oversample: Annotated[bool | None, typer.Option(help="two-stage: balance the classes. Default: on.")] = None,
    also_healthy: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="two-stage: other healthy machines of this type. Repeatable."),
    ] = None,
    not_machine: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="two-stage: audio that must get no verdict. Repeatable.")
    ] = None,
    washer: Annotated[bool, typer.Option("--washer", help="two-stage: add washer hints to findings.")] = False,
    variant: Annotated[Variant | None, typer.Option(help="squeezenet: the attention. Default: self.")] = None,
    patience: Annotated[
        int | None, typer.Option(min=1, help="squeezenet: stop after this many epochs without progress. Default: 150.")
    ] = None,
    preset: Annotated[AtaPreset | None, typer.Option(help="ata-mstf: small suits a CPU. Default: paper.")] = None,
    ablation: Annotated[
        Literal["a", "b", "c", "d"] | None, typer.Option(help="ata-mstf: the paper's ablation. Default: d, complete.")
    ] = None,
    shuffle_groups: Annotated[
        int | None, typer.Option(min=1, help="ata-mstf: the groups of the channel shuffle; 1 disables it.")
    ] = None,
    score: Annotated[AtaScore | None, typer.Option(help="ata-mstf: the anomaly score. Default: probability.")] = None,
    false_alarms: Annotated[
        float | None, typer.Option(help="ata-mstf: the fraction of healthy clips that may be flagged. Default: 0.05.")
    ] = None,
    paper_threshold: Annotated[
        bool, typer.Option("--paper-threshold", help="ata-mstf: use the paper's fixed threshold of 0.1.")
    ] = False,
    reuse: Annotated[
        str | None, typer.Option(metavar="M", help="ata-mstf: keep M's network, and only enroll and calibrate.")
    ] = None,
) -> None:
    """Train a network on labelled recordings."""
    from humscope.training.trainers import train_directory

    directory = resolve_model_path(model)
    train_directory(
        data,
        directory,
        arch=arch,
        force=force,
        **dataset,
        exclude=exclude,
        epochs=epochs,
        batch_size=batch_size,
        seed=seed,
        init=init,
        tensorboard=tensorboard,
        only=only,
        backbone=backbone,
        weights=weights,
        top_hz=top_hz,
        loss=loss,
        augment=augment,
        oversample=oversample,
        also_healthy=also_healthy or None,
        not_machine=not_machine or None,
        washer=washer or None,
        variant=variant,
        patience=patience,
        preset=preset,
        ablation=ablation,
        shuffle_groups=shuffle_groups,
        score=score,
        false_alarms=false_alarms,
        paper_threshold=paper_threshold or None,
        reuse=reuse,
    )
    print(f"Saved the model in {directory}")
