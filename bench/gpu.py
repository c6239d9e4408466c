"""`lm check`, and then GPT-2 124M on one GPU: each path of the step, PyTorch, and decoding.

It needs no network. At toy size it runs on a CPU, and times only the last of the paths.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec

from bench.contest import Contest, Lap, table, within
from bench.decoding import PROMPTS
from bench.limits import Limits
from bench.training import (
    BYTES_VOCABULARY,
    GPT2_VOCABULARY,
    TOY_VOCABULARY,
    gpt2_job,
    our_steps,
    torch_steps,
    write_start,
)
from bench.workbench import TUNED_ALLOCATOR, Workbench
from lm.errors import UserError
from lm.runs.folder import RunFolder

FULL = {"train.batch_size": 64, "train.steps": 16}
TOY = {
    "model.layers": 1,
    "model.width": 32,
    "model.heads": 4,
    "model.context": 64,
    "train.steps": 5,
    "optimizer.learning_rate": 1e-2,  # so that the loss moves far enough to tell runs apart
}
# A preset, and what differs from its step as planned.
PATHS: dict[str, tuple[str, dict[str, object]]] = {
    "As planned": ("gpt2-124m", {}),
    "Plain attention": ("gpt2-124m", {"train.attention": "plain"}),
    "The loss in 2 chunks": ("gpt2-124m", {"train.loss_chunks": 2}),
    "Layers in a scan": ("gpt2-124m", {"train.scan": True}),
    "Rematerialised": ("gpt2-124m", {"train.remat": True}),
    "fast-124m, with Muon": ("fast-124m", {}),
}


def gpu(bench: Workbench, rounds: int) -> str:
    bench = replace(bench, environment={})
    device = bench.worker("ours.device").answer
    on_gpu = device["platform"] == "gpu"
    if not (on_gpu or bench.toy):
        raise UserError("JAX sees no GPU. Run `make install EXTRAS=cuda12`, or add --toy.")
    small = TOY | {"model.vocab_size": BYTES_VOCABULARY} if bench.toy else {}
    checked = bench.worker("ours.check", settings=small).answer
    print(checked, file=sys.stderr)  # The rest takes minutes more.
    paths = [
        [name, *bench.worker("ours.time_step", preset=preset, settings=small | changes).answer]
        for name, (preset, changes) in PATHS.items()
        if not bench.toy or preset == "fast-124m"
    ]

    sizes = TOY | {"train.batch_size": 2} if bench.toy else FULL
    vocabulary = TOY_VOCABULARY if bench.toy else GPT2_VOCABULARY
    settings = gpt2_job(bench, vocabulary, sizes | {"train.precision": "bfloat16"})
    run = bench.folder()

    def ours(_round: int) -> Lap:
        is_first = not RunFolder(run).steps()  # That run is kept, to decode with.
        return our_steps(bench, settings, out=run if is_first else None)

    contestants: dict[str, Callable[[int], Lap]] = {"lm": ours}
    notes = [f"On {device['kind']}."]
    if find_spec("torch") and (not on_gpu or bench.worker("torch_training.has_cuda").answer):
        start = write_start(bench, settings)
        contestants["PyTorch, compiled"] = lambda _: torch_steps(
            bench,
            settings,
            start,
            env=TUNED_ALLOCATOR,
            backend="inductor" if on_gpu else "aot_eager",
            device="cuda" if on_gpu else "cpu",
        )
    else:
        notes.append("PyTorch is not installed for this device, so it is left out.")
    contest = Contest("", contestants, within(5e-3 if bench.toy else 5e-2, "losses"))
    limits = (
        Limits(device["peak_flops"], math.inf, device["peak_flops"])
        if device["peak_flops"]
        else None
    )
    training = contest.report(contest.run(rounds, notes), limits)

    groups = [PROMPTS[:1], PROMPTS]
    tokens = 4 if bench.toy else 128
    laps = bench.worker("ours.decode", model=run, groups=groups, tokens=tokens).answer
    speeds = [[len(lap["texts"]), f"{lap['tokens'] / lap['seconds']:,.0f}"] for lap in laps]
    parts = [
        f"```\n{checked}\n```",
        table(["The step", "Tokens a second", "MFU", "Peak GiB"], paths),
        " ".join(notes),
        training,
        table(["Decoding", "Tokens a second"], speeds),
    ]
    return "\n\n".join(parts)
