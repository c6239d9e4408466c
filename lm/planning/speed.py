"""How long a run takes, foreseen without compiling it."""

import math
import time
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lm.config.schema import Config
from lm.data.estimate import BYTES_PER_BPE_TOKEN, CorpusSize
from lm.data.store.shards import id_type
from lm.data.vocabulary import SAMPLE_CHARACTERS, is_learned
from lm.model.parameters import parameter_counts
from lm.model.products import matmul
from lm.optimizers import optimizer_of
from lm.planning.flops import flops_per_token
from lm.planning.layout import Layout
from lm.planning.memory import checkpoint_bytes, state_bytes
from lm.runs.outcome import BLOCKS
from lm.runtime import hosts
from lm.runtime.devices import peak_flops

USUAL_MFU = 0.4  # the share of the peak that a well-tuned run reaches, for want of a measurement

# A CPU's step takes its FLOPs at a share of the probe's matmul speed, plus some passes over each
# activation and parameter at the probe's elementwise speed. `python -m bench forecast` checks them.
MATMUL_SHARE = 0.75
PASSES_AN_ACTIVATION = 8.0
PASSES_A_PARAMETER = 4.0
MUON_FLOPS = 6  # in each Newton-Schulz step, for each weight, times the model's width
VALIDATION_SHARE = 0.35  # of a step's time, for a batch of the same size

# All else that a command does.
LOADING_SECONDS = 3.0  # until the corpus is opened
TOKENIZED_A_SECOND = 3e6  # with reading or downloading them
BPE_CHARACTERS_A_SECOND = 4e6
LOGGING_SECONDS = 5e-4  # for each step
SAVE_SECONDS = 0.15  # of any size
WRITTEN_A_SECOND = 5e8  # bytes
CLOSING_SECONDS = 1.0
SAMPLE_SHARE = 0.3  # The closing sample is mostly compiling, and takes this share of the step's.
USUAL_HELD_OUT = 0.1  # of a corpus, at most


class _Platform(NamedTuple):
    compiling: float  # seconds
    compiling_a_block: float
    saved_a_second: float  # bytes, while training waits
    probe: tuple[int, int, int]  # the sides of a matmul that keeps it busy


_CPU = _Platform(3, 1, WRITTEN_A_SECOND, (2048, 256, 512))
_ACCELERATOR = _Platform(20, 1.5, 2e9, (4096, 2048, 4096))
PROBE_SECONDS = 0.08
PROBED = "going by a brief test of this machine's arithmetic, so it may be half or twice that"


class Duration(NamedTuple):
    """Of a whole command, in seconds."""

    in_steps: float
    in_the_rest: float
    basis: str  # how it was found, as a clause


