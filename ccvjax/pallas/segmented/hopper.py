"""What the Hopper kernels are built from: persistent blocks of one loader and two multipliers.

A block stays on its multiprocessor and takes every n-th piece of work. Its loading warpgroup fills
a ring of shared-memory stages by TMA. Blocks work in pairs that need one operand in common, which
is read from memory once and multicast to both. A multiplier rounds its finished sums, keeps them
in registers, and stores them a chunk at a time while the tensor cores work on the next piece.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ccvjax.pallas.launch import core_count, gpu_kernel, probe_operands

Ref = Any
# A kernel's own named tuple of scalars. Its field `steps` counts the stages that it takes.
Piece = Any
# A multiplier's sums, each as square chunks from left to right.
Chunks = list[list[Array]]

# The side of a `wgmma` accumulator, and of a 128-byte swizzle in 16-bit elements.
UNIT = 64
# TMA moves `wgmma` operands in groups of this many rows.
ROW_GROUP = 8
MULTIPLIERS = 2
HEIGHT = MULTIPLIERS * UNIT
# The accumulator columns that fill 128 registers of each thread.
WIDEST = 256
STRIP = 16
STRIPS = UNIT // STRIP

_STAGE_BYTES = 192 * 1024


def tile_width(columns: int, widest: int) -> int:
    """The width that covers `columns` at the least cost. A tile costs a unit beyond its width."""
    widths = range(widest, 0, -UNIT)
    return min(widths, key=lambda width: pl.cdiv(columns, width) * (width + UNIT))


def cluster_size(tiles: int) -> int:
    return 1 if tiles % 2 else 2


def clusters(size: int, interpret: bool) -> int:
    """How many clusters of this size run at once."""
    return core_count(interpret) // size


def chunks_inside(left: Array, width: int, columns: int) -> Array:
    return lax.div(jnp.minimum(columns - left, width), UNIT)


def group_start(row: Array) -> Array:
    return pl.multiple_of(row & -ROW_GROUP, ROW_GROUP)


def span(start: Array, size: int) -> Any:
    return pl.ds(pl.multiple_of(start, UNIT), size)


@dataclasses.dataclass(frozen=True)
class Ring:
    """The stages between loader and multipliers. A position counts the steps since the launch."""

    buffers: Sequence[Ref]
    filled: Ref
    released: Ref
    cluster: int
    interpret: bool

    @property
    def stages(self) -> int:
        return self.buffers[0].shape[0]

    def slot(self, position: Array) -> Array:
        return lax.rem(position, self.stages)

    def stage(self, position: Array) -> list[Ref]:
        return [ref.at[self.slot(position)] for ref in self.buffers]

    def claim(self, position: Array) -> None:
        """Waits until this position's stage is free."""
        is_free = self.released.at[self.slot(position)]
        pl.when(position >= self.stages)(lambda: plgpu.barrier_wait(is_free))

    def fill(self, position: Array, operand: int, source: Ref, common: bool = False) -> None:
        """Starts copying an operand, or its first rows. Both blocks need a `common` one."""
        plgpu.copy_gmem_to_smem(
            source,
            self.stage(position)[operand].at[: source.shape[0]],
            self.filled.at[self.slot(position)],
            collective_axes="pair" if common and self.cluster > 1 else None,
        )

    def release(self, position: Array) -> None:
        probe_operands(*self.stage(position), interpret=self.interpret)
        plgpu.barrier_arrive(self.released.at[self.slot(position)])

    def drain(self, position: Array) -> None:
        """Keeps the block alive until its partner has stopped signalling it."""

        @pl.loop(jnp.maximum(position - self.stages, 0), position)
        def _(last: Array) -> None:
            plgpu.barrier_wait(self.released.at[self.slot(last)])


@dataclasses.dataclass(frozen=True)
class Work:
    """What a block does with one piece."""

    # (piece, step, position) fills one stage.
    load: Callable[[Piece, Array, Array], None]
    # (piece) -> whether this multiplier has anything to compute.
    wanted: Callable[[Piece], Array]
    # (*stage) -> the two operands of each product.
    factors: Callable[..., Sequence[tuple[Ref, Ref]]]
    # (piece) -> in how many parts it is stored. One runs in each step of the next piece.
    parts: Callable[[Piece], Any]
    # (piece, sums, number, state) runs one of them, and gives the next one's state.
    finish: Callable[[Piece, Chunks, Array, Any], Any]
    # () -> the registers that the first part starts from.
    state: Callable[[], Any] = tuple
    # (piece, step, *stage) may change the operands first.
    prepare: Callable[..., None] | None = None


