"""x"""

from typing import TYPE_CHECKING

from lm.config import Config
from lm.model.parameters import count_matrix_parameters, count_parameters

if TYPE_CHECKING:
    from lm.training.layout import Layout


def state_bytes(config: Config) -> tuple[int, int]:
    """Of the parameters, and of the optimizer's averages: two for Adam, one for Muon."""
    count = count_parameters(config.model)
    by_muon = count_matrix_parameters(config.model) if config.optimizer.name == "muon" else 0
    return 4 * count, 4 * (2 * count - by_muon)


def memory_needed(config: Config, layout: "Layout") -> int:
    """An estimate of one device's peak, in bytes."""
    model, length, size = config.model, config.sequence_length, layout.dtype.itemsize
    parameters, optimizer = state_bytes(config)
    pieces = layout.fsdp * layout.tensor
    spread = config.parallel.mode == "pmap" and config.parallel.shard_optimizer
    # Parameters, their copy in the compute type, and gradients, with their sum over micro-batches.
    copies = 2 + (size < 4) / 2 + (layout.microbatches > 1)
    fixed = copies * parameters / pieces + optimizer / (len(layout.devices) if spread else pieces)
    fixed += 2 * 4 * layout.padded_ids * model.width  # the output table's padded copy and gradient

    # What one block keeps of one token for the backward pass.
    heads = (model.heads + model.key_heads) * model.head_width
    inner = size * ((3 + model.qk_norm) * heads + 5 * model.hidden_width)
    if layout.attention == "plain":
        inner += model.heads * length * (4 + size) * (2 if model.dropout else 1)
    if model.similarity == "additive":  # a vector for each pair of tokens, and its gradient
        inner += 2 * 4 * model.heads * length * model.head_width
    block = (16 + 2 * size) * model.width + inner / layout.tensor
    kept = 4 * model.width if layout.remat else block
    logits = 3 * 4 * layout.padded_ids / layout.tensor / layout.loss_chunks
    return int(fixed + layout.rows * length * (model.layers * kept + 3 * block + logits))
