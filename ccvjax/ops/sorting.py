"""The order of the elements along an axis."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from ccvjax.ops.arrays import is_float, widen
from ccvjax.ops.dispatch import Lowering, dispatch, unless_cpu
from ccvjax.ops.loops import IN_RANGE, one_at_a_time, read, write
from ccvjax.ops.sharding import varying_like

Keys = Int[Array, "rows n"]

_FEWEST_ELEMENTS = 1024
# Enough rows to fill a vector.
NETWORK_ROWS = 8
# The bits of a digit. Long rows take three passes in place of four.
_DIGIT, _WIDE_DIGIT = 8, 11
# The network's time for each element grows with a row's length, and that of digits does not.
_LONGEST_NETWORK = 1024


def stable_order(x: Array, axis: int, descending: bool) -> Int[Array, "*shape"]:
    """The indices that sort `x` along `axis`. Ties keep their order, and NaN is the largest."""
    rows = jnp.moveaxis(lax.stop_gradient(x), axis, -1)
    n, is_known = rows.shape[-1], isinstance(x.size, int)
    suits = is_known and x.size >= _FEWEST_ELEMENTS and n > 1
    has_many_rows = suits and x.size >= NETWORK_ROWS * n and n <= _LONGEST_NETWORK

    def tuned(rows: Array) -> Array:
        keys = as_ordered_integers(rows.reshape(-1, n))
        keys = ~keys if descending else keys
        return (by_network if has_many_rows else by_digits)(keys).reshape(rows.shape)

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
    if not is_float(x):
        return x
    x = canonical(x)
    return flip_negatives(x.view(f"int{8 * x.itemsize}"))


def flip_negatives(bits: Array) -> Array:
    """Turns the bits of floats into integers of the same order, and back."""
    return bits ^ (bits >> (8 * bits.itemsize - 1) & jnp.iinfo(bits.dtype).max)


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
        their_keys, their_order = (x.at[partners].get(**IN_RANGE) for x in state)
        is_ahead = (their_keys < keys) | ((their_keys == keys) & (their_order < order))
        keys = jnp.where(is_lower, jnp.minimum(keys, their_keys), jnp.maximum(keys, their_keys))
        return (keys, jnp.where(is_ahead == is_lower, their_order, order)), None

    start = keys.T, varying_like(jnp.broadcast_to(places[:, None], keys.T.shape), keys)
    return lax.scan(exchange, start, jnp.array(masks, jnp.int32))[0][1].T


@jax.jit
@one_at_a_time
def by_digits(keys: Keys) -> Keys:
    """A radix sort of all rows, from the lowest digit up: the ascending order of every row."""
    rows, n = keys.shape
    bits = _WIDE_DIGIT if n >= 2 << _WIDE_DIGIT else _DIGIT
    unsigned = keys.view(jnp.uint32) ^ np.uint32(2**31)

    def by_digit(order: Keys, shift: Array) -> tuple[Keys, None]:
        digits = (take(unsigned, order) >> shift & (1 << bits) - 1).astype(jnp.int32)
        bins = (digits + (jnp.arange(rows, dtype=jnp.int32)[:, None] << bits)).ravel()
        counts = jnp.zeros(rows << bits, jnp.int32).at[bins].add(1, **IN_RANGE)
        return _dealt(order.ravel(), bins, counts.cumsum() - counts).reshape(rows, n), None

    start = varying_like(lax.broadcasted_iota(jnp.int32, keys.shape, 1), keys)
    return lax.scan(by_digit, start, jnp.arange(0, 32, bits, dtype=jnp.uint32))[0]


def _dealt(values: Array, bins: Array, starts: Array) -> Array:
    """`values`, each moved to the next free place of its bin."""

    def deal(i: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        dealt, free, place = state
        free = write(free, place + 1, read(bins, i))
        return write(dealt, read(values, i), place), free, read(free, read(bins, i + 1))

    state = jnp.zeros_like(values), starts, read(starts, bins[0])
    return lax.fori_loop(0, len(values), deal, state)[0]


@functools.partial(jax.jit, static_argnums=1)
def compacted(keep: Bool[Array, " n"], slots: int) -> Int[Array, " slots"]:
    """The first `slots` indices where `keep` holds. Unused slots hold `n`. For a CPU."""

    @one_at_a_time
    def appended(keep: Array) -> tuple[Array, Array]:
        def append(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            # An index stays only if the count moves on. The spare slot takes what does not fit.
            return write(state[0], i, state[1]), state[1] + read(keep, i)

        start = varying_like((jnp.zeros(slots + 1, jnp.int32), jnp.int32(0)), keep)
        return lax.fori_loop(jnp.int32(0), len(keep), append, start)

    places, count = appended(keep)
    return jnp.where(jnp.arange(slots) < count, places[:slots], len(keep))
