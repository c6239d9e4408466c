import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lm.model.products import einsum_float32, matmul


def test_bfloat16_gives_float32_results_and_gradients_within_its_rounding():
    rng = np.random.default_rng(0)
    a, b = (jnp.asarray(rng.normal(size=(n, 16)), jnp.bfloat16) for n in (5, 7))
    upstream = rng.normal(size=(5, 7)).astype(np.float32)
    result, pull_back = jax.vjp(lambda a, b: einsum_float32("qd,kd->qk", a, b), a, b)
    a, b = np.asarray(a, float), np.asarray(b, float)
    np.testing.assert_allclose(result, a @ b.T, atol=1e-5)
    for found, expected in zip(pull_back(upstream), (upstream @ b, upstream.T @ a), strict=True):
        assert found.dtype == jnp.bfloat16
        assert np.linalg.norm(np.asarray(found, float) - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.both_jaxes
@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)])
def test_a_cpus_matmul_is_the_exact_product_of_its_operands_in_any_shape(transposed):
    """XLA has other kernels for vectors and for tiny matrices, and not all take bfloat16."""
    rng = np.random.default_rng(0)
    sizes = [(40, 9, 24), (200, 30, 8), (1, 16, 16), (16, 1, 16), (16, 16, 1), (3, 5, 2), (8, 8, 8)]
    pairs = [
        [rng.normal(size=(*batch, *shape)).astype(jnp.bfloat16) for shape in ((m, k), (k, n))]
        for batch in ((), (1,), (2, 3))
        for m, k, n in sizes
    ]
    transpose_a, transpose_b = transposed

    def product(a, b):
        a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
        return matmul(a, b, jnp.float32, transpose_a=transpose_a, transpose_b=transpose_b).mT

    products = jax.jit(lambda pairs: [product(*pair) for pair in pairs])(pairs)
    for found, (a, b) in zip(products, pairs, strict=True):
        np.testing.assert_allclose(found.mT, a.astype(float) @ b.astype(float), atol=1e-5)
