"""The out-of-distribution gate that precedes every classifier.

A classifier outputs one of its classes for any input. The gate is a small network that is also trained on background
noise, non-machine audio and healthy audio with additions. A Mahalanobis distance covers audio unlike all of those.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NotRequired, TypedDict

import numpy as np

from humscope.core.errors import Advice
from humscope.core.formatting import format_hz
from humscope.core.results import Cause, Omission, Result, WindowEvidence
from humscope.kinds.base import PositiveFloat, PositiveInt, Probability, reject_unknown_keys
from humscope.kinds.evidence import ScoreScale
from humscope.kinds.network import Network, NetworkRecord
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.mel_features import (
    DESCRIPTOR_SIZE,
    FINE_DESCRIPTOR_SIZE,
    FrontEnd,
    compute_descriptors,
    stream_mel_spectrograms,
)
from humscope.preprocessing.segmentation import LevelMeter

if TYPE_CHECKING:
    import keras

GATE_NETWORK = "gate"

#: The columns of `Gate.compute_outputs`: four class probabilities, the log distance, `compute_max_tone_db` and
#: `compute_ripple_db`.
MACHINE, BACKGROUND, OTHER, ALTERED, DISTANCE, TONE, RIPPLE = range(7)
_CLASS_COUNT = 4

#: The arguments of `Result.replace_reason` for each cause that withholds a classifier's verdict.
REASON_PARTS: dict[Cause, tuple[str, ...]] = {
    "no_machine": ("No machine was heard, only background; record again, closer and while it runs.",),
    "unfamiliar": (
        "This is unlike the machines that the model knows; record again closer or, only if the machine sounds right "
        "today, ",
        Advice.LEARN_UNFAMILIAR,
        ".",
    ),
    "narrow_band": ("The sample rate is too low for this model; record at 16 kHz or more.",),
    "uncertain": (
        "The sound lies between healthy and faulty; record 10 s or more, closer and with less noise around.",
    ),
}

#: A span is a running machine if anything but background has the majority of the probability.
_MIN_ACTIVITY = 0.5
#: A span that is as quiet as a stop needs more. Empirical, on the washers' background clips.
_MIN_QUIET_ACTIVITY = 0.8
#: A fault needs this probability of both a running machine and a fault. On the washers, it withholds four fifths of
#: the abnormal verdicts on an empty room, and a quarter of those on a fault that the room's noise masks at 0 dB.
_MIN_RUNNING_FAULT_PROBABILITY = 0.6
# A span is unfamiliar if one of these classes has the majority of the probability that is not background.
_MAX_OTHER_FRACTION = 0.5
_MAX_ALTERED_FRACTION = 0.5
#: With the bundled gate, its everyday training sounds exceed this, and a washer with an added fault mostly does not.
_MIN_OTHER_SOURCE_FRACTION = 0.9
#: The odds of a fault for usual healthy audio, relative to the threshold's. Measured on the bundled washer model.
_USUAL_ODDS_RATIO = 0.01
#: Of the front end's top frequency. A measured cutoff varies by this much.
_MIN_BANDWIDTH_FRACTION = 0.9
#: The mel band at about 700 Hz. A healthy motor has tones below it.
_FIRST_TONE_BAND = 32
#: The mel bands from about 200 Hz to 1.6 kHz, which resolve the harmonics of a mains buzz.
_RIPPLE_BANDS = slice(8, 64)


class FrontEndRecord(TypedDict):
    """The stored fields of a `FrontEnd`."""

    sample_rate: PositiveInt
    n_fft: PositiveInt
    hop_length: PositiveInt
    n_mels: PositiveInt
    top_hz: PositiveFloat
    window_frames: PositiveInt


class GateCalibration(TypedDict):
    """The front end and the limits of a gate. The optional limits come from healthy clips."""

    front_end: FrontEndRecord
    max_distance: float
    max_tone_db: NotRequired[float]
    max_ripple_db: NotRequired[float]


class GateRecord(GateCalibration, NetworkRecord):
    """The "gate" entry of label_meta.json."""


class ThresholdsRecord(TypedDict):
    """The limits on a classifier's fault probability. A score between them is uncertain."""

    normal_below: Probability
    abnormal_above: Probability