def multiplier() -> Array:
    return lax.axis_index("role")


def free_buffer(staged: Ref, turn: Array) -> Ref:
    """Shared memory for the `turn`-th chunk of a piece, to be written and then copied out."""
    # One buffer is written while the other is on its way out.
    plgpu.wait_smem_to_gmem(1, wait_read_only=True)
    pl.when(turn == 0)(lambda: plgpu.wait_smem_to_gmem(0, wait_read_only=True))
    return staged.at[multiplier(), turn & 1]


def change_if(condition: Array, change: Callable[[Any], Any], state: Any) -> Any:
    return lax.cond(condition, lambda: change(state), lambda: state)


def pick(index: Array, chunks: Sequence[Array]) -> Array:
    return lax.switch(index, [lambda chunk=chunk: chunk for chunk in chunks])


def strips(*chunks: Array) -> list[Array]:
    """Arithmetic goes a strip a step. A whole chunk takes too many registers, and too long."""
    return [chunk[:, left : left + STRIP] for chunk in chunks for left in range(0, UNIT, STRIP)]


def _unseen_zero(counter: Array) -> Array:
    """0, which the compiler must take to depend on `counter`."""
    return counter >> 30


def zeros(columns: int, dtype: Any) -> Array:
    return plgpu.layout_cast(jnp.zeros((UNIT, columns), dtype), plgpu.Layout.WGMMA)


def staging(dtype: Any) -> Any:
    """Two chunks for each multiplier. They are not tiled, so that any row can be copied."""
    swizzle = (plgpu.SwizzleTransform(128),)
    return plgpu.SMEM((MULTIPLIERS, 2, UNIT, UNIT), dtype, transforms=swizzle)


