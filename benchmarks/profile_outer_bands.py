"""Measures a profile's outer bands alone: healthy clips that are flagged, and added tones that are found."""

import io
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import av
import numpy as np
import profile_folds as protocols
import soxr
from common import print_markdown_table
from scipy.signal import fftconvolve

from humscope.core.clip import sample_evenly
from humscope.core.filesystem import find_files
from humscope.kinds.profile.outer_bands import OuterBaseline, OuterSound
from humscope.kinds.profile.segments import open_recordings, read_segments
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.wideband import WidebandMeter

#: Each directory that matches holds the healthy clips of one machine.
PATTERNS = {
    "mimii": ("mimii/*/*/normal", "*"),
    "valve": ("valve", "*_normal_*"),
    "slider": ("slider", "*"),
    "compressor": ("compressor/Healthy", "*"),
    "dcase": ("dcase/*/*", "*/*_normal_*"),
    "drone": ("drone/*/normal", "*"),
    "washer-cycle": ("washer-cycle", "*.flac"),
    "washers": ("washers/01*/*mode*", "*"),
    "motors": ("motors/Healthy", "*/*"),
}
#: The others hold nothing above 8 kHz.
WIDEBAND_SET = "washers"
TRAIN_CLIP_COUNT, MAX_TEST_CLIP_COUNT, WINDOW_S, RATE = 8, 200, 10, 48_000
#: The frequency in Hz and the power relative to the machine's in dB.
TONES = ((25, 10), (25, 0), (9000, 10), (9000, -10), (12_000, 10), (12_000, 0))

type Clip = tuple[np.ndarray, int]


def read_clip(file: Path) -> Clip:
    recording = Recording(file)
    return recording.read(0, WINDOW_S), recording.rate


def fit_baseline(clips: list[Clip]) -> OuterBaseline:
    segments = read_segments(open_recordings(clips)).segments
    return OuterBaseline(segments, min(segment.max_frequency_hz for segment in segments))


def find_sounds(baseline: OuterBaseline, clip: Clip) -> list[OuterSound]:
    meter = WidebandMeter()
    meter.add_block(*clip, 0)
    return [sound for sound in baseline.find_sounds(meter.get_spectrogram(0, WINDOW_S)) if sound.level > 1]


def classify_clip(baseline: OuterBaseline, clip: Clip) -> str:
    sounds = find_sounds(baseline, clip)
    return "abnormal" if any(sound.is_conclusive for sound in sounds) else "cannot_judge" if sounds else "normal"


def resample_clip(clip: Clip, rate: int) -> Clip:
    return soxr.resample(*clip, rate), rate


def transcode_clip(clip: Clip, codec: str, container_format: str, bit_rate: int) -> Clip:
    frame = av.AudioFrame.from_ndarray(resample_clip(clip, RATE)[0][np.newaxis], "flt", "mono")
    frame.sample_rate, frame.pts = RATE, 0
    with av.open(encoded := io.BytesIO(), "w", format=container_format) as container:
        stream = container.add_stream(codec, RATE, layout="mono")
        stream.codec_context.bit_rate = bit_rate
        container.mux([*stream.encode(frame), *stream.encode(None)])
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "clip")).write_bytes(encoded.getvalue())
        return read_clip(path)


def apply_response(clip: Clip, response: Clip) -> Clip:
    """Convolve `clip` with a microphone's impulse response."""
    return fftconvolve(clip[0], resample_clip(response, clip[1])[0])[: len(clip[0])], clip[1]


CHANGES = {
    "30 dB less gain, 16 bits": lambda clip: (np.round(clip[0] * 1036) / np.float32(2**15), clip[1]),
    "16 kHz": lambda clip: resample_clip(clip, 16_000),
    "48 kHz": lambda clip: resample_clip(clip, RATE),
    "MP3 32 kbit/s": lambda clip: transcode_clip(clip, "mp3", "mp3", 32_000),
    "AAC 48 kbit/s": lambda clip: transcode_clip(clip, "aac", "adts", 48_000),
    "Opus 24 kbit/s": lambda clip: transcode_clip(clip, "libopus", "ogg", 24_000),
}


def add_tone(clip: Clip, frequency_hz: float, power_db: float) -> Clip:
    samples, _ = resample_clip(clip, RATE)
    tone = np.sin(2 * np.pi * frequency_hz * np.arange(len(samples)) / RATE) * 2**0.5 * 10 ** (power_db / 20)
    return (samples + samples.std() * tone).astype(np.float32), RATE


def generate_machines(directory: Path) -> Iterator[tuple[str, list[Clip], list[Clip]]]:
    """Yield the set's name, the clips to learn and those to check."""
    for name, (directory_pattern, file_pattern) in PATTERNS.items():
        for machine in sorted(directory.glob(directory_pattern)):
            files = list(find_files(sorted(machine.glob(file_pattern))))
            # The phases of a washer's cycle are distinct operating modes, which must all be learned.
            train_files = files[::8] if name == "washer-cycle" else files[:TRAIN_CLIP_COUNT]
            test_files = sample_evenly([file for file in files if file not in train_files], MAX_TEST_CLIP_COUNT)
            yield name, list(map(read_clip, train_files)), list(map(read_clip, test_files))


def format_counts(counts: Counter[str]) -> str:
    return f"{counts['abnormal']} / {counts['cannot_judge']} of {counts.total()}"


def main() -> None:
    directory = protocols.get_data_directory(protocols.create_parser(__doc__).parse_args())
    counts_by_set, counts_by_change = (
        defaultdict(lambda: defaultdict(Counter)),
        defaultdict(lambda: defaultdict(Counter)),
    )
    responses = sample_evenly(list(map(read_clip, sorted(directory.glob("impulse-responses/microphones/*.flac")))), 11)
    changes = [*CHANGES.items(), *(("Another microphone", partial(apply_response, response=r)) for r in responses)]
    for name, train_clips, test_clips in generate_machines(directory):
        baseline = fit_baseline(train_clips)
        counts_by_set[name]["Healthy"].update(classify_clip(baseline, clip) for clip in test_clips)
        for frequency_hz, power_db in TONES:
            clips = (add_tone(clip, frequency_hz, power_db) for clip in test_clips[:10])
            counts_by_set[name][f"{frequency_hz} Hz, {power_db} dB"].update(classify_clip(baseline, c) for c in clips)
        for change, apply_change in changes if name == WIDEBAND_SET else ():
            counts, clips = counts_by_change[change], test_clips[:14]
            counts["When checking"].update(classify_clip(baseline, apply_change(clip)) for clip in clips)
            changed_baseline = fit_baseline(list(map(apply_change, train_clips)))
            counts["When learning"].update(classify_clip(changed_baseline, clip) for clip in clips)
    for title, table in (("Set", counts_by_set), ("Healthy washers", counts_by_change)):
        rows = [[name, *map(format_counts, counts.values())] for name, counts in table.items()]
        print_markdown_table([f"{title}: abnormal / cannot_judge", *next(iter(table.values()), ())], rows)


if __name__ == "__main__":
    main()
