"""The findings against the generic baseline, without a profile."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.audio import RATE
from humscope.kinds.findings.search import find_anomalies
from humscope.preprocessing.simulator import simulate


@pytest.mark.parametrize("mode", ["wash", "spin"])
@pytest.mark.parametrize(
    ("fault", "kind", "frequency_hz"),
    [("squeal", "tone", 2600), ("unbalance", "knocking", 140), ("bearing", "broadband", 3100)],
)
def test_faults_are_found_without_a_profile(mode, fault, kind, frequency_hz):
    finding = find_anomalies(simulate(mode, fault), 22_050)[0]
    assert finding.kind == kind
    assert finding.low_hz <= frequency_hz * 1.01 and finding.high_hz >= frequency_hz * 0.99
    assert finding.rate_hz == (pytest.approx(4.2, rel=0.02) if kind == "knocking" else None)


@given(st.sampled_from(["wash", "spin", "room"]), st.integers(0, 1000))
def test_healthy_simulated_audio_has_no_findings(mode, seed):
    assert find_anomalies(simulate(mode, duration_s=4, rate=RATE, seed=seed), RATE) == []


def test_aperiodic_impacts_are_not_knocking():
    rng = np.random.default_rng(0)
    for impact_count in (8, 20, 60, 150):
        impacts = np.zeros(10 * RATE)
        impacts[rng.integers(len(impacts), size=impact_count)] = 0.5
        findings = find_anomalies(impacts + 0.002 * rng.standard_normal(len(impacts)), RATE)
        assert "knocking" not in [finding.kind for finding in findings]


@pytest.mark.parametrize("samples", [np.zeros(0), np.zeros(RATE * 2), np.ones(100)])
def test_silent_or_short_audio_has_no_findings(samples):
    assert find_anomalies(samples, RATE) == []
