"""The Train tab: auditing a labelled data set, training a network on it, and evaluating a model."""

from collections.abc import Iterator
from pathlib import Path

import gradio as gr

from humscope.api.jobs import DatasetSource, JobManager
from humscope.api.library import list_model_names
from humscope.core.clip import Role
from humscope.core.errors import UsageError
from humscope.core.numbers import parse_number
from humscope.training.config import NetworkKind
from humscope.ui import widgets
from humscope.ui.events import Block, Trigger, Updates, bind_handler, build_scroll_script, create_download_button
from humscope.ui.job_status import read_job_report, render_job_status
from humscope.ui.rendering import hide_server_directories, render_macro, render_note

_KIND_CHOICES: list[tuple[str, NetworkKind]] = [
    ("Two-stage: normal or abnormal, then which", "two-stage"),
    ("SqueezeNet: a class for each folder", "squeezenet"),
    ("ATA-MSTF: healthy clips of many machines", "ata-mstf"),
]
_ROLES: tuple[Role, ...] = ("healthy", "faulty", "background")
_POLL_INTERVAL_S = 1


class TrainTab:
    """The tab's components and handlers.

    Args:
        job_manager: Runs the trainings and evaluations.
        allow_directories: Whether the user may name a directory of the server instead of uploading a zip.
        open_trigger: Fires when the tab is opened.
    """

    def __init__(self, job_manager: JobManager, *, allow_directories: bool, open_trigger: Trigger) -> None:
        self._job_manager, self._allow_directories = job_manager, allow_directories
        with gr.Row():
            with widgets.create_input_column():
                dataset_inputs = self._create_dataset_inputs()
                audit_button = gr.Button("Audit the data", size="md")
                with gr.Accordion("Train a network", open=True):
                    name = gr.Textbox(label="Name of the new model", max_lines=1)
                    kind = gr.Radio(_KIND_CHOICES, value="two-stage", label="Method")
                    epochs = widgets.create_number_input("Epochs (passes over the data)", "The method's own")
                    train_button = gr.Button("Start training", variant="primary")
                with gr.Accordion("Evaluate a model", open=False):
                    info = "Use recordings that it was not trained on; the report warns of those that were."
                    self._model_dropdown = widgets.create_model_dropdown("Model to evaluate", "evaluate-model", info)
                    evaluate_button = gr.Button("Start the evaluation", size="md")
            with widgets.create_output_column("train-output"):
                self._status = widgets.create_html_panel(element_id="train-status", visible=False)
                self._cancel_button = cancel_button = gr.Button(
                    "Cancel", variant="stop", size="md", visible=False, elem_classes="hs-narrow"
                )
                with gr.Row(visible=False, elem_classes="hs-downloads") as self._downloads:
                    create_download_button("Download the evaluation", self._write_report)
                introduction = render_macro("introductions.html", "render_train_introduction")
                self._audit = widgets.create_html_panel(introduction, element_id="train-audit")
        self._timer = gr.Timer(_POLL_INTERVAL_S, active=False)

        outputs: list[Block] = [self._status, cancel_button, self._downloads, self._timer, self._model_dropdown]
        for button, handler, inputs in (
            (train_button, self._start_training, [name, kind, epochs, *dataset_inputs]),
            (evaluate_button, self._start_evaluation, [self._model_dropdown, *dataset_inputs]),
        ):
            bind_handler(button.click, handler, inputs, [*outputs, self._audit], busy_button=button)
        bind_handler(audit_button.click, self._audit_dataset, dataset_inputs, [self._audit], busy_button=audit_button)
        bind_handler(cancel_button.click, self._cancel_job, [], outputs, busy_button=cancel_button)
        bind_handler([open_trigger, self._timer.tick], self._show_status, [], outputs)
        clicks = [audit_button.click, train_button.click, evaluate_button.click]
        gr.on(clicks, None, js=build_scroll_script("train-output"))

    def parse_dataset(self, zip_file: str | None, directory: str | None, *class_lists: str | None) -> DatasetSource:
        """Return the data set that the inputs describe.

        Args:
            zip_file: The path of the uploaded zip.
            directory: A directory of the server. It has priority over `zip_file`.
            class_lists: The healthy, faulty and background class names, one per line.

        Raises:
            UsageError: If there is no data set, or `directory` is set although directories are not allowed.
        """
        roles = {
            name.strip(): role
            for role, class_list in zip(_ROLES, class_lists, strict=True)
            for name in (class_list or "").splitlines()
            if name.strip()
        }
        if directory and directory.strip():
            if not self._allow_directories:  # A client can send a value for the hidden field.
                raise UsageError("This server is shared, so it does not allow access to its directories. Upload a zip.")
            # The "Copy as path" command of Windows adds quotes.
            return DatasetSource(Path(directory.strip().strip("\"'")).expanduser(), roles)
        if not zip_file:
            raise UsageError("Add the data first: a zip of class folders.")
        return DatasetSource(widgets.require_file(Path(zip_file)), roles)

    def _create_dataset_inputs(self) -> list[Block]:
        zip_file = widgets.create_zip_input("A zip of class folders", "train-zip")
        directory = gr.Textbox(label="Or a folder on this computer", max_lines=1, visible=self._allow_directories)
        with gr.Accordion("Say which classes are healthy", open=False):
            info = "Needed only where the folders' names do not tell. One name a line."
            class_lists = [
                gr.Textbox(label=f"{role.capitalize()} classes", info=info if role == "healthy" else None, max_lines=8)
                for role in _ROLES
            ]
        zip_file.upload(None, outputs=directory, js="() => ''")
        return [zip_file, directory, *class_lists]

    def _audit_dataset(self, *dataset_values: str | None) -> Iterator[Updates]:
        dataset = self.parse_dataset(*dataset_values)
        yield {self._audit: render_note("Auditing…", is_busy=True)}
        try:
            yield {self._audit: render_dataset_audit(dataset)}
        except Exception:
            yield {self._audit: ""}
            raise

    def _start_training(
        self, name: str | None, kind: NetworkKind, epochs_text: str | None, *dataset_values: str | None
    ) -> Updates:
        epochs = parse_number(epochs_text, "Epochs")
        if epochs is not None and (epochs < 1 or epochs % 1):
            raise UsageError(f"The number of epochs must be a whole number, 1 or more; got {epochs:g}.")
        dataset = self.parse_dataset(*dataset_values)
        self._job_manager.start_training(dataset, name or "", kind=kind, epochs=int(epochs) if epochs else None)
        return self._show_status() | {self._audit: ""}

    def _start_evaluation(self, name: str | None, *dataset_values: str | None) -> Updates:
        if not name:
            raise UsageError("Choose the model to evaluate.")
        self._job_manager.start_evaluation(self.parse_dataset(*dataset_values), name)
        return self._show_status() | {self._audit: ""}

    def _cancel_job(self) -> Updates:
        self._job_manager.cancel_job()
        return self._show_status()

    def _show_status(self) -> Updates:
        job = self._job_manager.latest_job
        if job is None:
            return {self._model_dropdown: gr.update(choices=widgets.list_model_choices())}
        state = job.state
        trained_name = job.model_name if state == "done" and job.model_name in list_model_names() else None
        updates: Updates = {
            self._status: gr.update(value=render_job_status(job, state, trained_name), visible=True),
            self._cancel_button: gr.update(visible=state == "running"),
            self._downloads: gr.update(visible=state == "done" and job.report_path is not None),
            self._timer: gr.Timer(active=state == "running"),
        }
        if state != "running":
            selection = {"value": trained_name} if trained_name else {}
            updates[self._model_dropdown] = gr.update(choices=widgets.list_model_choices()) | selection
        return updates

    def _write_report(self, directory: Path) -> Path:
        job = self._job_manager.latest_job
        report = read_job_report(job) if job else None
        if report is None:
            raise UsageError("Another job has started since. Evaluate the model again.")
        path = directory / "evaluation report.html"
        path.write_text(report, encoding="utf-8")
        return path


def render_dataset_audit(dataset: DatasetSource) -> str:
    """Audit `dataset`, and return its findings and classes as HTML.

    Raises:
        DataError: If `dataset` cannot be opened.
    """
    from humscope.training.auditing import audit_folder  # Deferred: it imports SciPy and scikit-learn.

    with dataset.open_directory() as directory:
        audit = audit_folder(directory, roles=dataset.roles)
    findings = [(finding, hide_server_directories(finding.message, directory)) for finding in audit.findings]
    return render_macro("train.html", "render_audit", name=dataset.path.name, findings=findings, clips=audit.clips)
