"""What the three Hopper attention kernels share: who loads what, and who computes what.

A piece of work is a block of rows of one head. Its rows stay in shared memory while the tiles that
it can see stream past. One warpgroup issues TMA loads, and the others compute, on 64 rows each.
A core runs one thread block through all its pieces, and loads the next during the end of this one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from ccvjax.pallas.attention.hopper_rings import Ref, Ring, Turn, shared_memory
from ccvjax.pallas.attention.sizes import ROWS
from ccvjax.pallas.launch import core_count, gpu_kernel
from ccvjax.tiling.dealing import deal
from ccvjax.tiling.key_ranges import padded
from ccvjax.tiling.key_tiles import TileSpan

# For each number of computing warpgroups: a thread's registers in one of them, and in the loader.
# A single one has all that a thread can have anyway.
REGISTERS = {2: (240, 24), 3: (160, 32)}
# Starting and ending a piece, as that many more rows streaming past.
PIECE_COST = 64


class Place(NamedTuple):
    example: Array
    head: Array
    first_row: Array

    def window(self, x: Ref, rows: int = ROWS) -> Ref:
        """An axis of size 1 serves every example or head."""
        example = self.example if x.shape[0] > 1 else 0
        run = pl.ds(pl.multiple_of(self.first_row, ROWS), rows)
        if x.ndim == 4:
            return x.at[example, run, self.head]
        return x.at[example, self.head if x.shape[1] > 1 else 0, run]


class Piece(NamedTuple):
    """A piece of work, or one warpgroup's rows of it."""

    # Among those of this thread block.
    number: Array
    place: Place
    # The tiles that are loaded, and those among them that the warpgroup's rows see.
    start: Array
    stop: Array
    seen: TileSpan
    # The number, in every stream, of the first tile. The tiles of several heads follow each other.
    first_load: Array


class Warpgroup(NamedTuple):
    # `each_piece(step, carry)` folds `step(piece, carry)`. It also gives the number of loads.
    each_piece: Callable[..., tuple[Any, Array]]
    # Of a piece's number: waits for the warpgroup's resident rows and gives them; frees them.
    take: Callable[[Array], list[Ref]]
    release: Callable[[Array], None]
    # `store(place, matrices, through=None)` writes rows of the first outputs, and
    # `store_vector(place, vector)` those of the last, whose length must be a multiple of 64.
    store: Callable[..., None]
    store_vector: Callable[[Place, Array], None]
    streams: Sequence[Ring]
    turn: Turn


