"""Compiles prefill and decoding for a device that is not attached. test_inference.py runs this."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lm.config.model import ModelConfig
from lm.inference import capacity, programs, tables
from lm.inference.narrowing import narrowed
from lm.inference.replica import PAGE_SIZE, fused, split_weights
from lm.model.cache import KVCache
from lm.model.parameters import assemble, parameter_shapes
from lm.runtime.hardware import find_hardware
from lm.training.compilation.topology import abstract_devices

SLOTS, ROWS = 1 << 18, 64


def main(hardware, model, precision):
    hardware = find_hardware(hardware)
    sharding = NamedSharding(Mesh(abstract_devices(hardware), "device"), PartitionSpec())
    config = ModelConfig.model_validate_json(model)
    shapes, dtype = capacity.shapes_for(hardware.platform, config), jax.numpy.dtype("bfloat16")
    arrays = {n: jax.ShapeDtypeStruct(s, np.float32) for n, s in parameter_shapes(config).items()}
    decoder = jax.eval_shape(
        lambda arrays: narrowed(assemble(config, arrays, dtype), precision == "int8"), arrays
    )
    weights = split_weights(decoder, config.vocab_size, hardware.platform)
    pages = (SLOTS // PAGE_SIZE, config.key_heads, PAGE_SIZE, config.head_width)
    caches = [KVCache(*[jax.ShapeDtypeStruct(pages, dtype)] * 2)] * config.layers
    spans = [tables.SequencePart([0], 0, np.arange(1))]

    def gathering(shape):
        table = tables.slot_table([spans], shape, 16, shapes.block_size)
        inputs = tables.padded_inputs([spans], shape, SLOTS, table)
        return inputs._replace(source_table=table if config.encoder_layers else None)

    in_place = tables.padded_inputs([spans], (1, ROWS), SLOTS, tables.page_table(spans, SLOTS))
    answers = {}
    first = {"decode": (programs.decode, in_place)}
    strips = tables.strip_table(spans, SLOTS, shapes.strips_a_row * ROWS)
    first["decode in a server"] = (programs.decode, in_place._replace(table=strips))
    if config.encoder_layers:
        first = {"encode": (programs.encode, tables.source_inputs(spans, 2048, SLOTS))}
    for name, (program, *arguments) in {
        **first,
        "prefill": (programs.prefill, gathering(shapes.chunks[-1])),
        "decode with shared prefixes": (programs.decode, gathering((4, ROWS // 4))),
    }.items():
        abstract = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
            (weights, caches, *arguments),
        )
        compiled = fused(program).lower(*abstract).compile()
        memory = compiled.memory_analysis()
        answers[name] = {
            "arguments": memory.argument_size_in_bytes,
            "aliased": memory.alias_size_in_bytes,
            "temporary": memory.temp_size_in_bytes,
            "hlo": compiled.as_text(),
        }
    Path("answer.json").write_text(json.dumps({"pages": pages, "programs": answers}))


if __name__ == "__main__":
    main(*sys.argv[1:])
