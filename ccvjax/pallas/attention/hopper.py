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

from ccvjax.pallas.attention.hopper_pipeline import BLOCK, ROWS, Ref, Work, each_tile, run
from ccvjax.pallas.attention.softmax import first_peaks, softmax_end, softmax_step, weights_of
from ccvjax.tiling.key_ranges import Pattern, padded
from ccvjax.tiling.key_tiles import Limits, schedule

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
        tables=(plan.of_queries, first_peaks(sinks, heads)),
        outputs=[
            jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), q.dtype),
            jax.ShapeDtypeStruct((batch, heads, pl.cdiv(queries, BLOCK) * BLOCK), jnp.float32),
        ],
        spans=plan.key_tiles,
        tile=KEY_TILE,
        # The interpreter takes the registers of two thread blocks for one memory, and sees a race.
        workers=1 if interpret else None,
        interpret=interpret,
    )
    return out[:, :queries], log_total[..., :queries]


@functools.partial(jax.jit, static_argnames=("scale", "interpret"))
def backward(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    out: Array,
    log_total: Array,
    pattern: Pattern,
    *,
    scale: float,
    interpret: bool,
) -> tuple[Array, Array, Array, Array]:
    """dq, dk, dv, and `delta`, which is ⟨out, g⟩ as `[batch, head, query]`."""
    queries, keys = q.shape[1], k.shape[1]
    q, k, v, g, out = map(_aligned, (q, k, v, g, out))
    log_total = padded(log_total, 2, BLOCK, jnp.inf)
    launch = functools.partial(run, interpret=interpret, workers=1 if interpret else None)
    # What the sums and the resident rows leave of the registers must hold two tiles.
    tile = 128 if q.shape[3] + v.shape[3] <= 128 else 64

    plan = schedule(pattern, queries, keys, BLOCK, tile)
    dq, delta = launch(
        functools.partial(_query_gradient, scale=scale),
        resident=[q, g, out],
        streams=[[k], [v]],
        tables=(plan.of_queries, log_total),
        outputs=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (q, log_total)],
        spans=plan.key_tiles,
        tile=tile,
    )

    # Segment ids and the queries' own limits take a register for each column.
    tile = tile if pattern.q_segments is None and plan.of_keys is not None else 64
    plan = schedule(pattern, queries, keys, tile, BLOCK)
    heads, axis = q.shape[2] // k.shape[2], int(plan.of_keys is None)
    dk, dv = launch(
        functools.partial(_key_gradients, scale=scale, heads=heads, axis=axis),
        resident=[k, v],
        streams=[[q, log_total], [g, delta]],
        tables=(plan.of_keys or plan.of_queries,),
        outputs=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (k, v)],
        spans=plan.query_tiles,
        tile=tile,
        in_place=True,
    )
    return dq[:, :queries], dk[:, :keys], dv[:, :keys], delta[..., :queries]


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
                return _first_of_two(scores)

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
    work.release()
    sums = _added(sums, weights, *values.take(load))
    values.release(load)
    factor, log_total = softmax_end(peak, total)
    return [sums * _spread(factor, sums.shape, 0), log_total]


