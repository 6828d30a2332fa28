"""Attention for TPUs.

A tile is `[key, query]` in all three kernels. What belongs to a query (its peak, its total, its
range of keys) then lies along the lanes and needs no padding, and no product has its left side
transposed. The last axis of the grid walks only the tiles that a block can see.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from ccvjax.pallas.attention.sizes import tpu_tile
from ccvjax.pallas.attention.softmax import first_peaks, softmax_end, softmax_step, weights_of
from ccvjax.pallas.launch import tpu_kernel
from ccvjax.tiling.key_ranges import Pattern, padded
from ccvjax.tiling.key_tiles import Limits, Schedule, TileSpan, schedule

Ref = Any


class Operand(NamedTuple):
    """`[#batch, #head, a, b]`, with the queries or the keys along `axis`."""

    array: Any
    of_keys: bool
    axis: int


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
    size = tpu_tile(q, k, v, pattern)
    q_t, value = _by_head(q, size, False, 3), v.shape[3]
    peaks = jnp.broadcast_to(first_peaks(sinks, heads).T[None, :, :, None], (1, heads, 2, size))

    def begin(inputs: Sequence[Ref], sums: Ref, peak: Ref, total: Ref) -> None:
        sums[...] = jnp.zeros_like(sums)
        peak[...], total[...] = inputs[3][0:1], inputs[3][1:2]

    def step(masked: Any, inputs: Sequence[Ref], sums: Ref, peak: Ref, total: Ref) -> None:
        q_t, k, v_t, _ = inputs
        scores = masked(_product(k[...], q_t[...]))
        weights, peak[...], total[...], shrink = softmax_step(
            scores, peak[...], total[...], scale, 0, lambda x: x
        )
        sums[...] = sums[...] * shrink + _product(v_t[...], weights.astype(v.dtype))

    def end(sums: Ref, peak: Ref, total: Ref) -> list[Array]:
        factor, log_total = softmax_end(peak[...], total[...])
        return [sums[...] * factor, log_total]

    def per_query(rows: int, dtype: Any) -> Operand:
        return Operand(
            jax.ShapeDtypeStruct((batch, heads, rows, q_t.array.shape[3]), dtype), False, 3
        )

    out, log_total = _run(
        step,
        end,
        begin,
        inputs=[
            q_t,
            _by_head(k, size, True, 2),
            _by_head(v, size, True, 3),
            Operand(peaks, False, 3),
        ],
        outputs=[per_query(value, q.dtype), per_query(1, jnp.float32)],
        scratch=[(value, size), (1, size), (1, size)],
        plan=schedule(pattern, queries, k.shape[1], size, size),
        size=size,
        interpret=interpret,
    )
    return out.transpose(0, 3, 1, 2)[:, :queries], log_total[:, :, 0, :queries]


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
    delta = (out.astype(jnp.float32) * g.astype(jnp.float32)).sum(3).mT
    (_, queries, _, depth), (_, keys, _, value) = q.shape, v.shape
    size = tpu_tile(q, k, v, pattern)
    q_t, g_t = (_by_head(x, size, False, 3) for x in (q, g))
    k_rows, v_rows = (_by_head(x, size, True, 2) for x in (k, v))
    per_query = padded(log_total, 2, size, jnp.inf), padded(delta, 2, size)
    shared = [q_t, g_t, k_rows, v_rows, *(Operand(x[:, :, None], False, 3) for x in per_query)]
    plan = schedule(pattern, queries, keys, size, size)
    run = functools.partial(_run, plan=plan, size=size, interpret=interpret)

    def tile(masked: Any, inputs: Sequence[Ref]) -> tuple[Array, Array]:
        q_t, g_t, k, v, log_total, delta = (x[...] for x in inputs[:6])
        weights = weights_of(masked(_product(k, q_t)), log_total, scale)
        d_scores = weights * (_product(v, g_t) - delta)
        return weights.astype(q.dtype), d_scores.astype(q.dtype)

    def query_step(masked: Any, inputs: Sequence[Ref], dq: Ref) -> None:
        dq[...] += _product(inputs[6][...], tile(masked, inputs)[1])

    def key_step(masked: Any, inputs: Sequence[Ref], dk: Ref, dv: Ref) -> None:
        weights, d_scores = tile(masked, inputs)
        dk[...] += _product(d_scores, inputs[0][...], transposed=True)
        dv[...] += _product(weights, inputs[1][...], transposed=True)

    (dq,) = run(
        query_step,
        lambda dq: [dq[...] * scale],
        inputs=[*shared, _by_head(k, size, True, 3)],
        outputs=[q_t],
        scratch=[(depth, size)],
    )
    dk, dv = run(
        key_step,
        lambda dk, dv: [dk[...] * scale, dv[...]],
        inputs=shared,
        outputs=[k_rows, v_rows],
        scratch=[(size, depth), (size, value)],
    )
    dq, dk, dv = dq.transpose(0, 3, 1, 2), dk.swapaxes(1, 2), dv.swapaxes(1, 2)
    return dq[:, :queries], dk[:, :keys], dv[:, :keys], delta


def _zero(_: Any, *sums: Ref) -> None:
    for ref in sums:
        ref[...] = jnp.zeros_like(ref)


def _run(
    step: Callable[..., None],
    end: Callable[..., list[Array]],
    begin: Callable[..., None] = _zero,
    *,
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
    scratch: Sequence[tuple[int, int]],
    plan: Schedule,
    size: int,
    interpret: bool,
) -> Sequence[Array]:
    """For each block of `outputs`: `begin`, `step` on each tile that it sees, and `end`."""
    by_keys, (batch, heads, *_) = outputs[0].of_keys, outputs[0].array.shape
    blocks = outputs[0].array.shape[outputs[0].axis] // size
    query_heads = inputs[0].array.shape[1]
    heads_per_block = query_heads // heads
    spans = (plan.query_tiles if by_keys else plan.key_tiles).at_least_one()
    *of_queries, k_ids = plan.of_queries
    limits = [
        *(None if x is None else Operand(x[:, None, None], False, 3) for x in of_queries),
        None if k_ids is None else Operand(k_ids[:, None, :, None], True, 2),
    ]
    tables = [x for x in limits if x is not None]

    def span_of(example: Array, block: Array, refs: Sequence[Ref]) -> TileSpan:
        index = example * blocks + block if spans.start.shape[0] > 1 else block
        return TileSpan(*(ref[index] for ref in refs))

    def spec(operand: Operand) -> pl.BlockSpec:
        shape = operand.array.shape

        def index(
            example: Array, head: Array, block: Array, member: Array, turn: Array, *refs: Ref
        ) -> Any:
            span = span_of(example, block, refs)
            # Past its last tile a block asks for the same one again, which is not fetched twice.
            tile = jnp.minimum(span.start + turn, span.stop - 1)
            position: Any = block if operand.of_keys == by_keys else tile
            position = position if shape[operand.axis] > size else 0
            head = lax.div(head * heads_per_block + member, query_heads // shape[1])
            inner = (position, 0) if operand.axis == 2 else (0, position)
            return example if shape[0] > 1 else 0, head, *inner

        inner = (size, shape[3]) if operand.axis == 2 else (shape[2], size)
        return pl.BlockSpec((None, None, *inner), index)

    def body(*refs: Ref) -> None:
        rest = iter(refs)
        span_refs, input_refs, table_refs, output_refs, sums = (
            [next(rest) for _ in group] for group in (spans, inputs, tables, outputs, scratch)
        )
        example, _, block, member, turn = map(pl.program_id, range(5))
        span = span_of(example, block, span_refs)
        tile = span.start + turn

        def hide(scores: Array) -> Array:
            key = lax.broadcasted_iota(jnp.int32, scores.shape, 0)
            first_key = (block if by_keys else tile) * size
            loaded = (ref[...] for ref in table_refs)
            here: Any = [None if x is None else next(loaded) for x in limits]
            visible = Limits(*here).visible(key, first_key)
            return jnp.where(visible, scores, -jnp.inf)

        pl.when((member == 0) & (turn == 0))(lambda: begin(input_refs, *sums))
        pl.when(span.is_full(tile))(lambda: step(lambda scores: scores, input_refs, *sums))
        pl.when((tile < span.stop) & ~span.is_full(tile))(lambda: step(hide, input_refs, *sums))

        @pl.when((member == heads_per_block - 1) & (tile == span.stop - 1))
        def store() -> None:
            for ref, result in zip(output_refs, end(*sums), strict=True):
                ref[...] = result.astype(ref.dtype)

    operands = [*inputs, *tables]
    return tpu_kernel(
        body,
        interpret=interpret,
        out_shape=[jax.ShapeDtypeStruct(x.array.shape, x.array.dtype) for x in outputs],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(spans),
            grid=(batch, heads, blocks, heads_per_block, (spans.stop - spans.start).max()),
            in_specs=[spec(x) for x in operands],
            out_specs=[spec(x) for x in outputs],
            scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in scratch],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "parallel", "arbitrary", "arbitrary")
        ),
    )(*(x.reshape(-1) for x in spans), *(x.array for x in operands))


def _by_head(x: Array, size: int, of_keys: bool, axis: int) -> Operand:
    """`[batch, length, head, depth]` with its length in whole tiles and moved to `axis`."""
    return Operand(jnp.moveaxis(padded(x, 1, size), 1, axis), of_keys, axis)


def _product(a: Array, b: Array, transposed: bool = False) -> Array:
    """`a @ b` or `a @ b.T` in float32. By default a TPU would round float32 operands to 16 bits."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    axes = (((1,), (int(transposed),)), ((), ()))
    return lax.dot_general(a, b, axes, precision, jnp.float32)
