from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from humscope.core.clip import Clip, parse_layout
from humscope.core.results import Result
from humscope.evaluation.dcase import compute_dcase_metrics, write_submission
from humscope.evaluation.predictions import Prediction

SCORE_LISTS = st.lists(st.integers(0, 5), min_size=1, max_size=8)


def build_prediction(path, score):
    entry = parse_layout(Path(path))
    clip = Clip(Path(path), entry.label, entry.role, columns=entry.columns)
    verdict = "cannot_judge" if score is None else "abnormal" if score > 0.5 else "normal"
    return Prediction(clip, Result(verdict=verdict, reason="", score=score, threshold=0.5))


def build_machine_predictions(machine_type, machine_number, healthy_scores, faulty_scores):
    return [
        build_prediction(f"/data/{machine_type}/test/{condition}_id_{machine_number:02}_{index:08}.wav", score)
        for condition, scores in (("normal", healthy_scores), ("anomaly", faulty_scores))
        for index, score in enumerate(scores)
    ]


def test_2020_metrics_average_over_machines_then_types():
    metrics = compute_dcase_metrics(
        build_machine_predictions("fan", 0, [0.1, 0.4], [0.35, 0.8])
        + build_machine_predictions("fan", 2, [1], [2])
        + build_machine_predictions("pump", 0, [1], [1])
    )
    assert metrics["machines"]["fan/id_00"]["auc"] == 0.75
    assert metrics["machines"]["fan/id_00"]["pauc"] == pytest.approx(0.736842)
    fan = metrics["types"]["fan"]
    assert (fan["auc"], fan["mauc"], fan["pooled_auc"]) == pytest.approx((0.875, 0.75, 6 / 9))
    assert (metrics["average"]["auc"], metrics["average"]["mauc"]) == (0.6875, 0.625)
    assert metrics["official_score"] is None


def test_domain_auc_uses_faulty_clips_of_both_domains():
    scores = {
        "source_test_normal": 0.1,
        "target_test_normal": 0.6,
        "source_test_anomaly": 0.4,
        "target_test_anomaly": 0.9,
    }
    metrics = compute_dcase_metrics(
        build_prediction(f"/data/fan/test/section_00_{name}_0000_a_1.wav", score) for name, score in scores.items()
    )
    section = metrics["machines"]["fan/section_00"]
    assert (section["source_auc"], section["target_auc"]) == (1.0, 0.5)
    assert metrics["official_score"] == pytest.approx(3 / (1 + 2 + 1 / 0.736842))


@given(SCORE_LISTS, SCORE_LISTS)
def test_auc_is_the_fraction_of_correctly_ranked_pairs(healthy_scores, faulty_scores):
    pairs = [(faulty > healthy) + (faulty == healthy) / 2 for healthy in healthy_scores for faulty in faulty_scores]
    metrics = compute_dcase_metrics(build_machine_predictions("fan", 0, healthy_scores, faulty_scores))
    assert metrics["average"]["auc"] == pytest.approx(sum(pairs) / len(pairs))


def test_unscored_clip_is_counted_and_ranks_highest():
    metrics = compute_dcase_metrics(build_machine_predictions("fan", 0, [0.1, None], [0.9]))["machines"]["fan/id_00"]
    assert (metrics["unscored"], metrics["auc"]) == (1, 0.5)


def test_metrics_require_healthy_and_faulty_clips():
    unlabelled = build_prediction("/data/fan/test/id_00_00000009.wav", 1)
    assert compute_dcase_metrics([*build_machine_predictions("fan", 0, [1], []), unlabelled]) is None


def test_submission_files_follow_the_challenge_format(tmp_path):
    scores = {
        "/data/fan/test/id_05_00000000.wav": 1e-20,
        "/data/ToyTank/test/section_00_0001.flac": 0.75,
        "/data/ToyTank/test/section_00_0000.wav": 0.25,
        "/data/pump/id_00/normal/0.wav": 1.0,
        "/data/pump/id_00/abnormal/0.wav": 2.0,
    }
    paths = write_submission(tmp_path, [build_prediction(path, score) for path, score in scores.items()])
    assert {path.name: path.read_text() for path in paths} == {
        "anomaly_score_fan_id_05.csv": "id_05_00000000.wav,1e-20\n",
        "anomaly_score_ToyTank_section_00_test.csv": "section_00_0000.wav,0.25\nsection_00_0001.wav,0.75\n",
        "decision_result_ToyTank_section_00_test.csv": "section_00_0000.wav,0\nsection_00_0001.wav,1\n",
        "anomaly_score_pump_id_00.csv": "abnormal/0.wav,2.0\nnormal/0.wav,1.0\n",
    }
