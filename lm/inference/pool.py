"""One KV cache on a device, and the host's account of which sequence has which slots."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from lm.inference import capacity, programs, tables
from lm.inference.capacity import GROUP_ROWS, Capacity, common_prefix, divide_up
from lm.inference.programs import ProgramInputs
from lm.inference.replica import PAGE_SIZE, Replica
from lm.inference.tables import GROUP_SEQUENCES, SequencePart, Slots
from lm.model.cache import KVCache
from lm.model.kernels.paged import SlotTable

T = TypeVar("T")
SMALLEST_TABLE = 16_384  # slots
SMALLEST_ENCODING = 64  # tokens
MOSTLY_FULL = 0.6  # A larger chunk of prefill is taken only if this share of it would be used.


@dataclass
class KeptCache:
    """What one turn of a conversation leaves for the next: its tokens, from the first slot on."""

    tokens: list[int] = field(default_factory=list)
    layers: list[KVCache] = field(default_factory=list)

    def take(self) -> "KeptCache":
        """Leaves this empty, so that a turn that is interrupted leaves nothing half written."""
        taken = KeptCache(self.tokens, self.layers)
        self.tokens, self.layers = [], []
        return taken


class Pool:
    def __init__(self, replica: Replica, plan: Capacity, kept: KeptCache | None = None):
        self.replica = replica
        self.plan = plan
        self.layers = replica.new_caches(plan.slots, kept.layers if kept else [])
        self._shapes = capacity.shapes_for(replica.device.platform, replica.config)
        self._users = np.zeros(plan.slots, np.int32)  # A shared slot has several.
        self._last_tokens: Sequence[int] = kept.tokens if kept else ()
        self._last_slots: Slots = np.arange(0)
        self._waiting: deque[SequencePart] = deque()  # for `prefill`
        self._sources: deque[SequencePart] = deque()  # which are encoded before that

    def place(self, tokens: Sequence[int], length: int, source: Sequence[int] = ()) -> Slots | None:
        """Reserves `length` slots, the first of them for `tokens`, or gives None if it is full.

        What `tokens` has in common with the last ones placed is not run or stored again. With a
        `source`, which takes the last slots, each token depends on that, so nothing is in common.
        """
        known = 0 if source else common_prefix(self._last_tokens, tokens)
        if self.plan.shares:
            self.release(self._last_slots[known:])
            self._last_tokens, self._last_slots = tokens[:known], self._last_slots[:known]
            slots = np.append(self._last_slots, np.flatnonzero(self._users == 0)[: length - known])
        else:
            pages = np.flatnonzero(self._users[::PAGE_SIZE] == 0)[: divide_up(length, PAGE_SIZE)]
            slots = (pages[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()[:length]
        if len(slots) < length:
            return None

        self._users[slots] += 1
        self._last_tokens = tokens if self.plan.shares else ()
        if self.plan.shares:  # These stay, even if their sequence ends before the next comes.
            self._users[slots[known : len(tokens)]] += 1
            self._last_slots = slots[: len(tokens)]
        for_source = slots[length - len(source) :]
        if source:
            self._sources.append(SequencePart(source, 0, for_source))
        if known < len(tokens):
            self._waiting.append(
                SequencePart(tokens[known:], known, slots[: len(tokens)], for_source)
            )
        return slots

    def release(self, slots: Slots) -> None:
        self._users[slots] -= 1

    def clear(self) -> None:
        self._users[:] = 0
        self._last_tokens, self._last_slots = (), np.arange(0)

    def prefill(
        self, program: Callable[..., tuple[list[KVCache], T]], wanted: Slots | None = None
    ) -> Iterator[tuple[Slots, T]]:
        """Runs what has been placed, a chunk at a time. Yields each one's slots and result.

        A chunk with none of the `wanted` slots only fills the cache, which spares most of the last
        block. An accelerator would have to compile the whole stack again for that.
        """
        self._encode()
        while self._waiting:
            count = sum(len(part.tokens) for part in self._waiting)
            chunks = self._shapes.chunks
            mostly_full = [shape for shape in chunks if count >= MOSTLY_FULL * math.prod(shape)]
            shape = mostly_full[-1] if mostly_full else chunks[0]
            groups = [group for _ in range(shape[0]) if (group := self._take(shape[1]))]
            inputs = self._gathering(groups, shape)
            slots, placed = np.asarray(inputs.slots), self.replica.put(inputs)
            if wanted is None or self.replica.fuses or np.isin(slots, wanted).any():
                yield slots, self.replica.run(program, self.layers, placed)
            else:
                self.replica.run(programs.prefill, self.layers, placed)

    def step_inputs(self, parts: Sequence[SequencePart]) -> ProgramInputs:
        """For one token of each sequence, padded to a width that is likely to be compiled."""
        width = capacity.step_width(len(parts), self.plan)
        size = self.plan.slots
        if self.plan.is_open and not self.plan.shares:
            strips = tables.strip_table(parts, size, self._shapes.strips_a_row * width)
            return tables.padded_inputs([parts], (1, width), size, strips)
        group = min(width, GROUP_ROWS)
        groups = [parts[n : n + group] for n in range(0, len(parts), group)]
        longest = max(sum(len(part.slots) for part in each) for each in groups)
        gathered = width // group * (longest + self._shapes.block_size)
        cost = capacity.GATHER_COST + capacity.QUERY_COST * group
        if self.plan.shares or len(parts[0].source) > 0 or gathered * cost < size:
            return self._gathering(groups, (width // group, group))
        return tables.padded_inputs([parts], (1, width), size, tables.page_table(parts, size))

    def _encode(self) -> None:
        """A source's tokens all see one another, so it is never cut between two chunks."""
        while self._sources:
            chunk: list[SequencePart] = []
            count = 0
            while self._sources:
                size = len(self._sources[0].tokens)
                if chunk and count + size > math.prod(self._shapes.chunks[-1]):
                    break
                chunk.append(self._sources.popleft())
                count += size
            size = capacity.bucket(count, SMALLEST_ENCODING)
            sources = tables.source_inputs(chunk, size, self.plan.slots)
            self.replica.run(programs.encode, self.layers, self.replica.put(sources))

    def _take(self, room: int) -> list[SequencePart]:
        group: list[SequencePart] = []
        while self._waiting and room and len(group) < GROUP_SEQUENCES:
            tokens, start, slots, source = self._waiting.popleft()
            if len(tokens) > room:
                self._waiting.appendleft(SequencePart(tokens[room:], start + room, slots, source))
            group.append(SequencePart(tokens[:room], start, slots[: start + room], source))
            room -= len(group[-1].tokens)
        return group

    def _gathering(
        self, groups: Sequence[Sequence[SequencePart]], shape: tuple[int, int]
    ) -> ProgramInputs:
        context = self.replica.config.context
        most_seen = max(GROUP_ROWS * context, context + self._shapes.chunks[-1][1])
        table = self._slot_table(groups, shape, most_seen)
        inputs = tables.padded_inputs(groups, shape, self.plan.slots, table)
        if len(groups[0][0].source) == 0:  # Either all sequences have a source, or none has.
            return inputs
        sources = [[part._replace(slots=part.source) for part in group] for group in groups]
        return inputs._replace(
            source_table=self._slot_table(sources, shape, GROUP_SEQUENCES * context)
        )

    def _slot_table(
        self, groups: Sequence[Sequence[SequencePart]], shape: tuple[int, int], most_seen: int
    ) -> SlotTable:
        # A table is sent with each call, so a long context must not make it large by itself.
        seen = max(sum(len(part.slots) for part in group) for group in groups)
        most_seen = min(most_seen, self.plan.slots, capacity.bucket(seen, SMALLEST_TABLE))
        block_size = min(self.plan.slots, self._shapes.block_size)
        return tables.slot_table(groups, shape, divide_up(most_seen, block_size), block_size)
