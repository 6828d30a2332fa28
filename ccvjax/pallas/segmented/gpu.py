"""The Hopper kernels. Rows must be a multiple of `ROW_GROUP`, and the other sizes of `UNIT`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from ccvjax.pallas.segmented import hopper
from ccvjax.pallas.segmented.hopper import (
    HEIGHT,
    MULTIPLIERS,
    ROW_GROUP,
    STRIP,
    UNIT,
    WIDEST,
    Chunks,
    Ref,
    Ring,
    Work,
    multiplier,
    span,
)
from ccvjax.tiling import gating
from ccvjax.tiling.runs import RowTiles, Runs, blank_value, row_tiles, tiles_by_expert

ROW_MULTIPLE, WIDTH_MULTIPLE = ROW_GROUP, UNIT

# Beside wider sums, the activation's gradient does not fit in the registers. A clamp takes more.
_GATED_WIDTH = 192


class _Rows(NamedTuple):
    """A row tile against the tile of columns from `left`."""

    steps: Array
    tile: Array
    begin: Array
    end: Array
    expert: Array
    left: Array

    def top(self) -> Array:
        """The first row of this multiplier's window."""
        return hopper.group_start(self.begin) + multiplier() * UNIT

    def columns(self, chunk: Array) -> Any:
        return span(self.left + chunk * UNIT, UNIT)

    def read(self, by_row: Ref) -> Array:
        """One value for each row of the window, repeated along a strip."""
        mine = by_row.at[pl.ds(pl.multiple_of(self.top(), ROW_GROUP), UNIT)]
        column = plgpu.load(mine, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)  # type: ignore[call-arg]
        return lax.broadcast_in_dim(column, (UNIT, STRIP), (0,))

    def send(self, source: Ref, y: Ref, chunk: Array) -> None:
        """Copies this tile's rows out. A copy's size is static, so an odd number takes several."""
        top = self.top()
        first = jnp.maximum(self.begin - top, 0)
        count = jnp.minimum(self.end - top, UNIT) - first

        def copy(row: Array | int, size: int) -> None:
            target = y.at[pl.ds(top + row, size), self.columns(chunk)]
            plgpu.copy_smem_to_gmem(source.at[pl.ds(row, size)], target, commit_group=False)

        def in_pieces() -> None:
            pl.loop(0, count >> 3)(lambda group: copy(first + 8 * group, 8))
            pl.loop(count & -8, count)(lambda row: copy(first + row, 1))

        plgpu.commit_smem()
        lax.cond(count == UNIT, lambda: copy(0, UNIT), in_pieces)
        plgpu.commit_smem_to_gmem_group()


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
    x, kernels = terms[0]

    def finish(weights: Ref, ys: Ref, staged: Ref, piece: _Rows, sums: Chunks, part: Array) -> None:
        column, buffer = lax.div(part, outputs), hopper.free_buffer(staged, part)

        def activate() -> Array:
            scale = piece.read(weights)

            def update(_: Any, gate: Array, up: Array, __: Array) -> tuple[Any, Array]:
                return (), gating.swiglu(gate, up, scale, clamp)

            return hopper.by_strips(update, sums, column, [hopper.zeros(UNIT, x.dtype)])[0][0]

        def store(output: int) -> None:
            chunk = (
                hopper.pick(column, sums[output - 1]) if weights is None or output else activate()
            )
            if not (transposed or output):
                chunk += blank_value(piece.expert).astype(chunk.dtype)
            buffer[...] = chunk
            piece.send(buffer, ys[output], column)

        lax.switch(lax.rem(part, outputs), [functools.partial(store, i) for i in range(outputs)])

    shape = len(x), kernels[0].shape[1 if transposed else 2]
    return _by_row_tiles(
        "segmented_multiply",
        terms,
        row_tiles(runs, len(x), HEIGHT, ROW_GROUP),
        finish,
        parts_per_chunk=outputs,
        inputs=[None if weights is None else _readable(weights)],
        outputs=[[jax.ShapeDtypeStruct(shape, x.dtype)] * outputs],
        widest=WIDEST // len(kernels),
        transposed=transposed,
        interpret=interpret,
    )[0]


