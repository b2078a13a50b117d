"""Generates samples from simulated audio: `PYTHONPATH=tests uv run tests/stored/make_samples.py DIRECTORY NAME...`.

The samples of a released format are never regenerated, so an existing sample is not overwritten. A new format gets its
own DIRECTORY, with only the samples that it affects. The sample "records" holds result tables, and needs "clips" and
"profile" before it; a model needs "clips".
"""

import json
import os
import sys
import tarfile
import tempfile
from contextlib import chdir
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import numpy as np

import humscope
from helpers import stored_samples
from helpers.audio import RATE
from helpers.monitor import add_monitor_event
from humscope.cli.main import main as run_humscope
from humscope.core.console import require_extra
from humscope.core.results import Finding, ModelRef, Result
from humscope.preprocessing.simulator import simulate
from humscope.preprocessing.writing import write_wav
from humscope.storage.history import Feedback, History

FIXED_TIME_S = 1_800_000_000
CLIPS_PER_CLASS = 8
SIMULATOR_ARGUMENTS_BY_KIND = {
    "two-stage": {
        "Normal/spin": ("spin",),
        "Normal/wash": ("wash",),
        "Abnormal/squeal": ("spin", "squeal"),
        "Abnormal/bearing": ("spin", "bearing"),
    },
    "squeezenet": {"healthy": ("spin",), "squeal fault": ("spin", "squeal")},
    "ata-mstf": {"pump/id_00/normal": ("spin",), "pump/id_02/normal": ("wash",)},
}
TRAINING_FLAGS_BY_KIND = {"ata-mstf": ("--preset", "small")}


def simulate_quantized(*arguments, seed):
    """Return 3 s of audio in steps of 1/256, which compresses well."""
    return np.round(simulate(*arguments, duration_s=3, rate=RATE, seed=seed) * 256) / 256


def run_command(*arguments):
    try:
        run_humscope([str(argument) for argument in arguments])
    except SystemExit as error:
        if error.code:
            raise


def make_clips():
    for clip, fault in zip(stored_samples.CLIPS, (None, "squeal"), strict=True):
        path = write_wav(Path(clip), simulate_quantized("spin", fault, seed=99), RATE)
        os.utime(path, (FIXED_TIME_S, FIXED_TIME_S))


def make_profile():
    profile = humscope.learn([simulate_quantized("spin", seed=seed) for seed in range(6)], sample_rate=RATE)
    profile.teach("squeal", [simulate_quantized("spin", "squeal", seed=6)], sample_rate=RATE)
    profile.save(Path("profile"))


def make_network(kind):
    """Train briefly, and quantize the large kernels so that they compress well. Accuracy is irrelevant."""
    require_extra("train", "Making samples")
    import keras

    def save_quantized(model, *arguments, save=keras.Model.save, **options):
        for weight in model.trainable_weights:
            if weight.ndim > 1 and (values := weight.numpy()).size > 2000:
                step = values.std() * (2.5 if model.count_params() > 500_000 else 1)
                weight.assign(np.round(values / step) * step + 0.0)  # Adding 0.0 turns -0.0 into 0.0.
        save(model, *arguments, **options)

    data_directory = Path(f"{kind}-data")
    for seed, (label, arguments) in enumerate(list(SIMULATOR_ARGUMENTS_BY_KIND[kind].items()) * CLIPS_PER_CLASS):
        write_wav(data_directory / label / f"{seed:08}.wav", simulate_quantized(*arguments, seed=seed), RATE)
    flags = ("--arch", kind, "--epochs", 2, *TRAINING_FLAGS_BY_KIND.get(kind, ()))
    with patch.object(keras.Model, "save", save_quantized):
        run_command("train", data_directory, "--out", Path(kind).absolute(), *flags)


def make_result_tables():
    for table in ("results.csv", "results.json", "results.jsonl"):
        run_command("check", stored_samples.CLIPS[0], "--model", "./profile", "--out", Path("records", table))


def make_history():
    model = ModelRef("pump", stored_samples.MODEL_ID, 2)
    finding = Finding("tone", 2590.0, 2610.0, 20.0, 0.0, 3.0, "new tone at 2.6 kHz", hints=["Check the belt."])
    levels = {"threshold": 1.0, "level_dbfs": -26.0}
    normal = Result(file="1.wav", duration_s=3.0, verdict="normal", reason="Pümpe", score=0.5, model=model, **levels)
    abnormal = replace(normal, file="2.wav", verdict="abnormal", score=2.0, findings=[finding])
    with History(Path("history")) as history:
        history.add_check(normal, recorded_time=FIXED_TIME_S, batch_index=0)
        check_id = history.add_check(abnormal, recorded_time=FIXED_TIME_S + 10, batch_index=1)
        add_monitor_event(history, "reading", model, recorded_time=FIXED_TIME_S + 20, score=3.0, **levels)
        alarm_id = add_monitor_event(
            history,
            "alarm",
            model,
            recorded_time=FIXED_TIME_S + 20,
            sink_keys=[stored_samples.SINK_KEY],
            state="alarm",
            alarms=["fault"],
            kind="fault",
            findings=[asdict(finding)],
            score=3.0,
            **levels,
        )
        history.set_feedback(check_id, Feedback(None, 3))
        history.set_feedback(alarm_id, Feedback("false alarm", 4))  # A fault of this name is not a false alarm.
        history.cursors.set_position("pump", Path("recorder"), FIXED_TIME_S * 10**9)


GENERATORS = {
    "clips": make_clips,
    "profile": make_profile,
    "records": make_result_tables,
    "history": make_history,
    **{kind: partial(make_network, kind) for kind in SIMULATOR_ARGUMENTS_BY_KIND},
}


def main(output_directory, names):
    output_directory.mkdir(exist_ok=True)
    answers_path = output_directory / "answers.json"
    answers = stored_samples.read_answers(output_directory) if answers_path.exists() else {}
    for name in names:
        GENERATORS[name]()
        with tarfile.open(output_directory / f"{name}.tar.xz", "x:xz") as archive:
            archive.add(name)
        if name in stored_samples.KINDS:
            model = humscope.load(Path(name))
            answers[name] = [stored_samples.compute_model_answer(model, clip) for clip in stored_samples.CLIPS]
        elif name == "history":
            answers[name] = stored_samples.read_history_answers(Path(name))
        elif name == "records":
            answers["release"] = version("humscope")
        answers_path.write_text(json.dumps(answers, indent=1) + "\n")


if __name__ == "__main__":
    format_directory = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as temp_directory, chdir(temp_directory):
        os.environ["HUMSCOPE_HOME"] = temp_directory
        main(format_directory, sys.argv[2:])
