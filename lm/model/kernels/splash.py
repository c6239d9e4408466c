"""Splash attention on TPUs: FlashAttention that also skips the blocks that the mask hides."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from lm.config.geometry import Geometry
from lm.config.schema import Config
from lm.errors import UserError
from lm.model.attention import Heads, KVHeads
from lm.model.layers import Dropout
from lm.model.masks import Mask
from lm.model.similarity import Similarity, scaled_dot
from lm.runtime.devices import Device

BLOCK = 128


def attend(
    q: Heads, k: KVHeads, v: KVHeads, mask: Mask, dropout: Dropout, similarity: Similarity
) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    heads, time, head_size = q.shape[1:]
    if dropout.rate or similarity is not scaled_dot or mask.has_pattern or time != k.shape[2]:
        raise UserError(
            "Splash attention takes no dropout, dense mask, model.mask or keys of another length, "
            "and only the scaled dot product. Set train.attention=plain."
        )
    block = math.gcd(time, 4 * BLOCK)
    blocks = dict.fromkeys(("block_q", "block_kv", "block_q_dkv", "block_kv_dkv"), block)
    pattern = (splash.CausalMask if mask.causal else splash.FullMask)((time, time))
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([pattern] * heads),
        block_sizes=splash.BlockSizes(**blocks, use_fused_bwd_kernel=True),  # type: ignore[arg-type]
    )
    segments = splash.SegmentIds(*mask.segments) if mask.segments else None
    return jax.vmap(kernel)(q * head_size**-0.5, k, v, segments)  # type: ignore[no-any-return]


def needs(config: Config, geometry: Geometry, device: Device, dtype: jnp.dtype) -> dict[str, bool]:
    is_old = device.device_kind.startswith(("TPU v2", "TPU v3"))
    return {
        "a TPU, v4 or later": device.platform == "tpu" and not is_old,
        f"sequences of a multiple of {BLOCK} tokens": geometry.stream_length % BLOCK == 0,
        "a head size that is a multiple of 64": config.model.head_width % 64 == 0,
        "an objective with no dense mask": geometry.mask != "dense",
        "model.mask to be none": config.model.mask == "none",
    }


def notes(config: Config, geometry: Geometry) -> list[str]:
    return ["segment ids keep documents apart"] if geometry.has_segments else []
