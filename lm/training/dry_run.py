"""A launch up to its plan, with nothing downloaded, allocated or stored."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lm.config.schema import Config
from lm.data.estimate import CorpusSize, estimate_corpus
from lm.data.formats.mixed_text import text_format
from lm.data.names import label
from lm.data.prepare import prepare_corpus
from lm.data.store.manifest import Store, is_store
from lm.errors import Caution, UserError, log
from lm.network.downloads import no_downloads
from lm.objectives import objective_of
from lm.planning import description, speed
from lm.planning.disk import check_disk
from lm.planning.layout import Layout, choose_layout
from lm.planning.precision import Float32Reasons
from lm.runtime import devices as runtime
from lm.runtime.hardware import Hardware
from lm.runtime.progress import Activity
from lm.tokenizer.turns import without_turn_tokens
from lm.training.compilation.compilers import compile_for
from lm.training.compilation.lowering import compile_step, fit_to_compiler, lower_step
from lm.training.setup.choosing import Machine, choose
from lm.training.setup.finetune import check_chats_are_turns
from lm.training.setup.fitting import fit_to_estimate, fit_to_store
from lm.training.setup.launch import Launch


def machine_for(
    launch: Launch, rented: Hardware | None, count: int | None, hosts: int | None, mfu: float
) -> Machine:
    """That hardware, or `count` of this host's devices, or with `hosts`, stand-ins for so many."""
    if rented:
        devices = runtime.stand_in_devices(rented.hosts, rented.devices_per_host, rented)
        layout_for = partial(
            choose_layout, devices=devices, capacity=runtime.chip_memory(rented.chip)
        )
        return Machine(layout_for, mfu, is_attached=False)
    runtime.configure_xla(launch.config.train.deterministic)
    local = runtime.local_devices(count)
    layout_for = partial(
        choose_layout,
        devices=runtime.stand_in_devices(hosts, len(local), local[0]) if hosts else local,
        capacity=runtime.memory_bytes(local),
        float32_reasons=Float32Reasons(launch.began_in_float32),
    )
    return Machine(layout_for, mfu, is_attached=True)


def with_the_dial(launch: Launch, machine: Machine) -> Launch:
    """What the dial would choose, as far as that can be known before a step is timed."""
    if not launch.awaits_the_dial:
        return launch
    spent = speed.LOADING_SECONDS
    corpus = estimate_corpus(launch.example_format, launch.tokenizer)
    launch = choose(launch, corpus, machine, spent, is_read=False)

    # The run will have counted its tokens by now. Here, the files' sizes must stand in for that.
    corpus = estimate_corpus(launch.example_format, launch.tokenizer)
    counted = replace(corpus, sources=[each._replace(is_whole=True) for each in corpus.sources])
    launch = choose(launch, counted, machine, spent, is_read=True)
    if corpus.total.is_whole or not launch.lacks_text:
        return launch
    doubt = "That count goes by the files' sizes. If they are compressed, the run will find more."
    return replace(launch, dial_notes=[*launch.dial_notes, doubt])


def size_up(launch: Launch) -> tuple[Config, CorpusSize, list[str]]:
    """The settings and the corpus's size, as exactly as they can be known, with notes on those."""
    config, size, notes = _size_up_sources(launch)
    if config.data.text:
        tokenizer = launch.tokenizer and without_turn_tokens(launch.tokenizer)
        text = estimate_corpus(text_format(config.data), tokenizer)
        sources = text.sources
        if len(config.data.text) == 1:
            sources = [text.total._replace(name=label(config.data.text[0]))]
        to_store = size.bytes_to_store + text.bytes_to_store
        size = replace(size, sources=[*size.sources, *sources], bytes_to_store=to_store)
    return config, size, notes


def _size_up_sources(launch: Launch) -> tuple[Config, CorpusSize, list[str]]:
    if store := launch.own_store():
        return _measured(launch, store, bytes_to_store=0)

    objective = objective_of(launch.config)
    padded_to = launch.config.sequence_length // objective.geometry.predictions
    with launch.explaining_sources():
        estimate = estimate_corpus(launch.example_format, launch.tokenizer, padded_to)
    if not launch.run.has_begun():
        check_chats_are_turns(launch.tokenizer, launch.request.keys, estimate.summary)

    if objective.example_format.is_packed and launch.tokenizer and estimate.is_small:
        # Only their tokens show which examples are too long, and how many rows the rest fill.
        is_stored = is_store(Path(launch.config.data.names[0]).expanduser())
        with tempfile.TemporaryDirectory() as folder, no_downloads():
            out = None if is_stored else Path(folder)
            store = prepare_corpus(launch.example_format, out, launch.tokenizer, quiet=True)
            return _measured(launch, store, estimate.bytes_to_store)
    config, notes = fit_to_estimate(launch, estimate)
    return config, estimate, notes


def _measured(
    launch: Launch, store: Store, bytes_to_store: int
) -> tuple[Config, CorpusSize, list[str]]:
    config, datasets, size = fit_to_store(launch, store)
    notes = [*store.summary.notes(), *datasets.notes]
    return config, replace(size, bytes_to_store=bytes_to_store), notes


def compiled(
    config: Config, layout: Layout, hardware: Hardware | None, keep_hlo: bool
) -> tuple[Layout, str]:
    """The layout that the compiler finds to fit, and its program."""
    hlo = ""

    def count(layout: Layout) -> int | None:
        nonlocal hlo
        log.info("Compiling the step for %s.", hardware.name if hardware else "this machine")
        with Activity("compiling"):
            if hardware:
                counted, hlo = compile_for(hardware, config, layout, keep_hlo=keep_hlo)
            else:
                counted, hlo = compile_step(lower_step(config, layout), keep_hlo)
        return counted

    return fit_to_compiler(config, layout, count), hlo


def describe(
    launch: Launch,
    config: Config,
    layout: Layout,
    corpus: CorpusSize,
    mfu: float,
    price: float | None,
    rented: Hardware | None,
) -> tuple[list[str], dict[str, Any], bool]:
    """The plan's lines, its figures, and whether it fits in memory and on the disk."""
    run, first_step = launch.run, launch.first_step
    if pace := speed.forecast(config, layout, corpus, mfu, is_attached=not rented):
        unread = 0 if run.has_begun() else speed.tokens_to_prepare(corpus)
        pace = pace.after(speed.LOADING_SECONDS + speed.preparing_seconds(config, unread))
    lines = description.describe_plan(
        config, layout, corpus, run.path, first_step, mfu, price, pace
    )
    lines = [*lines, *launch.notes(), *launch.dial_warnings]
    if steps := run.steps():
        lines.append(f"It would resume {run.path} at step {steps[-1]}.")
    has_room = True
    try:
        if not rented:  # That has its own memory and disk.
            description.check_host_memory(config, layout)
            check_disk(config, run, max(steps, default=first_step))
    except UserError as error:
        lines.append(Caution(str(error)))
        has_room = False
    figures = description.figures(config, layout, mfu, price, first_step, pace)
    figures["sources"] = description.source_figures(config, corpus, figures["tokens"])
    return lines, figures, has_room and figures["fits"]
