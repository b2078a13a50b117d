"""The ata-mstf model, which scores how far a recording deviates from the healthy audio of a known machine."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, Self, override

import msgspec
import numpy as np

from humscope.core.clip import Clip
from humscope.core.config import ATA_SAMPLE_RATE, AtaFrontEnd
from humscope.core.errors import Advice
from humscope.core.formatting import format_hz
from humscope.core.results import Influence, Result, WindowEvidence
from humscope.kinds.ata_mstf.encoder import (
    NETWORK_NAME,
    ArchitectureRecord,
    AtaFrontEndRecord,
    EncodedSegment,
    Encoder,
    EncoderMeta,
)
from humscope.kinds.ata_mstf.enrollment import enroll_new_machine, group_healthy_clips, warn_if_undersampled
from humscope.kinds.ata_mstf.scoring import (
    Machine,
    MachineThresholds,
    calibrate_thresholds,
    compute_nearest_distance,
    find_machine_in_path,
    load_machines,
    resolve_machine_name,
)
from humscope.kinds.base import CheckOptions, ClassNames, Model, NetworkInputs, reject_unknown_keys, require_keys
from humscope.kinds.decision import decide_verdict
from humscope.kinds.evidence import ScoreScale
from humscope.kinds.windows import WindowScanner
from humscope.preprocessing.ata_features import SEGMENT_S, apply_low_pass
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.dsp import HANN_MEAN_SQUARE, compute_mel_edges_hz, to_db
from humscope.preprocessing.segmentation import AudioWindow, read_window
from humscope.storage.model_store import ModelMeta, validate_meta

#: The network knows no stopped machine, so a segment this far below the healthy level is one. Empirical.
_STOPPED_DB = 20.0
#: Few held-out scores can lie arbitrarily close to the threshold, so the usual score is at most this fraction of it.
_MAX_USUAL_FRACTION = 0.7
_SCORE_DIGITS = 12
#: A band that is this far below the median band is empty. A resampler attenuates by far more.
_EMPTY_BAND_DB = 30.0
#: The rows of the influence map. Each costs one forward pass per window.
_INFLUENCE_BANDS = 16
#: The columns of the map for each chunk. With two, a map of a single chunk has a width when it is plotted.
_STEPS_PER_CHUNK = 2


class AtaMstfMeta(EncoderMeta):
    """The label_meta.json of an ata-mstf model. `machines` also lists those enrolled after training."""

    score: Literal["probability", "distance"]
    false_alarms: Annotated[float, msgspec.Meta(gt=0, lt=1)]
    thresholds: MachineThresholds
    machines: ClassNames
    machines_sha256: str


@dataclass(frozen=True)
class _MachineScorer:
    machine: str
    score_segment: Callable[[EncodedSegment], float]
    scale: ScoreScale


class AtaMstfModel(Model):
    """Scores a named machine of the training set by `meta["score"]`, and any other recording by distance.

    Attributes:
        references: The reference data of each machine, by name.
    """

    kind = "ata-mstf"
    sample_rate = ATA_SAMPLE_RATE
    min_duration_s = 2.0
    meta: AtaMstfMeta

    def __init__(self, directory: Path, meta: AtaMstfMeta) -> None:
        super().__init__(directory, meta)
        self.encoder = Encoder(directory, meta)
        self.networks = {NETWORK_NAME: self.encoder.network}
        self.references = load_machines(directory, meta["machines"], meta["machines_sha256"])
        self.thresholds = meta["thresholds"]
        held_out_count = sum(len(machine.held_distance) for machine in self.references.values())
        self.false_alarms = max(meta["false_alarms"], 1 / (held_out_count + 1))

    @classmethod
    @override
    def from_directory(cls, directory: Path, meta: ModelMeta) -> Self:
        meta = validate_meta(directory, meta, AtaMstfMeta)
        require_keys(directory, "$.networks", meta["networks"], [NETWORK_NAME])
        require_keys(directory, "$.machines", meta["machines"], meta["classes"])
        require_keys(directory, "$.thresholds.probability", meta["thresholds"]["probability"], meta["classes"])
        require_keys(directory, "$.thresholds.distance", meta["thresholds"]["distance"], meta["machines"])
        reject_unknown_keys(directory, "$.front_end", meta["front_end"], AtaFrontEndRecord)
        reject_unknown_keys(directory, "$.architecture", meta["architecture"], ArchitectureRecord)
        return cls(directory, meta)

    @property
    @override
    def machines(self) -> list[str]:
        return list(self.references)

    @override
    def enroll_machines(self, clips: Sequence[Clip]) -> Self:
        """Return an in-memory copy that also knows the machines of the healthy `clips`. Known ones are not updated.

        Raises:
            DataError: If a clip names no machine, or a new machine has too few clips.
        """
        new_machines = {
            name: enroll_new_machine(self.encoder, name, machine_clips)
            for name, machine_clips in group_healthy_clips(clips).items()
            if name not in self.references
        }
        false_alarms = self.meta["false_alarms"]
        warn_if_undersampled({name: len(machine.held_distance) for name, machine in new_machines.items()}, false_alarms)
        extended_model = copy.copy(self)
        extended_model.references = self.references | new_machines
        distance_thresholds = calibrate_thresholds(extended_model.references, false_alarms)["distance"]
        extended_model.thresholds = {**self.thresholds, "distance": distance_thresholds}
        return extended_model

    @override
    def score_recording(self, recording: Recording, options: CheckOptions) -> Result | None:
        requested_machine = self._find_requested_machine(recording, options)
        segments = list(self.encoder.encode_recording(recording))
        if not segments:
            return None
        scorer = self._select_scorer(requested_machine, segments)
        machine = self.references[scorer.machine]
        min_rate, bandwidth_hz = int(machine.source_rate), recording.bandwidth_hz
        if recording.source_rate < min_rate or _has_content_above(machine, bandwidth_hz, self.encoder.front_end):
            reason = f"The recording holds nothing above {format_hz(bandwidth_hz)}; record at {min_rate} Hz or more."
            return self.build_cannot_judge_result("narrow_band", reason)
        decision = decide_verdict(self._scan_recording(recording, scorer, segments), scorer.scale)
        assert decision is not None
        result = decision.result
        if requested_machine not in (None, scorer.machine):
            result = replace(result, verdict="cannot_judge", cause="unfamiliar", severity=None)
            result = replace(result, abnormal_intervals=[], evidence=())
            return result.replace_reason(f"This model has not heard {requested_machine}; ", Advice.ENROLL_MACHINE, ".")
        if result.cause == "no_machine":
            return result.replace_reason(f"It is far quieter than {scorer.machine} was; record while the machine runs.")
        if result.verdict == "abnormal":
            return result.replace_reason(_format_abnormal_reason(scorer.machine, is_requested=bool(requested_machine)))
        if decision.doubt_reason:
            return result.replace_reason(decision.doubt_reason)
        return result.replace_reason(f"It sounds as {scorer.machine} did when healthy.")

    @override
    def compute_influence(self, recording: Recording, result: Result, options: CheckOptions) -> Influence | None:
        """Return how the score of the worst segment drops when each band is equalized to its healthy level.

        It needs forward passes only, and so no TensorFlow. A change that preserves the mean level, such as a rhythm,
        hardly shows.
        """
        worst = max(result.timeline, key=lambda window: window.score)
        window = read_window(recording, worst.start_s, worst.end_s)
        segment = apply_low_pass(window, self.encoder.front_end)
        encoded_segment = self.encoder.encode_segment(segment)
        scorer = self._select_scorer(self._find_requested_machine(recording, options), [encoded_segment])
        excess_db = encoded_segment.spectrum_db - self.references[scorer.machine].spectrum_db
        return _compute_band_influence(self.encoder, scorer, segment, excess_db)

    @override
    def stream_embeddings(self, recording: Recording) -> Iterator[np.ndarray]:
        return (segment.embedding[np.newaxis] for segment in self.encoder.encode_recording(recording))

    @override
    def get_network_inputs(self, recording: Recording) -> NetworkInputs:
        segment = next(self.encoder.stream_segments(recording), None)
        return {NETWORK_NAME: self.encoder.compute_inputs(segment)} if segment else {}

    @override
    def get_front_ends(self) -> dict[str, Mapping[str, object]]:
        return {NETWORK_NAME: {"sample_rate": self.sample_rate, **self.meta["front_end"]}}

    def _find_requested_machine(self, recording: Recording, options: CheckOptions) -> str | None:
        """Return the machine that the options or the path name. One from the path may be unknown."""
        if options.machine:
            return resolve_machine_name(options.machine, self.machines)
        return find_machine_in_path(recording.file, self.machines) if recording.file else None

    def _select_scorer(self, machine: str | None, segments: list[EncodedSegment]) -> _MachineScorer:
        """Return the scorer of `machine` if it is known, or else that of the machine nearest to `segments`."""
        if machine in self.encoder.classes and self.meta["score"] == "probability":
            score_segment = partial(self.encoder.compute_probability_score, machine=machine)
            held_out_scores = self.references[machine].held_probability
            scale = self._build_scale(held_out_scores, self.thresholds["probability"][machine])
            return _MachineScorer(machine, score_segment, scale)
        if machine not in self.references:
            machine = min(
                self.machines,
                key=lambda name: np.median([self._compute_distance(name, segment) for segment in segments]),
            )
        scale = self._build_scale(self.references[machine].held_distance, self.thresholds["distance"][machine])
        return _MachineScorer(machine, partial(self._compute_distance, machine), scale)

    def _build_scale(self, held_out_scores: np.ndarray, threshold: float) -> ScoreScale:
        usual_score = float(np.median(held_out_scores)) if len(held_out_scores) else threshold
        usual_score = min(usual_score, _MAX_USUAL_FRACTION * threshold)
        return ScoreScale(usual_score, threshold, "log", self.false_alarms, _SCORE_DIGITS)

    def _scan_recording(
        self, recording: Recording, scorer: _MachineScorer, known_segments: list[EncodedSegment]
    ) -> Iterator[WindowEvidence]:
        """Yield the evidence of overlapping segments. `known_segments` are not encoded again."""
        segments_by_span_s = {(segment.start_s, segment.end_s): segment for segment in known_segments}
        front_end = self.encoder.front_end
        healthy_level_db = _compute_level_db(self.references[scorer.machine].spectrum_db, front_end)

        def score_window(window: AudioWindow) -> WindowEvidence:
            segment = segments_by_span_s.pop((window.start_s, window.end_s), None)
            segment = segment or self.encoder.encode_segment(apply_low_pass(window, front_end))
            is_stopped = _compute_level_db(segment.spectrum_db, front_end) < healthy_level_db - _STOPPED_DB
            level = scorer.scale.to_level(scorer.score_segment(segment))
            return WindowEvidence(window.start_s, window.end_s, level, cause="no_machine" if is_stopped else None)

        scanner = WindowScanner(score_window, lambda: healthy_level_db)
        return scanner.scan_blocks(recording.stream_blocks(), self.sample_rate, SEGMENT_S)

    def _compute_distance(self, machine: str, segment: EncodedSegment) -> float:
        return compute_nearest_distance(segment.embedding, self.references[machine].embeddings)


def _format_abnormal_reason(machine: str, *, is_requested: bool) -> str:
    if is_requested:
        return f"It sounds unlike {machine} did when healthy."
    return (
        f"It sounds unlike every healthy machine that this model knows (the nearest is {machine}), "
        "which points to a fault only if it is one of them."
    )


def _has_content_above(machine: Machine, frequency_hz: float, front_end: AtaFrontEnd) -> bool:
    """Return whether the healthy audio of `machine` has content in a mel band that starts above `frequency_hz`."""
    is_above = compute_mel_edges_hz(front_end.n_mels, 0, front_end.high_hz)[:-2] > frequency_hz
    min_level_db = np.median(machine.spectrum_db[~is_above]) - _EMPTY_BAND_DB
    return bool(is_above.any() and np.median(machine.spectrum_db[is_above]) > min_level_db)


def _compute_level_db(spectrum_db: np.ndarray, front_end: AtaFrontEnd) -> float:
    """Return the level in dBFS of a mean log-mel spectrum, to within about 3 dB."""
    edges_hz = compute_mel_edges_hz(front_end.n_mels, 0, front_end.high_hz)
    power = 10 ** (spectrum_db / 10) @ (edges_hz[2:] - edges_hz[:-2]) / (HANN_MEAN_SQUARE * front_end.n_fft**2)
    return float(to_db(power))


def _compute_band_influence(
    encoder: Encoder, scorer: _MachineScorer, segment: AudioWindow, excess_db: np.ndarray
) -> Influence:
    """Rescore each window-sized chunk of `segment` with `excess_db`, shape (mel bands,), removed from one band."""

    def score_samples(samples: np.ndarray) -> float:
        return scorer.score_segment(encoder.encode_segment(replace(segment, samples=samples)))

    front_end = encoder.front_end
    centers_hz = compute_mel_edges_hz(front_end.n_mels, 0, front_end.high_hz)[1:-1]
    mel_indices = np.arange(front_end.n_mels)
    bands = np.array_split(mel_indices, _INFLUENCE_BANDS)
    chunks = np.array_split(segment.samples, max(len(segment.samples) // front_end.window, 1))
    score_drops = np.zeros((len(bands), len(chunks)))
    for chunk_index, chunk in enumerate(chunks):
        original_score = score_samples(chunk)
        spectrum, bins_hz = np.fft.rfft(chunk), np.fft.rfftfreq(len(chunk), 1 / ATA_SAMPLE_RATE)
        for band_index, band in enumerate(bands):
            attenuation_db = np.interp(bins_hz, centers_hz, excess_db * np.isin(mel_indices, band))
            equalized_chunk = np.fft.irfft(spectrum * 10 ** (-attenuation_db / 20), len(chunk)).astype(np.float32)
            score_drops[band_index, chunk_index] = max(original_score - score_samples(equalized_chunk), 0)
    edges_s = np.linspace(segment.start_s, segment.end_s, _STEPS_PER_CHUNK * len(chunks) + 1)
    return Influence(
        np.array([centers_hz[band].mean() for band in bands]),
        (edges_s[:-1] + edges_s[1:]) / 2,
        np.repeat(score_drops / (score_drops.max() or 1.0), _STEPS_PER_CHUNK, axis=1),
    )
