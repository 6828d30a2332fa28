"""Which tiles of scores an attention kernel visits, and how it masks those at the edges.

Without traced offsets or segments, all of it is worked out in NumPy and costs nothing to run.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from ccvjax.tiling.key_ranges import Pattern, band, padded, span

# Segment ids are told apart by their remainders. Ids that share one cost time, never accuracy.
REMAINDERS = 256


class TileSpan(NamedTuple):
    """A block sees tiles `[start, stop)`, and all of each tile in `[full_start, full_stop)`.

    If it sees none, `stop` is 0 and `start` the number of tiles.
    """

    start: Any
    stop: Any
    full_start: Any
    full_stop: Any

    def is_full(self, tile: Array) -> Array:
        return (tile >= self.full_start) & (tile < self.full_stop)

    def at_least_one(self) -> "TileSpan":
        """A kernel's pipeline needs something to start with."""
        xp = self.stop.__array_namespace__()
        return self._replace(
            start=xp.where(self.stop == 0, 0, self.start), stop=xp.maximum(self.stop, 1)
        )


class Limits(NamedTuple):
    """A token sees the others in `[start, stop)` that have its id. None limits nothing.

    The tokens are queries and the others keys, or the reverse. Tables are padded to whole tiles.
    """

    start: Int[Array, "#batch token"] | None
    stop: Int[Array, "#batch token"] | None
    ids: Int[Array, "batch token"] | None
    other_ids: Int[Array, "batch other"] | None

    def visible(self, other: Array, first_other: Any) -> Any:
        """The mask of a tile in which `other` counts from 0. The tables are those of the tile."""
        visible: Any = True
        if self.stop is not None:
            visible &= other < self.stop - first_other
        if self.start is not None:
            visible &= other >= self.start - first_other
        if self.ids is not None:
            visible &= self.ids == self.other_ids
        return visible


class Schedule(NamedTuple):
    of_queries: Limits
    # None where each query has an offset of its own, so that a key's queries form no range.
    of_keys: Limits | None
    # For each block of queries, and for each block of keys, as `[#batch, block]`.
    key_tiles: TileSpan
    query_tiles: TileSpan


def schedule(pattern: Pattern, queries: int, keys: int, query_tile: int, key_tile: int) -> Schedule:
    start, stop = band(pattern, queries, keys)
    starts, stops = (_by_tile(x, query_tile)[:, :, None] for x in (start, stop))
    first_key = np.arange(0, keys, key_tile)
    touched = (starts.min(3) < first_key + key_tile) & (stops.max(3) > first_key)
    full = (starts.max(3) <= first_key) & (stops.min(3) >= first_key + key_tile)
    ids: Any = [x.astype(jnp.int32) for x in pattern.segments()] or [None, None]
    if pattern.q_segments is not None:
        shared, alike = _segment_tiles(_by_tile(ids[0], query_tile), _by_tile(ids[1], key_tile))
        touched, full = shared & touched, alike & full

    of_queries = Limits(None if pattern.window is None else start, stop, *ids)
    of_keys = None
    if pattern.q_offset is None or pattern.q_offset.shape[1] == 1:
        first: Any = np.arange(keys, dtype=np.int32)[None] - pattern.offset(queries, keys)
        last = None if pattern.window is None else first + pattern.window
        of_keys = Limits(first if pattern.causal else 0 * first, last, *ids[::-1])
    of_queries, of_keys = jax.tree.map(
        lambda x: padded(x, 1, max(query_tile, key_tile)), (of_queries, of_keys)
    )
    return Schedule(of_queries, of_keys, _tile_span(touched, full), _tile_span(touched.mT, full.mT))


def _by_tile(x: Array, tile: int) -> Array:
    # Repeating the last token changes neither what its tile touches nor what it sees in full.
    return padded(x, 1, tile, None).reshape(x.shape[0], -1, tile)


def _segment_tiles(
    q_ids: Int[Array, "batch block query"], k_ids: Int[Array, "batch tile key"]
) -> tuple[Bool[Array, "batch block tile"], Bool[Array, "batch block tile"]]:
    """Which pairs of tiles may share an id, and which hold one and the same. It needs no sort."""

    def summary(ids: Array) -> list[Array]:
        remainders = (ids[..., None] & (REMAINDERS - 1)) == jnp.arange(REMAINDERS)
        return [ids.min(2), ids.max(2), remainders.any(2)]

    q_low, q_high, q_has = (x[:, :, None] for x in summary(q_ids))
    k_low, k_high, k_has = (x[:, None] for x in summary(k_ids))
    shared = (q_low <= k_high) & (k_low <= q_high) & (q_has & k_has).any(3)
    return shared, (q_high == k_low) & (k_high == q_low)


def _tile_span(touched: Array, full: Array) -> TileSpan:
    xp = touched.__array_namespace__()
    (start, stop), (full_start, full_stop) = span(touched), span(full)
    unbroken = full.sum(-1) == full_stop - full_start
    return TileSpan(start, stop, full_start, xp.where(unbroken, full_stop, 0))
