"""How large a corpus will be, found without downloading or writing anything."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lm.config.data import DataConfig
from lm.data import token_files
from lm.data.formats.base import ExampleFormat
from lm.data.inputs import Inputs, Source
from lm.data.mixture import check_weights
from lm.data.names import label, store_in_a_bucket
from lm.data.store.shards import id_type
from lm.data.store.splits import ENOUGH_DOCUMENTS, HELD_OUT
from lm.data.vocabulary import bpe_size, is_learned
from lm.errors import UserError
from lm.ingest.sources.base import documents
from lm.ingest.sources.unused import check_exclude
from lm.ingest.summary import Summary, Tally
from lm.network.downloads import NotDownloaded, no_downloads
from lm.runtime.progress import Activity
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.build import GPT2_FAMILY, GPT2_VOCAB_SIZE, named_tokenizer

MAX_READ = 32_000_000  # bytes of text; beyond that, files' sizes stand in
BYTES_PER_BPE_TOKEN = 3.5
_ALL_BUT_A_TENTH = 0.9


class SourceSize(NamedTuple):
    name: str
    train_tokens: int | None
    is_exact: bool = True
    is_whole: bool = True  # If not, it has at least this many tokens.

    @property
    def qualifier(self) -> str:
        """For a number of epochs."""
        if self.is_exact:
            return ""
        return "about " if self.is_whole else "up to about "


@dataclass(frozen=True)
class CorpusSize:
    vocab_size: int
    sources: Sequence[SourceSize]  # those that are trained on
    bytes_to_store: int = 0
    is_small: bool = False  # All of it is here, and was read.
    has_mask: bool = False  # The tokenizer has a [MASK] of its own.
    summary: Summary = field(default_factory=Summary)  # of what was read
    is_remote: bool = False  # Some of it has yet to be downloaded.

    @staticmethod
    def exactly(vocab_size: int, tokens: Mapping[str, int]) -> "CorpusSize":
        return CorpusSize(vocab_size, [SourceSize(*source) for source in tokens.items()])

    @property
    def total(self) -> SourceSize:
        counts = [source.train_tokens for source in self.sources]
        return SourceSize(
            "all",
            None if None in counts else sum(filter(None, counts)),
            is_exact=all(source.is_exact for source in self.sources),
            is_whole=all(source.is_whole for source in self.sources),
        )


@dataclass
class _Sampled:
    """What reading a source, or its start, has shown."""

    source: Source
    is_remote: bool  # It must be downloaded, so none of it is read.
    is_uncopied: bool = False  # It is a store in a bucket, whose size is known.
    text_bytes: int = 0
    documents: int = 0
    is_whole: bool = True

    @property
    def stored_tokens(self) -> int:
        files = (path for path in self.source.token_files if not token_files.is_validation(path))
        in_files = sum(token_files.span_of(path).count for path in files)
        return in_files + sum(len(part.train) for part in self.source.stored)

    @property
    def scale(self) -> float:
        """How many times larger the source is than what was read."""
        return 1 if self.is_whole else max(1, self.source.text_bytes / self.text_bytes)

    def share_trained_on(self, data: DataConfig) -> float:
        if data.held_out or self.source.own_validation:
            return 1
        is_split_by_hash = self.is_remote or self.documents >= ENOUGH_DOCUMENTS
        return 1 - HELD_OUT if is_split_by_hash else _ALL_BUT_A_TENTH


def estimate_corpus(
    example_format: ExampleFormat, tokenizer: Tokenizer | None, padded_to: int = 0
) -> CorpusSize:
    """`tokenizer`, if given, stands in for the one that the settings name.

    `padded_to` is how many places of a row there are for each prediction.
    """
    data = example_format.data
    tally = Tally(data.skip_broken)
    samples, of_stores = _list_sources(example_format, tally)
    characters: set[str] = set()
    with Activity("reading the start of the corpus"):
        for sample in samples:
            if not sample.is_remote:
                _read(sample, example_format, tally, MAX_READ // len(samples), characters)
    is_unread = any(s.is_remote or s.source.stored or s.source.token_files for s in samples)
    if not (is_unread or any(sample.text_bytes for sample in samples)):
        raise example_format.nothing_in(tally.summary.notes())

    kind, vocab_size, has_mask = _vocabulary(data.tokenizer, tokenizer or of_stores, characters)
    bytes_a_token = BYTES_PER_BPE_TOKEN if kind in ("bpe", "wordpiece") else 1
    sizes = []
    written = 0
    room = data.max_tokens
    for sample in samples:
        stored = sample.stored_tokens
        is_whole = sample.is_whole
        new = int(round(sample.text_bytes * sample.scale) / bytes_a_token)
        if room is not None:
            if sample.is_remote or new + stored >= room:
                stored = min(stored, room)
                new = room - stored
                is_whole = True
            room -= new + stored
        tokens = None
        if room is not None or not sample.is_remote:
            kept = sample.share_trained_on(data)
            count = max(1, int(kept * sample.documents * sample.scale)) if sample.documents else 0
            tokens = example_format.estimated_epoch(stored + int(kept * new), count, padded_to)
        sizes.append(SourceSize(sample.source.name, tokens, is_exact=False, is_whole=is_whole))
        written += new
    is_remote = any(sample.is_remote or sample.is_uncopied for sample in samples)
    is_small = not is_remote and all(size.is_whole for size in sizes)
    to_store = written * id_type(vocab_size).itemsize
    return CorpusSize(vocab_size, sizes, to_store, is_small, has_mask, tally.summary, is_remote)


def _list_sources(
    example_format: ExampleFormat, tally: Tally
) -> tuple[list[_Sampled], Tokenizer | None]:
    """Those that are trained on, and the tokenizer of the first store among them."""
    data = example_format.data
    found = []
    stores = []
    for name in data.training:
        try:
            with no_downloads():
                inputs = Inputs([name], example_format, tally, verify=False, by_split=True)
        except NotDownloaded:
            source = Source(label(name))
            if store := store_in_a_bucket(name):
                example_format.check_store(store, is_used_alone=len(data.training) == 1)
                stores.append(store)
                source.stored = store.by_source()
            found.append(_Sampled(source, is_remote=store is None, is_uncopied=store is not None))
            continue
        for store in inputs.stores:
            example_format.check_store(store, is_used_alone=len(data.training) == 1)
        stores += inputs.stores
        sources = [source for source in inputs.sources if not source.is_held_out]
        if len(sources) > 1 and len(data.training) > 1:
            sources = [Source(label(name), stored=[part for s in sources for part in s.stored])]
        found += [_Sampled(each, any(text.is_remote for text in each.text)) for each in sources]
    if not found:
        raise UserError("There is nothing to train on: all the tokens are for validation.")
    if not (len(found) == 1 and found[0].is_uncopied):  # A store may have several sources.
        check_weights(data.weights, [each.source.name for each in found])
    if not (data.held_out or any(each.is_remote for each in found)):
        check_exclude(data, [text for each in found for text in each.source.text], tally.summary)
    return found, stores[0].tokenizer if stores else None


def _read(
    sample: _Sampled, example_format: ExampleFormat, tally: Tally, limit: int, characters: set[str]
) -> None:
    """Counts its text up to `limit` bytes. A tokenizer of characters needs to know which occur."""
    for document in documents(sample.source.text, example_format, tally):
        sample.documents += 1
        for piece in document.pieces():
            sample.text_bytes += len(piece.encode())
            if example_format.data.tokenizer == "char":
                characters.update(piece)
            if sample.text_bytes > limit:
                sample.is_whole = False
                return


def _vocabulary(
    name: str, tokenizer: Tokenizer | None, characters: set[str]
) -> tuple[str, int, bool]:
    if tokenizer is None:
        if name == "char":
            return "char", (len(characters) or 256) + 1, False
        if is_learned(name) or name in GPT2_FAMILY:
            return "bpe", bpe_size(name) if is_learned(name) else GPT2_VOCAB_SIZE, False
        with no_downloads():
            tokenizer = named_tokenizer(name)
    return tokenizer.kind, tokenizer.vocab_size, tokenizer.has_mask
