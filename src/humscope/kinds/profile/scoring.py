"""Scores the windows of a recording against a profile, and explains the verdict on them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from humscope.core.errors import Advice
from humscope.core.formatting import format_hz
from humscope.core.results import Finding, Omission, Result, WindowEvidence
from humscope.kinds.decision import Decision, decide_verdict
from humscope.kinds.evidence import WARNING_LEVEL, ScoreScale
from humscope.kinds.findings.spectrum import Excerpt
from humscope.kinds.profile.baseline import CalibratedBaseline
from humscope.kinds.profile.conditions import (
    Acoustics,
    compensate_acoustics,
    detect_acoustics,
    estimate_speed,
    restore_speed,
)
from humscope.kinds.profile.detector import ProfileDetector, TelephoneBaseline
from humscope.kinds.profile.findings import describe_deviation
from humscope.kinds.profile.metrics import WindowDeviation
from humscope.kinds.profile.outer_scoring import OuterBandScorer
from humscope.kinds.profile.stops import (
    ALWAYS_STOPPED_DB,
    QUIET_AT_FIXED_GAIN_DB,
    QUIET_WITHOUT_HUM_DB,
    has_only_lost_hum,
    is_as_quiet_as_a_stop,
    is_at_stop_level,
    is_like_the_machine,
)
from humscope.kinds.windows import WindowScanner
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.dsp import compute_median
from humscope.preprocessing.profile_features import SAMPLE_RATE, TELEPHONE_BAND_HZ, compute_max_frequency_hz
from humscope.preprocessing.segmentation import AudioWindow

_MIN_BANDWIDTH_HZ = 3000.0  # Below that of telephone audio, which can still be scored.
_MIN_REPORTED_LEVEL_CHANGE_DB = 3.0  # Twice or half the power.
#: Slowing a recording by up to 12.5% empties the top of its band.
_RESTORED_BANDWIDTH_FRACTION = 0.88
# The findings describe at most this many metrics, of those that reach this fraction of the threshold. Heuristic.
_MAX_DESCRIBED_METRICS, _MIN_DESCRIBED_FRACTION = 4, 2 / 3
#: Bounds the work of the findings and the label: the audio on each side of the most abnormal window.
_CONTEXT_S = 25.0
#: Tuned on 2-minute recordings of the valve, the slider, the drone and MIMII. At 1/4, their false alarms double.
_OUTLIER_SPREAD = 1 / 3


@dataclass(frozen=True)
class _Comparison:
    """A window against its baseline, after the `speed` and the `acoustics` that explain part of the difference."""

    baseline: CalibratedBaseline
    deviation: WindowDeviation
    score: float
    speed: float | None = None
    acoustics: Acoustics | None = None


class RecordingScorer:
    """Scores one recording of any length, in constant memory.

    Args:
        fixed_microphone: Whether level and equalization count as evidence too.
        stop_gap_db: As in `Curation`.
    """

    def __init__(
        self, detector: ProfileDetector, recording: Recording, *, fixed_microphone: bool, stop_gap_db: float | None
    ) -> None:
        self._stop_gap_db = stop_gap_db
        self._detector, self._recording, self._fixed_microphone = detector, recording, fixed_microphone
        self._scale = ScoreScale(
            0.0, detector.threshold, false_alarms=detector.false_alarms, digits=3, outlier_spread=_OUTLIER_SPREAD
        )
        self._level_changes_db: dict[tuple[float, float], float] = {}
        self._limits_hz: dict[tuple[float, float], float] = {}
        self._speeds: list[float] = []
        self._acoustics: set[Acoustics] = set()
        self._is_always_like_the_machine, self._has_lost_bass = True, False

    def score_recording(self) -> Result | None:
        """Read all of the recording and return its result, or None if it is too short for one window."""
        outer_bands = OuterBandScorer(self._detector, self._recording)
        scanner = WindowScanner(
            lambda window: outer_bands.add_evidence(self._score_window(window)), lambda: self._detector.min_level_db
        )
        evidence = scanner.scan_blocks(outer_bands.stream_blocks(), SAMPLE_RATE, self._detector.window_s)
        decision = decide_verdict(evidence, self._scale)
        if decision is None:
            return None
        result = decision.result
        running_spans_s = [_get_span_s(window) for window in result.evidence if window.cause != "no_machine"]
        level_changes_db = [self._level_changes_db[span] for span in running_spans_s or self._level_changes_db]
        level_change_db = round(float(compute_median(np.array(level_changes_db))), 1)
        result = replace(result, level_change_db=level_change_db)
        if result.cause == "no_machine":
            return self._explain_stop(replace(result, score=None, threshold=None, timeline=[]), level_change_db)
        limit_hz = min(self._limits_hz[span] for span in running_spans_s)
        if result.cause == "narrow_band":
            reason = (
                f"The recording holds nothing above {format_hz(limit_hz)}; record at a sample rate of 16 kHz or more."
            )
            return Result(verdict="cannot_judge", cause="narrow_band", reason=reason, level_change_db=level_change_db)
        if limit_hz < self._detector.max_frequency_hz:
            band_text = f"from {format_hz(TELEPHONE_BAND_HZ[0])} to" if self._has_lost_bass else "below"
            omission = Omission("band", f"only sound {band_text} {format_hz(limit_hz)} could be compared")
            result = replace(result, omissions=[omission, *result.omissions])
        result = outer_bands.explain_verdict(replace(decision, result=result), self._explain_verdict)
        return result.append_remarks(*self._generate_remarks(level_change_db))

    def _generate_remarks(self, level_change_db: float) -> Iterator[str | tuple[str, ...]]:
        """Yield a clause for each change that the verdict disregards."""
        if self._speeds:
            change = float(np.median(self._speeds)) - 1
            direction = "faster" if change > 0 else "slower"
            yield f"the machine ran {abs(change):.0%} {direction} than when learnt, which is not counted"
        if self._acoustics:
            source = "room or position" if "room" in self._acoustics else "microphone or position"
            yield f"the balance of the sound has changed as with another {source}, which is not counted"
            yield "if neither has changed, ", Advice.FIX_MICROPHONE
        if abs(level_change_db) >= _MIN_REPORTED_LEVEL_CHANGE_DB and not self._fixed_microphone:
            direction = "louder" if level_change_db > 0 else "quieter"
            yield f"it is {abs(level_change_db):.0f} dB {direction} than when learnt, which is not counted"

    def _compare_samples(self, samples: np.ndarray, speed: float | None = None) -> _Comparison:
        max_frequency_hz = compute_max_frequency_hz(self._recording.source_rate)
        if speed:
            samples = restore_speed(samples, speed)
            max_frequency_hz = max_frequency_hz if speed < 1 else _RESTORED_BANDWIDTH_FRACTION * max_frequency_hz
        baseline, deviation = self._detector.compare_window(samples, max_frequency_hz)
        return _Comparison(baseline, deviation, deviation.compute_score(fixed_microphone=self._fixed_microphone), speed)

    def _compensate_conditions(self, window: AudioWindow, comparison: _Comparison) -> _Comparison:
        """Return the lowest-scoring of an abnormal `comparison` and those that allow for a speed or for acoustics."""
        threshold = self._detector.threshold
        if comparison.score > threshold and (speed := estimate_speed(comparison.baseline, comparison.deviation)):
            comparison = min(comparison, self._compare_samples(window.samples, speed), key=attrgetter("score"))
        if comparison.score <= threshold or self._fixed_microphone:
            return comparison
        if acoustics := detect_acoustics(comparison.baseline, comparison.deviation):
            deviation = compensate_acoustics(comparison.baseline, comparison.deviation, acoustics)
            if (score := deviation.compute_score(fixed_microphone=False)) < comparison.score:
                return replace(comparison, deviation=deviation, score=score, acoustics=acoustics)
        return comparison

    def _score_window(self, window: AudioWindow) -> WindowEvidence:
        comparison, span_s = self._compare_samples(window.samples), _get_span_s(window)
        baseline, deviation = comparison.baseline, comparison.deviation
        self._level_changes_db[span_s] = deviation.difference.level_db
        self._limits_hz[span_s] = baseline.max_frequency_hz
        self._has_lost_bass |= isinstance(baseline, TelephoneBaseline)
        level = self._scale.to_level(round(comparison.score, 3))
        evidence = self._assess_stop(WindowEvidence(*span_s, level), baseline, deviation)
        if evidence.cause:
            return evidence
        if baseline.max_frequency_hz < min(_MIN_BANDWIDTH_HZ, self._detector.max_frequency_hz):
            return replace(evidence, cause="narrow_band")
        classifier = self._detector.get_classifier(baseline)
        similarity = classifier.compute_similarity(classifier.compute_change_vector(deviation)) if classifier else 0.0
        if similarity > 1:
            return replace(evidence, level=max(level, similarity))
        if has_only_lost_hum(baseline, deviation, self._detector.threshold):
            if classifier and level > 1 and classifier.predict_fault(classifier.compute_change_vector(deviation)).label:
                return evidence
            self._is_always_like_the_machine = False
            return WindowEvidence(*span_s, level, cause="no_machine")
        # What is not even recognized as the machine in a quiet window is no other view of it.
        compensated = self._compensate_conditions(window, comparison) if evidence.is_recognized else comparison
        if compensated is comparison:
            return evidence
        level = self._scale.to_level(round(compensated.score, 3))
        self._speeds += [compensated.speed] if compensated.speed else []
        if compensated.acoustics and level <= 1:
            self._acoustics.add(compensated.acoustics)
        # What is normal only after a compensation is a warning, and nearer to the threshold the more it has changed.
        return replace(evidence, level=max(level, 1 - (1 - WARNING_LEVEL) / evidence.level))

    def _assess_stop(
        self, evidence: WindowEvidence, baseline: CalibratedBaseline, deviation: WindowDeviation
    ) -> WindowEvidence:
        """Add the cause "no_machine", or the fields from which `StopFilter` decides."""
        if is_at_stop_level(deviation, self._stop_gap_db) and not is_like_the_machine(baseline, deviation):
            self._is_always_like_the_machine = False
            return replace(evidence, cause="no_machine")
        is_abnormal = deviation.compute_score(fixed_microphone=False) > self._detector.threshold
        is_quiet = is_as_quiet_as_a_stop(deviation, is_abnormal=is_abnormal, fixed_microphone=self._fixed_microphone)
        level_dbfs = deviation.features.level_db
        if not is_quiet and not is_abnormal:
            return replace(evidence, level_dbfs=level_dbfs if evidence.level <= 1 else None)
        if not is_quiet and deviation.level_drop_db < QUIET_AT_FIXED_GAIN_DB:
            return evidence
        is_recognized = is_like_the_machine(baseline, deviation)
        self._is_always_like_the_machine &= is_recognized
        if is_quiet and (not is_recognized or deviation.level_drop_db >= ALWAYS_STOPPED_DB):
            return replace(evidence, cause="no_machine")
        return replace(evidence, is_quiet=is_quiet, level_dbfs=level_dbfs, is_recognized=is_recognized)

    def _explain_stop(self, result: Result, level_change_db: float) -> Result:
        if self._is_always_like_the_machine and level_change_db <= -ALWAYS_STOPPED_DB:
            return replace(result, cause="uncertain").replace_reason(
                f"This resembles the machine, but is {-level_change_db:.0f} dB quieter than when learnt, as a similar "
                "one further away would be; check the gain and the sample format, and record from where you did before."
            )
        if level_change_db > -QUIET_WITHOUT_HUM_DB:
            return result.replace_reason("The machine is starting or stopping; record while it runs steadily.")
        return result.replace_reason(
            f"The machine seems to be stopped, as the sound is {-level_change_db:.0f} dB quieter than when learnt; "
            "record while it runs, from where you recorded before."
        )

    def _explain_verdict(self, decision: Decision) -> Result:
        """Add the reason and, for a sustained change, the findings."""
        result = decision.result
        if result.verdict == "normal":
            position = "Near the limit of" if result.severity == "warning" else "Within"
            result = result.replace_reason(f"{position} this machine's healthy range.")
            if result.analyzed_s >= self._detector.window_s / 2:
                return result
            return result.append_remarks(f"so short a clip can hide a fault, so record {self._detector.window_s} s")
        if decision.doubt_reason:
            return result.replace_reason(decision.doubt_reason)
        peak = decision.peak_window
        start_s = max(peak.start_s - _CONTEXT_S, 0)
        samples = self._recording.copy_with_rate(SAMPLE_RATE).read(start_s, peak.end_s + _CONTEXT_S)

        def extract_window(window: WindowEvidence) -> AudioWindow:
            start, stop = (round((time_s - start_s) * SAMPLE_RATE) for time_s in _get_span_s(window))
            return AudioWindow.from_samples(samples[start:stop], SAMPLE_RATE, window.start_s)

        peak_window, context = extract_window(peak), AudioWindow.from_samples(samples, SAMPLE_RATE, start_s)
        comparison = self._compare_samples(peak_window.samples)
        baseline, deviation = comparison.baseline, comparison.deviation
        findings = self._build_findings(decision, baseline, deviation, peak_window if context.has_gaps else context)
        result = replace(result, findings=findings)
        others = [
            extract_window(window)
            for window in decision.windows
            if window is not peak and start_s <= window.start_s and window.end_s <= peak.end_s + _CONTEXT_S
        ]
        return self._classify_fault(result, baseline, deviation, others)

    def _build_findings(
        self, decision: Decision, baseline: CalibratedBaseline, deviation: WindowDeviation, context: AudioWindow
    ) -> list[Finding]:
        deviations = deviation.select_deviations(fixed_microphone=self._fixed_microphone)
        top_metric, *other_metrics = sorted(deviations, key=lambda name: -deviations[name])[:_MAX_DESCRIBED_METRICS]
        min_deviation = _MIN_DESCRIBED_FRACTION * self._detector.threshold
        metrics = [top_metric, *(name for name in other_metrics if deviations[name] > min_deviation)]
        focus_s = _get_span_s(decision.peak_window)
        spans_s = ((interval.start_s, interval.end_s) for interval in decision.result.abnormal_intervals)
        anomaly_span_s = next((span for span in spans_s if span[0] < focus_s[1] and focus_s[0] < span[1]), focus_s)
        excerpt = Excerpt(context.start_s, focus_s, anomaly_span_s)
        return describe_deviation(baseline, deviation, context.samples, excerpt, metrics=metrics)

    def _classify_fault(
        self, result: Result, baseline: CalibratedBaseline, deviation: WindowDeviation, other_windows: list[AudioWindow]
    ) -> Result:
        """Add the reason to an abnormal result and, if faults were taught, the label and the probabilities."""
        finding_text = result.findings[0].text
        classifier = self._detector.get_classifier(baseline)
        reason = f"Unlike this machine's healthy sound: {finding_text}"
        if classifier is None:
            return result.replace_reason(f"{reason}.")
        others = (self._compare_samples(window.samples) for window in other_windows)
        deviations = [deviation, *(other.deviation for other in others if other.baseline is baseline)]
        changes = list(map(classifier.compute_change_vector, deviations))
        prediction = classifier.predict_fault(np.mean(changes, axis=0))
        result = replace(result, label=prediction.label, probabilities=prediction.probabilities)
        if prediction.label:
            return result.replace_reason(f'Sounds like "{prediction.label}": {finding_text}.')
        return result.replace_reason(f"{reason}; it is like no taught fault.")


def _get_span_s(window: AudioWindow | WindowEvidence) -> tuple[float, float]:
    return window.start_s, window.end_s
