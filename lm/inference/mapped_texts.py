"""How each kind of model gets a text whose attention is mapped, and what it expects of that."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from lm.config import kinds
from lm.config.model import ModelConfig
from lm.errors import UserError
from lm.inference.alignment import END, START
from lm.inference.encoding import hidden_logprobs, padded_length, with_hidden
from lm.inference.engine import Engine
from lm.inference.handle import ModelHandle
from lm.inference.prompting import prompting_for
from lm.inference.requests import split_source
from lm.model.decoder import Decoder, RunBlocks
from lm.model.encoder import EncoderDecoder
from lm.model.masks import CAUSAL, Mask
from lm.model.side_inputs import Encoded, Hidden, Positions
from lm.tokenizer.base import MASK
from lm.tokenizer.framing import with_masks
from lm.tokenizer.labels import label_of, labels

MAX_TOKENS = 256
MAX_WEIGHTS = 40_000_000  # A page of more than some 50 MB opens too slowly.
PREDICTIONS = 5


class TokenRow(NamedTuple):
    """A text as one stack of blocks gets it."""

    ids: list[int]
    tokens: list[str]  # for display
    padded: Int[Array, "1 time"]
    positions: Positions
    mask: Mask


class Expectations(NamedTuple):
    """For each token. `lm.AttentionMaps` explains them."""

    surprise: list[float | None]
    predictions: list[list[tuple[str, float]]]


def longest_text(config: ModelConfig) -> int:
    fitting = int((MAX_WEIGHTS / (config.attention_layers * config.heads)) ** 0.5)
    return min(MAX_TOKENS, config.context, fitting)


def check_length(count: int, config: ModelConfig, what: str = "text") -> None:
    most = longest_text(config)
    if count > most:
        why = ", its context" if most == config.context else ""
        raise UserError(
            f"The {what} has {count:,} tokens, and this model's attention maps take at most "
            f"{most}{why}. Give a shorter one."
        )


class MappedText(ABC):
    def __init__(self, model: ModelHandle, text: str, target: str | None):
        self._model = model
        self._take_target(target)
        self._take_text(text)

    def _take_target(self, target: str | None) -> None:
        if target is not None:
            raise UserError("--target is for an encoder-decoder. Give this model one text.")

    @abstractmethod
    def _take_text(self, text: str) -> None: ...

    @abstractmethod
    def rows(self, engine: Engine) -> tuple[TokenRow, TokenRow | None]:
        """What the model's main stack gets, and what its encoder does, if it has one."""

    def encode(self, engine: Engine, run: RunBlocks) -> Encoded | None:
        return None

    def expectations(self, engine: Engine, x: Hidden, ids: list[int]) -> Expectations:
        """`x` is what the last block made of `ids`."""
        return self._expect(engine, x, ids) if engine.config.predicts_tokens else _nothing(ids)

    def _expect(self, engine: Engine, x: Hidden, ids: list[int]) -> Expectations:
        """Each token's surprise given those before it, and the likeliest tokens after it."""
        logits = jax.jit(Decoder.unembed)(engine.decoder, x)[:, : engine.vocab_size]
        logprobs = np.asarray(jax.nn.log_softmax(logits))[: len(ids)]
        if not np.isfinite(logprobs).all():
            raise UserError(
                f"{self._model.full_name} gives numbers that are not finite, so its weights are "
                "damaged."
            )
        bits = -logprobs[range(len(ids) - 1), ids[1:]] / np.log(2)
        return Expectations([None, *bits.tolist()], [_likeliest(engine, row) for row in logprobs])


class _OneSided(MappedText):
    def _take_text(self, text: str) -> None:
        self._ids = list(self._model.tokenizer.encode_prompt(text))
        check_length(len(self._ids), self._model.config)

    def rows(self, engine: Engine) -> tuple[TokenRow, None]:
        return _row(engine, self._ids, labels(engine.tokenizer, self._ids)), None


