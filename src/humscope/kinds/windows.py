"""Scores the windows of a recording, and scores a suspicious one again without a stop, a transient or a dropout."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from humscope.core.results import WindowEvidence
from humscope.preprocessing.segmentation import AudioWindow, remove_transients, split_at_stops, stream_audio_windows

MIN_WINDOW_S = 1.0
#: If the higher level of two neighbors is in this range, their alignment may hide an event of about one window.
_UNDECIDED_LEVELS = (0.5, 2.0)
#: Dropouts that remove this fraction of a window can remove most of a valve's clicks, which no contiguous audio lacks.
_MIN_DROPOUT_FRACTION = 0.1


@dataclass(frozen=True)
class WindowScanner:
    """Applies a model to the windows of a stream.

    Attributes:
        score_window: The model's evidence for one window of at least `MIN_WINDOW_S`.
        get_min_level_db: Returns the lowest level of the healthy machine. Without it, no window is split at a stop.
    """

    score_window: Callable[[AudioWindow], WindowEvidence]
    get_min_level_db: Callable[[], float] | None = None

    def scan_blocks(self, blocks: Iterable[np.ndarray], rate: int, window_s: float) -> Iterator[WindowEvidence]:
        """Yield the evidence of half-overlapping windows, and of one more between two that leave a doubt.

        Args:
            blocks: Consecutive arrays of shape (samples,).
            rate: The sample rate in Hz.
            window_s: The duration of a window.
        """
        skipped_window: AudioWindow | None = None
        previous_level = 0.0
        for index, window in enumerate(stream_audio_windows(blocks, rate, window_s=window_s, hops_per_window=4)):
            if index % 2:
                skipped_window = window
                continue
            evidence = self.scan_window(window)
            level = max((part.sustained_level for part in evidence), default=0.0)
            low_level, high_level = sorted((previous_level, level))
            is_undecided = low_level <= 1 and _UNDECIDED_LEVELS[0] < high_level < _UNDECIDED_LEVELS[1]
            # After a long digital silence, the skipped window holds the end of the audio before it.
            if skipped_window and (is_undecided or skipped_window.end_s <= window.start_s):
                yield from self.scan_window(skipped_window)
            yield from evidence
            skipped_window, previous_level = None, level
        if skipped_window:
            yield from self.scan_window(skipped_window)

    def scan_window(self, window: AudioWindow) -> list[WindowEvidence]:
        """Return the evidence of `window`, or of its parts if the machine starts or stops within it."""
        if window.duration_s < MIN_WINDOW_S:
            return []
        evidence = replace(self.score_window(window), has_gaps=window.has_gaps)
        if evidence.level <= 1 and evidence.cause is None:
            return [evidence]
        parts = split_at_stops(window, self.get_min_level_db()) if self.get_min_level_db else []
        return [
            replace(self._discount_transients(part, self.score_window(part)), is_partial=True)
            if is_steady
            else WindowEvidence(part.start_s, part.end_s, cause="no_machine", is_partial=True)
            for part, is_steady in parts
        ] or [self._discount_dropouts(window, self._discount_transients(window, evidence))]

    def _discount_dropouts(self, window: AudioWindow, evidence: WindowEvidence) -> WindowEvidence:
        """Add the cause "uncertain" if the audio between dropouts is abnormal only when it is joined."""
        is_mostly_complete = window.duration_s > (1 - _MIN_DROPOUT_FRACTION) * (window.end_s - window.start_s)
        fragments = [fragment for fragment in window.fragments if fragment.duration_s >= MIN_WINDOW_S]
        if evidence.cause or evidence.sustained_level <= 1 or is_mostly_complete or not fragments:
            return evidence
        is_confirmed = any(self.score_window(fragment).level > 1 for fragment in fragments)
        return evidence if is_confirmed else replace(evidence, cause="uncertain")

    def _discount_transients(self, window: AudioWindow, evidence: WindowEvidence) -> WindowEvidence:
        if evidence.level <= 1 or evidence.cause == "no_machine" or not (remainder := remove_transients(window)):
            return evidence
        steady_evidence = self.score_window(remainder)
        if steady_evidence.cause == "no_machine":  # A door slams while the machine is off.
            return steady_evidence
        return replace(
            steady_evidence, level=evidence.level, steady_level=steady_evidence.level, has_gaps=evidence.has_gaps
        )
