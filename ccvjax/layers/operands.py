"""What many small layers do with their inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ccvjax.ops.arrays import as_array, describe, narrow
from ccvjax.ops.normalize.entry import sorted_axes


def axis_of(x: Array, axis: int) -> int:
    """`axis` counted from the front of `x`."""
    return sorted_axes(axis, x.ndim)[0]


def operands(inputs: Sequence[Any], count: int | None = None) -> list[Array]:
    """The arrays among `inputs`, in order, whether they come one by one or in a list."""
    arrays = [as_array(x) for x in jax.tree.leaves(inputs)]
    if not arrays or count not in (None, len(arrays)):
        raise ValueError(f"It needs {count or 'at least 1'} input(s), got {len(arrays)}.")
    return arrays


def require_equal_shapes(*arrays: Array) -> None:
    if len({jnp.shape(x) for x in arrays}) > 1:
        raise ValueError("The inputs need equal shapes: this layer does not broadcast.")


def require_broadcast(*shapes: Sequence[int], what: str = "shapes") -> None:
    try:
        jnp.broadcast_shapes(*map(tuple, shapes))
    except ValueError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise ValueError(
            f"The {what} {listed} need to broadcast: counted from the last axis, sizes must be "
            "equal or 1."
        ) from None


def require_broadcast_to(x: Array, other: Array, name: str) -> None:
    pairs = zip(reversed(other.shape), reversed(x.shape), strict=False)
    if other.ndim > x.ndim or any(size not in (1, full) for size, full in pairs):
        raise ValueError(f"The {name} {describe(other)} needs to broadcast to {list(x.shape)}.")


def require_even_width(x: Array) -> None:
    if x.ndim == 0 or x.shape[-1] % 2:
        raise ValueError(f"{describe(x)} needs a last axis of even size.")


def rounded_once(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)`, worked in at least 32 bits. 16-bit floats get their type back.

    So constants keep their precision, and sums of uint8 do not wrap around.
    """
    dtype = jnp.result_type(*arrays)
    is_float = jnp.issubdtype(dtype, jnp.floating)
    wide = dtype if dtype.itemsize >= 4 else jnp.float32 if is_float else jnp.int32
    y = function(*(jnp.asarray(x, wide) for x in arrays))
    return narrow(y, dtype) if is_float else y
