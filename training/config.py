"""The options of a training run, and the validated settings of each trainer. This module must not import Keras."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, TypedDict, get_args

from humscope.core.config import ABLATIONS, ATA_SAMPLE_RATE, VARIANTS, Architecture, AtaFrontEnd, Backbone, Variant
from humscope.core.errors import UsageError
from humscope.core.filesystem import StrPath

# Typer does not resolve `type` statements, so the aliases that options use are plain assignments.
#: The kinds of model that are trained as a network.
NetworkKind = Literal["two-stage", "squeezenet", "ata-mstf"]
Loss = Literal["cross-entropy", "focal"]
AtaPreset = Literal["paper", "small"]
AtaScore = Literal["probability", "distance"]
HeadName = Literal["stage1", "abnormal", "normal"]

#: The final learning rate of ATA-MSTF-Net, relative to the first. The paper states no value.
_FINAL_LEARNING_RATE_FRACTION = 0.1


class UnseededTrainingOptions(TypedDict, total=False):
    """`TrainingOptions` without `seed`, for a function that has a `seed` parameter of its own."""

    epochs: int | None
    batch_size: int | None
    exclude: Sequence[str] | None
    init: StrPath | None
    tensorboard: bool | None

    backbone: Backbone | None
    weights: str | None
    top_hz: float | None
    loss: Loss | None
    augment: bool | None
    oversample: bool | None
    also_healthy: Sequence[Path] | None
    not_machine: Sequence[Path] | None
    washer: bool | None
    only: HeadName | None

    variant: Variant | None
    patience: int | None
    learning_rate: float | None

    preset: AtaPreset | None
    ablation: str | None
    shuffle_groups: int | None
    score: AtaScore | None
    false_alarms: float | None
    paper_threshold: bool | None
    reuse: str | None


class TrainingOptions(UnseededTrainingOptions, total=False):
    """The fields of `TwoStageSettings`, `SqueezeNetSettings` and `AtaSettings`. None selects the default."""

    seed: int | None


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The settings that every trainer has, and that no model stores.

    Attributes:
        init: A model of the same kind, whose architecture and weights training starts from.
        tensorboard: Write TensorBoard logs to the model directory.
    """

    init: StrPath | None = None
    tensorboard: bool = False


@dataclass(frozen=True)
class TwoStageSettings(RunSettings):
    """The settings of a two-stage model.

    With `only`, a `backbone`, `top_hz` or `washer` of None keeps the value that the model has stored.

    Attributes:
        backbone: The network of each head. The default is "cnn".
        batch_size: The default depends on the backbone.
        top_hz: The upper frequency of the mel spectrogram. By default, the highest that every recording covers.
        oversample: Draw the same number of examples from each class.
        loss: The loss of the Stage-2 heads.
        weights: "imagenet" (the default), "none" or a file, for the mobilenet and efficientnet backbones.
        also_healthy: Recordings, or directories of them, of other healthy machines of the same type.
        not_machine: Recordings, or directories of them, that must get no verdict.
        exclude: Glob patterns of the files in `also_healthy` and `not_machine` to skip.
        washer: Add hints about washing machines to findings.
        only: Train this head, and keep the other heads of an existing model.
    """

    backbone: Backbone | None = None
    epochs: int = 10
    batch_size: int | None = None
    seed: int = 0
    top_hz: float | None = None
    augment: bool = True
    oversample: bool = True
    loss: Loss = "cross-entropy"
    weights: str | None = None
    also_healthy: Sequence[Path] = ()
    not_machine: Sequence[Path] = ()
    exclude: Sequence[str] = ()
    washer: bool | None = None
    only: HeadName | None = None


@dataclass(frozen=True)
class SqueezeNetSettings(RunSettings):
    """The settings of a SqueezeNet. The field names are stored in label_meta.json, and the defaults are the paper's.

    Attributes:
        patience: The number of epochs without a better validation accuracy after which training stops.
    """

    variant: Variant = "self"
    epochs: int = 200
    patience: int = 150
    batch_size: int = 32
    learning_rate: float = 5e-4
    seed: int = 0

    def __post_init__(self) -> None:
        _check_choice("--variant", self.variant, VARIANTS)
        for name, value in self.get_hyperparameters().items():
            if name not in ("variant", "seed") and not value > 0:
                raise UsageError(f"{name} must be above 0; got {value}.")

    def get_hyperparameters(self) -> dict[str, Any]:
        """Return the fields that label_meta.json stores."""
        return {name: value for name, value in vars(self).items() if name not in vars(RunSettings())}


@dataclass(frozen=True)
class AtaTrainingConfig:
    """The hyperparameters of ATA-MSTF-Net. The defaults are the paper's, except that it holds out no clips.

    Attributes:
        validation_fraction: The fraction of each machine's clips that is held out to set its thresholds.
        augment: Blend windows of one machine, and apply a random equalizer.
    """

    front_end: AtaFrontEnd = field(default_factory=AtaFrontEnd)
    architecture: Architecture = field(default_factory=Architecture)
    epochs: int = 300
    batch_size: int = 64
    learning_rate: float = 1e-4
    validation_fraction: float = 0.05
    augment: bool = False
    seed: int = 0

    def compute_learning_rate(self, epoch: int) -> float:
        """Return the cosine-annealed learning rate of the zero-based `epoch`."""
        decay = (1 + math.cos(math.pi * epoch / self.epochs)) / 2
        return self.learning_rate * (_FINAL_LEARNING_RATE_FRACTION + (1 - _FINAL_LEARNING_RATE_FRACTION) * decay)


