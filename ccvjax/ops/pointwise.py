"""Elementwise functions that keep only their input, or nothing, for the backward pass."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ccvjax import context
from ccvjax.ops.arrays import narrow, widen

_LARGE_LOOP = 2**17

# Recomputing costs less than writing each intermediate array out and reading it back.
_recomputed = functools.partial(jax.checkpoint, prevent_cse=False)


def widely(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)`, worked in at least float32 and rounded once."""
    dtype = jnp.result_type(*arrays)
    if dtype.itemsize >= 4:
        return function(*arrays)
    return narrow(_recomputed(lambda *xs: function(*map(widen, xs)))(*arrays), dtype)


def vectorised(y: Array) -> Array:
    """`y`, the result of elementwise steps that involve no constant.

    XLA's CPU back end gives a loop without any broadcast to an emitter of under half the speed.
    """
    is_large = isinstance(y.size, int) and y.size >= _LARGE_LOOP
    if context.platform() != "cpu" or y.dtype != jnp.float32 or not is_large:
        return y
    return y * lax.optimization_barrier(jnp.ones((), y.dtype))


def gelu(x: Array, tanh: bool) -> Array:
    def exact(x: Array) -> Array:
        return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))

    return widely(_recomputed(jax.nn.gelu if tanh else exact), x)


def swish(x: Array, beta: float) -> Array:
    return widely(_recomputed(lambda x: x * jax.nn.sigmoid(beta * x)), x)


def dropout(x: Array, key: Array, rate: float, mask_shape: tuple[int, ...]) -> Array:
    """Zeroes each element with probability `rate`, and scales the rest by `1 / (1 − rate)`.

    The mask is a hash of each element's position under the key, so it is the same on any number
    of devices, and the backward pass computes it again instead of storing it.
    """

    @_recomputed
    def drop(x: Array, secrets: Array) -> Array:
        position = lax.iota(jnp.uint32, math.prod(mask_shape)).reshape(mask_shape)
        noise = _scramble(_scramble(position + secrets[0]) ^ secrets[1])
        keep = noise >= jnp.uint32(min(round(rate * 2**32), 2**32 - 1))
        # A product, unlike a selection, lets no NaN vanish.
        return narrow(widen(x) * jnp.where(keep, 1 / (1 - rate) if rate < 1 else 0.0, 0), x.dtype)

    return drop(x, jax.random.bits(key, (2,), jnp.uint32))


def _scramble(bits: Array) -> Array:
    """MurmurHash3's finaliser: each input bit flips each output bit half of the time."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
