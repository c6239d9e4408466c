"""The start from which each head attends to a neighbour, and what it is for."""

import math
import random
from pathlib import Path

import numpy as np
import pytest

import lm
from lm.config.schema import Config
from lm.model.parameters import draw_parameters, initial_parameters
from lm.objectives.settings import load_config
from lm.runs.folder import RunFolder
from lm.tokenizer.bpe import byte_tokenizer
from tests.helpers import QUICK, column, save_arrays, write

PRESETS = ["bert-small", "xlnet-small"]
GPT2_MASKED = {"train.objective": "masked", "model.width": 96, "model.heads": 6}


def maps_at_the_start(preset, settings, text):
    model = load_config(preset, {"model.layers": 2, "model.vocab_size": 258} | settings).model
    run = RunFolder(Path("start"))
    run.create(Config(model=model), byte_tokenizer(), {})
    save_arrays(run, 1, {"parameters": initial_parameters(model, seed=0)})
    return lm.attention(run.path, text).weights


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("bert-small", {}),
        ("xlnet-small", {}),
        ("bert-small", {"model.width": 66, "model.heads": 2, "model.input_norm": False}),
        ("xlnet-small", {"model.width": 18, "model.heads": 5, "model.head_size": 7}),
        ("gpt2-124m", GPT2_MASKED | {"model.kv_heads": 2}),
        ("tiny", {"train.objective": "masked", "model.positions": "learned"}),
    ],
)
def test_each_head_starts_on_its_neighbour(preset, settings):
    weights = maps_at_the_start(preset, settings, "It was a dark and [MASK] night; the rain fell")
    rows = np.arange(2, weights.shape[2] - 2)
    for head in range(weights.shape[1]):
        neighbours = rows + (-1, 1, -2, 2)[head % 4]
        # No token of an XLNet sees a blank, so those that are aimed at it look elsewhere.
        is_seen = weights[0, head, rows, neighbours] > 0
        assert is_seen.sum() >= len(rows) - 1
        for layer in weights[:, head]:
            assert (layer[rows].argmax(axis=1) == neighbours)[is_seen].all()
            assert layer[rows, neighbours].mean() > 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{}, {"model.kv_heads": 1, "model.qk_norm": False, "model.rotary_fraction": 0.5}]
)
def test_a_gpts_heads_start_on_the_tokens_just_behind(settings):
    weights = maps_at_the_start("tiny", settings, "It was a dark and stormy night; the rain fell")
    last_rows = np.arange(20, weights.shape[2])
    for head in range(weights.shape[1]):
        by_distance = [weights[:, head, last_rows, last_rows - n].mean() for n in range(20)]
        assert np.argmax(by_distance) == (1, 2)[head % 2]
        assert sum(by_distance[:4]) > 0.7  # Even attention would give them an eighth.


@pytest.mark.slow
@pytest.mark.parametrize("preset", [*PRESETS, "tiny"])
@pytest.mark.parametrize(("width", "heads", "head_size"), [(4, 2, None), (6, 3, 64), (12, 2, None)])
def test_any_shape_starts_with_finite_weights(preset, width, heads, head_size):
    shape = {"model.width": width, "model.heads": heads, "model.head_size": head_size}
    model = load_config(preset, shape | {"model.vocab_size": 9, "model.context": 4}).model
    plain = initial_parameters(model.model_copy(update={"neighbour_init": False}), seed=0)
    assert model.neighbour_init
    for name, values in draw_parameters(model, seed=0):
        assert (values.shape, values.dtype) == (plain[name].shape, np.float32)
        assert np.isfinite(values).all()


@pytest.mark.parametrize(
    ("preset", "settings", "is_on"),
    [
        ("gpt2-124m", {}, False),
        ("gpt2-124m", {"train.objective": "masked"}, True),
        ("bert-base", {}, False),
        ("bert-small", {"model.neighbour_init": False}, False),
        ("bert-small", {"model.positions": "sinusoidal"}, False),
        ("tiny", {}, True),
        ("tiny", {"model.positions": "learned"}, False),
        ("tiny", {"model.zero_init": False}, False),
        ("fast-124m", {}, False),
        ("bert-small", {"model.heads": 128}, False),
    ],
)
def test_the_objective_turns_it_on_where_it_can_work(preset, settings, is_on):
    assert bool(load_config(preset, settings).model.neighbour_init) == is_on


def test_it_is_refused_where_it_cannot_work():
    with pytest.raises(lm.UserError, match="needs learned, rotary or relative positions"):
        load_config("bert-small", {"model.positions": "none", "model.neighbour_init": True})


@pytest.mark.slow
@pytest.mark.parametrize("preset", PRESETS)
def test_it_learns_where_the_plain_start_guesses_by_frequency(preset):
    """Each of 16 letters is followed by one of two others, so its neighbours all but name it."""
    draw, letters = random.Random(0), [0]
    for _ in range(60_000):
        letters.append((5 * letters[-1] + draw.choice((1, 4))) % 16)
    corpus = write("corpus.txt", "".join(chr(ord("a") + letter) for letter in letters))
    small = QUICK | {"model.width": 32, "model.context": 64, "train.batch_size": 8}
    small |= {"train.steps": 80, "optimizer.warmup_steps": 5, "train.eval_every": 0}

    def loss(out, settings):
        lm.train(preset, data=corpus, out=out, overrides=small | settings, devices=1)
        return column(out, "val_loss")[-1]

    by_frequency = math.log(16)
    assert loss("aimed", {}) < 0.5 * by_frequency
    assert loss("plain", {"model.neighbour_init": False}) > 0.9 * by_frequency
