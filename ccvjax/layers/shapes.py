"""Layers that rearrange elements."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ccvjax.layers.base import Layer
from ccvjax.layers.operands import axis_of, operands
from ccvjax.ops.views import padded, permuted, strided_view

__all__ = ["Chunk", "Concat", "Pad", "Permute", "Reshape", "Transpose"]

_PAD_MODES = ("constant", "edge", "reflect")


class Concat(Layer):
    """Joins any number of inputs along `axis`. Empty inputs are skipped, whatever their rank."""

    axis: int = -1

    def forward(self, *inputs: Any) -> Array:
        arrays = operands(inputs)
        filled = [x for x in arrays if x.size]
        parts = filled or arrays
        axis = axis_of(parts[0], self.axis)
        if len({(x.ndim, *x.shape[:axis], *x.shape[axis + 1 :]) for x in parts}) == 1:
            return jnp.concatenate(parts, axis)
        if filled:
            raise ValueError(f"The inputs need the same size on every axis but {self.axis}.")
        return parts[0]


class Chunk(Layer):
    """Cuts `axis` into a tuple of `n` equal pieces. Unlike in PyTorch, none may be short."""

    n: int
    axis: int = -1

    def check(self) -> None:
        self.require_positive("n")

    def forward(self, x: Array) -> tuple[Array, ...]:
        return tuple(jnp.split(x, self.n, divisible_axis(x, self.axis, self.n)))


def divisible_axis(x: Array, axis: int, count: int) -> int:
    """`axis` counted from the front, once it is known to make `count` equal pieces."""
    size = x.shape[axis_of(x, axis)]
    if size % count:
        raise ValueError(f"Axis {axis} has size {size}, and needs a multiple of {count}.")
    return axis_of(x, axis)


class Reshape(Layer):
    """Reshape, slice and strided view in one: `y[i] = x.ravel()[Σₖ (offset[k] + iₖ) · strides[k]]`.

    `shape` includes the batch axis, and one of its sizes may be −1. `strides` counts elements and
    defaults to those of a packed array of `shape`. With the packed strides of `x` instead, the
    result is the slice `x[offset : offset + shape]`.

    Without `offset` or `strides` the result must hold every element, where ccv drops the rest in
    silence. The formula always applies to the logical input, never to a buffer under it.
    """

    shape: Sequence[int]
    offset: Sequence[int] | None = None
    strides: Sequence[int] | None = None

    def check(self) -> None:
        valid = min(self.shape, default=0) >= -1 and list(self.shape).count(-1) <= 1
        self.require(valid, "shape", "a list of sizes, of which at most one is -1")
        for field in ("offset", "strides"):
            if (value := getattr(self, field)) is not None:
                valid = min(value, default=0) >= 0 and len(value) == len(self.shape)
                self.require(valid, field, f"{len(self.shape)} integers of at least 0")

    def forward(self, x: Array) -> Array:
        known = math.prod(size for size in self.shape if size != -1)
        if -1 in self.shape and (known == 0 or x.size % known):
            raise ValueError(
                f"The shape {list(self.shape)} needs a multiple of {known} elements, got {x.size}."
            )
        shape = [x.size // known if size == -1 else size for size in self.shape]
        if self.offset is None and self.strides is None:
            if math.prod(shape) != x.size:
                raise ValueError(
                    f"The shape {shape} needs {known} elements, got {x.size}. Use -1 for a size "
                    "that varies, or pass offset= to take a part of the input."
                )
            return x.reshape(shape)
        packed = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        strides = packed if self.strides is None else self.strides
        start = 0 if self.offset is None else int(np.dot(self.offset, strides))
        return strided_view(x, shape, strides, start)


class Pad(Layer):
    """Adds `begin[i]` elements before axis i and `end[i]` after it.

    The lists start at axis 0, the batch, and later axes stay as they are. `mode` is NumPy's:
    "constant" for zeros, "edge" to repeat the edge, "reflect" to mirror without repeating it.
    """

    begin: Sequence[int]
    end: Sequence[int]
    mode: str = "constant"

    def check(self) -> None:
        self.require(min(self.begin, default=0) >= 0, "begin", "a list of integers of at least 0")
        valid = min(self.end, default=0) >= 0 and len(self.end) == len(self.begin)
        self.require(valid, "end", f"{len(self.begin)} integers of at least 0")
        self.require(self.mode in _PAD_MODES, "mode", f"one of {_PAD_MODES}")

    def forward(self, x: Array) -> Array:
        widths = list(zip(self.begin, self.end, strict=True))
        if x.ndim < len(widths):
            raise ValueError(f"The input needs at least the {len(widths)} axes that are padded.")
        return padded(x, widths, self.mode)


class Permute(Layer):
    """Output axis i is input axis `axes[i]`, as in `jnp.transpose`."""

    axes: Sequence[int]

    def check(self) -> None:
        rank = len(self.axes)
        valid = len({a % rank for a in self.axes if -rank <= a < rank}) == rank
        self.require(valid, "axes", "a list that names each axis once")

    def forward(self, x: Array) -> Array:
        if x.ndim != len(self.axes):
            raise ValueError(f"The order {list(self.axes)} needs {len(self.axes)} axes.")
        return permuted(x, self.axes)


class Transpose(Layer):
    """Swaps two axes."""

    axis_a: int = -2
    axis_b: int = -1

    def forward(self, x: Array) -> Array:
        return x.swapaxes(axis_of(x, self.axis_a), axis_of(x, self.axis_b))
