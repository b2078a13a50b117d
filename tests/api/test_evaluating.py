import json
import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import override

import msgspec
import numpy as np
import pytest

import humscope
from helpers.simulated_datasets import write_class
from humscope.api.evaluating import evaluate_folder
from humscope.core.results import Result
from humscope.evaluation.predictions import compute_fingerprints
from humscope.evaluation.schemas import Metrics
from humscope.kinds.base import Model
from humscope.storage.model_store import create_meta
from humscope.training import cross_validation
from humscope.training.datasets import read_dataset
from humscope.training.splits import hold_out


class StubModel(Model):
    """Returns `get_result(path)` for a file, and classifies an array by its level alone."""

    kind = "stub"
    sample_rate = 8000

    def __init__(self, get_result, **meta):
        super().__init__(None, {**create_meta(self.kind), **meta})
        self.get_result = get_result

    @override
    def score_recording(self, recording, options):
        level = float(recording.read().std())
        if recording.file:
            return self.get_result(Path(recording.file))
        return build_two_stage_result("abnormal" if level > 0.012 else "normal")

    @override
    def stream_embeddings(self, recording):
        raise NotImplementedError


class MultiMachineStubModel(StubModel):
    machines = ("fan/section_00",)


def build_two_stage_result(stage1_class, stage2_class="spin", confidence=0.9):
    score = confidence if stage1_class == "abnormal" else 1 - confidence
    return Result(
        verdict=stage1_class,
        reason="<b>because</b>",
        score=score,
        threshold=0.5,
        stage1_class=stage1_class,
        stage1_confidence=confidence,
        stage1_probabilities={"abnormal": score, "normal": 1 - score},
        stage2_class=stage2_class,
        stage2_confidence=0.8,
        stage2_probabilities={"spin": 0.5, "wash": 0.5},
    )


def predict_correctly(path):
    return build_two_stage_result(*path.parts[-3:-1])


def predict_normal(path):
    return build_two_stage_result("normal")


def get_counts(proportion):
    return proportion["hits"], proportion["clips"]


def run_evaluation(data_directory, model=None, *, robustness_clips=0, **options):
    """Evaluate into the sibling directory "output", and check that metrics.json has the result and fits its schema."""
    output_directory = data_directory.parent / "output"
    metrics = evaluate_folder(data_directory, output_directory, model, robustness_clips=robustness_clips, **options)
    content = (output_directory / "metrics.json").read_text()
    assert json.loads(content) == metrics
    assert msgspec.json.decode(content, type=Metrics) == metrics
    return metrics


