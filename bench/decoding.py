"""GPT-2's greedy decoding, and the wait for its first token, beside Transformers and llama.cpp."""

from collections.abc import Iterator
from functools import partial

import lm
from bench import llama_cpp
from bench.contest import Contest, Lap, same_texts
from bench.workbench import TUNED_ALLOCATOR, Workbench
from lm.exchange.hf.weight_files import download_weights
from lm.exchange.models import find_model
from lm.model.parameters import count_parameters

MODEL = "gpt2"
PEER_ENVIRONMENT = TUNED_ALLOCATOR | {"HF_HUB_OFFLINE": "1"}  # so that it waits for no network
SUBJECTS = ("river", "king", "doctor", "machine", "city", "child", "letter", "storm")
PROMPTS = [f"{start} {s} was" for start in ("The old", "That year the") for s in SUBJECTS]
NEW_TOKENS = 64


def fetch_model() -> tuple[str, int]:
    """Its folder, for the peer, and its parameters. Nobody is timed while it downloads."""
    return str(download_weights(MODEL)), count_parameters(find_model(MODEL).config)


def decoding(bench: Workbench) -> Iterator[Contest]:
    folder, parameters = fetch_model()

    def lap(worker: str, prompts: list[str], _: int) -> Lap:
        env = {} if worker == "ours" else PEER_ENVIRONMENT
        job = {"model": folder, "groups": [prompts], "tokens": NEW_TOKENS}
        done = bench.worker(f"{worker}.decode", env, **job)
        [found], tokens = done.answer, len(prompts) * NEW_TOKENS
        work = (2 * parameters * tokens, 4 * parameters * NEW_TOKENS)
        return Lap(found["seconds"], done.peak_bytes, found["texts"], tokens, *work)

    files = {
        f"llama.cpp, {kind or 'float32'}": lm.export(
            MODEL, bench.folder() / "a.gguf", quantize=kind
        )
        for kind in (None, "q8_0")
    }
    for prompts in (PROMPTS[:1], PROMPTS):
        contestants = {
            "lm": partial(lap, "ours", prompts),
            "Transformers": partial(lap, "torch_inference", prompts),
        }
        if len(prompts) == 1:
            for name, file in files.items():
                contestants[name] = partial(llama_cpp.decode, bench, file, NEW_TOKENS)
        yield Contest(f"Decoding {len(prompts)} x {NEW_TOKENS} tokens", contestants, same_texts)


def first_token(bench: Workbench) -> Iterator[Contest]:
    (folder, parameters), prompt = fetch_model(), PROMPTS[0]

    def ours(_: int) -> Lap:
        done = bench.lm("sample", MODEL, prompt, "--max-tokens", 1, "--temperature", 0)
        text = done.text.removeprefix(prompt).removesuffix("\n")
        return Lap(done.seconds_to_last_output, done.peak_bytes, [text], bytes_read=4 * parameters)

    def theirs(_: int) -> Lap:
        job = {"model": folder, "prompt": prompt}
        done = bench.worker("torch_inference.first_token", PEER_ENVIRONMENT, **job)
        seconds = done.seconds_to_last_output
        return Lap(seconds, done.peak_bytes, done.answer, bytes_read=4 * parameters)

    ours(0), theirs(0)  # These fill the compilation cache, and the system's.
    yield Contest("Process start to first token", {"lm": ours, "Transformers": theirs}, same_texts)
