"""What the three Hopper attention kernels share: who loads what, and when a buffer is free.

A piece of work is a block of 128 rows of one head. Its rows stay in shared memory while the tiles
that it can see stream past. One warpgroup only issues TMA loads, and two compute, on 64 rows each.
A core runs one thread block through all its pieces, and loads the next during the end of this one.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ccvjax.pallas.launch import core_count, gpu_kernel, probe_operands
from ccvjax.tiling.dealing import deal
from ccvjax.tiling.key_tiles import TileSpan

T = TypeVar("T")
Ref = Any

ROWS = 64
WARPGROUPS = 2
BLOCK = ROWS * WARPGROUPS
# Of 227 KiB, a little is left for the barriers.
SHARED_BYTES = 226 * 1024
MOST_STAGES = 4
# The three warpgroups divide 512 registers a thread.
COMPUTE_REGISTERS, LOADER_REGISTERS = 240, 24
# Starting and ending a piece, as that many more rows streaming past.
PIECE_COST = 96


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ring:
    """Stages of shared memory that are used in turn. Load number n goes to stage n mod stages."""

    buffers: tuple[Ref, ...]
    filled: Ref
    freed: Ref
    interpret: bool = dataclasses.field(metadata={"static": True})

    @property
    def stages(self) -> int:
        return self.buffers[0].shape[0]

    def stage(self, number: Array) -> Array:
        return lax.rem(number, self.stages)

    def load(self, number: Array, sources: Sequence[Ref]) -> None:
        stage = self.stage(number)
        pl.when(number >= self.stages)(lambda: plgpu.barrier_wait(self.freed.at[stage]))
        for source, buffer in zip(sources, self.buffers, strict=True):
            plgpu.copy_gmem_to_smem(source, buffer.at[stage], self.filled.at[stage])

    def drain(self, loads: Array) -> None:
        used = jnp.minimum(loads, self.stages)
        pl.loop(0, used)(lambda stage: plgpu.barrier_wait(self.freed.at[stage]))

    def take(self, number: Array, rows: Any = slice(None)) -> list[Ref]:
        plgpu.barrier_wait(self.filled.at[self.stage(number)])
        return self._probed(number, rows)

    def release(self, number: Array, rows: Any = slice(None)) -> None:
        """Call it only after the wait for every product that reads this stage."""
        self._probed(number, rows)
        plgpu.barrier_arrive(self.freed.at[self.stage(number)])

    def _probed(self, number: Array, rows: Any) -> list[Ref]:
        buffers = [buffer.at[self.stage(number), rows] for buffer in self.buffers]
        probe_operands(*buffers, interpret=self.interpret)
        return buffers


class Turn(NamedTuple):
    """The two warpgroups run `with turn:` blocks in strict alternation."""

    barriers: Ref
    warpgroup: Array

    def __enter__(self) -> None:
        plgpu.barrier_wait(self.barriers.at[self.warpgroup])

    def __exit__(self, *_: object) -> None:
        plgpu.barrier_arrive(self.barriers.at[1 - self.warpgroup])


class Piece(NamedTuple):
    # Among those of this thread block.
    number: Array
    example: Array
    head: Array
    first_row: Array
    span: TileSpan
    first_load: Array


class Work(NamedTuple):
    """One warpgroup's part of a piece of work."""

    example: Array
    head: Array
    rows: pl.Slice
    span: TileSpan
    # Its rows of the arrays that stay.
    resident: list[Ref]
    # Frees them for the next piece. Not for `in_place`.
    release: Callable[[], None]
    streams: Sequence[Ring]
    # The number, in every stream, of the first tile. The tiles of several heads follow each other.
    first_load: Array
    turn: Turn


