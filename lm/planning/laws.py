"""The dial's laws: from a depth to a whole run, and from an amount of compute to a depth.

`given` always holds the settings that the user chose. Each takes the place of its law, and all that
comes after it follows. docs/dial.md says which constants were measured, and which are borrowed.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

ByName = dict[str, Any]  # settings, by their dotted names

# Cautious decay spares half of the weights, and falls with the rates. It is worth about this much.
CAUTIOUS_SHARE = 0.4


class Anchor(NamedTuple):
    """A run that is known to be good. The rates are those for its own tokens and batch."""

    width: float
    context: float
    rope_theta: float
    vocabulary: float
    tokens: float
    batch: float  # in tokens
    muon_rate: float
    adam_rate: float  # which the head has
    embedding_rate: float
    weight_decay: float  # of the plain kind
    momentum: float
    decay_fraction: float


# By depth. Others lie on straight lines between them, on logarithmic axes, so no value may be 0.
# The last is nanochat's, and it serves every deeper model too.
ANCHORS = {
    1: Anchor(32, 128, 500, 4096, 6e5, 1024, 0.035, 0.014, 0.14, 0.01, 0.9, 0.6),
    2: Anchor(64, 128, 500, 4096, 2e6, 2048, 0.028, 0.01, 0.12, 0.02, 0.9, 0.6),
    3: Anchor(96, 128, 500, 8192, 5e6, 3072, 0.022, 7e-3, 0.11, 0.03, 0.9, 0.65),
    4: Anchor(128, 256, 1000, 8192, 1e7, 5120, 0.02, 6e-3, 0.11, 0.05, 0.9, 0.65),
    12: Anchor(768, 2048, 100_000, 32_768, 1.32e9, 2**19, 0.02, 8e-3, 0.3, 0.112, 0.97, 0.65),
}
ENDS = 4, 12  # the deepest anchor that was measured, and the one that is borrowed
# By depth, for the parameters in the blocks and the head.
TOKENS_A_PARAMETER: dict[float, float] = {4: 4.3, 12: 12.0, 24: 8.0}
HEAD_SIZES = {0: 32, 192: 64, 768: 128}  # from each width up
BATCH_EXPONENT = 0.383  # The batch grows as this power of the tokens.
FEWEST_STEPS = 100  # A short run gets a batch that is small enough for so many.
MOST_WEIGHT_DECAY = 0.5  # Its law grows without limit as a run gets shorter.
TOKENS_FOR_FIVE_STEPS = 64  # in a batch, for each unit of width. With fewer, Muon's cost matters.
VALIDATIONS = 6

# These differ between the two ends. A small model has the first value, which was measured. From
# LARGE_DEPTH on, it has the second, which goes with nanochat's rates.
LARGE_DEPTH = 8
BY_END: dict[str, tuple[Any, Any]] = {
    "model.neighbour_init": (True, False),
    "model.embedding_norm": (False, True),
    "train.z_loss": (0, 1e-4),  # in place of its logit cap, which could not be exported
    "optimizer.beta2": (0.99, 0.96),
    "optimizer.muon_low_momentum": (None, 0.85),
    "optimizer.muon_cautious_decay": (False, True),
}

# A small corpus. After about four passes, a model gets worse at other text.
MOST_PASSES = 4
DEEPER_PASSES = 2.5  # With so many, a model ties with a shallower one that has had the most.
PARAMETERS_A_CORPUS_TOKEN = 3
CORPUS_TOKENS_AN_ID = 100
CORPUS_TOKENS_A_POSITION = 50
SMALLEST_VOCABULARY, SHORTEST_CONTEXT = 512, 32

# What --fastest adds: the parts that no stock architecture has.
FASTEST: ByName = {"model.value_embeddings": True}


def shape(depth: int, given: Mapping[str, Any], corpus: float = math.inf) -> ByName:
    """The model and its tokenizer, for a corpus of so many tokens."""
    anchor = _anchor(depth)
    width = given.get("model.width") or _width(depth, given)
    context = min(anchor.context, max(SHORTEST_CONTEXT, corpus / CORPUS_TOKENS_A_POSITION))
    vocabulary = min(anchor.vocabulary, max(SMALLEST_VOCABULARY, corpus / CORPUS_TOKENS_AN_ID))
    vocabulary = min(vocabulary, given.get("model.vocab_size") or math.inf)
    laws = {
        "model.layers": depth,
        "model.width": width,
        "model.heads": _heads(width, given),
        "model.hidden": _to_multiple(8 / 3 * width, 128 if width >= 384 else 8),
        "model.context": _down_to_power_of_two(context),
        "model.rope_theta": _to_digits(anchor.rope_theta),
        "data.tokenizer": f"bpe:{_down_to_power_of_two(vocabulary)}",
    }
    return _overruled(laws, given)


def parameters(shape: ByName, vocabulary: int) -> int:
    """Those that multiply: the blocks' matrices and the head."""
    width = shape["model.width"]
    block = 4 * width**2 + 3 * width * (shape["model.hidden"] or 4 * width)
    return int(shape["model.layers"] * block + vocabulary * width)


