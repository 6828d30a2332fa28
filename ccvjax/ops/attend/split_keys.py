"""A few queries against many keys on a Hopper GPU, as in decoding, which is bound by memory.

The query heads of a key head become rows of one block, so that the cache is read once, where it
lies. Its keys are cut into parts that count as examples, so that every core has some.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ccvjax.ops.attend.kernels import in_use
from ccvjax.ops.attend.reference import softmax
from ccvjax.ops.derivatives import with_gradient
from ccvjax.pallas.attention import sizes
from ccvjax.pallas.attention.softmax import LOG2_E
from ccvjax.tiling.key_ranges import Pattern, padded

# Two for each core, so that the work evens out where a cache is partly filled.
ENOUGH_PIECES = 256
FEWEST_KEYS = 256


def obstacle(q: Array, k: Array) -> str | None:
    rows = q.shape[1] * q.shape[2] // k.shape[2]
    is_few = rows <= sizes.ROWS and k.shape[1] >= FEWEST_KEYS
    return None if is_few else "it is for a few queries and many keys"


def attend(*args: Any, general: Callable[..., Array], scale: float, interpret: bool) -> Array:
    """`general` serves the calls that are differentiated."""
    return with_gradient(
        general,
        forward=functools.partial(jax.vjp, general),
        backward=lambda args, pull_back, g: pull_back(g),
        inference=functools.partial(_in_parts, scale=scale, interpret=interpret),
    )(*args)


def _in_parts(
    q: Array,
    k: Array,
    v: Array,
    sinks: Array | None,
    bias: None,
    mask: None,
    pattern: Pattern,
    **settings: Any,
) -> Array:
    # Imported late, because an old JAX lacks what the kernel uses.
    from ccvjax.pallas.attention import hopper

    (batch, queries, heads, _), (_, keys, kv_heads, value) = q.shape, v.shape
    group, parts = heads // kv_heads, _parts(batch * kv_heads, keys)

    def of_keys(x: Array) -> Array:
        x = jnp.broadcast_to(x, (batch, *x.shape[1:]))
        return x.reshape(batch * parts, -1, *x.shape[2:])

    rows = lax.collapse(q.reshape(batch, queries, kv_heads, group, -1).swapaxes(2, 3), 1, 3)
    folded = jnp.repeat(rows, parts, 0), of_keys(k), of_keys(v)
    segments: Any = [None, None]
    if pattern.q_segments is not None:
        q_ids, k_ids = pattern.segments()
        segments = jnp.repeat(jnp.repeat(q_ids, group, 1), parts, 0), of_keys(k_ids)
    offset = None
    if pattern.causal:
        own = jnp.arange(queries, dtype=jnp.int32) + pattern.offset(queries, keys)
        own = jnp.repeat(jnp.broadcast_to(own, (batch, queries)), group, 1)[:, None]
        first_key = jnp.arange(0, keys, keys // parts, jnp.int32)[:, None]
        offset = lax.collapse(own - first_key - jnp.arange(rows.shape[1], dtype=jnp.int32), 0, 2)
    seen = None if pattern.pairs_up(queries, keys) else of_keys(in_use(pattern, queries, keys)[1])
    out, log_total = hopper.forward(
        *(padded(x, 3, sizes.hopper_head(q, v)) for x in folded),
        None,
        Pattern(pattern.causal, pattern.window, offset, *segments),
        seen,
        **settings,
    )

    out = out[..., :value].reshape(batch, parts, queries, group, kv_heads, value)
    log_total = log_total.reshape(batch, parts, kv_heads, queries, group)
    out = lax.collapse(out.transpose(0, 4, 3, 2, 1, 5), 1, 3)
    log_total = lax.collapse(log_total.transpose(0, 2, 4, 3, 1), 1, 3)
    sees = log_total != jnp.inf
    shares = softmax(log_total / LOG2_E, sees, sinks)
    weighted = jnp.where(sees[..., None], shares[..., None] * out, 0)
    return weighted.sum(3).swapaxes(1, 2).astype(q.dtype)


def _parts(pieces: int, keys: int) -> int:
    """A part's keys must be a multiple of 8, or the cache would be copied to pad them."""
    can_halve = keys % 16 == 0 and keys >= 2 * FEWEST_KEYS
    return 2 * _parts(2 * pieces, keys // 2) if can_halve and pieces < ENOUGH_PIECES else 1
