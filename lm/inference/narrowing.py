"""A decoder whose matrices and vocabulary tables are held in bfloat16, or in 8 bits.

They are rounded on the host, one at a time, so a device never holds them in float32.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from lm.errors import Caution
from lm.inference.int8 import Int8Matrix
from lm.model.decoder import Decoder
from lm.model.heads import Bfloat16Matrix, CentredTable
from lm.runtime.machine import cpu_lacks_vnni

QUICK_JAX = (0, 12)


class Int8Linear(nnx.Module):
    """Stands in for an `nnx.Linear`."""

    def __init__(self, linear: nnx.Linear):
        digits = 1 if linear.kernel.get_metadata("role").reads_norm else 2
        self.matrix = nnx.data(Int8Matrix.of(linear.kernel.get_value().T, digits))
        self.bias = linear.bias
        self.dtype = linear.dtype

    @property
    def kernel(self) -> Float[Array, "inputs outputs"]:
        """For a plug-in that reads it."""
        return self.matrix.rows(jnp.arange(len(self.matrix.integers))).T

    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens outputs"]:
        y = self.matrix.times(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)
        return (y if self.bias is None else y + self.bias[...]).astype(self.dtype)


def narrowed(decoder: Decoder, int8: bool) -> Decoder:
    """Any matrix that does not become int8 takes the type to which its product would cast it."""

    def is_part(part: object) -> bool:
        is_linear = isinstance(part, nnx.Linear) and _is_matrix(part.kernel)
        return (int8 and is_linear) or isinstance(part, nnx.Variable)

    def narrow(part: Any) -> Any:
        if isinstance(part, nnx.Linear):
            return Int8Linear(part)
        if _is_matrix(part):
            return jax.tree.map(lambda array: array.astype(decoder.dtype), part)
        return part

    changed: Decoder = jax.tree.map(narrow, decoder, is_leaf=is_part)
    for name in ("tokens", "values", "head"):
        if (table := getattr(changed, name)) is not None:
            rounding = Int8Matrix.of if int8 else Bfloat16Matrix.of
            setattr(changed, name, CentredTable(table.embedding.get_value(), rounding))
    return changed


def int8_cautions(decoder: Decoder, platform: str) -> Iterator[Caution]:
    """Of what keeps a decoder in int8 from being as small and as quick as its user expects."""
    parts = jax.tree.leaves(decoder, lambda part: isinstance(part, nnx.Variable))
    wide = sum(part.size for part in parts if _is_matrix(part))
    narrow = sum(leaf.size for leaf in jax.tree.leaves(decoder) if leaf.dtype == jnp.int8)
    if wide:
        yield Caution(
            f"{wide / (wide + narrow):.0%} of the weights stay in {decoder.dtype}, since int8 "
            "takes only those matrices of a plug-in that `plugin.linear` made."
        )
    if platform == "cpu" and cpu_lacks_vnni():
        yield Caution("this CPU lacks VNNI instructions, so int8 may be no faster than float32.")
    elif platform == "cpu" and jax.__version_info__ < QUICK_JAX:
        yield Caution(
            f"with JAX {jax.__version__}, int8 may be no faster than float32 for many samples or a "
            "long prompt. On Python 3.12, lm gets a JAX with faster kernels for it."
        )


def _is_matrix(part: object) -> bool:
    return isinstance(part, nnx.Variable) and part.get_metadata("role").is_matrix
