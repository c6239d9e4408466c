"""What NVIDIA's compiler makes of a step: its memory, its time to compile, and its price."""

import json
import random
import statistics
import sys

from bench.contest import table
from bench.pricing import price, price_table
from bench.workbench import Workbench, as_arguments

PLANS = [
    ("h100x8", "gpt2-124m"),
    ("h100x8", "fast-124m"),
    ("h100x8", "gpt2-1558m"),
    ("rtx4090x1", "gpt2-774m"),
]
MODELLED = ("gpt2-124m", "fast-124m")
SHAPES_PER_ROUND = 8


def compiled(bench: Workbench, rounds: int) -> str:
    rows = []
    for hardware, preset in PLANS:
        command = ["train", preset, "--dry-run", "--json", "--hardware", hardware]
        estimate = json.loads(bench.lm(*command).text)["memory_bytes"]
        runs = [bench.lm(*command, "--compile") for _ in range(rounds)]
        plan = json.loads(runs[0].text)
        pieces = f"{plan['microbatches']} x {plan['microbatch_size']}"
        if plan["remat"]:
            pieces += ", remat"
        memory = [f"{count / 1e9:.1f}" for count in (estimate, plan["memory_bytes"])]
        seconds = statistics.median(run.seconds for run in runs)
        rows.append([f"{preset} on {hardware}", pieces, *memory, f"{seconds:.0f}"])
    return table(["", "Micro-batches x rows", "Estimate, GB", "Compiler, GB", "Seconds"], rows)


def modelled(bench: Workbench, rounds: int) -> str:
    """A compiler gives the same program each time, so there is only one round."""
    prices = {}
    for preset in MODELLED:
        hlo = bench.folder() / "step.hlo"
        bench.lm("train", preset, "--dry-run", "--hardware", "h100x8", "--save-hlo", hlo)
        prices[f"`{preset}`"] = price(hlo.read_text(encoding="utf-8"))
    return price_table(prices)


def estimate(bench: Workbench, rounds: int) -> str:
    """The shapes are drawn at random, so that nobody chose them to suit the estimate."""
    rows = []
    for seed in range(rounds * SHAPES_PER_ROUND):
        shape = random_shape(seed)
        command = ["train", *shape, "--dry-run", "--json"]
        counted = json.loads(bench.lm(*command, "--compile").text)
        pieces = {"train.microbatches": counted["microbatches"], "train.remat": counted["remat"]}
        estimated = json.loads(bench.lm(*command, *as_arguments(pieces)).text)
        ratio = estimated["memory_bytes"] / counted["memory_bytes"]
        rows.append([" ".join(shape), f"{counted['memory_bytes'] / 1e9:.1f}", f"{ratio:.2f}"])
        print(*rows[-1], file=sys.stderr)
    return table(["", "Compiler, GB", "Estimate over that"], rows)


def random_shape(seed: int) -> list[str]:
    """Arguments for `lm train`. A value that is listed twice is twice as likely to be picked."""
    pick = random.Random(seed).choice
    cards = pick([1, 2, 4, 8])
    width = pick([512, 1024, 1536, 2048])
    context = pick([512, 2048])
    layouts: list[dict[str, object]] = [
        {"parallel.shard_optimizer": False},
        {"parallel.shard_optimizer": True},
        {"parallel.mode": "mesh"},
        {"parallel.mode": "mesh", "parallel.tensor": min(2, cards)},
    ]
    microbatches = pick([1, 1, 4])
    settings = pick(layouts) | {
        "model.layers": pick([2, 3, 5, 8]),
        "model.width": width,
        "model.heads": width // pick([64, 128]),
        "model.hidden": width * pick([3, 4]),
        "model.context": context,
        "data.tokenizer": pick(["gpt2", "bpe:8192"]),
        "train.batch_size": cards * microbatches * pick([4096, 16_384, 32_768]) // context,
        "train.microbatches": microbatches,
        "train.remat": pick([False, False, True]),
        "train.scan": pick([False, False, True]),
        "train.attention": pick(["auto", "auto", "auto", "plain"]),
    }
    preset = pick(["gpt2-124m", "fast-124m"])
    return [preset, *as_arguments(settings), "--hardware", f"h100x{cards}"]
