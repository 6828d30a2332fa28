"""Any ungrouped convolution as matrix products, in the forms that XLA runs well on the CPU."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ccvjax.ops.arrays import widen
from ccvjax.ops.convolution import bands
from ccvjax.ops.convolution.common import Source, over_slices, plain, tuned
from ccvjax.ops.dispatch import Lowering, unless_cpu
from ccvjax.ops.phases import overlap_add, phases_of
from ccvjax.ops.products import on_all_cores, summed_outer_products, unfused, wide_matmul
from ccvjax.ops.sharding import varying_like
from ccvjax.ops.windows import MANY_CHANNELS, Window, pad_spatial, unit_window

# The elements of the patches that are held at one time.
SLICE = 2**20
# Below this many channels, the products of one pixel are too short to fill a vector.
FEW_CHANNELS = 8
# XLA's convolution reads the whole kernel for each row of outputs, which a short row cannot repay.
SHORT_ROW = 16


def lowering(x: Array, kernel: Array, window: Window) -> Lowering:
    name = "matrix product" if math.prod(window.size) == 1 else "patches"
    cannot = None if kernel.shape[-2] == x.shape[-1] else "it is for one group"
    run = tuned(_forward, _backward, window)
    return Lowering("xla", name, run, cannot=cannot, slower=unless_cpu())


def _forward(source: Source, kernel: Array, window: Window) -> Array:
    x, (inputs, features) = source.read(), kernel.shape[-2:]
    if math.prod(window.size) == 1:
        return _apply(window.taps(x)[0], kernel)
    if _gathers(x, window):
        return bands.forward(_by_patches, source, kernel, window)
    if _is_narrow(x, window):
        # A row of the window is one run of memory, so it can count as a longer row of one channel.
        x = pad_spatial(x, window.padding)
        x = x.reshape(*x.shape[:-2], -1, 1)
        kernel = kernel.reshape(*window.size[:-1], -1, 1, features)
        strides = (*window.strides[:-1], window.strides[-1] * inputs)
        window = Window(kernel.shape[:-2], strides, ((0, 0),) * len(strides), window.dilation)
    # XLA divides a 1-D convolution among the cores by itself.
    call = unfused if x.ndim == 3 else on_all_cores
    return call(functools.partial(plain, window=window))(widen(x), widen(kernel))


def _gathers(x: Array, window: Window) -> bool:
    """Whether one product of patches beats XLA's convolution, which is slow in 3-D and bfloat16."""
    short = window.output_shape(x.shape[1:-1])[-1] < SHORT_ROW
    return not _is_narrow(x, window) and (short or x.ndim > 4 or x.dtype == jnp.bfloat16)


def _by_patches(source: Source, kernel: Array, window: Window) -> Array:
    def of_slice(x: Array) -> tuple[Array, None]:
        return _apply(window.patches(x), kernel).astype(x.dtype), None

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
        (to_x,) = scatter(_apply(g, kernel.mT).astype(x.dtype))
        return to_x, summed_outer_products(pixels, g).reshape(kernel.shape)
    return bands.backward(_gradients, source, kernel, g, window)


def _gradients(source: Source, kernel: Array, g: Array, window: Window) -> tuple[Array, Array]:
    x = source.read()
    spreads = max(window.strides) > 1 and x.shape[-1] >= MANY_CHANNELS
    to_x = (_spread if spreads else _by_phase)(g, kernel, window, x.shape[1:-1])
    if max(window.strides) > 1 or 2 * g.shape[-1] > x.shape[-1]:
        return to_x, _kernel_gradient(source, g, window)
    # Without a stride the two sides can change places, so that the patches are of the narrower.
    mirrored = _kernel_gradient(Source(g), x, phases_of(window, x.shape[1:-1]).window)
    return to_x, jnp.flip(mirrored, range(len(window.size))).mT


def _kernel_gradient(source: Source, g: Array, window: Window) -> Array:
    shape = (*window.size, source.x.shape[-1], g.shape[-1])
    if _is_narrow(source.x, window):
        return _narrow_kernel_gradient(source.read(), g, window).reshape(shape)
    if window.strides == (1,) and g.dtype == jnp.float32:
        # Along one axis XLA's own gradient reads its patches in order, and beats gathering them.
        convolve = functools.partial(plain, source.read(), window=window)
        return jax.linear_transpose(convolve, varying_like(jnp.zeros(shape, g.dtype), g))(g)[0]

    def of_slice(x: Array, g: Array) -> tuple[None, Array]:
        return None, summed_outer_products(g, window.patches(x))

    _, total = over_slices(of_slice, _examples_per_slice(shape, g.shape[1:-1]), source, g)
    return total.T.reshape(shape)


def _spread(g: Array, kernel: Array, window: Window, spatial: tuple[int, ...]) -> Array:
    """The input's gradient, from one product that gives the patch that each output adds to it."""
    pointwise = jnp.expand_dims(lax.collapse(kernel, 0, -1).T, range(len(spatial)))

    def of_slice(g: Array) -> tuple[Array, None]:
        patches = _apply(g, pointwise).reshape(len(g), -1, kernel.shape[-2])
        return overlap_add(patches, window, spatial).astype(g.dtype), None

    return over_slices(of_slice, _examples_per_slice(kernel.shape, g.shape[1:-1]), Source(g))[0]


def _by_phase(g: Array, kernel: Array, window: Window, spatial: tuple[int, ...]) -> Array:
    """The input's gradient, as an unstrided convolution whose features are a block's phases."""
    inputs, features = kernel.shape[-2:]
    rank = len(spatial)
    phases = phases_of(window, spatial)
    # Position -1, where a tap does not read a phase, finds the matrix of zeros.
    matrices = jnp.pad(kernel.reshape(-1, inputs, features), ((0, 1), (0, 0), (0, 0)))
    weights = matrices[phases.positions].reshape(*phases.window.size, -1, features).mT
    blocks = _forward(Source(g), weights, phases.window)
    blocks = blocks.reshape(*blocks.shape[:-1], *window.strides, inputs)
    order = [axis + offset for axis in range(1, rank + 1) for offset in (0, rank)]
    return phases.join(blocks.transpose(0, *order, -1))


def _narrow_kernel_gradient(x: Array, g: Array, window: Window) -> Array:
    """Gathers patches along all axes but the last, and slides `g` over them along that one."""
    columns = window._replace(size=(*window.size[:-1], 1), strides=(*window.strides[:-1], 1))
    depth = math.prod(columns.size) * x.shape[-1]

    def slide(patches: Array, g: Array) -> Array:
        g = g.reshape(-1, g.shape[-2], 1, g.shape[-1])
        over = unit_window(2)._replace(size=g.shape[:2], dilation=(1, window.strides[-1] * depth))
        return plain(widen(patches).reshape(1, len(g), -1, 1), widen(g), over)

    sums = unfused(slide)(columns.patches(x), g)
    sums = sums[0, 0, : window.size[-1] * depth]
    return sums.reshape(window.size[-1], -1, x.shape[-1], g.shape[-1]).swapaxes(0, 1)
