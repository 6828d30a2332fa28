"""The shared memory of the Hopper attention kernels, and the barriers that guard it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ccvjax.pallas.attention.sizes import ROWS
from ccvjax.pallas.launch import probe_operands

Ref = Any

# Of 227 KiB, a little is left for the barriers.
SHARED_BYTES = 226 * 1024
ALIGNMENT = 1024
MOST_STAGES = 4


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

    def at(self, number: Array, rows: Any = slice(None)) -> list[Ref]:
        return [buffer.at[self.stage(number), rows] for buffer in self.buffers]

    def load(self, number: Array, sources: Sequence[Ref]) -> None:
        stage = self.stage(number)
        pl.when(number >= self.stages)(lambda: plgpu.barrier_wait(self.freed.at[stage]))
        for source, buffer in zip(sources, self.buffers, strict=True):
            plgpu.copy_gmem_to_smem(source, buffer.at[stage], self.filled.at[stage])

    def drain(self, loads: Array) -> None:
        used = jnp.minimum(loads, self.stages)
        pl.loop(0, used)(lambda stage: plgpu.barrier_wait(self.freed.at[stage]))

    def wait(self, number: Array, rows: Any = slice(None)) -> None:
        plgpu.barrier_wait(self.filled.at[self.stage(number)])
        probe_operands(*self.at(number, rows), interpret=self.interpret)

    def take(self, number: Array, rows: Any = slice(None)) -> list[Ref]:
        self.wait(number, rows)
        return self.at(number, rows)

    def release(self, number: Array, rows: Any = slice(None)) -> None:
        """Call it only after the wait for every product that reads this stage."""
        probe_operands(*self.at(number, rows), interpret=self.interpret)
        plgpu.barrier_arrive(self.freed.at[self.stage(number)])


class Turn(NamedTuple):
    """The warpgroups run `with turn:` blocks one after another, in a circle."""

    own: Ref
    following: Ref

    def __enter__(self) -> None:
        plgpu.barrier_wait(self.own)

    def __exit__(self, *_: object) -> None:
        plgpu.barrier_arrive(self.following)


def shared_memory(
    resident: Sequence[Array],
    streams: Sequence[Sequence[Array]],
    staged: Sequence[Any],
    tile: int,
    warpgroups: int,
    interpret: bool,
) -> tuple[Any, ...]:
    """The resident rows' ring, each stream's, the buffers for results, and the turns' barriers.

    A stream has two stages. What room is left goes to a second stage of resident rows, and then to
    the streams in turn.
    """
    groups = [(resident, ROWS * warpgroups), *((arrays, tile) for arrays in streams)]

    def size(arrays: Sequence[Any], rows: int, count: int) -> int:
        sizes = (count * rows * math.prod(x.shape[3:]) * x.dtype.itemsize for x in arrays)
        return sum(pl.cdiv(size, ALIGNMENT) * ALIGNMENT for size in sizes)

    def buffers(arrays: Sequence[Any], rows: int, count: int) -> tuple[Any, ...]:
        return tuple(plgpu.SMEM((count, rows, *x.shape[3:]), x.dtype) for x in arrays)

    def ring(arrays: Sequence[Array], rows: int, count: int) -> Ring:
        filled = plgpu.Barrier(num_arrivals=len(arrays), num_barriers=count)
        freed = plgpu.Barrier(num_arrivals=warpgroups, num_barriers=count)
        return Ring(buffers(arrays, rows, count), filled, freed, interpret)

    room, stages = SHARED_BYTES - size(staged, ROWS, warpgroups), [1] + [2] * len(streams)
    for index in [0, *range(1, len(groups))] + [*range(1, len(groups))] * (MOST_STAGES - 3):
        more = [count + (i == index) for i, count in enumerate(stages)]
        if sum(size(*group, count) for group, count in zip(groups, more, strict=True)) <= room:
            stages = more
    held, *rings = (ring(*group, count) for group, count in zip(groups, stages, strict=True))
    return held, rings, buffers(staged, ROWS, warpgroups), plgpu.Barrier(num_barriers=warpgroups)
