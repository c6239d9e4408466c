"""Drawing the next token, on the device. The rules are arrays, so new values compile nothing."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from lm.inference.requests import MAX_ALTERNATIVES, GenerationRequest, Sampling

Logits = Float[Array, "rows vocab"]
PerRow = Float[Array, "rows 1"]
SMALL_TOP_K = 64
BLOCK = 256  # logits
# A rule's value is kept between these, so that in float32 it is neither 0 nor infinite.
SMALLEST_VALUE = 1e-30
LARGEST_VALUE = 1e30


class Rules(NamedTuple):
    """`Sampling`, with a value for each row."""

    temperature: PerRow
    top_k: PerRow
    top_p: PerRow
    min_p: PerRow
    repetition_penalty: PerRow


class Randomness(NamedTuple):
    keys: UInt32[Array, "rows 2"]
    counts: Int[Array, " rows"]


class Ranks(NamedTuple):
    """Each row's own token beside its likeliest ones, by their log-probabilities."""

    logprobs: Float[Array, " rows"]
    best_tokens: Int[Array, "rows alternatives"]
    best_logprobs: Float[Array, "rows alternatives"]


def stack_rules(samplings: Sequence[Sampling]) -> Rules:
    values = [
        [min(getattr(each, name), LARGEST_VALUE) for each in samplings] for name in Rules._fields
    ]
    table = np.array(values, np.float64)[..., None]
    return Rules(*np.where(table > 0, np.maximum(table, SMALLEST_VALUE), 0).astype(np.float32))


def random_key(request: GenerationRequest) -> UInt32[np.ndarray, " 2"]:
    """From the seed and the prompt alone, so a row's neighbours cannot change its draws."""
    named = repr([list(map(int, numbers)) for numbers in (request.seed, request.prompt)])
    return np.frombuffer(hashlib.blake2b(named.encode(), digest_size=8).digest(), "<u4")


def likeliest(logits: Logits) -> Int[Array, " rows"]:
    """`argmax`, which a CPU takes one number at a time, so it first finds the best block."""
    padding = (0, 0), (0, -logits.shape[1] % BLOCK)
    blocks = jnp.pad(logits, padding, constant_values=-jnp.inf).reshape(len(logits), -1, BLOCK)
    best = blocks.max(axis=2).argmax(axis=1)
    return best * BLOCK + blocks[jnp.arange(len(logits)), best].argmax(axis=1)


def penalised(logits: Logits, seen: Bool[Array, "rows vocab"] | None, penalty: PerRow) -> Logits:
    """As in Transformers: a seen token's logit shrinks, or if negative, grows more so."""
    if seen is None:
        return logits
    return jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)


def filtered(logits: Logits, rules: Rules) -> Logits:
    """The logits after temperature, then top-k, then top-p, then min-p.

    Each filter keeps the tokens within some gap of the likeliest, so equals stay together.
    """
    gaps = jnp.abs(logits.max(axis=1, keepdims=True) - logits)
    scaled = -gaps / jnp.where(rules.temperature > 0, rules.temperature, 1)
    rows, vocab = gaps.shape
    unlimited = jnp.full((rows, 1), jnp.inf)

    def among_the_first() -> PerRow:
        best, _ = jax.lax.top_k(-gaps, min(SMALL_TOP_K, vocab))
        return -jnp.take_along_axis(best, rules.top_k.astype(int) - 1, axis=1, mode="clip")

    by_cost = [lambda: unlimited, among_the_first, lambda: _gap_holding(gaps, 1.0, rules.top_k)]
    has_top_k = (rules.top_k > 0) & (rules.top_k < vocab)
    largest = jnp.where(has_top_k, rules.top_k, 0).max()
    cheapest_that_serves = jnp.where(largest > SMALL_TOP_K, 2, jnp.where(largest > 0, 1, 0))
    gap = jax.lax.switch(cheapest_that_serves, by_cost)
    kept = ~has_top_k | (gaps <= gap)

    def nucleus() -> PerRow:
        weights = jnp.where(kept, jnp.exp(scaled), 0)
        return _gap_holding(gaps, weights, rules.top_p * weights.sum(axis=1, keepdims=True))

    gap = jax.lax.cond((rules.top_p < 1).any(), nucleus, lambda: unlimited)
    kept &= (rules.top_p == 1) | (gaps <= gap)
    return jnp.where(kept & (scaled >= jnp.log(rules.min_p)), scaled, -jnp.inf)


