"""The textbook settings. Each appears in one of a few models, since each model is compiled anew."""

from typing import get_args

import jax
import numpy as np
import optax
import pytest

from lm.config.model import ModelConfig
from lm.inference.requests import GenerationRequest
from lm.model.parameters import assemble, initial_parameters
from lm.model.positions import sinusoids
from lm.objectives.settings import load_config
from tests import reference
from tests.helpers import GPT2, MODERN, XLNET, in_order, make_engine, random_parameters

SIZE = {"layers": 2, "width": 32, "heads": 4, "hidden": 48, "context": 64, "vocab_size": 257}
VARIANTS = {
    "2017": (load_config("transformer-2017").model, SIZE),
    "dot": (GPT2, {"similarity": "dot", "positions": "none"}),
    "pythia": (
        GPT2,
        {
            "activation": "gelu_erf",
            "parallel_block": True,
            "positions": "rotary",
            "rotary_fraction": 0.5,
        },
    ),
    "general": (MODERN, {"similarity": "general", "norm_position": "post"}),
    "additive": (
        MODERN,
        {
            "similarity": "additive",
            "positions": "learned",
            "embedding_norm": True,
            "value_embeddings": True,
        },
    ),
    "gaussian": (
        GPT2,
        {
            "similarity": "gaussian",
            "positions": "sinusoidal_concat",
            "activation": "silu",
            "head_bias": True,
        },
    ),
}
MODELS = {name: base.model_copy(update=changes) for name, (base, changes) in VARIANTS.items()}
variants = pytest.mark.parametrize("config", MODELS.values(), ids=MODELS)
IDS = np.random.default_rng(0).integers(256, size=(2, 12))


@pytest.mark.parametrize("key", ["similarity", "positions", "norm_position", "activation"])
def test_no_value_is_left_out(key):
    values = get_args(ModelConfig.model_fields[key].annotation)
    two_sided = [XLNET]  # Its relative positions are tested beside its objective.
    assert {getattr(config, key) for config in [*MODELS.values(), *two_sided]} == set(values)


@variants
def test_it_follows_its_formula_and_is_causal(config):
    parameters, changed = random_parameters(config), IDS.copy()
    changed[:, 7] += 1
    forward = jax.jit(lambda decoder, ids: decoder(ids))
    before, after = (np.asarray(forward(assemble(config, parameters), i)) for i in (IDS, changed))
    expected = [reference.logits(config, parameters, row) for row in IDS]
    np.testing.assert_allclose(before, expected, atol=2e-4)
    assert np.array_equal(before[:, :7], after[:, :7])
    assert not np.allclose(before[:, 8:], after[:, 8:])


@variants
def test_it_decodes_with_the_cache(config):
    parameters, prompt = random_parameters(config), tuple(IDS[0].tolist())
    [answer] = in_order(make_engine(config).generate([GenerationRequest(prompt, 8)]))
    assert answer.tokens == reference.greedy(config, parameters, prompt, 8)
    expected = reference.logprobs(config, parameters, [*prompt, *answer.tokens])[-8:]
    np.testing.assert_allclose(answer.logprobs, expected, atol=2e-4)


@variants
@pytest.mark.slow
def test_it_learns_what_only_attention_can(config):
    """Each row repeats its first token after a filler, which says nothing of it."""
    config = config.model_copy(update={"layers": 1, "vocab_size": 9})
    ids, start = np.array([[n, 8, 8, n] for n in range(8)]), initial_parameters(config, seed=0)
    adam = optax.adam(1e-2)

    def loss(parameters):
        logits = assemble(config, parameters)(ids[:, :-1])[:, -1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, -1]).mean()

    def step(state, _):
        value, gradients = jax.value_and_grad(loss)(state[0])
        updates, moments = adam.update(gradients, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    (end, _), losses = jax.jit(lambda p: jax.lax.scan(step, (p, adam.init(p)), length=80))(start)
    assert losses[0] > 2 and losses[-1] < 0.1
    assert all(np.any(end[name] != start[name]) for name in start if not name.endswith("bias"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rotary_fraction": 0.5}, "needs model.positions=rotary"),
        ({"positions": "rotary", "rotary_fraction": 0.4}, "turns 3 of a head's 8"),
        ({"positions": "rotary", "rotary_fraction": 0.1}, "turns 0 of"),
        ({"parallel_block": True, "norm_position": "post"}, "needs model.norm_position=pre"),
        ({"parallel_block": True, "encoder_layers": 1}, "no encoder"),
    ],
)
def test_a_setting_that_could_not_be_honoured_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        ModelConfig(**SIZE, **changes)


def test_sinusoids_are_the_papers():
    expected = [[0, 1, 0, 1], [np.sin(3), np.cos(3), np.sin(0.03), np.cos(0.03)]]
    np.testing.assert_allclose(sinusoids(np.array([0, 3]), 4), expected, atol=1e-6)
