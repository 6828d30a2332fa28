"""The forms of a convolution that suit a GPU. All are plain JAX, with JAX's own gradients."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ccvjax.ops.arrays import as_rows
from ccvjax.ops.convolution.common import plain
from ccvjax.ops.dispatch import Lowering, unless_gpu
from ccvjax.ops.windows import Window, pad_spatial

# With fewer input channels, cuDNN leaves most of the tensor cores' work on zeros.
FEW_CHANNELS = 8
# A block of pixels is padded to a multiple of this many channels, and gives this many columns.
BLOCK_STEP, BLOCK_COLUMNS = 16, 2
# With fewer outputs, the copy in blocks is not worth its launch.
MANY_OUTPUTS = 2**22


def lowerings(x: Array, kernel: Array, window: Window) -> list[Lowering]:
    if unless_gpu():
        return []

    # Jitted, so that `memory_compression` finds one step from image to image.
    @jax.jit
    def product(x: Array, kernel: Array, *source: object) -> Array:
        pixels = read_pixels(x, window)
        y = as_rows(pixels) @ lax.collapse(kernel, 0, -1)
        return y.reshape(*pixels.shape[:-1], -1)

    def convolution(x: Array, kernel: Array, *source: object) -> Array:
        return plain(x, _in_its_own_layout(kernel), window)

    def in_blocks(x: Array, kernel: Array, *source: object) -> Array:
        return _in_blocks(x, _in_its_own_layout(kernel), window)

    is_stem = len(window.size) == 2 and max(window.dilation) == 1 and kernel.shape[2] == x.shape[3]
    outputs = math.prod(window.output_shape(x.shape[1:-1])) * kernel.shape[-1] * x.shape[0]
    pays = x.shape[-1] < FEW_CHANNELS and x.dtype.itemsize == 2 and min(window.strides) > 1
    pays = pays and isinstance(outputs, int) and outputs >= MANY_OUTPUTS
    return [
        Lowering(
            "xla",
            "matrix product",
            product,
            cannot=None if is_pointwise(x, kernel, window) else "it is for a window of one pixel",
        ),
        Lowering(
            "xla",
            "blocks of pixels",
            in_blocks,
            cannot=None if is_stem else "it is for two axes, without groups or dilation",
            slower=None if pays else "it is for a large, strided, narrow input",
        ),
        Lowering("xla", "cuDNN", convolution),
    ]


def is_pointwise(x: Array, kernel: Array, window: Window) -> bool:
    """Whether the convolution is `read_pixels(x) @ kernel`."""
    is_padded = any(map(any, window.padding))
    return max(window.size) == 1 and not is_padded and kernel.shape[-2] == x.shape[-1]


def read_pixels(x: Array, window: Window) -> Array:
    return lax.slice(x, (0,) * x.ndim, x.shape, (1, *window.strides, 1))


@jax.custom_jvp
def _in_its_own_layout(kernel: Array) -> Array:
    """XLA would run the optimizer in the layout of cuDNN's gradient, and copy all its state."""
    return kernel


_in_its_own_layout.defjvps(
    lambda tangent, *_: lax.optimization_barrier(tangent.ravel()).reshape(tangent.shape)
)


def _in_blocks(
    x: Float[Array, "batch height width inputs"], kernel: Array, window: Window
) -> Float[Array, "batch rows columns features"]:
    """A convolution of stride 1 over blocks of pixels, each of which gives a few columns."""
    (rows, columns), features = window.output_shape(x.shape[1:3]), kernel.shape[-1]
    together = math.gcd(columns, BLOCK_COLUMNS)
    block, step = (window.strides[0], window.strides[1] * together), window.strides[1]
    shifts = [(n * step, (together - 1 - n) * step) for n in range(together)]
    kernel = jnp.concatenate([jnp.pad(kernel, [(0, 0), at, (0, 0), (0, 0)]) for at in shifts], -1)
    taps = [-(-n // size) for n, size in zip(kernel.shape, block, strict=False)]
    counts = rows + taps[0] - 1, columns // together + taps[1] - 1

    def cut(x: Array, before: tuple[int, ...], counts: tuple[int, ...]) -> Array:
        axes = zip(before, counts, block, x.shape[1:3], strict=True)
        x = pad_spatial(x, [(low, count * size - low - n) for low, count, size, n in axes])
        x = x.reshape(len(x), counts[0], block[0], counts[1], -1).swapaxes(2, 3)
        x = lax.collapse(x, 3)
        return jnp.pad(x, [(0, 0)] * 3 + [(0, -x.shape[-1] % BLOCK_STEP)])

    blocks = cut(x, tuple(low for low, _ in window.padding), counts)
    kernel = jnp.moveaxis(cut(jnp.moveaxis(kernel, -1, 0), (0, 0), tuple(taps)), 0, -1)
    y = plain(blocks, kernel, Window(tuple(taps), (1, 1), ((0, 0),) * 2, (1, 1)))
    return y.reshape(len(x), rows, columns, features)
