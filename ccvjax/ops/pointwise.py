"""Elementwise functions that keep only their input, or nothing, for the backward pass."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ccvjax import context
from ccvjax.ops.arrays import as_rows, narrow, widen
from ccvjax.ops.dispatch import unless_gpu
from ccvjax.ops.elementary import times_normal_cdf, times_sigmoid

# Recomputing costs less than writing each intermediate array out and reading it back.
recomputed = functools.partial(jax.checkpoint, prevent_cse=False)


def widely(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)`, worked in at least float32 and rounded once."""
    dtype = jnp.result_type(*arrays)
    if dtype.itemsize >= 4:
        return function(*arrays)

    def wide(*arrays: Array) -> Array:
        return function(*map(widen, arrays))

    return narrow((recomputed if unless_gpu() else _apart)(wide)(*arrays), dtype)


def _apart(function: Callable[..., Array]) -> Callable[..., Array]:
    """`recomputed` for a GPU, where XLA would share the intermediate arrays between the passes."""
    slope = recomputed(lambda primals, tangents: jax.jvp(function, primals, tangents)[1])
    apart = jax.custom_jvp(function)
    apart.defjvp(lambda xs, tangents: (apart(*xs), slope(lax.optimization_barrier(xs), tangents)))
    return apart


class Activation(NamedTuple):
    function: Callable[[Array], Array]
    # For kernels, the same as `x · (1 + tanh(a·x + b·x³ + …)) / 2` with these coefficients.
    series: tuple[float, ...]


TANH_GELU = Activation(jax.nn.gelu, (0.7978846, 0.0356774))
# The series is a fit, within 4e-5.
EXACT_GELU = Activation(
    lambda x: 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5))), (0.7974426, 0.0370911, -3.77546e-4, 2e-6)
)


class Activated(NamedTuple):
    """The origin of an activation of `source`."""

    activation: Activation
    source: Array


def gelu(x: Array, tanh: bool) -> Array:
    exact = EXACT_GELU
    if context.platform() == "cpu" and x.dtype.itemsize <= 4:
        exact = exact._replace(function=times_normal_cdf)
    return _activate(TANH_GELU if tanh else exact, x)


def swish(x: Array, beta: float) -> Array:
    return _activate(Activation(lambda x: times_sigmoid(x, beta), (beta / 2,)), x)


def _activate(activation: Activation, x: Array) -> Array:
    return context.note_origin(widely(recomputed(activation.function), x), Activated(activation, x))


def relu(x: Array) -> Array:
    """On a GPU XLA would hand a maximum to cuBLAS or cuDNN, which need not keep a NaN."""
    return _selecting_relu(x) if context.platform() == "cuda" else jax.nn.relu(x)


@jax.custom_jvp
@jax.jit
def _selecting_relu(x: Array) -> Array:
    return jnp.where(x <= 0, 0, x)


_selecting_relu.defjvps(lambda t, _, x: jnp.where(x > 0, t, 0))


@jax.custom_jvp
def relu_by_result(x: Array) -> Array:
    """A ReLU whose gradient reads the result, which the next layer keeps anyway."""
    return relu(x)


@relu_by_result.defjvp
def _relu_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # As the rows that products take and give, since XLA does not fuse across a reshape.
    x, tangent = map(as_rows, (*primals, *tangents))
    # Or else XLA would compute the mask anew from all that the input was made of.
    y, shape = lax.optimization_barrier(relu_by_result(x)), primals[0].shape
    return y.reshape(shape), jnp.where(y > 0, tangent, 0).reshape(shape)


def dropout(x: Array, key: Array, rate: float, mask_shape: tuple[int, ...]) -> Array:
    """Zeroes each element with probability `rate`, and scales the rest by `1 / (1 − rate)`.

    The mask is a hash of each element's position under the key, so it is the same on any number
    of devices, and the backward pass computes it again instead of storing it.
    """

    @recomputed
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
