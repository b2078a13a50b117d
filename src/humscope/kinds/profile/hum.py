"""Detects the loss of a hum that dominates a machine's sound.

Such a hum fills one or two of the bands that the metrics compare, so its loss alone leaves the score normal.
"""

import numpy as np

from humscope.preprocessing.dsp import to_db
from humscope.preprocessing.profile_features import FINE_N_FFT, MIN_FREQUENCY_HZ, SAMPLE_RATE

#: Half an octave, so that a hum stays in its band at every tolerated speed.
_BAND_WIDTH_RATIO = 2**0.5
#: Semitones. The first band has a lower neighbor within the analyzed band.
_BAND_STARTS_HZ = 60 * 2 ** (np.arange(72) / 12)

# Empirical; chosen on the wash phase of the washer in benchmarks/profile_curation.py.
#: In every healthy window, the band has 40% of the power, and exceeds the mean density of its neighbors by this much.
_MIN_SHARE_DB, _MIN_PROMINENCE_DB = -1.8, 4.0
#: The losses from the lowest healthy values. A gentle high-pass filter lowers the share, and leaves the prominence.
_MIN_SHARE_LOSS_DB, _MIN_PROMINENCE_LOSS_DB = 4.0, 3.0
#: A band with more prominence than this still holds the hum, however much weaker.
_MAX_RESIDUAL_PROMINENCE_DB = 5.0


class DominantHum:
    """The band that holds the largest share of the power in all healthy windows.

    Args:
        healthy_fine_db: Their `SpectralFeatures.fine_db`, shape (windows, fine bins).
    """

    def __init__(self, healthy_fine_db: np.ndarray) -> None:
        shares_db, prominences_db = (values.min(axis=0) for values in _measure_bands(healthy_fine_db))
        self._band_index = int(shares_db.argmax())
        self._share_db, self._prominence_db = shares_db[self._band_index], prominences_db[self._band_index]

    def is_missing_from(self, fine_db: np.ndarray) -> bool:
        """Return whether the band dominates the healthy sound, and not the spectrum `fine_db`, shape (fine bins,)."""
        share_db, prominence_db = (values[self._band_index] for values in _measure_bands(fine_db))
        return bool(
            self._share_db >= max(_MIN_SHARE_DB, share_db + _MIN_SHARE_LOSS_DB)
            and self._prominence_db >= max(_MIN_PROMINENCE_DB, prominence_db + _MIN_PROMINENCE_LOSS_DB)
            and prominence_db < _MAX_RESIDUAL_PROMINENCE_DB
        )


def _measure_bands(fine_db: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each band's power over the remainder's, and its density over its neighbors' mean; shape (..., bands)."""
    cumulative_power = np.cumulative_sum(10 ** (fine_db / 10), axis=-1, dtype=np.float64, include_initial=True)
    edges_hz = np.outer(_BAND_WIDTH_RATIO ** np.arange(-1, 3), _BAND_STARTS_HZ)
    edges = np.clip(np.round((edges_hz - MIN_FREQUENCY_HZ) * FINE_N_FFT / SAMPLE_RATE), 0, fine_db.shape[-1])
    power = np.diff(cumulative_power[..., edges.astype(int)], axis=-2)
    lower_db, band_db, upper_db = np.moveaxis(to_db(power / np.maximum(np.diff(edges, axis=0), 1)), -2, 0)
    band_power = power[..., 1, :]
    return to_db(band_power) - to_db(cumulative_power[..., -1:] - band_power), band_db - (lower_db + upper_db) / 2
