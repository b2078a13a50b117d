"""Band-pass liftered spectra, which still tell faults apart after a machine's load or temperature has drifted."""

from collections.abc import Sequence

import numpy as np

from humscope.kinds.profile.distances import EPSILON, normalize_vectors
from humscope.preprocessing.dsp import compute_median
from humscope.preprocessing.profile_features import COARSE_N_FFT, FINE_N_FFT, SAMPLE_RATE, SpectralFeatures

# The quefrency ranges and the weights are empirical, tuned on the first clips against the last clips of compressor/
# and on the other sets of benchmarks/profile_naming.py. A quefrency of 5 ms is a ripple with a period of 200 Hz.
_FINE_RANGE_S, _NORMALIZED_RANGE_S, _CONTRAST_RANGE_S = (0.032, np.inf), (0.0003, 0.005), (0.005, np.inf)
_WEIGHTS = (1.0, 0.35, 0.6)  # In the same order.
_MAX_NEIGHBOR_DISTANCE_RATIO = 2.0  # Relative to the nearest neighbor, as for the anomaly score.


class LifteredBaseline:
    """The liftered spectra of at least two healthy windows, and their variation within an operating mode."""

    def __init__(self, windows: Sequence[SpectralFeatures]) -> None:
        self._transients_db = np.stack([window.transients_db for window in windows])
        self._spectra_db = [np.stack(rows) for rows in zip(*map(_compute_liftered_spectra, windows), strict=True)]
        distances = np.stack([self._compute_distances(window) for window in windows])
        np.fill_diagonal(distances, np.inf)
        weights = _compute_neighbor_weights(distances)
        variances = [np.square(rows - weights @ rows).mean(axis=0) for rows in self._spectra_db]
        self._spreads_db = [np.sqrt(variance + compute_median(variance) + EPSILON) for variance in variances]

    def compute_change(self, window: SpectralFeatures) -> np.ndarray:
        """Return a window's change from the healthy windows of its mode, shape (features,).

        Each spectrum's part has a constant norm, so that a drift in one of them cannot outweigh the others.
        """
        weights = _compute_neighbor_weights(self._compute_distances(window))
        parts = zip(_WEIGHTS, _compute_liftered_spectra(window), self._spectra_db, self._spreads_db, strict=True)
        return np.concatenate(
            [
                part_weight * normalize_vectors((spectrum_db - weights @ healthy_db) / spread_db)
                for part_weight, spectrum_db, healthy_db, spread_db in parts
            ]
        )

    def _compute_distances(self, window: SpectralFeatures) -> np.ndarray:
        return np.abs(self._transients_db - window.transients_db).mean(axis=1)


def _compute_neighbor_weights(distances: np.ndarray) -> np.ndarray:
    """Return weights along the last axis that average the windows about as near as the nearest."""
    is_neighbor = distances <= _MAX_NEIGHBOR_DISTANCE_RATIO * distances.min(axis=-1, keepdims=True)
    return is_neighbor / is_neighbor.sum(axis=-1, keepdims=True)


def _compute_liftered_spectra(window: SpectralFeatures) -> list[np.ndarray]:
    normalized_db, contrast_db = window.frame_statistics_db
    return [
        _apply_lifter(window.fine_db, FINE_N_FFT, *_FINE_RANGE_S),
        _apply_lifter(normalized_db, COARSE_N_FFT, *_NORMALIZED_RANGE_S),
        _apply_lifter(contrast_db, COARSE_N_FFT, *_CONTRAST_RANGE_S),
    ]


def _apply_lifter(spectrum_db: np.ndarray, n_fft: int, low_s: float, high_s: float) -> np.ndarray:
    """Keep the quefrencies from `low_s` to `high_s`. The spectrum is mirrored, so that its ends add no step."""
    cepstrum = np.fft.rfft(np.concatenate([spectrum_db, spectrum_db[::-1]]))
    quefrencies_s = np.fft.rfftfreq(2 * len(spectrum_db), SAMPLE_RATE / n_fft)
    return np.fft.irfft(cepstrum * ((low_s <= quefrencies_s) & (quefrencies_s < high_s)))[: len(spectrum_db)]
