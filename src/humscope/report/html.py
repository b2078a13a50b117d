"""Rendering of the Jinja templates, and embedding of Matplotlib figures in self-contained HTML."""

import base64
import io
import re
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import jinja2

from humscope.core.filesystem import write_atomically
from humscope.core.formatting import format_duration
from humscope.core.results import Result
from humscope.report import summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SPACE_BEFORE_UNIT = re.compile(r"(?<=\d) (?=(?:s|min|k?Hz|dB)\b)")


@cache
def get_environment(*packages: str) -> jinja2.Environment:
    """Return the shared Jinja environment, which escapes every value and raises for an undefined one.

    It adds the filter `bind_units`, which prevents a line break between a number and its unit, the test
    `outcome is result`, which is false for a `CheckFailure`, and the functions that evidence.html calls.

    Args:
        packages: Packages whose `templates` directories are searched before that of `humscope.report`.
    """
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(package) for package in (*packages, "humscope.report")]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["bind_units"] = lambda text: _SPACE_BEFORE_UNIT.sub("\N{NO-BREAK SPACE}", text)
    environment.tests["result"] = lambda outcome: isinstance(outcome, Result)
    environment.globals.update(
        INTERVAL_NAMES=summary.INTERVAL_NAMES,
        format_analyzed_duration=summary.format_analyzed_duration,
        format_duration=format_duration,
        is_score_meaningful=summary.is_score_meaningful,
        select_strongest_intervals=summary.select_strongest_intervals,
    )
    return environment


def render_template(template: str, **context: object) -> str:
    """Return the file `template` of report/templates, rendered with the variables in `context`."""
    return get_environment().get_template(template).render(**context)


def write_html(path: Path, template: str, **context: object) -> None:
    """Write `render_template(template, **context)` to `path` atomically.

    Raises:
        StorageError: If `path` cannot be written.
    """
    with write_atomically(path) as temp_path:
        temp_path.write_text(render_template(template, **context), encoding="utf-8", errors="replace")


def encode_figure(figure: "Figure", *, dpi: int = 110, image_format: Literal["png", "jpeg"] = "png") -> str:
    """Return `figure` as a data URL for `<img src>`.

    Args:
        dpi: The resolution, in pixels per inch of the figure.
        image_format: Use "jpeg" for spectrograms, which PNG compresses badly.
    """
    buffer = io.BytesIO()
    figure.savefig(buffer, format=image_format, dpi=dpi)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