@pytest.fixture
def data_directory(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def washer_directory(data_directory):
    """Five clips of each of normal/spin, normal/wash, abnormal/spin and abnormal/wash."""
    for parent, fault in (("normal", None), ("abnormal", "squeal")):
        for mode in ("spin", "wash"):
            write_class(data_directory, f"{parent}/{mode}", mode, fault, count=5, duration_s=1.2)
    return data_directory


def test_metrics_match_manual_calculation(washer_directory):
    write_class(washer_directory, "normal/background", "room", count=2)
    rejection = Result(verdict="cannot_judge", cause="unfamiliar", reason="")
    overrides = {
        washer_directory / "abnormal/spin/00.wav": build_two_stage_result("normal", confidence=0.99),
        washer_directory / "normal/spin/00.wav": build_two_stage_result("abnormal", confidence=0.6),
        washer_directory / "normal/spin/01.wav": build_two_stage_result("normal", "wash"),
        washer_directory / "normal/wash/00.wav": rejection,
        washer_directory / "normal/background/00.wav": rejection,
    }
    metrics = run_evaluation(washer_directory, StubModel(lambda path: overrides.get(path) or predict_correctly(path)))

    verdict = metrics["verdict"]
    assert get_counts(verdict["accuracy"]) == get_counts(metrics["stage1"]["accuracy"]) == (17, 20)
    assert verdict["confusion"]["counts"] == [[8, 1, 1], [1, 9, 0]]
    assert verdict["macro_f1"]["value"] == pytest.approx((16 / 19 + 18 / 20) / 2)
    assert get_counts(verdict["given_a_verdict"]) == (19, 20)
    assert get_counts(verdict["false_alarms"]) == get_counts(verdict["missed_faults"]) == (1, 10)
    assert get_counts(metrics["stage2"]["accuracy"]) == (16, 17)
    assert get_counts(metrics["hierarchical_accuracy"]) == (16, 20)
    assert get_counts(metrics["background_refused"]) == (1, 2)
    assert metrics["roc"]["auc"]["value"] == pytest.approx(0.9)
    assert metrics["stage1"]["ece"] == pytest.approx((0.6 + abs(17 * 0.9 + 0.99 - 17)) / 19)
    assert metrics["worst_clips"][0]["file"].endswith("abnormal/spin/00.wav")
    assert metrics["worst_clips"][-1]["verdict"] == "cannot_judge"


def test_clips_of_an_unreached_head_count_as_incorrect(washer_directory):
    model = StubModel(lambda path: build_two_stage_result("normal", path.parent.name))
    assert run_evaluation(washer_directory, model)["hierarchical_accuracy"]["value"] == 0.5


def test_unknown_class_names_map_to_stage1_classes_by_role(data_directory):
    write_class(data_directory, "good", count=3)
    write_class(data_directory, "worn", count=3)
    metrics = run_evaluation(data_directory, StubModel(predict_normal))
    assert metrics["stage1"]["confusion"]["counts"] == [[0, 3], [0, 3]]
    assert metrics["stage2"] is metrics["hierarchical_accuracy"] is None


def test_single_stage_model_supplies_the_class_roles(data_directory):
    write_class(data_directory, "a", count=3)
    write_class(data_directory, "b", count=2)
    result = Result(verdict="normal", reason="", score=0.3, label="a", probabilities={"a": 0.7, "b": 0.3})
    metrics = run_evaluation(data_directory, StubModel(lambda path: result, roles={"a": "healthy", "b": "faulty"}))
    assert metrics["classes"]["per_class"]["a"] == {"clips": 3, "precision": 0.6, "recall": 1, "f1": 0.75}
    assert metrics["classes"]["ece"] == pytest.approx(0.1)


def test_renamed_training_clips_are_recognized(washer_directory):
    train_clips = read_dataset(washer_directory)[:3]
    model = StubModel(predict_correctly, training_clips=compute_fingerprints(train_clips))
    train_clips[0].path.rename(train_clips[0].path.with_name("renamed.wav"))
    metrics = run_evaluation(washer_directory, model)
    assert "training data held 3 of the 20 test clips" in metrics["warnings"][0]
    assert metrics["in_training"]["other_clips"]["accuracy"]["clips"] == 17


def test_level_based_model_fails_in_added_noise(data_directory):
    write_class(data_directory, "normal", count=4, transform=lambda samples: 0.01 * samples / samples.std())
    robustness = run_evaluation(data_directory, StubModel(predict_normal), robustness_clips=3)["robustness"]
    hit_counts = {condition: rates["accuracy"]["hits"] for condition, rates in robustness["conditions"].items()}
    assert hit_counts["As recorded"] == hit_counts["Background noise, SNR 20 dB"] == 3
    assert hit_counts["Background noise, SNR 0 dB"] == 0
    assert robustness["noise"] == "simulated pink noise"


def test_breakdown_uses_table_columns_and_report_escapes_them(washer_directory):
    clips = read_dataset(washer_directory)
    rows = (f"{clip.path},g{index % 4},{'<i>full' if index < 5 else 'half'}" for index, clip in enumerate(clips))
    (washer_directory / "groups.csv").write_text("\n".join(["file,group,Drum load", *rows]))
    metrics = run_evaluation(washer_directory, StubModel(lambda path: build_two_stage_result("abnormal")))
    accuracies = {value: rates["accuracy"]["value"] for value, rates in metrics["breakdown"]["drum load"].items()}
    assert accuracies == {"<i>full": 1, "half": pytest.approx(1 / 3)}
    html = (washer_directory.parent / "output" / "report.html").read_text()
    assert "&lt;i&gt;full" in html
    assert "&lt;b&gt;because" in html
    assert {url[:15] for url in re.findall(r'(?:src|href)="([^"]*)', html)} == {"data:image/png;"}


def test_cross_validation_never_tests_on_a_training_group(washer_directory, monkeypatch):
    groups = {str(clip.path): f"machine {index % 5}" for index, clip in enumerate(read_dataset(washer_directory))}
    (washer_directory / "groups.csv").write_text("\n".join(["file,group", *map(",".join, groups.items())]))
    train_groups = set()

    def record_train_groups(clips, model_directory, **options):
        train_groups.clear()
        train_groups.update(clip.group for clip in clips)

    def reject_train_groups(path):
        result = predict_correctly(path)
        return replace(result, verdict="cannot_judge") if groups[str(path)] in train_groups else result

    monkeypatch.setattr(cross_validation, "train_clips", record_train_groups)
    monkeypatch.setattr(cross_validation, "load", lambda model_directory: StubModel(reject_train_groups))
    metrics = run_evaluation(washer_directory)
    assert (metrics["verdict"]["accuracy"]["hits"], len(metrics["folds"])) == (20, 5)


def test_split_description_is_logged_once_for_all_folds(washer_directory, monkeypatch, caplog):
    clips = read_dataset(washer_directory)
    monkeypatch.setattr(cross_validation, "train_clips", lambda *arguments, **options: hold_out(clips))
    monkeypatch.setattr(cross_validation, "load", lambda model_directory: StubModel(predict_correctly))
    with caplog.at_level(logging.INFO, "humscope"):
        run_evaluation(washer_directory, folds=3)
    assert caplog.text.count("runs of consecutive clips") == 1


def test_profile_warning_is_logged_once_for_all_folds(data_directory, caplog):
    write_class(data_directory, "healthy", count=10, duration_s=5.0, rate=16_000)
    clips = read_dataset(data_directory)
    list(cross_validation.train_fold_models([(clips, clips)] * 2, arch="profile"))
    messages = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert len(messages) == len(set(messages)) > 0


def test_cli_cross_validates_profiles_despite_an_unreadable_file(data_directory, run_cli, tmp_path):
    write_class(data_directory, "healthy", count=16, duration_s=5.0, rate=16_000)
    faulty_paths = write_class(data_directory, "faulty", fault="squeal", count=5, duration_s=5.0, rate=16_000)
    faulty_paths[0].write_text("not audio")
    flags = ("--arch", "profile", "--folds", 2, "--robustness-clips", 1, "--out", tmp_path / "output")
    exit_code, output, errors = run_cli("evaluate", data_directory, *flags)
    metrics = json.loads((tmp_path / "output" / "metrics.json").read_text())
    assert (exit_code, metrics["clips"], metrics["roc"]["auc"]["value"]) == (1, 20, 1)
    assert "Verdict accuracy" in output
    assert "00.wav: not audio" in errors
    assert "runs of consecutive clips" in metrics["warnings"][0]


@pytest.mark.parametrize(("model_type", "compare_profiles"), [(StubModel, True), (MultiMachineStubModel, None)])
def test_dcase_set_keeps_its_split_and_is_compared_with_profiles(
    tmp_path, data_directory, model_type, compare_profiles
):
    for name, fault, count in (("train_normal", None, 10), ("test_normal", None, 4), ("test_anomaly", "squeal", 4)):
        split_directory = data_directory / "fan" / name.split("_")[0]
        split_directory.mkdir(parents=True, exist_ok=True)
        for index, path in enumerate(
            write_class(tmp_path, name, fault=fault, count=count, duration_s=5.0, rate=16_000)
        ):
            path.rename(split_directory / f"section_00_{['source', 'target'][index % 2]}_{name}_{index:04}.wav")
    metrics = run_evaluation(data_directory, model_type(predict_normal), compare_profiles=compare_profiles)
    assert metrics["clips"] == 8
    assert (metrics["dcase"]["average"]["auc"], metrics["dcase_profiles"]["official_score"]) == (0.5, 1)
    scores = np.loadtxt(tmp_path / "output/submission/anomaly_score_fan_section_00_test.csv", str, delimiter=",")
    assert len(scores) == 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "x", "--epochs", 1], "cannot be used with --model"),
        (["--arch", "profile", "--epochs", 1], "does not apply"),
        (["--compare-profiles"], "DCASE layout"),
    ],
)
def test_conflicting_flags_are_usage_errors(washer_directory, run_cli, tmp_path, flags, message):
    exit_code, _, errors = run_cli("evaluate", washer_directory, "--out", tmp_path / "output", *flags)
    assert exit_code == 2
    assert message in errors


def test_the_top_level_functions_evaluate_and_audit_without_writing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, fault in (("healthy", None), ("faulty", "squeal")):
        write_class(tmp_path / "data", name, fault=fault, count=3)
    model = StubModel(lambda path: build_two_stage_result("abnormal" if path.parent.name == "faulty" else "normal"))
    metrics = humscope.evaluate("data", model, robustness_clips=0)
    assert [path.name for path in tmp_path.iterdir() if path.name != "home"] == ["data"]
    assert metrics == humscope.evaluate("data", model, out="results", robustness_clips=0)
    assert json.loads((tmp_path / "results/metrics.json").read_text()) == metrics
    (tmp_path / "data/empty").mkdir()
    assert "empty_class" in [finding.kind for finding in humscope.audit("data").findings]
