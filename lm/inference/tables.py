"""From sequences and their slots, on the host, to the arrays of a program's `ProgramInputs`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from lm.inference.capacity import divide_up
from lm.inference.programs import EncoderInputs, ProgramInputs
from lm.inference.replica import PAGE_SIZE
from lm.model.kernels.paged import STRIP, PageTable, SlotTable, StripTable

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
    """Each group's tokens fill a row of `shape`, end to end."""
    tokens: Any = np.zeros(shape, np.int32)
    positions: Any = np.zeros(shape, np.int32)
    slots: Any = np.full(shape, cache_size, np.int32)  # Padding writes nowhere.
    for row, parts in enumerate(groups):
        column = 0
        for part in parts:
            count = len(part.tokens)
            columns = slice(column, column + count)
            tokens[row, columns] = part.tokens
            positions[row, columns] = range(part.start, part.start + count)
            slots[row, columns] = part.slots[part.start : part.start + count]
            column += count
    return ProgramInputs(tokens.ravel(), positions.ravel(), slots.ravel(), table)


def source_inputs(sources: Sequence[SequencePart], size: int, cache_size: int) -> EncoderInputs:
    """Whole sources, end to end. Each is a segment, and so is the padding."""
    tokens, positions, slots, *_ = padded_inputs([sources], (1, size), cache_size, None)
    return EncoderInputs(tokens, positions, slots, np.cumsum(positions == 0, dtype=np.int32))  # type: ignore[arg-type]


def slot_table(
    groups: Sequence[Sequence[SequencePart]], shape: tuple[int, int], blocks: int, block_size: int
) -> SlotTable:
    """Each group has the slots that any of its sequences sees, and has each of them once."""
    by_slot = (shape[0], blocks * block_size)
    slots = np.zeros(by_slot, np.int32)
    positions = np.zeros(by_slot, np.int32)
    readers = np.zeros(by_slot, np.uint32)
    sequences: Any = np.zeros(shape, np.uint32)
    longest = 0
    for row, parts in enumerate(groups):
        bits = 1 << np.arange(len(parts), dtype=np.uint32)
        lengths = [len(part.slots) for part in parts]
        seen = np.concatenate([part.slots for part in parts])
        distinct, first, inverse = np.unique(seen, return_index=True, return_inverse=True)
        count = len(distinct)
        slots[row, :count] = distinct
        positions[row, :count] = np.concatenate([np.arange(length) for length in lengths])[first]
        readers[row, :count] = np.bincount(inverse, weights=np.repeat(bits, lengths))
        owners = np.repeat(bits, [len(part.tokens) for part in parts])
        sequences[row, : len(owners)] = owners
        longest = max(longest, count)

    def in_blocks(array: np.ndarray) -> Any:
        return np.ascontiguousarray(array.reshape(-1, blocks, block_size).swapaxes(0, 1))

    used: Any = np.int32(divide_up(longest, block_size))
    return SlotTable(in_blocks(slots), in_blocks(positions), in_blocks(readers), sequences, used)


def page_table(parts: Sequence[SequencePart], cache_size: int) -> PageTable:
    """Each sequence must fill pages of its own, in order."""
    readers: Any = np.zeros(cache_size // PAGE_SIZE, np.int32)
    positions: Any = np.full_like(readers, NEVER)
    for row, part in enumerate(parts):
        pages = part.slots[::PAGE_SIZE] // PAGE_SIZE
        readers[pages] = row
        positions[pages] = np.arange(len(pages)) * PAGE_SIZE
    return PageTable(readers, positions)


def strip_table(parts: Sequence[SequencePart], cache_size: int, at_once: int) -> StripTable:
    """Each sequence must fill pages of its own, in order. A block has `at_once` strips."""
    firsts = [part.slots[::STRIP] for part in parts]
    counts = list(map(len, firsts))
    used = sum(counts)
    shape = divide_up(cache_size // STRIP, at_once), at_once
    slots: Any = np.zeros(shape, np.int32)
    readers: Any = np.zeros(shape, np.int32)
    positions: Any = np.full(shape, NEVER, np.int32)
    slots.flat[:used] = np.concatenate(firsts)
    readers.flat[:used] = np.repeat(np.arange(len(parts)), counts)
    positions.flat[:used] = np.concatenate([np.arange(count) * STRIP for count in counts])
    blocks: Any = np.int32(divide_up(used, at_once))
    return StripTable(slots, readers, positions, blocks)
