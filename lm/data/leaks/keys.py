"""Twins that are too short to tell by shingles, and are known by keys instead."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, takewhile

import numpy as np
from jaxtyping import Float

from lm.data.leaks import ranges
from lm.data.leaks.blocks import BlockReader, LetterBlock
from lm.data.leaks.letters import SHINGLE
from lm.data.leaks.ranges import Ranges
from lm.data.leaks.stream import TokenStream
from lm.data.store.schema import Contents
from lm.data.token_records import TokenRecord
from lm.errors import UserError
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.chat import encode_chat

Key = tuple[bytes, ...]
READ_AT_ONCE = 1024  # examples
# Spacing and quotation marks do not make a prompt another one, but "1 23" is not "12 3".
_IGNORED = re.compile(r"""(?<!\d) | (?!\d)|["'`´‘’‚“”„«»‹›]""")


SHORT_TEXT = 2 * SHINGLE  # letters
SHORTEST_PART = 12
_DATE = re.compile(rb"\d{6,}")

Keyed = tuple[int, int, set[Key]]  # a text's start and stop, and its keys
# It is told whether the stream is the held-out one.
KeysOf = Callable[[TokenStream, bool], Iterable[Keyed]]


class KeyIndex:
    """A held-out text and a training text are twins if they have a key in common."""

    def __init__(self, held_out: TokenStream, keys_of: KeysOf):
        self._keys_of = keys_of
        found = list(keys_of(held_out, True))
        self._texts = np.array([each[:2] for each in found], np.int64).reshape(-1, 2)
        self._keys = [keys for *_, keys in found]
        self._copies = Counter({key: 0 for keys in self._keys for key in keys})

    def add(self, training: TokenStream) -> None:
        if self._keys:
            for *_, keys in self._keys_of(training, False):
                self._copies.update(keys & self._copies.keys())

    def seen(self) -> Ranges:
        return ranges.union(self._texts[self._counts() > 0])

    def copies_of(self, held: Ranges) -> Float[np.ndarray, " ranges"]:
        """Each of `held` lies within one text."""
        totals = np.append(0, np.cumsum(self._counts()))
        return np.diff(totals[np.searchsorted(self._texts[:, 0], held)])[:, 0]

    def twins_in(self, training: TokenStream, held: Ranges) -> Ranges:
        chosen = np.flatnonzero(ranges.contain(held, self._texts[:, 0]))
        wanted = {key for n in chosen.tolist() for key in self._keys[n]}
        texts = self._keys_of(training, False) if wanted else ()
        twins = [(start, stop) for start, stop, keys in texts if not wanted.isdisjoint(keys)]
        return ranges.union(np.array(twins, np.int64).reshape(-1, 2))

    def _counts(self) -> Float[np.ndarray, " texts"]:
        return np.array([max(self._copies[key] for key in keys) for keys in self._keys], float)


