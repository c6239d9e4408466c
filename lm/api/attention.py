"""`lm.attention`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lm.api.model import AnyModel, handle_of
from lm.config.base import Precision
from lm.errors import UserError
from lm.files import output_kind, write_bytes, write_text
from lm.inference.engine import Engine
from lm.inference.maps import (
    AttentionMaps,
    attention_maps,
    check_length,
    longest_text,
    two_sided_maps,
)
from lm.inference.prompting import Prompting, prompting_for
from lm.inference.translation_maps import TranslationMaps, translation_maps
from lm.runtime.devices import local_devices
from lm.tokenizer.framing import with_masks


def attention(
    model: AnyModel,
    text: str,
    *,
    out: str | Path | None = None,
    layer: int = 0,
    head: int = 0,
    precision: Precision = "float32",
    target: str | None = None,
) -> AttentionMaps:
    """Every head's weights on `text`. `out` gets a page (.html) or a figure (.png or .svg).

    `layer` and `head`, counted from 0, choose the head that is shown large. An encoder-decoder
    gives `TranslationMaps`, of its own translation of `text`, or else of `target`.
    """
    path = None if out is None else Path(out).expanduser()
    kind = path and output_kind(path, ("html", "png", "svg"))
    if not isinstance(text, str) or not text:
        raise UserError("Attention maps need a text, and one that is not empty.")
    found = handle_of(model)
    name = found.full_name
    config, layers = found.config, max(found.config.layers, found.config.encoder_layers)
    for what, number, count in (("layer", layer, layers), ("head", head, config.heads)):
        if not 0 <= number < count:
            raise UserError(f"There is no {what} {number}: the model has {count}, counted from 0.")

    start = partial(found.start_engine, precision, local_devices())
    if config.encoder_layers:
        prompting = prompting_for(found)
        maps = _of_translation(name, start, prompting, text, target)
    elif target is not None:
        raise UserError("--target is for an encoder-decoder. Give this model one text.")
    elif not config.is_causal:
        ids, blanks = with_masks(text, config.family, found.tokenizer)
        check_length(len(ids), config)
        maps = two_sided_maps(name, start(), ids, blanks)
    else:
        check_length(len(ids := list(found.tokenizer.encode_prompt(text))), config)
        maps = attention_maps(name, start(), ids)
    if path and kind:
        _write(maps, text, layer, head, path, kind)
    return maps


def _of_translation(
    name: str, start: Callable[[], Engine], prompting: Prompting, text: str, target: str | None
) -> AttentionMaps:
    request = next(prompting.requests(text, {}))
    check_length(len(request.prompt) + 1, prompting.recipient.config)
    engine = start()
    if target is None:
        [(_, answer)] = engine.generate([request])
        ids = answer.tokens[: longest_text(engine.config) - 1]  # One that never ends is cut.
    else:
        ids = engine.tokenizer.encode(target.strip())
        check_length(len(ids) + 1, engine.config, "target")
    return translation_maps(name, engine, request.prompt, ids)


def _write(maps: AttentionMaps, text: str, layer: int, head: int, path: Path, kind: str) -> None:
    from lm.reports import alignment, attention
    from lm.reports.rendering import figure_files

    page: Callable[..., str] = attention.attention_page
    draw: Callable[..., Any] = attention.draw_attention
    if isinstance(maps, TranslationMaps):
        page, draw = alignment.alignment_page, alignment.draw_alignment
    if kind == "html":
        write_text(path, page(maps, text, layer, head))
    else:
        write_bytes(path, figure_files(lambda: draw(maps, layer, head), kind)[kind])
