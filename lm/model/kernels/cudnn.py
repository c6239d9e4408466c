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
# An older JAX has cuDNN compute the gradient of any mask that is a matrix, and has no way not to.
COMPUTES_MASK_GRADIENT = jax.__version_info__ < (0, 11, 1)


def attend(
    q: Heads, k: KVHeads, v: KVHeads, mask: Mask, dropout: Dropout, similarity: Similarity
) -> Array:
    if dropout.rate or similarity is not scaled_dot:
        raise ValueError("cuDNN's attention takes no dropout, and only the scaled dot product.")
    time, slots = q.shape[2], k.shape[2]
    matrix = lengths = None
    if (mask.segments and not mask.only_padding) or mask.has_pattern or time != slots:
        matrix = mask.matrix(time, slots)[:, None]  # cuDNN adds it to the scores, as a bias
    elif mask.segment_ids is not None:  # A row that is all padding must still see a key.
        lengths = jnp.maximum(mask.segment_ids.sum(axis=1, dtype=jnp.int32), 1)
    q, k, v = q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2)
    return jax.nn.dot_product_attention(
        q,
        k,
        v,
        mask=matrix,
        is_causal=mask.causal,
        key_value_seq_lengths=lengths,
        implementation="cudnn",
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


def takes_matrix(config: Config, geometry: Geometry) -> bool:
    """Whether a run's mask says more than a causal rule or the rows' lengths can."""
    return geometry.mask in ("documents", "dense") or config.model.mask != "none"


def notes(config: Config, geometry: Geometry) -> list[str]:
    found = []
    if geometry.mask == "documents":
        found.append(
            "it takes no segment ids, so a mask of all pairs of tokens keeps documents apart"
        )
    if config.model.mask != "none":
        found.append("it gets model.mask as a matrix of all pairs of tokens")
    if COMPUTES_MASK_GRADIENT and takes_matrix(config, geometry):
        found.append(
            f"JAX {jax.__version__} spends time and memory on that mask's gradient, which JAX "
            "0.12 on Python 3.12 does not"
        )
    return found
