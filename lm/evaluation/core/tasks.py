"""CORE's three kinds of task: their prompts, the tokens that are scored, and the verdicts.

A prompt is tokenized whole, with its answer, and the scored tokens are found by comparing ids.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from lm.evaluation.measures import accuracy
from lm.evaluation.prompts import Prompter, Query
from lm.evaluation.task import Case, Measures, Prediction, Task, TaskOptions
from lm.inference.capacity import common_prefix
from lm.inference.requests import Score, ScoreRequest
from lm.ingest.readers.rows import Row

PromptIds = tuple[int, ...]


class PinnedFile(NamedTuple):
    path: str  # in the repository's folder of data, and under `core/` in a data folder
    blob: str  # Git's id of its content


class CoreRow(NamedTuple):
    pairs: list[tuple[str, str]]  # each option's context and continuation
    gold: int


@dataclass
class CoreTask(Task[CoreRow, Score]):
    name: str
    file: PinnedFile
    dataset: str
    title: str
    default_shots: int
    chance: float = 0  # in percent
    revised_chance: float | None = None  # where CORE's second version has another
    delimiter: str = " "
    scoring: ClassVar[str]

    @property
    def chance_v2(self) -> float:
        return self.chance if self.revised_chance is None else self.revised_chance

    @abstractmethod
    def count_scored(self, sequences: Sequence[PromptIds], question: PromptIds) -> list[int]:
        """How many of each option's last tokens count. `question` is the prompt with no answer."""

    def ask(self, case: Case[CoreRow], prompter: Prompter) -> list[Query]:
        tokenizer = prompter.tokenizer
        start = tokenizer.prefix or (tokenizer.end_of_text,)
        solved = "".join(f"{self.text(shot)}\n\n" for shot in case.shots)
        prompts = [solved + self.delimiter.join(pair) for pair in case.example.pairs]
        sequences = [(*start, *tokenizer.encode(prompt)) for prompt in prompts]
        question = (solved + case.example.pairs[0][0] + self.delimiter).strip()
        counts = self.count_scored(sequences, (*start, *tokenizer.encode(question)))
        queries = []
        for tokens, scored in zip(sequences, counts, strict=True):
            # The reference feeds the last token too, so the model sees one fewer than it could.
            # An answer that fills the context stays whole, and the engine scores it in windows.
            kept = tokens[-max(prompter.context, scored + 1) :]
            is_cut = len(tokens) > prompter.context
            seen = kept[0 if is_cut else len(start) : len(kept) - scored]
            queries.append(
                Query(
                    ScoreRequest(kept, scored),
                    tokenizer.decode(seen),
                    frozenset(["cut_text"] if is_cut else []),
                )
            )
        return queries

    def measure(self, predictions: Sequence[Prediction]) -> Measures:
        return {"acc": accuracy([p["correct"] for p in predictions])}

    def protocol(self, options: TaskOptions) -> dict[str, Any]:
        return {
            "prompt": "the tokenizer's start token, or else end-of-text; then each example as "
            f"{{context}}{self.delimiter}{{answer}}, with a blank line between them",
            "scoring": self.scoring,
            "rows": "shuffled by Python's Random(1337), and then limited. Row i draws its solved "
            "examples from the others with Random(1234 + i), so its prompt depends on the limit",
            "chance": self.chance,
            "chance_v2": self.chance_v2,
        }

    def text(self, example: CoreRow) -> str:
        return self.delimiter.join(example.pairs[example.gold])


class _LowestLoss(CoreTask):
    @abstractmethod
    def options(self, example: CoreRow) -> list[str]:
        """As a reader is shown them."""

    def judge(
        self, case: Case[CoreRow], queries: Sequence[Query], answers: Sequence[Score]
    ) -> Prediction:
        # Options with the same tokens must tie, though two batches may round differently.
        by_request = {query.request: answer for query, answer in zip(queries, answers, strict=True)}
        scores = [by_request[query.request] for query in queries]
        # An option that is the start of all the others has no tokens of its own. As in the
        # reference, its loss is NaN, which `min` keeps if it comes first and never picks otherwise.
        losses = [-s.logprob / s.token_count if s.token_count else math.nan for s in scores]
        choice = min(range(len(losses)), key=losses.__getitem__)
        options, gold = self.options(case.example), case.example.gold
        return {
            "prompt": queries[gold].prompt,
            "choices": options,
            "mean_losses": [loss if math.isfinite(loss) else None for loss in losses],
            "choice": choice,
            "gold": gold,
            "reference": options[gold],
            "correct": choice == gold,
        }


class CoreChoice(_LowestLoss):
    about = (
        "The model gets a prompt and several choices. Its answer is the one whose tokens it finds "
        "likeliest on average."
    )
    columns = ("query", "choices", "gold")
    scoring = "the choice with the lowest mean loss a token, after the tokens that all start with"

    def parse(self, row: Row) -> CoreRow:
        query, choices = row.text("query"), _several(row, "choices")
        return CoreRow([(query, choice) for choice in choices], row.index("gold", len(choices)))

    def count_scored(self, sequences: Sequence[PromptIds], question: PromptIds) -> list[int]:
        shared = _shared_start(sequences)
        return [len(tokens) - shared for tokens in sequences]

    def options(self, example: CoreRow) -> list[str]:
        return [choice for _, choice in example.pairs]


class CoreSchema(_LowestLoss):
    about = (
        "A sentence has two possible starts and one end. The model's answer is the start after "
        "which it finds that end likelier."
    )
    columns = ("context_options", "continuation", "gold")
    scoring = "the context with the lowest mean loss on the tokens that all options end with"

    def parse(self, row: Row) -> CoreRow:
        contexts, end = _several(row, "context_options"), row.text("continuation")
        return CoreRow([(context, end) for context in contexts], row.index("gold", len(contexts)))

    def count_scored(self, sequences: Sequence[PromptIds], question: PromptIds) -> list[int]:
        # Nothing predicts a sequence's first token, so that one is left out.
        return [_shared_start([tokens[:0:-1] for tokens in sequences])] * len(sequences)

    def options(self, example: CoreRow) -> list[str]:
        return [self.delimiter.join(pair) for pair in example.pairs]


class CoreExact(CoreTask):
    about = (
        "The model gets a prompt and its answer. It is right if each of the answer's tokens is "
        "the one that it finds likeliest."
    )
    columns = ("context", "continuation")
    scoring = "correct if each token of the answer is the top one"

    def parse(self, row: Row) -> CoreRow:
        return CoreRow([(row.text("context").strip(), row.text("continuation"))], 0)

    def count_scored(self, sequences: Sequence[PromptIds], question: PromptIds) -> list[int]:
        """A token that spans the question's end counts as the answer's."""
        [tokens] = sequences
        return [max(1, len(tokens) - common_prefix(tokens, question))]

    def judge(
        self, case: Case[CoreRow], queries: Sequence[Query], answers: Sequence[Score]
    ) -> Prediction:
        return {
            "prompt": queries[0].prompt,
            "reference": case.example.pairs[0][1],
            "logprob": answers[0].logprob,
            "correct": answers[0].greedy,
        }


def _several(row: Row, column: str) -> list[str]:
    texts = row.texts(column)
    if len(texts) < 2:
        raise row.error(f'{column} must list two or more options, like ["a", "b"]')
    return texts


def _shared_start(sequences: Sequence[PromptIds]) -> int:
    return min(common_prefix(sequences[0], other) for other in sequences[1:])
