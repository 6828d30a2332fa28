"""Tiles of scores in a warpgroup's registers: their products, their vectors and their mask."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ccvjax.pallas.attention.hopper_pipeline import Piece
from ccvjax.pallas.attention.hopper_rings import Ref
from ccvjax.pallas.attention.sizes import ROWS
from ccvjax.tiling.key_ranges import padded
from ccvjax.tiling.key_tiles import Limits

# How registers hold a tile, and a vector along each of its two axes.
TILE = plgpu.Layout.WGMMA
ALONG = TILE.reduce(1), TILE.reduce(0)


def divided(limits: Limits, axis: int, block: int) -> tuple[Limits, Limits]:
    """The tables over a tile's rows, and those over its columns, as `[#batch, 1, length]`.

    `axis` has the tokens that `limits` are of. The tables of the columns stream in with the tiles.
    """
    limits = jax.tree.map(lambda x: x[:, None], limits)
    parts = limits._replace(other_ids=None), Limits(None, None, None, limits.other_ids)
    return jax.tree.map(lambda x: padded(x, 2, block), parts[axis]), parts[1 - axis]


class Mask(NamedTuple):
    """Of one piece. Its rows' limits are read at its start, since global memory answers slowly."""

    piece: Piece
    rows: Limits
    # Which of the tables are over the columns.
    columns: Any
    axis: int

    @classmethod
    def of(cls, piece: Piece, rows: Limits, columns: Any, axis: int) -> "Mask":
        return cls(
            piece, jax.tree.map(lambda x: read(piece.place.window(x), 0), rows), columns, axis
        )

    def applied(
        self, scores: Array, tile: Array, streamed: Sequence[Ref], then: Callable[[Array], Any]
    ) -> Any:
        """`then(scores)`, with the hidden scores at −∞.

        A tile that hides none skips the mask. Inside the branch, `then` is safe from the assembler,
        which would move the wait for a running product ahead of it.
        """

        def hidden() -> Array:
            other = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1 - self.axis, layout=TILE)
            first = self.piece.place.first_row
            if self.axis == 0:
                # Two bits of a column's number depend on the thread, and the rest on the register.
                # Taken apart, the comparisons are with constants, and hold no registers.
                other, first = other & ~6, tile * scores.shape[1] + (other & 6)
            rows = jax.tree.map(lambda x: spread(x, scores.shape, 0), self.rows)
            columns = self.columns.unflatten(spread(read(x, 1), scores.shape, 1) for x in streamed)
            limits = Limits(*(y if x is None else x for x, y in zip(rows, columns, strict=True)))
            if streamed:
                # The next load must not overtake these plain reads.
                plgpu.commit_smem()
            return jnp.where(limits.visible(other, first), scores, -jnp.inf)

        is_full = self.piece.seen.is_full(tile)
        return lax.cond(is_full, lambda: then(scores), lambda: then(hidden()))


def clear_rows(tile: Ref, in_use: Ref) -> None:
    """Zeroes the other rows in shared memory, since a weight of zero would not stop a NaN."""
    for first in range(0, tile.shape[0], ROWS):
        rows = tile.at[pl.ds(first, ROWS)]
        kept = spread(read(in_use.at[pl.ds(first, ROWS)], 0), rows.shape, 0) != 0
        rows[...] = jnp.where(kept, plgpu.layout_cast(rows[...], TILE), 0)
    plgpu.commit_smem()


def first_of_two(product: Ref) -> Array:
    """The older of two running products. The other runs on."""
    return plgpu.wgmma_accumulator_load(product, wait_n=1)


def transposed(x: Ref) -> Ref:
    return x.transpose((1, 0))


def added(sums: Array, a: Array, b: Ref) -> Array:
    """`sums + a @ b`"""
    return pl.run_state(lambda total: plgpu.wgmma(total, a, b))(plgpu.ACC.init(sums))


def read(vector: Ref, axis: int) -> Array:
    return plgpu.load(vector, layout=ALONG[axis], optimized=False)  # type: ignore[call-arg]


def spread(vector: Array, shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcast_in_dim(vector, shape, (axis,))


def filled(shape: tuple[int, ...], value: Any = 0.0, dtype: Any = jnp.float32) -> Array:
    """A tile, or a vector over its rows."""
    return plgpu.layout_cast(jnp.full(shape, value, dtype), TILE if shape[1:] else ALONG[0])
