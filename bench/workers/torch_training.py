"""Training and scoring in PyTorch, with nanoGPT's model or a plain GPT-2."""

import importlib
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.workers import serve
from bench.workers.torch_gpt2 import GPT2
from bench.workers.torch_precision import autocast


def _nanogpt(checkout: str, **shape: Any) -> Any:
    sys.dont_write_bytecode = True  # The checkout is the user's.
    sys.path.insert(0, checkout)
    module = importlib.import_module("model")
    return module.GPT(module.GPTConfig(**shape))


def train(
    settings: dict[str, Any],
    start: str,
    fused: bool,
    nanogpt: str | None = None,
    backend: str | None = None,
    device: str = "cpu",
) -> dict[str, Any]:
    """The step of nanoGPT's train.py: AdamW with clipping. It ends with a checkpoint, as we do."""
    sizes = [settings[f"model.{k}"] for k in ("layers", "width", "heads", "context", "vocab_size")]
    if nanogpt:
        names = ("n_layer", "n_embd", "n_head", "block_size", "vocab_size")
        model = _nanogpt(
            nanogpt, bias=settings["model.bias"], **dict(zip(names, sizes, strict=True))
        )
    else:
        model = GPT2(*sizes)
    arrays = np.load(start)
    decayed: list[Any] = []
    others: list[Any] = []
    for name, parameter in model.to(device).named_parameters():
        parameter.data.copy_(torch.from_numpy(arrays[name]))
        if ".h." in name and parameter.ndim == 2:  # As in lm, only the blocks' matrices decay.
            decayed.append(parameter)
        else:
            others.append(parameter)
    optimizer = torch.optim.AdamW(
        [{"params": decayed}, {"params": others, "weight_decay": 0}],
        lr=settings["optimizer.learning_rate"],
        betas=(settings["optimizer.beta1"], settings["optimizer.beta2"]),
        weight_decay=settings["optimizer.weight_decay"],
        fused=fused or None,
    )
    forward = torch.compile(model, backend=backend) if backend else model
    batches = [torch.from_numpy(arrays[name]).long().to(device) for name in ("inputs", "targets")]
    seconds: list[float] = []
    losses: list[Any] = []
    for inputs, targets in zip(*batches, strict=True):
        started = time.perf_counter()
        is_narrow = settings["train.precision"] == "bfloat16"
        with torch.autocast(device, torch.bfloat16) if is_narrow else autocast():
            loss = forward(inputs, targets)[1]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings["optimizer.clip_norm"])
        optimizer.step()
        optimizer.zero_grad()
        if losses:
            losses[-1] = losses[-1].item()  # As in lm, a GPU has the next step queued meanwhile.
        losses.append(loss.detach())
        seconds.append(time.perf_counter() - started)
    torch.save([model.state_dict(), optimizer.state_dict()], Path(start).with_name("end.pt"))
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else None
    return {"seconds": seconds, "losses": list(map(float, losses)), "peak_bytes": peak}


def whole_loss(nanogpt: str, checkpoint: str, tokens: str) -> float:
    """A nanoGPT checkpoint's loss on every token but the first, in the windows that lm uses."""
    saved = torch.load(checkpoint)
    model = _nanogpt(nanogpt, **saved["model_args"]).eval()
    model.load_state_dict(saved["model"])
    ids = torch.from_numpy(np.fromfile(tokens, np.uint16)).long()
    context = model.config.block_size
    padding = (0, -(len(ids) - 1) % context)
    inputs = torch.nn.functional.pad(ids[:-1], padding).view(-1, context)
    targets = torch.nn.functional.pad(ids[1:], padding, value=-1).view(-1, context)
    with torch.inference_mode():
        batches = zip(inputs.split(32), targets.split(32), strict=True)
        return float(sum(model(x, y)[1] * (y >= 0).sum() for x, y in batches) / (len(ids) - 1))


def has_cuda() -> bool:
    return bool(torch.cuda.is_available())


if __name__ == "__main__":
    serve(train, whole_loss, has_cuda)
