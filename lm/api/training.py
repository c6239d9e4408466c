"""`lm.train`: from settings and text to a run folder."""

import logging
import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm import hosts as cluster
from lm.api.inspections import check_tasks, inspections
from lm.api.job import Job, Sources, corpus_for, settle, with_vocabulary
from lm.api.model import Model, load
from lm.config import Config
from lm.data.batches import TrainingBatches
from lm.data.estimate import CorpusSize
from lm.data.store import Store
from lm.devices import local_devices, make_deterministic, memory_bytes
from lm.errors import UserError, log
from lm.files import locked
from lm.machine import claim_gpu_memory, use_own_tpus_only
from lm.progress import ProgressBar
from lm.training import finetune, resume
from lm.training import plan as planning
from lm.training.fitting import build_parallel, compile_step, counted_bytes, fit_to_compiler
from lm.training.layout import Layout, choose_layout, fits
from lm.training.loop import SHARED_DISK, Trainer
from lm.training.monitor import Monitor
from lm.training.parallel import Parallel, TokenBytes
from lm.training.step import TrainState


@dataclass(frozen=True)
class Run:
    """Where a call of `lm.train` left its run."""

    path: Path
    step: int
    val_loss: float
    """In nats a token, of the model that `load` gives."""
    best_step: int | None = None
    """If the run stopped early, the step that `load` gives."""

    def load(self) -> Model:
        return load(self.path)


def train(
    preset: str | Path | None = None,
    *,
    data: Sources | None = None,
    out: str | Path | None = None,
    init: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    stop_at: int | None = None,
    devices: int | None = None,
    coordinator: str | None = None,
    hosts: int | None = None,
    host_id: int | None = None,
) -> Run:
    """Trains a preset or a TOML file's settings, or resumes the run that `out` holds.

    The preset is `tiny` by default, or with `init`, `finetune`. `overrides` changes settings by
    their dotted names, as in `{"train.steps": 100}`.
    """
    if stop_at is not None and stop_at < 1:
        raise UserError(f"--stop-at must be at least 1, not {stop_at}.")
    job = settle(preset, data, out, init, overrides)
    config, run = job.config, job.run
    if config.train.deterministic:
        make_deterministic()
    claim_gpu_memory()
    if hosts == 1:
        use_own_tpus_only()
    cluster.connect(coordinator, hosts, host_id, config.parallel.heartbeat_seconds)
    local = local_devices(devices)
    everywhere = cluster.all_devices(local)
    if not cluster.is_first():
        log.setLevel(logging.ERROR)
    elif config.log.tasks:
        check_tasks(config)
    megabytes = int(cluster.gather([(memory_bytes(local) or 0) >> 20]).min())

    def lay_out(vocab_size: int) -> tuple[Config, Layout]:
        sized = with_vocabulary(config, vocab_size)
        return sized, choose_layout(sized, everywhere, megabytes << 20)

    # What cannot work with any vocabulary is refused before a corpus takes hours to prepare.
    planning.check_memory(*lay_out(1))
    store = corpus_for(job)
    config, layout = lay_out(store.tokenizer.vocab_size)
    settings = config.train
    batches = TrainingBatches(
        store.train, config.sequence_length, settings.batch_size, settings.seed
    )
    planning.check_validation(store)
    for line in planning.describe_plan(config, layout, CorpusSize.of(store), run.path):
        log.info("%s", line)
    planning.check_memory(config, layout)
    cluster.agree("their settings or corpus", [config.flat(), store.fingerprint, stop_at])
    with locked(run.path) if cluster.is_first() else nullcontext():
        last_step = min(stop_at or settings.steps, settings.steps)
        return _train(config, layout, store, job, batches, last_step)


def _train(
    config: Config,
    layout: Layout,
    store: Store,
    job: Job,
    batches: TrainingBatches,
    last_step: int,
) -> Run:
    run, tokenizer, corpus = job.run, store.tokenizer, resume.corpus_record(store)
    if cluster.is_first():
        if saved := run.steps():  # Again under the lock: another command may have got here first.
            before, old_corpus = run.read()
            resume.check_settings(run.path, before, config, saved[-1])
            resume.check_corpus(run.path, old_corpus, store)
        else:
            run.write(config, tokenizer, corpus, request=job.request)
        if last_step > max(saved, default=0):
            planning.check_disk(config, run.path, len(saved))
    cluster.wait_for_all()
    is_here = cluster.sees(run.path / "config.json", config.parallel.heartbeat_seconds)
    cluster.agree("whether the run folder exists", is_here, SHARED_DISK)

    parallel = build_parallel(config, layout, tokenizer.token_bytes)
    initial = finetune.initial_weights(job.origin, config) if job.origin else None
    trainer = Trainer(store, run, parallel, initial)
    del initial  # The devices have their own copy.
    steps = range(trainer.step + 1, 0 if trainer.stopped_early else last_step + 1)
    if steps:
        trainer.parallel = _compiled_to_fit(parallel, trainer.state, tokenizer.token_bytes)
        layout = trainer.parallel.layout
    if steps and cluster.is_first():
        resume.note_new_length(run.read()[0], config)
        run.write(config, tokenizer, corpus, resume.start_record(trainer.step, layout), job.request)
    start = math.inf
    if trainer.stopped_early:
        log.info("%s has stopped early. To go on, raise train.patience, or set it to 0.", run.path)
    elif trainer.step:
        verb = "Resuming" if steps else "Nothing is left to train in"
        log.info("%s %s, at step %d.", verb, run.path, trainer.step)
    elif job.origin:
        start = trainer.validate(config.train.eval_tokens)["val_loss"]
        log.info("Before fine-tuning, the validation loss is %.4f.", start)
    looks = inspections(config, layout, tokenizer, run, trainer.step)
    with Monitor(config, layout, run, steps, looks) as monitor:
        trainer.train(batches, last_step, monitor)

    if trainer.stopped_early and trainer.best:
        result = Run(run.path, trainer.step, trainer.best.val_loss, trainer.best.step)
    else:
        loss, scored = monitor.last["val_loss"], monitor.last["val_tokens"]
        log.info(
            "Validation scored %s of %s tokens.", f"{scored:,}", f"{len(store.validation) - 1:,}"
        )
        result = Run(run.path, trainer.step, math.nan if loss is None else loss)
    if trainer.best and trainer.best.val_loss > start:
        log.warning("Warning: no step beat the model that it started from. Try lower rates.")
    return result


def _compiled_to_fit(first: Parallel, state: TrainState, token_bytes: TokenBytes) -> Parallel:
    """The estimate chose the micro-batches, and the compiled step has the last word."""
    config, planned, parallel = first.config, first.layout, first

    def count(layout: Layout) -> int | None:
        nonlocal parallel
        if layout != planned:
            parallel = build_parallel(config, layout, token_bytes)
        with ProgressBar() as bar:
            bar.update(0, "compiling")
            compiled = compile_step(parallel, state)
        kilobytes = cluster.gather([counted_bytes(compiled) >> 10 if compiled else -1])
        return int(kilobytes.max()) << 10 if kilobytes.min() >= 0 else None

    layout = fit_to_compiler(config, planned, count)
    if layout.platform != "cpu" or layout.pieces != planned.pieces:
        log.info("%s", planning.describe_memory(config, layout))
    if not fits(config, layout):
        log.warning("Warning: %s", planning.memory_advice(config, layout))
    return parallel
