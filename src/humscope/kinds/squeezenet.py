"""The SqueezeNet classifier, which reads the textures of short windows spread over each span of a recording."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NotRequired, Self, TypedDict, Unpack, override

import msgspec
import numpy as np

from humscope.core.clip import Role
from humscope.core.config import Variant
from humscope.core.console import require_extra
from humscope.core.results import Influence, Result, WindowEvidence
from humscope.kinds.base import (
    CheckOptions,
    ClassNames,
    Model,
    NetworkInputs,
    PositiveFloat,
    PositiveInt,
    reject_unknown_keys,
    require_keys,
)
from humscope.kinds.decision import decide_verdict
from humscope.kinds.gate import GATE_NETWORK, REASON_PARTS, Gate, GatedScale, GateRecord, ThresholdsRecord
from humscope.kinds.network import Network, NetworkRecord
from humscope.kinds.probabilities import compute_softmax, to_class_probabilities
from humscope.kinds.windows import WindowScanner
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.mel_features import compute_descriptors, stream_mel_spectrograms
from humscope.preprocessing.segmentation import AudioWindow, LevelMeter, stream_audio_windows
from humscope.preprocessing.texture_features import (
    TEXTURE_SIZE,
    TEXTURE_WINDOW_SAMPLES,
    TextureSettings,
    compute_band_centers_hz,
    compute_textures,
)
from humscope.storage.model_store import ModelMeta, validate_meta

if TYPE_CHECKING:
    import keras

NETWORK_NAME = "squeezenet"

#: At 8 kHz, 32 textures cover a span of this duration. Spans do not overlap, since textures are slow to compute.
_SPAN_S = 4.0
#: If the background classes have the majority of the probability, no machine is running.
_MAX_BACKGROUND_PROBABILITY = 0.5
#: The reason also names the runner-up if the label has less than this fraction of its role's probability. Empirical.
_MIN_CLEAR_LABEL_FRACTION = 0.7
#: The rows of the occlusion map, each of two texture bands. Each costs one forward pass per window.
_BAND_PATCHES = 16

type _BandValues = Annotated[list[float], msgspec.Meta(min_length=TEXTURE_SIZE, max_length=TEXTURE_SIZE)]


class TextureRecord(TypedDict):
    """The stored fields of a `TextureSettings`."""

    sample_rate: PositiveInt
    imfs: int
    low_hz: PositiveFloat
    windows_per_clip: PositiveInt


class SqueezeNetArchitecture(TypedDict):
    """The attention variant, and the statistics that normalize each band of the input."""

    variant: Variant
    band_means: _BandValues
    band_variances: _BandValues


class SqueezeNetMeta(ModelMeta):
    """The label_meta.json of a SqueezeNet model. `roles` must cover `classes`."""

    classes: ClassNames
    front_end: TextureRecord
    architecture: SqueezeNetArchitecture
    temperature: PositiveFloat
    thresholds: ThresholdsRecord
    training: NotRequired[Mapping[str, object]]
    networks: dict[str, NetworkRecord]
    gate: GateRecord


class SqueezeNetModel(Model):
    """Scores each span of a recording by the mean logits of its windows. The score is the probability of a fault."""

    kind = "squeezenet"
    meta: SqueezeNetMeta

    def __init__(self, directory: Path, meta: SqueezeNetMeta) -> None:
        require_extra("texture", f"The SqueezeNet model {directory}")
        super().__init__(directory, meta)
        self.texture = TextureSettings(**meta["front_end"])
        self.sample_rate = self.texture.sample_rate
        self.classes = meta["classes"]
        self.temperature = meta["temperature"]
        self.threshold = float(meta["thresholds"]["abnormal_above"])
        self._roles = np.array([meta["roles"][name] for name in self.classes])
        self._band_means = np.array(meta["architecture"]["band_means"], np.float32).reshape(TEXTURE_SIZE, 1)
        self.gate = Gate(directory, meta["gate"])
        self._gated_scale = GatedScale(self.gate, meta["thresholds"])
        build_graph = partial(build_network, len(self.classes), **meta["architecture"])
        network = Network(directory, NETWORK_NAME, meta["networks"][NETWORK_NAME], build_graph, len(self.classes))
        self.networks = {NETWORK_NAME: network, GATE_NETWORK: self.gate.network}

    @classmethod
    @override
    def from_directory(cls, directory: Path, meta: ModelMeta) -> Self:
        meta = validate_meta(directory, meta, SqueezeNetMeta)
        require_keys(directory, "$.roles", meta.get("roles", {}), meta["classes"])
        require_keys(directory, "$.networks", meta["networks"], [NETWORK_NAME])
        reject_unknown_keys(directory, "$.front_end", meta["front_end"], TextureRecord)
        reject_unknown_keys(directory, "$.architecture", meta["architecture"], SqueezeNetArchitecture)
        return cls(directory, meta)

    def compute_window_logits(self, textures: np.ndarray) -> np.ndarray:
        """Return uncalibrated logits, shape (windows, classes), for `textures` of shape (windows, 32, 32)."""
        return self.networks[NETWORK_NAME].run(textures[..., np.newaxis])[0]

    @override
    def score_recording(self, recording: Recording, options: CheckOptions) -> Result | None:
        gate_recording = recording.copy_with_rate(self.gate.front_end.sample_rate)
        gate_centers_s, gate_outputs = self.gate.score_recording(gate_recording)
        if not self.gate.front_end.is_covered_by(gate_recording.source_rate):
            deque(recording.stream_blocks(), maxlen=0)  # Computes the quality statistics.
            reason = f"The sample rate is too low for this model; record at {self.sample_rate / 1000:g} kHz or more."
            return self.build_cannot_judge_result("narrow_band", reason)
        meter = LevelMeter(self.sample_rate)
        logits_by_start_s: dict[float, np.ndarray] = {}

        def score_span(span: AudioWindow) -> WindowEvidence:
            first, stop = np.searchsorted(gate_centers_s, [span.start_s, span.end_s])
            _, textures = compute_textures([span.samples], self.texture)
            if first == stop or not len(textures):
                return WindowEvidence(span.start_s, span.end_s, cause="no_machine")
            logits = pool_logits(self.compute_window_logits(textures))
            logits_by_start_s.setdefault(span.start_s, logits)
            probabilities = compute_softmax(logits, self.temperature)
            score = float(compute_fault_probability(probabilities, self._roles))
            span_s = (span.start_s, span.end_s)
            evidence = self._gated_scale.build_evidence(span_s, score, gate_outputs[first:stop], meter)
            is_background = probabilities[self._roles == "background"].sum() > _MAX_BACKGROUND_PROBABILITY
            is_stopped = is_background and evidence.cause != "unfamiliar"
            return replace(evidence, cause="no_machine") if is_stopped else evidence

        spans = stream_audio_windows(
            meter.measure_blocks(recording.stream_blocks()), self.sample_rate, window_s=_SPAN_S
        )
        evidence = chain.from_iterable(map(WindowScanner(score_span).scan_window, spans))
        if (decision := decide_verdict(evidence, self._gated_scale.scale)) is None:
            return None
        result = self.gate.account_for_bandwidth(decision.result, recording)
        if result.cause in (None, "uncertain"):
            logits = np.array([logits_by_start_s[span.start_s] for span in decision.windows])
            probabilities = compute_softmax(pool_logits(logits), self.temperature)
            result = replace(result, probabilities=to_class_probabilities(self.classes, probabilities))
        if result.cause is None:
            return self._add_label(result, probabilities)
        if decision.doubt_reason:
            return result.replace_reason(decision.doubt_reason)
        return result.replace_reason(*REASON_PARTS[result.cause])

    @override
    def compute_influence(self, recording: Recording, result: Result, options: CheckOptions) -> Influence | None:
        """Return how the label's logit margin in the clearest span drops when a pair of bands is set to its mean."""
        if result.label is None:
            return None
        span = (max if result.verdict == "abnormal" else min)(result.timeline, key=lambda window: window.score)
        start_samples, textures = compute_textures([recording.read(span.start_s, span.end_s)], self.texture)
        patch_of_band = np.arange(TEXTURE_SIZE) * _BAND_PATCHES // TEXTURE_SIZE
        is_occluded = patch_of_band == np.arange(-1, _BAND_PATCHES)[:, np.newaxis]  # Row 0 occludes nothing.
        variants = np.where(is_occluded[:, np.newaxis, :, np.newaxis], self._band_means, textures)
        logits = self.compute_window_logits(variants.reshape(-1, TEXTURE_SIZE, TEXTURE_SIZE))
        logits = logits.reshape(len(variants), len(textures), -1)
        margins = logits[..., self.classes.index(result.label)] - logits.mean(axis=-1)
        margin_drops = np.maximum(margins[0] - margins[1:], 0)
        if not margin_drops.any():
            return None
        frequencies_hz = compute_band_centers_hz(self.texture).reshape(_BAND_PATCHES, -1).mean(axis=1)
        times_s = span.start_s + (start_samples + TEXTURE_WINDOW_SAMPLES / 2) / self.sample_rate
        return Influence(frequencies_hz, times_s, margin_drops / margin_drops.max())

    @override
    def stream_embeddings(self, recording: Recording) -> Iterator[np.ndarray]:
        for span in stream_audio_windows(recording.stream_blocks(), self.sample_rate, window_s=_SPAN_S):
            _, textures = compute_textures([span.samples], self.texture)
            if len(textures):
                yield self.networks[NETWORK_NAME].compute_embeddings(textures[..., np.newaxis])

    @override
    def get_network_inputs(self, recording: Recording) -> NetworkInputs:
        _, textures = compute_textures(recording.stream_blocks(), self.texture)
        blocks = recording.copy_with_rate(self.gate.front_end.sample_rate).stream_blocks()
        for _, spectrograms in stream_mel_spectrograms(blocks, self.gate.front_end):
            if len(textures):
                return {
                    NETWORK_NAME: [textures[..., np.newaxis].astype(np.float32)],
                    GATE_NETWORK: [compute_descriptors(spectrograms)],
                }
        return {}

    @override
    def get_front_ends(self) -> dict[str, Mapping[str, object]]:
        return {NETWORK_NAME: self.meta["front_end"], GATE_NETWORK: self.meta["gate"]["front_end"]}

    def _add_label(self, result: Result, probabilities: np.ndarray) -> Result:
        role: Role = "faulty" if result.verdict == "abnormal" else "healthy"
        role_probabilities = np.where(self._roles == role, probabilities, 0)
        label, runner_up = (self.classes[index] for index in np.argsort(-role_probabilities)[:2])
        is_clear = role_probabilities.max() >= _MIN_CLEAR_LABEL_FRACTION * role_probabilities.sum()
        runner_up_clause = "" if is_clear else f', though "{runner_up}" is close'
        reason = f'This sounds like a {role} machine, most like "{label}"{runner_up_clause}.'
        return replace(result, reason=reason, label=label)


def compute_fault_probability(probabilities: np.ndarray, roles: np.ndarray) -> np.ndarray:
    """Reduce the last axis, whose classes have `roles`, to P(faulty | a machine is running)."""
    faulty, healthy = (probabilities[..., roles == role].sum(axis=-1) for role in ("faulty", "healthy"))
    return faulty / np.maximum(faulty + healthy, np.finfo(float).tiny)


def pool_logits(logits: np.ndarray) -> np.ndarray:
    """Reduce (windows, classes) to (classes,) by the mean, so that more windows do not raise the false-alarm rate."""
    return logits.mean(axis=0)


def build_network(class_count: int, **architecture: Unpack[SqueezeNetArchitecture]) -> "keras.Model":
    """Return the Keras model, untrained."""
    from humscope.models.squeezenet import build_squeezenet

    return build_squeezenet(class_count=class_count, **architecture)
