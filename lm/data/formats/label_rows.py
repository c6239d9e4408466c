"""A classifier's rows. Each has the same number of texts, so a batch has exactly its size.

Padding each text to the longest would waste most of a step. So long texts share a row with short
ones, until all rows are about equally long.
"""

import heapq
import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from jaxtyping import Int

from lm.config.schema import Config
from lm.data.datasets import DatasetRow
from lm.data.formats.classes import Classes, are_same_classes, listed
from lm.data.packing import Rows
from lm.data.shuffling import mix
from lm.data.store.manifest import Store
from lm.data.store.tokens import Tokens
from lm.errors import Caution, UserError
from lm.tokenizer.framing import frame_for

Sizes = Int[np.ndarray, " records"]
MOST_IN_A_ROW = 64
ROW_TILE = 8  # Rows are a multiple of this long.


class LabelledRows(Rows):
    def __init__(self, tokens: Tokens, marks: Tokens, store: Store, config: Config, name: str = ""):
        super().__init__(tokens, marks)
        self.fingerprint = name
        self._config = config
        self._classes = class_numbers(store.labels, config.model.labels)
        self._frame = frame_for(config.model.family, store.tokenizer)
        self._is_pair = has_pairs_of_texts(store)
        self.limit = min(config.longest_input, config.sequence_length)
        whole = self.counts - 2 + self._frame.size(self._is_pair)  # less the start and the label
        self.sizes = whole.clip(1, self.limit)
        self.cut = int((whole > self.limit).sum())

    def __getitem__(self, index: int) -> DatasetRow:
        records = self.records_in(index)
        texts, labels = zip(*(record.labelled(self._is_pair) for record in records), strict=True)
        framed = [self._frame.around(each, self.limit) for each in texts]
        return {
            "tokens": np.concatenate([each.ids for each in framed]),
            "token_types": np.concatenate([each.token_types for each in framed]),
            "sizes": np.array([len(each.ids) for each in framed]),
            "read_at": np.array([each.read_at for each in framed]),
            "labels": np.array([self._classes[n] for n in labels]),
        }

    def label_counts(self) -> Counter[str]:
        counts = np.bincount(np.array(self._classes)[self.last_tokens()])
        return Counter(dict(zip(self._config.model.labels, counts.tolist(), strict=False)))

    @cached_property
    def _rows(self) -> tuple[Int[np.ndarray, " records"], Int[np.ndarray, " rows"]]:
        """A validation set's texts may be longer, and then need more rows, with fewer in each."""
        sizes = self.sizes
        length = self._config.sequence_length
        each = self._config.train.row_examples or 1
        count = max(math.ceil(len(sizes) / each), math.ceil(sizes.sum() / length))
        rows = deal(sizes, count, each)
        while np.bincount(rows, sizes).max(initial=0) > length:
            count += 1 + count // 50  # 2% more at a time
            rows = deal(sizes, count, each)
        return np.argsort(rows, kind="stable"), np.cumsum([0, *np.bincount(rows)])


def has_pairs_of_texts(store: Store) -> bool:
    return store.template is not None and len(store.template.texts) > 1


def deal(sizes: Sizes, count: int, each: int) -> Int[np.ndarray, " records"]:
    """Each one's row, of `count`. The longest go first, each into the emptiest that has a place."""
    rows = np.zeros(len(sizes), np.int64)
    open_rows = [(0, row, 0) for row in range(count)]  # each one's tokens, its number and its texts
    ties = mix(np.arange(len(sizes), dtype=np.uint64))  # Neighbours in a file are parted.
    for n in np.lexsort((ties, -sizes)).tolist():
        load, row, held = heapq.heappop(open_rows)
        rows[n] = row
        if held + 1 < each:
            heapq.heappush(open_rows, (load + int(sizes[n]), row, held + 1))
    return rows


def class_numbers(labels: Sequence[str], names: Sequence[str]) -> list[int]:
    """Where each of a store's `labels` stands among a model's."""
    found = list(map(Classes(names).find, labels))
    if None in found:
        raise UserError(
            f"The table has the label {labels[found.index(None)]!r:.60}, and this run's "
            f"model.labels are {listed(names)}. For other labels, start a new run with another "
            "--out, and with --init if you like."
        )
    return list(map(names.index, found))


def with_labels(config: Config, store: Store, known: Sequence[str] = ()) -> Config:
    """A new classifier's labels, and the shape of its rows, come from its examples.

    `known` are the labels of the model that it starts from, whose head is kept if they are alike.
    """
    own = known if are_same_classes(store.labels, known) else in_order(store.labels)
    config = config.changed({"model.labels": config.model.labels or own})
    train = config.train
    sizes = LabelledRows(store.train, store.train_marks, store, config).sizes
    held_out = LabelledRows(store.validation, store.validation_marks, store, config).sizes
    longest = int(max(sizes.max(initial=1), held_out.max(initial=1)))

    def tiled(length: float) -> int:
        return ROW_TILE * math.ceil(max(length, longest) / ROW_TILE)

    def cost(each: int) -> float:
        """Of an example. Attention's share of the work grows with the row."""
        length = tiled(each * sizes.sum() / max(1, len(sizes)))
        return length / each * (1 + length / (2 * config.model.width))

    choices = (n for n in range(1, MOST_IN_A_ROW + 1) if train.batch_size % n == 0)
    each = train.row_examples or min(choices, key=cost)
    if train.batch_size % each:
        raise UserError(f"train.batch_size must be a multiple of train.row_examples, {each}.")
    length = train.row_length
    if length is None:
        rows = deal(sizes, math.ceil(len(sizes) / each), each)
        length = tiled(np.bincount(rows, sizes).max(initial=0))
    return config.changed({"train.row_examples": each, "train.row_length": length})


def cut_warning(cut: int, total: int, limit: int, why: str) -> str:
    return Caution(
        f"long texts are cut to {limit:,} tokens, {why}. That cuts {cut:,} of {total:,}."
    )


def in_order(labels: Sequence[str]) -> list[str]:
    """As people count them, with 2 before 10, so that the labels 0 and 1 have those numbers."""
    return sorted(labels, key=lambda label: re.sub(r"\d+", lambda n: n[0].zfill(20), label) + label)
