"""Maximum and average pooling."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from ccvjax.ops.arrays import as_float, narrow, widen
from ccvjax.ops.convolution import depthwise
from ccvjax.ops.derivatives import with_gradient
from ccvjax.ops.dispatch import Lowering, dispatch, unless_cpu, unless_gpu
from ccvjax.ops.phases import phases_of
from ccvjax.ops.products import unfused
from ccvjax.ops.windows import (
    Padding,
    Sizes,
    Window,
    pad_spatial,
    per_axis,
    spatial_shape,
    unit_window,
    window_over,
)

__all__ = ["avg_pool", "max_pool"]

# A window of up to this many elements is fastest as one loop over its shifted slices.
FEW_TAPS = 16
# The maxima of a window are recorded as the bits of one integer.
MOST_TAPS = 32

Axes = tuple[int, ...]


def max_pool(
    x: Float[ArrayLike, "batch *spatial channels"],
    window: Sizes | None,
    *,
    strides: Sizes | None = None,
    padding: Padding = "valid",
    backend: str | None = None,
) -> Float[Array, "batch *output channels"]:
    """The maximum of each window, over 1 to 3 spatial axes. Padding takes no part.

    `strides` defaults to the window. A window of 0 spans its whole axis, and None the whole image.
    Tied maxima share the gradient equally, as in `jnp.max`; PyTorch gives it all to the first.
    """
    x = as_float(x)
    sliding = pool_window(spatial_shape(x), window, strides, padding)
    taps = max(math.prod(stage.size) for stage in _stages(sliding))
    lowerings = [
        _of_blocks(sliding, _largest),
        Lowering(
            "xla",
            "shifted slices",
            functools.partial(
                _sliced_max, window=sliding, on_cpu=not unless_cpu(), on_gpu=not unless_gpu()
            ),
            cannot=f"the window is over {MOST_TAPS} long" if taps > MOST_TAPS else None,
        ),
        Lowering("reference", "gather", functools.partial(_plain_max, window=sliding)),
    ]
    return dispatch("max_pool", lowerings, (x,), backend=backend, batched=(True,))


def avg_pool(
    x: Float[ArrayLike, "batch *spatial channels"],
    window: Sizes | None,
    *,
    strides: Sizes | None = None,
    padding: Padding = "valid",
    backend: str | None = None,
) -> Float[Array, "batch *output channels"]:
    """The mean of each window, over 1 to 3 spatial axes, with the arguments of `max_pool`.

    Padding takes no part: the divisor is the number of real elements in the window. That is
    `count_include_pad=False`, where PyTorch and Flax default to True.
    """
    x = as_float(x)
    sliding = pool_window(spatial_shape(x), window, strides, padding)
    # On the host, since `shard_map` cannot close over a sharded array.
    ones = np.ones((*sliding.size, 1, x.shape[-1]), np.float32)
    sliced = depthwise.lowering(x, ones, sliding)  # type: ignore[arg-type]

    def mean(sums: Callable[[Array], Array]) -> Callable[[Array], Array]:
        counts = _real_elements(sliding, x.shape[1:-1]).astype(np.float32)
        return lambda x: narrow(sums(widen(x)) / counts, x.dtype)

    lowerings = [
        _of_blocks(sliding, jnp.sum),
        dataclasses.replace(sliced, run=lambda x: sliced.run(x, ones.astype(x.dtype))),
        Lowering("reference", "XLA window sum", functools.partial(_plain_sum, window=sliding)),
    ]
    lowerings = [dataclasses.replace(each, run=mean(each.run)) for each in lowerings]
    return dispatch("avg_pool", lowerings, (x,), backend=backend, batched=(True,))


def pool_window(
    spatial: Sequence[int], size: Sizes | None, strides: Sizes | None, padding: Padding
) -> Window:
    sizes = per_axis("window", 0 if size is None else size, len(spatial), least=0)
    sizes = tuple(k or n for k, n in zip(sizes, spatial, strict=True))
    window = window_over(spatial, sizes, sizes if strides is None else strides, padding)
    if not _real_elements(window, spatial).all():
        raise ValueError(
            f"With padding {list(window.padding)}, a window of {list(sizes)} would hold nothing "
            "but padding. Pad by less than the window."
        )
    return window


def _real_elements(window: Window, spatial: Sequence[int]) -> np.ndarray:
    """How many elements of the input each window holds, as `[*output, 1]`."""
    counts = []
    for axis, outputs in enumerate(window.output_shape(spatial)):
        start = np.arange(outputs) * window.strides[axis] - window.padding[axis][0]
        counts.append(np.diff(np.clip([start, start + window.size[axis]], 0, spatial[axis]), 1, 0))
    return functools.reduce(np.multiply.outer, [count[0] for count in counts])[..., None]


def _plain_max(x: Array, window: Window) -> Array:
    patches = window.patches(x, -np.inf)
    axes = tuple(range(x.ndim - 1, patches.ndim - 1))
    return patches.max(axes)


def _plain_sum(x: Array, window: Window) -> Array:
    padding = ((0, 0), *window.padding, (0, 0))
    return lax.reduce_window(
        x, 0.0, lax.add, (1, *window.size, 1), (1, *window.strides, 1), padding
    )


def _of_blocks(window: Window, reduce: Callable[[Array, Axes], Array]) -> Lowering:
    def run(x: Array) -> Array:
        axes = list(zip(x.shape[1:-1], window.size, strict=True))
        x = pad_spatial(x, [(0, -(n % k)) for n, k in axes])
        # With no axes of size 1, around which XLA would choose other layouts and copy.
        sizes = [
            (size, inner) for n, k in axes for inner, size in enumerate((n // k, k)) if size > 1
        ]
        blocks = x.reshape(len(x), *(size for size, _ in sizes), x.shape[-1])
        y = reduce(blocks, tuple(axis for axis, (_, inner) in enumerate(sizes, 1) if inner))
        return y.reshape(len(x), *(n // k for n, k in axes), x.shape[-1])

    tiles = window.size == window.strides and not np.any(window.padding)
    return Lowering(
        "xla",
        "reshape",
        run,
        cannot=None if tiles else "the windows do not tile the input",
        slower="the window is small" if math.prod(window.size) <= FEW_TAPS else None,
    )


def _largest(blocks: Array, axes: Axes) -> Array:
    reference = functools.partial(jnp.max, axis=axes)
    if unless_cpu():
        # The gradient compares the input with the result, so both must see one stored copy of it.
        return reference(lax.optimization_barrier(blocks))
    short = all(blocks.shape[axis] <= MOST_TAPS for axis in axes)

    def maxima(x: Array) -> Array:
        for axis in reversed(axes):
            x = functools.reduce(jnp.maximum, jnp.unstack(widen(x), axis=axis))
        return x

    def forward(x: Array) -> tuple[Array, Array]:
        # Both calls read the same stored input.
        y = unfused(maxima if short else reference)(x)
        return y.astype(x.dtype), unfused(lambda x, y: ~(x < jnp.expand_dims(y, axes)))(x, y)

    def backward(args: tuple[Array], winners: Array, g: Array) -> tuple[Array]:
        # Slice by slice, or XLA would store the counts that it sums.
        parts = jnp.split(winners, winners.shape[axes[0]], axes[0]) if axes and short else [winners]
        ties = _total(part.astype(jnp.int32) for part in parts).sum(axes, keepdims=True)
        return (jnp.where(winners, jnp.expand_dims(widen(g), axes) / ties, 0),)

    return with_gradient(reference, forward, backward)(blocks)


def _stages(window: Window) -> list[Window]:
    """A small window as it is, and a large one as one window for each axis."""
    if math.prod(window.size) <= FEW_TAPS:
        return [window]
    rank = len(window.size)
    unit = unit_window(rank)
    return [
        Window._make(
            ((*u[:axis], w[axis], *u[axis + 1 :]) for u, w in zip(unit, window, strict=True))
        )
        for axis in range(rank)
    ]


@functools.partial(jax.jit, static_argnames=("window", "on_cpu", "on_gpu"))
def _sliced_max(x: Array, window: Window, on_cpu: bool, on_gpu: bool) -> Array:
    stages = _stages(window)

    def forward(x: Array) -> tuple[Array, list[Array]]:
        winners = []
        for stage in stages:
            if on_cpu and stage.gathers(x):
                # Each call reads the same stored input, so its maxima do equal the result.
                y = unfused(functools.partial(_gathered_max, stage))(x)
                winners.append(unfused(functools.partial(_equal_taps, stage))(x, y))
            else:
                # A GPU fuses gathers into one loop, and would store each padded slice.
                read = stage.taps_for_one_use if on_gpu else stage.taps
                taps = [widen(tap) for tap in read(x, -np.inf)]
                y = (_exactly if on_cpu else jnp.astype)(
                    functools.reduce(jnp.maximum, taps), x.dtype
                )
                winners.append(_winners(taps))
            x = y
        return x, winners

    def backward(args: tuple[Array], winners: list[Array], g: Array) -> tuple[Array]:
        g = widen(g)
        ties = lax.population_count(winners[0]).astype(g.dtype)
        for stage, bits in zip(stages[1:], winners[1:], strict=True):
            ties = _total(jnp.where(bits >> i & 1, n, 0) for i, n in enumerate(stage.taps(ties)))
        g /= ties
        for stage, bits, x in reversed(list(zip(stages, winners, [*args, *winners], strict=False))):
            phases = phases_of(stage, x.shape[1:-1])
            if on_gpu:
                # Or else XLA would divide and pad again for each element that reads a share.
                back, shares = phases.window, g.astype(args[0].dtype)
                padded = [pad_spatial(part, back.padding) for part in (bits, shares)]
                bits, shares = lax.optimization_barrier(padded)
                back = back._replace(padding=unit_window(len(back.size)).padding)
                g, phases = widen(shares), phases._replace(window=back)
            table = np.where(phases.positions < 0, 0, 1 << phases.positions.clip(0))
            flags = phases.spread(jnp.asarray(table[..., None].astype(bits.dtype)))
            terms = zip(flags, phases.taps(bits), phases.taps(g), strict=True)
            g = phases.join(_total(jnp.where(won & flag, share, 0) for flag, won, share in terms))
        if on_gpu:
            # Or else XLA would drop the rounding, and store the gradient in float32.
            return (lax.optimization_barrier(g.astype(args[0].dtype)),)
        return (narrow(g, args[0].dtype) if on_cpu else g,)

    return with_gradient(functools.partial(_plain_max, window=window), forward, backward)(x)


def _gathered_max(window: Window, x: Array) -> Array:
    taps = window.taps_for_one_use(widen(x), -np.inf)
    return _exactly(functools.reduce(jnp.maximum, taps), x.dtype)


def _exactly(y: Array, dtype: Any) -> Array:
    """`y.astype(dtype)` for values that came from that type, so that none needs rounding."""
    if dtype != jnp.bfloat16:
        return y.astype(dtype)
    return (y.view(jnp.uint32) >> 16).astype(jnp.uint16).view(dtype)


def _equal_taps(window: Window, x: Array, y: Array) -> Array:
    """As `_winners`, given the maxima. All taps share a maximum of NaN."""
    taps = window.taps_for_one_use(widen(x), -np.inf)
    flag = _flag_type(taps)
    return _total(jnp.where(tap < widen(y), flag(0), flag(1 << i)) for i, tap in enumerate(taps))


def _flag_type(taps: list[Array]) -> type:
    return np.min_scalar_type(1 << len(taps) - 1).type


def _winners(taps: list[Array]) -> Array:
    """Bit `i` tells whether tap `i` is a maximum.

    Comparing with the result instead would lose gradients: XLA may compute the input once for
    each loop that reads it, and round it differently in each.
    """
    flag = _flag_type(taps)
    best, bits = taps[0], jnp.asarray(flag(1))
    for i, tap in enumerate(taps[1:], 1):
        bits = jnp.where(tap > best, 0, bits) | jnp.where(tap >= best, flag(1 << i), flag(0))
        best = jnp.where(tap > best, tap, best)
    return jnp.broadcast_to(bits, best.shape)


def _total(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)
