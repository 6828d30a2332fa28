"""The XLA lowering for small products on an accelerator: all row tiles in one batched product.

A loop of traced length waits for the host at each step, which takes longer than such a tile. Here
each tile gathers a copy of its expert's kernel instead.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ccvjax import context
from ccvjax.ops.arrays import widen
from ccvjax.ops.derivatives import with_gradient
from ccvjax.ops.segmented import reference
from ccvjax.ops.segmented.tile_loop import wide
from ccvjax.ops.sharding import varying_like
from ccvjax.tiling import gating
from ccvjax.tiling.runs import NO_GRADIENT, RowTiles, Runs, owners, row_tiles, tiles_by_expert

# Up to this many rows for each run, reading a kernel for each row beats copying one for each tile.
_FEW_ROWS = 4
_TILES_SUMMED_AT_ONCE = 8


def slower(rows: int, kernels: Array, runs: int) -> str | None:
    """Why the loop over tiles is the better choice, or None."""
    if context.platform() == "cpu":
        return "it is tuned for accelerators"
    # In bytes moved: the copies of a kernel, and the rows that fill up a run's last tile.
    extra = math.prod(kernels.shape[1:]) * kernels.dtype.itemsize * (6 + rows / runs / 200)
    if rows > _FEW_ROWS * runs and extra > 1e8:
        return "each run's product outlasts a step of a loop"
    return None


@jax.jit
def matmul(x: Array, kernels: Array, runs: Runs) -> Array:
    rows, mean_run = len(x), len(x) / max(len(runs.end) - 1, 1)
    size = 1 if mean_run <= _FEW_ROWS else 8 * math.ceil(mean_run / 8)

    def multiply(x: Array, kernels: Array, runs: Runs, spec: str) -> Array:
        experts = runs.row_experts(rows)
        if size == 1:
            # As a sum, so that the gather fuses with it.
            along = x[:, :, None] if spec == "tif" else x[:, None]
            y = (widen(along) * _rows_of(kernels, experts)).sum(spec.index("i"))
        else:
            tiles = row_tiles(runs, rows, size)
            y = jnp.einsum(
                f"tri,{spec}->trf", _windows(x, tiles, size), _rows_of(kernels, tiles.expert)
            )
            tile = owners(tiles.end, rows)
            y = y[tile, jnp.arange(rows) - tiles.begin[tile]]
        return jnp.where(experts[:, None] >= 0, y, 0).astype(x.dtype)

    def forward(x: Array, kernels: Array, runs: Runs) -> tuple[Array, None]:
        return multiply(x, kernels, runs, "tif") + runs.blank(rows, kernels.shape[2], x.dtype), None

    def backward(args: tuple[Any, ...], _: None, g: Array) -> tuple[Any, ...]:
        x, kernels, runs = args
        tiles, bounds = tiles_by_expert(runs, rows, len(kernels), size, 1)
        windows = (_windows(by_row, tiles, size) for by_row in (x, g))
        by_tile = jnp.einsum("tri,trf->tif", *windows, preferred_element_type=wide(x))
        return multiply(g, kernels, runs, "tfi"), _sum_between(by_tile, bounds), NO_GRADIENT

    return with_gradient(reference.matmul, forward, backward)(x, kernels, runs)


@functools.partial(jax.jit, static_argnames="clamp")
def swiglu(
    x: Array,
    gate_kernels: Array,
    up_kernels: Array,
    weights: Array,
    runs: Runs,
    clamp: float | None,
) -> Array:
    return gating.swiglu(matmul(x, gate_kernels, runs), matmul(x, up_kernels, runs), weights, clamp)


def _rows_of(x: Array, indices: Array) -> Array:
    return x.at[indices].get(mode="clip", wrap_negative_indices=False)


def _windows(x: Array, tiles: RowTiles, size: int) -> Float[Array, "tiles size columns"]:
    rows = tiles.begin[:, None] + jnp.arange(size)
    return jnp.where((rows < tiles.end[:, None])[..., None], _rows_of(x, rows), 0)


def _sum_between(by_tile: Array, bounds: Int[Array, " experts+1"]) -> Array:
    """Sums each expert's tiles in a fixed order, which a scatter would not keep."""

    def add(turn: Array, total: Array) -> Array:
        for offset in range(_TILES_SUMMED_AT_ONCE):
            tile = bounds[:-1] + turn * _TILES_SUMMED_AT_ONCE + offset
            own = tile < bounds[1:]
            # The others all read one tile, which stays in cache.
            total += jnp.where(own[:, None, None], _rows_of(by_tile, tile * own), 0)
        return total

    zeros = varying_like(jnp.zeros((len(bounds) - 1, *by_tile.shape[1:]), by_tile.dtype), by_tile)
    return lax.fori_loop(0, -(-jnp.diff(bounds).max() // _TILES_SUMMED_AT_ONCE), add, zeros)
