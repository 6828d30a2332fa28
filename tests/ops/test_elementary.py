import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ccvjax as cx
from ccvjax import layers as L
from ccvjax.ops.arrays import narrow
from ccvjax.ops.elementary import power, sigmoid, softplus, times_normal_cdf, times_sigmoid
from ccvjax.ops.extremes import place_of

RANDOM = np.random.default_rng(0)


def value_and_slope(function, x):
    return jax.jit(lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),)))(x)


def test_sines_are_precise_near_their_zeros_and_for_any_angle():
    both = jax.jit(lambda x: jax.jvp(lambda x: L.Sin().apply({}, x), (x,), (jnp.ones_like(x),)))
    near_zeros = np.arange(-20000, 20000, 13) * np.pi / 2
    usual = np.float32([0, 1e-20, np.nan, *near_zeros, *RANDOM.uniform(-32000, 32000, 3000)])
    for x in (usual, usual * np.float32(1e3)):
        exact = np.sin(np.float64(x)), np.cos(np.float64(x))
        np.testing.assert_allclose(both(x), exact, rtol=3e-7, atol=1e-11)
    assert both(usual)[1][0] == 1


def test_softplus_keeps_its_relative_precision_in_both_tails():
    x = np.float32([-np.inf, np.inf, np.nan, 0, *np.linspace(-80, 80, 1001)])
    with np.errstate(invalid="ignore"):
        exact = np.logaddexp(0, np.float64(x)), 1 / (1 + np.exp(-np.float64(x)))
    np.testing.assert_allclose(value_and_slope(softplus, x), exact, rtol=5e-7)


def test_sigmoid_keeps_its_relative_precision_and_saturates():
    x = np.float32([-np.inf, np.inf, np.nan, 0, -88.5, -1e30, *np.linspace(-87, 95, 2**16)])
    with np.errstate(over="ignore"):
        exact = 1 / (1 + np.exp(-np.float64(x)))
    y, slope = value_and_slope(sigmoid, x)
    np.testing.assert_allclose(y, exact, rtol=4e-7, atol=1e-38)
    np.testing.assert_allclose(slope, exact * (1 - exact), rtol=1e-6, atol=2e-7)
    x, exact = x[6:], exact[6:]
    y, slope = value_and_slope(lambda x: times_sigmoid(x, 2.0), x / 2)
    np.testing.assert_allclose(y, x / 2 * exact, rtol=5e-7, atol=1e-37)
    np.testing.assert_allclose(slope, exact * (1 + x * (1 - exact)), atol=3e-6)


def test_gelu_and_two_derivatives():
    x = np.float32([-1e9, 1e9, np.nan, 0, *np.linspace(-8, 8, 4001)])
    t = np.float64(x)
    density = np.exp(-t * t / 2) / math.sqrt(2 * math.pi)
    below = np.vectorize(math.erfc)(-t / math.sqrt(2)) / 2
    first = functools.partial(value_and_slope, times_normal_cdf)
    (y, slope), (_, curvature) = value_and_slope(first, x)
    assert np.nanmax(abs(y - t * below) - 3e-7 * abs(t)) <= 0
    np.testing.assert_array_equal(y[:4], [0, 1e9, np.nan, 0])
    exact = below + t * density, (2 - t * t) * density
    np.testing.assert_allclose((slope, curvature), exact, rtol=0, atol=4e-7)


@pytest.mark.parametrize("exponent", [1.7, 0.5, -2.3])
def test_fractional_powers_hold_at_zero_and_infinity(exponent):
    x = np.float32([0, np.inf, -1, np.nan, *np.logspace(-6, 6, 101)])
    with np.errstate(all="ignore"):
        exact = np.float64(x) ** exponent, exponent * np.float64(x) ** (exponent - 1)
    np.testing.assert_allclose(value_and_slope(lambda x: power(x, exponent), x), exact, rtol=2e-6)


def test_narrowing_rounds_ties_to_even_and_keeps_every_nan():
    high = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    x = (high | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).view(np.float32)
    rounded = jax.jit(lambda x: narrow(x, jnp.bfloat16))(x)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(np.float32(rounded), np.float32(x.astype(jnp.bfloat16)))


@pytest.mark.parametrize(
    ("reduce", "find", "axis"), [(jnp.max, np.argmax, -1), (jnp.min, np.argmin, 0)]
)
@pytest.mark.parametrize(
    ("platform", "dtype"), [(None, np.float32), ("cuda", np.float16), ("cuda", np.float64)]
)
def test_the_first_extreme_or_nan_is_found_in_a_large_array(reduce, find, axis, platform, dtype):
    x = RANDOM.integers(-20, 20, (70, 90)).astype(dtype)
    x[20], x[:, 20], x[20, 0], x[0, 20], x[30, 30] = 0, 0, -0.0, -0.0, -np.nan
    x[3], x[:, 4], x[5, [7, 60]], x[[9, 50], 11] = -np.inf, np.inf, np.nan, np.nan
    with cx.backend(None, platform), jax.enable_x64(dtype == np.float64):
        found = jax.jit(lambda x: place_of(reduce, x, axis))(x)
    np.testing.assert_array_equal(found, find(x, axis, keepdims=True))


@pytest.mark.parametrize(("reduce", "axes"), [(jnp.max, (1,)), (jnp.min, (0, 2))])
def test_a_large_extreme_keeps_nan_and_ties_share_its_tangent(reduce, axes):
    x, t = np.float32(RANDOM.integers(-99, 99, (2, 3, 523, 67)))
    x[0, 0, 0] = x[2, -1, -1] = x[1, 300, 5] = np.nan
    x[0, 7], x[1, :, 9] = np.inf, -np.inf
    layer = {jnp.max: L.ReduceMax, jnp.min: L.ReduceMin}[reduce](axes, keepdims=False)
    extreme = functools.partial(layer.apply, {})
    y, slope = jax.jit(lambda x, t: jax.jvp(extreme, (x,), (t,)))(x, t)
    exact = getattr(np, reduce.__name__)(x, axes, keepdims=True)
    np.testing.assert_array_equal(y, exact.squeeze(axes))
    with np.errstate(invalid="ignore"):
        shared = (t * (x == exact)).sum(axes) / (x == exact).sum(axes)
    np.testing.assert_allclose(slope, shared, rtol=1e-6)
