"""The step that a plan foresees on this CPU, beside the measured one."""

import statistics
import time

import jax
import numpy as np

from bench.contest import table
from bench.workbench import Workbench
from lm.config.schema import Config
from lm.data.estimate import CorpusSize
from lm.objectives.settings import load_config
from lm.planning import speed
from lm.planning.layout import choose_layout
from lm.runtime.tuning import tune_process
from lm.training.compilation.lowering import build_parallel
from lm.training.step import train_step

SECONDS_A_ROUND = 1.5
SHAPES = {  # a preset, its vocabulary, and changes to it
    "shakespeare": ("shakespeare", 66, {}),
    "tiny, at width 96": ("tiny", 2048, {"model.width": 96, "model.hidden": 256}),
    "tiny": ("tiny", 2048, {}),
    "small": ("small", 4096, {}),
    "small, at width 384": ("small", 8192, {"model.width": 384, "model.hidden": 1024}),
    "gpt2-124m, 2 layers": ("gpt2-124m", 50257, {"model.layers": 2, "train.batch_size": 1}),
}


def forecast(bench: Workbench, rounds: int) -> str:
    tune_process(cache=False)
    rows = []
    for name, (preset, vocabulary, changes) in SHAPES.items():
        foreseen, measured = _seconds(load_config(preset, changes), vocabulary, rounds)
        rows.append(
            [name, f"{1e3 * foreseen:.0f}", f"{1e3 * measured:.0f}", f"{foreseen / measured:.2f}"]
        )
    return table(["Step", "Foreseen, ms", "Measured, ms", "Ratio"], rows)


def _seconds(config: Config, vocabulary: int, rounds: int) -> tuple[float, float]:
    config = config.changed({"model.vocab_size": vocabulary})
    layout = choose_layout(config, jax.devices()[:1])
    pace = speed.forecast(config, layout, CorpusSize.exactly(vocabulary, {}), 1, is_attached=True)
    assert pace is not None

    parallel = build_parallel(config, layout)
    step, state = parallel.step(train_step), parallel.start()
    batch = parallel.context.objective.empty_batch(config.batch_rows)
    ids = np.random.default_rng(0).integers(vocabulary, size=batch["inputs"].shape, dtype=np.int32)
    batch |= {"inputs": ids, "targets": ids[::-1], "loss_mask": np.ones(ids.shape, bool)}
    batch = parallel.split(batch | {"example_index": np.arange(len(ids), dtype=np.int32)})
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < rounds * SECONDS_A_ROUND:  # The first one compiles.
        began = time.perf_counter()
        state, *_ = jax.block_until_ready(step(state, batch, 1))
        times.append(time.perf_counter() - began)
    return pace.step, statistics.median(times[1:])
