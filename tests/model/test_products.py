import jax
import jax.numpy as jnp
import numpy as np

from lm.model.products import einsum_float32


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
