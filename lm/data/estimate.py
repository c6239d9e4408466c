"""How large a corpus will be, found without downloading or writing anything."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lm.config.data import DataConfig
from lm.data import token_files
from lm.data.inputs import Inputs, Source, check_kind, nothing_in
from lm.data.mixture import check_weights
from lm.data.names import label
from lm.data.store.splits import ENOUGH_DOCUMENTS
from lm.data.vocabulary import bpe_size, is_learned
from lm.errors import UserError
from lm.ingest.sources.base import documents
from lm.ingest.sources.examples import Example
from lm.ingest.sources.unused import check_exclude
from lm.ingest.summary import Summary, Tally
from lm.network.downloads import NotDownloaded, no_downloads
from lm.runtime.progress import Activity
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.build import GPT2_FAMILY, GPT2_VOCAB_SIZE, named_tokenizer

MAX_READ = 32_000_000  # bytes of text; beyond that, files' sizes stand in
BYTES_PER_BPE_TOKEN = 3.5


class SourceSize(NamedTuple):
    name: str
    train_tokens: int | None
    is_exact: bool = True
    is_whole: bool = True  # If not, it has at least this many tokens.

    @property
    def qualifier(self) -> str:
        """For a number of epochs."""
        return "" if self.is_exact else "about " if self.is_whole else "up to about "


@dataclass(frozen=True)
class CorpusSize:
    vocab_size: int
    sources: Sequence[SourceSize]  # those that are trained on
    bytes_to_store: int = 0
    is_small: bool = False  # All of it is here, and was read.
    has_mask: bool = False  # The tokenizer has a [MASK] of its own.
    summary: Summary = field(default_factory=Summary)  # of what was read

    @staticmethod
    def exactly(vocab_size: int, tokens: Mapping[str, int]) -> "CorpusSize":
        return CorpusSize(vocab_size, [SourceSize(*source) for source in tokens.items()])

    @property
    def total(self) -> SourceSize:
        _, counts, exact, whole = zip(*self.sources, strict=True)
        return SourceSize("all", None if None in counts else sum(counts), all(exact), all(whole))


def estimate_corpus(
    config: DataConfig, tokenizer: Tokenizer | None, padded_to: int = 0
) -> CorpusSize:
    """`tokenizer`, if given, stands in for the one that `config` names.

    A labelled text counts as `padded_to` tokens.
    """
    tally = Tally(config.skip_broken)
    found: list[tuple[Source, bool]] = []  # with whether it must be downloaded
    for name in config.training:
        try:
            with no_downloads():
                inputs = Inputs([name], config, tally, verify=False, by_split=True)
        except NotDownloaded:
            found.append((Source(label(name)), True))
            continue
        for store in inputs.stores:
            check_kind(store, config, len(config.training) == 1)
        tokenizer = tokenizer or next((store.tokenizer for store in inputs.stores), None)
        sources = [source for source in inputs.sources if not source.is_held_out]
        if len(sources) > 1 and len(config.training) > 1:
            sources = [Source(label(name), stored=[part for s in sources for part in s.stored])]
        found += [(source, any(text.is_remote for text in source.text)) for source in sources]
    if not found:
        raise UserError("There is nothing to train on: all the tokens are for validation.")
    check_weights(config.weights, [source.name for source, _ in found])

    if not (config.held_out or any(is_remote for _, is_remote in found)):
        check_exclude(config, [text for each, _ in found for text in each.text], tally.summary)

    characters: set[str] = set()
    with Activity("reading the start of the corpus"):
        read = [
            (0, 0)
            if is_remote
            else _read(source, config, tally, MAX_READ // len(found), characters)
            for source, is_remote in found
        ]
    is_unread = any(remote or each.stored or each.token_files for each, remote in found)
    if not (is_unread or any(size for size, _ in read)):
        raise nothing_in(config, tally.summary.notes())
    kind, vocab_size, has_mask = _vocabulary(config.tokenizer, tokenizer, characters)
    sizes, written, room = [], 0, config.max_tokens
    for (source, is_remote), (text_bytes, count) in zip(found, read, strict=True):
        training = (path for path in source.token_files if not token_files.is_validation(path))
        stored = sum(token_files.span_of(path).count for path in training)
        stored += sum(len(part.train) for part in source.stored)
        is_whole = text_bytes <= MAX_READ // len(found)
        scale = 1 if is_whole else max(1, source.text_bytes / text_bytes)
        text_bytes = round(text_bytes * scale)
        new = int(text_bytes / (BYTES_PER_BPE_TOKEN if kind in ("bpe", "wordpiece") else 1))
        if room is not None:
            if is_remote or new + stored >= room:
                stored = min(stored, room)
                new, is_whole = room - stored, True
            room -= new + stored
        kept = 0.99 if is_remote or count >= ENOUGH_DOCUMENTS else 0.9
        if config.held_out or source.own_validation:
            kept = 1
        tokens = None if is_remote and room is None else stored + int(kept * new)
        if tokens and config.for_encoder:  # A step's tokens are counted on one side.
            tokens //= 2
        if config.label and count:
            tokens = max(1, int(kept * count * scale)) * padded_to
        sizes.append(SourceSize(source.name, tokens, False, is_whole))
        written += new
    is_small = not any(remote for _, remote in found) and all(size.is_whole for size in sizes)
    to_store = written * (2 if vocab_size <= 1 << 16 else 4)
    return CorpusSize(vocab_size, sizes, to_store, is_small, has_mask, tally.summary)


def _read(
    source: Source, config: DataConfig, tally: Tally, limit: int, characters: set[str]
) -> tuple[int, int]:
    """The bytes and documents of the text, or of its start."""
    size, count, found = 0, 0, documents(source.text, config, tally)
    usable = (each for each in found if isinstance(each, Example) or not config.has_examples)
    for count, document in enumerate(usable, start=1):
        for piece in document.pieces():
            size += len(piece.encode())
            characters.update(piece if config.tokenizer == "char" else ())
            if size > limit:
                return size, count
    return size, count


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
