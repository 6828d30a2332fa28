import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ccvjax.ops.arrays import narrow
from ccvjax.ops.elementary import power, sine, softplus
from ccvjax.ops.extremes import place_of

RANDOM = np.random.default_rng(0)


def value_and_slope(function, x):
    return jax.jit(lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),)))(x)


def test_sines_are_precise_near_their_zeros_and_for_any_angle():
    both = jax.jit(lambda x: jax.jvp(sine, (x,), (jnp.ones_like(x),)))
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
def test_the_first_extreme_or_nan_is_found_in_a_large_array(reduce, find, axis):
    x = np.float32(RANDOM.integers(-20, 20, (70, 90)))
    x[3], x[:, 4], x[5, [7, 60]], x[[9, 50], 11] = -np.inf, np.inf, np.nan, np.nan
    found = jax.jit(lambda x: place_of(reduce, x, axis))(x)
    np.testing.assert_array_equal(found, find(x, axis, keepdims=True))
