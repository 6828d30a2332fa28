import jax.numpy as jnp
import numpy as np

from ccvjax import layers as L
from tests.support.checks import assert_close, normal
from tests.support.layers import gradient, run


def test_the_combination_becomes_doubly_stochastic():
    _, _, combination = run(L.HyperConnection(3), normal(0, 15), np.ones(3), np.zeros(15))

    for axis in (0, 1):
        assert_close(combination.reshape(3, 3).sum(axis), np.ones(3))


def test_expand_uses_the_transposed_combination_and_has_its_gradients():
    layer = L.HyperConnection(2, operation="expand")
    inputs = [np.float32(x) for x in ([100], [[1], [10]], [1, 2], [1, 2, 3, 4])]

    y = run(layer, *map(jnp.bfloat16, inputs))

    assert (y.dtype, y.tolist()) == (jnp.bfloat16, [[131], [242]])
    assert gradient(layer, *inputs) == [[3], [[3], [7]], [100, 100], [1, 1, 10, 10]]
