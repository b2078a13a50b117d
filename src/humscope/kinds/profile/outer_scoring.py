"""Adds the outer bands of one recording to a profile's evidence, reason, findings and omissions."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from humscope.core.formatting import format_hz, format_time_range
from humscope.core.results import Finding, Omission, Result, WindowEvidence
from humscope.kinds.decision import Decision
from humscope.kinds.evidence import WARNING_LEVEL
from humscope.kinds.findings.search import append_excess, round_finding
from humscope.kinds.profile.detector import ProfileDetector
from humscope.kinds.profile.outer_bands import OuterBaseline, OuterSound
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.profile_features import MIN_FREQUENCY_HZ
from humscope.preprocessing.wideband import WidebandMeter

_MAX_FINDING_COUNT = 3
#: Two windows have the same sound if their frequencies and times are this close.
_FREQUENCY_TOLERANCE_RATIO, _MAX_PAUSE_S = 1.05, 1.0


class OuterBandScorer:
    """Scores the outer bands of the windows that are cut from `stream_blocks`."""

    def __init__(self, detector: ProfileDetector, recording: Recording) -> None:
        self._baseline = OuterBaseline(detector.segments, detector.max_frequency_hz)
        self._recording, self._meter = recording, WidebandMeter()
        self._sounds: dict[tuple[float, float], list[OuterSound]] = {}
        self._is_inner_normal: dict[tuple[float, float], bool] = {}
        self._has_unlearned_sound = False

    def stream_blocks(self) -> Iterator[np.ndarray]:
        """Yield the blocks of the recording, and measure each one at the source's sample rate."""
        return self._recording.stream_blocks(self._meter.add_block)

    def add_evidence(self, evidence: WindowEvidence) -> WindowEvidence:
        """Return the `evidence` of a window's inner band, combined with that of its outer bands."""
        span_s = evidence.start_s, evidence.end_s
        if evidence.cause == "no_machine" or not (spectrogram := self._meter.get_spectrogram(*span_s)):
            return evidence
        self._has_unlearned_sound |= self._baseline.has_unlearned_sound(spectrogram)
        sounds = self._baseline.find_sounds(spectrogram)
        if strong_sounds := [sound for sound in sounds if sound.level > 1][:_MAX_FINDING_COUNT]:
            self._sounds[span_s] = strong_sounds
            self._is_inner_normal[span_s] = evidence.level <= 1 and not evidence.cause
        # A level far below the threshold would only hide the differences between the inner levels of healthy windows.
        levels = [sound.level for sound in sounds if sound.is_conclusive and sound.level > WARNING_LEVEL]
        evidence = replace(evidence, level=max([evidence.level, *levels]))
        if strong_sounds and evidence.level <= 1 and not evidence.cause:
            return replace(evidence, cause="uncertain")
        return evidence

    def explain_verdict(self, decision: Decision, explain_inner_band: Callable[[Decision], Result]) -> Result:
        """Return the result with its reason. `explain_inner_band` gives that, unless the outer bands alone decided."""
        span_s = decision.peak_window.start_s, decision.peak_window.end_s
        sounds = [] if decision.result.verdict == "normal" else self._sounds.get(span_s, [])
        findings = [self._build_finding(sound) for sound in sounds if sound.is_conclusive]
        if not sounds or not self._is_inner_normal[span_s]:
            result = explain_inner_band(decision).append_remarks(*(finding.text for finding in findings[:1]))
        elif findings:
            result = decision.result.replace_reason(f"Unlike this machine's healthy sound: {findings[0].text}.")
        elif sounds[0].low_hz < MIN_FREQUENCY_HZ:
            result = decision.result.replace_reason(
                "A strong rumble may come from wind, handling or the machine; shield the microphone, put it down, and "
                "record again."
            )
        else:
            result = decision.result.replace_reason(
                f"There is strong sound above {format_hz(self._baseline.learned_hz)}, where the healthy recordings "
                "end; listen to it, and if it is healthy, learn from recordings of this sample rate and format."
            )
        omissions = [*result.omissions, *self._list_omissions()]
        return replace(result, findings=[*result.findings, *findings], omissions=omissions)

    def _list_omissions(self) -> list[Omission]:
        if sounds := [sound for sounds in self._sounds.values() for sound in sounds if not sound.is_conclusive]:
            sound = max(sounds, key=lambda sound: sound.power_db)
            size_text = f"{sound.power_db:.0f} dB louder than" if sound.power_db >= 1 else "about as loud as"
            time_range = format_time_range(*self._find_span_s(sound))
            text = f"the {sound.format_subject()}, {size_text} the machine {time_range}, could not be compared"
            return [Omission("band", text)]
        if self._has_unlearned_sound:
            return [Omission("band", f"the sound above {format_hz(self._baseline.learned_hz)} was not learnt")]
        return []

    def _build_finding(self, sound: OuterSound) -> Finding:
        span_s = self._find_span_s(sound)
        subject = f"new {sound.format_subject()}" if sound.kind == "tone" else sound.format_subject()
        return append_excess(
            round_finding(Finding(sound.kind, sound.low_hz, sound.high_hz, sound.excess_db, *span_s, subject))
        )

    def _find_span_s(self, sound: OuterSound) -> tuple[float, float]:
        """Return the interval through which `sound` continues in the other windows."""
        spans_s = sorted(
            (other.start_s, other.end_s)
            for sounds in self._sounds.values()
            for other in sounds
            if max(other.low_hz, sound.low_hz) <= _FREQUENCY_TOLERANCE_RATIO * min(other.high_hz, sound.high_hz)
        )
        start_s, end_s = spans_s[0]
        for other_start_s, other_end_s in spans_s:
            if other_start_s > end_s + _MAX_PAUSE_S:
                if end_s >= sound.end_s:
                    break
                start_s = other_start_s
            end_s = max(end_s, other_end_s)
        return start_s, end_s
