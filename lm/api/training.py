"""`lm.train`: from settings and text to a run folder."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax

from lm.api.callbacks import callbacks, check_tasks
from lm.api.model import Model, load
from lm.config.schema import Config
from lm.data.batches import Batches
from lm.data.corpus import Datasets, datasets_of
from lm.data.estimate import CorpusSize
from lm.data.labelled import with_labels
from lm.data.store.manifest import Store
from lm.errors import UserError, log
from lm.exchange.models import StoredModel, find_base, find_model
from lm.files import full_path
from lm.ingest.sources.hub import pinning, to_pin
from lm.locks import locked, remove_if_empty
from lm.planning import description
from lm.planning.layout import Layout, choose_layout
from lm.runs import kept
from lm.runs.folder import WHOLE_STATE, RunFolder
from lm.runs.record import RunRecord
from lm.runtime import hosts as cluster
from lm.runtime.devices import Device, configure_xla, local_devices, memory_bytes
from lm.runtime.machine import use_own_tpus_only
from lm.training.compilation.lowering import build_parallel
from lm.training.control.trainer import Trainer
from lm.training.control.validation import Validation
from lm.training.logs.trackers import check_login
from lm.training.loop import train_loop
from lm.training.setup import branch as branches
from lm.training.setup import finetune, resume
from lm.training.setup.fitting import fit_to_corpus
from lm.training.setup.resolve import (
    Launch,
    Sources,
    corpus_for,
    resolve_run,
    with_epochs,
    with_vocabulary,
)
from lm.training.setup.start import starting_point

SECONDS_TO_TELL = 15


@dataclass(frozen=True)
class Run:
    """Where a call of `lm.train` left its run."""

    path: Path
    step: int
    val_loss: float
    """In nats a token, or for a classifier an example, of the model that `load` gives."""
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
    branch: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    stop_at: int | None = None,
    devices: int | None = None,
    coordinator: str | None = None,
    hosts: int | None = None,
    host_id: int | None = None,
) -> Run:
    """Trains a preset or a TOML file's settings, or resumes the run that `out` holds.

    The preset is `tiny` by default, or with `init`, `finetune` for text and `instruct` for
    examples; with labels, it is `classify`. `overrides` changes settings by their dotted names, as
    in `{"train.steps": 100}`. With `branch`, another run's checkpoint, a new run goes on from
    there, and the settings that are changed are that run's.
    """
    launch = partial(resolve_run, preset, data, out, init, overrides, branch)
    with set_up(launch, stop_at, devices, coordinator, hosts, host_id) as trainer:
        train_loop(trainer)
    return outcome(trainer)


@contextmanager
def set_up(
    resolve: Callable[[], Launch],
    stop_at: int | None,
    devices: int | None,
    coordinator: str | None,
    hosts: int | None,
    host_id: int | None,
) -> Iterator[Trainer]:
    """Joins the hosts, prepares the corpus, prints the plan, and holds the run's lock."""
    if stop_at is not None and stop_at < 1:
        raise UserError(f"--stop-at must be at least 1, not {stop_at}.")
    launch, local = _join(resolve, devices, coordinator, hosts, host_id)
    with ExitStack() as stack:
        yield _trainer_for(launch, local, stop_at, stack)


