"""What lm does with a plug-in's layer that declares little, or declares it wrongly."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from lm import plugin, registry
from lm.config.schema import Config
from lm.errors import UserError
from lm.inference.engine import fingerprints
from lm.model.folding import fold_norms
from lm.model.parameters import assemble, initial_parameters, role_of
from lm.model.stacking import stack_layers
from lm.tokenizer.bpe import byte_tokenizer
from lm.training.auxiliary import summed_auxiliaries
from lm.training.state import role_in_state
from tests.helpers import GPT2, MODERN, XLNET, random_parameters, write
from tests.test_plugins import forget  # noqa: F401  Each test starts with no plug-in.

UNDECLARED = replace(plugin.FROM_STREAM, reads_norm=False)
IDS = np.arange(6)[None]


def with_layer(formula, up=plugin.FROM_STREAM, gate=plugin.FROM_STREAM, base=MODERN):
    @plugin.feed_forward("mine")
    class Mine(plugin.FeedForward):
        def __init__(self, config, dtype):
            self.up = plugin.linear(config.width, config.width, up, dtype, bias=config.bias)
            self.gate = plugin.parameter((config.width, config.width), gate)

        def transform(self, x, sequences):
            return formula(self.up, self.gate[...], x)

    return base.model_copy(update={"feed_forward": "mine", "layers": 1})


def gated(up, gate, x):
    return up(x) * (x @ gate)


LAYERS = {  # and whether the norm before each can be folded
    "all are declared": (gated, {}, True),
    "none is declared": (gated, {"up": UNDECLARED, "gate": UNDECLARED}, False),
    "one is forgotten": (gated, {"gate": UNDECLARED}, False),
    "one has no bias for the norm's": (gated, {"base": GPT2}, False),
    "x is used directly too": (lambda up, gate, x: gated(up, gate, x) * x, {}, False),
    "x is changed first": (lambda up, gate, x: gated(up, gate, jnp.tanh(x)), {}, False),
    "one reads something else": (lambda up, gate, x: up(x) @ gate, {}, False),
    "one is transposed": (lambda up, gate, x: up(x) * jnp.inner(x, gate), {}, False),
}


@pytest.mark.slow
@pytest.mark.parametrize(("formula", "changes", "is_folded"), LAYERS.values(), ids=LAYERS)
def test_a_norm_is_folded_only_where_that_changes_nothing(formula, changes, is_folded):
    model = with_layer(formula, **changes)
    parameters = random_parameters(model)
    folded = fold_norms(model, parameters)
    assert (folded["blocks.0.attention_norm.scale"] == 1).all()
    assert (folded["blocks.0.feed_forward_norm.scale"] == 1).all() == is_folded
    logits = jax.jit(lambda parameters: assemble(model, parameters)(IDS))
    np.testing.assert_allclose(logits(folded), logits(parameters), atol=1e-4)


def test_a_role_is_found_under_every_name_that_its_parameter_has():
    role = role_of(MODERN, "blocks.1.feed_forward.down.kernel")
    assert (role.group, role.sharding) == ("matrices", ("tensor", "fsdp"))
    [stacked] = stack_layers({"blocks.1.feed_forward.down.kernel": np.zeros(1)})
    for name in (stacked, f"reference.{stacked}", "reference.blocks.0.feed_forward.down.kernel"):
        assert role_in_state(MODERN, name) == role
    assert role_in_state(MODERN, "blocks.*.feed_forward.down.lora_a").group == "adapters"


def test_a_parameter_starts_from_its_own_initialiser():
    def threes(random, shape, config):
        return np.full(shape, 3 * config.layers)

    model = with_layer(gated, gate=plugin.Role(threes, "others")).model_copy(update={"layers": 2})
    values = initial_parameters(model, seed=0)["blocks.1.feed_forward.gate"]
    assert values.dtype == np.float32 and (values == 6).all()


def test_a_parameter_with_no_role_is_refused():
    @plugin.feed_forward("bare")
    class Bare(plugin.FeedForward):
        def __init__(self, config, dtype):
            self.weights = nnx.Param(jnp.ones(config.width))

    with pytest.raises(UserError, match=r"feed_forward\.weights has no role"):
        initial_parameters(MODERN.model_copy(update={"feed_forward": "bare"}), seed=0)


def test_an_auxiliary_loss_of_a_whole_batch_is_refused():
    model = with_layer(lambda up, gate, x: (up(x), plugin.Auxiliary(loss=x.mean())))
    with pytest.raises(UserError, match="one number for each sequence"):
        jax.eval_shape(assemble(model, random_parameters(model)), IDS)


def test_auxiliaries_are_weighed_by_each_rows_scored_tokens():
    loss_mask = np.array([[1, 1, 1], [1, 0, 0], [0, 0, 0]], bool)
    one_layer = np.array([1, 10, np.nan])
    two_in_a_scan = np.array([[2, 20, np.nan], [3, 30, np.nan]])
    parts = [plugin.Auxiliary(each, {"load": each}) for each in (one_layer, two_in_a_scan)]
    sums = jax.jit(summed_auxiliaries)(parts, loss_mask)
    assert sums == pytest.approx({"auxiliary_loss": 3 * 6 + 60, "load": 3 * 2 + 20})
    with pytest.raises(UserError, match="the batch's own rows"):
        summed_auxiliaries(parts, loss_mask[:1])


def test_a_mask_that_could_leave_a_token_nothing_to_see_is_refused():
    @plugin.mask("earlier")
    class Earlier(plugin.MaskRule):
        def sees(self, query, key):
            return key < query

    with pytest.raises(UserError, match="must let each token see itself"):
        initial_parameters(MODERN.model_copy(update={"mask": "earlier"}), seed=0)
    with pytest.raises(UserError, match=r"permutation model takes no model\.mask"):
        Config(model=XLNET).changed({"model.mask": "earlier"})


RULE = """
from lm import plugin

@plugin.mask("near")
class Near(plugin.MaskRule):
    def sees(self, query, key):
        return query - key < {}
"""


def test_edited_code_gives_another_fingerprint(forget):  # noqa: F811
    model, found = MODERN.model_copy(update={"mask": "near"}), []
    for reach in (2, 30, 2):
        forget()
        registry.load_plugin(str(write("near.py", RULE.format(reach))))
        found.append(fingerprints(model, {}, byte_tokenizer()))
    assert found[0] == found[2] != found[1]
