"""Tiles of 64 rows in registers and shared memory, as one warpgroup handles them."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

Ref = Any

# The rows of a `wgmma`: the tokens of a chunk, or a slice of the state.
CHUNK = 64
TILE = plgpu.Layout.WGMMA
ROWS, COLUMNS = 0, 1


def buffer(*shape: int, dtype: Any = jnp.bfloat16) -> Any:
    swizzled = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
    return plgpu.SMEM(shape, dtype, transforms=swizzled)


def part(index: Array, size: int) -> Any:
    return pl.ds(pl.multiple_of(index * size, size), size)


def transposed(ref: Ref) -> Ref:
    return ref.transpose((1, 0))


def load(ref: Ref) -> Array:
    return plgpu.layout_cast(ref[...], TILE).astype(jnp.float32)


def load_transposed(ref: Ref) -> Array:
    turned = plgpu.layout_cast(transposed(ref)[...], plgpu.Layout.WGMMA_TRANSPOSED)
    return plgpu.layout_cast(turned, TILE).astype(jnp.float32)


def store_transposed(ref: Ref, x: Array) -> None:
    narrow = plgpu.layout_cast(x.astype(ref.dtype), TILE)
    transposed(ref)[...] = plgpu.layout_cast(narrow, plgpu.Layout.WGMMA_TRANSPOSED)


def vector(ref: Ref, axis: int) -> Array:
    """One number for each of a tile's `ROWS` or `COLUMNS`."""
    return plgpu.load(ref, layout=TILE.reduce(1 - axis), optimized=False)  # type: ignore[call-arg]


def spread(x: Array, axis: int, width: int = CHUNK) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(x, (CHUNK, width), (axis,)), TILE)


def places() -> list[Array]:
    """Each element's row and column."""
    return [plgpu.broadcasted_iota(jnp.int32, (CHUNK, CHUNK), axis, layout=TILE) for axis in (0, 1)]


def product(*terms: tuple[Any, Ref], start: Array | None = None) -> Array:
    """`start` plus the sum of `a @ b` over the terms, in float32.

    `start` must have no other use. The sum takes its registers, and ptxas can mistake the same
    arithmetic on them before and after the products for one value.
    """
    operands = [(a if a.dtype == b.dtype else a.astype(b.dtype), b) for a, b in terms]

    def add(total: Ref) -> None:
        for a, b in operands:
            plgpu.wgmma(total, a, b)

    if start is None:
        start = plgpu.layout_cast(jnp.zeros((CHUNK, terms[0][1].shape[1]), jnp.float32), TILE)
    return pl.run_state(add)(plgpu.ACC.init(start))


def fetch(barrier: Ref, *copies: tuple[Ref, Ref]) -> None:
    for source, target in copies:
        plgpu.copy_gmem_to_smem(source, target, barrier)


def send(*copies: tuple[Ref, Ref]) -> None:
    """Starts to copy what this warpgroup wrote in shared memory to global memory."""
    plgpu.commit_smem()
    for source, target in copies:
        plgpu.copy_smem_to_gmem(source, target, commit_group=False)
    plgpu.commit_smem_to_gmem_group()
