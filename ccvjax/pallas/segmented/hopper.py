"""What both Hopper kernels are built from: persistent blocks of one loader and two multipliers.

A block stays on its multiprocessor and takes every n-th piece of work. Its loading warpgroup fills
a ring of shared-memory stages by TMA, and runs on into the next piece while the two multiplying
warpgroups store the last. Blocks work in pairs that need one operand in common, which is read from
memory once and multicast to both.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ccvjax.pallas.launch import gpu_kernel, probe_operands

Ref = Any

# The side of a `wgmma` accumulator, and of a 128-byte swizzle in 16-bit elements.
UNIT = 64
# TMA moves swizzled operands in groups of this many rows.
ROW_GROUP = 8
MULTIPLIERS = 2
# The accumulator columns that fill 128 registers of each thread.
WIDEST = 256


def buffer(shape: Sequence[int], dtype: Any) -> Any:
    swizzled = plgpu.TilingTransform((ROW_GROUP, UNIT)), plgpu.SwizzleTransform(128)
    return plgpu.SMEM(tuple(shape), dtype, transforms=swizzled)


def tile_width(columns: int, widest: int) -> int:
    """The width that covers `columns` at the least cost. A tile costs a unit beyond its width."""
    widths = range(widest, 0, -UNIT)
    return min(widths, key=lambda width: pl.cdiv(columns, width) * (width + UNIT))


def cluster_size(tiles: int) -> int:
    return 1 if tiles % 2 else 2


def group_start(row: Array) -> Array:
    return pl.multiple_of(row - lax.rem(row, ROW_GROUP), ROW_GROUP)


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

    def fill(self, position: Array, common: Ref, *own: Ref) -> None:
        """Starts the copies of one step, once its stage is free. Both blocks need `common`."""
        slot = self.slot(position)
        pl.when(position >= self.stages)(lambda: plgpu.barrier_wait(self.released.at[slot]))
        first, *rest = (stage.at[slot] for stage in self.buffers)
        axes = "pair" if self.cluster > 1 else None
        plgpu.copy_gmem_to_smem(common, first, self.filled.at[slot], collective_axes=axes)
        for source, stage in zip(own, rest, strict=True):
            plgpu.copy_gmem_to_smem(source, stage, self.filled.at[slot])

    def drain(self, position: Array) -> None:
        """Keeps the block alive until its partner has stopped signalling it."""

        @pl.loop(jnp.maximum(position - self.stages, 0), position)
        def _(last: Array) -> None:
            plgpu.barrier_wait(self.released.at[self.slot(last)])

    def skip(self, position: Array, steps: Array) -> None:
        """Hands back stages that this multiplier has no use for."""

        @pl.loop(position, position + steps)
        def _(unused: Array) -> None:
            plgpu.barrier_wait(self.filled.at[self.slot(unused)])
            plgpu.barrier_arrive(self.released.at[self.slot(unused)])

    def multiply(
        self,
        position: Array,
        steps: Array,
        widths: Sequence[int],
        factors: Callable[..., Sequence[tuple[Ref, Ref]]],
        prepare: Callable[..., None] | None = None,
    ) -> list[Array]:
        """One sum of products for each of `widths`, over `steps` stages.

        `factors(*stage)` gives the operands of each product. `prepare(step, *stage)` may change
        them first. One step stays in flight while the next is issued.
        """

        def stage(step: Array) -> list[Ref]:
            return [ref.at[self.slot(position + step)] for ref in self.buffers]

        def release(step: Array) -> None:
            probe_operands(*stage(step), interpret=self.interpret)
            plgpu.barrier_arrive(self.released.at[self.slot(position + step)])

        def accumulate(*accumulators: Ref) -> list[Array]:
            @pl.loop(0, steps)
            def _(step: Array) -> None:
                plgpu.barrier_wait(self.filled.at[self.slot(position + step)])
                if prepare:
                    prepare(step, *stage(step))
                probe_operands(*stage(step), interpret=self.interpret)
                for accumulator, operands in zip(accumulators, factors(*stage(step)), strict=True):
                    plgpu.wgmma(accumulator, *operands)
                plgpu.wgmma_wait(len(accumulators))
                pl.when(step > 0)(lambda: release(step - 1))

            sums = [accumulator[...] for accumulator in accumulators]
            pl.when(steps > 0)(lambda: release(steps - 1))
            return sums

        return pl.run_scoped(accumulate, *(plgpu.ACC((UNIT, n), jnp.float32) for n in widths))


@dataclasses.dataclass(frozen=True)
class Work:
    """A kernel as `pieces` of work, each taken by one cluster of blocks.

    `locate(piece, member)` gives the scalars that describe a block's part of a piece.
    `load(position, *scalars)` and `compute(position, multiplier, *scalars)` do it, and return the
    position after it.
    """

    pieces: Any
    locate: Callable[[Array, Any], tuple[Array, ...]]
    load: Callable[..., Array]
    compute: Callable[..., Array]


def launch(
    name: str,
    define: Callable[..., Work],
    inputs: Sequence[Any],
    *,
    outputs: Sequence[Any],
    stages: Sequence[Any],
    scratch: Sequence[Any],
    cluster: int,
    most_pieces: int,
    interpret: bool,
) -> Any:
    """Runs `define(ring, *inputs, *outputs, *scratch)`. Inputs and outputs may be nested."""
    # The interpreter gives each warpgroup a thread, so it gets few blocks with several pieces each.
    multiprocessors = 2 if interpret else getattr(jax.devices()[0], "core_count", 132)
    clusters = min(multiprocessors // cluster, most_pieces)
    arrays, input_tree = jax.tree.flatten(list(inputs))
    types, output_tree = jax.tree.flatten(list(outputs))

    def body(*refs: Ref) -> None:
        *data, buffers, filled, released, own = refs
        ring = Ring(buffers, filled, released, cluster, interpret)
        work = define(
            ring,
            *jax.tree.unflatten(input_tree, data[: len(arrays)]),
            *jax.tree.unflatten(output_tree, data[len(arrays) :]),
            *own,
        )
        first, role = lax.axis_index("cluster"), lax.axis_index("role")
        member = lax.axis_index("pair") if cluster > 1 else 0

        def locate(turn: Any) -> tuple[Array, ...]:
            return work.locate(jnp.minimum(first + turn * clusters, work.pieces - 1), member)

        def each_piece(do: Callable[..., Array], *args: Array) -> Array:
            def take(turn: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
                position, scalars = carry
                # Read a piece ahead, which hides the latency of global memory.
                following = locate(turn + 1)
                return do(position, *args, *scalars), following

            turns = lax.div(work.pieces - first + clusters - 1, clusters)
            return lax.fori_loop(0, turns, take, (jnp.int32(0), locate(0)))[0]

        def loader() -> None:
            plgpu.set_max_registers(40, action="decrease")
            ring.drain(each_piece(work.load))

        def multiplier() -> None:
            plgpu.set_max_registers(232, action="increase")
            each_piece(work.compute, role)
            plgpu.wait_smem_to_gmem(0)

        lax.cond(role == MULTIPLIERS, loader, multiplier)

    arrivals = {"num_arrivals": MULTIPLIERS, "num_barriers": stages[0].shape[0]}
    paired = cluster > 1
    results = gpu_kernel(
        body,
        interpret=interpret,
        out_type=types,
        scratch_types=[
            list(stages),
            plgpu.Barrier(num_arrivals=len(stages), num_barriers=stages[0].shape[0]),
            plgpu.ClusterBarrier(collective_axes=("pair",), **arrivals)
            if paired
            else plgpu.Barrier(**arrivals),
            list(scratch),
        ],
        grid=(clusters,),
        grid_names=("cluster",),
        cluster=(cluster,) if paired else (),
        cluster_names=("pair",) if paired else (),
        num_threads=MULTIPLIERS + 1,
        thread_name="role",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(*arrays)
    return jax.tree.unflatten(output_tree, results)
