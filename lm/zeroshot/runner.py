"""Putting one benchmark's questions to one model."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lm.data.readers.templates import Template
from lm.data.store.tally import Tally
from lm.errors import log
from lm.inference.engine import Engine
from lm.inference.planning import distinct_tokens
from lm.inference.requests import GenerationRequest, ScoreRequest
from lm.zeroshot import supervised
from lm.zeroshot.cache import AnyRequest, Response, ResponseCache
from lm.zeroshot.datasets import Benchmark
from lm.zeroshot.prompts import Prompter, Query
from lm.zeroshot.task import Case, Prediction

ROWS_AT_ONCE = 256  # enough to batch by length, and few enough to keep their tokens in memory
_GENERATED_TOKEN_COST = 6  # in prompt tokens


def predict(
    benchmark: Benchmark,
    engine: Engine,
    responses: ResponseCache,
    batch_size: int | None,
    advance: Callable[[float, bool], None],
    source_template: Template | None = None,
) -> list[Prediction]:
    """A prediction for each row. `advance(rows, reused)` hears of each answer."""
    task, prompter = benchmark.task, Prompter(engine.tokenizer, engine.context, source_template)
    predictions, tally = [], Tally(skip_broken=False)
    for case in benchmark.cases:
        tally.tokenized(engine.tokenizer, [task.text(case.example)], f"{task.name}, row {case.row}")
    tally.check_little_is_lost()
    for note in tally.summary.notes():
        log.info("%s", note)
    for start in range(0, len(benchmark.cases), ROWS_AT_ONCE):
        cases = benchmark.cases[start : start + ROWS_AT_ONCE]
        asked = [_ask(benchmark, case, prompter) for case in cases]
        requests = [query.request for queries in asked for query in queries]
        answers: dict[int, Response] = {}
        for index, answer, reused in _answer(requests, engine, responses, batch_size):
            answers[index] = answer
            advance(len(cases) / len(requests), reused)

        in_order = (answers[index] for index in range(len(requests)))
        for case, queries in zip(cases, asked, strict=True):
            judged = task.judge(case, queries, [next(in_order) for _ in queries])
            shortened = sorted({change for query in queries for change in query.shortened})
            predictions.append({"row": case.row, **judged, "shortened": shortened})
    return predictions


def _ask(benchmark: Benchmark, case: Case[Any], prompter: Prompter) -> list[Query]:
    if prompter.source_template:
        supervised.check_tasks([benchmark.task])
    return benchmark.task.ask(case, prompter)


def _answer(
    requests: Sequence[AnyRequest], engine: Engine, responses: ResponseCache, batch_size: int | None
) -> Iterator[tuple[int, Response, bool]]:
    waiting: dict[type, dict[int, Any]] = {GenerationRequest: {}, ScoreRequest: {}}
    for index, request in enumerate(requests):
        if known := responses.find(request):
            yield index, known, True
        else:
            waiting[type(request)][index] = request
    for kind, run in ((GenerationRequest, engine.generate), (ScoreRequest, engine.score)):
        indices = list(waiting[kind])
        for n, answer in run(list(waiting[kind].values()), batch_size):
            responses.record(requests[indices[n]], answer)
            yield indices[n], answer, False


def tokens_per_row(benchmark: Benchmark, prompter: Prompter) -> float:
    """A rough cost, from a sample of the rows, so that the time left can span unlike tasks."""
    cases = benchmark.cases[:: max(1, len(benchmark.cases) // 16)]
    sequences, generated = [], 0.0
    for query in (query for case in cases for query in _ask(benchmark, case, prompter)):
        request = query.request
        if isinstance(request, GenerationRequest):
            sequences.append(request.prompt)
            generated += request.max_tokens / (4 if request.stop or prompter.source_template else 1)
        else:
            reads = prompter.context / min(request.stride or prompter.context, prompter.context)
            sequences.append(request.tokens * round(reads))
    return (distinct_tokens(sequences) + _GENERATED_TOKEN_COST * generated) / len(cases)
