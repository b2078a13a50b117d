import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from humscope.preprocessing.audio import Recording

RATE, BLOCK_S = 4_000, 20
NOISE = 0.01 * np.random.default_rng(0).standard_normal(BLOCK_S * RATE).astype(np.float32)


def read_channels(gains_db, **options):
    """Read two channels, of which the second has one of `gains_db` in each block and the opposite polarity.

    Returns:
        The channel of each block, and the texts of the omissions.
    """
    second = np.concatenate([-NOISE * 10 ** (gain_db / 20) for gain_db in gains_db])
    recording = Recording(np.stack([np.tile(NOISE, len(gains_db)), second]), source_rate=RATE, **options)
    channels = [int(block @ NOISE < 0) for block in recording.stream_blocks()]
    return channels, [omission.text for omission in recording.omissions]


@given(st.floats(-60, -2), st.floats(2, 30))
def test_a_channel_is_judged_while_it_is_the_loudest(quiet_db, loud_db):
    channels, [text] = read_channels([quiet_db, loud_db, loud_db, quiet_db])
    assert channels == [0, 1, 1, 0]
    assert "channels 0 and 1" in text


@given(st.lists(st.floats(-0.5, 0.5), min_size=2, max_size=8))
def test_nearly_equal_channels_do_not_alternate(gains_db):
    channels, texts = read_channels(gains_db)
    assert (len(set(channels)), texts) == (1, [])


@pytest.mark.parametrize(
    ("gain_db", "expected_channels", "expected_text"),
    [(3, [0, 0, 0], None), (10, [0, 0, 0], "channel 1 was up to 10 dB louder"), (30, [0, 1, 0], "channels 0 and 1")],
)
def test_the_preferred_channel_is_kept_unless_it_is_dead(gain_db, expected_channels, expected_text):
    channels, texts = read_channels([1, gain_db, 1], prefer_channel=0)
    assert channels == expected_channels
    assert [expected_text in text for text in texts] == ([True] if expected_text else [])


def test_a_requested_channel_is_kept_without_an_omission():
    assert read_channels([0, 30], channel=0) == ([0, 0], [])
