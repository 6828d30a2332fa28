"""Any ungrouped convolution as matrix products, in the forms that XLA runs well on the CPU."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ccvjax.ops import processor
from ccvjax.ops.arrays import narrow, widen
from ccvjax.ops.convolution import bands, winograd_rows
from ccvjax.ops.convolution.common import Source, over_slices, plain, tuned
from ccvjax.ops.dispatch import Lowering, unless_cpu
from ccvjax.ops.phases import overlap_add, phases_of
from ccvjax.ops.products import (
    summed_outer_products,
    unfused,
    wide_matmul,
)
from ccvjax.ops.sharding import varying_like
from ccvjax.ops.windows import MANY_CHANNELS, Window, pad_spatial

# The elements of the patches that are held at one time.
SLICE = 2**20
# Below this many channels, the products of one pixel are too short to fill a vector.
FEW_CHANNELS = 8
# XLA's convolution reads the whole kernel for each row of outputs, which a short row cannot repay.
SHORT_ROW = 16
# With up to this many features, those reads cost less than gathering patches.
FEW_FEATURES = 64


def lowering(x: Array, kernel: Array, window: Window) -> Lowering:
    name = "matrix product" if math.prod(window.size) == 1 else "patches"
    cannot = None if kernel.shape[-2] == x.shape[-1] else "it is for one group"
    if not cannot and _rows_pay(x, kernel, window):
        name = "Winograd down the rows"
    run = tuned(forward, _backward, window)
    return Lowering("xla", name, run, cannot=cannot, slower=unless_cpu())


def cost(x: Array, kernel: Array, window: Window) -> float:
    """What `forward` costs, in multiplications of XLA's convolution."""
    return min(_plain_cost(x, kernel, window), winograd_rows.cost(x, kernel, window))


def _rows_pay(x: Array, kernel: Array, window: Window) -> bool:
    by_rows = winograd_rows.cost(x, kernel, window)
    return by_rows < math.inf and by_rows < _plain_cost(x, kernel, window)


def _plain_cost(x: Array, kernel: Array, window: Window) -> float:
    pixels = len(x) * math.prod(window.output_shape(x.shape[1:-1]))
    return pixels * kernel.size


def forward(source: Source, kernel: Array, window: Window) -> Array:
    x, (inputs, features) = source.read(), kernel.shape[-2:]
    if math.prod(window.size) == 1:
        return _apply(window.taps(x)[0], kernel)
    if _rows_pay(x, kernel, window):
        return winograd_rows.forward(x, kernel, window)
    if _gathers(x, kernel, window):
        return bands.forward(_by_patches, source, kernel, window)
    if _is_narrow(x, window):
        # A row of the window is one run of memory, so it can count as a longer row of one channel.
        x = _padded_rows(x, window)
        kernel = kernel.reshape(*window.size[:-1], -1, 1, features)
        strides = (*window.strides[:-1], window.strides[-1] * inputs)
        window = Window(kernel.shape[:-2], strides, ((0, 0),) * len(strides), window.dilation)
    return unfused(functools.partial(plain, window=window))(widen(x), widen(kernel))


def _gathers(x: Array, kernel: Array, window: Window) -> bool:
    """Whether one product of patches beats XLA's convolution, which is slow in 3-D and bfloat16."""
    short = window.output_shape(x.shape[1:-1])[-1] < SHORT_ROW and kernel.shape[-1] > FEW_FEATURES
    # Without AVX-512 a product has no instructions for bfloat16 either.
    in_bfloat16 = x.dtype == jnp.bfloat16 and processor.HAS_AVX512
    return not _is_narrow(x, window) and (short or x.ndim > 4 or in_bfloat16)


def _by_patches(source: Source, kernel: Array, window: Window) -> Array:
    def of_slice(x: Array) -> tuple[Array, None]:
        return narrow(_apply(_patches(x, window), kernel), x.dtype), None

    output = window.output_shape(source.x.shape[1:-1])
    return over_slices(of_slice, _examples_per_slice(kernel.shape, output), source)[0]


def _apply(patches: Array, kernel: Array) -> Array:
    """The product of the kernel with each patch or pixel."""
    matrix = lax.collapse(kernel, 0, -1)
    y = unfused(lambda a, b: wide_matmul(a.reshape(-1, len(b)), b))(patches, matrix)
    return y.reshape(*patches.shape[: kernel.ndim - 1], -1)