def _trainer_for(
    launch: Launch, local: list[Device], stop_at: int | None, stack: ExitStack
) -> Trainer:
    """`stack` is left holding the run's lock."""
    run, is_new_folder = launch.run, not launch.run.path.exists()
    lock = cache(lambda: stack.enter_context(locked(run.path)))
    with cluster.together():
        if cluster.is_first() and (start := launch.fork or launch.origin) and start.run:
            lock()  # Preparing may take hours, in which the other run may train on.
            stack.enter_context(_keeping_start(launch, start.run, is_new_folder))
    with cluster.together():
        config, layout, store, datasets = _prepare(launch, local)
        parallel, settings = build_parallel(config, layout), config.train
        corpus = datasets.training.fingerprint
        cluster.agree("their settings or corpus", [config.flat(), corpus, stop_at])
    make_batch = partial(parallel.context.objective.make_batch, tokenizer=store.tokenizer)
    last_step = min(stop_at or settings.steps, settings.steps)
    if launch.fork and last_step <= launch.fork.step:
        raise UserError(
            f"--stop-at must be beyond step {launch.fork.step}, where the branch begins."
        )

    def record_start(step: int, layout: Layout) -> None:
        with cluster.together():
            if cluster.is_first():
                resume.note_new_length(run.config(), config, step)
                start = resume.start_record(step, layout)
                run.record_launch(config, resume.corpus_record(store), launch.request, start)

    with cluster.together():
        if cluster.is_first():
            lock()
            _open_run(launch, config, store, last_step)
    record = _shared_record(run, config)
    datasets = datasets.after(record.parent.by_source if record.parent else ())
    offset = record.examples_by(0, config.batch_rows)
    with cluster.together():
        origin, fork = _from_kept_start(launch)
    trainer = Trainer(
        run,
        parallel,
        starting_point(run, parallel, origin, fork),
        Batches(datasets.training, make_batch, config.batch_rows, settings.seed, offset),
        Validation(datasets.validation, make_batch),
        last_step=last_step,
        record_start=record_start,
    )
    with cluster.together():
        trainer.callbacks = callbacks(config, layout, store, run, trainer.step)
    return trainer


def _join(
    resolve: Callable[[], Launch],
    devices: int | None,
    coordinator: str | None,
    hosts: int | None,
    host_id: int | None,
) -> tuple[Launch, list[Device]]:
    """A host whose command is refused still joins, if the others come soon, to tell them why."""
    if hosts == 1:
        use_own_tpus_only()
    connect = partial(cluster.connect, coordinator, hosts, host_id)
    try:
        launch = resolve()
    except (UserError, OSError) as refusal:
        with suppress(UserError):
            connect(Config().parallel.heartbeat_seconds, SECONDS_TO_TELL)
            if jax.distributed.is_initialized():
                local_devices(devices)
                with cluster.together():
                    raise refusal
        raise
    configure_xla(launch.config.train.deterministic)
    connect(launch.config.parallel.heartbeat_seconds)
    with cluster.together():
        local = local_devices(devices)
    return launch, local


def _prepare(launch: Launch, local: list[Device]) -> tuple[Config, Layout, Store, Datasets]:
    everywhere = cluster.all_devices(local)
    if cluster.is_first():
        check_login(launch.config)
        if launch.config.log.tasks:
            check_tasks(launch.config)
    else:
        log.setLevel(logging.ERROR)
    megabytes = int(cluster.gather((memory_bytes(local) or 0) >> 20).min())

    def lay_out(config: Config, ids: int, has_mask: bool) -> tuple[Config, Layout]:
        sized = with_vocabulary(config, ids, has_mask)
        return sized, choose_layout(sized, everywhere, megabytes << 20, ids)

    # What cannot work with any vocabulary is refused before a corpus takes hours to prepare.
    description.check_memory(*lay_out(launch.config, 1, True))
    with ExitStack() as stack:
        if to_pin(launch.config.data) and not launch.own_store():
            data = stack.enter_context(pinning(launch.config.data))
            launch = replace(launch, config=launch.config.model_copy(update={"data": data}))
        store = corpus_for(launch, once_listed=cluster.wait_for_all)
    if launch.run.has_begun():
        store = resume.with_known_names(store, launch.run.record().corpus)
    config = with_labels(fit_to_corpus(launch, store), store, launch.known_labels)
    tokenizer = store.tokenizer
    config, layout = lay_out(config, tokenizer.vocab_size, tokenizer.has_mask)
    finetune.check_ids(config, store)
    datasets = datasets_of(store, config)
    size = CorpusSize.exactly(store.tokenizer.vocab_size, datasets.sizes)
    config = with_epochs(launch, config, size)
    lines = description.describe_plan(config, layout, size, launch.run.path, launch.first_step)
    for line in [*datasets.notes, *lines, *launch.notes()]:
        log.info("%s", line)
    description.check_memory(config, layout)
    return config, layout, store, datasets