def short_text_keys(reader: BlockReader, stream: TokenStream, is_held_out: bool) -> Iterator[Keyed]:
    """Two are twins if one is the other's first or last half or more, whatever date opens them."""

    def short_texts(block: LetterBlock) -> list[tuple[int, int, bytes]]:
        edges = block.letters.edges[1:]  # What comes before the first separator is only a part.
        chosen = np.flatnonzero((np.diff(edges) <= SHORT_TEXT) & block.owns(edges[:-1]))
        starts, stops = edges[chosen], edges[chosen + 1]
        letters = block.letters.letters
        texts = [letters[a + 1 : b].tobytes() for a, b in zip(starts, stops, strict=True)]
        firsts, ends = block.tokens_at(starts).tolist(), block.tokens_at(stops).tolist()
        return list(zip(firsts, ends, texts, strict=True))

    for start, stop, text in chain.from_iterable(reader.map(short_texts, stream)):
        if (date := _DATE.match(text)) and len(text) - date.end() >= SHORTEST_PART:
            text = text[date.end() :]
        if not text:
            continue
        sizes = range(max(SHORTEST_PART, (len(text) + 1) // 2), min(len(text), SHINGLE))
        parts = [part for size in sizes for part in (text[:size], text[-size:])]
        # A part must meet a whole text, since two that only end alike may be a form's entries.
        own, other = (b"held", b"trained") if is_held_out else (b"trained", b"held")
        yield start, stop, {(text,), (own, text), *((other, part) for part in parts)}


def answer_keys(stream: TokenStream, is_held_out: bool) -> Iterator[Keyed]:
    """Two are twins if they have the same prompt, or the same texts in either order.

    A conversation is also the twin of one that differs only in its system turn, or that goes on.
    """
    opening = _user_turn_opening(stream.tokenizer)
    for start, stop, record in _records_in(stream):
        turns = list(_keys_of_turns(record, stream.tokenizer, opening))
        yield start, stop, turns[-1] if is_held_out else set().union(*turns)


def label_keys(stream: TokenStream, is_held_out: bool) -> Iterator[Keyed]:
    """Two are twins if they have the same texts, in either order and under any label."""
    for start, stop, record in _records_in(stream):
        texts, _ = record.labelled(is_pair=True)
        plain = [_plain(stream.tokenizer.decode(ids.tolist())) for ids in texts]
        yield start, stop, {tuple(sorted(plain))}


def example_keys(stream: TokenStream, is_held_out: bool) -> Iterable[Keyed]:
    return _EXAMPLE_KEYS[stream.contents](stream, is_held_out)


_EXAMPLE_KEYS: dict[Contents, KeysOf] = {
    "documents": lambda stream, is_held_out: (),
    "answers": answer_keys,
    "labels": label_keys,
}


def holds_conversations(examples: TokenStream) -> bool:
    if not (opening := _user_turn_opening(examples.tokenizer)):
        return False
    first = examples.tokens.read(*examples.texts[0].tolist())
    return opening in _plain(examples.tokenizer.decode(first.tolist()))


def _records_in(stream: TokenStream) -> Iterator[tuple[int, int, TokenRecord]]:
    """Each with its start and its stop."""
    for first in range(0, len(stream.texts), READ_AT_ONCE):
        some = stream.texts[first : first + READ_AT_ONCE]
        offset, end = int(some[0, 0]), int(some[-1, 1])
        tokens, marks = stream.tokens.read(offset, end), stream.marks.read(offset, end)
        for start, stop in some.tolist():
            within = slice(start - offset, stop - offset)
            yield start, stop, TokenRecord(tokens[within], marks[within])


def _keys_of_turns(record: TokenRecord, tokenizer: Tokenizer, opening: bytes) -> Iterator[set[Key]]:
    """Of each answer. The hashes run on from turn to turn, so a long conversation is read once."""
    whole, after_system = hashlib.sha256(), hashlib.sha256()
    read = 0
    for start, stop in record.answers():
        prompt = _plain(tokenizer.decode(record.tokens[read:start].tolist()))
        answer = _plain(tokenizer.decode(record.tokens[start : stop - 1].tolist()))
        whole.update(prompt)
        after_system.update(prompt if read else prompt[max(0, prompt.find(opening)) :])
        texts = after_system.digest(), hashlib.sha256(answer).digest()
        yield {(whole.digest(),), tuple(sorted(texts))}
        whole.update(answer)
        after_system.update(answer)
        read = stop


def _plain(text: str) -> bytes:
    words = unicodedata.normalize("NFKC", text).casefold().split()
    return _IGNORED.sub("", " ".join(words)).encode()


def _user_turn_opening(tokenizer: Tokenizer) -> bytes:
    """What the chat template writes before a user's words, with or without a system turn."""
    user, system = {"role": "user", "content": "Hello"}, {"role": "system", "content": "Yes"}

    def before_the_user(*chat: dict[str, str]) -> str:
        return tokenizer.decode(encode_chat(tokenizer, chat)).rpartition("Hello")[0]

    with suppress(UserError):  # It has no template, or one that takes no system turn.
        alone, second = before_the_user(user), before_the_user(system, user)
        backwards = zip(reversed(alone), reversed(second), strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], backwards)))
        return _plain(alone[len(alone) - shared :])
    return b""
