"""The occlusion map of a two-stage model: how much each patch of a spectrogram supports the verdict."""

from collections.abc import Callable, Iterable
from itertools import product

import numpy as np

from humscope.core.results import Influence
from humscope.preprocessing.mel_features import FrontEnd, normalize_mel_spectrograms

# The grid of the map, which costs one forward pass per patch. Each count divides its axis of a window.
_BAND_PATCHES, _TIME_PATCHES = 16, 2
#: A cubic follows the spectral envelope of a window, but no tone.
_ENVELOPE_DEGREE = 3


def compute_occlusion_map(
    batches: Iterable[tuple[np.ndarray, np.ndarray]],
    compute_margins: Callable[[np.ndarray], np.ndarray],
    front_end: FrontEnd,
    offset_s: float,
) -> Influence | None:
    """Return how the margin drops for each occluded patch, or None if it drops for none.

    Args:
        batches: From `stream_mel_spectrograms`, without overlap.
        compute_margins: Returns the support for the verdict, shape (n,), of n normalized spectrograms.
        offset_s: The time in the recording at which `batches` start.
    """
    times_s, margin_drops = [], []
    for intervals_s, spectrograms in batches:
        for (start_s, end_s), spectrogram in zip(intervals_s, spectrograms, strict=True):
            margins = compute_margins(normalize_mel_spectrograms(_occlude_patches(spectrogram)))
            margin_drops.extend((margins[0] - margins[1:]).reshape(_TIME_PATCHES, _BAND_PATCHES))
            times_s.extend(offset_s + start_s + (np.arange(_TIME_PATCHES) + 0.5) / _TIME_PATCHES * (end_s - start_s))
    if not margin_drops or np.max(margin_drops) <= 0:
        return None
    order = np.argsort(times_s)
    weights = np.maximum(np.array(margin_drops)[order].T, 0) / np.max(margin_drops)
    frequencies_hz = front_end.edges_hz[1:-1].reshape(_BAND_PATCHES, -1).mean(axis=1)
    return Influence(frequencies_hz, np.array(times_s)[order], weights)


def _occlude_patches(spectrogram: np.ndarray) -> np.ndarray:
    """Stack `spectrogram` and, for each patch, a copy with that patch replaced by the spectral envelope."""
    frame_count, band_count = spectrogram.shape
    positions = np.linspace(-1, 1, band_count)
    envelope = np.polyval(np.polyfit(positions, spectrogram.mean(axis=0), _ENVELOPE_DEGREE), positions)
    variants = np.repeat(spectrogram[np.newaxis], 1 + _TIME_PATCHES * _BAND_PATCHES, axis=0)
    patches = product(np.split(np.arange(frame_count), _TIME_PATCHES), np.split(np.arange(band_count), _BAND_PATCHES))
    for variant, (frames, bands) in zip(variants[1:], patches, strict=True):
        variant[np.ix_(frames, bands)] = envelope[bands]
    return variants
