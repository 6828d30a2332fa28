"""Cuts a segmented product into pieces, and orders them for the Hopper kernels' blocks.

XLA computes these tables before each kernel. They come from comparing all pairs, which takes one
launch where a sort or a cumulative sum takes several.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from ccvjax.tiling.runs import RowTiles, Runs, most_tiles, windows_of


def row_tiles(
    runs: Runs, rows: int, size: int, align: int, key: Int[Array, " runs"] | None = None
) -> RowTiles:
    """As `runs.row_tiles`, with the runs in order of `key`. Unused tiles hold anything."""
    origin, per_run = windows_of(runs, size, align)
    first = _sum_where(_earlier(jnp.zeros_like(per_run) if key is None else key), per_run)
    tile = jnp.arange(most_tiles(len(per_run), rows, size, align))
    owns = (first <= tile[:, None]) & (tile[:, None] < first + per_run)
    run = _sum_where(owns, jnp.arange(len(per_run)))
    start = _take(origin - first * size, run) + tile * size
    begin, end, expert = (_take(field, run) for field in runs)
    return RowTiles(
        jnp.maximum(start, begin), jnp.minimum(start + size, end), expert, per_run.sum()
    )


def by_bands(
    tiles: RowTiles, is_short: Bool[Array, " tiles"], across: int, band: int, wave: int
) -> tuple[Int[Array, " pieces"], Int[Array, " pieces"]]:
    """Each piece's row tile and column. About `band` tiles go through the columns together.

    `wave` pieces run at once. Those of the short tiles go to each block in turn, so that all
    blocks keep pace and finish together.
    """
    tile = jnp.arange(len(is_short))
    piece = jnp.arange(len(tile) * across)
    top, bottom = (_take(edge, lax.div(piece, across)) for edge in _bands(tiles, band))
    place, height = piece - top * across, jnp.maximum(bottom - top, 1)
    row, column = top + lax.rem(place, height), lax.div(place, height)
    if len(piece) <= wave:
        return row, column

    above = _sum_where(tile < jnp.arange(len(tile) + 1)[:, None], is_short.astype(tile.dtype))
    at_top, at_row, at_bottom = (_take(above, edge) for edge in (top, row, bottom))
    earlier = at_top * (across - 1) + column * (at_bottom - at_top) + at_row
    start = piece - lax.rem(piece, wave)
    before, after = _take(earlier, start), _take(earlier, start + wave)
    block = jnp.where(_take(is_short, row), earlier, after + piece - start - (earlier - before))
    dealt = jnp.where(start + wave < tiles.used * across, start + lax.rem(block, wave), piece)
    # A permutation, so every element is written.
    order = row * across + column
    order = lax.empty(order.shape, order.dtype).at[dealt].set(order, unique_indices=True)
    return lax.div(order, across), lax.rem(order, across)


def _bands(tiles: RowTiles, band: int) -> tuple[Int[Array, " tiles"], Int[Array, " tiles"]]:
    """Where each tile's band begins and ends. It ends with an expert, where one ends nearby."""
    tile = jnp.arange(len(tiles.expert))
    if band == 1:
        return tile, tile + 1
    is_inner = tiles.expert == jnp.roll(tiles.expert, 1)
    edges = (abs(tile - tile[::band, None]) + is_inner * (band // 2)).argmin(1)
    top = jnp.where(edges <= tile[:, None], edges, 0).max(1)
    bottom = jnp.where(edges > tile[:, None], edges, len(tile)).min(1)
    return top, jnp.minimum(bottom, tiles.used)


def by_experts(
    runs: Runs, rows: int, experts: int, size: int, align: int, pieces_each: int, wave: int
) -> tuple[RowTiles, tuple[Int[Array, " pieces"], ...]]:
    """Row tiles in order of expert, and each piece's tile count, first tile, expert and number.

    `wave` pieces run at once. Waves are cut from the experts in order of length, and dealt out
    back and forth, which leaves the blocks with even loads. Long waves, which wait for the tensor
    cores, take turns with short ones, which wait for memory.
    """
    key, per_run = (
        jnp.where(runs.expert < 0, experts, runs.expert),
        windows_of(runs, size, align)[1],
    )
    every = jnp.arange(experts)
    steps, first = (_sum_where(m, per_run) for m in (key == every[:, None], key < every[:, None]))
    rank = _earlier(-steps).sum(1, dtype=every.dtype)
    longest_first = _sum_where(rank == every[:, None], every)

    piece, waves = jnp.arange(experts * pieces_each), experts * pieces_each // wave
    turn, block = lax.div(piece, wave), lax.rem(piece, wave)
    turn = jnp.where(turn & 1, waves - 1 - (turn >> 1), turn >> 1)
    dealt = turn * wave + jnp.where(turn & 1, wave - 1 - block, block)
    piece = jnp.where(piece < waves * wave, dealt, piece)
    expert = _take(longest_first, lax.div(piece, pieces_each))
    fields = _take(steps, expert), _take(first, expert), expert, lax.rem(piece, pieces_each)
    return row_tiles(runs, rows, size, align, key), fields


def _earlier(key: Int[Array, " n"]) -> Bool[Array, "n n"]:
    """For each element, those that a stable sort puts before it."""
    place = jnp.arange(len(key))
    return (key < key[:, None]) | ((key == key[:, None]) & (place < place[:, None]))


def _sum_where(mask: Bool[Array, "m n"], values: Int[Array, " n"]) -> Int[Array, " m"]:
    return jnp.where(mask, values, 0).sum(1)


def _take(values: Array, places: Array) -> Array:
    return values.at[places].get(mode="clip", wrap_negative_indices=False)
