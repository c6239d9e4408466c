"""What a run is about to do, and the checks that can be made before anything is compiled."""

import shutil
from pathlib import Path

from lm.config import Config
from lm.data.estimate import CorpusSize
from lm.data.store import Store
from lm.devices import peak_flops
from lm.errors import UserError, some
from lm.model.parameters import count_parameters
from lm.training.layout import Layout, fits, flops_a_token, memory_needed, state_bytes

# Repeated text is worth nearly as much as new text for about four epochs (Muennighoff et al. 2023).
MEMORISING_EPOCHS = 4


def describe_plan(config: Config, layout: Layout, corpus: CorpusSize, folder: Path) -> list[str]:
    model, train = config.model, config.train
    tokens = train.steps * config.tokens_a_step
    flops = tokens * flops_a_token(config)
    epochs = tokens / corpus.train_tokens if corpus.train_tokens else None
    passes = (
        f"{corpus.qualifier}{epochs:,.2f} epochs" if epochs else "epochs unknown until it is read"
    )
    peak = peak_flops(layout.devices, layout.dtype)
    at_best = f"; {flops / peak / 3600:,.1f} h at these devices' peak" if peak else ""
    capacity = f" of {_size(layout.capacity)}" if layout.capacity else ""
    to_store = f", and about {_size(corpus.bytes_to_store)} for tokens" * (
        corpus.bytes_to_store > 0
    )
    lines = [
        f"Model: {count_parameters(model):,} parameters; {some(model.layers, 'layer')}, "
        f"width {model.width}, context {model.context}.",
        f"Plan: {some(train.steps, 'step')} of {train.batch_size} x {config.sequence_length} "
        f"tokens; {tokens:,} in all, {passes}; {flops:.2e} FLOPs{at_best}.",
        f"Devices: {len(layout.devices)} x {layout.devices[0].device_kind} in {layout.dtype}, "
        f"on {some(layout.hosts, 'host')}; {_arrangement(config, layout)}.",
        f"Step: {layout.microbatches} x {layout.rows} sequences a device (micro-batches x rows)"
        + ", rematerialised" * layout.remat
        + f"; logits in {some(layout.loss_chunks, 'chunk')}"
        + f", padded to {layout.padded_ids:,} ids" * (layout.padded_ids != model.vocab_size)
        + ".",
        f"Attention: {layout.attention}, because {layout.attention_reason}.",
        f"Memory: about {_size(memory_needed(config, layout))}{capacity} a device.",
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
    if not fits(config, layout):
        lines.append(f"Warning: {_memory_advice(config, layout)}")
    if epochs and epochs > MEMORISING_EPOCHS and not train.patience and corpus.is_whole:
        enough = max(1, int(train.steps * MEMORISING_EPOCHS / epochs))
        lines.append(
            f"Warning: in {epochs:,.2f} epochs the model will start to memorise this text. "
            f"Add more, or set train.steps={enough}."
        )
    return lines


def _arrangement(config: Config, layout: Layout) -> str:
    if config.parallel.mode == "mesh":
        replicas = layout.shares // layout.fsdp
        return f"a mesh of {replicas} x {layout.fsdp} x {layout.tensor} (replicas x fsdp x tensor)"
    return "pmap" + ", with the optimizer's state sharded" * config.parallel.shard_optimizer


def _size(count: int) -> str:
    unit, name = next(u for u in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if max(count, 1e3) >= u[0])
    return f"{count / unit:,.1f} {name}"


def _memory_advice(config: Config, layout: Layout) -> str:
    if layout.rows > 1:
        advice = "Raise train.microbatches, or leave it unset."
    elif len(layout.devices) > 1 and config.parallel.mode == "pmap":
        advice = "Split the model with parallel.mode=mesh."
    else:
        advice = "Use more devices, a smaller model, or a shorter train.sequence_length."
    return f"by this estimate, a step does not fit in a device's memory. {advice}"


def check_memory(config: Config, layout: Layout) -> None:
    """It is only an estimate, so whoever names the micro-batches may try."""
    if not fits(config, layout) and not config.train.microbatches:
        raise UserError(
            f"It needs {_size(memory_needed(config, layout))}, so {_memory_advice(config, layout)} "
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
