"""An estimate of a device's memory, for choosing micro-batches before anything is compiled.

Buffers are reused within a step, so the peak is the state plus the largest of three moments: the
loss, the start of the backward pass, and the update. The terms are the buffers that are live then
in programs compiled for an H100. Fractions stand for those that XLA only sometimes overlaps.
"""

import math
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from lm.config.schema import Config
from lm.config.training import OptimizerConfig
from lm.model.feed_forward import FEED_FORWARD_LAYERS
from lm.model.heads import is_classifier
from lm.model.kernels import cudnn
from lm.model.lora import adapter_shapes
from lm.model.parameters import count_parameters, parameter_counts, parameter_shapes
from lm.objectives import objective_of
from lm.optimizers import optimizer_of
from lm.runtime.hardware import TPU_LANES

if TYPE_CHECKING:
    from lm.planning.layout import Layout

MARGIN = {"cpu": 2.0, "gpu": 1.14, "tpu": 1.14}  # A CPU's compiler fuses and reuses far less.
TPU_CODE_BYTES = 20_000_000  # of its program, for each layer that is compiled
FLOAT32_BYTES = 4
ADAM_ARRAYS = 2  # of averages, for each parameter
BATCH_BYTES = 9  # for each token: its id, its target and whether it is scored


def adapter_count(config: Config) -> int:
    shapes = adapter_shapes(config.model.shallow(), config.lora)
    return sum(config.model.copies_of(name) * math.prod(shape) for name, shape in shapes.items())


def state_bytes(config: Config) -> tuple[int, int]:
    """Of the trained parameters, and of the optimizer's averages: two for Adam, one for Muon."""
    if config.lora.rank:
        shapes = parameter_shapes(config.model.shallow())
        head = sum(math.prod(shape) for name, shape in shapes.items() if is_classifier(name))
        trained = FLOAT32_BYTES * (adapter_count(config) + head)
        return trained, ADAM_ARRAYS * trained
    count = count_parameters(config.model)
    matrices = parameter_counts(config.model).in_matrices
    averages = _arrays_a_matrix(config.optimizer) * matrices + ADAM_ARRAYS * (count - matrices)
    return FLOAT32_BYTES * count, FLOAT32_BYTES * averages


@cache
def _arrays_a_matrix(config: OptimizerConfig) -> int:
    return optimizer_of(config).arrays_a_matrix()


def reference_bytes(config: Config) -> int:
    """Of the copy of its starting weights that a run may keep. LoRA never changes those."""
    is_kept = objective_of(config).needs_reference and not config.lora.rank
    return FLOAT32_BYTES * count_parameters(config.model) if is_kept else 0


def checkpoint_bytes(config: Config) -> int:
    return sum(state_bytes(config)) + reference_bytes(config)


def memory_needed(config: Config, layout: "Layout") -> int:
    """One device's peak, in bytes."""
    parameters, optimizer = state_bytes(config)
    state = parameters / _shards(layout) + optimizer / _optimizer_shards(config, layout)
    gradient_sum = parameters / _shards(layout) if layout.microbatches > 1 else 0
    activations = _activations_per_token(config, layout)

    throughout = gradient_sum + _working_weights(config, layout)
    throughout += _tokens(layout) * activations.kept + _mask_matrices(config, layout)
    at_loss = throughout + _loss(config, layout)
    at_backward = throughout + _tokens(layout) * activations.working + _gradients(config, layout)
    at_update = 0.7 * gradient_sum + (parameters if config.lora.rank else _update(config, layout))
    peak = max(at_loss, at_backward, at_update)
    return int(state + _unchanging(config, layout) + MARGIN[layout.platform] * peak)


def _unchanging(config: Config, layout: "Layout") -> float:
    """What a step only reads: any frozen weights, the batch, and on a TPU, the program."""
    model = config.model
    frozen = FLOAT32_BYTES * count_parameters(model) if config.lora.rank else 0
    needed = (frozen + reference_bytes(config)) / _shards(layout)
    needed += BATCH_BYTES * _tokens(layout) * layout.microbatches
    if layout.platform == "tpu":
        compiled = model.shallow() if layout.scan else model
        needed += TPU_CODE_BYTES * (1 + compiled.blocks)
    return needed


