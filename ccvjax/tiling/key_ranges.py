"""Which keys each query of an attention sees, and so which tiles need work."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pattern:
    """What positions and packing let a query see."""

    causal: bool = dataclasses.field(metadata={"static": True})
    window: int | None = dataclasses.field(metadata={"static": True})
    # Query i stands at key i + q_offset. None aligns the last query with the last key.
    q_offset: Int[Array, "batch #query"] | None
    q_segments: Int[Array, "batch query"] | None
    # None where the keys are the queries' own tokens, with the same segments.
    k_segments: Int[Array, "batch key"] | None

    def segments(self) -> tuple[Array, ...]:
        """The ids of the queries and those of the keys, or nothing."""
        if self.q_segments is None:
            return ()
        return self.q_segments, self.q_segments if self.k_segments is None else self.k_segments

    def pairs_up(self, queries: int, keys: int) -> bool:
        """Whether every query is sure to see a key and every key to be seen: no padding."""
        if self.q_offset is not None or self.k_segments is not None:
            return False
        return not self.causal or queries == keys or (queries < keys and self.window is None)


class KeyRanges(NamedTuple):
    """Query i sees no key outside `[start[i], stop[i])`. An empty range is `[keys, 0)`."""

    start: Int[Array, "#batch query"]
    stop: Int[Array, "#batch query"]
    # Whether the range may hold keys of other segments. Without segments it is None, and then
    # a query sees all of its range.
    gapped: Bool[Array, "batch query"] | None


def key_ranges(pattern: Pattern, queries: int, keys: int) -> KeyRanges:
    start, stop = jnp.zeros((1, queries), jnp.int32), jnp.full((1, queries), keys, jnp.int32)
    gapped = None
    if pattern.q_segments is not None:
        start, stop, gapped = jax.vmap(_segment_extents)(*pattern.segments())
    if pattern.causal:
        offset = keys - queries if pattern.q_offset is None else pattern.q_offset
        own = jnp.arange(queries, dtype=jnp.int32)[None] + offset
        stop = jnp.minimum(stop, own + 1)
        if pattern.window is not None:
            start = jnp.maximum(start, own + 1 - pattern.window)
    empty = start >= stop
    return KeyRanges(jnp.where(empty, keys, start), jnp.where(empty, 0, stop), gapped)


def _segment_extents(q_ids: Array, k_ids: Array) -> tuple[Array, Array, Array]:
    """For each query: the first key with its id, one past the last, and if others lie between."""
    ids, order = lax.sort_key_val(k_ids, jnp.arange(k_ids.size, dtype=jnp.int32))
    left, right = (jnp.searchsorted(ids, q_ids, side) for side in ("left", "right"))
    found = right > left
    start = jnp.where(found, order.at[left].get(mode="clip"), 0)
    stop = jnp.where(found, order.at[right - 1].get(mode="clip") + 1, 0)
    return start, stop, stop - start > right - left


def span(needed: Bool[Array, "*batch length"]) -> tuple[Int[Array, "*batch"], Int[Array, "*batch"]]:
    """The first index that is needed and one past the last, or `(length, 0)`."""
    length = needed.shape[-1]
    index = jnp.arange(length, dtype=jnp.int32)
    return jnp.where(needed, index, length).min(-1), jnp.where(needed, index + 1, 0).max(-1)


class TileSpan(NamedTuple):
    """A block sees tiles `[start, stop)`, and all of each tile in `[full_start, full_stop)`.

    It is given at least one tile, so that a kernel's pipeline always has something to start with.
    """

    start: Any
    stop: Any
    full_start: Any
    full_stop: Any

    def is_full(self, tile: Array) -> Array:
        return (tile >= self.full_start) & (tile < self.full_stop)


class Limits(NamedTuple):
    """What a kernel needs to mask a tile, padded to whole tiles. None limits nothing."""

    start: Int[Array, "#batch query"] | None
    stop: Int[Array, "#batch query"]
    q_segments: Int[Array, "batch query"] | None
    k_segments: Int[Array, "batch key"] | None

    def visible(
        self,
        key: Array,
        first_key: Any,
        per_query: Callable[[Any], Array],
        per_key: Callable[[Any], Array],
    ) -> Array:
        """The mask of a tile in which `key` counts from 0. The functions read a table over it."""
        visible = key < per_query(self.stop) - first_key
        if self.start is not None:
            visible &= key >= per_query(self.start) - first_key
        if self.q_segments is not None:
            visible &= per_query(self.q_segments) == per_key(self.k_segments)
        return visible


class Schedule(NamedTuple):
    limits: Limits
    # For each block of queries, and for each block of keys, as `[#batch, block]`.
    key_tiles: TileSpan
    query_tiles: TileSpan


def schedule(pattern: Pattern, queries: int, keys: int, query_tile: int, key_tile: int) -> Schedule:
    """Which tiles a kernel visits, and which of those it must mask."""
    ranges = key_ranges(pattern, queries, keys)

    def by_tile(x: Array) -> Array:
        # Repeating the last query changes neither what its tile touches nor what it sees in full.
        return padded(x, 1, query_tile, None).reshape(x.shape[0], -1, 1, query_tile)

    start, stop = by_tile(ranges.start), by_tile(ranges.stop)
    first_key = jnp.arange(0, keys, key_tile)
    touched = (start.min(3) < first_key + key_tile) & (stop.max(3) > first_key)
    full = (start.max(3) <= first_key) & (stop.min(3) >= first_key + key_tile)
    if ranges.gapped is not None:
        full &= ~by_tile(ranges.gapped).any(3)

    ids: Any = [x.astype(jnp.int32) for x in pattern.segments()] or [None, None]
    # Without segments or a window a range starts at 0, or else it also stops there.
    bounded = pattern.window is not None or ranges.gapped is not None
    tables: Any = ranges.start if bounded else None, ranges.stop, *ids
    limits = jax.tree.map(lambda x: padded(x, 1, max(query_tile, key_tile)), Limits(*tables))
    return Schedule(limits, _tile_span(touched, full), _tile_span(touched.mT, full.mT))


def _tile_span(touched: Array, full: Array) -> TileSpan:
    (start, stop), (full_start, full_stop) = span(touched), span(full)
    unbroken = full.sum(-1) == full_stop - full_start
    start = jnp.where(stop == 0, 0, start)
    return TileSpan(start, jnp.maximum(stop, 1), full_start, jnp.where(unbroken, full_stop, 0))


def padded(x: Array, axis: int, multiple: int, value: float | None = 0) -> Array:
    """`x`, lengthened along `axis` to a multiple. A value of None repeats the last element."""
    widths = [(0, -size % multiple if i == axis else 0) for i, size in enumerate(x.shape)]
    return (
        jnp.pad(x, widths, "edge") if value is None else jnp.pad(x, widths, constant_values=value)
    )
