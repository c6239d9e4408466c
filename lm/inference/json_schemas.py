"""Holding a text to a JSON schema. llguidance says which tokens may come next."""

from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool

from lm.errors import UserError
from lm.tokenizer.base import Tokenizer, UnknownCharacters

if TYPE_CHECKING:
    from llguidance import LLMatcher

# These overrule a schema's own `x-guidance`, so that no keyword goes unenforced. The white space is
# fixed, since a weak model would spend all its tokens on it.
_OPTIONS: Any = {
    "lenient": False,
    "coerce_one_of": False,
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
    # With \u, a key could come again under another spelling, and with a value of any type.
    "json_allowed_escapes": 'nrbtf\\"',
}


class SchemaMatcher:
    """One text's place in its schema."""

    allowed: Bool[np.ndarray, " vocab"]  # for its next token

    def __init__(self, matcher: "LLMatcher", vocab_size: int):
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._look_ahead()

    def advance(self, token: int) -> bool:
        """Takes the next token, and says whether the value is now complete."""
        self._matcher.consume_token(token)
        self._check()
        if self._matcher.is_stopped():
            return True
        self._look_ahead()
        return False

    def _look_ahead(self) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        self.allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)

    def _check(self) -> None:
        if self._matcher.is_error():
            reason, *_ = self._matcher.get_error().strip().splitlines()
            if reason == "NoExtensionBias":
                reason = "no token of the model's can come next."
            raise UserError(f"The JSON schema cannot be enforced: {reason:.300}")


class SchemaCompiler:
    """Makes matchers for one vocabulary, of which the model has the first `vocab_size` ids."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int):
        from llguidance import LLTokenizer, TokenizerWrapper

        self._vocab_size = vocab_size
        ends = sorted(token for token in tokenizer.end_ids if token < vocab_size)
        wrapper = TokenizerWrapper(_Vocabulary(tokenizer, vocab_size, ends))
        self._tokenizer = LLTokenizer(wrapper, eos_token=ends, slices=LLTokenizer.json_slices())
        self._at_start = lru_cache(maxsize=4)(self._compile)  # Many samples may share a schema.

    def matcher(self, schema: str) -> SchemaMatcher:
        return SchemaMatcher(self._at_start(schema).deep_copy(), self._vocab_size)

    def _compile(self, schema: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        try:
            grammar = LLMatcher.grammar_from_json_schema(schema, overrides=_OPTIONS)
        except ValueError as error:
            raise UserError(f"The JSON schema cannot be enforced: {error!s:.300}") from None
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)


class _Vocabulary:
    """A tokenizer as llguidance reads one."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, ends: list[int]):
        self._tokenizer = tokenizer
        self.eos_token_id = ends[0]
        self.tokens = [tokenizer.piece(token) for token in range(vocab_size)]
        special = {token for token in (*ends, *tokenizer.special_ids) if token < vocab_size}
        self.special_token_ids = sorted(special)
        self._ids = {piece: n for n, piece in enumerate(self.tokens) if n not in special}
        self._ordinary = frozenset(range(vocab_size)) - special

    def __call__(self, text: str) -> list[int]:
        """How the model would spell a part that the schema fixes, such as a key."""
        with suppress(UnknownCharacters):
            ids = self._tokenizer.encode_after("{", text)
            # A tokenizer may normalise the text, or take some of it for a special token.
            if self._ordinary.issuperset(ids) and self._tokenizer.decode(ids) == text:
                return ids
        return self._letter_by_letter(text)

    def _letter_by_letter(self, text: str) -> list[int]:
        """As far as the vocabulary can."""
        pieces = []
        for letter in map(str.encode, text):
            pieces += [letter] if letter in self._ids else [bytes([byte]) for byte in letter]
        return [self._ids[piece] for piece in takewhile(self._ids.__contains__, pieces)]
