"""`lm.evaluate`."""

import os
from collections.abc import Sequence
from pathlib import Path

from lm.api.model import AnyModel, Model, handle_of
from lm.config.addresses import local_output
from lm.config.base import Precision
from lm.evaluation.campaign import Campaign, EvaluationOptions
from lm.evaluation.folder import ResultsFolder
from lm.evaluation.results import Result
from lm.evaluation.task import TaskOptions
from lm.reports.evaluation import write_reports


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

    A task is a built-in one's name or a TOML file. `core` gives 22 entries, and then one for their
    aggregate. With `out`, all files and reports are written there, and answers that it already
    holds are not computed again. The files also keep what was scored there before.
    """
    options = EvaluationOptions(
        asking=TaskOptions(shots, greedy, baselines, stride, seed),
        limit=limit,
        data_dir=None if data_dir is None else Path(data_dir).expanduser(),
        demo=demo,
        overlap=_listed(overlap),
        encoding=encoding,
        batch_size=batch_size,
        precision=precision,
        devices=devices,
    )
    if isinstance(models, Model | str | os.PathLike):
        models = [models]
    # A name may stand for all of a run's checkpoints, so it is looked up later.
    given = [handle_of(each) if isinstance(each, Model) else os.fspath(each) for each in models]
    task_names = None if tasks is None else _listed(tasks)
    folder = None if out is None else ResultsFolder(local_output(out, "--out"))
    return Campaign(given, task_names, options, folder).run(write_reports)


def _listed(names: str | Path | Sequence[str | Path]) -> tuple[str, ...]:
    if isinstance(names, str | Path):
        return (str(names),)
    return tuple(str(name) for name in names)
