"""What all reports share: pages from templates, figures as files, and colours."""

import base64
import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure
from matplotlib.text import Text

from lm.errors import escape

TEMPLATES = Path(__file__).parent / "templates"

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_SETTINGS: Any = {"text.parse_math": False, "svg.hashsalt": "lm", "font.size": 10}


def page(template: str, **values: object) -> str:
    """Every value is escaped, so users' text stays text."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.get_template(template).render(values)


def figure_files(draw: Callable[[], Figure], *kinds: str) -> dict[str, bytes]:
    """A figure as "png", "svg" or both."""
    files = {}
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # in a name; the page's table has it
        figure = draw()
        for label in figure.findobj(Text):
            label.set_text(escape(label.get_text()))
        for kind in kinds:
            file = io.BytesIO()
            metadata = {"Date": None} if kind == "svg" else {}
            figure.savefig(file, format=kind, dpi=120, metadata=metadata)
            files[kind] = file.getvalue()
    return files


def clipped(name: str, length: int) -> str:
    """Cut in the middle, since long names tend to differ at their ends."""
    name = escape(" ".join(name.split()))
    half = (length - 1) // 2
    return name if len(name) <= length else f"{name[:half]}…{name[-half:]}"


def short(count: float) -> str:
    """As in 30k and 1.5B."""
    steps = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))
    scale, letter = next((pair for pair in steps if count >= pair[0]), (1, ""))
    return f"{count / scale:g}{letter}"
