"""Functions that XLA's CPU back end computes one element at a time, in forms that fill vectors.

Each is within a few units in the last place of float32. Other devices and float64 get JAX's own.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ccvjax import context
from ccvjax.ops.arrays import is_float, narrow, widen

# With fewer elements, a sine costs less than checking the size of its arguments.
_FEWEST_ANGLES = 2048
_LARGEST_ANGLE = 2.0**15
# π / 2 in parts. The first three have 9 bits, so their products with a count of turns are exact.
_EXACT_PARTS = (402 / 2**8, 507 / 2**20, 337 / 2**30)
_QUARTER_TURN = (*_EXACT_PARTS, math.pi / 2 - sum(_EXACT_PARTS))


def _is_slow(x: Array) -> bool:
    return context.platform() == "cpu" and is_float(x) and x.dtype.itemsize <= 4


def _series(x: Array, coefficients: Sequence[float]) -> Array:
    *lower, highest = coefficients
    return functools.reduce(lambda y, c: y * x + c, reversed(lower), jnp.full_like(x, highest))


def sine(x: Array, quarters: int = 0) -> Array:
    """`sin(x + quarters · π / 2)`: the cosine for `quarters=1`."""
    is_large = isinstance(x.size, int) and x.size >= _FEWEST_ANGLES
    if not (_is_slow(x) and is_large and jax.__version_info__ < (0, 12)):
        return _library_sine(x, quarters)
    return narrow(_sine(widen(x), quarters), x.dtype)


def _library_sine(x: Array, quarters: int) -> Array:
    y = jnp.cos(x) if quarters % 2 else jnp.sin(x)
    return -y if quarters % 4 > 1 else y


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
@functools.partial(jax.jit, static_argnums=1)
def _sine(x: Array, quarters: int) -> Array:
    def by_series(x: Array) -> Array:
        turns = jnp.round(x * (2 / math.pi))
        rest = functools.reduce(lambda rest, part: rest - turns * part, _QUARTER_TURN, x)
        even, odd = (
            _series(rest * rest, [(-1) ** i / math.factorial(2 * i + first) for i in range(6)])
            for first in (0, 1)
        )
        quadrant = turns.astype(jnp.int32) + quarters
        y = jnp.where(quadrant & 1, even, odd * rest)
        return jnp.where(quadrant & 2, -y, y)

    library = functools.partial(_library_sine, quarters=quarters)
    return lax.cond(abs(x).max() < _LARGEST_ANGLE, by_series, library, x)


_sine.defjvp(lambda quarters, x, t: (_sine(x[0], quarters), t[0] * _sine(x[0], quarters + 1)))


def softplus(x: Array) -> Array:
    """`ln(1 + eˣ)`."""
    return narrow(_softplus(widen(x)), x.dtype) if _is_slow(x) else jax.nn.softplus(x)


@jax.custom_jvp
@jax.jit
def _softplus(x: Array) -> Array:
    # ln(1 + u) is 2 · atanh(u / (2 + u)), and that quotient is at most a third.
    small = jnp.exp(-abs(x))
    ratio = small / (1 + small / 2)
    terms = [1 / ((2 * i + 1) * 4**i) for i in range(7)]
    return jnp.maximum(x, 0) + ratio * _series(ratio * ratio, terms)


_softplus.defjvps(lambda t, _, x: t * jax.nn.sigmoid(x))


def power(x: Array, exponent: float) -> Array:
    """`x` to a constant power. A fraction adds a relative error of up to `10⁻⁷ · |ln x|`."""
    if float(exponent).is_integer():
        # A whole power is a few products, and has a finite gradient at 0.
        return x ** int(exponent)
    return _power(x, exponent) if _is_slow(x) else x**exponent


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _power(x: Array, exponent: float) -> Array:
    # Both parts have one sign, so 0 never meets ∞.
    fraction, whole = math.modf(exponent)
    root = {0.5: jnp.sqrt, -0.5: lax.rsqrt}.get(fraction, lambda x: jnp.exp(fraction * jnp.log(x)))
    return x ** int(whole) * root(x)


_power.defjvp(lambda e, x, t: (_power(x[0], e), t[0] * (e * _power(x[0], e - 1))))
