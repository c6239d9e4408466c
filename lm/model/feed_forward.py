"""The feed-forward layer, which transforms each token alone, and holds most of the parameters."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from lm.config.model import ModelConfig
from lm.errors import UserError
from lm.model.layers import ACTIVATIONS, FEED_FORWARD, linear
from lm.model.roles import FROM_STREAM, TO_STREAM
from lm.model.side_inputs import Auxiliary, Hidden, SideInputs
from lm.registry import Registry


class FeedForward(nnx.Module):
    """A new kind makes its parameters in `__init__`, each with a role, and defines `transform`."""

    def __init__(self, config: ModelConfig, dtype: jnp.dtype):
        """One layer is built to stand for all, so `config.layers` is 1. Matmuls use `dtype`."""

    def transform(self, x: Hidden, sequences: int) -> Hidden | tuple[Hidden, Auxiliary]:
        """x has the tokens of some sequences of one length, end to end.

        Each token's result must depend on that token alone, since decoding runs them one by one.
        """
        raise NotImplementedError(f"{type(self).__name__} must define transform.")

    @classmethod
    def hidden_units(cls, config: ModelConfig) -> int:
        """How many it computes for each token, from which the plan estimates its memory."""
        return config.hidden_width

    def __call__(self, x: Hidden, side: SideInputs) -> Hidden:
        sequences = len(x) // side.positions.shape[1]
        result = self.transform(x, sequences)
        if isinstance(result, tuple):
            result, auxiliary = result
            if any(jnp.shape(each) != (sequences,) for each in jax.tree.leaves(auxiliary)):
                raise UserError(
                    f"The auxiliary loss and statistics of {type(self).__name__} must each have "
                    "one number for each sequence, or they would depend on how a batch is divided."
                )
            if side.collect:
                side.collect(auxiliary)
        # A wider type would spread to the stream. A narrower one is widened by the sum.
        if jnp.promote_types(result.dtype, x.dtype) != x.dtype:
            result = result.astype(x.dtype)
        return side.dropout.fold_in(FEED_FORWARD)(side.measured("feed_forward", result))


class MLP(FeedForward):
    """Widen, apply a nonlinearity, and narrow again.

    That is down(gelu(up(x))), or with SwiGLU (Shazeer 2020), down(silu(gate(x)) * up(x)).
    """

    def __init__(self, config: ModelConfig, dtype: jnp.dtype):
        width, hidden = config.width, config.hidden_width
        bias = config.has_mlp_bias
        is_gated = config.activation == "swiglu"
        self.activation = ACTIVATIONS[config.activation]
        self.gate = linear(width, hidden, FROM_STREAM, dtype, bias=bias) if is_gated else None
        self.up = linear(width, hidden, FROM_STREAM, dtype, bias=bias)
        self.down = linear(hidden, width, TO_STREAM, dtype, bias=bias)

    def transform(self, x: Hidden, sequences: int) -> Hidden:
        # Only the activation's inputs are kept for the backward pass, which computes it again. On
        # a GPU that is quicker than storing its parts, and lets GELU run inside the matmul.
        inputs = [self.up(x)] if self.gate is None else [self.gate(x), self.up(x)]
        return self.down(jax.checkpoint(self._activate)(*inputs))

    def _activate(self, x: Float[Array, "tokens hidden"], gated: Array | float = 1.0) -> Array:
        return self.activation(x) * gated


FEED_FORWARD_LAYERS = Registry[type[FeedForward]](
    "feed-forward layer", "model.feed_forward", {"mlp": MLP}
)
