"""Compares 16-bit segmented operations with the reference in float32."""

import jax
import jax.numpy as jnp
import numpy as np

from ccvjax.ops.segmented.routing import run_experts
from tests.support.checks import normal
from tests.support.kernels import ON_GPU, REFERENCE


def assert_near_float32(backend, f, arrays, dtype):
    """`f` and its gradients for the last of `arrays`. A GPU repeats them, to show races."""

    def passes(backend, dtype):
        @jax.jit
        def run(*arrays):
            with backend.context():
                y, pull_back = jax.vjp(f, *(x.astype(dtype) for x in arrays[:-1]))
            return y, *pull_back(arrays[-1].astype(dtype))

        return lambda: run(*arrays)

    arrays = [jnp.asarray(x, dtype) for x in arrays]
    with jax.default_matmul_precision("highest"):
        expected = passes(REFERENCE, jnp.float32)()
    run = passes(backend, dtype)
    first = run()
    for mine, wanted in zip(first, expected, strict=True):
        assert _gap(mine, wanted) <= 2 * jnp.finfo(dtype).eps
    for _ in range(20 * ON_GPU):
        assert all(_gap(again, mine) == 0 for again, mine in zip(run(), first, strict=True))


@jax.jit
def _gap(actual, expected):
    """The largest difference, as a share of the largest value. It is NaN if either holds one."""
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    return abs(actual - expected).max() / abs(expected).max()


def assert_mixture_is_right(backend, tokens, width, hidden, experts, top_k, clamp, dtype):
    random = np.random.default_rng(0)
    # Uneven, with nothing for the first expert. Every seventh token is padding that holds NaN.
    scores = random.gumbel(size=(tokens, experts)) + np.array([-99, *normal(0, experts - 1)])
    real = np.arange(tokens)[:, None] % 7 > 0
    chosen = np.where(real, np.argsort(-scores)[:, :top_k], experts).astype(np.int32)
    shapes = (experts, width, hidden), (experts, width, hidden), (experts, hidden, width)
    arrays = [
        np.where(real, normal(1, tokens, width), np.nan),
        random.uniform(size=chosen.shape),
        *(normal(seed, *shape) / shape[1] ** 0.5 for seed, shape in enumerate(shapes, 2)),
        normal(5, tokens, width),
    ]

    def mixture(x, weights, *kernels):
        return run_experts(x, jnp.asarray(chosen), weights.astype(jnp.float32), *kernels, clamp)

    assert_near_float32(backend, mixture, arrays, dtype)
