"""The XLA lowerings, written as one step for each row tile.

They are jitted so that eager calls, and layers of one shape, trace their loops once.
"""

import functools
from typing import Any

import jax
from jaxtyping import Array, Float, Int

from ccvjax.ops.derivatives import with_gradient
from ccvjax.ops.segmented import reference
from ccvjax.ops.segmented.tile_loop import Tile, TileLoop, wide, wide_zeros
from ccvjax.tiling import gating
from ccvjax.tiling.runs import NO_GRADIENT, Runs

Args = tuple[Any, ...]


@jax.jit
def matmul(x: Array, kernels: Array, runs: Runs) -> Array:
    loop = TileLoop.fitting(len(x), kernels, runs, most=12)

    def forward(x: Array, kernels: Array, runs: Runs) -> tuple[Array, None]:
        def step(tile: Tile, y: Array) -> Array:
            return tile.write(y, tile.times(tile.window(x), kernels))

        y = loop.fold(runs, step, runs.blank(len(x), kernels.shape[2], wide(x)))
        return y.astype(x.dtype), None

    def backward(args: Args, _: None, g: Array) -> Args:
        x, kernels, runs = args

        def step(tile: Tile, totals: list[Array]) -> list[Array]:
            to_x, sums = tile.pull_back(tile.window(x), [kernels], [tile.window(g)], totals[1:])
            return [tile.write(totals[0], to_x), *sums]

        return *loop.fold(runs, step, [wide_zeros(x), wide_zeros(kernels)]), NO_GRADIENT

    return with_gradient(reference.matmul, forward, backward)(x, kernels, runs)


@functools.partial(jax.jit, static_argnames="clamp")
def swiglu(
    x: Array,
    gate_kernels: Array,
    up_kernels: Array,
    weights: Array,
    runs: Runs,
    clamp: float | None,
    down_kernels: Float[Array, "experts features width"] | None = None,
    tokens: Int[Array, "rows 1"] | None = None,
) -> Array:
    """Given `down_kernels` and `tokens` it runs whole experts, as `reference.swiglu` describes.

    A tile then gathers its rows and adds its results to their tokens, so that no array with a row
    for each choice exists but the two products that the backward pass needs.
    """
    # Its loops take two to three times as long to compile as those of `matmul`.
    loop = TileLoop.fitting(len(weights), gate_kernels, runs, most=6)
    hidden_shape = len(weights), gate_kernels.shape[2]
    activate = functools.partial(gating.swiglu, clamp=clamp)

    def forward(*args: Any, keep: bool = True) -> tuple[Array, list[Array]]:
        x, *kernels, weights, runs, down, tokens = args

        def step(tile: Tile, carry: list[Array]) -> list[Array]:
            y, *kept = carry
            rows = _read(tile, x, tokens)
            gate, up = (tile.times(rows, kernel) for kernel in kernels)
            result = activate(gate, up, tile.window(weights))
            if down is not None:
                result = tile.times(result, down)
            return [_put(tile, y, result, tokens), *map(tile.write, kept, (gate, up))]

        y = runs.blank(*hidden_shape, wide(x)) if down is None else wide_zeros(x)
        y, *products = loop.fold(runs, step, [y, *[wide_zeros(x, hidden_shape)] * (2 * keep)])
        return y.astype(x.dtype), [product.astype(x.dtype) for product in products]

    def backward(args: Args, products: list[Array], g: Array) -> Args:
        x, *kernels, weights, runs, down, tokens = args

        def step(tile: Tile, totals: list[Any]) -> list[Any]:
            to_x, *to_kernels, to_weights, to_down = totals
            hidden, pull_back = jax.vjp(activate, *map(tile.window, (*products, weights)))
            to_hidden = _read(tile, g, tokens)
            if down is not None:
                to_hidden, (to_down,) = tile.pull_back(hidden, [down], [to_hidden], [to_down])
            *to_products, to_own_weights = pull_back(to_hidden.astype(hidden.dtype))
            rows = _read(tile, x, tokens)
            to_rows, to_kernels = tile.pull_back(rows, kernels, to_products, to_kernels)
            to_weights = tile.write(to_weights, to_own_weights)
            return [_put(tile, to_x, to_rows, tokens), *to_kernels, to_weights, to_down]

        zeros = jax.tree.map(wide_zeros, [x, *kernels, weights, down])
        *gradients, to_down = loop.fold(runs, step, zeros)
        return *gradients, NO_GRADIENT, to_down, None

    return with_gradient(
        lambda *args: reference.swiglu(*args[:5], clamp, *args[5:]),
        forward,
        backward,
        lambda *args: forward(*args, keep=False)[0],
    )(x, gate_kernels, up_kernels, weights, runs, down_kernels, tokens)


def _read(tile: Tile, x: Array, tokens: Array | None) -> Array:
    if tokens is None:
        return tile.window(x)
    return x.at[tile.window(tokens)[:, 0]].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )


def _put(tile: Tile, y: Array, values: Array, tokens: Array | None) -> Array:
    if tokens is None:
        return tile.write(y, values)
    places = tile.own(tile.window(tokens), len(y))[:, 0]
    return y.at[places].add(values, mode="drop", wrap_negative_indices=False)
