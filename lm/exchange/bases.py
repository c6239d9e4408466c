"""The model that a LoRA run adapts: where it is, and whether it is still the same."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

from lm.errors import UserError
from lm.files import digest, full_path
from lm.ingest.checksums import remembered, sha256
from lm.network.buckets import is_bucket
from lm.runs import kept
from lm.runs.folder import RunFolder
from lm.runs.record import Base
from lm.runtime.progress import Activity


class Located(Protocol):
    @property
    def locate(self) -> Callable[[], tuple[str, list[Path]]]: ...


ModelT = TypeVar("ModelT", bound=Located)


def describe(model: Located, of: Path) -> Base:
    """How the LoRA run in a folder will find the model, and know it again."""
    name, files = model.locate()
    with Activity(f"hashing {name}"):
        hashes = [remembered([(p, p.stat())], "sha256", partial(sha256, p)) for p in files]
    name = kept.original_of(name)
    beside = os.path.relpath(name, full_path(of)) if os.path.isabs(name) else None
    return Base(name=name, beside=beside, fingerprint=digest(hashes))


def find(run: RunFolder, find_model: Callable[[str, str], ModelT]) -> ModelT:
    if (base := run.record().base) is None:
        raise UserError(f"{run.settings} has lora.rank, and names no base. Put its own back.")
    nearby = [str(full_path(run.path / base.beside))] if base.beside else []
    # Another commit of a hub model may hold the same weights.
    unpinned = [] if os.path.isabs(base.name) else [base.name.partition("@")[0]]
    copy = kept.base_of(run)
    own = [str(full_path(copy.checkpoint))] if copy else []
    # The name is that of a copy in some machine's cache.
    in_a_bucket = filter(is_bucket, [run.config().train.init or ""])
    problems = {}
    for name in dict.fromkeys([*own, base.name, *nearby, *unpinned, *in_a_bucket]):
        if os.path.isabs(name) and not os.path.exists(name):
            problems[name] = "is missing."
            continue
        try:
            model = find_model(name, str(run.path))
            if describe(model, run.path).fingerprint == base.fingerprint:
                return model
            problems[name] = "has changed since."
        except (UserError, OSError) as error:
            problems[name] = f"cannot be read: {error}"
    about_copy = "".join(f" The run's own copy, {name}, {problems[name]}" for name in own)
    raise UserError(
        f"{run.path} holds only LoRA's adapters for {base.name}, which {problems[base.name]}"
        f"{about_copy} Put that model back, or if it has moved, write its place as base.name in "
        f"{run.settings}."
    )


def locate(run: RunFolder, step: int | None) -> tuple[str, list[Path]]:
    """A run may train on, so what stays the same is one of its checkpoints."""
    if step is None:
        best = run.best()
        steps = run.steps() or [run.load_parameters()[0]]
        step = best.step if best and best.stopped_at == steps[-1] else steps[-1]
    files = (run.checkpoint(step) / "parameters").rglob("*")
    visible = [path for path in files if path.is_file() and not path.name.startswith(".")]
    return str(run.checkpoint(step)), sorted(visible)
