"""Which held-out examples the training set has too. Most are too short to tell by shingles."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile

import numpy as np
from jaxtyping import Float

from lm.data.leaks import ranges
from lm.data.leaks.ranges import Ranges
from lm.data.leaks.stream import Stream
from lm.data.records import TokenRecord
from lm.errors import UserError
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.chat import encode_chat

Key = tuple[bytes, ...]
READ_AT_ONCE = 1024  # examples
# Spacing and quotation marks do not make a prompt another one, but "1 23" is not "12 3".
_IGNORED = re.compile(r"""(?<!\d) | (?!\d)|["'`´‘’‚“”„«»‹›]""")


class PromptIndex:
    """Two examples are twins if they have the same prompt, or the same texts in either order.

    A conversation is also the twin of one that differs only in its system turn.
    """

    def __init__(self, held_out: Stream):
        self._examples = held_out.texts
        self._keys = [turns[-1] for turns in _keys_of(held_out)]
        self._copies = Counter({key: 0 for keys in self._keys for key in keys})

    def add(self, training: Stream) -> None:
        for turns in _keys_of(training):
            self._copies.update({key for keys in turns for key in keys if key in self._copies})

    def seen(self) -> Ranges:
        return ranges.union(self._examples[self._counts() > 0])

    def copies_of(self, held: Ranges) -> Float[np.ndarray, " ranges"]:
        """`held` are single examples."""
        return self._counts()[np.searchsorted(self._examples[:, 0], held[:, 0])]

    def twins_in(self, training: Stream, held: Ranges) -> Ranges:
        chosen = np.flatnonzero(ranges.contain(held, self._examples[:, 0]))
        wanted = {key for n in chosen.tolist() for key in self._keys[n]}
        is_twin = [any(wanted & keys for keys in turns) for turns in _keys_of(training)]
        return ranges.union(training.texts[np.flatnonzero(is_twin)])

    def _counts(self) -> Float[np.ndarray, " examples"]:
        return np.array([max(self._copies[key] for key in keys) for keys in self._keys], float)


def holds_conversations(stream: Stream) -> bool:
    if stream.marks is None or not (opening := _user_turn_opening(stream.tokenizer)):
        return False
    first = stream.tokens.read(*stream.texts[0].tolist())
    return opening in _plain(stream.tokenizer.decode(first.tolist()))


def _keys_of(stream: Stream) -> Iterator[list[set[Key]]]:
    """For each example, the keys of each of its answers. Documents have none."""
    if stream.marks is None:
        return
    tokenizer, opening = stream.tokenizer, _user_turn_opening(stream.tokenizer)

    def plain(ids: np.ndarray) -> bytes:
        return _plain(tokenizer.decode(ids.tolist()))

    def answer_keys(record: TokenRecord) -> Iterator[set[Key]]:
        """The hashes run on from turn to turn, so that a long conversation is read once."""
        whole, after_system, read = hashlib.sha256(), hashlib.sha256(), 0
        for start, stop in record.answers():
            prompt, answer = (
                plain(record.tokens[read:start]),
                plain(record.tokens[start : stop - 1]),
            )
            whole.update(prompt)
            after_system.update(prompt if read else prompt[max(0, prompt.find(opening)) :])
            texts = after_system.digest(), hashlib.sha256(answer).digest()
            yield {(whole.digest(),), tuple(sorted(texts))}
            whole.update(answer)
            after_system.update(answer)
            read = stop

    for first in range(0, len(stream.texts), READ_AT_ONCE):
        some = stream.texts[first : first + READ_AT_ONCE]
        offset, end = int(some[0, 0]), int(some[-1, 1])
        tokens, marks = stream.tokens.read(offset, end), stream.marks.read(offset, end)
        for start, stop in (some - offset).tolist():
            record = TokenRecord(tokens[start:stop], marks[start:stop])
            if stream.is_labelled:
                texts, _ = record.labelled(is_pair=True)
                yield [{tuple(sorted(map(plain, texts)))}]
            else:
                yield list(answer_keys(record))


def _plain(text: str) -> bytes:
    words = unicodedata.normalize("NFKC", text).casefold().split()
    return _IGNORED.sub("", " ".join(words)).encode()


def _user_turn_opening(tokenizer: Tokenizer) -> bytes:
    """What the chat template writes before a user's words, with or without a system turn."""
    user, system = {"role": "user", "content": "Hello"}, {"role": "system", "content": "Yes"}
    with suppress(UserError):  # It has no template, or one that takes no system turn.
        alone, second = (
            tokenizer.decode(encode_chat(tokenizer, chat)).rpartition("Hello")[0]
            for chat in ([user], [system, user])
        )
        backwards = zip(reversed(alone), reversed(second), strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], backwards)))
        return _plain(alone[len(alone) - shared :])
    return b""
