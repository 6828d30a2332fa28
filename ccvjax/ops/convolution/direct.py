"""Any convolution as matrix products, in the forms that XLA's CPU back end runs well."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ccvjax.ops.convolution.common import kernel_by_phase, over_slices, plain, tuned
from ccvjax.ops.dispatch import Lowering, unless_cpu
from ccvjax.ops.phases import phases_of
from ccvjax.ops.windows import Window, pad_spatial

# The elements of the patches that are held at one time.
SLICE = 2**20
# Below this many channels, the products of one pixel are too short to fill a vector.
FEW_CHANNELS = 8


def lowering(x: Array, kernel: Array, window: Window) -> Lowering:
    name = "matrix product" if math.prod(window.size) == 1 else "patches"
    cannot = None if x.size and kernel.size else "the input is empty"
    run = tuned(_forward, _backward, window)
    return Lowering("xla", name, run, cannot=cannot, slower=unless_cpu())


def _forward(x: Array, kernel: Array, window: Window) -> Array:
    inputs, features = kernel.shape[-2:]
    if inputs != x.shape[-1]:
        return plain(x, kernel, window)
    if math.prod(window.size) == 1:
        (pixels,) = window.taps(pad_spatial(x, window.padding))
        y = pixels.reshape(-1, inputs) @ kernel.reshape(inputs, features)
        return y.reshape(*pixels.shape[:-1], features)
    if inputs >= FEW_CHANNELS or window.dilation[-1] > 1:
        return plain(x, kernel, window)
    # A row of the window is one run of memory, so it can count as a longer row of one channel.
    x = pad_spatial(x, window.padding)
    kernel = kernel.reshape(*window.size[:-1], -1, 1, features)
    strides = (*window.strides[:-1], window.strides[-1] * inputs)
    rows = Window(kernel.shape[:-2], strides, ((0, 0),) * len(strides), window.dilation)
    return plain(x.reshape(*x.shape[:-2], -1, 1), kernel, rows)


def _backward(x: Array, kernel: Array, g: Array, window: Window) -> tuple[Array, Array]:
    return _input_gradient(x, kernel, g, window), _kernel_gradient(x, kernel, g, window)


def _input_gradient(x: Array, kernel: Array, g: Array, window: Window) -> Array:
    """A convolution of `g` with stride 1, whose features are the channels of every phase."""
    rank, inputs = len(window.size), kernel.shape[-2]
    groups = x.shape[-1] // inputs
    if math.prod(window.size) == 1 and max(window.strides) > 1:
        # Only one phase has a gradient.
        unit = Window(window.size, (1,) * rank, ((0, 0),) * rank, window.dilation)
        read = _input_gradient(jnp.zeros((*g.shape[:-1], x.shape[-1])), kernel, g, unit)
        axes = zip(x.shape[1:-1], g.shape[1:-1], window.strides, window.padding, strict=True)
        return pad_spatial(read, [(-p, n + p - (m - 1) * s - 1, s - 1) for n, m, s, (p, _) in axes])
    phases = phases_of(window, x.shape[1:-1])
    weights = kernel_by_phase(kernel, phases)
    weights = weights.reshape(len(weights), -1, groups, kernel.shape[-1] // groups)
    weights = weights.transpose(0, 3, 2, 1).reshape(*phases.window.size, weights.shape[-1], -1)
    # XLA has no fast convolution that crops.
    cropped = pad_spatial(g, [(min(a, 0), min(b, 0)) for a, b in phases.window.padding])
    padding = tuple((max(a, 0), max(b, 0)) for a, b in phases.window.padding)
    y = _forward(cropped, weights, phases.window._replace(padding=padding))
    y = y.reshape(*y.shape[:-1], groups, *window.strides, inputs)
    order = [axis for block in range(1, rank + 1) for axis in (block, block + rank + 1)]
    y = y.transpose(0, *order, rank + 1, y.ndim - 1)
    return phases.join(y.reshape(*y.shape[:-2], -1))


def _kernel_gradient(x: Array, kernel: Array, g: Array, window: Window) -> Array:
    taps, inputs = math.prod(window.size), kernel.shape[-2]
    groups, pixels = x.shape[-1] // inputs, math.prod(g.shape[1:-1])

    def of_slice(x: Array, g: Array) -> tuple[None, Array]:
        x = pad_spatial(x, window.padding)
        patches = window.taps(x)[0] if taps == 1 else window.patches(x)
        patches = patches.reshape(-1, taps, groups, inputs).transpose(2, 0, 1, 3)
        g = g.reshape(len(g) * pixels, groups, -1).swapaxes(0, 1)
        return None, _summed_outer_products(patches.reshape(groups, -1, taps * inputs), g)

    # Each slice also adds to the whole kernel, which must not outweigh its product.
    most = len(x) if taps == 1 else max(SLICE, 4 * kernel.size) // (pixels * taps * x.shape[-1])
    _, total = over_slices(of_slice, most, x, g)
    return total.swapaxes(0, 1).reshape(kernel.shape)


def _summed_outer_products(
    a: Float[Array, "group rows m"], b: Float[Array, "group rows n"]
) -> Float[Array, "group m n"]:
    wide = jnp.promote_types(a.dtype, jnp.float32)
    if a.shape[-1] * b.shape[-1] <= 64 * 32:
        return jnp.einsum("grm,grn->gmn", a, b, preferred_element_type=wide)
    if a.shape[-1] > b.shape[-1]:
        return _summed_outer_products(b, a).mT
    # A product with a transposed left side runs at half the speed of a transpose and a product.
    return jnp.matmul(lax.optimization_barrier(a.mT), b, preferred_element_type=wide)
