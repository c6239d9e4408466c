"""Timing training steps: ours through `lm.train`, and PyTorch's on the same weights and batches."""

import shutil
import statistics
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np

from bench.contest import Lap
from bench.workbench import Workbench
from lm.config.schema import Config
from lm.data.batches import Batches
from lm.data.datasets import windows_of
from lm.data.prepare import prepare_corpus
from lm.exchange.hf.families.gpt2 import Gpt2
from lm.model.parameters import initial_parameters
from lm.objectives.causal import Causal
from lm.objectives.settings import load_config
from lm.planning.flops import flops_per_token
from lm.runs.folder import RunFolder
from lm.runs.metrics import read_metrics
from lm.tokenizer.bpe import with_end_of_text
from lm.tokenizer.bytelevel import GPT2_PATTERN

GPT2_VOCABULARY = 50_257
BYTES_VOCABULARY = 257  # each byte, and end-of-text
TOY_VOCABULARY = 300
WARM_UP_STEPS = 3
COMPARED_STEPS = 5  # Later, rounding and nanoGPT's exact GELU have had time to grow.


def gpt2_job(bench: Workbench, vocab_size: int, changes: Mapping[str, object]) -> dict[str, Any]:
    """Settings for `gpt2-124m` at a constant rate, on Python's own text, so with no network."""
    folder = bench.folder()
    # Only the vocabulary's size matters, so its tokens are the first strings of one or two bytes.
    spellings = (bytes(token) for size in (1, 2) for token in product(range(256), repeat=size))
    with_end_of_text("bpe", GPT2_PATTERN, list(islice(spellings, vocab_size - 1))).save(folder)
    data = {"data.sources": "builtin:python", "data.tokenizer": str(folder)}
    prepare_corpus(load_config("gpt2-124m", data).data, folder / "store")
    return data | {
        "data.sources": str(folder / "store"),
        "data.max_tokens": None,
        "model.vocab_size": vocab_size,
        "train.eval_every": 0,
        "train.final_eval_tokens": 1,
        "optimizer.learning_rate": 1e-4,
        "optimizer.warmup_steps": 0,
        "optimizer.final_fraction": 1,
        **changes,
    }


def our_steps(
    bench: Workbench,
    settings: Mapping[str, Any],
    preset: str = "gpt2-124m",
    out: Path | None = None,
) -> Lap:
    """A median step, from the run's own log. Without `out`, the run is removed."""
    run = RunFolder(out or bench.folder())
    done = bench.worker("ours.train", preset=preset, overrides=settings, out=run.path)
    config = run.config()
    rows = list(read_metrics(run.metrics))
    start = run.record().starts[-1]
    pieces = start["microbatches"]
    if out is None:
        shutil.rmtree(run.path)
    seconds = [config.tokens_per_step / row["tokens_per_second"] for row in rows]
    lap = _lap(config, seconds, [row["loss"] for row in rows], done.answer or done.peak_bytes)
    lap = replace(lap, in_bfloat16=start["precision"] == "bfloat16")
    return replace(lap, note=f", in {pieces} micro-batches") if pieces > 1 else lap


def write_start(bench: Workbench, settings: Mapping[str, Any]) -> Path:
    """The weights and batches that our run will have, with the tensor names of GPT-2."""
    config = load_config("gpt2-124m", settings)
    path = bench.folder() / "start.npz"
    train = config.train
    ours = initial_parameters(config.model, train.seed)
    store = prepare_corpus(config.data)
    make_batch = partial(Causal(config).make_batch, tokenizer=store.tokenizer)
    windows, _ = windows_of(store, config.sequence_length)
    batches = Batches(windows, make_batch, train.batch_size, train.seed)
    steps = [batches.for_step(step) for step in range(1, train.steps + 1)]
    arrays: dict[str, Any] = {
        "inputs": [batch["inputs"] for batch in steps],
        "targets": [batch["targets"] for batch in steps],
    }
    family = Gpt2()
    for name, parts in family.tensor_names(config.model).items():
        if parts and parts[0] in ours:
            joined = np.concatenate([ours[part] for part in parts], axis=-1)
            arrays[family.prefix + name] = joined.T if parts[0].endswith(".kernel") else joined
    np.savez(path, **arrays)
    return path


def torch_steps(
    bench: Workbench,
    settings: Mapping[str, Any],
    start: Path,
    *,
    env: Mapping[str, str],
    **options: object,
) -> Lap:
    """With an `env`, which tunes its allocator, it also gets fused AdamW."""
    config = load_config("gpt2-124m", settings)
    done = bench.worker(
        "torch_training.train",
        env=env,
        settings=config.flat(),
        start=start,
        fused=bool(env),
        **options,
    )
    found = done.answer
    lap = _lap(config, found["seconds"], found["losses"], found["peak_bytes"] or done.peak_bytes)
    return replace(lap, in_bfloat16="BENCH_AUTOCAST" in env)


def _lap(config: Config, seconds: list[float], losses: list[float], peak_bytes: int) -> Lap:
    # The last step is left out too: we log it with no next one running, so its time is short.
    step = statistics.median(seconds[WARM_UP_STEPS:-1])
    tokens = config.tokens_per_step
    return Lap(step, peak_bytes, losses[:COMPARED_STEPS], tokens, tokens * flops_per_token(config))
