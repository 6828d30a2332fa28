import jax
import numpy as np
import pytest

from ccvjax import layers as L


@pytest.mark.parametrize("entirety", [False, True])
def test_training_drops_at_the_rate_and_the_gradient_uses_the_same_mask(entirety):
    layer, x = L.Dropout(0.75, entirety), np.full((2, 25), 3.0)

    def draw(key):
        y, pull_back = jax.vjp(lambda x: layer.apply({}, x, train=True, rngs={"dropout": key}), x)
        return y, *pull_back(np.ones_like(x))

    y, gradient = jax.device_get(jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(0), 4000)))

    assert np.unique(y).tolist() == [0, 12]
    assert (y == 0).mean() == pytest.approx(0.75, abs=0.03)
    assert (y == y[:, :1, :1]).all() == entirety
    np.testing.assert_array_equal(gradient, y / 3)
