"""A start from which each head attends to a neighbour, for `model.neighbour_init`.

A hidden token says nothing of itself, so a BERT or an XLNet can only guess by frequency until its
attention finds the tokens beside it. From small random weights, that can take thousands of steps.
A GPT has its own token to go on, but it too learns sooner if it starts by reading the last few.

All the starts here rest on one fact. If waves(i) has the sines and cosines of position i at several
frequencies, then waves(i)'waves(j) is a sum of cosines of i - j, which is largest where j = i. A
query that is turned on by one position therefore matches the next token's key best.

Only the first values change. The layout stays the stock one, and all of it is trained.
"""

import math
import re

import numpy as np
from jaxtyping import Float, Int

from lm.config.model import ModelConfig
from lm.model.positions import SINUSOID_THETA, rotary_frequencies
from lm.model.roles import GPT2_STD, Values, normal

OFFSETS = (-1, 1, -2, 2)  # The heads take these in turn. A causal model has only those behind.
PEAK = 10.0  # With learned or rotary positions, the neighbour's score. Far tokens get about 0.
MARGIN = 3.0  # With relative positions, the neighbour's lead over the tokens on either side of it.
# QK-norm sets a score's size itself. Larger weights then only make the aim last for more steps.
PEAK_BEFORE_QK_NORM = 40.0
CONSTANT_SHARE = 1 / 7  # With rotary positions, of a token vector's squared length.
SLOWEST = 0.02  # radians a position. Slower pairs cannot tell neighbours apart.
# How much of its input's size each keeps. Post-norm blocks hold the stream at a size of 1, beside
# which a head at GPT-2's scale would pass on almost nothing.
_PASSED_ON = {"attention.value.kernel": 1.0, "attention.output.kernel": 0.5}

Frequencies = Float[np.ndarray, " pairs"]  # in radians a position


def aimed(name: str, drawn: Values, random: np.random.Generator, config: ModelConfig) -> Values:
    """A parameter's first values, given those that its initialiser drew."""
    part = re.sub(r"^(encoder\.)?blocks\.\d+\.", "", name)
    if part in _PASSED_ON and config.norm_position == "post" and not config.zero_init:
        drawn = normal(random, drawn.shape, _PASSED_ON[part] / math.sqrt(len(drawn)))
    if config.positions == "relative":
        return _relative(part, drawn, config).astype(np.float32)
    if config.positions == "rotary":
        return _rotary(part, drawn, config)
    return _learned(part, drawn, config, "blocks.0." in name).astype(np.float32)


