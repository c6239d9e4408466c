"""Short answers: to a question alone (Natural Questions), and in a conversation (CoQA)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from lm.evaluation.fingerprints import hashed_as
from lm.evaluation.measures import accuracy, confident_accuracy, percentage
from lm.evaluation.metrics import answer_words, exact_match, leave_one_out, word_f1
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
from lm.inference.requests import Generation
from lm.ingest.readers.rows import Row


@hashed_as("Question(text={}, answers={}, cue={})")
@dataclass(frozen=True)
class Question:
    text: str
    answers: list[str]
    cue: str = ""  # the end of `text`, to be kept if the rest must be cut


class ShortAnswer(Task[Question, Generation]):
    """A generated answer, judged against the accepted one that it is nearest to."""

    about = "The model continues a prompt, and what it writes is compared with the reference."
    template = UNSTATED_PROMPT
    max_tokens = 32
    stop: tuple[str, ...] = ("\n",)

    def ask(self, case: Case[Question], prompter: Prompter) -> list[Query]:
        solved = []
        for shot in case.shots:
            space = "" if shot.text[-1:].isspace() else " "
            solved.append(f"{shot.text}{space}{shot.answers[0]}\n\n")
        cue = case.example.cue
        body = case.example.text.removesuffix(cue)
        return [prompter.answer(body, cue, self.max_tokens, examples=solved, stop=self.stop)]

    def protocol(self, options: TaskOptions) -> dict[str, Any]:
        return {
            "prompt": self.template,
            "decoding": f"greedy, {self.max_tokens} tokens, to any of {list(self.stop)}",
            "scoring": "SQuAD normalisation, best accepted answer",
        }

    def words(self, text: str) -> list[str]:
        return answer_words(text, self.script)

    def references(self, example: Question) -> Sequence[str]:
        return example.answers

    def judge(
        self, case: Case[Question], queries: Sequence[Query], answers: Sequence[Generation]
    ) -> Prediction:
        generation = answers[0].text.strip()
        accepted = case.example.answers
        return {
            "prompt": queries[0].prompt,
            "generation": generation,
            "reference": accepted,
            "logprob": answers[0].logprob,
            "exact_match": max(exact_match(generation, answer, self.words) for answer in accepted),
            "f1": max(word_f1(generation, answer, self.words) for answer in accepted),
        }

    def measure(self, predictions: Sequence[Prediction]) -> Measures:
        return {
            "exact_match": accuracy([p["exact_match"] for p in predictions]),
            "f1": percentage([p["f1"] for p in predictions]),
        }

    def text(self, example: Question) -> str:
        return f"{example.text} {example.answers[0]}"


class NaturalQuestions(ShortAnswer):
    name = "nq_open"
    title = "Question answering"
    dataset = "Natural Questions"
    about = (
        "The model answers short factual questions that people typed into a search engine. It "
        "gets no text to look in, so it must know the answer."
    )
    data = TaskData("nq_open", "validation", "google-research-datasets/nq_open")
    shot_data = TaskData("nq_open", "train", "google-research-datasets/nq_open")
    columns = ("question", "answer")
    default_shots = 8
    max_tokens = 16

    @staticmethod
    def as_question(text: str) -> str:
        text = text.strip().removesuffix("?")
        return f"{text[:1].upper()}{text[1:]}?"

    def parse(self, row: Row) -> Question:
        return Question(self.as_question(row.text("question")), row.texts("answer"))

    def ask(self, case: Case[Question], prompter: Prompter) -> list[Query]:
        solved = [f"Q: {shot.text}\nA: {shot.answers[0]}\n\n" for shot in case.shots]
        return [
            prompter.answer(f"Q: {case.example.text}", "\nA:", self.max_tokens, examples=solved)
        ]

    def measure(self, predictions: Sequence[Prediction]) -> Measures:
        hits = [p["exact_match"] for p in predictions]
        logprobs = [p["logprob"] for p in predictions]
        surest = confident_accuracy(hits, logprobs, share=0.01)
        return super().measure(predictions) | {"exact_match_top_1pct": surest}

    def protocol(self, options: TaskOptions) -> dict[str, Any]:
        return {
            "prompt": "Q: {Question}?\nA: {answer}\n\n for each example, then Q: {Question}?\nA:",
            "decoding": f"greedy, {self.max_tokens} tokens, to a newline",
            "scoring": "SQuAD normalisation, best accepted answer; confidence is log-probability",
        }


@hashed_as("Conversation(story={}, source={}, turns={})")
@dataclass(frozen=True)
class Conversation:
    story: str
    source: str
    turns: list[Question]


class CoQA(Task[Conversation, Generation]):
    name = "coqa"
    title = "Reading comprehension"
    dataset = "CoQA"
    about = (
        "The model reads a story and a conversation about it, and answers the next question. Each"
        " example is one story with all its questions."
    )
    data = TaskData("coqa", "validation", "EleutherAI/coqa")
    columns = ("story", "source", "questions.input_text", "answers.input_text")
    max_tokens = 32

    def parse(self, row: Row) -> Conversation:
        questions = row.texts("questions.input_text")
        extra = [f"additional_answers.{key}.input_text" for key in row.keys("additional_answers")]
        answers = {c: row.texts(c) for c in ("answers.input_text", *filter(row.has, extra))}
        for column, texts in answers.items():
            if len(texts) != len(questions):
                raise row.error(f"{len(questions)} questions, but {len(texts)} in {column}")
        turns = [Question(q, a) for q, *a in zip(questions, *answers.values(), strict=True)]
        return Conversation(row.text("story"), row.text("source"), turns)

    def ask(self, case: Case[Conversation], prompter: Prompter) -> list[Query]:
        story, turns = case.example.story, case.example.turns
        past = [f"Q: {turn.text}\nA: {turn.answers[0]}\n\n" for turn in turns]
        return [
            prompter.answer(
                f"Q: {t.text}", "\nA:", self.max_tokens, passage=story, examples=past[:n]
            )
            for n, t in enumerate(turns)
        ]

    def judge(
        self, case: Case[Conversation], queries: Sequence[Query], answers: Sequence[Generation]
    ) -> Prediction:
        generations = [answer.text.strip() for answer in answers]
        references = [turn.answers for turn in case.example.turns]
        pairs = list(zip(generations, references, strict=True))
        words = partial(answer_words, script=self.script)
        return {
            "source": case.example.source,
            "prompts": [query.prompt for query in queries],
            "generations": generations,
            "references": references,
            "f1": [leave_one_out(partial(word_f1, words=words), *pair) for pair in pairs],
            "exact_match": [
                leave_one_out(partial(exact_match, words=words), *pair) for pair in pairs
            ],
        }

    def measure(self, predictions: Sequence[Prediction]) -> Measures:
        turns = [len(p["generations"]) for p in predictions]
        return {
            metric: percentage([sum(p[metric]) for p in predictions], turns)
            for metric in ("f1", "exact_match")
        }

    def protocol(self, options: TaskOptions) -> dict[str, Any]:
        return {
            "prompt": "{story}\n\n, Q: {q}\nA: {gold}\n\n for each earlier turn, then Q: {q}\nA:",
            "decoding": f"greedy, {self.max_tokens} tokens, to a newline",
            "scoring": "official F1 and exact match on every turn; intervals resample stories",
        }

    def references(self, example: Conversation) -> Sequence[str]:
        return [answer for turn in example.turns for answer in turn.answers]

    def text(self, example: Conversation) -> str:
        return example.story
