"""The options of generation, and how they change a request."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, TypedDict

from lm.errors import UserError, suggest
from lm.evaluation.wrapping import TaskName, TaskPrompt
from lm.inference.requests import GenerationRequest, Sampling

DRAWING = ("temperature", "top_k", "top_p", "min_p")


class GenerationOptions(TypedDict, total=False):
    """How to generate. What is missing or None has its default, or with a task, the benchmark's."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    beams: int | None
    length_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    task: TaskName | None
    passage: str | None
    languages: Sequence[str] | None
    raw: bool | None


def check_options(options: GenerationOptions, num_samples: int = 1) -> TaskPrompt | None:
    """Refuses bad options, with no model needed, and returns their task if they have one."""
    for name in options.keys() - GenerationOptions.__annotations__.keys():
        hint = suggest(name, GenerationOptions.__annotations__)
        raise TypeError(f"There is no option {name}. {hint}")
    max_tokens = options.get("max_tokens")
    with_options(GenerationRequest((0,), 1 if max_tokens is None else max_tokens), options)
    if num_samples < 1:
        raise UserError(f"num-samples must be at least 1, not {num_samples}.")
    _check_search(options, num_samples)
    passage, languages = options.get("passage"), options.get("languages")
    if task := options.get("task"):
        return TaskPrompt(task, passage, languages)
    if passage is not None or languages is not None:
        raise UserError("A passage needs --task answer, and languages need --task translate.")
    return None


def _check_search(options: GenerationOptions, num_samples: int) -> None:
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if given.get("beams", 1) == 1:
        if "length_penalty" in given and "beams" not in given:
            raise UserError("A length penalty ranks the texts of a search, so it needs --beams.")
        return
    for name in DRAWING:
        if given.get(name, neutral := getattr(Sampling(), name)) != neutral:
            flag = name.replace("_", "-")
            raise UserError(
                f"Beam search draws nothing at random. Give --beams or --{flag}, not both."
            )
    if num_samples > 1:
        raise UserError("Beam search has one answer. Give --beams or --num-samples, not both.")


def with_options(request: GenerationRequest, options: GenerationOptions) -> GenerationRequest:
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    rules = {field.name: given[field.name] for field in fields(Sampling) if field.name in given}
    stop = given.get("stop", ())
    beams = given.get("beams", 1)
    searches = beams > 1 or ("beams" in given and given.keys().isdisjoint(DRAWING))
    return replace(
        request,
        sampling=replace(Sampling() if searches else request.sampling, **rules),
        beams=beams,
        length_penalty=given.get("length_penalty", request.length_penalty),
        stop=(*request.stop, *([stop] if isinstance(stop, str) else stop)),
        seed=(given.get("seed", 0),),
    )
