"""`lm.train`: from settings and text to a run folder."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm.api.corpus import prepare_corpus
from lm.api.model import Model, load
from lm.config import Config, load_config
from lm.data.batches import TrainingBatches
from lm.data.sources import short_name
from lm.data.store import Store
from lm.devices import compute_dtype, local_devices
from lm.errors import UserError, log
from lm.files import locked
from lm.progress import ProgressBar
from lm.storage.run import RunFolder
from lm.tokenizer.core import Tokenizer, UnknownCharacters
from lm.training import plan, resume
from lm.training.loop import Trainer
from lm.training.parallel import DataParallel


@dataclass(frozen=True)
class Run:
    """Where a call of `lm.train` left its run."""

    path: Path
    step: int
    val_loss: float
    """In nats a token."""

    def load(self) -> Model:
        return load(self.path)


def train(
    preset: str | Path = "tiny",
    *,
    data: str | Path | Sequence[str | Path] | None = None,
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    stop_at: int | None = None,
    devices: int | None = None,
) -> Run:
    """Pretrains a preset or a TOML file's settings, or resumes the run that `out` holds.

    `overrides` changes settings by their dotted names, as in `{"train.steps": 100}`.
    """
    config = load_config(preset, overrides)
    if data is not None:
        sources = [data] if isinstance(data, str | Path) else data
        config = config.changed({"data.sources": [str(source) for source in sources]})
    if not config.data.sources:
        raise UserError(f"{preset} needs text to train on. Name a file or a folder with --data.")
    if stop_at is not None and stop_at < 1:
        raise UserError(f"--stop-at must be at least 1, not {stop_at}.")
    if re.match(r"\w+://", str(out)):
        raise UserError(f"--out must be a folder, not {out}. Mount the bucket, and give that path.")
    default = Path("runs", f"{Path(preset).stem}-{short_name(config.data.sources)}")
    run = RunFolder(Path(out or default).expanduser())
    run.check_writable()
    chosen = local_devices(devices)
    dtype = compute_dtype(config.train.precision, chosen[0].platform)

    store = _corpus_for(run, config)
    config = _with_vocabulary(config, store.tokenizer)
    model, settings = config.model, config.train
    batches = TrainingBatches(store.train, model.context, settings.batch_size, settings.seed)
    plan.check_validation(store)
    parallel = DataParallel(config, dtype, chosen)
    for line in plan.describe_plan(config, store, parallel):
        log.info("%s", line)

    with locked(run.path):
        if steps := run.steps():  # Again under the lock: another command may have got here first.
            before, corpus = run.read()
            resume.check_settings(run.path, before, config, steps[-1])
            resume.check_corpus(run.path, corpus, store)
            resume.note_new_length(before, config)
        else:
            run.write(config, store.tokenizer, resume.corpus_record(store))
        last_step = min(stop_at or settings.steps, settings.steps)
        if last_step > max(steps, default=0):
            plan.check_disk(config, run.path, len(steps))
        trainer = Trainer(config, store, run, parallel)
        if trainer.step:
            run.write(config, store.tokenizer, resume.corpus_record(store))
            verb = "Resuming" if trainer.step < last_step else "Nothing is left to train in"
            log.info("%s %s, at step %d.", verb, run.path, trainer.step)
        _train_with_progress(trainer, batches, last_step)

    last = trainer.metrics.last
    val_loss = math.nan if last["val_loss"] is None else last["val_loss"]
    log.info(
        "Validation scored %s of %s tokens.",
        f"{last['val_tokens']:,}",
        f"{len(store.validation) - 1:,}",
    )
    return Run(run.path, trainer.step, val_loss)


def _corpus_for(run: RunFolder, config: Config) -> Store:
    if not (steps := run.steps()):
        return prepare_corpus(config.data)
    resume.check_settings(run.path, run.read()[0], config, steps[-1])
    try:
        return prepare_corpus(config.data, tokenizer=Tokenizer.load(run.path))
    except UnknownCharacters as error:
        raise resume.corpus_refusal(
            run.path, run.read()[1], f"the corpus has changed ({error})"
        ) from None


def _with_vocabulary(config: Config, tokenizer: Tokenizer) -> Config:
    size = config.model.vocab_size or tokenizer.vocab_size
    if size < tokenizer.vocab_size:
        raise UserError(
            f"model.vocab_size is {size}, but the tokenizer has {tokenizer.vocab_size} ids. "
            "Leave it unset, or choose a smaller tokenizer."
        )
    return config.changed({"model.vocab_size": size})


def _train_with_progress(trainer: Trainer, batches: TrainingBatches, last_step: int) -> None:
    tokens = trainer.config.train.batch_size * trainer.config.model.context
    with ProgressBar() as bar:

        def show(row: Mapping[str, Any], seconds: float) -> None:
            step, loss = row["step"], math.nan if row["loss"] is None else row["loss"]
            text = f"step {step}/{last_step}, loss {loss:.3f}, {tokens / seconds:,.0f} tokens/s"
            bar.update(step / last_step, text, seconds * (last_step - step))

        bar.update(trainer.step / last_step, "compiling")
        trainer.train(batches, last_step, show)
