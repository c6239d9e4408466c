"""What the rest of lm asks of a tokenizer, whichever library runs it."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Int, UInt32

from lm.errors import UserError
from lm.files import write_json

Ids = Sequence[int] | Int[np.ndarray, " tokens"]

FILE_NAME = "lm-tokenizer.json"
FORMAT_VERSION = 3
END_OF_TEXT = "<|endoftext|>"
MASK = "[MASK]"
SEPARATORS = (END_OF_TEXT, "<|end_of_text|>")  # of documents, in imported vocabularies

# tiktoken's regex engine overflows its stack on very long runs of white space.
LONGEST_CHUNK = 65_536
CONTEXT = 256  # the characters before a text that may decide its first tokens
# Qwen's and Llama's tokens join punctuation to a newline, so a cut there is the second choice.
_LAST_WORD_END = re.compile(r".*(?:\S(?= )|[^\W_](?=\n))|.*\S(?=\n)", re.DOTALL)


class UnknownCharacters(UserError):
    """Text that a vocabulary has no ids for."""


@dataclass(frozen=True)
class Metadata:
    """What an imported model says of its tokens. It decides no text's ids, so no fingerprint."""

    ends: tuple[int, ...] = ()  # the ids that end generation, with the main one first
    named: Mapping[str, int] = field(default_factory=dict)  # bos_token, pad_token and the like
    not_special: frozenset[int] = frozenset()  # added tokens that are words, not control tokens
    chat_template: str | None = None


