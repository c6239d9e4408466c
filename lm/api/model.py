"""A loaded model: text in, text or scores out."""

import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, TypedDict, Unpack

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
from lm.zeroshot.prompts import Prompter
from lm.zeroshot.wrapping import TaskName, Wrapper

MAX_TOKENS = 200
SAMPLING = Sampling(temperature=0.8)


class Options(TypedDict, total=False):
    """How to generate. What is missing or None has its default, or with a task, the benchmark's."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    task: TaskName | None
    passage: str | None
    languages: Sequence[str] | None


@dataclass(frozen=True)
class Sample:
    """One continuation of a prompt."""

    prompt: str
    text: str
    """The continuation alone, without any stop string; with a task, the answer."""
    tokens: list[int]
    """The ids that were drawn, with those of a stop string and without end-of-text."""
    finish_reason: FinishReason
    tokens_per_second: float
    """Of the whole call, compilation included."""
    logprobs: list[float]
    """Of each of `tokens`, in nats, before any temperature, filter or penalty."""


class Model:
    """A language model, from `lm.load`."""

    def __init__(self, name: str, engine: Engine):
        self.name = name
        self._engine = engine
        self._noted: set[str] = set()

    def __repr__(self) -> str:
        return f"<lm.Model {self.name}: {self.parameter_count:,} parameters>"

    @property
    def context(self) -> int:
        """How many tokens it sees at once."""
        return self._engine.context

    @property
    def parameter_count(self) -> int:
        return count_parameters(self._engine.config)

    def generate(self, prompt: str = "", **options: Unpack[Options]) -> str:
        """What follows `prompt`. Temperature 0 is greedy; with no seed, each call differs."""
        return "".join(self.stream(prompt, **options))

    def stream(self, prompt: str = "", **options: Unpack[Options]) -> Iterator[str]:
        """The same text as `generate`, in pieces as it is made. A task's answer is one piece."""
        wrapper = check_options(options)
        [request] = self._requests(prompt, options, wrapper, 1)
        pieces = self._engine.stream(request)
        return iter([wrapper.answer("".join(pieces))]) if wrapper else pieces

    def sample(
        self, prompts: str | Iterable[str], *, num_samples: int = 1, **options: Unpack[Options]
    ) -> list[Sample]:
        """`num_samples` continuations of each prompt, in order, computed in batches."""
        if num_samples < 1:
            raise UserError(f"num-samples must be at least 1, not {num_samples}.")
        wrapper = check_options(options)
        texts = [prompts] if isinstance(prompts, str) else list(prompts)
        requests = [
            r for text in texts for r in self._requests(text, options, wrapper, num_samples)
        ]
        started = time.perf_counter()
        answers = dict(self._engine.generate(requests))
        speed = sum(len(a.tokens) for a in answers.values()) / (time.perf_counter() - started)
        return [
            Sample(
                texts[n // num_samples],
                wrapper.answer(answer.text) if wrapper else answer.text,
                answer.tokens,
                answer.finish_reason,
                speed,
                list(answer.logprobs),
            )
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
        self, prompt: str, options: Options, wrapper: Wrapper | None, count: int
    ) -> list[GenerationRequest]:
        if not isinstance(prompt, str):
            raise UserError("A prompt must be a string. For several at once, use Model.sample.")
        tokenizer, max_tokens = self._engine.tokenizer, options.get("max_tokens")
        if wrapper:
            query = wrapper.ask(prompt, Prompter(tokenizer, self.context), max_tokens)
            assert isinstance(request := query.request, GenerationRequest)
            if "cut_text" in query.shortened:
                self._note(f"the text's end is cut, to fit the context of {self.context} tokens.")
            elif "dropped_examples" in query.shortened:
                self._note(f"not all solved examples fit the context of {self.context} tokens.")
        else:
            tokens = prompt_tokens(tokenizer, prompt)
            request = GenerationRequest(tokens, max_tokens or MAX_TOKENS, SAMPLING)
            if tokenizer.kind == "bpe" and prompt.endswith(" "):
                self._note("a last space changes tokenization, and often spoils what follows.")
            if len(tokens) + request.max_tokens > self.context + 1:
                self._note(
                    f"whenever the text outgrows the context of {self.context} tokens, its last "
                    f"{self.context // 2} are kept."
                )
        request = _with_options(request, options)
        seed = secrets.randbits(63) if options.get("seed") is None else request.seed[0]
        return [replace(request, seed=(seed, n)) for n in range(count)]

    def _note(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            log.info("Note: %s", text)


def check_options(options: Options) -> Wrapper | None:
    """Refuses bad options, with no model needed, and returns their task if they have one."""
    for name in options.keys() - Options.__annotations__.keys():
        raise TypeError(f"There is no option {name}.")
    max_tokens = options.get("max_tokens")
    _with_options(GenerationRequest((0,), 1 if max_tokens is None else max_tokens), options)
    passage, languages = options.get("passage"), options.get("languages")
    if task := options.get("task"):
        return Wrapper(task, passage, languages)
    if passage is not None or languages is not None:
        raise UserError("A passage needs --task answer, and languages need --task translate.")
    return None


def _with_options(request: GenerationRequest, options: Options) -> GenerationRequest:
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    rules = {field.name: given[field.name] for field in fields(Sampling) if field.name in given}
    stop = given.get("stop", ())
    return replace(
        request,
        sampling=replace(request.sampling, **rules),
        stop=(*request.stop, *([stop] if isinstance(stop, str) else stop)),
        seed=(given.get("seed", 0),),
    )


def load(model: str | Path, *, precision: Precision = "auto") -> Model:
    """Opens a run folder, a checkpoint in one, a Hugging Face folder, or a hub model by name."""
    stored = find_model(model)
    return Model(stored.name, start_engine(stored, precision, local_devices()))


def start_engine(stored: StoredModel, precision: Precision, devices: Sequence[Device]) -> Engine:
    dtype = compute_dtype(precision, devices[0])
    decoder = assemble(stored.config, stored.read_parameters(), dtype)
    return Engine(decoder, stored.tokenizer, devices)
