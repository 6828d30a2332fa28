"""Which keys each query of an attention sees, and so which tiles need work."""

import dataclasses
from typing import NamedTuple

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
