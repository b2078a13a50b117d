"""Selects the channel to score, block by block. A downmix could cancel the signal."""

import numpy as np

from humscope.core.errors import AudioError
from humscope.preprocessing.quality import AUDIBLE_DBFS, power_to_dbfs

_DEAD_CHANNEL_DB = 20.0  # Below the loudest channel.
# A CUSUM of each channel's level above the selected one's. A lead of 1.5 dB for 20 s, or of 1 dB for 40 s, causes a
# switch. The balance of a microphone array varies by less than the slack.
_SLACK_DB, _SWITCH_DB_S = 0.5, 20.0
_MIN_REPORTED_LEAD_DB = 6.0  # Twice the amplitude.


class ChannelSelector:
    """Follows the loudest channel of one recording, with hysteresis.

    Args:
        requested: The index of the only channel to use, which must exist.
        preferred: The index of a channel to use whenever it exists and is not dead.
        path: The file to name in an error, or None for an array.
    """

    def __init__(self, requested: int | None, preferred: int | None, *, path: str | None) -> None:
        self._requested, self._preferred, self._path = requested, preferred, path
        self._channel = 0
        self._leads_db_s = np.empty(0)
        self._used_channels: set[int] = set()
        self._max_lead_db, self._leading_channel = 0.0, 0

    def select_channel(self, block: np.ndarray, rate: int) -> int:
        """Return the channel index for the next `block`, of shape (channels, samples) at `rate` Hz.

        Raises:
            AudioError: If the block lacks the requested channel.
        """
        if self._requested is not None:
            if not 0 <= self._requested < len(block):
                detail = f"the audio has no channel {self._requested}, only 0 to {len(block) - 1}."
                raise AudioError(detail, path=self._path)
            return self._requested
        if len(block) == 1:
            return 0
        levels_db = np.array([power_to_dbfs(float(samples.var())) for samples in block])
        if levels_db.max() < AUDIBLE_DBFS:  # Digital silence has no loudest channel.
            return min(self._channel, len(block) - 1)
        loudest, deficits_db = int(levels_db.argmax()), levels_db.max() - levels_db
        if (
            self._preferred is not None
            and self._preferred < len(block)
            and deficits_db[self._preferred] <= _DEAD_CHANNEL_DB
        ):
            self._channel = self._preferred
            if deficits_db[self._channel] > self._max_lead_db:
                self._max_lead_db, self._leading_channel = deficits_db[self._channel], loudest
        elif len(self._leads_db_s) != len(block) or deficits_db[self._channel] > _DEAD_CHANNEL_DB:
            self._channel, self._leads_db_s = loudest, np.zeros(len(block))
        else:
            leads_db = levels_db - levels_db[self._channel] - _SLACK_DB
            self._leads_db_s = np.maximum(self._leads_db_s + leads_db * block.shape[1] / rate, 0)
            if self._leads_db_s[loudest] >= _SWITCH_DB_S:
                self._channel, self._leads_db_s = loudest, np.zeros(len(block))
        self._used_channels.add(self._channel)
        return self._channel

    def describe_omission(self) -> str | None:
        """Return a clause for the user if the channel changed or a much louder one was not used."""
        if len(self._used_channels) > 1:
            channels = " and ".join(map(str, sorted(self._used_channels)))
            return f"the loudest channel changed, so channels {channels} were each judged for part of the time"
        if self._max_lead_db >= _MIN_REPORTED_LEAD_DB:
            return (
                f"channel {self._leading_channel} was up to {self._max_lead_db:.0f} dB louder than the learnt channel "
                f"{self._preferred}, and was not judged"
            )
        return None
