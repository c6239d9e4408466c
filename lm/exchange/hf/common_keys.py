"""What several architectures write alike in config.json: activations, and a classifier's labels."""

import json
from pathlib import Path
from typing import Any

from lm.config.model import ModelConfig
from lm.errors import UserError

ACTIVATIONS = {"relu": "relu", "gelu": "gelu_new", "gelu_erf": "gelu", "silu": "swish"}
_READ_AS = {theirs: ours for ours, theirs in ACTIVATIONS.items()}
_READ_AS |= {"silu": "silu", "gelu_pytorch_tanh": "gelu", "gelu_fast": "gelu"}


def read_activation(theirs: dict[str, Any], key: str, path: Path) -> str:
    if str(activation := theirs.pop(key, "gelu")) not in _READ_AS:
        raise UserError(
            f"{path} sets {key} to {json.dumps(activation):.60}, which lm does not implement."
        )
    return _READ_AS[activation]


def read_labels(theirs: dict[str, Any], path: Path) -> list[str]:
    names = theirs.get("id2label") or {str(n): f"LABEL_{n}" for n in range(2)}
    if theirs.get("problem_type") not in (None, "single_label_classification"):
        return []
    try:
        return [str(names[str(n)]) for n in range(len(names))] * (len(names) > 1)
    except (KeyError, TypeError):
        raise UserError(f"In {path}, id2label should name the labels from 0 up.") from None


def labels_record(config: ModelConfig) -> dict[str, Any]:
    return {
        "id2label": dict(enumerate(config.labels)),
        "label2id": {label: n for n, label in enumerate(config.labels)},
        "problem_type": "single_label_classification",
        # lm reads another causal classifier as the language model that it was made from.
        "lm_classifier": True,
    }
