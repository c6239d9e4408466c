"""From a command's arguments to what it will train: the settings, the folder and the corpus."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm.api.corpus import prepare_corpus
from lm.config import Config, Request, dotted
from lm.data.sources import short_name
from lm.data.store import Store
from lm.errors import UserError
from lm.presets import load_config, presets, request_for
from lm.storage.models import StoredModel, find_model
from lm.storage.run import RunFolder
from lm.tokenizer.core import Tokenizer, UnknownCharacters
from lm.training import finetune, resume
from lm.training.trackers import check_trackers

Sources = str | Path | Sequence[str | Path]


@dataclass(frozen=True)
class Job:
    config: Config
    request: Request
    run: RunFolder
    origin: StoredModel | None  # the model to start from, unless the run has started already
    tokenizer: Tokenizer | None  # if the run or that model has settled it


def settle(
    preset: str | Path | None,
    data: Sources | None,
    out: str | Path | None,
    init: str | Path | None,
    overrides: Mapping[str, Any] | None,
) -> Job:
    """Everything that can be decided or refused before a device or the corpus is touched."""
    asked = dotted(overrides or {})
    if data is not None:
        asked["data.sources"] = [str(s) for s in ([data] if isinstance(data, str | Path) else data)]
    if init is not None:
        asked["train.init"] = os.path.normpath(init) if init else ""
    preset = preset or ("finetune" if asked.get("train.init") else "tiny")
    if RunFolder(Path(preset)).exists() and str(preset) not in presets():
        raise UserError(
            f"{preset} is a run. To resume it, repeat its command; to start from it, use --init."
        )
    config = load_config(preset, asked)
    if config.train.init == "":
        raise UserError(f"{preset} needs a model to start from, such as --init gpt2.")
    if not config.data.sources:
        raise UserError(f"{preset} needs text to train on. Name a file or a folder with --data.")
    if re.match(r"\w+://", str(out)):
        raise UserError(
            f"--out must be a folder, not {out}. Mount a disk that all hosts share, and give that "
            "path; copy the run to a bucket afterwards."
        )
    check_trackers(config)
    default = Path("runs", f"{Path(preset).stem}-{short_name(config.data.sources)}")
    run = RunFolder(Path(out or default).expanduser())
    run.check_writable()

    request = request_for(preset, asked)
    if steps := run.steps():
        before = run.read()[0]
        if config.train.init != before.train.init:
            was, now = (c.train.init or "none" for c in (before, config))
            raise resume.refusal(run.path, f"train.init was {was} and is now {now}")
        if config.train.init:
            config = finetune.adopt_shape(config, before.model, request.keys)
        config = resume.settings_to_resume(before, run.request(), config, request)
        resume.check_settings(run.path, before, config, steps[-1])
        return Job(config, request, run, None, Tokenizer.load(run.path))
    if config.train.init:
        origin = find_model(config.train.init)
        config = finetune.adopt_shape(config, origin.config, request.keys)
        return Job(config, request, run, origin, origin.tokenizer)
    return Job(config, request, run, None, None)


def corpus_for(job: Job) -> Store:
    try:
        return prepare_corpus(job.config.data, tokenizer=job.tokenizer)
    except UnknownCharacters as error:
        if not job.run.steps():
            raise
        raise resume.corpus_refusal(
            job.run.path, job.run.read()[1], f"the corpus has changed ({error})"
        ) from None


def with_vocabulary(config: Config, ids: int) -> Config:
    size = config.model.vocab_size or ids
    if size < ids:
        raise UserError(
            f"model.vocab_size is {size}, but the tokenizer has {ids} ids. Leave it unset, or "
            "choose a smaller tokenizer."
        )
    return config.changed({"model.vocab_size": size})
