"""What checkpoints cost at 124M: a training run's memory, each host's, and the wait for a save."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

from bench.contest import GIB
from bench.training import GPT2_VOCABULARY, TOY_VOCABULARY, gpt2_job
from bench.workbench import Workbench, loopback_address

SHARDED = {"parallel.mode": "mesh", "model.bias": True}  # An export has biases.
SMALL = {"model.layers": 4, "model.width": 256, "model.heads": 4}
ONE_HOST_ROWS = {
    "peak": "Peak GiB, with saves at steps 3 and 6 of 7",
    "resumed": "The same when it is resumed",
    "wait": "Seconds that training waits for a save",
    "copy": "Seconds to copy the state in memory",
    "all": "Seconds until that save is committed",
}
STAGES = {
    "initialise": "Drawing a new state",
    "save": "Saving it",
    "restore": "Restoring it",
    "restack": "Restoring it into a scan",
    "init-run": "--init from the run",
    "init-export": "--init from its export",
}


def checkpoints(bench: Workbench, rounds: int) -> str:
    sizes = {"model.context": 256, "train.batch_size": 2, "train.steps": 7, "model.bias": False}
    if bench.toy:
        sizes |= {"model.layers": 2, "model.width": 48, "model.context": 16}
    vocab_size = TOY_VOCABULARY if bench.toy else GPT2_VOCABULARY
    settings = gpt2_job(bench, vocab_size, sizes | {"checkpoint.every": 3})
    small_settings = settings if bench.toy else settings | SMALL
    large = [_one_host(bench, settings) for _ in range(rounds)]
    small = [_one_host(bench, small_settings) for _ in range(rounds)]
    sharded = [_two_hosts(bench, settings | SHARDED) for _ in range(rounds)]
    lines = [
        "| On one host | 124M | 16M |",
        "|---|---|---|",
        *(
            f"| {title} | {_spread(large, key)} | {_spread(small, key)} |"
            for key, title in ONE_HOST_ROWS.items()
        ),
        "",
        f"| On two hosts, each with {sharded[0]['share'] / GIB:.2f} GiB | Peak growth, in shares |",
        "|---|---|",
        *(f"| {title} | {_spread(sharded, stage)} |" for stage, title in STAGES.items()),
    ]
    return "\n".join(lines)


def _one_host(bench: Workbench, settings: dict[str, Any]) -> dict[str, float]:
    out = bench.folder()
    first = bench.worker("saving.train", overrides=settings, out=out)
    again = bench.worker("saving.train", overrides=settings | {"train.steps": 10}, out=out)
    shutil.rmtree(out)
    times: dict[str, float] = bench.worker("saving.copy", overrides=settings).answer | first.answer
    return times | {"peak": first.peak_bytes / GIB, "resumed": again.peak_bytes / GIB}


def _two_hosts(bench: Workbench, settings: dict[str, Any]) -> dict[str, float]:
    """How far memory grows in each stage, on the host where it grows more.

    Each stage has new processes, so that it cannot reuse the memory that another freed.
    """
    folder = bench.folder()
    found: dict[str, float] = {}
    for stage in STAGES:
        if stage == "init-export":
            bench.lm("export", folder / "run", folder / "export")
        job = {"stage": stage, "overrides": settings, "folder": folder}
        job |= {"coordinator": loopback_address()}
        with ThreadPoolExecutor(2) as pool:
            hosts = [pool.submit(bench.worker, "saving.host", {}, host=n, **job) for n in (0, 1)]
        answers = [host.result().answer for host in hosts]
        found[stage] = max(answer["growth"] / answer["share"] for answer in answers)
        found["share"] = answers[0]["share"]
    shutil.rmtree(folder)
    return found


def _spread(rounds: list[dict[str, float]], key: str) -> str:
    values = [each[key] for each in rounds]
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"
