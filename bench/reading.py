"""How long a step waits for its batch on a slow disk. The disk and the step are both simulated."""

import math
import os
import time
from contextlib import ExitStack
from functools import partial
from statistics import mean, median
from unittest.mock import patch

import numpy as np

from bench.workbench import Workbench
from lm.config.schema import Config
from lm.data import read_ahead
from lm.data.batches import Batches
from lm.data.datasets import Windows
from lm.data.store.tokens import Span, Tokens
from lm.objectives.causal import Causal
from lm.tokenizer.bpe import byte_tokenizer

ROWS, LENGTH, TOKENS = 512, 1024, 1 << 24
STEP_SECONDS = 0.1
STEPS, STEPS_WITHOUT_THREADS = 30, 5
CASES = [  # a read's milliseconds, and whether rows may be read side by side
    (0, True),
    (1, False),
    (1, True),
    (4, True),
]


def reading(bench: Workbench, rounds: int) -> str:
    path = bench.folder() / "train.tokens"
    np.random.default_rng(0).integers(256, size=TOKENS, dtype="<u2").tofile(path)
    windows = Windows(Tokens([Span(path, "<u2", 0, TOKENS)], 256), LENGTH, "")
    objective = Causal(Config().changed({"model.context": LENGTH}))
    batches = Batches(windows, partial(objective.make_batch, tokenizer=byte_tokenizer()), ROWS)
    laps = [[_waits(batches, *case) for case in CASES] for _ in range(rounds)]
    lines = [
        "| A read, ms | Rows are read | The first batch, ms | Each later wait, ms | Of a step |",
        "|---|---|---|---|---|",
    ]
    for (milliseconds, has_threads), *waits in zip(CASES, *laps, strict=True):
        first = median(each[0] for each in waits)
        later = median(mean(each[1:]) for each in waits)
        lines.append(
            f"| {milliseconds} | {'As lm does' if has_threads else 'One at a time'} | "
            f"{1000 * first:.0f} | {1000 * later:.2f} | {later / STEP_SECONDS:.2%} |"
        )
    return "\n".join(lines)


def _waits(batches: Batches, milliseconds: float, has_threads: bool) -> list[float]:
    pread = os.pread

    def slowly(descriptor: int, size: int, offset: int) -> bytes:
        time.sleep(milliseconds / 1000)
        return pread(descriptor, size, offset)

    steps = range(1, 1 + (STEPS if has_threads else STEPS_WITHOUT_THREADS))
    waits = []
    with ExitStack() as stack:
        if milliseconds:
            stack.enter_context(patch.object(os, "pread", slowly))
        if not has_threads:
            stack.enter_context(patch.object(read_ahead, "SECONDS_BEFORE_THREADS", math.inf))
        ahead = stack.enter_context(read_ahead.ReadAhead(map(batches.for_step, steps)))
        for _ in steps:
            start = time.perf_counter()
            next(ahead)
            waits.append(time.perf_counter() - start)
            time.sleep(STEP_SECONDS)
    return waits
