"""The options of generation, and how they change a request."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, Literal, TypedDict

from lm.errors import UserError, require_at_least, suggest
from lm.inference.requests import GenerationRequest, Sampling
from lm.inference.schema_checks import schema_text

DRAWING = ("temperature", "top_k", "top_p", "min_p")
TaskName = Literal["summarize", "answer", "translate"]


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
    json_schema: Mapping[str, Any] | None


def check_options(options: GenerationOptions, num_samples: int = 1) -> None:
    """Refuses bad options. It needs no model, so a command can call it before a long load."""
    known = GenerationOptions.__annotations__
    for name in options:
        if name not in known:
            raise TypeError(f"There is no option {name}. {suggest(name, known)}")
    given = _given(options)
    if "json_schema" in given and "task" in given:
        raise UserError(
            "A task has a form of answer of its own. Give a task or a schema, not both."
        )
    # A request checks its own values.
    with_options(GenerationRequest((0,), given.get("max_tokens", 1)), options)
    require_at_least("num-samples", num_samples, 1)
    _check_search(given, num_samples)


def _check_search(given: dict[str, Any], num_samples: int) -> None:
    if "length_penalty" in given and "beams" not in given:
        raise UserError("A length penalty ranks the texts of a search, so it needs --beams.")
    if given.get("beams", 1) == 1:
        return
    for name in DRAWING:
        if name in given and given[name] != getattr(Sampling(), name):
            flag = name.replace("_", "-")
            raise UserError(
                f"Beam search draws nothing at random. Give --beams or --{flag}, not both."
            )
    if num_samples > 1:
        raise UserError("Beam search has one answer. Give --beams or --num-samples, not both.")


def says_how_to_draw(options: GenerationOptions) -> bool:
    return any(options.get(name) is not None for name in DRAWING)


def with_options(request: GenerationRequest, options: GenerationOptions) -> GenerationRequest:
    given = _given(options)
    rules = {field.name: given[field.name] for field in fields(Sampling) if field.name in given}
    stop = given.get("stop", ())
    if isinstance(stop, str):
        stop = [stop]
    beams = given.get("beams", 1)
    # A search with one beam is greedy, unless an option says how to draw.
    is_search = beams > 1 or ("beams" in given and not says_how_to_draw(options))
    return replace(
        request,
        sampling=replace(Sampling() if is_search else request.sampling, **rules),
        beams=beams,
        length_penalty=given.get("length_penalty", request.length_penalty),
        stop=(*request.stop, *stop),
        seed=(given.get("seed", 0),),
        json_schema=schema_text(given["json_schema"]) if "json_schema" in given else None,
    )


def _given(options: GenerationOptions) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
