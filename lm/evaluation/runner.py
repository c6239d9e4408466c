"""Putting one benchmark's questions to one model."""

from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from typing import Any

from lm.errors import log, tell
from lm.evaluation.cache import AnyRequest, Response, ResponseCache
from lm.evaluation.examiners import Examiner
from lm.evaluation.task import Benchmark, Prediction
from lm.inference.capacity import distinct_tokens
from lm.inference.engine import Engine
from lm.inference.requests import GenerationRequest, ScoreRequest
from lm.ingest.summary import Tally
from lm.runtime.progress import ProgressBar, duration

ROWS_AT_ONCE = 256  # enough to batch by length, and few enough to keep their tokens in memory
_GENERATED_TOKEN_COST = 6  # in prompt tokens
_ROWS_SAMPLED = 16


def predict(
    benchmark: Benchmark,
    examiner: Examiner,
    engine: Engine,
    responses: ResponseCache,
    batch_size: int | None,
    advance: Callable[[float, bool], None],
) -> list[Prediction]:
    """A prediction for each row. `advance(rows, reused)` hears of each answer."""
    task = benchmark.task
    tally = Tally(skip_broken=False)
    for case in benchmark.cases:
        tally.tokenized(engine.tokenizer, [task.text(case.example)], f"{task.name}, row {case.row}")
    tally.check_little_is_lost()
    tell(tally.summary.notes())
    predictions = []
    for start in range(0, len(benchmark.cases), ROWS_AT_ONCE):
        cases = benchmark.cases[start : start + ROWS_AT_ONCE]
        asked = [examiner.ask(task, case) for case in cases]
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


def tokens_per_row(benchmark: Benchmark, examiner: Examiner) -> float:
    """A rough cost, from a sample of the rows, so that the time left can span unlike tasks."""
    cases = benchmark.cases[:: max(1, len(benchmark.cases) // _ROWS_SAMPLED)]
    requests = [query.request for case in cases for query in examiner.ask(benchmark.task, case)]
    context = examiner.prompter.context
    sequences = []
    generated = 0.0
    for request in requests:
        if isinstance(request, GenerationRequest):
            sequences.append(request.prompt)
            generated += examiner.expected_tokens(request)
        else:
            reads = context / min(request.stride or context, context)
            sequences.append(request.tokens * round(reads))
    return (distinct_tokens(sequences) + _GENERATED_TOKEN_COST * generated) / len(cases)


SECONDS_BEFORE_ADVICE = 45  # Compiling makes any earlier estimate too long.
LONG_JOB_SECONDS = 3600
SHORT_JOB_SECONDS = 900
FEWEST_ROWS = 20  # CORE needs more than 10, from which to draw its solved examples.
_BURST_SECONDS = 0.02


class EtaEstimator:
    def __init__(self, bar: ProgressBar, total_cost: float, max_rows: int):
        self.reused = 0
        self._bar = bar
        self._total = total_cost
        self._max_rows = max_rows
        self._label = ""
        self._cost_per_row = 0.0
        self._done = self._computed = self._seconds = 0.0
        self._last = monotonic()
        self._advised = False
        self._left: float | None = None

    def begin(self, label: str, cost_per_row: float) -> None:
        self._label = label
        self._cost_per_row = cost_per_row
        self._last = monotonic()
        self._show()

    def advance(self, rows: float, reused: bool) -> None:
        now = monotonic()
        cost = rows * self._cost_per_row
        # A batch's answers come in a burst, so the speed is known only when the next one starts.
        if now - self._last > _BURST_SECONDS and self._computed:
            self._left = max(0.0, self._total - self._done) * self._seconds / self._computed
            self._advise(self._left)
        self._done += cost
        if reused:  # Answers from disk say nothing of the speed.
            self.reused += 1
        else:
            self._computed += cost
            self._seconds += now - self._last
        self._last = now
        self._show()

    def _show(self) -> None:
        self._bar.update(min(1.0, self._done / (self._total or 1)), self._label, self._left)

    def _advise(self, left: float) -> None:
        if left > LONG_JOB_SECONDS and self._seconds > SECONDS_BEFORE_ADVICE and not self._advised:
            self._advised = True
            rows = max(FEWEST_ROWS, int(round(self._max_rows * SHORT_JOB_SECONDS / left, -1)))
            log.warning(
                "This will take about %s more. For a first look, --limit %d scores a random "
                "subset. You can stop at any time: finished examples are kept.",
                duration(left),
                rows,
            )
