"""From a command to a `Trainer`: the hosts join, the corpus is made, and the run's folder opens."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import jax

from lm.config.schema import Config
from lm.data.batches import Batches
from lm.data.corpus import Datasets
from lm.data.estimate import CorpusSize
from lm.data.store.manifest import Store
from lm.errors import UserError, log, tell
from lm.ingest.sources.hub import pinning, to_pin
from lm.locks import locked
from lm.objectives import objective_of
from lm.planning import speed
from lm.planning.description import check_host_memory, check_memory, describe_plan
from lm.planning.layout import Layout, choose_layout
from lm.planning.precision import Float32Reasons
from lm.registry import plugins_needed
from lm.runs.folder import RunFolder
from lm.runs.record import RunRecord
from lm.runtime import hosts, machine
from lm.runtime.clock import Clock, start_clock
from lm.runtime.devices import Device, check_attached, configure_xla, local_devices, memory_bytes
from lm.runtime.hardware import Hardware
from lm.training.compilation.lowering import build_parallel
from lm.training.control.mirroring import NO_MIRROR, Mirroring
from lm.training.control.trainer import Trainer
from lm.training.control.validation import Validation
from lm.training.logs.monitor import Callback
from lm.training.logs.trackers import check_login
from lm.training.optimizer import check_optimizer
from lm.training.parallel.base import Parallel
from lm.training.setup import choosing, edits, opening, resume
from lm.training.setup.corpus import corpus_for, estimate_for
from lm.training.setup.fitting import fit_to_store, with_vocabulary
from lm.training.setup.launch import Launch
from lm.training.setup.layer_check import check_feed_forward
from lm.training.setup.start import starting_point
from lm.training.timing import measure_pace

SECONDS_TO_TELL = 15


class Cluster(NamedTuple):
    """Where a command trains, as `lm.train`'s arguments of these names say."""

    devices: int | None
    coordinator: str | None
    hosts: int | None
    host_id: int | None
    hardware: Hardware | None = None
    mfu: float = speed.USUAL_MFU


class _Prepared(NamedTuple):
    launch: Launch  # with what the dial chose
    config: Config
    layout: Layout
    store: Store
    datasets: Datasets
    size: CorpusSize


class Evaluations(NamedTuple):
    """Samples and tasks during training. They come from a higher layer, which can run a model."""

    check_tasks: Callable[[Config], None]
    callbacks: Callable[[Config, Layout, Store, RunFolder, int], list[Callback]]


@contextmanager
def set_up(
    resolve: Callable[[], Launch],
    cluster: Cluster,
    stop_at: int | None,
    evaluations: Evaluations,
    mirroring: Mirroring = NO_MIRROR,
) -> Iterator[Trainer]:
    """The run's lock is held until the block ends."""
    timer = start_clock()
    launch, local = _join(resolve, cluster)
    with ExitStack() as stack:
        yield _trainer_for(launch, local, cluster, timer, stop_at, evaluations, mirroring, stack)


def _join(resolve: Callable[[], Launch], cluster: Cluster) -> tuple[Launch, list[Device]]:
    """A host whose command is refused still joins, if the others come soon, to tell them why."""
    if cluster.hosts == 1:
        machine.use_own_tpus_only()
    connect = partial(hosts.connect, cluster.coordinator, cluster.hosts, cluster.host_id)
    try:
        launch = resolve()
    except (UserError, OSError) as refusal:
        with suppress(UserError):
            connect(Config().parallel.heartbeat_seconds, SECONDS_TO_TELL)
            if jax.distributed.is_initialized():
                local_devices(cluster.devices)
                with hosts.together():
                    raise refusal
        raise
    configure_xla(launch.config.train.deterministic)
    connect(launch.config.parallel.heartbeat_seconds)
    with hosts.together():
        local = local_devices(cluster.devices)
    return launch, local


def _trainer_for(
    launch: Launch,
    local: list[Device],
    cluster: Cluster,
    timer: Clock,
    stop_at: int | None,
    evaluations: Evaluations,
    mirroring: Mirroring,
    stack: ExitStack,
) -> Trainer:
    run, is_new_folder = launch.run, not launch.run.path.exists()
    lock = cache(lambda: stack.enter_context(locked(run.path)))
    with hosts.together():
        if hosts.is_first() and launch.starting_run:
            lock()  # Preparing may take hours, in which the other run may train on.
            stack.enter_context(opening.keeping_start(launch, launch.starting_run, is_new_folder))

    with hosts.together():
        prepared = _prepare(launch, local, cluster, timer, evaluations)
        launch, config, layout, store, datasets, _ = prepared
        parallel = build_parallel(config, layout)
        corpus = datasets.training.fingerprint
        hosts.agree("their settings or corpus", [config.flat(), corpus, stop_at])
        code = sorted(each.sha256 for each in plugins_needed(config))
        hosts.agree("the code of their plug-ins", code, "Give each the same file.")
    make_batch = partial(objective_of(config).make_batch, tokenizer=store.tokenizer)
    if _is_timed(launch):
        batches = Batches(datasets.training, make_batch, config.batch_rows, config.train.seed)
        parallel = _on_time(prepared, parallel, batches, timer)
        config = parallel.config
    last_step = min(stop_at or config.train.steps, config.train.steps)
    if launch.fork and last_step <= launch.fork.step:
        raise UserError(
            f"--stop-at must be beyond step {launch.fork.step}, where the branch begins."
        )

    with hosts.together():
        if hosts.is_first():
            lock()
            opening.open_run(launch, config, store, last_step)
    record = _shared_record(run, config)
    datasets = datasets.after(record.parent.by_source if record.parent else ())
    offset = record.examples_by(0, config.batch_rows)
    with hosts.together():
        origin, fork = opening.from_kept_start(launch)
    batches = Batches(datasets.training, make_batch, config.batch_rows, config.train.seed, offset)
    trainer = Trainer(
        run,
        parallel,
        starting_point(run, parallel, origin, fork),
        batches,
        Validation(datasets.validation, make_batch, store),
        last_step=last_step,
        record_start=partial(_record_start, launch, config, store, batches),
        mirroring=mirroring,
    )
    with hosts.together():
        trainer.callbacks = evaluations.callbacks(config, layout, store, run, trainer.step)
    return trainer


