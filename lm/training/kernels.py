"""Accelerators' causal attention, which never stores the matrix of scores, and when it applies."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lm.config import Config
from lm.devices import Device, nvidia_generation
from lm.errors import UserError
from lm.model.attention import Attend, attend

SPLASH_BLOCK = 128


def cudnn_attend(
    queries: Float[Array, "batch heads time head_size"],
    keys: Float[Array, "batch kv_heads time head_size"],
    values: Float[Array, "batch kv_heads time head_size"],
    *_: object,
) -> Float[Array, "batch heads time head_size"]:
    q, k, v = (x.swapaxes(1, 2) for x in (queries, keys, values))
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
    return mixed.swapaxes(1, 2)


def splash_attend(
    queries: Float[Array, "batch heads time head_size"],
    keys: Float[Array, "batch kv_heads time head_size"],
    values: Float[Array, "batch kv_heads time head_size"],
    *_: object,
    interpret: bool = False,
) -> Float[Array, "batch heads time head_size"]:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    heads, time, head_size = queries.shape[1:]
    block = math.gcd(time, 4 * SPLASH_BLOCK)
    kernel: Callable[..., Array] = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((time, time))] * heads),
        block_sizes=splash.BlockSizes(
            block_q=block,
            block_kv=block,
            block_q_dkv=block,
            block_kv_dkv=block,
            use_fused_bwd_kernel=True,
        ),
        interpret=interpret,
    )
    return jax.vmap(kernel)(queries * head_size**-0.5, keys, values)


KERNELS: dict[str, Attend] = {"plain": attend, "cudnn": cudnn_attend, "splash": splash_attend}


def choose_attention(config: Config, device: Device, dtype: jnp.dtype) -> tuple[str, str]:
    """A key of `KERNELS`, and why."""
    wanted = config.train.attention
    if wanted == "plain":
        return wanted, "train.attention asks for it"
    name = {"gpu": "cudnn", "tpu": "splash"}.get(device.platform) if wanted == "auto" else wanted
    if name is None:
        return "plain", "a CPU has no fused kernel"
    obstacle = _obstacle(name, config, device, dtype)
    if obstacle and wanted != "auto":
        raise UserError(f"train.attention is {name}, which {obstacle}. Set it to auto.")
    return ("plain", f"{name} {obstacle}") if obstacle else (name, "the shapes and types allow it")


def _obstacle(name: str, config: Config, device: Device, dtype: jnp.dtype) -> str | None:
    head_size, length = config.model.head_width, config.sequence_length
    if name == "splash":
        needs = {
            "a TPU, v4 or later": device.platform == "tpu"
            and not device.device_kind.startswith(("TPU v2", "TPU v3")),
            f"sequences of a multiple of {SPLASH_BLOCK} tokens": length % SPLASH_BLOCK == 0,
            "a head size that is a multiple of 64": head_size % 64 == 0,
        }
    else:
        generation = nvidia_generation(device)
        largest = 256 if int(generation) == 9 else 128
        needs = {
            "an NVIDIA GPU of the A100's generation or later": generation >= 8,
            "bfloat16": dtype == jnp.bfloat16,
            f"a head size that is a multiple of 8, up to {largest}": head_size % 8 == 0
            and head_size <= largest,
            "sequences of an even length": length % 2 == 0,
            "train.deterministic to be off": not config.train.deterministic,
        }
    needs["model.dropout to be 0"] = config.model.dropout == 0
    needs["model.similarity to be scaled_dot"] = config.model.similarity == "scaled_dot"
    return next((f"needs {need}" for need, met in needs.items() if not met), None)
