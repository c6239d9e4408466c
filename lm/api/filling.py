"""`lm.fill`."""

import os
from typing import Any

import numpy as np

from lm.api.model import Model, find, start_engine
from lm.config.base import Precision
from lm.config.kinds import check_use
from lm.errors import UserError
from lm.inference.encoding import hidden_logprobs
from lm.runtime.devices import local_devices
from lm.tokenizer.base import MASK
from lm.tokenizer.framing import with_masks


def fill(
    model: Model | str | os.PathLike[str],
    text: str,
    *,
    top_k: int = 5,
    precision: Precision = "auto",
) -> list[dict[str, Any]]:
    """For each [MASK] in `text`, the `candidates` of a BERT or XLNet: `token` and `probability`.

    Each [MASK] stands for one token, and is predicted with all the others hidden too.
    """
    if top_k < 1:
        raise UserError(f"--top-k must be at least 1, not {top_k}.")
    name, found = find(model)
    config, tokenizer = found.config, found.tokenizer
    check_use(name, config, "fill in [MASK]")
    if not isinstance(text, str) or MASK not in text:
        raise UserError('The text has no [MASK]. Write one for each blank: "It was a [MASK] day."')
    ids, places = with_masks(text, config.family, tokenizer)
    if len(ids) > config.context:
        raise UserError(f"The text has {len(ids):,} tokens, and {name} reads {config.context:,}.")
    if len(ids) == len(places):
        raise UserError("XLNet needs some text beside [MASK] to go by.")
    hidden = np.isin(np.arange(len(ids)), places)
    readable = np.where(hidden, tokenizer.end_of_text, ids).tolist()
    engine = start_engine(found, precision, local_devices())
    engine.check_ids(readable)
    return [
        {
            "candidates": [
                {"token": engine.tokenizer.spelling(i), "probability": float(np.exp(logprobs[i]))}
                for i in np.argsort(-logprobs, kind="stable")[:top_k].tolist()
            ]
        }
        for logprobs in hidden_logprobs(engine, readable, hidden[None])
    ]
