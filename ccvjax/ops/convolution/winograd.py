"""3×3 convolution by Winograd's minimal filtering, F(4×4, 3×3) or F(2×2, 3×3).

Along one axis, a tile of `m` outputs is `Aᵀ[(G·kernel) ⊙ (Bᵀ·inputs)]`, from `m + 2` inputs.
Over both axes and all channels that is `(m + 2)²` matrix products, with a quarter of the direct
multiplications at `m = 4`. The backward pass transforms the cotangent once for both gradients.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ccvjax.ops.arrays import narrow, widen
from ccvjax.ops.convolution import bands, direct
from ccvjax.ops.convolution.common import Source, over_slices, tuned
from ccvjax.ops.convolution.winograd_rows import matrices
from ccvjax.ops.dispatch import Lowering, unless_cpu
from ccvjax.ops.processor import in_multiplications
from ccvjax.ops.products import unfused
from ccvjax.ops.windows import Pairs, Window, pad_spatial, take_rows

TILES = (2, 4)
# The transformed elements that are held at one time, on the wider side of the product.
SLICE = 3 * 2**18
# With fewer columns than this, XLA may not divide a product among threads.
ONE_TASK = 256
# In multiplications of a direct convolution: the cost of one here, where the products are smaller,
# and of transforming an element of an image and of a kernel.
PRODUCT_COST, IMAGE_COST, KERNEL_COST = 1.25, 35, 80
# The forward pass has faster rivals, beside which the transforms' traffic between cores counts.
FORWARD_IMAGE_COST = 92
# A transformed kernel of more elements goes through main memory.
CACHED_KERNEL = 2**21


def lowering(x: Array, kernel: Array, window: Window) -> Lowering:
    run = tuned(*_PASSES, window)
    dense = kernel.shape[:-1] == (3, 3, x.shape[-1])
    if not dense or {*window.strides, *window.dilation} != {1} or np.max(window.padding) > 2:
        return Lowering("xla", "Winograd", run, cannot="it is for plain 3×3 convolutions")
    tile = _best_tile(x, kernel)
    pays = _cost(x, kernel, tile) < 9 * x.size * kernel.shape[-1]
    slower = unless_cpu() or (None if pays else "its transforms would cost more than they save")
    name = f"Winograd F({tile}×{tile}, 3×3)"
    if direct.cost(x, kernel, window) < _cost(x, kernel, tile, FORWARD_IMAGE_COST):
        name, run = f"{name} in backward", tuned(direct.forward, _PASSES[1], window)
    return Lowering("xla", name, run, slower=slower)


def _cost(x: Array, kernel: Array, tile: int, image_cost: float = IMAGE_COST) -> float:
    inputs, features = kernel.shape[-2:]
    per_tile = PRODUCT_COST * inputs * features + in_multiplications(
        image_cost * (inputs + features)
    )
    weights = (tile + 2) ** 2 * inputs * features
    per_weight = in_multiplications(KERNEL_COST) * (1 if weights <= CACHED_KERNEL else 4)
    return (tile + 2) ** 2 * len(x) * _tiles(x, tile) * per_tile + weights * per_weight


def _best_tile(x: Array, kernel: Array) -> int:
    return min(TILES, key=lambda tile: _cost(x, kernel, tile))


def _tiles(x: Array, tile: int) -> int:
    return math.prod(-(-n // tile) for n in x.shape[1:3])


def _examples_per_slice(x: Array, kernel: Array, tile: int) -> int:
    inputs, features = sorted(kernel.shape[-2:])
    # Each slice reads the whole transformed kernel, so it needs enough tiles to pay for that.
    return max(SLICE // ((tile + 2) ** 2 * features), 2 * inputs) // _tiles(x, tile)


def _forward(source: Source, kernel: Array, window: Window) -> Array:
    tile = _best_tile(source.x, kernel)
    weights = _transform_kernel(kernel, tile)
    output = window.output_shape(source.x.shape[1:3])

    def of_slice(x: Array) -> tuple[Array, None]:
        products = _multiply(_transform_input(x, window.padding, tile), weights)
        return narrow(_transform_output(products, output, tile), x.dtype), None

    return over_slices(of_slice, _examples_per_slice(source.x, kernel, tile), source)[0]


def _backward(source: Source, kernel: Array, g: Array, window: Window) -> tuple[Array, Array]:
    tile = _best_tile(source.x, kernel)
    weights = _transform_kernel(kernel[::-1, ::-1].mT, tile)
    padding = tuple((2 - before, 2 - after) for before, after in window.padding)

    def of_slice(x: Array, g: Array) -> tuple[Array, Array]:
        g = _transform_input(g, padding, tile)
        to_x = _transform_output(_multiply(g, weights), x.shape[1:3], tile)
        return narrow(to_x, x.dtype), _multiply(_transform_blocks(x, tile), g)

    to_x, to_weights = over_slices(of_slice, _examples_per_slice(source.x, kernel, tile), source, g)
    flipped = _on_both_axes(matrices(tile, 3)[1][:, ::-1])
    return to_x, _product(flipped.T, to_weights).reshape(kernel.shape)


_PASSES = functools.partial(bands.forward, _forward), functools.partial(bands.backward, _backward)


def _multiply(a: Float[Array, "points m k"], b: Float[Array, "points k n"]) -> Array:
    return unfused(jnp.matmul)(a, b) if b.shape[-1] < ONE_TASK else a @ b


def _transform_kernel(kernel: Array, tile: int) -> Float[Array, "points inputs features"]:
    matrix = _on_both_axes(matrices(tile, 3)[1])
    return _product(matrix, widen(kernel).reshape(9, *kernel.shape[2:]))


def _transform_input(x: Array, padding: Pairs, tile: int) -> Float[Array, "points tiles channels"]:
    """Bᵀ·d·B of each overlapping tile `d`. The points are ordered by column, then row."""
    batch, height, width, channels = x.shape
    counts = (
        -(-(n + sum(pad) - 2) // tile) for n, pad in zip((height, width), padding, strict=True)
    )
    down, across, example, row, column = jnp.indices(
        (tile + 2, tile + 2, batch, *counts), jnp.int32
    )
    row, column = row * tile + down - padding[0][0], column * tile + across - padding[1][0]
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    pixels = take_rows(widen(x).reshape(-1, channels), (example * height + row) * width + column)
    tiles = jnp.where(inside.reshape(-1, 1), pixels, 0).reshape((tile + 2) ** 2, -1, channels)
    return _product(_on_both_axes(matrices(tile, 3)[2]), tiles)


def _transform_output(products: Array, spatial: tuple[int, ...], tile: int) -> Array:
    """Aᵀ·p·A of each tile of products, put together as images."""
    rows, columns = (-(-n // tile) for n in spatial)
    channels = products.shape[-1]
    y = _product(_on_both_axes(matrices(tile, 3)[0]).T, products)
    y = y.reshape(tile, tile, -1, rows, columns, channels).transpose(2, 3, 0, 4, 1, 5)
    return y.reshape(-1, rows * tile, columns * tile, channels)[:, : spatial[0], : spatial[1]]


def _transform_blocks(x: Array, tile: int) -> Float[Array, "points channels tiles"]:
    """A·x·Aᵀ of each tile of outputs: the adjoint of `_transform_output`."""
    matrix = matrices(tile, 3)[0]
    x = pad_spatial(widen(x), [(0, -n % tile) for n in x.shape[1:3]])
    _, _, width, channels = x.shape
    blocks = x.reshape(-1, tile, width // tile, tile, channels).transpose(1, 3, 0, 2, 4)
    # Only a transpose of just the last two axes is vectorised, so it is a step of its own.
    return unfused(lambda b: _product(_on_both_axes(matrix), b.mT))(
        blocks.reshape(tile**2, -1, channels)
    )


def _on_both_axes(matrix: np.ndarray) -> np.ndarray:
    """From a tile ordered by row, then column, to points ordered by column, then row."""
    return np.einsum("ia,jb->jiab", matrix, matrix).reshape(len(matrix) ** 2, -1)


def _product(matrix: np.ndarray, x: Array) -> Array:
    """`matrix` applied to the first axis of `x`."""
    y = unfused(lambda x: matrix.astype(x.dtype) @ x.reshape(len(x), -1))(x)
    return y.reshape(-1, *x.shape[1:])
