"""Training tokens a second in the GPT-2 layout, beside nanoGPT's model and optimizer."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from bench.contest import Contest, Lap, within
from bench.training import (
    BYTES_VOCABULARY,
    GPT2_VOCABULARY,
    gpt2_job,
    our_steps,
    torch_steps,
    write_start,
)
from bench.workbench import Workbench, peer_environments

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
    without_biases = {**sizes, "model.bias": False}  # which is nanoGPT's faster default
    settings = gpt2_job(bench, vocab_size, without_biases)
    start = write_start(bench, settings)

    def theirs(env: Mapping[str, str], backend: str | None, _round: int) -> Lap:
        return torch_steps(bench, settings, start, env=env, nanogpt=nanogpt, backend=backend)

    contestants: dict[str, Callable[[int], Lap]] = {
        "lm": lambda _: our_steps(bench, settings),
        "nanoGPT as shipped": partial(theirs, {}, None),
    }
    for way, env in peer_environments().items():
        contestants[f"nanoGPT tuned, {way}"] = partial(theirs, env, None)
        contestants[f"nanoGPT tuned and compiled, {way}"] = partial(theirs, env, "inductor")
    rounded = within(1e-2, "losses")
    return Contest(title, contestants, within(2e-3, "losses"), check_across_precisions=rounded)
