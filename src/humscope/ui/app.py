"""The Gradio application: its tabs, queue and theme."""

from contextlib import ExitStack
from pathlib import Path

import gradio as gr

from humscope.api.jobs import JobManager
from humscope.storage.history import History
from humscope.ui.bearing_tab import BearingTab
from humscope.ui.check_tab import CheckTab
from humscope.ui.compare_tab import CompareTab
from humscope.ui.events import WholeUpdateBlocks
from humscope.ui.machines_tab import MachinesTab
from humscope.ui.rendering import render_macro
from humscope.ui.train_tab import TrainTab
from humscope.ui.widgets import create_html_panel

_TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
ICON_PATH = _TEMPLATE_DIRECTORY / "icon.svg"
HEAD_PATH = _TEMPLATE_DIRECTORY / "head.html"
CSS_PATHS = (Path(__file__).parents[1] / "report/templates/evidence.css", _TEMPLATE_DIRECTORY / "layout.css")

# The Check tab and `require_file` state this lifetime to the user.
_UPLOAD_LIFETIME_S = 3600
_CLEANUP_INTERVAL_S = 300
_MAX_QUEUED_EVENTS = 100
_MAX_CONCURRENT_CALLS = 4
# Gradio's default of 1 ms uses a tenth of a core while the server is idle.
_QUEUE_POLL_INTERVAL_S = 0.02


def build_app(history: History, exit_stack: ExitStack, *, is_private: bool) -> gr.Blocks:
    """Return the application, ready to launch.

    Args:
        history: The log of checks and alarms.
        exit_stack: Receives the cleanup that must run when the server stops.
        is_private: Whether only this computer's user has access, who may then name the server's directories.
    """
    job_manager = JobManager()
    exit_stack.callback(job_manager.close)
    cache_policy = (_CLEANUP_INTERVAL_S, _UPLOAD_LIFETIME_S)
    with WholeUpdateBlocks(title="humscope", analytics_enabled=False, delete_cache=cache_policy) as app:
        create_html_panel(render_macro("common.html", "render_header", icon=ICON_PATH.read_text()))
        with gr.Tabs(overflow_behavior="wrap"):
            with gr.Tab("Check", elem_id="check-tab") as tab:
                check_tab = CheckTab(history, open_triggers=[app.load, tab.select])
            with gr.Tab("Machines") as tab:
                MachinesTab(history, check_tab.model_dropdown, open_trigger=tab.select)
            with gr.Tab("Train") as tab:
                TrainTab(job_manager, allow_directories=is_private, open_trigger=tab.select)
            with gr.Tab("Compare") as tab:
                CompareTab(open_trigger=tab.select)
            with gr.Tab("Bearing"):
                BearingTab()
    app.queue(max_size=_MAX_QUEUED_EVENTS, default_concurrency_limit=_MAX_CONCURRENT_CALLS, api_open=False)
    # A private attribute: Gradio 6 has no argument or environment variable for the poll interval.
    app._queue.sleep_when_free = _QUEUE_POLL_INTERVAL_S
    return app


def create_theme() -> gr.themes.Base:
    """Return the theme. It uses system fonts, so the browser fetches nothing from other sites."""
    return gr.themes.Base(
        primary_hue="blue",
        neutral_hue="slate",
        radius_size="lg",
        font=["system-ui", "sans-serif"],
        font_mono=["ui-monospace", "monospace"],
    ).set(
        body_background_fill="#f3f5f8",
        body_background_fill_dark="*neutral_950",
        background_fill_primary_dark="*neutral_900",
        body_text_color_subdued="*neutral_500",
        border_color_primary="#d5dce5",
        block_shadow="none",
        block_border_width="0px",
        block_border_width_dark="0px",
        block_label_border_width="0px",
        block_label_border_width_dark="0px",
        block_label_background_fill="transparent",
        block_label_background_fill_dark="transparent",
        block_label_shadow="none",
        checkbox_label_background_fill="transparent",
        checkbox_label_background_fill_dark="transparent",
        block_title_text_color="*neutral_700",
        block_title_text_weight="500",
        block_info_text_color="*neutral_500",
        input_border_width="1px",
        input_background_fill="white",
        input_background_fill_dark="*neutral_900",
        button_large_text_size="*text_md",
        button_large_text_weight="500",
        button_medium_text_weight="500",
        button_small_text_size="*text_md",
        button_primary_background_fill="*primary_600",
        button_primary_background_fill_hover="*primary_700",
        button_secondary_background_fill="*neutral_100",
        button_secondary_background_fill_hover="*neutral_200",
        button_secondary_background_fill_dark="*neutral_700",
        button_secondary_background_fill_hover_dark="*neutral_600",
        button_cancel_background_fill="#b3261e",
        button_cancel_background_fill_dark="#b3261e",
        button_cancel_background_fill_hover="#8f1e18",
        button_cancel_background_fill_hover_dark="#8f1e18",
        button_cancel_text_color="white",
        button_cancel_text_color_dark="white",
    )
