"""Functions that XLA's CPU back end computes slowly, in short forms that fill vectors.

Each is within a few units in the last place of float32. Other devices and float64 get JAX's own.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32

from ccvjax import context
from ccvjax.ops.arrays import is_float, narrow, widen

# XLA keeps its own sigmoid of fewer elements on one thread, and would wake another for a series.
_FEWEST_SIGMOIDS = 2**16

# Minimax fits: eʳ for |r| ≤ ln 2 / 2, within 1e-7, and (Φ(x) − ½) / x as a quotient in x².
_EXPONENTIAL = (1, 0.999999707, 0.499991483, 0.166676376, 0.0418980987, 0.00829028375)
_NORMAL_ABOVE = (0.398942245, 0.033372699, 4.65087508e-3, 1.64325916e-4, 6.35999133e-6, 2.3386e-8)
_NORMAL_BELOW = (1, 0.25031904, 0.0283789441, 1.85900517e-3, 7.24012527e-5, 1.21656678e-6)
# Abramowitz and Stegun, 26.2.17: Φ(−x) / φ(x) as a series in 1 / (1 + 0.2316419 · x).
_MILLS_RATIO = (0.31938153, -0.356563782, 1.781477937, -1.821255978, 1.330274429)
# Beyond this, Φ is within 4e-8 of 0 or 1.
_NORMAL_REACH = 5.4
# ln 2 in parts. The first has 9 bits.
_LN2 = (355 / 2**9, math.log(2) - 355 / 2**9)
# A sum with this is a whole number, and its lowest bits are a float's exponent.
_ROUNDER = np.float32(1.5 * 2**23 + 127)


def _is_slow(x: Array) -> bool:
    return context.platform() == "cpu" and is_float(x) and x.dtype.itemsize <= 4


def _series(x: Array, coefficients: Sequence[float]) -> Array:
    *lower, highest = coefficients
    return functools.reduce(lambda y, c: y * x + c, reversed(lower), jnp.full_like(x, highest))


def _exp(x: Array) -> Array:
    """`eˣ` for `x` from −88, which gives 0, to 88.3. From there to 89 it gives ∞."""
    bits = (x * (1 / math.log(2)) + _ROUNDER).view(jnp.int32)
    twos = (bits - _ROUNDER.view(np.int32)).astype(jnp.float32)
    rest = x - twos * _LN2[0] - twos * _LN2[1]
    return _series(rest, _EXPONENTIAL) * (bits << 23).view(jnp.float32)


def _decay(x: Array) -> Array:
    """`e⁻ˣ` for `x` above −89. A selection is one instruction, where `jnp.minimum` is several."""
    return _exp(-jnp.where(x > 88, 88, x))


def _has_slow_sigmoid(x: Array) -> bool:
    is_large = isinstance(x.size, int) and x.size >= _FEWEST_SIGMOIDS
    return _is_slow(x) and is_large and x.dtype == jnp.float32


def sigmoid(x: Array) -> Array:
    """`1 / (1 + e⁻ˣ)`."""
    return _sigmoid(x, -89) if _has_slow_sigmoid(x) else jax.nn.sigmoid(x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
@functools.partial(jax.jit, static_argnums=1)
def _sigmoid(x: Array, floor: float) -> Array:
    return 1 / (1 + _decay(jnp.where(x < floor, floor, x)))


@_sigmoid.defjvp
def _sigmoid_tangent(floor: float, primals: Any, tangents: Any) -> tuple[Array, Array]:
    y = _sigmoid(*primals, floor)
    return y, tangents[0] * (y * (1 - y))


def times_sigmoid(x: Array, beta: float) -> Array:
    """`x · σ(beta · x)`."""
    return _times_sigmoid(x, beta) if _has_slow_sigmoid(x) else x * jax.nn.sigmoid(beta * x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _times_sigmoid(x: Array, beta: float) -> Array:
    return x * _sigmoid(beta * x, -89)


@_times_sigmoid.defjvp
def _times_sigmoid_tangent(beta: float, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # Another floor gives the same values, and keeps XLA from holding them between the passes.
    z = beta * primals[0]
    gate = _sigmoid(z, -88.75)
    return _times_sigmoid(*primals, beta), tangents[0] * (gate + z * (gate * (1 - gate)))


@jax.custom_jvp
@jax.jit
def times_normal_cdf(x: Float32[Array, "*shape"]) -> Array:
    """`x · Φ(x)`, with Φ within 2e-7."""
    square = x * x
    fitted = 0.5 + x * _series(square, _NORMAL_ABOVE) / _series(square, _NORMAL_BELOW)
    return x * jnp.where(square > _NORMAL_REACH**2, jnp.where(x > 0, 1, 0), fitted)


@jax.custom_jvp
@jax.jit
def _its_slope(x: Array) -> Array:
    """`Φ(x) + x · φ(x)`. It shares no step with the value, which XLA would keep in memory."""
    density, t = _normal_density(x), 1 / (1 + 0.2316419 * abs(x))
    tail = density * t * _series(t, _MILLS_RATIO)
    return jnp.where(x > 0, 1 - tail, tail) + x * density


@jax.custom_jvp
def _normal_density(x: Array) -> Array:
    return _decay(0.5 * (x * x)) * (2 * math.pi) ** -0.5


times_normal_cdf.defjvps(lambda t, _, x: t * _its_slope(x))
_its_slope.defjvps(lambda t, _, x: t * ((2 - x * x) * _normal_density(x)))
_normal_density.defjvps(lambda t, y, x: t * (-x * y))


def softplus(x: Array) -> Array:
    """`ln(1 + eˣ)`."""
    return narrow(_softplus(widen(x)), x.dtype) if _is_slow(x) else jax.nn.softplus(x)


@jax.custom_jvp
@jax.jit
def _softplus(x: Array) -> Array:
    # ln(1 + u) is 2 · atanh(u / (2 + u)), and that quotient is at most a third.
    small = _decay(abs(x))
    ratio = small / (1 + small / 2)
    terms = [1 / ((2 * i + 1) * 4**i) for i in range(7)]
    return jnp.maximum(x, 0) + ratio * _series(ratio * ratio, terms)


_softplus.defjvps(lambda t, _, x: t * sigmoid(x))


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
