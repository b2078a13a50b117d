"""Reference detectors for small training sets. Like the autoencoder, each is fitted and returns a scorer."""

from collections.abc import Callable, Sequence

import numpy as np
from autoencoder import compute_log_mel
from sklearn.covariance import LedoitWolf
from sklearn.neighbors import NearestNeighbors

from humscope.preprocessing.dsp import compute_power_spectrogram, to_db

#: Maps a clip of shape (samples,) to its anomaly score.
type ClipScorer = Callable[[np.ndarray], float]


def compute_mean_log_mel(clip: np.ndarray, sample_rate: int) -> np.ndarray:
    """Return the time average of the log-mel spectrogram of `clip`, shape (bands,)."""
    return compute_log_mel(clip, sample_rate).mean(axis=0)


def fit_nearest_mean_log_mel(healthy_clips: Sequence[np.ndarray], sample_rate: int) -> ClipScorer:
    """Score by the Euclidean distance to the nearest healthy clip's mean log-mel spectrum."""
    spectra = np.stack([compute_mean_log_mel(clip, sample_rate) for clip in healthy_clips])
    return lambda clip: float(np.linalg.norm(spectra - compute_mean_log_mel(clip, sample_rate), axis=1).min())


def fit_rank_pooled_gaussian(healthy_clips: Sequence[np.ndarray], sample_rate: int, decay: float = 0.5) -> ClipScorer:
    """Score by TWFR-GMM with one component. Its covariance is shrunk, since there are fewer clips than bands.

    Args:
        decay: The ratio of the weights of consecutive ranks. 0 pools by the maximum, and 1 by the mean.
    """

    def pool_by_rank(clip: np.ndarray) -> np.ndarray:
        descending = np.sort(compute_log_mel(clip, sample_rate), axis=0)[::-1]
        return np.average(descending, axis=0, weights=decay ** np.arange(len(descending)))

    gaussian = LedoitWolf().fit([pool_by_rank(clip) for clip in healthy_clips])
    return lambda clip: float(gaussian.mahalanobis([pool_by_rank(clip)])[0])


def fit_sub_band_neighbors(healthy_clips: Sequence[np.ndarray], sample_rate: int) -> ClipScorer:
    """Score a fine mean log spectrum by its nearest healthy one in each of 16 sub-bands, relative to their density.

    Each bin is scaled by its spread between neighboring healthy clips.
    """

    def compute_spectrum(clip: np.ndarray) -> np.ndarray:
        spectrum_db = to_db(compute_power_spectrogram(clip, n_fft=16_384, hop=8192)[:, 1:], 1e-20).mean(axis=0)
        return spectrum_db - spectrum_db.mean()

    spectra = np.stack([compute_spectrum(clip) for clip in healthy_clips])
    neighbor_indices = NearestNeighbors(n_neighbors=1).fit(spectra).kneighbors()[1][:, 0]
    spread_db = np.sqrt(np.square(spectra - spectra[neighbor_indices]).mean(axis=0))
    searches = [NearestNeighbors(n_neighbors=2).fit(band) for band in np.split(spectra / spread_db, 16, axis=1)]
    local_distances = [search.kneighbors()[0].mean(axis=1) for search in searches]

    def score_clip(clip: np.ndarray) -> float:
        bands = np.split(compute_spectrum(clip)[np.newaxis] / spread_db, 16, axis=1)
        matches = (search.kneighbors(band, 1) for search, band in zip(searches, bands, strict=True))
        ratios = [distance / local[index] for (distance, index), local in zip(matches, local_distances, strict=True)]
        return float(np.mean(ratios))

    return score_clip
