"""Batch norm in its two halves, between which layers fuse: the statistics, and the rescaling."""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ccvjax.ops.arrays import as_rows, narrow, widen
from ccvjax.ops.dispatch import Lowering, dispatch, unless_gpu
from ccvjax.ops.normalize.sums import moments, summed, unless_large
from ccvjax.ops.pointwise import recomputed, relu
from ccvjax.ops.products import unfused_linear

Moments = tuple[Float[Array, " channels"], Float[Array, " channels"]]


def private(use: int, statistic: Array) -> Array:
    """A copy of a small array that XLA cannot merge with those of another `use`.

    A sum fuses with its terms only if it shares none of them, not even a broadcast.
    """
    return statistic + (lax.optimization_barrier(jnp.asarray(use, statistic.dtype)) - use)


class Rescaling(NamedTuple):
    """`(x − mean) · gain + bias` for each channel, in float32, given in the type of `x`."""

    x: Float[Array, "*batch channels"]
    mean: Float[Array, " channels"]
    gain: Float[Array, " channels"]
    bias: Float[Array, " channels"]

    def run(self) -> Array:
        if self.x.dtype == jnp.bfloat16 and not unless_large(self.x):
            return _rescale_narrow(*self)
        return narrow(_rescale(widen(self.x), *self[1:]), self.x.dtype)

    def rectified(self) -> Array:
        """`relu(run())`. Both passes of its gradient find the mask in `x`, and store nothing."""
        return _rectified(*self)


@jax.custom_jvp
def _rescale(x: Array, mean: Array, gain: Array, bias: Array) -> Array:
    return (x - mean) * gain + bias


@_rescale.defjvp
def _rescale_tangent(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    (x, mean, gain, _), (to_x, to_mean, to_gain, to_bias) = primals, tangents
    # The mean and the bias are joined first, so that their gradients share one sum over x.
    return _rescale(*primals), to_x * gain + (x - private(1, mean)) * to_gain + (
        to_bias - to_mean * gain
    )


@jax.custom_jvp
def _rectified(*rescaling: Array) -> Array:
    return relu(Rescaling(*rescaling).run())


@_rectified.defjvp
def _rectified_tangent(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    @jax.checkpoint
    def tangent(x: Array, mean: Array, gain: Array, bias: Array, *to: Array) -> Array:
        to_x, to_mean, to_gain, to_bias = to
        # Each term spells the mask in its own way, or XLA would store it.
        excess, shortfall = widen(x) - mean, mean - widen(x)
        total = jnp.where(excess * gain > -bias, widen(to_x) * gain, 0)
        total -= jnp.where(shortfall * gain < bias, shortfall * to_gain, 0)
        total += jnp.where((-mean + widen(x)) * gain > -bias, to_bias - to_mean * gain, 0)
        return total.astype(x.dtype)

    # As the rows that products take and give, since XLA does not fuse across a reshape.
    shape, rows = primals[0].shape, list(map(as_rows, primals))
    return _rectified(*rows).reshape(shape), tangent(*rows, *map(as_rows, tangents)).reshape(shape)


@jax.custom_jvp
def _rescale_narrow(x: Array, *statistics: Array) -> Array:
    return narrow(_rescale(widen(x), *statistics), x.dtype)


@_rescale_narrow.defjvp
def _narrow_tangent(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """Each term is a call of its own, or XLA would store a float32 copy of what they share."""
    (x, mean, gain, _), (to_x, to_mean, to_gain, to_bias) = primals, tangents

    def scale(x: Array, mean: Array, by: Array) -> Array:
        return ((widen(x) - mean) * by).astype(x.dtype)

    scaled = unfused_linear(recomputed(scale))
    shifted = unfused_linear(lambda by: jnp.broadcast_to(by, x.shape).astype(x.dtype))
    tangent = scaled(x, mean, to_gain) + shifted(to_bias - to_mean * gain)
    return _rescale_narrow(*primals), tangent + (widen(to_x) * gain).astype(x.dtype)


def channel_moments(
    x: Array, axis_name: Hashable | None, backend: str | None = None, transposed: bool = False
) -> Moments:
    """The mean and biased variance of each channel, in at least float32.

    `transposed` tells that `x` may be a view of an array with its channels elsewhere.
    """
    if x.ndim < 2 or not x.size:
        raise ValueError(f"Batch statistics need at least one example, got shape {list(x.shape)}.")
    summed_apart, together = (
        functools.partial(_moments, take, axis_name) for take in (_separate_moments, _plain_moments)
    )
    lowerings = [
        Lowering(
            "xla",
            "one pass, fused gradient",
            lambda x: _moments(_in_one_pass, axis_name, as_rows(x)),
            cannot=None if x.dtype == jnp.bfloat16 else "it is accurate enough only for bfloat16",
            slower=unless_gpu(),
        ),
        Lowering(
            "xla",
            "separate sums, fused gradient",
            summed_apart,
            slower="it would copy the input" if transposed else unless_large(x),
        ),
        Lowering("xla", "two passes, fused gradient", together),
        Lowering("reference", "two passes", functools.partial(_plain_moments, axis_name)),
    ]
    return dispatch("batch_norm", lowerings, (x,), backend=backend)


def _average(axis_name: Hashable | None, x: Array) -> Array:
    mean = x.mean(tuple(range(x.ndim - 1)))
    return mean if axis_name is None else lax.pmean(mean, axis_name)


def _plain_moments(axis_name: Hashable | None, x: Array) -> Moments:
    mean = _average(axis_name, widen(x))
    return mean, _average(axis_name, jnp.square(widen(x) - private(0, mean)))


def _in_one_pass(axis_name: Hashable | None, x: Array) -> Moments:
    """The difference cancels, but loses less than rounding `x` to bfloat16 has already."""
    mean = _average(axis_name, widen(x))
    return mean, jnp.maximum(_average(axis_name, jnp.square(widen(x))) - jnp.square(mean), 0)


def _separate_moments(axis_name: Hashable | None, x: Array) -> Moments:
    def average(term: Callable[..., Array], *arrays: Array) -> Array:
        total = summed(tuple(range(x.ndim - 1)), term, *arrays).ravel()
        return _average(axis_name, total * (x.shape[-1] / x.size))

    return moments(average, x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _moments(take: Callable[..., Moments], axis_name: Hashable | None, x: Array) -> Moments:
    return take(axis_name, x)


@_moments.defjvp
def _moments_tangent(
    take: Callable[..., Moments],
    axis_name: Hashable | None,
    primals: tuple[Array],
    tangents: tuple[Array],
) -> tuple[Moments, Moments]:
    # The deviations sum to 0, so the variance does not move with the mean.
    (x,), tangent = primals, widen(tangents[0])
    mean, variance = _moments(take, axis_name, x)
    to_variance = 2 * _average(axis_name, (widen(x) - mean) * tangent)
    return (mean, variance), (_average(axis_name, tangent), to_variance)
