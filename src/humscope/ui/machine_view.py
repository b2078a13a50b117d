"""The selected model of the Machines tab: its heading, and the panels that teach, rename, export and delete it."""

from collections.abc import Sequence
from pathlib import Path

import gradio as gr

from humscope.api.feedback import add_recordings, find_latest_verdict, undo_change
from humscope.api.library import delete_model, export_model, open_model, rename_model
from humscope.core.errors import HumscopeError
from humscope.core.paths import list_library_names
from humscope.kinds.base import Model
from humscope.storage.history import History
from humscope.ui import widgets
from humscope.ui.events import Block, Updates, bind_handler, create_download_button, show_toast
from humscope.ui.machine_history import HistoryPanel
from humscope.ui.rendering import format_error, hide_server_directories, render_macro, render_note


class MachineView:
    """Lays out the panels, and keeps them and `model_list` in step with the selected model.

    Attributes:
        model_name: A hidden field with the name of the selected model.
        outputs: The components that `show_model` updates.
    """

    def __init__(self, history: History, model_list: gr.HTML) -> None:
        self._history, self._model_list = history, model_list
        self.model_name = gr.Textbox(visible=False)
        self._heading = widgets.create_html_panel(element_id="machine-heading")
        self.history_panel = HistoryPanel(history, self.model_name)
        self._teaching_panel = TeachingPanel(history, self)
        self._management_panel = ManagementPanel(history, self)

        self.outputs: list[Block] = [self.model_name, model_list, self._heading, *self.history_panel.outputs]
        self.outputs += self._teaching_panel.outputs + self._management_panel.outputs
        self._teaching_panel.bind_handlers()
        self._management_panel.bind_handlers()
        for trigger in self.history_panel.refresh_triggers:
            bind_handler(trigger, self._refresh_content, [self.model_name, *self.history_panel.filters], self.outputs)

    def show_model(self, name: str | None, warnings: Sequence[str] = ()) -> Updates:
        """Return the updates that select a model and reset every panel.

        Args:
            name: None shows the tab's introduction.
            warnings: The profile's warnings about audio that was just added.
        """
        model, placeholder = None, render_macro("introductions.html", "render_machines_introduction")
        try:
            model = open_model(name) if name else None
        except HumscopeError as error:  # A corrupt model can still be exported or deleted.
            placeholder = render_note(format_error(error), title=name or "")
        updates: Updates = {self.model_name: name or ""}
        updates |= self.history_panel.reset_controls(model)
        updates |= self._teaching_panel.reset_controls(model)
        updates |= self._management_panel.reset_controls(name)
        if name and model:
            return updates | self._refresh_content(name, 0, None, warnings)
        return updates | {self._model_list: self._render_model_list(name), self._heading: placeholder}

    def _refresh_content(
        self, name: str, period_days: int, source: str | None, warnings: Sequence[str] = ()
    ) -> Updates:
        model, warnings = open_model(name), [hide_server_directories(warning) for warning in warnings]
        return {
            self._model_list: self._render_model_list(name),
            self._heading: render_macro("machines.html", "render_heading", name=name, model=model, warnings=warnings),
            **self.history_panel.show_entries(model, period_days, source),
            **self._teaching_panel.show_changes(model),
        }

    def _render_model_list(self, selected_name: str | None) -> str:
        models = [
            (label, name, find_latest_verdict(name, self._history)) for label, name in widgets.list_model_choices()
        ]
        return render_macro("machines.html", "render_model_list", models=models, selected_name=selected_name)


