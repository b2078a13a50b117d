from pathlib import Path

import pytest

from humscope.core.clip import Clip
from humscope.core.errors import DataError, UsageError
from humscope.training.config import SqueezeNetSettings, parse_options
from humscope.training.trainers import train_clips

TRAINERS = {
    "two-stage": "humscope.training.two_stage.train_two_stage",
    "squeezenet": "humscope.training.squeezenet.train_squeezenet",
    "ata-mstf": "humscope.training.ata_mstf.train_ata_mstf",
}


@pytest.fixture
def get_trained_clips(monkeypatch, tmp_path):
    """Call `train_clips`, and return the clips that reach the trainer."""

    def capture_clips(clips, arch):
        received = []
        monkeypatch.setattr(TRAINERS[arch], lambda clips, *_, **__: received.extend(clips))
        train_clips(clips, tmp_path / "model", arch=arch)
        return received

    return capture_clips


def build_clip(split, label="healthy", **columns):
    return Clip(Path(f"{split}.wav"), label, "healthy", columns={"split": split, **columns})


@pytest.mark.parametrize("arch", TRAINERS)
def test_no_trainer_receives_test_clips_in_any_letter_case(get_trained_clips, arch):
    clips = [build_clip(split) for split in ("train", "validation", "test", "Test", "TEST")]
    assert get_trained_clips(clips, arch) == clips[:2]


@pytest.mark.parametrize(("arch", "expected_count"), [("two-stage", 1), ("squeezenet", 2), ("ata-mstf", 1)])
def test_only_squeezenet_receives_test_clips_of_a_published_layout(get_trained_clips, arch, expected_count):
    clips = [build_clip(split, "fan normal", machine_type="fan", machine_id="id_00") for split in ("train", "test")]
    assert get_trained_clips(clips, arch) == clips[:expected_count]


def test_data_set_of_only_test_clips_is_rejected(get_trained_clips):
    with pytest.raises(DataError, match='split "test"'):
        get_trained_clips([build_clip("test")], "two-stage")


def test_none_selects_the_default_even_for_an_option_of_another_trainer():
    assert parse_options("squeezenet", {"epochs": None, "backbone": None, "seed": 3}) == SqueezeNetSettings(seed=3)


@pytest.mark.parametrize(
    ("arch", "options", "message"),
    [
        ("resnet", {}, 'must be one of .*; got "resnet"'),
        ("squeezenet", {"top_hz": 6000}, "--top-hz does not apply to --arch squeezenet"),
        ("ata-mstf", {"batch_size": 1}, "--batch-size must be at least 2; got 1"),
    ],
)
def test_invalid_option_is_named(tmp_path, arch, options, message):
    with pytest.raises(UsageError, match=message):
        train_clips([], tmp_path / "model", arch=arch, **options)
