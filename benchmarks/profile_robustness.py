"""Measures how a profile's verdicts depend on the recording conditions, and its false alarms on the duration."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import profile_folds as protocols
import soxr
from common import print_markdown_table

from humscope.preprocessing.augmentation import (
    apply_codec,
    apply_microphone,
    apply_random_equalizer,
    apply_reverberation,
)
from humscope.preprocessing.profile_features import SAMPLE_RATE

#: Maps a clip at `SAMPLE_RATE` to (samples, sample rate).
type Perturbation = Callable[[np.ndarray, np.random.Generator], tuple[np.ndarray, int]]

PERTURBATIONS: dict[str, Perturbation] = {
    "None": lambda clip, _: (clip, SAMPLE_RATE),
    "Gain +10 dB": lambda clip, _: (clip * 10**0.5, SAMPLE_RATE),
    "Gain −10 dB": lambda clip, _: (clip / 10**0.5, SAMPLE_RATE),
    "44.1 kHz": lambda clip, _: (soxr.resample(clip, SAMPLE_RATE, 44_100), 44_100),
    "8 kHz": lambda clip, _: (soxr.resample(clip, SAMPLE_RATE, 8000), 8000),
    "AAC, 64 kbit/s": lambda clip, _: (apply_codec(clip, SAMPLE_RATE, codec="aac"), SAMPLE_RATE),
    "Opus, 24 kbit/s": lambda clip, _: (apply_codec(clip, SAMPLE_RATE, codec="opus", bit_rate=24_000), SAMPLE_RATE),
    "Equalization, ±3 dB": lambda clip, rng: (apply_random_equalizer(clip, SAMPLE_RATE, rng, 3), SAMPLE_RATE),
    "Equalization, ±6 dB": lambda clip, rng: (apply_random_equalizer(clip, SAMPLE_RATE, rng, 6), SAMPLE_RATE),
    "Microphone, 200 Hz to 6 kHz": lambda clip, _: (
        apply_microphone(clip, SAMPLE_RATE, low_hz=200, high_hz=6000),
        SAMPLE_RATE,
    ),
    "Reverberation, 0.4 s": lambda clip, rng: (apply_reverberation(clip, SAMPLE_RATE, rng), SAMPLE_RATE),
}
CLIP_S = 10
MAX_OFFSET_S = 7
#: The recordings per fold for each duration in seconds. None is one for every healthy test clip.
RECORDING_COUNTS = {3: None, 10: None, 30: 20, 120: 8, 600: 2}


def report_perturbations(folds: Sequence[protocols.ProfileFold]) -> None:
    """Print the verdicts under each perturbation, for up to five healthy and five faulty test clips per fold."""
    verdicts_by_perturbation, labels, clip_ids, rng = defaultdict(list), [], [], np.random.default_rng(0)
    for fold in folds:
        profile = fold.learn_profile()
        healthy_indices = [index for index in fold.test_indices if not fold.is_faulty(index)]
        faulty_indices = [index for index in fold.test_indices if fold.is_faulty(index)]
        if len(healthy_indices) == 1:  # MIMII has few faulty clips, so each fold uses a different one.
            indices = healthy_indices + faulty_indices[fold.index :][:1]
        else:
            indices = healthy_indices[::7][:5] + faulty_indices[fold.index :: 10][:5]
        for index in indices:
            labels.append(fold.is_faulty(index))
            clip_ids.append((fold.machine, index))
            for name, perturb_clip in PERTURBATIONS.items():
                verdicts_by_perturbation[name].append(profile.check(*perturb_clip(fold.clips[index], rng)).verdict)
    is_faulty, rows = np.array(labels), []
    for name, verdicts in verdicts_by_perturbation.items():
        is_abnormal = np.array(verdicts) == "abnormal"
        agreement = protocols.format_proportion(np.array(verdicts) == verdicts_by_perturbation["None"], clip_ids)
        rows.append([name, agreement, f"{is_abnormal[~is_faulty].mean():.0%}", f"{is_abnormal[is_faulty].mean():.0%}"])
    print_markdown_table(
        ["Perturbation", f"Unchanged verdicts, of {len(clip_ids)}", "Healthy flagged", "Faulty caught"], rows
    )


def report_durations(folds: Sequence[protocols.ProfileFold]) -> None:
    """Print the false alarms by duration, on healthy test clips that are concatenated in random order."""
    false_alarms, first_clip_ids, rng = defaultdict(list), defaultdict(list), np.random.default_rng(0)
    for fold in folds:
        profile = fold.learn_profile()
        healthy_indices = [index for index in fold.test_indices if not fold.is_faulty(index)]
        for duration_s, recording_count in RECORDING_COUNTS.items():
            for first_index in rng.permutation(healthy_indices)[:recording_count]:
                indices = [first_index, *np.resize(rng.permutation(healthy_indices), duration_s // CLIP_S)]
                start = 0 if duration_s == CLIP_S else rng.integers(MAX_OFFSET_S * SAMPLE_RATE)
                samples = np.concatenate([fold.clips[index] for index in indices])
                result = profile.check(samples[start : start + duration_s * SAMPLE_RATE], SAMPLE_RATE)
                false_alarms[duration_s].append(result.verdict == "abnormal")
                first_clip_ids[duration_s].append((fold.machine, first_index))
    rows = [
        [f"{duration_s} s", len(outcomes), protocols.format_proportion(outcomes, first_clip_ids[duration_s])]
        for duration_s, outcomes in false_alarms.items()
    ]
    print_markdown_table(["Duration", "Recordings", "Healthy flagged"], rows)


def main() -> None:
    options = protocols.create_parser(__doc__).parse_args()
    directory = protocols.get_data_directory(options)
    # Only these sets have enough healthy test clips for long recordings.
    large_folds = [*protocols.generate_valve_folds(directory), *protocols.generate_slider_folds(directory)]
    mimii_folds = protocols.generate_mimii_folds(directory, options.ids)
    folds = chain(mimii_folds, large_folds[:2], protocols.generate_compressor_folds(directory))
    report_perturbations([fold for fold in folds if fold.index < 5])
    report_durations(large_folds)


if __name__ == "__main__":
    main()
