import pytest
from hypothesis import given
from hypothesis import strategies as st

from humscope.core.results import Result, WindowEvidence
from humscope.monitor.alarms import AlarmRule

#: A reading sequence has one of these symbols per reading: the evidence of its one window, if it was scored.
EVIDENCE_BY_SYMBOL = {
    ".": {"level": 0.15},
    "o": {"level": 0.9},
    "x": {"level": 1.2},
    "X": {"level": 10.0},
    "t": {"level": 10.0, "steady_level": 0.15},  # Caused by one transient.
    "q": {"level": 3.0, "is_quiet": True},
    "_": {"level": 3.0, "cause": "no_machine"},
    "u": {"level": 3.0, "cause": "unfamiliar"},
    "?": None,
}


def list_transitions(reading_sequence, *, duration_s=10, must_run=False):
    """Return each transition as "EVENT [KIND] NUMBER", where the first reading has the number 1."""
    rule = AlarmRule(persist_s=40, clear_s=60, must_run=must_run)
    transitions = []
    for number, symbol in enumerate(reading_sequence, start=1):
        fields = EVIDENCE_BY_SYMBOL[symbol]
        evidence = (WindowEvidence(0, duration_s, **fields),) if fields else ()
        result = Result(verdict="cannot_judge", reason="", duration_s=duration_s, evidence=evidence)
        for transition in rule.add_reading(result, 0.02):
            transitions.append(" ".join(filter(None, (*transition, str(number)))))
    return transitions


@pytest.mark.parametrize(
    ("reading_sequence", "expected"),
    [
        ("..XXXX", ["alarm fault 6"]),
        ("X.XX.X", ["alarm fault 6"]),
        ("XXX" + "." * 30, []),
        (("x" + "." * 11) * 30, []),
        # A fault for a third of the time raises one alarm.
        ("XX...." * 10, ["alarm fault 8"]),
        ("x.." * 20, ["alarm fault 19"]),
        ("XXX......" * 10, ["alarm fault 10"]),
        ("XXXX........" * 10, ["alarm fault 4", "clear fault 10", "alarm fault 16"]),
        ("XX___" * 3, ["idle 4", "alarm fault 7", "idle 9", "idle 14"]),
        # Transients count only if they are in most readings.
        ("tt...." * 50, []),
        ("t" * 16, ["alarm fault 16"]),
        # A faint fault, which audio that never exceeds the threshold is not.
        ("xo" * 10, ["alarm fault 5"]),
        ("o" * 100, []),
        ("t" + "o" * 100, []),
        ("XXXX" + "Xoooo" * 20, ["alarm fault 4"]),
        ("XXXX" + "....XX" * 10, ["alarm fault 4"]),
        ("XXXX..X......", ["alarm fault 4", "clear fault 13"]),
        ("XXXX" + "o" * 30, ["alarm fault 4", "clear fault 34"]),
        ("XXXX......XXXX", ["alarm fault 4", "clear fault 10", "alarm fault 14"]),
        ("XXXX" + "?u" * 25, ["alarm fault 4"]),
        ("u" * 50, []),
        ("XXXX_________XXXXXX", ["alarm fault 4", "idle 6"]),
        ("._.__.", ["idle 5"]),
        # A quiet fault, and a long stop whose background resembles the machine now and then.
        (".qqqq", ["alarm fault 5"]),
        ("." + "___q" * 20, ["idle 3"]),
    ],
)
def test_reading_sequence_causes_expected_transitions(reading_sequence, expected):
    assert list_transitions(reading_sequence) == expected


def test_must_run_raises_one_stopped_alarm_instead_of_idle():
    assert list_transitions(".___.______.____..", must_run=True) == ["alarm stopped 9", "clear stopped 18"]


@pytest.mark.parametrize(("duration_s", "expected_number"), [(2, 20), (5, 8), (9.98, 4)])
def test_persistence_counts_seconds_not_readings(duration_s, expected_number):
    assert list_transitions("X" * 30, duration_s=duration_s) == [f"alarm fault {expected_number}"]


@pytest.mark.parametrize(
    ("reading_sequence", "expected"),
    [
        ("uuuuuu..", ["alarm stopped 4", "clear stopped 8"]),
        ("u_u_", ["alarm stopped 4"]),
        ("uXuuuu", ["alarm stopped 6"]),  # One recognized reading can be chance.
        (".." + "u" * 20, []),
        ("?" * 20, []),
    ],
)
def test_unfamiliar_audio_counts_as_a_stop_until_a_required_machine_has_run(reading_sequence, expected):
    assert list_transitions(reading_sequence, must_run=True) == expected


@given(st.lists(st.tuples(st.sampled_from(list(EVIDENCE_BY_SYMBOL)), st.integers(1, 7)), max_size=40), st.booleans())
def test_alarms_and_clears_alternate_and_follow_matching_readings(runs, must_run):
    reading_sequence = "".join(symbol * length for symbol, length in runs)
    transitions = list_transitions(reading_sequence, must_run=must_run)
    for kind, alarm_symbols in (("fault", "Xxtoq"), ("stopped", "_qu")):
        for index, (event, _, number) in enumerate(text.split() for text in transitions if kind in text):
            assert event == ("alarm", "clear")[index % 2]
            assert reading_sequence[int(number) - 1] in (alarm_symbols if event == "alarm" else ".oXxtq")
