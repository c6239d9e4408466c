"""`lm.attention`."""

from pathlib import Path

from lm.api.entrants import checkpoint_name, holding_run
from lm.api.model import Model, find, start_engine
from lm.config.base import Precision
from lm.errors import UserError
from lm.files import output_kind, write_bytes, write_text
from lm.inference.maps import AttentionMaps, attention_maps, check_length
from lm.runtime.devices import local_devices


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
    name, found = find(model)
    if (run := holding_run(model)) and name.isdecimal():
        name = checkpoint_name(run.path.name, name)
    config, ids = found.config, list(found.tokenizer.encode_prompt(text))
    check_length(len(ids), config)
    for what, number, count in (("layer", layer, config.layers), ("head", head, config.heads)):
        if not 0 <= number < count:
            raise UserError(f"There is no {what} {number}: the model has {count}, counted from 0.")

    maps = attention_maps(name, start_engine(found, precision, local_devices()), ids)
    if path and kind:
        from lm.reports.attention import attention_page, draw_attention
        from lm.reports.rendering import figure_files

        if kind == "html":
            write_text(path, attention_page(maps, text, layer, head))
        else:
            write_bytes(path, figure_files(lambda: draw_attention(maps, layer, head), kind)[kind])
    return maps
