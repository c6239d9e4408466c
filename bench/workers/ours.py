"""Our public API, in a process set up as our commands set theirs up."""

import os
import time
from functools import partial
from typing import Any

import lm
from bench.workers import serve
from lm.config.base import SamplingPrecision


def train(preset: str, overrides: dict[str, Any], out: str) -> int | None:
    """Returns an accelerator's peak memory."""
    import jax

    lm.train(preset, overrides=overrides, out=out, devices=1)
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def decode(
    model: str, groups: list[list[str]], tokens: int, precision: SamplingPrecision = "auto"
) -> list[dict[str, Any]]:
    """Times the second call for each group of prompts, since the first compiles."""
    loaded = lm.load(model, precision=precision)
    laps = []
    for prompts in groups:
        for _ in range(2):
            started = time.perf_counter()
            samples = loaded.sample(prompts, max_tokens=tokens, temperature=0)
        laps.append(
            {
                "seconds": time.perf_counter() - started,
                "texts": [sample.text for sample in samples],
                "tokens": sum(len(sample.tokens) for sample in samples),
            }
        )
    return laps


def generate(model: str, calls: list[dict[str, Any]]) -> list[str]:
    """One at a time, as `lm sample` streams them."""
    loaded = lm.load(model)
    return ["".join(loaded.stream(**call)) for call in calls]


def seconds_per_token(model: str, prompt: str, tokens: int) -> float:
    """The time between streamed pieces, which leaves out the prefill."""
    loaded = lm.load(model)
    for _ in range(2):
        stream = loaded.stream(prompt, max_tokens=tokens, temperature=0)
        times = [time.perf_counter() for _ in stream]
    return (times[-1] - times[0]) / (len(times) - 1)


def check(settings: dict[str, Any]) -> str:
    """The report of `lm check`, whose models `settings` can shrink."""
    from lm.checking.report import conclusion, describe_verdict
    from lm.checking.rig import Rig
    from lm.checking.suite import open_devices, run_checks

    verdicts = list(run_checks(Rig(open_devices(), settings)))
    return "\n".join([*map(describe_verdict, verdicts), conclusion(verdicts)])


def time_step(preset: str, settings: dict[str, Any]) -> list[str]:
    """`lm check`'s timing, on one device: tokens a second, MFU and peak GiB, or why it failed."""
    from lm.checking.report import describe_verdict
    from lm.checking.rig import Rig
    from lm.checking.speed import check_speed
    from lm.checking.suite import Check, judge, open_devices

    devices = open_devices(1)
    verdict = judge(preset, Check(partial(check_speed, preset=preset)), Rig(devices, settings))
    if verdict.failed or not (verdict.finding and verdict.finding.speed):
        return [describe_verdict(verdict).splitlines()[0], "", ""]
    speed, mfu = verdict.finding.speed
    peak = (devices[0].memory_stats() or {}).get("peak_bytes_in_use")
    return [f"{speed:,.0f}", f"{mfu:.1%}" if mfu else "", f"{peak / 2**30:.2f}" if peak else ""]


def device() -> dict[str, Any]:
    import jax
    import jax.numpy as jnp

    from lm.runtime.devices import peak_flops

    first = jax.local_devices()[0]
    peak = peak_flops([first], jnp.dtype("bfloat16"))
    return {"platform": first.platform, "kind": first.device_kind, "peak_flops": peak}


if __name__ == "__main__":
    if "BENCH_UNTUNED" not in os.environ:
        lm.tune_process()
    serve(train, decode, generate, seconds_per_token, check, time_step, device)