def _prepare(
    launch: Launch, local: list[Device], cluster: Cluster, timer: Clock, evaluations: Evaluations
) -> _Prepared:
    everywhere = hosts.all_devices(local)
    if hosts.is_first():
        check_login(launch.config)
        if launch.config.log.tasks:
            evaluations.check_tasks(launch.config)
    else:
        log.setLevel(logging.ERROR)
    capacity = int(hosts.gather((memory_bytes(local) or 0) >> 20).min()) << 20  # in whole MiB
    all_gain = hosts.gather(machine.cpu_gains_from_bfloat16()).all()

    reasons = Float32Reasons(launch.began_in_float32, not all_gain)
    layout_for = partial(
        choose_layout, devices=everywhere, capacity=capacity, float32_reasons=reasons
    )
    here = choosing.Machine(layout_for, cluster.mfu, is_attached=True)
    if is_to_choose := launch.awaits_the_dial:
        if cluster.hardware:
            check_attached(cluster.hardware, everywhere)
        estimate = estimate_for(launch)
        launch = choosing.choose(
            launch, estimate, here, hosts.slowest(timer.elapsed()), is_read=False
        )
        tell(launch.dial_warnings)

    # What cannot work with any vocabulary is refused before a corpus takes hours to prepare.
    check_optimizer(launch.config.optimizer)
    smallest = with_vocabulary(launch.config, tokenizer_size=1, has_mask=True)
    smallest_layout = choose_layout(smallest, everywhere, capacity, real_ids=1)
    check_memory(smallest, smallest_layout)
    check_host_memory(smallest, smallest_layout)
    check_feed_forward(smallest.model)
    edits.check_start(launch)

    with ExitStack() as stack:
        if to_pin(launch.config.data) and not launch.own_store():
            data = stack.enter_context(pinning(launch.config.data))
            launch = replace(launch, config=launch.config.model_copy(update={"data": data}))
        store = corpus_for(launch, once_listed=hosts.wait_for_all)
    if launch.run.has_begun():
        store = resume.with_known_names(store, launch.run.record().corpus)

    config, datasets, size = fit_to_store(launch, store)
    if is_to_choose:
        launch = choosing.choose(launch, size, here, hosts.slowest(timer.elapsed()), is_read=True)
        config, datasets, size = fit_to_store(launch, store)
    layout = layout_for(config, real_ids=size.vocab_size)
    prepared = _Prepared(launch, config, layout, store, datasets, size)
    if not _is_timed(launch):  # Its plan must wait for its length.
        pace = speed.forecast(config, layout, size, cluster.mfu, True) if is_to_choose else None
        _tell_plan(prepared, pace.after(timer.elapsed()) if pace else None)
    check_memory(config, layout)
    check_host_memory(config, layout)
    return prepared


def _is_timed(launch: Launch) -> bool:
    return bool(launch.config.dial.seconds) and launch.awaits_the_dial


def _on_time(prepared: _Prepared, parallel: Parallel, batches: Batches, timer: Clock) -> Parallel:
    """The same step, compiled, in a run that is as long as the time that is left allows."""
    launch, config, _, _, datasets, size = prepared
    log.info("Compiling the step, and timing it.")
    parallel, pace = measure_pace(parallel, batches, datasets.validation, timer)
    with hosts.together():
        launch, parallel.config = choosing.timed(launch, config, size, pace)
    _tell_plan(
        prepared._replace(launch=launch, config=parallel.config, layout=parallel.layout), pace
    )
    return parallel


def _tell_plan(prepared: _Prepared, pace: speed.Pace | None) -> None:
    launch, config, layout, _, datasets, size = prepared
    price = config.dial.price if pace else None
    plan = describe_plan(
        config, layout, size, launch.run.path, launch.first_step, price=price, pace=pace
    )
    tell([*datasets.notes, *plan, *launch.notes()])


def _record_start(
    launch: Launch, config: Config, store: Store, batches: Batches, step: int, layout: Layout
) -> None:
    with hosts.together():
        if hosts.is_first():
            probes = edits.probes_to_store(launch, config, batches, layout.real_ids)
            resume.note_new_length(launch.run.config(), config, step)
            corpus, start = resume.corpus_record(store), resume.start_record(step, layout)
            launch.run.record_launch(config, corpus, launch.request, start, probes)


def _shared_record(run: RunFolder, config: Config) -> RunRecord:
    with hosts.together():
        is_here = hosts.sees(run.settings, config.parallel.heartbeat_seconds)
        hosts.agree("whether the run folder exists", is_here, hosts.SHARED_DISK)
        record = run.record()
        hosts.agree("the run that they see", record.id, hosts.SHARED_DISK)
    return record