def launch(
    name: str,
    define: Callable[..., Work],
    inputs: Sequence[Any],
    *,
    pieces: Piece,
    count: Array | int,
    each: int,
    outputs: Sequence[Any],
    operands: Sequence[tuple[int, int]],
    widths: Sequence[int],
    scratch: Sequence[Any],
    cluster: int,
    interpret: bool,
) -> Any:
    """Runs `define(ring, *inputs, *outputs, *scratch)` on the first `count · each` of `pieces`.

    The fields of `pieces` broadcast to a row for each cluster's pieces. Inputs and outputs may be
    nested. A stage holds blocks with the shapes `operands`. A multiplier sums products of
    these `widths`.
    """
    table = jnp.stack(jnp.broadcast_arrays(*pieces), -1).reshape(-1, len(pieces))
    blocks = min(clusters(cluster, interpret) * cluster, len(table))
    arrays, input_tree = jax.tree.flatten(list(inputs))
    types, output_tree = jax.tree.flatten(list(outputs))
    dtype, paired = types[0].dtype, cluster > 1
    stages = min(_STAGE_BYTES // sum(2 * rows * columns for rows, columns in operands), 8)

    def body(table: Ref, count: Ref, *refs: Ref) -> None:
        *data, buffers, filled, released, own = refs
        ring = Ring(buffers, filled, released, cluster, interpret)
        work = define(
            ring,
            *jax.tree.unflatten(input_tree, data[: len(arrays)]),
            *jax.tree.unflatten(output_tree, data[len(arrays) :]),
            *own,
        )

        def play(role: Callable[..., None], registers: int, action: Any) -> None:
            plgpu.set_max_registers(registers, action=action)
            first = lax.axis_index("cluster") * cluster + (lax.axis_index("pair") if paired else 0)
            # A value that both roles share is spilled. This zero keeps their copies apart.
            first += _unseen_zero(multiplier())

            def locate(turn: Any) -> Piece:
                number = jnp.minimum(first + turn * blocks, table.shape[0] - 1)
                return type(pieces)(*(table[number, field] for field in range(len(pieces))))

            role(ring, work, locate, lax.div(count[0] * each - first + blocks - 1, blocks))

        lax.cond(
            multiplier() == MULTIPLIERS,
            lambda: play(_load, 24, "decrease"),
            lambda: play(functools.partial(_multiply, widths, dtype), 240, "increase"),
        )

    tiled = plgpu.TilingTransform((ROW_GROUP, UNIT)), plgpu.SwizzleTransform(128)
    arrivals: dict[str, Any] = {"num_arrivals": MULTIPLIERS, "num_barriers": stages}
    results = gpu_kernel(
        body,
        interpret=interpret,
        out_type=types,
        scratch_types=[
            [plgpu.SMEM((stages, *shape), dtype, transforms=tiled) for shape in operands],
            plgpu.Barrier(num_arrivals=len(operands), num_barriers=stages),
            plgpu.ClusterBarrier(collective_axes=("pair",), **arrivals)
            if paired
            else plgpu.Barrier(**arrivals),
            list(scratch),
        ],
        grid=(blocks // cluster,),
        grid_names=("cluster",),
        cluster=(cluster,) if paired else (),
        cluster_names=("pair",) if paired else (),
        num_threads=MULTIPLIERS + 1,
        thread_name="role",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(table, jnp.reshape(count, 1), *arrays)
    return jax.tree.unflatten(output_tree, results)


def _load(ring: Ring, work: Work, locate: Callable[[Any], Piece], turns: Array) -> None:
    def take(turn: Array, carry: tuple[Array, Piece]) -> tuple[Array, Piece]:
        position, piece = carry
        # Reading a piece ahead hides the latency of global memory.
        following = locate(turn + 1)

        @pl.loop(0, piece.steps)
        def _(step: Array) -> None:
            ring.claim(position + step)
            work.load(piece, step, position + step)

        return position + piece.steps, following

    ring.drain(lax.fori_loop(0, turns, take, (jnp.int32(0), locate(0)))[0])


def _multiply(
    widths: Sequence[int],
    dtype: Any,
    ring: Ring,
    work: Work,
    locate: Callable[[Any], Piece],
    turns: Array,
) -> None:
    def take(turn: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        position, pending, held = carry
        # The loader has brought the table into L1, so reading it again is cheaper than registers.
        piece = locate(turn)
        steps, wanted = jnp.where(turn < turns, piece.steps, 0), work.wanted(piece)

        def add(accumulators: Sequence[Ref], step: Array) -> None:
            stage = ring.stage(position + step)
            plgpu.barrier_wait(ring.filled.at[ring.slot(position + step)])
            if work.prepare:
                work.prepare(piece, step, *stage)
            probe_operands(*stage, interpret=ring.interpret)

            @pl.when(wanted)
            def _() -> None:
                for total, operands in zip(accumulators, work.factors(*stage), strict=True):
                    plgpu.wgmma(total, *operands)

            # This step stays in flight.
            plgpu.wgmma_wait(len(accumulators))

        def wait_for_all() -> None:
            plgpu.wgmma_wait(0)

        def accumulate(*accumulators: Ref) -> list[Array]:
            def advance(step: Array, state: Any) -> Any:
                lax.cond(step < steps, lambda: add(accumulators, step), wait_for_all)
                pl.when((step > 0) & (step <= steps))(lambda: ring.release(position + step - 1))
                last = turn - 1 + _unseen_zero(step)
                return change_if(
                    step < pending, lambda x: work.finish(locate(last), held, step, x), state
                )

            lax.fori_loop(0, jnp.maximum(steps + 1, pending), advance, work.state())
            return [total[...] for total in accumulators]

        sums = pl.run_scoped(accumulate, *(plgpu.ACC((UNIT, n), jnp.float32) for n in widths))
        held = [
            [total[:, left : left + UNIT].astype(dtype) for left in range(0, width, UNIT)]
            for total, width in zip(sums, widths, strict=True)
        ]
        return position + steps, jnp.where(wanted, work.parts(piece), 0), held

    held = [[zeros(UNIT, dtype)] * (width // UNIT) for width in widths]
    # The extra turn only stores.
    lax.fori_loop(0, turns + 1, take, (jnp.int32(0), jnp.int32(0), held))
    plgpu.wait_smem_to_gmem(0)
