"""Running a tokenizer.json so that the caller says which spellings give special tokens.

`tokenizers` finds every special token in a text, or none. So the copy that runs knows each only
with a key before it, which no text holds, and we put the key where a token is wanted.
"""

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np
from jaxtyping import UInt32

from lm.tokenizer.base import CONTEXT, UnknownCharacters
from lm.tokenizer.bpe import without_surrogates
from lm.tokenizer.bytelevel import added_token
from lm.tokenizer.contents import algorithm_of, open_backend, without_gaps
from lm.upgrades import Json

IdArray = UInt32[np.ndarray, " _"]

# Braille: normalisers leave it alone, and it is no word to a `single_word` token beside it.
_KEY = "".join(chr(0x2800 + byte) for byte in secrets.token_bytes(12))
_JOINS_NOTHING = "\ue000"  # a character for private use


class Backend:
    def __init__(self, record: Json, size: int, added: Mapping[str, int], special: frozenset[int]):
        """As in Transformers, `added` may have tokens that only the settings name."""
        self._added = added
        self._special = special
        self._spelled = re.compile("|".join(map(re.escape, added)))
        listed = {token["id"]: token for token in record["added_tokens"]}
        tokens = [listed.get(i) or added_token(i, s, special=True) for s, i in added.items()]

        # This one finds the added tokens by the file's rules, and calls all else unknown.
        nothing = {"type": "WordLevel", "vocab": {_KEY: 0}, "unk_token": _KEY}
        numbered = [token | {"id": n} for n, token in enumerate(tokens, start=1)]
        self._found = [_KEY, *added]
        self._finder = open_backend(
            {"model": nothing, "added_tokens": numbered, "normalizer": record.get("normalizer")}
        )

        keyed = {s: _KEY + s if i in special else s for s, i in added.items()}
        changes: Json = dict.fromkeys(("post_processor", "padding", "truncation"))
        changes["model"] = _keyed_model(record["model"], keyed)
        changes["added_tokens"] = [token | {"content": keyed[token["content"]]} for token in tokens]
        self._running = open_backend(record | changes)
        # It numbers the added tokens by itself, so this gives the file's id for each of its own.
        self._file_ids = np.arange(size + len(added), dtype=np.uint32)
        for spelling, i in added.items():
            self._file_ids[self._running.token_to_id(keyed[spelling])] = i

    def encode(
        self, pairs: Sequence[tuple[str, str]], as_text: frozenset[int], mark: str = ""
    ) -> list[IdArray]:
        """The ids of each pair's second text, as it follows the first and so gets no added space.

        A special token stays text if it is among `as_text`, or if `mark` is before it.
        """
        pairs = [(before[-CONTEXT:], text) for before, text in pairs]
        encoded = self._run([tail + text for tail, text in pairs], as_text, mark)
        for n, (tail, text) in enumerate(pairs):
            if not tail:
                continue
            [head] = self._run([tail], as_text, mark)
            whole = encoded[n]
            if not _starts_with(whole, head):  # A token spans the cut.
                head, whole = self._run([_JOINS_NOTHING, _JOINS_NOTHING + text], as_text, mark)
            encoded[n] = whole[len(head) :] if _starts_with(whole, head) else whole
        return encoded

    def spans(self, text: str) -> Iterator[tuple[int, str]]:
        """Each id of a plain text, with the part of the text that it stands for."""
        found = self._running.encode(text)
        parts = (text[start:end] for start, end in found.offsets)
        return zip(self._file_ids[found.ids].tolist(), parts, strict=True)

    def normalize(self, text: str) -> str:
        normalizer = self._running.normalizer
        return str(normalizer.normalize_str(text)) if normalizer else text

    def decode_inside(self, spelling: str) -> str:
        """A decoder treats the first token and the last differently, so this one is neither."""
        decoder = self._running.decoder
        decode = decoder.decode if decoder else " ".join
        left = decode(["a"])
        right = decode(["a", "a"]).removeprefix(left)
        return str(decode(["a", spelling, "a"])).removeprefix(left).removesuffix(right)

    def _run(self, texts: Sequence[str], as_text: frozenset[int], mark: str = "") -> list[IdArray]:
        keyed = [self._with_keys(without_surrogates(text), as_text, mark) for text in texts]
        try:
            encoded = self._running.encode_batch_fast(keyed)
        except Exception as error:  # It has no narrower type.
            raise UnknownCharacters(f"The tokenizer has no token for some text: {error}.") from None
        return [self._file_ids[each.ids] for each in encoded]

    def _with_keys(self, text: str, as_text: frozenset[int], mark: str) -> str:
        """With the key before each special token that is to give its id."""
        parts = text.split(mark) if mark else [text]
        text = "".join(parts)
        if as_text >= self._special or not self._spelled.search(text):
            return text
        marked = set(accumulate(map(len, parts[:-1])))
        found = self._finder.encode(text)
        cuts = []
        for number, (start, end) in zip(found.ids, found.offsets, strict=True):
            spelling = self._found[number]
            token = self._added.get(spelling)
            place = text.find(spelling, start, end)
            is_wanted = token in self._special and token not in as_text
            if is_wanted and place >= 0 and place not in marked:
                cuts.append(place)
        return _KEY.join(text[a:b] for a, b in pairwise([0, *cuts, len(text)]))


def _keyed_model(model: Json, keyed: Mapping[str, str]) -> Json:
    """All kinds but a BPE would find a special token in their own vocabulary, by its letters."""
    if algorithm_of(model) == "unigram":
        return model | {"vocab": [(keyed.get(s, s), score) for s, score in model["vocab"]]}
    vocabulary = without_gaps(model["vocab"])
    if algorithm_of(model) == "bpe":
        return model | {"vocab": vocabulary, "dropout": None}
    vocabulary = {keyed.get(s, s): i for s, i in vocabulary.items()}
    return model | {
        "vocab": vocabulary,
        "unk_token": keyed.get(model["unk_token"], model["unk_token"]),
    }


def _starts_with(ids: IdArray, head: IdArray) -> bool:
    return np.array_equal(ids[: len(head)], head)
