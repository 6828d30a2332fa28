"""Rearrangements of an array's elements."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ccvjax import context
from ccvjax.ops.products import unfused
from ccvjax.ops.sharding import per_device
from ccvjax.ops.vectorising import vectorised_in_inference

# Elements that fill two vectors.
_LONG_ROW = 16
_MANY_ELEMENTS = 2**16


def strided_view(x: Array, shape: Sequence[int], strides: Sequence[int], start: int) -> Array:
    """`y[i] = x.ravel()[start + Σₖ iₖ · strides[k]]`.

    Where each axis fits inside one step of the next larger one, this takes only slices, so that
    the gradient is a pad. A view that overlaps itself is a gather.
    """
    if 0 in shape:
        return jnp.zeros(shape, x.dtype)
    reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if start + reach >= x.size:
        raise ValueError(
            f"The view {list(shape)} with strides {list(strides)}, from element {start}, needs "
            f"{start + reach + 1} elements, got {x.size}."
        )
    order = sorted((k for k, size in enumerate(shape) if size > 1), key=lambda k: -strides[k])
    view, position = x.ravel(), start
    for axis in order:
        size, stride = shape[axis], strides[axis]
        reach -= (size - 1) * stride
        if stride == 0 or position % stride + reach >= stride:
            steps = jnp.indices(shape, sparse=True)
            return x.ravel()[sum((i * s for i, s in zip(steps, strides, strict=True)), start)]
        skipped, position = divmod(position, stride)
        view = view[..., skipped * stride : (skipped + size) * stride]
        # The last step may end before its stride is used up.
        view = jnp.pad(view, [(0, 0)] * (view.ndim - 1) + [(0, size * stride - view.shape[-1])])
        view = view.reshape(*view.shape[:-1], size, stride)
    return view[..., position].transpose(np.argsort(order).tolist()).reshape(shape)


def padded(x: Array, widths: Sequence[tuple[int, int]], mode: str) -> Array:
    """`jnp.pad` of the leading axes."""
    end = max((axis + 1 for axis, pair in enumerate(widths) if any(pair)), default=0)
    has_rows = isinstance(x.size, int) and x.size and math.prod(x.shape[end:]) >= _LONG_ROW
    if mode == "constant" or not (end and has_rows and context.platform() == "cpu"):
        return jnp.pad(x, [*widths, *[(0, 0)] * (x.ndim - len(widths))], mode)

    def gather(x: Array) -> Array:
        """One gather of whole rows, where `jnp.pad` would copy the array once for each axis."""
        places = jnp.arange(math.prod(x.shape[:end])).reshape(x.shape[:end])
        places = jnp.pad(places, widths[:end], mode)
        rows = unfused(_rows_at)(x.reshape(-1, math.prod(x.shape[end:])), places.ravel())
        return rows.reshape(*places.shape, *x.shape[end:])

    return per_device(gather, (not any(widths[0]),))(x)


def _rows_at(rows: Array, places: Array) -> Array:
    return rows.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def permuted(x: Array, axes: Sequence[int]) -> Array:
    """`x.transpose(axes)`. XLA's own transpose is slow where a short last axis moves."""
    is_short = x.ndim > 2 and isinstance(x.size, int) and 1 < x.shape[-1] <= 4
    y, moves = x.transpose(axes), is_short and axes[-1] % x.ndim != x.ndim - 1
    return vectorised_in_inference(y) if moves else y


def with_halves_swapped(x: Array) -> Array:
    """The second half of the last axis, then the first. A CPU does not vectorise their join."""
    is_large = isinstance(x.size, int) and x.size >= _MANY_ELEMENTS
    if not is_large or context.platform() != "cpu":
        return jnp.roll(x, x.shape[-1] // 2, axis=-1)
    return x.reshape(*x.shape[:-1], 2, -1)[..., ::-1, :].reshape(x.shape)
