"""The stored fit of a profile, which saves time and never changes a result."""

import shutil

import numpy as np
import pytest

import humscope
from helpers.audio import RATE
from humscope.kinds.profile import fit_cache
from humscope.kinds.profile.baseline import CalibratedBaseline
from humscope.kinds.profile.model import Profile
from humscope.storage.model_store import PROFILE_FIT_FILE


@pytest.fixture
def fit_calls(monkeypatch):
    """Has one element for each baseline that is fitted."""
    calls, compute_fit = [], CalibratedBaseline._compute_fit
    monkeypatch.setattr(CalibratedBaseline, "_compute_fit", lambda *args: calls.append(args) or compute_fit(*args))
    return calls


@pytest.fixture
def compute_scores(simulate_clip):
    def compute_model_scores(model):
        return [model.check(simulate_clip(20, fault, duration_s=3), RATE).score for fault in (None, "bearing")]

    return compute_model_scores


def test_a_loaded_profile_is_not_fitted_again(profile, tmp_path, fit_calls, compute_scores):
    directory = profile.save(tmp_path / "pump")
    fit_calls.clear()
    assert compute_scores(humscope.load(directory)) == compute_scores(profile)
    assert not fit_calls


@pytest.mark.parametrize("defect", ["missing", "empty", "truncated", "flipped byte", "other audio", "other version"])
def test_an_unusable_fit_is_ignored(
    profile, simulate_sources, tmp_path, monkeypatch, fit_calls, compute_scores, defect
):
    path = profile.save(tmp_path / "pump") / PROFILE_FIT_FILE
    content = bytearray(path.read_bytes())
    match defect:
        case "missing":
            path.unlink()
        case "empty" | "truncated":
            path.write_bytes(content[: len(content) // 2 if defect == "truncated" else 0])
        case "flipped byte":
            content[len(content) // 2] ^= 0xFF
            path.write_bytes(content)
        case "other audio":
            other_directory = humscope.learn(simulate_sources(None, range(8, 16))).save(tmp_path / "fan")
            shutil.copy(other_directory / PROFILE_FIT_FILE, path)
        case "other version":
            monkeypatch.setattr(fit_cache, "ALGORITHM_VERSION", fit_cache.ALGORITHM_VERSION + 1)
    fit_calls.clear()
    assert compute_scores(humscope.load(path.parent)) == compute_scores(profile)
    assert len(fit_calls) == 1


def test_an_edit_replaces_the_fit(profile, simulate_sources, tmp_path, fit_calls, compute_scores):
    directory = profile.save(tmp_path / "pump")
    with Profile.edit(directory) as edited:
        edited.add_healthy(simulate_sources(None))
    fit_calls.clear()
    assert compute_scores(humscope.load(directory)) == compute_scores(edited) != compute_scores(profile)
    assert not fit_calls


def test_a_change_of_the_fit_comes_with_a_new_algorithm_version(profile):
    """If this fails, increase `ALGORITHM_VERSION` and update both values, or users would keep a stale fit."""
    checksum = float(np.abs(profile._detector.baseline.fit.held_out_scores).sum())
    assert (fit_cache.ALGORITHM_VERSION, checksum) == (1, pytest.approx(3.53, abs=0.02))
