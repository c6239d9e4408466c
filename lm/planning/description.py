"""What a run is about to do, and the checks that can be made before anything is compiled."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from lm.config.schema import Config
from lm.data import mixture
from lm.data.estimate import CorpusSize, SourceSize
from lm.data.store.manifest import SOURCES_SHOWN
from lm.errors import Caution, UserError, some
from lm.model.parameters import count_parameters
from lm.objectives import objective_of
from lm.planning.disk import checkpoints_at_once
from lm.planning.expectations import expectation
from lm.planning.flops import flops_per_token
from lm.planning.layout import Layout, fits
from lm.planning.memory import checkpoint_bytes, memory_needed, state_bytes
from lm.planning.speed import USUAL_MFU, Duration, Pace
from lm.runtime import progress
from lm.runtime.devices import peak_flops
from lm.runtime.hardware import BY_KIND
from lm.runtime.machine import host_memory_bytes

MAX_PADDING = 0.1  # of the rows that a step computes, before it is worth a warning


def figures(
    config: Config,
    layout: Layout,
    mfu: float,
    price: float | None,
    first_step: int = 0,
    pace: Pace | None = None,
) -> dict[str, Any]:
    tokens = (config.train.steps - first_step) * config.tokens_per_step
    flops, peak = tokens * flops_per_token(config), peak_flops(layout.devices, layout.dtype)
    hours = flops / (mfu * peak) / 3600 if peak else None
    rest = 0.0
    if duration := _whole_duration(config, layout, pace, first_step):
        rest = duration.in_the_rest / 3600
        hours = duration.in_steps / 3600 + rest
    return {
        "layers": config.model.layers,
        "width": config.model.width,
        "parameters": count_parameters(config.model),
        "trained_parameters": state_bytes(config)[0] // 4,
        "tokens": tokens,
        "batch_tokens": config.tokens_per_step,
        "flops": flops,
        "devices": len(layout.devices),
        "microbatches": layout.microbatches,
        "microbatch_size": layout.microbatch_size,
        "remat": layout.remat,
        "scan": layout.scan,
        "precision": str(layout.dtype),
        "attention": layout.attention,
        "memory_bytes": layout.compiled_bytes or memory_needed(config, layout),
        "memory_source": "compiler" if layout.compiled_bytes else "estimate",
        "save_memory_bytes": _bytes_to_save(config, layout),
        "fits": fits(config, layout),
        "mfu": mfu,
        "hours": hours,
        "overhead_hours": rest,
        "cost": None if hours is None or price is None else hours * price,
    }


def _whole_duration(
    config: Config, layout: Layout, pace: Pace | None, first_step: int
) -> Duration | None:
    """Where the peak is known, a plan counts only its steps, unless it must end on time."""
    if pace is None or (peak_flops(layout.devices, layout.dtype) and not config.dial.seconds):
        return None
    return pace.duration(config, first_step)


def describe_plan(
    config: Config,
    layout: Layout,
    corpus: CorpusSize,
    folder: Path,
    first_step: int = 0,  # A branch's plan leaves out its parent's steps.
    mfu: float = USUAL_MFU,
    price: float | None = None,
    pace: Pace | None = None,
) -> list[str]:
    model, train, steps = config.model, config.train, config.train.steps - first_step
    numbers = figures(config, layout, mfu, price, first_step, pace)
    tokens, flops = numbers["tokens"], numbers["flops"]
    passes = _passes(corpus.total, tokens)
    if len(config.data.all_weights) > 1:
        passes = f"from {len(corpus.sources)} sources"
    unit = "tokens on each side" if layout.geometry.sides > 1 else "tokens"
    lines = [
        f"Model: {count_parameters(model):,} parameters; {model.depth}, "
        f"width {model.width}, context {model.context}.",
        *_adapters(config),
        f"Plan: {some(steps, 'step')} of {config.batch_rows} x {config.sequence_length} "
        f"{unit}; {tokens:,} in all, {passes}; {flops:.2e} FLOPs.",
        *_sources(config, corpus, tokens),
        f"Devices: {len(layout.devices)} x {layout.devices[0].device_kind} in {layout.dtype}, "
        f"on {some(layout.hosts, 'host')}; {_arrangement(config, layout)}.",
        _step(config, layout),
        _precision(layout),
        _attention(layout),
        describe_memory(config, layout),
        *_save_memory(config, layout),
        *_time_and_cost(numbers, layout, price, _whole_duration(config, layout, pace, first_step)),
    ]
    if train.patience:
        wait = train.patience * train.eval_every
        lines.append(f"It stops early once {wait:,} steps bring no better validation loss.")
    lines.append(_disk(config, corpus, folder, first_step))
    lines += expectation(config, corpus)
    warnings = _step_warnings(config, layout)
    warnings += _repetition_warnings(config, corpus, tokens, first_step)
    return [*lines, *map(Caution, warnings)]


def _step(config: Config, layout: Layout) -> str:
    line = f"Step: {layout.microbatches} x {layout.microbatch_size} sequences a device"
    line += " (micro-batches x rows)"
    if layout.remat:
        line += ", rematerialised"
    if layout.scan:
        line += "; layers in a scan"
    if layout.geometry.classes is None:
        line += f"; logits in {some(layout.loss_chunks, 'chunk')}"
        if layout.padded_ids != config.model.vocab_size:
            line += f", padded to {layout.padded_ids:,} ids"
    return f"{line}."


def _precision(layout: Layout) -> str:
    what = (
        f"{layout.dtype} matmuls, and the rest in float32"
        if layout.rounds_operands
        else layout.dtype
    )
    return f"Precision: {what}, because {layout.precision_reason}."


def _attention(layout: Layout) -> str:
    line = f"Attention: {layout.attention}, because {layout.attention_reason}"
    if layout.geometry.mask == "documents" and layout.attention == "plain":
        line += "; its mask keeps documents apart"
    return f"{line}."


def _disk(config: Config, corpus: CorpusSize, folder: Path, first_step: int) -> str:
    kept = checkpoints_at_once(config, first_step)
    size = decimal(kept * checkpoint_bytes(config))
    line = f"Disk: {size} for {some(kept, 'checkpoint')} in {folder}"
    if corpus.bytes_to_store:
        line += f", and about {decimal(corpus.bytes_to_store)} for tokens"
    return f"{line}."


def _step_warnings(config: Config, layout: Layout) -> list[str]:
    train, warnings = config.train, []
    if (warmup := config.optimizer.warmup_steps) >= train.steps:
        warnings.append(
            f"the rate will only rise, since optimizer.warmup_steps is {warmup:,}. Try "
            f"{train.steps // 10}."
        )
    rows = layout.data_parallel_size * layout.microbatches * layout.microbatch_size
    if rows - config.batch_rows > MAX_PADDING * rows:
        size = rows * (train.row_examples or 1)
        warnings.append(
            f"a step computes {rows:,} sequences for a batch of {config.batch_rows:,}, and the "
            f"rest are padding. train.batch_size={size} would cost no more a step."
        )
    if not fits(config, layout):
        warnings.append(memory_advice(config, layout))
    chip = BY_KIND.get(layout.devices[0].device_kind)
    if chip and chip.precision == "float32" and layout.dtype != "float32":
        warnings.append(
            f"a {chip.kind} has no bfloat16 arithmetic, so expect no gain in speed from it. Leave "
            "train.precision at auto."
        )
    if not layout.capacity and layout.platform != "cpu":
        warnings.append(
            "this device does not report its memory, so micro-batches are small. Give its size, "
            "as in train.memory_gb=24."
        )
    return warnings


def source_figures(config: Config, corpus: CorpusSize, tokens: int) -> list[dict[str, Any]]:
    """Each source's share of a run's `tokens`, and how many times that goes through it."""
    sizes = [source.train_tokens for source in corpus.sources]
    weights = config.data.all_weights or ([] if None in sizes else [size or 0 for size in sizes])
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
    count = len(corpus.sources)
    if count < 2 or (count > SOURCES_SHOWN and not config.data.all_weights):
        return []
    return [
        f"  {source.name}: {share:.1%} of the tokens, {_passes(source, share * tokens)}"
        for source, each in zip(corpus.sources, source_figures(config, corpus, tokens), strict=True)
        if (share := each["share"]) is not None
    ]


def _repetition_warnings(
    config: Config, corpus: CorpusSize, tokens: int, first_step: int
) -> list[str]:
    most = objective_of(config).memorising_epochs
    if len(config.data.all_weights) > 1:
        each = zip(corpus.sources, source_figures(config, corpus, tokens), strict=True)
        return [
            f"in {epochs:,.2f} epochs the model will start to memorise {source.name}. "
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
    advice = f"set train.steps={first_step + enough}"
    if config.dial.seconds and not first_step:
        advice = "give the run less time"
    problem = f"in {epochs:,.2f} epochs the model will start to memorise this text."
    return [f"{problem} Add more, or {advice}."]


def describe_memory(config: Config, layout: Layout) -> str:
    capacity = f" of {decimal(layout.capacity)}" if layout.capacity else ""
    if counted := layout.compiled_bytes:
        return f"Memory: {decimal(counted)}{capacity} a device, by the compiler's count."
    return f"Memory: about {decimal(memory_needed(config, layout))}{capacity} a device."


def _bytes_to_save(config: Config, layout: Layout) -> int:
    """Of a host's own memory. On a CPU, the share that a step leaves free covers a save."""
    return 0 if layout.platform == "cpu" else checkpoint_bytes(config) // layout.hosts


