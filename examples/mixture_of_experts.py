"""A mixture of experts (Shazeer et al. 2017), as a plug-in: each token uses a few of many MLPs.

    lm --plugin examples/mixture_of_experts.py train tiny --data notes/ --out runs/moe \\
        model.feed_forward=moe model.moe.experts=8 model.moe.top_k=2
    lm --plugin examples/mixture_of_experts.py sample runs/moe "Once upon a time"

metrics.jsonl gains `moe/auxiliary_loss`, and `moe/load`: the busiest expert's tokens in a sequence,
as a multiple of an even share. Each expert has `model.hidden` units.

To stay short, this runs every expert on every token, and gives those that were not chosen a weight
of 0. The result is a sparse layer's, but the time is not. A layer that skips the others should
give its matrices' role a `used_share`, from which the plan counts its FLOPs.
"""

from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from jaxtyping import Array, Float

from lm import plugin

Tokens = Float[Array, "tokens width"]
ByExpert = Float[Array, "tokens experts"]


class MoeSettings(plugin.Settings):
    experts: pydantic.PositiveInt = 8
    top_k: pydantic.PositiveInt = 2
    """How many experts each token is sent to."""
    balance: pydantic.NonNegativeFloat = 0.01
    """The weight of the loss that spreads the tokens evenly."""

    @pydantic.model_validator(mode="after")
    def _check_top_k(self) -> Self:
        if self.top_k > self.experts:
            raise ValueError("top_k is more than the experts")
        return self


class ExpertLinear(nnx.Module):
    """A linear layer for each expert."""

    def __init__(
        self, shape: tuple[int, int, int], role: plugin.Role, dtype: jnp.dtype, bias: bool
    ):
        experts, _, outputs = shape
        self.dtype = dtype
        self.kernel = plugin.parameter(shape, role)
        self.bias = plugin.parameter((experts, outputs), plugin.BIAS) if bias else None

    def __call__(self, x: Float[Array, "tokens *experts inputs"]) -> Float[Array, "tokens _ _"]:
        """The experts all read one x, or each reads its own."""
        formula = "ti,eio->teo" if x.ndim == 2 else "tei,eio->teo"
        y = jnp.einsum(formula, x.astype(self.dtype), self.kernel[...].astype(self.dtype))
        return y if self.bias is None else y + self.bias[...].astype(self.dtype)


@plugin.feed_forward("moe", MoeSettings)
class MixtureOfExperts(plugin.FeedForward):
    def __init__(self, config: plugin.ModelConfig, dtype: jnp.dtype):
        self.settings = config.settings_of("moe", MoeSettings)
        experts, width, hidden = self.settings.experts, config.width, config.hidden_width
        # Outside the group of matrices, the router stays float32, and is trained by Adam.
        router_role = replace(plugin.FROM_STREAM, group="others", sharding=())
        self.router = plugin.parameter((width, experts), router_role)

        def linear(inputs: int, outputs: int, role: plugin.Role) -> ExpertLinear:
            return ExpertLinear((experts, inputs, outputs), role, dtype, config.has_mlp_bias)

        is_gated = config.activation == "swiglu"
        self.activation = plugin.ACTIVATIONS[config.activation]
        self.gate = linear(width, hidden, plugin.FROM_STREAM) if is_gated else None
        self.up = linear(width, hidden, plugin.FROM_STREAM)
        self.down = linear(hidden, width, plugin.TO_STREAM)

    @classmethod
    def hidden_units(cls, config: plugin.ModelConfig) -> int:
        return config.settings_of("moe", MoeSettings).experts * config.hidden_width

    def transform(self, x: Tokens, sequences: int) -> tuple[Tokens, plugin.Auxiliary]:
        probabilities = jax.nn.softmax(x.astype(jnp.float32) @ self.router[...])
        _, best = jax.lax.top_k(probabilities, self.settings.top_k)
        is_chosen = jax.nn.one_hot(best, self.settings.experts).sum(axis=1)

        if self.gate is None:
            hidden = self.activation(self.up(x))
        else:
            hidden = self.activation(self.gate(x)) * self.up(x)
        # Weighing each expert by its probability is what gives the router a gradient.
        weights = probabilities * is_chosen
        mixed = (weights[..., None] * self.down(hidden)).sum(axis=1)
        return mixed, self._balance(probabilities, is_chosen, sequences)

    def _balance(
        self, probabilities: ByExpert, is_chosen: ByExpert, sequences: int
    ) -> plugin.Auxiliary:
        """The Switch Transformer's loss (Fedus et al. 2021), taken within each sequence.

        Left alone, a router favours the experts that it has trained most, and the rest go unused.
        """
        experts = self.settings.experts

        def mean_by_sequence(values: ByExpert) -> Float[Array, "sequences experts"]:
            return values.reshape(sequences, -1, experts).mean(axis=1)

        load = mean_by_sequence(is_chosen) * experts / self.settings.top_k  # 1 is an even share.
        loss = (load * mean_by_sequence(probabilities)).sum(axis=1)
        return plugin.Auxiliary(self.settings.balance * loss, {"load": load.max(axis=1)})
