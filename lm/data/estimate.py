"""How large a corpus will be, found without downloading or writing anything."""

import os
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

from lm import hub
from lm.config import DataConfig
from lm.data import token_files
from lm.data.documents import documents
from lm.data.rows import STRICT
from lm.data.sources import HubDataset, StoreFolder, TextSource, TokenFiles, resolve
from lm.data.splits import ENOUGH_DOCUMENTS
from lm.data.store import Store, open_store
from lm.data.summary import Summary, Tally
from lm.data.vocabulary import bpe_size, is_learned
from lm.data.walk import Files
from lm.tokenizer.build import GPT2_FAMILY, GPT2_VOCAB_SIZE, named_tokenizer
from lm.tokenizer.core import Tokenizer

MOST_READ = 32_000_000  # bytes of text; beyond that, files' sizes stand in
BYTES_A_BPE_TOKEN = 3.5


@dataclass(frozen=True)
class CorpusSize:
    vocab_size: int
    train_tokens: int | None
    is_exact: bool = True
    is_whole: bool = True  # If not, it has at least this many tokens.
    bytes_to_store: int = 0

    @staticmethod
    def of(store: Store) -> "CorpusSize":
        return CorpusSize(store.tokenizer.vocab_size, len(store.train))

    @property
    def qualifier(self) -> str:
        """For a number of epochs."""
        return "" if self.is_exact else "about " if self.is_whole else "up to about "


def estimate_corpus(config: DataConfig, tokenizer: Tokenizer | None) -> CorpusSize:
    """`tokenizer`, if given, stands in for the one that `config` names."""
    tally = Tally(Summary(), config.skip_broken)
    texts: list[TextSource] = []
    stored, is_remote = 0, False
    for name in config.sources:
        found = []
        with suppress(hub.NotDownloaded), hub.no_downloads():
            found = resolve(name, config.exclude, tally)
        is_remote |= not found
        for source in found:
            if isinstance(source, StoreFolder):
                store = open_store(source.path, verify=False)
                stored, tokenizer = stored + len(store.train), tokenizer or store.tokenizer
            elif isinstance(source, TokenFiles):
                training = (p for p in source.paths if not token_files.is_validation(p))
                stored += sum(token_files.span_of(path).count for path in training)
            elif isinstance(source, HubDataset):
                is_remote = True
            else:
                texts.append(source)

    text_bytes, count, characters, is_whole = _read(texts, config, tally)
    kind, vocab_size = _vocabulary(config.tokenizer, tokenizer, characters)
    new = int(text_bytes / (BYTES_A_BPE_TOKEN if kind == "bpe" else 1))
    if is_remote and not config.max_tokens:
        return CorpusSize(vocab_size, None, is_exact=False)
    if config.max_tokens and (is_remote or new + stored >= config.max_tokens):
        stored = min(stored, config.max_tokens)
        new, is_whole = config.max_tokens - stored, True
    kept = 1 if config.val else 0.99 if is_remote or count >= ENOUGH_DOCUMENTS else 0.9
    to_store = new * (2 if vocab_size <= 1 << 16 else 4)
    return CorpusSize(vocab_size, stored + int(kept * new), False, is_whole, to_store)


def _read(
    sources: list[TextSource], config: DataConfig, tally: Tally
) -> tuple[int, int, set[str], bool]:
    """The bytes, documents and characters of the text, and whether all of it was read."""
    size, count = 0, 0
    characters: set[str] = set()
    for document in documents(sources, config, tally):
        count += 1
        for piece in document.pieces():
            size += len(piece.encode())
            characters.update(piece if config.tokenizer == "char" else ())
            if size > MOST_READ:
                paths = chain.from_iterable(s.walk(STRICT) for s in sources if isinstance(s, Files))
                return max(size, sum(map(os.path.getsize, paths))), count, characters, False
    return size, count, characters, True


def _vocabulary(name: str, tokenizer: Tokenizer | None, characters: set[str]) -> tuple[str, int]:
    if tokenizer is None:
        if name == "char":
            return "char", (len(characters) or 256) + 1
        if is_learned(name) or name in GPT2_FAMILY:
            return "bpe", bpe_size(name) if is_learned(name) else GPT2_VOCAB_SIZE
        with hub.no_downloads():
            tokenizer = named_tokenizer(name)
    return tokenizer.kind, tokenizer.vocab_size
