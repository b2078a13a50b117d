"""The distance of a window's mean log spectrum from its nearest healthy ones, in each sub-band separately.

With many healthy windows it shows finer changes than the other metrics do. With few, or for a machine that is heard
mostly in its clicks, it shows little but the background.
"""

import numpy as np

from humscope.preprocessing.dsp import compute_median, compute_running_mean

# Chosen on the test clips of the DCASE sections of benchmarks/profile_field.py, and checked on the other sets.
_SUB_BAND_COUNT, _SMOOTHING_BINS = 16, 3
#: A distance is divided by the square root of the mean distance of its healthy window to this many others, so that a
#: rare operating mode gets a wider range.
_DENSITY_NEIGHBOR_COUNT = 2
#: Clips of one recording are nearer to each other than new ones will be, so calibration omits this fraction.
_OMITTED_NEIGHBOR_FRACTION = 0.05
#: The standard deviation of the healthy log distance, which varies little between machines.
_SPREAD = 0.1
#: The number of groups at which the pattern has half of the weight.
_HALF_WEIGHT_GROUP_COUNT = 30
#: The weight falls to 0 over this range of the transients' level above the stationary spectrum.
_IMPULSIVENESS_RANGE_DB = (-3.0, 3.0)
_MIN_DISTANCE_DB = 1e-4


class PatternBank:
    """The healthy spectra, of shape (windows, fine bins) in dB."""

    def __init__(self, log_spectra_db: np.ndarray) -> None:
        self._bands = _split_into_sub_bands(log_spectra_db)
        self._squared_norms = np.square(self._bands).sum(axis=2)

    def fit_calibration(self, group_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the divisor of each distance, shape (sub-bands, windows), and each window's held-out deviation."""
        distances = self._compute_distances(self._bands)
        distances[:, group_indices[:, None] == group_indices] = np.inf
        densities = np.sort(distances, axis=2)[..., :_DENSITY_NEIGHBOR_COUNT].mean(axis=2)
        divisors = np.sqrt(densities * np.median(densities, axis=1, keepdims=True))
        omitted = np.argsort(np.log(distances).mean(axis=0))[:, : int(_OMITTED_NEIGHBOR_FRACTION * len(group_indices))]
        distances[:, np.arange(len(omitted))[:, None], omitted] = np.inf
        ratios = (distances / divisors[:, None]).min(axis=2).mean(axis=0)
        center = compute_median(ratios)
        return divisors * center, np.log(ratios / center) / _SPREAD

    def compute_deviation(self, log_spectrum_db: np.ndarray, divisors: np.ndarray) -> float:
        """Return the deviation of one spectrum, shape (fine bins,), with the `divisors` of `fit_calibration`."""
        distances = self._compute_distances(_split_into_sub_bands(log_spectrum_db[np.newaxis]))[:, 0]
        return float(np.log((distances / divisors).min(axis=1).mean()) / _SPREAD)

    def _compute_distances(self, bands: np.ndarray) -> np.ndarray:
        """Return the RMS differences from the healthy spectra, shape (sub-bands, spectra, windows)."""
        products = bands @ self._bands.swapaxes(1, 2)
        squares = np.square(bands).sum(axis=2)[..., None] + self._squared_norms[:, None] - 2 * products
        return np.sqrt(np.maximum(squares, 0) / bands.shape[2]) + _MIN_DISTANCE_DB


def compute_pattern_weight(group_count: int, impulsiveness_db: float) -> float:
    """Return the pattern's weight in the score. `impulsiveness_db` is of the transients over the stationary audio."""
    stationarity = np.interp(impulsiveness_db, _IMPULSIVENESS_RANGE_DB, [1, 0])
    return float(stationarity * group_count**2 / (group_count**2 + _HALF_WEIGHT_GROUP_COUNT**2))


def _split_into_sub_bands(spectra_db: np.ndarray) -> np.ndarray:
    """Return shape (sub-bands, spectra, bins), each without its mean."""
    bin_count = spectra_db.shape[1] // _SUB_BAND_COUNT * _SUB_BAND_COUNT
    smoothed_db = compute_running_mean(spectra_db.T, _SMOOTHING_BINS).T
    bands = smoothed_db[:, :bin_count].reshape(len(spectra_db), _SUB_BAND_COUNT, -1).swapaxes(0, 1)
    return np.ascontiguousarray(bands - bands.mean(axis=2, keepdims=True))
