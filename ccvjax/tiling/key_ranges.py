"""Which keys each query of an attention sees."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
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

    def offset(self, queries: int, keys: int) -> Any:
        return keys - queries if self.q_offset is None else self.q_offset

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
    start, stop = band(pattern, queries, keys, jnp)
    if pattern.q_segments is None:
        return KeyRanges(start, stop, None)
    first, last, gapped = jax.vmap(_segment_extents)(*pattern.segments())
    return KeyRanges(*_range(jnp.maximum(start, first), jnp.minimum(stop, last), keys), gapped)


def band(pattern: Pattern, queries: int, keys: int, xp: Any = np) -> tuple[Array, Array]:
    """The ranges that positions alone allow. `xp` builds them unless an offset is given."""
    xp = xp if pattern.q_offset is None else jnp
    start, stop = xp.zeros((1, queries), np.int32), xp.full((1, queries), keys, np.int32)
    if pattern.causal:
        own = xp.arange(queries, dtype=np.int32)[None] + pattern.offset(queries, keys)
        stop = xp.minimum(stop, own + 1)
        if pattern.window is not None:
            start = xp.maximum(start, own + 1 - pattern.window)
    return _range(start, stop, keys)


def _range(start: Array, stop: Array, keys: int) -> tuple[Array, Array]:
    xp, empty = stop.__array_namespace__(), start >= stop
    return xp.where(empty, keys, start), xp.where(empty, 0, stop)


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
    xp, length = needed.__array_namespace__(), needed.shape[-1]
    index = xp.arange(length, dtype=np.int32)
    return xp.where(needed, index, length).min(-1), xp.where(needed, index + 1, 0).max(-1)


def padded(x: Array, axis: int, multiple: int, value: float | None = 0) -> Array:
    """`x`, lengthened along `axis` to a multiple. A value of None repeats the last element."""
    widths = [(0, -size % multiple if i == axis else 0) for i, size in enumerate(x.shape)]
    filling = {"mode": "edge"} if value is None else {"constant_values": value}
    return x.__array_namespace__().pad(x, widths, **filling)