def best_tokens(depth: int, parameters: int) -> float:
    """Beyond so many, the compute would be better spent on a deeper model."""
    return _interpolated(TOKENS_A_PARAMETER, depth) * parameters


def training(depth: int, shape: ByName, tokens: float, given: Mapping[str, Any]) -> ByName:
    """The batch, the steps and the optimizer, for a run of so many tokens."""
    anchor, context = _anchor(depth), shape["model.context"]
    length = min(given.get("train.sequence_length") or context, context)
    if steps := given.get("train.steps"):  # The batch's law, solved for tokens = steps x batch.
        growth = (steps * anchor.batch / anchor.tokens) ** (BATCH_EXPONENT / (1 - BATCH_EXPONENT))
        wanted = anchor.batch * growth
    else:
        if not given.get("train.batch_size"):
            anchor = _anchor(min(depth, _depth_that_trains_on(tokens)))
        wanted = anchor.batch * (tokens / anchor.tokens) ** BATCH_EXPONENT
        wanted = min(wanted, tokens / FEWEST_STEPS)
    rows = given.get("train.batch_size") or _rows(wanted / length)
    batch = rows * length
    steps = steps or max(1, int(tokens / batch))
    tokens = steps * batch

    by_batch = math.sqrt(batch / anchor.batch)
    by_width = math.sqrt(anchor.width / shape["model.width"])
    recipe = _recipe(depth, given)
    weight_decay = anchor.weight_decay * by_batch * anchor.tokens / tokens
    if recipe["optimizer.muon_cautious_decay"]:
        weight_decay /= CAUTIOUS_SHARE
    laws = recipe | {
        "train.batch_size": rows,
        "train.steps": steps,
        "optimizer.muon_learning_rate": _to_digits(anchor.muon_rate * by_batch),
        "optimizer.learning_rate": _to_digits(anchor.adam_rate * by_batch * by_width),
        "optimizer.embedding_multiplier": _to_digits(anchor.embedding_rate / anchor.adam_rate),
        "optimizer.weight_decay": _to_digits(min(weight_decay, MOST_WEIGHT_DECAY)),
        "optimizer.muon_momentum": _to_digits(anchor.momentum),
        "optimizer.muon_steps": 5 if batch >= TOKENS_FOR_FIVE_STEPS * shape["model.width"] else 3,
        "optimizer.decay_fraction": _to_digits(anchor.decay_fraction),
        "train.eval_tokens": _to_power_of_two(min(max(8192, tokens / 400), 2**22)),
        "train.eval_every": interval(steps),
        "checkpoint.every": interval(steps),
    }
    return _overruled(laws, given)


def interval(steps: int) -> int:
    """Between validations, and between saves."""
    return min(1000, 10 * math.ceil(steps / VALIDATIONS / 10))


class Candidate(NamedTuple):
    depth: int
    parameters: int
    tokens: float  # that the compute buys at this depth

    @property
    def misfit(self) -> float:
        return abs(math.log(self.tokens / best_tokens(self.depth, self.parameters)))


