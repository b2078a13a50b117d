import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from humscope.preprocessing.audio import Recording
from humscope.preprocessing.augmentation import apply_codec
from humscope.preprocessing.mel_features import FrontEnd, stream_mel_spectrograms
from humscope.preprocessing.quality import find_quality_problem, is_audible
from humscope.preprocessing.simulator import RATE, simulate

MACHINE = np.tile(simulate(duration_s=5), 5)


def quantize(samples, bits):
    return np.round(samples * 2 ** (bits - 1)) / 2 ** (bits - 1)


def generate_dither(length):
    return quantize(np.random.default_rng(0).triangular(-1, 0, 1, length) / 2**15, 16)


def get_cause(recording):
    problem = find_quality_problem(recording.stats, min_duration_s=1)
    return problem and problem[0]


@given(
    start_s=st.floats(0, 19.9),
    duration_s=st.floats(0.025, 5),
    rate=st.sampled_from([RATE, 16_000, 48_000]),
    dc_offset=st.sampled_from([0, 0.2]),
    gain=st.sampled_from([1, 1e-4]),
    held_value=st.sampled_from([0, 0.1]),
)
def test_a_dropout_is_exactly_zero_and_does_not_affect_the_rest(start_s, duration_s, rate, dc_offset, gain, held_value):
    samples, end_s = gain * (MACHINE + dc_offset), start_s + duration_s
    samples[int(start_s * RATE) : int(end_s * RATE) + 1] = gain * held_value
    recording = Recording(samples, rate=rate, source_rate=RATE)
    output = recording.read()
    assert len(output) == 25 * rate
    assert not output[int(start_s * rate) + 1 : int(end_s * rate)].any()
    assert abs(output.mean()) < gain * 1e-4
    assert recording.stats.silence_s == pytest.approx(duration_s, abs=0.001)
    assert recording.stats.level_dbfs == pytest.approx(20 * np.log10(gain * MACHINE.std()), abs=0.1)


@pytest.mark.parametrize("gap_s", [0.5, 3, 15])
def test_dither_is_reported_as_silence(gap_s):
    samples = np.concatenate([MACHINE[: 4 * RATE], generate_dither(int(gap_s * RATE)), MACHINE[: 3 * RATE]])
    recording = Recording(samples, source_rate=RATE)
    recording.read()
    [omission] = recording.omissions
    assert (omission.kind, omission.duration_s) == ("silence", pytest.approx(gap_s, abs=0.02))
    assert omission.text == f"{gap_s} s of digital silence was left out"


@pytest.mark.parametrize("codec", ["mp3", "aac", "opus"])
def test_a_dropout_is_found_after_a_lossy_codec(codec):
    samples = np.concatenate([MACHINE[: 2 * RATE], np.zeros(RATE), MACHINE[: 2 * RATE]])
    recording = Recording(apply_codec(samples, RATE, codec=codec), source_rate=RATE)
    assert not recording.read(2.15, 2.9).any()


@pytest.mark.parametrize("is_gated", [True, False], ids=["gated", "8-bit"])
def test_pauses_between_clicks_are_not_silence(is_gated):
    times_s = np.arange(10 * RATE) / RATE % 0.8
    envelope = 0.2 * np.exp(-times_s / 0.03) + 0.0008
    samples = envelope * np.random.default_rng(0).standard_normal(len(envelope))
    recording = Recording(samples * (times_s < 0.1) if is_gated else quantize(samples, 8), source_rate=RATE)
    recording.read()
    assert (recording.omissions, recording.stats.silence_s) == ([], 0)


@given(level_dbfs=st.floats(-115, -75), bits=st.sampled_from([24, 32]))
def test_a_quiet_machine_with_all_its_bits_reaches_the_models(level_dbfs, bits):
    machine = MACHINE[: 5 * RATE]
    recording = Recording(quantize(machine / machine.std() * 10 ** (level_dbfs / 20), bits), source_rate=RATE)
    samples = recording.read()
    assert (get_cause(recording), recording.omissions, is_audible(samples)) == (None, [], True)
    [(bounds_s, _), *_], [(expected_bounds_s, _), *_] = (
        stream_mel_spectrograms([block], FrontEnd()) for block in (samples, machine)
    )
    np.testing.assert_array_equal(bounds_s, expected_bounds_s)


@given(level_dbfs=st.floats(-130, -83), bits=st.sampled_from([16, 24, 32]), dc_offset=st.sampled_from([0, 0.01]))
def test_converter_noise_is_silent(level_dbfs, bits, dc_offset):
    noise = 10 ** (level_dbfs / 20) * np.random.default_rng(0).standard_normal(3 * RATE)
    recording = Recording(quantize(noise + dc_offset, bits), source_rate=RATE)
    assert not recording.read().any()
    assert get_cause(recording) == "silent"


@pytest.mark.parametrize("rms_steps", [2.6, 2.8, 3, 3.2, 3.4, 4, 4.5, 5, 5.5, 6])
@pytest.mark.parametrize("rate", [8_000, 16_000, 48_000])
def test_stationary_noise_near_the_quiet_limit_is_all_silence_or_all_sound(rms_steps, rate):
    noise = np.round(rms_steps * np.random.default_rng(0).standard_normal(20 * rate)).astype(np.int16)
    recording = Recording(noise, source_rate=rate)
    recording.read()
    assert recording.stats.silence_s == pytest.approx(20 if rms_steps < 3.3 else 0)
