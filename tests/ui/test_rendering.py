from pathlib import Path

import pytest

from humscope.core.console import LogEvent
from humscope.core.errors import Advice, DataError
from humscope.core.paths import get_library_directory
from humscope.storage.history import Feedback
from humscope.ui.rendering import (
    ADVICE_TEXTS,
    UPLOAD_DIRECTORY_VARIABLE,
    format_error,
    format_feedback,
    format_log_event,
    hide_server_directories,
)


def test_every_advice_code_has_a_text_without_commands_or_options():
    assert set(ADVICE_TEXTS) == set(Advice)
    assert [text for text in ADVICE_TEXTS.values() if "humscope" in text or "--" in text] == []


def test_error_and_log_event_show_the_file_name_and_the_ui_advice():
    expected = f"pumps: has no faults. {ADVICE_TEXTS[Advice.LEARN_PROFILE]}"
    assert format_error(DataError("has no faults.", path="/data/pumps", advice=Advice.LEARN_PROFILE)) == expected
    event = LogEvent("error", "has no faults.", "/data/pumps", "LEARN_PROFILE")
    assert format_log_event(event, Path("/data/pumps")) == expected


def test_log_event_names_a_file_from_the_dataset_root():
    event = LogEvent("error", "not audio.", "/data/pumps/faulty/0.wav")
    assert format_log_event(event, Path("/data/pumps")) == "pumps/faulty/0.wav: not audio."


def test_undecodable_file_name_is_escaped():
    assert format_error(DataError("not audio.", path="/data/\udcff.wav")) == r"\udcff.wav: not audio."


def test_upload_library_and_data_directories_are_hidden(tmp_path, monkeypatch):
    monkeypatch.setenv(UPLOAD_DIRECTORY_VARIABLE, str(tmp_path / "uploads"))
    paths = [tmp_path / "uploads/3f2a/a.wav", get_library_directory() / "pump", tmp_path / "unpacked/set/b.wav"]
    text = hide_server_directories(", ".join(map(str, paths)), tmp_path / "unpacked/set")
    assert text == "a.wav, pump, set/b.wav"


@pytest.mark.parametrize(
    ("feedback", "expected"),
    [
        (Feedback(None, 2), "false alarm (revision 2)"),
        (Feedback("false alarm", 2), "the fault “false alarm” (revision 2)"),
        (Feedback("worn bearing", None), "worn bearing"),
    ],
)
def test_feedback_text_distinguishes_a_fault_from_a_false_alarm(feedback, expected):
    assert format_feedback(feedback) == expected
