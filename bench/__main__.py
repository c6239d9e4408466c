"""`python -m bench`: our speed beside the peers'. docs/performance.md explains each part."""

import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import jax
import typer

from bench import (
    allocator,
    checkpoints,
    compiled,
    core,
    decoding,
    encoders,
    forecast,
    gpu,
    growth,
    layers,
    learning,
    long_prompt,
    optimizers,
    precision,
    quantization,
    reading,
    recipe,
    serving,
    serving_harness,
    serving_load,
    shakespeare,
    throughput,
    translation,
    tuning,
    zeroshot,
)
from bench.contest import Contest, Disagreement
from bench.limits import measure_limits
from bench.llama_cpp import llama_cpp_program
from bench.workbench import Workbench
from lm.cli.process import run
from lm.errors import UserError, log, suggest

CONTESTS: dict[str, Callable[[Workbench], Iterator[Contest]]] = {
    "shakespeare": shakespeare.race,
    "train-small": throughput.small,
    "train-124m": throughput.large,
    "train-preset": precision.speed,
    "log-layers": layers.speed,
    "decoding": decoding.decoding,
    "first-token": decoding.first_token,
    **{name: partial(zeroshot.contest, name) for name in zeroshot.JOBS},
    "core": core.core,
    "tuning": tuning.speed,
    "masked": encoders.masked,
    "sst2": encoders.sst2,
    "allocator": allocator.allocator,
}
STUDIES: dict[str, Callable[[Workbench, int], str]] = {
    "shakespeare-long": shakespeare.long_run,
    "forecast": forecast.forecast,
    "growth": growth.growth,
    "long-prompt": long_prompt.long_prompt,
    "checkpoints": checkpoints.checkpoints,
    "reading": reading.reading,
    "recipe": recipe.recipe,
    "nanochat-tokens": learning.by_tokens,
    "nanochat-minutes": learning.by_minutes,
    "minutes": learning.dial,
    "optimizers": optimizers.optimizers,
    "precision": precision.precision,
    "quantization": quantization.quantization,
    "int8": quantization.int8,
    "e2e": tuning.e2e,
    "dolly": tuning.dolly,
    "translation": translation.race,
    "translation-long": translation.long_run,
    "mrpc": encoders.mrpc,
    "serve": serving.speed,
    "serve-texts": serving.texts,
    "serve-load": serving_load.load,
    "serve-schemas": serving.schemas,
    "serve-harness": serving_harness.scores,
    "compiled": compiled.compiled,
    "modelled": compiled.modelled,
    "estimate": compiled.estimate,
    "gpu": gpu.gpu,
}
PARTS = [*CONTESTS, *STUDIES]
ON_REQUEST = ("compiled", "modelled", "estimate", "gpu")  # They need a GPU or its compiler.
NEEDS_NANOGPT = {"shakespeare", "train-small", "train-124m"}
NEEDS_NANOCHAT = {"core", "nanochat-tokens", "nanochat-minutes"}
NEEDS_LLAMA_CPP = {
    "decoding": "llama-bench",
    "quantization": "llama-perplexity",
    "serve": "llama-server",
}
NEEDS_DATA = {
    **dict.fromkeys(["shakespeare", "shakespeare-long", "growth", "precision"], shakespeare.CORPUS),
    **dict.fromkeys(zeroshot.JOBS, "benchmarks"),
    **dict.fromkeys(["recipe", "optimizers", "train-preset"], recipe.CORPUS),
    **dict.fromkeys(["quantization", "int8", "long-prompt"], quantization.CORPUS),
    **dict.fromkeys(["nanochat-tokens", "nanochat-minutes", "minutes"], recipe.CORPUS),
    "core": "core",
    "serve-harness": "benchmarks",
    "masked": shakespeare.CORPUS,
    "sst2": encoders.SST2,
    "mrpc": encoders.MRPC,
    "tuning": tuning.E2E,
    "e2e": tuning.E2E,
    "dolly": tuning.DOLLY,
    **dict.fromkeys(["translation", "translation-long"], translation.MULTI30K),
}


