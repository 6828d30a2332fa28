"""Attention of a few queries on a CPU, where the time goes to reading the cache."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ccvjax.ops.attend import tiled
from ccvjax.ops.attend.reference import softmax, visible_pairs
from ccvjax.ops.sharding import varying_like

# Every head is multiplied with every key head, which is free only while memory is the limit.
MOST_ROWS = 64
# Tiles copy what they read. They win only in a long cache of which less than this share is seen.
LONG_CACHE, SPARSE = 512, 1 / 8


@functools.partial(jax.jit, static_argnames="scale")
def attend(*args: Any, scale: float) -> Array:
    """Two plain products with the cache as it lies, `[key, kv_head · depth]`, and no copy of it.

    A query is spread over the width of all key heads, with zeros outside its own. A NaN in the
    padding or in another head would then reach the result, so the tiles redo a call that has one.
    """
    q, k, v, sinks, bias, mask, pattern = args
    batch, queries, heads, _ = q.shape
    _, keys, kv_heads, value = v.shape
    visible = visible_pairs(pattern, mask, bias, queries, keys)
    own = (jnp.arange(heads)[:, None] * kv_heads // heads == jnp.arange(kv_heads))[:, None, :, None]

    def in_place() -> Array:
        rows = jnp.where(own, q.swapaxes(1, 2)[:, :, :, None], 0).reshape(
            batch, heads * queries, -1
        )
        scores = tiled.product(k.reshape(batch, keys, -1), tiled.in_memory(rows.mT))
        scores = tiled.in_memory(scores).mT.reshape(batch, heads, queries, keys) * scale
        weights = softmax(scores if bias is None else scores + bias, visible, sinks)
        weights = tiled.in_memory(weights.reshape(batch, -1, keys))
        out = tiled.product(weights, v.reshape(batch, keys, -1))
        out = jnp.where(own, out.reshape(batch, heads, queries, kv_heads, value), 0).sum(3)
        return out.swapaxes(1, 2).astype(q.dtype)

    if keys < LONG_CACHE:
        out = in_place()
    else:
        undone = varying_like(jnp.full((batch, queries, heads, value), jnp.nan, q.dtype), q)
        out = lax.cond(visible.any((0, 1, 2)).mean() >= SPARSE, in_place, lambda: undone)
    in_tiles = functools.partial(tiled.forward, *args, scale=scale, on_cpu=True)
    return lax.cond(jnp.isfinite(out).all(), lambda: out, lambda: in_tiles()[0])
