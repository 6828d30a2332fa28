"""The XLA lowering: loops over row tiles, each with one expert's kernel.

XLA needs static shapes, so there is one loop for each of a few tile sizes. A run is cut into tiles
of the largest size, and what is left goes to the smallest size that holds it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from ccvjax import context
from ccvjax.ops.derivatives import with_gradient
from ccvjax.ops.segmented import reference
from ccvjax.ops.sharding import varying_like
from ccvjax.tiling import gating
from ccvjax.tiling.runs import NO_GRADIENT, Runs, row_tiles

T = TypeVar("T")
Sizes = tuple[int, ...]

_slice = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
_update = functools.partial(lax.dynamic_update_slice_in_dim, axis=0, allow_negative_indices=False)


def matmul(x: Array, kernels: Array, runs: Runs) -> Array:
    sizes = _tile_sizes(x, kernels, runs)

    def forward(x: Array, kernels: Array, runs: Runs) -> tuple[Array, None]:
        def step(tile: _Tile, y: Array) -> Array:
            return tile.write(y, tile.window(x) @ tile.kernel(kernels))

        y = jnp.zeros((len(x), kernels.shape[2]), x.dtype)
        return _over_tiles(runs, sizes, step, varying_like(y, x)), None

    def backward(args: tuple[Any, ...], _: None, g: Array) -> tuple[Any, ...]:
        x, kernels, runs = args

        def step(tile: _Tile, totals: list[Array]) -> list[Array]:
            return _add_gradients(tile, totals, x, [kernels], [tile.window(g)])

        return *_over_tiles(runs, sizes, step, _zero_gradients(x, [kernels])), NO_GRADIENT

    return with_gradient(reference.matmul, forward, backward)(x, kernels, runs)


def swiglu(
    x: Array,
    gate_kernels: Array,
    up_kernels: Array,
    weights: Array,
    runs: Runs,
    clamp: float | None,
) -> Array:
    sizes = _tile_sizes(x, gate_kernels, runs)
    activate = functools.partial(gating.swiglu, clamp=clamp)

    def forward(*args: Any, keep: bool = True) -> tuple[Array, list[Array]]:
        x, *kernels, weights, runs = args

        def step(tile: _Tile, outputs: list[Array]) -> list[Array]:
            products = [tile.window(x) @ tile.kernel(kernel) for kernel in kernels]
            results = [activate(*products, tile.window(weights)), *products]
            return list(map(tile.write, outputs, results))

        zeros = varying_like(jnp.zeros((len(x), kernels[0].shape[2]), x.dtype), x)
        y, *products = _over_tiles(runs, sizes, step, [zeros] * (3 if keep else 1))
        return y, products

    def backward(args: tuple[Any, ...], products: list[Array], g: Array) -> tuple[Any, ...]:
        x, *kernels, weights, runs = args

        def step(tile: _Tile, totals: list[Array]) -> list[Array]:
            pull_back = jax.vjp(activate, *map(tile.window, (*products, weights)))[1]
            *to_products, to_weights = pull_back(tile.window(g))
            return [
                *_add_gradients(tile, totals[:-1], x, kernels, to_products),
                tile.write(totals[-1], to_weights),
            ]

        zeros = [*_zero_gradients(x, kernels), jnp.zeros_like(weights)]
        return *_over_tiles(runs, sizes, step, zeros), NO_GRADIENT

    return with_gradient(
        functools.partial(reference.swiglu, clamp=clamp),
        forward,
        backward,
        lambda *args: forward(*args, keep=False)[0],
    )(x, gate_kernels, up_kernels, weights, runs)


def _tile_sizes(x: Array, kernels: Array, runs: Runs) -> Sizes:
    """Evenly spaced sizes that balance the rows a tile wastes against its fixed cost."""
    rows = len(x)
    # Each size is one more loop to compile, which only a large product pays back.
    work = rows * math.prod(kernels.shape[1:])
    count = 12 if work >= 2**27 else 4 if work >= 2**23 else 2
    # In rows: copying the kernel on a CPU, and elsewhere launching an iteration.
    fixed_cost = 45 if context.platform() == "cpu" else 1000
    mean_run = rows / max(len(runs.end) - 1, 1)
    step = 4 * math.ceil(math.sqrt(2 * fixed_cost * mean_run / count) / 4)
    return tuple(sorted({min(step * (i + 1), rows) for i in range(count)} - {0}))


class _Tile(NamedTuple):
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

    def kernel(self, kernels: Array) -> Array:
        return _slice(kernels, self.expert, 1)[0]

    def add(self, kernels: Array, values: Array) -> Array:
        return _update(kernels, _slice(kernels, self.expert, 1) + values[None], self.expert)


def _over_tiles(runs: Runs, sizes: Sizes, step: Callable[[_Tile, T], T], carry: T) -> T:
    """Folds `step` over the tiles that have an expert. The first array of `carry` has all rows."""
    if not sizes:
        return carry
    rows = len(jax.tree.leaves(carry)[0])
    begin, end, expert, _ = row_tiles(runs, rows, sizes[-1])
    lengths = jnp.where(expert < 0, 0, end - begin)
    _, *columns = lax.sort((lengths, begin, end, expert))
    bounds = (lengths <= jnp.array([0, *sizes])[:, None]).sum(1)

    def visit(size: int, index: Array, carry: T) -> T:
        begin, end, expert = (_slice(column, index, 1)[0] for column in columns)
        return step(_Tile(size, jnp.minimum(begin, rows - size), begin, end, expert), carry)

    for i, size in enumerate(sizes):
        carry = lax.fori_loop(bounds[i], bounds[i + 1], functools.partial(visit, size), carry)
    return carry


def _zero_gradients(x: Array, kernels: Sequence[Array]) -> list[Array]:
    wide = jnp.promote_types(x.dtype, jnp.float32)
    return [jnp.zeros_like(x), *(jnp.zeros_like(kernel, wide) for kernel in kernels)]


def _add_gradients(
    tile: _Tile, totals: list[Array], x: Array, kernels: Sequence[Array], gs: Sequence[Array]
) -> list[Array]:
    """Adds a tile's part to the gradients of `x` and the kernels. `gs` has its products' own."""
    to_x, *to_kernels = totals
    dot = functools.partial(jnp.matmul, preferred_element_type=to_kernels[0].dtype)
    gs = [tile.own(g) for g in gs]
    parts = [dot(g, tile.kernel(kernel).T) for g, kernel in zip(gs, kernels, strict=True)]
    columns = tile.own(tile.window(x)).T
    return [
        tile.write(to_x, functools.reduce(jnp.add, parts)),
        *(tile.add(total, dot(columns, g)) for total, g in zip(to_kernels, gs, strict=True)),
    ]
