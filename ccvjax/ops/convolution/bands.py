"""Runs a pass on a large image a band of rows at a time, to keep its scratch space small."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ccvjax.ops.convolution.common import Source
from ccvjax.ops.sharding import varying_like
from ccvjax.ops.windows import Window

# The elements of a band, on the larger of its two sides.
BAND = 2**19
# Neighbours share the rows at their edge, so a band has a multiple of this many.
ROWS = 16
# An image of fewer elements stays whole, since each band is copied in and out.
LARGE = 3 * 2**20


class Bands(NamedTuple):
    window: Window
    # The shape of one example's output, and its rows in a band.
    output: tuple[int, ...]
    rows: int

    @classmethod
    def of(cls, x: Array, kernel: Array, window: Window) -> "Bands | None":
        output = (*window.output_shape(x.shape[1:-1]), kernel.shape[-1])
        row = max(math.prod(x.shape[2:]) * window.strides[0], math.prod(output[1:]))
        rows = ROWS * max(BAND // row // ROWS, window.dilation[0])
        return cls(window, output, rows) if output[0] >= max(LARGE / row, 2 * rows) else None

    @property
    def total(self) -> int:
        return -(-self.output[0] // self.rows)

    @property
    def within(self) -> Window:
        """The window on a band, which brings its own padding above and below."""
        return self.window._replace(padding=((0, 0), *self.window.padding[1:]))

    def corner(self, i: Array) -> tuple[Array, ...]:
        """Where band `i` starts in the output. The last of an example overlaps the one before."""
        row = jnp.minimum(i % self.total * self.rows, self.output[0] - self.rows)
        return i // self.total, row, *[jnp.zeros_like(i)] * (len(self.output) - 1)

    def read(self, source: Source, i: Array) -> Source:
        """The rows of the padded input that band `i` reads."""
        example, row, *_ = self.corner(i)
        stride, before = self.window.strides[0], self.window.padding[0][0]
        at = row * stride - before + jnp.arange((self.rows - 1) * stride + self.window.extent[0])
        height = source.x.shape[1]
        band = lax.collapse(source.x, 0, 2).take(example * height + at, 0, mode="clip")
        return Source(_inside(source._replace(x=band).read(), at, height))


def forward(run: Callable[..., Array], source: Source, kernel: Array, window: Window) -> Array:
    """`run(source, kernel, window)`."""
    x = source.x
    bands = Bands.of(x, kernel, window)
    if bands is None:
        return run(source, kernel, window)

    def step(i: Array, y: Array) -> Array:
        part = run(bands.read(source, i), kernel, bands.within).astype(y.dtype)
        return lax.dynamic_update_slice(y, part, bands.corner(i))

    zeros = varying_like(jnp.zeros((len(x), *bands.output), x.dtype), x, kernel)
    return lax.fori_loop(0, len(x) * bands.total, step, zeros)


def backward(
    run: Callable[..., Any], source: Source, kernel: Array, g: Array, window: Window
) -> tuple[Array, Array]:
    """`run(source, kernel, g, window)`, the gradients of the input and the kernel."""
    x = source.x
    bands = Bands.of(x, kernel, window)
    if bands is None:
        return run(source, kernel, g, window)

    def step(i: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        example, row, *rest = corner = bands.corner(i)
        part = lax.dynamic_slice(g, corner, (1, bands.rows, *bands.output[1:]))
        seen = row + lax.broadcasted_iota(row.dtype, part.shape, 1) < i % bands.total * bands.rows
        part = jnp.where(seen, 0, part)
        to_band, to_kernel = run(bands.read(source, i), kernel, part, bands.within)
        # The rows of padding drop out as the band is moved to lie inside the input.
        first, rows = row * window.strides[0] - window.padding[0][0], min(to_band.shape[1], height)
        start = jnp.clip(first, 0, height - rows)
        at = start - first + jnp.arange(rows)
        to_band = _inside(to_band[0].take(at, 0, mode="clip"), at, to_band.shape[1])
        corner = (example, start, *rest)
        to_band += lax.dynamic_slice(sums[0], corner, to_band.shape)
        return lax.dynamic_update_slice(sums[0], to_band, corner), sums[1] + to_kernel

    height, wide = x.shape[1], jnp.promote_types(x.dtype, jnp.float32)
    zeros = varying_like((jnp.zeros(x.shape, wide), jnp.zeros(kernel.shape, wide)), x, kernel, g)
    return lax.fori_loop(0, len(x) * bands.total, step, zeros)


def _inside(rows: Array, at: Array, height: int) -> Array:
    """`rows` as a batch of one, with zeros for those whose place `at` is outside `height`."""
    inside = ((at >= 0) & (at < height)).reshape(-1, *[1] * (rows.ndim - 1))
    return jnp.where(inside, rows, 0)[None]