def run(
    compute: Callable[..., None],
    *,
    name: str,
    resident: Sequence[Array],
    streams: Sequence[Sequence[Array]],
    tables: Sequence[Any],
    outputs: Sequence[jax.ShapeDtypeStruct],
    spans: TileSpan,
    tile: int,
    warpgroups: int,
    interpret: bool,
    in_place: bool = False,
) -> Sequence[Array]:
    """Launches `compute(warpgroup, *tables)`. `spans` has the tiles of each 64 rows.

    An array is `[batch, length, head, depth]`, or `[#batch, #head, length]` for one value per
    token. The arrays of a stream arrive together. `tables` are left in global memory.
    With `in_place` the results get no shared memory, and must be stored through the resident rows.
    """
    batch, length, heads, _ = resident[0].shape
    stream_heads = streams[0][0].shape[2]
    heads_per_piece = max(stream_heads // heads, 1)
    block = ROWS * warpgroups
    blocks = pl.cdiv(length, block)
    # The interpreter takes the registers of two thread blocks for one memory, and sees a race.
    workers = 1 if interpret else min(batch * heads * blocks, core_count(interpret))
    bounds = _bounds(spans, warpgroups)
    costs = (bounds[..., 0, 1] - bounds[..., 0, 0]) * (tile * heads_per_piece) + PIECE_COST
    shares = deal(costs, batch, heads, workers)

    def body(inputs: Any, *refs: Any) -> None:
        resident, streams, bounds, shares, tables = inputs
        *outputs, held, rings, staging, turns = refs
        warpgroup, worker = lax.axis_index("warpgroup"), lax.axis_index("worker")

        def each_piece[T](part: Any, step: Callable[[Piece, T], T], carry: T) -> tuple[T, Array]:
            def advance(state: tuple[Array, Array, Array, T]) -> tuple[Array, Array, Array, T]:
                index, number, loads, carry = state
                following = shares[worker, number + 1]
                row, rest = lax.rem(index, blocks), lax.div(index, blocks)
                place = Place(lax.div(rest, heads), lax.rem(rest, heads), row * block + part * ROWS)
                example = place.example if bounds.shape[0] > 1 else 0
                start, stop, *seen = (bounds[example, row, part, i] for i in range(6))
                carry = step(Piece(number, place, start, stop, TileSpan(*seen), loads), carry)
                return following, number + 1, loads + (stop - start) * heads_per_piece, carry

            first = shares[worker, 0], jnp.int32(0), jnp.int32(0), carry
            *_, loads, carry = lax.while_loop(lambda state: state[0] >= 0, advance, first)
            return carry, loads

        def load(piece: Piece, _: Array) -> Array:
            held.load(piece.number, [piece.place.window(x, block) for x in resident])
            first_head = lax.div(piece.place.head * stream_heads, heads)

            def load_tile(member: Any, index: Array, loads: Array) -> Array:
                place = Place(piece.place.example, first_head + member, index * tile)
                for ring, arrays in zip(rings, streams, strict=True):
                    ring.load(loads, [place.window(x, tile) for x in arrays])
                return loads + 1

            def load_head(member: Any, loads: Array) -> Array:
                step = functools.partial(load_tile, member)
                return lax.fori_loop(piece.start, piece.stop, step, loads)

            _each_head(heads_per_piece, load_head, piece.first_load)
            return piece.number + 1

        def store(place: Place, matrices: Sequence[Array], through: Any = None) -> None:
            buffers = through or [x.at[warpgroup] for x in staging]

            @pl.when(place.first_row < length)
            def _() -> None:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                for matrix, buffer in zip(matrices, buffers, strict=True):
                    buffer[...] = matrix.astype(buffer.dtype)
                plgpu.commit_smem()
                # TMA clips the rows at the end of the array.
                for buffer, output in zip(buffers, outputs, strict=False):
                    plgpu.copy_smem_to_gmem(buffer, place.window(output))

        def store_vector(place: Place, vector: Array) -> None:
            @pl.when(place.first_row < length)
            def _() -> None:
                place.window(outputs[-1])[...] = vector

        @pl.when(warpgroup < warpgroups)
        def _() -> None:
            if warpgroups in REGISTERS:
                plgpu.set_max_registers(REGISTERS[warpgroups][0], action="increase")
            pl.when(warpgroup == warpgroups - 1)(lambda: plgpu.barrier_arrive(turns.at[0]))
            own = pl.ds(warpgroup * ROWS, ROWS)
            take, release = (functools.partial(f, rows=own) for f in (held.take, held.release))
            turn = Turn(turns.at[warpgroup], turns.at[lax.rem(warpgroup + 1, warpgroups)])
            pieces = functools.partial(each_piece, warpgroup)
            compute(Warpgroup(pieces, take, release, store, store_vector, rings, turn), *tables)
            pl.when(warpgroup == 0)(lambda: plgpu.barrier_wait(turns.at[0]))
            plgpu.wait_smem_to_gmem(0)

        @pl.when(warpgroup == warpgroups)
        def _() -> None:
            if warpgroups in REGISTERS:
                plgpu.set_max_registers(REGISTERS[warpgroups][1], action="decrease")
            count, loads = each_piece(0, load, jnp.int32(0))
            held.drain(count)
            for ring in rings:
                ring.drain(loads)

    staged = [] if in_place else [x for x in outputs if x.ndim == 4]
    inputs, structure = jax.tree.flatten((resident, streams, bounds, shares, tables))
    return gpu_kernel(
        lambda *refs: body(
            jax.tree.unflatten(structure, refs[: len(inputs)]), *refs[len(inputs) :]
        ),
        interpret=interpret,
        out_type=tuple(outputs),
        scratch_types=shared_memory(resident, streams, staged, tile, warpgroups, interpret),
        grid=(workers,),
        grid_names=("worker",),
        num_threads=warpgroups + 1,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    )(*inputs)


def each_seen_tile[T](
    piece: Piece,
    streams: Sequence[Ring],
    heads: int,
    step: Callable[[Array, Array, T], T],
    carry: T,
) -> T:
    """Folds `step(tile, load, carry)`, and lets pass the tiles that only other rows see."""

    def let_pass(load: Array) -> None:
        for ring in streams:
            ring.wait(load)
            ring.release(load)

    def of_head(head: Any, carry: T) -> T:
        lead = piece.first_load + head * (piece.stop - piece.start) - piece.start
        pl.loop(lead + piece.start, lead + piece.seen.start)(let_pass)
        carry = lax.fori_loop(*piece.seen[:2], lambda i, carry: step(i, lead + i, carry), carry)
        pl.loop(lead + piece.seen.stop, lead + piece.stop)(let_pass)
        return carry

    return _each_head(heads, of_head, carry)


def _each_head[T](heads: int, step: Callable[[Any, T], T], carry: T) -> T:
    return step(0, carry) if heads == 1 else lax.fori_loop(0, heads, step, carry)


def _bounds(spans: TileSpan, warpgroups: int) -> Int[Array, "#batch block warpgroup 6"]:
    """The `start`, `stop` and `seen` of every `Piece`."""
    xp = spans.stop.__array_namespace__()

    def by_block(x: Array, filler: int | None) -> Array:
        return padded(x, 1, warpgroups, filler).reshape(len(x), -1, warpgroups)

    seen = TileSpan(by_block(spans.start, None), *(by_block(x, 0) for x in spans[1:]))
    start, stop, *_ = seen._replace(
        start=seen.start.min(2, keepdims=True), stop=seen.stop.max(2, keepdims=True)
    ).at_least_one()
    own_start = xp.minimum(seen.start, stop)
    columns = start, stop, own_start, xp.maximum(seen.stop, own_start), *seen[2:]
    return xp.stack(xp.broadcast_arrays(*columns), 3)
