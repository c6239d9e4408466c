"""nanochat's own model and optimizer, under its schedules, on the tokens of one of lm's stores."""

import gc
import importlib
import math
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from bench.workers import serve

# The defaults of its training script.
RATES = {"unembedding_lr": 0.008, "embedding_lr": 0.3, "matrix_lr": 0.02, "scalar_lr": 0.5}
WARM_UP_STEPS, MOMENTUM_STEPS, DECAY_SHARE, FINAL_SHARE = 40, 400, 0.65, 0.05


def train(
    checkout: str,
    tokens: str,
    shape: dict[str, int],
    rows: int,
    seed: int,
    rate_factor: float,
    weight_decay: float,
    steps: int | None = None,
    seconds: float | None = None,
) -> dict[str, float]:
    """It runs for `steps`, or for `seconds` of steps. Compiling and validating are not counted."""
    sys.dont_write_bytecode = True  # The checkout is the user's.
    sys.path.insert(0, checkout)
    gpt = importlib.import_module("nanochat.gpt")
    torch.manual_seed(seed)
    model = gpt.GPT(gpt.GPTConfig(**shape, window_pattern="L"))
    model.init_weights()
    rates = {name: rate_factor * rate for name, rate in RATES.items()}
    optimizer = model.setup_optimizer(**rates, weight_decay=weight_decay)
    compiled = torch.compile(model, dynamic=False)
    arrays, length = np.load(tokens), shape["sequence_len"]

    step, started, done = 0, 0.0, 0.0
    batches = _batches(arrays["train"], rows, length, seed)
    while done < 1:
        windows = next(batches)
        compiled(windows[:, :-1].contiguous(), windows[:, 1:].contiguous()).backward()
        _follow_schedules(optimizer, step, done, weight_decay)
        optimizer.step()
        model.zero_grad(set_to_none=True)
        step += 1
        if step == 1:
            gc.disable()  # as its script does
            started = time.perf_counter()
        spent = time.perf_counter() - started
        done = spent / seconds if seconds else step / (steps or 1)
    return {"steps": step, "seconds": spent, "loss": _loss(model, arrays["validation"], length)}


def _batches(ids: np.ndarray, rows: int, length: int, seed: int) -> Iterator[Any]:
    """Each window comes once an epoch, as in lm."""
    windows = torch.from_numpy(ids).long().unfold(0, length + 1, length)
    random = np.random.default_rng(seed)
    while True:
        order = random.permutation(len(windows))
        for start in range(0, len(order) - rows + 1, rows):
            yield windows[order[start : start + rows]]


def _follow_schedules(optimizer: Any, step: int, done: float, weight_decay: float) -> None:
    plateau = min(1, (1 - done) / DECAY_SHARE)
    share = FINAL_SHARE + (1 - FINAL_SHARE) * plateau
    if step < WARM_UP_STEPS:
        share = (step + 1) / WARM_UP_STEPS
    momentum = 0.9 + 0.07 * plateau
    if step < MOMENTUM_STEPS:
        momentum = 0.85 + 0.12 * step / MOMENTUM_STEPS
    for group in optimizer.param_groups:
        group["lr"] = share * group["initial_lr"]
        if group["kind"] == "muon":
            group["momentum"] = momentum
            group["weight_decay"] = weight_decay * math.cos(math.pi * done / 2) ** 2


def _loss(model: Any, ids: np.ndarray, length: int) -> float:
    """On every token but the first, in the windows that lm uses."""
    tokens = torch.from_numpy(ids).long()
    padding = (0, -(len(ids) - 1) % length)
    inputs = torch.nn.functional.pad(tokens[:-1], padding).view(-1, length)
    targets = torch.nn.functional.pad(tokens[1:], padding, value=-1).view(-1, length)
    with torch.inference_mode():
        batches = zip(inputs.split(4), targets.split(4), strict=True)
        return sum(float(model(x, y, loss_reduction="sum")) for x, y in batches) / (len(ids) - 1)


if __name__ == "__main__":
    serve(train)
