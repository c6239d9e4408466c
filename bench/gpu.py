"""GPT-2 124M on one GPU in bfloat16: each path of the step, PyTorch, and decoding.

It needs no network. At toy size it runs on a CPU, which has only plain attention.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

from bench.contest import Contest, Lap, table, within
from bench.decoding import PROMPTS
from bench.limits import Limits
from bench.training import (
    GPT2_VOCABULARY,
    TOY_VOCABULARY,
    gpt2_job,
    our_steps,
    torch_steps,
    write_start,
)
from bench.workbench import Workbench
from lm.errors import UserError
from lm.runs.folder import RunFolder

FULL = {"train.batch_size": 64, "train.steps": 16}
TOY = {
    "model.layers": 1,
    "model.width": 32,
    "model.heads": 2,
    "model.context": 32,
    "train.batch_size": 2,
    "train.steps": 5,
    "optimizer.learning_rate": 1e-2,  # so that the loss moves far enough to tell runs apart
}
# Each differs from the default step in one way, and must give the same losses.
PATHS: dict[str, dict[str, object]] = {
    "as planned": {},
    "plain attention": {"train.attention": "plain"},
    "the loss in 2 chunks": {"train.loss_chunks": 2},
    "layers in a scan": {"train.scan": True},
    "rematerialised": {"train.remat": True},
}


def gpu(bench: Workbench, rounds: int) -> str:
    bench = replace(bench, environment={})
    device = bench.worker("ours.device").answer
    on_gpu = device["platform"] == "gpu"
    if not (on_gpu or bench.toy):
        raise UserError("JAX sees no GPU. Run `make install EXTRAS=cuda12`, or add --toy.")
    sizes = (TOY if bench.toy else FULL) | {"train.precision": "bfloat16"}
    settings = gpt2_job(bench, TOY_VOCABULARY if bench.toy else GPT2_VOCABULARY, sizes)
    run = bench.folder()

    def ours(path: dict[str, object], _round: int) -> Lap:
        is_first = not RunFolder(run).steps()  # That run is kept, to decode with.
        return our_steps(bench, settings | path, out=run if is_first else None)

    contestants: dict[str, Callable[[int], Lap]] = {
        f"lm, {name}": partial(ours, path)
        for name, path in PATHS.items()
        if on_gpu or "train.attention" not in path
    }
    notes = [f"On {device['kind']}."]
    if find_spec("torch") and (not on_gpu or bench.worker("torch_training.has_cuda").answer):
        start = write_start(bench, settings)
        contestants["PyTorch, compiled"] = lambda _: torch_steps(
            bench,
            settings,
            start,
            tuned=True,
            backend="inductor" if on_gpu else "aot_eager",
            device="cuda" if on_gpu else "cpu",
        )
    else:
        notes.append("PyTorch is not installed for this device, so it is left out.")
    contest = Contest("", contestants, within(5e-3 if bench.toy else 5e-2, "losses"))
    limits = Limits(device["peak_flops"], math.inf) if device["peak_flops"] else None
    training = contest.report(contest.run(rounds, notes), limits)

    # This is a different model, so its losses are not compared.
    lap = our_steps(bench, settings, "fast-124m")
    muon = f"fast-124m, with Muon and a z-loss: {lap.speed:,.0f} tokens a second."

    groups = [PROMPTS[:1], PROMPTS]
    tokens = 4 if bench.toy else 128
    laps = bench.worker("ours.decode", model=run, groups=groups, tokens=tokens).answer
    speeds = [[len(lap["texts"]), f"{lap['tokens'] / lap['seconds']:,.0f}"] for lap in laps]
    return "\n\n".join(
        [" ".join(notes), training, muon, table(["Decoding", "Tokens a second"], speeds)]
    )
