"""What a run is about to do, and the checks that can be made before anything is compiled."""

import math
import shutil
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from lm.config.schema import Config
from lm.data import mixture
from lm.data.estimate import CorpusSize, SourceSize
from lm.data.store.manifest import SOURCES_SHOWN
from lm.errors import UserError, some
from lm.model.parameters import count_parameters
from lm.planning.layout import Layout, fits, flops_per_token
from lm.planning.memory import memory_needed, state_bytes
from lm.runtime.devices import peak_flops

# Repeated text is worth nearly as much as new text for about four epochs (Muennighoff et al. 2023).
MEMORISING_EPOCHS = 4
# Translators are trained for tens of epochs under dropout, and so is BERT, with fresh masks.
MEMORISING_EPOCHS_BY_OBJECTIVE = {"seq2seq": 50, "masked": 40, "permutation": 40, "classify": 10}
MAX_PADDING = 0.1  # of the rows that a step computes, before it is worth a warning
USUAL_MFU = 0.4  # the share of the peak that a well-tuned run reaches, for want of a measurement


def figures(
    config: Config, layout: Layout, mfu: float, price: float | None, first_step: int = 0
) -> dict[str, Any]:
    tokens = (config.train.steps - first_step) * config.tokens_per_step
    flops, peak = tokens * flops_per_token(config), peak_flops(layout.devices, layout.dtype)
    hours = flops / (mfu * peak) / 3600 if peak else None
    return {
        "parameters": count_parameters(config.model),
        "trained_parameters": state_bytes(config)[0] // 4,
        "tokens": tokens,
        "flops": flops,
        "devices": len(layout.devices),
        "microbatches": layout.microbatches,
        "microbatch_size": layout.microbatch_size,
        "remat": layout.remat,
        "scan": layout.scan,
        "attention": layout.attention,
        "memory_bytes": layout.compiled_bytes or memory_needed(config, layout),
        "memory_source": "compiler" if layout.compiled_bytes else "estimate",
        "fits": fits(config, layout),
        "mfu": mfu,
        "hours": hours,
        "cost": None if hours is None or price is None else hours * price,
    }


def describe_plan(
    config: Config,
    layout: Layout,
    corpus: CorpusSize,
    folder: Path,
    first_step: int = 0,  # A branch's plan leaves out its parent's steps.
    mfu: float = USUAL_MFU,
    price: float | None = None,
) -> list[str]:
    model, train, steps = config.model, config.train, config.train.steps - first_step
    numbers, kept = (
        figures(config, layout, mfu, price, first_step),
        checkpoints_at_once(config, first_step),
    )
    tokens, flops = numbers["tokens"], numbers["flops"]
    passes = _passes(corpus.total, tokens)
    if len(config.data.weights) > 1:
        passes = f"from {len(corpus.sources)} sources"
    to_store = f", and about {decimal(size)} for tokens" if (size := corpus.bytes_to_store) else ""
    is_packed = config.has_segments and train.objective != "masked"
    layers, unit = some(model.layers, "layer"), "tokens"
    if model.encoder_layers:
        layers += f" in the decoder and {model.encoder_layers} in the encoder"
        unit += " on each side"
    chunks = f"; logits in {some(layout.loss_chunks, 'chunk')}"
    chunks += f", padded to {layout.padded_ids:,} ids" * (layout.padded_ids != model.vocab_size)
    lines = [
        f"Model: {count_parameters(model):,} parameters; {layers}, "
        f"width {model.width}, context {model.context}.",
        *_adapters(config),
        f"Plan: {some(steps, 'step')} of {config.batch_rows} x {config.sequence_length} "
        f"{unit}; {tokens:,} in all, {passes}; {flops:.2e} FLOPs.",
        *_sources(config, corpus, tokens),
        f"Devices: {len(layout.devices)} x {layout.devices[0].device_kind} in {layout.dtype}, "
        f"on {some(layout.hosts, 'host')}; {_arrangement(config, layout)}.",
        f"Step: {layout.microbatches} x {layout.microbatch_size} sequences a device "
        "(micro-batches x rows)"
        + ", rematerialised" * layout.remat
        + "; layers in a scan" * layout.scan
        + chunks * (train.objective != "classify")
        + ".",
        f"Attention: {layout.attention}, because {layout.attention_reason}"
        + "; its mask keeps documents apart" * (is_packed and layout.attention == "plain")
        + ".",
        describe_memory(config, layout),
        *_time_and_cost(numbers, price),
        f"Disk: {decimal(kept * sum(state_bytes(config)))} for {some(kept, 'checkpoint')} in "
        f"{folder}{to_store}.",
    ]
    if train.patience:
        wait = train.patience * train.eval_every
        lines.insert(-1, f"It stops early once {wait:,} steps bring no better validation loss.")
    if (warmup := config.optimizer.warmup_steps) >= train.steps:
        lines.append(
            f"Warning: the rate will only rise, since optimizer.warmup_steps is {warmup:,}. Try "
            f"{train.steps // 10}."
        )
    rows = layout.data_parallel_size * layout.microbatches * layout.microbatch_size
    if rows - config.batch_rows > MAX_PADDING * rows:
        size = rows * (train.row_examples or 1)
        lines.append(
            f"Warning: a step computes {rows:,} sequences for a batch of {config.batch_rows:,}, "
            f"and the rest are padding. train.batch_size={size} would cost no more a step."
        )
    if not fits(config, layout):
        lines.append(f"Warning: {memory_advice(config, layout)}")
    if not layout.capacity and layout.platform != "cpu":
        lines.append(
            "Warning: this device does not report its memory, so micro-batches are small. Give "
            "its size, as in train.memory_gb=24."
        )
    return lines + _repetition_warnings(config, corpus, tokens, first_step)


