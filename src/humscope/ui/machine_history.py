"""The part of the Machines tab that shows a model's trend, history and stored audio."""

import time

import gradio as gr

from humscope.api.library import open_model
from humscope.core.errors import UsageError
from humscope.kinds.base import Model
from humscope.preprocessing.audio import Recording
from humscope.report.trend_chart import build_trend_chart
from humscope.storage.history import History
from humscope.ui.events import Block, Trigger, Updates, bind_handler, build_scroll_script
from humscope.ui.feedback import FeedbackPanel, FeedbackTarget
from humscope.ui.rendering import encode_audio, render_macro
from humscope.ui.widgets import create_html_panel

#: (label, days). 0 is unlimited.
_PERIOD_CHOICES = [("All time", 0), ("The last 30 days", 30), ("The last 7 days", 7), ("The last 24 hours", 1)]
_SECONDS_PER_DAY = 86_400
# The audio is embedded in the HTML, so its length bounds the size of the response.
_MAX_PLAYBACK_S = 120


class HistoryPanel:
    """The history of the model whose name is in `model_name`, with filters, playback and feedback.

    Attributes:
        filters: Their values are the last two arguments of `show_entries`.
        refresh_triggers: These fire when the entries may have become stale.
        outputs: The components that the methods update.
    """

    def __init__(self, history: History, model_name: gr.Textbox) -> None:
        self._history = history
        with gr.Row(visible=False, elem_classes="hs-actions") as self._toolbar:
            self.check_button = gr.Button("Check it now", variant="primary", size="md", scale=0, min_width=140)
            self._period = gr.Dropdown(
                _PERIOD_CHOICES, label="Period", filterable=False, container=False, elem_id="machine-period"
            )
            self._source = gr.Dropdown(label="Watched as", filterable=False, container=False, visible=False)
            refresh_button = gr.Button("Refresh", size="md", scale=0, min_width=100)
        self._entries = create_html_panel(element_id="machine-history")
        self._player = create_html_panel(element_id="machine-audio", visible=False)
        self._feedback = FeedbackPanel(history, "machine-feedback")

        self.filters: list[Block] = [self._period, self._source]
        toolbar_triggers = [refresh_button.click, self._period.input, self._source.input]
        self.refresh_triggers: list[Trigger] = [*toolbar_triggers, *self._feedback.change_triggers]
        playback_outputs: list[Block] = [self._player, *self._feedback.outputs]
        self.outputs: list[Block] = [self._toolbar, *self.filters, self._entries, *playback_outputs]
        playback = bind_handler(
            self._entries.select, self._show_audio, [model_name], playback_outputs, pass_selection=True
        )
        playback.then(None, js=build_scroll_script("machine-audio"))

    def reset_controls(self, model: Model | None) -> Updates:
        """Return the updates that empty the panel and reset its filters for `model`; None hides the filters."""
        names = self._history.list_monitored_names(model.id) if model else []
        choices = [("Every source", ""), *((name, name) for name in names)]
        return self._feedback.show_target(None) | {
            self._toolbar: gr.update(visible=model is not None),
            self._period: 0,
            self._source: gr.update(choices=choices, value="", visible=len(names) > 1),
            self._entries: "",
            self._player: gr.update(visible=False),
        }

    def show_entries(self, model: Model, period_days: int, source: str | None) -> Updates:
        """Return the updates that show the trend and the entries of `model`.

        Args:
            period_days: The maximum age of an entry; 0 is unlimited.
            source: Include only the machine that was monitored under this name; "" and None include all.
        """
        machine = source or None
        since = time.time() - period_days * _SECONDS_PER_DAY if period_days else 0.0
        entries = [entry for entry in self._history.list_entries(model.id, machine=machine) if entry.time >= since]
        content = render_macro(
            "machines.html",
            "render_history",
            chart=build_trend_chart(self._history, model.id, since=since, machine=machine),
            entries=[(entry, self._history.audio.get_path(model.id, entry.id).is_file()) for entry in entries],
            supports_feedback=model.supports_feedback,
        )
        return {self._entries: content}

    def _show_audio(self, entry_id: str, name: str) -> Updates:
        entry = self._history.get_entry(int(entry_id))
        if entry is None or not (path := self._history.audio.get_path(entry.model_id, entry.id)).is_file():
            raise UsageError("The audio of that entry is no longer stored.")
        recording = Recording(path)
        audio_url = encode_audio(recording.read(0, _MAX_PLAYBACK_S), recording.rate)
        player = render_macro("machines.html", "render_player", entry=entry, audio_url=audio_url)
        target = FeedbackTarget(name, entry.id, path) if open_model(name).supports_feedback else None
        return {self._player: gr.update(value=player, visible=True)} | self._feedback.show_target(target)
