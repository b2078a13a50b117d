import io

import librosa
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from PIL import Image

from humscope.preprocessing.audio import Recording
from humscope.preprocessing.dsp import compute_power_spectrogram, to_db, to_mel
from humscope.preprocessing.mel_features import (
    DESCRIPTOR_SIZE,
    NARROW_BAND_HZ,
    FrontEnd,
    compute_descriptors,
    extrapolate_high_bands,
    load_colormap,
    normalize_mel_spectrograms,
    stream_mel_spectrograms,
    to_images,
    to_levels,
)
from humscope.preprocessing.simulator import RATE, simulate

AUTHOR_CLIPS = ["washer_00-2_01", "washer_00-3_01", "washer_01-2_01", "washer_01-3_01"]
#: Of 256 levels. Matplotlib truncates where `to_levels` rounds, and adjacent colormap entries are nearly equal.
MAX_LEVEL_ERROR = 2


def compute_paper_mel_db(samples):
    """Return shape (frames, bands), for the whole clip and up to the Nyquist frequency."""
    power = compute_power_spectrogram(samples, n_fft=2048, hop=512)
    return to_db(to_mel(power, rate=RATE, n_mels=128, high_hz=RATE / 2))


def compute_author_clip_spectrogram(png_path):
    return normalize_mel_spectrograms(compute_paper_mel_db(Recording(png_path.with_suffix(".wav"), rate=RATE).read()))


def render_with_specshow(mel_db, size, **specshow_options):
    """Return a PNG of `size` (width, height) pixels, without axes."""
    figure, png = Figure(figsize=size, dpi=1), io.BytesIO()
    axes = figure.add_axes((0, 0, 1, 1))
    librosa.display.specshow(mel_db.T, sr=RATE, cmap="magma", ax=axes, **specshow_options)
    axes.set_axis_off()
    figure.savefig(png, dpi=1)
    return png


def read_colors(png):
    with Image.open(png) as image:
        return np.asarray(image.convert("RGB"), float)


def read_levels(png):
    """Return the index of the nearest colormap entry for each pixel."""
    palette = load_colormap().astype(float)
    return ((palette**2).sum(axis=1) - 2 * read_colors(png) @ palette.T).argmin(axis=-1)


def collapse_repeated_rows(pixels):
    return pixels[np.append(True, (pixels[1:] != pixels[:-1]).any(axis=1))]


def compute_window_spectrograms(samples):
    return np.concatenate([batch for _, batch in stream_mel_spectrograms([samples], FrontEnd())])


def test_the_image_matches_specshow():
    mel_db = compute_paper_mel_db(simulate("wash", "unbalance", duration_s=1.5))
    expected = read_colors(render_with_specshow(librosa.power_to_db(10 ** (mel_db / 10), ref=np.max), (224, 224))) / 255
    assert np.abs(to_images(normalize_mel_spectrograms(mel_db)) - expected).mean() < 0.01


@pytest.mark.parametrize("name", AUTHOR_CLIPS)
def test_every_band_and_frame_matches_the_authors_png(recordings_directory, name):
    png_path = recordings_directory / "originals" / f"{name}.png"
    expected = collapse_repeated_rows(collapse_repeated_rows(read_levels(png_path))[::-1].T)
    actual = to_levels(compute_author_clip_spectrogram(png_path))
    assert actual.shape == expected.shape
    errors = np.abs(actual - expected)
    assert errors.max() <= MAX_LEVEL_ERROR
    assert errors.mean() < 0.5


@pytest.mark.parametrize("name", AUTHOR_CLIPS)
def test_every_pixel_matches_the_authors_png_on_its_frequency_axis(recordings_directory, name):
    # The author's PNGs have `y_axis="mel"`, a symlog scale in Hz. It displaces bands by up to 20 of 308 rows from the
    # equal spacing of `to_images`.
    png_path = recordings_directory / "originals" / f"{name}.png"
    expected = read_levels(png_path)
    spectrogram = compute_author_clip_spectrogram(png_path)
    png = render_with_specshow(spectrogram, expected.shape[::-1], x_axis="time", y_axis="mel")
    assert np.abs(read_levels(png) - expected).max() <= MAX_LEVEL_ERROR


@given(st.integers(0, 100), st.floats(-30, 15))
def test_the_spectrogram_is_invariant_to_gain(seed, gain_db):
    samples = simulate("wash", duration_s=1.6, seed=seed)
    amplified = samples * np.float32(10 ** (gain_db / 20))
    assert np.abs(compute_window_spectrograms(samples) - compute_window_spectrograms(amplified)).mean() < 0.01


@given(st.integers(0, 20))
def test_descriptors_do_not_depend_on_the_batch(count):
    mel_db = np.random.default_rng(count).normal(0, 8, (count, 64, 128)).astype(np.float32)
    spectrograms = normalize_mel_spectrograms(mel_db)
    batch_descriptors = compute_descriptors(spectrograms)
    assert batch_descriptors.shape == (count, DESCRIPTOR_SIZE)
    for spectrogram, expected in zip(spectrograms, batch_descriptors, strict=True):
        np.testing.assert_allclose(compute_descriptors(spectrogram[np.newaxis])[0], expected, atol=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_extrapolation_depends_only_on_the_narrow_band_and_adds_no_tone(seed):
    rng, front_end = np.random.default_rng(seed), FrontEnd()
    mel_db = rng.normal(-30, 3, (2, 64, 128)).astype(np.float32)
    is_high = front_end.edges_hz[2:] > NARROW_BAND_HZ
    mel_db[..., np.flatnonzero(~is_high)[-rng.integers(8, 25)]] += 30
    extrapolated_db = extrapolate_high_bands(mel_db, front_end)
    np.testing.assert_array_equal(extrapolated_db[..., ~is_high], mel_db[..., ~is_high])
    np.testing.assert_array_equal(extrapolate_high_bands(np.where(is_high, -200, mel_db), front_end), extrapolated_db)
    assert np.abs(np.diff(extrapolated_db[..., is_high].mean(axis=1))).max() < 1
