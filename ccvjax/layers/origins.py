"""What the layers of a convolutional network note about their results, so that the next can fuse.

A layer that fuses computes from its input's origin, and leaves the input itself for XLA to remove.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from ccvjax import context
from ccvjax.ops.arrays import narrow, widen
from ccvjax.ops.convolution.common import Source
from ccvjax.ops.convolution.entry import conv_from
from ccvjax.ops.dispatch import unless_gpu
from ccvjax.ops.normalize.channels import Rescaling
from ccvjax.ops.pointwise import relu, relu_by_result


class Convolution(NamedTuple):
    """The origin of `product + bias`, where `product` is `conv(x, kernel, **options)`."""

    x: Array
    kernel: Array
    bias: Array | None
    options: dict[str, Any]
    product: Array


class Rectified(NamedTuple):
    """The origin of `max(source, 0)`."""

    source: Array


class ChannelsFirst(NamedTuple):
    """The origin of `source` with its channels moved to axis 1."""

    source: Array


def rescale(rescaling: Rescaling) -> Array:
    return context.note_origin(rescaling.run(), rescaling)


def rectify(x: Array) -> Array:
    if unless_gpu():
        y = relu(x)
    elif rescaling := context.origin_of(x, Rescaling):
        y = rescaling.rectified()
    else:
        y = relu_by_result(x)
    return context.note_origin(y, Rectified(x))


def before_rectifier(x: Array) -> tuple[Array, Callable[[Array], Array]]:
    """The input of the ReLU that gave `x`, and `rectify`; or else `x` and the identity."""
    rectified = context.origin_of(x, Rectified)
    return (rectified.source, rectify) if rectified else (x, lambda x: x)


def add_bias(y: Array, bias: Array) -> Array:
    """`y + bias` in float32, which is then also the type that the bias's gradient is summed in."""
    return narrow(widen(y) + bias, y.dtype)


def convolve(x: Array, kernel: Array, bias: Array | None, options: dict[str, Any]) -> Array:
    """`conv(x, kernel, **options) + bias` in the type of `x`."""
    product = conv_from(_source_of(x), x, kernel.astype(x.dtype), **options)
    y = product if bias is None else add_bias(product, bias)
    return context.note_origin(y, Convolution(x, kernel, bias, options, product))


def _source_of(x: Array) -> Source | None:
    """What a batch norm or a bias, and perhaps a ReLU after it, made `x` from."""
    unrectified, _ = before_rectifier(x)
    rescaling = context.origin_of(unrectified, Rescaling)
    if (before := context.origin_of(unrectified, Convolution)) and before.bias is not None:
        zeros = jnp.zeros(before.bias.shape)
        rescaling = Rescaling(before.product, zeros, zeros + 1, before.bias)
    if rescaling is None or context.platform() != "cpu":
        return None
    context.note_fusion("rescales and rectifies its input as it reads it")
    floor = jnp.array(-jnp.inf if unrectified is x else 0.0)
    return Source(rescaling.x, (*rescaling[1:], floor))