def _learned(part: str, drawn: Values, config: ModelConfig, is_first_block: bool) -> Values:
    """The stream's first channels hold the position's waves, and the token has the rest.

    The two parts are equally long. At GPT-2's scale, the optimizer's first steps would fill those
    channels with noise as large as the waves, so both start larger.
    """
    width = config.width
    pairs = max(1, min(config.head_width, width // 4) // 2)
    channels = 2 * pairs
    # Evenly spaced waves would all come back into step at one distance.
    frequencies = math.pi * (0.03 + 0.92 * ((np.arange(pairs) + 0.5) / pairs) ** 1.3)
    is_large = config.scale_embeddings or (config.zero_init and not config.tied_head)
    token_variance = 1 if is_large or config.embedding_norm else 1 / width
    squared_length = token_variance * (width - channels)

    match part:
        case "positions.embedding":
            waves = _waves(np.arange(len(drawn)), frequencies)
            return _padded(math.sqrt(squared_length / pairs) * waves, drawn.shape)
        case "tokens.embedding" | "blank.embedding":
            drawn[:, :channels] = 0
            return drawn if is_large else drawn / (GPT2_STD * math.sqrt(width))
        case "types.embedding" | "attention.output.kernel":
            drawn[:, :channels] = 0
        case "attention.value.kernel":
            drawn[:channels] = 0
        case "attention.query.kernel" | "attention.key.kernel":
            if config.input_norm or config.norm_position == "pre" or not is_first_block:
                squared_length = width / 2  # A norm has come between.
            gain = math.sqrt(PEAK * math.sqrt(config.head_width) / squared_length)
            heads = drawn.shape[1] // config.head_width
            offsets = _offsets(part, heads, config)
            return _by_head([gain * _turn(offset, frequencies) for offset in offsets], config)
    return drawn


def _relative(part: str, drawn: Values, config: ModelConfig) -> Values:
    """Each head reads the distance's fastest waves, and its bias has those of its own offset.

    The bias is added to every query, so it aims the query stream's blanks too.
    """
    pairs = min(config.head_width, config.width) // 2
    frequencies = SINUSOID_THETA ** (-2 * np.arange(pairs) / config.width)
    gain = math.sqrt(MARGIN * math.sqrt(config.head_width) / np.sum(1 - np.cos(frequencies)))
    if part == "attention.relative.project.kernel":
        fastest = np.r_[:pairs, config.width // 2 : config.width // 2 + pairs]
        return _by_head([gain * np.eye(config.width)[:, fastest]] * config.heads, config)
    if part == "attention.relative.position_bias":
        distances = -np.resize(OFFSETS, config.heads)  # from the key to the query
        return _padded(gain * _waves(distances, frequencies), drawn.shape)
    return drawn


def _rotary(part: str, drawn: Values, config: ModelConfig) -> Values:
    """All tokens have the same value in their first channel, which so acts as a bias.

    It gives every key one vector, which the rotation makes into waves of the key's position. It
    gives every query the same vector, already turned by the head's offset.
    """
    if part in ("tokens.embedding", "blank.embedding"):
        others = np.square(drawn[:, 1:]).sum(axis=1).mean()
        drawn[:, 0] = math.sqrt(others * CONSTANT_SHARE / (1 - CONSTANT_SHARE))
    elif part in ("attention.query.kernel", "attention.key.kernel"):
        frequencies, _ = rotary_frequencies(config)
        is_fast = frequencies >= min(SLOWEST, frequencies.max())
        heads = drawn.shape[1] // config.head_width
        angles = np.outer(_offsets(part, heads, config), frequencies)
        turned = np.hstack([is_fast * np.cos(angles), is_fast * np.sin(angles)])
        squared_length = is_fast.sum() * CONSTANT_SHARE * config.width  # after the block's norm
        peak = PEAK_BEFORE_QK_NORM if config.qk_norm else PEAK
        gain = math.sqrt(peak * math.sqrt(config.head_width) / squared_length)
        drawn[0] = gain * _padded(turned, (heads, config.head_width)).ravel()
    return drawn


def _offsets(part: str, heads: int, config: ModelConfig) -> Int[np.ndarray, " heads"]:
    """Only the queries are turned."""
    visible = [offset for offset in OFFSETS if offset < 0 or config.sees_ahead]
    return np.resize(visible if "query" in part else 0, heads)


def _waves(positions: Values, frequencies: Frequencies) -> Float[np.ndarray, "positions 2*pairs"]:
    angles = np.outer(positions, frequencies)
    return np.hstack([np.sin(angles), np.cos(angles)])


def _turn(offset: int, frequencies: Frequencies) -> Float[np.ndarray, "2*pairs 2*pairs"]:
    """The matrix that makes waves(i + offset) of waves(i)."""
    sin, cos = np.diag(np.sin(offset * frequencies)), np.diag(np.cos(offset * frequencies))
    return np.block([[cos, -sin], [sin, cos]])


def _by_head(matrices: list[Values], config: ModelConfig) -> Float[np.ndarray, "width all_heads"]:
    return np.hstack([_padded(matrix, (config.width, config.head_width)) for matrix in matrices])


def _padded(matrix: Values, shape: tuple[int, ...]) -> Values:
    return np.pad(matrix, [(0, want - has) for want, has in zip(shape, matrix.shape, strict=True)])
