"""`lm.evaluate`: models and tasks in; results, predictions and reports out."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from lm.api.entrants import AnyModel, Entrant, find_entrants
from lm.api.model import Model, start_engine
from lm.config.base import Precision
from lm.config.schema import DataConfig
from lm.data.texts import CorpusText
from lm.errors import UserError, log, some
from lm.inference.engine import Engine
from lm.locks import locked
from lm.model.parameters import count_parameters
from lm.reports.evaluation import write_reports
from lm.runtime.devices import local_devices
from lm.runtime.progress import Activity, ProgressBar
from lm.storage.checkpoints.manifest import UnusableCheckpoint
from lm.storage.models import StoredModel
from lm.tokenizer.base import UnknownCharacters
from lm.zeroshot import runner, supervised
from lm.zeroshot.cache import ResponseCache
from lm.zeroshot.datasets import DEMO_FOLDER, Benchmark, load_benchmarks
from lm.zeroshot.eta import EtaEstimator
from lm.zeroshot.folder import ResultsFolder
from lm.zeroshot.overlap import Overlap, find_overlap
from lm.zeroshot.prompts import Prompter
from lm.zeroshot.results import Outcome, Result, describe_model, not_run, summarise
from lm.zeroshot.scoreboard import Scoreboard
from lm.zeroshot.task import TaskOptions
from lm.zeroshot.tasks import DEMO_TASKS, PAPER_TASKS, find_task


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
    found = find_entrants(named, folder.read_curves() if folder else [])
    if all(entrant.source_template for entrant in found):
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
    entrants: Sequence[Entrant],
    start: Callable[[StoredModel | Engine], Engine],
    benchmarks: Sequence[Benchmark],
    overlaps: Mapping[str, Overlap],
    batch_size: int | None,
    folder: ResultsFolder | None,
) -> list[Result]:
    costs = [[_cost_per_row(entrant, b) for b in benchmarks] for entrant in entrants]
    total = sum(
        cost * len(b.cases) for row in costs for cost, b in zip(row, benchmarks, strict=True)
    )
    board = Scoreboard([entrant.run or entrant.name for entrant in entrants])
    runs, unusable = [entrant.run for entrant in entrants], []
    results = []
    if folder:
        board.restore(folder, benchmarks)
    with ProgressBar() as bar:
        eta = EtaEstimator(bar, total, max(len(benchmark.cases) for benchmark in benchmarks))
        for entrant, row_costs in zip(entrants, costs, strict=True):
            try:
                engine = start(entrant.model)
            except UnusableCheckpoint as error:  # A run in progress may have pruned it by now.
                unusable.append(entrant.run)
                if not entrant.run or unusable.count(entrant.run) == runs.count(entrant.run):
                    raise
                log.warning("%s Passing over it.", error)
                continue
            name = entrant.name if entrant.run else board.claim(entrant.name, engine.fingerprint)
            model_info = describe_model(name, entrant.source, engine, entrant.checkpoint)
            responses = folder.responses(engine) if folder else ResponseCache(None)
            for shared, cost in zip(benchmarks, row_costs, strict=True):
                task, benchmark = shared.task.name, _as_taken_by(entrant, shared)
                eta.begin(f"{name} on {task}", cost)
                try:
                    how = responses, batch_size, eta.advance, entrant.source_template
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


def _as_taken_by(entrant: Entrant, benchmark: Benchmark) -> Benchmark:
    return supervised.for_translator(benchmark) if entrant.source_template else benchmark


def _listed(names: str | Path | Sequence[str | Path]) -> list[str]:
    return [str(name) for name in ([names] if isinstance(names, str | Path) else names)]


def _cost_per_row(entrant: Entrant, benchmark: Benchmark) -> float:
    model = entrant.model
    try:
        prompter = Prompter(model.tokenizer, model.config.context, entrant.source_template)
        tokens = runner.tokens_per_row(benchmark, prompter)
    except (UnknownCharacters, supervised.NoTranslation):
        return 0
    return tokens * count_parameters(model.config)
