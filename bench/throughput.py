"""Training tokens a second in the GPT-2 layout, beside nanoGPT's model and optimizer."""

from collections.abc import Iterator, Mapping

from bench.contest import Contest, within
from bench.training import (
    BYTES_VOCABULARY,
    GPT2_VOCABULARY,
    gpt2_job,
    our_steps,
    torch_steps,
    write_start,
)
from bench.workbench import Workbench

SMALL = {"model.layers": 4, "model.heads": 4, "model.width": 128, "model.context": 64}


def small(bench: Workbench) -> Iterator[Contest]:
    sizes = SMALL | {"train.batch_size": 12, "train.steps": 100}
    yield _contest(
        bench, "Training 4 layers of width 128, 12 x 64 tokens a step", BYTES_VOCABULARY, sizes
    )


def large(bench: Workbench) -> Iterator[Contest]:
    sizes = {"model.context": 256, "train.batch_size": 2, "train.steps": 7}
    yield _contest(bench, "Training 124M, 2 x 256 tokens a step", GPT2_VOCABULARY, sizes)


def _contest(bench: Workbench, title: str, vocab_size: int, sizes: Mapping[str, int]) -> Contest:
    nanogpt = bench.checkout()
    settings = gpt2_job(
        bench, vocab_size, {**sizes, "model.bias": False}
    )  # nanoGPT's faster default
    job = (bench, settings, write_start(bench, settings))
    return Contest(
        title,
        {
            "lm": lambda _: our_steps(bench, settings),
            "nanoGPT as shipped": lambda _: torch_steps(*job, nanogpt=nanogpt, tuned=False),
            "nanoGPT tuned": lambda _: torch_steps(*job, nanogpt=nanogpt, tuned=True),
            "nanoGPT tuned and compiled": lambda _: torch_steps(
                *job, nanogpt=nanogpt, tuned=True, backend="inductor"
            ),
        },
        within(2e-3, "losses"),
    )
