"""Multiple choice: the model's answer is the option that it finds most likely."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lm.evaluation.fingerprints import hashed_as
from lm.evaluation.measures import accuracy, percentage
from lm.evaluation.prompts import Prompter, Query
from lm.evaluation.task import (
    UNSTATED_PROMPT,
    Case,
    Measures,
    Prediction,
    Task,
    TaskData,
    TaskOptions,
)
from lm.inference.requests import Score
from lm.ingest.readers.rows import Row


@hashed_as("Choices(options={}, pairs={}, gold={})")
@dataclass(frozen=True)
class Choices:
    options: list[str]
    pairs: list[tuple[str, str]]  # for each option, the context and the continuation to score
    gold: int


def after_prompt(prompt: str, options: Sequence[str], gold: int) -> Choices:
    """Options that each follow one prompt. `gold` is the right one's index."""
    space = "" if prompt[-1:].isspace() else " "
    return Choices(list(options), [(prompt, space + option) for option in options], gold)


class MultipleChoice(Task[Choices, Score]):
    """Its `parse` returns `Choices`, which `after_prompt` makes."""

    about = (
        "The model gets a prompt and several choices. Its answer is the one that it finds "
        "likeliest as text."
    )
    template = UNSTATED_PROMPT

    def ask(self, case: Case[Choices], prompter: Prompter) -> list[Query]:
        solved = [f"{self.text(shot)}\n\n" for shot in case.shots]
        return prompter.choices(case.example.pairs, solved)

    def judge(
        self, case: Case[Choices], queries: Sequence[Query], answers: Sequence[Score]
    ) -> Prediction:
        options, gold = case.example.options, case.example.gold
        logprobs = [answer.logprob for answer in answers]
        per_character = np.divide(logprobs, [max(1, len(option)) for option in options])
        return {
            "prompt": queries[0].prompt,
            "choices": options,
            "logprobs": logprobs,
            "choice": int(np.argmax(logprobs)),
            "choice_norm": int(np.argmax(per_character)),
            "gold": gold,
            "reference": options[gold],
        }

    def measure(self, predictions: Sequence[Prediction]) -> Measures:
        return {
            "acc": accuracy([p["choice"] == p["gold"] for p in predictions]),
            "acc_norm": accuracy([p["choice_norm"] == p["gold"] for p in predictions]),
        }

    def baselines(self, predictions: Sequence[Prediction]) -> dict[str, Measures]:
        return {"chance": {"acc": percentage([1 / len(p["choices"]) for p in predictions])}}

    def protocol(self, options: TaskOptions) -> dict[str, Any]:
        return {
            "prompt": self.template,
            "scoring": "the likeliest choice; acc_norm divides by the choice's characters",
        }

    def text(self, example: Choices) -> str:
        return "".join(example.pairs[example.gold])


class Piqa(MultipleChoice):
    name = "piqa"
    title = "Physical common sense"
    dataset = "PIQA"
    about = (
        "The model gets an everyday goal and two ways to reach it, of which one works. Its answer"
        " is the one that it finds likelier as text."
    )
    data = TaskData("piqa", "validation", "baber/piqa")
    columns = ("goal", "sol1", "sol2", "label")
    template = "Question: {text}\nAnswer:"

    def parse(self, row: Row) -> Choices:
        prompt = self.template.format(text=row.text("goal"))
        return after_prompt(prompt, [row.text("sol1"), row.text("sol2")], row.index("label", 2))


