"""The Check tab: scores uploaded recordings, and shows the verdict and then the evidence."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path

import gradio as gr

from humscope.api.checks import CheckedFile, check_files
from humscope.api.excerpts import read_spans
from humscope.api.feedback import store_flagged_audio
from humscope.api.library import list_model_names, open_model
from humscope.batch.job import CheckKeywords
from humscope.core.errors import HumscopeError, UsageError
from humscope.core.formatting import format_time_range
from humscope.core.paths import BUNDLED_NAME
from humscope.core.results import Explanation, Result, WindowScore
from humscope.kinds.base import Model
from humscope.preprocessing.audio import Recording
from humscope.report.evidence_charts import build_evidence_charts
from humscope.report.summary import (
    count_statuses,
    get_playback_span,
    get_priority_key,
    get_status,
    select_strongest_intervals,
    summarize_outcome,
)
from humscope.storage.history import History
from humscope.ui import widgets
from humscope.ui.events import Block, Trigger, Updates, bind_handler, build_scroll_script, create_download_button
from humscope.ui.examples import EXAMPLES, get_example_model, write_example
from humscope.ui.feedback import FeedbackPanel, FeedbackTarget
from humscope.ui.rendering import ADVICE_TEXTS, encode_audio, format_error, render_macro, render_note
from humscope.ui.session import (
    CheckSession,
    SessionState,
    write_session_labels,
    write_session_report,
    write_session_table,
)

_PROGRESS_INTERVAL_S = 0.5


class CheckTab:
    """The tab's components and handlers.

    Args:
        history: Receives every check that is not an example.
        open_triggers: These fire when the tab is opened.
    """

    def __init__(self, history: History, *, open_triggers: Sequence[Trigger]) -> None:
        self._history = history
        self._state = state = gr.State(SessionState())
        with gr.Row():
            with widgets.create_input_column():
                self.model_dropdown = widgets.create_model_dropdown("Machine", "check-model")
                self._machine_dropdown = gr.Dropdown(label="Which of its machines", filterable=False, visible=False)
                self._fixed_microphone = gr.Checkbox(
                    label="Same microphone, same spot",
                    info="As when it was learnt. A change in loudness or balance then counts too.",
                    visible=False,
                )
                self._upload = upload = widgets.AudioUpload("check")
                self._repeat_button = gr.Button("Check the same sound again", size="md", visible=False)
                examples = widgets.create_html_panel(render_macro("check.html", "render_examples", labels=EXAMPLES))
            with widgets.create_output_column("check-output"):
                self._batch_table = widgets.create_html_panel(element_id="check-batch", visible=False)
                introduction = render_macro("introductions.html", "render_check_introduction")
                self._verdict = widgets.create_html_panel(introduction, element_id="check-verdict")
                self._playback = widgets.create_html_panel(element_id="check-playback")
                with gr.Row(visible=False, elem_classes="hs-actions hs-downloads") as self._downloads:
                    create_download_button("Download report", partial(write_session_report, history), [state])
                    create_download_button("CSV", partial(write_session_table, ".csv"), [state])
                    create_download_button("JSON", partial(write_session_table, ".json"), [state])
                    create_download_button("Audacity labels", write_session_labels, [state])
                self._feedback = FeedbackPanel(history, "check-feedback")
                # Last, because the charts arrive late and would move anything below them.
                self._evidence = widgets.create_html_panel(element_id="check-evidence")

        options: list[Block] = [self._machine_dropdown, self._fixed_microphone]
        inputs: list[Block] = [state, self.model_dropdown, *options]
        outputs: list[Block] = [state, self._batch_table, self._verdict, self._evidence, self._downloads]
        outputs += [self._playback, self._repeat_button, *self._feedback.outputs]
        upload_triggers = [upload.files.upload, upload.microphone.stop_recording]
        bind_handler(open_triggers, self._refresh_models, [self.model_dropdown], [self.model_dropdown])
        bind_handler(self.model_dropdown.change, self._select_model, [state, self.model_dropdown], options + outputs)
        bind_handler(upload_triggers, self._check_upload, inputs + upload.components, outputs + upload.components)
        bind_handler(self._repeat_button.click, self._repeat_check, inputs, outputs, busy_button=self._repeat_button)
        bind_handler(self._batch_table.select, self._select_check, [state], outputs, pass_selection=True)
        bind_handler(examples.select, self._check_example, [state], outputs, pass_selection=True)
        check_triggers = [*upload_triggers, self._repeat_button.click, examples.select]
        gr.on(check_triggers, None, js=build_scroll_script("check-output"))

    def _refresh_models(self, selected_name: str | None) -> Updates:
        """Among several models none is preselected, since a check is added to the selected model's history."""
        names = list_model_names()
        default_name = BUNDLED_NAME if len(names) == 1 else ""
        name = selected_name if selected_name in names else default_name
        choices = ([] if name else [("Choose one…", "")]) + widgets.list_model_choices()
        # Resending an unchanged value would overwrite a selection that the user made while this request was pending.
        selection = {} if name == selected_name else {"value": name}
        return {self.model_dropdown: gr.update(choices=choices) | selection}

    def _select_model(self, state: SessionState, name: str | None) -> Iterator[Updates]:
        model = open_model(name) if name else None
        machines = model.machines if model else []
        choices = [("The one that sounds most alike", ""), *((machine, machine) for machine in machines)]
        yield {
            self._machine_dropdown: gr.update(choices=choices, value="", visible=bool(machines)),
            self._fixed_microphone: gr.update(value=False, visible=bool(model and model.supports_fixed_microphone)),
        }
        if name and state.current.awaits_model:
            yield from self._repeat_check(state, name, machine=None, fixed_microphone=False)

    def _check_upload(
        self,
        state: SessionState,
        name: str | None,
        machine: str | None,
        fixed_microphone: bool,
        files: list[str] | None,
        microphone_file: str | None,
    ) -> Iterator[Updates]:
        paths = widgets.collect_audio_paths(files, microphone_file)
        yield self._upload.clear_values()
        yield from self._start_session(state, name, machine, fixed_microphone, paths)

    def _repeat_check(
        self, state: SessionState, name: str | None, machine: str | None, fixed_microphone: bool
    ) -> Iterator[Updates]:
        if not state.current.paths:
            raise UsageError("The recordings are no longer here: uploads are deleted after an hour. Add them again.")
        paths = [widgets.require_file(path) for path in state.current.paths]
        return self._start_session(state, name, machine, fixed_microphone, paths)

    def _check_example(self, label: str, state: SessionState) -> Iterator[Updates]:
        state.current = CheckSession([write_example(label)], is_simulated=True)
        return self._run_checks(state, get_example_model)

    def _start_session(
        self, state: SessionState, name: str | None, machine: str | None, fixed_microphone: bool, paths: list[Path]
    ) -> Iterator[Updates]:
        options = CheckKeywords(machine=machine or None, fixed_microphone=fixed_microphone)
        state.current = CheckSession(paths, options, awaits_model=not name)
        if name:
            yield from self._run_checks(state, partial(open_model, name))
        else:
            prompt = render_note("Choose it under “Machine”, and the check starts.", title="Which machine is this?")
            yield self._replace_output(prompt)

    def _run_checks(self, state: SessionState, get_model: Callable[[], Model]) -> Iterator[Updates]:
        session = state.current
        yield self._replace_output(render_note("Listening…", is_busy=True))
        history = None if session.is_simulated else self._history
        checks: list[CheckedFile] = []
        try:
            model, last_progress_time = get_model(), time.monotonic()
            paths = session.paths
            for check in check_files(model, paths, history=history, advice_texts=ADVICE_TEXTS, **session.options):
                checks.append(check)
                if state.current is not session:
                    return
                if time.monotonic() - last_progress_time > _PROGRESS_INTERVAL_S and len(checks) < len(paths):
                    last_progress_time = time.monotonic()
                    yield {self._verdict: render_note(f"Checked {len(checks)} of {len(paths)}…", is_busy=True)}
        except Exception:
            yield self._replace_output("")
            raise
        checks.sort(key=lambda check: get_priority_key(check.outcome))
        try:
            yield from self._show_check(state, replace(session, model=model, checks=checks), self._show_batch(checks))
        finally:  # Also runs if the user has disconnected, which closes the generator.
            if history and model.supports_feedback:
                store_flagged_audio(history, model, checks)

    def _select_check(self, index: str, state: SessionState) -> Iterator[Updates]:
        if checks := state.current.checks:
            yield from self._show_check(state, replace(state.current, selected_index=int(index) % len(checks)), {})

    def _replace_output(self, content: str) -> Updates:
        updates = self._show_batch([]) | self._feedback.show_target(None) | {self._playback: ""}
        return updates | {self._verdict: content, self._evidence: "", self._downloads: gr.update(visible=False)}

    def _show_batch(self, checks: Sequence[CheckedFile]) -> Updates:
        rows = [(check.outcome, summarize_outcome(check.outcome)) for check in checks]
        counts = count_statuses(Counter(get_status(check.outcome) for check in checks))
        table = render_macro("check.html", "render_batch", rows=rows, counts=counts)
        return {self._batch_table: gr.update(value=table, visible=len(rows) > 1)}

    def _show_check(self, state: SessionState, session: CheckSession, extra_updates: Updates) -> Iterator[Updates]:
        """Yield the verdict immediately, then the audio, and then the charts, which are slowest."""
        state.current = session
        model, check = session.require_model(), session.checks[session.selected_index]
        result = check.outcome if isinstance(check.outcome, Result) else None
        target = None
        if model.supports_feedback and check.entry_id and result and result.score is not None:
            target = FeedbackTarget(model.ref.name, check.entry_id, check.path)
        verdict = render_macro(
            "check.html",
            "render_check",
            outcome=check.outcome,
            summary=summarize_outcome(check.outcome),
            is_simulated=session.is_simulated,
        )
        yield {
            self._state: state,  # Gradio frees a disconnected user's state only if it has been an output.
            self._verdict: verdict,
            self._playback: _render_playback(result) if result else "",
            self._evidence: render_note("Drawing the evidence…", is_busy=True) if result else "",
            self._downloads: gr.update(visible=True),
            self._repeat_button: gr.update(visible=not session.is_simulated),
            **extra_updates,
            **self._feedback.show_target(target),
        }
        if result is None:
            return
        for panel, render_content in (
            (self._playback, lambda: _render_playback(result, model.open(check.path))),
            (self._evidence, lambda: _render_charts(session.explain_file(check.path))),
        ):
            try:
                content = render_content()
            except HumscopeError as error:
                content = render_note(format_error(error))
            if state.current is not session:
                return
            yield {panel: content}


def _render_playback(result: Result, recording: Recording | None = None) -> str:
    """Return a player for each listed interval, or else one for the recording.

    Without `recording` the players are empty. They have their final size, so the buttons below them do not move.
    """
    if result.cause == "silent":
        return ""
    intervals: Sequence[WindowScore | None] = select_strongest_intervals(result) or [None]
    spans_s = [get_playback_span(result, interval) for interval in intervals]
    urls = [encode_audio(samples, recording.rate) for samples in read_spans(recording, spans_s)] if recording else []
    clips = zip_longest([format_time_range(*span_s) for span_s in spans_s], urls)
    return render_macro("check.html", "render_playback", result=result, clips=dict(zip(intervals, clips, strict=True)))


def _render_charts(explanation: Explanation) -> str:
    return render_macro("evidence.html", "render_charts", charts=build_evidence_charts(explanation))
