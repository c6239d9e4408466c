"""A store's examples, as tests read them."""

import numpy as np

from lm.data.packing import Packed


def records(store, *sides):
    packed = [
        Packed(
            (store.train, store.validation)[side],
            (store.train_marks, store.validation_marks)[side],
            10**6,
            "",
        )
        for side in sides or (0, 1)
    ]
    return [each.record(n) for each in packed for n in each.fitting]


def spelled(store, *sides):
    """Each record, with brackets around what is scored."""

    def spell(record):
        edges = [0, *(edge for span in record.answers() for edge in span)]
        parts = [store.tokenizer.decode(ids.tolist()) for ids in np.split(record.tokens, edges[1:])]
        return "".join(f"[{part}]" if n % 2 else part for n, part in enumerate(parts))

    return sorted(map(spell, records(store, *sides)))
