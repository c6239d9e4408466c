"""What 8 bits cost in loss: lm's own int8, and a GGUF file's q8_0 in llama.cpp."""

import math
import re
import subprocess
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Float

import lm
from bench.contest import table
from bench.llama_cpp import llama_cpp_program
from bench.workbench import Workbench
from lm.config.base import SamplingPrecision
from lm.errors import UserError
from lm.exchange.models import find_model
from lm.inference.handle import read_engine
from lm.inference.requests import ScoreRequest
from lm.model.decoder import Decoder
from lm.model.parameters import assemble

CORPUS = "corpora/novels/Dickens_Expectations_1861.txt"
MODELS = ("gpt2", "HuggingFaceTB/SmolLM2-135M")
WINDOWS = 8
WINDOW = 512  # tokens
FLOAT32_CACHE = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")


def sample_text(bench: Workbench) -> str:
    """A stretch of the novel that is past its title and table of contents."""
    return bench.input(CORPUS).read_text("utf-8")[50_000:100_000]


def quantization(bench: Workbench, rounds: int) -> str:
    """Nothing in it is random or timed, so there is one round."""
    text = sample_text(bench)
    sample = bench.folder() / "sample.txt"
    sample.write_bytes(text.encode())
    rows = []
    for model in MODELS:
        row = [model, f"{loss_in_lm(model, text, WINDOWS, WINDOW):.4f}"]
        for quantize in (None, "q8_0"):
            file = lm.export(model, bench.folder() / "model.gguf", quantize=quantize)
            loss = loss_in_llama_cpp(file, sample, WINDOWS, WINDOW)
            row.append(f"{loss:.4f} ({file.stat().st_size / 1e6:.0f} MB)")
            file.unlink()
        rows.append(row)
    return table(["Nats a token", "In lm", "float32 file", "q8_0 file"], rows)


def int8(bench: Workbench, rounds: int) -> str:
    """Nothing in it is random or timed, so there is one round."""
    text = sample_text(bench)
    rows = []
    for model in MODELS:
        exact = losses_in_engine(model, "float32", text, WINDOWS, WINDOW)
        rounded = losses_in_engine(model, "int8", text, WINDOWS, WINDOW)
        rise = rounded - exact
        error = rise.std(ddof=1) / math.sqrt(WINDOWS)
        figures = [f"{losses.mean():.4f}" for losses in (exact, rounded)]
        rows.append([model, *figures, f"{rise.mean():.4f} ± {error:.4f}"])
    return table(["Nats a token", "float32", "int8", "The rise, and its standard error"], rows)


def losses_in_engine(
    model: str, precision: SamplingPrecision, text: str, windows: int, window: int
) -> Float[np.ndarray, " windows"]:
    """Of all but the first token of each window, through the very products that sampling uses."""
    engine = read_engine(find_model(model), precision, jax.devices()[:1])
    ids = np.reshape(engine.tokenizer.encode(text)[: windows * window], (windows, window))
    scores = dict(engine.score([ScoreRequest(tuple(row), window - 1) for row in ids.tolist()]))
    return np.array([-scores[n].logprob / (window - 1) for n in range(windows)])


def loss_in_llama_cpp(file: Path, text: Path, windows: int, window: int) -> float:
    command: list[object] = [llama_cpp_program("llama-perplexity"), "--model", file, "--file", text]
    command += ["--ctx-size", window, "--batch-size", window, "--chunks", windows, "--threads", 1]
    for _ in range(3):  # On a busy machine, it may exit before its logging thread has printed all.
        done = subprocess.run(
            [*map(str, command), *FLOAT32_CACHE, "--no-escape", "--no-warmup"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        if found := re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout):
            return math.log(float(found[1]))
        if done.returncode:
            break
    raise UserError(f"llama-perplexity ended with status {done.returncode}:\n{done.stdout[-2000:]}")


def loss_in_lm(model: str, text: str, windows: int, window: int) -> float:
    """Scores each window's last half, as llama-perplexity does for a model with no start token."""
    stored = find_model(model)
    decoder = assemble(stored.config, jax.device_put(stored.read_parameters()))
    losses = []
    for ids in np.reshape(stored.tokenizer.encode(text)[: windows * window], (windows, window)):
        logits = jax.jit(Decoder.__call__)(decoder, ids[None])[0, window // 2 : -1]
        logprobs = np.asarray(jax.nn.log_softmax(logits[:, : stored.tokenizer.vocab_size]))
        losses.append(-np.take_along_axis(logprobs, ids[window // 2 + 1 :, None], axis=1))
    return float(np.mean(losses))
