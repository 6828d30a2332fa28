"""Segmented operations on a GPU, at sizes where each core takes many pieces and races show."""

import jax.numpy as jnp
import numpy as np
import pytest

from ccvjax import ops
from tests.support.checks import normal
from tests.support.experts import assert_mixture_is_right, assert_near_float32
from tests.support.kernels import GPU, XLA, every_backend, needs_gpu

pytestmark = needs_gpu

# rows, inputs, features, experts, type
PRODUCTS = {
    "many experts": (32768, 1024, 512, 128, jnp.bfloat16),
    "odd sizes": (9000, 704, 300, 200, jnp.float16),
    "kernels beyond L2": (7001, 2048, 4608, 4, jnp.bfloat16),
    "decoding": (13, 2048, 768, 32, jnp.float16),
}
# tokens, width, hidden, experts, top_k, clamp, type
MIXTURES = {
    "wide": (4099, 2048, 768, 16, 4, None, jnp.bfloat16),
    "narrow": (8192, 1024, 512, 32, 4, None, jnp.float16),
    "odd sizes": (3000, 328, 1000, 70, 3, 9.0, jnp.float16),
    "kernels beyond L2": (2500, 1920, 4608, 4, 2, 9.0, jnp.bfloat16),
    "decoding": (5, 1024, 512, 32, 2, None, jnp.bfloat16),
}


@every_backend(GPU, XLA)
@pytest.mark.parametrize("case", PRODUCTS)
def test_products(backend, case):
    """Experts serve several runs or none, and the rows left over hold NaN."""
    rows, inputs, features, experts, dtype = PRODUCTS[case]
    random, served = np.random.default_rng(0), rows * 19 // 20
    counts = random.multinomial(served, random.dirichlet(np.full(2 * experts, 0.5)))
    indices = random.integers(1, experts, len(counts))
    x, g = normal(0, rows, inputs), normal(1, rows, features)
    x[served:] = g[served:] = np.nan
    arrays = x, normal(2, experts, inputs, features) / inputs**0.5, g
    assert_near_float32(
        backend, lambda *a: ops.segmented_matmul(*a, counts, indices=indices), arrays, dtype
    )


@every_backend(GPU, XLA)
@pytest.mark.parametrize("case", MIXTURES)
def test_mixtures(backend, case):
    assert_mixture_is_right(backend, *MIXTURES[case])
