"""The two-stage classifier. Stage 1 predicts abnormal or normal, and routes each window to that side's Stage-2 head."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, starmap
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NotRequired, Self, TypedDict, override

import numpy as np

from humscope.core.clip import Role
from humscope.core.config import Backbone
from humscope.core.errors import ModelError
from humscope.core.formatting import Phase, get_phase, strip_sort_prefix
from humscope.core.paths import META_FILE
from humscope.core.results import Cause, Finding, Influence, Result, WindowEvidence, WindowScore
from humscope.kinds.base import (
    CheckOptions,
    ClassNames,
    Model,
    NetworkInputs,
    PositiveFloat,
    reject_unknown_keys,
    require_keys,
)
from humscope.kinds.decision import decide_verdict
from humscope.kinds.findings.prominence import describe_abnormal_audio
from humscope.kinds.findings.search import find_anomalies
from humscope.kinds.findings.washer_hints import list_washer_hints
from humscope.kinds.gate import (
    BACKGROUND,
    GATE_NETWORK,
    REASON_PARTS,
    FrontEndRecord,
    Gate,
    GatedScale,
    GateRecord,
    ThresholdsRecord,
    is_other_source,
)
from humscope.kinds.network import Network, NetworkRecord
from humscope.kinds.occlusion import compute_occlusion_map
from humscope.kinds.probabilities import compute_softmax, to_class_probabilities
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.dsp import find_runs
from humscope.preprocessing.mel_features import (
    NARROW_BAND_HZ,
    FrontEnd,
    compute_descriptors,
    stream_mel_spectrograms,
    to_images,
    to_level_maps,
)
from humscope.preprocessing.segmentation import LevelMeter
from humscope.storage.model_store import ModelMeta, build_corruption_error, validate_meta

if TYPE_CHECKING:
    import keras

HEAD_NAMES = ("stage1", "abnormal", "normal")
#: The Stage-2 heads in the order of Stage 1's outputs, which is the paper's.
STAGE2_HEAD_NAMES = HEAD_NAMES[1:]
#: The "compact" head whose logits are averaged with those of a "cnn" Stage 1, which recognizes fewer unheard faults.
SECOND_OPINION = "second_opinion"
#: Relative to that of Stage 1. Tuned on benchmarks/washer_accuracy.py.
_SECOND_OPINION_WEIGHT = 2
_ABNORMAL_INDEX, _NORMAL_INDEX = 0, 1

#: Bounds a logit, so that one very confident window cannot outweigh many others in a mean. Empirical.
_MIN_PROBABILITY = 1e-5
#: Keeps a weighted mean defined over windows that are all background.
_MIN_WINDOW_WEIGHT = 1e-3
#: A span lasts 6.7 s, and one starts every 1.5 s. It is long enough for the gate, and a door slam is a minority of it.
_SPAN_WINDOWS, _SPAN_HOP_WINDOWS = 8, 2
#: A window skips silent frames, so a longer one joins the audio on both sides of a pause of several seconds.
_MAX_WINDOW_S = 6.0
#: Bounds the work of `get_network_inputs`, whose images are large.
_SAMPLE_INPUT_WINDOWS = 4
_CAUSE_SUMMARIES: dict[Cause, str] = {
    "no_machine": "no machine heard",
    "unfamiliar": "unfamiliar sound",
    "narrow_band": "sample rate too low",
}

#: The windows that the occlusion map covers, about 12 s. The other backbones are far slower, and cover one.
_OCCLUSION_WINDOWS: dict[Backbone, int] = {"cnn": 8, "compact": 8, "sequence": 8}

#: Bounds the audio that is searched for findings.
_MAX_FINDINGS_S = 30.0


class HeadMetrics(TypedDict):
    """The validation results of one head. `split` describes how the clips were held out."""

    held_out_clips: int
    held_out_accuracy: float | None
    split: NotRequired[str]


class HeadCalibration(TypedDict):
    """What training determines for one head. `parent` is its Stage-1 class, and None for Stage 1 itself."""

    classes: ClassNames
    roles: dict[str, Role]
    backbone: Backbone
    temperature: PositiveFloat
    figures: HeadMetrics
    front_end: FrontEndRecord
    parent: str | None


class HeadRecord(HeadCalibration, NetworkRecord):
    """One entry of "heads" in label_meta.json."""


class TwoStageMeta(ModelMeta):
    """The label_meta.json of a two-stage model. The optional keys are written when Stage 1 is trained."""

    heads: dict[str, HeadRecord]
    gate: NotRequired[GateRecord]
    front_end: NotRequired[FrontEndRecord]
    thresholds: NotRequired[ThresholdsRecord]
    #: "washer" enables the hints about washing machine parts.
    machine: NotRequired[str | None]
    #: Whether Stage 1 and the gate were also trained on the output of `extrapolate_high_bands`.
    narrow_band: NotRequired[bool]


class Head:
    """One of the classifiers of a two-stage model."""

    def __init__(self, directory: Path, name: str, record: HeadRecord) -> None:
        self.classes = record["classes"]
        self.roles = [record["roles"][label] for label in self.classes]
        self.backbone = record["backbone"]
        self.temperature = record["temperature"]
        build_graph = partial(build_network, self.backbone, len(self.classes))
        self.network = Network(directory, name, record, build_graph, len(self.classes))

    def compute_logits(self, spectrograms: np.ndarray, descriptors: np.ndarray) -> np.ndarray:
        """Return uncalibrated logits, shape (windows, classes). The arguments are those of `build_head_inputs`."""
        return to_logits(self.network.run(build_head_inputs(self.backbone, spectrograms, descriptors))[0])


class _WindowOutputs(NamedTuple):
    """One row per window. `stage1_logits` are calibrated; `stage2_logits` are of the chosen head, zero-padded."""

    times_s: np.ndarray
    gate_outputs: np.ndarray
    stage1_logits: np.ndarray
    stage2_logits: np.ndarray


class TwoStageModel(Model):
    """Scores overlapping spans of a recording by the mean logits of their windows."""

    kind = "two-stage"
    meta: TwoStageMeta

    def __init__(self, directory: Path, meta: TwoStageMeta) -> None:
        super().__init__(directory, meta)
        self.front_end = FrontEnd(**meta["front_end"])
        self.sample_rate = self.front_end.sample_rate
        self.threshold = float(meta["thresholds"]["abnormal_above"])
        self.gate = Gate(directory, meta["gate"])
        self._gated_scale = GatedScale(self.gate, meta["thresholds"])
        names = [name for name in (*HEAD_NAMES, SECOND_OPINION) if name in meta["heads"]]
        self.heads = {name: Head(directory, name, meta["heads"][name]) for name in names}
        self.networks = {name: head.network for name, head in self.heads.items()} | {GATE_NETWORK: self.gate.network}

    @classmethod
    @override
    def from_directory(cls, directory: Path, meta: ModelMeta) -> Self:
        meta = validate_meta(directory, meta, TwoStageMeta)
        for name, head in meta["heads"].items():
            require_keys(directory, f"$.heads.{name}.roles", head["roles"], head["classes"])
            if name in ("stage1", SECOND_OPINION) and len(head["classes"]) != len(STAGE2_HEAD_NAMES):
                cause = f"{META_FILE}: expected 2 names at `$.heads.{name}.classes`, got {len(head['classes'])}"
                raise build_corruption_error(directory, cause)
        if missing_heads := list_missing_heads(meta):
            scripts = " and ".join(f"training/train_{name}.py" for name in missing_heads)
            raise ModelError(f'only half trained. Run {scripts} with --out "{directory}".', path=directory)
        require_keys(directory, "$", meta, ("gate", "front_end", "thresholds"))
        reject_unknown_keys(directory, "$.front_end", meta["front_end"], FrontEndRecord)
        return cls(directory, meta)

    @override
    def score_recording(self, recording: Recording, options: CheckOptions) -> Result | None:
        meter = LevelMeter(self.sample_rate)
        batches = self._run_stream(meter.measure_blocks(recording.stream_blocks()), narrow_band=False)
        if not batches:
            return None
        if is_narrow_band := self._needs_extrapolation(recording):
            batches = self._run_stream(recording.stream_blocks(), narrow_band=True)
        elif not self.front_end.is_covered_by(recording.source_rate):
            return self.build_cannot_judge_result("narrow_band", "").replace_reason(*REASON_PARTS["narrow_band"])
        windows = _WindowOutputs(*map(np.concatenate, zip(*batches, strict=True)))
        spans = _split_into_spans(windows.times_s)
        indices_by_evidence = {self._score_span(windows, indices, meter): indices for indices in spans}
        decision = decide_verdict(indices_by_evidence, self._gated_scale.scale)
        assert decision is not None
        scores = self._compute_fault_probability(windows.stage1_logits) * (1 - windows.gate_outputs[:, BACKGROUND])
        rows = np.column_stack([windows.times_s.round(3), scores.round(4)]).tolist()
        result = replace(decision.result, timeline=[WindowScore(*row) for row in rows])
        result = self.gate.account_for_bandwidth(result, recording, is_extrapolated=is_narrow_band)
        if (cause := result.cause) is None:
            is_decisive = np.zeros(len(scores), bool)
            for span in decision.windows:
                is_decisive[indices_by_evidence[span]] = True
            result = self._classify_windows(result, windows, is_decisive)
            return (
                self._explain_fault(result, recording, decision.peak_window) if result.verdict == "abnormal" else result
            )
        if cause in ("unfamiliar", "uncertain"):
            start_s, end_s = decision.windows[0].start_s, decision.windows[-1].end_s
            gate_outputs = np.concatenate(
                [windows.gate_outputs[indices_by_evidence[span]] for span in decision.windows]
            )
            findings = find_anomalies(_read_excerpt(recording, start_s, end_s), self.sample_rate, start_s=start_s)
            result = replace(result, findings=findings if is_other_source(gate_outputs) else self._add_hints(findings))
        reason_parts = [decision.doubt_reason] if decision.doubt_reason else REASON_PARTS[cause]
        return _set_cause_summary(result).replace_reason(*reason_parts)

    @override
    def build_cannot_judge_result(self, cause: Cause, reason: str) -> Result:
        return _set_cause_summary(super().build_cannot_judge_result(cause, reason))

    @override
    def compute_influence(self, recording: Recording, result: Result, options: CheckOptions) -> Influence | None:
        if result.verdict == "cannot_judge":
            return None
        sign = 1 if result.verdict == "abnormal" else -1
        front_end, backbone = self.front_end, self.heads["stage1"].backbone
        duration_s = _OCCLUSION_WINDOWS.get(backbone, 1) * front_end.window_samples / front_end.sample_rate
        offset_s = max(result.timeline, key=lambda window: sign * window.score).start_s
        if backbone in _OCCLUSION_WINDOWS:
            offset_s = max(min(offset_s - duration_s / 2, result.duration_s - duration_s), 0)
        narrow_band = self._needs_extrapolation(recording)
        samples = recording.read(offset_s, offset_s + duration_s)

        def compute_margins(spectrograms: np.ndarray) -> np.ndarray:
            logits = self._compute_stage1_logits(spectrograms, compute_descriptors(spectrograms))
            return sign * (logits[:, _ABNORMAL_INDEX] - logits[:, _NORMAL_INDEX])

        batches = stream_mel_spectrograms([samples], front_end, overlap=False, narrow_band=narrow_band)
        return compute_occlusion_map(batches, compute_margins, front_end, offset_s)

    @override
    def stream_embeddings(self, recording: Recording) -> Iterator[np.ndarray]:
        head = self.heads["stage1"]
        for _, batch in stream_mel_spectrograms(recording.stream_blocks(), self.front_end, overlap=False):
            yield head.network.compute_embeddings(build_head_inputs(head.backbone, batch, compute_descriptors(batch)))

    @override
    def get_network_inputs(self, recording: Recording) -> NetworkInputs:
        for _, batch in stream_mel_spectrograms(recording.stream_blocks(), self.front_end):
            spectrograms = batch[:_SAMPLE_INPUT_WINDOWS]
            descriptors = compute_descriptors(spectrograms)
            return {
                name: [build_head_inputs(head.backbone, spectrograms, descriptors)] for name, head in self.heads.items()
            } | {GATE_NETWORK: [descriptors]}
        return {}

    @override
    def get_front_ends(self) -> dict[str, Mapping[str, object]]:
        return {**dict.fromkeys(self.heads, self.meta["front_end"]), GATE_NETWORK: self.meta["gate"]["front_end"]}

    def _needs_extrapolation(self, recording: Recording) -> bool:
        """Return whether the audio that was last read lacks a band, which the model was trained to do without."""
        is_supported = self.meta.get("narrow_band", False) and recording.bandwidth_hz >= NARROW_BAND_HZ
        return is_supported and self.gate.lacks_band(recording)

    def _run_stream(self, blocks: Iterator[np.ndarray], *, narrow_band: bool) -> list[_WindowOutputs]:
        return list(
            starmap(self._run_networks, stream_mel_spectrograms(blocks, self.front_end, narrow_band=narrow_band))
        )

    def _compute_stage1_logits(self, spectrograms: np.ndarray, descriptors: np.ndarray) -> np.ndarray:
        """Return calibrated logits, shape (windows, 2)."""
        weights = {"stage1": 1} | ({SECOND_OPINION: _SECOND_OPINION_WEIGHT} if SECOND_OPINION in self.heads else {})
        heads = [self.heads[name] for name in weights]
        logits = [head.compute_logits(spectrograms, descriptors) / head.temperature for head in heads]
        return np.average(logits, axis=0, weights=list(weights.values()))

    def _run_networks(self, times_s: np.ndarray, spectrograms: np.ndarray) -> _WindowOutputs:
        descriptors = compute_descriptors(spectrograms)
        stage1_logits = self._compute_stage1_logits(spectrograms, descriptors)
        max_class_count = max(len(self.heads[name].classes) for name in STAGE2_HEAD_NAMES)
        stage2_logits = np.zeros((len(spectrograms), max_class_count), np.float32)
        for route, name in enumerate(STAGE2_HEAD_NAMES):
            if (is_routed := stage1_logits.argmax(axis=1) == route).any():
                logits = self.heads[name].compute_logits(spectrograms[is_routed], descriptors[is_routed])
                stage2_logits[is_routed, : logits.shape[1]] = logits
        return _WindowOutputs(times_s, self.gate.compute_outputs(descriptors), stage1_logits, stage2_logits)

    def _compute_fault_probability(self, stage1_logits: np.ndarray) -> np.ndarray:
        return compute_softmax(stage1_logits, 1.0)[..., _ABNORMAL_INDEX]

    def _score_span(self, windows: _WindowOutputs, indices: slice, meter: LevelMeter) -> WindowEvidence:
        gate_outputs = windows.gate_outputs[indices]
        logits = np.average(windows.stage1_logits[indices], axis=0, weights=_compute_window_weights(gate_outputs))
        start_s, end_s = windows.times_s[indices][[0, -1], [0, 1]].tolist()
        score = float(self._compute_fault_probability(logits))
        return self._gated_scale.build_evidence((start_s, end_s), score, gate_outputs, meter)

    def _classify_windows(self, result: Result, windows: _WindowOutputs, is_decisive: np.ndarray) -> Result:
        """Add the classes of both stages to a result that has a verdict."""
        assert result.score is not None
        is_abnormal = result.verdict == "abnormal"
        route = _ABNORMAL_INDEX if is_abnormal else _NORMAL_INDEX
        stage1, stage2 = self.heads["stage1"], self.heads[STAGE2_HEAD_NAMES[route]]
        stage1_probabilities = np.array([result.score, 1 - result.score])
        is_routed = windows.stage1_logits.argmax(axis=1) == route
        weights = _compute_window_weights(windows.gate_outputs) * is_routed * is_decisive
        logits = np.average(windows.stage2_logits[:, : len(stage2.classes)], axis=0, weights=weights)
        # The gate has detected a machine, which rules out the background class.
        logits = np.where(np.array(stage2.roles) == "background", -np.inf, logits)
        stage2_probabilities = compute_softmax(logits, stage2.temperature)
        parent, label = stage1.classes[route], stage2.classes[int(stage2_probabilities.argmax())]
        condition = "faulty" if is_abnormal else "healthy"
        phase = get_phase(label)
        subject = f"washer during the {phase}" if phase else f'machine, most like "{strip_sort_prefix(label)}"'
        return replace(
            result,
            reason=f"This sounds like a {condition} {subject}.",
            label=label,
            probabilities=to_class_probabilities(stage2.classes, stage2_probabilities),
            stage1_class=parent,
            stage1_confidence=round(float(stage1_probabilities[route]), 6),
            stage1_probabilities=to_class_probabilities(stage1.classes, stage1_probabilities),
            stage2_class=label,
            stage2_confidence=round(float(stage2_probabilities.max()), 6),
            stage2_probabilities=to_class_probabilities(stage2.classes, stage2_probabilities),
            final_prediction=f"{strip_sort_prefix(parent)} → {label}",
        )

    def _explain_fault(self, result: Result, recording: Recording, span: WindowEvidence) -> Result:
        """Add what stands out in the most abnormal `span`. The heads do not tell what they have responded to."""
        samples = _read_excerpt(recording, span.start_s, span.end_s)
        findings = describe_abnormal_audio(samples, self.sample_rate, start_s=span.start_s)
        result = replace(result, findings=self._add_hints(findings, get_phase(result.label or "")))
        return result.append_remarks(*(f"what stands out is {finding.text}" for finding in findings[:1]))

    def _add_hints(self, findings: list[Finding], phase: Phase | None = None) -> list[Finding]:
        """Give each hint of a washer model once, with the first finding that it fits."""
        if self.meta.get("machine") != "washer":
            return findings
        hints = [list_washer_hints(finding, phase) for finding in findings]
        return [
            replace(finding, hints=[hint for hint in hints[index] if hint not in chain(*hints[:index])])
            for index, finding in enumerate(findings)
        ]


def _read_excerpt(recording: Recording, start_s: float, end_s: float) -> np.ndarray:
    return recording.copy_with_rate(recording.rate).read(start_s, min(end_s, start_s + _MAX_FINDINGS_S))


def build_head_inputs(backbone: Backbone, spectrograms: np.ndarray, descriptors: np.ndarray) -> np.ndarray:
    """Return the input batch of a head, for both training and inference.

    Args:
        spectrograms: Normalized mel spectrograms in dB, shape (windows, frames, bands).
        descriptors: `compute_descriptors(spectrograms)`.

    Returns:
        For "cnn", the colormap indices that its .h5 file recovers from an image, shape (windows, bands, frames).
        `descriptors` for "compact", `spectrograms` for "sequence", and else images of shape (windows, 224, 224, 3).
    """
    match backbone:
        case "cnn":
            return to_level_maps(spectrograms).astype(np.float32)
        case "compact":
            return descriptors
        case "sequence":
            return spectrograms
        case _:
            return to_images(spectrograms)


def to_logits(probabilities: np.ndarray) -> np.ndarray:
    """Return the natural logarithm of `probabilities`, bounded from below."""
    return np.log(np.maximum(probabilities, _MIN_PROBABILITY))


def build_network(backbone: Backbone, class_count: int) -> "keras.Model":
    """Return the Keras model of one head, untrained."""
    from humscope.models.backbones import build_head

    spectrograms = np.zeros((1, FrontEnd.window_frames, FrontEnd.n_mels), np.float32)
    input_shape = build_head_inputs(backbone, spectrograms, compute_descriptors(spectrograms)).shape[1:]
    return build_head(backbone, class_count, input_shape=input_shape)


def list_missing_heads(meta: TwoStageMeta) -> list[str]:
    """Return the heads that are untrained, or were trained for another Stage-1 class or another front end."""
    heads = meta["heads"]
    if "stage1" not in heads:
        return [name for name in HEAD_NAMES if name not in heads]
    stage1 = heads["stage1"]
    return [
        name
        for name, parent in zip(STAGE2_HEAD_NAMES, stage1["classes"], strict=True)
        if name not in heads or (heads[name]["parent"], heads[name]["front_end"]) != (parent, stage1["front_end"])
    ]


def _split_into_spans(times_s: np.ndarray) -> list[slice]:
    """Return the window indices of each span. `times_s` has shape (windows, 2). No span crosses a long silence."""
    runs = find_runs(times_s[:, 1] - times_s[:, 0] <= _MAX_WINDOW_S) or [slice(0, len(times_s))]
    spans = []
    for run in runs:
        last_start = max(run.stop - _SPAN_WINDOWS, run.start)
        starts = (*range(run.start, last_start, _SPAN_HOP_WINDOWS), last_start)
        spans += [slice(start, min(start + _SPAN_WINDOWS, run.stop)) for start in starts]
    return spans


def _set_cause_summary(result: Result) -> Result:
    assert result.cause
    summary = _CAUSE_SUMMARIES.get(result.cause, result.cause.replace("_", " "))
    return replace(result, final_prediction=f"Cannot judge ({summary})")


def _compute_window_weights(gate_outputs: np.ndarray) -> np.ndarray:
    """Weight each window by the probability that it is not background: a pause carries no evidence."""
    return np.maximum(1 - gate_outputs[:, BACKGROUND], _MIN_WINDOW_WEIGHT)
