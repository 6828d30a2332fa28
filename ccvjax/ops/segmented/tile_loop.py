"""Loops over row tiles, each with one expert's kernel.

XLA needs static shapes, so there is one loop for each of a few tile sizes. A run is cut into tiles
of the largest size, and what is left goes to the smallest size that holds it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from ccvjax import context
from ccvjax.ops.products import wide_matmul
from ccvjax.ops.sharding import varying_like
from ccvjax.tiling.runs import Runs, row_tiles


class Tile(NamedTuple):
    """A window of `size` rows from `start`, in which the rows `begin` to `end` are its own."""

    size: int
    start: Int[Array, ""]
    begin: Int[Array, ""]
    end: Int[Array, ""]
    expert: Int[Array, ""]

    def window(self, x: Array) -> Array:
        return _slice(x, self.start, self.size)

    def own(self, window: Array, others: Any = 0) -> Array:
        rows = self.start + lax.broadcasted_iota(self.start.dtype, (self.size, 1), 0)
        return jnp.where((rows >= self.begin) & (rows < self.end), window, others)

    def write(self, y: Array, values: Array) -> Array:
        return _update(y, self.own(values.astype(y.dtype), self.window(y)), self.start)

    def times(self, x: Array, kernels: Array) -> Array:
        return wide_matmul(x.astype(kernels.dtype), _slice(kernels, self.expert, 1)[0])

    def pull_back(
        self, x: Array, kernels: Sequence[Array], gs: Sequence[Array], totals: Sequence[Array]
    ) -> tuple[Array, list[Array]]:
        """The gradient of the window `x`, and `totals` plus the gradients of the kernels.

        `gs[i]` is the gradient of `times(x, kernels[i])`.
        """
        dtype = kernels[0].dtype
        # Both sides, since zero times a NaN in another run's row would be NaN.
        x, *gs = (self.own(rows.astype(dtype)) for rows in (x, *gs))
        parts, sums = [], []
        for kernel, g, total in zip(kernels, gs, totals, strict=True):
            parts.append(wide_matmul(g, _slice(kernel, self.expert, 1)[0].T))
            sums.append(
                _update(total, _slice(total, self.expert, 1) + wide_matmul(x.T, g), self.expert)
            )
        return functools.reduce(jnp.add, parts), sums


class TileLoop(NamedTuple):
    rows: int
    sizes: tuple[int, ...]

    @classmethod
    def fitting(cls, rows: int, kernels: Array, runs: Runs, most: int) -> "TileLoop":
        """Up to `most` evenly spaced sizes, which balance wasted rows against cost per tile."""
        mean_run = rows / max(len(runs.end) - 1, 1)
        # Each size is one more loop to compile, which only a large product pays back.
        work = rows * math.prod(kernels.shape[1:])
        if work < 2**23:
            count, step = 2, math.ceil(mean_run)
        else:
            count = most if work >= 2**27 else 4
            # In rows: copying the kernel on a CPU, and elsewhere launching an iteration.
            fixed_cost = 45 if context.platform() == "cpu" else 1000
            step = 4 * math.ceil(math.sqrt(2 * fixed_cost * mean_run / count) / 4)
        return cls(rows, tuple(sorted({min(step * (i + 1), rows) for i in range(count)} - {0})))

    def fold[T](self, runs: Runs, step: Callable[[Tile, T], T], carry: T) -> T:
        """Applies `step` for each tile that has an expert."""
        if not self.sizes:
            return carry
        begin, end, expert, _ = row_tiles(runs, self.rows, self.sizes[-1])
        lengths = jnp.where(expert < 0, 0, end - begin)
        _, *columns = lax.sort((lengths, begin, end, expert))
        bounds = (lengths <= jnp.array([0, *self.sizes])[:, None]).sum(1)

        def visit(size: int, index: Array, carry: T) -> T:
            begin, end, expert = (_slice(column, index, 1)[0] for column in columns)
            return step(Tile(size, jnp.minimum(begin, self.rows - size), begin, end, expert), carry)

        carry = varying_like(carry, runs)
        for i, size in enumerate(self.sizes):
            carry = lax.fori_loop(bounds[i], bounds[i + 1], functools.partial(visit, size), carry)
        return carry


def wide_zeros(like: Array, shape: Sequence[int] | None = None) -> Array:
    """A loop's first carry. The CPU back end would convert a bfloat16 one whole at each step."""
    return jnp.zeros(like.shape if shape is None else shape, wide(like))


def wide(x: Array) -> Any:
    return jnp.promote_types(x.dtype, jnp.float32)


def _slice(x: Array, start: Array, size: int) -> Array:
    return lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False)


def _update(x: Array, values: Array, start: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(x, values, start, 0, allow_negative_indices=False)
