"""FlashAttention (Dao et al. 2022) on NVIDIA's GPUs, which never stores the matrix of scores."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from lm.config.geometry import Geometry
from lm.config.schema import Config
from lm.model.attention import Heads, KVHeads
from lm.model.layers import Dropout
from lm.model.masks import Mask
from lm.model.similarity import Similarity, scaled_dot
from lm.runtime.devices import Device, nvidia_generation

AMPERE, HOPPER = 8, 9  # the generations of the A100 and the H100
SEGMENTS = "it takes no segment ids, so a mask of all pairs of tokens keeps documents apart"


def attend(
    q: Heads, k: KVHeads, v: KVHeads, mask: Mask, dropout: Dropout, similarity: Similarity
) -> Array:
    if dropout.rate or similarity is not scaled_dot:
        raise ValueError("cuDNN's attention takes no dropout, and only the scaled dot product.")
    time, slots = q.shape[2], k.shape[2]
    matrix = None
    if mask.segments or mask.has_pattern or time != slots:
        matrix = mask.matrix(time, slots)[:, None]  # cuDNN adds it to the scores, as a bias
    q, k, v = q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2)
    return jax.nn.dot_product_attention(
        q, k, v, mask=matrix, is_causal=mask.causal, implementation="cudnn"
    ).swapaxes(1, 2)


def needs(config: Config, geometry: Geometry, device: Device, dtype: jnp.dtype) -> dict[str, bool]:
    generation = nvidia_generation(device)
    size = config.model.head_width
    largest = 256 if int(generation) == HOPPER else 128
    return {
        "an NVIDIA GPU of the A100's generation or later": generation >= AMPERE,
        "bfloat16": dtype == jnp.bfloat16,
        f"a head size that is a multiple of 8, up to {largest}": size % 8 == 0 and size <= largest,
        "sequences of an even length": geometry.stream_length % 2 == 0,
        "train.deterministic to be off": not config.train.deterministic,
    }
