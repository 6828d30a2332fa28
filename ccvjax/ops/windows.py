"""Sliding windows: the size, stride, padding and dilation arguments of convolutions and pools."""

import functools
import itertools
import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ccvjax.ops.arrays import describe

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]
Pairs = tuple[tuple[int, int], ...]

# From this many channels on, finding a pixel costs little beside the work on it.
MANY_CHANNELS = 16


class Window(NamedTuple):
    """A window that slides over the spatial axes of `[batch, *spatial, channels]`."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    padding: Pairs
    dilation: tuple[int, ...]

    @property
    def extent(self) -> tuple[int, ...]:
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilation, strict=True))

    def output_shape(self, spatial: Sequence[int]) -> tuple[int, ...]:
        axes = zip(spatial, self.padding, self.extent, self.strides, strict=True)
        return tuple((n + sum(pad) - extent) // stride + 1 for n, pad, extent, stride in axes)

    def taps(self, x: Array, fill: float = 0) -> list[Array]:
        """For each position within the window, the elements that it passes over."""
        if min(self.strides) == 1 and np.any(self.padding):
            # XLA stores a padded array that several slices share, which pays if they overlap much.
            padded = pad_spatial(x, self.padding, fill)
            return self._replace(padding=((0, 0),) * len(self.size)).taps(padded)
        outputs = self.output_shape(x.shape[1:-1])
        axes = list(zip(x.shape[1:-1], outputs, *self[1:], strict=True))
        taps = []
        for offset in itertools.product(*map(range, self.size)):
            kept, missing = [], []
            for i, (n, m, stride, (before, _), dilation) in zip(offset, axes, strict=True):
                at = np.arange(m) * stride + i * dilation - before
                real = at[(at >= 0) & (at < n)]
                kept.append((real[0], real[-1] + 1) if real.size else (0, 0))
                missing.append((int((at < 0).sum()), int((at >= n).sum())))
            start, stop = zip((0, len(x)), *kept, (0, x.shape[-1]), strict=True)
            tap = lax.slice(x, start, stop, (1, *self.strides, 1))
            taps.append(pad_spatial(tap, missing, fill))
        return taps

    def gathers(self, x: Array) -> bool:
        """Whether `taps_for_one_use` finds whole pixels by their index."""
        return bool(np.any(self.padding)) and x.shape[-1] >= MANY_CHANNELS and len(x) > 0

    def taps_for_one_use(self, x: Array, fill: float = 0) -> list[Array]:
        """`taps` with no padded copy, if one CPU loop reads each once. Else XLA stores them all."""
        if not self.gathers(x):
            return self.taps(x, fill)
        batch, *spatial, channels = x.shape
        grid = (batch, *self.output_shape(spatial))
        corner, *outputs = (lax.broadcasted_iota(jnp.int32, grid, i) for i in range(len(grid)))
        for n, stride, output in zip(spatial, self.strides, outputs, strict=True):
            corner = corner * n + output * stride
        pixels, taps = x.reshape(-1, channels), []
        for offset in itertools.product(*map(range, self.size)):
            shift, inside = 0, []
            for axis, (n, i, output) in enumerate(zip(spatial, offset, outputs, strict=True)):
                at, stride = i * self.dilation[axis] - self.padding[axis][0], self.strides[axis]
                shift = shift * n + at
                if at < 0:
                    inside.append(output >= -(at // stride))
                if at + (grid[axis + 1] - 1) * stride >= n:
                    inside.append(output <= (n - 1 - at) // stride)
            tap = take_rows(pixels, corner + shift)
            if inside:
                tap = jnp.where(functools.reduce(operator.and_, inside).reshape(-1, 1), tap, fill)
            taps.append(tap.reshape(*grid, channels))
        return taps

    def patches(self, x: Array, fill: float = 0) -> Array:
        """Every window of `x`, as `[batch, *output, *size, channels]`."""
        padded = pad_spatial(x, self.padding, fill)
        batch, *spatial, channels = padded.shape
        rank, pixels = len(spatial), math.prod(spatial)
        row = jnp.arange(batch).reshape(-1, *[1] * 2 * rank) * pixels
        for axis, n in enumerate(spatial):
            pixels //= n
            starts = np.arange(0, n - self.extent[axis] + 1, self.strides[axis])
            index = starts[:, None] + np.arange(self.size[axis]) * self.dilation[axis]
            row += np.expand_dims(index * pixels, [i for i in range(2 * rank) if i % rank != axis])
        return (
            padded.reshape(-1, channels)
            .at[row]
            .get(mode="promise_in_bounds", wrap_negative_indices=False)
        )


def take_rows(matrix: Array, rows: Array) -> Array:
    """One row for each element of `rows`. An index out of range takes the nearest."""
    numbers = lax.GatherDimensionNumbers((1,), (0,), (0,))
    return lax.gather(matrix, rows.reshape(-1, 1), numbers, (1, matrix.shape[1]), mode="clip")


def unit_window(rank: int) -> Window:
    return Window((1,) * rank, (1,) * rank, ((0, 0),) * rank, (1,) * rank)


def spatial_shape(x: Array) -> tuple[int, ...]:
    if not 3 <= x.ndim <= 5:
        raise ValueError(
            f"The input needs a batch axis, 1 to 3 spatial axes and channels, got {describe(x)}. "
            "For one image, pass x[None]."
        )
    return x.shape[1:-1]


def window_over(
    spatial: Sequence[int], size: Sizes, strides: Sizes, padding: Padding, dilation: Sizes = 1
) -> Window:
    """Checks a window's arguments against an input's spatial shape, and gives them per axis."""
    rank = len(spatial)
    bare = Window(
        per_axis("window", size, rank),
        per_axis("strides", strides, rank),
        ((0, 0),) * rank,
        per_axis("dilation", dilation, rank),
    )
    if isinstance(padding, str) and padding.lower() in ("same", "valid"):
        pairs = lax.padtype_to_pads(spatial, bare.extent, bare.strides, padding.upper())
        padding = [(int(before), int(after)) for before, after in pairs]
    window = bare._replace(padding=padding_pairs(padding, rank))
    if min(window.output_shape(spatial)) < 1:
        raise ValueError(
            f"A window that spans {list(window.extent)} does not fit the spatial shape "
            f"{list(spatial)} with padding {list(window.padding)}. Pad more, or use a larger input."
        )
    return window


def check_window(
    size: Sizes, strides: Sizes = 1, padding: Padding = "valid", dilation: Sizes = 1
) -> None:
    """Refuses a window that would suit no input."""
    lengths = [len(value) for value in (size, strides, dilation, padding) if _is_sequence(value)]  # type: ignore[arg-type]
    rank = lengths[0] if lengths else 1
    if not 1 <= rank <= 3:
        raise ValueError(f"A window has 1 to 3 axes, got {rank}.")
    window_over((2**30,) * rank, size, strides, padding, dilation)


def per_axis(name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    """An integer for each of `rank` spatial axes, from one for all or a sequence."""
    values = tuple(value) if _is_sequence(value) else (value,) * rank
    if not all(_is_integer(v) and v >= least for v in values):
        raise ValueError(f"{name} must be integers of at least {least}, got {value!r}.")
    if len(values) != rank:
        raise ValueError(
            f"{name} {value!r} is for {len(values)} spatial axes, but there are {rank} here. An "
            "input has a batch axis, its spatial axes and channels: for one image, pass x[None]."
        )
    return tuple(map(int, values))


def padding_pairs(padding: Any, rank: int) -> Pairs:
    """`(before, after)` for each axis, from one integer, or an integer or a pair for each axis."""
    entries = list(padding) if _is_sequence(padding) else [padding] * rank
    if rank == 1 and len(entries) == 2 and all(map(_is_integer, entries)):
        entries = [entries]
    pairs = [tuple(entry) if _is_sequence(entry) else (entry, entry) for entry in entries]
    if len(pairs) != rank or not all(
        len(pair) == 2 and all(_is_integer(n) and n >= 0 for n in pair) for pair in pairs
    ):
        raise ValueError(
            'padding must be "same", "valid", an integer of at least 0, or an integer or a '
            f"(before, after) pair for each of the {rank} spatial axes, got {padding!r}."
        )
    return tuple((int(before), int(after)) for before, after in pairs)


def pad_spatial(x: Array, padding: Sequence[Sequence[int]], value: float = 0) -> Array:
    """Pads each spatial axis by `(before, after)`. A negative width crops."""
    config = [(before, after, 0) for before, after in ((0, 0), *padding, (0, 0))]
    return lax.pad(x, x.dtype.type(value), config) if any(map(any, config)) else x


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0