def gated_gradient(
    g: Float[Array, "rows width"],
    down_kernels: Float[Array, "experts hidden width"],
    products: Sequence[Float[Array, "rows hidden"]],
    weights: Float[Array, "rows 1"],
    runs: Runs,
    clamp: float | None,
    *,
    interpret: bool,
) -> tuple[list[Float[Array, "rows hidden"]], Float[Array, "rows 1"]]:
    """The gradients of both `products` and of the weights, from that of `swiglu @ down_kernels`."""
    (rows, hidden), phases = products[0].shape, 4
    tiles = row_tiles(runs, rows, HEIGHT, ROW_GROUP)

    def finish(
        products: Ref,
        weights: Ref,
        to_products: Ref,
        to_weights: Ref,
        staged: Ref,
        arrived: Ref,
        piece: _Rows,
        sums: Chunks,
        part: Array,
    ) -> None:
        buffers, mine = [staged.at[multiplier(), i] for i in range(2)], arrived.at[multiplier()]
        column = lax.div(part, phases)

        def fetch() -> None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            for product, buffer in zip(products, buffers, strict=True):
                source = product.at[pl.ds(piece.top(), UNIT), piece.columns(column)]
                plgpu.copy_gmem_to_smem(source, buffer, mine)

        def pull_back() -> None:
            scale = piece.read(weights)

            def update(total: Array, to_hidden: Array, gate: Array, up: Array) -> tuple[Array, ...]:
                *to_both, to_scale = gating.swiglu_gradients(gate, up, scale, clamp, to_hidden)
                return total + to_scale, *to_both

            plgpu.barrier_wait(mine)
            both = [plgpu.load(buffer, layout=plgpu.Layout.WGMMA) for buffer in buffers]  # type: ignore[call-arg]
            both, total = hopper.by_strips(
                update, sums, column, both, hopper.zeros(STRIP, scale.dtype)
            )
            for buffer, chunk, target in zip(buffers, both, to_products, strict=True):
                buffer[...] = chunk
                piece.send(buffer, target, column)
            number = lax.div(piece.left, UNIT) + column
            to_weights[number, piece.tile, span(multiplier() * UNIT, UNIT)] = total.sum(1)

        # The idle steps give the copies time.
        lax.switch(lax.rem(part, phases), [fetch, lambda: None, pull_back, lambda: None])

    to_products, by_tile = _by_row_tiles(
        "segmented_gated_gradient",
        [(g, [down_kernels])],
        tiles,
        finish,
        parts_per_chunk=phases,
        inputs=[list(products), _readable(weights)],
        outputs=[
            [jax.ShapeDtypeStruct((rows, hidden), g.dtype)] * 2,
            jax.ShapeDtypeStruct((hidden // UNIT, len(tiles.begin), HEIGHT), jnp.float32),
        ],
        scratch=[plgpu.Barrier(num_arrivals=2, num_barriers=MULTIPLIERS)],
        widest=_GATED_WIDTH if clamp is None else _GATED_WIDTH - UNIT,
        transposed=True,
        interpret=interpret,
    )
    begin, end = tiles.begin[:, None], tiles.end[:, None]
    window = (begin & -ROW_GROUP) + jnp.arange(HEIGHT)
    places = jnp.where((window >= begin) & (window < end), window, rows)
    return to_products, jnp.zeros(rows).at[places].set(by_tile.sum(0), mode="drop")[:, None]


def _by_row_tiles(
    name: str,
    terms: Sequence[tuple[Array, Sequence[Array]]],
    tiles: RowTiles,
    finish: Callable[..., None],
    *,
    parts_per_chunk: int,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    scratch: Sequence[Any] = (),
    widest: int,
    transposed: bool,
    interpret: bool,
) -> Any:
    """A kernel in which each piece of work is one row tile against one tile of columns.

    `finish(*inputs, *outputs, staging, *scratch, piece, sums, part)` stores part of a piece.
    """
    x, kernels = terms[0]
    steps_per_term, features = x.shape[1] // UNIT, kernels[0].shape[1 if transposed else 2]
    width = hopper.tile_width(features, widest)
    cluster = hopper.cluster_size(pl.cdiv(features, width))
    across = pl.cdiv(features, width) // cluster
    numbers = jnp.arange(len(tiles.begin) * across * cluster)
    tile, column, member = hopper.banded(numbers, tiles.used, across, cluster)
    begin, end, expert = (field.at[tile].get(mode="clip") for field in tiles[:3])
    steps = jnp.where(expert < 0, 0, steps_per_term * len(terms))

    def define(ring: Ring, terms: Ref, *own: Ref) -> Work:
        def load(piece: _Rows, step: Array, position: Array) -> None:
            def fill(x: Ref, kernels: Ref) -> None:
                inner = span(lax.rem(step, steps_per_term) * UNIT, UNIT)
                columns = span(piece.left, width)
                block = (columns, inner) if transposed else (inner, columns)
                window = x.at[pl.ds(hopper.group_start(piece.begin), HEIGHT), inner]
                blocks = [kernel.at[piece.expert, *block] for kernel in kernels]
                ring.fill(position, [window, *blocks], [True, *[False] * len(blocks)])

            lax.switch(lax.div(step, steps_per_term), [functools.partial(fill, *t) for t in terms])

        def factors(x: Ref, *kernels: Ref) -> list[tuple[Ref, Ref]]:
            mine = x.at[span(multiplier() * UNIT, UNIT)]
            return [(mine, k.transpose((1, 0)) if transposed else k) for k in kernels]

        return Work(
            load=load,
            wanted=lambda piece: piece.top() < piece.end,
            factors=factors,
            parts=lambda piece: parts_per_chunk * hopper.chunks_inside(piece.left, width, features),
            finish=functools.partial(finish, *own),
        )

    return hopper.launch(
        name,
        define,
        [terms, *inputs],
        pieces=_Rows(steps, tile, begin, end, expert, (column * cluster + member) * width),
        count=tiles.used * across * cluster,
        outputs=outputs,
        operands=[(HEIGHT, UNIT), *[(width, UNIT) if transposed else (UNIT, width)] * len(kernels)],
        widths=[width] * len(kernels),
        scratch=[hopper.staging(x.dtype), *scratch],
        cluster=cluster,
        interpret=interpret,
    )


def _readable(weights: Float[Array, "rows 1"]) -> Float[Array, " padded"]:
    # Only TMA may read past the end of an array.
    return jnp.pad(weights[:, 0], (0, UNIT))


class _Block(NamedTuple):
    """A tile of one expert's gradient, which is summed over the row tiles from `first` on."""

    steps: Array
    first: Array
    expert: Array
    top: Array
    left: Array

    def row_tile(self, step: Array) -> Array:
        # The first tile usually needs a mask, which costs less while a product is in flight.
        return self.first + jnp.where(step + 1 < self.steps, step + 1, 0)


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
    cluster = hopper.cluster_size(pl.cdiv(inputs, HEIGHT))
    down, across = pl.cdiv(inputs, HEIGHT) // cluster, pl.cdiv(features, width)
    tiles, bounds = tiles_by_expert(runs, rows, experts, UNIT, ROW_GROUP)
    # Dealing out the longest pieces first leaves the blocks with even loads.
    by_expert = -jnp.diff(bounds), bounds[:-1], jnp.arange(experts)
    minus_steps, first, expert = (x[:, None] for x in lax.sort(by_expert))
    row, column, member = hopper.banded(jnp.arange(down * across * cluster), down, across, cluster)
    fields = -minus_steps, first, expert, (row * cluster + member) * HEIGHT, column * width

    def define(
        ring: Ring, x: Ref, g: Ref, begins: Ref, ends: Ref, gradient: Ref, staged: Ref, masked: Ref
    ) -> Work:
        def load(piece: _Block, step: Array, position: Array) -> None:
            window = pl.ds(hopper.group_start(begins[piece.row_tile(step)]), UNIT)
            sources = g.at[window, span(piece.left, width)], x.at[window, span(piece.top, HEIGHT)]
            ring.fill(position, sources, [True, False])

        def mask(piece: _Block, step: Array, *stage: Ref) -> None:
            begin, end = begins[piece.row_tile(step)], ends[piece.row_tile(step)]

            # Both operands, since zero times a NaN in another run's row would be NaN.
            @pl.when(end - begin < UNIT)
            def _() -> None:
                row = plgpu.broadcasted_iota(jnp.int32, (UNIT, UNIT), 0, layout=plgpu.Layout.WGMMA)
                row += hopper.group_start(begin)
                own = (row >= begin) & (row < end)

                def clear(operand: Ref, turn: Array) -> None:
                    part = operand.at[:, span((turn * MULTIPLIERS + multiplier()) * UNIT, UNIT)]
                    part[...] = jnp.where(own, part[...], 0)

                for operand in stage:
                    chunks = operand.shape[1] // UNIT
                    turns = lax.div(chunks + MULTIPLIERS - 1 - multiplier(), MULTIPLIERS)
                    pl.loop(0, turns)(functools.partial(clear, operand))
                plgpu.commit_smem()
                plgpu.barrier_arrive(masked)
                plgpu.barrier_wait(masked)

        def top(piece: _Block) -> Array:
            return piece.top + multiplier() * UNIT

        def factors(g: Ref, x: Ref) -> list[tuple[Ref, Ref]]:
            return [(x.at[:, span(multiplier() * UNIT, UNIT)].transpose((1, 0)), g)]

        def finish(piece: _Block, sums: Chunks, part: Array) -> None:
            buffer = hopper.free_buffer(staged, part)
            buffer[...] = hopper.pick(part, sums[0])
            plgpu.commit_smem()
            place = piece.expert, span(top(piece), UNIT), span(piece.left + part * UNIT, UNIT)
            plgpu.copy_smem_to_gmem(buffer, gradient.at[place])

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
        [x, g, tiles.begin, tiles.end],
        pieces=_Block(*(x.ravel() for x in jnp.broadcast_arrays(*fields))),
        count=experts * down * across * cluster,
        outputs=[jax.ShapeDtypeStruct((experts, inputs, features), x.dtype)],
        operands=[(UNIT, width), (UNIT, HEIGHT)],
        widths=[width],
        scratch=[hopper.staging(x.dtype), plgpu.Barrier(num_arrivals=MULTIPLIERS)],
        cluster=cluster,
        interpret=interpret,
    )[0]
