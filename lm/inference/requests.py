"""What the engine is asked, in token ids, and what it answers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from lm.config.model import ModelConfig
from lm.errors import UserError, require_at_least
from lm.tokenizer.base import Tokenizer

FinishReason = Literal["length", "stop", "end_of_text"]
MAX_BEAMS = 128
MAX_LENGTH_PENALTY = 10
MAX_ALTERNATIVES = 20


class TooLong(UserError):
    """A prompt that the context, or the cache, cannot hold."""


@dataclass(frozen=True)
class Sampling:
    """How the next token is drawn. Temperature 0 is greedy; the other defaults change nothing."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"The temperature must be 0 or more, not {self.temperature}.")
        if not self.top_k >= 0:
            raise UserError(f"top-k must be 0 (no filter) or more, not {self.top_k}.")
        for name, share in (("top-p", self.top_p), ("min-p", self.min_p)):
            if not 0 <= share <= 1:
                raise UserError(f"{name} must be from 0 to 1, not {share}.")
        if not 0 < self.repetition_penalty < math.inf:
            raise UserError(
                f"The repetition penalty must be above 0, not {self.repetition_penalty}."
            )


@dataclass(frozen=True)
class GenerationRequest:
    prompt: tuple[int, ...]  # With an encoder, this is the source.
    max_tokens: int
    sampling: Sampling = Sampling()
    stop: tuple[str, ...] = ()
    seed: tuple[int, ...] = (0,)
    beams: int = 1
    length_penalty: float = 1.0  # A finished beam's score is divided by its length to this power.
    json_schema: str | None = None  # as JSON, for the text to follow

    def __post_init__(self) -> None:
        require_at_least("max-tokens", self.max_tokens, 1)
        if "" in self.stop:
            raise UserError("A stop string cannot be empty.")
        if min(self.seed) < 0:
            raise UserError(f"The seed must be 0 or more, not {min(self.seed)}.")
        if not 1 <= self.beams <= MAX_BEAMS:
            raise UserError(f"beams must be from 1 to {MAX_BEAMS}, not {self.beams}.")
        most = MAX_LENGTH_PENALTY
        if not abs(self.length_penalty) <= most:
            raise UserError(
                f"The length penalty must be from -{most} to {most}, not {self.length_penalty}."
            )
        if self.json_schema is not None and self.stop:
            raise UserError(
                "A stop string could cut the JSON short. Give it or a schema, not both."
            )
        if self.json_schema is not None and self.beams > 1:
            raise UserError("Beam search cannot follow a schema. Give beams or a schema, not both.")


@dataclass(frozen=True)
class Generation:
    text: str
    tokens: list[int]  # without an end token; with those that spelled a stop string
    logprob: float  # of all that was drawn, before any filter or temperature
    finish_reason: FinishReason
    logprobs: Sequence[float] = ()  # of each of `tokens`


class RankedToken(NamedTuple):
    """A token, and the likeliest ones in its place, in order, with their log-probabilities."""

    token: int
    logprob: float
    best: list[tuple[int, float]]


@dataclass(frozen=True)
class Progress:
    """What one step of the scheduler added to a request."""

    text: str = ""  # that is now certain to be in the answer
    ranked: Sequence[RankedToken] = ()  # those drawn, an end token too, if they were asked for
    ranked_prompt: Sequence[RankedToken] = ()  # all of its tokens but the first, given once
    answer: Generation | None = None  # once it has finished
    error: UserError | None = None  # which ends it too

    @property
    def is_last(self) -> bool:
        return self.answer is not None or self.error is not None


@dataclass(frozen=True)
class ScoreRequest:
    tokens: tuple[int, ...]
    scored: int  # how many of the last tokens count. With an encoder, the rest are the source.
    stride: int | None = None  # tokens between windows, where the context cannot hold them all


@dataclass(frozen=True)
class Score:
    """How likely a continuation is."""

    logprob: float
    """The sum over its tokens, in nats."""
    token_count: int
    greedy: bool
    """Whether each of its tokens was the model's first choice."""
    last_greedy: bool
    """Whether its last token was."""


def score_request(
    tokenizer: Tokenizer, context: str, continuation: str, stride: int | None = None
) -> ScoreRequest:
    # Tokens carry the space before a word, so a context's last spaces belong to what follows.
    trimmed = context.rstrip() if continuation else context
    scored = tokenizer.encode_after(trimmed, context[len(trimmed) :] + continuation)
    return ScoreRequest((*tokenizer.encode_prompt(trimmed), *scored), len(scored), stride)


def split_source(
    prompt: tuple[int, ...], tokenizer: Tokenizer, config: ModelConfig
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """What the encoder reads, if there is one, and what the decoder starts from."""
    if not config.encoder_layers:
        return (), prompt
    if len(prompt) >= config.context:
        raise TooLong(
            f"The text {tokenizer.decode(prompt[:8])!r}... has {len(prompt):,} tokens, and the "
            f"encoder reads at most {config.context - 1:,}. Split it into sentences, and give "
            "each as a prompt of its own. `lm sample --prompts` reads one from each line."
        )
    return (*prompt, tokenizer.eos), (config.first_input(tokenizer.eos),)
