"""LoRA (Hu et al. 2021): a frozen matrix W acts as W + (alpha / rank) A B, and A and B are thin.

B starts at zero, so training starts from the very model that it was given. The embeddings of a few
tokens may be trained as well, since no adapter can make a model write one that it never learned.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from lm.config.model import ModelConfig
from lm.config.training import LoraConfig
from lm.model.decoder import Decoder
from lm.model.heads import VOCABULARY_TABLES
from lm.model.parameters import Parameters, parameter_shapes, role_of
from lm.model.roles import Role, Shape, zeros
from lm.model.stacking import ALL_BLOCKS

A, B = ".lora_a", ".lora_b"  # beside a layer's ".kernel"
ROWS = ".lora_rows"  # beside an ".embedding": what is added to the rows of `lora.tokens`
ADAPTER = Role(zeros, "adapters")  # `draw_adapters` gives A its own first values.


class Adapted(nnx.Module):
    """(x A) B is computed apart from x W, so no gradient of W's size is ever formed."""

    def __init__(self, frozen: nnx.Linear, a: Float[Array, "in rank"], b: Float[Array, "rank out"]):
        self.frozen = frozen
        self.a, self.b = nnx.data(a), nnx.data(b)

    def __call__(self, x: Float[Array, "tokens in"]) -> Float[Array, "tokens out"]:
        return self.frozen(x) + (x @ self.a) @ self.b


def is_adapter(name: str) -> bool:
    return name.endswith((A, B, ROWS))


def adapter_shapes(model: ModelConfig, lora: LoraConfig) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    if not lora.rank:
        return shapes
    for name, shape in parameter_shapes(model).items():
        layer = name.rpartition(".")[0]
        is_target = name.endswith(".kernel") and layer.rpartition(".")[2] in lora.targets
        if is_target and role_of(model, name).is_linear:
            inputs, outputs = shape
            shapes[layer + A] = (inputs, lora.rank)
            shapes[layer + B] = (lora.rank, outputs)
        elif name in VOCABULARY_TABLES and lora.tokens:
            shapes[layer + ROWS] = (len(lora.tokens), shape[1])
    return shapes


def draw_adapters(
    model: ModelConfig, lora: LoraConfig, seed: int
) -> Iterator[tuple[str, Float[np.ndarray, "in out"]]]:
    random = np.random.default_rng(seed)
    for name, shape in sorted(adapter_shapes(model, lora).items()):
        bound = shape[0] ** -0.5 if name.endswith(A) else 0
        yield name, random.uniform(-bound, bound, shape).astype(np.float32)


def with_trained_rows(parameters: Parameters, lora: LoraConfig) -> Parameters:
    """For training: the embeddings with their rows' changes added."""
    changed = dict(parameters)
    is_unique = len(set(lora.tokens)) == len(lora.tokens)  # A GPU may then add them all at once.
    for table in _having(ROWS, parameters):
        embedding = jnp.asarray(parameters[f"{table}.embedding"])
        rows = embedding.at[np.array(lora.tokens)]
        changed[f"{table}.embedding"] = rows.add(parameters[table + ROWS], unique_indices=is_unique)
    return changed


def attach(decoder: Decoder, parameters: Parameters, lora: LoraConfig) -> None:
    """For training. In a scan, one block stands for all."""
    for layer in _having(A, parameters):
        *path, name = layer.replace(ALL_BLOCKS, "blocks.0.").split(".")
        owner: Any = decoder
        for part in path:
            owner = owner[int(part)] if part.isdecimal() else getattr(owner, part)
        a, b = parameters[layer + A], lora.scale * parameters[layer + B]
        adapted = Adapted(getattr(owner, name), a.astype(decoder.dtype), b.astype(decoder.dtype))
        setattr(owner, name, adapted)


def merge(parameters: Mapping[str, Any], lora: LoraConfig) -> dict[str, Any]:
    """For everything else: a plain model, which costs nothing extra to run."""
    merged = {name: value for name, value in parameters.items() if not is_adapter(name)}
    for layer in _having(A, parameters):
        change = parameters[layer + A] @ (np.float32(lora.scale) * parameters[layer + B])
        merged[f"{layer}.kernel"] = merged[f"{layer}.kernel"] + change
    for table in _having(ROWS, parameters):
        embedding = merged[f"{table}.embedding"]
        change = np.zeros(embedding.shape, np.float32)
        change[list(lora.tokens)] = parameters[table + ROWS]
        merged[f"{table}.embedding"] = embedding + change
    return merged


def _having(adapter: str, parameters: Mapping[str, Any]) -> list[str]:
    """The layers that have one kind of adapter."""
    return [name.removesuffix(adapter) for name in parameters if name.endswith(adapter)]
