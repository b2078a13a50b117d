"""Adds known tones, knocking and bands of noise to real healthy clips, and measures the accuracy of the findings."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import profile_folds as protocols
from common import print_markdown_table

from humscope.core.results import Finding, FindingKind
from humscope.preprocessing.profile_features import SAMPLE_RATE

RELATIVE_TOLERANCE, TIME_TOLERANCE_S = 0.05, 0.5
FOLDS_PER_MACHINE = 4
IMPACT_DECAY_S = 0.01


@dataclass(frozen=True)
class InjectedAnomaly:
    """A synthetic signal and its true parameters. `samples` have an RMS of 1 from `start_s` to `end_s`."""

    samples: np.ndarray
    low_hz: float
    high_hz: float
    start_s: float
    end_s: float
    rate_hz: float | None = None


def _sample_band_noise(length: int, rng: np.random.Generator) -> tuple[np.ndarray, float, float]:
    """Return unit-variance noise in a random band that starts between 500 Hz and 4 kHz, and the band's edges."""
    low_hz = 500 * 8 ** rng.random()
    high_hz = low_hz * rng.uniform(1.3, 1.7)
    frequencies_hz = np.fft.rfftfreq(length, 1 / SAMPLE_RATE)
    is_in_band = (frequencies_hz >= low_hz) & (frequencies_hz <= high_hz)
    noise = np.fft.irfft(np.fft.rfft(rng.standard_normal(length)) * is_in_band, length)
    return noise / noise.std(), low_hz, high_hz


def _generate_tone(times_s: np.ndarray, start_s: float, end_s: float, rng: np.random.Generator) -> InjectedAnomaly:
    frequency_hz = 300 * 22 ** rng.random()
    samples = 2**0.5 * np.sin(2 * np.pi * frequency_hz * times_s) * (times_s >= start_s) * (times_s < end_s)
    return InjectedAnomaly(samples, frequency_hz, frequency_hz, start_s, end_s)


def _generate_band(times_s: np.ndarray, start_s: float, end_s: float, rng: np.random.Generator) -> InjectedAnomaly:
    noise, low_hz, high_hz = _sample_band_noise(len(times_s), rng)
    return InjectedAnomaly(noise * (times_s >= start_s) * (times_s < end_s), low_hz, high_hz, start_s, end_s)


def _generate_knocking(times_s: np.ndarray, start_s: float, end_s: float, rng: np.random.Generator) -> InjectedAnomaly:
    noise, low_hz, high_hz = _sample_band_noise(len(times_s), rng)
    rate_hz = rng.uniform(2, 12)
    last_impact_s = start_s + (end_s - start_s) * rate_hz // 1 / rate_hz
    is_active = (times_s >= start_s) & (times_s < last_impact_s + 1 / rate_hz)
    envelope = np.exp(-((times_s - start_s) % (1 / rate_hz)) / IMPACT_DECAY_S) * is_active
    mean_square = rate_hz * IMPACT_DECAY_S / 2
    return InjectedAnomaly(noise * envelope * mean_square**-0.5, low_hz, high_hz, start_s, last_impact_s, rate_hz)


GENERATORS: dict[FindingKind, Callable[[np.ndarray, float, float, np.random.Generator], InjectedAnomaly]] = {
    "tone": _generate_tone,
    "knocking": _generate_knocking,
    "broadband": _generate_band,
}


def compare_finding(finding: Finding, anomaly: InjectedAnomaly) -> tuple[bool, bool]:
    """Return whether the band and the rate are within tolerance, and whether the times are."""
    pairs = [
        (finding.low_hz, anomaly.low_hz),
        (finding.high_hz, anomaly.high_hz),
        (finding.rate_hz or 1, anomaly.rate_hz or 1),
    ]
    return (
        all(abs(actual / expected - 1) <= RELATIVE_TOLERANCE for actual, expected in pairs),
        max(abs(finding.start_s - anomaly.start_s), abs(finding.end_s - anomaly.end_s)) <= TIME_TOLERANCE_S,
    )


def main() -> None:
    options = protocols.create_parser(__doc__).parse_args()
    outcomes_by_case, rng = defaultdict(list), np.random.default_rng(0)
    for fold in protocols.generate_mimii_folds(protocols.get_data_directory(options), options.ids):
        if fold.index >= FOLDS_PER_MACHINE:
            continue
        profile, clip = fold.learn_profile(), fold.clips[fold.test_indices[0]]
        for kind, generate_anomaly in GENERATORS.items():
            for level_db in (0, -10):
                start_s = rng.uniform(0.5, 4)
                end_s = start_s + rng.uniform(3, 5.5)
                anomaly = generate_anomaly(np.arange(len(clip)) / SAMPLE_RATE, start_s, end_s, rng)
                result = profile.check(clip + anomaly.samples * clip.std() * 10 ** (level_db / 20), SAMPLE_RATE)
                matches = [compare_finding(finding, anomaly) for finding in result.findings if finding.kind == kind]
                best_match = max(matches, default=(False, False))
                outcomes_by_case[kind, level_db].append((result.verdict == "abnormal", *best_match))
    rows = []
    for (kind, level_db), outcomes in outcomes_by_case.items():
        is_abnormal, has_correct_band, has_correct_times = np.array(outcomes).T
        columns = is_abnormal, has_correct_band[is_abnormal], has_correct_times[is_abnormal]
        cells = [protocols.format_proportion(column, range(len(column))) for column in columns]
        rows.append([kind, f"{level_db} dB", *cells])
    header = ["Added", "Relative level", "Abnormal", "Of those: band and rate within 5%", "Times within 0.5 s"]
    print_markdown_table(header, rows)


if __name__ == "__main__":
    main()
