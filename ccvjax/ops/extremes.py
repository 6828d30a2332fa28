"""The largest or smallest element along an axis, and where it is."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from ccvjax import context
from ccvjax.ops.arrays import extreme, is_float, widen
from ccvjax.ops.products import LIBRARY_SUM
from ccvjax.ops.sorting import as_ordered_integers

Axes = tuple[int, ...]

# Float32 counts exactly up to here.
_MOST_PLACES = 2**24
# How many slices one loop compares. Each must fill a vector.
_FOLD = 8


def apart(peak: Array) -> Array:
    """`peak`, after a step that keeps XLA's CPU library from writing out its broadcast."""
    return jnp.where(jnp.isnan(peak), jnp.nan, peak)


def extreme_of(reduce: Callable[..., Array], x: Array, axis: Axes, keepdims: bool) -> Array:
    """`extreme`, which on a CPU looks for NaN in the same pass over a long axis."""
    is_large = isinstance(x.size, int) and x.size >= LIBRARY_SUM and x.dtype == jnp.float32
    drops_nan = context.platform() == "cpu" and jax.__version_info__ < (0, 12)
    if not (is_large and drops_nan and axis) or jax.typeof(x).sharding.mesh.size > 1:
        return extreme(reduce, x, axis, keepdims)
    y = _by_folding(reduce, axis, x)
    return y if keepdims else y.squeeze(axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _by_folding(reduce: Callable[..., Array], axes: Axes, x: Array) -> Array:
    axis = max(axes, key=lambda axis: x.shape[axis])
    pick = jnp.maximum if reduce is jnp.max else jnp.minimum

    def folded(x: Array) -> Array:
        # The last slices overlap, which changes no extreme.
        size = -(-x.shape[axis] // _FOLD)
        starts = (min(i * size, x.shape[axis] - size) for i in range(_FOLD))
        return functools.reduce(pick, (lax.slice_in_dim(x, i, i + size, 1, axis) for i in starts))

    if x.shape[axis] >= _FOLD**2:
        x = folded(x)
    # A second fold pays only if no threads then have to be woken.
    if x.shape[axis] >= _FOLD**2 and LIBRARY_SUM <= x.size < _FOLD * LIBRARY_SUM:
        x = folded(x)
    return extreme(reduce, x, axes, keepdims=True)


@_by_folding.defjvp
def _shared_among_ties(reduce: Any, axes: Axes, primals: Any, tangents: Any) -> tuple[Array, Array]:
    y = _by_folding(reduce, axes, *primals)
    ties = (primals[0] == y).astype(y.dtype)
    return y, (tangents[0] * ties).sum(axes, keepdims=True) / ties.sum(axes, keepdims=True)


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
