"""How much arithmetic training takes."""

from lm.config.schema import Config
from lm.model.parameters import parameter_counts
from lm.objectives import objective_of
from lm.planning.memory import adapter_count


def flops_per_token(config: Config) -> int:
    """Forward and backward: 6 for each weight in a matmul, or 4 if it is frozen, and attention.

    With an encoder, that is for a target's token together with a source's.
    """
    objective = objective_of(config)
    row = _flops_of_a_row(config, 4 if config.lora.rank else 6, 12)
    row += 6 * adapter_count(config) * objective.geometry.stream_length
    if objective.needs_reference:  # That only runs forward.
        row += _flops_of_a_row(config, 2, 4)
    return row // config.sequence_length


def _flops_of_a_row(config: Config, per_weight: int, per_score: int) -> int:
    model, geometry = config.model, objective_of(config).geometry
    length = geometry.stream_length
    blocks = per_weight * parameter_counts(model).used_by_a_token
    blocks += per_score * model.attention_layers * model.heads * model.head_width * length
    head = per_weight * (geometry.classes or model.vocab_size or 0) * model.width
    # Of a token that predicts nothing, the last block computes only the key and the value.
    keys_and_values = 2 * per_weight * model.width * model.key_heads * model.head_width
    spared = (blocks // model.layers - keys_and_values) * (length - geometry.predictions)
    return blocks * length - spared + head * geometry.predictions