def source_figures(config: Config, corpus: CorpusSize, tokens: int) -> list[dict[str, Any]]:
    """Each source's share of a run's `tokens`, and how many times that goes through it."""
    sizes = [source.train_tokens for source in corpus.sources]
    weights = config.data.weights or ([] if None in sizes else [size or 0 for size in sizes])
    shares: Sequence[float | None] = mixture.shares(weights) or [None] * len(sizes)
    return [
        {
            "name": source.name,
            "train_tokens": size,
            "share": share,
            "epochs": None if share is None or not size else share * tokens / size,
        }
        for source, size, share in zip(corpus.sources, sizes, shares, strict=True)
    ]


def _adapters(config: Config) -> list[str]:
    if not config.lora.rank:
        return []
    trained, averages = state_bytes(config)
    share = trained / 4 / count_parameters(config.model)
    return [
        f"LoRA: {trained // 4:,} parameters of rank {config.lora.rank} are trained ({share:.2%}), "
        f"with {decimal(averages)} of optimizer state. The frozen weights have no gradient and no "
        "state."
    ]


def _passes(source: SourceSize, tokens: float) -> str:
    if source.train_tokens is None:
        return "epochs unknown until it is read"
    if not source.train_tokens:
        return "but it has no tokens"
    return f"{source.qualifier}{tokens / source.train_tokens:,.2f} epochs"


def _sources(config: Config, corpus: CorpusSize, tokens: int) -> list[str]:
    if not (config.data.weights or len(corpus.sources) <= SOURCES_SHOWN) or not corpus.sources[1:]:
        return []
    return [
        f"  {source.name}: {share:.1%} of the tokens, {_passes(source, share * tokens)}"
        for source, each in zip(corpus.sources, source_figures(config, corpus, tokens), strict=True)
        if (share := each["share"]) is not None
    ]


def _repetition_warnings(
    config: Config, corpus: CorpusSize, tokens: int, first_step: int
) -> list[str]:
    most = MEMORISING_EPOCHS_BY_OBJECTIVE.get(config.train.objective, MEMORISING_EPOCHS)
    if len(config.data.weights) > 1:
        each = zip(corpus.sources, source_figures(config, corpus, tokens), strict=True)
        return [
            f"Warning: in {epochs:,.2f} epochs the model will start to memorise {source.name}. "
            "Lower its weight, or add text to it."
            for source, figures in each
            if source.is_whole and (epochs := figures["epochs"] or 0) > most
        ]
    total = corpus.total
    epochs = tokens / total.train_tokens if total.train_tokens else 0
    # Whole steps go a little beyond train.epochs.
    is_as_asked = 0 < (config.train.epochs or 0) <= most and epochs < most + 1
    if epochs <= most or is_as_asked or config.train.patience or not total.is_whole:
        return []
    enough = max(1, int((config.train.steps - first_step) * most / epochs))
    return [
        f"Warning: in {epochs:,.2f} epochs the model will start to memorise this text. "
        f"Add more, or set train.steps={first_step + enough}."
    ]


