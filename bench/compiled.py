"""What NVIDIA's compiler makes of the presets: memory beside our estimate, and time to compile."""

import json
import statistics

from bench.contest import table
from bench.workbench import Workbench

PLANS = [
    ("h100x8", "gpt2-124m"),
    ("h100x8", "fast-124m"),
    ("h100x8", "gpt2-1558m"),
    ("rtx4090x1", "gpt2-774m"),
]


def compiled(bench: Workbench, rounds: int) -> str:
    rows = []
    for hardware, preset in PLANS:
        command = ["train", preset, "--dry-run", "--json", "--hardware", hardware]
        estimate = json.loads(bench.lm(*command).text)["memory_bytes"]
        runs = [bench.lm(*command, "--compile") for _ in range(rounds)]
        plan = json.loads(runs[0].text)
        pieces = f"{plan['microbatches']} x {plan['microbatch_size']}" + ", remat" * plan["remat"]
        memory = [f"{count / 1e9:.1f}" for count in (estimate, plan["memory_bytes"])]
        seconds = statistics.median(run.seconds for run in runs)
        rows.append([f"{preset} on {hardware}", pieces, *memory, f"{seconds:.0f}"])
    return table(["", "Micro-batches x rows", "Estimate, GB", "Compiler, GB", "Seconds"], rows)
