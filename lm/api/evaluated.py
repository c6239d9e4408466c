"""The models of an evaluation: finding them, naming them, and telling which are one run's."""

import itertools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lm.api.model import Model, find, template_of
from lm.config.kinds import check_use
from lm.errors import UserError, log
from lm.evaluation.results import Checkpoint, Result
from lm.exchange.models import StoredModel
from lm.files import checkpoint_parts, full_path
from lm.inference.engine import Engine
from lm.ingest.readers.templates import Template
from lm.runs.folder import RunFolder

AnyModel = Model | str | os.PathLike[str]


@dataclass(frozen=True)
class EvaluatedModel:
    name: str  # in the results
    source: str
    model: StoredModel | Engine
    checkpoint: Checkpoint | None = None
    source_template: Template | None = None  # if it is an encoder-decoder

    @property
    def run(self) -> str | None:
        return self.checkpoint["run"] if self.checkpoint else None


def holding_run(model: AnyModel) -> RunFolder | None:
    """The run in whose `checkpoints` folder a path lies."""
    if isinstance(model, Model):
        return None
    parts = checkpoint_parts(full_path(model))
    return RunFolder(parts[0]) if parts and RunFolder(parts[0]).exists() else None


def checkpoint_name(run: str, step: int | str) -> str:
    return f"{run}@{step}"


def find_evaluated_models(
    models: Sequence[AnyModel], earlier: Sequence[Result]
) -> list[EvaluatedModel]:
    """In the order given. `earlier` has the checkpoints that the folder of results knows."""
    if not models:
        raise UserError("Name at least one model.")
    found: dict[str, EvaluatedModel] = {}  # by lower-case name: each is a folder's, on any system
    runs: dict[Path, EvaluatedModel] = {}
    problems: list[tuple[Path, str, UserError]] = []
    for model in itertools.chain.from_iterable(map(_expanded, models)):
        run = holding_run(model)
        try:
            name, parts = find(model)
        except UserError as error:
            if run is None or isinstance(model, Model) or not os.path.lexists(full_path(model)):
                raise
            problems.append((run.path, os.fspath(model), error))
            continue
        check_use(name, parts.config, "continue text")
        source = name if isinstance(model, Model) else os.fspath(model)
        if run and isinstance(parts, StoredModel):
            if first := runs.get(run.path):  # One copy of the tokenizer serves them all.
                parts = replace(parts, tokenizer=first.model.tokenizer)
            label = (first and first.run) or _run_name(run, list(runs.values()), earlier)
            step = int(full_path(source).name)
            checkpoint = Checkpoint(run=label, step=step, run_id=run.record().id)
            evaluated = EvaluatedModel(checkpoint_name(label, step), source, parts, checkpoint)
            runs.setdefault(run.path, evaluated)
            if (twin := found.get(evaluated.name.lower())) and twin.checkpoint == checkpoint:
                continue
        else:
            evaluated = EvaluatedModel(name, source, parts)
        if parts.config.encoder_layers:
            evaluated = replace(evaluated, source_template=template_of(model, parts))
        known = [] if evaluated.checkpoint else [result["model"] for result in earlier]
        evaluated = replace(evaluated, name=_unused(evaluated.name, [*found, *known]))
        found[evaluated.name.lower()] = evaluated

    # A shell's * also gives unfinished saves, and whatever else lies beside the checkpoints.
    for folder, source, problem in problems:
        if folder not in runs:
            raise problem
        is_listed = full_path(source).name in map(str, RunFolder(folder).checkpoints().listed())
        why = problem if is_listed else f"{source} is not a finished checkpoint."
        log.warning("%s Passing over it.", why)
    return list(found.values())


def _expanded(model: AnyModel) -> Iterator[AnyModel]:
    """`RUN/checkpoints`, and a `*` in it that no shell expanded, stand for all of them."""
    if not isinstance(model, Model):
        path = Path(model).parent if Path(model).name == "*" else Path(model)
        if run := holding_run(path / "0"):
            if not (steps := run.checkpoints().listed()):
                raise UserError(f"{run.path} has no checkpoint yet.")
            yield from (path / str(step) for step in steps)
            return
    yield model


def _run_name(run: RunFolder, others: Sequence[EvaluatedModel], earlier: Sequence[Result]) -> str:
    """The name that it had before, or else one that no other run has had."""
    taken = [evaluated.run for evaluated in others if evaluated.run]
    run_id, usual = run.record().id, re.compile(rf"{re.escape(run.path.name)}(-\d+)?")
    had_no_id = run.record().id_since > 0
    for result in earlier:
        name, known_id = result["checkpoint"]["run"], result["checkpoint"].get("run_id")
        # The first runs had no id, and of an absolute path, only the run's own folder is kept.
        folder = Path(str(result["protocol"].get("model_source"))).parent.parent
        is_there = full_path(folder) == run.path or (had_no_id and folder == Path(run.path.name))
        is_same = known_id == run_id if known_id else is_there
        # A copy of a run has its id, and may have been trained on in another way.
        if is_same and usual.fullmatch(name) and name not in taken:
            return str(name)
    return _unused(run.path.name, [*taken, *(result["checkpoint"]["run"] for result in earlier)])


def _unused(name: str, names: Collection[str]) -> str:
    taken = set(map(str.lower, names))
    choices = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
    return next(choice for choice in choices if choice.lower() not in taken)