def _working_weights(config: Config, layout: "Layout") -> float:
    """The matrices in the compute type, and those that a mesh has gathered."""
    matrices = _matrix_bytes(config, layout)
    rounded = layout.dtype.itemsize * parameter_counts(config.model).in_matrices
    needed = rounded / _shards(layout) if layout.dtype.itemsize < FLOAT32_BYTES else 0
    if _shards(layout) > 1:
        gathered_share = 0.25 / config.model.blocks
        if not (layout.scan or layout.remat):  # They are then kept for the backward pass.
            gathered_share += 0.75
        needed += gathered_share * matrices / layout.tensor
    return needed


def _mask_matrices(config: Config, layout: "Layout") -> int:
    """One for each kind of attention serves all layers."""
    is_only_causal = layout.geometry.mask == "causal" and config.model.mask == "none"
    if is_only_causal or layout.attention == "splash":
        return 0
    if layout.attention == "cudnn" and not cudnn.takes_matrix(config, layout.geometry):
        return 0
    entries = _tokens(layout) * layout.geometry.stream_length
    entry_bytes = _itemsize(layout) if layout.attention == "cudnn" else 1
    return config.model.shallow().attention_layers * entries * entry_bytes


def mask_gradient_bytes(config: Config, layout: "Layout") -> int:
    """Where cuDNN computes one, it stores a layer's for each head, and then their sum."""
    has_matrix = layout.attention == "cudnn" and cudnn.takes_matrix(config, layout.geometry)
    if not (has_matrix and cudnn.COMPUTES_MASK_GRADIENT):
        return 0
    entries = _tokens(layout) * layout.geometry.stream_length
    return (config.model.heads // layout.tensor + 1) * entries * _itemsize(layout)


def _loss(config: Config, layout: "Layout") -> float:
    """The logits and their gradient; the cast embedding, its gradient, and a mesh's copy."""
    size = _itemsize(layout)
    logits = layout.microbatch_size * layout.geometry.predictions * layout.logits_width
    needed = 2 * size * logits / layout.tensor / layout.loss_chunks
    copies: float = _embedding_copies(config)
    if _shards(layout) > 1:
        copies += 1.25
    if layout.loss_chunks == 1:
        copies *= 0.35
    needed += _embedding_bytes(config, layout) * (size / FLOAT32_BYTES + copies)
    return needed + 3 * _tokens(layout) * size * config.model.width


def _gradients(config: Config, layout: "Layout") -> float:
    """Those that are live when the backward pass reaches the blocks."""
    tables = _embedding_copies(config)
    if _shards(layout) > 1:
        tables += 1
    needed: float = tables * _embedding_bytes(config, layout)
    # A scan fills all layers' gradients beside their activations.
    if layout.scan and not config.lora.rank:
        copies = 1.5
        if layout.microbatches > 1:
            copies += 0.75 if len(layout.devices) > 1 else 0.45
        needed += copies * _matrix_bytes(config, layout) / _shards(layout)
    return needed


def _embedding_copies(config: Config) -> int:
    """One for its gradient if it is trained, and another if LoRA's rows are added to it."""
    if config.lora.tokens:
        return 2
    return 1 if config.trains_embeddings else 0


class _Activations(NamedTuple):
    kept: float  # by all layers, for the backward pass
    working: float  # by the one layer that the backward pass is in


def _activations_per_token(config: Config, layout: "Layout") -> _Activations:
    model, geometry = config.model, layout.geometry
    size = _itemsize(layout)
    lanes = TPU_LANES if layout.platform == "tpu" else 1
    head_width = lanes * math.ceil(model.head_width / lanes)
    stream = size * model.width
    hidden = size * FEED_FORWARD_LAYERS[model.feed_forward].hidden_units(model) / layout.tensor
    heads = size * (model.heads + model.key_heads) * head_width / layout.tensor

    # Every layer keeps its norm's input and output, and a byte of dropout's mask for each feature.
    layer = 2 * stream + (model.width if model.dropout else 0)
    # Attention keeps the queries, keys, values and their mix, and what QK-norm was given.
    attention = layer + (3 if model.qk_norm else 2) * heads
    hidden_arrays = 3 if model.activation == "swiglu" else 2
    feed_forward = layer + hidden_arrays * hidden
    widest = (hidden_arrays + 0.5) * hidden
    widest = max(widest, mask_gradient_bytes(config, layout) / _tokens(layout))
    if layout.attention in ("plain", "blocked"):  # They hold a weight for each pair of tokens.
        pairs = model.heads * geometry.stream_length / layout.tensor
        if model.similarity == "additive":  # That also holds a vector.
            pairs *= 1 + model.head_width
        attention += pairs * _bytes_a_pair(config, layout)
        if model.positions == "relative":  # That also scores each distance, which is twice as many.
            attention += heads
            widest = max(widest, 4 * FLOAT32_BYTES * pairs)
        overlap = 0.5 + 0.35 / model.attention_layers
        widest = max(widest, overlap * pairs * (FLOAT32_BYTES + size))

    block = feed_forward + attention * geometry.sides
    working = widest + 3.25 * stream
    if layout.saves_by_remat:
        return _Activations(kept=model.blocks * stream, working=working + block)
    if layout.scan:
        working += 0.75 * block
    kept = model.blocks * feed_forward + model.attention_layers * attention
    # Of a token that predicts nothing, the last block keeps only its input, key and value.
    unscored_share = 1 - geometry.predictions / geometry.stream_length
    return _Activations(kept - unscored_share * (block - layer - heads), working)


def _bytes_a_pair(config: Config, layout: "Layout") -> int:
    """Plain attention's weight in float32, a copy if it is cast or dropped, and dropout's mask."""
    size = _itemsize(layout)
    if config.model.attention_dropout_rate > 0:
        return FLOAT32_BYTES + size + 1
    return FLOAT32_BYTES + size if size < FLOAT32_BYTES else FLOAT32_BYTES


def _update(config: Config, layout: "Layout") -> float:
    """The gradients, and the copies that summing them over devices and Muon make."""
    model = config.model
    shards = _shards(layout)
    devices = len(layout.devices)
    matrices = FLOAT32_BYTES * parameter_counts(model).in_matrices
    others = FLOAT32_BYTES * count_parameters(model) - matrices
    needed = matrices / shards + 1.5 * others
    if shards > 1 and not layout.scan:  # Whole gradients wait to be scattered together.
        needed += _matrix_bytes(config, layout) / layout.tensor
    if config.optimizer.name == "muon" and devices > 1:  # Stacks are padded to a matrix a device.
        padding = devices * _itemsize(layout) * model.width * model.hidden_width
        needed += 0.5 * matrices / shards + padding / _optimizer_shards(config, layout)
    return needed


def _tokens(layout: "Layout") -> int:
    """In one device's micro-batch."""
    return layout.microbatch_size * layout.geometry.stream_length


def _matrix_bytes(config: Config, layout: "Layout") -> int:
    """Of all matrices, in the compute type."""
    return _itemsize(layout) * parameter_counts(config.model).in_matrices


def _embedding_bytes(config: Config, layout: "Layout") -> int:
    return FLOAT32_BYTES * layout.padded_ids * config.model.width


def _shards(layout: "Layout") -> int:
    """Into how many a mesh splits the parameters."""
    return layout.fsdp * layout.tensor


def _optimizer_shards(config: Config, layout: "Layout") -> int:
    if config.parallel.mode == "pmap" and config.parallel.shard_optimizer:
        return len(layout.devices)
    return _shards(layout)


def _itemsize(layout: "Layout") -> int:
    return int(layout.activation_dtype.itemsize)
