"""Our public API, in a process set up as our commands set theirs up."""

import os
import time
from typing import Any

import lm
from bench.workers import serve


def train(preset: str, overrides: dict[str, Any], out: str) -> int | None:
    """Returns an accelerator's peak memory."""
    import jax

    lm.train(preset, overrides=overrides, out=out, devices=1)
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def decode(model: str, groups: list[list[str]], tokens: int) -> list[dict[str, Any]]:
    """Times the second call for each group of prompts, since the first compiles."""
    loaded = lm.load(model)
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


def seconds_per_token(model: str, prompt: str, tokens: int) -> float:
    """The time between streamed pieces, which leaves out the prefill."""
    loaded = lm.load(model)
    for _ in range(2):
        stream = loaded.stream(prompt, max_tokens=tokens, temperature=0)
        times = [time.perf_counter() for _ in stream]
    return (times[-1] - times[0]) / (len(times) - 1)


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
    serve(train, decode, seconds_per_token, device)
