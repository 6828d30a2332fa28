"""A matrix product on Hopper whose epilogue is hidden behind the next tile's multiplication.

A block stays on its multiprocessor. Its loading warpgroup fills a ring of stages by TMA, and two
multiplying warpgroups take whole tiles in turn: while one works through its finished tile, the
tensor cores serve the other. Blocks work in pairs, which share the right operand by multicast.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ccvjax.pallas.launch import core_count, gpu_kernel, probe_operands

Ref = Any

# A tile is worked through in square chunks, each the side of a `wgmma` accumulator.
TILE, CHUNK = 128, 64
_PAIR = _MULTIPLIERS = 2
# Shared memory has room for this many chunks.
_ROOM = 28
# Pairs of rows of tiles that go through the columns together, so that both operands stay in L2.
_BAND = 8


def covered(rows: int, columns: int) -> tuple[int, int]:
    """The sizes that the tiles cover. A vector that an epilogue uses must be this long."""
    return rows + -rows % (_PAIR * TILE), columns + -columns % TILE


@dataclasses.dataclass(frozen=True)
class Chunk:
    """A square of the product in float32, and where it lies."""

    value: Array
    rows: Any
    columns: Any
    # In shared memory, the same square of the array that is read beside the product.
    beside: Ref

    def by_row(self, vector: Ref) -> Array:
        return _spread(vector.at[self.rows], 0)

    def by_column(self, vector: Ref) -> Array:
        return _spread(vector.at[self.columns], 1)


@dataclasses.dataclass
class Tile:
    """A finished tile, the `down`-th and `across`-th, as a grid of chunks."""

    down: Array
    across: Array
    chunks: list[list[Chunk]]
    _buffers: Iterator[Ref]

    def store(self, chunk: Chunk, *results: tuple[Ref, Array], in_place: Any = None) -> Ref:
        """Writes each `(array, value)`. One more, `in_place`, goes out through `chunk.beside`.

        It gives the first value in shared memory, which stays there until the next store.
        """
        # The buffers of the store before this one may still be on their way out.
        plgpu.wait_smem_to_gmem(1, wait_read_only=True)
        staged = [(next(self._buffers), *result) for result in results]
        staged += [(chunk.beside, *in_place)] if in_place else []
        for buffer, _, value in staged:
            buffer[...] = value.astype(buffer.dtype)
        plgpu.commit_smem()
        for buffer, array, _ in staged:
            target = array.at[chunk.rows, chunk.columns]
            plgpu.copy_smem_to_gmem(buffer, target, commit_group=False)
        plgpu.commit_smem_to_gmem_group()
        return staged[0][0]


def column_sums(stored: Ref) -> Array:
    """Of a chunk in shared memory, where each warp reads whole columns.

    A sum across warps would go through scratch memory that all warpgroups of a block share.
    """
    # Four warps across, and in each four lanes down and eight across. No two meet in a bank.
    tiling = plgpu.Tiling(((8, CHUNK), (2, CHUNK // 4), (2,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-4,), lane_dims=(-5, -2), vector_dim=-1)
    return plgpu.load(stored, layout=layout, optimized=False).astype(jnp.float32).sum(0)  # type: ignore[call-arg]


def product(
    name: str,
    left: Array,
    right: Array,
    epilogue: Callable[..., None],
    *extras: Any,
    outputs: Sequence[Any],
    interpret: bool,
    transposed: bool = False,
    beside: Array | None = None,
    stores: int = 1,
    wanted: Array | None = None,
) -> Any:
    """Calls `epilogue(tile, *extras, *outputs)` on each tile of `left @ right`.

    `right` may come `transposed`. `beside` has the product's shape. Each `Tile.store` has `stores`
    results. If `wanted` is false, nothing runs.
    """
    depth, dtype = left.shape[1], left.dtype
    rows, columns = covered(len(left), right.shape[not transposed])
    grid, steps = (rows // (_PAIR * TILE), columns // TILE), pl.cdiv(depth, CHUNK)
    # The interpreter gives each warpgroup a thread, so it gets one pair with several tiles.
    multiprocessors = core_count(interpret)
    pairs, side = min(multiprocessors // _PAIR, grid[0] * grid[1]), TILE // CHUNK
    stages = (_ROOM - _MULTIPLIERS * (2 * stores + side**2 * (beside is not None))) // (2 * side)

    # Mosaic drops the index of an axis with one chunk, so a second would be stored over the first.
    wide = min(side, right.shape[not transposed] // CHUNK)

    def body(*refs: Any) -> None:
        left, right, beside, wanted, *arrays = refs[:-7]
        lefts, rights, staging, besides, filled, released, arrived = refs[-7:]
        pair, role = lax.axis_index("pair"), lax.axis_index("role")
        turns = lax.div(grid[0] * grid[1] - pair + pairs - 1, pairs)
        turns = turns if wanted is None else turns * wanted[0]

        def locate(turn: Array) -> tuple[Array, Array]:
            down, across = plgpu.planar_snake(pair + turn * pairs, grid, 0, min(_BAND, grid[0]))
            return down * _PAIR + lax.axis_index("member"), across

        def stage_of(turn: Array, step: Any) -> Array:
            return lax.rem(turn * steps + step, stages)

        def filling(turn: Array, step: Array) -> Ref:
            # A warpgroup must see every phase of a barrier, so each has barriers of its own.
            return filled.at[lax.rem(turn, _MULTIPLIERS) * stages + stage_of(turn, step)]

        def load(turn: Array) -> None:
            down, across = (pl.ds(index * TILE, TILE) for index in locate(turn))

            @pl.loop(0, steps)
            def _(step: Array) -> None:
                stage, inner = stage_of(turn, step), pl.ds(step * CHUNK, CHUNK)
                reused = turn * steps + step >= stages
                pl.when(reused)(lambda: plgpu.barrier_wait(released.at[stage]))
                common = right.at[across, inner] if transposed else right.at[inner, across]
                barrier = filling(turn, step)
                plgpu.copy_gmem_to_smem(left.at[down, inner], lefts.at[stage], barrier)
                plgpu.copy_gmem_to_smem(common, rights.at[stage], barrier, collective_axes="member")

        def multiply(turn: Array, meanwhile: Callable[[], None], *totals: Ref) -> list[Array]:
            def release(step: Any) -> None:
                stage = stage_of(turn, step)
                probe_operands(lefts.at[stage], rights.at[stage], interpret=interpret)
                plgpu.barrier_arrive(released.at[stage])

            @pl.loop(0, steps)
            def _(step: Array) -> None:
                a, b = lefts.at[stage_of(turn, step)], rights.at[stage_of(turn, step)]
                plgpu.barrier_wait(filling(turn, step))
                probe_operands(a, b, interpret=interpret)
                for index, total in enumerate(totals):
                    part = a.at[pl.ds(index * CHUNK, CHUNK)]
                    plgpu.wgmma(total, part, b.transpose((1, 0)) if transposed else b)
                pl.when(step == 0)(meanwhile)
                # This step stays in flight.
                plgpu.wgmma_wait(len(totals))
                pl.when(step > 0)(lambda: release(step - 1))

            values = [total[...] for total in totals]
            release(steps - 1)
            return values

        def compute(own_turn: Array) -> None:
            turn = own_turn * _MULTIPLIERS + role
            down, across = locate(turn)

            def square(i: int, j: int) -> tuple[Any, Any, Ref]:
                spans = (pl.ds(at * TILE + n * CHUNK, CHUNK) for at, n in ((down, i), (across, j)))
                return *spans, None if beside is None else besides.at[role, i, j]  # type: ignore[return-value]

            def fetch_beside() -> None:
                if beside is not None:
                    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                    for *spans, buffer in (square(*divmod(n, side)) for n in range(side**2)):
                        plgpu.copy_gmem_to_smem(beside.at[*spans], buffer, arrived.at[role])

            totals = [plgpu.ACC((CHUNK, TILE), jnp.float32)] * side
            values = pl.run_scoped(lambda *totals: multiply(turn, fetch_beside, *totals), *totals)
            if beside is not None:
                plgpu.barrier_wait(arrived.at[role])
            chunks = [
                [Chunk(row[:, j * CHUNK : (j + 1) * CHUNK], *square(i, j)) for j in range(wide)]
                for i, row in enumerate(values)
            ]
            buffers = (staging.at[role, n % (2 * stores)] for n in range(side**2 * stores))
            epilogue(Tile(down, across, chunks, buffers), *arrays)

        def loader() -> None:
            plgpu.set_max_registers(40, action="decrease")
            pl.loop(0, turns)(load)
            # Keeps the block alive until its partner has stopped signalling it.
            last = pl.loop(jnp.maximum(turns * steps - stages, 0), turns * steps)
            last(lambda position: plgpu.barrier_wait(released.at[lax.rem(position, stages)]))

        def multiplier() -> None:
            plgpu.set_max_registers(232, action="increase")
            pl.loop(0, lax.div(turns + 1 - role, _MULTIPLIERS))(compute)
            plgpu.wait_smem_to_gmem(0)

        lax.cond(role == _MULTIPLIERS, loader, multiplier)

    def buffer(*shape: int) -> Any:
        swizzled = plgpu.TilingTransform((8, CHUNK)), plgpu.SwizzleTransform(128)
        return plgpu.SMEM(shape, dtype, transforms=swizzled)

    return gpu_kernel(
        body,
        interpret=interpret,
        out_type=list(outputs),
        scratch_types=[
            buffer(stages, TILE, CHUNK),
            buffer(stages, TILE, CHUNK) if transposed else buffer(stages, CHUNK, TILE),
            buffer(_MULTIPLIERS, 2 * stores, CHUNK, CHUNK),
            None if beside is None else buffer(_MULTIPLIERS, side, side, CHUNK, CHUNK),
            plgpu.Barrier(num_arrivals=2, num_barriers=_MULTIPLIERS * stages),
            plgpu.ClusterBarrier(collective_axes=("member",), num_barriers=stages),
            plgpu.Barrier(num_arrivals=side**2, num_barriers=_MULTIPLIERS),
        ],
        grid=(pairs,),
        grid_names=("pair",),
        cluster=(_PAIR,),
        cluster_names=("member",),
        num_threads=_MULTIPLIERS + 1,
        thread_name="role",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    )(left, right, beside, None if wanted is None else wanted.astype(jnp.int32)[None], *extras)


def _spread(vector: Ref, axis: int) -> Array:
    layout = plgpu.Layout.WGMMA.reduce(1 - axis)
    values = plgpu.load(vector, layout=layout, optimized=False)  # type: ignore[call-arg]
    return lax.broadcast_in_dim(values, (CHUNK, CHUNK), (axis,))
