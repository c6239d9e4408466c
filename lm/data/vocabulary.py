"""Learning a tokenizer from a corpus."""

import hashlib
import heapq
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from lm.errors import UserError, log
from lm.files import cache_folder, digest
from lm.ingest.sources.base import Reading, TextSource, documents
from lm.ingest.summary import Tally
from lm.runtime.progress import Activity
from lm.tokenizer.base import Tokenizer, chunks
from lm.tokenizer.bpe import character_tokenizer
from lm.tokenizer.build import LARGEST_BPE, SMALLEST_BPE, train_bpe
from lm.tokenizer.stored import load_tokenizer

SAMPLE_CHARACTERS = 16_000_000  # what a BPE is trained on
READ_FROM_FILES = 1_000_000_000  # characters of each source that the sample is drawn from
READ_FROM_HUB = 64_000_000
_CHUNK_OVERHEAD = 64  # what a tiny document costs, in characters
_CHARACTERS_A_TOKEN = 4
_LONG_WORD = re.compile(r"\S{200}|\s{200}")


def is_learned(name: str) -> bool:
    return name in ("char", "bpe") or name.startswith("bpe:")


def bpe_size(name: str) -> int:
    size = name.removeprefix("bpe:")
    if not size.isdecimal() or not SMALLEST_BPE <= int(size) <= LARGEST_BPE:
        raise UserError(
            f"The tokenizer {name} needs a size from {SMALLEST_BPE} to {LARGEST_BPE:,}, "
            "as in bpe:4096."
        )
    return int(size)


def learn_tokenizer(
    sources: Sequence[TextSource], held_out: Sequence[TextSource], reading: Reading, content: str
) -> Tokenizer:
    """`content` identifies the corpus, so that an interrupted build gets the same tokenizer."""
    folder = cache_folder("tokenizers") / digest([content, reading.data.tokenizer])[:32]
    with suppress(UserError, OSError):  # A bad entry is made again.
        return load_tokenizer(folder)
    if reading.data.tokenizer == "char":
        with Activity("collecting the characters"):
            tokenizer: Tokenizer = character_tokenizer(_stored_text(sources, held_out, reading))
    else:
        size = bpe_size(reading.data.tokenizer)
        with Activity("sampling text for the tokenizer"):
            sample = _sample(sources, reading)
        log.info("Training a BPE of %s tokens.", f"{size:,}")
        with Activity("training the tokenizer"):
            tokenizer = train_bpe(_short_words(sample), size)
    with suppress(OSError):
        tokenizer.save(folder)
    return tokenizer


def _stored_text(
    sources: Sequence[TextSource], held_out: Sequence[TextSource], reading: Reading
) -> Iterator[str]:
    """All the text that the store will hold, since each of its characters needs an id."""
    seen = set()
    left = reading.data.max_tokens
    for group in (held_out, sources):
        for document in documents(group, reading, Tally(reading.data.skip_broken)):
            if left is not None:
                if (identity := document.digest()) in seen or identity is None:
                    continue
                seen.add(identity)
            for text in chunks(document.pieces()):
                yield text
                if left is not None and group is sources:
                    left -= len(text)
                    if left <= 0:
                        return


def _sample(sources: Sequence[TextSource], reading: Reading) -> list[str]:
    """The chunks with the lowest hashes: a fair sample that no order or duplicate changes."""
    heap: list[int] = []
    kept: dict[int, str] = {}
    size = 0
    for source in sources:
        left = READ_FROM_HUB if source.is_remote else READ_FROM_FILES
        if reading.data.max_tokens:
            left = min(left, _CHARACTERS_A_TOKEN * reading.data.max_tokens)
        found = documents([source], reading, Tally(reading.data.skip_broken))
        for text in (text for document in found for text in chunks(document.pieces())):
            rank = -int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])
            if rank not in kept and not text.isspace():
                heapq.heappush(heap, rank)
                kept[rank] = text
                size += len(text) + _CHUNK_OVERHEAD
                while size > SAMPLE_CHARACTERS:
                    size -= len(kept.pop(heapq.heappop(heap))) + _CHUNK_OVERHEAD
            left -= len(text)
            if left <= 0:
                break
    return [kept[rank] for rank in sorted(kept)]


def _short_words(texts: Sequence[str]) -> Iterator[str]:
    """The trainer's time grows with the square of a word's length, so long ones are broken up."""
    for text in texts:
        start = 0
        for long_word in _LONG_WORD.finditer(text):
            yield text[start : long_word.end()]
            start = long_word.end()
        yield text[start:]
