"""From sequences and their slots, on the host, to the arrays of a program's `ProgramInputs`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from lm.inference.programs import EncoderInputs, ProgramInputs
from lm.inference.replica import PAGE_SIZE
from lm.model.kernels.paged import PageTable, SlotTable

Slots = Int[np.ndarray, " tokens"]
GROUP_SEQUENCES = 32  # Each has one bit of a table's entries.
NEVER = 2**30  # a position that no query reaches


class SequencePart(NamedTuple):
    """Some tokens of one sequence that are to be run."""

    tokens: Sequence[int]
    start: int  # the first one's position
    slots: Slots  # by position, of all that they and any further steps will see
    source: Slots = np.arange(0)  # with an encoder: those of its source's keys and values


def padded_inputs(
    groups: Sequence[Sequence[SequencePart]], shape: tuple[int, int], cache_size: int, table: Any
) -> ProgramInputs:
    arrays = np.zeros((3, *shape), np.int32)
    arrays[2] = cache_size  # Padding writes nowhere.
    for row, spans in enumerate(groups):
        column = 0
        for tokens, start, slots, _ in spans:
            end = start + len(tokens)
            arrays[:, row, column : column + len(tokens)] = (
                tokens,
                range(start, end),
                slots[start:end],
            )
            column += len(tokens)
    flat: Any = arrays.reshape(3, -1)
    return ProgramInputs(flat[0], flat[1], flat[2], table)


def source_inputs(sources: Sequence[SequencePart], size: int, cache_size: int) -> EncoderInputs:
    """Whole sources, end to end. Each is a segment, and so is the padding."""
    tokens, positions, slots, *_ = padded_inputs([sources], (1, size), cache_size, None)
    return EncoderInputs(tokens, positions, slots, np.cumsum(positions == 0, dtype=np.int32))  # type: ignore[arg-type]


def slot_table(
    groups: Sequence[Sequence[SequencePart]], shape: tuple[int, int], blocks: int, block_size: int
) -> SlotTable:
    columns = np.zeros((3, shape[0], blocks * block_size), np.int32)
    sequences, longest = np.zeros(shape, np.uint32), 0
    for row, spans in enumerate(groups):
        paths, bits = [span.slots for span in spans], 1 << np.arange(len(spans), dtype=np.uint32)
        slots, first, each = np.unique(np.concatenate(paths), True, True)
        positions = np.concatenate([np.arange(len(path)) for path in paths])[first]
        readers = np.bincount(each, np.repeat(bits, list(map(len, paths)))).astype(np.uint32)
        columns[:, row, : len(slots)] = slots, positions, readers.view(np.int32)
        owners = np.repeat(bits, [len(span.tokens) for span in spans])
        sequences[row, : len(owners)] = owners
        longest = max(longest, len(slots))
    parts: Any = np.ascontiguousarray(columns.reshape(3, -1, blocks, block_size).swapaxes(1, 2))
    used: Any = np.int32(-(-longest // block_size))
    return SlotTable(parts[0], parts[1], parts[2].view(np.uint32), sequences, used)  # type: ignore[arg-type]


def page_table(spans: Sequence[SequencePart], cache_size: int) -> PageTable:
    """Each sequence must fill pages of its own, in order."""
    table: Any = np.zeros((2, cache_size // PAGE_SIZE), np.int32)
    table[1] = NEVER
    for row, span in enumerate(spans):
        pages = span.slots[::PAGE_SIZE] // PAGE_SIZE
        table[0, pages], table[1, pages] = row, np.arange(len(pages)) * PAGE_SIZE
    return PageTable(*table)
