"""What the engine is asked, in token ids, and what it answers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from lm.config.model import ModelConfig
from lm.errors import UserError, require_at_least
from lm.tokenizer.base import Tokenizer

FinishReason = Literal["length", "stop", "end_of_text"]
MAX_BEAMS = 128
MAX_LENGTH_PENALTY = 10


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


@dataclass(frozen=True)
class Generation:
    text: str
    tokens: list[int]  # without an end token; with those that spelled a stop string
    logprob: float  # of all that was drawn, before any filter or temperature
    finish_reason: FinishReason
    logprobs: Sequence[float] = ()  # of each of `tokens`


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
        raise UserError(
            f"The text {tokenizer.decode(prompt[:8])!r}... has {len(prompt):,} tokens, and the "
            f"encoder reads at most {config.context - 1:,}. Split it into sentences, and give "
            "--prompts a file with one on each line."
        )
    return (*prompt, tokenizer.eos), (config.first_input(tokenizer.eos),)
