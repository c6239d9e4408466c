"""Each kernel against attention in NumPy, under each kind of mask, at a length past 512."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from scipy.special import softmax

from lm.model.attention import Attention, attend
from lm.model.kernels import blocked, cudnn, paged, splash
from lm.model.layers import NO_DROPOUT, Dropout
from lm.model.masks import CAUSAL, Mask, MaskRule
from lm.model.parameters import assemble
from lm.model.side_inputs import Attended, SideInputs
from lm.model.similarity import dot, scaled_dot
from lm.training.parallel.mesh import AXES, MeshHints
from tests.helpers import GPT2, MODERN, random_parameters

TIME = 640
RANDOM = np.random.default_rng(0)
Q, K, V, COTANGENT = (RANDOM.normal(size=(2, n, TIME, 64)).astype("f4") for n in (4, 2, 2, 4))
DOCUMENTS = np.stack([np.searchsorted(ends, range(TIME)) for ends in ([99, 530], [300])]).astype(
    "i4"
)
SCATTERED = (RANDOM.random((1, TIME, TIME)) < 0.5) | np.eye(TIME, dtype=bool)
EARLIER = np.arange(TIME)[:, None] >= np.arange(TIME)
TOGETHER = DOCUMENTS[:, :, None] == DOCUMENTS[:, None]
POSITIONS = np.tile(np.arange(TIME, dtype="i4"), (2, 1))


class Near(MaskRule):
    def sees(self, query, key):
        return query - key < 100


MASKS = {  # and what each should let a query see
    "causal": (CAUSAL, EARLIER),
    "full": (Mask(), EARLIER | True),
    "documents": (Mask(causal=True, segment_ids=DOCUMENTS), EARLIER & TOGETHER),
    "whole documents": (Mask(segment_ids=DOCUMENTS), TOGETHER),
    "sources": (
        Mask(segment_ids=DOCUMENTS, key_segment_ids=DOCUMENTS[:, ::-1]),
        DOCUMENTS[:, :, None] == DOCUMENTS[:, None, ::-1],
    ),
    "dense": (Mask(dense=SCATTERED), SCATTERED),
    "rule": (CAUSAL.with_rule(Near(GPT2), POSITIONS, POSITIONS), np.triu(EARLIER, -99)),
}
masks = pytest.mark.parametrize("name", MASKS)


def by_the_formula(visible):
    """The output, and the gradients of its product with `COTANGENT`."""
    q, k, v = Q.astype(float), *(np.repeat(x, 2, axis=1).astype(float) for x in (K, V))
    weights = softmax(np.where(visible[..., None, :, :], q @ k.mT / 8, -np.inf), axis=-1)
    d_weights = COTANGENT @ v.mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(axis=-1, keepdims=True)) / 8
    shared = (d_scores.mT @ q, weights.mT @ COTANGENT)
    return weights @ v, d_scores @ k, *(x.reshape(2, 2, 2, TIME, 64).sum(axis=2) for x in shared)


def check(kernel, name):
    mask, visible = MASKS[name]

    @jax.jit
    def output_and_gradients(mask, *inputs):
        output, backward = jax.vjp(lambda *qkv: kernel(*qkv, mask, NO_DROPOUT, scaled_dot), *inputs)
        return output, *backward(COTANGENT)

    found = output_and_gradients(mask, Q, K, V)
    for ours, expected in zip(found, by_the_formula(visible), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=1e-4)


@masks
@pytest.mark.parametrize(
    "kernel", [attend, blocked.attend, cudnn.attend], ids=["plain", "blocked", "cudnn"]
)
def test_a_kernel_honours_the_mask(on_a_cpu, kernel, name):
    check(kernel, name)


@pytest.mark.parametrize("time", [1, 129, 301])
def test_blocked_attention_takes_a_last_block_that_is_short(time):
    def results(kernel):
        q, k, v, cotangent = (x[:, :, :time] for x in (Q, K, V, COTANGENT))
        output, backward = jax.vjp(lambda *x: kernel(*x, CAUSAL, NO_DROPOUT, scaled_dot), q, k, v)
        return output, *backward(cotangent)

    run = jax.jit(results, static_argnums=0)
    for found, expected in zip(run(blocked.attend), run(attend), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("table", "mask"),
    [
        (paged.SlotTable(*[None] * 5), MASKS["documents"][0]),
        (paged.SlotTable(*[None] * 5), MASKS["dense"][0]),
        (paged.PageTable(None, None), MASKS["documents"][0]),
        (paged.PageTable(None, None), Mask()),
    ],
)
def test_paged_attention_refuses_a_mask_that_its_table_cannot_tell(table, mask):
    with pytest.raises(ValueError, match=r"causal|each sequence alone"):
        table.attend(None, Q, K, V, mask, NO_DROPOUT, scaled_dot)


@pytest.mark.parametrize("name", ["causal", "full", "documents", "whole documents", "sources"])
def test_splash_honours_the_mask_when_interpreted(on_a_cpu, name):
    check(splash.attend, name)


@pytest.mark.parametrize("name", ["documents", "sources", "dense", "rule"])
def test_a_mesh_gives_each_device_its_own_rows_of_the_mask(name):
    mesh = Mesh(np.reshape(jax.devices(), (1, 2, 2)), AXES)
    check(MeshHints(mesh, {}).shard_attention(attend), name)


@pytest.mark.parametrize(
    "kernel", [blocked.attend, cudnn.attend, splash.attend], ids=["blocked", "cudnn", "splash"]
)
def test_a_fused_kernel_refuses_what_it_cannot_do(on_a_cpu, kernel):
    dropout = Dropout(0.1, jax.random.split(jax.random.key(0), 2))
    cases = [(K, CAUSAL, dropout, scaled_dot), (K, CAUSAL, NO_DROPOUT, dot)]
    cases += [(K[:, :, :128], CAUSAL, NO_DROPOUT, scaled_dot)]
    if kernel is splash.attend:
        cases += [(K, MASKS[name][0], NO_DROPOUT, scaled_dot) for name in ("dense", "rule")]
    for keys, *others in cases:
        with pytest.raises(ValueError, match=r"takes no|need a dense mask"):
            kernel(Q, keys, keys, *others)


@pytest.mark.parametrize("config", [GPT2, MODERN], ids=["learned", "rotary"])
def test_packed_documents_get_the_activations_that_each_would_alone(config):
    decoder, ids = assemble(config, random_parameters(config)), RANDOM.integers(257, size=(2, 9))
    mask = Mask(causal=True, segment_ids=np.repeat([[0, 1]], 9, axis=1))
    transform, positions = jax.jit(type(decoder).transform), np.arange(18)[None] % 9
    packed = transform(decoder, ids.reshape(1, 18), mask, positions=positions)
    np.testing.assert_allclose(packed, transform(decoder, ids), atol=1e-4)


def test_cross_attention_is_self_attention_that_sees_only_the_other_tokens():
    layer = assemble(MODERN, random_parameters(MODERN)).blocks[0].attention
    run, x = jax.jit(Attention.mix), RANDOM.normal(size=(2, 8, 32)).astype("f4")
    positions, first_five = np.arange(8)[None], np.broadcast_to(np.arange(8) < 5, (1, 8, 8))
    side = SideInputs(positions, Mask(dense=first_five))
    expected = jax.jit(Attention.__call__)(layer, x.reshape(16, 32), side)
    source = Attended(x[:, :5].reshape(10, 32), positions[:, :5])
    found = run(layer, x[:, 5:].reshape(6, 32), source, SideInputs(positions[:, 5:], Mask()))
    np.testing.assert_allclose(
        found.reshape(2, 3, 32), expected.reshape(2, 8, 32)[:, 5:], atol=1e-5
    )