def _gap_holding(gaps: Logits, weights: Logits | float, wanted: PerRow) -> PerRow:
    """The least gap within which the weights add up to `wanted`.

    Sorting a vocabulary is slow on every device. Positive floats are in the order of their bits, so
    a binary search finds the answer a bit at a time.
    """
    bits = gaps.view(jnp.int32)

    def settle(n: Array, answer: Int[Array, "rows 1"]) -> Int[Array, "rows 1"]:
        lower = answer - (1 << (30 - n))
        held = jnp.where(bits <= lower, weights, 0).sum(axis=1, keepdims=True)
        return jnp.where(held >= wanted, lower, answer)

    found = jax.lax.fori_loop(0, 31, settle, jnp.full(wanted.shape, 2**31 - 1, jnp.int32))
    return jnp.minimum(found, jnp.float32(jnp.inf).view(jnp.int32)).view(jnp.float32)


def draw(
    logits: Logits, rules: Rules, keys: UInt32[Array, "rows 2"], counts: Int[Array, " rows"]
) -> Int[Array, " rows"]:
    """The largest logit after Gumbel noise is a draw from their softmax.

    `counts` is how many tokens each row has drawn, which makes each draw's noise new.
    """

    def noise(data: UInt32[Array, " 2"], count: Int[Array, ""]) -> Float[Array, " vocab"]:
        key = jax.random.wrap_key_data(data, impl="threefry2x32")
        return jax.random.gumbel(jax.random.fold_in(key, count), logits.shape[1:])

    noisy = filtered(logits, rules) + jax.vmap(noise)(keys, counts)
    return likeliest(jnp.where(rules.temperature > 0, noisy, logits))


@jax.jit
def penalise(
    logits: Logits, seen: Bool[Array, "rows vocab"], newest: Int[Array, " rows"], penalty: PerRow
) -> tuple[Logits, Bool[Array, "rows vocab"]]:
    """Also returns `seen` with the `newest` tokens, which the host may not have fetched yet."""
    seen |= newest[:, None] == jnp.arange(seen.shape[1])
    return penalised(logits, seen, penalty), seen


@jax.jit
def restrict(logits: Logits, allowed: Bool[Array, "rows vocab"]) -> Logits:
    return jnp.where(allowed, logits, -jnp.inf)


@jax.jit
def choose(
    logits: Logits, shaped: Logits, rules: Rules, randomness: Randomness | None
) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
    """Tokens by the `shaped` logits, and their log-probabilities by the model's own.

    With no randomness, every row is greedy.
    """
    tokens = likeliest(shaped) if randomness is None else draw(shaped, rules, *randomness)
    return tokens, logprobs_of(logits, tokens)


@jax.jit
def ranks(logits: Logits, tokens: Int[Array, " rows"]) -> Ranks:
    best, best_tokens = jax.lax.top_k(logits, min(MAX_ALTERNATIVES, logits.shape[1]))
    own = jnp.take_along_axis(logits, tokens[:, None], axis=1)
    logprobs = _normalised(jnp.concatenate([own, best], axis=1), logits)
    return Ranks(logprobs[:, 0], best_tokens, logprobs[:, 1:])


def logprobs_of(logits: Logits, tokens: Int[Array, " rows"]) -> Float[Array, " rows"]:
    return _normalised(jnp.take_along_axis(logits, tokens[:, None], axis=1), logits)[:, 0]


def _normalised(some: Float[Array, "rows count"], logits: Logits) -> Float[Array, "rows count"]:
    highest = logits.max(axis=1, keepdims=True)
    return some - highest - jnp.log(jnp.exp(logits - highest).sum(axis=1, keepdims=True))
