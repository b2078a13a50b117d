"""Profiles learned from imperfect audio (faulty clips, pauses, several machines), with and without curation."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from unittest.mock import patch

from common import print_markdown_table
from profile_field import RATE, SECTIONS, read_clips
from profile_folds import create_parser, get_data_directory

from humscope.kinds.profile import curation
from humscope.kinds.profile.model import Profile, learn
from humscope.kinds.profile.segments import SingleSource

TRAIN_CLIP_COUNT, FAULTY_CLIP_COUNT = 9, 5
#: The number of pauses among ten clips, and how much quieter than the machine they are, in dB.
PAUSES = ((2, 8), (2, 15), (2, 30), (4, 15))

type Split = tuple[str, list[Path], list[Path]]


def learn_both(sources: Sequence[SingleSource]) -> tuple[Profile, Profile]:
    """Return the profiles without and with curation, which are one object if it excludes nothing."""
    curated = learn(sources)
    if not any(warning.startswith("Set aside") for warning in curated.warnings):
        return curated, curated
    with patch.multiple(curation, MAX_PAUSE_FRACTION=0, MAX_OUTLIER_FRACTION=0):
        return learn(sources), curated


def count_abnormal(profiles: Sequence[Profile], files: Sequence[Path]) -> list[int]:
    counts = {profile: sum(profile.check(file).verdict == "abnormal" for file in files) for profile in set(profiles)}
    return [counts[profile] for profile in profiles]


def has_cluster_warning(profile: Profile) -> bool:
    return any("distinct sounds" in warning for warning in profile.warnings)


def generate_machines(directory: Path) -> Iterator[Split]:
    """Yield the set's name, and the healthy and the faulty files of each machine."""
    for name, pattern in (("mimii", "mimii/*/id_*"), ("drone", "drone/*/")):
        for machine in sorted(directory.glob(pattern)):
            yield name, sorted(machine.glob("normal/*")), sorted(machine.glob("abnormal/*"))
    for pattern in ("00", "02"):
        healthy, faulty = (sorted(directory.glob(f"valve/*_{tag}_*_pat_{pattern}*")) for tag in ("normal", "anomaly"))
        yield "valve", healthy, faulty


def print_contamination_table(directory: Path) -> None:
    """Add each faulty clip, and each consecutive pair, to nine healthy ones, and check the other faulty clips."""
    totals = defaultdict(Counter)
    for name, healthy, faulty in generate_machines(directory):
        healthy, faulty = healthy[:TRAIN_CLIP_COUNT], faulty[:FAULTY_CLIP_COUNT]
        clean_profile = learn(healthy)
        caught = {file for file in faulty if clean_profile.check(file).verdict == "abnormal"}
        for count in (1, 2):
            for start in range(len(faulty)):
                rotated = faulty[start:] + faulty[:start]
                plain, curated = count_abnormal(learn_both(healthy + rotated[:count]), rotated[count:])
                clean = len(caught.intersection(rotated[count:]))
                totals[name, count].update(checks=len(faulty) - count, clean=clean, plain=plain, curated=curated)
    print_markdown_table(
        ["Set", "Faulty clips learned", "Checks", "Caught: healthy clips only", "Without curation", "With curation"],
        [[*key, *counts.values()] for key, counts in totals.items()],
    )


def generate_healthy_splits(directory: Path) -> Iterator[Split]:
    """Yield the set's name, the healthy files to learn, and those to check."""
    for name, healthy, _ in generate_machines(directory):
        for start in range(0, len(healthy), 1 if name == "mimii" else 5):
            rotated = healthy[start:] + healthy[:start]
            yield name, rotated[:TRAIN_CLIP_COUNT], rotated[TRAIN_CLIP_COUNT:]
    for name, pattern, stride in (
        ("valve, both patterns", "valve/*_normal_*", 5),
        ("slider", "slider/*", 6),
        ("washer-cycle", "washer-cycle/*.flac", 8),
    ):
        files = sorted(directory.glob(pattern))
        for start in range(stride):
            yield name, files[start::stride], [file for index, file in enumerate(files) if index % stride != start]
    for motor in sorted(directory.glob("motors/Healthy/*")):
        yield "motors", sorted(motor.iterdir()), []
    for machine, section in SECTIONS:
        train_files, test_files = (
            sorted(directory.glob(f"dcase/{machine}/{split}/section_{section}_*_normal_*"))
            for split in ("train", "test")
        )
        yield "dcase", train_files, test_files


