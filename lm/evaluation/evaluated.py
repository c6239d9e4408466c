"""The models of an evaluation: finding them, naming them, and telling which are one run's."""

import itertools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lm.errors import UserError, log
from lm.evaluation.examiners import Examiner, examiner_for
from lm.evaluation.results import CheckpointEntry, Result
from lm.exchange.models import StoredModel, find_model
from lm.files import checkpoint_parts, full_path
from lm.inference.handle import ModelHandle, checkpoint_name, stored_handle
from lm.runs.folder import RunFolder
from lm.runs.mirror.models import local_model


@dataclass(frozen=True)
class EvaluatedModel:
    name: str  # in the results
    source: str  # as the user gave it
    model: ModelHandle
    examiner: Examiner
    checkpoint: CheckpointEntry | None = None

    @property
    def run(self) -> str | None:
        return self.checkpoint["run"] if self.checkpoint else None


def find_evaluated_models(
    models: Sequence[ModelHandle | str], earlier: Sequence[Result]
) -> list[EvaluatedModel]:
    """In the order given. `earlier` has the checkpoints that the folder of results knows."""
    if not models:
        raise UserError("Name at least one model.")
    roster = _Roster(earlier)
    for model in models:
        if isinstance(model, ModelHandle):
            roster.add_model(model, model.name)
        else:
            for source in _expanded(str(local_model(model))):
                roster.add_stored(source)
    roster.report_unusable()
    return list(roster.models.values())


class _Roster:
    def __init__(self, earlier: Sequence[Result]):
        self._earlier = earlier
        # By lower-case name, since each names a folder, on any file system.
        self.models: dict[str, EvaluatedModel] = {}
        self._first_of_run: dict[Path, EvaluatedModel] = {}
        self._unusable: list[tuple[RunFolder, str, UserError]] = []

    def add_model(self, model: ModelHandle, source: str) -> None:
        name = _unused(model.name, [*self.models, *(result["model"] for result in self._earlier)])
        self.models[name.lower()] = EvaluatedModel(name, source, model, examiner_for(model))

    def add_stored(self, source: str) -> None:
        run = _holding_run(source)
        try:
            stored = find_model(source)
        except UserError as error:
            if run is None or not os.path.lexists(full_path(source)):
                raise
            self._unusable.append((run, source, error))
            return
        if run:
            self._add_checkpoint(stored, source, run)
        else:
            self.add_model(stored_handle(stored), source)

    def _add_checkpoint(self, stored: StoredModel, source: str, run: RunFolder) -> None:
        first = self._first_of_run.get(run.path)
        if first and first.run:
            run_name = first.run
            stored = replace(stored, tokenizer=first.model.tokenizer)  # One copy serves them all.
        else:
            run_name = self._name_for(run)
        step = int(full_path(source).name)
        checkpoint = CheckpointEntry(run=run_name, step=step, run_id=run.record().id)
        name = checkpoint_name(run_name, step)
        twin = self.models.get(name.lower())
        if twin and twin.checkpoint == checkpoint:
            return
        model = stored_handle(stored)
        name = _unused(name, self.models)
        evaluated = EvaluatedModel(name, source, model, examiner_for(model), checkpoint)
        self.models[name.lower()] = evaluated
        self._first_of_run.setdefault(run.path, evaluated)

    def _name_for(self, run: RunFolder) -> str:
        """The name that a run had before, or else one that no other run has had."""
        taken = [first.run for first in self._first_of_run.values() if first.run]
        # A copy of a run has its id, and may have been trained on in another way.
        its_own = re.compile(rf"{re.escape(run.path.name)}(-\d+)?")
        earlier_names = [result["checkpoint"]["run"] for result in self._earlier]
        for name, result in zip(earlier_names, self._earlier, strict=True):
            if its_own.fullmatch(name) and name not in taken and _is_about(result, run):
                return name
        return _unused(run.path.name, [*taken, *earlier_names])

    def report_unusable(self) -> None:
        """A shell's * also gives unfinished saves, and whatever else lies beside checkpoints."""
        for run, source, error in self._unusable:
            if run.path not in self._first_of_run:
                raise error
            is_listed = full_path(source).name in map(str, run.checkpoints().listed())
            why = error if is_listed else f"{source} is not a finished checkpoint."
            log.warning("%s Passing over it.", why)


def _holding_run(path: str | Path) -> RunFolder | None:
    """The run in whose `checkpoints` folder a path lies."""
    parts = checkpoint_parts(full_path(path))
    if parts is None:
        return None
    run = RunFolder(parts[0])
    return run if run.exists() else None


def _expanded(source: str) -> Iterator[str]:
    """`RUN/checkpoints`, and a `*` in it that no shell expanded, stand for all of them."""
    folder = Path(source).parent if Path(source).name == "*" else Path(source)
    run = _holding_run(folder / "0")
    if run is None:
        yield source
        return
    steps = run.checkpoints().listed()
    if not steps:
        raise UserError(f"{run.path} has no checkpoint yet.")
    for step in steps:
        yield str(folder / str(step))


def _is_about(result: Result, run: RunFolder) -> bool:
    record = run.record()
    if run_id := result["checkpoint"].get("run_id"):
        return run_id == record.id
    # The first runs had no id, and of an absolute path, only the run's own folder is kept.
    folder = Path(str(result["protocol"].get("model_source"))).parent.parent
    had_no_id = record.id_since > 0
    return full_path(folder) == run.path or (had_no_id and folder == Path(run.path.name))


def _unused(name: str, names: Collection[str]) -> str:
    taken = {each.lower() for each in names}
    choices = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
    return next(choice for choice in choices if choice.lower() not in taken)
