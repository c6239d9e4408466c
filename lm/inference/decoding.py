"""Generating: one prefill, then a token a step for every sequence that has not finished.

Sequences that share a prefix are lanes of one row of the KV cache. Each lane has its own list of
visible slots, which is its attention mask, so the prefix is stored and read once for them all.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lm.inference.packing import Row, as_arrays, batches, bucket, pack
from lm.inference.replica import Prediction, Replica
from lm.inference.requests import FinishReason, Generation, GenerationRequest
from lm.inference.sampling import draw, penalised
from lm.inference.text import TextStream
from lm.tokenizer.core import Tokenizer

MOST_LANES = 32
LONGEST_SHARED_ROW = 1536  # Beyond this, attention costs more than sharing saves.
STEPS_AHEAD = 32  # The cache grows as it fills, so a short text never pays for the whole context.
MOST_ROOM = 256  # Every lane attends over the empty slots too, and most lanes end early.


class Draft:
    """One request's progress, on the host."""

    def __init__(self, index: int, request: GenerationRequest, tokenizer: Tokenizer, context: int):
        self.index, self.request = index, request
        self.window = list(request.prompt)  # what the model gets to see
        self.tokens: list[int] = []
        self.pieces: list[str] = []
        self.logprobs: list[float] = []  # of end-of-text too, if it was drawn
        self.finish_reason: FinishReason | None = None
        self.random = np.random.default_rng(request.seed)
        self._tokenizer, self._context = tokenizer, context
        self._text = TextStream(request.stop)

    @property
    def remaining(self) -> int:
        return self.request.max_tokens - len(self.tokens)

    @property
    def can_go_on(self) -> bool:
        return self.finish_reason is None and len(self.window) <= self._context

    def slide(self) -> None:
        """Keeping half of a full context, not all, means one prefill for each half a context."""
        if len(self.window) > self._context:
            self.window = self.window[-(self._context // 2) :]

    def accept(self, token: int, logprob: float) -> None:
        self.logprobs.append(logprob)
        if token == self._tokenizer.end_of_text:
            self.finish_reason, data = "end_of_text", b""
        else:
            self.tokens.append(token)
            self.window.append(token)
            self.finish_reason = None if self.remaining else "length"
            data = self._tokenizer.tokens[token]
        self.pieces.append(self._text.push(data, final=self.finish_reason is not None))
        if self._text.stopped:
            self.finish_reason = "stop"

    def result(self) -> Generation:
        assert self.finish_reason is not None
        text, each = "".join(self.pieces), self.logprobs[: len(self.tokens)]
        return Generation(text, self.tokens, sum(self.logprobs), self.finish_reason, each)


@dataclass
class _Lane:
    draft: Draft
    row: int
    slots: list[int]


def plan(drafts: Sequence[Draft], most_sequences: int, most_tokens: int) -> list[list[Row[Draft]]]:
    """Groups drafts into the batches that `decode` takes."""

    def joins(row: Row[Draft], draft: Draft, shared: int, new: int) -> bool:
        # Each lane attends over its whole row, so only a prefix that outweighs the rest is shared.
        worthwhile = shared >= new + min(draft.remaining, 256)
        has_room = len(row.items) < min(MOST_LANES, most_sequences)
        return worthwhile and has_room and len(row) + new <= max(LONGEST_SHARED_ROW, 2 * shared)

    for draft in drafts:
        draft.slide()
    rows = pack([(draft, tuple(draft.window)) for draft in drafts], joins)
    return list(batches(rows, most_sequences, most_tokens))


def decode(replica: Replica, rows: Sequence[Row[Draft]]) -> Iterator[Draft]:
    """Yields a draft each time it gains a token, until all have finished or filled the context."""
    arrays = as_arrays(rows)
    x, caches = replica.prefill(arrays)
    lanes = [
        _Lane(draft, n, list(path))
        for n, row in enumerate(rows)
        for draft, path in zip(row.items, row.paths, strict=True)
    ]
    _, batch, capacity = arrays.shape
    filled = capacity
    newest = [lane.row * capacity + lane.slots[-1] for lane in lanes]

    while True:
        yield from _advance(lanes, replica.predict(x, newest))
        lanes = [lane for lane in lanes if lane.draft.can_go_on]
        if not lanes:
            return

        # Finished lanes cost nothing from here on: the step narrows, and the cache sheds rows.
        by_row: dict[int, list[_Lane]] = {}
        for lane in lanes:
            by_row.setdefault(lane.row, []).append(lane)
        width = bucket(max(map(len, by_row.values())))
        if filled + width > capacity or bucket(len(by_row)) < batch:
            steps = min(STEPS_AHEAD, max(lane.draft.remaining for lane in lanes))
            kept_rows, kept_slots, filled = _compact(by_row, room=min(width * steps, MOST_ROOM))
            replica.rearrange(caches, kept_rows, kept_slots, filled)
            batch, capacity = kept_slots.shape

        tokens, positions = np.zeros((2, batch, width), np.int32)
        mask = np.zeros((batch, width, capacity), bool)
        lanes, newest = [], []
        for neighbours in by_row.values():
            for column, lane in enumerate(neighbours):
                lane.slots.append(filled + column)
                tokens[lane.row, column] = lane.draft.window[-1]
                positions[lane.row, column] = len(lane.slots) - 1
                mask[lane.row, column, lane.slots] = True
                lanes.append(lane)
                newest.append(lane.row * width + column)
        x, caches = replica.decode(tokens, positions, mask, caches)
        filled += width


def _advance(lanes: Sequence[_Lane], prediction: Prediction) -> Iterator[Draft]:
    best, best_logprob = np.asarray(prediction.best), np.asarray(prediction.best_logprob)
    for n, lane in enumerate(lanes):
        draft, sampling = lane.draft, lane.draft.request.sampling
        if sampling.temperature == 0 and sampling.repetition_penalty == 1:
            draft.accept(int(best[n]), float(best_logprob[n]))
        else:
            logprobs = np.asarray(prediction.logprobs)[n]  # JAX copies it to the host only once
            logits = logprobs
            if sampling.repetition_penalty != 1:  # It depends on the logits' own signs.
                logits = logprobs + (np.asarray(prediction.best_logit)[n] - best_logprob[n])
                logits = penalised(logits, draft.window, sampling.repetition_penalty)
            token = draw(logits, sampling, draft.random)
            draft.accept(token, float(logprobs[token]))
        yield draft


def _compact(by_row: dict[int, list[_Lane]], room: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Plans a cache of only what these lanes see, plus `room`, and renumbers the lanes to match.

    Returns the old row of each new row, the old slot of each new slot, and the slots in use.
    """
    seen = [np.unique(np.concatenate([lane.slots for lane in row])) for row in by_row.values()]
    filled = max(map(len, seen))
    rows = np.zeros(bucket(len(seen), per_doubling=2), np.int32)
    slots = np.zeros((len(rows), bucket(filled + room, smallest=128, per_doubling=2)), np.int32)
    for new_row, (old_row, lanes) in enumerate(by_row.items()):
        rows[new_row] = old_row
        slots[new_row, : len(seen[new_row])] = seen[new_row]
        for lane in lanes:
            lane.row, lane.slots = new_row, np.searchsorted(seen[new_row], lane.slots).tolist()
    return rows, slots, filled
