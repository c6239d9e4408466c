"""A model whose weights are in memory: text in, and text or scores out."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

from lm.config.base import SamplingPrecision
from lm.data.template import Template
from lm.exchange.hf.generation_config import GenerationDefaults
from lm.exchange.models import StoredModel
from lm.inference.engine import Engine
from lm.inference.handle import ModelHandle, read_engine
from lm.inference.options import DRAWING, GenerationOptions, check_options
from lm.inference.pool import KeptCache
from lm.inference.prompting import Prompt, Prompting, TaskWrapper, prompting_for
from lm.inference.requests import FinishReason, Score
from lm.runs.folder import RunFolder
from lm.runtime.devices import local_devices


@dataclass(frozen=True)
class Sample:
    """One continuation of a prompt."""

    prompt: str
    """Of a conversation, its last message."""
    text: str
    """The continuation alone, without any stop string; with a task, the answer."""
    tokens: list[int]
    """The ids that were drawn, with those of a stop string and without an end token."""
    finish_reason: FinishReason
    tokens_per_second: float
    """Of the whole call, compilation included."""
    logprobs: list[float]
    """Of each of `tokens`, in nats, before any temperature, filter or penalty."""


@dataclass(eq=False)
class LoadedModel:
    name: str
    engine: Engine
    template: Template | None = None
    run: RunFolder | None = None
    generation: GenerationDefaults = field(default_factory=GenerationDefaults)
    scores_in_float32: bool = True  # whatever the precision in which it generates
    _conversation: KeptCache = field(default_factory=KeptCache)

    @property
    def handle(self) -> ModelHandle:
        run = self.run if self.run and self.run.exists() else None
        config, tokenizer = self.engine.config, self.engine.tokenizer
        return ModelHandle(self.name, config, tokenizer, self.template, run, lambda *_: self.scorer)

    @cached_property
    def scorer(self) -> Engine:
        self.engine.check_can_measure()
        return self.engine.in_float32() if self.scores_in_float32 else self.engine

    @cached_property
    def prompting(self) -> Prompting:
        return prompting_for(self.handle)

    def score(self, pairs: Iterable[tuple[str, str]]) -> list[Score]:
        prompting = self.prompting
        requests = [prompting.score_request(*pair) for pair in pairs]
        scores = dict(self.scorer.score(requests))
        return [scores[n] for n in range(len(requests))]

    def stream(
        self, prompt: Prompt, options: GenerationOptions, task: TaskWrapper | None = None
    ) -> Iterator[str]:
        prompting = self.prompting.for_call(options, task)
        options = self.with_defaults(options)
        check_options(options)
        request = next(prompting.requests(prompt, options))
        return prompting.answer_in_pieces(self.engine.stream(request, self._cache_for(prompt)))

    def samples(
        self,
        prompts: Sequence[Prompt | None],
        count: int,
        options: GenerationOptions,
        task: TaskWrapper | None = None,
        *,
        in_groups: bool = False,
    ) -> Iterator[Sample]:
        """`count` samples of each prompt, in order. None, for a blank row, gets empty samples.

        In groups, they appear as they are made, and any number fits in memory.
        """
        prompting = self.prompting.for_call(options, task)
        options = self.with_defaults(options)
        check_options(options, count)
        prompting.check_all(prompts, options)
        given = (p for p in prompts if p is not None and not prompting.is_blank(p))
        made = self._generate(prompting, given, count, options, in_groups)
        for prompt in prompts:
            for _ in range(count):
                if prompt is None or prompting.is_blank(prompt):
                    yield Sample(str(prompt or ""), "", [], "stop", 0, [])
                else:
                    yield next(made)

    def _generate(
        self,
        prompting: Prompting,
        prompts: Iterable[Prompt],
        count: int,
        options: GenerationOptions,
        in_groups: bool,
    ) -> Iterator[Sample]:
        at_once = self.engine.busy_requests if in_groups else None
        waiting = (
            (prompt, request)
            for prompt in prompts
            for request in itertools.islice(prompting.requests(prompt, options), count)
        )
        while group := list(itertools.islice(waiting, at_once)):
            asked = [prompt for prompt, _ in group]
            requests = [request for _, request in group]
            started = time.perf_counter()
            answers = dict(self.engine.generate(requests, kept=self._cache_for(asked[0])))
            seconds = time.perf_counter() - started
            speed = sum(len(answer.tokens) for answer in answers.values()) / seconds
            for n, prompt in enumerate(asked):
                yield Sample(
                    prompt if isinstance(prompt, str) else prompt[-1]["content"],
                    prompting.answer(answers[n].text),
                    answers[n].tokens,
                    answers[n].finish_reason,
                    speed,
                    list(answers[n].logprobs),
                )

    def with_defaults(self, options: GenerationOptions) -> GenerationOptions:
        """An imported model's own defaults fill the gaps. A task keeps to its benchmark's."""
        if options.get("task"):
            return options
        defaults: dict[str, Any] = self.generation.defaults()
        if options.get("beams"):  # A search draws nothing.
            defaults = {name: value for name, value in defaults.items() if name not in DRAWING}
        if options.get("json_schema") is not None:  # The schema says where the text ends.
            del defaults["stop"]
        given = {name: value for name, value in options.items() if value not in (None, [])}
        return cast(GenerationOptions, {**options, **defaults, **given})

    def _cache_for(self, prompt: Prompt) -> KeptCache | None:
        """A conversation's next turn starts with the same tokens, so their cache is kept."""
        return None if isinstance(prompt, str) else self._conversation


def load_model(stored: StoredModel, precision: SamplingPrecision = "auto") -> LoadedModel:
    engine = read_engine(stored, precision, local_devices())
    return LoadedModel(
        stored.name,
        engine,
        stored.template,
        stored.run,
        stored.generation,
        scores_in_float32=precision == "auto",
    )
