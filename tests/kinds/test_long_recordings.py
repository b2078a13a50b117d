"""Brief, recurring and interrupted faults in long recordings, through a profile's `check` and the alarm rule."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import humscope
from helpers.audio import RATE
from humscope.monitor.alarms import AlarmRule
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.simulator import simulate

FAULTS = st.sampled_from(["bearing", "unbalance", "squeal"])
few_examples = settings(max_examples=6)


@pytest.fixture(scope="module")
def profile():
    return humscope.learn([simulate(duration_s=10, rate=RATE, seed=seed) for seed in range(9)], sample_rate=RATE)


@pytest.fixture(scope="module")
def build_audio():
    """Return a function of (state, duration in s) pairs. A state is "healthy", "stop", "zeros" or a fault."""
    arguments_by_state = {"healthy": ("spin",), "stop": ("room",)} | {
        fault: ("spin", fault) for fault in ("bearing", "unbalance", "squeal")
    }
    sources = {
        state: simulate(*arguments, duration_s=60, rate=RATE, seed=20)
        for state, arguments in arguments_by_state.items()
    } | {"zeros": np.zeros(1, np.float32)}
    return lambda *parts: np.concatenate([np.resize(sources[state], round(RATE * span_s)) for state, span_s in parts])


def list_alarm_times_s(model, samples):
    rule = AlarmRule(persist_s=40, clear_s=60, must_run=False)
    return [
        start_s + 10
        for start_s in range(0, len(samples) // RATE, 10)
        for transition in rule.add_reading(
            model.check(samples[start_s * RATE :][: 10 * RATE], RATE), model.false_alarms
        )
        if transition == ("alarm", "fault")
    ]


@few_examples
@given(FAULTS, st.floats(0, 110), st.floats(8, 10))
def test_a_brief_fault_is_abnormal_and_located(profile, build_audio, fault, start_s, fault_s):
    result = profile.check(build_audio(("healthy", start_s), (fault, fault_s), ("healthy", 110 - start_s)), RATE)
    (interval,) = result.abnormal_intervals
    assert (result.verdict, result.analyzed_s) == ("abnormal", pytest.approx(result.duration_s, abs=0.15))
    assert (interval.start_s, interval.end_s) == pytest.approx((start_s, start_s + fault_s), abs=10)


@few_examples
@given(FAULTS, st.floats(20, 40), st.sampled_from(["stop", "zeros"]))
def test_a_fault_just_before_a_stop_is_abnormal(profile, build_audio, fault, start_s, stop):
    result = profile.check(build_audio(("healthy", start_s), (fault, 10), (stop, 30)), RATE)
    assert result.verdict == "abnormal"
    assert sum(omission.duration_s for omission in result.omissions) == pytest.approx(30, abs=3)


@few_examples
@given(FAULTS, st.floats(0, 10), st.sampled_from([10, 20, 30]))
def test_a_fault_for_a_third_of_the_time_raises_one_alarm(profile, build_audio, fault, offset_s, fault_s):
    samples = build_audio(("healthy", offset_s), *[(fault, fault_s), ("healthy", 2 * fault_s)] * (120 // fault_s))
    (time_s,) = list_alarm_times_s(profile, samples)
    assert time_s <= offset_s + 180


@few_examples
@given(FAULTS, st.floats(0, 10))
def test_faulty_runs_between_stops_raise_one_alarm_by_the_third(profile, build_audio, fault, offset_s):
    samples = build_audio(("stop", offset_s), *[(fault, 20), ("stop", 30)] * 4)
    (time_s,) = list_alarm_times_s(profile, samples)
    assert time_s <= offset_s + 130


@few_examples
@given(st.lists(st.tuples(st.floats(12, 30), st.floats(5, 25)), min_size=4, max_size=4), st.floats(0, 4))
def test_a_healthy_machine_that_starts_and_stops_is_normal(profile, build_audio, durations_s, ramp_s):
    speeds = np.linspace(1, 0, round(ramp_s * RATE))
    source = build_audio(("healthy", 5))
    run_down = speeds * np.interp(np.cumsum(speeds), np.arange(len(source)), source) + build_audio(("stop", ramp_s))
    cycles = [
        (run_down[::-1], build_audio(("healthy", run_s)), run_down, build_audio(("stop", stop_s)))
        for run_s, stop_s in durations_s
    ]
    samples = np.concatenate([part for cycle in cycles for part in cycle])
    assert profile.check(samples, RATE).verdict == "normal"
    assert list_alarm_times_s(profile, samples) == []


@few_examples
@given(st.integers(0, 99))
def test_a_loud_sound_each_minute_is_normal_and_listed(profile, build_audio, seed):
    samples, rng = build_audio(("healthy", 240)), np.random.default_rng(seed)
    slam = rng.standard_normal(RATE) * np.exp(-np.linspace(0, 4, RATE))
    slam *= 10**0.5 * samples.std() / slam.std()
    for start_s in 60 * np.arange(4) + rng.uniform(0, 59, 4):
        samples[round(start_s * RATE) :][:RATE] += slam
    result = profile.check(samples / 4, RATE)
    assert (result.verdict, "too brief to count" in result.reason) == ("normal", True)
    assert list_alarm_times_s(profile, samples / 4) == []


@given(st.floats(0, 10), st.floats(0.05, 25), st.sampled_from(["healthy", "bearing"]))
def test_digital_silence_is_no_evidence(profile, build_audio, start_s, gap_s, state):
    samples, index = build_audio((state, 10)), round(start_s * RATE)
    result = profile.check(np.concatenate([samples[:index], build_audio(("zeros", gap_s)), samples[index:]]), RATE)
    assert result.verdict == ("normal" if state == "healthy" else "abnormal")
    assert result.analyzed_s <= 10.001


def test_dropouts_withhold_the_verdict_on_a_valve_instead_of_reversing_it(recordings_directory):
    healthy_paths, faulty_paths = (
        sorted(recordings_directory.glob(f"valve/*_{condition}_*_pat_00.flac")) for condition in ("normal", "anomaly")
    )
    valve, rng = humscope.learn(healthy_paths[:12]), np.random.default_rng(0)

    def check_with_dropouts(paths, count):
        source = np.concatenate([Recording(path, rate=RATE).read() for path in paths])
        for start in rng.integers(len(source) - 10 * RATE, size=count):
            samples = source[start:][: 10 * RATE].copy()
            for start_s in rng.uniform((0, 5), (3, 8)):
                samples[round(start_s * RATE) :][: 2 * RATE] = 0
            yield valve.check(samples, RATE)

    healthy_results = list(check_with_dropouts(healthy_paths[12:], 50))
    assert [result.verdict for result in healthy_results].count("abnormal") <= 1
    assert {result.reason.split()[0] for result in healthy_results if result.cause} == {"Dropouts"}
    assert [result.verdict for result in check_with_dropouts(faulty_paths, 20)].count("normal") <= 1


@pytest.mark.parametrize("ending", ["stop", "zeros"])
def test_a_taught_fault_is_labeled_among_windows_of_several_durations(build_audio, ending):
    clips = [simulate(duration_s=10, rate=RATE, seed=seed) for seed in range(9)]
    taught_profile = humscope.learn(clips, sample_rate=RATE)
    taught_profile.teach("worn", [simulate("spin", "bearing", duration_s=20, rate=RATE, seed=9)], sample_rate=RATE)
    assert taught_profile.check(build_audio(("healthy", 20), ("bearing", 22), (ending, 9)), RATE).label == "worn"


def test_fragments_that_are_too_short_to_score_are_named(profile, build_audio):
    result = profile.check(build_audio(("healthy", 20), *[("zeros", 11), ("bearing", 0.9)] * 6), RATE)
    durations_s = {omission.kind: omission.duration_s for omission in result.omissions}
    assert durations_s == pytest.approx({"silence": 66, "fragments": 5.4}, abs=0.3)


def test_digital_silence_is_not_learned(profile, build_audio):
    clips = [simulate(duration_s=10, rate=RATE, seed=seed) for seed in range(9)]
    for clip in clips:
        clip[4 * RATE : 6 * RATE] = 0
    gapped_profile = humscope.learn(clips, sample_rate=RATE)
    assert gapped_profile.healthy_s == pytest.approx(72, abs=1)
    verdicts = [gapped_profile.check(build_audio((state, 10)), RATE).verdict for state in ("healthy", "bearing")]
    assert verdicts == ["normal", "abnormal"]
