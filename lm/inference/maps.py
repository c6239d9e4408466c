"""One pass over a text that keeps what attention usually throws away: its weights.

`maps_of` serves every kind of model. `mapped_texts.py` has what differs between the kinds.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import jax
import numpy as np
from jaxtyping import Array, Float

from lm.config.base import Precision
from lm.inference.alignment import by_words
from lm.inference.handle import ModelHandle
from lm.inference.mapped_texts import Expectations, mapped_text
from lm.model.attention import attend, attention_weights
from lm.model.decoder import Block
from lm.model.layers import Dropout
from lm.model.masks import Mask
from lm.model.side_inputs import Hidden, SideInputs
from lm.model.similarity import Similarity
from lm.runtime.devices import local_devices, true_precision

# Every model has the first. An encoder adds the others, of which the last is `cross` by words.
MapName = Literal["self", "encoder", "cross", "alignment"]


@dataclass(frozen=True, eq=False)
class AttentionMap:
    """One kind of attention in every head: how much each row's token looks at each column's."""

    rows: list[str]
    columns: list[str]
    weights: Float[np.ndarray, "layers heads rows columns"]
    is_triangular: bool = False  # No row can see a later column.


@dataclass(frozen=True, eq=False)
class TextMaps:
    """What a model attends to, and what it expects, at each token of a text."""

    model: str
    text: str
    ids: list[int]  # of the rows of the map `self`
    maps: Mapping[MapName, AttentionMap]
    expected: Expectations
    translation: str | None = None  # which those ids spell, if `text` went to an encoder


def maps_of(model: ModelHandle, text: str, target: str | None, precision: Precision) -> TextMaps:
    mapped = mapped_text(model, text, target)  # It refuses a bad text before any weights are read.
    engine = model.start_engine(precision, local_devices())
    main, source = mapped.rows(engine)
    watcher = _Watcher()
    with true_precision(engine.decoder.dtype, engine.devices[0].platform):
        encoded = mapped.encode(engine, partial(watcher.run, ["encoder"]))
        run = partial(watcher.run, ["self", "cross"])
        x = engine.decoder.transform(
            main.padded, main.mask, positions=main.positions, source=encoded, run=run
        )
        expected = mapped.expectations(engine, x, main.ids)

    own = watcher.map("self", main.tokens, main.tokens)
    maps: dict[MapName, AttentionMap] = {"self": replace(own, is_triangular=main.mask.causal)}
    if source is None:
        return TextMaps(model.full_name, text, main.ids, maps, expected)
    maps["encoder"] = watcher.map("encoder", source.tokens, source.tokens)
    maps["cross"] = watcher.map("cross", main.tokens, source.tokens)
    written = main.ids[1:]  # after the start token
    maps["alignment"] = AttentionMap(
        *by_words(maps["cross"].weights, written, source.ids[:-1], engine.tokenizer)
    )
    translation = engine.tokenizer.decode(written).strip()
    return TextMaps(model.full_name, text, main.ids, maps, expected, translation)


class _Watcher:
    """Runs the model's own blocks, so whatever mask they add shows in the weights."""

    def __init__(self) -> None:
        self._layers: dict[MapName, list[Float[np.ndarray, "heads rows columns"]]]
        self._layers = defaultdict(list)

    def run(
        self, names: Sequence[MapName], blocks: Sequence[Block], x: Hidden, side: SideInputs
    ) -> Hidden:
        """`names` are those of a block's attentions, in order. It may have only the first."""
        for block in blocks:
            x, weights = _watched(block, x, side)
            for name, each in zip(names, weights, strict=False):
                self._layers[name].append(np.asarray(each))
        return x

    def map(self, name: MapName, rows: list[str], columns: list[str]) -> AttentionMap:
        unpadded = [layer[:, : len(rows), : len(columns)] for layer in self._layers[name]]
        return AttentionMap(rows, columns, np.stack(unpadded))


@jax.jit
def _watched(
    block: Block, x: Hidden, side: SideInputs
) -> tuple[Hidden, list[Float[Array, "heads rows columns"]]]:
    seen = []

    def watch(q: Array, k: Array, v: Array, mask: Mask, _: Dropout, how: Similarity) -> Array:
        seen.append(attention_weights(q, k, mask, how)[0])
        return attend(q, k, v, mask, similarity=how)

    return block(x, replace(side, kernel=watch)), seen
