"""The panel for correcting the verdict of a check or an alarm."""

from dataclasses import dataclass
from pathlib import Path

import gradio as gr

from humscope.api.feedback import give_feedback, withdraw_feedback
from humscope.storage.history import History
from humscope.ui.events import Block, Trigger, Updates, bind_handler
from humscope.ui.rendering import format_feedback, render_note
from humscope.ui.widgets import create_html_panel, create_inline_textbox, parse_fault_name, require_file


@dataclass(frozen=True)
class FeedbackTarget:
    """The history entry that feedback is about.

    Attributes:
        model_name: The model that the user checked with or is viewing. The entry has only an id, which copies share.
        audio_path: The audio that was scored.
    """

    model_name: str
    entry_id: int
    audio_path: Path


class FeedbackPanel:
    """Hidden until `show_target` gives it an entry.

    Attributes:
        outputs: The components that `show_target` updates.
        change_triggers: These fire after feedback has been given or withdrawn.
    """

    def __init__(self, history: History, element_id: str) -> None:
        self._history = history
        self._target = target = gr.State()
        with gr.Column(visible=False, elem_id=element_id, elem_classes="hs-card") as self._container:
            self._text = create_html_panel()
            with gr.Row(elem_classes="hs-actions") as self._form:
                self._false_alarm_button = gr.Button("This was a false alarm", size="md", min_width=190)
                fault_name = create_inline_textbox("Name of the fault", "Name of the fault")
                fault_button = gr.Button("This was that fault", size="md", min_width=160)
            self._undo_button = gr.Button("Undo", size="md", visible=False)

        self.outputs: list[Block] = [target, self._container, self._text, self._form]
        self.outputs += [self._false_alarm_button, self._undo_button]
        self.change_triggers: list[Trigger] = [
            bind_handler(button.click, handler, inputs, self.outputs, busy_button=button).then
            for button, handler, inputs in (
                (self._false_alarm_button, self._give_feedback, [target]),
                (fault_button, self._report_fault, [target, fault_name]),
                (self._undo_button, self._withdraw_feedback, [target]),
            )
        ]

    def show_target(self, target: FeedbackTarget | None) -> Updates:
        """Return the updates that show the form or the existing feedback for `target`; None hides the panel."""
        entry = self._history.get_entry(target.entry_id) if target else None
        if entry is None or (entry.details.kind == "stopped" and not entry.feedback):
            return {self._target: None, self._container: gr.update(visible=False)}
        if entry.feedback:
            title = f"Noted: {format_feedback(entry.feedback)}"
            text = "The machine's profile has learnt from this sound."
        else:
            title, text = "What did you find?", "Tell humscope, and it will know this sound next time. You can undo it."
        return {
            self._target: target,
            self._container: gr.update(visible=True),
            self._text: render_note(text, title=title),
            self._form: gr.update(visible=entry.feedback is None),
            self._false_alarm_button: gr.update(visible=entry.verdict != "normal"),
            self._undo_button: gr.update(visible=entry.feedback is not None),
        }

    def _give_feedback(self, target: FeedbackTarget | None, fault: str | None = None) -> Updates:
        if target:
            give_feedback(
                target.model_name, self._history, target.entry_id, require_file(target.audio_path), fault=fault
            )
        return self.show_target(target)

    def _report_fault(self, target: FeedbackTarget | None, fault_name: str | None) -> Updates:
        return self._give_feedback(target, parse_fault_name(fault_name))

    def _withdraw_feedback(self, target: FeedbackTarget | None) -> Updates:
        if target:
            withdraw_feedback(target.model_name, self._history, target.entry_id)
        return self.show_target(target)