def describe_memory(config: Config, layout: Layout) -> str:
    capacity = f" of {decimal(layout.capacity)}" if layout.capacity else ""
    if counted := layout.compiled_bytes:
        return f"Memory: {decimal(counted)}{capacity} a device, by the compiler's count."
    return f"Memory: about {decimal(memory_needed(config, layout))}{capacity} a device."


def _time_and_cost(numbers: dict[str, Any], price: float | None) -> list[str]:
    if (hours := numbers["hours"]) is None:
        why = "lm has peak speeds only in bfloat16, for what --hardware can name"
        return [] if price is None else [f"Cost: unknown. {why}."]
    line = f"Time: {hours:,.2f} hours, if it reaches {100 * numbers['mfu']:.3g}% of the peak (MFU)"
    line += ", which rematerialisation makes harder" * numbers["remat"]
    cost = "" if price is None else f"; ${numbers['cost']:,.2f} at ${price:,.2f} an hour"
    return [f"{line}{cost}."]


def _arrangement(config: Config, layout: Layout) -> str:
    if config.parallel.mode == "mesh":
        replicas = layout.data_parallel_size // layout.fsdp
        return f"a mesh of {replicas} x {layout.fsdp} x {layout.tensor} (replicas x fsdp x tensor)"
    is_sharded = config.parallel.shard_optimizer and len(layout.devices) > 1
    return "pmap" + ", with the optimizer's state sharded" * is_sharded


def memory_advice(config: Config, layout: Layout) -> str:
    if layout.microbatch_size > 1:
        advice = "Raise train.microbatches, or leave it unset."
    elif len(layout.devices) > 1 and config.parallel.mode == "pmap":
        advice = "Split the model with parallel.mode=mesh."
    else:
        advice = "Use more devices, a smaller model, or a shorter train.sequence_length."
    source = "the compiler's count" if layout.compiled_bytes else "this estimate"
    return f"by {source}, a step does not fit in a device's memory. {advice}"


def check_memory(config: Config, layout: Layout) -> None:
    """It is only an estimate, so whoever names the micro-batches may try."""
    if not fits(config, layout) and not config.train.microbatches:
        raise UserError(
            f"It needs {decimal(memory_needed(config, layout))}, so {memory_advice(config, layout)}"
            f" To try anyway, set train.microbatches={layout.microbatches}."
        )


def checkpoints_at_once(config: Config, step: int = 0, already_saved: int = 0) -> int:
    """The newest few, the best, and one more, since a new one is whole before an old one goes.

    It is fewer if the run will not write so many. Saves by the clock cannot be foreseen.
    """
    checkpoint, train, log = config.checkpoint, config.train, config.log
    evals = train.eval_every * checkpoint.keep_best  # Each may be the best so far.
    periods = {checkpoint.every, evals, log.sample_every, log.tasks_every * bool(log.tasks)} - {0}
    written = 1 + (step > 0 and not already_saved)  # the last step, and a branch's first
    for size in range(1, len(periods) + 1):  # The multiples of any, by inclusion and exclusion.
        for some_periods in combinations(periods, size):
            every = math.lcm(*some_periods)
            written -= (-1) ** size * (max(step, train.steps - 1) // every - step // every)
    if checkpoint.keep == "all":
        return already_saved + written
    return min(already_saved + written, checkpoint.keep + (0 < evals < train.steps) + 1)


def check_disk(config: Config, folder: Path, step: int, already_saved: int) -> None:
    count = max(1, checkpoints_at_once(config, step, already_saved) - already_saved)
    needed, folder = count * sum(state_bytes(config)), folder / "checkpoints"
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        raise UserError(
            f"Checkpoints need {needed:,} bytes in {folder}, and {free:,} are free. Make room, "
            "lower checkpoint.keep, or choose another --out."
        )
