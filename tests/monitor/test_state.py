from humscope.core.results import Result, WindowEvidence
from humscope.monitor.config import MachineSettings
from humscope.monitor.state import StateTracker


def list_alarm_payloads(readings):
    """Each reading is (verdict, reason, level)."""
    tracker = StateTracker(MachineSettings(source="mic", persist_s=20))
    results = (
        Result(verdict=verdict, reason=reason, score=level, duration_s=10, evidence=(WindowEvidence(0, 10, level),))
        for verdict, reason, level in readings
    )
    return [
        event.payload
        for result in results
        for event in tracker.add_reading(result, file=None, source_name="mic", false_alarms=0.02)
        if event.event_type == "alarm"
    ]


def test_an_alarm_describes_only_the_readings_that_raised_it():
    readings = [("abnormal", "earlier", 9), *[("normal", "", 0)] * 20, *[("abnormal", "current", 2)] * 2]
    assert [payload["reason"] for payload in list_alarm_payloads(readings)] == ["current"]


def test_an_alarm_from_readings_without_a_verdict_is_abnormal():
    (payload,) = list_alarm_payloads([("cannot_judge", "unfamiliar", 2)] * 2)
    assert (payload["verdict"], payload["severity"], payload["cause"]) == ("abnormal", "alarm", None)
