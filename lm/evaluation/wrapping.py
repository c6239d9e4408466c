"""A user's own text in a benchmark's prompt: to summarize, to answer, or to translate."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

from lm.errors import UserError, suggest
from lm.evaluation.datasets import DEMO_FOLDER
from lm.evaluation.metrics import sentences
from lm.evaluation.prompts import Prompter, Query
from lm.evaluation.task import Case, TaskData, TaskOptions
from lm.evaluation.tasks.answering import Conversation, CoQA, NaturalQuestions, Question
from lm.evaluation.tasks.summarization import SENTENCES, Article, CnnDailyMail
from lm.evaluation.tasks.translation import LANGUAGES, Pair, Translation
from lm.inference.options import GenerationOptions, TaskName
from lm.inference.prompting import Recipient
from lm.inference.requests import GenerationRequest
from lm.ingest.readers.tables import read_rows


def task_in(options: GenerationOptions) -> "TaskPrompt | None":
    passage, languages = options.get("passage"), options.get("languages")
    if name := options.get("task"):
        return TaskPrompt(name, passage, languages)
    if passage is not None or languages is not None:
        raise UserError("A passage needs --task answer, and languages need --task translate.")
    return None


@dataclass(frozen=True)
class TaskPrompt:
    name: TaskName
    passage: str | None = None
    languages: Sequence[str] | None = None

    def __post_init__(self) -> None:
        known = get_args(TaskName)
        if self.name not in known:
            raise UserError(f"There is no task {self.name}. {suggest(self.name, known)}")
        if self.passage is not None and self.name != "answer":
            raise UserError(f"Only answer takes a passage. The text to {self.name} is the prompt.")
        if self.passage is not None and not self.passage.strip():
            raise UserError("The passage is empty.")
        given = [] if isinstance(self.languages, str) else [*filter(None, self.languages or ())]
        if len(given) != (2 if self.name == "translate" else 0):
            raise UserError(
                "The task translate, and no other, needs two languages: --from French --to English."
            )

    def request(self, text: str, recipient: Recipient, max_tokens: int | None) -> GenerationRequest:
        context = recipient.config.context
        query = self._ask(text, Prompter(recipient.tokenizer, context), max_tokens)
        if "cut_text" in query.shortened and self.name != "summarize":
            raise UserError(
                f"The text to {self.name} does not fit the context of {context:,} tokens, with "
                "room for the answer. Give it in parts, or lower --max-tokens."
            )
        if "cut_text" in query.shortened:  # As in the benchmark, the summary is of its start.
            recipient.note(f"the text's end is cut, to fit the context of {context} tokens.")
        elif "dropped_examples" in query.shortened:
            recipient.note(f"not all solved examples fit the context of {context} tokens.")
        assert isinstance(query.request, GenerationRequest)
        return query.request

    def answer(self, generation: str) -> str:
        if self.name == "summarize":
            return " ".join(sentences(generation)[:SENTENCES])
        return generation.strip()

    def _ask(self, text: str, prompter: Prompter, max_tokens: int | None) -> Query:
        if not text.strip():
            raise UserError(f"There is no text to {self.name}.")
        task = self._task
        task.max_tokens = max_tokens or type(task).max_tokens
        case = Case(0, self._example(text), self._shots, TaskOptions(baselines=False))
        [query] = task.ask(case, prompter)
        return query

    def _example(self, text: str) -> Any:
        if self.name == "summarize":
            return Article(text.strip(), "")
        line = " ".join(text.split())  # In these prompts, a newline would end the question.
        if self.name == "translate":
            return Pair(line, "")
        if self.passage:
            return Conversation(self.passage.strip(), "", [Question(line, [""])])
        return Question(NaturalQuestions.as_question(line), [])

    @cached_property
    def _codes(self) -> list[str]:
        """Each language's code if the benchmark has that language, or else its name."""
        codes = {name.lower(): code for code, name in LANGUAGES.items()}
        codes |= {code: code for code in LANGUAGES}
        names = [name.strip() for name in self.languages or ()]
        return [codes.get(name.lower(), name) for name in names]

    @cached_property
    def _task(self) -> CnnDailyMail | CoQA | Translation | NaturalQuestions:
        if self.name == "summarize":
            return CnnDailyMail()
        if self.name == "translate":
            return Translation(*self._codes)
        return CoQA() if self.passage else NaturalQuestions()

    @cached_property
    def _shots(self) -> tuple[Any, ...]:
        """The model-written solved examples that we ship for the benchmark, if any."""
        data = self._task.shot_data
        has_other_languages = self.name == "translate" and set(self._codes) != set(LANGUAGES)
        if not isinstance(data, TaskData) or has_other_languages:
            return ()
        rows = read_rows(DEMO_FOLDER / data.folder / f"{data.name}.jsonl", self._task.columns)
        return tuple(self._task.parse(row) for row in rows)
