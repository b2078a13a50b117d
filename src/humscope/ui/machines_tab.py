"""The Machines tab: the list of models, and the forms that learn or import one."""

from collections.abc import Sequence
from pathlib import Path

import gradio as gr

from humscope.api.feedback import learn_machine
from humscope.api.library import import_model, list_model_names
from humscope.core.errors import UsageError
from humscope.core.numbers import parse_number
from humscope.core.paths import list_library_names
from humscope.kinds.evidence import DEFAULT_FALSE_ALARMS
from humscope.storage.history import History
from humscope.ui import widgets
from humscope.ui.events import Trigger, Updates, bind_handler, build_scroll_script, show_toast
from humscope.ui.machine_view import MachineView
from humscope.ui.rendering import render_note

_OPEN_CHECK_TAB_JS = "() => { document.getElementById('check-tab-button').click(); scrollTo(0, 0); }"
_FALSE_ALARMS_LABEL = "False alarms allowed (%)"
_MIN_FALSE_ALARM_PERCENT, _MAX_FALSE_ALARM_PERCENT = 0.5, 10
_RECORDING_HINT = "About 90 seconds, only while it sounds right, with each speed or mode that it has."


class MachinesTab:
    """The tab's components and handlers.

    Args:
        history: The log of checks and alarms.
        check_dropdown: The model selection of the Check tab, which follows a new model.
        open_trigger: Fires when the tab is opened.
    """

    def __init__(self, history: History, check_dropdown: gr.Dropdown, *, open_trigger: Trigger) -> None:
        self._check_dropdown = check_dropdown
        with gr.Row():
            with widgets.create_input_column():
                model_list = widgets.create_html_panel(element_id="machines-list")
                with gr.Accordion("Learn a new machine", open=False) as self._learn_form:
                    self._name = gr.Textbox(label="Name of the machine", placeholder="Pump 3", max_lines=1)
                    self._upload = widgets.AudioUpload("learn")
                    widgets.create_html_panel(render_note(_RECORDING_HINT))
                    with gr.Accordion("Settings", open=False):
                        false_alarm_percent = widgets.create_number_input(
                            _FALSE_ALARMS_LABEL,
                            f"{100 * DEFAULT_FALSE_ALARMS:g}",
                            info="Of healthy checks, from 0.5 to 10. Allowing more catches fainter faults.",
                        )
                        fixed_microphone = gr.Checkbox(
                            label="The microphone is mounted and never moves",
                            info="A change in loudness or balance then counts as evidence.",
                        )
                    learn_button = gr.Button("Learn this machine", variant="primary")
                with gr.Accordion("Import a machine", open=False):
                    import_name = gr.Textbox(label="Import as", placeholder="The zip's name", max_lines=1)
                    self._zip_file = widgets.create_zip_input("An exported zip", "import-zip")
                    import_button = gr.Button("Import", size="md")
            with widgets.create_output_column("machine-output"):
                self._view = view = MachineView(history, model_list)

        bind_handler(open_trigger, self._open_tab, [view.model_name, check_dropdown], [self._learn_form, *view.outputs])
        bind_handler(
            view.history_panel.check_button.click, self._select_for_check, [view.model_name], [check_dropdown]
        ).then(None, js=_OPEN_CHECK_TAB_JS)
        outputs = [self._learn_form, check_dropdown, self._name, self._zip_file, *self._upload.components]
        outputs += view.outputs
        learn_inputs = [self._name, false_alarm_percent, fixed_microphone, *self._upload.components]
        import_inputs = [self._zip_file, import_name]
        for selection in (
            bind_handler(model_list.select, view.show_model, [], view.outputs, pass_selection=True),
            bind_handler(learn_button.click, self._learn_machine, learn_inputs, outputs, busy_button=learn_button),
            bind_handler(import_button.click, self._import_model, import_inputs, outputs, busy_button=import_button),
        ):
            selection.then(None, js=build_scroll_script("machine-output"))

    def _open_tab(self, selected_name: str | None, check_name: str | None) -> Updates:
        library_names = list_library_names()
        if check_name in library_names:
            selected_name = check_name
        elif selected_name not in list_model_names():
            selected_name = next(iter(library_names), None)
        updates = self._view.show_model(selected_name)
        return updates if library_names else updates | {self._learn_form: gr.update(open=True)}

    def _learn_machine(
        self,
        name: str | None,
        false_alarm_text: str | None,
        fixed_microphone: bool,
        files: list[str] | None,
        microphone_file: str | None,
    ) -> Updates:
        paths = widgets.collect_audio_paths(files, microphone_file)
        percent = parse_number(false_alarm_text, _FALSE_ALARMS_LABEL)
        if percent is not None and not _MIN_FALSE_ALARM_PERCENT <= percent <= _MAX_FALSE_ALARM_PERCENT:
            limits = f"{_MIN_FALSE_ALARM_PERCENT:g} to {_MAX_FALSE_ALARM_PERCENT:g}"
            raise UsageError(f"{_FALSE_ALARMS_LABEL}: expected {limits}; got {percent:g}.")
        false_alarms = DEFAULT_FALSE_ALARMS if percent is None else percent / 100
        profile = learn_machine(name or "", paths, false_alarms=false_alarms, fixed_microphone=fixed_microphone)
        show_toast(f"Learnt {profile.ref.name}.")
        return self._show_new_model(profile.ref.name, profile.warnings) | self._upload.clear_values() | {self._name: ""}

    def _import_model(self, zip_file: str | None, name: str | None) -> Updates:
        if not zip_file:
            raise UsageError("Add the exported zip first.")
        name = import_model(widgets.require_file(Path(zip_file)), (name or "").strip() or None)
        show_toast(f"Imported {name}.")
        return self._show_new_model(name) | {self._zip_file: None}

    def _show_new_model(self, name: str, warnings: Sequence[str] = ()) -> Updates:
        updates = self._view.show_model(name, warnings) | self._select_for_check(name)
        return updates | {self._learn_form: gr.update(open=False)}

    def _select_for_check(self, name: str) -> Updates:
        return {self._check_dropdown: gr.update(choices=widgets.list_model_choices(), value=name)}
