"""Reading of several spans of a recording, for playback and feedback."""

from collections.abc import Sequence

import numpy as np

from humscope.preprocessing.audio import Recording


def read_spans(recording: Recording, spans_s: Sequence[tuple[float, float]]) -> list[np.ndarray]:
    """Return the samples of each (start_s, end_s) at `recording.rate`. The source is decoded once, up to the last end.

    Raises:
        AudioError: If the source cannot be decoded.
    """
    excerpts, offset = [np.empty(0, np.float32) for _ in spans_s], 0
    for block in recording.stream_blocks():
        bounds = np.maximum(np.round(np.multiply(spans_s, recording.rate)).astype(int) - offset, 0)
        excerpts = [np.append(excerpt, block[slice(*pair)]) for excerpt, pair in zip(excerpts, bounds, strict=True)]
        if bounds.max(initial=0) <= len(block):
            break
        offset += len(block)
    return excerpts