class Tokenizer(ABC):
    kind: str
    end_of_text: int  # the id that goes between documents
    prefix: tuple[int, ...]  # the ids that the model expects before a text
    suffix: tuple[int, ...] = ()  # those that an imported file puts after a text
    metadata: Metadata = Metadata()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    @property
    def joins_spaces(self) -> bool:
        """Whether a token carries the space before its word."""
        return self.kind == "bpe"

    @property
    def adds_space(self) -> bool:
        """Whether a text's first token carries a space too, which the text does not have."""
        return False

    @property
    def eos(self) -> int:
        """The model's own main end id. A chat model's ends a turn, and not a document."""
        return self.metadata.ends[0] if self.metadata.ends else self.end_of_text

    @property
    def first_id(self) -> int:
        """The id that a document starts with."""
        return self.prefix[0] if self.prefix else self.end_of_text

    @property
    def end_ids(self) -> frozenset[int]:
        """Generation stops at any of these."""
        return frozenset((self.end_of_text, *self.metadata.ends))

    @property
    def chat_template(self) -> str | None:
        return self.metadata.chat_template

    @property
    def added_tokens(self) -> Mapping[str, int]:
        """The ids that a chat template writes by their spelling."""
        return {self.decode([self.end_of_text]): self.end_of_text}

    @property
    def special_ids(self) -> frozenset[int]:
        """Those that mark a place, and stand for no text."""
        return frozenset([self.end_of_text])

    @property
    def mask_id(self) -> int:
        """Of [MASK]. Most have none, and a masked model then has one more embedding for it."""
        return self.metadata.named.get("mask_token", self.vocab_size)

    @property
    def has_mask(self) -> bool:
        return self.mask_id < self.vocab_size

    @property
    def vocab_size(self) -> int:
        return len(self.byte_lengths)

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of all that decides its ids."""

    @property
    @abstractmethod
    def byte_lengths(self) -> UInt32[np.ndarray, " vocab"]:
        """How much text each id stands for. A special one counts as a one-byte separator."""

    @abstractmethod
    def encode_chunk(self, chunk: str) -> UInt32[np.ndarray, " tokens"]:
        """Encodes one of `chunks`' cuts. It builds no Python list, so threads run side by side."""

    @abstractmethod
    def piece(self, token: int) -> bytes:
        """The UTF-8 that an id adds to a text, which may be a part of a character."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """As `FILE_NAME`, for `load_tokenizer`."""

    def huggingface_record(self) -> dict[str, Any]:
        """What a tokenizer.json holds that gives the same ids."""
        raise UserError(f"lm cannot export a {self.kind} tokenizer.")

    def spelling(self, token: int) -> str:
        """How to show a token alone."""
        return self.decode([token])

    def lost_bytes(self, text: str, ids: Ids | None = None) -> int:
        """How much of a text is dropped, or becomes the unknown token. Its `ids` save time."""
        return 0

    def ending_also_at(self, ids: Iterable[int]) -> Self:
        return self.with_metadata(ends=tuple(dict.fromkeys((*self.metadata.ends, *ids))))

    def with_metadata(self, **changes: Any) -> Self:
        other = copy.copy(self)
        vars(other)["metadata"] = replace(self.metadata, **changes)  # Subclasses may be frozen.
        return other

    def encode_chunks(
        self, texts: Sequence[str], befores: Sequence[str]
    ) -> list[UInt32[np.ndarray, " _"]]:
        """Each as it follows the text before it, which is empty at a document's start."""
        return [self.encode_chunk(text) for text in texts]

    def for_thread(self) -> Self:
        return self

    def encode(self, text: str) -> list[int]:
        """The end-of-text marker in a text is ordinary text. No prefix is added."""
        return [i for chunk in chunks([text]) for i in self.encode_chunk(chunk).tolist()]

    def encode_after(self, before: str, text: str) -> list[int]:
        """The ids of a text that goes on from another, and so gets no space put before it."""
        return self.encode(text)

    def encode_ordinary(self, text: str) -> list[int]:
        """Even the spelling of a special token is ordinary text."""
        return self.encode(text)

    def encode_marked(self, text: str, mark: str, before: str = "") -> list[int]:
        """An added token's spelling gives its id, unless `mark` is before it. Marks are dropped.

        `before` is the text that it goes on from, as for `encode_after`.
        """
        ids = self.added_tokens
        spellings = "|".join(map(re.escape, sorted(ids, key=len, reverse=True)))
        encoded = []
        for n, part in enumerate(re.split(f"(?<!{re.escape(mark)})({spellings})", text)):
            is_token = n % 2 == 1
            encoded += [ids[part]] if is_token else self.encode_ordinary(part.replace(mark, ""))
        return encoded

    def encode_prompt(self, text: str) -> tuple[int, ...]:
        """With the prefix, if there is one. An empty prompt starts a document."""
        return (*self.prefix, *self.encode(text)) or (self.end_of_text,)

    def decode(self, ids: Iterable[int]) -> str:
        """As a continuation, so the space before the first word stays."""
        return b"".join(map(self.piece, ids)).decode("utf-8", "replace")

    def _save(self, folder: Path, record: dict[str, Any]) -> None:
        metadata = vars(self.metadata) | {"not_special": sorted(self.metadata.not_special)}
        record = record | {key: value for key, value in metadata.items() if value}
        write_json(folder / FILE_NAME, {"format_version": FORMAT_VERSION, **record})


def chunks_in_context(pieces: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each of `chunks`' cuts, after the end of the one before it."""
    before = ""
    for chunk in chunks(pieces):
        yield before, chunk
        before = chunk[-CONTEXT:]


def chunks(pieces: Iterable[str]) -> Iterator[str]:
    """Cuts a text at word ends, where no token can span the cut, however it arrived in pieces.

    Only a stretch of `LONGEST_CHUNK` characters with no word end is cut at an arbitrary place.
    """
    pending = ""
    for piece in pieces:
        pending += piece
        start = 0
        while len(pending) - start > LONGEST_CHUNK:
            word_end = _LAST_WORD_END.match(pending, start, start + LONGEST_CHUNK + 1)
            end = word_end.end() if word_end else start + LONGEST_CHUNK
            yield pending[start:end]
            start = end
        pending = pending[start:]
    if pending:
        yield pending