def print_healthy_table(directory: Path) -> None:
    """Check only the splits in which curation excludes audio, since it changes no other."""
    totals = defaultdict(Counter)
    for name, train_files, test_files in generate_healthy_splits(directory):
        profiles = learn_both(train_files)
        is_changed = profiles[0] is not profiles[1]
        plain, curated = count_abnormal(profiles, test_files if is_changed else [])
        is_warned = has_cluster_warning(profiles[1])
        totals[name].update(
            profiles=1, changed=int(is_changed), warned=int(is_warned), checks=len(test_files), added=curated - plain
        )
    print_markdown_table(
        ["Healthy set", "Profiles", "Audio set aside", "Warned of machines", "Checks", "False alarms added"],
        [[name, *counts.values()] for name, counts in totals.items()],
    )


def print_pause_table(directory: Path) -> None:
    """Learn MIMII's clips with attenuated factory noise as pauses, and check other clips of that noise."""
    noises = read_clips(sorted(directory.glob("factory-noise/*")))
    rows = []
    for pause_count, attenuation_db in PAUSES:
        outcomes = Counter(), Counter()
        for machine in sorted(directory.glob("mimii/*/id_*")):
            clips = read_clips(sorted(machine.glob("normal/*"))[: 10 - pause_count])
            pauses = [noise * (clips[0].std() / noise.std() * 10 ** (-attenuation_db / 20)) for noise in noises]
            profiles = learn_both([(clip, RATE) for clip in clips + pauses[:pause_count]])
            for profile, counts in zip(profiles, outcomes, strict=True):
                results = (profile.check(pause, RATE) for pause in pauses[-3:])
                counts.update(result.cause or result.verdict for result in results)
        texts = (f"{c['no_machine']} / {c['normal']} / {c['abnormal']} of {c.total()}" for c in outcomes)
        rows.append([pause_count, attenuation_db, *texts])
    print_markdown_table(
        ["Pauses in 10 clips", "dB quieter", "no_machine / normal / abnormal: without curation", "With curation"], rows
    )


def print_empty_room_table(directory: Path) -> None:
    """Check the background clips of the healthy washer's room, some of which hold a running washer."""
    (room_files, spin_files, wash_files) = (sorted(path.iterdir()) for path in sorted(directory.glob("washers/01*/*")))
    rows = []
    for name, files in (("Spin", spin_files[:20]), ("Wash", wash_files[:20])):
        for pause_files in ([], room_files[:4]):
            profile = learn(files + pause_files)
            counts = Counter(result.cause or result.verdict for result in map(profile.check, room_files[4:]))
            rows.append([name, len(pause_files), *(counts[key] for key in ("no_machine", "normal", "abnormal"))])
    print_markdown_table(["Washer phase", "Room clips learned", "no_machine", "normal", "abnormal"], rows)


def print_machine_pair_table(directory: Path) -> None:
    machines = [sorted(machine.glob("normal/*"))[:5] for machine in sorted(directory.glob("mimii/*/id_*"))]
    warned = [has_cluster_warning(learn(first + second)) for first, second in combinations(machines, 2)]
    print_markdown_table(["Pairs of MIMII machines, five clips each", "Warned"], [[len(warned), sum(warned)]])


if __name__ == "__main__":
    data_directory = get_data_directory(create_parser(__doc__).parse_args())
    print_pause_table(data_directory)
    print_empty_room_table(data_directory)
    print_healthy_table(data_directory)
    print_contamination_table(data_directory)
    print_machine_pair_table(data_directory)
