import numpy as np

from helpers.audio import write_states
from humscope.api.excerpts import read_spans
from humscope.preprocessing.audio import Recording


def test_spans_in_any_order_equal_separate_reads(tmp_path):
    recording = Recording(write_states(tmp_path / "long.wav", *["ok"] * 5), rate=22_050)
    spans_s = [(45.0, 60.0), (0.0, 1.5), (15.25, 42.0), (19.0, 21.0), (70.0, 80.0)]
    for samples, span_s in zip(read_spans(recording, spans_s), spans_s, strict=True):
        np.testing.assert_array_equal(samples, recording.read(*span_s))