def _query_gradient(work: Work, limits: Limits, log_totals: Ref, *, scale: float) -> list[Array]:
    """The resident rows move to registers at once, so that the next ones can load."""
    keys, values = work.streams
    shape = ROWS, keys.buffers[0].shape[1]
    log_total = _read(log_totals.at[work.example, work.head, work.rows], shape, 0)
    q, g, out = (plgpu.layout_cast(x[...], TILE) for x in work.resident)
    delta = (g.astype(jnp.float32) * out.astype(jnp.float32)).sum(1)
    # The next load must not overtake these plain reads.
    plgpu.commit_smem()
    work.release()

    def step(_: Any, tile: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        load, dq = carry
        (k,) = keys.take(load)

        def d_scores(scores: Ref, d_weights: Ref) -> Array:
            plgpu.wgmma(scores, q, _transposed(k))
            plgpu.wgmma(d_weights, g, _transposed(*values.take(load)))
            weigh = functools.partial(weights_of, shift=log_total, scale=scale)
            weights = _masked(work, limits, _first_of_two(scores), tile, 0, weigh)
            return (weights * (d_weights[...] - _spread(delta, shape, 0))).astype(q.dtype)

        gradient = pl.run_scoped(d_scores, plgpu.ACC(shape), plgpu.ACC(shape))
        values.release(load)
        dq = _added(dq, gradient, k)
        keys.release(load)
        return load + 1, dq

    _, dq = each_tile(work.span, 1, step, (work.first_load, _zeros(q.shape)))
    return [dq * scale, delta]


def _key_gradients(
    work: Work, limits: Limits, *, scale: float, heads: int, axis: int
) -> list[Array]:
    """A tile is `[key, query]` here. All the query heads of a key head stream past it."""
    queries, cotangents = work.streams
    shape = ROWS, queries.buffers[0].shape[1]

    def step(dk: Ref, dv: Ref, _: Any, tile: Array, load: Array) -> Array:
        (q, log_total), (g, delta) = queries.take(load), cotangents.take(load)
        # A zero that the assembler cannot foresee, or it would keep 16 descriptors in registers.
        rows = pl.ds(pl.multiple_of(jnp.minimum(load, 0), ROWS), ROWS)
        k, v = (x.at[rows] for x in work.resident)

        def weigh(scores: Array) -> Array:
            return weights_of(scores, _read(log_total, shape, 1), scale)

        def d_scores(scores: Ref, d_weights: Ref) -> Array:
            plgpu.wgmma(scores, k, _transposed(q))
            plgpu.wgmma(d_weights, v, _transposed(g))
            weights = _masked(work, limits, _first_of_two(scores), tile, axis, weigh)
            plgpu.wgmma(dv, weights.astype(k.dtype), g)
            return (weights * (_first_of_two(d_weights) - _read(delta, shape, 1))).astype(k.dtype)

        plgpu.wgmma(dk, pl.run_scoped(d_scores, plgpu.ACC(shape), plgpu.ACC(shape)), q)
        # The next load must not overtake the plain reads of the two vectors.
        plgpu.commit_smem()
        plgpu.wgmma_wait(0)
        queries.release(load)
        cotangents.release(load)
        return load + 1

    def gradients(dk: Ref, dv: Ref) -> list[Array]:
        each_tile(work.span, heads, functools.partial(step, dk, dv), work.first_load)
        return [dk[...] * scale, dv[...]]

    return pl.run_scoped(gradients, *(plgpu.ACC(x.shape) for x in work.resident))


def _masked(
    work: Work, limits: Limits, scores: Array, tile: Array, axis: int, then: Callable[[Array], Any]
) -> Any:
    """`then(scores)`, with the hidden scores at −∞. `axis` has the tokens that `limits` are of.

    A tile that hides none skips the mask. Inside the branch, `then` is safe from the assembler,
    which would move the wait for a running product ahead of it.
    """
    other_axis = 1 - axis
    runs = work.rows, pl.ds(tile * scores.shape[1], scores.shape[1])

    def read(table: Ref, axis: int) -> Array:
        example = work.example if table.shape[0] > 1 else 0
        return _read(table.at[example, runs[axis]], scores.shape, axis)

    def hidden() -> Array:
        other = plgpu.broadcasted_iota(jnp.int32, scores.shape, other_axis, layout=TILE)
        first = runs[other_axis].start
        if other_axis == 1:
            # Two bits of a column's number depend on the thread, and the others on the register.
            # Taken apart, the comparisons are with constants, and hold no registers of their own.
            other, first = other & ~6, first + (other & 6)
        readers = (functools.partial(read, axis=each) for each in (axis, other_axis))
        return jnp.where(limits.visible(other, first, *readers), scores, -jnp.inf)

    return lax.cond(work.span.is_full(tile), lambda: then(scores), lambda: then(hidden()))


def _first_of_two(product: Ref) -> Array:
    """The older of two running products. The other runs on."""
    return plgpu.wgmma_accumulator_load(product, wait_n=1)


def _transposed(x: Ref) -> Ref:
    return x.transpose((1, 0))


def _added(sums: Array, a: Array, b: Ref) -> Array:
    """`sums + a @ b`"""
    return pl.run_state(lambda total: plgpu.wgmma(total, a, b))(plgpu.ACC.init(sums))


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
