import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.audio import RATE, encode_audio
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.quality import MAX_CLIPPED_FRACTION
from humscope.preprocessing.simulator import simulate


def is_clipped(source):
    recording = Recording(source, source_rate=RATE)
    recording.read()
    return recording.stats.clipped_fraction > MAX_CLIPPED_FRACTION


@given(st.floats(1.2, 2) | st.floats(2, 100), st.sampled_from([None, "bearing", "unbalance", "squeal", "sinusoid"]))
def test_float_samples_above_full_scale_are_not_clipped(peak, fault):
    if fault == "sinusoid":
        samples = np.sin(0.0391 * np.arange(2 * RATE))
    else:
        samples = simulate("spin", fault, duration_s=2, rate=RATE)
    assert not is_clipped(peak * samples / np.abs(samples).max())


@pytest.mark.parametrize(("container_format", "codec"), [("mp3", "libmp3lame"), ("mp4", "aac"), ("ogg", "libopus")])
@pytest.mark.parametrize("clipped_fraction", [0.15, 0.5])
def test_clipping_is_found_after_a_lossy_codec(tmp_path, container_format, codec, clipped_fraction):
    samples = simulate(duration_s=2, rate=RATE)
    clipped = np.clip(samples / np.quantile(np.abs(samples), 1 - clipped_fraction), -1, 1)
    (path := tmp_path / "clipped").write_bytes(encode_audio(clipped, container_format, codec))
    assert is_clipped(path)
