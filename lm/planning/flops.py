"""How much arithmetic training takes."""

from typing import NamedTuple

from lm.config.schema import Config
from lm.model.parameters import parameter_counts
from lm.objectives import objective_of
from lm.planning.memory import adapter_count


class _Costs(NamedTuple):
    """A token's FLOPs. Going forward, each product and its sum take 2, and going back, 4."""

    per_weight: int  # in a matmul
    per_score: int  # for each feature of each head, and each token that it attends to
    per_adapter_weight: int = 0


_FULL_TRAINING = _Costs(per_weight=6, per_score=12)
_LORA = _Costs(per_weight=4, per_score=12, per_adapter_weight=6)  # Frozen weights need no gradient.
_FORWARD_ONLY = _Costs(per_weight=2, per_score=4)


def flops_per_token(config: Config) -> int:
    """Forward and backward. With an encoder, it is for a target's token and a source's together."""
    row = _flops_of_a_row(config, _LORA if config.lora.rank else _FULL_TRAINING)
    if objective_of(config).needs_reference:
        row += _flops_of_a_row(config, _FORWARD_ONLY)
    return row // config.sequence_length


def _flops_of_a_row(config: Config, costs: _Costs) -> int:
    model = config.model
    geometry = objective_of(config).geometry
    length = geometry.stream_length
    blocks = costs.per_weight * parameter_counts(model).used_by_a_token
    blocks += costs.per_adapter_weight * adapter_count(config)
    blocks += costs.per_score * model.attention_layers * model.heads * model.head_width * length
    head = costs.per_weight * (geometry.classes or model.vocab_size or 0) * model.width
    # Of a token that predicts nothing, the last block computes only the key and the value.
    keys_and_values = 2 * costs.per_weight * model.width * model.key_heads * model.head_width
    spared = (blocks // model.layers - keys_and_values) * (length - geometry.predictions)
    return blocks * length - spared + head * geometry.predictions
