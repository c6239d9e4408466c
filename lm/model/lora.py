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
from lm.config.schema import LoraConfig
from lm.model.decoder import Decoder
from lm.model.parameters import Parameters, parameter_shapes

A, B = ".lora_a", ".lora_b"  # beside a layer's ".kernel"
ROWS = ".lora_rows"  # beside an ".embedding": what is added to the rows of `lora.tokens`


class Adapted(nnx.Module):
    """(x A) B is computed apart from x W, so no gradient of W's size is ever formed."""

    def __init__(self, frozen: nnx.Linear, a: Float[Array, "in rank"], b: Float[Array, "rank out"]):
        self.frozen, self.a, self.b = frozen, nnx.data(a), nnx.data(b)

    def __call__(self, x: Float[Array, "tokens in"]) -> Float[Array, "tokens out"]:
        return self.frozen(x) + (x @ self.a) @ self.b


def is_adapter(name: str) -> bool:
    return name.endswith((A, B, ROWS))


def adapter_shapes(model: ModelConfig, lora: LoraConfig) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for name, shape in parameter_shapes(model).items() if lora.rank else ():
        if name.endswith(".kernel") and name.split(".")[-2] in lora.targets:
            layer = name.removesuffix(".kernel")
            shapes |= {layer + A: (shape[0], lora.rank), layer + B: (lora.rank, shape[1])}
        elif name in ("tokens.embedding", "head.embedding") and lora.tokens:
            shapes[name.removesuffix(".embedding") + ROWS] = (len(lora.tokens), shape[1])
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
    for table in (name.removesuffix(ROWS) for name in parameters if name.endswith(ROWS)):
        embedding = jnp.asarray(parameters[f"{table}.embedding"])
        rows = embedding.at[np.array(lora.tokens)]
        changed[f"{table}.embedding"] = rows.add(parameters[table + ROWS])
    return changed


def attach(decoder: Decoder, parameters: Parameters, lora: LoraConfig) -> None:
    """For training. In a scan, one block stands for all."""
    for layer in (name.removesuffix(A) for name in parameters if name.endswith(A)):
        *path, name = layer.replace("*", "0").split(".")
        owner: Any = decoder
        for part in path:
            owner = owner[int(part)] if part.isdecimal() else getattr(owner, part)
        a, b = parameters[layer + A], lora.scale * parameters[layer + B]
        setattr(
            owner, name, Adapted(getattr(owner, name), *(x.astype(decoder.dtype) for x in (a, b)))
        )


def merge(parameters: Mapping[str, Any], lora: LoraConfig) -> dict[str, Any]:
    """For everything else: a plain model, which costs nothing extra to run."""
    merged = {name: value for name, value in parameters.items() if not is_adapter(name)}
    for layer in (name.removesuffix(A) for name in parameters if name.endswith(A)):
        change = parameters[layer + A] @ (np.float32(lora.scale) * parameters[layer + B])
        merged[f"{layer}.kernel"] = merged[f"{layer}.kernel"] + change
    for table in (name.removesuffix(ROWS) for name in parameters if name.endswith(ROWS)):
        embedding = merged[f"{table}.embedding"]
        change = np.zeros(embedding.shape, np.float32)
        change[list(lora.tokens)] = parameters[table + ROWS]
        merged[f"{table}.embedding"] = embedding + change
    return merged
