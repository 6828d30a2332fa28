"""What the layer, RMS and group norms compute: plainly, and with a gradient in few passes."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ccvjax.ops.arrays import widen
from ccvjax.ops.derivatives import Args, with_gradient
from ccvjax.ops.normalize.channels import private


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
        mean = x.mean(self.axes, keepdims=True)
        if (axis := self.group_axis) is None:
            return mean
        blocks = mean.reshape(
            *mean.shape[:axis], self.groups, x.shape[axis] // self.groups, *mean.shape[axis + 1 :]
        )
        pooled = blocks.mean(axis + 1, keepdims=True)
        return jnp.broadcast_to(pooled, blocks.shape).reshape(mean.shape)


def plain(norm: Norm, x: Array, scale: Array, bias: Array) -> Array:
    deviation = widen(x) - norm.average(widen(x)) if norm.center else widen(x)
    variance = norm.average(jnp.square(deviation))
    return (deviation * lax.rsqrt(variance + norm.epsilon) * scale + bias).astype(x.dtype)


@functools.partial(jax.jit, static_argnums=0)
def fused(norm: Norm, x: Array, scale: Array, bias: Array) -> Array:
    """Each sum reads the input or the cotangent itself, so that nothing of their size is stored."""

    def deviation(use: int, x: Array, mean: Array | None) -> Array:
        return widen(x) if mean is None else widen(x) - private(use, mean)

    def average(x: Array) -> Array:
        # Or else the reduction would take in the loops that use it, and run them slowly.
        return lax.optimization_barrier(norm.average(x))

    def forward(x: Array, scale: Array, bias: Array) -> tuple[Array, tuple[Array | None, Array]]:
        mean = average(widen(x)) if norm.center else None
        gain = lax.rsqrt(average(jnp.square(deviation(0, x, mean))) + norm.epsilon)
        return (deviation(1, x, mean) * gain * scale + bias).astype(x.dtype), (mean, gain)

    def backward(args: Args, statistics: tuple[Array | None, Array], g: Array) -> Args:
        (x, scale, _), (mean, gain), g = args, statistics, widen(g)
        if norm.group_axis is None:
            slope = average(g * private(2, scale) * deviation(2, x, mean))
            level = average(g * private(3, scale)) if norm.center else 0
            to_scale, to_bias = g * private(5, gain) * deviation(5, x, mean), g
        else:
            # The scale is constant along `norm.axes`, so two sums over them serve all four.
            terms = g * deviation(2, x, mean), g
            sums = lax.optimization_barrier([term.sum(norm.axes, keepdims=True) for term in terms])
            count = math.prod(x.shape[axis] for axis in norm.axes)
            slope, level = (norm.average(total * scale) / count for total in sums)
            to_scale, to_bias = sums[0] * gain, sums[1]
        # The other way round from the forward pass, or XLA would store the deviation for both.
        shortfall = -widen(x) if mean is None else private(4, mean) - widen(x)
        to_x = (g * scale - level + shortfall * (slope * gain**2)) * gain
        shared = tuple(axis for axis, n in enumerate(scale.shape) if n == 1)
        return to_x, to_scale.sum(shared, keepdims=True), to_bias.sum(shared, keepdims=True)

    return with_gradient(functools.partial(plain, norm), forward, backward)(x, scale, bias)
