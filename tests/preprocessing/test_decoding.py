"""Files with stale lengths, joins, damage and several tracks."""

import signal
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.audio import RATE, encode_audio, simulate_states
from humscope.core.errors import AudioError
from humscope.monitor.sources.base import FileReplay
from humscope.preprocessing import chunks, decoding
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.file_parts import PartReader
from humscope.preprocessing.quality import find_quality_problem
from humscope.preprocessing.writing import write_wav

MACHINE = simulate_states("ok")
ID3_TAG = b"ID3\3\0\0\0\0\x7f\x7f" + np.random.default_rng(0).bytes(2**14 - 1)
#: The FFmpeg format, codec and options, and the marker, offset from it, width and byte order of the length field.
PCM_CONTAINERS = {
    "wav": (("wav", "pcm_s16le", {}), (b"data", 4, 4, "little")),
    "wav-8": (("wav", "pcm_u8", {}), (b"data", 4, 4, "little")),
    "rf64": (("wav", "pcm_s24le", {"rf64": "always"}), (b"ds64", 16, 8, "little")),
    "w64": (("w64", "pcm_f32le", {}), (b"data", 16, 8, "little")),
    "aiff": (("aiff", "pcm_s16be", {}), (b"SSND", 4, 4, "big")),
    "caf": (("caf", "pcm_s16le", {}), (b"data", 4, 8, "big")),
}
COMPRESSED_FORMATS = [
    ("mp3", "libmp3lame"),
    ("adts", "aac"),
    ("mpegts", "aac"),
    ("flac", "flac"),
    ("ogg", "libopus"),
    ("mp4", "aac"),
    ("matroska", "flac"),
]


@pytest.fixture(scope="module")
def read_bytes(tmp_path_factory):
    """`read_bytes(data)` returns the `Recording` of a file with that content, and its samples."""
    path = tmp_path_factory.mktemp("decoding") / "recording"

    def read_file(data):
        path.write_bytes(data)
        recording = Recording(path, rate=RATE)
        return recording, recording.read()

    return read_file


@cache
def encode_machine(container_format, codec, rate=RATE, layout="mono", **options):
    return encode_audio(MACHINE, container_format, codec, rate=rate, layout=layout, options=options)


def build_list_chunk(name):
    content = b"INFOICMT" + b"x" * 4000
    if name == "w64":
        return b"list" + bytes(12) + (len(content) + 24).to_bytes(8, "little") + content
    return b"LIST" + len(content).to_bytes(8 if name == "caf" else 4, PCM_CONTAINERS[name][1][3]) + content


@pytest.mark.parametrize("name", PCM_CONTAINERS)
@given(
    declared_bytes=st.sampled_from([None, 0, -1]) | st.integers(1, 150_000) | st.integers(10**6, 10**9),
    tags=st.sampled_from([(), ("list",), ("id3v2",), ("id3v1",), ("list", "id3v2"), ("list", "id3v1")]),
)
def test_audio_is_read_whatever_its_length_field_and_tags_are_not(read_bytes, name, declared_bytes, tags):
    (container_format, codec, options), (marker, offset, width, byte_order) = PCM_CONTAINERS[name]
    original = encode_machine(container_format, codec, **options)
    tags_by_name = {"list": build_list_chunk(name), "id3v2": ID3_TAG, "id3v1": b"TAG" + b"x" * 125}
    data = bytearray(original + b"".join(tags_by_name[tag] for tag in tags))
    if declared_bytes is not None:
        start = data.index(marker) + offset
        data[start : start + width] = (declared_bytes % 256**width).to_bytes(width, byte_order)
    recording, samples = read_bytes(data)
    np.testing.assert_array_equal(samples, read_bytes(original)[1])
    assert recording.omissions == []


def test_audio_that_was_appended_after_a_tag_is_read(read_bytes):
    wav = encode_machine("wav", "pcm_s16le")
    _, samples = read_bytes(wav + build_list_chunk("wav") + wav[-2 * len(MACHINE) :])
    np.testing.assert_allclose(samples, np.tile(MACHINE, 2), atol=1e-3)


@pytest.mark.parametrize(
    ("first", "separator", "second"),
    [
        (("mp3", "libmp3lame"), b"", ("mp3", "libmp3lame")),
        (("mp3", "libmp3lame", 44_100), b"TAG" + bytes(125) + ID3_TAG, ("mp3", "libmp3lame", 22_050, "stereo")),
        (("mpegts", "aac"), b"", ("mpegts", "aac", 48_000, "stereo")),
        (("mpegts", "aac"), b"", ("mpegts", "mp2", 48_000)),
        (("ogg", "libopus"), b"", ("ogg", "flac", 32_000, "stereo")),
        (("wav", "pcm_s16le"), b"", ("wav", "pcm_s24le", 48_000)),
        (("ipod", "aac"), b"", ("ipod", "alac", 48_000, "stereo")),
        (("flv", "aac"), b"", ("flv", "libmp3lame", 44_100)),
        (("wv", "wavpack"), b"", ("wv", "wavpack", 48_000, "5.1")),
    ],
    ids=["mp3", "mp3-layouts", "ts-layouts", "ts-codecs", "ogg", "wav", "m4a", "flv", "wavpack"],
)
def test_joined_files_are_read_completely(read_bytes, first, separator, second):
    first, second = encode_machine(*first), encode_machine(*second)
    recording, samples = read_bytes(first + separator + second)
    assert recording.omissions == []
    assert len(samples) == pytest.approx(len(read_bytes(first)[1]) + len(read_bytes(second)[1]), abs=0.01 * RATE)
    assert recording.stats.duration_s == pytest.approx(len(samples) / RATE, abs=0.001)


