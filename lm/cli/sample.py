"""`lm sample`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from lm.cli import reading
from lm.cli.process import prepare_to_compute, show, typed_text
from lm.errors import UserError


def sample(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A run folder, a Hugging Face folder, or a hub name.")
    ],
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT]", help="Text to continue; by default, none.")
    ] = None,
    max_tokens: Annotated[int, Option(metavar="N", min=1, help="The most tokens to add.")] = 200,
    temperature: Annotated[float, Option(metavar="T", help="0 is greedy.")] = 0.8,
    top_k: Annotated[int, Option(metavar="K", help="Draw from the K likeliest; 0 is all.")] = 0,
    top_p: Annotated[float, Option(metavar="P", help="Draw from the likeliest share P.")] = 1.0,
    seed: Annotated[int | None, Option(metavar="S", min=0, help="Makes it repeatable.")] = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End before this text. Repeatable.")
    ] = None,
    num_samples: Annotated[int, Option(metavar="N", min=1, help="Samples of each prompt.")] = 1,
    prompts: Annotated[
        Path | None,
        Option(metavar="FILE", help="A prompt a line, or a table with a prompt column."),
    ] = None,
    encoding: reading.Encoding = None,
    as_json: Annotated[
        bool, Option("--json", help="Print a line of JSON for each sample.")
    ] = False,
) -> None:
    """Continue a text."""
    if prompt is not None and prompts is not None:
        raise UserError("Give a PROMPT or --prompts, not both.")
    prepare_to_compute()
    from lm.api.model import load
    from lm.data.prompts import read_prompts
    from lm.inference.requests import Sampling

    Sampling(temperature, top_k, top_p)  # A bad value is refused before a long load.
    texts = read_prompts(prompts, encoding) if prompts else [typed_text(prompt or "")]
    options: dict[str, Any] = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "seed": seed,
        "stop": [typed_text(text) for text in stop or []],
    }
    loaded = load(model)
    if len(texts) == num_samples == 1 and not as_json:
        pieces = loaded.stream(texts[0], **options)
        show(texts[0], end="")
        for piece in pieces:
            show(piece, end="")
        show("")
        return
    for n, result in enumerate(loaded.sample(texts, num_samples=num_samples, **options)):
        if as_json:
            show(json.dumps(asdict(result)))
        else:
            show(("-" * 40 + "\n" if n else "") + result.prompt + result.text)
