"""The kernels that carry the state, or its gradient, from chunk to chunk.

A block keeps 64 rows of one head's state in registers. Its tiles of tokens are transposed, values
by tokens, so that every product takes its left side straight from the registers of the one before.
A second warpgroup fetches the chunks ahead.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ccvjax.pallas.delta_rule import tiles
from ccvjax.pallas.delta_rule.gates import BETA, SINCE, UNTIL, Sizes
from ccvjax.pallas.delta_rule.tiles import (
    CHUNK,
    COLUMNS,
    TILE,
    Ref,
    buffer,
    part,
    product,
    spread,
    transposed,
    vector,
)
from ccvjax.pallas.launch import gpu_kernel, probe_operands

STAGES = 3


class Chunk(NamedTuple):
    q: Any
    k: Any
    # v on the way forward, and dy on the way back.
    values: Any
    inverse: Any
    pairs: Any
    gates: Any

    def gate(self, which: int) -> Array:
        return spread(vector(self.gates.at[which], COLUMNS), COLUMNS)

    def decayed(self, state: Array) -> Array:
        return state * self.gates[SINCE, CHUNK - 1]


def forward_step(state: Array, narrow: Array, chunk: Chunk) -> tuple[Array, list[Array]]:
    """The next state, then y and `δ`."""
    since = chunk.gate(SINCE)
    surprise = tiles.load_transposed(chunk.values) - since * product((narrow, transposed(chunk.k)))
    y = since * product((narrow, transposed(chunk.q)))
    delta = product((surprise * chunk.gate(BETA), transposed(chunk.inverse)))
    y = product((delta, transposed(chunk.pairs)), start=y)
    return product((delta * chunk.gate(UNTIL), chunk.k), start=chunk.decayed(state)), [y, delta]


def backward_step(dstate: Array, narrow: Array, chunk: Chunk) -> tuple[Array, list[Array]]:
    """The gradient of the state before the chunk, then `Z`."""
    since, dy = chunk.gate(SINCE), tiles.load_transposed(chunk.values)
    ddelta = chunk.gate(UNTIL) * product((narrow, transposed(chunk.k)))
    z = product((product((dy, chunk.pairs), start=ddelta), chunk.inverse))
    terms = (since * dy, chunk.q), (-since * chunk.gate(BETA) * z, chunk.k)
    return product(*terms, start=chunk.decayed(dstate)), [z]


def walk(
    step: Callable[[Array, Array, Chunk], tuple[Array, list[Array]]],
    chunks: Chunk,
    first: Array,
    sizes: Sizes,
    *,
    results: int,
    keep_states: bool,
    interpret: bool,
) -> tuple[Array, list[Array], list[Array]]:
    """The last state, the first `results` of each step, and if kept, the state before each."""
    slices, backwards = sizes.value // CHUNK, step is backward_step

    def body(
        chunks: Chunk, first: Ref, last: Ref, outputs: Ref, states: Ref, *scratch: Ref
    ) -> None:
        stages, staged_outputs, staged_states, filled, released = scratch
        block = lax.axis_index("block")
        example, column = lax.div(block, sizes.heads * slices), lax.rem(block, sizes.heads * slices)
        head, rows = lax.div(column, slices), part(lax.rem(column, slices), CHUNK)

        def place(turn: Array) -> tuple[Array, Chunk, Array]:
            slot = lax.rem(turn, STAGES)
            index = sizes.chunks - 1 - turn if backwards else turn
            return slot, Chunk(*(stage.at[slot] for stage in stages)), index

        def fetch(turn: Array) -> None:
            slot, stage, index = place(turn)
            pl.when(turn >= STAGES)(lambda: plgpu.barrier_wait(released.at[slot]))
            keys = example, part(index, CHUNK), part(lax.div(head, sizes.group), sizes.key)
            where = keys, keys, (*keys[:2], part(column, CHUNK)), *[(example, head, index)] * 3
            sources = (x.at[at] for x, at in zip(chunks, where, strict=True))
            tiles.fetch(filled.at[slot], *zip(sources, stage, strict=True))

        def advance(turn: Array, state: Array) -> Array:
            slot, stage, index = place(turn)
            narrow = state.astype(jnp.bfloat16)
            plgpu.barrier_wait(filled.at[slot])
            probe_operands(*stage, interpret=interpret)
            state, values = step(state, narrow, stage)
            probe_operands(*stage, interpret=interpret)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            for staged, value in zip(staged_outputs, values, strict=False):
                tiles.store_transposed(staged, value)
            for staged in staged_states:
                staged[...] = narrow
            targets = [x.at[example, part(index, CHUNK), part(column, CHUNK)] for x in outputs]
            targets += [x.at[example, head, index, rows] for x in states]
            tiles.send(*zip(staged_outputs + staged_states, targets, strict=True))
            pl.when(turn + STAGES < sizes.chunks)(lambda: plgpu.barrier_arrive(released.at[slot]))
            return state

        @pl.when(lax.axis_index("role") == 0)
        def _() -> None:
            state = plgpu.load(first.at[example, head, rows], layout=TILE, optimized=False)  # type: ignore[call-arg]
            last[example, head, rows] = lax.fori_loop(0, sizes.chunks, advance, state)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        pl.when(lax.axis_index("role") == 1)(lambda: pl.loop(0, sizes.chunks)(fetch))

    def like(x: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype)

    states = jax.ShapeDtypeStruct((*chunks.gates.shape[:3], sizes.value, sizes.key), jnp.bfloat16)
    widths = sizes.key, sizes.key, CHUNK, CHUNK, CHUNK
    stages = [buffer(STAGES, CHUNK, width) for width in widths]
    return gpu_kernel(
        body,
        interpret=interpret,
        out_type=(like(first), [like(chunks.values)] * results, [states] * keep_states),
        scratch_types=[
            [*stages, plgpu.SMEM((STAGES, *chunks.gates.shape[3:]), jnp.float32)],
            [buffer(CHUNK, CHUNK)] * results,
            [buffer(CHUNK, sizes.key)] * keep_states,
            plgpu.Barrier(num_arrivals=len(chunks), num_barriers=STAGES),
            plgpu.Barrier(num_barriers=STAGES),
        ],
        grid=(sizes.batch * sizes.heads * slices,),
        grid_names=("block",),
        num_threads=2,
        thread_name="role",
        kernel_name=f"delta_{step.__name__}",
    )(chunks, first)
