"""`lm.load` and `lm.Model`."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from lm.config.base import SamplingPrecision
from lm.errors import UserError
from lm.evaluation.wrapping import task_in
from lm.exchange.models import find_model
from lm.inference.handle import ModelHandle, stored_handle
from lm.inference.loaded import LoadedModel, Sample, load_model
from lm.inference.options import GenerationOptions
from lm.inference.prompting import Prompt
from lm.inference.requests import Score
from lm.model.parameters import count_parameters


class Model:
    """A language model, from `lm.load`."""

    def __init__(self, loaded: LoadedModel):
        self._loaded = loaded

    def __repr__(self) -> str:
        return f"<lm.Model {self.name}: {self.parameter_count:,} parameters>"

    @property
    def name(self) -> str:
        """What results and reports call it."""
        return self._loaded.name

    @name.setter
    def name(self, name: str) -> None:
        self._loaded.name = name

    @property
    def context(self) -> int:
        """How many tokens it sees at once."""
        return self._loaded.engine.context

    @property
    def parameter_count(self) -> int:
        return count_parameters(self._loaded.engine.config)

    def generate(self, prompt: Prompt = "", **options: Unpack[GenerationOptions]) -> str:
        """What follows a text, the reply to a list of messages, or a tuned run's answer.

        Temperature 0 is greedy; with no seed, each call differs. An encoder-decoder gives the
        text's translation, and is greedy by default.
        """
        return self.sample([prompt], **options)[0].text

    def stream(self, prompt: Prompt = "", **options: Unpack[GenerationOptions]) -> Iterator[str]:
        """The same text as `generate`, in pieces as it is made. A task's answer is one piece."""
        return self._loaded.stream(_prompt(prompt), options, task_in(options))

    def sample(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        num_samples: int = 1,
        **options: Unpack[GenerationOptions],
    ) -> list[Sample]:
        """`num_samples` continuations of each prompt, in order, computed in batches."""
        listed: list[Any] = [prompts] if isinstance(prompts, str) else list(prompts)
        if listed and _is_conversation(listed):
            listed = [listed]
        checked = [_prompt(each) for each in listed]
        return list(self._loaded.samples(checked, num_samples, options, task_in(options)))

    def score(self, pairs: Iterable[tuple[str, str]]) -> list[Score]:
        """How likely each (context, continuation) pair's continuation is.

        For an encoder-decoder, those are a source and its target, less its end token.
        """
        return self._loaded.score(map(_pair, pairs))


AnyModel = Model | str | os.PathLike[str]


def load(model: str | Path, *, precision: SamplingPrecision = "auto") -> Model:
    """Opens a run folder, a checkpoint in one, a Hugging Face folder, or a hub model by name.

    In `int8`, it can only generate.
    """
    return Model(load_model(find_model(model), precision))


def handle_of(model: AnyModel) -> ModelHandle:
    """What the layers below take in place of a public argument. No weights are read."""
    if isinstance(model, Model):
        return model._loaded.handle
    return stored_handle(find_model(os.fspath(model)))


def _is_conversation(value: object) -> bool:
    return isinstance(value, Sequence) and all(isinstance(item, Mapping) for item in value)


def _prompt(value: Prompt) -> Prompt:
    if not isinstance(value, str) and not _is_conversation(value):
        raise UserError(
            "A prompt must be a string, or a list of messages. For several at once, give "
            "Model.sample a list of them."
        )
    return value


def _pair(value: tuple[str, str]) -> tuple[str, str]:
    if isinstance(value, str) or not all(isinstance(text, str) for text in value):
        raise UserError('score takes a list of pairs of strings, such as [("It is", " blue")].')
    return value
