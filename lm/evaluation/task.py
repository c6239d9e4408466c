"""What a task is: how to read a row, what to ask the model, and how to judge its answers."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from lm.evaluation.measures import Measure
from lm.evaluation.prompts import Prompter, Query
from lm.evaluation.scripts import ENGLISH, script_of
from lm.ingest.readers.rows import Row

UNSTATED_PROMPT = "as the task's code makes it"  # for the protocol of a task with no template

ExampleT = TypeVar("ExampleT")
AnswerT = TypeVar("AnswerT")  # a Generation or a Score
Prediction = dict[str, Any]  # a line of predictions/NAME/TASK.jsonl
Measures = dict[str, Measure]


@dataclass(frozen=True)
class TaskData:
    """Where rows are: on the hub, and as `folder/name.*` under `--data-dir`."""

    folder: str
    name: str
    hub_id: str
    hub_config: str | None = None


@dataclass(frozen=True)
class TaskOptions:
    """The user's choices that bear on what is asked."""

    shots: int | None = None
    greedy: bool = False
    baselines: bool = True
    stride: int | None = None
    seed: int = 0


@dataclass(frozen=True)
class Case(Generic[ExampleT]):
    """One data row, with all that its prompts depend on."""

    row: int
    example: ExampleT
    shots: Sequence[ExampleT]
    options: TaskOptions


class Task(ABC, Generic[ExampleT, AnswerT]):
    """`MultipleChoice`, `ShortAnswer` and `Perplexity` already do all but `parse`."""

    name: str
    data: TaskData | Path
    columns: tuple[str, ...]
    shot_data: TaskData | Path | None = None  # for a task whose prompt holds solved examples
    default_shots = 0
    is_translation = False  # If so, it has a `source`, and an encoder-decoder can take it.
    # For reports: the skill that it tests, its data set's name, and what the model has to do.
    title = ""
    dataset = ""
    about = ""
    description = ""  # A task file's own words. They are stored, since the file may be gone later.
    plugin_code: str | None = None  # a hash of the plug-in that adds it
    script = ENGLISH  # of its references

    @abstractmethod
    def parse(self, row: Row) -> ExampleT:
        """Raise `row.error(...)` for a row that is not as it should be."""

    @abstractmethod
    def ask(self, case: Case[ExampleT], prompter: Prompter) -> list[Query]:
        """What to ask the model about one row. The prompter fits it into the context."""

    @abstractmethod
    def judge(
        self, case: Case[ExampleT], queries: Sequence[Query], answers: Sequence[AnswerT]
    ) -> Prediction:
        """All that `measure` needs, as JSON. The page shows its `prompt` and `reference`."""

    @abstractmethod
    def measure(self, predictions: Sequence[Prediction]) -> Measures:
        """The task's metrics, its main one first."""

    @abstractmethod
    def protocol(self, options: TaskOptions) -> dict[str, Any]:
        """The prompt, decoding and scoring, in words that go into the results."""

    @abstractmethod
    def text(self, example: ExampleT) -> str:
        """What a training corpus would hold if it had seen this example."""

    def source(self, example: ExampleT) -> str:
        """The text to translate, without the words of any prompt."""
        raise NotImplementedError(f"{self.name} is no translation, so it has no source.")

    def references(self, example: ExampleT) -> Sequence[str]:
        """The texts that a generated answer is compared with."""
        return ()

    def for_references_of(self, examples: Sequence[ExampleT]) -> Self:
        """A copy that knows how to score those."""
        task = copy.copy(self)
        task.script = script_of(text for each in examples for text in self.references(each))
        return task

    def baselines(self, predictions: Sequence[Prediction]) -> dict[str, Measures]:
        """What simple methods score on the same rows, by their names."""
        return {}

    def pick_shots(self, pool: Sequence[ExampleT], count: int) -> Sequence[ExampleT]:
        return pool[:count]


@dataclass(frozen=True)
class Benchmark:
    """A task with the rows that every model will be asked."""

    task: Task[Any, Any]
    cases: Sequence[Case[Any]]
    options: TaskOptions
    protocol: dict[str, Any]


def setting_of(shots: int) -> str:
    return f"few-shot ({shots} examples in the prompt)" if shots else "zero-shot"
