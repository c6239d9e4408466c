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
PROMPTS = [
    f"{start} {subject} was" for start in ("The old", "That year the") for subject in SUBJECTS
]
NEW_TOKENS = 64
FLOAT32_BYTES = 4


def fetch_model() -> tuple[str, int]:
    """Downloads the model before anyone is timed. Returns its folder and its parameter count."""
    return str(download_weights(MODEL)), count_parameters(find_model(MODEL).config)


def decoding(bench: Workbench) -> Iterator[Contest]:
    folder, parameters = fetch_model()

    def lap(worker: str, prompts: list[str], _round: int) -> Lap:
        env = {} if worker == "ours" else PEER_ENVIRONMENT
        job = {"model": folder, "groups": [prompts], "tokens": NEW_TOKENS}
        done = bench.worker(f"{worker}.decode", env, **job)
        [found] = done.answer
        tokens = len(prompts) * NEW_TOKENS
        flops = 2 * parameters * tokens
        bytes_read = FLOAT32_BYTES * parameters * NEW_TOKENS  # A step reads every weight once.
        return Lap(found["seconds"], done.peak_bytes, found["texts"], tokens, flops, bytes_read)

    def in_int8(prompts: list[str], _round: int) -> Lap:
        """Its texts are not compared, since rounding changes them. The part `int8` has its loss."""
        job = {"model": folder, "groups": [prompts], "tokens": NEW_TOKENS, "precision": "int8"}
        done = bench.worker("ours.decode", {}, **job)
        [found] = done.answer
        bytes_read = parameters * NEW_TOKENS
        return Lap(found["seconds"], done.peak_bytes, None, found["tokens"], bytes_read=bytes_read)

    files = {
        "llama.cpp, float32": lm.export(MODEL, bench.folder() / "a.gguf"),
        "llama.cpp, q8_0": lm.export(MODEL, bench.folder() / "a.gguf", quantize="q8_0"),
    }
    for prompts in (PROMPTS[:1], PROMPTS):
        contestants = {
            "lm": partial(lap, "ours", prompts),
            "lm, int8": partial(in_int8, prompts),
            "Transformers": partial(lap, "torch_inference", prompts),
        }
        if len(prompts) == 1:
            for name, file in files.items():
                contestants[name] = partial(llama_cpp.decode, bench, file, NEW_TOKENS)
        yield Contest(f"Decoding {len(prompts)} x {NEW_TOKENS} tokens", contestants, same_texts)


def first_token(bench: Workbench) -> Iterator[Contest]:
    folder, parameters = fetch_model()
    prompt = PROMPTS[0]
    weight_bytes = FLOAT32_BYTES * parameters

    def ours(_round: int) -> Lap:
        done = bench.lm("sample", MODEL, prompt, "--max-tokens", 1, "--temperature", 0)
        text = done.text.removeprefix(prompt).removesuffix("\n")
        return Lap(done.seconds_to_last_output, done.peak_bytes, [text], bytes_read=weight_bytes)

    def theirs(_round: int) -> Lap:
        job = {"model": folder, "prompt": prompt}
        done = bench.worker("torch_inference.first_token", PEER_ENVIRONMENT, **job)
        seconds = done.seconds_to_last_output
        return Lap(seconds, done.peak_bytes, done.answer, bytes_read=weight_bytes)

    # An untimed lap of each fills our compilation cache, and the system's cache of files.
    ours(0)
    theirs(0)
    yield Contest("Process start to first token", {"lm": ours, "Transformers": theirs}, same_texts)
