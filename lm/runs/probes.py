"""What a plug-in's part computes from seeded input. A run stores that, to notice an edit.

A hash of the code would change with a comment, and would miss an edit to a module that it imports.
Stored runs depend on every seed and size here. A probe opens JAX's devices, so it must not be
computed before they are chosen.
"""

import hashlib
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from lm.config.model import ModelConfig
from lm.model.feed_forward import FEED_FORWARD_LAYERS, FeedForward
from lm.model.masks import CAUSAL, MASK_RULES, mask_rule_of
from lm.model.parameters import abstract_decoder, parameters_of, plugin_code
from lm.model.roles import Shape, Values
from lm.model.side_inputs import Hidden, SideInputs
from lm.runs.record import StoredProbe

TOLERANCE = 1e-3  # of a result's size: far above float32's rounding, and below bfloat16's
NUDGE = 3e-3  # of each input: enough to change how it rounds to bfloat16
MARGIN = 8  # A projection of noise does not reach this many times its root mean square.
PERIOD = 65_537  # Drawn numbers repeat, since a layer may have billions. A prime keeps rows apart.
LENGTH, CHUNK = 8, 256  # tokens in a sequence, and in one call of a layer
TOKENS_A_MATRIX = 16  # so that a router leaves out none of its experts
MASK_PAIRS, MASK_PAIRS_AT_ONCE = 1 << 26, 1 << 22

Results = Sequence[Float[Array, "rows features"]]


def seeded(name: str, shape: Shape) -> Values:
    """Standard normal numbers. NumPy promises the same in every version only of `RandomState`."""
    random = np.random.RandomState(zlib.crc32(name.encode()))
    drawn = random.standard_normal(min(math.prod(shape), PERIOD))
    return np.resize(drawn.astype(np.float32), shape)


@dataclass
class NumericProbe:
    """One number for each row of `function(constants, inputs)`: its product with a fixed vector."""

    function: Callable[[Any, Array], Results]
    constants: Any
    inputs: Values

    def stored(self) -> list[float]:
        products = [x @ seeded("projection", x.shape[1:]) / x.shape[1] ** 0.5 for x in self._own]
        return [float(f"{value:.6g}") for values in products for value in values]

    def matches(self, stored: StoredProbe) -> bool:
        now = self.stored()
        if isinstance(stored, str) or len(stored) != len(now):
            return False
        excess = abs(np.subtract(now, stored)) - TOLERANCE * _sizes(self._own)
        return bool((excess <= 0).all() or (excess <= MARGIN * self._roughness()).all())

    def _roughness(self) -> Values:
        """How far each row is from changing smoothly with the inputs.

        Another device may break a router's near tie the other way, or round differently in a part
        that has a narrow type of its own. Both show in the second difference.
        """
        found = []
        for name in ("one nudge", "another nudge"):
            nudge = NUDGE * self.inputs * seeded(name, self.inputs.shape)
            sides = self._run(self.inputs + nudge), self._run(self.inputs - nudge), self._own
            found.append(_sizes([a + b - 2 * own for a, b, own in zip(*sides, strict=True)]))
        return np.maximum(*found)  # type: ignore[no-any-return]

    @cached_property
    def _own(self) -> list[Values]:
        return self._run(self.inputs)

    def _run(self, inputs: Values) -> list[Values]:
        with jax.default_matmul_precision("highest"):
            results = self._compiled(self.constants, inputs)
        return [np.nan_to_num(np.asarray(x, np.float32)).astype(np.float64) for x in results]

    @cached_property
    def _compiled(self) -> Callable[[Any, Values], Results]:
        # `partial` makes JAX trace it again, as a notebook may have changed what it calls. The
        # option makes every device carry out the function's own casts.
        options = {"xla_allow_excess_precision": False}
        return jax.jit(partial(self.function), compiler_options=options)


def _sizes(results: Sequence[Values]) -> Values:
    return np.array([size for x in results for size in np.sqrt(np.square(x).mean(axis=1))])


@dataclass
class MaskProbe:
    """A hash of which keys each query sees. In a long context, the queries are spread over it."""

    config: ModelConfig

    def stored(self) -> str:
        rule, context = mask_rule_of(self.config.shallow()), self.config.context
        assert rule is not None
        keys = np.arange(context, dtype=np.int32)
        shuffled = np.random.RandomState(0).permutation(keys[:-1])
        queries = np.append(keys[-1:], shuffled)[: MASK_PAIRS // context]

        @jax.jit
        def pattern(query: Array, key: Array) -> Array:
            is_in_reach = (key <= query) | self.config.sees_ahead
            return rule.sees(query, key) & is_in_reach

        hashed = hashlib.sha256()
        for some in np.array_split(queries, math.ceil(len(queries) * context / MASK_PAIRS_AT_ONCE)):
            hashed.update(np.packbits(np.asarray(pattern(some[:, None], keys[None])), axis=1).data)
        return hashed.hexdigest()

    def matches(self, stored: StoredProbe) -> bool:
        return stored == self.stored()


Probes = dict[str, NumericProbe | MaskProbe]  # by the setting that chooses the part


def model_probes(config: ModelConfig) -> Probes:
    """Of the parts that come from plug-ins."""
    plugged = plugin_code(config)
    probes: Probes = {}
    if FEED_FORWARD_LAYERS.setting in plugged:
        probes[FEED_FORWARD_LAYERS.setting] = NumericProbe(_outputs, *_seeded_layer(config))
    if MASK_RULES.setting in plugged:
        probes[MASK_RULES.setting] = MaskProbe(config)
    return probes


def auxiliary_probe(config: ModelConfig) -> NumericProbe:
    """Of the loss that the feed-forward layer adds in training."""
    layer, tokens = _seeded_layer(config)
    return NumericProbe(_auxiliary_losses, layer, tokens[0])


def _seeded_layer(config: ModelConfig) -> tuple[FeedForward, Float[np.ndarray, "_ chunk width"]]:
    """With tokens for it, some of them large enough to reach an activation's clipping."""
    abstract = abstract_decoder(config.shallow()).blocks[0].feed_forward
    weights, matrices = [], 0
    for name, leaf in parameters_of(abstract).items():
        values = seeded(name, leaf.shape)
        if leaf.ndim < 2:  # These suit a gain as well as a bias.
            weights.append(0.5 + 0.1 * values)
        else:
            weights.append(values / math.sqrt(leaf.shape[-2]))
            matrices += math.prod(leaf.shape[:-2])
    chunks = 1 + TOKENS_A_MATRIX * matrices // CHUNK
    scales = np.geomspace(0.5, 8, CHUNK, dtype=np.float32)[:, None]
    tokens = scales * seeded("tokens", (chunks, CHUNK, config.width))
    return jax.tree.unflatten(jax.tree.structure(abstract), weights), tokens


def _outputs(layer: FeedForward, chunks: Float[Array, "chunks chunk width"]) -> Results:
    side = SideInputs(jnp.arange(LENGTH)[None], CAUSAL)
    outputs = jax.lax.map(lambda x: layer(x, side), chunks)
    return [outputs.reshape(-1, outputs.shape[-1])]


def _auxiliary_losses(layer: FeedForward, x: Hidden) -> Results:
    found: list[Any] = []
    layer(x, SideInputs(jnp.arange(LENGTH)[None], CAUSAL, collect=found.append))
    return [each.loss[:, None] for each in found if each.loss is not None]
