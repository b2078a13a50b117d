"""The spectrum of a recording's most abnormal window within the healthy range, over the whole learned band."""

from humscope.core.results import HealthyRange, Result, WindowEvidence
from humscope.kinds.decision import decide_verdict
from humscope.kinds.evidence import ScoreScale
from humscope.kinds.profile.detector import ProfileDetector
from humscope.kinds.profile.findings import build_healthy_range
from humscope.kinds.profile.outer_bands import OuterBaseline
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.profile_features import SAMPLE_RATE, compute_max_frequency_hz
from humscope.preprocessing.segmentation import AudioWindow
from humscope.preprocessing.wideband import PASSBAND_FRACTION, WidebandMeter

#: The range extends this far beyond the highest finding.
_MARGIN_RATIO = 1.1


def compute_healthy_range(detector: ProfileDetector, recording: Recording, result: Result) -> HealthyRange:
    """Return the range for the window that the findings of `result` describe, or else for the highest-scoring one.

    Args:
        recording: The recording of `result`, after a complete read.
    """
    window, meter = _select_window(detector, result), WidebandMeter()
    samples = recording.copy_with_rate(SAMPLE_RATE).read(window.start_s, window.end_s, meter.add_block)
    samples = AudioWindow.from_samples(samples, SAMPLE_RATE).samples
    inner = build_healthy_range(*detector.compare_window(samples, compute_max_frequency_hz(recording.source_rate)))
    if not (spectrogram := meter.get_spectrogram(window.start_s, window.end_s)):
        return inner
    # A tone can lie above the cutoff of the rest of the sound.
    max_frequency_hz = max(
        [PASSBAND_FRACTION * recording.bandwidth_hz, *(_MARGIN_RATIO * finding.high_hz for finding in result.findings)]
    )
    return OuterBaseline(detector.segments, detector.max_frequency_hz).extend_range(
        inner, spectrogram, max_frequency_hz
    )


def _select_window(detector: ProfileDetector, result: Result) -> WindowEvidence:
    scale = ScoreScale(0.0, detector.threshold, false_alarms=detector.false_alarms)
    if result.findings and (decision := decide_verdict(result.evidence, scale)):
        return decision.peak_window
    worst = max(result.timeline, key=lambda window: window.score)
    return WindowEvidence(worst.start_s, worst.end_s)