def best_depth(candidates: Iterable[Candidate], corpus: float = math.inf) -> Candidate | None:
    """Of candidates that come shallowest first, the one whose tokens are nearest to its best.

    A small corpus moves that both ways: to a deeper model if the text would run out with much time
    left, and to a shallower one if it is too little text for the model.
    """
    best = None
    for deeper in candidates:
        if best is not None:
            uses_spare_time = (
                best.tokens > MOST_PASSES * corpus and deeper.tokens > DEEPER_PASSES * corpus
            )
            is_better = deeper.misfit < best.misfit or uses_spare_time
            if not is_better or corpus < corpus_needed(deeper.parameters):
                break
        best = deeper
    return best


def corpus_needed(parameters: int, tokens: float = 0) -> float:
    """The fewest tokens of text that such a model, trained for so long, will not learn by heart."""
    return max(parameters / PARAMETERS_A_CORPUS_TOKEN, tokens / MOST_PASSES)


def _recipe(depth: int, given: Mapping[str, Any]) -> ByName:
    is_large = depth >= LARGE_DEPTH
    laws = {key: large if is_large else small for key, (small, large) in BY_END.items()}
    if given.get("model.positions", "rotary") != "rotary":  # A GPT's heads are aimed by those.
        laws["model.neighbour_init"] = False
    return _overruled(laws, given)


def _width(depth: int, given: Mapping[str, Any]) -> int:
    """Beyond the last anchor, it grows in step with the depth."""
    width = _anchor(depth).width * max(1, depth / max(ANCHORS))
    heads = given.get("model.heads") or _head_group(given)
    return _to_multiple(width, math.lcm(_head_size(width), 2 * heads))


def _heads(width: int, given: Mapping[str, Any]) -> int:
    """Rotary positions need heads of an even size."""
    group = _head_group(given)
    if size := given.get("model.head_size"):
        return _to_multiple(width / size, group)
    wanted = width / _head_size(width)
    possible = [n for n in range(group, 2 * math.ceil(wanted) + 1, group) if width % (2 * n) == 0]
    return min(possible, key=lambda heads: abs(heads - wanted), default=group)


def _head_group(given: Mapping[str, Any]) -> int:
    """Each key head serves equally many heads, and so does each device that splits a layer."""
    return math.lcm(given.get("model.kv_heads") or 1, given.get("parallel.tensor") or 1)


def _head_size(width: float) -> int:
    return max(size for least, size in HEAD_SIZES.items() if round(width) >= least)


def _rows(wanted: float) -> int:
    """A large batch is a power of two, so that it divides among devices."""
    if wanted < 64:  # A laptop's needs finer steps.
        return _to_multiple(wanted, 8 if wanted > 32 else 4 if wanted > 12 else 1)
    return _to_power_of_two(wanted)


def _depth_that_trains_on(tokens: float) -> float:
    """Between the two ends, the batch grows far faster than by BATCH_EXPONENT.

    A short run of a deep model would so get too few steps. It takes the anchor of this depth.
    """
    return _interpolated({ANCHORS[end].tokens: end for end in ENDS}, tokens)


def _anchor(depth: float) -> Anchor:
    columns = zip(*ANCHORS.values(), strict=True)
    return Anchor(*(_interpolated(dict(zip(ANCHORS, c, strict=True)), depth) for c in columns))


def _interpolated(table: Mapping[float, float], at: float) -> float:
    """On logarithmic axes. Outside the table, it is the nearest value."""
    below = max((each for each in table if each <= at), default=min(table))
    above = min((each for each in table if each >= at), default=max(table))
    if below == above:
        return table[below]
    share = math.log(at / below) / math.log(above / below)
    return float(table[below] * (table[above] / table[below]) ** share)


def _overruled(laws: ByName, given: Mapping[str, Any]) -> ByName:
    return {key: given.get(key, value) for key, value in laws.items()}


def _to_multiple(value: float, unit: int) -> int:
    """The nearest, or from halfway, the larger."""
    return unit * max(1, math.floor(value / unit + 0.501))


def _to_power_of_two(value: float) -> int:
    return 1 << round(math.log2(value))


def _down_to_power_of_two(value: float) -> int:
    return 1 << (round(value).bit_length() - 1)


def _to_digits(value: float) -> float:
    return float(f"{value:.3g}")
