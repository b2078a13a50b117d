"""The schemas of export.json and front_end.json. The CLI imports them, so this module must not import Keras."""

from collections.abc import Mapping
from typing import Literal, TypedDict

type Precision = Literal["float32", "int8", "int8 weights"]


class ExportHeader(TypedDict):
    """The keys that start both files: the version of the export format, and the identity of the model."""

    format_version: int
    kind: str
    id: str
    revision: int


class FileReport(TypedDict):
    """The measurements of one LiteRT file."""

    file: str
    precision: Precision
    bytes: int
    #: The latency for one window on the exporting computer.
    ms_a_window: float
    #: The largest absolute difference from the outputs of Keras.
    largest_difference: float
    #: The number of verification clips that ran the network.
    clips: int
    #: The number of those whose verdict or label differs from that of Keras.
    changed: int
    #: Why the file was not written, or None if it was.
    refusal: str | None


class ConversionReport(TypedDict):
    """The outcome of converting and verifying all networks of a model."""

    clips: int
    #: The audio that `largest_difference` was measured on.
    difference_on: Literal["your clips", "simulated sound"]
    files: list[FileReport]
    #: By network name, why no int8 file could be verified.
    unverified: dict[str, str]
    #: The error message of each clip that could not be read.
    unreadable: list[str]


class ExportReport(ExportHeader, ConversionReport):
    """The content of export.json."""


class TensorShapes(TypedDict):
    """The shape of each input and output of a network, with a batch size of 1."""

    inputs: list[list[int]]
    outputs: list[list[int]]


class NetworkInterface(TensorShapes):
    """What a program needs to feed one network."""

    front_end: Mapping[str, object]


class FrontEndManifest(ExportHeader):
    """The content of front_end.json."""

    networks: dict[str, NetworkInterface]
