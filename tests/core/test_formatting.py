import pytest

from humscope.core.formatting import format_hz, print_table


@pytest.mark.parametrize(
    ("frequency_hz", "expected"), [(47.4, "47 Hz"), (999.4, "999 Hz"), (999.5, "1 kHz"), (2604, "2.6 kHz")]
)
def test_format_hz_switches_unit_after_rounding(frequency_hz, expected):
    assert format_hz(frequency_hz) == expected


def test_print_table_aligns_columns_without_markup_or_wrapping(capsys):
    print_table([["[bold]a", ":smile:"], ["b", "word " * 60 + "end"]])
    lines = [line.rstrip() for line in capsys.readouterr().out.splitlines()]
    assert lines == ["[bold]a  :smile:", "b        " + "word " * 60 + "end"]
