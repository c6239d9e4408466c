"""What `lm.tune_process` gains by keeping freed memory."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from bench.contest import Contest, Lap, same_texts, within
from bench.decoding import NEW_TOKENS, PROMPTS, fetch_model
from bench.throughput import SMALL
from bench.training import BYTES_VOCABULARY, gpt2_job, our_steps
from bench.workbench import Workbench

ENVIRONMENTS = {"lm": {}, "with glibc's defaults": {"BENCH_UNTUNED": "1"}}


def allocator(bench: Workbench) -> Iterator[Contest]:
    benches = {
        name: replace(bench, environment={**bench.environment, **env})
        for name, env in ENVIRONMENTS.items()
    }
    settings = gpt2_job(
        bench, BYTES_VOCABULARY, SMALL | {"train.batch_size": 12, "train.steps": 60}
    )
    folder, _ = fetch_model()

    def train(bench: Workbench, _round: int) -> Lap:
        return our_steps(bench, settings)

    def decode(bench: Workbench, _round: int) -> Lap:
        done = bench.worker("ours.decode", model=folder, groups=[PROMPTS[:1]], tokens=NEW_TOKENS)
        [found] = done.answer
        return Lap(found["seconds"], done.peak_bytes, found["texts"], found["tokens"])

    for title, lap, check in (
        ("Training 4 layers of width 128", train, within(0, "losses")),
        ("Decoding one sequence", decode, same_texts),
    ):
        yield Contest(title, {name: partial(lap, each) for name, each in benches.items()}, check)
