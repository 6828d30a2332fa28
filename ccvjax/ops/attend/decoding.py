"""Attention of a few queries on a CPU, where the time goes to reading the cache."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from ccvjax.ops.arrays import widen
from ccvjax.ops.attend.reference import has_padding, softmax, visible_pairs
from ccvjax.ops.attend.tiled import in_memory, product
from ccvjax.ops.attend.tiles import Run, cut, put, sweep
from ccvjax.ops.sharding import varying_like
from ccvjax.tiling.key_ranges import span

# Every head is multiplied with every key head, which is free only while memory is the limit.
MOST_ROWS = 64
# The keys that are copied at a time.
BLOCK = 128
# Blocks copy what they read. They win where less than this share of the cache is in use.
SPARSE = 0.4

Visible = Bool[Array, "#batch #head query key"]


def attend(*args: Any, scale: float) -> Array:
    """A call that is differentiated keeps its few scores, as the reference does."""
    function = jax.custom_jvp(functools.partial(_infer, scale=scale))
    differentiated = functools.partial(_by_key_head, scale=scale)
    function.defjvp(lambda primals, tangents: jax.jvp(differentiated, primals, tangents))
    return function(*args)


@functools.partial(jax.jit, static_argnames="scale")
def _infer(*args: Any, scale: float) -> Array:
    """A NaN in the padding would reach the result in place, so blocks redo a call that has one."""
    q, k, v, sinks, bias, mask, pattern = args
    keys = k.shape[1]
    visible = visible_pairs(pattern, mask, bias, q.shape[1], keys)

    weigh = functools.partial(_weights, scale, bias, visible, sinks)
    start, stop = span(visible.any((0, 1, 2)))
    # Outside a conditional, XLA would fuse the cache's update into each read, and copy the cache.
    undone = varying_like(jnp.full((*q.shape[:3], v.shape[3]), jnp.nan, q.dtype), q)
    in_place = functools.partial(_in_place, q, k, v, weigh)
    out = lax.cond(stop - start >= SPARSE * keys, in_place, lambda: undone)
    in_blocks = functools.partial(_in_blocks, q, k, v, weigh, visible, start, stop)
    return lax.cond(jnp.isfinite(out).all(), lambda: out, in_blocks)


@functools.partial(jax.jit, static_argnames="scale")
def _by_key_head(*args: Any, scale: float) -> Array:
    """The reference, with no copy of a key head for each query head that shares it."""
    q, k, v, sinks, bias, mask, pattern = args
    (batch, queries, heads, depth), (_, keys, kv_heads, _) = q.shape, k.shape
    dtype, hiding = q.dtype, (pattern, mask, bias, queries, keys)
    visible, sees = visible_pairs(*hiding), jnp.ones((), bool)
    q, k, v = widen(q), widen(k), widen(v)
    if has_padding(*hiding):
        sees, seen = (x.mT[..., None] for x in (visible.any(3), _seen(visible, kv_heads)))
        q, k, v = jnp.where(sees, q, 0), jnp.where(seen, k, 0), jnp.where(seen, v, 0)
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", q.reshape(batch, queries, kv_heads, -1, depth), k)
    weights = _weights(scale, bias, visible, sinks, scores.reshape(batch, heads, queries, keys))
    out = jnp.einsum("bhgqk,bkhd->bqhgd", weights.reshape(scores.shape), v)
    return jnp.where(sees, out.reshape(batch, queries, heads, -1), 0).astype(dtype)


def _weights(scale: float, bias: Any, visible: Visible, sinks: Any, scores: Array) -> Array:
    return softmax(scores * scale + (0 if bias is None else bias), visible, sinks)


def _seen(visible: Visible, kv_heads: int) -> Bool[Array, "#batch #kv_head key"]:
    batch, heads, _, keys = visible.shape
    return visible.reshape(batch, min(heads, kv_heads), -1, keys).any(2)


def _in_place(q: Array, k: Array, v: Array, weigh: Any) -> Array:
    """Two plain products with the cache as it lies, `[key, kv_head · depth]`.

    A query is spread over the width of all key heads, with zeros outside its own.
    """
    batch, queries, heads, _ = q.shape
    _, keys, kv_heads, value = v.shape
    own = (jnp.arange(heads)[:, None] * kv_heads // heads == jnp.arange(kv_heads))[:, None, :, None]
    rows = jnp.where(own, q.swapaxes(1, 2)[:, :, :, None], 0).reshape(batch, heads * queries, -1)
    scores = product(k.reshape(batch, keys, -1), in_memory(rows.mT))
    weights = weigh(in_memory(scores).mT.reshape(batch, heads, queries, keys))
    out = product(in_memory(weights.reshape(batch, -1, keys)), v.reshape(batch, keys, -1))
    out = jnp.where(own, out.reshape(batch, heads, queries, kv_heads, value), 0).sum(3)
    return out.swapaxes(1, 2).astype(q.dtype)


def _in_blocks(
    q: Array, k: Array, v: Array, weigh: Any, visible: Visible, start: Array, stop: Array
) -> Array:
    """Copies the keys from `start` to `stop` a block at a time, head by head, then the values."""
    batch, queries, heads, depth = q.shape
    _, keys, kv_heads, value = v.shape
    matrices, size = batch * kv_heads, min(BLOCK, keys)
    rows = q.swapaxes(1, 2).reshape(matrices, -1, depth)
    seen = _seen(visible, kv_heads)

    def over_blocks(step: Any, width: int) -> Array:
        zeros = varying_like(jnp.zeros((*rows.shape[:2], width), widen(q).dtype), q)
        return sweep(step, start, stop, size, keys, zeros)

    def block_of(x: Array, run: Run, used: Any = True) -> Array:
        block = jnp.where(used, cut(x, None, run).swapaxes(1, 2), 0)
        return in_memory(block).reshape(matrices, size, -1)

    def score(run: Run, scores: Array) -> Array:
        return put(scores, product(rows, block_of(k, run), transposed=True), None, None, run)

    def accumulate(run: Run, out: Array) -> Array:
        used = cut(seen, None, None, run) & (run.indices() >= run.fresh)
        return out + product(cut(weights, None, None, run), block_of(v, run, used[..., None]))

    scores = over_blocks(score, keys)
    weights = weigh(scores.reshape(batch, heads, queries, keys)).reshape(scores.shape)
    out = over_blocks(accumulate, value).reshape(batch, heads, queries, value)
    return jnp.where(visible.any(3)[..., None], out, 0).swapaxes(1, 2).astype(q.dtype)
