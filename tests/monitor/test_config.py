import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

from humscope.core.errors import UsageError
from humscope.monitor.config import MAX_MACHINES, MachineSettings, WatchSettings, redact_address

MACHINE = MachineSettings(source="a.wav")
SECRET = "hunter2"


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "machines: this setting is missing"),
        ('version = 2\n[[machines]]\nsource = "a.wav"', "Upgrade"),
        ('[machines]\nsource = "a.wav"', "start each machine with [[machines]]"),
        ('[[machines]]\nsource = "a.wav"\nmqtt = "mqtt://a:hunter2@127.0.0.1"', "number 1: mqtt: no such setting"),
        ('[[machines]]\nsource = "a.wav"\npersist_s = "hunter2"', "persist_s: Input should be a valid number"),
        ('[[machines]]\nsource = "a.wav"\nclear_s = nan', "clear_s must be"),
        ('[[machines]]\nsource = "${NOT_SET_ANYWHERE}"', "NOT_SET_ANYWHERE is not set"),
        ("[[machines]]\nsource = hunter2", "line 2"),
        ('[[machines]]\nsource = "."\nmodel = "PUMP"\n' * 2, 'machines are called "pump"'),
    ],
)
def test_invalid_settings_file_is_reported_without_secrets(run_cli, pump_directory, tmp_path, text, expected_message):
    (tmp_path / "plant.toml").write_text(text.replace("PUMP", pump_directory.as_posix()))
    status, _, errors = run_cli("watch", tmp_path / "plant.toml")
    assert status == 2
    assert expected_message in errors
    assert SECRET not in errors


@pytest.mark.parametrize(
    ("keywords", "expected_message"),
    [
        ({"source": " "}, "source: must not be empty."),
        ({"persist_s": 0}, "persist_s must be 1 to 86400 seconds; got 0."),
        ({"lost_after_s": 86_401}, "lost_after_s must be 1 to 86400 seconds; got 86401."),
        ({"channel": -1}, "channel must be 0 or more; got -1."),
        ({"name": " "}, "name must be 1 to 100 characters on one line."),
        ({"name": "a" * 101}, "name must be 1 to 100 characters on one line."),
        ({"name": f"{SECRET}\n"}, "name must be 1 to 100 characters on one line."),
        ({"password": SECRET}, "password: no such setting here."),
    ],
)
def test_invalid_machine_keyword_raises_usage_error(keywords, expected_message):
    with pytest.raises(UsageError) as error_info:
        MachineSettings(**{"source": "a.wav"} | keywords)
    assert str(error_info.value) == expected_message
    assert SECRET not in "".join(traceback.format_exception(error_info.value))


@pytest.mark.parametrize(
    ("keywords", "expected_message"),
    [
        ({"machines": ()}, "expected 1 to 64 machines; got 0"),
        ({"machines": (MACHINE,) * (MAX_MACHINES + 1)}, "expected 1 to 64 machines; got 65"),
        ({"discovery_prefix": "house/#"}, "discovery_prefix must be an MQTT topic"),
        ({"sound_budget_mb": float("nan")}, "sound_budget_mb must be 0 or more; got nan"),
    ],
)
def test_invalid_watch_keyword_raises_usage_error(keywords, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        WatchSettings(**{"machines": (MACHINE,)} | keywords)


def test_source_path_may_be_invalid_unicode():
    assert MachineSettings(source="\udcff.wav").source == "\udcff.wav"


def test_overrides_are_validated_and_ignore_none():
    settings = WatchSettings(machines=(MACHINE,), mqtt="mqtt://127.0.0.1")
    expected = WatchSettings(machines=(MACHINE,), mqtt="mqtt://127.0.0.1", sound_budget_mb=0)
    assert settings.apply_overrides(mqtt=None, sound_budget_mb=0) == expected
    with pytest.raises(UsageError, match="sound_budget_mb must be 0 or more; got -1"):
        settings.apply_overrides(sound_budget_mb=-1)


@given(st.text("@/?#:% ", max_size=3), st.sampled_from(["me:{}@cam", "me:{}@cam:554/a", "cam/a?key={}", "cam/{}"]))
def test_redacted_address_contains_no_password(delimiters, template):
    assert "hunter" not in redact_address("rtsp://" + template.format(f"hunter{delimiters}hunter"))
    assert redact_address("rtsp://" + template.format("hunter")).startswith("rtsp://cam")
