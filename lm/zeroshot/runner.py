"""Putting one benchmark's questions to one model."""

from collections.abc import Callable, Iterator, Sequence

from lm.inference.engine import Engine
from lm.inference.packing import pack
from lm.inference.requests import GenerationRequest, ScoreRequest
from lm.zeroshot.datasets import Benchmark
from lm.zeroshot.journal import Answer, Journal, Request
from lm.zeroshot.prompts import Prompter
from lm.zeroshot.task import Prediction

ROWS_AT_ONCE = 256  # enough to batch by length, and few enough to keep their tokens in memory
_GENERATED_TOKEN_COST = 6  # in prompt tokens


def predict(
    benchmark: Benchmark,
    engine: Engine,
    journal: Journal,
    batch_size: int,
    advance: Callable[[float, bool], None],
) -> list[Prediction]:
    """A prediction for each row. `advance(rows, reused)` hears of each answer."""
    task, prompter = benchmark.task, Prompter(engine.tokenizer, engine.context)
    predictions = []
    for start in range(0, len(benchmark.cases), ROWS_AT_ONCE):
        cases = benchmark.cases[start : start + ROWS_AT_ONCE]
        asked = [task.ask(case, prompter) for case in cases]
        requests = [query.request for queries in asked for query in queries]
        answers: dict[int, Answer] = {}
        for index, answer, reused in _answer(requests, engine, journal, batch_size):
            answers[index] = answer
            advance(len(cases) / len(requests), reused)

        in_order = (answers[index] for index in range(len(requests)))
        for case, queries in zip(cases, asked, strict=True):
            judged = task.judge(case, queries, [next(in_order) for _ in queries])
            shortened = sorted({change for query in queries for change in query.shortened})
            predictions.append({"row": case.row, **judged, "shortened": shortened})
    return predictions


def _answer(
    requests: Sequence[Request], engine: Engine, journal: Journal, batch_size: int
) -> Iterator[tuple[int, Answer, bool]]:
    to_generate: dict[int, GenerationRequest] = {}
    to_score: dict[int, ScoreRequest] = {}
    for index, request in enumerate(requests):
        if known := journal.find(request):
            yield index, known, True
        elif isinstance(request, GenerationRequest):
            to_generate[index] = request
        else:
            to_score[index] = request
    for indices, answers in (
        (list(to_generate), engine.generate(list(to_generate.values()), batch_size)),
        (list(to_score), engine.score(list(to_score.values()), batch_size)),
    ):
        for n, answer in answers:
            journal.record(requests[indices[n]], answer)
            yield indices[n], answer, False


def tokens_per_row(benchmark: Benchmark, prompter: Prompter) -> float:
    """A rough cost, from a sample of the rows, so that the time left can span unlike tasks."""
    cases = benchmark.cases[:: max(1, len(benchmark.cases) // 16)]
    sequences, generated = [], 0.0
    for query in (query for case in cases for query in benchmark.task.ask(case, prompter)):
        request = query.request
        if isinstance(request, GenerationRequest):
            sequences.append((None, request.prompt))
            generated += request.max_tokens / (4 if request.stop else 1)
        else:
            reads = prompter.context / min(request.stride or prompter.context, prompter.context)
            sequences.append((None, request.tokens * round(reads)))
    [tree] = pack(sequences, lambda *_: True)
    return (len(tree) + _GENERATED_TOKEN_COST * generated) / len(cases)