def _examples_per_slice(kernel: tuple[int, ...], output: tuple[int, ...]) -> int:
    # Each slice also passes over the whole kernel, so it needs enough pixels to pay for that.
    return max(SLICE // math.prod(kernel[:-1]), 4 * kernel[-1]) // math.prod(output)


def _is_narrow(x: Array, window: Window) -> bool:
    return x.shape[-1] < FEW_CHANNELS and window.dilation[-1] == 1


def _backward(source: Source, kernel: Array, g: Array, window: Window) -> tuple[Array, Array]:
    x = source.read()
    if math.prod(window.size) == 1:
        pixels, scatter = jax.vjp(lambda x: window.taps(x)[0], x)
        (to_x,) = scatter(narrow(_apply(g, kernel.mT), x.dtype))
        return to_x, summed_outer_products(pixels, g).reshape(kernel.shape)
    return bands.backward(_gradients, source, kernel, g, window)


def _gradients(source: Source, kernel: Array, g: Array, window: Window) -> tuple[Array, Array]:
    x = source.read()
    if x.shape[-1] >= MANY_CHANNELS and math.prod(g.shape[:-1]) <= g.shape[-1]:
        return _gradients_of_few_pixels(x, kernel, g, window)
    spreads = max(window.strides) > 1 and x.shape[-1] >= MANY_CHANNELS
    to_x = (_spread if spreads else _by_phase)(g, kernel, window, x.shape[1:-1])
    if max(window.strides) > 1 or 2 * g.shape[-1] > x.shape[-1]:
        return to_x, _kernel_gradient(source, g, window)
    # Without a stride the two sides can change places, so that the patches are of the narrower.
    mirrored = _kernel_gradient(Source(g), x, phases_of(window, x.shape[1:-1]).window)
    return to_x, jnp.flip(mirrored, range(len(window.size))).mT


def _gradients_of_few_pixels(
    x: Array, kernel: Array, g: Array, window: Window
) -> tuple[Array, Array]:
    """The kernel is larger than all the patches, so neither it nor its gradient is rearranged."""
    g, matrix = lax.collapse(g, 0, -1), lax.collapse(kernel, 0, -1)
    patches = unfused(lambda g, matrix: wide_matmul(g, matrix.T))(g, matrix)
    to_x = overlap_add(patches.reshape(len(x), -1, x.shape[-1]), window, x.shape[1:-1])
    to_kernel = summed_outer_products(unfused(window.patches)(x).reshape(len(g), -1), g)
    return to_x, to_kernel.reshape(kernel.shape)


def _kernel_gradient(source: Source, g: Array, window: Window) -> Array:
    shape = (*window.size, source.x.shape[-1], g.shape[-1])
    if window.strides == (1,) and g.dtype == jnp.float32 and not _is_narrow(source.x, window):
        # Along one axis XLA's own gradient reads its patches in order, and beats gathering them.
        convolve = functools.partial(plain, source.read(), window=window)
        return jax.linear_transpose(convolve, varying_like(jnp.zeros(shape, g.dtype), g))(g)[0]

    def of_slice(x: Array, g: Array) -> tuple[None, Array]:
        return None, summed_outer_products(g, _patches(x, window))

    _, total = over_slices(of_slice, _examples_per_slice(shape, g.shape[1:-1]), source, g)
    return total.T.reshape(shape)


def _spread(g: Array, kernel: Array, window: Window, spatial: tuple[int, ...]) -> Array:
    """The input's gradient, from one product that gives the patch that each output adds to it."""
    pointwise = jnp.expand_dims(lax.collapse(kernel, 0, -1).T, range(len(spatial)))

    def of_slice(g: Array) -> tuple[Array, None]:
        patches = _apply(g, pointwise).reshape(len(g), -1, kernel.shape[-2])
        return narrow(overlap_add(patches, window, spatial), g.dtype), None

    return over_slices(of_slice, _examples_per_slice(kernel.shape, g.shape[1:-1]), Source(g))[0]


def _by_phase(g: Array, kernel: Array, window: Window, spatial: tuple[int, ...]) -> Array:
    """The input's gradient, as an unstrided convolution whose features are a block's phases."""
    inputs, features = kernel.shape[-2:]
    rank = len(spatial)
    # Blocks that start where a window does are read by the fewest outputs.
    early = [before % s for (before, _), s in zip(window.padding, window.strides, strict=True)]
    padding = tuple(
        (before - n, after) for (before, after), n in zip(window.padding, early, strict=True)
    )
    phases = phases_of(window._replace(padding=padding), np.add(spatial, early).tolist())
    # Position -1, where a tap does not read a phase, finds the matrix of zeros.
    matrices = jnp.pad(kernel.reshape(-1, inputs, features), ((0, 1), (0, 0), (0, 0)))
    weights = matrices[phases.positions].reshape(*phases.window.size, -1, features).mT
    blocks = forward(Source(g), weights, phases.window)
    blocks = blocks.reshape(*blocks.shape[:-1], *window.strides, inputs)
    order = [axis + offset for axis in range(1, rank + 1) for offset in (0, rank)]
    return pad_spatial(phases.join(blocks.transpose(0, *order, -1)), [(-n, 0) for n in early])


def _padded_rows(x: Array, window: Window) -> Array:
    """The padded input as one channel, with its own folded into its last spatial axis."""
    *outer, last = window.padding
    padding = [*outer, [n * x.shape[-1] for n in last]]
    config = [(0, 0, 0), *((before, after, 0) for before, after in padding)]
    rows = lax.collapse(x, x.ndim - 2)
    return unfused(lambda rows: lax.pad(rows, x.dtype.type(0), config)[..., None])(rows)


def _patches(x: Array, window: Window) -> Array:
    """`window.patches(x)`. With few channels, a row of the window is read as one run of memory."""
    if not _is_narrow(x, window):
        return window.patches(x)
    rows, inputs = _padded_rows(x, window), x.shape[-1]
    grid = (len(x), *window.output_shape(x.shape[1:-1]))
    start, *places = jnp.indices((*grid, *window.size[:-1]), jnp.int32, sparse=True)
    outputs, taps = places[: len(window.size)], places[len(window.size) :]
    for n, output, tap, stride, step in zip(
        rows.shape[1:], outputs, taps, window.strides, window.dilation, strict=False
    ):
        start = start * n + output * stride + tap * step
    start = start * rows.shape[-2] + outputs[-1] * window.strides[-1] * inputs

    def runs(flat: Array, starts: Array) -> Array:
        numbers, length = lax.GatherDimensionNumbers((1,), (), (0,)), window.size[-1] * inputs
        return lax.gather(flat, starts, numbers, (length,), mode="promise_in_bounds")

    return unfused(runs)(rows.ravel(), start.reshape(-1, 1)).reshape(*grid, *window.size, inputs)
