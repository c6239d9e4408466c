"""A user's own text in a benchmark's prompt: to summarize, to answer, or to translate."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, get_args

from lm.errors import UserError, suggest
from lm.evaluation.datasets import DEMO_FOLDER
from lm.evaluation.metrics import sentences
from lm.evaluation.prompts import Prompter, Query
from lm.evaluation.task import Case, TaskData, TaskOptions
from lm.evaluation.tasks.answering import Conversation, CoQA, NaturalQuestions, Question
from lm.evaluation.tasks.summarization import SENTENCES, Article, CnnDailyMail
from lm.evaluation.tasks.translation import LANGUAGES, Pair, Translation
from lm.ingest.readers.tables import read_rows

TaskName = Literal["summarize", "answer", "translate"]


@dataclass(frozen=True)
class TaskPrompt:
    name: TaskName
    passage: str | None = None
    languages: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.name not in get_args(TaskName):
            raise UserError(
                f"There is no task {self.name}. {suggest(self.name, get_args(TaskName))}"
            )
        if self.passage is not None and self.name != "answer":
            raise UserError(f"Only answer takes a passage. The text to {self.name} is the prompt.")
        if self.passage is not None and not self.passage.strip():
            raise UserError("The passage is empty.")
        given = [] if isinstance(self.languages, str) else [*filter(None, self.languages or ())]
        if len(given) != (2 if self.name == "translate" else 0):
            raise UserError(
                "The task translate, and no other, needs two languages: --from French --to English."
            )

    def ask(self, text: str, prompter: Prompter, max_tokens: int | None) -> Query:
        if not text.strip():
            raise UserError(f"There is no text to {self.name}.")
        task, shots = self._task
        task.max_tokens = max_tokens or type(task).max_tokens
        line = " ".join(text.split())  # In these prompts, a newline would end the question.
        example: Any
        if self.name == "summarize":
            example = Article(text.strip(), "")
        elif self.name == "translate":
            example = Pair(line, "")
        elif self.passage:
            example = Conversation(self.passage.strip(), "", [Question(line, [""])])
        else:
            example = Question(NaturalQuestions.as_question(line), [])
        [query] = task.ask(Case(0, example, shots, TaskOptions(baselines=False)), prompter)
        return query

    def answer(self, generation: str) -> str:
        if self.name == "summarize":
            return " ".join(sentences(generation)[:SENTENCES])
        return generation.strip()

    @cached_property
    def _task(self) -> tuple[CnnDailyMail | CoQA | Translation | NaturalQuestions, tuple[Any, ...]]:
        """The benchmark, and the model-written solved examples that we ship for it, if any."""
        task: Translation | NaturalQuestions
        if self.name == "summarize" or self.passage:
            return CnnDailyMail() if self.name == "summarize" else CoQA(), ()
        if self.languages and self.name == "translate":
            codes = {name.lower(): code for code, name in LANGUAGES.items()}
            names = [name.strip() for name in self.languages]
            pair = [codes.get(n.lower(), n.lower() if n.lower() in LANGUAGES else n) for n in names]
            task = Translation(*pair)
            if set(pair) != set(LANGUAGES):
                return task, ()
        else:
            task = NaturalQuestions()
        assert isinstance(task.shot_data, TaskData)
        path = DEMO_FOLDER / task.shot_data.folder / f"{task.shot_data.name}.jsonl"
        return task, tuple(map(task.parse, read_rows(path, task.columns)))