def test_an_appended_m4a_without_its_index_is_unreadable(read_bytes):
    m4a = encode_machine("ipod", "aac")
    [omission] = read_bytes(m4a + m4a[: len(m4a) // 2])[0].omissions
    assert (omission.kind, omission.duration_s) == ("unreadable", pytest.approx(5, abs=0.1))


def test_an_au_file_with_a_length_of_0_is_read(read_bytes):
    original = encode_machine("au", "pcm_s16be")
    np.testing.assert_array_equal(read_bytes(original[:8] + bytes(4) + original[12:])[1], read_bytes(original)[1])


@pytest.mark.parametrize(("container_format", "codec"), [("flac", "flac"), ("mp3", "libmp3lame"), ("wv", "wavpack")])
@pytest.mark.parametrize("fraction", [0.25, 0.5])
def test_a_truncated_file_is_judged_and_names_the_missing_duration(read_bytes, container_format, codec, fraction):
    data = encode_audio(np.tile(MACHINE, 6), container_format, codec)
    recording, samples = read_bytes(data[: int(fraction * len(data))])
    [omission] = recording.omissions
    assert 0 <= 60 * fraction - len(samples) / RATE < (4 if codec == "wavpack" else 1.5)  # A block lasts 4 s.
    assert (omission.kind, omission.duration_s) == ("unreadable", pytest.approx(60 - len(samples) / RATE, abs=0.1))
    assert omission.text.endswith("is missing because the file is truncated")
    assert find_quality_problem(recording.stats, min_duration_s=1) is None


def test_an_overestimated_mp3_duration_is_not_a_truncation(read_bytes):
    """Without a length frame, FFmpeg extrapolates from the bit rate of the first frames."""
    options = {"write_xing": "0", "id3v2_version": "0"}
    low_rate, high_rate = (
        encode_machine("mp3", "libmp3lame", 32_000, layout, **options) for layout in ("mono", "stereo")
    )
    assert len(high_rate) > 1.5 * len(low_rate)
    assert read_bytes(low_rate + high_rate)[0].omissions == []


@pytest.mark.parametrize("options", [{"mpegts_start_pid": "512"}, {"output_ts_offset": "5000"}], ids=str)
def test_joined_transport_streams_may_differ_in_track_ids_and_timestamps(read_bytes, options):
    recording, samples = read_bytes(encode_machine("mpegts", "aac") + encode_machine("mpegts", "aac", **options))
    assert (len(samples) / RATE, recording.omissions) == (pytest.approx(20, abs=0.3), [])


@pytest.mark.parametrize(("container_format", "codec"), COMPRESSED_FORMATS)
@settings(max_examples=8)
@given(start_fraction=st.floats(0.15, 0.24), damaged_fraction=st.sampled_from([0.03, 0.6]), seed=st.integers(0, 9))
def test_damage_is_reported_and_keeps_the_timeline(
    read_bytes, container_format, codec, start_fraction, damaged_fraction, seed
):
    data = bytearray(encode_machine(container_format, codec, 48_000))
    start, length = int(start_fraction * len(data)), int(damaged_fraction * len(data))
    data[start : start + length] = np.random.default_rng(seed).bytes(length) if seed else bytes(length)
    recording, samples = read_bytes(data)
    [omission] = recording.omissions
    assert (omission.kind, len(samples) / RATE) == ("unreadable", pytest.approx(10, abs=0.5))
    assert omission.duration_s > 8 * damaged_fraction
    assert np.count_nonzero(samples == 0) / RATE == pytest.approx(omission.duration_s, abs=0.1)
    problem = find_quality_problem(recording.stats, min_duration_s=1)
    assert (problem and problem[0]) == ("unreadable" if damaged_fraction > 0.5 else None)


@pytest.mark.parametrize(("container_format", "codec"), COMPRESSED_FORMATS)
@pytest.mark.parametrize("rate", [8_000, 48_000])
def test_an_intact_file_has_no_omissions(read_bytes, container_format, codec, rate):
    assert read_bytes(encode_machine(container_format, codec, rate))[0].omissions == []


@pytest.mark.parametrize("codec", ["flac", "libopus"])
@pytest.mark.parametrize("offset_s", ["0.5", "1.5", "100"])
def test_a_timestamp_offset_in_ogg_is_not_a_loss(read_bytes, codec, offset_s):
    """FFmpeg applies the offset of FLAC and Vorbis only from the second page, as it would after a lost page."""
    recording, samples = read_bytes(encode_machine("ogg", codec, 48_000, output_ts_offset=offset_s))
    assert (len(samples) / RATE, recording.omissions) == (pytest.approx(10, abs=0.1), [])


@pytest.mark.parametrize("codec", ["flac", "libopus"])
@pytest.mark.parametrize("page_index", [3, 6])
def test_one_damaged_ogg_page_is_a_loss(read_bytes, codec, page_index):
    pages = encode_machine("ogg", codec, 48_000).split(b"OggS")[1:]
    pages[page_index] = pages[page_index][:-8] + b"damaged!"
    recording, samples = read_bytes(b"OggS".join([b"", *pages]))
    assert [omission.kind for omission in recording.omissions] == ["unreadable"]
    assert len(samples) / RATE == pytest.approx(10, abs=0.1)


@pytest.mark.parametrize("container_format", ["mp4", "matroska"])
@pytest.mark.parametrize("default_track", [0, 1])
def test_the_default_track_is_used(read_bytes, container_format, default_track):
    recording, samples = read_bytes(encode_audio(MACHINE, container_format, "aac", "aac", default_track=default_track))
    assert samples.std() == pytest.approx(MACHINE.std() / (default_track + 1), rel=0.1)
    assert [omission.text for omission in recording.omissions] == [
        f"only audio track {default_track + 1} of 2 was used"
    ]


@pytest.mark.parametrize("codec_id", [b"A_UNKNOWN", b"A_MPEG/L2"], ids=["no-decoder", "no-intact-packet"])
def test_another_track_is_used_if_the_default_cannot_be_decoded(read_bytes, codec_id):
    data = encode_audio(MACHINE, "matroska", "pcm_f32le", "flac", default_track=0)
    recording, samples = read_bytes(data.replace(b"A_PCM/FLOAT/IEEE", codec_id.ljust(16, b"\0")))
    assert samples.std() == pytest.approx(MACHINE.std() / 2, rel=0.01)
    assert [omission.kind for omission in recording.omissions] == ["track"]


@pytest.mark.parametrize(("container_format", "codec"), [("wav", "pcm_s16le"), *COMPRESSED_FORMATS])
def test_a_file_past_the_duration_limit_is_refused_before_it_is_decoded(tmp_path, monkeypatch, container_format, codec):
    for module in (chunks, decoding):
        monkeypatch.setattr(module, "MAX_DURATION_S", 8)
    (path := tmp_path / "long").write_bytes(encode_machine(container_format, codec))
    with pytest.raises(AudioError, match="longer than the limit"):
        next(decoding.FileDecoder(path).decode_chunks())


def test_an_mp3_that_declares_days_of_audio_is_read(read_bytes):
    data = bytearray(encode_machine("mp3", "libmp3lame"))
    frame_count_offset = max(data.find(b"Xing"), data.find(b"Info")) + 8
    data[frame_count_offset : frame_count_offset + 4] = (10**7).to_bytes(4)
    recording, samples = read_bytes(data)
    assert (len(samples) / RATE, recording.omissions) == (pytest.approx(10, abs=0.1), [])


@pytest.mark.parametrize(
    ("read_file", "offset"),
    [
        (decoding.read_sample_rate, 0),
        (lambda path: list(decoding.FileDecoder(path).decode_chunks()), 0),
        (lambda path: list(decoding.FileDecoder(path).decode_chunks()), 300_000),
    ],
    ids=["sample-rate", "header", "packet"],
)
def test_sigint_within_a_read_callback_is_raised(tmp_path, monkeypatch, request, read_file, offset):
    previous_handler, read_part = signal.signal(signal.SIGINT, signal.default_int_handler), PartReader.read
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    pending_offsets = [offset]

    def read_with_sigint(reader, size=-1):
        if pending_offsets and reader.tell() <= offset < reader.tell() + size:
            pending_offsets.clear()  # PyAV keeps the bound method, so undoing the patch would have no effect.
            signal.raise_signal(signal.SIGINT)
        return read_part(reader, size)

    monkeypatch.setattr(PartReader, "read", read_with_sigint)
    with pytest.raises(KeyboardInterrupt):
        read_file(write_wav(tmp_path / "a.wav", MACHINE, RATE))


def test_a_wide_file_is_read_in_blocks_of_a_bounded_size(tmp_path):
    path = write_wav(tmp_path / "wide.wav", np.tile(MACHINE[:96_000, np.newaxis], 32), 96_000)
    [block] = FileReplay(path).read_blocks()
    assert (block.samples.shape, block.rate) == ((32, 32_000), 32_000)
    blocks = chunks.regroup_chunks([(block.samples, block.rate)], 20, exact=True, max_samples=32 * 16_000)
    assert [samples.shape for samples, _ in blocks] == [(32, 16_000)] * 2
