"""A step's layout: on which devices, in how many micro-batches, and with which fast paths."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import jax.numpy as jnp

from lm.config.geometry import Geometry
from lm.config.schema import Config
from lm.errors import UserError
from lm.model.kernels import choose_kernel
from lm.model.lookups import OneHotLookup
from lm.model.parameters import FLOAT32
from lm.objectives import objective_of
from lm.planning.memory import memory_needed
from lm.planning.precision import NO_REASONS, Float32Reasons, choose_precision
from lm.runtime.devices import Device

VOCABULARY_TILE = 128  # Accelerators multiply fastest in whole tiles.
MAX_LOGITS = {"cpu": 1 << 25}
MAX_LOGITS_ELSEWHERE = 1 << 28
# Prompts need no logits. Each size that a chunk may shrink to takes time to compile.
CHUNK_SIZES = {"cpu": (32, 16)}  # the fewest tokens between two, and the most sizes
CHUNK_SIZES_ELSEWHERE = (512, 4)
USABLE_MEMORY = 0.9
MAX_UNROLLED_LAYERS = 24
TOKENS_IN_UNKNOWN_MEMORY = 4096  # a micro-batch that even a small card holds


@dataclass(frozen=True)
class Layout:
    devices: Sequence[Device]  # of all hosts, host by host
    geometry: Geometry
    dtype: jnp.dtype  # of the matmuls' operands
    precision_reason: str
    activation_dtype: jnp.dtype
    fsdp: int
    tensor: int
    attention: str
    attention_reason: str
    real_ids: int  # the tokenizer's, which alone get probability
    padded_ids: int
    capacity: int | None  # bytes of memory a device
    lookup: OneHotLookup | None = None  # for a GPU that must repeat its results
    scan: bool = False
    remat: bool = False
    microbatches: int = 1
    microbatch_size: int = 1  # sequences in one device's micro-batch
    loss_chunks: int = 1
    compiled_bytes: int | None = None  # a device's memory by the compiler's count, once it is known

    @property
    def platform(self) -> str:
        return str(self.devices[0].platform)

    @property
    def rounds_operands(self) -> bool:
        """Whether only the matmuls are narrow, as `kernels/rounding.py` explains."""
        return self.dtype != self.activation_dtype

    @property
    def logits_width(self) -> int:
        return self.geometry.classes or self.padded_ids

    @property
    def microbatching(self) -> str:
        sizes = f"{self.microbatches} x {self.microbatch_size} sequences"
        return f"{sizes}, rematerialised" if self.remat else sizes

    @property
    def steps_ahead(self) -> int:
        """Queued before a result is read. On a CPU, a queue takes memory, and can deadlock."""
        return 0 if self.platform == "cpu" else 1

    @property
    def saves_by_remat(self) -> bool:
        """Outside a loop, a CPU's compiler may merge the two passes, and so keep it all."""
        return self.remat and (self.scan or self.platform != "cpu")

    @property
    def hosts(self) -> int:
        return len({device.process_index for device in self.devices})

    @property
    def data_parallel_size(self) -> int:
        """The batch's shards. Tensor-parallel devices, which split a layer, share one."""
        return len(self.devices) // self.tensor


