"""A loaded model: text in, text or scores out."""

import itertools
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Unpack, cast

from lm.api.options import DRAWING, GenerationOptions, check_options
from lm.api.prompting import Prompt, Prompting
from lm.config.base import Precision
from lm.config.kinds import check_use
from lm.errors import UserError
from lm.evaluation.wrapping import TaskPrompt
from lm.exchange.hf.generation_config import GenerationDefaults
from lm.exchange.models import StoredModel, find_model
from lm.inference.engine import Engine
from lm.inference.pool import KeptCache
from lm.inference.requests import FinishReason, Score
from lm.ingest.readers.templates import Template
from lm.model.parameters import assemble, count_parameters
from lm.runs.folder import RunFolder
from lm.runtime.devices import Device, compute_dtype, local_devices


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


class Model:
    """A language model, from `lm.load`."""

    def __init__(
        self,
        name: str,
        engine: Engine,
        scores_in_float32: bool = True,
        template: Template | None = None,
        run: RunFolder | None = None,
        generation: GenerationDefaults | None = None,
    ):
        self._run, self._generation = run, generation or GenerationDefaults()
        self.name, self._prompting = name, Prompting(engine.tokenizer, engine.config, template)
        self._engine, self._scores_in_float32 = engine, scores_in_float32
        self._conversation = KeptCache()

    def __repr__(self) -> str:
        return f"<lm.Model {self.name}: {self.parameter_count:,} parameters>"

    @property
    def context(self) -> int:
        """How many tokens it sees at once."""
        return self._engine.context

    @property
    def parameter_count(self) -> int:
        return count_parameters(self._engine.config)

    def generate(self, prompt: Prompt = "", **options: Unpack[GenerationOptions]) -> str:
        """What follows a text, the reply to a list of messages, or a tuned run's answer.

        Temperature 0 is greedy; with no seed, each call differs. An encoder-decoder gives the
        text's translation, and is greedy by default.
        """
        return self.sample([prompt], **options)[0].text

    def stream(self, prompt: Prompt = "", **options: Unpack[GenerationOptions]) -> Iterator[str]:
        """The same text as `generate`, in pieces as it is made. A task's answer is one piece."""
        check_use(self.name, self._engine.config, "continue text")
        options = self._with_defaults(options)
        task_prompt = check_options(options)
        request = next(self._prompting.requests(prompt, options, task_prompt))
        pieces = self._engine.stream(request, self._kept_for(prompt))
        if self._prompting.gets_an_answer(options):
            return _without_first_spaces(pieces)
        return iter([task_prompt.answer("".join(pieces))]) if task_prompt else pieces

    def sample(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        num_samples: int = 1,
        **options: Unpack[GenerationOptions],
    ) -> list[Sample]:
        """`num_samples` continuations of each prompt, in order, computed in batches."""
        listed: list[Any] = [prompts] if isinstance(prompts, str) else list(prompts)
        if listed and all(isinstance(item, Mapping) for item in listed):  # one conversation
            listed = [listed]
        return list(self._samples(listed, num_samples, options, in_groups=False))

    def score(self, pairs: Iterable[tuple[str, str]]) -> list[Score]:
        """How likely each (context, continuation) pair's continuation is.

        For an encoder-decoder, those are a source and its target, less its end token.
        """
        check_use(self.name, self._engine.config, "continue text")
        requests = []
        for pair in pairs:
            if isinstance(pair, str) or not all(isinstance(text, str) for text in pair):
                raise UserError(
                    'score takes a list of pairs of strings, such as [("It is", " blue")].'
                )
            requests.append(self._prompting.to_score(*pair))
        scores = dict(self._scorer.score(requests))
        return [scores[n] for n in range(len(requests))]

    @cached_property
    def _scorer(self) -> Engine:
        return self._engine.in_float32() if self._scores_in_float32 else self._engine

    def _samples(
        self, prompts: Sequence[Prompt], count: int, options: GenerationOptions, in_groups: bool
    ) -> Iterator[Sample]:
        """In order. In groups, they appear as they are made, and any number fits in memory."""
        check_use(self.name, self._engine.config, "continue text")
        options = self._with_defaults(options)
        task_prompt, is_blank = check_options(options, count), self._prompting.is_blank
        if self._prompting.translates:
            self._prompting.check_sources(prompts, options)
        given = itertools.filterfalse(is_blank, prompts)
        made = self._generated(given, count, options, task_prompt, in_groups)
        for prompt in prompts:
            for _ in range(count):
                yield Sample(str(prompt), "", [], "stop", 0, []) if is_blank(prompt) else next(made)

    def _generated(
        self,
        prompts: Iterable[Prompt],
        count: int,
        options: GenerationOptions,
        task_prompt: TaskPrompt | None,
        in_groups: bool,
    ) -> Iterator[Sample]:
        at_once = self._engine.busy_requests if in_groups else None
        requests_for = partial(self._prompting.requests, options=options, task_prompt=task_prompt)
        waiting = (
            (prompt, request)
            for prompt in prompts
            for _, request in zip(range(count), requests_for(prompt), strict=False)
        )
        while group := list(itertools.islice(waiting, at_once)):
            started, requests = time.perf_counter(), [request for _, request in group]
            answers = dict(self._engine.generate(requests, kept=self._kept_for(group[0][0])))
            speed = sum(len(a.tokens) for a in answers.values()) / (time.perf_counter() - started)
            for (prompt, _), (_, answer) in zip(group, sorted(answers.items()), strict=True):
                is_answer = self._prompting.gets_an_answer(options)
                text = answer.text.lstrip(" ") if is_answer else answer.text
                yield Sample(
                    prompt if isinstance(prompt, str) else prompt[-1]["content"],
                    task_prompt.answer(text) if task_prompt else text,
                    answer.tokens,
                    answer.finish_reason,
                    speed,
                    list(answer.logprobs),
                )

    def _with_defaults(self, options: GenerationOptions) -> GenerationOptions:
        """An imported model's own fill in those not given. A task keeps to its benchmark's."""
        if options.get("task"):
            return options
        defaults: dict[str, Any] = self._generation.defaults()
        if options.get("beams"):  # A search draws nothing.
            defaults = {name: value for name, value in defaults.items() if name not in DRAWING}
        given = {name: value for name, value in options.items() if value not in (None, [])}
        return cast(GenerationOptions, {**options, **defaults, **given})

    def _kept_for(self, prompt: Prompt) -> KeptCache | None:
        return None if isinstance(prompt, str) else self._conversation


