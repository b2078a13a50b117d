"""Synthetic results and explanations for the tests of reports."""

import numpy as np

from humscope.core.results import Explanation, Finding, ModelRef, Result, WindowScore

MODEL = ModelRef("pump", "abc", 2)
TONE = Finding("tone", low_hz=1900, high_hz=2100, size_db=14, start_s=10, end_s=15, text="new tone at 2 kHz")
BANDS_HZ = np.linspace(25, 7975, 160)
THRESHOLD = 3
WINDOW_S = 5
_STEP_COUNT = 50


def build_result(verdict="abnormal", scores=(1, 1, 7, 1), **fields):
    """Return a `Result` with one window per score, and an interval for each that exceeds the threshold.

    `fields` replace the defaults.
    """
    timeline = [WindowScore(WINDOW_S * index, WINDOW_S * (index + 1), score) for index, score in enumerate(scores)]
    duration_s = float(WINDOW_S * len(scores))
    defaults = {"file": "a.wav", "duration_s": duration_s, "level_dbfs": -30, "model": MODEL, "reason": "A reason."}
    defaults["abnormal_intervals"] = [window for window in timeline if window.score > THRESHOLD]
    return Result(verdict=verdict, score=max(scores), threshold=THRESHOLD, timeline=timeline, **defaults | fields)


def build_explanation(result, **fields):
    """Return an `Explanation` of `result` whose spectrogram is noise."""
    spectrogram_db = np.random.default_rng(0).normal(-40, 5, (len(BANDS_HZ), _STEP_COUNT))
    times_s = np.linspace(0, result.duration_s, _STEP_COUNT)
    return Explanation(result, BANDS_HZ, times_s, spectrogram_db, spectrogram_db.mean(axis=1), **fields)
