"""Parsing of the numbers that users type."""

import re

from humscope.core.errors import UsageError

_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")


def parse_number(text: str | None, field_name: str) -> float | None:
    """Return the value of `text`, which may have a decimal comma, or None if it is blank.

    Raises:
        UsageError: If `text` is not a number, or its comma may also separate thousands.
    """
    text = (text or "").strip()
    if not text:
        return None
    if _THOUSANDS.fullmatch(text):
        interpretations = f"{text.replace(',', '.')} or {text.replace(',', '')}"
        raise UsageError(f'{field_name}: "{text}" is ambiguous. Type {interpretations}.')
    if not _NUMBER.fullmatch(text):
        raise UsageError(f'{field_name}: expected a number such as 7.94 or 7,94; got "{text}".')
    return float(text.replace(",", "."))
