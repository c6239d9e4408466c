"""How one of Transformers' architectures is described. `architectures.py` has them all."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from lm.config.model import ModelConfig

LOGITS_BIAS = "final_logits_bias"  # Marian's, of the shape [1, vocab]
_SCORE = {"score.weight": "classifier.labels.embedding"}  # a causal model's classifier


@dataclass(frozen=True)
class Architecture:
    model_type: str
    class_name: str
    sizes: Mapping[str, tuple[str, Any]]  # our key: their key, and its default in Transformers
    layout: Mapping[str, Any]  # our settings that it always has
    biases: Mapping[str, bool]  # our settings for those that its config has no key for
    only: Mapping[str, tuple[Any, ...]]  # their other settings, with the values that we implement
    prefix: str  # of the names of all tensors but the head
    outer: Mapping[str, str]  # their module's name: ours
    blocks: str
    inner: Mapping[str, tuple[str, ...]]  # in a block; several of ours lie side by side in theirs
    buffers: tuple[str, ...]  # in a block; stored by old versions, and computed by us
    transposed: bool  # Kernels are [out, in].
    encoder_blocks: str = ""
    # Tensors that are named in no regular way, with our parameter: in the body, a block, a head.
    others: Mapping[str, str] = field(default_factory=dict)
    inner_others: Mapping[str, str] = field(default_factory=dict)
    heads: Mapping[str, str] = field(default_factory=lambda: _SCORE)

    @property
    def stem(self) -> str:
        """How the names of all its classes start."""
        return re.sub("(LMHeadModel|For.*LM)$", "", self.class_name)

    def class_for(self, config: ModelConfig) -> str:
        if config.labels:
            return f"{self.stem}ForSequenceClassification"
        return self.class_name if config.lm_head else f"{self.stem}Model"

    def full_name(self, tensor: str, config: ModelConfig) -> str:
        has_no_prefix = tensor.startswith("lm_head") or tensor in self.heads
        return (
            tensor
            if has_no_prefix or not (config.labels or config.lm_head)
            else self.prefix + tensor
        )

    def block_modules(self, config: ModelConfig) -> Iterator[tuple[str, str, list[str]]]:
        """Their block, a module's name in it, and our layers that the module holds."""
        stacks = [(self.blocks, "blocks", config.layers)]
        stacks.append((self.encoder_blocks, "encoder.blocks", config.encoder_layers))
        for theirs, ours, layers in stacks:
            for n, (module, parts) in product(range(layers), self.inner.items()):
                if ours == "blocks" or not parts[0].startswith("cross."):
                    yield f"{theirs}.{n}", module, [f"{ours}.{n}.{part}" for part in parts]

    def tensor_names(self, config: ModelConfig) -> dict[str, list[str]]:
        """For each tensor that may be stored, without `prefix`, the parameters that it holds."""
        modules = {theirs: [ours] for theirs, ours in self.outer.items()}
        names: dict[str, list[str]] = {}
        for block, module, layers in self.block_modules(config):
            names |= {f"{block}.{buffer}": [] for buffer in self.buffers}
            modules[f"{block}.{module}"] = layers
        for theirs, ours in modules.items():
            is_table = theirs in self.outer and not ours[0].endswith("norm")
            kind = "embedding" if is_table else "scale" if ours[0].endswith("norm") else "kernel"
            names[f"{theirs}.weight"] = [f"{part}.{kind}" for part in ours]
            names[f"{theirs}.bias"] = [f"{part}.bias" for part in ours]
        if self.encoder_blocks:
            for side in ("encoder", "decoder"):  # Older files store these too.
                names[f"{side}.embed_tokens.weight"] = ["tokens.embedding"]
                names[f"{side}.embed_positions.weight"] = []
            names[LOGITS_BIAS] = ["head_bias"]
        for n, (theirs, part) in product(range(config.layers), self.inner_others.items()):
            names[f"{self.blocks}.{n}.{theirs}"] = [f"blocks.{n}.{part}"]
        return names | {theirs: [part] for theirs, part in {**self.others, **self.heads}.items()}
