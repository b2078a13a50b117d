import json
import os

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

import humscope
from humscope.core.errors import AudioError, DataError
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.mel_features import FrontEnd, stream_mel_spectrograms, to_images
from humscope.preprocessing.mel_images import read_origin, read_png, render_directory
from humscope.preprocessing.simulator import RATE, simulate
from humscope.preprocessing.writing import write_wav

VALID_META = {"format_version": 1, "source": "a.wav", "size": 1, "modified_ns": 1, "front_end": {}, "ranges_db": [80]}


def write_png_with_meta(path, text):
    info = PngInfo()
    info.add_itxt("humscope", text)
    Image.new("RGB", (224, 224)).save(path, pnginfo=info)
    return path


def test_training_and_checking_get_the_same_pixels(tmp_path):
    wav_path = write_wav(tmp_path / "data/spin/a.wav", simulate("spin", "squeal", duration_s=4, rate=44_100), 44_100)
    render_directory(tmp_path / "data", tmp_path / "images", top_hz=6000)
    png_path = tmp_path / "images/spin/a.png"
    origin = read_origin(png_path)
    assert (origin.front_end, origin.find_recording(png_path)) == (FrontEnd(top_hz=6000), wav_path)
    batches = stream_mel_spectrograms(Recording(wav_path, rate=RATE).stream_blocks(), origin.front_end, overlap=False)
    expected = np.concatenate([batch for _, batch in batches])
    np.testing.assert_array_equal(read_png(png_path), expected)
    np.testing.assert_array_equal(to_images(read_png(png_path)), to_images(expected))
    with Image.open(png_path) as image:
        np.testing.assert_allclose(np.asarray(image.convert("RGB")) / 255, to_images(expected[0]), atol=1e-6)


def test_rendering_skips_up_to_date_files_and_logs_failures(tmp_path, caplog):
    data_directory, output_directory = tmp_path / "data", tmp_path / "images"
    paths = [write_wav(data_directory / f"{seed}.wav", simulate(duration_s=2, seed=seed), RATE) for seed in range(3)]
    (data_directory / "corrupt.wav").write_text("text")
    assert render_directory(data_directory, output_directory) == {"rendered": 3, "failed": 1}
    assert "corrupt.wav: not audio" in caplog.text
    os.utime(paths[0], (0, 0))
    (output_directory / "1.png").write_bytes(b"truncated")
    assert render_directory(data_directory, output_directory) == {"rendered": 2, "up to date": 1, "failed": 1}
    assert render_directory(data_directory, output_directory, top_hz=5000)["rendered"] == 3


def test_the_source_may_have_a_file_name_that_is_not_utf8(tmp_path):
    source = b"caf\xe9.wav".decode(errors="surrogateescape")
    png_path = write_png_with_meta(tmp_path / "a.png", json.dumps(VALID_META | {"source": source}))
    assert read_origin(png_path).source == source


def test_a_png_in_another_colormap_is_rejected(tmp_path):
    Image.new("RGB", (300, 200), "lime").save(tmp_path / "logo.png")
    with pytest.raises(DataError, match=r"logo\.png: not a spectrogram"):
        read_png(tmp_path / "logo.png")


@pytest.mark.parametrize("read_file", [read_origin, read_png])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "damaged"),
        (json.dumps({"format_version": 1}), "damaged.*source"),
        (json.dumps(VALID_META | {"front_end": {"n_mels": "128"}}), "damaged.*n_mels"),
        (json.dumps({"format_version": 2}), "newer humscope"),
    ],
    ids=["not_json", "missing_key", "wrong_type", "newer_format"],
)
def test_invalid_metadata_is_rejected_with_the_cause(tmp_path, read_file, text, message):
    assert read_file(write_png_with_meta(tmp_path / "valid.png", json.dumps(VALID_META))) is not None
    with pytest.raises(DataError, match=rf"invalid\.png: .*{message}"):
        read_file(write_png_with_meta(tmp_path / "invalid.png", text))


def test_a_recording_its_array_and_its_png_load_as_the_same_images(tmp_path):
    path = write_wav(tmp_path / "data/spin.wav", simulate(duration_s=5), RATE)
    render_directory(path.parent, tmp_path / "images")
    images = humscope.load_spectrograms(str(path))
    assert (images.shape[1:], images.dtype, len(images) >= 3) == ((224, 224, 3), np.float32, True)
    np.testing.assert_array_equal(humscope.load_spectrograms(tmp_path / "images/spin.png"), images)
    np.testing.assert_array_equal(humscope.load_spectrograms(Recording(path, rate=RATE).read(), RATE), images)
    with pytest.raises(AudioError, match=r"silence\.wav: is silent"):
        humscope.load_spectrograms(write_wav(tmp_path / "silence.wav", np.zeros(3 * RATE), RATE))
