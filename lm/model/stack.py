"""Running the blocks for training: in a scan, and for no more tokens than the loss needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lm.model.decoder import Block
from lm.model.side_inputs import Attended, Collected, Hidden, SideInputs

# The places in each sequence whose results are wanted. None means all.
OutputPositions = Int[Array, "batch chosen"] | None
RunBlock = Callable[[Block, Hidden, SideInputs, OutputPositions], tuple[Hidden, list[Collected]]]


def run_block(
    block: Block, x: Hidden, side: SideInputs, output_positions: OutputPositions
) -> tuple[Hidden, list[Collected]]:
    """One block as a pure function, which JAX can compile, scan over or rematerialise."""
    if output_positions is not None:
        x, side = _only_at(output_positions, block, x, side)
    collected: list[Collected] = []
    return block(x, replace(side, collect=collected.append)), collected


@dataclass
class StackRunner:
    """It stands in for `decoder.run_blocks`, and keeps what the layers return beside x."""

    run_block: RunBlock = run_block
    # One block then holds all layers' weights (see `stacking.py`), and runs in a loop.
    scan: bool = False
    output_positions: OutputPositions = None
    # Those that come from a scan have a first axis for its layers.
    collected: list[Collected] = field(default_factory=list)

    def __call__(self, blocks: Sequence[Block], x: Hidden, side: SideInputs) -> Hidden:
        def layer(
            x: Hidden, numbered: tuple[int | Array, Block], output_positions: OutputPositions = None
        ) -> tuple[Hidden, list[Collected]]:
            depth, block = numbered
            return self.run_block(block, x, side.at_depth(depth), output_positions)

        def keep(x: Hidden, collected: list[Collected]) -> Hidden:
            self.collected.extend(collected)
            return x

        if self.scan:
            [block] = blocks
            layers = 1 + jnp.arange(len(block.attention_norm.scale)), block
            if self.output_positions is None:
                return keep(*jax.lax.scan(layer, x, layers))
            x = keep(*jax.lax.scan(layer, x, jax.tree.map(lambda each: each[:-1], layers)))
            last = jax.tree.map(lambda each: each[-1], layers)
        else:
            *earlier, last = enumerate(blocks, start=1)
            for numbered in earlier:
                x = keep(*layer(x, numbered))
        # Only the last block can leave tokens out, since each block needs all the keys before it.
        return keep(*layer(x, last, self.output_positions))


def _only_at(
    places: Int[Array, "batch chosen"], block: Block, x: Hidden, side: SideInputs
) -> tuple[Hidden, SideInputs]:
    """A stream of only the chosen tokens, which attend to all the tokens as they would have."""

    def chosen(values: Int[Array, "#batch time"]) -> Int[Array, "batch chosen"]:
        return jnp.take_along_axis(values, places, axis=1)

    def pick(stream: Hidden) -> Float[Array, "batch*chosen width"]:
        sequences = stream.reshape(len(places), -1, stream.shape[1])
        if side.lookup:
            return jax.vmap(side.lookup)(sequences, places).reshape(places.size, -1)
        return jnp.take_along_axis(sequences, places[..., None], axis=1).reshape(places.size, -1)

    norm_first = block.attention.config.norm_position == "pre"
    states = block.attention_norm(x) if norm_first else x
    # The copy is free. It sets the order in which the gradients of x are summed, and so how they
    # round: as with dropout's numbers, a run resumes exactly only while that stays the same.
    attended = Attended(jnp.copy(states), side.positions, side.token_types)
    attending = pick(states)
    return pick(x), replace(
        side,
        positions=chosen(side.positions),
        mask=side.mask.of_queries(places, side.positions.shape[1]),
        token_types=None if side.token_types is None else chosen(side.token_types),
        attended=attended,
        attending=attending,
    )
