import logging
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest

from humscope.core.clip import Clip
from humscope.core.console import Progress
from humscope.core.errors import DataError
from humscope.training.fitting import ClassifierFitter, compute_focal_loss, split_for_calibration
from humscope.training.record import TrainingRecord
from humscope.training.sampling import Examples


def build_group(group, count):
    return [Clip(Path(f"{group}/{index}.wav"), "fault", "faulty", group=group) for index in range(count)]


def fit_linear_classifier(descriptors, epochs):
    count = len(descriptors)
    examples = Examples(descriptors, np.empty((count, 0, 1)), np.arange(count), np.zeros(count, int))
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2, activation="softmax")])
    fitter = ClassifierFitter(model, "linear", "compact", examples, record=TrainingRecord(), seed=0, batch_size=2)
    fitter.fit_examples(np.ones(count, bool), np.eye(2)[np.arange(count) % 2], epochs)


def test_each_validation_group_is_divided_between_training_and_calibration():
    train, first, second = build_group("a", 3), build_group("b", 12), build_group("c", 3)
    final, calibration = split_for_calibration(train + first + second, train, first + second)
    assert calibration == first[6:] + second[2:]
    assert final == train + first[:6] + second[:2]


def test_only_clip_of_a_validation_group_is_trained_on():
    train, validation = build_group("a", 3), build_group("b", 1)
    assert split_for_calibration(train + validation, train, validation) == (train + validation, [])


def test_single_clip_groups_are_pooled_for_calibration():
    train, validation = build_group("a", 3), [clip for group in "bcde" for clip in build_group(group, 1)]
    assert split_for_calibration(train + validation, train, validation) == (train + validation[:2], validation[2:])


def test_clip_that_overlaps_a_calibration_clip_is_not_trained_on():
    train, validation = build_group("a", 3), build_group("b", 4)
    validation[1] = replace(validation[1], overlaps=frozenset({validation[2].path}))
    assert split_for_calibration(train + validation, train, validation) == (train + validation[:1], validation[2:])


def test_each_epoch_logs_a_progress_event(caplog):
    caplog.set_level(logging.INFO, "humscope")
    fit_linear_classifier(np.ones((4, 1), np.float32), epochs=2)
    events = [record.progress for record in caplog.records if record.name == "humscope.training.record"]
    assert events == [Progress("linear", 1, 2, "epoch"), Progress("linear", 2, 2, "epoch")]


def test_divergence_stops_training():
    with pytest.raises(DataError, match="the loss is nan in epoch 1"):
        fit_linear_classifier(np.full((4, 1), np.nan, np.float32), epochs=2)


def test_focal_loss_discounts_well_classified_examples():
    probabilities = np.array([0.9, 0.2])
    loss = compute_focal_loss(np.eye(2)[[0, 0]], np.column_stack([probabilities, 1 - probabilities]))
    np.testing.assert_allclose(loss, -((1 - probabilities) ** 2) * np.log(probabilities), rtol=1e-5)
