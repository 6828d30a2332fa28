"""Maximum and average pooling."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from ccvjax.ops.arrays import as_float, widen
from ccvjax.ops.dispatch import Lowering, dispatch
from ccvjax.ops.windows import (
    Padding,
    Sizes,
    Window,
    pad_spatial,
    per_axis,
    spatial_shape,
    window_over,
)

__all__ = ["avg_pool", "max_pool"]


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
    lowerings = [Lowering("reference", "gather", functools.partial(_plain_max, window=sliding))]
    return dispatch("max_pool", lowerings, (x,), backend=backend)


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
    lowerings = [Lowering("reference", "gather", functools.partial(_plain_mean, window=sliding))]
    return dispatch("avg_pool", lowerings, (x,), backend=backend)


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
    output = window.output_shape(x.shape[1:-1])
    x = pad_spatial(x, window.padding, -np.inf)
    for axis in reversed(range(len(output))):
        starts = np.arange(output[axis]) * window.strides[axis]
        x = jnp.take(x, starts[:, None] + np.arange(window.size[axis]), axis + 1, mode="clip")
    return x.max(tuple(range(2, x.ndim - 1, 2)))


def _plain_mean(x: Array, window: Window) -> Array:
    padding = ((0, 0), *window.padding, (0, 0))
    sums = lax.reduce_window(
        widen(x), 0.0, lax.add, (1, *window.size, 1), (1, *window.strides, 1), padding
    )
    return (sums / _real_elements(window, x.shape[1:-1])).astype(x.dtype)
