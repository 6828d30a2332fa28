"""Layer and RMS norm over rows, in one pass each way, in Mosaic GPU.

A row stays in the registers of a few lanes, a warp or a warpgroup, which read it from memory
once. The gradient reads the standardised values and not the input, which a residual connection
can then overwrite.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from ccvjax.pallas.launch import core_count, gpu_kernel
from ccvjax.tiling.norm_rows import VECTOR, RowTile

Ref = Any

# A multiprocessor's registers hold the backward pass's blocks for about this many elements.
ELEMENTS_PER_CORE = 9216


@functools.partial(jax.jit, static_argnames=("tile", "epsilon", "keep", "interpret"))
def forward(
    tile: RowTile,
    x: Float[Array, "rows width"],
    scale: Float[Array, " width"],
    bias: Float[Array, " width"] | None,
    *,
    epsilon: float,
    keep: bool,
    interpret: bool,
) -> list[Array]:
    """The result, and with `keep` the standardised values and each row's gain.

    Without a bias it is an RMS norm.
    """

    def body(x: Ref, scale: Ref, bias: Ref, *outputs: Ref) -> None:
        rows = pl.ds(lax.axis_index("block") * tile.rows, tile.rows)
        values = _load(tile, x.at[rows])
        deviation = values if bias is None else values - _by_row(_mean(values), values)
        gain = lax.rsqrt(_mean(deviation * deviation) + epsilon)
        units = deviation * _by_row(gain, values)
        y = units * _by_column(tile, scale)
        y = y if bias is None else y + _by_column(tile, bias)
        for output, value in zip(outputs, (y, units, gain), strict=False):
            _store(output.at[rows], value)

    like_x = jax.ShapeDtypeStruct(x.shape, x.dtype)
    results = [like_x, like_x, jax.ShapeDtypeStruct(x.shape[:1], jnp.float32)][: 3 if keep else 1]
    return _kernel("norm", body, len(x) // tile.rows, results, interpret)(x, scale, bias)


@functools.partial(jax.jit, static_argnames=("tile", "center", "interpret"))
def backward(
    tile: RowTile,
    units: Float[Array, "rows width"],
    gains: Float[Array, " rows"],
    scale: Float[Array, " width"],
    g: Float[Array, "rows width"],
    *,
    center: bool,
    interpret: bool,
) -> tuple[Array, Array, Array | None]:
    """The gradients of the input and the scale, and with `center` that of the bias."""
    tiles, width = len(g) // tile.rows, g.shape[1]
    at_once = ELEMENTS_PER_CORE // (tile.rows * width) * core_count(interpret)
    blocks = pl.cdiv(tiles, pl.cdiv(tiles, at_once))

    def body(kept: Ref, gains: Ref, scale: Ref, g: Ref, to_x: Ref, sums: Ref) -> None:
        block = lax.axis_index("block")

        def step(turn: Array, totals: list[Array]) -> list[Array]:
            rows = pl.ds((turn * blocks + block) * tile.rows, tile.rows)
            units, to_y = _load(tile, kept.at[rows]), _load(tile, g.at[rows])
            gain = _load(tile, gains.at[rows], 1)
            to_units = to_y * _by_column(tile, scale)
            rest = to_units - units * _by_row(_mean(to_units * units), units)
            rest = rest - _by_row(_mean(to_units), units) if center else rest
            to_x[rows] = (rest * _by_row(gain, units)).astype(to_x.dtype)
            return [total + term for total, term in zip(totals, (to_y * units, to_y), strict=False)]

        zeros = plgpu.layout_cast(jnp.zeros((tile.rows, width), jnp.float32), _layout(tile))
        turns = lax.div(tiles - block + blocks - 1, blocks)
        for index, total in enumerate(lax.fori_loop(0, turns, step, [zeros] * (1 + center))):
            if tile.rows == 1:
                sums[block, pl.ds(index, 1)] = total
            else:
                sums[block, index] = total.sum(0)

    results = [
        jax.ShapeDtypeStruct(g.shape, g.dtype),
        jax.ShapeDtypeStruct((blocks, 1 + center, width), jnp.float32),
    ]
    to_x, sums = _kernel("norm_gradient", body, blocks, results, interpret)(units, gains, scale, g)
    sums = sums.sum(0)
    return to_x, sums[0], sums[1] if center else None


def _mean(x: Array) -> Array:
    return x.sum(1) * (1 / x.shape[1])


def _by_row(vector: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(vector, like.shape, (0,))


def _by_column(tile: RowTile, vector: Ref) -> Array:
    return lax.broadcast_in_dim(_load(tile, vector, 0), (tile.rows, *vector.shape), (1,))


def _load(tile: RowTile, values: Ref, without_axis: int | None = None) -> Array:
    layout = _layout(tile) if without_axis is None else _layout(tile).reduce(without_axis)
    return plgpu.load(values, layout=layout, optimized=False).astype(jnp.float32)  # type: ignore[call-arg]


def _layout(tile: RowTile) -> Any:
    of_warp = 32 // tile.lanes, tile.lanes * VECTOR
    tiling = plgpu.Tiling(((tile.rows, tile.warps * of_warp[1]), of_warp, (VECTOR,)))
    # Some of these axes have size 1, and a layout must not name those.
    layout = mgpu.TiledLayout(tiling, (-5, -4), (-3, -2), -1, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def _store(target: Ref, value: Array) -> None:
    if hasattr(plgpu, "store"):
        # A plain store must fill whole sectors, which a few gains do not.
        plgpu.store(target, value.astype(target.dtype), optimized=False)
    else:
        target[...] = value.astype(target.dtype)


def _kernel(name: str, body: Callable[..., None], blocks: int, out: Any, interpret: bool) -> Any:
    return gpu_kernel(
        body,
        interpret=interpret,
        out_type=out,
        grid=(blocks,),
        grid_names=("block",),
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(reduction_scratch_bytes=16384),
    )
