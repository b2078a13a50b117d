"""Components that several tabs use, and the validation of their values."""

from collections.abc import Sequence
from pathlib import Path

import gradio as gr

from humscope.api.library import list_model_names
from humscope.core.errors import UsageError
from humscope.core.paths import list_library_names
from humscope.ui.events import Block, Updates

_FORWARD_SELECTION_JS = """element.addEventListener("click", event => {
    const selected = event.target.closest("[data-selection]");
    if (!selected) return;
    if (selected.matches("tr")) {  // Highlighted here, since resending a long table would reset its scroll position.
        element.querySelector("tr[aria-current]")?.removeAttribute("aria-current");
        selected.setAttribute("aria-current", "true");
    }
    trigger("select", {selection: selected.dataset.selection});
});"""


def create_html_panel(content: str = "", *, element_id: str | None = None, visible: bool = True) -> gr.HTML:
    """Add a panel for rendered templates. A click on an element with `data-selection` fires its `select` event."""
    return gr.HTML(
        content,
        apply_default_css=False,
        js_on_load=_FORWARD_SELECTION_JS,
        elem_classes="hs",
        elem_id=element_id,
        visible=visible,
    )


def create_input_column() -> gr.Column:
    """Add the column of a tab's controls. On a phone, it is above the output column."""
    return gr.Column(scale=0, min_width=330, elem_classes="hs-sheet hs-side")


def create_output_column(element_id: str) -> gr.Column:
    """Add the column of a tab's results."""
    return gr.Column(min_width=320, elem_id=element_id, elem_classes="hs-sheet")


def create_number_input(label: str, placeholder: str, info: str | None = None) -> gr.Textbox:
    """Add a field for `parse_number`. A browser's own number field drops a decimal comma, and so multiplies by ten."""
    return gr.Textbox(label=label, placeholder=placeholder, info=info, max_lines=1, min_width=120)


def create_inline_textbox(label: str, placeholder: str) -> gr.Textbox:
    """Add a one-line text field for a row of buttons. `label` is only for screen readers."""
    return gr.Textbox(label=label, placeholder=placeholder, container=False, max_lines=1)


def create_zip_input(label: str, element_id: str) -> gr.File:
    """Add an upload area for one zip."""
    return gr.File(label=label, elem_id=element_id, elem_classes="hs-drop")


def create_model_dropdown(label: str, element_id: str, info: str | None = None) -> gr.Dropdown:
    """Add an empty dropdown. Fill it with `list_model_choices` in a handler, since the library changes at run time."""
    return gr.Dropdown([], label=label, info=info, elem_id=element_id, filterable=False, interactive=True)


def list_model_choices() -> list[tuple[str, str]]:
    """Return (label, name) for every model."""
    library_names = list_library_names()
    return [(name if name in library_names else f"{name} (built in)", name) for name in list_model_names()]


class AudioUpload:
    """A file upload and a microphone. Gradio's audio upload rejects the videos and WebM files that phones record.

    Args:
        id_prefix: The prefix of the element ids.
        multiple: Accept several files. Otherwise a new file or recording replaces the previous one.

    Attributes:
        components: Their values are the arguments of `collect_audio_paths`.
    """

    def __init__(self, id_prefix: str, *, multiple: bool = True) -> None:
        self.files = gr.File(
            label="Recordings" if multiple else "Recording",
            file_count="multiple" if multiple else "single",
            elem_id=f"{id_prefix}-files",
            elem_classes="hs-drop",
        )
        self.microphone = gr.Audio(
            label="Or use the microphone",
            sources="microphone",
            type="filepath",
            editable=False,
            buttons=["download"],
            elem_id=f"{id_prefix}-microphone",
            elem_classes="hs-microphone",
        )
        self.components: list[Block] = [self.files, self.microphone]
        if not multiple:
            self.files.upload(None, outputs=self.microphone, js="() => null")
            self.microphone.stop_recording(None, outputs=self.files, js="() => null")

    def clear_values(self) -> Updates:
        """Return the updates that empty both components."""
        return dict.fromkeys(self.components)


def collect_audio_paths(files: str | Sequence[str] | None, microphone_file: str | None) -> list[Path]:
    """Return the paths in an `AudioUpload`, with the microphone's last.

    Raises:
        UsageError: If there are none, or one has expired.
    """
    uploads = [files] if isinstance(files, str) else files or []
    paths = [require_file(Path(path)) for path in (*uploads, microphone_file) if path]
    if not paths:
        raise UsageError("Add a recording first: choose a file, or record and then press Stop.")
    return paths


def require_file(path: Path) -> Path:
    """Return the upload `path`, or raise `UsageError` if it has expired."""
    if not path.is_file():
        raise UsageError("is no longer here: uploads are deleted after an hour. Add it again.", path=path)
    return path


def parse_fault_name(text: str | None) -> str:
    """Return the stripped value of a fault name field, or raise `UsageError` if it is blank."""
    if not text or not text.strip():
        raise UsageError("Type the name of the fault first, such as “worn bearing”.")
    return text.strip()
