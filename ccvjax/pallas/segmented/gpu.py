"""The Hopper kernels. Rows must be a multiple of `ROW_GROUP`, and the other sizes of `UNIT`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from ccvjax.pallas.segmented import hopper
from ccvjax.pallas.segmented.hopper import MULTIPLIERS, ROW_GROUP, UNIT, WIDEST, Ref, Ring, Work
from ccvjax.tiling import gating
from ccvjax.tiling.runs import Runs, row_tiles, tiles_by_expert

ROW_MULTIPLE, WIDTH_MULTIPLE = ROW_GROUP, UNIT

_HEIGHT = MULTIPLIERS * UNIT
# Row tiles that go through the columns together, so that their rows and kernels stay in L2.
_BAND = 16


def multiply(
    terms: Sequence[tuple[Array, Sequence[Array]]],
    runs: Runs,
    *,
    transposed: bool = False,
    weights: Float[Array, "rows 1"] | None = None,
    clamp: float | None = None,
    outputs: int = 1,
    interpret: bool,
) -> list[Float[Array, "rows features"]]:
    """Each piece of work is one row tile against one tile of columns.

    Stores move whole groups of rows, and runs meet inside groups. A group is stored by the tile
    that has its first row. A tile that begins inside a group stores that one apart, as its head,
    and the heads' rows are put in place afterwards.
    """
    x, kernels = terms[0]
    (rows, depth), features = x.shape, kernels[0].shape[1 if transposed else 2]
    width = hopper.tile_width(features, WIDEST // len(kernels))
    cluster = hopper.cluster_size(pl.cdiv(features, width))
    across = pl.cdiv(features, width) // cluster
    steps_per_term = depth // UNIT
    tiles = row_tiles(runs, rows, _HEIGHT, ROW_GROUP)

    def define(
        ring: Ring, terms: Ref, weights: Ref, tiles: Ref, ys: Ref, heads: Ref, staged: Ref
    ) -> Work:
        used = tiles.used[0]

        def locate(piece: Array, member: Array) -> tuple[Array, ...]:
            top = lax.div(piece, _BAND * across) * _BAND
            place, height = piece - top * across, jnp.minimum(used - top, _BAND)
            tile = top + lax.rem(place, height)
            column = (lax.div(place, height) * cluster + member) * width
            return tile, tiles.begin[tile], tiles.end[tile], tiles.expert[tile], column

        def load(
            position: Array, _: Array, begin: Array, end: Array, expert: Array, column: Array
        ) -> Array:
            steps = jnp.where(expert < 0, 0, steps_per_term)
            window = pl.ds(hopper.group_start(begin), _HEIGHT)
            columns = _span(column, width)

            def fill(x: Ref, kernels: Ref, first: Array, step: Array) -> None:
                inner = pl.ds(step * UNIT, UNIT)
                block = (expert, columns, inner) if transposed else (expert, inner, columns)
                ring.fill(first + step, x.at[window, inner], *(k.at[block] for k in kernels))

            for x, kernels in terms:
                pl.loop(0, steps)(functools.partial(fill, x, kernels, position))
                position += steps
            return position

        def compute(
            position: Array,
            multiplier: Array,
            tile: Array,
            begin: Array,
            end: Array,
            expert: Array,
            column: Array,
        ) -> Array:
            steps = jnp.where(expert < 0, 0, steps_per_term * len(terms))
            top = hopper.group_start(begin) + multiplier * UNIT

            def factors(x: Ref, *kernels: Ref) -> list[tuple[Ref, Ref]]:
                mine = x.at[pl.ds(multiplier * UNIT, UNIT)]
                return [(mine, k.transpose((1, 0)) if transposed else k) for k in kernels]

            def multiply_and_store() -> None:
                scale = None
                if weights is not None:
                    mine = weights.at[_span(top, UNIT, ROW_GROUP)]
                    by_row = plgpu.Layout.WGMMA.reduce(1)
                    scale = plgpu.load(mine, layout=by_row, optimized=False)  # type: ignore[call-arg]
                    scale = lax.broadcast_in_dim(scale, (UNIT, UNIT), (0,))
                sums = ring.multiply(position, steps, [width] * len(kernels), factors)

                def store_chunk(left: int) -> None:
                    products = [total[:, left : left + UNIT] for total in sums]
                    results = gating.finish(products, scale, clamp)
                    for i in range(outputs):
                        turn = left // UNIT * outputs + i
                        # One buffer is written while the other is on its way out.
                        source = staged.at[multiplier, turn % 2]
                        plgpu.wait_smem_to_gmem(min(turn, 1), wait_read_only=True)
                        source[...] = results[i].astype(x.dtype)
                        plgpu.commit_smem()
                        _store(source, ys[i], heads[i], tile, top, begin, end, column + left)

                for left in range(0, width, UNIT):
                    pl.when(column + left < features)(functools.partial(store_chunk, left))

            lax.cond(top < end, multiply_and_store, lambda: ring.skip(position, steps))
            return position + steps

        return Work(used * across, locate, load, compute)

    def like_output(rows: int) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((rows, features), x.dtype)] * outputs

    block = (width, UNIT) if transposed else (UNIT, width)
    stages = [hopper.buffer((4, *s), x.dtype) for s in [(_HEIGHT, UNIT), *[block] * len(kernels)]]
    ys, heads = hopper.launch(
        "segmented_multiply",
        define,
        # Only TMA may read past the end of an array.
        [
            terms,
            None if weights is None else jnp.pad(weights[:, 0], (0, UNIT)),
            tiles._replace(used=tiles.used[None]),
        ],
        outputs=[like_output(rows), like_output(len(tiles.begin) * ROW_GROUP)],
        stages=stages,
        scratch=[hopper.buffer((MULTIPLIERS, 2, UNIT, UNIT), x.dtype)],
        cluster=cluster,
        most_pieces=len(tiles.begin) * across,
        interpret=interpret,
    )
    begin, end = tiles.begin[:, None], tiles.end[:, None]
    offset = begin % ROW_GROUP
    group = begin - offset + jnp.arange(ROW_GROUP)
    places = jnp.where((offset > 0) & (group >= begin) & (group < end), group, rows).ravel()
    return [y.at[places].set(head, mode="drop") for y, head in zip(ys, heads, strict=True)]


def _store(
    source: Ref, y: Ref, heads: Ref, tile: Array, top: Array, begin: Array, end: Array, left: Array
) -> None:
    """Sends the groups of `source`, whose corner is `(top, left)`, that hold rows of this tile."""
    has_head = (top < begin).astype(jnp.int32)
    groups = lax.div(jnp.minimum(end - top, UNIT) + ROW_GROUP - 1, ROW_GROUP)

    def copy(group: Array | int, size: int, target: Ref, row: Array) -> None:
        part = source.at[pl.ds(group * ROW_GROUP, size)]
        place = _span(row, size, ROW_GROUP), _span(left, UNIT)
        plgpu.copy_smem_to_gmem(part, target.at[place], commit_group=False)

    def by_groups() -> None:
        pl.when(has_head == 1)(lambda: copy(0, ROW_GROUP, heads, tile * ROW_GROUP))
        pl.loop(has_head, groups)(lambda i: copy(i, ROW_GROUP, y, top + i * ROW_GROUP))

    lax.cond(groups - has_head == UNIT // ROW_GROUP, lambda: copy(0, UNIT, y, top), by_groups)
    plgpu.commit_smem_to_gmem_group()


def _span(start: Array, size: int, alignment: int = UNIT) -> Any:
    return pl.ds(pl.multiple_of(start, alignment), size)


def kernel_gradient(
    x: Float[Array, "rows inputs"],
    g: Float[Array, "rows features"],
    runs: Runs,
    experts: int,
    *,
    interpret: bool,
) -> Float[Array, "experts inputs features"]:
    """Each piece of work is one tile of one expert's gradient, summed over that expert's rows."""
    (rows, inputs), features = x.shape, g.shape[1]
    width = hopper.tile_width(features, WIDEST)
    cluster = hopper.cluster_size(pl.cdiv(inputs, _HEIGHT))
    down, across = pl.cdiv(inputs, _HEIGHT) // cluster, pl.cdiv(features, width)
    tiles, bounds = tiles_by_expert(runs, rows, experts, UNIT, ROW_GROUP)
    # Dealing out the longest pieces first leaves the blocks with even loads.
    order = jnp.argsort(bounds[:-1] - bounds[1:]).astype(jnp.int32)

    def define(
        ring: Ring,
        x: Ref,
        g: Ref,
        begins: Ref,
        ends: Ref,
        bounds: Ref,
        order: Ref,
        gradient: Ref,
        staged: Ref,
        masked: Ref,
    ) -> Work:
        def locate(piece: Array, member: Array) -> tuple[Array, ...]:
            expert = order[lax.div(piece, down * across)]
            top = (lax.rem(piece, down) * cluster + member) * _HEIGHT
            left = lax.rem(lax.div(piece, down), across) * width
            return expert, bounds[expert], bounds[expert + 1] - bounds[expert], top, left

        def load(
            position: Array, _: Array, first: Array, steps: Array, top: Array, left: Array
        ) -> Array:
            @pl.loop(0, steps)
            def fill(step: Array) -> None:
                window = pl.ds(hopper.group_start(begins[first + step]), UNIT)
                ring.fill(
                    position + step,
                    g.at[window, _span(left, width)],
                    x.at[window, _span(top, _HEIGHT)],
                )

            return position + steps

        def compute(
            position: Array,
            multiplier: Array,
            expert: Array,
            first: Array,
            steps: Array,
            top: Array,
            left: Array,
        ) -> Array:
            def mask(step: Array, *stage: Ref) -> None:
                begin, end = begins[first + step], ends[first + step]

                # Both operands, since zero times a NaN in another run's row would be NaN.
                @pl.when(end - begin < UNIT)
                def _() -> None:
                    row = plgpu.broadcasted_iota(
                        jnp.int32, (UNIT, UNIT), 0, layout=plgpu.Layout.WGMMA
                    )
                    row += hopper.group_start(begin)
                    own = (row >= begin) & (row < end)

                    def clear(operand: Ref, turn: Array) -> None:
                        part = operand.at[:, pl.ds((turn * MULTIPLIERS + multiplier) * UNIT, UNIT)]
                        part[...] = jnp.where(own, part[...], 0)

                    for operand in stage:
                        turns = lax.div(
                            operand.shape[1] // UNIT + MULTIPLIERS - 1 - multiplier, MULTIPLIERS
                        )
                        pl.loop(0, turns)(functools.partial(clear, operand))
                    plgpu.commit_smem()
                    plgpu.barrier_arrive(masked)
                    plgpu.barrier_wait(masked)

            def factors(g: Ref, x: Ref) -> list[tuple[Ref, Ref]]:
                return [(x.at[:, pl.ds(multiplier * UNIT, UNIT)].transpose((1, 0)), g)]

            (total,) = ring.multiply(position, steps, [width], factors, mask)
            row = top + multiplier * UNIT

            @pl.when(row < inputs)
            def _() -> None:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                staged[multiplier] = total.astype(x.dtype)
                plgpu.commit_smem()
                place = expert, _span(row, UNIT), _span(left, width)
                plgpu.copy_smem_to_gmem(staged.at[multiplier], gradient.at[place])

            return position + steps

        return Work(experts * down * across, locate, load, compute)

    return hopper.launch(
        "segmented_kernel_gradient",
        define,
        [x, g, tiles.begin, tiles.end, bounds, order],
        outputs=[jax.ShapeDtypeStruct((experts, inputs, features), x.dtype)],
        # Short runs are bound by the stores, so a whole tile waits in place of a fourth stage.
        stages=[hopper.buffer((3, UNIT, columns), x.dtype) for columns in (width, _HEIGHT)],
        scratch=[
            hopper.buffer((MULTIPLIERS, UNIT, width), x.dtype),
            plgpu.Barrier(num_arrivals=MULTIPLIERS),
        ],
        cluster=cluster,
        most_pieces=experts * down * across,
        interpret=interpret,
    )[0]
