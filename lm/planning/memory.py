"""An estimate of a device's memory, for choosing micro-batches before anything is compiled.

Buffers are reused within a step, so the peak is the state plus the largest of three moments: the
loss, the start of the backward pass, and the update. The terms are the buffers that are live then
in programs compiled for an H100. Fractions stand for those that XLA only sometimes overlaps.
"""

import math
from functools import cache
from typing import TYPE_CHECKING

from lm.config.schema import Config, OptimizerConfig
from lm.model.feed_forward import FEED_FORWARD_LAYERS
from lm.model.heads import is_classifier
from lm.model.lora import adapter_shapes
from lm.model.parameters import count_parameters, parameter_counts, parameter_shapes
from lm.objectives import objective_of
from lm.optimizers import optimizer_of

if TYPE_CHECKING:
    from lm.planning.layout import Layout

MARGIN = {"cpu": 2.0, "gpu": 1.14, "tpu": 1.14}  # A CPU's compiler fuses and reuses far less.
TPU_LANES = 128  # A TPU pads the last axis of an array to a multiple of this.
TPU_CODE_BYTES = 20_000_000  # of its program, for each layer that is compiled


def adapter_count(config: Config) -> int:
    shapes = adapter_shapes(config.model.shallow(), config.lora)
    return sum(config.model.copies_of(name) * math.prod(shape) for name, shape in shapes.items())


def state_bytes(config: Config) -> tuple[int, int]:
    """Of the trained parameters, and of the optimizer's averages: two for Adam, one for Muon."""
    if config.lora.rank:
        shapes = parameter_shapes(config.model.shallow()).items()
        count = adapter_count(config) + sum(math.prod(s) for n, s in shapes if is_classifier(n))
        return 4 * count, 8 * count
    count = count_parameters(config.model)
    matrices = parameter_counts(config.model).in_matrices
    averages = _arrays_a_matrix(config.optimizer) * matrices + 2 * (count - matrices)
    return 4 * count, 4 * averages


@cache
def _arrays_a_matrix(config: OptimizerConfig) -> int:
    return optimizer_of(config).arrays_a_matrix()


def reference_bytes(config: Config) -> int:
    """Of the copy of its starting weights that a run may keep. LoRA never changes those."""
    is_kept = objective_of(config).needs_reference and not config.lora.rank
    return 4 * count_parameters(config.model) if is_kept else 0


def checkpoint_bytes(config: Config) -> int:
    return sum(state_bytes(config)) + reference_bytes(config)


def memory_needed(config: Config, layout: "Layout") -> int:
    """One device's peak, in bytes."""
    model, size = config.model, _itemsize(layout)
    parameters, optimizer = state_bytes(config)
    shards, tokens = (
        layout.fsdp * layout.tensor,
        layout.microbatch_size * layout.geometry.stream_length,
    )
    on_mesh, accumulates = shards > 1, layout.microbatches > 1
    held = parameters / shards + optimizer / _optimizer_shards(config, layout)
    is_frozen = config.lora.rank > 0
    if is_frozen:
        held += 4 * count_parameters(model) / shards
    held += reference_bytes(config) / shards
    held += 9 * tokens * layout.microbatches  # the batch
    if layout.platform == "tpu":
        held += TPU_CODE_BYTES * (1 + (model.shallow() if layout.scan else model).blocks)

    # Throughout: the sum of the micro-batches' gradients, and the matrices in the compute type.
    gradient_sum = accumulates * parameters / shards
    matrices = size * parameter_counts(model).in_matrices
    weights = (size < 4) * matrices / shards
    if on_mesh:  # Unrolled, what the forward pass gathers is kept for the backward pass.
        is_kept = not (layout.scan or layout.remat)
        weights += matrices / layout.tensor * (0.75 * is_kept + 0.25 / model.blocks)
    kept, working = (tokens * count for count in _activations_per_token(config, layout))
    has_mask_matrix = layout.geometry.mask != "causal" or model.mask != "none"
    if has_mask_matrix and layout.attention != "splash":  # One mask serves all layers.
        masks = model.shallow().attention_layers * (size if layout.attention == "cudnn" else 1)
        kept += tokens * layout.geometry.stream_length * masks
    common, embedding = gradient_sum + weights + kept, 4 * layout.padded_ids * model.width

    # The logits and their gradient; the cast embedding, its gradient, and a mesh's copy.
    logits = layout.microbatch_size * layout.geometry.predictions * layout.logits_width
    loss = 2 * size * logits / layout.tensor / layout.loss_chunks
    tables = config.trains_embeddings + bool(config.lora.tokens)  # LoRA's rows go into a copy.
    copies = (tables + 1.25 * on_mesh) * (1 if layout.loss_chunks > 1 else 0.35)
    loss += embedding * (size / 4 + copies)
    loss += 3 * tokens * size * model.width
    backward = working + embedding * (tables + on_mesh)
    if layout.scan and not is_frozen:  # It fills all layers' gradients beside their activations.
        copies = 1.5 + accumulates * (0.45 + 0.3 * (len(layout.devices) > 1))
        backward += copies * matrices / shards
    update = 0.7 * gradient_sum + (parameters if is_frozen else _update(config, layout))
    return int(held + MARGIN[layout.platform] * max(common + loss, common + backward, update))


