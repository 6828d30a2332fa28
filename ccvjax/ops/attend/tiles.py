"""How the XLA lowering cuts attention into tiles, and what each tile may see."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ccvjax.ops.attend.reference import has_padding
from ccvjax.ops.sharding import varying_like
from ccvjax.tiling.key_ranges import KeyRanges, Pattern, key_ranges, span


class Costs(NamedTuple):
    """A device's costs, in units of one score."""

    sides: tuple[int, ...]
    # The scores of one step. On a CPU they stay in cache.
    budget: int
    # Starting a step and handing it among threads.
    step: int


CPU = Costs(sides=(64, 128, 256, 512), budget=5 * 2**17, step=48_000)
ACCELERATOR = Costs(sides=(256, 512, 1024, 2048), budget=2**26, step=2**23)
# Slicing and accumulating one row of a tile.
ROW_COST = 32
# The lengths of packed sequences are not known when tiles are chosen.
TYPICAL_SEGMENT = 256


class Tiling(NamedTuple):
    """The size of a tile along each axis."""

    examples: int
    kv_heads: int
    queries: int
    keys: int

    def groups(self, k: Array) -> int:
        return k.shape[0] // self.examples * (k.shape[2] // self.kv_heads)

    def group(self, index: Array, q: Array, k: Array) -> "Group":
        example, head = jnp.divmod(index, k.shape[2] // self.kv_heads)
        heads = self.kv_heads * q.shape[2] // k.shape[2]
        return Group(
            Run(example * self.examples, self.examples),
            Run(head * self.kv_heads, self.kv_heads),
            Run(head * heads, heads),
        )


def choose_tiling(q: Array, k: Array, pattern: Pattern, on_cpu: bool) -> Tiling:
    """The cheapest tiling: large tiles waste masked scores, and small ones pay more overhead."""
    batch, queries, heads, depth = q.shape
    _, keys, kv_heads, _ = k.shape
    costs = CPU if on_cpu else ACCELERATOR
    # Examples with ranges of their own would make each other sweep further.
    shared = batch if pattern.q_segments is None or not on_cpu else 1

    def tiling_of(side: int) -> Tiling:
        rows, columns = _even_size(queries, side), _even_size(keys, side)
        scores = rows * columns * heads // kv_heads
        # With few queries the keys and values outweigh the scores.
        wanted = costs.budget / max(scores, 2 * depth * columns)
        together = _nearest_divisor(kv_heads, wanted)
        examples = _nearest_divisor(shared, wanted / together)
        return Tiling(examples, together, rows, columns)

    def cost(tiling: Tiling) -> float:
        rows, columns = tiling.queries, tiling.keys
        # The keys that a block of queries sees, on average.
        reach = max(keys - (queries - rows) / 2, columns) if pattern.causal else keys
        across = reach / columns
        if limit := pattern.window or (pattern.q_segments is not None and TYPICAL_SEGMENT):
            across = min(across, math.ceil((limit + rows - 1) / columns))
        matrices = tiling.examples * tiling.kv_heads
        tile = (rows * heads // kv_heads + ROW_COST) * columns + costs.step / matrices
        return math.ceil(queries / rows) * across * tile

    return min(map(tiling_of, costs.sides), key=cost)


def _even_size(length: int, limit: int) -> int:
    """The size, in whole vectors, that covers `length` in as few tiles as `limit` does."""
    size = math.ceil(length / math.ceil(length / limit))
    return min(length, size + -size % 16)


def _nearest_divisor(n: int, wanted: float) -> int:
    return min((d for d in range(1, n + 1) if n % d == 0), key=lambda d: abs(math.log(d / wanted)))


class Run(NamedTuple):
    """`size` consecutive indices. Those before `fresh` were served by the run before."""

    start: Any
    size: int
    fresh: Any = None

    def indices(self) -> Array:
        return self.start + jnp.arange(self.size, dtype=jnp.int32)


def sweep[T](
    step: Callable[[Run, T], T], start: Any, stop: Any, size: int, length: int, carry: T
) -> T:
    """Folds `step` over runs that cover `[start, stop)`.

    A run that would pass `length` is moved back, so that no array needs padding.
    """

    def advance(state: tuple[Array, T]) -> tuple[Array, T]:
        first, carry = state
        return first + size, step(Run(jnp.minimum(first, length - size), size, first), carry)

    first = varying_like(jnp.asarray(start, jnp.int32), carry)
    return lax.while_loop(lambda state: state[0] < stop, advance, (first, carry))[1]


def cut(x: Array, *runs: Run | None) -> Array:
    """A window of `x`. An axis is taken whole if it has no run, or if it is broadcast."""
    return lax.dynamic_slice(x, *_window(x, runs), allow_negative_indices=False)


def put(x: Array, value: Array, *runs: Run | None) -> Array:
    starts, _ = _window(x, runs)
    return lax.dynamic_update_slice(x, value.astype(x.dtype), starts, allow_negative_indices=False)


def add(x: Array, value: Array, *runs: Run | None) -> Array:
    return put(x, cut(x, *runs) + value, *runs)


def _window(x: Array, runs: tuple[Run | None, ...]) -> tuple[list[Array], list[int]]:
    padded = (*runs, *[None] * (x.ndim - len(runs)))
    parts = [
        Run(0, size) if run is None or run.size >= size else run
        for run, size in zip(padded, x.shape, strict=True)
    ]
    return [jnp.asarray(part.start, jnp.int32) for part in parts], [part.size for part in parts]


@dataclasses.dataclass(frozen=True)
class Group:
    """Some examples and heads, whose tiles are computed together as a batch of matrices.

    The query heads that share a key head are stacked along the rows of one matrix.
    """

    examples: Run
    kv_heads: Run
    heads: Run

    @property
    def size(self) -> int:
        return self.examples.size * self.kv_heads.size

    def of_queries(self, x: Array, rows: Run) -> Array:
        """`[batch, query, head, depth]` to `[matrix, row, depth]`."""
        x = cut(x, self.examples, rows, self.heads).swapaxes(1, 2)
        return x.reshape(self.size, -1, x.shape[3])

    def of_keys(self, x: Array, columns: Run) -> Array:
        x = cut(x, self.examples, columns, self.kv_heads).swapaxes(1, 2)
        return x.reshape(self.size, *x.shape[2:])

    def per_query(self, x: Array, rows: Run) -> Array:
        """`[batch, head, query]` to `[matrix, 1, row]`."""
        return cut(x, self.examples, self.heads, rows).reshape(self.size, 1, -1)

    def by_matrix(self, x: Array) -> Array:
        """`[#example, #head, query, column]` to `[#matrix, head, query, column]`."""
        stacked = self.heads.size // self.kv_heads.size
        leading = (1, stacked) if x.shape[:2] == (1, 1) else (self.examples.size, self.heads.size)
        return jnp.broadcast_to(x, leading + x.shape[2:]).reshape(-1, stacked, *x.shape[2:])

    def keys_first(self, x: Array) -> Array:
        """As `by_matrix`, to `[#matrix, column, head, query]`."""
        if x.shape[:2] != (1, 1):
            return self.by_matrix(x).transpose(0, 3, 1, 2)
        # XLA would fold a later transpose into the layout.
        return jnp.repeat(x[0].mT[:, :, None], self.heads.size // self.kv_heads.size, axis=2)

    def by_head(self, x: Array, length: int) -> Array:
        """`[matrix, row, depth]` to `[example, head, length, depth]`."""
        return x.reshape(self.examples.size, -1, length, x.shape[2])


@dataclasses.dataclass(frozen=True)
class Visibility:
    """Everything that hides a key from a query, or shifts its score."""

    ranges: KeyRanges
    segments: tuple[Array, ...]
    mask: Array | None
    bias: Array | None
    has_padding: bool

    @classmethod
    def of(
        cls, pattern: Pattern, mask: Array | None, bias: Array | None, queries: int, keys: int
    ) -> "Visibility":
        padding = has_padding(pattern, mask, bias, queries, keys)
        return cls(key_ranges(pattern, queries, keys), pattern.segments(), mask, bias, padding)

    def key_span(self, group: Group, rows: Run, keys: int) -> tuple[Array, Array]:
        """The keys that some of these queries may see."""
        start, stop = (cut(x, group.examples, rows) for x in self.ranges[:2])
        index = jnp.arange(keys)
        needed = (index >= start.min()) & (index < stop.max())
        return span(needed & self._unmasked(group, rows, None).any((0, 1, 2)))

    def query_span(self, group: Group, columns: Run) -> tuple[Array, Array]:
        """The queries that may see some of these keys."""
        start, stop = (cut(x, group.examples) for x in self.ranges[:2])
        needed = ((start < columns.start + columns.size) & (stop > columns.fresh)).any(0)
        return span(needed & self._unmasked(group, None, columns).any((0, 1, 3)))

    def addend(
        self, group: Group, rows: Run, columns: Run, dtype: Any
    ) -> Float[Array, "#example #head query column"]:
        """What to add to a tile's scores: −∞ where hidden, else the bias."""
        start, stop = (cut(x, group.examples, rows)[:, None, :, None] for x in self.ranges[:2])
        if rows.fresh is not None:
            stop = jnp.where(rows.indices()[:, None] >= rows.fresh, stop, 0)
        index = columns.indices()
        visible = (index >= jnp.maximum(start, columns.fresh)) & (index < stop)
        if self.segments:
            q_ids, k_ids = (
                cut(ids, group.examples, run)
                for ids, run in zip(self.segments, (rows, columns), strict=True)
            )
            visible &= q_ids[:, None, :, None] == k_ids[:, None, None, :]
        where = (group.examples, group.heads, rows, columns)
        if self.mask is not None:
            visible &= cut(self.mask, *where)
        bias = 0 if self.bias is None else cut(self.bias, *where)
        return jnp.where(visible, bias, -jnp.inf).astype(dtype)

    def _unmasked(
        self, group: Group, rows: Run | None, columns: Run | None
    ) -> Bool[Array, "#example #head #row #column"]:
        where = (group.examples, group.heads, rows, columns)
        # Joining the two could broadcast them to more than either holds.
        if self.mask is not None:
            return cut(self.mask, *where)
        if self.bias is not None:
            return cut(self.bias, *where) != -jnp.inf
        return jnp.ones((1, 1, 1, 1), bool)
