"""`lm.evaluate`: models and tasks in; results, predictions and reports out."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from lm.api.evaluated import AnyModel, EvaluatedModel, find_evaluated_models
from lm.api.model import Model, start_engine
from lm.config.base import Precision
from lm.config.data import DataConfig
from lm.data.texts import CorpusText
from lm.errors import UserError, log, some
from lm.evaluation import runner, supervised
from lm.evaluation.cache import ResponseCache
from lm.evaluation.datasets import DEMO_FOLDER, Benchmark, load_benchmarks
from lm.evaluation.folder import ResultsFolder
from lm.evaluation.overlap import Overlap, find_overlap
from lm.evaluation.prompts import Prompter
from lm.evaluation.results import Outcome, Result, describe_model, not_run, summarise
from lm.evaluation.runner import EtaEstimator
from lm.evaluation.scoreboard import Scoreboard
from lm.evaluation.task import TaskOptions
from lm.evaluation.tasks import DEMO_TASKS, PAPER_TASKS, find_task
from lm.exchange.models import StoredModel
from lm.inference.engine import Engine
from lm.locks import locked
from lm.model.parameters import count_parameters
from lm.reports.evaluation import write_reports
from lm.runs.checkpoints.manifest import UnusableCheckpoint
from lm.runtime.devices import local_devices
from lm.runtime.progress import Activity, ProgressBar
from lm.tokenizer.base import UnknownCharacters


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
    batch_size: int | None = None,
    precision: Precision = "auto",
    devices: int | None = None,
    out: str | Path | None = None,
) -> list[Result]:
    """Runs each task on each model, and returns their entries of `results.json`, in that order.

    A task is a built-in one's name or a TOML file. With `out`, all files and reports are written
    there, and answers that it already holds are not computed again. The files also keep what was
    scored there before.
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
    if folder:
        folder.check_writable()
    corpus = DataConfig(sources=tuple(_listed(overlap)), encoding=encoding)
    documents = CorpusText(corpus)
    local = DEMO_FOLDER if demo else None if data_dir is None else Path(data_dir).expanduser()
    options = TaskOptions(shots, greedy, baselines, stride, seed)
    start = partial(start_engine, precision=precision, devices=local_devices(devices))
    named = [models] if isinstance(models, Model | str | os.PathLike) else list(models)
    found = find_evaluated_models(named, folder.read_curves() if folder else [])
    if all(evaluated.source_template for evaluated in found):
        chosen = [find_task(name) for name in supervised.DEFAULT_TASKS] if tasks is None else chosen
        supervised.check_tasks(chosen)
        if shots:
            raise UserError("An encoder-decoder takes no solved examples. Leave out --shots.")
        options = replace(options, shots=0)
    benchmarks = load_benchmarks(chosen, options, local, limit, encoding)
    if corpus.sources:
        log.info("Searching %s for the tasks' 8-grams.", ", ".join(corpus.sources))
    with Activity("searching"):
        overlaps = find_overlap(benchmarks, corpus.sources, documents) if corpus.sources else {}

    if folder is None:
        return _run(found, start, benchmarks, overlaps, batch_size, None)
    with locked(folder.path):
        try:
            results = _run(found, start, benchmarks, overlaps, batch_size, folder)
        except KeyboardInterrupt:
            log.warning("Stopped. The answers so far are saved, and the same command resumes.")
            raise
        write_reports(folder)
        if aside := [result for result in folder.read() if "set_aside" in result]:
            log.info(
                "Note: the table, the figure and the page leave out %s with other rows or "
                "settings. They are still in results.json.",
                some(len(aside), "earlier result"),
            )
    return results


def _run(
    all_evaluated: Sequence[EvaluatedModel],
    start: Callable[[StoredModel | Engine], Engine],
    benchmarks: Sequence[Benchmark],
    overlaps: Mapping[str, Overlap],
    batch_size: int | None,
    folder: ResultsFolder | None,
) -> list[Result]:
    costs = [[_cost_per_row(evaluated, b) for b in benchmarks] for evaluated in all_evaluated]
    total = sum(
        cost * len(b.cases) for row in costs for cost, b in zip(row, benchmarks, strict=True)
    )
    board = Scoreboard([evaluated.run or evaluated.name for evaluated in all_evaluated])
    runs, unusable = [evaluated.run for evaluated in all_evaluated], []
    results = []
    if folder:
        board.restore(folder, benchmarks)
    with ProgressBar() as bar:
        eta = EtaEstimator(bar, total, max(len(benchmark.cases) for benchmark in benchmarks))
        for evaluated, row_costs in zip(all_evaluated, costs, strict=True):
            try:
                engine = start(evaluated.model)
            except UnusableCheckpoint as error:  # A run in progress may have pruned it by now.
                unusable.append(evaluated.run)
                if not evaluated.run or unusable.count(evaluated.run) == runs.count(evaluated.run):
                    raise
                log.warning("%s Passing over it.", error)
                continue
            name = (
                evaluated.name if evaluated.run else board.claim(evaluated.name, engine.fingerprint)
            )
            model_info = describe_model(name, evaluated.source, engine, evaluated.checkpoint)
            responses = folder.responses(engine) if folder else ResponseCache(None)
            for shared, cost in zip(benchmarks, row_costs, strict=True):
                task, benchmark = shared.task.name, _as_taken_by(evaluated, shared)
                eta.begin(f"{name} on {task}", cost)
                try:
                    how = responses, batch_size, eta.advance, evaluated.source_template
                    predictions = runner.predict(benchmark, engine, *how)
                except (UnknownCharacters, supervised.NoTranslation) as error:
                    result, predictions = not_run(model_info, benchmark, str(error)), []
                    board.add(result)
                else:
                    measures, overlap = benchmark.task.measure(predictions), overlaps.get(task)
                    result = summarise(model_info, benchmark, measures, predictions, overlap)
                    tokenizer = result["protocol"]["tokenizer_fingerprint"]
                    board.add(result, Outcome(tokenizer, len(predictions), measures))
                board.compare(task)
                results.append(result)
                if folder:
                    folder.write(board.results(), result, predictions)
            del engine
    if eta.reused:
        log.info("Reused %s answers from an earlier evaluation.", f"{eta.reused:,}")
    return results


def _as_taken_by(evaluated: EvaluatedModel, benchmark: Benchmark) -> Benchmark:
    return supervised.for_translator(benchmark) if evaluated.source_template else benchmark


def _listed(names: str | Path | Sequence[str | Path]) -> list[str]:
    return [str(name) for name in ([names] if isinstance(names, str | Path) else names)]


def _cost_per_row(evaluated: EvaluatedModel, benchmark: Benchmark) -> float:
    model = evaluated.model
    try:
        prompter = Prompter(model.tokenizer, model.config.context, evaluated.source_template)
        tokens = runner.tokens_per_row(benchmark, prompter)
    except (UnknownCharacters, supervised.NoTranslation):
        return 0
    return tokens * count_parameters(model.config)
