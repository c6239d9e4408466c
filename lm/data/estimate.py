"""How large a corpus will be, found without downloading or writing anything."""

from dataclasses import dataclass

from lm.config.schema import DataConfig
from lm.data.sources import token_files
from lm.data.sources.base import TextSource, documents
from lm.data.sources.inputs import Inputs
from lm.data.store.manifest import Store
from lm.data.store.splits import ENOUGH_DOCUMENTS
from lm.data.store.summary import Tally
from lm.data.vocabulary import bpe_size, is_learned
from lm.network.downloads import NotDownloaded, no_downloads
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.build import GPT2_FAMILY, GPT2_VOCAB_SIZE, named_tokenizer

MAX_READ = 32_000_000  # bytes of text; beyond that, files' sizes stand in
BYTES_PER_BPE_TOKEN = 3.5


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
    tally = Tally(config.skip_broken)
    texts: list[TextSource] = []
    stored, on_disk, is_remote = 0, 0, False
    for name in config.sources:
        try:
            with no_downloads():
                inputs = Inputs([name], config, tally, verify=False)
        except NotDownloaded:
            is_remote = True
            continue
        training = (path for path in inputs.token_files if not token_files.is_validation(path))
        stored += sum(token_files.span_of(path).count for path in training)
        stored += sum(len(store.train) for store in inputs.stores)
        tokenizer = tokenizer or next((store.tokenizer for store in inputs.stores), None)
        texts += [source for source in inputs.text if not source.is_remote]
        is_remote |= any(source.is_remote for source in inputs.text)
        on_disk += inputs.text_bytes

    text_bytes, count, characters = _read(texts, config, tally)
    is_whole = text_bytes <= MAX_READ
    text_bytes = text_bytes if is_whole else max(text_bytes, on_disk)
    kind, vocab_size = _vocabulary(config.tokenizer, tokenizer, characters)
    new = int(text_bytes / (BYTES_PER_BPE_TOKEN if kind == "bpe" else 1))
    if is_remote and not config.max_tokens:
        return CorpusSize(vocab_size, None, is_exact=False)
    if config.max_tokens and (is_remote or new + stored >= config.max_tokens):
        stored = min(stored, config.max_tokens)
        new, is_whole = config.max_tokens - stored, True
    kept = 1 if config.val else 0.99 if is_remote or count >= ENOUGH_DOCUMENTS else 0.9
    to_store = new * (2 if vocab_size <= 1 << 16 else 4)
    return CorpusSize(vocab_size, stored + int(kept * new), False, is_whole, to_store)


def _read(sources: list[TextSource], config: DataConfig, tally: Tally) -> tuple[int, int, set[str]]:
    """The bytes, documents and characters of the text, or of its start."""
    size, count, characters = 0, 0, set[str]()
    for count, document in enumerate(documents(sources, config, tally), start=1):
        for piece in document.pieces():
            size += len(piece.encode())
            characters.update(piece if config.tokenizer == "char" else ())
            if size > MAX_READ:
                return size, count, characters
    return size, count, characters


def _vocabulary(name: str, tokenizer: Tokenizer | None, characters: set[str]) -> tuple[str, int]:
    if tokenizer is None:
        if name == "char":
            return "char", (len(characters) or 256) + 1
        if is_learned(name) or name in GPT2_FAMILY:
            return "bpe", bpe_size(name) if is_learned(name) else GPT2_VOCAB_SIZE
        with no_downloads():
            tokenizer = named_tokenizer(name)
    return tokenizer.kind, tokenizer.vocab_size
