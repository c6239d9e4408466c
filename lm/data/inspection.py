"""A store's documents and examples, decoded as a model gets them."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Literal, NamedTuple, TypeVar

from lm.config.schema import Config
from lm.data.formats.base import ExampleFormat, Stretch
from lm.data.leaks.stream import streams_of
from lm.data.store.manifest import Store

T = TypeVar("T")
SplitName = Literal["train", "validation"]
SPLITS: tuple[SplitName, SplitName] = ("train", "validation")
FormattedStore = tuple[ExampleFormat, Store]


class Shown(NamedTuple):
    source: str
    split: SplitName
    stretches: list[Stretch]


def shown(
    corpora: Sequence[FormattedStore],
    splits: Sequence[SplitName],
    limit: int | None,
    run: Config | None = None,
) -> Iterator[Shown]:
    """The first of each source and split, which share the `limit` as evenly as they can.

    With a `run`'s settings, examples are left out or cut as its rows require.
    """
    sides = []
    for example_format, store in corpora:
        for source in store.by_source():
            streams = streams_of(source, store.tokenizer, store.contents)
            for split, stream in zip(SPLITS, streams, strict=True):
                if split in splits:
                    each = example_format.shown(stream, store, run)
                    sides.append(map(partial(Shown, source.name, split), each))
    return chain(*sides) if limit is None else chain(*take_in_turn(sides, limit))


def take_in_turn(sides: Sequence[Iterator[T]], limit: int) -> list[list[T]]:
    taken: list[list[T]] = [[] for _ in sides]
    waiting = deque(zip(sides, taken, strict=True))
    while waiting and limit:
        side, own = waiting.popleft()
        if (item := next(side, None)) is not None:
            own.append(item)
            limit -= 1
            waiting.append((side, own))
    return taken
