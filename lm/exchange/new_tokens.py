"""The first embeddings of the tokens that a pretrained model gains for turns."""

import numpy as np
from jaxtyping import Float

from lm.config.model import ModelConfig
from lm.model.heads import VOCABULARY_TABLES
from lm.runs.checkpoints import Arrays
from lm.tokenizer.base import Tokenizer


def with_new_tokens(
    parameters: Arrays, model: ModelConfig, before: Tokenizer, after: Tokenizer
) -> Arrays:
    """The `parameters` of a model whose tokenizer was `before`, with the rows that `model` has.

    The end of a turn starts as a copy of the old end token, so the model can stop from step 1. A
    LoRA run stores only its changes to these rows, so the rule must stay as it is.
    """
    assert model.vocab_size is not None
    makes_logits = ("tokens.embedding" if model.tied_head else "head.embedding", "head_bias")
    grown = dict(parameters)
    for name in parameters.keys() & {*VOCABULARY_TABLES, "head_bias"}:
        old = np.asarray(parameters[name])
        known = old[: before.vocab_size]  # Rows that only pad a table were never trained.
        table = np.zeros((model.vocab_size, *old.shape[1:]), old.dtype)
        table[: len(old)] = old
        count = after.vocab_size - len(known)
        table[len(known) : after.vocab_size] = _rows_like(known, count, name in makes_logits)
        if before.eos < len(known):
            table[after.eos] = known[before.eos]
        grown[name] = table
    return grown


def _rows_like(
    known: Float[np.ndarray, "known *width"], count: int, makes_logits: bool
) -> Float[np.ndarray, "count *width"]:
    """The mean row's logit is the mean logit, so such a token is unlikely (Hewitt 2021).

    Rows that are only read get the others' spread too, so the roles differ from the start.
    """
    shape = (count, *known.shape[1:])
    mean = known.mean(axis=0, dtype=np.float64)
    if makes_logits:
        return np.broadcast_to(mean, shape)
    noise = np.random.RandomState(0).standard_normal(shape)  # NumPy never changes this stream.
    return np.asarray(mean + known.std(axis=0, dtype=np.float64) * noise)
