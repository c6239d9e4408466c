"""What a family declares, and the behaviour that it has unless it says otherwise.

The defaults suit a causal model. Throughout, "their" means Transformers', and "our" means lm's.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from lm.config.kinds import CAUSAL, kind_of, pretrained_kind
from lm.config.model import ModelConfig
from lm.config.schema import Config
from lm.errors import UserError
from lm.exchange.gguf.architecture import GgufArchitecture
from lm.exchange.hf import keys
from lm.exchange.hf.generation_config import GenerationDefaults
from lm.exchange.hf.keys import ConfigJson, Keys, Settings
from lm.exchange.settings import Unmet, unmet_settings
from lm.model.decoder import Decoder
from lm.model.masks import Mask
from lm.tokenizer.base import Tokenizer

Weight = Float[np.ndarray, "..."]

# Every export has a way to hold these, unless its family's `unmet` objects.
ALWAYS_CARRIED = frozenset(
    {
        *("bias", "qkv_bias", "mlp_bias"),  # Zeros stand in for the biases that a model lacks.
        *("kv_heads", "head_size"),  # A family with no key for these needs the usual values.
        "embedding_norm",  # It is folded into the embedding.
        "text_limit",  # The tokenizer's settings hold it.
        *("rope_theta", "start_id"),  # These are idle in the families that have no key for them.
    }
)


class BlockModule(NamedTuple):
    block: str  # as in "h.0"
    name: str  # within the block
    layers: list[str]  # ours that it holds, by their full names


class HfFamily:
    model_type: str
    class_name: str  # of the model that predicts tokens
    kind = CAUSAL

    # config.json. A setting that is named in none of these must have its default to be exported.
    sizes: Mapping[str, tuple[str, Any]]  # our setting: their key, and its default
    fixed: Mapping[str, Any]  # our settings that it always has
    biases: Mapping[str, bool] = {}  # our settings for the biases that it has no key for
    carried = frozenset({"labels"})  # our other settings that its methods read and write
    activation_key: str | None = None  # if the activation may be any of `keys.ACTIVATIONS`
    only: Mapping[str, tuple[Any, ...]] = {}  # their other keys, with the values that we implement
    second_names: Mapping[str, str] = {}  # their other names for keys in `sizes`: our setting

    # Tensors.
    prefix: str  # of all names but the heads'
    outer: Mapping[str, str]  # their embedding or norm outside the blocks: our layer
    blocks: str
    inner: Mapping[str, tuple[str, ...]]  # their module in a block: our layers, which it fuses
    heads: Mapping[str, str] = {  # their tensor: our parameter
        "lm_head.weight": "head.embedding",
        "score.weight": "classifier.labels.embedding",
    }
    is_transposed = True  # Its kernels are [out, in].
    buffers: Sequence[str] = ()  # in each block. Old versions stored them, and we compute them.
    outer_buffers: Sequence[str] = ()
    zero_if_missing: Sequence[str] = ()  # our parameters that a file may lack
    pooler: Mapping[str, str] = {}  # tensors from pretraining that a classifier can start from
    # The tensors of its other classes, and of TRL's, which no logit reads. A group names the part.
    other_tasks = re.compile(
        r"(score|classifier|qa_outputs|multiple_choice_head|v_head|value_head)\..+"
    )
    other_tasks_in_body: tuple[str, ...] = ()  # how the names of those that take `prefix` start

    # Reading config.json.

    def take_settings(self, theirs: ConfigJson) -> Settings:
        ours = {setting: theirs.take(*key) for setting, key in self.sizes.items()}
        ours |= {**self.fixed, **self.biases, **self.head_settings(theirs)}
        if self.activation_key:
            ours["activation"] = theirs.take_activation(self.activation_key)
        return ours

    def head_settings(self, theirs: ConfigJson) -> Settings:
        return {"labels": theirs.label_names()} if theirs.get("lm_classifier") else {}

    def check_window(self, theirs: ConfigJson, config: ModelConfig) -> None:
        theirs.check_window(theirs.get("sliding_window"), config.context)

    def with_generation(self, config: ModelConfig, generation: GenerationDefaults) -> ModelConfig:
        """With any setting that generation_config.json overrules."""
        return config

    # Writing config.json.

    def suits(self, config: ModelConfig, tokenizer: Tokenizer | None) -> bool:
        """Whether it is a candidate for the export of a model."""
        return pretrained_kind(config) is self.kind

    def unmet(self, config: ModelConfig) -> list[Unmet]:
        """The model's settings that it cannot hold."""
        carried = {*ALWAYS_CARRIED, *self.sizes, *self.biases, *self.carried}

        if self.activation_key and config.activation in keys.ACTIVATIONS:
            carried.add("activation")
        if config.labels:  # A classifier has no head for tokens, whatever this says.
            carried.add("lm_head")
        unmet = unmet_settings(config, carried, self.fixed)
        if "kv_heads" not in self.sizes and config.key_heads != config.heads:
            unmet.append(Unmet("kv_heads", config.key_heads, config.heads))
        if "head_size" not in self.sizes and config.heads * config.head_width != config.width:
            unmet.append(Unmet("head_size", config.head_width, f"{config.width / config.heads:g}"))
        return unmet

    def stock_config(self, config: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
        """The model as it is written: with every size spelled out, and this family's biases."""
        changes = {
            "vocab_size": self.exported_rows(config, tokenizer),
            "kv_heads": config.key_heads,
            "head_size": config.head_width,
            "hidden": config.hidden_width,
            "start_id": config.first_input(tokenizer.eos),
            "bias": config.bias or config.has_qkv_bias,
            "qkv_bias": None,
            "mlp_bias": config.has_mlp_bias if "mlp_bias" in self.sizes else None,
        }
        return config.model_copy(update={**changes, **self.biases})

    def exported_rows(self, config: ModelConfig, tokenizer: Tokenizer) -> int:
        """Transformers would sample the rows that pad the embedding, so they are left out."""
        return keys.embedded_ids(config, tokenizer)

    def config_keys(self, config: ModelConfig, tokenizer: Tokenizer) -> Keys:
        """All of config.json, for a `stock_config`."""
        record: Keys = {
            "model_type": self.model_type,
            "architectures": [self.class_for(config)],
            "dtype": "float32",
            **{key: getattr(config, setting) for setting, (key, _) in self.sizes.items()},
            **{key: values[0] for key, values in self.only.items()},
            **keys.start_and_end_ids(tokenizer),
        }
        if self.activation_key:
            record[self.activation_key] = keys.ACTIVATIONS[config.activation]
        if config.labels:  # A causal classifier finds the end of a text by its padding.
            record |= keys.label_keys(config) | {"pad_token_id": keys.pad_id(config, tokenizer)}
        return record

    def generation_keys(self, config: ModelConfig, tokenizer: Tokenizer) -> Keys:
        """All of generation_config.json. A model that writes no text has none."""
        if kind_of(config).use != "continue text":
            return {}
        return keys.start_and_end_ids(tokenizer) | {"pad_token_id": keys.pad_id(config, tokenizer)}

    @property
    def stem(self) -> str:
        """How the names of all its classes start."""
        return re.sub("(LMHeadModel|For.*LM)$", "", self.class_name)

    def class_for(self, config: ModelConfig) -> str:
        if config.labels:
            return f"{self.stem}ForSequenceClassification"
        return self.class_name if config.lm_head else f"{self.stem}Model"

    # The names of tensors.

    def block_modules(self, config: ModelConfig) -> Iterator[BlockModule]:
        for n in range(config.layers):
            for name, layers in self.inner.items():
                ours = [f"blocks.{n}.{layer}" for layer in layers]
                yield BlockModule(f"{self.blocks}.{n}", name, ours)

    def tensor_names(self, config: ModelConfig) -> dict[str, list[str]]:
        """For each tensor that a file may have, without `prefix`, the parameters that it holds.

        A buffer holds none. A parameter with several names is written under the first.
        """
        names: dict[str, list[str]] = {buffer: [] for buffer in self.outer_buffers}
        for module, layer in self.outer.items():
            names |= _module_tensors(module, [layer], "embedding")
        for block, module, layers in self.block_modules(config):
            names |= _module_tensors(f"{block}.{module}", layers, "kernel")
            names |= {f"{block}.{buffer}": [] for buffer in self.buffers}
        for tensor, parameter in {**self.pooler, **self.heads}.items():
            names[tensor] = [parameter]
        return names

    def names_of(self, parameter: str, config: ModelConfig) -> list[str]:
        """The tensors that may hold one of our parameters alone."""
        return [name for name, held in self.tensor_names(config).items() if held == [parameter]]

    def bare_name(self, tensor: str) -> str:
        """A stored tensor's name as `tensor_names` has it."""
        return tensor.removeprefix(self.prefix)

    def full_name(self, tensor: str, config: ModelConfig) -> str:
        has_a_head = config.labels or config.lm_head
        return self.prefix + tensor if has_a_head and tensor not in self.heads else tensor

    def may_hide_a_head(self, config: ModelConfig) -> bool:
        """Whether Transformers would untie a stored head that differs from the embedding."""
        return config.tied_head and kind_of(config) is CAUSAL

    def reads_head(self, config: ModelConfig) -> bool:
        """Whether a stored head must be this model's own, or else a copy of its embedding."""
        return True

    def usual_spare_parts(self, config: ModelConfig) -> set[str]:
        """Those of `other_tasks` that are left out without a note."""
        return set()

    # The values of tensors.

    def fuse(self, parts: Sequence[Weight], config: ModelConfig) -> Weight:
        """The parameters of several layers as one module's, along their last axis."""
        return np.concatenate(parts, axis=-1)

    def unfuse(self, whole: Weight, count: int, config: ModelConfig) -> list[Weight]:
        return np.array_split(whole, count, axis=-1)

    def to_tensor(self, parameters: Mapping[str, Weight], config: ModelConfig) -> Weight:
        """Their tensor, from the parameters that it holds."""
        whole = self.fuse(list(parameters.values()), config)
        return whole.T if self._transposes(next(iter(parameters))) else whole

    def from_tensor(
        self, tensor: Weight, names: Sequence[str], config: ModelConfig
    ) -> list[Weight]:
        """The parameters that their tensor holds. The caller checks their shapes."""
        return self.unfuse(tensor.T if self._transposes(names[0]) else tensor, len(names), config)

    def _transposes(self, parameter: str) -> bool:
        return self.is_transposed and parameter.endswith(".kernel")

    def check_buffer(self, name: str, tensor: Weight, folder: Path) -> None:
        """Refuses a buffer that Transformers would use, if it is not what we compute."""

    def adjusted(self, parameters: dict[str, Weight], tokenizer: Tokenizer) -> dict[str, Weight]:
        """With any change that makes the export behave in Transformers as the model does here."""
        return parameters

    # Checking an export.

    def probe(self, model: Decoder, ids: Int[Array, "1 time"]) -> Float[Array, "time logits"]:
        """The logits by which an export is compared with its model."""
        x = model.transform(ids, Mask(model.config.is_causal))
        return model.classifier(model.final_hidden(x)) if model.classifier else model.unembed(x)

    def tokenizer_read_back(self, tokenizer: Tokenizer) -> Tokenizer:
        """What importing the export must give."""
        return tokenizer

    # Other programs.

    def gguf_architecture(self, config: ModelConfig) -> GgufArchitecture:
        raise UserError(f"lm writes no GGUF file of a {self.class_name}. Export to a folder.")

    def peft_task(self, config: Config) -> str:
        """PEFT's name for what a LoRA run does. One that PEFT could not load is refused."""
        if kind_of(config.model).use != "continue text":
            raise UserError(
                "--adapter is for models that write text. Leave it out, to merge this one."
            )
        return "CAUSAL_LM"

    def to_adapter(self, name: str, weight: Weight) -> Weight:
        """One of a LoRA run's parameters, as it must be to act on the exported tensors."""
        return weight


def _module_tensors(module: str, layers: Sequence[str], weight: str) -> dict[str, list[str]]:
    """`weight` is our name for a layer's weight, unless it is a norm."""
    if layers[0].endswith("norm"):
        weight = "scale"
    return {
        f"{module}.weight": [f"{layer}.{weight}" for layer in layers],
        f"{module}.bias": [f"{layer}.bias" for layer in layers],
    }
