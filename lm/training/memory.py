"""An estimate of a device's memory, for choosing micro-batches before anything is compiled.

Buffers are reused within a step, so the peak is the state plus the largest of a few moments. The
terms are the buffers that are live at those moments in programs that XLA compiled for an H100.
"""

from typing import TYPE_CHECKING

from lm.config import Config
from lm.model.parameters import count_matrix_parameters, count_parameters

if TYPE_CHECKING:
    from lm.training.layout import Layout

C = dict(margin=1.1, ends=3, wh=2, ww=4, rk=2, rh=2, rw=5, sk=0.5, sw=1, g=1, gt=1.5, gm=1.0, gmu=0.5, gmt=1.5, gs=1.0, mw=1.0, gw=0.0,
  ag=0.5, at=1.0, gz=0.0, mg=1.0, pl=1.0, gmu1=0.0, rk1=1.0, zs=0.0, sg=1.0)


def state_bytes(config: Config) -> tuple[int, int]:
    """Of the parameters, and of the optimizer's averages: two for Adam, one for Muon."""
    count = count_parameters(config.model)
    by_muon = count_matrix_parameters(config.model) if config.optimizer.name == "muon" else 0
    return 4 * count, 4 * (2 * count - by_muon)


def memory_needed(config, layout):
    return int(max(phases(config, layout)))


def phases(config, layout):
    model, length, size = config.model, config.sequence_length, layout.dtype.itemsize
    parameters, optimizer = state_bytes(config)
    n = len(layout.devices)
    pieces, tensor = layout.fsdp * layout.tensor, layout.tensor
    mesh = config.parallel.mode == "mesh" and n > 1
    zero = config.parallel.mode == "pmap" and config.parallel.shard_optimizer and n > 1
    tokens = layout.rows * length
    held = parameters / pieces + optimizer / (n if zero else pieces) + 9 * tokens * layout.microbatches
    B = 4 * count_matrix_parameters(model); tables = parameters - B
    VW = 4 * layout.padded_ids * model.width
    W, H = size * model.width, size * model.hidden_width / tensor
    A = size * (model.heads + model.key_heads) * model.head_width / tensor
    gated = model.activation == "swiglu"
    pairs = model.heads * length / tensor * (layout.attention == "plain")
    scores = pairs * (4 + size * (size < 4 or model.dropout > 0) + (model.dropout > 0))
    block = 4 * W + (2 + model.qk_norm) * A + (2 + gated) * H + scores + 2 * model.width * (model.dropout > 0)
    kept = tokens * (model.layers * W if layout.remat else model.layers * block)
    working = tokens * (max((C["wh"] + gated) * H, C["pl"] * pairs * (4 + size)) + C["ww"] * W + (C["rk1"] * block if layout.remat else C["sk"] * block * layout.scan))
    accum = (layout.microbatches > 1) * parameters / pieces
    half = B * size / 4
    weights = half / pieces * (size < 4) + (C["mw"] * half / tensor if mesh and not layout.scan and not layout.remat else 0)
    weights += C["sw"] * mesh * half / tensor / model.layers
    logits = 2 * size * tokens / tensor / layout.loss_chunks * layout.padded_ids
    loss = accum + weights + kept + C["ends"] * tokens * W + logits + VW * (1 + size / 4)
    back = accum + weights + kept + working + VW + layout.scan * C["sg"] * half / pieces
    muon = config.optimizer.name == "muon"
    if mesh:
        end = C["gm"] * B / pieces + (0 if layout.scan else C["mg"] * half / tensor) + C["gmt"] * tables + C["zs"] * VW
    elif zero:
        end = (C["gs"] if layout.scan else C["gz"] + 1) * B + C["gt"] * tables
    elif n > 1:
        end = C["g"] * B + C["at"] * tables
    else:
        end = C["g1"] * B + C["t1"] * tables
    end += muon * (C["gmu"] if n > 1 else C["gmu1"]) * B / pieces + accum * C["ac"] + C["gw"] * working
    end += (muon and n > 1) * C["pad"] * n * size * model.width * model.hidden_width / (n if zero else pieces)
    return [held + C["margin"] * x for x in (loss, back, end)] 
C.update(g1=1.0,t1=1.5,ac=0.7,pad=1.0)
