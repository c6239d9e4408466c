"""Where Transformers' BERT and XLNet differ from ours in more than their names."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from lm.config.model import ModelConfig
from lm.errors import UserError
from lm.exchange.hf.common_keys import ACTIVATIONS, read_activation, read_labels

Weight = Float[np.ndarray, "..."]
NEVER = -1e4  # a logit whose probability is 0, even in half precision
# The heads of Transformers' other classes.
OTHER_TASKS = re.compile(
    r"(cls|pooler|classifier|qa_outputs|lm_loss|sequence_summary|logits_proj|start_logits"
    r"|end_logits|answer_class)\..+"
)
_ACTIVATION = {"masked": "hidden_act", "permutation": "ff_activation"}
_SUMMARY = {"summary_type": "last", "summary_use_proj": True, "summary_activation": "tanh"}


def current_name(tensor: str) -> str:
    """The first BERTs came from TensorFlow, with its names for a norm's gain and bias."""
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", tensor))


def from_xlnet(parameter: str, tensor: Weight) -> Weight:
    """As a linear layer is stored, [out, in]. Its own are [width, heads, head size]."""
    if tensor.ndim != 3 or not parameter.endswith((".kernel", ".embedding")):
        return tensor
    matrix = tensor.reshape(len(tensor), -1)
    return matrix if parameter.endswith(("output.kernel", ".embedding")) else matrix.T


def to_xlnet(parameter: str, tensor: Weight, heads: int) -> Weight:
    if parameter == "blank.embedding":
        return tensor[None]
    if not (".attention." in parameter and parameter.endswith(".kernel")):
        return tensor
    matrix = tensor if parameter.endswith("output.kernel") else tensor.T
    return matrix.reshape(len(matrix), heads, -1)


def with_mask_row(parameters: dict[str, Weight], ids: int) -> dict[str, Weight]:
    """Ours never predict a [MASK] that follows the tokenizer's `ids`, and so a copy must not."""
    bias = parameters["head_bias"]
    return parameters | {"head_bias": np.where(np.arange(len(bias)) < ids, bias, np.float32(NEVER))}


def take_settings(theirs: dict[str, Any], family: str, path: Path) -> dict[str, Any]:
    """Its class says which head it has. Only one that chooses a single label is a classifier."""
    kind = str((theirs.get("architectures") or ["MaskedLM"])[0])
    ours: dict[str, Any] = {
        "activation": read_activation(theirs, _ACTIVATION[family], path),
        "lm_head": kind.endswith(("MaskedLM", "PreTraining", "LMHeadModel")),
    }
    if kind.endswith("ForSequenceClassification") and (labels := read_labels(theirs, path)):
        for key, value in _SUMMARY.items() if family == "permutation" else ():
            if theirs.get(key, value) != value:
                raise UserError(f"{path} sets {key} to {theirs[key]}, which lm does not implement.")
        ours["labels"] = labels
    return ours


def settings_record(config: ModelConfig) -> dict[str, Any]:
    record: dict[str, Any] = {_ACTIVATION[config.family]: ACTIVATIONS[config.activation]}
    if config.family == "permutation":
        return record | _SUMMARY | {"dropout": config.dropout, "use_mems_eval": False}
    rates = config.dropout, config.attention_dropout_rate
    return record | {"hidden_dropout_prob": rates[0], "attention_probs_dropout_prob": rates[1]}
