"""The entries of `results.json`. These types check the code that writes them, and the files."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Annotated, Any, Literal, NotRequired, TypeVar

from pydantic import (
    AfterValidator,
    Field,
    FiniteFloat,
    GetPydanticSchema,
    NonNegativeInt,
    PositiveInt,
)
from typing_extensions import TypedDict

from lm.config.portable import portable, portable_names
from lm.evaluation.prompts import Shortening

FORMAT_VERSION = 1
SUPERVISED = "supervised"  # the setting of a model that was trained on the task
Departure = Literal["limit", "other_data", "short_context"]  # from how CORE's figures were measured


class ScoreSet(TypedDict):
    """The scores of some rows. None stands for a number too large for JSON, or no interval."""

    examples: NonNegativeInt
    metrics: dict[str, FiniteFloat | None]  # with the main one first
    intervals: dict[str, Annotated[list[FiniteFloat], Field(min_length=2, max_length=2)] | None]


S = TypeVar("S", bound=ScoreSet)


def _with_all_intervals(scores: S) -> S:
    if missing := scores["metrics"].keys() - scores["intervals"].keys():
        raise ValueError(f"intervals.{min(missing)} is missing")
    return scores


Whole = Annotated[S, AfterValidator(_with_all_intervals)]


class OverlapEntry(TypedDict):
    sources: NotRequired[list[str]]
    ngrams: NonNegativeInt
    percent_found: FiniteFloat | None
    rows: list[int]
    without: Whole[ScoreSet]


class CheckpointEntry(TypedDict):
    run: str  # its name in the results
    step: NonNegativeInt
    run_id: NotRequired[str | None]


class TaskWordsEntry(TypedDict):
    """How a plug-in's task describes itself. It is stored, so that reports need no plug-in."""

    title: str
    dataset: str
    about: str


class _CommonProtocol(TypedDict):
    """What every protocol has. A task adds keys of its own."""

    shots: NonNegativeInt
    setting: str
    data: str
    demo: bool


class Result(ScoreSet):
    """One model on one task."""

    format_version: int
    model: str
    parameters: PositiveInt
    checkpoint: NotRequired[CheckpointEntry]
    task: str
    description: NotRequired[str]
    task_words: NotRequired[TaskWordsEntry]
    protocol: Annotated[dict[str, Any], GetPydanticSchema(lambda _, of: of(_CommonProtocol))]
    shortened: NotRequired[dict[Shortening, int]]
    baselines: NotRequired[dict[str, Whole[ScoreSet]]]
    by_source: NotRequired[dict[str, Whole[ScoreSet]]]
    versus: NotRequired[dict[str, Whole[ScoreSet]]]  # its scores minus those of other models
    overlap: NotRequired[OverlapEntry]
    published: NotRequired[dict[str, FiniteFloat]]  # the main metric of other models, by name
    not_comparable: NotRequired[list[Departure]]  # with published figures, and why not
    not_run: NotRequired[str]  # why not
    set_aside: NotRequired[bool]  # It has other rows or settings than the newest of its task.


def shown(results: Sequence[Result]) -> list[Result]:
    """Those that can stand side by side in a table or a figure."""
    return [result for result in results if "set_aside" not in result]


def is_supervised(result: Result) -> bool:
    return bool(result["protocol"].get("setting") == SUPERVISED)


def is_of_core(result: Result) -> bool:
    """Whether it is CORE's aggregate or one of its tasks. An old task file may be named `core`."""
    return bool(result["protocol"].get("suite") == "core")


def is_core_task(result: Result) -> bool:
    return is_of_core(result) and "/" in result["task"]


def made_portable(result: Result) -> Result:
    """Results get passed on. Fingerprints identify their model and data, so paths can go."""
    result = result.copy()
    protocol = result["protocol"] = dict(result["protocol"])
    in_tasks_folder = PurePath(protocol["data"]).parent.name == result["task"]
    protocol["data"] = portable(protocol["data"], folders=1 if in_tasks_folder else 0)
    if isinstance(source := protocol.get("model_source"), str):
        protocol["model_source"] = portable(source)
    if overlap := result.get("overlap"):
        sources = portable_names(overlap.get("sources", ()))
        result["overlap"] = {**overlap, "sources": list(sources.values())}
    return result