class _TwoSided(MappedText):
    """For BERT, and XLNet's content stream."""

    def _take_text(self, text: str) -> None:
        config, tokenizer = self._model.config, self._model.tokenizer
        self._ids, self._blanks = with_masks(text, config.family, tokenizer)
        check_length(len(self._ids), config)
        # The id of [MASK] may be one that the tokenizer cannot spell.
        self._readable = [
            tokenizer.end_of_text if n in self._blanks else i for n, i in enumerate(self._ids)
        ]

    def rows(self, engine: Engine) -> tuple[TokenRow, None]:
        engine.check_ids(self._readable)
        tokens = labels(engine.tokenizer, self._readable)
        for place in self._blanks:
            tokens[place] = MASK
        hidden = np.isin(np.arange(padded_length(engine, len(tokens))), self._blanks)
        no_places = np.zeros((1, 0), np.int32)
        given = with_hidden(engine, self._readable, hidden[None], no_places)
        return TokenRow(self._ids, tokens, given.ids, given.positions, given.mask), None

    def _expect(self, engine: Engine, x: Hidden, ids: list[int]) -> Expectations:
        """Each token is hidden in a pass of its own, together with the text's blanks."""
        expected = _nothing(ids)
        special = engine.tokenizer.special_ids
        places = [n for n, i in enumerate(ids) if n in self._blanks or i not in special]
        if not places or len(ids) <= len(self._blanks) + 1:
            return expected
        own = np.eye(len(ids), dtype=bool)[places]
        hidden = own | np.isin(np.arange(len(ids)), self._blanks)
        found = hidden_logprobs(engine, self._readable, hidden)[own[hidden]]
        for place, logprobs in zip(places, found, strict=True):
            expected.predictions[place] = _likeliest(engine, logprobs)
            if place not in self._blanks:
                expected.surprise[place] = float(-logprobs[ids[place]] / np.log(2))
        return expected


class _Translated(MappedText):
    """The encoder gets the text. The decoder gets the target, or else its own translation."""

    def _take_target(self, target: str | None) -> None:
        self._target = None
        if target is not None:
            self._target = self._model.tokenizer.encode(target.strip())
            check_length(len(self._target) + 1, self._model.config, "target")

    def _take_text(self, text: str) -> None:
        model = self._model
        self._request = next(prompting_for(model).requests(text, {}))
        self._source, self._start = split_source(
            self._request.prompt, model.tokenizer, model.config
        )
        check_length(len(self._source), model.config)

    def rows(self, engine: Engine) -> tuple[TokenRow, TokenRow]:
        target = self._target
        if target is None:
            [(_, answer)] = engine.generate([self._request])
            target = answer.tokens[: longest_text(engine.config) - 1]  # It may never end.
        row = _row(engine, [*self._start, *target], [START, *labels(engine.tokenizer, target)])
        # A target's tokens see the source's tokens that have their segment id.
        mask = Mask(causal=True, segment_ids=jnp.ones_like(row.padded))
        return row._replace(mask=mask), self._source_row(engine)

    def encode(self, engine: Engine, run: RunBlocks) -> Encoded:
        row = self._source_row(engine)
        return cast(EncoderDecoder, engine.decoder).encode(
            row.padded, row.mask.segment_ids, run=run
        )

    def _source_row(self, engine: Engine) -> TokenRow:
        row = _row(engine, self._source, [*labels(engine.tokenizer, self._request.prompt), END])
        is_text = row.positions < len(self._source)
        return row._replace(mask=Mask(segment_ids=is_text.astype(np.int32)))


_BY_KIND: dict[kinds.ModelKind, type[MappedText]] = {
    kinds.CAUSAL: _OneSided,
    kinds.MASKED: _TwoSided,
    kinds.PERMUTATION: _TwoSided,
    kinds.ENCODER_DECODER: _Translated,
}


def mapped_text(model: ModelHandle, text: str, target: str | None) -> MappedText:
    return _BY_KIND[kinds.pretrained_kind(model.config)](model, text, target)


def _row(engine: Engine, ids: Sequence[int], tokens: list[str]) -> TokenRow:
    engine.check_ids(ids)
    padded = np.zeros((1, padded_length(engine, len(ids))), np.int32)
    padded[0, : len(ids)] = ids
    positions = np.arange(padded.size)[None]
    return TokenRow(list(ids), tokens, jnp.asarray(padded), jnp.asarray(positions), CAUSAL)


def _nothing(ids: list[int]) -> Expectations:
    return Expectations([None] * len(ids), [[] for _ in ids])


def _likeliest(engine: Engine, logprobs: Float[np.ndarray, " vocab"]) -> list[tuple[str, float]]:
    best = np.argsort(-logprobs)[:PREDICTIONS]
    return [(label_of(engine.tokenizer, i), float(np.exp(logprobs[i]))) for i in best]
