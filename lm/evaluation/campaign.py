"""An evaluation from start to end: every task on every model."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lm.config.base import Precision
from lm.config.data import DataConfig
from lm.data.texts import CorpusText
from lm.errors import UserError, log, require_at_least, some
from lm.evaluation import runner
from lm.evaluation.cache import ResponseCache
from lm.evaluation.core.aggregate import CoreAggregate, MissingTasks, verdicts_of
from lm.evaluation.core.suite import CORE, CORE_TASKS
from lm.evaluation.datasets import DEMO_FOLDER, load_benchmarks
from lm.evaluation.evaluated import EvaluatedModel, find_evaluated_models
from lm.evaluation.examiners import Examiner, NoTranslation
from lm.evaluation.folder import ResultsFolder
from lm.evaluation.overlap import Overlap, find_overlap
from lm.evaluation.results import Result
from lm.evaluation.scoreboard import Scoreboard
from lm.evaluation.summaries import Outcome, describe_model, not_run, summarise
from lm.evaluation.task import Benchmark, Prediction, Task, TaskOptions
from lm.evaluation.tasks import find_tasks
from lm.inference.engine import Engine
from lm.inference.handle import ModelHandle
from lm.locks import locked
from lm.model.parameters import count_parameters
from lm.runs.checkpoints.manifest import UnusableCheckpoint
from lm.runtime.devices import local_devices
from lm.runtime.progress import Activity, ProgressBar
from lm.tokenizer.base import UnknownCharacters

_CANNOT_TAKE = (UnknownCharacters, NoTranslation, MissingTasks)  # Other models and tasks go on.


@dataclass(frozen=True)
class EvaluationOptions:
    asking: TaskOptions = field(default_factory=TaskOptions)
    limit: int | None = None
    data_dir: Path | None = None
    demo: bool = False
    overlap: tuple[str, ...] = ()
    encoding: str | None = None
    batch_size: int | None = None
    precision: Precision = "auto"
    devices: int | None = None

    def __post_init__(self) -> None:
        require_at_least("--limit", self.limit, 1)
        require_at_least("--shots", self.asking.shots, 0)
        require_at_least("--stride", self.asking.stride, 1)
        require_at_least("--seed", self.asking.seed, 0)
        require_at_least("--batch-size", self.batch_size, 1)
        if self.demo and self.data_dir is not None:
            raise UserError("Give --demo or --data-dir, not both.")


class Campaign:
    """Making one checks the models, and reads the data. No weights are read until it runs."""

    def __init__(
        self,
        models: Sequence[ModelHandle | str],
        task_names: Sequence[str] | None,
        options: EvaluationOptions,
        folder: ResultsFolder | None = None,
    ):
        self._options = options
        self._folder = folder
        named = None if task_names is None else find_tasks(task_names)
        if folder:
            folder.check_writable()
        corpus = CorpusText(DataConfig(sources=options.overlap, encoding=options.encoding))
        self._devices = local_devices(options.devices)
        self._models = find_evaluated_models(models, folder.read_curves() if folder else [])
        self._benchmarks = self._load(named)
        self._overlaps: Mapping[str, Overlap] = {}
        if options.overlap:
            log.info("Searching %s for the tasks' 8-grams.", ", ".join(options.overlap))
            with Activity("searching"):
                self._overlaps = find_overlap(self._benchmarks, options.overlap, corpus)
        self._board = Scoreboard([model.run or model.name for model in self._models])

    def run(self, write_reports: Callable[[ResultsFolder], None] | None = None) -> list[Result]:
        """The reports are written while the folder is still locked."""
        folder = self._folder
        if folder is None:
            return self._examine_all()
        with locked(folder.path):
            try:
                self._board.restore(folder, self._benchmarks)
                results = self._examine_all()
            except KeyboardInterrupt:
                log.warning("Stopped. The answers so far are saved, and the same command resumes.")
                raise
            if write_reports:
                write_reports(folder)
            if aside := [result for result in folder.read() if "set_aside" in result]:
                log.info(
                    "Note: the table, the figure and the page leave out %s with other rows or "
                    "settings. They are still in results.json.",
                    some(len(aside), "earlier result"),
                )
        return results

    def _load(self, tasks: list[Task[Any, Any]] | None) -> list[Benchmark]:
        options = self._options
        # Among unlike models, each takes what it can of the usual tasks.
        examiners = {type(model.examiner) for model in self._models}
        examiner = examiners.pop() if len(examiners) == 1 else Examiner
        if tasks is None:
            tasks = find_tasks(examiner.demo_tasks if options.demo else examiner.default_tasks)
        asking = examiner.checked(tasks, options.asking)
        data_dir = DEMO_FOLDER if options.demo else options.data_dir
        return load_benchmarks(tasks, asking, data_dir, options.limit, options.encoding)

    def _examine_all(self) -> list[Result]:
        costs = {
            (model.name, benchmark.task.name): _cost_per_row(model, benchmark)
            for model in self._models
            for benchmark in self._benchmarks
        }
        rows = {benchmark.task.name: len(benchmark.cases) for benchmark in self._benchmarks}
        total = sum(cost * rows[task] for (_, task), cost in costs.items())
        usable = Counter(model.run for model in self._models)  # checkpoints, by run
        results = []
        with ProgressBar() as bar:
            most_rows = max(count for task, count in rows.items() if task != CORE)
            eta = runner.EtaEstimator(bar, total, most_rows)
            for model in self._models:
                try:
                    engine = model.model.start_engine(self._options.precision, self._devices)
                except UnusableCheckpoint as error:  # A run in progress may have pruned it by now.
                    usable[model.run] -= 1
                    if not model.run or not usable[model.run]:
                        raise
                    log.warning("%s Passing over it.", error)
                    continue
                results += self._examine(model, engine, eta, costs)
                del engine  # Its weights make room for the next model's.
        if eta.reused:
            log.info("Reused %s answers from an earlier evaluation.", f"{eta.reused:,}")
        return results

    def _examine(
        self,
        model: EvaluatedModel,
        engine: Engine,
        eta: runner.EtaEstimator,
        costs: Mapping[tuple[str, str], float],
    ) -> list[Result]:
        board, folder = self._board, self._folder
        name = model.name if model.run else board.claim(model.name, engine.fingerprint)
        info = describe_model(name, model.source, engine, model.checkpoint)
        responses = folder.responses(engine) if folder else ResponseCache(None)
        batch_size = self._options.batch_size
        results = []
        verdicts: dict[str, list[Prediction]] = {}  # of CORE's tasks, for their aggregate
        for benchmark in map(model.examiner.adapt, self._benchmarks):
            task = benchmark.task.name
            eta.begin(f"{name} on {task}", costs[model.name, task])
            try:
                if isinstance(benchmark.task, CoreAggregate):
                    predictions = benchmark.task.gather(verdicts)
                else:
                    predictions = runner.predict(
                        benchmark, model.examiner, engine, responses, batch_size, eta.advance
                    )
            except _CANNOT_TAKE as error:
                predictions = []
                result = not_run(info, benchmark, str(error))
                board.add(result)
            else:
                measures = benchmark.task.measure(predictions)
                result = summarise(info, benchmark, measures, predictions, self._overlaps.get(task))
                tokenizer = result["protocol"]["tokenizer_fingerprint"]
                board.add(result, Outcome(tokenizer, len(predictions), measures))
                if task in CORE_TASKS:
                    verdicts[task] = verdicts_of(task, predictions)
            board.compare(task)
            results.append(result)
            if folder:
                folder.write(board.results(), result, predictions)
        return results


def _cost_per_row(model: EvaluatedModel, benchmark: Benchmark) -> float:
    try:
        tokens = runner.tokens_per_row(benchmark, model.examiner)
    except _CANNOT_TAKE:
        return 0
    return tokens * count_parameters(model.model.config)
