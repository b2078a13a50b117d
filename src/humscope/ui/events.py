"""Binding of handlers to Gradio events, with common error handling, toasts and downloads."""

import html
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import override

import gradio as gr
from gradio.blocks import BlockContext, BlockFunction
from gradio.components import Component
from gradio.events import Dependency

from humscope.core.errors import HumscopeError
from humscope.ui.rendering import format_error

logger = logging.getLogger(__name__)

type Block = Component | BlockContext
#: New values, or `gr.update` records, for some of a handler's outputs.
type Updates = dict[Block, object]
#: An event of a component, such as `button.click`.
type Trigger = Callable[..., Dependency]

_ERROR_TOAST_S = 20
_SUCCESS_TOAST_S = 6
_START_DOWNLOAD_JS = """file => {
    if (file) Object.assign(document.createElement("a"), {href: file.url, download: file.orig_name}).click();
}"""


class WholeUpdateBlocks(gr.Blocks):
    """Sends each step of a handler as whole values, instead of as a diff against the previous step.

    Gradio's client applies a diff on arrival, in place, to the previous step's `gr.update` records. If it has not
    rendered those yet, as on a slow device or when messages arrive together, their properties are lost.
    """

    @override
    def handle_streaming_diffs(
        self,
        block_fn: BlockFunction,
        data: list[object],
        session_hash: str | None,
        run: str | None,
        final: bool,
        simple_format: bool = False,
    ) -> list[object]:
        expects_diff = not (final or simple_format) and run in self.pending_diff_streams.get(session_hash, {})
        values = super().handle_streaming_diffs(block_fn, data, session_hash, run, final, simple_format=True)
        return [[["replace", [], value]] for value in values] if expects_diff else values


def bind_handler(
    triggers: Trigger | Sequence[Trigger],
    handler: Callable[..., Updates | Iterator[Updates]],
    inputs: Sequence[Block] = (),
    outputs: Sequence[Block] = (),
    *,
    busy_button: gr.Button | None = None,
    pass_selection: bool = False,
) -> Dependency:
    """Run `handler` on each of `triggers`, and show any exception as a toast.

    Args:
        triggers: One event, or several.
        handler: Receives the values of `inputs`, and returns `Updates` or yields them in steps.
        inputs: The components whose values are read when the event fires.
        outputs: Every component that `handler` may update. Duplicates are allowed.
        busy_button: Disabled while `handler` runs.
        pass_selection: Pass the `data-selection` value of the element clicked in an HTML panel as the first argument.
    """

    def run_handler(event: gr.EventData, *values: object) -> Iterator[object]:
        if busy_button:
            yield {busy_button: gr.update(interactive=False)}
        try:
            steps = handler(event.selection, *values) if pass_selection else handler(*values)
            for updates in [steps] if isinstance(steps, dict) else steps:
                yield updates or gr.skip()
        except HumscopeError as error:
            gr.Warning(html.escape(format_error(error)), duration=_ERROR_TOAST_S)
        except Exception:
            logger.exception("An event handler of the web UI failed.")
            gr.Warning("Something unexpected went wrong. The server's log has the details.")
        yield {busy_button: gr.update(interactive=True)} if busy_button else gr.skip()

    add_listener = triggers if callable(triggers) else partial(gr.on, triggers)
    return add_listener(
        run_handler,
        list(inputs),
        list(dict.fromkeys([*outputs, *([busy_button] if busy_button else [])])),
        show_progress="hidden",
        api_visibility="private",
        trigger_mode="once" if busy_button else "always_last",
    )


def create_download_button(label: str, write_file: Callable[..., Path], inputs: Sequence[Block] = ()) -> None:
    """Add a button that generates a file on demand and downloads it.

    Args:
        label: The button's text.
        write_file: Receives a temporary directory and the values of `inputs`, and returns the file that it wrote.
        inputs: As for `bind_handler`.
    """
    button, hidden_file = gr.Button(label, size="md", min_width=130), gr.File(visible=False)

    def generate_file(*values: object) -> Iterator[Updates]:
        yield {hidden_file: None}  # After a failure, the previous file must not be downloaded.
        with tempfile.TemporaryDirectory() as directory:
            cached_path = hidden_file.move_resource_to_block_cache(write_file(Path(directory), *values))
        yield {hidden_file: cached_path}

    generation = bind_handler(button.click, generate_file, inputs, [hidden_file], busy_button=button)
    generation.then(None, hidden_file, js=_START_DOWNLOAD_JS)


def show_toast(message: str) -> None:
    """Show a plain-text success message to the user whose event is being handled."""
    gr.Success(html.escape(message), duration=_SUCCESS_TOAST_S)


def build_scroll_script(element_id: str) -> str:
    """Return JavaScript that scrolls an element into view, after a delay for the layout to settle.

    On a phone, the output is below the controls and would otherwise be off screen.
    """
    return f"""() => setTimeout(() => {{
        const element = document.getElementById("{element_id}"), top = element.getBoundingClientRect().top;
        if (top < 0 || top > innerHeight / 2) element.scrollIntoView();
    }}, 300)"""
