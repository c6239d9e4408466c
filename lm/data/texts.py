"""Reading a corpus's text once through, with nothing stored."""

import codecs
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, repeat
from operator import itemgetter

import numpy as np
from jaxtyping import Int

from lm.config.data import DataConfig
from lm.data import token_files
from lm.data.formats.text import Text
from lm.data.inputs import Inputs
from lm.data.store.tokens import Tokens
from lm.errors import UserError, log
from lm.ingest.sources.base import Reading, documents
from lm.ingest.summary import Tally
from lm.tokenizer.base import Tokenizer


class CorpusText:
    """Yields each document's text in pieces. The sources are checked when it is made."""

    def __init__(self, config: DataConfig):
        self._config = config
        self._format = Text(config)
        self._tally = Tally(config.skip_broken)
        self._inputs = Inputs(config.sources, self._format, self._tally)
        if self._inputs.token_files:
            raise UserError("Token files name no tokenizer. Make a store with `lm prepare`.")

    def __iter__(self) -> Iterator[Iterable[str]]:
        summary = self._tally.summary
        try:
            for document in documents(self._inputs.text, self._format, self._tally):
                summary.documents += 1
                yield document.pieces()
        except UserError as error:
            raise UserError(
                f"{error} To use the reading options, make a store with `lm prepare`, and give "
                "that to --overlap."
            ) from None
        for store in self._inputs.stores:
            summary.documents += max(1, store.summary.documents)
            yield (store.tokenizer.decode(ids.tolist()) for ids in store.train.blocks())
        for note in summary.notes():
            log.info("%s", note)
        if not summary.documents:
            raise UserError(f"There is no text in {', '.join(self._config.sources)}.")
        log.info("Documents searched: %s.", f"{summary.documents:,}")


def all_text(
    inputs: Inputs, reading: Reading, tally: Tally, tokenizer: Tokenizer
) -> Iterator[tuple[str, Iterable[str]]]:
    """Each document's place and pieces, with all of a store. `tokenizer` is for token files."""
    for document in documents(inputs.text, reading, tally):
        pieces = iter(document.pieces())
        first = next(pieces, "")
        if not first.strip():
            first += next(pieces, "")
        if first.strip():
            yield document.place, chain([first], pieces)
        else:
            tally.skipped("empty documents", document.place)
    for store in inputs.stores:
        for source in store.by_source():
            blocks = chain(source.train.blocks(), source.validation.blocks())
            yield from zip(repeat(str(store.folder)), _decoded(blocks, store.tokenizer))
    spans = [token_files.span_of(path) for path in inputs.token_files]
    blocks_of_files = Tokens(spans, tokenizer.vocab_size).blocks()
    yield from zip(repeat("the token files"), _decoded(blocks_of_files, tokenizer))


def _decoded(
    blocks: Iterable[Int[np.ndarray, " tokens"]], tokenizer: Tokenizer
) -> Iterator[Iterable[str]]:
    def numbered() -> Iterator[tuple[int, bytes]]:
        document = 0
        opening = [tokenizer.end_of_text, *tokenizer.prefix]
        for block in blocks:
            starts = np.flatnonzero(block == tokenizer.end_of_text)
            for n, ids in enumerate(np.split(block, starts)):
                if n > 0:  # The block's first part goes on with the last document.
                    document += 1
                if words := ids[~np.isin(ids, opening)].tolist():
                    yield document, b"".join(map(tokenizer.piece, words))

    for _, pieces in groupby(numbered(), itemgetter(0)):
        data = map(itemgetter(1), pieces)
        first = next(data).removeprefix(b" " if tokenizer.adds_space else b"")
        yield codecs.iterdecode(chain([first], data), "utf-8", "replace")
