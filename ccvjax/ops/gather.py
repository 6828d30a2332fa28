"""Picking rows of a table."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Shaped

from ccvjax.ops.arrays import checked_indices, is_float


def take_rows(table: Shaped[Array, "rows *row"], indices: Any, what: str = "index") -> Array:
    """`table[indices]`. A traced index out of range gives NaN, or the lowest integer."""
    indices, valid = checked_indices(indices, table.shape[0], what)
    rows = table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
    poison = jnp.nan if is_float(table) else jnp.iinfo(table.dtype).min
    return jnp.where(valid.reshape(valid.shape + (1,) * (table.ndim - 1)), rows, poison)
