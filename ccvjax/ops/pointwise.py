"""Elementwise functions that keep only their input, or nothing, for the backward pass."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ccvjax.ops.arrays import widen

# Recomputing costs less than writing each intermediate array out and reading it back.
_recomputed = functools.partial(jax.checkpoint, prevent_cse=False)


def gelu(x: Array, tanh: bool) -> Array:
    def exact(x: Array) -> Array:
        return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))

    function = jax.nn.gelu if tanh else exact
    return _recomputed(lambda x: function(widen(x)).astype(x.dtype))(x)


def swish(x: Array, beta: float) -> Array:
    return _recomputed(lambda x: (widen(x) * jax.nn.sigmoid(beta * widen(x))).astype(x.dtype))(x)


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
        return (widen(x) * jnp.where(keep, 1 / (1 - rate) if rate < 1 else 0.0, 0)).astype(x.dtype)

    return drop(x, jax.random.bits(key, (2,), jnp.uint32))


def _scramble(bits: Array) -> Array:
    """MurmurHash3's finaliser: each input bit flips each output bit half of the time."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