class ArcEasy(MultipleChoice):
    name = "arc_easy"
    title = "School science"
    dataset = "ARC-Easy"
    about = (
        "The model gets a school science question with about four choices. Its answer is the one "
        "that it finds likeliest as text."
    )
    data = TaskData("arc_easy", "test", "allenai/ai2_arc", "ARC-Easy")
    columns = ("question", "choices.text", "choices.label", "answerKey")
    template = Piqa.template

    def parse(self, row: Row) -> Choices:
        # Its authors keep the choices inside the question.
        is_nested = row.has("question.stem")
        stem = "question.stem" if is_nested else "question"
        choices = "question.choices" if is_nested else "choices"
        options = row.texts(f"{choices}.text")
        labels = row.texts(f"{choices}.label")
        key = row.text("answerKey").strip()
        if len(labels) != len(options) or key not in labels:
            raise row.error(f"answerKey {key!r:.40} labels none of the {len(options)} choices")
        prompt = self.template.format(text=row.text(stem))
        return after_prompt(prompt, options, labels.index(key))


class HellaSwag(MultipleChoice):
    name = "hellaswag"
    title = "What happens next"
    dataset = "HellaSwag"
    about = (
        "The model gets the start of an everyday scene and four endings, of which one is real. "
        "Its answer is the one that it finds likeliest as text."
    )
    data = TaskData("hellaswag", "validation", "Rowan/hellaswag")
    columns = ("activity_label", "ctx_a", "ctx_b", "endings", "label")
    template = "{activity_label}: {ctx_a} {Ctx_b}"

    def parse(self, row: Row) -> Choices:
        start = row.text("ctx_b", may_be_empty=True).capitalize()
        prompt = _without_markup(f"{row.text('activity_label')}: {row.text('ctx_a')} {start}")
        endings = [_without_markup(ending) for ending in row.texts("endings")]
        pairs = [(prompt, f" {ending}") for ending in endings]
        return Choices(endings, pairs, row.index("label", len(endings)))


def _without_markup(text: str) -> str:
    """The rows from wikiHow have tags such as [title] and [step]."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


class Winograd(MultipleChoice):
    """Each candidate takes the pronoun's place, and the rest of the sentence is scored."""

    name = "wsc273"
    title = "Resolving pronouns"
    dataset = "Winograd schemas"
    about = (
        "A sentence has a pronoun that could mean either of two things, and only common sense "
        "tells which. The model's answer is the one that makes the rest of the sentence likelier."
    )
    data = TaskData("wsc273", "test", "lighteval/winograd_wsc", "wsc273")
    columns = ("text", "pronoun", "pronoun_loc", "options", "label", "context_options", "gold")

    def parse(self, row: Row) -> Choices:
        if row.has("context_options"):
            contexts, rest = row.texts("context_options"), row.text("continuation")
            answer_column = "gold"
        else:
            contexts, rest = _substitute(row)
            answer_column = "label"
        rest = rest.strip()
        pairs = [(context, f" {rest}" if rest[:1].isalnum() else rest) for context in contexts]
        return Choices(
            ["".join(pair) for pair in pairs], pairs, row.index(answer_column, len(pairs))
        )

    def measure(self, predictions: Sequence[Prediction]) -> Measures:
        return {"acc": super().measure(predictions)["acc"]}

    def protocol(self, options: TaskOptions) -> dict[str, Any]:
        return {
            "prompt": "the sentence up to the pronoun, with each candidate in its place",
            "scoring": "the candidate after which the rest of the sentence is likeliest",
        }


def _substitute(row: Row) -> tuple[list[str], str]:
    text, pronoun = row.text("text"), row.text("pronoun")
    at = row.index("pronoun_loc", len(text))
    # Some offsets count double spaces as one.
    text = next((t for t in (text.replace("  ", " "), text) if t.startswith(pronoun, at)), "")
    if not text:
        raise row.error(f"the text has no {pronoun!r} at pronoun_loc {at}")
    before = text[:at]
    contexts = []
    for option in row.texts("options"):
        if pronoun.lower() in ("my", "his", "her", "our", "their"):
            option += "'s"
        is_name = not re.match(r"(An?|The|She|He|It|They|My|His|Her|Their)\b", option)
        if not is_name and before.strip() and not before.rstrip().endswith("."):
            option = option[0].lower() + option[1:]
        contexts.append(before + option)
    return contexts, text[at + len(pronoun) :]
