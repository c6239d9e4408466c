"""Users' own tasks: a TOML file that names a table, and templates that name its columns."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError

from lm.config.base import OneOrMany, Section
from lm.config.toml import read_toml
from lm.errors import UserError, explain, suggest
from lm.evaluation import metrics
from lm.evaluation.measures import percentage
from lm.evaluation.metrics import ROUGE_KINDS, rouge, sentences
from lm.evaluation.prompts import Query
from lm.evaluation.task import Case, Measures, Prediction, Task, TaskOptions
from lm.evaluation.tasks.answering import Question, ShortAnswer
from lm.evaluation.tasks.choice import Choices, MultipleChoice, after_prompt
from lm.evaluation.tasks.language import Perplexity, ScoredText, scored_text
from lm.inference.requests import Generation
from lm.ingest.readers.rows import Row, fold
from lm.ingest.readers.templates import FIELD, check_template, columns_of, fill

Filled = Annotated[str, Field(min_length=1)]


class _File(Section):
    name: Annotated[str, Field(pattern=r"^\w[\w .-]*$", max_length=100)]
    kind: Literal["generation", "choice", "perplexity"]
    data: Filled
    description: str = ""


class _PerplexityFile(_File):
    text: Filled = "{text}"


class _PromptedFile(_File):
    prompt: Filled
    answer: Filled
    examples: str | None = None
    shots: NonNegativeInt = 0


class _GenerationFile(_PromptedFile):
    max_tokens: PositiveInt = 32
    stop: OneOrMany = ("\n",)
    metric: Literal["exact_match", "bleu", "rouge"] = "exact_match"
    normalize: Literal["plain", "squad"] = "plain"


class _ChoiceFile(_PromptedFile):
    choices: OneOrMany
    labels: tuple[str | int, ...] = ()


class _Generation(ShortAnswer):
    def __init__(self, file: _GenerationFile):
        self.file = file
        self.max_tokens = file.max_tokens
        self.stop = file.stop
        self.counts = {1}  # of a row's references
        self.columns = (*columns_of(file.prompt), file.answer)
        self.template = file.prompt.rstrip(" ")  # A last space would split from its word's token.
        self.is_translation = file.metric == "bleu" and len(columns_of(file.prompt)) == 1

    def for_references_of(self, examples: Sequence[Question]) -> Self:
        task = super().for_references_of(examples)
        task.counts = {len(example.answers) for example in examples}
        return task

    def words(self, text: str) -> list[str]:
        words = metrics.answer_words if self.file.normalize == "squad" else metrics.plain_words
        return words(text, self.script)

    def parse(self, row: Row) -> Question:
        # If the prompt is too long, its longest cell is cut: the passage, not the question.
        fields = [match for match in FIELD.finditer(self.template) if match[1]]
        longest = max(fields, key=lambda match: len(fill(match[0], row)))
        cue = fill(self.template[longest.end() :], row)
        return Question(fill(self.template, row), row.texts(self.file.answer), cue)

    def source(self, example: Question) -> str:
        field = next(match for match in FIELD.finditer(self.template) if match[1])
        lead = fill(self.template[: field.start()], Row({}, ""))
        return example.text.removeprefix(lead).removesuffix(example.cue)

    def judge(
        self, case: Case[Question], queries: Sequence[Query], answers: Sequence[Generation]
    ) -> Prediction:
        prediction = super().judge(case, queries, answers)
        if self.file.metric == "rouge":
            summary = "\n".join(sentences(prediction["generation"]))
            references = ["\n".join(sentences(text)) for text in case.example.answers]
            scores = [rouge(summary, reference, self.script) for reference in references]
            prediction |= {kind: max(each[kind] for each in scores) for kind in ROUGE_KINDS}
        return prediction

    def measure(self, predictions: Sequence[Prediction]) -> Measures:
        if self.file.metric == "rouge":
            return {kind: percentage([p[kind] for p in predictions]) for kind in ROUGE_KINDS}
        if self.file.metric == "bleu":
            references = [p["reference"] for p in predictions]
            outputs = [p["generation"] for p in predictions]
            return metrics.translation_measures(outputs, references, self.script)
        return super().measure(predictions)

    def protocol(self, options: TaskOptions) -> dict[str, Any]:
        protocol = super().protocol(options) | {
            "scoring": f"{self.file.metric} against the column {self.file.answer}",
            "normalize": self.file.normalize,
        }
        if self.file.metric == "bleu":
            protocol["signatures"] = metrics.translation_signatures(self.script, self.counts)
        return protocol


class _Choice(MultipleChoice):
    def __init__(self, file: _ChoiceFile):
        self.file = file
        self.template = file.prompt
        self.columns = (*columns_of(file.prompt), *file.choices, file.answer)

    def parse(self, row: Row) -> Choices:
        columns = self.file.choices
        if len(columns) == 1:
            slots = row.texts(columns[0])
        else:
            slots = [row.text(column, may_be_empty=True) for column in columns]
        letters = [str(label) for label in self.file.labels]  # such as A and B
        names = letters or slots
        answer = row.text(self.file.answer)
        matches = [n for n, name in enumerate(names) if name == answer]
        matches = matches or [n for n, name in enumerate(names) if fold(name) == fold(answer)]
        filled = [n for n, text in enumerate(slots) if text.strip()]
        if len(filled) < 2:
            raise row.error(f"{' and '.join(columns)} should hold at least two choices")
        if not matches or matches[0] not in filled:
            # A bare number might count from 0 or from 1, so the task file must say.
            hint = "" if letters else '; for letters or numbers, set labels = ["A", "B"]'
            raise row.error(f"{self.file.answer} is {answer!r:.40}, which names no choice{hint}")
        options = [slots[n].strip() for n in filled]
        return after_prompt(fill(self.template, row), options, filled.index(matches[0]))


class _Perplexity(Perplexity):
    def __init__(self, file: _PerplexityFile):
        self.file = file
        self.columns = tuple(columns_of(file.text))

    def parse(self, row: Row) -> ScoredText:
        text = fill(self.file.text, row)
        if not text.strip():
            raise row.error(f"{self.file.text} is empty")
        return scored_text(text)


_KINDS: dict[str, tuple[type[_File], Any]] = {
    "generation": (_GenerationFile, _Generation),
    "choice": (_ChoiceFile, _Choice),
    "perplexity": (_PerplexityFile, _Perplexity),
}


def read_task(path: Path) -> Task[Any, Any]:
    table = {"name": path.stem, **read_toml(path)}
    kind = str(table.get("kind", ""))
    if kind not in _KINDS:
        raise UserError(f"{path} needs a valid kind. {suggest(kind, _KINDS)}")
    schema, build = _KINDS[kind]
    if unknown := table.keys() - schema.model_fields.keys():
        key = min(unknown)
        raise UserError(
            f"{path}: a {kind} task has no key {key}. {suggest(key, schema.model_fields)}"
        )
    try:
        file = schema.model_validate(table)
    except ValidationError as error:
        raise UserError(f"{path}: {explain(error)}.") from None
    key = "prompt" if isinstance(file, _PromptedFile) else "text"
    template = getattr(file, key)
    check_template(template, f"{path}: {key}")
    # LaTeX's commands, such as \nu, go on in lower case.
    if any(re.search(r"\\n(?![a-z])", text) for text in (template, *getattr(file, "stop", ()))):
        raise UserError(
            f"{path} has a backslash and an n. TOML reads that as a newline only between double "
            "quotes, so use those."
        )
    if "" in getattr(file, "stop", ()):
        raise UserError(f"{path}: a stop string cannot be empty.")

    task: Task[Any, Any] = build(file)
    task.name = file.name
    task.data = path.parent / file.data
    task.description = file.description.strip()
    if isinstance(file, _PromptedFile):
        if file.shots and not file.examples:
            raise UserError(f'{path}: shots needs a file of solved rows, as examples = "...".')
        task.shot_data = path.parent / file.examples if file.examples else None
        task.default_shots = file.shots
        if fold(file.answer) in map(fold, columns_of(file.prompt)):
            raise UserError(f"{path}: the prompt gives away the answer. Remove {{{file.answer}}}.")
        if task.shot_data and task.shot_data.resolve() == task.data.resolve():
            raise UserError(f"{path}: examples is the data file, so it gives away answers.")
    return task