class TeachingPanel:
    """Adds healthy or faulty audio to a profile, and undoes those changes. It then redraws `view`."""

    def __init__(self, history: History, view: MachineView) -> None:
        self._history, self._view = history, view
        with gr.Accordion("Add healthy sound, or teach a fault", open=False, visible=False) as self._form:
            self._upload = widgets.AudioUpload("teach")
            with gr.Row(elem_classes="hs-actions"):
                self._healthy_button = gr.Button("Add as healthy", size="md")
                self._fault_name = widgets.create_inline_textbox("Fault to teach", "Name of the fault")
                self._fault_button = gr.Button("Teach as that fault", size="md")
        with gr.Accordion("Changes", open=False, visible=False) as self._changes_section:
            self._changes = widgets.create_html_panel(element_id="machine-changes")
        self.outputs: list[Block] = [self._form, self._changes_section, self._changes]

    def bind_handlers(self) -> None:
        """Bind the events. Call it once `view.outputs` is complete."""
        view = self._view
        inputs, outputs = [view.model_name, *self._upload.components], view.outputs + self._upload.components
        healthy_button, fault_button = self._healthy_button, self._fault_button
        bind_handler(healthy_button.click, self._add_recordings, inputs, outputs, busy_button=healthy_button)
        bind_handler(
            fault_button.click, self._teach_fault, [*inputs, self._fault_name], outputs, busy_button=fault_button
        )
        bind_handler(self._changes.select, self._undo_change, [view.model_name], view.outputs, pass_selection=True)

    def reset_controls(self, model: Model | None) -> Updates:
        """Return the updates that show the panel only if `model` supports feedback."""
        is_visible = model is not None and model.supports_feedback
        return {self._form: gr.update(visible=is_visible), self._changes_section: gr.update(visible=is_visible)}

    def show_changes(self, model: Model) -> Updates:
        """Return the updates that list the undoable changes of `model`."""
        return {self._changes: render_macro("machines.html", "render_changes", changes=model.list_undoable_changes())}

    def _add_recordings(
        self, name: str, files: list[str] | None, microphone_file: str | None, fault: str | None = None
    ) -> Updates:
        profile = add_recordings(name, widgets.collect_audio_paths(files, microphone_file), fault=fault)
        show_toast(f"Taught {fault}." if fault else "Added as healthy sound.")
        return self._view.show_model(name, profile.warnings) | self._upload.clear_values()

    def _teach_fault(
        self, name: str, files: list[str] | None, microphone_file: str | None, fault_name: str | None
    ) -> Updates:
        return self._add_recordings(name, files, microphone_file, widgets.parse_fault_name(fault_name))

    def _undo_change(self, revision: str, name: str) -> Updates:
        undo_change(name, int(revision), self._history)
        show_toast("Undone.")
        return self._view.show_model(name)


class ManagementPanel:
    """Renames, exports and deletes a library model. It then redraws `view`."""

    def __init__(self, history: History, view: MachineView) -> None:
        self._history, self._view = history, view
        with gr.Accordion("Rename, export or delete", open=False, visible=False) as self._container:
            with gr.Row(elem_classes="hs-actions"):
                self._new_name = widgets.create_inline_textbox("New name", "New name")
                self._rename_button = gr.Button("Rename", size="md")
            with gr.Row(elem_classes="hs-actions"):
                create_download_button("Export as a zip", _write_zip, [view.model_name])
                self._delete_button = gr.Button("Delete…", size="md")
            with gr.Column(visible=False, elem_classes="hs-card") as self._dialog:
                self._prompt = widgets.create_html_panel()
                with gr.Row(elem_classes="hs-actions"):
                    self._cancel_button = gr.Button("Keep it", size="md")
                    self._confirm_button = gr.Button("Delete for good", variant="stop", size="md")
        # The name that the dialog shows. It is deleted even if another model has been selected since.
        self._pending_deletion = gr.State()
        self.outputs: list[Block] = [self._container, self._dialog, self._prompt, self._pending_deletion]

    def bind_handlers(self) -> None:
        """Bind the events. Call it once `view.outputs` is complete."""
        view, rename_button, confirm_button = self._view, self._rename_button, self._confirm_button
        inputs, outputs = [view.model_name, self._new_name], [*view.outputs, self._new_name]
        bind_handler(rename_button.click, self._rename_model, inputs, outputs, busy_button=rename_button)
        bind_handler(self._delete_button.click, self._open_dialog, [view.model_name], self.outputs)
        bind_handler(self._cancel_button.click, self._close_dialog, [], self.outputs)
        bind_handler(
            confirm_button.click, self._delete_model, [self._pending_deletion], view.outputs, busy_button=confirm_button
        )

    def reset_controls(self, name: str | None) -> Updates:
        """Return the updates that close the dialog, and show the panel only if `name` is in the library."""
        return self._close_dialog() | {self._container: gr.update(visible=name in list_library_names())}

    def _rename_model(self, name: str, new_name: str | None) -> Updates:
        return self._view.show_model(rename_model(name, new_name or "")) | {self._new_name: ""}

    def _open_dialog(self, name: str) -> Updates:
        text = "Its sound, taught faults and whole history go with it, and this cannot be undone."
        return {
            self._pending_deletion: name,
            self._prompt: render_note(text, title=f"Delete {name}?"),
            self._dialog: gr.update(visible=True),
        }

    def _close_dialog(self) -> Updates:
        return {self._pending_deletion: None, self._dialog: gr.update(visible=False)}

    def _delete_model(self, name: str | None) -> Updates:
        if name:
            delete_model(name, self._history)
            show_toast(f"Deleted {name}.")
        return self._view.show_model(next(iter(list_library_names()), None))


def _write_zip(directory: Path, name: str) -> Path:
    return export_model(name, directory / f"{name}.zip")
