"""Runs of rows that share an expert, and the row tiles that cover them."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

# What a run has in place of an expert. Its rows give 0 and NaN in turn, and reach no gradient.
NO_EXPERT = -1
BAD_EXPERT = -2


class Runs(NamedTuple):
    """Run s is the rows `begin[s]` to `end[s]`. Each row lies in exactly one run."""

    begin: Int[Array, " runs"]
    end: Int[Array, " runs"]
    expert: Int[Array, " runs"]

    @classmethod
    def of(cls, counts: Int[Array, " given"], experts: Int[Array, " given"], rows: int) -> Self:
        """Runs in order, then one for the rows left over.

        If a count is negative or they sum past the rows, no row's expert is known. The last run
        then takes all rows, with `BAD_EXPERT`.
        """
        end = jnp.cumsum(counts, dtype=counts.dtype)
        # A sum that overflows turns negative first.
        sound = ((counts >= 0) & (end >= 0) & (end <= rows)).all()
        edges = jnp.pad(jnp.where(sound, end, 0), 1, constant_values=(0, rows))
        last = jnp.where(sound, NO_EXPERT, BAD_EXPERT)
        return cls(edges[:-1], edges[1:], jnp.append(experts, last))

    def within(self, first: Int[Array, ""] | int, rows: int) -> "Runs":
        """The runs as seen by a device that holds `rows` rows from `first` on."""
        end = jnp.clip(self.end - first, 0, rows).at[-1].set(rows)
        return Runs(jnp.clip(self.begin - first, 0, rows), end, self.expert)

    def row_experts(self, rows: int) -> Int[Array, " rows"]:
        return self.expert[owners(self.end, rows)]

    def blank(self, rows: int, features: int, dtype: Any) -> Float[Array, "rows features"]:
        """A product before any expert has written to it."""
        column = blank_value(self.row_experts(rows)).astype(dtype)
        return jnp.broadcast_to(column[:, None], (rows, features))


def blank_value(expert: Int[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.where(expert == BAD_EXPERT, jnp.float32(jnp.nan), jnp.float32(0))


NO_GRADIENT = Runs(None, None, None)  # type: ignore[arg-type]


def owners(ends: Int[Array, " parts"], size: int) -> Int[Array, " size"]:
    """Which of the consecutive parts holds each of `size` places. The last takes what is left."""
    method = "compare_all" if ends.size <= 512 else "scan_unrolled"
    places = jnp.arange(size, dtype=ends.dtype)
    return jnp.searchsorted(ends[:-1], places, side="right", method=method)


class RowTiles(NamedTuple):
    """Tile t serves the rows `begin[t]` to `end[t]`, all of one run. Unused tiles come last."""

    begin: Int[Array, " tiles"]
    end: Int[Array, " tiles"]
    expert: Int[Array, " tiles"]
    # How many tiles are in use.
    used: Int[Array, ""]


def windows_of(runs: Runs, size: int, align: int) -> tuple[Int[Array, " runs"], ...]:
    """Where each run's first window starts, and how many it takes."""
    origin = runs.begin - runs.begin % align
    return origin, jnp.where(runs.end > runs.begin, (runs.end - origin + size - 1) // size, 0)


def most_tiles(runs: int, rows: int, size: int, align: int) -> int:
    return (rows + min(runs, rows) * (size + align - 2)) // size


def row_tiles(runs: Runs, rows: int, size: int, align: int = 1) -> RowTiles:
    """Covers each run in turn with windows of `size` rows.

    A tile's window starts at its `begin` rounded down to a multiple of `align`, which divides
    `size`. Tiles that are not in use serve no rows.
    """
    origin, per_run = windows_of(runs, size, align)
    ends, most = jnp.cumsum(per_run), most_tiles(len(origin), rows, size, align)
    run = owners(ends, most)
    start = origin[run] + (jnp.arange(most, dtype=ends.dtype) - (ends - per_run)[run]) * size
    end = jnp.minimum(start + size, runs.end[run])
    in_use = jnp.arange(most) < ends[-1]
    begin = jnp.where(in_use, jnp.maximum(start, runs.begin[run]), end)
    return RowTiles(begin, end, runs.expert[run], ends[-1])


def tiles_by_expert(
    runs: Runs, rows: int, experts: int, size: int, align: int
) -> tuple[RowTiles, Int[Array, " experts+1"]]:
    """`row_tiles` in order of expert, and bounds: expert e has `bounds[e]` to `bounds[e + 1]`."""
    key = jnp.where(runs.expert < 0, experts, runs.expert)
    key, begin, end = lax.sort((key, runs.begin, runs.end))
    tiles = row_tiles(Runs(begin, end, key), rows, size, align)
    earlier = tiles.expert < jnp.arange(experts + 1)[:, None]
    return tiles, earlier.sum(1, dtype=key.dtype)