def run(
    compute: Callable[..., Sequence[Array]],
    *,
    resident: Sequence[Array],
    streams: Sequence[Sequence[Array]],
    tables: Sequence[Any],
    outputs: Sequence[jax.ShapeDtypeStruct],
    spans: TileSpan,
    tile: int,
    interpret: bool,
    in_place: bool = False,
    workers: int | None = None,
) -> Sequence[Array]:
    """Launches `compute(work, *tables)`, which returns its rows of `outputs`.

    An array is `[batch, length, head, depth]`, or `[batch, head, length]` for one value per
    token. The arrays of a stream arrive together. `tables` are left in global memory.
    With `in_place` the results leave through the resident rows' memory, and need none of their own.
    """
    batch, length, heads, _ = resident[0].shape
    stream_heads = streams[0][0].shape[2]
    heads_per_piece = max(stream_heads // heads, 1)
    blocks = pl.cdiv(length, BLOCK)
    workers = min(batch * heads * blocks, workers or core_count(interpret))
    costs = (spans.stop - spans.start) * (tile * heads_per_piece) + PIECE_COST
    shares = deal(costs, batch, heads, workers)

    def body(inputs: Any, *refs: Any) -> None:
        resident, streams, spans, shares, tables = inputs
        *outputs, held, rings, staging, turns = refs
        warpgroup, worker = lax.axis_index("warpgroup"), lax.axis_index("worker")

        def each_piece(step: Callable[[Piece], None]) -> tuple[Array, Array]:
            """Gives the numbers of pieces and of tiles."""

            def advance(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                number, loads, index = carry
                following = shares[worker, number + 1]
                block, rest = lax.rem(index, blocks), lax.div(index, blocks)
                example, head = lax.div(rest, heads), lax.rem(rest, heads)
                span = TileSpan(*(x[example if x.shape[0] > 1 else 0, block] for x in spans))
                step(Piece(number, example, head, block * BLOCK, span, loads))
                return number + 1, loads + (span.stop - span.start) * heads_per_piece, following

            first = jnp.int32(0), jnp.int32(0), shares[worker, 0]
            return lax.while_loop(lambda carry: carry[2] >= 0, advance, first)[:2]

        def load(piece: Piece) -> None:
            number, example, head, first_row, span, first_load = piece
            held.load(number, [_window(x, example, head, first_row, BLOCK) for x in resident])
            first_head = lax.div(head * stream_heads, heads)

            def load_tile(member: Any, index: Array, loads: Array) -> Array:
                where = example, first_head + member, index * tile, tile
                for ring, arrays in zip(rings, streams, strict=True):
                    ring.load(loads, [_window(x, *where) for x in arrays])
                return loads + 1

            each_tile(span, heads_per_piece, load_tile, first_load)

        def work(piece: Piece) -> None:
            number, example, head, first_row, span, first_load = piece
            first_row += warpgroup * ROWS
            own = pl.ds(warpgroup * ROWS, ROWS)
            mine, release = held.take(number, own), functools.partial(held.release, number, own)
            rows, turn = pl.Slice(first_row, ROWS), Turn(turns, warpgroup)
            part = Work(example, head, rows, span, mine, release, rings, first_load, turn)
            results = compute(part, *tables)
            targets = [_window(x, example, head, first_row, ROWS) for x in outputs]
            buffers = mine if in_place else [x.at[warpgroup] for x in staging]
            _store(results, buffers, targets, first_row < length)
            if in_place:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                release()

        @pl.when(warpgroup < WARPGROUPS)
        def _() -> None:
            plgpu.set_max_registers(COMPUTE_REGISTERS, action="increase")
            pl.when(warpgroup == 1)(lambda: plgpu.barrier_arrive(turns.at[0]))
            each_piece(work)
            pl.when(warpgroup == 0)(lambda: plgpu.barrier_wait(turns.at[0]))
            plgpu.wait_smem_to_gmem(0)

        @pl.when(warpgroup == WARPGROUPS)
        def _() -> None:
            plgpu.set_max_registers(LOADER_REGISTERS, action="decrease")
            count, loads = each_piece(load)
            held.drain(count)
            for ring in rings:
                ring.drain(loads)

    inputs, structure = jax.tree.flatten((resident, streams, spans, shares, tables))
    return gpu_kernel(
        lambda *refs: body(
            jax.tree.unflatten(structure, refs[: len(inputs)]), *refs[len(inputs) :]
        ),
        interpret=interpret,
        out_type=tuple(outputs),
        scratch_types=_scratch(resident, streams, [] if in_place else outputs, tile, interpret),
        grid=(workers,),
        grid_names=("worker",),
        num_threads=WARPGROUPS + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    )(*inputs)


def each_tile(span: TileSpan, heads: int, step: Callable[[Any, Array, T], T], carry: T) -> T:
    """Folds `step(head, tile, carry)` over the tiles in the order in which they are loaded."""

    def of_head(head: Any, carry: T) -> T:
        return lax.fori_loop(span.start, span.stop, lambda i, carry: step(head, i, carry), carry)

    return of_head(0, carry) if heads == 1 else lax.fori_loop(0, heads, of_head, carry)


def _window(x: Ref, example: Array, head: Array, first: Array, size: int) -> Ref:
    rows = pl.ds(first, size)
    return x.at[example, rows, head] if x.ndim == 4 else x.at[example, head, rows]


def _store(results: Any, buffers: Sequence[Ref], targets: Sequence[Ref], has_rows: Array) -> None:
    """Matrices come first, and leave by TMA, which clips them at the end of the array.

    Vectors are whole blocks long, and are written whole: the next kernel reads their padding.
    """

    @pl.when(has_rows)
    def _() -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for result, buffer in zip(results, buffers, strict=False):
            buffer[...] = result.astype(buffer.dtype)
        plgpu.commit_smem()
        for buffer, target in zip(buffers, targets, strict=False):
            plgpu.copy_smem_to_gmem(buffer, target)

    for result, target in list(zip(results, targets, strict=True))[len(buffers) :]:
        target[...] = result


def _scratch(
    resident: Sequence[Array],
    streams: Sequence[Sequence[Array]],
    outputs: Sequence[Any],
    tile: int,
    interpret: bool,
) -> tuple[Any, ...]:
    """As many stages as fit. A second stage of resident rows comes after two of each stream."""

    def size(arrays: Sequence[Any], rows: int) -> int:
        return sum(rows * math.prod(x.shape[3:]) * x.dtype.itemsize for x in arrays)

    def buffers(arrays: Sequence[Any], count: int, rows: int) -> tuple[Any, ...]:
        return tuple(plgpu.SMEM((count, rows, *x.shape[3:]), x.dtype) for x in arrays)

    def ring(arrays: Sequence[Array], stages: int, rows: int) -> Ring:
        filled = plgpu.Barrier(num_arrivals=len(arrays), num_barriers=stages)
        freed = plgpu.Barrier(num_arrivals=WARPGROUPS, num_barriers=stages)
        return Ring(buffers(arrays, stages, rows), filled, freed, interpret)

    matrices = [x for x in outputs if x.ndim == 4]
    room, stage = SHARED_BYTES - size(matrices, BLOCK), size(jax.tree.leaves(streams), tile)
    held = min(2, (room - 2 * stage) // size(resident, BLOCK))
    stages = min(MOST_STAGES, (room - held * size(resident, BLOCK)) // stage)
    return (
        ring(resident, held, BLOCK),
        [ring(arrays, stages, tile) for arrays in streams],
        buffers(matrices, WARPGROUPS, ROWS),
        plgpu.Barrier(num_barriers=WARPGROUPS),
    )
