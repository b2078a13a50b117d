"""The Bearing tab: diagnosis of a rolling bearing from one recording and its geometry."""

from dataclasses import replace
from pathlib import Path

import gradio as gr

from humscope.bearings.diagnosis import DEFAULT_SLIP, MAX_SLIP, BearingResult, diagnose_bearing
from humscope.bearings.geometry import Bearing
from humscope.core.errors import UsageError
from humscope.core.numbers import parse_number
from humscope.report.bearing_report import render_bearing_html, write_bearing_report
from humscope.ui import widgets
from humscope.ui.events import Block, Updates, bind_handler, build_scroll_script, create_download_button
from humscope.ui.rendering import render_macro


class BearingTab:
    """The tab's components and handlers."""

    def __init__(self) -> None:
        self._diagnosis = gr.State()
        with gr.Row():
            with widgets.create_input_column():
                upload = widgets.AudioUpload("bearing", multiple=False)
                with gr.Row():
                    rpm = widgets.create_number_input("Speed (rpm)", "e.g. 1450")
                    ball_count = widgets.create_number_input("Number of balls", "e.g. 9")
                with gr.Row():
                    ball_diameter = widgets.create_number_input("Ball diameter", "e.g. 7.94")
                    pitch_diameter = widgets.create_number_input("Pitch diameter", "e.g. 39.04")
                with gr.Accordion("Contact angle and slip", open=False):
                    contact_angle = widgets.create_number_input("Contact angle (degrees)", "0")
                    slip = widgets.create_number_input("Slip allowed (%)", f"{100 * DEFAULT_SLIP:g}")
                button = gr.Button("Analyse the bearing", variant="primary")
            with widgets.create_output_column("bearing-output"):
                self._output = widgets.create_html_panel(
                    render_macro("introductions.html", "render_bearing_introduction")
                )
                with gr.Row(visible=False, elem_classes="hs-downloads") as self._downloads:
                    create_download_button("Download report", _write_report, [self._diagnosis])
        self._fields = [rpm, ball_count, ball_diameter, pitch_diameter, contact_angle, slip]
        inputs = [*upload.components, *self._fields]
        outputs: list[Block] = [self._output, self._diagnosis, self._downloads]
        bind_handler(button.click, self._diagnose_recording, inputs, outputs, busy_button=button)
        self._output.change(None, js=build_scroll_script("bearing-output"))

    def _diagnose_recording(self, file: str | None, microphone_file: str | None, *texts: str | None) -> Updates:
        path = widgets.collect_audio_paths(file, microphone_file)[-1]
        numbers = (parse_number(text, str(field.label)) for text, field in zip(texts, self._fields, strict=True))
        rpm, ball_count, ball_diameter, pitch_diameter, contact_angle_deg, slip_percent = numbers
        if not (rpm and ball_count and ball_diameter and pitch_diameter):
            raise UsageError("Fill in the speed, the number of balls and both diameters.")
        if ball_count != int(ball_count):
            raise UsageError(f"The number of balls must be a whole number; got {ball_count:g}.")
        bearing = Bearing(
            rpm=rpm,
            balls=int(ball_count),
            ball_diameter=ball_diameter,
            pitch_diameter=pitch_diameter,
            contact_angle_deg=contact_angle_deg or 0.0,
        )
        if slip_percent is not None and not 0 <= slip_percent <= 100 * MAX_SLIP:
            raise UsageError(f"The slip must be 0 to {100 * MAX_SLIP:g}%; got {slip_percent:g}.")
        slip = DEFAULT_SLIP if slip_percent is None else slip_percent / 100
        result = replace(diagnose_bearing(path, bearing, slip=slip), file=path.name)
        return {
            self._output: render_bearing_html(result, bearing),
            self._diagnosis: (result, bearing),
            self._downloads: gr.update(visible=True),
        }


def _write_report(directory: Path, diagnosis: tuple[BearingResult, Bearing]) -> Path:
    return write_bearing_report(directory / "bearing report.html", *diagnosis)
