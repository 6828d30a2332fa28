"""Attention in XLA, one tile of scores at a time.

Each pass takes a block of one axis and sweeps over the part of the other axis that the block can
see. All loops are rolled and all tiles have one shape, so neither the program nor its workspace
grows with the square of the length.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ccvjax.ops.arrays import widen
from ccvjax.ops.attend.tiles import (
    Group,
    Run,
    Tiling,
    Visibility,
    add,
    choose_tiling,
    cut,
    put,
    sweep,
)
from ccvjax.ops.products import unfused
from ccvjax.ops.sharding import varying_like
from ccvjax.tiling.key_ranges import Pattern

# While a row's weights sum to something between these, none that matters left float32's range.
SAFE_TOTALS = (2.0**-50, 2.0**80)

Rows = Float[Array, "matrix row 1"]


class Saved(NamedTuple):
    """A query's weights are `exp(scores − shift − log_total)`. Its shift is ∞ if it sees no key.

    The two are kept apart because a bias as large as −1e9 would round the second away.
    """

    out: Float[Array, "batch query head value"]
    shift: Float[Array, "batch head query"]
    log_total: Float[Array, "batch head query"]


@functools.partial(jax.jit, static_argnames=("scale", "on_cpu"))
def forward(
    q: Array,
    k: Array,
    v: Array,
    sinks: Array | None,
    bias: Array | None,
    mask: Array | None,
    pattern: Pattern,
    *,
    scale: float,
    on_cpu: bool,
) -> tuple[Array, Saved]:
    batch, queries, heads, _ = q.shape
    keys, value = k.shape[1], v.shape[3]
    wide = widen(q).dtype
    tiling = choose_tiling(q, k, pattern, on_cpu)
    visibility = Visibility.of(pattern, mask, bias, queries, keys)

    def attend(group: Group, rows: Run, saved: Saved) -> Saved:
        # Rows that the last block shares with the one before are simply written twice.
        rows = Run(rows.start, rows.size)
        q_block, scale_left = _scaled(group.of_queries(q, rows), scale)

        def tile(columns: Run) -> tuple[Array, Array, Any]:
            addend = group.by_matrix(visibility.addend(group, rows, columns, wide))
            addend = lax.collapse(addend, 1, 3)
            k_tile, v_tile = group.of_keys(k, columns), group.of_keys(v, columns)
            sees: Any = True
            if visibility.has_padding:
                sees = _in_use(addend, 2)
                k_tile, v_tile = _zeroed((k_tile, v_tile), _in_use(addend, 1))
            scores = product(q_block, k_tile, transposed=True)
            return scores * scale_left + addend, v_tile, sees

        start, stop = visibility.key_span(group, rows, keys)
        zeros = varying_like(jnp.zeros((*q_block.shape[:2], 1), wide), q)
        weighted, shift, total, sees = _softmax_sums(tile, start, stop, tiling, keys, zeros, value)
        weighted, shift, total, sees = (
            group.by_head(x, rows.size) for x in (weighted, shift, total, sees)
        )
        log_total = jnp.log(total)
        if sinks is not None:
            sink = cut(sinks, group.heads)[:, None, None] - shift
            total, log_total = total + jnp.exp(sink), jnp.logaddexp(log_total, sink)
        out = jnp.where(sees, weighted * (1 / total), 0).swapaxes(1, 2)
        per_query = group.examples, group.heads, rows
        return Saved(
            put(saved.out, out, group.examples, rows, group.heads),
            put(saved.shift, jnp.where(sees, shift, jnp.inf)[..., 0], *per_query),
            put(saved.log_total, jnp.where(sees, log_total, 0)[..., 0], *per_query),
        )

    def attend_group(index: Array, saved: Saved) -> Saved:
        step = functools.partial(attend, tiling.group(index, q, k))
        return sweep(step, 0, queries, tiling.queries, queries, saved)

    per_query = jnp.zeros((batch, heads, queries), wide)
    saved = Saved(jnp.zeros((batch, queries, heads, value), q.dtype), per_query, per_query)
    saved = lax.fori_loop(0, tiling.groups(k), attend_group, varying_like(saved, q))
    return saved.out, saved


def _softmax_sums(
    tile: Callable[[Run], tuple[Array, Array, Any]],
    start: Array,
    stop: Array,
    tiling: Tiling,
    keys: int,
    zeros: Rows,
    value: int,
) -> tuple[Float[Array, "matrix row value"], Rows, Rows, Bool[Array, "matrix row 1"]]:
    """`Σ weights·v`, the shift, `Σ weights` and whether each row saw a key.

    The weights are `exp(scores − shift)`. A running maximum would cost a pass over every tile, and
    is seldom needed. So the first attempt shifts by 0, and only if a sum comes out unsafe does a
    second one find the true maximum.
    """
    nothing = (zeros + jnp.zeros(value, zeros.dtype), zeros, zeros != 0)

    def highest(columns: Run, peak: Rows) -> Rows:
        return jnp.maximum(peak, tile(columns)[0].max(2, keepdims=True))

    def attempt(state: tuple[Any, ...]) -> tuple[Any, ...]:
        attempts = state[0]
        peak = sweep(highest, start, stop * attempts, tiling.keys, keys, zeros - jnp.inf)
        shift = jnp.where(jnp.isfinite(peak), peak, 0)

        def accumulate(columns: Run, sums: Any) -> Any:
            scores, v_tile, sees = tile(columns)
            weights = jnp.exp(scores - shift)
            return (
                sums[0] + product(weights, v_tile),
                sums[1] + weights.sum(2, keepdims=True),
                sums[2] | sees,
            )

        return attempts + 1, shift, *sweep(accumulate, start, stop, tiling.keys, keys, nothing)

    def unfinished(state: tuple[Any, ...]) -> Array:
        attempts, _, _, total, sees = state
        safe = (total > SAFE_TOTALS[0]) & (total < SAFE_TOTALS[1])
        return (attempts == 0) | (attempts == 1) & (sees & ~safe).any()

    first = varying_like(jnp.int32(0), zeros), zeros, *nothing
    _, shift, weighted, total, sees = lax.while_loop(unfinished, attempt, first)
    return weighted, shift, total, sees


@functools.partial(jax.jit, static_argnames=("scale", "on_cpu"))
def backward(
    args: tuple[Any, ...], saved: Saved, g: Array, *, scale: float, on_cpu: bool
) -> tuple[Any, ...]:
    """Holds a tile as `[key, query]`, so that no product needs its left side transposed."""
    q, k, v, sinks, bias, mask, pattern = args
    _, queries, heads, depth = q.shape
    _, keys, kv_heads, _ = k.shape
    wide = widen(q).dtype
    tiling = choose_tiling(q, k, pattern, on_cpu)
    visibility = Visibility.of(pattern, mask, bias, queries, keys)
    sees = (saved.shift != jnp.inf).mT[..., None]
    # With the product right under the sum, XLA would run a tiny matrix product for each query.
    delta = jnp.where(sees, widen(saved.out) * widen(g), 0).sum(3).mT
    shifts = (saved.shift + saved.log_total,) if bias is None else (saved.shift, saved.log_total)
    # Heads that share a key head lie end to end in a tile's rows. A loop that read their mask and
    # shifts from where those come would divide each index, and a CPU would not vectorise it.
    apart: Any = unfused if on_cpu and heads > kv_heads else lambda function: function

    def block_gradients(group: Group, columns: Run, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        k_block, scale_left = _scaled(group.of_keys(k, columns), scale)
        v_block = group.of_keys(v, columns)
        k_transposed = in_memory(in_memory(k_block).mT)

        def accumulate(rows: Run, sums: tuple[Any, ...]) -> tuple[Any, ...]:
            dq, dk, dv, dbias = sums
            addend = visibility.addend(group, rows, columns, wide)
            addend = lax.collapse(apart(group.keys_first)(addend), 2)
            q_tile, g_tile = group.of_queries(q, rows), group.of_queries(g, rows)
            k_tile, v_tile, k_t = k_block, v_block, k_transposed
            if visibility.has_padding:
                seen = _in_use(addend, 2)
                q_tile, g_tile = _zeroed((q_tile, g_tile), _in_use(addend, 1))
                k_tile, v_tile = _zeroed((k_tile, v_tile), seen)
                k_t = in_memory(jnp.where(seen.mT, k_t, 0))

            def per_query(x: Array) -> Array:
                return apart(jnp.copy)(group.per_query(x, rows))

            scores = product(k_tile, q_tile, transposed=True)
            scores = scores * scale_left + addend
            for shift in shifts:
                scores -= per_query(shift)
            weights = jnp.exp(scores)
            d_weights = product(v_tile, g_tile, transposed=True)
            d_scores = weights * (d_weights - per_query(delta))

            dq_tile = product(k_t, d_scores)
            if bias is not None:
                d_bias = group.by_head(d_scores.mT, rows.size)
                shared = tuple(axis for axis, size in enumerate(bias.shape) if size == 1)
                where = group.examples, group.heads, rows, columns
                dbias = add(dbias, d_bias.sum(shared, keepdims=True), *where)
            return (
                add(dq, dq_tile.reshape(*dq.shape[:3], rows.size), None, None, None, rows),
                dk + product(d_scores, q_tile),
                dv + product(weights, g_tile),
                dbias,
            )

        dq, dk, dv, dbias = gradients
        zeros = varying_like([jnp.zeros(x.shape, wide) for x in (k_block, v_block)], q)
        start, stop = visibility.query_span(group, columns)
        dq, *blocks, dbias = sweep(
            accumulate, start, stop, tiling.queries, queries, (dq, *zeros, dbias)
        )
        dk_block, dv_block = (group.by_head(x, columns.size).swapaxes(1, 2) for x in blocks)
        where = group.examples, columns, group.kv_heads
        return dq, add(dk, dk_block * scale, *where), add(dv, dv_block, *where), dbias

    def group_gradients(index: Array, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        group = tiling.group(index, q, k)
        step = functools.partial(block_gradients, group)
        # Rows whose length is a power of two would all fall on the same lines of the cache.
        shape = group.size, depth, heads // kv_heads, queries + 16
        sums = varying_like(jnp.zeros(shape, wide), q)
        sums, *others = sweep(step, 0, keys, tiling.keys, keys, (sums, *gradients[1:]))
        sums = sums[..., :queries]
        dq = sums.reshape(tiling.examples, -1, *sums.shape[1:]).transpose(0, 4, 1, 3, 2)
        dq = dq.reshape(tiling.examples, queries, -1, depth) * _scaled(k, scale)[1]
        return put(gradients[0], dq, group.examples, None, group.heads), *others

    zeros = [jnp.zeros(x.shape, x.dtype) for x in (q, k, v)]
    dbias = None if bias is None else jnp.zeros(bias.shape, wide)
    gradients = varying_like((*zeros, dbias), q)
    dq, dk, dv, dbias = lax.fori_loop(0, tiling.groups(k), group_gradients, gradients)
    d_sinks = None
    if sinks is not None:
        d_sinks = sink_gradient(sinks[:, None] - saved.shift - saved.log_total, delta)
    return dq, dk, dv, d_sinks, dbias, None, jax.tree.map(lambda _: None, pattern)


def sink_gradient(
    log_weights: Float[Array, "batch head query"], delta: Float[Array, "batch head query"]
) -> Float[Array, " head"]:
    """From the logarithm of each sink's weight, and `delta = ⟨out, g⟩`: a sink's value is 0."""
    return -(jnp.exp(log_weights) * delta).sum((0, 2))


def _scaled(x: Array, scale: float) -> tuple[Array, float]:
    """`x` times the scale, and what is left of the scale. A 16-bit type would round the product."""
    return (x, scale) if x.dtype.itemsize < 4 else (x * scale, 1.0)


def product(a: Array, b: Array, transposed: bool = False) -> Array:
    """`a @ b` or `a @ b.mT`, in at least float32. float16 is too narrow for unshifted weights."""
    wide = widen(a).dtype
    dtype = jnp.bfloat16 if b.dtype == jnp.bfloat16 or a.dtype == jnp.bfloat16 else wide
    axes = (((2,), (2 if transposed else 1,)), ((0,), (0,)))
    return lax.dot_general(a.astype(dtype), b.astype(dtype), axes, preferred_element_type=wide)


def in_memory(x: Array) -> Array:
    """`x`, hidden from XLA's algebra, which would fold it into the next step."""
    return lax.optimization_barrier(x)


def _in_use(addend: Float[Array, "matrix a b"], axis: int) -> Bool[Array, "matrix other 1"]:
    # A sum of floats is many times faster on a CPU than `any`.
    return (addend != -jnp.inf).astype(addend.dtype).sum(axis)[..., None] > 0


def _zeroed(arrays: tuple[Array, ...], used: Array) -> tuple[Array, ...]:
    """A weight of zero would not stop a NaN in the padding."""
    return tuple(jnp.where(used, x, 0) for x in arrays)
