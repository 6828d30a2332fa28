"""The smallest or largest elements along an axis."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Int

from ccvjax.ops.arrays import as_array, describe, is_float, widen
from ccvjax.ops.dispatch import Lowering, dispatch

__all__ = ["partition"]


def partition(
    x: ArrayLike, kth: int, axis: int = -1, descending: bool = False, *, backend: str | None = None
) -> tuple[Array, Int[Array, "*shape"]]:
    """The `kth` smallest values along `axis` in ascending order, and their int32 indices.

    `descending` gives the largest, in descending order. `kth` is a count, not a position as in
    NumPy. Ties go to the lower index. NaN comes first in either order, so that it is not lost.
    """
    x = as_array(x)
    if axis not in range(-x.ndim, x.ndim) or kth not in range(1, x.shape[axis] + 1):
        raise ValueError(
            f"partition needs an axis {axis} with at least kth={kth} elements, and kth above 0, "
            f"got {describe(x)}."
        )
    lowerings = [Lowering("reference", "top_k", functools.partial(_top_k, count=kth))]
    rows = jnp.moveaxis(x, axis, -1)
    keys = _keys(lax.stop_gradient(rows), descending)
    indices = dispatch("partition", lowerings, (keys,), backend=backend)
    values = jnp.take_along_axis(rows, indices, -1)
    return jnp.moveaxis(values, -1, axis), jnp.moveaxis(indices, -1, axis)


def _keys(x: Array, descending: bool) -> Array:
    """Values that are larger for the elements that come first."""
    if not is_float(x):
        return x if descending else ~x
    keys = widen(x if descending else -x)
    # XLA orders by bits: it would put −NaN last, and tell −0 from 0.
    return jnp.where(jnp.isnan(keys), jnp.nan, jnp.where(keys == 0, 0, keys))


def _top_k(keys: Array, count: int) -> Array:
    return lax.top_k(keys, count)[1]
