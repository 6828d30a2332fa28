"""Winograd's minimal filtering down the rows alone, with XLA's convolution along each row.

A tile of `m` output rows is `Aᵀ[(G·kernel) ∗ (Bᵀ·rows)]`, from `m + taps − 1` input rows. That
saves half as much as a transform of both axes, but each step is one pass over whole rows, and the
convolutions are independent, so little data moves from one core to another.
"""

import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ccvjax.ops.arrays import narrow, widen
from ccvjax.ops.convolution.common import plain
from ccvjax.ops.processor import in_multiplications
from ccvjax.ops.products import unfused
from ccvjax.ops.windows import Window, take_rows

# Where the polynomials are evaluated, beside infinity, by the number of inputs in a tile. The five
# round less than 0, ±1 and ±2 do.
POINTS = {4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5), 8: (0, 1, -1, 0.5, -0.5, 2, -2)}
# In multiplications of a direct convolution: the cost of transforming an element of an image and
# of a kernel, and of starting the steps for one point.
IMAGE_COST, KERNEL_COST, POINT_COST = 55, 100, 5e6
# The elements of the input and output up to which their transforms stay in the cache.
CACHED = 2**22


@functools.cache
def matrices(tile: int, taps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A, G and Bᵀ. The first two evaluate polynomials at the points, and B interpolates."""
    inputs = tile + taps - 1

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS[inputs], terms, increasing=True), np.eye(terms)[-1]])

    inverse = np.linalg.inv(evaluation(inputs)).T
    return evaluation(tile), evaluation(taps), np.where(abs(inverse) < 1e-12, 0, inverse)


def cost(x: Array, kernel: Array, window: Window) -> float:
    """The cost with the best tile, which is infinite where the method does not apply."""
    return min(_costs(x, kernel, window).values(), default=math.inf)


def _costs(x: Array, kernel: Array, window: Window) -> dict[int, float]:
    if x.ndim != 4 or window.strides[0] > 1 or jax.export.is_symbolic_dim(x.size):
        return {}
    (taps, across, inputs, features), dilation = kernel.shape, window.dilation[0]
    height, width = window.output_shape(x.shape[1:3])
    if x.size + len(x) * height * width * features > CACHED:
        return {}
    per_pixel = across * inputs * features + in_multiplications(IMAGE_COST * (inputs + features))
    # Starting a row takes as long as two of its pixels.
    per_row = (width + 2) * per_pixel
    per_point = in_multiplications(POINT_COST + KERNEL_COST * across * inputs * features)
    tiles = {points - taps + 1: points for points in POINTS if points > taps > 1}
    return {
        tile: points * (len(x) * -(-height // (tile * dilation)) * dilation * per_row + per_point)
        for tile, points in tiles.items()
    }


def forward(x: Array, kernel: Array, window: Window) -> Array:
    costs = _costs(x, kernel, window)
    tile, dilation = min(costs, key=costs.__getitem__), window.dilation[0]
    height, _ = window.output_shape(x.shape[1:3])
    # With dilation, that many tiles lie interleaved.
    first = np.add.outer(np.arange(0, height, tile * dilation), np.arange(dilation)).ravel()
    rows = np.add.outer(np.arange(tile + len(kernel) - 1) * dilation, first) - window.padding[0][0]
    along = window._replace(size=(1, window.size[1]), padding=((0, 0), window.padding[1]))
    convolve = unfused(functools.partial(plain, window=along))
    to_rows, of_kernel, of_rows = matrices(tile, len(kernel))

    def product(of_kernel: np.ndarray, of_rows: np.ndarray) -> Array:
        weights = _mix(of_kernel, jnp.split(widen(kernel), len(kernel)))
        mixed = unfused(lambda x: _mix(of_rows, [_read_rows(x, at) for at in rows]))(x)
        return convolve(mixed.reshape(len(x), -1, *x.shape[2:]), weights)

    def joined(*products: Array) -> Array:
        factors = to_rows.astype(products[0].dtype)[..., None, None, None]
        tiles = (y.reshape(len(x), -1, 1, dilation, *y.shape[2:]) for y in products)
        y = functools.reduce(operator.add, map(operator.mul, factors, tiles))
        return narrow(y.reshape(len(x), -1, *y.shape[-2:])[:, :height], x.dtype)

    # Stored, or XLA would join the products again in each loop that reads the result.
    return unfused(joined)(*map(product, of_kernel, of_rows))


def _mix(factors: np.ndarray, arrays: list[Array]) -> Array:
    terms = (c * array for c, array in zip(factors.tolist(), arrays, strict=True) if c)
    return functools.reduce(operator.add, terms)


def _read_rows(x: Array, at: np.ndarray) -> Array:
    """The rows `at` of each example, as the rows of a matrix. Those outside the image are zero."""
    batch, height = x.shape[:2]
    index = np.add.outer(np.arange(batch) * height, at)
    taken = take_rows(widen(x).reshape(batch * height, -1), jnp.asarray(index, jnp.int32))
    inside = np.tile((at >= 0) & (at < height), batch)[:, None]
    return taken if inside.all() else jnp.where(inside, taken, 0)
