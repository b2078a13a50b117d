"""Simulated machine audio for tests."""

import io
from pathlib import Path

import av
import numpy as np

from humscope.preprocessing.simulator import simulate
from humscope.preprocessing.writing import write_wav

RATE = 16_000
_SEGMENT_S = 10
_SIMULATOR_ARGUMENTS = {"ok": ("spin",), "fault": ("spin", "squeal"), "room": ("room",)}


def simulate_states(*states, seed=100):
    """Return 10 s of audio for each of `states`: "ok", "fault", "room" or "silence"."""
    segments = [
        np.zeros(_SEGMENT_S * RATE, np.float32)
        if state == "silence"
        else simulate(*_SIMULATOR_ARGUMENTS[state], duration_s=_SEGMENT_S, rate=RATE, seed=seed + index)
        for index, state in enumerate(states)
    ]
    return np.concatenate(segments)


def write_states(path, *states, seed=100):
    """Write `simulate_states(*states)` to the WAV file `path`, and return the path."""
    return write_wav(Path(path), simulate_states(*states, seed=seed), RATE)


def encode_audio(samples, container_format, *codecs, rate=RATE, layout="mono", options=None, default_track=None):
    """Return a file with one track for each of `codecs`. Track i holds `samples`, of rate `RATE`, divided by i + 1."""
    with av.open(encoded := io.BytesIO(), "w", format=container_format, options=options or {}) as container:
        streams = [container.add_stream(codec, rate, layout=layout) for codec in codecs]
        if default_track is not None:
            streams[default_track].disposition = av.stream.Disposition.default
        for index, stream in enumerate(streams):
            frame = av.AudioFrame.from_ndarray(np.float32(samples / (index + 1))[np.newaxis], "flt", "mono")
            frame.sample_rate, frame.pts = RATE, 0
            container.mux([*stream.encode(frame), *stream.encode(None)])
    return encoded.getvalue()
