"""Enlarges images."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ccvjax.ops.arrays import as_array, as_float, describe, widen
from ccvjax.ops.dispatch import Lowering, dispatch

__all__ = ["upsample"]

METHODS = ("nearest", "bilinear")


def upsample(
    x: Float[Array, "batch *spatial channels"],
    size: Sequence[int],
    method: str = "nearest",
    *,
    align_corners: bool = False,
    backend: str | None = None,
) -> Float[Array, "batch *size channels"]:
    """Enlarges each spatial axis from n to its m in `size`.

    Output `i` samples the input at `(i + ½)·n/m − ½`, held inside `[0, n − 1]`, or with
    `align_corners` at `i·(n − 1)/(m − 1)`. "bilinear" interpolates there, and "nearest" rounds,
    halves upwards: that is PyTorch's "nearest-exact", not its "nearest".
    """
    if method not in METHODS:
        raise ValueError(f"upsample needs a method among {METHODS}, got {method!r}.")
    x = as_array(x) if method == "nearest" else as_float(x)
    size, spatial = tuple(size), x.shape[1:-1]
    if len(size) != len(spatial) or not all(0 < n <= m for n, m in zip(spatial, size, strict=True)):
        raise ValueError(
            f"upsample to {list(size)} needs [batch, *spatial, channels] with {len(size)} spatial "
            f"axes that are neither empty nor larger than that, got {describe(x)}."
        )
    positions = [_positions(n, m, align_corners) for n, m in zip(spatial, size, strict=True)]
    lowerings = [
        Lowering("reference", "gather", functools.partial(_gather, positions, method)),
    ]
    return dispatch("upsample", lowerings, (x,), backend=backend)


def _positions(n: int, m: int, align_corners: bool) -> np.ndarray:
    # One division of integers, so that a position halfway between two pixels is exactly that.
    i = np.arange(m)
    if align_corners:
        return i * (n - 1) / max(m - 1, 1)
    return np.clip(((2 * i + 1) * n - m) / (2 * m), 0, n - 1)


def _gather(positions: list[np.ndarray], method: str, x: Array) -> Array:
    y = widen(x) if jnp.issubdtype(x.dtype, jnp.floating) else x
    for axis, at in enumerate(positions, 1):
        take = functools.partial(jnp.take, y, axis=axis, mode="clip")
        if method == "nearest":
            y = take(np.floor(at + 0.5).astype(int))
        else:
            share = (at % 1).astype(y.dtype).reshape(-1, *[1] * (x.ndim - axis - 1))
            y = take(np.floor(at).astype(int)) * (1 - share) + take(np.ceil(at).astype(int)) * share
    return y.astype(x.dtype)
