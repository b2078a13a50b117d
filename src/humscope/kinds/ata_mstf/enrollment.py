"""Enrollment: computes the reference data of a machine from its healthy clips, with a network that is not changed."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from humscope.core.clip import Clip, get_machine_name, sample_by_domain
from humscope.core.config import ATA_SAMPLE_RATE
from humscope.core.errors import Advice, DataError
from humscope.core.formatting import format_list
from humscope.core.parallel import map_on_all_cores
from humscope.kinds.ata_mstf.encoder import EncodedSegment, Encoder
from humscope.kinds.ata_mstf.scoring import Machine, compute_nearest_distance, count_required_clips
from humscope.preprocessing.audio import Recording

logger = logging.getLogger(__name__)

#: The fewest healthy clips of a machine: one to hold out, and two to compare it with.
MIN_CLIPS = 3
# These bound the time of an enrollment and the size of machines.npz: 100 clips per domain, and one hour per clip.
_MAX_REFERENCE_CLIPS = 100
_MAX_SEGMENTS_PER_CLIP = 360


def group_healthy_clips(clips: Sequence[Clip]) -> dict[str, list[Clip]]:
    """Return the healthy clips that are not in a test split, by machine name.

    The name comes from a published layout; else from the class, if several are healthy; else from the group.

    Raises:
        DataError: If a clip has none of these.
    """
    healthy_clips = [clip for clip in clips if clip.role == "healthy" and clip.columns.get("split") != "test"]
    has_several_classes = len({clip.full_label for clip in healthy_clips}) > 1
    clips_by_machine = defaultdict(list)
    for clip in healthy_clips:
        name = get_machine_name(clip) or (clip.label if has_several_classes else clip.group)
        if not name:
            raise DataError(
                "the path names no machine. ata-mstf needs a directory for each, such as DATA/pump-3/healthy.",
                path=clip.path,
                advice=Advice.LEARN_PROFILE,
            )
        clips_by_machine[name].append(clip)
    return dict(clips_by_machine)


def enroll_trained_machine(
    encoder: Encoder, name: str, train_clips: Sequence[Clip], validation_clips: Sequence[Clip]
) -> Machine:
    """Return the reference data of a machine that the network was trained on.

    Args:
        name: One of `encoder.classes`.
        train_clips: Healthy clips, which provide the reference embeddings.
        validation_clips: Healthy clips that were not trained on, which provide the scores for the thresholds.
    """
    encoded_clips, source_rate = _encode_clips(encoder, name, sample_by_domain(train_clips, _MAX_REFERENCE_CLIPS))
    references = _stack_embeddings(encoded_clips)
    segments = list(chain.from_iterable(_encode_clips(encoder, name, validation_clips)[0]))
    distances = [compute_nearest_distance(segment.embedding, references) for segment in segments]
    probability_scores = [encoder.compute_probability_score(segment, name) for segment in segments]
    training_scores = [encoder.compute_probability_score(segment, name) for segment in chain(*encoded_clips)]
    machine = _build_machine(encoded_clips, source_rate, distances, probability_scores)
    return replace(machine, training_probability=np.array(np.median(training_scores)))


def enroll_new_machine(encoder: Encoder, name: str, clips: Sequence[Clip]) -> Machine:
    """Return the reference data of a machine that the network was not trained on.

    Args:
        name: The machine name, for messages.
        clips: Healthy clips. All are new to the network, so leave-one-out distances can calibrate the threshold.

    Raises:
        DataError: If fewer than `MIN_CLIPS` of `clips` hold enough audio for a segment.
    """
    encoded_clips, source_rate = _encode_clips(encoder, name, sample_by_domain(clips, _MAX_REFERENCE_CLIPS))
    if len(encoded_clips) < MIN_CLIPS:
        raise DataError(
            f"Enrolling {name} needs at least {MIN_CLIPS} healthy clips, preferably 20; got {len(encoded_clips)}."
        )
    distances = []
    for index, segments in enumerate(encoded_clips):
        references = _stack_embeddings(encoded_clips[:index] + encoded_clips[index + 1 :])
        distances += [compute_nearest_distance(segment.embedding, references) for segment in segments]
    return _build_machine(encoded_clips, source_rate, distances, [])


def warn_if_undersampled(score_counts: Mapping[str, int], false_alarms: float) -> None:
    """Log a warning if a threshold rests on too few healthy scores for its false-alarm rate.

    Args:
        score_counts: The number of scores, by the name of the machine or machines that the threshold is for.
        false_alarms: The requested rate, between 0 and 1.
    """
    required_count = count_required_clips(false_alarms)
    if low_counts := {name: count for name, count in score_counts.items() if count < required_count}:
        logger.warning(
            "The threshold of %s rests on too few healthy clips: a false-alarm rate of %.3g%% needs %d; expect %.0f%%.",
            format_list(low_counts),
            100 * false_alarms,
            required_count,
            100 / (min(low_counts.values()) + 1),
        )


def _encode_clips(encoder: Encoder, name: str, clips: Sequence[Clip]) -> tuple[list[list[EncodedSegment]], int]:
    """Return the segments of each clip that has any, and the lowest sample rate among those clips."""

    def encode_clip(clip: Clip) -> tuple[list[EncodedSegment], int]:
        recording = Recording(clip.path, rate=ATA_SAMPLE_RATE)
        return list(islice(encoder.encode_recording(recording), _MAX_SEGMENTS_PER_CLIP)), recording.source_rate

    encoded_clips, min_source_rate = [], ATA_SAMPLE_RATE
    for segments, source_rate in map_on_all_cores(encode_clip, clips, f"Calibrating {name}", threads=True):
        if segments:
            encoded_clips.append(segments)
            min_source_rate = min(min_source_rate, source_rate)
    return encoded_clips, min_source_rate


def _stack_embeddings(encoded_clips: list[list[EncodedSegment]]) -> np.ndarray:
    return np.array([segment.embedding for segments in encoded_clips for segment in segments])


def _build_machine(
    encoded_clips: list[list[EncodedSegment]], source_rate: int, distances: list[float], probability_scores: list[float]
) -> Machine:
    return Machine(
        embeddings=_stack_embeddings(encoded_clips),
        spectrum_db=np.median([segment.spectrum_db for segments in encoded_clips for segment in segments], axis=0),
        held_distance=np.array(distances),
        held_probability=np.array(probability_scores),
        source_rate=np.array(source_rate),
    )
