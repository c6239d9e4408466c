"""`lm.evaluate`: models and tasks in; results, predictions and reports out."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lm.api.model import Model, start_engine
from lm.config import DataConfig, ModelConfig, Precision
from lm.data.search import CorpusText
from lm.devices import local_devices
from lm.errors import UserError, log
from lm.files import locked
from lm.inference.engine import BATCH_SIZE, Engine
from lm.model.parameters import count_parameters
from lm.progress import ProgressBar
from lm.reports.evaluation import write_reports
from lm.storage.models import StoredModel, find_model
from lm.tokenizer.core import Tokenizer, UnknownCharacters
from lm.zeroshot import runner
from lm.zeroshot.datasets import DEMO_FOLDER, Benchmark, load_benchmarks
from lm.zeroshot.folder import ResultsFolder
from lm.zeroshot.journal import Journal
from lm.zeroshot.overlap import Overlap, find_overlap
from lm.zeroshot.pace import Pace
from lm.zeroshot.prompts import Prompter
from lm.zeroshot.results import Outcome, Result, Subject, not_run, summarise
from lm.zeroshot.task import Options
from lm.zeroshot.tasks import DEMO_TASKS, PAPER_TASKS, find_task

AnyModel = Model | str | os.PathLike[str]


@dataclass(frozen=True)
class _Entrant:
    """A model that is known to exist. Only one at a time has its weights loaded."""

    name: str
    source: str
    config: ModelConfig
    tokenizer: Tokenizer
    start: Callable[[], Engine]


def evaluate(
    models: AnyModel | Sequence[AnyModel],
    tasks: str | Path | Sequence[str | Path] | None = None,
    *,
    limit: int | None = None,
    data_dir: str | Path | None = None,
    demo: bool = False,
    shots: int | None = None,
    greedy: bool = False,
    baselines: bool = True,
    stride: int | None = None,
    seed: int = 0,
    overlap: str | Path | Sequence[str | Path] = (),
    encoding: str | None = None,
    batch_size: int = BATCH_SIZE,
    precision: Precision = "auto",
    devices: int | None = None,
    out: str | Path | None = None,
) -> list[Result]:
    """Runs each task on each model, and returns the entries of `results.json`.

    A task is a built-in one's name or a TOML file. With `out`, all files and reports are written
    there, and answers that it already holds are not computed again.
    """
    floors = {"limit": (limit, 1), "shots": (shots, 0), "stride": (stride, 1), "seed": (seed, 0)}
    for name, (value, least) in (floors | {"batch-size": (batch_size, 1)}).items():
        if value is not None and value < least:
            raise UserError(f"--{name} must be at least {least}, not {value}.")
    if demo and data_dir is not None:
        raise UserError("Give --demo or --data-dir, not both.")
    default_tasks = DEMO_TASKS if demo else PAPER_TASKS
    chosen = [
        find_task(name)
        for name in dict.fromkeys(_listed(default_tasks if tasks is None else tasks))
    ]
    names = [task.name.lower() for task in chosen]
    if not names or len(set(names)) < len(names):
        raise UserError("Name at least one task, and give each a name of its own.")

    folder = ResultsFolder(Path(out).expanduser()) if out is not None else None
    corpus = DataConfig(sources=tuple(_listed(overlap)), encoding=encoding)
    documents = CorpusText(corpus)
    local = DEMO_FOLDER if demo else None if data_dir is None else Path(data_dir).expanduser()
    options = Options(shots, greedy, baselines, stride, seed)
    benchmarks = load_benchmarks(chosen, options, local, limit, encoding)
    start = partial(start_engine, precision=precision, devices=local_devices(devices))
    entrants = _entrants(
        [models] if isinstance(models, Model | str | os.PathLike) else models, start
    )
    if corpus.sources:
        log.info("Searching %s for the tasks' 8-grams.", ", ".join(corpus.sources))
    overlaps = find_overlap(benchmarks, corpus.sources, documents) if corpus.sources else {}

    if folder is None:
        return _run(entrants, benchmarks, overlaps, batch_size, None)
    with locked(folder.path):
        try:
            results = _run(entrants, benchmarks, overlaps, batch_size, folder)
        except KeyboardInterrupt:
            log.warning("Stopped. The answers so far are saved, and the same command resumes.")
            raise
        write_reports(folder)
    return results


def _run(
    entrants: Sequence[_Entrant],
    benchmarks: Sequence[Benchmark],
    overlaps: Mapping[str, Overlap],
    batch_size: int,
    folder: ResultsFolder | None,
) -> list[Result]:
    costs = [[_cost_per_row(entrant, b) for b in benchmarks] for entrant in entrants]
    total = sum(
        cost * len(b.cases) for row in costs for cost, b in zip(row, benchmarks, strict=True)
    )
    results: list[Result] = []
    outcomes: dict[str, list[Outcome]] = {benchmark.task.name: [] for benchmark in benchmarks}
    with ProgressBar() as bar:
        pace = Pace(bar, total, max(len(benchmark.cases) for benchmark in benchmarks))
        for entrant, row_costs in zip(entrants, costs, strict=True):
            engine = entrant.start()
            subject = _subject(entrant, engine)
            journal = folder.journal(subject.fingerprint) if folder else Journal(None)
            for benchmark, cost in zip(benchmarks, row_costs, strict=True):
                task = benchmark.task.name
                pace.begin(f"{entrant.name} on {task}", cost)
                try:
                    predictions = runner.predict(
                        benchmark, engine, journal, batch_size, pace.advance
                    )
                except UnknownCharacters as error:
                    results.append(not_run(subject, benchmark, str(error)))
                    predictions = []
                else:
                    measures = benchmark.task.measure(predictions)
                    outcome = Outcome(subject, benchmark, measures)
                    results.append(
                        summarise(outcome, predictions, outcomes[task], overlaps.get(task))
                    )
                    outcomes[task].append(outcome)
                if folder:
                    folder.write(results, predictions)
            del engine
    if pace.reused:
        log.info("Reused %s answers from an earlier evaluation.", f"{pace.reused:,}")
    return results


def _listed(names: str | Path | Sequence[str | Path]) -> list[str]:
    return [str(name) for name in ([names] if isinstance(names, str | Path) else names)]


def _entrants(models: Sequence[AnyModel], start: Callable[[StoredModel], Engine]) -> list[_Entrant]:
    if not models:
        raise UserError("Name at least one model.")
    entrants: list[_Entrant] = []

    def unique(name: str) -> str:
        taken = {entrant.name.lower() for entrant in entrants}  # as folder names, on any system
        candidates = [name, *(f"{name}-{n}" for n in range(2, len(models) + 2))]
        return next(candidate for candidate in candidates if candidate.lower() not in taken)

    def enter(model: AnyModel) -> _Entrant:
        if isinstance(model, Model):
            engine = model._engine
            config, tokenizer = engine.config, engine.tokenizer
            return _Entrant(unique(model.name), model.name, config, tokenizer, lambda: engine)
        stored = find_model(source := os.fspath(model))
        config, tokenizer = stored.config, stored.tokenizer
        return _Entrant(unique(stored.name), source, config, tokenizer, lambda: start(stored))

    for model in models:
        entrants.append(enter(model))
    return entrants


def _cost_per_row(entrant: _Entrant, benchmark: Benchmark) -> float:
    try:
        tokens = runner.tokens_per_row(
            benchmark, Prompter(entrant.tokenizer, entrant.config.context)
        )
    except UnknownCharacters:
        return 0
    return tokens * count_parameters(entrant.config)


def _subject(entrant: _Entrant, engine: Engine) -> Subject:
    return Subject(
        name=entrant.name,
        source=entrant.source,
        parameters=count_parameters(entrant.config),
        context=engine.context,
        precision=str(engine.decoder.dtype),
        fingerprint=engine.fingerprint,
        tokenizer=engine.tokenizer.fingerprint,
    )
