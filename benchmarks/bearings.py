"""Measures whether `humscope bearing` identifies the correct fault, and its false-positive rate on healthy audio."""

from collections import Counter

import numpy as np
from common import get_recordings_directory, print_markdown_table

from humscope.bearings.diagnosis import BearingFault, diagnose_bearing
from humscope.bearings.geometry import Bearing
from humscope.core.filesystem import find_files
from humscope.preprocessing.audio import Recording

#: The shaft speed of the Case Western Reserve test rig.
RIG_RPM = 1797
OTHER_RPMS = (600, 980, 1450, 2900)
FAULTS_BY_PREFIX = {"IR": "inner_race", "OR": "outer_race", "B0": "ball", "No": "none"}
SEGMENT_S = 2
#: Audio without bearing faults that was used in designing the decision rules.
DEVELOPMENT_PATTERNS = (
    "mimii/*/*/normal",
    "slider",
    "compressor/Healthy",
    "motors/Healthy",
    "home-washers",
    "washers/01*",
)
HELD_OUT_PATTERNS = ("valve/*_normal_*", "everyday")


def predict_fault(samples: np.ndarray, rate: int, rpm: float = RIG_RPM) -> BearingFault:
    """Diagnose `samples`, at `rate` Hz, as if they came from the test rig's bearing at `rpm`."""
    bearing = Bearing(rpm=rpm, balls=9, ball_diameter=0.3126, pitch_diameter=1.537)
    return diagnose_bearing(samples, bearing, sample_rate=rate).fault


def format_fault_counts(faults: list[BearingFault]) -> str:
    """Return a summary such as "9 none, 1 ball"."""
    return ", ".join(f"{count} {fault}" for fault, count in Counter(faults).most_common())


def measure_accuracy(rng: np.random.Generator) -> None:
    """Print the diagnosis of each test rig file: complete, in segments, in noise and with an inaccurate speed."""
    rows = []
    for path in find_files([get_recordings_directory() / "bearings"]):
        recording = Recording(path)
        samples, rate = recording.read(), recording.rate
        length = SEGMENT_S * rate
        starts = range(0, len(samples) - length, length)
        segment_faults = [predict_fault(samples[start : start + length], rate) for start in starts]
        noises = [rng.normal(0, samples.std() * gain, len(samples)) for gain in (1, 2)]
        speed_error_faults = [predict_fault(samples, rate, RIG_RPM * factor) for factor in (0.985, 1.015)]
        rows.append(
            [
                path.stem,
                FAULTS_BY_PREFIX[path.stem[:2]],
                predict_fault(samples, rate),
                format_fault_counts(segment_faults),
                *(predict_fault(samples + noise, rate) for noise in noises),
                format_fault_counts(speed_error_faults),
            ]
        )
    header = ["File", "Expected", "Predicted", f"{SEGMENT_S} s segments", "SNR 0 dB", "SNR -6 dB", "Speed error ±1.5%"]
    print_markdown_table(header, rows)


def measure_false_positives(rng: np.random.Generator) -> None:
    """Print the faults that are reported for white noise and for audio without a bearing fault."""
    noise_faults = [predict_fault(rng.normal(0, 0.1, 60_000), 12_000) for _ in range(100)]
    rows = [["white noise", format_fault_counts(noise_faults), ""]]
    for pattern in DEVELOPMENT_PATTERNS + HELD_OUT_PATTERNS:
        rig_speed_faults, other_speed_faults = [], []
        for index, path in enumerate(find_files(sorted(get_recordings_directory().glob(pattern)))):
            recording = Recording(path)
            samples = recording.read()
            rig_speed_faults.append(predict_fault(samples, recording.rate))
            other_speed_faults.append(predict_fault(samples, recording.rate, OTHER_RPMS[index % len(OTHER_RPMS)]))
        rows.append([pattern, format_fault_counts(rig_speed_faults), format_fault_counts(other_speed_faults)])
    print_markdown_table(["Healthy audio", f"At {RIG_RPM} rpm", f"At one of {OTHER_RPMS} rpm"], rows)


def main() -> None:
    rng = np.random.default_rng(0)
    measure_accuracy(rng)
    measure_false_positives(rng)


if __name__ == "__main__":
    main()
