"""CNN and Daily Mail summaries, prompted by "TL;DR:"."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lm.evaluation.fingerprints import hashed_as
from lm.evaluation.measures import percentage
from lm.evaluation.metrics import ROUGE_KINDS, rouge, sentences
from lm.evaluation.prompts import GREEDY, Prompter, Query
from lm.evaluation.task import Case, Measures, Prediction, Task, TaskData, TaskOptions
from lm.inference.requests import Generation, Sampling
from lm.ingest.readers.rows import Row

HINT = "\nTL;DR:"
SENTENCES = 3
TOP_TWO = Sampling(temperature=1, top_k=2)


@hashed_as("Article(body={}, highlights={})")
class Article(NamedTuple):
    body: str
    highlights: str


class CnnDailyMail(Task[Article, Generation]):
    name = "cnn_dailymail"
    title = "Summarization"
    dataset = "CNN/Daily Mail"
    about = (
        "The model reads a news article followed by “TL;DR:”, which is how people online announce"
        " a summary. The first three sentences that it writes are compared with the article's own"
        " highlights."
    )
    data = TaskData("cnn_dailymail", "test", "abisee/cnn_dailymail", "3.0.0")
    columns = ("article", "highlights")
    max_tokens = 100

    def parse(self, row: Row) -> Article:
        return Article(*map(row.text, self.columns))

    def ask(self, case: Case[Article], prompter: Prompter) -> list[Query]:
        body, hint, cut = prompter.cut(case.example.body, HINT, self.max_tokens)
        # The baseline without the hint reads the same tokens, so it shares their prefill.
        prompts = [body + hint, body] if case.options.baselines else [body + hint]
        sampling = GREEDY if case.options.greedy else TOP_TWO
        return [
            prompter.generation(
                tokens,
                self.max_tokens,
                sampling=sampling,
                seed=(case.options.seed, case.row, n),
                cut=cut,
            )
            for n, tokens in enumerate(prompts)
        ]

    def judge(
        self, case: Case[Article], queries: Sequence[Query], answers: Sequence[Generation]
    ) -> Prediction:
        reference = case.example.highlights
        if "\n" not in reference.strip():  # ROUGE-Lsum needs a sentence a line.
            reference = "\n".join(sentences(reference))

        def scored(chosen: Sequence[str]) -> dict[str, Any]:
            summary = "\n".join(chosen[:SENTENCES])
            return {"summary": summary, **rouge(summary, reference, self.script)}

        prediction = {
            "prompt": queries[0].prompt,
            "generation": answers[0].text.strip(),
            "reference": reference,
            **scored(sentences(answers[0].text)),
        }
        if case.options.baselines:
            article = sentences(case.example.body)
            random = np.random.default_rng((case.options.seed, case.row))
            shuffled = random.permutation(len(article))
            prediction["baselines"] = {
                "lead-3": scored(article),
                "random-3": scored([article[n] for n in sorted(shuffled[:SENTENCES])]),
                "no hint": scored(sentences(answers[1].text)),
            }
        return prediction

    def measure(self, predictions: Sequence[Prediction]) -> Measures:
        means = [sum(p[kind] for kind in ROUGE_KINDS) / len(ROUGE_KINDS) for p in predictions]
        each = {kind: percentage([p[kind] for p in predictions]) for kind in ROUGE_KINDS}
        return {"rouge_mean": percentage(means), **each}

    def baselines(self, predictions: Sequence[Prediction]) -> dict[str, Measures]:
        names = predictions[0]["baselines"]
        return {name: self.measure([p["baselines"][name] for p in predictions]) for name in names}

    def protocol(self, options: TaskOptions) -> dict[str, Any]:
        stemming = " with stemming" if self.script.is_ascii else ""
        return {
            "prompt": "{article}" + HINT,
            "decoding": f"{'greedy' if options.greedy else 'top-k 2'}, {self.max_tokens} tokens",
            "scoring": f"ROUGE F1{stemming}, of the first {SENTENCES} sentences",
        }

    def references(self, example: Article) -> Sequence[str]:
        return [example.highlights]

    def text(self, example: Article) -> str:
        return f"{example.body}\n{example.highlights}"
