"""Attention maps as a file: a page to explore, or a static figure."""

from functools import partial
from pathlib import Path

from lm.files import write_bytes, write_text
from lm.inference.maps import TextMaps
from lm.reports.alignment import alignment_page, draw_alignment
from lm.reports.attention import attention_page, draw_attention
from lm.reports.rendering import figure_files


def write_maps(found: TextMaps, layer: int, head: int, path: Path, kind: str) -> None:
    """A lone map is shown in detail, with each token's surprise. Several stand side by side."""
    is_lone = len(found.maps) == 1
    page, draw = (attention_page, draw_attention) if is_lone else (alignment_page, draw_alignment)
    if kind == "html":
        write_text(path, page(found, layer, head))
    else:
        write_bytes(path, figure_files(partial(draw, found, layer, head), kind)[kind])
