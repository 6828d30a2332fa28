import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ccvjax.ops.matmul import matmul, times_kernel
from ccvjax.ops.products import wide_matmul
from tests.support.checks import assert_close, normal, value_and_gradients


@pytest.mark.parametrize(
    ("left", "right", "stored"),
    [
        ((70, 5), (5, 3), np.float32),
        ((1, 5), (5, 3), jnp.bfloat16),
        ((2, 4, 5), (2, 5, 3), jnp.bfloat16),
    ],
)
def test_bfloat16_products_and_their_gradients(left, right, stored):
    a, b = (
        normal(0, *left, dtype=jnp.bfloat16),
        normal(1, *right, dtype=jnp.bfloat16).astype(stored),
    )
    y, gradients = value_and_gradients(matmul, a, b, normal(2, 3))

    a64, b64, g = np.float64(a), np.float64(b), np.float64(normal(7, *y.shape, dtype=jnp.bfloat16))
    assert [x.dtype for x in (y, *gradients)] == [jnp.bfloat16, jnp.bfloat16, stored, np.float32]
    expected = a64 @ b64 + normal(2, 3), g @ b64.mT, a64.mT @ g, g.reshape(-1, 3).sum(0)
    assert_close((y, *gradients), expected, 3e-2)


def test_a_bfloat16_product_may_be_transposed_afterwards():
    a, b = (normal(seed, 2, 40, 40, dtype=jnp.bfloat16) for seed in (0, 1))

    def both(a, b):
        return wide_matmul(a[0], b[0]).T, jax.vmap(wide_matmul)(a, b).mT

    expected = (np.float64(a) @ np.float64(b)).mT
    assert_close(jax.jit(both)(a, b), (expected[0], expected))


def test_one_row_against_a_transposed_table():
    x, table = normal(0, 1, 40, dtype=jnp.bfloat16), normal(1, 50, 40, dtype=jnp.bfloat16)
    y, gradients = value_and_gradients(lambda x, t: matmul(x, t.T), x, table)

    x, table, g = map(np.float64, (x, table, normal(7, 1, 50, dtype=jnp.bfloat16)))
    assert_close((y, *gradients), (x @ table.T, g @ table, g.T @ x), 2e-2)


def test_a_bfloat16_product_has_forward_mode():
    x = jnp.full((2, 2), 3, jnp.bfloat16)
    slope = jax.jit(lambda x: jax.jvp(matmul, (x, x), (x, x))[1])(x)
    assert slope.tolist() == [[36, 36], [36, 36]]


@pytest.mark.parametrize(("inputs", "transposed"), [(514, False), (513, False), (513, True)])
def test_one_vector_times_a_large_kernel(inputs, transposed):
    x, kernel, bias = normal(0, 1, inputs), normal(1, inputs, 515), normal(2, 515)

    y, gradients = value_and_gradients(
        lambda *args: times_kernel(*args, transposed), x, kernel, bias
    )

    g = normal(7, 1, 515)
    assert_close((y, *gradients), (x @ kernel + bias, g @ kernel.T, x.T @ g, g[0]))
