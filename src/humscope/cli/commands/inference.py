"""The commands `check`, `watch`, `bearing` and `app`."""

import json
import logging
import os
import signal
import sys
import threading
from collections import Counter, deque
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from humscope.cli.options import AsJson, Channel, FixedMicrophone, Machine, ModelName, Paths, Report
from humscope.core.errors import UsageError
from humscope.core.outputs import HTML_SIGNATURE, check_replaceable

logger = logging.getLogger(__name__)

_FILE_ERROR_EXIT_CODE, _FAIL_ON_EXIT_CODE = 1, 3
_MAX_NAMED_SKIPPED_FILES = 3


def run_check(
    paths: Paths,
    model_name: ModelName = None,
    as_json: AsJson = False,
    table_path: Annotated[
        Path | None, typer.Option("--out", metavar="TABLE", help="Write a .csv, .json or .jsonl table, or resume it.")
    ] = None,
    force: Annotated[
        bool,
        typer.Option("--force", help="Replace the table instead of resuming it, and any file at --report or --labels."),
    ] = False,
    report: Report = None,
    label_directory: Annotated[
        Path | None, typer.Option("--labels", metavar="DIR", help="Write Audacity label tracks to this directory.")
    ] = None,
    add_to_history: Annotated[
        bool, typer.Option("--history", help="Add these checks to the machine's history.")
    ] = False,
    fail_on: Annotated[
        str, typer.Option(metavar="VERDICTS", help="Exit with 3 on any of these verdicts, as in abnormal,cannot_judge.")
    ] = "",
    channel: Channel = None,
    machine: Machine = None,
    fixed_microphone: FixedMicrophone = False,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on the Dask cluster of this scheduler.")
    ] = None,
) -> None:
    """Check recordings, by default with the bundled washer model."""
    from humscope.api.checks import HistoryRecorder
    from humscope.batch.job import CheckKeywords, check_file
    from humscope.batch.labels import LabelWriter
    from humscope.batch.runner import BatchItem, check_batch
    from humscope.cli.output import BatchPrinter, format_status_counts
    from humscope.core.formatting import format_count
    from humscope.core.results import CheckFailure, CheckOutcome
    from humscope.kinds.base import load
    from humscope.report.summary import Status, get_status
    from humscope.storage.history import History

    failing_verdicts = _parse_verdicts(fail_on)
    if report:
        check_replaceable(report, HTML_SIGNATURE, force=force)
    model = load(model_name)
    options = CheckKeywords(channel=channel, machine=machine, fixed_microphone=fixed_microphone)
    printer = BatchPrinter(as_json=as_json, has_table=table_path is not None)
    labels = LabelWriter(label_directory, paths, force=force) if label_directory else None
    counts: Counter[Status] = Counter()

    def process_item(item: BatchItem) -> CheckOutcome:
        printer.print_item(item)
        counts[get_status(item.outcome)] += 1
        if not item.is_resumed:
            if labels:
                labels.write_track(item.outcome)
            recorder.add_outcome(item.outcome)
        elif labels and (file := item.outcome.file) and not labels.has_track(file):
            outcome = check_file(model, file, **options)  # A resumed result has no findings.
            if isinstance(outcome, CheckFailure):
                logger.warning("%s gets no label track: %s", file, outcome.error)
            labels.write_track(outcome)
        return item.outcome

    skipped_count, skipped_names = 0, list[str]()

    def count_skipped_file(path: Path) -> None:
        nonlocal skipped_count
        skipped_count += 1
        if skipped_count <= _MAX_NAMED_SKIPPED_FILES:
            skipped_names.append(repr(path.name))

    batch = check_batch(
        model, paths, options, table_path=table_path, force=force, scheduler=scheduler, on_skipped=count_skipped_file
    )
    with (
        History() if add_to_history else nullcontext() as history,
        closing(batch) as items,
    ):
        recorder = HistoryRecorder(history, options, as_batch=False)
        outcomes = map(process_item, items)
        if report:
            from humscope.report.check_report import write_check_report

            write_check_report(report, outcomes, lambda file: model.explain(file, **options))
        else:
            deque(outcomes, maxlen=0)  # Consumes the iterator without storing it.
    if skipped_count:
        names = ", ".join(sorted(skipped_names) + ["..."] * (skipped_count > len(skipped_names)))
        skipped = format_count(skipped_count, "other file")
        logger.info("%s Left out %s, not of an audio or video type: %s", format_status_counts(counts), skipped, names)
    elif counts.total() > 1 or table_path:
        logger.info(format_status_counts(counts))
    has_conflicts = bool(labels and labels.conflict_count)
    for path in filter(None, (table_path, report, None if has_conflicts else label_directory)):
        logger.info("Saved %s", path)
    if failing_verdicts & counts.keys():
        raise typer.Exit(_FAIL_ON_EXIT_CODE)
    if counts["error"] or has_conflicts:
        raise typer.Exit(_FILE_ERROR_EXIT_CODE)


def _parse_verdicts(text: str) -> set[str]:
    from humscope.core.results import Verdict

    valid_verdicts = get_args(Verdict.__value__)
    verdicts = {word.strip().lower().replace("-", "_").replace(" ", "_") for word in text.split(",")} - {""}
    if unknown_verdicts := verdicts.difference(valid_verdicts):
        raise UsageError(
            f'--fail-on takes {", ".join(valid_verdicts)}, joined by commas; got "{min(unknown_verdicts)}".'
        )
    return verdicts


