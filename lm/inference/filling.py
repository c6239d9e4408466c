"""Asking a BERT or an XLNet what each [MASK] in a text hides."""

from typing import Any

import numpy as np
from jaxtyping import Float

from lm.config.base import Precision
from lm.config.kinds import check_use
from lm.errors import UserError, require_at_least
from lm.inference.encoding import hidden_logprobs
from lm.inference.handle import ModelHandle
from lm.runtime.devices import local_devices
from lm.tokenizer.base import MASK, Tokenizer
from lm.tokenizer.framing import with_masks


def fill_blanks(
    model: ModelHandle, text: str, top_k: int, precision: Precision
) -> list[dict[str, Any]]:
    require_at_least("--top-k", top_k, 1)
    config, tokenizer = model.config, model.tokenizer
    check_use(model.name, config, "fill in [MASK]")
    if not isinstance(text, str) or MASK not in text:
        raise UserError('The text has no [MASK]. Write one for each blank: "It was a [MASK] day."')
    ids, blanks = with_masks(text, config.family, tokenizer)
    if len(ids) > config.context:
        raise UserError(
            f"The text has {len(ids):,} tokens, and {model.name} reads {config.context:,}."
        )
    if len(ids) == len(blanks):
        raise UserError("XLNet needs some text beside [MASK] to go by.")
    hidden = np.isin(np.arange(len(ids)), blanks)
    readable = np.where(hidden, tokenizer.end_of_text, ids).tolist()
    engine = model.start_engine(precision, local_devices())
    engine.check_ids(readable)
    return [
        {"candidates": _candidates(tokenizer, logprobs, top_k)}
        for logprobs in hidden_logprobs(engine, readable, hidden[None])
    ]


def _candidates(
    tokenizer: Tokenizer, logprobs: Float[np.ndarray, " vocab"], count: int
) -> list[dict[str, Any]]:
    best = np.argsort(-logprobs, kind="stable")[:count].tolist()
    return [
        {"token": tokenizer.spelling(i), "probability": float(np.exp(logprobs[i]))} for i in best
    ]