@contextmanager
def _keeping_start(launch: Launch, source: RunFolder, is_new_folder: bool) -> Iterator[None]:
    """Keeps the checkpoint that a run starts from. A command that is refused leaves no copy."""
    run = launch.run
    try:
        if launch.fork and not run.has_begun():
            kept.keep_start(run, source, launch.fork.step, WHOLE_STATE)
        elif not (run.has_begun() and (run.steps() or kept.start_of(run))):
            named = full_path(launch.config.train.init or "")
            step = int(named.name) if named.parent == source.checkpoint(0).parent else None
            kept.keep_start(run, source, step, ["parameters"])
        yield
    except (UserError, OSError):
        if not run.exists():
            kept.drop_start(run)
            if is_new_folder:
                remove_if_empty(run.path)
        raise


def _from_kept_start(launch: Launch) -> tuple[StoredModel | None, branches.Fork | None]:
    """The launch's origin and fork, in the copy that no other run can prune."""
    if (copy := kept.start_of(launch.run)) is None:
        return launch.origin, launch.fork
    if launch.fork:
        return None, branches.Fork(copy.run, copy.step)
    return find_model(copy.checkpoint) if launch.origin else None, None


def _open_run(launch: Launch, config: Config, store: Store, last_step: int) -> None:
    run, step = launch.run, launch.first_step
    if run.has_begun():  # Again under the lock: another command may have got here first.
        if launch.fork:
            raise resume.refusal(run.path, "another command has just begun it")
        resume.check_settings(run.path, run.config(), config, step := resume.saved_step(run))
        resume.check_corpus(run.path, run.record().corpus, store, bool(config.data.weights))
        if config.lora.rank:  # An earlier release kept no copy.
            _keep_base(run, find_base(run))
    else:
        parent = launch.fork and branches.parent_record(launch.fork, config, launch.request, store)
        if not ((start := launch.fork or launch.origin) and start.run):
            kept.drop_start(run)  # An earlier command in this folder may have left one.
        adapted = None
        if config.lora.rank:
            adapted = find_base(launch.fork.run) if launch.fork else _from_kept_start(launch)[0]
        base = adapted.as_base(run.path) if adapted else None
        corpus = resume.corpus_record(store)
        lineage = launch.earlier(), launch.sampling()
        run.create(config, store.tokenizer, corpus, launch.request, parent, base, *lineage)
        _keep_base(run, adapted)
    if last_step > step:
        prunable = filter(run.checkpoints().can_prune, run.steps())
        description.check_disk(config, run.path, step, len(list(prunable)))


def _keep_base(run: RunFolder, base: StoredModel | None) -> None:
    """lm prunes only runs, so a model of any other kind is left where it is."""
    if base and base.run:
        kept.keep_base(run, Path(base.locate()[0]))
    else:
        kept.drop_base(run)


def _shared_record(run: RunFolder, config: Config) -> RunRecord:
    with cluster.together():
        is_here = cluster.sees(run.settings, config.parallel.heartbeat_seconds)
        cluster.agree("whether the run folder exists", is_here, cluster.SHARED_DISK)
        record = run.record()
        cluster.agree("the run that they see", record.id, cluster.SHARED_DISK)
    return record


def outcome(trainer: Trainer) -> Run:
    best, path = trainer.early_stopping.best, trainer.run.path
    if best and trainer.early_stopping.stopped:
        run = Run(path, trainer.step, best.val_loss, best.step)
    else:
        row = trainer.monitor.metrics.last
        loss, scored = row["val_loss"], row["val_tokens"]
        unit = "examples" if trainer.config.model.labels else "tokens"
        log.info("Validation scored %s.", f"{scored:,} of {trainer.validation.tokens:,} {unit}")
        run = Run(path, trainer.step, math.nan if loss is None else loss)
    if best and best.val_loss > trainer.initial_loss:
        log.warning("Warning: no step beat the model that it started from. Try lower rates.")
    return run