def choose_layout(
    config: Config,
    devices: Sequence[Device],
    capacity: int | None = None,
    real_ids: int = 0,
    float32_reasons: Float32Reasons = NO_REASONS,
) -> Layout:
    """The fewest micro-batches that fit in memory; rematerialised only if one sequence does not."""
    train, device = config.train, devices[0]
    geometry = objective_of(config).geometry
    dtype, precision_reason = choose_precision(config, device, float32_reasons)
    tile = 1 if device.platform == "cpu" else VOCABULARY_TILE
    scan_pays = device.platform != "cpu" and config.model.blocks > MAX_UNROLLED_LAYERS
    rows = config.model.vocab_size or 0  # of the embedding
    base = Layout(
        devices,
        geometry,
        dtype,
        precision_reason,
        FLOAT32 if device.platform == "cpu" else dtype,
        *_mesh_sizes(config, len(devices)),
        *choose_kernel(config, geometry, device, dtype),
        real_ids=min(real_ids, rows) if real_ids and rows else real_ids or rows,
        padded_ids=_divide_up(rows, tile) * tile,
        capacity=int(train.memory_gb * 1e9) if train.memory_gb else capacity,
        lookup=OneHotLookup(dtype) if train.deterministic and device.platform == "gpu" else None,
        scan=train.scan if train.scan is not None else scan_pays,
    )
    layouts = _largest_first(config, base)
    if base.capacity or base.platform == "cpu":
        fitting = [layout for layout in layouts if fits(config, layout)]
    else:
        max_rows = max(1, TOKENS_IN_UNKNOWN_MEMORY // config.sequence_length)
        fitting = [layout for layout in layouts if layout.microbatch_size <= max_rows] or layouts
    return _least_padded(fitting) if fitting else layouts[-1]


def smaller_layout(config: Config, too_large: Layout) -> Layout | None:
    """The next to try, if the estimate is as far out for it. None if there is no smaller one."""
    counted = too_large.compiled_bytes or 1.25 * (too_large.capacity or 0)
    error = max(1, counted / memory_needed(config, too_large))
    smaller = [
        layout
        for layout in _largest_first(config, too_large)
        if (layout.remat, -layout.microbatch_size) > (too_large.remat, -too_large.microbatch_size)
        and layout.scan == too_large.scan  # The state is already on the devices in that shape.
    ]
    fitting = [layout for layout in smaller if fits(config, layout, error)]
    return _least_padded(fitting or smaller[-1:]) if smaller else None


def fits(config: Config, layout: Layout, error: float = 1) -> bool:
    needed = layout.compiled_bytes or error * memory_needed(config, layout)
    return not layout.capacity or needed <= USABLE_MEMORY * layout.capacity


def _largest_first(config: Config, base: Layout) -> list[Layout]:
    """Each way to divide a device's shard of the batch that the settings leave open."""
    train, share = config.train, _divide_up(config.batch_rows, base.data_parallel_size)
    # Either the micro-batches or their rows are few, which spares trying every count.
    few = range(1, math.isqrt(share) + 2)
    sizes = {*(_divide_up(share, count) for count in few), *few}
    counts = (
        [train.microbatches] if train.microbatches else sorted(_divide_up(share, n) for n in sizes)
    )
    remat_scans = base.platform == "cpu" and train.scan is None  # See `saves_by_remat`.
    return [
        replace(
            base,
            remat=remat,
            scan=base.scan or (remat and remat_scans),
            microbatches=_divide_up(share, rows),
            microbatch_size=rows,
            loss_chunks=_loss_chunks(config, base, rows),
            compiled_bytes=None,
        )
        for remat in ((False, True) if train.remat is None else (train.remat,))
        for rows in dict.fromkeys(_divide_up(share, count) for count in counts)
    ]


def _least_padded(fitting: Sequence[Layout]) -> Layout:
    """Slightly smaller micro-batches than the first are worth it if they need no padding."""
    first = fitting[0]
    near = [
        each
        for each in fitting
        if each.remat == first.remat and 2 * each.microbatch_size > first.microbatch_size
    ]
    return min(near, key=lambda layout: layout.microbatches * layout.microbatch_size)


def _mesh_sizes(config: Config, devices: int) -> tuple[int, int]:
    parallel, model = config.parallel, config.model
    if parallel.mode == "pmap":
        return 1, 1
    # By default, as many devices as can divide the width do. The rest are replicas.
    tensor = parallel.tensor
    fsdp = parallel.fsdp or math.gcd(max(1, devices // tensor), model.width)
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
    """The next divisor of what a device scores of a sequence, so that all chunks have one shape."""
    length = scored_length(layout)
    most = MAX_LOGITS.get(layout.platform, MAX_LOGITS_ELSEWHERE)
    wanted = config.train.loss_chunks or _divide_up(rows * length * layout.logits_width, most)
    return next((count for count in _divisors(length) if count >= wanted), length)


def chunk_sizes(layout: Layout) -> int:
    tokens = layout.microbatch_size * scored_length(layout) // layout.loss_chunks
    step, most = CHUNK_SIZES.get(layout.platform, CHUNK_SIZES_ELSEWHERE)
    return min(most, _divide_up(tokens, step)) if layout.geometry.has_prompts else 0


@cache
def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def scored_length(layout: Layout) -> int:
    """Devices that split a layer divide each sequence's tokens for the loss, if they can."""
    length, tensor = layout.geometry.predictions, layout.tensor
    return length if length % tensor else length // tensor


def _divide_up(total: int, parts: int) -> int:
    return -(-total // parts)
