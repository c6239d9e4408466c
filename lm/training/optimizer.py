"""From gradients to updates: AdamW or Muon, and the learning-rate schedule."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from lm.config.schema import OptimizerConfig
from lm.model.lora import is_adapter
from lm.model.parameters import FLOAT32, Parameters
from lm.training.parallel.collectives import ONE_DEVICE, Collectives


def build_schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """The share of the peak rates to use after a number of steps.

    It rises while the optimizer's averages are young. At the end it falls, by a cosine or after a
    plateau (warmup-stable-decay), so that the weights settle into the minimum that they circled.
    """
    if config.schedule == "inverse_sqrt":  # The 2017 paper's, which needs to know of no end.
        peak = config.warmup_steps
        return lambda done: jnp.minimum((done + 1) / peak, jnp.sqrt(peak / (done + 1)))
    warmup = min(config.warmup_steps, steps - 1)
    rest = steps - warmup
    if config.schedule == "cosine":
        main = optax.cosine_decay_schedule(1.0, rest, config.final_fraction)
    elif decay := min(rest, config.decay_steps or round(config.decay_fraction * rest)):
        main = optax.linear_schedule(1.0, config.final_fraction, decay, rest - decay)
    else:
        main = optax.constant_schedule(1.0)
    # Given no steps, Optax would log that, and so set up the logging of the program that called us.
    rising = optax.linear_schedule(1 / (warmup + 1), 1.0, max(1, warmup))
    return optax.join_schedules([rising, main], [warmup])


def build_optimizer(
    config: OptimizerConfig, collectives: Collectives = ONE_DEVICE, dtype: jnp.dtype = FLOAT32
) -> optax.GradientTransformation:
    """Updates at the peak rates. The step scales them, so the schedule has no state to restore.

    The state is float32. `dtype` is for Muon's matmuls.
    """

    def adam(rate: float, decay: float = 0.0) -> optax.GradientTransformation:
        """Each weight moves by its mean gradient, divided by its root mean square gradient."""
        return optax.adamw(rate, config.beta1, config.beta2, config.epsilon, weight_decay=decay)

    def orthogonalise_all(updates: Parameters, _: object) -> Parameters:
        ours = {name: u for name, u in updates.items() if not isinstance(u, optax.MaskedNode)}
        function = jax.vmap(partial(orthogonalise, steps=config.muon_steps))
        done = collectives.map_matrices(function, optax.tree.cast(ours, dtype))
        return updates | optax.tree.cast(done, FLOAT32)  # type: ignore[no-any-return]

    matrices = adam(config.learning_rate, config.weight_decay)
    if config.name == "muon":
        # In two steps, unlike Optax's: momentum can be sharded, but the rest needs whole matrices.
        matrices = optax.chain(
            optax.trace(config.muon_momentum, nesterov=True),
            optax.stateless(orthogonalise_all),
            optax.add_decayed_weights(config.weight_decay),
            optax.scale_by_learning_rate(config.muon_learning_rate),
        )
    by_group = {
        "matrices": matrices,
        "embeddings": adam(config.learning_rate * config.embedding_multiplier),
        "adapters": adam(config.learning_rate * config.lora_multiplier, config.weight_decay),
        "others": adam(config.learning_rate),
        "vectors": adam(config.learning_rate * config.vector_multiplier),
    }
    return optax.partition(by_group, _groups)


def with_fast_tokens(
    config: OptimizerConfig, updates: Parameters, parameters: Parameters, collectives: Collectives
) -> Parameters:
    """A token that pretraining never showed has far to go, and at the common rate would not arrive.

    `updates` may be shards of the `parameters`.
    """
    if not config.fast_tokens:
        return updates
    faster = dict(updates)
    for name in sorted({"tokens.embedding", "head.embedding"} & updates.keys()):
        shape = parameters[name].shape
        is_fast = jnp.isin(jnp.arange(shape[0]), jnp.array(config.fast_tokens))
        rates = jnp.broadcast_to(jnp.where(is_fast, config.lora_multiplier, 1)[:, None], shape)
        faster[name] = updates[name] * collectives.shard(name, rates)
    return faster


def orthogonalise(
    update: Float[Array, "inputs outputs"], steps: int
) -> Float[Array, "inputs outputs"]:
    """Muon (Jordan et al. 2024): Newton-Schulz steps bring every singular value near 1.

    Near is all that it aims for, so bfloat16 matmuls will do. Norms and sums are float32.
    """
    (inputs, outputs), dtype = update.shape, update.dtype
    x: Array = update.T if inputs > outputs else update  # so that x x' is the smaller square
    x = (x / (jnp.linalg.norm(x.astype(FLOAT32)) + 1e-8)).astype(dtype)
    identity = jnp.eye(len(x), dtype=FLOAT32)
    for step in range(steps):
        square = x @ x.T
        if step == 0 and steps < 5:  # A tighter bound on the largest value is worth about a step.
            bound = jnp.linalg.norm(square.astype(FLOAT32)) + 1e-8
            x, square = (x / jnp.sqrt(bound)).astype(dtype), (square / bound).astype(dtype)
        second, fourth = square.astype(FLOAT32), (square @ square).astype(FLOAT32)
        # One matmul with x, and no sum after it, is a quarter faster on a CPU.
        x = (3.4445 * identity - 4.775 * second + 2.0315 * fourth).astype(dtype) @ x
    # An update that widens its input needs more length to move each output as far.
    return x.T if inputs > outputs else x * math.sqrt(outputs / inputs)


def _groups(parameters: Parameters) -> dict[str, str]:
    def group(name: str) -> str:
        if name.endswith(".kernel"):
            return "matrices"
        if is_adapter(name):
            return "adapters"
        if name.startswith(("tokens.", "positions.", "types.", "blank.")):
            return "embeddings"
        return "vectors" if name.endswith((".scale", "bias")) else "others"

    return {name: group(name) for name in parameters}
