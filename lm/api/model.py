"""A loaded model: text in, text or scores out."""

import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jax

from lm.config import Precision
from lm.devices import Device, compute_dtype, local_devices
from lm.errors import UserError, log
from lm.inference.engine import Engine
from lm.inference.requests import (
    FinishReason,
    GenerationRequest,
    Sampling,
    Score,
    prompt_tokens,
    score_request,
)
from lm.model.parameters import assemble, count_parameters
from lm.storage.models import StoredModel, find_model

MAX_TOKENS = 200
TEMPERATURE = 0.8


@dataclass(frozen=True)
class Sample:
    """One continuation of a prompt."""

    prompt: str
    text: str
    """The continuation alone, without any stop string."""
    tokens: list[int]
    """The ids that were drawn, with those of a stop string and without end-of-text."""
    finish_reason: FinishReason
    tokens_per_second: float
    """Of the whole call, compilation included."""


class Model:
    """A language model, from `lm.load`."""

    def __init__(self, name: str, engine: Engine):
        self.name = name
        self._engine = engine

    def __repr__(self) -> str:
        return f"<lm.Model {self.name}: {self.parameter_count:,} parameters>"

    @property
    def context(self) -> int:
        """How many tokens it sees at once."""
        return self._engine.context

    @property
    def parameter_count(self) -> int:
        return count_parameters(self._engine.decoder.config)

    def generate(
        self,
        prompt: str = "",
        *,
        max_tokens: int = MAX_TOKENS,
        temperature: float = TEMPERATURE,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> str:
        """What follows `prompt`. Temperature 0 is greedy; with no seed, each call differs."""
        [request] = self._requests(
            [prompt], max_tokens, Sampling(temperature, top_k, top_p), seed, stop
        )
        return "".join(self._engine.stream(request))

    def stream(
        self,
        prompt: str = "",
        *,
        max_tokens: int = MAX_TOKENS,
        temperature: float = TEMPERATURE,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> Iterator[str]:
        """The same text as `generate`, in pieces as it is made."""
        [request] = self._requests(
            [prompt], max_tokens, Sampling(temperature, top_k, top_p), seed, stop
        )
        return self._engine.stream(request)

    def sample(
        self,
        prompts: str | Iterable[str],
        *,
        num_samples: int = 1,
        max_tokens: int = MAX_TOKENS,
        temperature: float = TEMPERATURE,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> list[Sample]:
        """`num_samples` continuations of each prompt, in order, computed in batches."""
        if num_samples < 1:
            raise UserError(f"num-samples must be at least 1, not {num_samples}.")
        texts = [prompts] if isinstance(prompts, str) else list(prompts)
        sampling = Sampling(temperature, top_k, top_p)
        requests = self._requests(texts, max_tokens, sampling, seed, stop, num_samples)
        started = time.perf_counter()
        answers = dict(self._engine.generate(requests))
        speed = sum(len(a.tokens) for a in answers.values()) / (time.perf_counter() - started)
        return [
            Sample(texts[n // num_samples], answer.text, answer.tokens, answer.finish_reason, speed)
            for n, answer in sorted(answers.items())
        ]

    def score(self, pairs: Iterable[tuple[str, str]]) -> list[Score]:
        """How likely each (context, continuation) pair's continuation is."""
        requests = []
        for pair in pairs:
            if isinstance(pair, str):
                raise UserError('score takes a list of pairs, such as [("The sky is", " blue")].')
            requests.append(score_request(self._engine.tokenizer, *pair))
        scores = dict(self._engine.score(requests))
        return [scores[n] for n in range(len(requests))]

    def _requests(
        self,
        prompts: Sequence[str],
        max_tokens: int,
        sampling: Sampling,
        seed: int | None,
        stop: str | Sequence[str],
        num_samples: int = 1,
    ) -> list[GenerationRequest]:
        if not all(isinstance(prompt, str) for prompt in prompts):
            raise UserError("A prompt must be a string. For several at once, use Model.sample.")
        tokenizer = self._engine.tokenizer
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        requests = []
        for prompt in prompts:
            tokens = prompt_tokens(tokenizer, prompt)
            chosen = secrets.randbits(63) if seed is None else seed
            requests += [
                GenerationRequest(tokens, max_tokens, sampling, stops, (chosen, n))
                for n in range(num_samples)
            ]
        if tokenizer.kind == "bpe" and any(prompt.endswith(" ") for prompt in prompts):
            log.info("Note: a last space changes tokenization, and often spoils what follows.")
        if any(len(request.prompt) + max_tokens > self.context + 1 for request in requests):
            log.info(
                "Note: whenever the text outgrows the context of %d tokens, its last %d are kept.",
                self.context,
                self.context // 2,
            )
        return requests


def load(model: str | Path, *, precision: Precision = "auto") -> Model:
    """Opens a run folder, a checkpoint in one, a Hugging Face folder, or a hub model by name."""
    stored = find_model(model)
    return Model(stored.name, start_engine(stored, precision, local_devices()))


def start_engine(stored: StoredModel, precision: Precision, devices: Sequence[Device]) -> Engine:
    dtype = compute_dtype(precision, devices[0].platform)
    parameters = jax.device_put(dict(stored.read_parameters()), devices[0])
    return Engine(assemble(stored.config, parameters, dtype), stored.tokenizer, devices)
