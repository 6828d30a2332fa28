"""Attention for Hopper GPUs, in Mosaic GPU.

The backward pass is two kernels, one for dq and one for dk and dv. Both recompute the weights, and
neither adds into global memory, so the gradients are the same bits on every run.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ccvjax.pallas.attention import sizes
from ccvjax.pallas.attention.hopper_pipeline import Piece, Place, Warpgroup, each_seen_tile, run
from ccvjax.pallas.attention.hopper_rings import Ref
from ccvjax.pallas.attention.hopper_tiles import (
    TILE,
    Mask,
    added,
    clear_rows,
    divided,
    filled,
    first_of_two,
    read,
    spread,
    transposed,
)
from ccvjax.pallas.attention.sizes import ROWS
from ccvjax.pallas.attention.softmax import (
    LOWEST,
    first_peaks,
    softmax_end,
    softmax_step,
    weights_of,
)
from ccvjax.tiling.key_ranges import Pattern, padded
from ccvjax.tiling.key_tiles import Limits, schedule


@functools.partial(jax.jit, static_argnames=("scale", "interpret"))
def forward(
    q: Array,
    k: Array,
    v: Array,
    sinks: Array | None,
    pattern: Pattern,
    seen: Array | None = None,
    *,
    scale: float,
    interpret: bool,
) -> tuple[Array, Array]:
    """With up to 64 queries, `seen` may mark the keys in use, and the others may then hold NaN."""
    queries, heads = q.shape[1:3]
    warpgroups, tile = sizes.hopper_forward(q, k, pattern)
    plan = schedule(pattern, queries, k.shape[1], ROWS, tile)
    rows, columns = divided(plan.of_queries, 0, ROWS * warpgroups)
    streamed, structure = jax.tree.flatten(columns)
    in_use = [] if seen is None else [padded(seen[:, None].astype(jnp.int32), 2, tile)]
    q, k, v = map(_aligned, (q, k, v))
    out, log_total = run(
        functools.partial(_attend, columns=structure, scale=scale),
        name="attention",
        resident=[q],
        streams=[[k, *streamed], [v, *in_use]],
        tables=(rows, None if sinks is None else first_peaks(sinks, heads)),
        outputs=[jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), q.dtype), _per_query(q)],
        spans=plan.key_tiles,
        tile=tile,
        warpgroups=warpgroups,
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

    warpgroups, tile = sizes.hopper_query_gradient(q)
    plan = schedule(pattern, queries, keys, ROWS, tile)
    rows, columns = divided(plan.of_queries, 0, ROWS * warpgroups)
    streamed, structure = jax.tree.flatten(columns)
    dq, delta = run(
        functools.partial(_query_gradient, columns=structure, scale=scale),
        name="attention_dq",
        resident=[q, g, out],
        streams=[[k, *streamed], [v]],
        tables=(rows, padded(log_total, 2, ROWS * warpgroups, jnp.inf)),
        outputs=[jax.ShapeDtypeStruct(q.shape, q.dtype), _per_query(q)],
        spans=plan.key_tiles,
        tile=tile,
        warpgroups=warpgroups,
        interpret=interpret,
    )

    warpgroups, tile = sizes.hopper_key_gradients(q, pattern)
    plan = schedule(pattern, queries, keys, tile, ROWS)
    heads, axis = q.shape[2] // k.shape[2], int(plan.of_keys is None)
    rows, columns = divided(plan.of_keys or plan.of_queries, axis, ROWS * warpgroups)
    streamed, structure = jax.tree.flatten(columns)
    dk, dv = run(
        functools.partial(_key_gradients, columns=structure, scale=scale, heads=heads, axis=axis),
        name="attention_dk_dv",
        resident=[k, v],
        streams=[[q, padded(log_total, 2, tile, jnp.inf), *streamed], [g, padded(delta, 2, tile)]],
        tables=(rows,),
        outputs=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (k, v)],
        spans=plan.query_tiles,
        tile=tile,
        warpgroups=warpgroups,
        interpret=interpret,
        in_place=True,
    )
    return dq[:, :queries], dk[:, :keys], dv[:, :keys], delta[..., :queries]


def _attend(group: Warpgroup, rows: Limits, peaks: Ref, *, columns: Any, scale: float) -> None:
    """While one tile's softmax runs, so does the product of the tile before with its values.

    That holds from piece to piece too, so a piece is finished after the next one's first tile.
    """
    keys, values = group.streams
    (_, tile_size, depth), dtype = values.buffers[0].shape, values.buffers[0].dtype
    shape, over_tile = (ROWS, tile_size), functools.partial(spread, shape=(ROWS, tile_size), axis=0)

    def await_values(load: Array) -> None:
        v, *in_use = values.take(load)
        if in_use:
            clear_rows(v, *in_use)

    def normalized(sums: Array, factor: Array) -> Array:
        return (sums * spread(factor, sums.shape, 0)).astype(dtype)

    def work(piece: Piece, before: tuple[Any, ...]) -> tuple[Any, ...]:
        mask = Mask.of(piece, rows, columns, 0)
        sink = (LOWEST, 0) if peaks is None else (peaks[i, piece.place.head] for i in range(2))
        peak, total = (filled((ROWS,), x) for x in sink)
        q, *_ = group.take(piece.number)

        def overlapped(tile: Array, carry: tuple[Array, ...], if_loaded: Any) -> tuple[Array, ...]:
            weights, peak, total, sums = carry
            load = piece.first_load + tile - piece.start

            def softmax(scores: Array) -> Any:
                keys.release(load)
                return softmax_step(scores, peak, total, scale, 1, over_tile)

            def products(sums: Ref, scores: Ref) -> Array:
                # Taking turns puts each warpgroup's softmax under the others' products.
                with group.turn:
                    plgpu.wgmma(scores, q, transposed(keys.take(load)[0]))
                    if_loaded(lambda: await_values(load - 1))
                    plgpu.wgmma(sums, weights, values.at(load + values.stages - 1)[0])
                return first_of_two(scores)

            def both(refs: tuple[Ref, ...]) -> None:
                scores = pl.run_scoped(functools.partial(products, refs[0]), plgpu.ACC(shape))
                results = mask.applied(scores, tile, keys.at(load)[1:], softmax)
                for ref, x in zip(refs[1:], results, strict=True):
                    ref[...] = x

            state = plgpu.ACC.init(sums), filled(shape), peak, total, total
            sums, fresh, higher, larger, shrink = pl.run_state(both)(state)
            if_loaded(lambda: values.release(load - 1))
            return fresh.astype(dtype), higher, larger, sums, shrink

        def step(tile: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            *carry_on, sums, shrink = overlapped(tile, carry, lambda action: action())
            return *carry_on, sums * spread(shrink, sums.shape, 0)

        # Ahead of the very first tile there are no values, and that product is thrown away.
        unless_first = pl.when(piece.number > 0)
        place, factor, weights, sums = before
        *carry, sums, _ = overlapped(piece.start, (weights, peak, total, sums), unless_first)
        out = normalized(sums, factor)
        unless_first(lambda: group.store(place, [out]))
        weights, peak, total, sums = lax.fori_loop(
            piece.start + 1, piece.stop, step, (*carry, filled(sums.shape))
        )
        group.release(piece.number)
        factor, log_total = softmax_end(peak, total)
        group.store_vector(piece.place, log_total)
        return piece.place, factor, weights, sums

    nothing = filled((ROWS,)), filled(shape, 0, dtype), filled((ROWS, depth))
    (place, factor, weights, sums), loads = group.each_piece(
        work, (Place(*[jnp.int32(0)] * 3), *nothing)
    )

    @pl.when(loads > 0)
    def finish_the_last() -> None:
        await_values(loads - 1)
        group.store(place, [normalized(added(sums, weights, values.at(loads - 1)[0]), factor)])
        values.release(loads - 1)


def _query_gradient(
    group: Warpgroup, rows: Limits, log_totals: Ref, *, columns: Any, scale: float
) -> None:
    keys, values = group.streams
    shape = ROWS, keys.buffers[0].shape[1]

    def work(piece: Piece, _: None) -> None:
        mask, log_total = Mask.of(piece, rows, columns, 0), read(piece.place.window(log_totals), 0)
        q, g, out = group.take(piece.number)
        held = [plgpu.layout_cast(x[...], TILE) for x in (g, out)]
        delta = (held[0].astype(jnp.float32) * held[1].astype(jnp.float32)).sum(1)
        q, g = plgpu.layout_cast(q[...], TILE), held[0]
        # The next load must not overtake these plain reads.
        plgpu.commit_smem()
        group.release(piece.number)

        def weigh(scores: Array) -> Array:
            return weights_of(scores, spread(log_total, shape, 0), scale)

        def step(tile: Array, load: Array, dq: Array) -> Array:
            k, *streamed = keys.take(load)

            def d_scores(scores: Ref, d_weights: Ref) -> Array:
                plgpu.wgmma(scores, q, transposed(k))
                plgpu.wgmma(d_weights, g, transposed(*values.take(load)))
                weights = mask.applied(first_of_two(scores), tile, streamed, weigh)
                return (weights * (d_weights[...] - spread(delta, shape, 0))).astype(k.dtype)

            gradient = pl.run_scoped(d_scores, plgpu.ACC(shape), plgpu.ACC(shape))
            values.release(load)
            dq = added(dq, gradient, k)
            keys.release(load)
            return dq

        dq = each_seen_tile(piece, group.streams, 1, step, filled(q.shape))
        group.store(piece.place, [dq * scale])
        group.store_vector(piece.place, delta)

    group.each_piece(work, None)


def _key_gradients(
    group: Warpgroup, rows: Limits, *, columns: Any, scale: float, heads: int, axis: int
) -> None:
    """A tile is `[key, query]` here. All the query heads of a key head stream past it."""
    queries, cotangents = group.streams
    shape = ROWS, queries.buffers[0].shape[1]

    def work(piece: Piece, _: None) -> None:
        mask, resident = Mask.of(piece, rows, columns, axis), group.take(piece.number)

        def step(dk: Ref, dv: Ref, tile: Array, load: Array, _: None) -> None:
            (q, log_total, *streamed), (g, delta) = queries.take(load), cotangents.take(load)
            # A zero that the assembler cannot foresee, or it keeps 16 descriptors in registers.
            own = pl.ds(pl.multiple_of(jnp.minimum(load, 0), ROWS), ROWS)
            k, v = (x.at[own] for x in resident)

            def weigh(scores: Array) -> Array:
                return weights_of(scores, spread(read(log_total, 1), shape, 1), scale)

            def d_scores(scores: Ref, d_weights: Ref) -> Array:
                plgpu.wgmma(scores, k, transposed(q))
                plgpu.wgmma(d_weights, v, transposed(g))
                weights = mask.applied(first_of_two(scores), tile, streamed, weigh)
                plgpu.wgmma(dv, weights.astype(k.dtype), g)
                shifted = first_of_two(d_weights) - spread(read(delta, 1), shape, 1)
                return (weights * shifted).astype(k.dtype)

            plgpu.wgmma(dk, pl.run_scoped(d_scores, plgpu.ACC(shape), plgpu.ACC(shape)), q)
            # The next load must not overtake the plain reads of the two vectors.
            plgpu.commit_smem()
            plgpu.wgmma_wait(0)
            queries.release(load)
            cotangents.release(load)

        def gradients(dk: Ref, dv: Ref) -> list[Array]:
            each_seen_tile(piece, group.streams, heads, functools.partial(step, dk, dv), None)
            return [dk[...] * scale, dv[...]]

        results = pl.run_scoped(gradients, *(plgpu.ACC(x.shape) for x in resident))
        group.store(piece.place, results, resident)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        group.release(piece.number)

    group.each_piece(work, None)


def _aligned(x: Array) -> Array:
    """The swizzled layout that `wgmma` reads comes in groups of 8 rows."""
    return padded(x, 1, 8)


def _per_query(q: Array) -> jax.ShapeDtypeStruct:
    batch, queries, heads, _ = q.shape
    return jax.ShapeDtypeStruct((batch, heads, pl.cdiv(queries, ROWS) * ROWS), jnp.float32)
