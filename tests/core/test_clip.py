from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from humscope.core.clip import sample_evenly


@given(st.integers(0, 500), st.integers(1, 100))
def test_sample_evenly_returns_distinct_equally_spaced_items(item_count, limit):
    selected = sample_evenly(range(item_count), limit)
    assert len(selected) == min(item_count, limit)
    step = item_count / max(len(selected), 1)
    assert all(abs(second - first - step) < 1 for first, second in pairwise(selected))
    assert all(index * step <= item + 0.5 <= (index + 1) * step for index, item in enumerate(selected))
