"""The Walsh–Hadamard transform."""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float

from ccvjax.ops.arrays import as_float, describe, widen
from ccvjax.ops.dispatch import Lowering, dispatch

__all__ = ["walsh_hadamard_transform"]


def walsh_hadamard_transform(
    x: Float[Array, "*batch n"], scale: float = 1.0, *, backend: str | None = None
) -> Float[Array, "*batch n"]:
    """`scale · (x @ H)` with `H[i, j] = (−1)^popcount(i & j)`, where n is a power of 2.

    It is not normalised: `scale = 1/√n` makes it its own inverse. Sums are in at least float32.
    """
    x = as_float(x)
    if x.ndim == 0 or x.shape[-1].bit_count() != 1:
        raise ValueError(
            "walsh_hadamard_transform needs a last axis whose size is a power of 2, "
            f"got {describe(x)}. Pad it with zeros."
        )
    lowerings = [Lowering("reference", "butterfly", functools.partial(_butterfly, scale=scale))]
    return dispatch("walsh_hadamard_transform", lowerings, (x,), backend=backend)


def _butterfly(x: Array, scale: float) -> Array:
    y = widen(x)
    for _ in range(x.shape[-1].bit_length() - 1):
        even, odd = y[..., ::2], y[..., 1::2]
        y = jnp.concatenate([even + odd, even - odd], axis=-1)
    return (y * scale).astype(x.dtype)
