"""The Compare tab: the verdicts of several models on one recording."""

from dataclasses import replace
from pathlib import Path

import gradio as gr

from humscope.api.checks import check_files
from humscope.api.library import list_model_names, open_model
from humscope.core.errors import HumscopeError, UsageError
from humscope.core.results import CheckFailure, CheckOutcome
from humscope.report.summary import summarize_outcome
from humscope.ui import widgets
from humscope.ui.events import Trigger, Updates, bind_handler, build_scroll_script
from humscope.ui.rendering import ADVICE_TEXTS, hide_server_directories, render_macro

_DEFAULT_MODEL_COUNT = 4


class CompareTab:
    """The tab's components and handlers. `open_trigger` fires when the tab is opened."""

    def __init__(self, *, open_trigger: Trigger) -> None:
        with gr.Row():
            with widgets.create_input_column():
                self._models = models = gr.CheckboxGroup([], label="Models", interactive=True, elem_id="compare-models")
                upload = widgets.AudioUpload("compare", multiple=False)
                button = gr.Button("Compare the answers", variant="primary")
            with widgets.create_output_column("compare-output"):
                self._output = widgets.create_html_panel(
                    render_macro("introductions.html", "render_compare_introduction")
                )
        bind_handler(open_trigger, self._refresh_models, [models], [models])
        bind_handler(
            button.click, self._compare_models, [models, *upload.components], [self._output], busy_button=button
        )
        self._output.change(None, js=build_scroll_script("compare-output"))

    def _refresh_models(self, selected_names: list[str]) -> Updates:
        all_names = list_model_names()
        names = [name for name in selected_names if name in all_names] or all_names[:_DEFAULT_MODEL_COUNT]
        # Resending an unchanged value would overwrite a selection that the user made while this request was pending.
        selection = {} if names == selected_names else {"value": names}
        return {self._models: gr.update(choices=widgets.list_model_choices()) | selection}

    def _compare_models(self, names: list[str], file: str | None, microphone_file: str | None) -> Updates:
        if not names:
            raise UsageError("Tick at least one model.")
        path = widgets.collect_audio_paths(file, microphone_file)[-1]
        outcomes = {name: _check_with_model(name, path) for name in names}
        rows = [
            (name, outcome, replace(summarize_outcome(outcome), next_step=None)) for name, outcome in outcomes.items()
        ]
        return {self._output: render_macro("check.html", "render_comparison", file_name=path.name, rows=rows)}


def _check_with_model(name: str, path: Path) -> CheckOutcome:
    """Return a failure instead of raising, so that one corrupt model does not hide the other verdicts."""
    try:
        return next(check_files(open_model(name), [path], advice_texts=ADVICE_TEXTS)).outcome
    except HumscopeError as error:
        return CheckFailure(name, hide_server_directories(error.detail))