class Gate:
    """Decides whether audio comes from a machine that the classifier was trained on."""

    def __init__(self, directory: Path, record: GateRecord) -> None:
        reject_unknown_keys(directory, "$.gate.front_end", record["front_end"], FrontEndRecord)
        self.front_end = FrontEnd(**record["front_end"])
        self.network = Network(directory, GATE_NETWORK, record, build_gate_network)
        self._max_distance = record["max_distance"]
        self._max_tone_db = record.get("max_tone_db", math.inf)
        self._max_ripple_db = record.get("max_ripple_db", math.inf)

    def compute_outputs(self, descriptors: np.ndarray) -> np.ndarray:
        """Return the columns `MACHINE` to `RIPPLE` for `descriptors` of shape (windows, DESCRIPTOR_SIZE)."""
        statistics_db = compute_max_tone_db(descriptors), compute_ripple_db(descriptors)
        return np.column_stack([*self.network.run(descriptors), *statistics_db])

    def find_span_cause(self, outputs: np.ndarray, *, is_normal: bool) -> Cause | None:
        """Return the cause for withholding the classifier's verdict on one span, or None if the span passes.

        Args:
            outputs: The span's rows of `compute_outputs`, shape (windows, 7).
            is_normal: Whether the classifier predicts normal. Only then does an added component reject the span.
        """
        probabilities = outputs[:, :_CLASS_COUNT].mean(axis=0)
        activity = 1 - probabilities[BACKGROUND]
        if activity < _MIN_ACTIVITY:
            return "no_machine"
        is_other = probabilities[OTHER] > _MAX_OTHER_FRACTION * activity
        if is_other or np.median(outputs[:, DISTANCE]) > self._max_distance:
            return "unfamiliar"
        is_altered = probabilities[ALTERED] > _MAX_ALTERED_FRACTION * activity
        has_new_tone = np.median(outputs[:, TONE]) > self._max_tone_db
        has_new_buzz = np.median(outputs[:, RIPPLE]) > self._max_ripple_db
        return "unfamiliar" if is_normal and (is_altered or has_new_tone or has_new_buzz) else None

    def lacks_band(self, recording: Recording) -> bool:
        """Return whether a sample rate or a codec has emptied the top bands of the audio that was last read."""
        return recording.bandwidth_hz < _MIN_BANDWIDTH_FRACTION * self.front_end.top_hz

    def account_for_bandwidth(self, result: Result, recording: Recording, *, is_extrapolated: bool = False) -> Result:
        """Name an empty band: as an omission and, unless it `is_extrapolated`, as the cause of unfamiliar audio.

        The verdict stands if the gate accepts the audio, because the model may have been trained on such audio.
        """
        if not self.lacks_band(recording):
            return result
        omission = Omission("band", f"the recording holds nothing above {format_hz(recording.bandwidth_hz)}")
        cause = "narrow_band" if result.cause == "unfamiliar" and not is_extrapolated else result.cause
        return replace(result, cause=cause, omissions=[omission, *result.omissions])

    def score_recording(self, recording: Recording) -> tuple[np.ndarray, np.ndarray]:
        """Score `recording`, whose rate must be that of the gate's front end and may differ from the classifier's.

        Returns:
            The center of each window in seconds, shape (windows,), and its row of `compute_outputs`.
        """
        centers_s, outputs = [np.empty(0)], [np.empty((0, RIPPLE + 1))]
        for times_s, spectrograms in stream_mel_spectrograms(recording.stream_blocks(), self.front_end):
            centers_s.append(times_s.mean(axis=1))
            outputs.append(self.compute_outputs(compute_descriptors(spectrograms)))
        return np.concatenate(centers_s), np.concatenate(outputs)


class GatedScale:
    """Combines a classifier's fault probability with its gate."""

    def __init__(self, gate: Gate, thresholds: ThresholdsRecord) -> None:
        self._gate, self._normal_below = gate, thresholds["normal_below"]
        threshold = float(thresholds["abnormal_above"])
        odds = threshold / max(1 - threshold, _USUAL_ODDS_RATIO) * _USUAL_ODDS_RATIO
        self.scale = ScoreScale(odds / (1 + odds), threshold, "logit")

    def build_evidence(
        self, span_s: tuple[float, float], score: float, gate_outputs: np.ndarray, meter: LevelMeter
    ) -> WindowEvidence:
        """Return the evidence of one span.

        Args:
            span_s: Its start and end.
            score: The classifier's fault probability.
            gate_outputs: Its rows of `Gate.compute_outputs`.
            meter: Has measured the recording up to the span's end.
        """
        cause = self._gate.find_span_cause(gate_outputs, is_normal=score <= self.scale.threshold)
        activity = float(1 - gate_outputs[:, BACKGROUND].mean())
        threshold = self.scale.threshold
        is_fault = score > threshold and score * activity >= min(_MIN_RUNNING_FAULT_PROBABILITY, threshold)
        if cause is None and score >= self._normal_below and not is_fault:
            cause = "uncertain"
        return WindowEvidence(
            *span_s,
            self.scale.to_level(score),
            cause=cause,
            level_dbfs=meter.compute_low_level_db(*span_s),
            is_recognized=activity >= _MIN_QUIET_ACTIVITY,
        )


def is_other_source(outputs: np.ndarray) -> bool:
    """Return whether rows of `Gate.compute_outputs`, shape (windows, 7), are plainly of another type of source."""
    return bool(outputs[:, OTHER].mean() > _MIN_OTHER_SOURCE_FRACTION * (1 - outputs[:, BACKGROUND].mean()))


def compute_max_tone_db(descriptors: np.ndarray) -> np.ndarray:
    """Return the prominence of each window's strongest tone. The network sees no single band, and can miss a squeal.

    Args:
        descriptors: Shape (windows, DESCRIPTOR_SIZE).

    Returns:
        Shape (windows,), in dB above the neighboring bands.
    """
    return descriptors[:, _FIRST_TONE_BAND:FINE_DESCRIPTOR_SIZE].max(axis=1)


def compute_ripple_db(descriptors: np.ndarray) -> np.ndarray:
    """Return the mean step between adjacent bands, shape (windows,). A buzz raises it with many tones, none strong."""
    return np.abs(np.diff(descriptors[:, _RIPPLE_BANDS])).mean(axis=1)


def build_gate_network() -> "keras.Model":
    """Return the gate's Keras model, untrained."""
    from humscope.models.backbones import build_gate

    return build_gate(_CLASS_COUNT, descriptor_count=DESCRIPTOR_SIZE, fine_descriptor_count=FINE_DESCRIPTOR_SIZE)