def _without_first_spaces(pieces: Iterator[str]) -> Iterator[str]:
    for piece in pieces:
        if piece := piece.lstrip(" "):
            yield piece
            yield from pieces


def load(model: str | Path, *, precision: Precision = "auto") -> Model:
    """Opens a run folder, a checkpoint in one, a Hugging Face folder, or a hub model by name."""
    return open_model(find_model(model), precision)


def open_model(stored: StoredModel, precision: Precision) -> Model:
    engine = _read(stored, precision, local_devices())
    return Model(
        stored.name, engine, precision == "auto", stored.template, stored.run, stored.generation
    )


def start_engine(
    model: StoredModel | Engine, precision: Precision, devices: Sequence[Device]
) -> Engine:
    """For measuring a model. `auto` is float32 here, since bfloat16 can flip a verdict."""
    if isinstance(model, Engine):
        return model
    return _read(model, "float32" if precision == "auto" else precision, devices)


def _read(model: StoredModel, precision: Precision, devices: Sequence[Device]) -> Engine:
    dtype = compute_dtype(precision, devices[0])
    return Engine(assemble(model.config, model.read_parameters(), dtype), model.tokenizer, devices)


def find(model: Model | str | os.PathLike[str]) -> tuple[str, StoredModel | Engine]:
    """Its name, and either way, its `config` and `tokenizer`. No weights are read."""
    if isinstance(model, Model):
        return model.name, model._scorer
    stored = find_model(os.fspath(model))
    return stored.name, stored


def run_of(model: object, found: StoredModel | Engine) -> RunFolder | None:
    """Of a model that `find` has found, if it came from one that is still there."""
    if isinstance(found, StoredModel):
        return found.run
    assert isinstance(model, Model)
    return model._run if model._run and model._run.exists() else None


def template_of(model: object, found: StoredModel | Engine) -> Template | None:
    """Of a model that `find` has found."""
    if isinstance(found, StoredModel):
        return found.template
    assert isinstance(model, Model)
    return model._prompting.template
