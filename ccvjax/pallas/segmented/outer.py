"""The Hopper kernel that sums outer products by expert, which is the gradient of its kernel."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from ccvjax.pallas.segmented import hopper, schedule
from ccvjax.pallas.segmented.hopper import (
    HEIGHT,
    MULTIPLIERS,
    ROW_GROUP,
    UNIT,
    WIDEST,
    Chunks,
    Ref,
    Ring,
    Work,
    multiplier,
    span,
)
from ccvjax.tiling.runs import Runs


class _Block(NamedTuple):
    """A tile of one expert's gradient, which is summed over the row tiles from `first` on."""

    steps: Array
    first: Array
    expert: Array
    term: Array
    top: Array
    left: Array

    def row_tile(self, step: Array) -> Array:
        # The first tile usually needs a mask, which costs less while a product is in flight.
        return self.first + jnp.where(step + 1 < self.steps, step + 1, 0)


def kernel_gradients(
    x: Float[Array, "rows inputs"],
    gs: Sequence[Float[Array, "rows features"]],
    runs: Runs,
    experts: int,
    *,
    interpret: bool,
) -> list[Float[Array, "experts inputs features"]]:
    """Each piece of work is one tile of one expert's gradient, summed over that expert's rows."""
    (rows, inputs), features = x.shape, gs[0].shape[1]
    width = hopper.tile_width(features, WIDEST)
    cluster = hopper.cluster_size(pl.cdiv(inputs, HEIGHT))
    down, across = pl.cdiv(inputs, HEIGHT) // cluster, pl.cdiv(features, width)
    each, wave = down * across * len(gs), hopper.clusters(cluster, interpret)
    tiles, fields = schedule.by_experts(runs, rows, experts, UNIT, ROW_GROUP, each, wave)
    steps, first, expert, number = (field[:, None] for field in fields)
    # The narrower operand is read again for each tile of the other, and stays in L2.
    if inputs < features * len(gs):
        term, column, row = jnp.unravel_index(number, (len(gs), across, down))
    else:
        row, term, column = jnp.unravel_index(number, (down, len(gs), across))
    tops = (row * cluster + jnp.arange(cluster)) * HEIGHT

    def define(
        ring: Ring, x: Ref, gs: Ref, begins: Ref, ends: Ref, results: Ref, staged: Ref, masked: Ref
    ) -> Work:
        def load(piece: _Block, step: Array, position: Array) -> None:
            window = pl.ds(hopper.group_start(begins[piece.row_tile(step)]), UNIT)

            def fill(g: Ref) -> None:
                ring.fill(position, 0, g.at[window, span(piece.left, width)], common=True)

            lax.switch(piece.term, [functools.partial(fill, g) for g in gs])
            ring.fill(position, 1, x.at[window, span(piece.top, HEIGHT)])

        def mask(piece: _Block, step: Array, *stage: Ref) -> None:
            begin, end = begins[piece.row_tile(step)], ends[piece.row_tile(step)]

            # Both operands, since zero times a NaN in another run's row would be NaN.
            @pl.when(end - begin < UNIT)
            def _() -> None:
                first, last = begin & (ROW_GROUP - 1), end - hopper.group_start(begin)
                clear = [functools.partial(_keep_rows, operand, first, last) for operand in stage]
                lax.switch(multiplier(), clear)
                plgpu.commit_smem()
                plgpu.barrier_arrive(masked)
                plgpu.barrier_wait(masked)

        def top(piece: _Block) -> Array:
            return piece.top + multiplier() * UNIT

        def factors(g: Ref, x: Ref) -> list[tuple[Ref, Ref]]:
            return [(x.at[:, span(multiplier() * UNIT, UNIT)].transpose((1, 0)), g)]

        def finish(piece: _Block, sums: Chunks, part: Array, state: Any) -> Any:
            buffer = hopper.free_buffer(staged, part)
            buffer[...] = hopper.pick(part, sums[0])
            plgpu.commit_smem()
            place = piece.expert, span(top(piece), UNIT), span(piece.left + part * UNIT, UNIT)
            send = functools.partial(plgpu.copy_smem_to_gmem, buffer)
            lax.switch(piece.term, [functools.partial(send, y.at[place]) for y in results])
            return state

        return Work(
            load=load,
            wanted=lambda piece: top(piece) < inputs,
            factors=factors,
            parts=lambda piece: hopper.chunks_inside(piece.left, width, features),
            finish=finish,
            prepare=mask,
        )

    return hopper.launch(
        "segmented_kernel_gradient",
        define,
        [x, list(gs), tiles.begin, tiles.end],
        pieces=_Block(steps, first, expert, term, tops, column * width),
        count=experts,
        each=each * cluster,
        outputs=[[jax.ShapeDtypeStruct((experts, inputs, features), x.dtype)] * len(gs)],
        operands=[(UNIT, width), (UNIT, HEIGHT)],
        widths=[width],
        scratch=[hopper.staging(x.dtype), plgpu.Barrier(num_arrivals=MULTIPLIERS)],
        cluster=cluster,
        interpret=interpret,
    )[0]


def _keep_rows(operand: Ref, first: Array, last: Array) -> None:
    """Clears the other rows. It leaves whole groups alone, as `wgmma` needs the bandwidth."""
    shape, layout = (operand.shape[1], ROW_GROUP), plgpu.Layout.WGMMA_TRANSPOSED

    def clear(group: Array | int) -> None:
        top = group * ROW_GROUP
        part = operand.at[pl.ds(top, ROW_GROUP)].transpose((1, 0))
        # An iota of the whole shape is wrong in this layout: JAX adds 1 in every second column.
        rows = top + plgpu.broadcasted_iota(jnp.int32, shape[1:], 0, layout=layout.reduce(0))
        row = lax.broadcast_in_dim(rows, shape, (1,))
        part[...] = jnp.where((row >= first) & (row < last), part[...], 0)

    pl.when(first > 0)(lambda: clear(0))
    pl.loop(lax.div(last, ROW_GROUP), UNIT // ROW_GROUP)(clear)
