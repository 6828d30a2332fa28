"""The Walsh–Hadamard transform."""

import functools
import numbers
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ccvjax.ops.arrays import as_float, describe, widen
from ccvjax.ops.derivatives import with_gradient
from ccvjax.ops.dispatch import Lowering, dispatch, unless_cpu, unless_gpu

__all__ = ["walsh_hadamard_transform"]

# The largest matrix whose product takes no longer than reading and writing the rows.
_LAST_FACTOR = 32
# Likewise on a GPU, in float32 and in 16 bits.
_GPU_FACTOR, _GPU_NARROW_FACTOR = 64, 1024
# Up to this many rows are added up faster than a batched product multiplies them.
_FEW_ROWS, _GPU_FEW_ROWS = 8, 4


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
    if not isinstance(scale, numbers.Real):
        return (widen(walsh_hadamard_transform(x, backend=backend)) * scale).astype(x.dtype)
    butterfly = functools.partial(_butterfly, scale=float(scale))

    def tuned(transform: Callable[..., Array]) -> Callable[..., Array]:
        run = functools.partial(transform, scale=float(scale))
        # H is symmetric, so the backward pass is the same transform.
        return with_gradient(butterfly, lambda x: (run(x), None), lambda _, __, g: (run(g),))

    lowerings = [
        Lowering("xla", "Kronecker factors", tuned(_factored), slower=unless_cpu()),
        Lowering("xla", "large Kronecker factors", tuned(_in_large_factors), slower=unless_gpu()),
        Lowering("reference", "butterfly", butterfly),
    ]
    return dispatch(
        "walsh_hadamard_transform", lowerings, (x,), backend=backend, batched=(x.ndim > 1,)
    )


def _butterfly(x: Array, scale: float) -> Array:
    y = widen(x)
    for _ in range(x.shape[-1].bit_length() - 1):
        even, odd = y[..., ::2], y[..., 1::2]
        y = jnp.concatenate([even + odd, even - odd], axis=-1)
    return (y * scale).astype(x.dtype)


def _factored(x: Array, scale: float) -> Array:
    """Uses `H(ab) = H(a) ⊗ H(b)`: a few passes, each with a small H on some bits of the index."""
    y, rest = widen(x), x.shape[-1]
    while rest > _FEW_ROWS * _LAST_FACTOR:
        factor = min(16, rest // (4 * _LAST_FACTOR))
        rest //= factor
        y = _by_products(y.reshape(x.size // (factor * rest), factor, rest))
    if rest > 2 * _LAST_FACTOR:
        y, rest = _by_sums(y.reshape(-1, rest // _LAST_FACTOR, _LAST_FACTOR)), _LAST_FACTOR
    return _matmul(y.reshape(-1, rest), _matrix(rest, y) * scale).reshape(x.shape).astype(x.dtype)


def _in_large_factors(x: Array, scale: float) -> Array:
    """As `_factored`, in fewer passes. The first is exact in the type of `x`."""
    n = x.shape[-1]
    done = min(n, _GPU_NARROW_FACTOR if x.dtype.itemsize == 2 else _GPU_FACTOR)
    y = _matmul(x.reshape(x.size // done, done), _matrix(done, x))
    while done < n:
        factor = min(n // done, _GPU_FACTOR)
        y = y.reshape(x.size // (factor * done), factor, done)
        y = _by_sums(y) if factor <= _GPU_FEW_ROWS else _by_products(y)
        done *= factor
    return (y * scale).reshape(x.shape).astype(x.dtype)


def _by_products(y: Float[Array, "batch factor rest"]) -> Array:
    batch, factor, _ = y.shape
    return _matmul(jnp.broadcast_to(_matrix(factor, y), (batch, factor, factor)), y)


def _by_sums(y: Float[Array, "batch factor rest"]) -> Array:
    rows, signs = jnp.split(y, y.shape[1], axis=1), _matrix(y.shape[1], y)[:, :, None]
    return functools.reduce(jnp.add, map(jnp.multiply, rows, signs))


def _matmul(a: Array, b: Array | np.ndarray) -> Array:
    wide = jnp.promote_types(a.dtype, jnp.float32)
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST, preferred_element_type=wide)


def _matrix(n: int, like: Array) -> np.ndarray:
    i, j = np.ogrid[:n, :n]
    return np.where(np.bitwise_count(i & j) % 2, -1, 1).astype(like.dtype)
