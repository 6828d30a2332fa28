"""Arrays as users bring them: conversion, description and index checks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from ccvjax import context


def describe(tree: Any) -> str:
    """Types and shapes for a message, such as `float32[8, 3], int32[8]`."""
    return ", ".join(
        f"{leaf.dtype}{list(leaf.shape)}" if hasattr(leaf, "shape") else repr(leaf)
        for leaf in jax.tree.leaves(tree)
    )


def as_host_array(value: Any) -> np.ndarray:
    """A NumPy array of a type that JAX computes in. An integer that would not fit is refused."""
    array = np.asarray(value)
    if array.dtype.kind in "OSUMm":
        raise TypeError(f"Expected an array of numbers, got elements of type {array.dtype}.")
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if dtype == array.dtype:
        return array
    narrow = array.astype(dtype)
    if array.dtype.kind in "iu" and (cut := narrow != array).any():
        raise ValueError(f"The integer {array[cut][0]} does not fit {dtype}, which JAX works in.")
    return narrow


def as_array(value: Any) -> Array:
    """A JAX array from an array of any library, a nested list or a number."""
    if isinstance(value, jax.Array):
        return value
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    return jnp.asarray(as_host_array(value))


def is_float(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)


def as_float(value: Any) -> Array:
    """As `as_array`, with integers and booleans turned into float32."""
    x = as_array(value)
    return x if is_float(x) else x.astype(jnp.float32)


def as_rows(x: Array) -> Array:
    """`x` with its batch axes joined, unless its sharding forbids that."""
    keeps_axes = x.ndim <= 2 or jax.typeof(x).sharding.mesh.explicit_axes
    return x if keeps_axes else jax.lax.collapse(x, 0, -1)


def widen(x: Array) -> Array:
    """`x` in at least float32, for sums and statistics."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def narrow(x: Array, dtype: Any) -> Array:
    """`x.astype(dtype)`, which undoes `widen`."""
    is_slow = x.dtype == jnp.float32 and dtype == jnp.bfloat16 and context.platform() == "cpu"
    return _to_bfloat16(x) if is_slow else x.astype(dtype)


@jax.custom_jvp
@jax.jit
def _to_bfloat16(x: Array) -> Array:
    # XLA's own conversion halves the speed of the loop that it is in.
    bits = x.view(jnp.uint32)
    rounded = jnp.where(jnp.isnan(x), bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1))
    return (rounded >> 16).astype(jnp.uint16).view(jnp.bfloat16)


_to_bfloat16.defjvps(lambda tangent, *_: tangent.astype(jnp.bfloat16))


def checked_indices(
    indices: Any, size: int, what: str = "index", *, allow: int | None = None
) -> tuple[Int[Array, "*shape"], Bool[Array, "*shape"]]:
    """Indices that are safe to gather with, and which of them were in `[0, size)`.

    A bad index raises if its value can be seen. If it is traced it becomes 0, and the caller must
    make its result NaN. `allow` is one value, such as a padding id, that is out of range without
    being an error; the caller tells it from a bad index by comparing.
    """
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(indices))
    indices = jnp.asarray(indices) if traced else np.asarray(indices)
    if indices.size and not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"Each {what} must be an integer, got {describe(indices)}.")
    if indices.dtype.itemsize < 4:
        # A narrow type cannot hold `size`, so comparing in it would go wrong.
        indices = indices.astype(np.int32)
    valid = (indices >= 0) & (indices < size)
    if not traced:
        bad = indices[~valid & (indices != allow)]
        if bad.size:
            raise ValueError(
                f"The {what} {bad[0]} is out of range for size {size}: it must be in [0, {size})."
            )
    return jnp.where(valid, indices, 0).astype(jnp.int32), jnp.asarray(valid)
