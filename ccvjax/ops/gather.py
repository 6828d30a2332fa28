"""Picks rows by index, and adds them up by index."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, Shaped

from ccvjax.ops.arrays import as_array, as_float, checked_indices, describe, is_float, widen
from ccvjax.ops.derivatives import with_tangent_of

__all__ = ["index_select", "scatter_add"]


def take_rows(table: Shaped[Array, "rows *row"], indices: Any, what: str = "index") -> Array:
    """`table[indices]`. A traced index out of range gives NaN, or the lowest integer."""
    indices, valid = checked_indices(indices, table.shape[0], what)
    is_narrow = is_float(table) and table.dtype.itemsize < 4
    return (_narrow_rows if is_narrow else _rows)(table, jnp.where(valid, indices, -1))


def _rows(table: Array, at: Array) -> Array:
    return table.at[at].get(mode="fill", fill_value=_poison(table), wrap_negative_indices=False)


# The gradient of a repeated row is a sum, so it is taken in float32.
_narrow_rows = with_tangent_of(lambda table, at: _rows(widen(table), at).astype(table.dtype), _rows)


def index_select(
    table: Shaped[ArrayLike, "rows *row"], indices: Shaped[ArrayLike, "*shape"]
) -> Shaped[Array, "..."]:
    """The rows of `table` at `indices`, which may have any rank.

    A float index `t` interpolates: with `j = ⌊t⌋` and `f = t − j` its row is
    `(1 − f)·table[j] + f·table[min(j + 1, rows − 1)]`, and it has a gradient itself. An index
    outside `[0, rows)` is an error, or gives a row of NaN if it is traced.
    """
    table = as_array(table)
    if table.ndim == 0 or table.shape[0] == 0:
        raise ValueError(f"index_select needs a table with rows, got {describe(table)}.")
    if not is_float(indices if hasattr(indices, "dtype") else as_array(indices)):
        return take_rows(table, indices)
    table, at = as_float(table), widen(as_array(indices))
    # NaN becomes −1, and a huge value stays out of range as an integer.
    below = jnp.floor(jnp.nan_to_num(at, nan=-1).clip(-(2**30), 2**30)).astype(jnp.int32)
    share = (at - below).reshape(at.shape + (1,) * (table.ndim - 1))
    lower, upper = (
        take_rows(table, j) for j in (below, jnp.minimum(below + 1, table.shape[0] - 1))
    )
    return (lower * (1 - share) + upper * share).astype(table.dtype)


def scatter_add(
    x: Shaped[ArrayLike, "..."], indices: Int[ArrayLike, "*shape"], bincount: int
) -> Shaped[Array, "bincount *row"]:
    """Starts from `bincount` rows of zeros and does `y[indices[i]] += x[i]`, in at least float32.

    `indices` has the shape of the leading axes of `x`. An index outside `[0, bincount)` is an
    error, or makes the whole result NaN if it is traced.
    """
    x = as_array(x)
    _, valid = checked_indices(indices, bincount)
    # Unchecked, which saves a pass: the scatter drops a bad index.
    indices = as_array(indices).astype(jnp.int32)
    if x.shape[: indices.ndim] != indices.shape:
        raise ValueError(
            f"scatter_add needs one index for each row, so indices with the leading axes of "
            f"x {describe(x)}, got {describe(indices)}."
        )
    rows = widen(x) if is_float(x) else x
    start = jnp.where(
        valid.all(), jnp.zeros((bincount, *x.shape[indices.ndim :]), rows.dtype), _poison(x)
    )
    y = start.at[indices].add(rows, mode="drop", wrap_negative_indices=False)
    return y.astype(x.dtype)


def _poison(x: Array) -> Any:
    if is_float(x):
        return jnp.nan
    return False if x.dtype == bool else jnp.iinfo(x.dtype).min
