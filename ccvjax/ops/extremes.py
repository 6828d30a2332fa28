"""Where the largest or smallest element along an axis is."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from ccvjax import context
from ccvjax.ops.arrays import is_float, widen
from ccvjax.ops.products import LIBRARY_SUM
from ccvjax.ops.sorting import as_ordered_integers

# Float32 counts exactly up to here.
_MOST_PLACES = 2**24


def apart(peak: Array) -> Array:
    """`peak`, after a step that keeps XLA's CPU library from writing out its broadcast."""
    return jnp.where(jnp.isnan(peak), jnp.nan, peak)


def place_of(reduce: Callable[..., Array], x: Array, axis: int) -> Int[Array, "..."]:
    """The first index of the `jnp.max` or `jnp.min` along `axis`, which stays. NaN beats all."""
    is_large = isinstance(x.size, int) and x.size >= LIBRARY_SUM
    if not (
        context.platform() == "cpu"
        and is_float(x)
        and is_large
        and 8 <= x.shape[axis] <= _MOST_PLACES
    ):
        find = jnp.argmax if reduce is jnp.max else jnp.argmin
        if is_float(x) and context.platform() != "cpu":
            # Of several NaNs, a parallel reduction would give any. As integers they are equal.
            find, x = jnp.argmax, as_ordered_integers(x if reduce is jnp.max else -x)
        return find(x, axis, keepdims=True).astype(jnp.int32)
    # XLA vectorises a plain reduction of floats, and not one that carries an index along.
    x = widen(lax.stop_gradient(x))
    best = apart(reduce(x, axis, keepdims=True))
    places = lax.broadcasted_iota(jnp.float32, x.shape, axis % x.ndim)
    marks = jnp.where(jnp.isnan(x), places - _MOST_PLACES, jnp.where(x == best, places, jnp.inf))
    return marks.min(axis, keepdims=True).astype(jnp.int32) % _MOST_PLACES
