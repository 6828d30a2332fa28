"""What the layer, RMS and group norms compute: plainly, and with a gradient in few passes."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ccvjax.ops.arrays import narrow, widen
from ccvjax.ops.derivatives import Args, with_gradient
from ccvjax.ops.dispatch import unless_cpu
from ccvjax.ops.normalize.channels import private
from ccvjax.ops.normalize.sums import moments, summed, summed_together


class Norm(NamedTuple):
    # Statistics run over the whole of these axes,
    axes: tuple[int, ...]
    epsilon: float
    center: bool = True
    # and over each block of this axis, if there is one.
    group_axis: int | None = None
    groups: int = 1

    def average(self, x: Array) -> Array:
        """The mean of each set of elements that is normalised together, to broadcast against x."""
        return self.pooled(x.mean(self.axes, keepdims=True))

    def pooled(self, means: Array) -> Array:
        """Means over `axes`, averaged over each block as well."""
        if (axis := self.group_axis) is None:
            return means
        before, n, after = means.shape[:axis], means.shape[axis], means.shape[axis + 1 :]
        blocks = means.reshape(*before, self.groups, n // self.groups, *after)
        pooled = blocks.mean(axis + 1, keepdims=True)
        return jnp.broadcast_to(pooled, blocks.shape).reshape(means.shape)

    def standardizing(self, x: Array) -> tuple[Array, Array]:
        """The deviations, and the gain that gives them a variance of 1."""
        deviation = widen(x) - self.average(widen(x)) if self.center else widen(x)
        return deviation, lax.rsqrt(self.average(jnp.square(deviation)) + self.epsilon)


def plain(norm: Norm, x: Array, scale: Array | int, bias: Array | int) -> Array:
    deviation, gain = norm.standardizing(x)
    return (deviation * gain * scale + bias).astype(x.dtype)


def by_blocks(norm: Norm, *args: Array) -> Array:
    """A group norm with an axis for its groups, which takes fewer steps but has short rows."""
    cut = norm.group_axis or 0
    axes = (cut + 1, *(axis + (axis > cut) for axis in norm.axes))
    blocks = (a.reshape(*a.shape[:cut], norm.groups, -1, *a.shape[cut + 1 :]) for a in args)
    return plain(Norm(axes, norm.epsilon), *blocks).reshape(args[0].shape)


@functools.partial(jax.jit, static_argnums=0)
def fused(norm: Norm, x: Array, scale: Array, bias: Array) -> Array:
    """Each sum reads the input or the cotangent itself, so that nothing of their size is stored."""
    count = math.prod(x.shape[axis] for axis in norm.axes)

    def average(term: Callable[..., Array], *arrays: Array) -> Array:
        if norm.group_axis is not None and norm.groups == 1 and not unless_cpu():
            total = summed((*norm.axes, norm.group_axis), term, *arrays)
            return total / (count * x.shape[norm.group_axis])
        return norm.pooled(summed(norm.axes, term, *arrays) / count)

    def deviation(x: Array, mean: Array) -> Array:
        return x - mean if norm.center else x

    def forward(x: Array, scale: Array, bias: Array) -> tuple[Array, tuple[Array, Array]]:
        mean, variance = (
            moments(average, x) if norm.center else (jnp.zeros(()), average(jnp.square, x))
        )
        gain = lax.rsqrt(variance + norm.epsilon)
        return narrow(deviation(widen(x), mean) * gain * scale + bias, x.dtype), (mean, gain)

    def backward(args: Args, statistics: tuple[Array, Array], g: Array) -> Args:
        (x, scale, _), (mean, gain) = args, statistics
        shared = tuple(axis for axis, n in enumerate(scale.shape) if n == 1)
        terms: list[Callable[..., Array]]
        if norm.group_axis is None:
            terms = [lambda g, s, x, m: g * s * deviation(x, m), lambda g, s, x, m: g * s]
            sums = summed_together(norm.axes, terms[: 1 + norm.center], g, scale, x, mean)
            slope, level = sums[0] / count, sums[1] / count if norm.center else 0
            terms = [lambda g, a, x, m: g * a * deviation(x, m), lambda g, a, x, m: g]
            sums = summed_together(shared, terms[: 1 + norm.center], g, gain, x, mean)
            to_scale, to_bias = sums[0], sums[1] if norm.center else None
        else:
            # The scale is constant along `norm.axes`, so two sums over them serve all four.
            terms = [lambda g, x, m: g * (x - m), lambda g, x, m: g]
            along, total = summed_together(norm.axes, terms, g, x, mean)
            slope, level = (norm.pooled(part * scale / count) for part in (along, total))
            to_scale, to_bias = (part.sum(shared, keepdims=True) for part in (along * gain, total))
        # The other way round from the forward pass, or XLA would store the deviation for both.
        shortfall = private(1, mean) - widen(x) if norm.center else -widen(x)
        to_x = (widen(g) * scale - level + shortfall * (slope * gain**2)) * gain
        return narrow(to_x, x.dtype), to_scale, to_bias

    return with_gradient(functools.partial(plain, norm), forward, backward)(x, scale, bias)
