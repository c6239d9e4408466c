"""What a run is about to do, and the checks that can be made before anything is compiled."""

import shutil
from pathlib import Path
from typing import Any

from lm.config import Config
from lm.data.estimate import CorpusSize
from lm.data.store import Store
from lm.devices import peak_flops
from lm.errors import UserError, some
from lm.model.parameters import count_parameters
from lm.training.layout import Layout, fits, flops_a_token
from lm.training.memory import memory_needed, state_bytes

# Repeated text is worth nearly as much as new text for about four epochs (Muennighoff et al. 2023).
MEMORISING_EPOCHS = 4
MOST_PADDING = 0.1  # of the rows that a step computes, before it is worth a warning
USUAL_MFU = 0.4  # the share of the peak that a well-tuned run reaches, for want of a measurement


def figures(config: Config, layout: Layout, mfu: float, price: float | None) -> dict[str, Any]:
    tokens = config.train.steps * config.tokens_a_step
    flops, peak = tokens * flops_a_token(config), peak_flops(layout.devices, layout.dtype)
    hours = flops / (mfu * peak) / 3600 if peak else None
    return {
        "parameters": count_parameters(config.model),
        "tokens": tokens,
        "flops": flops,
        "devices": len(layout.devices),
        "microbatches": layout.microbatches,
        "microbatch_size": layout.rows,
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
    mfu: float = USUAL_MFU,
    price: float | None = None,
) -> list[str]:
    model, train, numbers = config.model, config.train, figures(config, layout, mfu, price)
    tokens, flops = numbers["tokens"], numbers["flops"]
    epochs = tokens / corpus.train_tokens if corpus.train_tokens else None
    passes = (
        f"{corpus.qualifier}{epochs:,.2f} epochs" if epochs else "epochs unknown until it is read"
    )
    to_store = f", and about {_size(corpus.bytes_to_store)} for tokens" * (
        corpus.bytes_to_store > 0
    )
    lines = [
        f"Model: {count_parameters(model):,} parameters; {some(model.layers, 'layer')}, "
        f"width {model.width}, context {model.context}.",
        f"Plan: {some(train.steps, 'step')} of {train.batch_size} x {config.sequence_length} "
        f"tokens; {tokens:,} in all, {passes}; {flops:.2e} FLOPs.",
        f"Devices: {len(layout.devices)} x {layout.devices[0].device_kind} in {layout.dtype}, "
        f"on {some(layout.hosts, 'host')}; {_arrangement(config, layout)}.",
        f"Step: {layout.microbatches} x {layout.rows} sequences a device (micro-batches x rows)"
        + ", rematerialised" * layout.remat
        + "; layers in a scan" * layout.scan
        + f"; logits in {some(layout.loss_chunks, 'chunk')}"
        + f", padded to {layout.padded_ids:,} ids" * (layout.padded_ids != model.vocab_size)
        + ".",
        f"Attention: {layout.attention}, because {layout.attention_reason}.",
        describe_memory(config, layout),
        *_time_and_cost(numbers, price),
        f"Disk: {_size(disk_needed(config))} for checkpoints in {folder}{to_store}.",
    ]
    if train.patience:
        wait = train.patience * train.eval_every
        lines.insert(2, f"It stops early once {wait:,} steps bring no better validation loss.")
    if (warmup := config.optimizer.warmup_steps) >= train.steps:
        lines.append(
            f"Warning: the rate will only rise, since optimizer.warmup_steps is {warmup:,}. Try "
            f"{train.steps // 10}."
        )
    rows = layout.shares * layout.microbatches * layout.rows
    if rows - train.batch_size > MOST_PADDING * rows:
        lines.append(
            f"Warning: a step computes {rows:,} sequences for a batch of {train.batch_size:,}, and "
            f"the rest are padding. train.batch_size={rows} would cost no more a step."
        )
    if not fits(config, layout):
        lines.append(f"Warning: {memory_advice(config, layout)}")
    if not layout.capacity and layout.platform != "cpu":
        lines.append(
            "Warning: this device does not report its memory, so micro-batches are small. Give "
            "its size, as in train.memory_gb=24."
        )
    if epochs and epochs > MEMORISING_EPOCHS and not train.patience and corpus.is_whole:
        enough = max(1, int(train.steps * MEMORISING_EPOCHS / epochs))
        lines.append(
            f"Warning: in {epochs:,.2f} epochs the model will start to memorise this text. "
            f"Add more, or set train.steps={enough}."
        )
    return lines


def describe_memory(config: Config, layout: Layout) -> str:
    capacity = f" of {_size(layout.capacity)}" if layout.capacity else ""
    if layout.compiled_bytes:
        return (
            f"Memory: {_size(layout.compiled_bytes)}{capacity} a device, by the compiler's count."
        )
    return f"Memory: about {_size(memory_needed(config, layout))}{capacity} a device."


def _time_and_cost(numbers: dict[str, Any], price: float | None) -> list[str]:
    if (hours := numbers["hours"]) is None:
        unknown = (
            "Cost: unknown. lm has peak speeds only in bfloat16, for what --hardware can name."
        )
        return [] if price is None else [unknown]
    line = f"Time: {hours:,.2f} hours, if it reaches {100 * numbers['mfu']:.3g}% of the peak (MFU)"
    line += ", which rematerialisation makes harder" * numbers["remat"]
    return [
        line + ("." if price is None else f"; ${numbers['cost']:,.2f} at ${price:,.2f} an hour.")
    ]


def _arrangement(config: Config, layout: Layout) -> str:
    if config.parallel.mode == "mesh":
        replicas = layout.shares // layout.fsdp
        return f"a mesh of {replicas} x {layout.fsdp} x {layout.tensor} (replicas x fsdp x tensor)"
    is_sharded = config.parallel.shard_optimizer and len(layout.devices) > 1
    return "pmap" + ", with the optimizer's state sharded" * is_sharded


def _size(count: int) -> str:
    unit, name = next(u for u in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if max(count, 1e3) >= u[0])
    return f"{count / unit:,.1f} {name}"


def memory_advice(config: Config, layout: Layout) -> str:
    if layout.rows > 1:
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
            f"It needs {_size(memory_needed(config, layout))}, so {memory_advice(config, layout)} "
            f"To try anyway, set train.microbatches={layout.microbatches}."
        )


def check_validation(store: Store) -> None:
    if len(store.validation) < 2:
        raise UserError(
            f"The validation split has {some(len(store.validation), 'token')}, and needs at least "
            "2. Add text, or name a validation set with --val."
        )


def disk_needed(config: Config, already_saved: int = 0) -> int:
    """The newest few, the best, and one more: a new checkpoint is whole before an old one goes."""
    checkpoint = config.checkpoint
    has_best = checkpoint.keep_best and 0 < config.train.eval_every < config.train.steps
    count = min(config.train.steps, checkpoint.keep + has_best + 1)
    return sum(state_bytes(config)) * max(1, count - already_saved)


def check_disk(config: Config, folder: Path, already_saved: int) -> None:
    needed = disk_needed(config, already_saved)
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        raise UserError(
            f"Checkpoints need {needed:,} bytes in {folder}, and {free:,} are free. Make room, "
            "lower checkpoint.keep, or choose another --out."
        )
