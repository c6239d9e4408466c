"""Dividing what `lm.score` reads into what a run was trained on, and what it has not seen."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from lm.data.leaks import ranges
from lm.data.leaks.overlap import SharedText
from lm.data.leaks.ranges import Ranges
from lm.data.leaks.stream import STREAMS, TokenStream, training_streams
from lm.data.record_builder import RecordWriter
from lm.data.store.manifest import READER, Store
from lm.data.store.schema import Contents
from lm.data.store.shards import ShardWriter
from lm.data.token_records import TokenRecord
from lm.evaluation.likelihood import ScoredWindow
from lm.inference.requests import ScoreRequest
from lm.runs.folder import RunFolder
from lm.tokenizer.base import Tokenizer
from lm.training.setup.lineage import lineage_of

T = TypeVar("T")


class Trained(NamedTuple):
    """What a model is known to have been trained on."""

    stores: Sequence[Store]
    protocol: str  # for the result


def trained_on(run: RunFolder | None, is_own_validation: bool) -> Trained:
    if run is None:
        return Trained((), "not known, since this model is no run")
    record = run.record()
    if is_own_validation and record.corpus.get("reader") == READER and not record.earlier:
        return Trained((), "kept out of the validation set")
    stores, lost, missing_plugins = lineage_of(run)
    if missing_plugins:  # Without them, text that it was trained on would pass as unseen.
        raise missing_plugins[0]
    if lost:
        return Trained(stores, f"not all known, since the tokens of {'; '.join(lost)} are gone")
    return Trained(stores, "scored apart")


def divide_examples(
    sources: Mapping[str, Sequence[T]],
    records_of: Callable[[T], Sequence[TokenRecord]],
    contents: Contents,
    tokenizer: Tokenizer,
    trained: Trained,
    scratch: Path,
) -> tuple[dict[str, list[T]], dict[str, list[T]]]:
    """The unseen and the seen, by source. An item is seen if any of its records is."""
    items = [(name, item) for name, each in sources.items() for item in each]
    writer = RecordWriter(scratch, "examples", tokenizer.vocab_size)
    edges = [0]
    for _, item in items:
        for record in records_of(item):
            writer.write(record)
        edges.append(writer.count)
    tokens, marks = writer.finish()
    [found] = _find([STREAMS[contents](tokens, tokenizer, marks)], trained)
    unseen = defaultdict[str, list[T]](list)
    seen = defaultdict[str, list[T]](list)
    for (name, item), bounds in zip(items, pairwise(edges), strict=True):
        side = seen if len(found) and len(ranges.between(found, *bounds)) else unseen
        side[name].append(item)
    return dict(unseen), dict(seen)


def divide_windows(
    sources: Mapping[str, Iterator[ScoredWindow]],
    tokenizer: Tokenizer,
    trained: Trained,
    scratch: Path,
    are_documents: bool,
) -> tuple[dict[str, Iterator[ScoredWindow]], dict[str, Iterator[ScoredWindow]]]:
    """The unseen and the seen, by source. Each token keeps the context that it had.

    Unless they `are_documents`, the windows' own tokens say where documents begin.
    """
    if not trained.stores:
        return dict(sources), {name: iter(()) for name in sources}
    spools = [
        _Spool(windows, tokenizer, scratch, f"{n}", are_documents)
        for n, windows in enumerate(sources.values())
    ]
    unseen, seen = {}, {}
    found = _find([spool.text for spool in spools], trained)
    for name, spool, each in zip(sources, spools, found, strict=True):
        unseen[name] = spool.windows_of(ranges.complement(each, len(spool.text)))
        seen[name] = spool.windows_of(each)
    return unseen, seen


def _find(streams: Sequence[TokenStream], trained: Trained) -> list[Ranges]:
    if not (trained.stores and any(streams)):
        return [ranges.NONE] * len(streams)
    known = [each for store in trained.stores for each in training_streams(store)]
    return SharedText(streams, known).seen()


class _Spooled(NamedTuple):
    """Where a window lies in a spool's two files."""

    end: int  # among the windows' tokens
    length: int
    text_end: int  # in the text
    scored: int
    bytes: int
    document: int


class _Spool:
    """Windows that wait on disk, since a text may outgrow memory, with the text that they score."""

    def __init__(
        self,
        windows: Iterable[ScoredWindow],
        tokenizer: Tokenizer,
        folder: Path,
        name: str,
        are_documents: bool,
    ):
        whole = ShardWriter(folder, f"{name}-windows", tokenizer.vocab_size, 0)
        text = ShardWriter(folder, f"{name}-text", tokenizer.vocab_size, 0)
        numbers = array("q")
        document = 0
        starts_document = True
        for request, size, ends_document in windows:
            if are_documents and starts_document:
                text.write(np.array([tokenizer.end_of_text]))
            whole.write(np.array(request.tokens))
            text.write(np.array(request.tokens[-request.scored :]))
            length = len(request.tokens)
            numbers.extend(
                _Spooled(whole.count, length, text.count, request.scored, size, document)
            )
            starts_document = ends_document
            if ends_document:
                document += 1
        self.text = TokenStream(text.tokens(), tokenizer)
        self._whole = whole.tokens()
        self._numbers = np.array(numbers).reshape(-1, len(_Spooled._fields))

    def windows_of(self, chosen: Ranges) -> Iterator[ScoredWindow]:
        """Those that score these tokens of the text."""
        past_the_end = (None, -1)
        parts = chain(self._parts(chosen), [past_the_end])
        for (window, document), (_, following) in pairwise(parts):
            assert window is not None
            yield window._replace(ends_document=following != document)

    def _parts(self, chosen: Ranges) -> Iterator[tuple[ScoredWindow, int]]:
        """Each with the number of its document."""
        byte_lengths = self.text.tokenizer.byte_lengths
        for row in self._numbers:
            end, length, text_end, scored, size, document = _Spooled(*row.tolist())
            for start, stop in ranges.between(chosen, text_end - scored, text_end).tolist():
                tokens = self._whole.read(end - length, end)
                # The window's own count of bytes is shared out, so that the two sides add up.
                so_far = np.append(0, np.cumsum(byte_lengths[tokens[-scored:]], dtype=np.int64))
                first, last = (so_far[[start, stop]] * size // so_far[-1]).tolist()
                kept = tuple(tokens[: length - scored + stop].tolist())
                yield ScoredWindow(ScoreRequest(kept, stop - start), last - first), document
