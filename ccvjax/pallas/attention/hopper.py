"""Attention for Hopper GPUs, in Mosaic GPU.

The backward pass is two kernels, one for dq and one for dk and dv. Both recompute the weights, and
neither adds into global memory, so the gradients are the same bits on every run.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ccvjax.pallas.attention.hopper_pipeline import (
    BLOCK,
    ROWS,
    Ref,
    Work,
    each_tile,
    run,
    worker_count,
)
from ccvjax.pallas.attention.softmax import first_peaks, softmax_end, softmax_step, weights_of
from ccvjax.tiling.key_ranges import Limits, Pattern, padded, schedule

KEY_TILE = 128
# How registers hold a tile, and a vector along each of its two axes.
TILE = plgpu.Layout.WGMMA
ALONG = TILE.reduce(1), TILE.reduce(0)


@functools.partial(jax.jit, static_argnames=("scale", "interpret"))
def forward(
    q: Array,
    k: Array,
    v: Array,
    sinks: Array | None,
    pattern: Pattern,
    *,
    scale: float,
    interpret: bool,
) -> tuple[Array, Array]:
    batch, queries, heads, _ = q.shape
    plan = schedule(pattern, queries, k.shape[1], BLOCK, KEY_TILE)
    q, k, v = map(_aligned, (q, k, v))
    out, log_total = run(
        functools.partial(_attend, scale=scale),
        resident=[q],
        streams=[[k], [v]],
        tables=(plan.limits, first_peaks(sinks, heads)),
        outputs=[
            jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), q.dtype),
            jax.ShapeDtypeStruct((batch, heads, plan.limits.stop.shape[1]), jnp.float32),
        ],
        spans=plan.key_tiles,
        tile=KEY_TILE,
        # The interpreter takes the registers of two thread blocks for one memory, and sees a race.
        workers=1 if interpret else worker_count(pattern, interpret),
        backwards=True,
        interpret=interpret,
    )
    return out[:, :queries], log_total[..., :queries]


@functools.partial(jax.jit, static_argnames=("scale", "interpret"))
def backward(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    log_total: Array,
    delta: Array,
    pattern: Pattern,
    *,
    scale: float,
    interpret: bool,
) -> tuple[Array, Array, Array]:
    queries, keys = q.shape[1], k.shape[1]
    q, k, v, g = map(_aligned, (q, k, v, g))
    log_total, delta = padded(log_total, 2, BLOCK, jnp.inf), padded(delta, 2, BLOCK)
    launch = functools.partial(run, interpret=interpret)

    plan = schedule(pattern, queries, keys, BLOCK, KEY_TILE)
    (dq,) = launch(
        functools.partial(_query_gradient, scale=scale),
        resident=[q, g],
        streams=[[k], [v]],
        tables=(plan.limits, log_total, delta),
        outputs=[jax.ShapeDtypeStruct(q.shape, q.dtype)],
        spans=plan.key_tiles,
        tile=KEY_TILE,
        workers=worker_count(pattern, interpret),
        backwards=True,
    )

    # dk and dv stay in registers, and what they leave must hold two tiles and a tile's limits.
    query_tile = 128 if q.shape[3] + v.shape[3] <= 128 and pattern.q_segments is None else 64
    plan = schedule(pattern, queries, keys, query_tile, BLOCK)
    dk, dv = launch(
        functools.partial(_key_gradients, scale=scale, heads=q.shape[2] // k.shape[2]),
        resident=[k, v],
        streams=[[q, log_total], [g, delta]],
        tables=(plan.limits,),
        outputs=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (k, v)],
        spans=plan.query_tiles,
        tile=query_tile,
        # With segments, the masks leave no registers for a loop over pieces.
        workers=worker_count(pattern, interpret) if pattern.q_segments is None else None,
        backwards=False,
    )
    return dq[:, :queries], dk[:, :keys], dv[:, :keys]


def _attend(work: Work, limits: Limits, peaks: Ref, *, scale: float) -> list[Array]:
    """While one tile's softmax runs, so does the product of the tile before with its values."""
    (q,), (keys, values) = work.resident, work.streams
    shape = ROWS, KEY_TILE

    def softmax(scores: Array, tile: Array, load: Array, peak: Array, total: Array) -> Any:
        keys.release(load)
        spread = functools.partial(_spread, shape=shape, axis=0)
        return _masked(
            work, limits, scores, tile, 0, lambda x: softmax_step(x, peak, total, scale, 1, spread)
        )

    def first_scores(scores: Ref) -> Array:
        with work.turn:
            plgpu.wgmma(scores, q, _transposed(*keys.take(work.first_load)))
        return scores[...]

    def step(tile: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        load, weights, peak, total, sums = carry

        def overlapped(refs: tuple[Ref, ...]) -> None:
            def next_scores(scores: Ref) -> Array:
                # Taking turns puts each warpgroup's softmax under the other's products.
                with work.turn:
                    plgpu.wgmma(scores, q, _transposed(*keys.take(load + 1)))
                    plgpu.wgmma(refs[0], weights, *values.take(load))
                return plgpu.wgmma_accumulator_load(scores, wait_n=1)

            scores = pl.run_scoped(next_scores, plgpu.ACC(shape))
            for ref, x in zip(refs[1:], softmax(scores, tile, load + 1, peak, total), strict=True):
                ref[...] = x

        state = plgpu.ACC.init(sums), _zeros(shape), peak, total, total
        sums, fresh, higher, larger, shrink = pl.run_state(overlapped)(state)
        values.release(load)
        return (
            load + 1,
            fresh.astype(q.dtype),
            higher,
            larger,
            sums * _spread(shrink, sums.shape, 0),
        )

    scores = pl.run_scoped(first_scores, plgpu.ACC(shape))
    before = (plgpu.layout_cast(jnp.full(ROWS, peaks[i, work.head]), ALONG[0]) for i in range(2))
    weights, peak, total, _ = softmax(scores, work.span.start, work.first_load, *before)
    sums = _zeros((ROWS, values.buffers[0].shape[2]))
    carry = work.first_load, weights.astype(q.dtype), peak, total, sums
    load, weights, peak, total, sums = lax.fori_loop(
        work.span.start + 1, work.span.stop, step, carry
    )
    (sums,) = _added((sums, weights, *values.take(load)))
    values.release(load)
    factor, log_total = softmax_end(peak, total)
    return [sums * _spread(factor, sums.shape, 0), log_total]


def _query_gradient(work: Work, limits: Limits, *per_query: Ref, scale: float) -> list[Array]:
    (q, g), (keys, values) = work.resident, work.streams
    shape = ROWS, KEY_TILE
    log_total, delta = (
        _read(x.at[work.example, work.head, work.rows], shape, 0) for x in per_query
    )

    def step(_: Any, tile: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        load, dq = carry
        (k,) = keys.take(load)

        weights = weights_of(_masked(work, limits, _scores(q, k), tile, 0), log_total, scale)
        (d_weights,) = _added((-delta, g, _transposed(*values.take(load))))
        values.release(load)
        (dq,) = _added((dq, (weights * d_weights).astype(q.dtype), k))
        keys.release(load)
        return load + 1, dq

    _, dq = each_tile(work.span, 1, step, (work.first_load, _zeros(q.shape)))
    return [dq * scale]


def _key_gradients(work: Work, limits: Limits, *, scale: float, heads: int) -> list[Array]:
    """A tile is `[key, query]` here. All the query heads of a key head stream past it."""
    (k, v), (queries, cotangents) = work.resident, work.streams
    shape = ROWS, queries.buffers[0].shape[1]

    def step(_: Any, tile: Array, carry: Any) -> Any:
        load, dk, dv = carry
        q, log_total = queries.take(load)
        scores = _masked(work, limits, _scores(k, q), tile, 1)
        weights = weights_of(scores, _read(log_total, shape, 1), scale)
        g, delta = cotangents.take(load)
        d_weights, dv = _added(
            (-_read(delta, shape, 1), v, _transposed(g)), (dv, weights.astype(k.dtype), g)
        )
        (dk,) = _added((dk, (weights * d_weights).astype(k.dtype), q))
        # The next load must not overtake the plain reads of the two vectors.
        plgpu.commit_smem()
        queries.release(load)
        cotangents.release(load)
        return load + 1, dk, dv

    _, dk, dv = each_tile(
        work.span, heads, step, (work.first_load, _zeros(k.shape), _zeros(v.shape))
    )
    return [dk * scale, dv]


def _masked(
    work: Work,
    limits: Limits,
    scores: Array,
    tile: Array,
    query_axis: int,
    then: Callable[[Array], Any] = lambda scores: scores,
) -> Any:
    """`then(scores)`, with the hidden scores at −∞. A tile that hides none skips the mask.

    Inside the branch, `then` is safe from the assembler, which would move the wait for a running
    product ahead of it.
    """
    key_axis = 1 - query_axis
    runs = work.rows, pl.ds(tile * scores.shape[1], scores.shape[1])

    def read(table: Ref, axis: int) -> Array:
        example = work.example if table.shape[0] > 1 else 0
        return _read(table.at[example, runs[axis]], scores.shape, axis)

    def hidden() -> Array:
        key = plgpu.broadcasted_iota(jnp.int32, scores.shape, key_axis, layout=TILE)
        first_key = runs[key_axis].start
        if key_axis == 1:
            # Two bits of a column's number depend on the thread, and the others on the register.
            # Taken apart, the comparisons are with constants, and hold no registers of their own.
            key, first_key = key & ~6, first_key + (key & 6)
        readers = (functools.partial(read, axis=axis) for axis in (query_axis, key_axis))
        return jnp.where(limits.visible(key, first_key, *readers), scores, -jnp.inf)

    return lax.cond(work.span.is_full(tile), lambda: then(scores), lambda: then(hidden()))


def _scores(rows: Ref, tile: Ref) -> Array:
    return _added((_zeros((ROWS, tile.shape[0])), rows, _transposed(tile)))[0]


def _transposed(x: Ref) -> Ref:
    return x.transpose((1, 0))


def _added(*terms: tuple[Array, Array, Ref]) -> list[Array]:
    """`sums + a @ b` for each term. The products are issued together, then awaited."""

    def products(accumulators: list[Ref]) -> None:
        for accumulator, (_, a, b) in zip(accumulators, terms, strict=True):
            plgpu.wgmma(accumulator, a, b)

    return pl.run_state(products)([plgpu.ACC.init(sums) for sums, _, _ in terms])


def _aligned(x: Array) -> Array:
    """The swizzled layout that `wgmma` reads comes in groups of 8 rows."""
    return padded(x, 1, 8)


def _read(vector: Ref, shape: tuple[int, ...], axis: int) -> Array:
    values = plgpu.load(vector, layout=ALONG[axis], optimized=False)  # type: ignore[call-arg]
    return _spread(values, shape, axis)


def _spread(vector: Array, shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcast_in_dim(vector, shape, (axis,))


def _zeros(shape: tuple[int, ...]) -> Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), TILE)
