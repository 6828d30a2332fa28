"""A strided transposed convolution as matrix products that never meet the zeros between pixels.

One product gives the patch that each pixel adds to the result. Backward gathers the gradient's
patches from the same places, once for both gradients. Both take a tile of pixels at a time.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ccvjax.ops.products import summed_outer_products, wide_matmul
from ccvjax.ops.sharding import varying_like
from ccvjax.ops.windows import Window, pad_spatial

# The elements of the patches that are held at one time.
TILE = 2**20


def forward(x: Array, kernel: Array, window: Window) -> Array:
    matrix, patch = _as_matrix(kernel)
    numbers = lax.ScatterDimensionNumbers(*_dimensions(x))

    def add_tile(y: Array, tile: tuple[Array, Array]) -> tuple[Array, None]:
        pixels, corners = tile
        patches = wide_matmul(pixels, matrix).reshape(-1, *patch)
        return lax.scatter_add(y, corners, patches, numbers, mode="promise_in_bounds"), None

    axes = zip(x.shape[1:-1], window.strides, window.size, strict=True)
    zeros = _zeros(x, len(x), *((n - 1) * stride + size for n, stride, size in axes), patch[-1])
    y, _ = lax.scan(add_tile, zeros, _tiles(x, kernel, window))
    return pad_spatial(y, [(-a, -b) for a, b in window.padding]).astype(x.dtype)


def backward(x: Array, kernel: Array, g: Array, window: Window) -> tuple[Array, Array]:
    matrix, patch = _as_matrix(kernel)
    numbers = lax.GatherDimensionNumbers(*_dimensions(x))
    g = pad_spatial(g, window.padding)

    def of_tile(total: Array, tile: tuple[Array, Array]) -> tuple[Array, Array]:
        pixels, corners = tile
        # Always the first branch. It keeps XLA from fusing the flattening into the gather, which
        # would then work out an index for every element, at a quarter of the speed.
        patches = lax.cond(
            corners[0, 0] >= 0,
            lambda: lax.gather(g, corners, numbers, patch, mode="promise_in_bounds"),
            lambda: varying_like(jnp.zeros((len(pixels), *patch), g.dtype), g),
        ).reshape(len(pixels), -1)
        total += summed_outer_products(pixels, patches)
        return total, wide_matmul(patches, matrix.T).astype(x.dtype)

    to_kernel, to_x = lax.scan(of_tile, _zeros(x, *matrix.shape), _tiles(x, kernel, window))
    return (
        to_x.ravel()[: x.size].reshape(x.shape),
        jnp.moveaxis(to_kernel.reshape(len(matrix), *patch[1:]), 0, -2),
    )


def _as_matrix(kernel: Array) -> tuple[Float[Array, "inputs patch"], tuple[int, ...]]:
    """The kernel with one flat patch in each row, and the shape of a patch within the result."""
    patches = jnp.moveaxis(kernel, -2, 0)
    return patches.reshape(len(patches), -1), (1, *patches.shape[1:])


def _dimensions(x: Array) -> tuple[tuple[int, ...], ...]:
    """How a gather or scatter takes whole patches, from corners on all axes but the channels."""
    return tuple(range(1, x.ndim + 1)), (), tuple(range(x.ndim - 1))


def _tiles(
    x: Array, kernel: Array, window: Window
) -> tuple[Float[Array, "tiles pixels inputs"], Int[Array, "tiles pixels axes"]]:
    """The pixels, and the corners of their patches. Spare pixels are zeros."""
    *grid, inputs = x.shape
    pixels = math.prod(grid)
    # Each tile also passes over the whole kernel, which must not outweigh its products.
    count = -(-pixels // max(TILE * inputs // kernel.size, 2 * inputs))
    # Padding costs a copy, which a few more tiles can often avoid.
    count = next((n for n in range(count, 2 * count) if pixels % n == 0), count)

    def tiled(rows: Array) -> Array:
        rows = jnp.pad(rows.reshape(pixels, -1), [(0, -pixels % count), (0, 0)])
        return rows.reshape(count, -1, rows.shape[1])

    corners = jnp.stack(jnp.indices(grid, jnp.int32), axis=-1) * np.array(
        [1, *window.strides], np.int32
    )
    return tiled(x), tiled(corners)


def _zeros(like: Array, *shape: int) -> Array:
    return varying_like(jnp.zeros(shape, jnp.promote_types(like.dtype, jnp.float32)), like)
