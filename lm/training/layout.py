"""How a step is laid out: on which devices, in how many pieces, and with which fast paths."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp

from lm.config import Config
from lm.devices import Device, compute_dtype
from lm.errors import UserError
from lm.model.parameters import count_matrix_parameters, count_parameters
from lm.training.kernels import choose_attention

VOCABULARY_TILE = 128  # Accelerators multiply fastest in whole tiles.
MOST_LOGITS = {"cpu": 1 << 25}
MOST_LOGITS_ELSEWHERE = 1 << 28
USABLE_MEMORY = 0.9


@dataclass(frozen=True)
class Layout:
    devices: Sequence[Device]  # of all hosts, host by host
    dtype: jnp.dtype
    fsdp: int
    tensor: int
    attention: str
    attention_reason: str
    padded_ids: int
    capacity: int | None  # bytes of memory a device
    remat: bool = False
    microbatches: int = 1
    rows: int = 1  # sequences in one device's micro-batch
    loss_chunks: int = 1

    @property
    def hosts(self) -> int:
        return len({device.process_index for device in self.devices})

    @property
    def shares(self) -> int:
        """The batch is cut in this many. Devices that split a layer work on the same share."""
        return len(self.devices) // self.tensor


def choose_layout(config: Config, devices: Sequence[Device], capacity: int | None) -> Layout:
    """The fewest micro-batches that fit in memory; rematerialised only if one sequence does not."""
    train, device = config.train, devices[0]
    dtype = compute_dtype(train.precision, device)
    tile = config.parallel.tensor if device.platform == "cpu" else VOCABULARY_TILE
    base = Layout(
        devices,
        dtype,
        *_mesh_sizes(config, len(devices)),
        *choose_attention(config, device, dtype),
        padded_ids=_divide_up(config.model.vocab_size or 0, tile) * tile,
        capacity=int(train.memory_gb * 1e9) if train.memory_gb else capacity,
    )
    share = _divide_up(train.batch_size, base.shares)

    def in_pieces(microbatches: int, remat: bool) -> Layout:
        rows = _divide_up(share, microbatches)
        chunks = _loss_chunks(config, base, rows)
        count = _divide_up(share, rows)
        return replace(base, remat=remat, microbatches=count, rows=rows, loss_chunks=chunks)

    counts = [train.microbatches] if train.microbatches else range(1, share + 1)
    for remat in (False, True) if train.remat is None else (train.remat,):
        layouts = [in_pieces(count, remat) for count in counts]
        if fitting := [layout for layout in layouts if fits(config, layout)]:
            # Slightly smaller pieces are worth it where they need no padding rows.
            near = [layout for layout in fitting if 2 * layout.rows > fitting[0].rows]
            return min(near, key=lambda layout: layout.microbatches * layout.rows)
    return layouts[-1]


def fits(config: Config, layout: Layout) -> bool:
    return not layout.capacity or memory_needed(config, layout) <= USABLE_MEMORY * layout.capacity


def state_bytes(config: Config) -> tuple[int, int]:
    """Of the parameters, and of the optimizer's averages: two for Adam, one for Muon."""
    count = count_parameters(config.model)
    by_muon = count_matrix_parameters(config.model) if config.optimizer.name == "muon" else 0
    return 4 * count, 4 * (2 * count - by_muon)


def memory_needed(config: Config, layout: Layout) -> int:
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


def flops_a_token(config: Config) -> int:
    """Forward and backward: 6 for each weight in a product, and attention's two products."""
    model = config.model
    weights = count_matrix_parameters(model) + (model.vocab_size or 0) * model.width
    return 6 * weights + 12 * model.layers * model.heads * model.head_width * config.sequence_length


def _mesh_sizes(config: Config, devices: int) -> tuple[int, int]:
    parallel, model = config.parallel, config.model
    if parallel.mode == "pmap":
        return 1, 1
    fsdp, tensor = parallel.fsdp or max(1, devices // parallel.tensor), parallel.tensor
    if devices % (fsdp * tensor):
        raise UserError(
            f"parallel.fsdp ({fsdp}) times parallel.tensor ({tensor}) must divide the number of "
            f"devices, which is {devices}."
        )
    sizes = {"heads": model.heads, "kv_heads": model.key_heads, "hidden": model.hidden_width}
    for key, size in sizes.items():
        if size % tensor:
            raise UserError(f"parallel.tensor ({tensor}) must divide model.{key} ({size}).")
    if model.width % fsdp:
        raise UserError(f"parallel.fsdp ({fsdp}) must divide model.width ({model.width}).")
    return fsdp, tensor


def _loss_chunks(config: Config, layout: Layout, rows: int) -> int:
    """The next divisor of the sequence length, so that all chunks have one shape."""
    length = config.sequence_length
    most = MOST_LOGITS.get(layout.devices[0].platform, MOST_LOGITS_ELSEWHERE) * layout.tensor
    wanted = config.train.loss_chunks or _divide_up(rows * length * layout.padded_ids, most)
    return next((count for count in range(wanted, length) if length % count == 0), length)


def _divide_up(total: int, parts: int) -> int:
    return -(-total // parts)
