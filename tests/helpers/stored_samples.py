"""Access to the samples in tests/stored. Every release must reproduce the answers.json of each format."""

import json
import tarfile
from dataclasses import asdict
from pathlib import Path

from humscope.storage.history import History

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
FORMAT_1_DIRECTORY = STORED_DIRECTORY / "format-1"
FORMAT_2_DIRECTORY = STORED_DIRECTORY / "format-2"
KINDS = ("profile", "two-stage", "squeezenet", "ata-mstf")
CLIPS = ("clips/healthy.wav", "clips/faulty.wav")
MODEL_ID = "0123456789abcdef"
SINK_KEY = "mqtt:pump"
_ATA_MACHINE = "pump/id_00"


def unpack_sample(name, output_directory, format_directory=FORMAT_1_DIRECTORY):
    """Extract the sample `name` into `output_directory`, and return its path."""
    with tarfile.open(format_directory / f"{name}.tar.xz") as archive:
        archive.extractall(output_directory, filter="data")
    return output_directory / name


def read_answers(format_directory=FORMAT_1_DIRECTORY):
    return json.loads((format_directory / "answers.json").read_text())


def compute_model_answer(model, clip):
    """Return a flat dict, for `pytest.approx`. It omits a profile's scores, which a release may improve."""
    result = model.check(clip, machine=_ATA_MACHINE if model.kind == "ata-mstf" else None)
    answer = {"verdict": result.verdict, "cause": result.cause, "label": result.label, "id": result.model.id}
    if model.kind == "profile":
        return answer | {"revision": result.model.revision}
    answer |= {"score": result.score, "threshold": result.threshold, **(result.probabilities or {})}
    # Raw outputs also cover the networks that the verdict does not depend on, such as the other Stage-2 head.
    for name, inputs in model.get_network_inputs(model.open(clip)).items():
        outputs = model.networks[name].run(*inputs)
        answer |= {f"{name} {index}": float(output[0].flat[0]) for index, output in enumerate(outputs)}
    return answer


def read_history_answers(history_directory):
    with History(history_directory) as history:
        return {
            "entries": list(map(asdict, history.list_entries(MODEL_ID))),
            "trend": list(map(asdict, history.get_trend(MODEL_ID))),
            "unsent": [alert["id"] for alert in history.outbox.list_pending(SINK_KEY)],
            "folder_position": history.cursors.get_position("pump", Path("recorder")),
        }