def run_watch(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="mic, mic:DEVICE, an rtsp:// or http:// address, a recorder's directory, a file to replay, or a .toml "
            "settings file.",
        ),
    ],
    model_name: ModelName = None,
    as_json: AsJson = False,
    name: Annotated[str | None, typer.Option(help="The machine's name in alerts. Default: the model's name.")] = None,
    must_run: Annotated[bool, typer.Option("--must-run", help="Raise an alarm if the machine stops.")] = False,
    persist_s: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="The duration of abnormal audio that raises an alarm. Default: 40."),
    ] = None,
    clear_s: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="The duration of normal audio that clears an alarm. Default: 60."),
    ] = None,
    lost_after_s: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="The timeout for receiving audio. Default: 10, or 120 for a directory."),
    ] = None,
    mqtt: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", envvar="HUMSCOPE_MQTT", help="Publish to this broker: mqtt://USER:PASSWORD@HOST:PORT."
        ),
    ] = None,
    webhook: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", envvar="HUMSCOPE_WEBHOOK", help="Post each alert to this URL, as JSON."),
    ] = None,
    audio_budget_mb: Annotated[
        float | None,
        typer.Option("--sound-budget-mb", metavar="MB", help="The disk space for alarm audio. Default: 500."),
    ] = None,
    channel: Channel = None,
    machine: Machine = None,
    fixed_microphone: FixedMicrophone = False,
) -> None:
    """Monitor a machine, and raise an alarm when a change persists."""
    from humscope.cli.output import format_event
    from humscope.monitor.config import MachineSettings, WatchSettings, read_settings
    from humscope.monitor.runner import run_monitors

    machine_options = {
        "model": model_name,
        "name": name,
        "must_run": must_run or None,
        "persist_s": persist_s,
        "clear_s": clear_s,
        "lost_after_s": lost_after_s,
        "channel": channel,
        "machine": machine,
        "fixed_microphone": fixed_microphone or None,
    }
    # `MachineSettings` validates the types at run time.
    overrides: dict[str, Any] = {key: value for key, value in machine_options.items() if value is not None}
    if "://" in source or not source.lower().endswith(".toml"):
        settings = WatchSettings(machines=(MachineSettings(source=source, **overrides),))
    elif overrides:
        raise UsageError(f"with a settings file, set {', '.join(overrides)} for each machine in it.", path=source)
    else:
        settings = read_settings(Path(source))
    settings = settings.apply_overrides(mqtt=mqtt, webhook=webhook, sound_budget_mb=audio_budget_mb)
    stop_event = threading.Event()
    previous_handlers = {
        number: signal.signal(number, lambda *_: stop_event.set()) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        run_monitors(
            settings, lambda event: typer.echo(json.dumps(event) if as_json else format_event(event)), stop_event
        )
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def run_bearing(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Audio or vibration, recorded at a constant speed.")],
    rpm: Annotated[float, typer.Option(help="The shaft speed, in revolutions per minute.")],
    balls: Annotated[int, typer.Option(help="The number of balls or rollers in one row.")],
    ball_diameter: Annotated[float, typer.Option(help="The diameter of a ball or roller, in any unit.")],
    pitch_diameter: Annotated[
        float, typer.Option(help="The diameter of the circle through the ball centers, in the same unit.")
    ],
    contact_angle: Annotated[float, typer.Option(help="The contact angle, in degrees.")] = 0.0,
    slip: Annotated[
        float, typer.Option(help="The fraction by which the true fault frequencies may differ, up to 0.05.")
    ] = 0.02,
    channel: Channel = None,
    report: Report = None,
    force: Annotated[bool, typer.Option("--force", help="Replace any file that --report names.")] = False,
    as_json: AsJson = False,
) -> None:
    """Diagnose a rolling bearing from its envelope spectrum."""
    from humscope.bearings.diagnosis import diagnose_bearing, format_part_name
    from humscope.bearings.geometry import Bearing

    if report:
        check_replaceable(report, HTML_SIGNATURE, force=force)
    bearing = Bearing(
        rpm=rpm,
        balls=balls,
        ball_diameter=ball_diameter,
        pitch_diameter=pitch_diameter,
        contact_angle_deg=contact_angle,
    )
    result = diagnose_bearing(file, bearing, channel=channel, slip=slip)
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        print(f"{file}: {result.headline}. {result.reason}")
        if result.band:
            print(f"  Most impulsive band: {result.band.low_hz:g} to {result.band.high_hz:g} Hz")
        for part, comb in result.parts.items():
            levels = ", ".join(f"{level_db:.0f}" for level_db in comb.harmonics_db)
            print(f"  {format_part_name(part):<10} {comb.expected_hz:7.1f} Hz   harmonics above the noise: {levels} dB")
    if report:
        from humscope.report.bearing_report import write_bearing_report

        write_bearing_report(report, result, bearing)


def run_app(
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback requires HUMSCOPE_PASSWORD.")
    ] = "127.0.0.1",
    port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, help="The port to listen on. Default: the first free port from 7860."),
    ] = None,
    certificate: Annotated[Path | None, typer.Option(help="A PEM certificate, for HTTPS.")] = None,
    key: Annotated[Path | None, typer.Option(help="The certificate's private key.")] = None,
    open_browser: Annotated[bool, typer.Option("--open", help="Open the web UI in a browser.")] = False,
) -> None:
    """Serve the web UI."""
    from humscope.ui.server import PASSWORD_VARIABLE, Access, is_loopback, serve_app

    # An option would be visible to other users in the process list. It is removed so that jobs do not inherit it.
    password = os.environ.pop(PASSWORD_VARIABLE, None) or None
    if password is None and not is_loopback(host) and sys.stdin.isatty():
        password = typer.prompt("Choose a password for the web UI", hide_input=True, confirmation_prompt=True, err=True)
    serve_app(Access(host, password), port=port, certificate=certificate, key=key, open_browser=open_browser)