def _save_memory(config: Config, layout: Layout) -> list[str]:
    needed = _bytes_to_save(config, layout)
    return [f"Saving: about {decimal(needed)} of each host's own memory."] if needed else []


def _time_and_cost(
    numbers: dict[str, Any], layout: Layout, price: float | None, whole: Duration | None
) -> list[str]:
    if (hours := numbers["hours"]) is None:
        why = "lm knows peak speeds only for what --hardware can name, under train.precision=auto"
        return [] if price is None else [f"Cost: unknown. {why}."]
    cost = "" if price is None else f"; ${numbers['cost']:,.2f} at ${price:,.2f} an hour"
    if whole:
        total, rest = progress.duration(3600 * hours), progress.duration(whole.in_the_rest)
        return [
            f"Time: about {total}, {whole.basis}{cost}. Of that, preparing, compiling, validating "
            f"and saving take {rest}."
        ]
    peak = "peak" if layout.dtype == "bfloat16" else f"{layout.dtype} peak"
    time = f"{hours:,.2f} hours" if hours >= 0.2 else progress.duration(max(1, 3600 * hours))
    line = f"Time: {time}, if it reaches {100 * numbers['mfu']:.3g}% of the {peak} (MFU)"
    if numbers["remat"]:
        line += ", which rematerialisation makes harder"
    return [f"{line}{cost}. That leaves out preparing, compiling, validating and saving."]


def _arrangement(config: Config, layout: Layout) -> str:
    if config.parallel.mode == "mesh":
        replicas = layout.data_parallel_size // layout.fsdp
        return f"a mesh of {replicas} x {layout.fsdp} x {layout.tensor} (replicas x fsdp x tensor)"
    is_sharded = config.parallel.shard_optimizer and len(layout.devices) > 1
    return "pmap, with the optimizer's state sharded" if is_sharded else "pmap"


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


def check_host_memory(config: Config, layout: Layout) -> None:
    """Else the system would kill the run at its first save."""
    needed, total = _bytes_to_save(config, layout), host_memory_bytes()
    if total and needed > total:
        raise UserError(
            f"A save copies {decimal(needed)} from the devices into this host's own memory, and it "
            f"has {decimal(total)}. Use a host with more memory, more hosts, or a smaller model."
        )
