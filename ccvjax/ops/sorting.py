"""The order of the elements along an axis."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from ccvjax.ops.arrays import is_float, widen
from ccvjax.ops.dispatch import Lowering, dispatch, unless_cpu
from ccvjax.ops.sharding import varying_like

Keys = Int[Array, "rows n"]

_FEWEST_ELEMENTS = 1024
# Enough rows to fill a vector.
NETWORK_ROWS = 8
# Longer rows would need more than three passes.
_LONGEST_ROW = 2**21


def stable_order(x: Array, axis: int, descending: bool) -> Int[Array, "*shape"]:
    """The indices that sort `x` along `axis`. Ties keep their order, and NaN is the largest."""
    rows = jnp.moveaxis(lax.stop_gradient(x), axis, -1)
    n, is_known = rows.shape[-1], isinstance(x.size, int)
    suits = is_known and x.size >= _FEWEST_ELEMENTS and 1 < n <= _LONGEST_ROW
    has_many_rows = suits and x.size >= NETWORK_ROWS * n

    def tuned(rows: Array) -> Array:
        keys = as_ordered_integers(rows.reshape(-1, n))
        keys = ~keys if descending else keys
        return (by_network(keys) if has_many_rows else _by_digits(keys)).reshape(rows.shape)

    def reference(rows: Array) -> Array:
        return jnp.argsort(rows, descending=descending).astype(jnp.int32)

    fits = x.dtype == jnp.int32 or (is_float(x) and x.dtype.itemsize <= 4)
    lowerings = [
        Lowering(
            "xla",
            "by network" if has_many_rows else "by digits",
            tuned,
            cannot=None if fits and suits else "it is for many int32 or 16- and 32-bit floats",
            slower=unless_cpu(),
        ),
        Lowering("reference", "argsort", reference),
    ]
    order = dispatch("sort", lowerings, (rows,), backend=None, batched=(x.ndim > 1,))
    return jnp.moveaxis(order, -1, axis)


def canonical(x: Array) -> Array:
    """Floats whose bits are in their order: XLA would put −NaN first, and tell −0 from 0."""
    x = widen(x)
    return jnp.where(jnp.isnan(x), jnp.nan, jnp.where(x == 0, 0, x))


def as_ordered_integers(x: Array) -> Array:
    return flip_negatives(canonical(x).view(jnp.int32)) if is_float(x) else x


def flip_negatives(bits: Array) -> Array:
    """Turns the bits of floats into integers of the same order, and back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


def take(x: Array, indices: Array, axis: int = -1) -> Array:
    """`take_along_axis` for indices that are known to be in range."""
    return jnp.take_along_axis(
        x, indices, axis, mode="promise_in_bounds", wrap_negative_indices=False
    )


@jax.jit
def by_network(keys: Keys) -> Keys:
    """Batcher's bitonic network, which has no branches: the ascending order of every row."""
    n = keys.shape[1]
    places = jnp.arange(n, dtype=jnp.int32)
    # Each merge starts by mirroring, so smaller keys always move down and no padding is needed.
    masks = [
        mask
        for level in range((n - 1).bit_length())
        for mask in ((2 << level) - 1, *(1 << bit for bit in reversed(range(level))))
    ]

    def exchange(state: tuple[Array, Array], mask: Array) -> tuple[tuple[Array, Array], None]:
        partners = jnp.where(places ^ mask < n, places ^ mask, places)
        (keys, order), is_lower = state, (places < partners)[:, None]
        their_keys, their_order = (
            x.at[partners].get(mode="promise_in_bounds", wrap_negative_indices=False) for x in state
        )
        is_ahead = (their_keys < keys) | ((their_keys == keys) & (their_order < order))
        keys = jnp.where(is_lower, jnp.minimum(keys, their_keys), jnp.maximum(keys, their_keys))
        return (keys, jnp.where(is_ahead == is_lower, their_order, order)), None

    start = keys.T, varying_like(jnp.broadcast_to(places[:, None], keys.T.shape), keys)
    return lax.scan(exchange, start, jnp.array(masks, jnp.int32))[0][1].T


def _by_digits(keys: Keys) -> Keys:
    """Sorts words that hold a digit of the key and a place, from the lowest digit up.

    XLA sorts one array of integers five times as fast as keys that carry indices along.
    """
    n = keys.shape[1]
    place_bits = (n - 1).bit_length()
    digit_bits = 32 - place_bits
    unsigned, places = keys.view(jnp.uint32) ^ np.uint32(2**31), jnp.arange(n, dtype=jnp.uint32)
    order = None
    for digit in range(math.ceil(32 / digit_bits)):
        current = unsigned if order is None else take(unsigned, order)
        words = lax.sort(current >> digit * digit_bits << place_bits | places, is_stable=False)
        moves = (words & (1 << place_bits) - 1).astype(jnp.int32)
        order = moves if order is None else take(order, moves)
    return order  # type: ignore[return-value]
