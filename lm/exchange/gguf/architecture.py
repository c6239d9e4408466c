"""How a family describes its counterpart in llama.cpp."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lm.config.model import ModelConfig


@dataclass(frozen=True)
class GgufArchitecture:
    name: str
    fuses_qkv: bool = False  # It takes queries, keys and values in one matrix, in that order.
    needs_biases: bool = False  # A model without them gets zeros.
    interleaves_rotary_pairs: bool = False
    reads_frequency_table: bool = False
    switches: Mapping[str, str] = field(default_factory=dict)  # our boolean setting: its key
    fixed: Mapping[str, Any] = field(default_factory=dict)  # beyond the family's own


def needs_frequency_table(config: ModelConfig) -> bool:
    """llama.cpp computes linear scaling and the usual YaRN. Any other must come as a table."""
    if config.rope_scaling == "yarn":
        has_usual_ramp = config.rope_beta_slow == 1 and config.rope_beta_fast == 32
        return not (has_usual_ramp and config.rope_truncate and config.rope_factor >= 1)
    return config.rope_scaling not in ("none", "linear")
