import numpy as np
import pytest
import soxr

from helpers.audit import get_single_finding, list_finding_kinds
from helpers.simulated_datasets import write_class
from humscope.preprocessing.simulator import RATE, generate_band_noise


def tilt_spectrum(samples):
    """Boost the low frequencies at constant level, as another location would."""
    tilted = np.fft.irfft(np.fft.rfft(samples) * np.arange(1, len(samples) // 2 + 2) ** -0.3, len(samples))
    return tilted * samples.std() / tilted.std()


def limit_bandwidth(samples):
    return soxr.resample(soxr.resample(samples, RATE, 8000), 8000, RATE)


@pytest.mark.parametrize("mode", ["wash", "spin"])
@pytest.mark.parametrize("fault", ["bearing", "unbalance", "squeal"])
def test_fault_is_not_reported_as_confound(tmp_path, mode, fault):
    write_class(tmp_path, "healthy", mode)
    write_class(tmp_path, "faulty", mode, fault)
    assert list_finding_kinds(tmp_path) == []


def test_peak_normalized_impacts_are_not_a_level_confound(tmp_path):
    for name, fault in (("healthy", None), ("faulty", "unbalance")):
        write_class(tmp_path, name, fault=fault, transform=lambda samples: 0.9 * samples / np.abs(samples).max())
    assert list_finding_kinds(tmp_path) == []


def test_background_clips_that_predict_the_label_are_reported(tmp_path):
    rng = np.random.default_rng(0)

    def add_hiss(samples):
        return samples + 0.001 * generate_band_noise(len(samples), RATE, rng, low_hz=100, high_hz=RATE / 2)

    write_class(tmp_path, "normal/background", "room")
    write_class(tmp_path, "abnormal/background", "room", transform=add_hiss)
    assert "recording location predicts the label" in get_single_finding(tmp_path, "background").message


@pytest.mark.parametrize(
    ("kind", "difference"),
    [
        ("background", {"transform": tilt_spectrum}),
        ("level", {"transform": lambda samples: 0.3 * samples}),
        ("length", {"duration_s": 3.0}),
        ("bandwidth", {"rate": 16_000}),
        ("bandwidth", {"transform": limit_bandwidth}),
        ("imbalance", {"count": 3}),
    ],
)
def test_class_difference_gives_only_its_own_finding(tmp_path, kind, difference):
    write_class(tmp_path, "healthy")
    write_class(tmp_path, "faulty", **difference)
    assert list_finding_kinds(tmp_path) == [kind]
