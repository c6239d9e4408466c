"""`lm.attention`."""

from pathlib import Path

from lm.api.model import Model, start_engine
from lm.config import Precision
from lm.devices import local_devices
from lm.errors import UserError
from lm.files import output_kind, write_bytes, write_text
from lm.inference.engine import Engine
from lm.inference.maps import AttentionMaps, attention_maps, check_length
from lm.inference.requests import prompt_tokens
from lm.storage.models import find_model


def attention(
    model: Model | str | Path,
    text: str,
    *,
    out: str | Path | None = None,
    layer: int = 0,
    head: int = 0,
    precision: Precision = "float32",
) -> AttentionMaps:
    """Every head's weights on `text`. `out` gets a page (.html) or a figure (.png or .svg).

    `layer` and `head`, counted from 0, choose the head that is shown large.
    """
    path = None if out is None else Path(out).expanduser()
    kind = path and output_kind(path, ("html", "png", "svg"))
    if not isinstance(text, str) or not text:
        raise UserError("Attention maps need a text, and one that is not empty.")
    found = model if isinstance(model, Model) else find_model(model)
    parts = found._engine if isinstance(found, Model) else found
    config, ids = parts.config, list(prompt_tokens(parts.tokenizer, text))
    check_length(len(ids), config)
    for name, number, count in (("layer", layer, config.layers), ("head", head, config.heads)):
        if not 0 <= number < count:
            raise UserError(f"There is no {name} {number}: the model has {count}, counted from 0.")

    # Only now are the weights read.
    engine = parts if isinstance(parts, Engine) else start_engine(parts, precision, local_devices())
    maps = attention_maps(found.name, engine, ids)
    if path and kind:
        from lm.reports.attention import attention_page, draw_attention
        from lm.reports.rendering import figure_files

        if kind == "html":
            write_text(path, attention_page(maps, text, layer, head))
        else:
            write_bytes(path, figure_files(lambda: draw_attention(maps, layer, head), kind)[kind])
    return maps
