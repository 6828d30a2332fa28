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

from ccvjax.pallas.segmented import hopper, schedule
from ccvjax.pallas.segmented.hopper import (
    HEIGHT,
    MULTIPLIERS,
    ROW_GROUP,
    STRIP,
    STRIPS,
    UNIT,
    WIDEST,
    Chunks,
    Ref,
    Ring,
    Work,
    change_if,
    multiplier,
    span,
)
from ccvjax.pallas.segmented.outer import kernel_gradients
from ccvjax.tiling import gating
from ccvjax.tiling.runs import RowTiles, Runs, blank_value

__all__ = ["gated_gradient", "kernel_gradients", "multiply"]

ROW_MULTIPLE, WIDTH_MULTIPLE = ROW_GROUP, UNIT

# Beside wider sums, the activation's gradient does not fit in the registers. A clamp takes more.
_GATED_WIDTH = 192
# What stays in L2 while it is read again and again: one expert's kernels, or else a band's rows.
_KERNEL_BYTES = 16 << 20
_BAND_BYTES = 24 << 20
# Where rows are too long for that, a wave of pieces about as tall as wide reads least.
_LEAST_BAND = 12
# The most steps over which the activation's gradient spreads its work on one chunk.
_MOST_PHASES = 10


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
    phases = 1 if weights is None else STRIPS + outputs - 1

    def finish(
        weights: Ref, ys: Ref, staged: Ref, piece: _Rows, sums: Chunks, part: Array, queue: Any
    ) -> Any:
        column, phase = lax.div(part, phases), lax.rem(part, phases)

        def activate(queue: list[Array]) -> list[Array]:
            gate, up = (hopper.pick(column * STRIPS + phase, hopper.strips(*x)) for x in sums)
            return [*queue[1:], gating.swiglu(gate, up, piece.read(weights), clamp)]

        def store(output: int) -> None:
            buffer = hopper.free_buffer(staged, column * outputs + output)
            is_sum = weights is None or output
            chunk = hopper.pick(column, sums[output - 1]) if is_sum else jnp.concatenate(queue, 1)
            if not (transposed or output):
                chunk += blank_value(piece.expert).astype(chunk.dtype)
            buffer[...] = chunk
            piece.send(buffer, ys[output], column)

        if weights is not None:
            queue = change_if(phase < STRIPS, activate, queue)
        for output in range(outputs):
            pl.when(phase == phases - outputs + output)(functools.partial(store, output))
        return queue

    shape = len(x), kernels[0].shape[1 if transposed else 2]
    return _by_row_tiles(
        "segmented_multiply",
        terms,
        schedule.row_tiles(runs, len(x), HEIGHT, ROW_GROUP),
        finish,
        parts_per_chunk=phases,
        state=tuple if weights is None else lambda: [hopper.zeros(STRIP, x.dtype)] * STRIPS,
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
    (rows, hidden), widest = products[0].shape, _GATED_WIDTH - (0 if clamp is None else UNIT)
    tiles = schedule.row_tiles(runs, rows, HEIGHT, ROW_GROUP)
    chunks = hopper.tile_width(hidden, widest) // UNIT
    phases = max(STRIPS + 2, min(_MOST_PHASES, (g.shape[1] // UNIT - 1) // chunks))

    def state() -> tuple[list[list[Array]], Array]:
        """The strips of both products, which turn into their gradients, and that of the weights."""
        return [[hopper.zeros(STRIP, g.dtype)] * STRIPS] * 2, hopper.zeros(STRIP, jnp.float32)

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
        state: Any,
    ) -> Any:
        buffers, mine = [staged.at[multiplier(), i] for i in range(2)], arrived.at[multiplier()]
        # Idle steps before the first strip give the copies time.
        column, strip = lax.div(part, phases), lax.rem(part, phases) - (phases - STRIPS)

        def fetch() -> None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            for product, buffer in zip(products, buffers, strict=True):
                source = product.at[pl.ds(piece.top(), UNIT), piece.columns(column)]
                plgpu.copy_gmem_to_smem(source, buffer, mine)

        def receive(_: Any) -> Any:
            plgpu.barrier_wait(mine)
            both = [plgpu.load(buffer, layout=plgpu.Layout.WGMMA) for buffer in buffers]  # type: ignore[call-arg]
            return [hopper.strips(chunk) for chunk in both], hopper.zeros(STRIP, jnp.float32)

        def pull_back(state: Any) -> Any:
            (gates, ups), total = state
            to_hidden = hopper.pick(column * STRIPS + strip, hopper.strips(*sums[0]))
            to_gate, to_up, to_weight = gating.swiglu_gradients(
                gates[0], ups[0], piece.read(weights), clamp, to_hidden
            )
            return [[*gates[1:], to_gate], [*ups[1:], to_up]], total + to_weight

        def store(queues: list[list[Array]], total: Array) -> None:
            for buffer, queue, target in zip(buffers, queues, to_products, strict=True):
                buffer[...] = jnp.concatenate(queue, 1)
                piece.send(buffer, target, column)
            number = lax.div(piece.left, UNIT) + column
            to_weights[number, piece.tile, span(multiplier() * UNIT, UNIT)] = total.sum(1)

        pl.when(lax.rem(part, phases) == 0)(fetch)
        state = change_if(strip >= 0, pull_back, change_if(strip == 0, receive, state))
        pl.when(strip == STRIPS - 1)(lambda: store(*state))
        return state

    to_products, by_tile = _by_row_tiles(
        "segmented_gated_gradient",
        [(g, [down_kernels])],
        tiles,
        finish,
        parts_per_chunk=phases,
        state=state,
        inputs=[list(products), _readable(weights)],
        outputs=[
            [jax.ShapeDtypeStruct((rows, hidden), g.dtype)] * 2,
            jax.ShapeDtypeStruct((hidden // UNIT, len(tiles.begin), HEIGHT), jnp.float32),
        ],
        scratch=[plgpu.Barrier(num_arrivals=2, num_barriers=MULTIPLIERS)],
        widest=widest,
        transposed=True,
        interpret=interpret,
    )
    begin, end = tiles.begin[:, None], tiles.end[:, None]
    window = (begin & -ROW_GROUP) + jnp.arange(HEIGHT)
    is_used = jnp.arange(len(begin))[:, None] < tiles.used
    places = jnp.where(is_used & (window >= begin) & (window < end), window, rows)
    return to_products, jnp.zeros(rows).at[places].set(by_tile.sum(0), mode="drop")[:, None]


def _by_row_tiles(
    name: str,
    terms: Sequence[tuple[Array, Sequence[Array]]],
    tiles: RowTiles,
    finish: Callable[..., Any],
    *,
    parts_per_chunk: int,
    state: Callable[[], Any],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    scratch: Sequence[Any] = (),
    widest: int,
    transposed: bool,
    interpret: bool,
) -> Any:
    """A kernel in which each piece of work is one row tile against one tile of columns.

    `finish(*inputs, *outputs, staging, *scratch, piece, sums, part, state)` stores a part.
    """
    x, kernels = terms[0]
    steps_per_term, features = x.shape[1] // UNIT, kernels[0].shape[1 if transposed else 2]
    width = hopper.tile_width(features, widest)
    # With few rows, narrow tiles set more multiprocessors to reading the kernels.
    cores = hopper.clusters(1, interpret)
    while width > UNIT and len(tiles.begin) * pl.cdiv(features, width - UNIT) <= cores:
        width -= UNIT
    cluster = hopper.cluster_size(pl.cdiv(features, width))
    across = pl.cdiv(features, width) // cluster
    row_bytes = len(terms) * x.shape[1] * x.dtype.itemsize
    fits = row_bytes * features * len(kernels) <= _KERNEL_BYTES
    band = 1 if fits else max(_BAND_BYTES // (HEIGHT * row_bytes), _LEAST_BAND)
    is_short = tiles.end - (tiles.begin & -ROW_GROUP) <= UNIT
    order = schedule.by_bands(tiles, is_short, across, band, hopper.clusters(cluster, interpret))
    tile, column = (field[:, None] for field in order)
    begin, end, expert = (field.at[tile].get(mode="clip") for field in tiles[:3])
    steps = jnp.where(expert < 0, 0, steps_per_term * len(terms))

    def define(ring: Ring, terms: Ref, *own: Ref) -> Work:
        def load(piece: _Rows, step: Array, position: Array) -> None:
            def fill(x: Ref, kernels: Ref) -> None:
                inner = span(lax.rem(step, steps_per_term) * UNIT, UNIT)
                columns = span(piece.left, width)
                block = (columns, inner) if transposed else (inner, columns)
                top = hopper.group_start(piece.begin)

                def window(height: int) -> None:
                    ring.fill(position, 0, x.at[pl.ds(top, height), inner], common=True)

                lax.cond(piece.end - top > UNIT, lambda: window(HEIGHT), lambda: window(UNIT))
                for operand, kernel in enumerate(kernels, 1):
                    ring.fill(position, operand, kernel.at[piece.expert, *block])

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
            state=state,
        )

    return hopper.launch(
        name,
        define,
        [terms, *inputs],
        pieces=_Rows(
            steps, tile, begin, end, expert, (column * cluster + jnp.arange(cluster)) * width
        ),
        count=tiles.used,
        each=across * cluster,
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
