"""Cached decoding in the engine, against one plain pass over each finished text."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from lm.checking.measures import Finding, Gap, limit_of
from lm.checking.rig import Rig, random_weights
from lm.config.base import SamplingPrecision
from lm.inference.capacity import GROUP_ROWS
from lm.inference.engine import Engine
from lm.inference.requests import GenerationRequest
from lm.model.decoder import Decoder
from lm.model.parameters import FLOAT32, assemble
from lm.runtime.devices import compute_dtype, true_precision
from lm.tokenizer.bpe import byte_tokenizer

NEW_TOKENS = 24
LOGPROB_ROUNDINGS = 32
# In 8 bits, a step is 1/127 of a row's largest number, and errs about 4 times as far as bfloat16.
INT8_LIMIT = 4 * limit_of(LOGPROB_ROUNDINGS, jnp.dtype("bfloat16"))


class DecodingCase(NamedTuple):
    prompts_a_device: int  # With 0, there is one in all.
    shares_a_prefix: bool = False
    precision: SamplingPrecision = "auto"


# The engine lays out its cache in another way for each of the first three.
DECODING_CASES = {
    "one sequence": DecodingCase(0),
    "a batch": DecodingCase(GROUP_ROWS),
    "a shared prefix": DecodingCase(GROUP_ROWS, shares_a_prefix=True),
    "int8": DecodingCase(0, precision="int8"),
}


def check_decoding(case: str, rig: Rig) -> Finding:
    model, tokenizer = rig.config({"model.kv_heads": 1}).model, byte_tokenizer()
    weights = random_weights(model)
    weights["head.embedding"][tokenizer.eos] = 0  # It is then never the likeliest, so no text ends.
    precision = rig.sampling_precision or DECODING_CASES[case].precision
    dtype = compute_dtype("auto" if precision == "int8" else precision, rig.devices[0])
    engine = Engine(assemble(model, weights, dtype), tokenizer, rig.devices, precision == "int8")

    prompts = _prompts(DECODING_CASES[case], len(rig.devices), model.context)
    answers = dict(engine.generate([GenerationRequest(each, NEW_TOKENS) for each in prompts]))
    texts = np.zeros((len(prompts), model.context), np.int32)
    for row, prompt in enumerate(prompts):
        texts[row, : len(prompt) + NEW_TOKENS] = *prompt, *answers[row].tokens
    with true_precision(FLOAT32, rig.devices[0].platform):
        plain = np.asarray(_plain_logprobs(assemble(model, weights), texts))

    # A near tie may go either way, so a token need only be about as likely as the best one.
    errors, regrets = [], []
    for row, prompt in enumerate(prompts):
        logprobs = plain[row, len(prompt) - 1 :][:NEW_TOKENS]
        drawn = logprobs[np.arange(NEW_TOKENS), answers[row].tokens]
        errors.append(np.abs(drawn - answers[row].logprobs))
        regrets.append(logprobs.max(axis=1) - drawn)
    limit = INT8_LIMIT if engine.is_int8 else limit_of(LOGPROB_ROUNDINGS, dtype)
    gaps = [
        Gap("a log-probability", float(np.max(errors)), limit),
        Gap("a choice of token", float(np.max(regrets)), 2 * limit),
    ]
    return Finding(f"cached, in {'int8' if engine.is_int8 else dtype}", gaps)


def _prompts(case: DecodingCase, devices: int, context: int) -> list[tuple[int, ...]]:
    """They end just before the middle of the context, where the cache's first page does."""
    random = np.random.default_rng(0)
    ids = random.integers(256, size=(max(1, case.prompts_a_device * devices), context // 2))
    if case.shares_a_prefix:
        ids[:, : context // 4] = ids[0, : context // 4]
    return [tuple(row[: -1 - n % 8].tolist()) for n, row in enumerate(ids)]


@jax.jit
def _plain_logprobs(
    decoder: Decoder, ids: Int[Array, "texts time"]
) -> Float[Array, "texts time vocab"]:
    return jax.nn.log_softmax(decoder(ids))
