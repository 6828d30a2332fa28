import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ccvjax import ops
from tests.support.checks import assert_close, assert_transforms, normal, value_and_gradients
from tests.support.windows import pool_loop, windows

POOLS = {"max": ops.max_pool, "avg": ops.avg_pool}
BACKENDS = [None, "reference"]


def row(*values):
    return np.array(values, np.float32).reshape(1, -1, 1)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", POOLS)
@settings(max_examples=6)
@given(window=windows(pooling=True), channels=st.sampled_from([3, 16]))
@example(window=((7, 8), (3, 3), {"strides": (2, 2), "padding": ((1, 1), (2, 1))}), channels=16)
@example(window=((9, 8), (5, 5), {"strides": (1, 2), "padding": ((2, 2), (1, 3))}), channels=16)
@example(window=((11, 13), (5, 6), {"strides": (5, 6), "padding": ((0, 0), (0, 0))}), channels=3)
def test_values_and_gradients_equal_a_loop(kind, backend, window, channels):
    spatial, size, options = window
    # Rounded, so that many maxima tie.
    x = normal(0, 2, *spatial, channels).round()
    pool = functools.partial(POOLS[kind], window=size, backend=backend, **options)
    assert_close(value_and_gradients(pool, x), pool_loop(kind, x, size, **options))


@pytest.mark.parametrize("backend", BACKENDS)
def test_padding_takes_no_part(backend):
    options = {"strides": 1, "padding": 1, "backend": backend}
    assert ops.max_pool(row(-1, -5, -3), 2, **options).ravel().tolist() == [-1, -1, -3, -3]
    assert_close(ops.avg_pool(row(2, 4, 9), 3, **options).ravel(), np.array([3, 5, 6.5]))


@pytest.mark.parametrize("kind", POOLS)
def test_an_empty_batch_has_an_empty_gradient(kind):
    x = np.zeros((0, 6, 16), np.float32)
    assert (
        jax.eval_shape(jax.grad(lambda x: POOLS[kind](x, 3, padding=1).sum()), x).shape == x.shape
    )


def test_tied_maxima_share_the_gradient():
    gradient = jax.grad(lambda x: ops.max_pool(x, 2).sum())(row(7, 7, 1, 2, 9))
    assert gradient.ravel().tolist() == [0.5, 0.5, 0, 1, 0]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("window", [2, 16, 64])
@pytest.mark.parametrize("kind", POOLS)
def test_nan_reaches_its_own_window_only(kind, window, backend):
    x = np.ones((4, 64, 64, 8), np.float32)
    x[0, 0, 1, 0] = np.nan
    y = jax.jit(functools.partial(POOLS[kind], window=window, backend=backend))(x)
    assert np.argwhere(np.isnan(y)).tolist() == [[0, 0, 0, 0]]


@pytest.mark.parametrize("window", [None, (0, 0)])
def test_a_window_may_span_the_image(window):
    x = np.arange(12, dtype=np.uint8).reshape(1, 3, 4, 1)
    assert ops.max_pool(x, window).tolist() == [[[[11]]]]
    assert_close(ops.avg_pool(x, window), np.full((1, 1, 1, 1), 5.5))


@pytest.mark.parametrize("padding", [0, (1, 1)])
def test_a_bfloat16_maximum_is_one_of_its_inputs(padding):
    column = jnp.array([-3.14, -2.7, -np.inf, np.nan, 1e38, 0.3], jnp.bfloat16)
    pool = functools.partial(ops.max_pool, window=2, padding=padding)
    y = jax.jit(pool)(jnp.tile(column[None, :, None], 16))
    expected = column[np.array([0, 1, 3, 5] if padding else [1, 3, 4])]
    assert y.dtype == jnp.bfloat16
    np.testing.assert_array_equal(np.float32(y[0, :, 9]), np.float32(expected))


def test_bfloat16_is_summed_in_float32():
    x = jnp.full((1, 40, 40, 2), 3, jnp.bfloat16)
    for pool in POOLS.values():
        y, (gradient,) = value_and_gradients(functools.partial(pool, window=None), x)
        assert y.dtype == gradient.dtype == jnp.bfloat16
        assert y.ravel().tolist() == [3, 3]


@pytest.mark.parametrize("kind", POOLS)
def test_every_transformation_works(kind):
    pool = functools.partial(POOLS[kind], window=3, strides=2, padding=1)
    reference = functools.partial(pool, backend="reference")
    assert_transforms(pool, reference, (normal(0, 4, 6, 16),), (True,))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 2, "padding": 2}, "nothing but padding"),
        ({"window": 5}, "does not fit"),
        ({"window": (2, 2, 2)}, "for 3 spatial axes"),
        ({"window": 2.0}, "must be integers"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        ops.max_pool(np.zeros((1, 4, 4, 1)), **options)


@pytest.mark.parametrize(("window", "channels"), [(2, 8), (3, 8), (3, 16), (6, 16), (36, 8)])
def test_no_gradient_is_lost_when_xla_recomputes_the_input(window, channels):
    def pooled(shift, x, gain):
        return ops.max_pool(jnp.maximum(x * gain + shift, -9), window, strides=2, padding=1).mean()

    gradient = jax.jit(jax.grad(pooled))(0.3, normal(0, 2, 36, 36, channels), normal(1, channels))
    assert_close(gradient, np.float32(1))


@pytest.mark.parametrize("side", [9, 40])
def test_a_global_maximum_keeps_its_gradient_when_xla_recomputes_the_input(side):
    pooled = jax.grad(lambda shift, x, gain: ops.max_pool(x * gain + shift, None).mean())
    assert_close(jax.jit(pooled)(0.3, normal(0, 8, side, side, 8), normal(1, 8)), np.float32(1))