#: "small" trains on a CPU. Its values are empirical, tuned on MIMII with benchmarks/ata_mimii.py.
PRESETS: dict[AtaPreset, AtaTrainingConfig] = {
    "paper": AtaTrainingConfig(),
    "small": AtaTrainingConfig(
        AtaFrontEnd(window=ATA_SAMPLE_RATE),
        Architecture(
            width=8,
            shuffle_groups=2,
            expansions=(2, 2, 2),
            band_stride=1,
            tf_gram_widths=(4, 8),
            embedding_size=64,
            standardise_views=True,
            embedding_offset=False,
            arcface_scale=16.0,
            arcface_margin=0.2,
        ),
        epochs=40,
        batch_size=32,
        learning_rate=5e-3,
        validation_fraction=0.15,
        augment=True,
    ),
}


@dataclass(frozen=True)
class AtaSettings(RunSettings):
    """The settings of ATA-MSTF-Net. None keeps the value of the preset, or of the model that `reuse` names.

    Attributes:
        score: How a machine that the network was trained on is scored. The default is "probability".
        false_alarms: The fraction of healthy clips that may be flagged.
        paper_threshold: Use the paper's fixed threshold instead of a calibrated one.
        reuse: A model whose network is kept. Nothing is trained; new machines are enrolled and thresholds set again.
    """

    preset: AtaPreset | None = None
    epochs: int | None = None
    batch_size: int | None = None
    ablation: str | None = None
    shuffle_groups: int | None = None
    seed: int = 0
    score: AtaScore | None = None
    false_alarms: float | None = None
    paper_threshold: bool = False
    reuse: str | None = None

    def __post_init__(self) -> None:
        _check_choice("--preset", self.preset, PRESETS)
        _check_choice("--ablation", self.ablation, ABLATIONS)
        _check_choice("--score", self.score, get_args(AtaScore))
        _check_minimum("--epochs", self.epochs, 1)
        _check_minimum("--batch-size", self.batch_size, 2)
        _check_minimum("--shuffle-groups", self.shuffle_groups, 1)
        if self.false_alarms is not None and not 0 < self.false_alarms <= 0.5:
            raise UsageError(f"--false-alarms must be above 0 and at most 0.5; got {self.false_alarms}.")
        if self.paper_threshold and self.score == "distance":
            raise UsageError("--paper-threshold requires --score probability; got distance.")
        for name in ("preset", "epochs", "batch_size", "ablation", "shuffle_groups", "init"):
            if self.reuse and vars(self)[name] is not None:
                raise UsageError(f"{format_flag(name)} does not apply with --reuse, which trains nothing.")

    def build_config(self) -> AtaTrainingConfig:
        """Return the preset with these settings applied.

        Raises:
            UsageError: If `shuffle_groups` does not divide the width of the network.
        """
        preset = PRESETS[self.preset or "paper"]
        architecture = replace(
            preset.architecture,
            ablation=self.ablation or preset.architecture.ablation,
            shuffle_groups=self.shuffle_groups or preset.architecture.shuffle_groups,
        )
        if architecture.width % architecture.shuffle_groups:
            raise UsageError(f"--shuffle-groups must divide {architecture.width}; got {architecture.shuffle_groups}.")
        epochs, batch_size = self.epochs or preset.epochs, self.batch_size or preset.batch_size
        return replace(preset, architecture=architecture, epochs=epochs, batch_size=batch_size, seed=self.seed)


type TrainerSettings = TwoStageSettings | SqueezeNetSettings | AtaSettings

_SETTINGS_BY_KIND: Mapping[str, type[TrainerSettings]] = {
    "two-stage": TwoStageSettings,
    "squeezenet": SqueezeNetSettings,
    "ata-mstf": AtaSettings,
}
_ARCHITECTURE_OPTIONS = ("backbone", "weights", "variant", "ablation", "shuffle_groups")


def parse_options(arch: str, options: TrainingOptions) -> TrainerSettings:
    """Return the settings of the trainer of `arch`, a `NetworkKind`, from the `options` that are not None.

    Raises:
        UsageError: If `arch` is unknown, or an option is invalid or belongs to another trainer.
    """
    _check_choice("--arch", arch, _SETTINGS_BY_KIND)
    settings_type = _SETTINGS_BY_KIND[arch]
    # A TypedDict loses its value types when it is filtered.
    arguments: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    field_names = {setting.name for setting in fields(settings_type)}
    if unknown_names := [name for name in arguments if name not in field_names]:
        raise UsageError(f"{format_flag(unknown_names[0])} does not apply to --arch {arch}.")
    if "init" in arguments and (conflicts := [name for name in _ARCHITECTURE_OPTIONS if name in arguments]):
        raise UsageError(f"{format_flag(conflicts[0])} does not apply with --init, which keeps the architecture.")
    return settings_type(**arguments)


def list_inapplicable_options(arch: str) -> list[str]:
    """Return the keys of `TrainingOptions` that apply only to other architectures than `arch`."""
    own_names = {"exclude", *(setting.name for setting in fields(_SETTINGS_BY_KIND[arch]))}
    return [name for name in TrainingOptions.__annotations__ if name not in own_names]


def format_flag(option_name: str) -> str:
    """Return the command-line flag of a key of `TrainingOptions`: "batch_size" becomes "--batch-size"."""
    return f"--{option_name.replace('_', '-')}"


def _check_choice(flag: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise UsageError(f'{flag} must be one of {", ".join(choices)}; got "{value}".')


def _check_minimum(flag: str, value: int | None, minimum: int) -> None:
    if value is not None and value < minimum:
        raise UsageError(f"{flag} must be at least {minimum}; got {value}.")