class Pace(NamedTuple):
    """The seconds that each part of a run takes."""

    starting: float  # until the first step
    step: float
    validation: Callable[[int, int], float]  # of at most so many tokens, in so many blocks
    save: float
    ending: float  # after the last validation
    basis: str

    def duration(self, config: Config, first_step: int = 0) -> Duration:
        train, checkpoint = config.train, config.checkpoint
        steps = train.steps - first_step
        validations = steps // train.eval_every if train.eval_every else 0
        by_the_clock = steps * self.step / 60 // (checkpoint.minutes or math.inf)
        saves = max(steps // checkpoint.every, validations, by_the_clock)  # Most of them coincide.
        pauses = validations * self.validation(train.eval_tokens, 1) + saves * self.save
        pauses += self.validation(train.final_eval_tokens, BLOCKS)
        return Duration(steps * self.step, self.starting + pauses + self.ending, self.basis)

    def after(self, seconds: float) -> "Pace":
        """With something more to do before the first step."""
        return self._replace(starting=self.starting + seconds)


def forecast(
    config: Config, layout: Layout, corpus: CorpusSize, mfu: float, is_attached: bool
) -> Pace | None:
    """From compiling on. It is None for hardware that can be neither looked up nor probed."""
    flops = flops_per_token(config) * config.tokens_per_step
    if peak := peak_flops(layout.devices, layout.dtype):
        step, basis = flops / (mfu * peak), f"modelled at {100 * mfu:.3g}% of the peak (MFU)"
    elif is_attached:
        step, basis = _probed_step(config, layout, flops, mfu), PROBED
    else:
        return None

    def validation(max_tokens: int, blocks: int) -> float:
        tokens = min(max_tokens, USUAL_HELD_OUT * (corpus.total.train_tokens or math.inf))
        return (
            VALIDATION_SHARE * step * blocks * math.ceil(tokens / blocks / config.tokens_per_step)
        )

    platform = _platform(layout.platform)
    blocks = 1 if layout.scan else config.model.blocks
    compiling = platform.compiling + platform.compiling_a_block * blocks
    ending = closing_seconds(config, layout, compiling)
    return Pace(compiling, step, validation, save_seconds(config, layout), ending, basis)


def preparing_seconds(config: Config, tokens: float) -> float:
    """To tokenize so many, with an empty cache."""
    sample = min(BYTES_PER_BPE_TOKEN * tokens, SAMPLE_CHARACTERS)
    learning = sample / BPE_CHARACTERS_A_SECOND if is_learned(config.data.tokenizer) else 0
    return learning + tokens / TOKENIZED_A_SECOND


def tokens_to_prepare(corpus: CorpusSize) -> int:
    return int(corpus.bytes_to_store // id_type(corpus.vocab_size).itemsize)


def save_seconds(config: Config, layout: Layout) -> float:
    speed = _platform(layout.platform).saved_a_second
    return SAVE_SECONDS + checkpoint_bytes(config) / layout.hosts / speed


def closing_seconds(config: Config, layout: Layout, compiling: float) -> float:
    """The last save, which is waited for, and the sample, given what the step took to compile."""
    writing = checkpoint_bytes(config) / layout.hosts / WRITTEN_A_SECOND
    return CLOSING_SECONDS + writing + SAMPLE_SHARE * compiling


def _platform(name: str) -> _Platform:
    return _CPU if name == "cpu" else _ACCELERATOR


def _probed_step(config: Config, layout: Layout, flops: float, mfu: float) -> float:
    a_flop, a_value = map(hosts.slowest, probe(layout.dtype))
    if layout.platform != "cpu":  # Its matmuls stand in for a peak that lm does not know.
        return flops * a_flop / mfu / len(layout.devices)

    model = config.model
    a_block = model.width + model.hidden_width + model.heads * config.sequence_length / 2
    activations = config.tokens_per_step * (model.blocks * a_block + layout.logits_width)
    batch = flops * a_flop / MATMUL_SHARE + PASSES_AN_ACTIVATION * activations * a_value
    update = PASSES_A_PARAMETER * state_bytes(config)[0] / 4 * a_value
    if optimizer_of(config.optimizer).needs_whole_matrices:
        weights = config.optimizer.muon_steps * parameter_counts(model).in_matrices
        update += MUON_FLOPS * model.width * weights * a_flop / MATMUL_SHARE
    # A host's simulated devices share its cores.
    return batch * (4 / 3 if layout.remat else 1) / layout.hosts + update + LOGGING_SECONDS


@cache
def probe(dtype: jnp.dtype) -> tuple[float, float]:
    """The seconds that this host's first device takes for a matmul's FLOP, and for a value."""
    rows, terms, columns = _platform(jax.default_backend()).probe
    a, b = (np.ones(shape, dtype) for shape in ((rows, terms), (terms, columns)))
    product = _seconds_a_call(lambda a, b: matmul(a, b, jnp.float32), a, b)
    values = np.ones((rows, columns), np.float32)
    elementwise = _seconds_a_call(jax.nn.silu, values)
    return product / (2 * rows * terms * columns), elementwise / values.size


def _seconds_a_call(function: Callable[..., Any], *arrays: np.ndarray) -> float:
    """That of the quickest, since whatever else the machine is doing may soon end."""
    compiled, placed = jax.jit(function), jax.device_put(arrays)
    compiled(*placed).block_until_ready()
    times: list[float] = []
    while len(times) < 2 or sum(times) < PROBE_SECONDS:
        began = time.perf_counter()
        compiled(*placed).block_until_ready()
        times.append(time.perf_counter() - began)
    return min(times)
