"""A sliding window seen from its input, which is how gradients flow back without a scatter.

Along an axis of stride `s`, input element `s·block + phase` is read by a few consecutive outputs.
So a window of stride 1 over the outputs reaches all that matters to one block, and only the
position at which each of them reads the element depends on the phase.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from ccvjax.ops.windows import Window, pad_spatial, take_rows


class Phases(NamedTuple):
    # Slides over the outputs, and stops once for each block of inputs.
    window: Window
    # For each of its taps and each phase, the flat position within the original window, or -1.
    positions: Int[np.ndarray, "taps *strides"]
    strides: tuple[int, ...]
    spatial: tuple[int, ...]

    def split(self, x: Array) -> Array:
        """An input as `[batch, blocks, stride, blocks, stride, ..., channels]`."""
        axes = list(zip(self.spatial, self.strides, strict=True))
        x = pad_spatial(x, [(0, -n % s) for n, s in axes])
        return x.reshape(len(x), *(size for n, s in axes for size in (-(-n // s), s)), x.shape[-1])

    def join(self, x: Array) -> Array:
        """The inverse of `split`."""
        sizes = [math.prod(x.shape[axis : axis + 2]) for axis in range(1, x.ndim - 1, 2)]
        return x.reshape(len(x), *sizes, x.shape[-1])[(slice(None), *map(slice, self.spatial))]

    def taps(self, y: Array) -> list[Array]:
        """The outputs that may read each block, shaped to broadcast against a `split` input."""
        taps = self.window.taps(y)
        return [tap.reshape(len(y), *_spaced(tap.shape[1:-1]), y.shape[-1]) for tap in taps]

    def spread(self, values: Array) -> Array:
        """`[taps, *strides, channels]`, with each tap shaped to broadcast against a split input."""
        return values.reshape(len(values), 1, 1, *_spaced(self.strides)[:-1], values.shape[-1])


def phases_of(window: Window, spatial: Sequence[int]) -> Phases:
    outputs = window.output_shape(spatial)
    tables, padding, steps = [], [], []
    for n, m, size, stride, (before, _), dilation in zip(spatial, outputs, *window, strict=True):
        furthest = ((size - 1) * dilation - before) // stride
        nearest = -((before + stride - 1) // stride)
        step = dilation if stride == 1 else 1
        distances = np.arange(furthest, nearest - 1, -step)
        offset = stride * distances[:, None] + np.arange(stride) + before
        position, between = np.divmod(offset, dilation)
        tables.append(np.where((between == 0) & (position < size), position, -1))
        padding.append((furthest, -(-n // stride) - nearest - m))
        steps.append(step)

    def combine(outer: np.ndarray, axis: int) -> np.ndarray:
        outer, inner = outer[:, None, ..., None], tables[axis]
        inner = np.expand_dims(inner, (0, *range(2, outer.ndim - 1)))
        flat = np.where((outer < 0) | (inner < 0), -1, outer * window.size[axis] + inner)
        return flat.reshape(-1, *flat.shape[2:])

    positions = functools.reduce(combine, range(len(spatial)), np.zeros(1, int))
    back = Window(tuple(map(len, tables)), (1,) * len(spatial), tuple(padding), tuple(steps))
    return Phases(back, positions, window.strides, tuple(spatial))


def overlap_add(patches: Array, window: Window, spatial: Sequence[int]) -> Array:
    """The adjoint of `window.patches`: each input pixel gathers its terms, in one loop."""
    batch, channels = len(patches), patches.shape[-1]
    outputs, back = window.output_shape(spatial), phases_of(window, spatial).window
    example, *pixel = jnp.indices((batch, *spatial), jnp.int32, sparse=True)
    terms = []
    for tap in itertools.product(*map(range, back.size)):
        reader, position, reads = example, jnp.int32(0), example >= 0
        for axis, (size, stride, (before, _), dilation) in enumerate(zip(*window, strict=True)):
            output = pixel[axis] // stride + tap[axis] * back.dilation[axis] - back.padding[axis][0]
            at, between = jnp.divmod(pixel[axis] + before - output * stride, dilation)
            reads &= (output >= 0) & (output < outputs[axis])
            reads &= (at >= 0) & (at < size) & (between == 0)
            reader, position = reader * outputs[axis] + output, position * size + at
        term = take_rows(patches.reshape(-1, channels), reader * math.prod(window.size) + position)
        terms.append(jnp.where(reads.reshape(-1, 1), term, 0))
    return functools.reduce(operator.add, terms).reshape(batch, *spatial, channels)


def _spaced(sizes: Sequence[int]) -> list[int]:
    return [size for n in sizes for size in (n, 1)]
