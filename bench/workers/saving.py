"""Saving and restoring, measured from inside the process. Memory is Linux's resident set."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any

import lm
from bench.workers import serve


def train(overrides: dict[str, Any], out: str) -> dict[str, float]:
    """The mean seconds of the saves in mid-run."""
    from lm.runs.checkpoints.save import Save
    from lm.training.control.trainer import Trainer

    saves = _timed(Trainer, "save")
    commits = _timed(Save, "finish")
    lm.train("gpt2-124m", overrides=overrides, out=out, devices=1)
    return {
        "wait": mean(end - start for start, end in saves[:-1]),
        "all": mean(end - start for (start, _), (_, end) in zip(saves[:-1], commits, strict=False)),
    }


def copy(overrides: dict[str, Any]) -> dict[str, float]:
    import jax
    import numpy as np

    state = _parallel(overrides, jax.devices()[:1]).start()
    started = time.perf_counter()
    copies = [np.array(array) for array in jax.tree.leaves(state)]
    return {"copy": time.perf_counter() - started, "arrays": len(copies)}


def host(
    stage: str, overrides: dict[str, Any], folder: str, coordinator: str, host: int
) -> dict[str, int]:
    """How many bytes this host's peak grows by in a stage, and how many its share of state has."""
    import jax
    import orbax.checkpoint  # noqa: F401 (its import is no part of a stage)

    from lm.exchange.models import find_model
    from lm.runs.folder import WHOLE_STATE, RunFolder
    from lm.runtime import hosts
    from lm.tokenizer.build import named_tokenizer
    from lm.training.control.saver import Saver

    hosts.connect(coordinator, 2, host, heartbeat_seconds=60)
    scan = {"train.scan": stage == "restack"}
    parallel = _parallel(overrides | scan, hosts.all_devices(jax.local_devices()))
    run = RunFolder(Path(folder, "run"))
    placement = parallel.placement
    if stage == "save":
        if hosts.is_first():
            run.create(parallel.config, named_tokenizer(overrides["data.tokenizer"]), {})
        state = parallel.start()
    elif stage.startswith("init-"):
        origin = find_model(Path(folder, stage.removeprefix("init-")))

    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = _memory("VmRSS")
    if stage == "initialise":
        state = parallel.start()
    elif stage == "save":
        with Saver(run, parallel.config.checkpoint, None, lambda: None) as saver:
            saver.save(1, parallel.groups_of(state))
    elif stage.startswith("init-"):
        state = parallel.state_of({"parameters": origin.read(placement)[1]})
    else:
        state = parallel.state_of(run.load_newest(WHOLE_STATE, placement)[1])
    share = sum(s.data.nbytes for x in jax.tree.leaves(state) for s in x.addressable_shards)
    return {"growth": _memory("VmHWM") - before, "share": share}


def _parallel(overrides: dict[str, Any], devices: list[Any]) -> Any:
    from lm.objectives.settings import load_config
    from lm.planning.layout import choose_layout
    from lm.training.compilation.lowering import build_parallel

    config = load_config("gpt2-124m", overrides)
    return build_parallel(config, choose_layout(config, devices))


def _timed(owner: type, name: str) -> list[tuple[float, float]]:
    """Wraps a method, and returns the list that will hold each call's start and end."""
    method: Callable[..., None] = getattr(owner, name)
    spans = []

    def timing(*arguments: Any) -> None:
        started = time.perf_counter()
        method(*arguments)
        spans.append((started, time.perf_counter()))

    setattr(owner, name, timing)
    return spans


def _memory(key: str) -> int:
    """In bytes, whereas Linux gives it in KiB."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(key))


if __name__ == "__main__":
    lm.tune_process()
    serve(train, copy, host)