def _activations_per_token(config: Config, layout: "Layout") -> tuple[float, float]:
    """The bytes that all layers keep for the backward pass, and those that one needs in it."""
    model, size = config.model, _itemsize(layout)
    lanes = TPU_LANES if layout.platform == "tpu" else 1
    head = lanes * math.ceil(model.head_width / lanes)
    stream = size * model.width
    hidden = size * FEED_FORWARD_LAYERS[model.feed_forward].hidden_units(model) / layout.tensor
    heads = size * (model.heads + model.key_heads) * head / layout.tensor
    gated, drops = model.activation == "swiglu", model.dropout > 0

    # Each norm's input and output; queries, keys, values and their mix; the feed-forward layer.
    layer = 2 * stream + model.width * drops
    attention, feed_forward = layer + (2 + model.qk_norm) * heads, layer + (2 + gated) * hidden
    widest = (2.5 + gated) * hidden
    if layout.attention == "plain":  # It holds a score and a weight for each pair of tokens.
        pairs = model.heads * layout.geometry.stream_length / layout.tensor
        if model.similarity == "additive":  # and here a vector
            pairs *= 1 + model.head_width
        drops = model.attention_dropout_rate > 0
        attention += pairs * (4 + size * (size < 4 or drops) + drops)
        if model.positions == "relative":  # and a score for each distance, twice as many
            widest, attention = max(widest, 4 * 4 * pairs), attention + heads
        widest = max(widest, (0.5 + 0.35 / model.attention_layers) * pairs * (4 + size))
    remat, block = (
        layout.saves_by_remat,
        feed_forward + attention * layout.geometry.sides,
    )
    everything = model.blocks * feed_forward + model.attention_layers * attention
    # Of a token that predicts nothing, the last block keeps only its input, key and value.
    everything -= (block - layer - heads) * (
        1 - layout.geometry.predictions / layout.geometry.stream_length
    )
    working = widest + 3.25 * stream + block * (1 if remat else 0.75 * layout.scan)
    return model.blocks * stream if remat else everything, working


def _update(config: Config, layout: "Layout") -> float:
    """The gradients, and the copies that summing them over devices and Muon make."""
    model, size, devices = config.model, _itemsize(layout), len(layout.devices)
    matrices, shards = 4 * parameter_counts(model).in_matrices, layout.fsdp * layout.tensor
    needed = matrices / shards + 1.5 * (4 * count_parameters(model) - matrices)
    if shards > 1 and not layout.scan:  # Whole gradients wait to be scattered together.
        needed += matrices * size / 4 / layout.tensor
    if optimizer_of(config.optimizer).needs_whole_matrices and devices > 1:
        # Stacks are padded to a matrix a device.
        padding = devices * size * model.width * model.hidden_width
        needed += 0.5 * matrices / shards + padding / _optimizer_shards(config, layout)
    return needed


def _optimizer_shards(config: Config, layout: "Layout") -> int:
    if config.parallel.mode == "pmap" and config.parallel.shard_optimizer:
        return len(layout.devices)
    return layout.fsdp * layout.tensor


def _itemsize(layout: "Layout") -> int:
    """A CPU widens bfloat16 to compute with it."""
    return 4 if layout.platform == "cpu" else int(layout.dtype.itemsize)