def main(
    parts: Annotated[
        list[str] | None,
        typer.Argument(help=f"Any of {', '.join(PARTS)}. By default, all but the last four."),
    ] = None,
    nanogpt: Annotated[Path | None, typer.Option(help="A checkout of nanoGPT.")] = None,
    nanochat: Annotated[Path | None, typer.Option(help="A checkout of nanochat.")] = None,
    data: Annotated[
        Path | None, typer.Option(envvar="LM_TEST_DATA", help="The folder of test data.")
    ] = None,
    rounds: Annotated[int | None, typer.Option(min=1, help="By default 3, or 1 for gpu.")] = None,
    peer_batch: Annotated[
        int | None, typer.Option(min=1, help="The peer's zero-shot batch size, with no search.")
    ] = None,
    python: Annotated[
        str, typer.Option(help="The Python of another environment, for lm's side.")
    ] = sys.executable,
    toy: Annotated[
        bool,
        typer.Option("--toy", help="Run gpu, checkpoints and the tasks at a tiny size."),
    ] = False,
) -> None:
    """Runs lm and its peers in interleaved rounds, and checks that their outputs agree."""
    parts = parts or [part for part in PARTS if part not in ON_REQUEST]
    log.setLevel("WARNING")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LM_CACHE"] = f"{scratch}/cache"
        jax.config.update("jax_platforms", "cpu")  # An accelerator is for the workers alone.
        bench = Workbench(
            Path(scratch), data, nanogpt, toy, peer_batch, _program(python), nanochat=nanochat
        )
        for part in parts:  # A missing input should stop the benchmark now, and not an hour in.
            _check_needs(part, bench)
        print(_machine(bench), flush=True)
        try:
            for part in parts:
                default_rounds = 1 if part == "gpu" else 3
                for title, report in _reports(part, bench, rounds or default_rounds):
                    print(f"\n## {title}\n\n{report}", flush=True)
        except Disagreement as error:
            raise SystemExit(f"{part}: {error}") from None


def _program(name: str) -> str:
    if not (found := shutil.which(name)):
        raise UserError(f"--python needs a program, and there is no {name}.")
    return os.path.abspath(found)


def _check_needs(part: str, bench: Workbench) -> None:
    if part not in PARTS:
        raise UserError(f"There is no part {part}. {suggest(part, PARTS)}")
    if part in NEEDS_NANOGPT:
        bench.checkout()
    if part in NEEDS_NANOCHAT:
        bench.nanochat_checkout()
    if part in NEEDS_DATA:
        bench.input(NEEDS_DATA[part])
    if part in NEEDS_LLAMA_CPP:
        llama_cpp_program(NEEDS_LLAMA_CPP[part])
    peers = ("torch", "transformers", "lm_eval", "peft")
    has_peers = part in CONTESTS or part in ("e2e", "translation", "serve-harness", *NEEDS_NANOCHAT)
    if has_peers and not all(map(find_spec, peers)):
        raise UserError(f"{part} needs the peers. Run `make install EXTRAS=parity`.")


def _reports(part: str, bench: Workbench, rounds: int) -> Iterator[tuple[str, str]]:
    if part in STUDIES:
        yield part, STUDIES[part](bench, rounds)
        return
    for contest in CONTESTS[part](bench):
        limits = measure_limits()
        yield contest.title, f"{contest.report(contest.run(rounds), limits)}\n- Limits: {limits}"


def _machine(bench: Workbench) -> str:
    facts = [f"{os.cpu_count()} cores of {platform.machine()}"]
    ours = (
        "import jax, platform; print(f'Python {platform.python_version()}, jax {jax.__version__}')"
    )
    facts.append(bench.run(bench.our_python, "-c", ours).text.strip())
    for package in ("torch", "transformers", "lm-eval"):
        with suppress(PackageNotFoundError):
            facts.append(f"{package} {version(package)}")
    return ", ".join(facts)


if __name__ == "__main__":
    run(partial(typer.run, main))
