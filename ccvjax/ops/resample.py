"""Enlarges images."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ccvjax.ops.arrays import as_array, as_float, describe, is_float, narrow, widen
from ccvjax.ops.derivatives import Args, with_gradient
from ccvjax.ops.dispatch import Lowering, dispatch, unless_cpu, unless_gpu
from ccvjax.ops.pooling import FEW_TAPS
from ccvjax.ops.sharding import varying_like
from ccvjax.ops.windows import MANY_CHANNELS, take_rows, unit_window

__all__ = ["upsample"]

METHODS = ("nearest", "bilinear")


class Taps(NamedTuple):
    """Along one axis, output i is the sum of `weights[i]` times the inputs at `sources[i]`."""

    sources: Int[np.ndarray, "outputs taps"]
    weights: Float[np.ndarray, "outputs taps"]


def upsample(
    x: Float[Array, "batch *spatial channels"],
    size: Sequence[int],
    method: str = "nearest",
    *,
    align_corners: bool = False,
    backend: str | None = None,
) -> Float[Array, "batch *size channels"]:
    """Enlarges each spatial axis from n to its m in `size`.

    Output `i` samples the input at `(i + ½)·n/m − ½`, held inside `[0, n − 1]`, or with
    `align_corners` at `i·(n − 1)/(m − 1)`. "bilinear" interpolates there, and "nearest" rounds,
    halves upwards: that is PyTorch's "nearest-exact", not its "nearest".
    """
    if method not in METHODS:
        raise ValueError(f"upsample needs a method among {METHODS}, got {method!r}.")
    x = as_array(x) if method == "nearest" else as_float(x)
    size, spatial = tuple(size), x.shape[1:-1]
    if len(size) != len(spatial) or not all(0 < n <= m for n, m in zip(spatial, size, strict=True)):
        raise ValueError(
            f"upsample to {list(size)} needs [batch, *spatial, channels] with {len(size)} spatial "
            f"axes that are neither empty nor larger than that, got {describe(x)}."
        )
    axes = [_taps(n, m, method, align_corners) for n, m in zip(spatial, size, strict=True)]
    if not is_float(x):
        return _picked(x, axes)

    def forward(x: Array, pick: Callable[..., Array] = _picked) -> Array:
        if method == "nearest" and x.shape[-1] >= MANY_CHANNELS:
            return narrow(pick(widen(x), axes), x.dtype)
        # The longer rows of the earlier axes are the cheaper to gather, so they get the large side.
        return _resampled(x, reversed(list(enumerate(axes, 1))))

    def backward(args: Args, _: None, g: Array) -> Args:
        return (_resampled(g, enumerate(map(_transposed, axes, spatial), 1)),)

    pick = _picked if unless_cpu() else _picked_pixels
    tuned = with_gradient(forward, lambda x: (forward(x, pick), None), backward, forward)
    repeats = all(
        np.array_equal(taps.sources, np.arange(n).repeat(m // n)[:, None])
        for taps, n, m in zip(axes, spatial, size, strict=True)
    )
    lowerings = [
        Lowering(
            "xla",
            "repeats",
            functools.partial(_repeated, size),
            cannot=None if repeats else "the pixels are not just repeated evenly",
        ),
        # A GPU scatters with atomic additions, whose order changes from run to run.
        Lowering("xla", "gathers in both passes", tuned, slower=unless_cpu() and unless_gpu()),
        Lowering("reference", "gathers, and scatters in backward", forward),
    ]
    return dispatch("upsample", lowerings, (x,), backend=backend, batched=(True,))


def _taps(n: int, m: int, method: str, align_corners: bool) -> Taps:
    # One division of integers, so that a position halfway between two pixels is exactly that.
    i = np.arange(m)[:, None]
    at = i * (n - 1) / max(m - 1, 1) if align_corners else ((2 * i + 1) * n - m) / (2 * m)
    at = at.clip(0, n - 1)
    if method == "nearest":
        return Taps(np.floor(at + 0.5).astype(np.int32), np.ones((m, 1)))
    sources = np.hstack([np.floor(at), np.ceil(at)]).astype(np.int32)
    return Taps(sources, np.hstack([1 - at % 1, at % 1]))


def _transposed(taps: Taps, n: int) -> Taps:
    """For each of the n inputs, the run of outputs that read it."""
    inputs = np.arange(n)
    first = np.searchsorted(taps.sources[:, -1], inputs)[:, None]
    stop = np.searchsorted(taps.sources[:, 0], inputs, side="right")[:, None]
    run = first + np.arange((stop - first).max())
    readers = np.minimum(run, stop - 1)
    weights = (taps.weights[readers] * (taps.sources[readers] == inputs[:, None, None])).sum(2)
    return Taps(readers.astype(np.int32), weights * (run < stop))


def _repeated(size: tuple[int, ...], x: Array) -> Array:
    times = tuple(m // n for m, n in zip(size, x.shape[1:-1], strict=True))

    def repeat(x: Array) -> Array:
        return functools.reduce(lambda y, i: y.repeat(times[i], i + 1), range(len(times)), x)

    def backward(args: Args, _: None, g: Array) -> Args:
        return (sum(unit_window(len(times))._replace(size=times, strides=times).taps(widen(g))),)

    # XLA's CPU sum is slow over a few elements, and shifted slices are not.
    if unless_cpu() or math.prod(times) > FEW_TAPS:
        return repeat(widen(x)).astype(x.dtype)
    return with_gradient(repeat, lambda x: (repeat(x), None), backward)(x)


def _picked(x: Array, axes: list[Taps]) -> Array:
    for axis, taps in enumerate(axes, 1):
        x = x.take(taps.sources[:, 0], axis, mode="clip")
    return x


def _picked_pixels(x: Array, axes: list[Taps]) -> Array:
    """`_picked` as one gather. Beside a backward pass, a CPU would transpose the result of two."""
    pixel = jnp.arange(len(x))
    for n, taps in zip(x.shape[1:-1], axes, strict=True):
        pixel = pixel[..., None] * n + taps.sources[:, 0]
    return take_rows(lax.collapse(x, 0, -1), pixel).reshape(*pixel.shape, x.shape[-1])


def _resampled(x: Array, axes: Iterable[tuple[int, Taps]]) -> Array:
    y = widen(x)
    for axis, taps in axes:
        y = _along(y, axis, taps)
    return narrow(y, x.dtype)


def _along(x: Array, axis: int, taps: Taps) -> Array:
    before, n, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    # As whole rows of a matrix, which XLA gathers with vector loads and on all cores.
    rows = x.reshape(math.prod(before) * n, math.prod(after))
    starts = n * jnp.arange(math.prod(before))[:, None]

    def add_tap(total: Array, tap: tuple[Any, Any]) -> tuple[Array, None]:
        sources, weights = tap
        taken = rows.at[(starts + sources).ravel()].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
        return total + taken * jnp.tile(weights, len(starts))[:, None], None

    zeros = varying_like(jnp.zeros((len(starts) * len(taps.sources), rows.shape[1]), x.dtype), x)
    y, _ = lax.scan(add_tap, zeros, (taps.sources.T, taps.weights.T.astype(x.dtype)), unroll=16)
    return y.reshape(*before, len(taps.sources), *after)
