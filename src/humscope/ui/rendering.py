"""The web UI's output: the wording of advice, errors and feedback, the macros in ui/templates, and embedded audio."""

import base64
import os
import re
import tempfile
from datetime import datetime
from functools import cache
from pathlib import Path

import jinja2
import numpy as np

from humscope.api.feedback import is_false_alarm
from humscope.core.console import LogEvent
from humscope.core.errors import Advice, HumscopeError, format_message
from humscope.core.filesystem import StrPath
from humscope.core.formatting import format_local_time
from humscope.core.paths import get_library_directory
from humscope.preprocessing.writing import write_wav
from humscope.report.html import get_environment
from humscope.report.summary import HEADLINES, MAX_PLAYBACK_S
from humscope.storage.history import Feedback

#: Gradio stores each upload in a subdirectory of the directory that this variable names.
UPLOAD_DIRECTORY_VARIABLE = "GRADIO_TEMP_DIR"
#: These name the UI's controls where the values of `Advice` name commands and options.
ADVICE_TEXTS: dict[Advice, str] = {
    Advice.LEARN_PROFILE: "For healthy audio of one machine, learn it under Machines.",
    Advice.ADD_HEALTHY: "To add healthy audio, press “Add as healthy”.",
    Advice.ASSIGN_ROLES: "Set a role under “Say which classes are healthy”.",
    Advice.REDUCE_TRAINING: "A GPU or fewer epochs would be quicker.",
    Advice.LEARN_UNFAMILIAR: "learn it under Machines",
    Advice.FIX_MICROPHONE: "tick “Same microphone, same spot” and check again",
    Advice.ENROLL_MACHINE: "learn it under Machines",
}
_FALSE_ALARM = "false alarm"
# Playback is normalized to -3 dBFS, with at most 40 dB of gain, so that a quiet machine is audible on a phone.
_PLAYBACK_PEAK = 0.7
_MAX_PLAYBACK_GAIN = 100


def hide_server_directories(text: str, data_directory: Path | None = None) -> str:
    """Return `text` without the server's upload and library directories, which mean nothing to the user.

    Args:
        text: A message, or an HTML report.
        data_directory: The root of a data set, such as an unpacked zip. Only its name is retained.
    """
    if data_directory:
        text = text.replace(str(data_directory), data_directory.name)
    prefixes = [re.escape(str(get_library_directory()))]
    if upload_directory := os.environ.get(UPLOAD_DIRECTORY_VARIABLE):
        prefixes.append(rf"{re.escape(upload_directory)}[/\\][^/\\]+")
    return re.sub(rf"(?:{'|'.join(prefixes)})[/\\]", "", text)


def format_error(error: HumscopeError) -> str:
    """Return the message of `error`, with its path reduced to a name and its advice in the UI's wording."""
    return _format_parts(error.detail, error.path, error.advice, None)


def format_log_event(event: LogEvent, data_directory: Path) -> str:
    """Like `format_error`, for an event of a job on the data set in `data_directory`."""
    return _format_parts(event.message, event.path, Advice[event.advice] if event.advice else None, data_directory)


def format_feedback(feedback: Feedback) -> str:
    """Return a text such as "worn bearing (revision 2)" or "false alarm (revision 3)"."""
    if feedback.fault is None:
        text = _FALSE_ALARM
    else:
        text = f"the fault “{feedback.fault}”" if feedback.fault.casefold() == _FALSE_ALARM else feedback.fault
    return text if feedback.revision is None else f"{text} (revision {feedback.revision})"


def _format_parts(detail: str, path: StrPath | None, advice: Advice | None, data_directory: Path | None) -> str:
    name = None if path is None else Path(path).name
    if path and data_directory and Path(path).is_relative_to(data_directory):  # Classes may reuse a file name.
        name = str(Path(path).relative_to(data_directory.parent))
    message = format_message(hide_server_directories(detail, data_directory), name, advice and ADVICE_TEXTS[advice])
    return message.encode(errors="backslashreplace").decode()  # An undecodable file name is not valid in JSON.


def render_macro(template_name: str, macro_name: str, /, **arguments: object) -> str:
    """Return the HTML of a macro. Every value is escaped.

    Args:
        template_name: A file of ui/templates or report/templates.
        macro_name: A macro of that file.
        arguments: The macro's parameters.
    """
    macro = getattr(_get_environment().get_template(template_name).module, macro_name)
    return str(macro(**arguments))


def render_note(text: str, *, title: str = "", is_busy: bool = False) -> str:
    """Return the HTML of a plain-text message, with an optional `title`, and with a spinner if `is_busy`."""
    return render_macro("common.html", "render_note", text=text, title=title, is_busy=is_busy)


def encode_audio(samples: np.ndarray, sample_rate: int) -> str:
    """Return normalized audio as a data URL for `<audio src>`.

    Args:
        samples: Shape (samples,), with full scale at 1.
        sample_rate: In Hz.
    """
    peak = max(float(np.abs(samples).max(initial=0)), _PLAYBACK_PEAK / _MAX_PLAYBACK_GAIN)
    with tempfile.TemporaryDirectory() as directory:
        wav_bytes = write_wav(Path(directory, "audio.wav"), samples * _PLAYBACK_PEAK / peak, sample_rate).read_bytes()
    return f"data:audio/wav;base64,{base64.b64encode(wav_bytes).decode()}"


@cache
def _get_environment() -> jinja2.Environment:
    environment = get_environment("humscope.ui")
    environment.globals.update(
        HEADLINES=HEADLINES,
        MAX_PLAYBACK_S=MAX_PLAYBACK_S,
        format_feedback=format_feedback,
        format_local_time=format_local_time,
        is_false_alarm=is_false_alarm,
        parse_iso_time=datetime.fromisoformat,
    )
    return environment
