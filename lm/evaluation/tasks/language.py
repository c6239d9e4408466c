"""Language modelling: a passage's last word (LAMBADA), and whole documents (WikiText-2)."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from lm.evaluation.fingerprints import hashed_as
from lm.evaluation.measures import accuracy, bits, perplexity
from lm.evaluation.prompts import Prompter, Query
from lm.evaluation.task import Case, Measures, Prediction, Task, TaskData, TaskOptions
from lm.inference.requests import Score
from lm.ingest.readers.rows import Row


@hashed_as("Passage(context={}, word={})")
class Passage(NamedTuple):
    context: str
    word: str


class Lambada(Task[Passage, Score]):
    name = "lambada"
    title = "Predicting the last word"
    dataset = "LAMBADA"
    about = (
        "The model predicts the last word of a passage from a novel. People can guess that word "
        "from the whole passage, but not from its last sentence alone."
    )
    data = TaskData("lambada", "test", "EleutherAI/lambada_openai", "default")
    columns = ("text",)

    def parse(self, row: Row) -> Passage:
        context, _, word = row.text("text").rstrip().rpartition(" ")
        if not context:
            raise row.error("text needs at least two words")
        return Passage(context, word)

    def ask(self, case: Case[Passage], prompter: Prompter) -> list[Query]:
        return prompter.choices([(case.example.context, f" {case.example.word}")])

    def judge(
        self, case: Case[Passage], queries: Sequence[Query], answers: Sequence[Score]
    ) -> Prediction:
        return {
            "prompt": queries[0].prompt,
            "reference": case.example.word,
            "logprob": answers[0].logprob,
            "correct": answers[0].greedy,
            "last_token_correct": answers[0].last_greedy,
        }

    def measure(self, predictions: Sequence[Prediction]) -> Measures:
        return {
            "acc": accuracy([p["correct"] for p in predictions]),
            "last_token_acc": accuracy([p["last_token_correct"] for p in predictions]),
            "perplexity": perplexity([p["logprob"] for p in predictions], [1] * len(predictions)),
        }

    def protocol(self, options: TaskOptions) -> dict[str, Any]:
        return {
            "prompt": "the passage up to its last space",
            "scoring": "correct if each token of the last word is the top one; no stop-word filter",
        }

    def text(self, example: Passage) -> str:
        return " ".join(example)


@hashed_as("ScoredText(text={}, words={}, bytes={})")
class ScoredText(NamedTuple):
    text: str
    words: int
    bytes: int


def scored_text(text: str) -> ScoredText:
    return ScoredText(text, len(text.split()), len(text.encode()))


class Perplexity(Task[ScoredText, Score]):
    """Whole documents, each scored from end-of-text. `scored_text` makes an example."""

    about = (
        "The model reads each text, and is scored on the probability that it gives each next "
        "piece of it."
    )

    def ask(self, case: Case[ScoredText], prompter: Prompter) -> list[Query]:
        return [prompter.document(case.example.text, case.options.stride)]

    def judge(
        self, case: Case[ScoredText], queries: Sequence[Query], answers: Sequence[Score]
    ) -> Prediction:
        return {
            "prompt": queries[0].prompt,
            "reference": case.example.text,
            "logprob": answers[0].logprob,
            "tokens": answers[0].token_count,
            "words": case.example.words,
            "bytes": case.example.bytes - queries[0].lost_bytes,
        }

    def measure(self, predictions: Sequence[Prediction]) -> Measures:
        logprobs = [p["logprob"] for p in predictions]
        return {
            "word_perplexity": perplexity(logprobs, [p["words"] for p in predictions]),
            "token_perplexity": perplexity(logprobs, [p["tokens"] for p in predictions]),
            "bits_per_byte": bits(logprobs, [p["bytes"] for p in predictions]),
        }

    def protocol(self, options: TaskOptions) -> dict[str, Any]:
        return {
            "prompt": "end-of-text",
            "scoring": "each token once, in windows of the model's context",
            "stride": options.stride or "the context",
        }

    def text(self, example: ScoredText) -> str:
        return example.text


class WikiText(Perplexity):
    name = "wikitext2"
    title = "Predicting text"
    dataset = "WikiText-2"
    about = (
        "The model reads Wikipedia articles, and is scored on the probability that it gives each "
        "next piece of the text."
    )
    data = TaskData("wikitext2", "test", "EleutherAI/wikitext_document_level", "wikitext-2-raw-v1")
    columns = ("page",)

    def parse(self, row: Row) -> ScoredText:
        # Counted as the harness does: before detokenizing, and with a page's blank ends as words.
        page = row.text("page")
        return ScoredText(detokenize(page), len(re.split(r"\s+", page)), len(page.encode()))


def detokenize(page: str) -> str:
    """Undoes WikiText's spacing by lm-evaluation-harness's rules, in its order."""
    before = {"s '": "s'"} | {f" @{m}@ ": m for m in "-,."} | {f" {m} ": f"{m} " for m in ":;.!?,"}
    after = {" ".join("=" * n): "=" * n for n in (4, 3, 2)}
    after |= {" ° ": "°", " \n": "\n", "\n ": "\n", " N ": " 1 ", " 's": "'s"}
    for spaced, plain in before.items():
        page = page.replace(spaced, plain)
    for pair in ("()", "[]", "{}", '""', "''"):
        opening, closing = map(re.escape, pair)
        page = re.sub(rf"({opening})\s*([^{closing}]*?)\s*({closing})", r"\1\2\3", page)
    for spaced, plain in after.items():
        page = page.replace(spaced, plain)
    return page
