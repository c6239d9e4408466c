"""The keys of config.json that several families read and write alike."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm.config.model import ModelConfig
from lm.errors import UserError
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.export import named_tokens

Keys = dict[str, Any]  # of config.json, with their values
Settings = dict[str, Any]  # of `ModelConfig`, with their values

# Our name for each activation, and Transformers'.
ACTIVATIONS = {"relu": "relu", "gelu": "gelu_new", "gelu_erf": "gelu", "silu": "swish"}
_READ_AS = {theirs: ours for ours, theirs in ACTIVATIONS.items()}
_READ_AS |= {"silu": "silu", "gelu_pytorch_tanh": "gelu", "gelu_fast": "gelu"}


@dataclass(frozen=True)
class ConfigJson:
    """The file while a family reads it. The keys that are never taken are judged afterwards."""

    path: Path
    keys: Keys

    def get(self, key: str, default: Any = None) -> Any:
        return self.keys.get(key, default)

    def take(self, key: str, default: Any = None) -> Any:
        return self.keys.pop(key, default)

    def lacking(self, key: str, value: object, what: str = "") -> UserError:
        setting = f"{self.path} sets {key} to {json.dumps(value):.200}"
        return UserError(f"{setting}{what}, which lm does not implement.")

    def take_activation(self, key: str) -> str:
        activation = self.take(key, "gelu")
        if str(activation) not in _READ_AS:
            raise self.lacking(key, activation)
        return _READ_AS[activation]

    def label_names(self) -> list[str]:
        """There are none unless the model chooses one label among several."""
        if self.get("problem_type") not in (None, "single_label_classification"):
            return []
        names = self.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
        try:
            in_order = [str(names[str(n)]) for n in range(len(names))]
        except (KeyError, TypeError):
            raise UserError(f"In {self.path}, id2label should name the labels from 0 up.") from None
        return in_order if len(in_order) > 1 else []

    def check_window(
        self, window: object, context: int, *, is_in_all_layers: bool = False, switch: str = ""
    ) -> None:
        """Refuses attention to a part of the context. `switch` is the key that turned it on.

        A window that no layer uses, or that spans the whole context, hides no token.
        """
        if layer_types := self.get("layer_types"):
            known = ["full_attention", "sliding_attention"] if window else ["full_attention"]
            if not isinstance(layer_types, list) or any(each not in known for each in layer_types):
                raise self.lacking("layer_types", layer_types)
            if "sliding_attention" not in layer_types and not is_in_all_layers:
                return
        what = f": attention to only a part of its {context:,} tokens of context"
        if window and not is_at_least(window, context):
            raise self.lacking(
                "sliding_window", window, f", with {switch}{what}" if switch else what
            )
        chunk = self.get("attention_chunk_size")
        if chunk and not is_at_least(chunk, context):
            raise self.lacking("attention_chunk_size", chunk, what)


def is_at_least(value: object, needed: int) -> bool:
    return isinstance(value, int) and value >= needed


def label_keys(config: ModelConfig) -> Keys:
    return {
        "id2label": dict(enumerate(config.labels)),
        "label2id": {label: n for n, label in enumerate(config.labels)},
        "problem_type": "single_label_classification",
        # lm reads another causal classifier as the language model that it was made from.
        "lm_classifier": True,
    }


def embedded_ids(config: ModelConfig, tokenizer: Tokenizer) -> int:
    """The number of ids that have both a token and an embedding."""
    return min(tokenizer.vocab_size, config.vocab_size or tokenizer.vocab_size)


def start_and_end_ids(tokenizer: Tokenizer) -> Keys:
    ends = tokenizer.metadata.ends
    return {
        "bos_token_id": named_tokens(tokenizer).get("bos_token", tokenizer.first_id),
        "eos_token_id": list(ends) if len(ends) > 1 else tokenizer.eos,
    }


def pad_id(config: ModelConfig, tokenizer: Tokenizer) -> int:
    """Generation feeds it to the model, so it must have an embedding."""
    named = named_tokens(tokenizer)["pad_token"]
    return named if named < embedded_ids(config, tokenizer) else tokenizer.eos
