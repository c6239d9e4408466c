"""`lm.plan`: what a run would do and cost, here or on hardware that is not attached."""

import math
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from lm.config.schema import Config
from lm.data.corpus import datasets_of
from lm.data.estimate import CorpusSize, estimate_corpus
from lm.data.labelled import with_labels
from lm.data.prepare import prepare_corpus
from lm.data.store.manifest import Store, is_store
from lm.errors import UserError, log
from lm.files import write_text
from lm.network.downloads import no_downloads
from lm.planning import description as planning
from lm.planning.layout import Layout, choose_layout
from lm.runtime import devices as runtime
from lm.runtime.hardware import MAX_DEVICES, Hardware, find_hardware
from lm.runtime.progress import Activity
from lm.training.compilation.compilers import compile_for
from lm.training.compilation.lowering import compile_step, fit_to_compiler, lower_step
from lm.training.setup.finetune import check_chats_are_turns
from lm.training.setup.fitting import fit_to_corpus
from lm.training.setup.resolve import Launch, Sources, resolve_run, with_epochs, with_vocabulary


class Plan(str):
    """The text of a plan."""

    figures: dict[str, Any]
    """The same as numbers, as `--json` prints them."""
    fits: bool
    """Whether a step fits in memory, and the checkpoints on the disk."""

    def __new__(
        cls, text: str, figures: Mapping[str, Any] | None = None, fits: bool = True
    ) -> Self:
        plan = super().__new__(cls, text)
        plan.figures, plan.fits = dict(figures or {}), fits
        return plan


def plan(
    preset: str | Path | None = None,
    *,
    data: Sources | None = None,
    out: str | Path | None = None,
    init: str | Path | None = None,
    branch: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    devices: int | None = None,
    hosts: int | None = None,
    hardware: str | None = None,
    compile: bool = False,
    save_hlo: str | Path | None = None,
    price: float | None = None,
    mfu: float = planning.USUAL_MFU,
) -> Plan:
    """What `train` would do on this host, on `hosts` like it, or on `hardware` such as `h100x8`.

    With `compile`, the memory is the compiler's count, and `save_hlo` keeps the compiled program.
    `price` is in dollars an hour, for all of the hardware. No model is allocated, and nothing else
    is downloaded or written.
    """
    compile, hlo_file = compile or save_hlo is not None, Path(save_hlo or "").expanduser()
    _check_numbers(hosts, price, mfu)
    if hardware is not None and devices is not None:
        raise UserError("--hardware has its own number of devices. Leave out --devices.")
    if compile and hardware is None and (hosts or 1) > 1:
        raise UserError("To compile for several hosts, name them, as in --hardware h100x16.")
    if save_hlo is not None and (hlo_file.is_dir() or not hlo_file.parent.is_dir()):
        raise UserError(f"--save-hlo needs a file in a folder that exists, not {save_hlo}.")
    rented = None if hardware is None else find_hardware(hardware, hosts)

    with no_downloads():
        launch = resolve_run(preset, data, out, init, overrides, branch)
    own = launch.own_store()
    if own:
        corpus = CorpusSize(own.tokenizer.vocab_size, (), has_mask=own.tokenizer.has_mask)
    else:
        padded_to = launch.config.sequence_length // launch.config.predictions
        with launch.explaining_sources():
            corpus = estimate_corpus(launch.config.data, launch.tokenizer, padded_to)
        if not launch.run.has_begun():
            check_chats_are_turns(launch.tokenizer, launch.request.keys, corpus.summary)
    config, notes = with_vocabulary(launch.config, corpus.vocab_size, corpus.has_mask), list[str]()
    if own:
        config, corpus, notes = _measure(replace(launch, config=config), corpus, own)
    elif config.data.has_examples and launch.tokenizer and corpus.is_small:
        config, corpus, notes = _pack_examples(replace(launch, config=config), corpus)
    elif config.data.label and not config.model.labels:
        config = config.changed({"model.labels": ["0", "1"]})
        notes = [
            "Note: the table is not tokenized, so this takes two labels, and texts of full length."
        ]
    if corpus.total.is_exact or not launch.run.has_begun():  # A run knows its steps better.
        config = with_epochs(launch, config, corpus)
    if rented:
        everywhere = runtime.stand_in_devices(rented.hosts, rented.devices_per_host, rented)
        capacity: int | None = runtime.chip_memory(rented.chip)
    else:
        runtime.configure_xla(config.train.deterministic)
        local = runtime.local_devices(devices)
        everywhere = (
            local if compile else runtime.stand_in_devices(hosts or 1, len(local), local[0])
        )
        capacity = runtime.memory_bytes(local)
    layout = choose_layout(config, everywhere, capacity, corpus.vocab_size)
    if compile:
        layout, hlo = _compile(config, layout, rented, save_hlo is not None)
        if save_hlo is not None:
            write_text(hlo_file, hlo)

    lines = planning.describe_plan(
        config, layout, corpus, launch.run.path, launch.first_step, mfu, price
    )
    lines = [*notes, *lines, *launch.notes()]
    if steps := launch.run.steps():
        lines.append(f"It would resume {launch.run.path} at step {steps[-1]}.")
    has_room = True
    try:
        if not rented:  # That has its own disk.
            prunable = list(filter(launch.run.checkpoints().can_prune, steps))
            step = max(steps, default=launch.first_step)
            planning.check_disk(config, launch.run.path, step, len(prunable))
    except UserError as error:
        lines.append(f"Warning: {error}")
        has_room = False
    figures = planning.figures(config, layout, mfu, price, launch.first_step)
    figures["sources"] = planning.source_figures(config, corpus, figures["tokens"])
    return Plan("\n".join(lines), figures, has_room and figures["fits"])


def _pack_examples(launch: Launch, corpus: CorpusSize) -> tuple[Config, CorpusSize, list[str]]:
    """Only their tokens show which examples are too long, and how many sequences the rest fill."""
    data = launch.data
    is_stored = is_store(Path(data.names[0]).expanduser())
    with tempfile.TemporaryDirectory() as folder, no_downloads():
        store = prepare_corpus(
            data, None if is_stored else Path(folder), launch.tokenizer, quiet=True
        )
        return _measure(launch, corpus, store)


def _measure(
    launch: Launch, corpus: CorpusSize, store: Store
) -> tuple[Config, CorpusSize, list[str]]:
    config = with_labels(fit_to_corpus(launch, store), store, launch.known_labels)
    datasets = datasets_of(store, config)
    sizes = CorpusSize.exactly(corpus.vocab_size, datasets.sizes).sources
    return config, replace(corpus, sources=sizes), [*store.summary.notes(), *datasets.notes]


def _check_numbers(hosts: int | None, price: float | None, mfu: float) -> None:
    if hosts is not None and hosts < 1:
        raise UserError(f"--hosts must be at least 1, not {hosts}.")
    if hosts is not None and hosts > MAX_DEVICES:
        raise UserError(f"--hosts can be {MAX_DEVICES:,} at most, not {hosts:,}.")
    if price is not None and not 0 <= price < math.inf:
        raise UserError(f"--price is in dollars an hour, from 0 up, not {price:g}.")
    if not 0.001 <= mfu <= 1:
        raise UserError(f"--mfu is a share of the peak, from 0.001 to 1, such as 0.4, not {mfu:g}.")


def _compile(
    config: Config, layout: Layout, hardware: Hardware | None, keep_hlo: bool
) -> tuple[Layout, str]:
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
