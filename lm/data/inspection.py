"""A store's documents and examples, decoded as a model gets them."""

from collections.abc import Iterator, Sequence
from itertools import chain, count, islice, pairwise
from typing import Literal, NamedTuple

import numpy as np

from lm.config.schema import Config
from lm.data.leaks.stream import Stream, streams_of
from lm.data.store.manifest import Store
from lm.data.token_records import ANSWER, TokenRecord
from lm.tokenizer.framing import frame_for

SplitName = Literal["train", "validation"]
SPLITS: tuple[SplitName, SplitName] = ("train", "validation")


class Stretch(NamedTuple):
    text: str
    is_scored: bool


class Shown(NamedTuple):
    source: str
    split: SplitName
    stretches: list[Stretch]


def shown(
    store: Store, splits: Sequence[SplitName], limit: int | None, run: Config | None = None
) -> Iterator[Shown]:
    """The first of each source and split, which share the `limit` as evenly as they can.

    With a `run`'s settings, examples are left out or cut as its rows require.
    """
    sides = [
        _of_stream(source.name, split, stream, store, run)
        for source in store.by_source()
        for split, stream in zip(
            SPLITS, streams_of(source, store.tokenizer, bool(store.labels)), strict=True
        )
        if split in splits
    ]
    if limit is None:
        return chain(*sides)
    taken: list[list[Shown]] = [[] for _ in sides]
    for nth in count():
        for side, own in zip(sides, taken, strict=True):
            if sum(map(len, taken)) < limit:
                own += islice(side, 1)
        if all(len(own) <= nth for own in taken):
            break
    return chain(*taken)


def _of_stream(
    source: str, split: SplitName, stream: Stream, store: Store, run: Config | None
) -> Iterator[Shown]:
    decode, opening = store.tokenizer.decode, [store.tokenizer.end_of_text, *store.tokenizer.prefix]
    for start, stop in stream.each_text():
        tokens = stream.tokens.read(start, stop)
        if stream.marks is None:
            ids = tokens.tolist()
            skipped = len(opening) if ids[: len(opening)] == opening else int(ids[0] == opening[0])
            if text := decode(ids[skipped:]):
                yield Shown(source, split, [Stretch(text, True)])
            continue
        record = TokenRecord(tokens, stream.marks.read(start, stop))
        if store.labels:
            yield Shown(source, split, _labelled(record, store, run))
        elif run is None or record.places(run.data.for_encoder) <= run.sequence_length:
            edges = [0, *chain(*record.answers())]
            stretches = [
                Stretch(decode(tokens[first:end].tolist()), record.marks[first] == ANSWER)
                for first, end in pairwise(edges)
            ]
            yield Shown(source, split, stretches)


def _labelled(record: TokenRecord, store: Store, run: Config | None) -> list[Stretch]:
    is_pair = store.template is not None and len(store.template.texts) > 1
    texts, label = record.labelled(is_pair)
    if run is not None:
        frame = frame_for(run.model.family, store.tokenizer)
        texts = [frame.around(texts, min(run.longest_input, run.sequence_length)).ids]
    lines = "".join(store.tokenizer.decode(np.asarray(ids).tolist()) + "\n" for ids in texts)
    return [Stretch(lines, False), Stretch(store.labels[label], True)]
