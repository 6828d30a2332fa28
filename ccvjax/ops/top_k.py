"""The smallest or largest elements along an axis."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from ccvjax.ops.arrays import as_array, describe, is_float
from ccvjax.ops.dispatch import Lowering, dispatch, unless_cpu
from ccvjax.ops.sharding import varying_like
from ccvjax.ops.sorting import (
    NETWORK_ROWS,
    as_ordered_integers,
    by_digits,
    by_network,
    canonical,
    flip_negatives,
    take,
)

__all__ = ["partition"]

Rows = Float[Array, "rows n"]
Indices = Int[Array, "rows count"]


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
    rows = jnp.moveaxis(x, axis, -1)
    n = rows.shape[-1]
    method = _fastest(rows.size // n, n, kth)

    def tuned(rows: Array) -> Array:
        return method(rows.reshape(-1, n), kth, descending).reshape(*rows.shape[:-1], kth)

    lowerings = [
        Lowering(
            "xla",
            method.__name__.replace("_", " ").strip(),
            tuned,
            cannot=None if is_float(x) and x.itemsize <= 4 else "it is for 16- and 32-bit floats",
            slower=unless_cpu(),
        ),
        Lowering("reference", "top_k", lambda rows: _by_heap(rows, kth, descending)),
    ]
    args = (lax.stop_gradient(rows),)
    indices = dispatch("partition", lowerings, args, backend=backend, batched=(x.ndim > 1,))
    return jnp.moveaxis(take(rows, indices), -1, axis), jnp.moveaxis(indices, -1, axis)


def _fastest(rows: int, n: int, count: int) -> Callable[[Rows, int, bool], Indices]:
    if n >= 64 * count and rows * n >= 2**12:
        return _by_groups
    # Nanoseconds, fitted to measurements.
    heap = rows * (1.2 * n + 7 * math.log2(count) * count * (1 + math.log(n / count)))
    insertion = n * (500 + 0.2 * rows * count)
    network = 0.2 * max(rows, 4 * NETWORK_ROWS) * n * math.log2(2 * n) ** 2 + 20_000
    digits = rows * (22 * n + 2000) + 20_000
    costs = {_by_heap: heap, _by_insertion: insertion, _by_sorting: network, _by_digits: digits}
    return min(costs, key=costs.__getitem__)


def _by_sorting(x: Rows, count: int, descending: bool) -> Indices:
    return by_network(~_ranks(x, descending))[:, :count]


def _by_digits(x: Rows, count: int, descending: bool) -> Indices:
    return by_digits(~_ranks(x, descending))[:, :count]


def _by_heap(x: Array, count: int, descending: bool) -> Array:
    return lax.top_k(_keys(x, descending), count)[1]


def _by_groups(x: Rows, count: int, descending: bool) -> Indices:
    """The best `count` lie in the `count` groups of neighbours that have the best maxima."""
    rows, n = x.shape
    # XLA would reduce a group of more than 32 in several slow passes.
    size = min(32, 1 << (n // count).bit_length() // 2)
    groups = n // size
    # In integers, because XLA's maximum along an axis of floats can lose a NaN.
    ranks = _ranks(x[:, : groups * size].reshape(rows, groups, size), descending)
    maxima = flip_negatives(ranks.max(-1)).view(jnp.float32)
    # Back in their order, so that ties still go to the lower index.
    best = jnp.sort(_fastest(rows, groups, count)(maxima, count, True))
    members = best[..., None] * size + jnp.arange(size, dtype=jnp.int32)
    rest = jnp.broadcast_to(jnp.arange(groups * size, n, dtype=jnp.int32), (rows, n % size))
    candidates = jnp.concatenate([members.reshape(rows, count * size), rest], axis=1)
    method = _fastest(rows, candidates.shape[1], count)
    return take(candidates, method(take(x, candidates), count, descending))


def _by_insertion(x: Rows, count: int, descending: bool) -> Indices:
    """Inserts one column at a time into sorted lists, without branches, so rows fill vectors."""
    limits = jnp.iinfo(jnp.int32)

    def insert(lists: tuple[Array, Array], column: tuple[Array, Array]) -> tuple[Any, None]:
        (best, places), (new, place) = lists, column
        ahead = lax.pad(best, jnp.int32(limits.max), [(1, -1, 0), (0, 0, 0)])
        places_ahead = lax.pad(places, jnp.int32(0), [(1, -1, 0), (0, 0, 0)])
        places = jnp.where(new > ahead, places_ahead, jnp.where(new > best, place, places))
        return (jnp.maximum(best, jnp.minimum(new, ahead)), places), None

    columns = _ranks(x, descending).T, jnp.arange(x.shape[1], dtype=jnp.int32)
    empty = varying_like(jnp.full((count, len(x)), limits.min, jnp.int32), x)
    return lax.scan(insert, (empty, empty), columns)[0][1].T


def _keys(x: Array, descending: bool) -> Array:
    """Values that are larger for the elements that come first."""
    if not is_float(x):
        return x if descending else ~x
    keys = canonical(x if descending else -x)
    # Only a CPU is faster in float32.
    return keys.astype(x.dtype) if unless_cpu() else keys


def _ranks(x: Array, descending: bool) -> Array:
    """The keys of floats as integers of the same order."""
    return as_ordered_integers(x if descending else -x)
