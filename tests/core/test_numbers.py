import pytest
from hypothesis import given
from hypothesis import strategies as st

from humscope.core.errors import UsageError
from humscope.core.numbers import parse_number


@given(st.integers(0, 10**7), st.sampled_from([1, 2, 4]), st.sampled_from(".,"))
def test_either_decimal_separator_gives_the_same_value(integer, digit_count, separator):
    text = f"{integer / 10**digit_count:.{digit_count}f}"
    assert parse_number(f" {text.replace('.', separator)} ", "Speed") == float(text)


@pytest.mark.parametrize(("text", "expected"), [("0,313", 0.313), ("1797,500", 1797.5), ("9", 9), (" ", None)])
def test_unambiguous_text_is_parsed(text, expected):
    assert parse_number(text, "Speed") == expected


@pytest.mark.parametrize("text", ["1,797", "1.797,5", "1,797.5", "nan", "1e3", "7 94", ","])
def test_ambiguous_or_invalid_text_is_refused_by_name(text):
    with pytest.raises(UsageError, match=f'Speed: .*"{text}"'):
        parse_number(text, "Speed")
